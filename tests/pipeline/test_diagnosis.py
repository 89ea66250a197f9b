"""Differing sites, groups and implausible rates, in the summary and wherever users read them."""

import html
import json

import numpy as np
import pandas as pd
import pytest

import distad
from distad.cli import display
from distad.pipeline.site_samples import choose_sample_size
from distad.report.pages import build_page
from tests.helpers import as_frame, detect, split

FINDING = "this site differs"


def generate_sites(odd_size=1000, shift=(0, 9, 0, 0)):
    """Three alike sites, of which `b` has an outlier in row 7, and a shifted site."""
    rng = np.random.default_rng(0)
    sites = {name: rng.normal(size=(3000, 4)) for name in "abc"}
    sites["b"][7, 3] = -6.5
    return sites | {"odd": rng.normal(size=(odd_size, 4)) + shift}


def generate_group(row_count=6000, size=600, mild=7):
    """The first `size` rows are a cluster. The last two are outliers, milder and worse than it."""
    rows = np.random.default_rng(0).normal(size=(row_count, 5))
    rows[:size, :2] += [14, -14]
    rows[-2, 4], rows[-1, 0] = mild, 90
    return rows


def render_outputs(result, capsys):
    """The text of the terminal, the notebook and the report."""
    display.show_result(result, None)
    report = result.report.html().split("<body>")[1].split("</footer>")[0]
    return capsys.readouterr().out, html.unescape(result._repr_html_()), html.unescape(report)


def list_differing_sites(result):
    return [site["site"] for site in result.summary["differing_sites"]]


def test_a_differing_site_leads_every_output_and_hides_no_other_site(capsys, tmp_path, placement):
    result = distad.detect(generate_sites(), "hampel", out=tmp_path, **placement)
    (site,) = json.loads((tmp_path / "summary.json").read_text())["differing_sites"]
    assert (site["site"], site["columns"], site["rows"]) == ("odd", ["x1"], 1000)
    assert site["flagged"] == (result.anomalies["site"] == "odd").sum() > 990
    assert result.summary["groups"] == result.summary["warnings"] == []
    assert result.anomalies["score"].is_monotonic_decreasing
    assert set(result.anomalies["site"][:100]) == {"odd"}
    outputs = render_outputs(result, capsys)
    assert outputs[0].startswith(f"odd: {FINDING}")
    for text in (site["finding"], *outputs):
        assert text.count(FINDING) == 1 and "x1 high" in text
        assert "--context site" in text and 'context="site"' in text
    assert all("x3 low (" in text for text in outputs)
    assert (result.highlights["site"][:10] == "odd").sum() == 1


@pytest.mark.parametrize("name", ["auto", "zscore", "histogram", "iforest"])
@pytest.mark.parametrize("odd_size", [40, 8000])
def test_a_site_differs_whether_or_not_its_rows_are_flagged(name, odd_size):
    sites = {k: v * 1e-3 + 1.7e9 for k, v in generate_sites(odd_size, (0, 0, -5, 0)).items()}
    (site,) = detect(sites, name, local=False, partition_bytes=40_000).summary["differing_sites"]
    assert (site["site"], site["reason"]) == ("odd", "x2 low")


def test_a_site_differs_in_its_categories_but_not_in_a_column_that_names_it():
    sites = {
        name: as_frame(rows).assign(city=name) for name, rows in generate_sites(shift=0).items()
    }
    for name, frame in sites.items():
        frame["unit"] = np.resize(["mi", "ft"] if name == "odd" else ["km", "m"], len(frame))
    result = distad.detect(sites, "histogram", columns="c0,city,unit")
    assert [(s["site"], s["columns"]) for s in result.summary["differing_sites"]] == [
        ("odd", ["unit"])
    ]


def test_a_site_that_is_flagged_whole_differs_though_no_single_column_does():
    sites = generate_sites(300, 0)
    sites["odd"] *= 7
    assert list_differing_sites(distad.detect(sites, "mcd", local=False)) == ["odd"]


def test_of_two_sites_the_smaller_differs():
    sites = generate_sites()
    assert list_differing_sites(distad.detect({n: sites[n] for n in ("odd", "a")}, "zscore")) == [
        "odd"
    ]


def test_a_foreign_cluster_and_a_site_context_are_no_differing_site():
    sites = generate_sites(200)
    assert not list_differing_sites(distad.detect(sites, "zscore", context="site"))
    sites["odd"][120:] = sites["a"][:80]
    result = distad.detect(sites, "mahalanobis", top=120)
    assert not list_differing_sites(result)
    assert result.summary["verdicts"]["global-only"] > 100


@pytest.mark.parametrize("seed", range(12))
def test_sites_of_one_distribution_never_differ(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 3, 20, 21, 30, 400], 2 + seed)
    rows = rng.standard_cauchy((sizes.sum(), 12))
    rows[:, :4] = rng.lognormal(0, 3, (len(rows), 4)) * (rng.random((len(rows), 4)) < 0.3)
    assert not list_differing_sites(distad.detect(split(rows, sizes.cumsum()[:-1]), "hampel"))


def test_the_comparison_of_sites_takes_no_round_and_no_row():
    sites = generate_sites()
    plain = distad.compare(sites, "mahalanobis", strategy="model-exchange").iloc[0]
    traffic = distad.detect(sites, "mahalanobis", local=False).summary["traffic"]
    # `compare` counts neither the diagnosis nor the round that opens the data.
    assert (traffic["rounds"], traffic["rows"]) == (plain["rounds"] + 1, 0)
    assert 0 < traffic["bytes"] - plain["bytes"] < 1100 * len(sites)


def test_a_sample_is_every_row_or_at_most_half():
    assert [choose_sample_size(count, 500) for count in (501, 999, 1000)] == [501, 999, 500]


def test_machines_that_all_differ_are_one_finding(public_data, capsys):
    paths = sorted((public_data / "sites" / "machines" / "test").glob("*.parquet"))
    result = distad.detect(paths, "zscore", ignore="timestamp", local=False, report=True)
    assert len(list_differing_sites(result)) >= 5
    assert [text.count(FINDING) for text in render_outputs(result, capsys)] == [1, 1, 1]
    assert result.highlights["site"][:10].nunique() == len(paths)


@pytest.mark.parametrize("name", ["auto", "hampel", "mcd"])
def test_a_group_is_reported_once_and_hides_no_other_row(name, capsys):
    result = distad.detect(generate_group(size=240, mild=12), name, report=True)
    (group,), anomalies = result.summary["groups"], result.anomalies
    members = anomalies["row"][anomalies["anomaly_group"] == 1]
    assert 237 <= group["size"] == len(members) and members.max() < 240
    assert group["share"] == group["size"] / 6000
    assert (sorted(group["columns"]), group["sites"]) == (["x0", "x1"], ["data"])
    assert result.summary["warnings"] == []
    assert {5998, 5999} <= set(result.highlights["row"][:10])
    for text in render_outputs(result, capsys):
        assert text.count(group["finding"]) == 1 and "x4 12 (" in text


def test_groups_are_told_apart_and_are_equal_for_any_split():
    rows = generate_group()
    rows[3000:3200, 3] -= 25
    whole = distad.detect(rows, "hampel")
    parts = distad.detect(split(rows, [2000, 4000]), "hampel", partition_bytes=20_000)
    assert [(g["size"], g["sites"]) for g in parts.summary["groups"]] == [
        (600, ["s0"]),
        (200, ["s1"]),
    ]
    assert whole.anomalies["anomaly_group"].equals(parts.anomalies["anomaly_group"])


def test_a_cluster_that_is_shifted_in_many_columns_is_one_group():
    rows = np.random.default_rng(0).normal(size=(4000, 30))
    rows[:300] += 12
    assert [group["size"] for group in distad.detect(rows, "hampel").summary["groups"]] == [300]


@pytest.mark.parametrize("max_listed", [100, 100_000])
def test_a_long_tail_is_no_group_but_a_warning(max_listed, capsys):
    rows = np.random.default_rng(0).lognormal(size=(10_000, 2))
    result = distad.detect(rows, "hampel", report=True, max_listed=max_listed)
    (warning,) = result.summary["warnings"]
    assert f"{result.summary['flagged'] / 10_000:.1%}" in warning and "--top" in warning
    assert result.summary["groups"] == [] and "anomaly_group" not in result.anomalies
    assert all(warning in text for text in render_outputs(result, capsys))


@pytest.mark.parametrize("threshold", [{"top": 600}, {"contamination": 0.3}, {"alpha": 0.2}])
def test_a_rate_that_was_asked_for_is_no_warning(threshold):
    rows = np.random.default_rng(0).normal(size=(2000, 2))
    summary = distad.detect(rows, "zscore", **threshold).summary
    assert summary["flagged"] > 300 and summary["warnings"] == []


@pytest.mark.parametrize(("scale", "shift"), [(3, 0), (1, 50)])
def test_drifted_rows_get_a_warning_from_score(scale, shift):
    rows = np.random.default_rng(0).normal(size=(2000, 2))
    (warning,) = distad.score(distad.fit(rows, "zscore"), scale * rows + shift).summary["warnings"]
    assert "fit again" in warning


@pytest.mark.parametrize("strategy", ["model-exchange", "data-exchange", "centralised"])
def test_rows_past_max_listed_are_still_highlighted(strategy):
    options = {"max_listed": 200, "strategy": strategy, "report": True}
    by_site = distad.detect(generate_sites(), "hampel", **options)
    assert set(by_site.anomalies["site"]) == {"odd"}
    assert by_site.summary["differing_sites"][0]["flagged"] > 990
    shown = by_site.highlights[:10].set_index(["site", "row"])
    assert shown.loc[("b", 7), ["verdict", "reason"]].tolist() == ["not listed", "x3 low"]

    grouped = distad.detect(generate_group(60_000, 6000), "hampel", **options)
    (group,) = grouped.summary["groups"]
    assert group["is_estimate"] and group["size"] == pytest.approx(6000, rel=0.02)
    assert 59_998 in set(grouped.highlights["row"][:10])


def test_roles_are_shown_when_the_summary_has_them(capsys):
    result = distad.detect(pd.DataFrame({"fare": np.arange(50.0)}), "zscore", report=True)
    result.summary["roles"] = {"fare": "amount", "\x1b<b>": "category", "tip": "amount"}
    result.report = build_page(result)
    terminal, _, report = render_outputs(result, capsys)
    assert all("amount: fare, tip; category:  <b>" in text for text in (terminal, report))
    assert "category:  &lt;b&gt;" in result.report.html()
