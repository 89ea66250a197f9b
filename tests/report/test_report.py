import json
import re
import shutil

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest

import distad
from distad.report.charts import TEMPLATE
from tests.helpers import POINT_DETECTORS, as_frame, detect, make_correlated, split, with_outliers

SIX_MB = 6_000_000
HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "</script><b>bold</b>",
    '<a href="//x">%{y}</a>',
    "{{ 7*7 }} &lt; '\"",
    "__proto__",
    "2024-01-01",
]


def with_foreign_cluster(names=("a", "b", "small"), width=3):
    sites = {name: make_correlated(3000, width, seed) for seed, name in enumerate(names[:-1])}
    foreign = 9 + 0.3 * make_correlated(60, width, 8)
    return {**sites, names[-1]: np.vstack([foreign, make_correlated(40, width, 9)])}


def make_shifted_series(names, length=600):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(length, len(names))), columns=names)
    frame.iloc[300:305] += 8 / np.sqrt(5 * len(names)) + 0.3
    return frame.assign(t=pd.date_range("2025-03-20", periods=length, freq="h", tz="Europe/Oslo"))


def read_figures(directory):
    """Each figure as the browser gets it. NaN would stop the browser, so it stops this too."""
    text = (directory / "report.html").read_text(encoding="utf-8")
    specs = re.findall(r'<script type="application/json">(.*?)</script>', text)
    return [json.loads(spec, parse_constant=pytest.fail) for spec in specs]


def find_traces(directory, **match):
    found = [trace for figure in read_figures(directory) for trace in figure["data"]]
    return [trace for trace in found if match.items() <= trace.items()]


def read_body(directory):
    return (directory / "report.html").read_text(encoding="utf-8").split("</footer>")[0]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """A report of each kind, with hostile names for sites and columns."""
    root = tmp_path_factory.mktemp("reports")
    rows = with_foreign_cluster(HOSTILE, width=len(HOSTILE))
    sites = {name: pd.DataFrame(values, columns=HOSTILE) for name, values in rows.items()}
    sites = {name: frame.assign(note=name) for name, frame in sites.items()}
    distad.detect(sites, "mahalanobis", top=80, keep="all", out=root / "detect")
    distad.detect(sites["__proto__"], "zscore", alpha=1e-12, out=root / "nothing")
    distad.compare(sites, ["zscore", "mahalanobis"], top=80, out=root / "compare")
    distad.correlate(make_shifted_series(HOSTILE), time="t", out=root / "correlate")
    return root


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


def open_report(browser, directory):
    """The page, after a check that it drew every figure in silence and fetched nothing."""
    page, trouble = browser.new_page(), []
    address = (directory / "report.html").as_uri()
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda request: request.url == address or trouble.append(request.url))
    page.goto(address)
    page.wait_for_selector("body.drawn", timeout=120_000)
    assert page.locator(".plot .cartesianlayer").count() == len(read_figures(directory)) > 0
    assert trouble == []
    return page


@pytest.mark.parametrize("kind", ["detect", "nothing", "compare", "correlate"])
def test_chromium_draws_it_offline_and_shows_names_as_text(browser, reports, kind):
    page = open_report(browser, reports / kind)
    assert page.locator("header img, main img, main a, section b, h1 *").count() == 0
    if kind != "compare":
        assert sum(name in page.text_content("main table") for name in HOSTILE) >= 4
    if kind in ("detect", "correlate"):
        ticks = page.locator(".ytick text, .legendtext").all_text_contents()
        assert set(HOSTILE) <= {tick.strip() for tick in ticks}
    page.close()


def test_plotly_knows_every_setting(reports):
    go.Figure(layout={"template": TEMPLATE})
    for figure in (figure for directory in reports.iterdir() for figure in read_figures(directory)):
        go.Figure(figure)


def test_it_leads_with_the_finding(reports, tmp_path):
    distad.detect(with_foreign_cluster(), "mahalanobis", top=60, out=tmp_path)
    assert "<h1>The 60 most unusual of 6,100 rows at 3 sites include 60 that no" in read_body(
        tmp_path
    )
    assert "all at small" in read_body(tmp_path)
    assert "<h1>Nothing stands out in 3,000 rows" in read_body(reports / "nothing")
    assert "<h1>1 event stands out" in read_body(reports / "correlate")
    assert "<h1>Under model-exchange, zscore flags the same rows" in read_body(reports / "compare")


@pytest.mark.parametrize("name", ["mahalanobis", "knn"])
@pytest.mark.parametrize("partition_bytes", [None, 20_000])
def test_marks_are_at_the_global_and_local_scores(name, partition_bytes):
    sites = with_foreign_cluster()
    result = detect(sites, name, top=70, report=True, partition_bytes=partition_bytes)
    points = result.plot_data.points
    assert len(points) == 70 + len(result.local_only) > 70
    assert points["score"][:70].notna().all()
    for site, marks in points.groupby("site"):
        alone = detect(sites[site], name).scores()["score"].to_numpy()
        pooled = result.scores().query("site == @site")["score"].to_numpy()
        np.testing.assert_allclose(marks["local"], alone[marks["row"]])
        known = marks.dropna(subset="score")
        np.testing.assert_allclose(known["score"], pooled[known["row"]])


@pytest.mark.parametrize("name", ["mahalanobis", "knn"])
@pytest.mark.parametrize("strategy", range(4))
def test_with_nothing_flagged_the_closest_rows_have_reasons(name, strategy):
    sites = split(np.random.default_rng(0).uniform(size=(900, 2)), [400])
    options = {"strategy": POINT_DETECTORS[name].traits.strategies[strategy], "local": False}
    result = detect(sites, name, report=True, alpha=1e-6, **options)
    assert result.anomalies.empty
    plain = detect(sites, name, alpha=1e-6, **options)
    assert result.summary["traffic"]["rows"] == plain.summary["traffic"]["rows"] or strategy == 1
    if options["strategy"] == "distributed-knn":
        options["strategy"] = "local"
    columns = ["site", "row", "reason"]
    expected = detect(sites, name, **options).scores().nlargest(10, "score")
    assert (
        result.plot_data.top[columns[:2]].values.tolist() == expected[columns[:2]].values.tolist()
    )
    asked = detect(sites, name, top=20, **options).anomalies
    assert result.plot_data.top[columns].values.tolist() == asked[columns][:10].values.tolist()


def test_boxes_and_ellipses_match_the_rows_though_sampled(tmp_path):
    sites = {
        "big": make_correlated(200_000, 2),
        "apart": 0.5 * make_correlated(20_000, 2, 1) + [3, 0],
    }
    sites = {name: rows * [1, 1e-5] + [1.7e9, 0] for name, rows in sites.items()}
    sites["big"][0] = 1e30
    result = distad.detect(sites, "zscore", out=tmp_path)
    shapes = result.plot_data.shapes
    assert shapes.sampled == 40_000
    for name, rows in {**sites, "all sites": np.vstack(list(sites.values()))}.items():
        rows = rows[1:, [int(column[1]) for column in shapes.columns]]
        boxes = find_traces(tmp_path, type="box", name=name)
        for box, cells, step in zip(boxes, rows.T, shapes.scales.step, strict=True):
            marks = [box[key][0] for key in ("lowerfence", "q1", "median", "q3", "upperfence")]
            expected = np.quantile(cells, [0.05, 0.25, 0.5, 0.75, 0.95])
            np.testing.assert_allclose(marks, expected, rtol=0, atol=step / 2)
        ellipse = shapes.sites.get(name, shapes.pooled).ellipse
        gaps = shapes.plane.place(shapes.scales.standardise(rows)) - ellipse.centre
        np.testing.assert_allclose(gaps.mean(axis=0), 0, atol=0.03)
        np.testing.assert_allclose(np.cov(gaps.T), ellipse.covariance, atol=0.05)
    assert shapes.density.sum() == pytest.approx(220_000, rel=0.02)


def test_rows_are_drawn_only_when_kept(tmp_path):
    sites = split(with_outliers(2000, 3), [1000, 1999])
    hidden = distad.detect(sites, "mahalanobis", top=5, out=tmp_path / "hidden")
    numbers = np.array(re.findall(r"-?\d+\.\d{5,}", read_body(tmp_path / "hidden")), float)
    cells = np.concatenate(list(sites.values())).ravel()
    assert len(numbers) > 20 and np.abs(numbers[:, None] - cells).min() > 1e-9
    assert hidden.summary["traffic"]["rows"] == 0
    assert hidden.plot_data.points["x"].isna().all()
    shapes = hidden.plot_data.shapes
    assert set(shapes.sites) == {"s0", "s1"}
    assert shapes.density[shapes.density > 0].min() == 5
    shown = shapes.sites["s0"].shown
    assert shown[shown > 0].min() == 5 / 1000

    kept = distad.detect(sites, "mahalanobis", top=5, keep="all", out=tmp_path / "kept")
    shapes, cells = kept.plot_data.shapes, kept.anomalies[list(kept.plot_data.shapes.columns)]
    expected_points = (cells - shapes.scales.centre) / shapes.scales.spread @ shapes.plane.axes
    np.testing.assert_allclose(kept.plot_data.points[["x", "y"]].dropna(), expected_points)
    assert kept.summary["traffic"]["rows"] == 5 + len(kept.local_only)
    assert len(find_traces(tmp_path / "kept", name="both", mode="markers")) == 2
    assert len(find_traces(tmp_path / "hidden", name="both", mode="markers")) == 1


def test_pictures_are_on_the_ledger_and_do_not_grow_with_the_rows(client):
    def cost(n, **options):
        sites = {f"s{i}": make_correlated(n, 4, i) for i in range(3)}
        plain, drawn = (
            distad.detect(sites, "mahalanobis", top=50, report=r, **options) for r in (None, True)
        )
        assert plain.plot_data is None
        pd.testing.assert_frame_equal(plain.anomalies, drawn.anomalies)
        assert drawn.summary["traffic"]["bytes"] == drawn.traffic["bytes"].sum()
        return pd.Series(drawn.summary["traffic"]) - pd.Series(plain.summary["traffic"])

    few, many = cost(2000, client=client), cost(200_000)
    assert few["rounds"] == many["rounds"] == 3
    assert 5000 < many["bytes"] < 1.05 * few["bytes"] < 25_000


def make_corrupted_sites(change):
    rows = with_outliers(300, 3)
    change(rows)
    return split(rows, [100])


ODD = {
    "one column": split(with_outliers(300, 1), [100]),
    "one row": np.ones((1, 2)),
    "all constant": split(np.ones((60, 2)), [30]),
    "constant at each site": {"a": np.zeros((40, 2)), "b": np.ones((30, 2))},
    "one departure": split(np.vstack([np.ones((99, 2)), [[1e6, 1]]]), [30]),
    "empty and tiny sites": split(with_outliers(300, 3), [0, 1, 4, 200, 200]),
    "only tiny sites": split(with_outliers(30, 2), range(3, 30, 3)),
    "equal columns": split(np.repeat(with_outliers(300, 1), 2, axis=1), [100]),
    "gaps": make_corrupted_sites(lambda rows: rows[::3, 0].fill(np.nan)),
    "a column empty at a site": make_corrupted_sites(lambda rows: rows[:100, 1].fill(np.nan)),
    "a site empty of values": make_corrupted_sites(lambda rows: rows[:100].fill(np.nan)),
    "infinities": make_corrupted_sites(lambda rows: rows[::40, 1].fill(np.inf)),
    "a site of infinities": make_corrupted_sites(lambda rows: rows[:100].fill(-np.inf)),
    "huge": make_corrupted_sites(lambda rows: rows[7].fill(1e139)),
    "all huge": split(with_outliers(300, 2) * 1e138, [100]),
    "all minute": split(with_outliers(300, 2) * 1e-170, [100]),
}


@pytest.mark.parametrize("case", ODD)
def test_odd_data_gets_a_report(case, tmp_path):
    data = ODD[case]
    is_large = isinstance(data, dict) and max(map(len, data.values())) > 10
    local = [{"strategy": "local"}] * is_large
    for options in [{}, {"top": 5, "keep": "all"}, *local]:
        result = distad.detect(data, "zscore", out=tmp_path, overwrite=True, **options)
        read_figures(tmp_path)
        table = read_body(tmp_path).split("<tbody>")[-1]
        assert table.count("<tr") == min(
            100, len(result.anomalies) or min(10, len(result.scores()))
        )


def test_hashes_of_categories_are_not_drawn(tmp_path):
    frame = as_frame(with_outliers(300, 2)).assign(kind=["a", "b", "c"] * 100)
    result = distad.detect(frame, "histogram", columns="c0,c1,kind", out=tmp_path)
    assert "kind" in result.summary["features"]
    assert set(result.plot_data.shapes.columns) == {"c0", "c1"}


def test_an_all_text_table_has_its_categories_drawn_and_named_only_where_kept(browser, tmp_path):
    kinds = [HOSTILE[0]] * 250 + ["second"] * 100 + [""] * 48 + ["lone"] * 2
    frame = pd.DataFrame({"kind": kinds, "colour": ["red", "blue"] * 200})
    sites = {"a": frame[::2], "b": frame[1::2]}
    for name, data, keep in [
        ("one", frame, None),
        ("hidden", sites, None),
        ("kept", sites, "kind"),
    ]:
        distad.detect(data, "histogram", top=2, keep=keep, out=tmp_path / name)
        bars = [trace["x"] for trace in find_traces(tmp_path / name, name="all rows")]
        assert bars == [[0.625, 0.25, 0.12, 0.005], [0.5, 0.5]]
        assert ("second" in read_body(tmp_path / name)) == (name != "hidden")
        assert ("blue" in read_body(tmp_path / name)) == (name == "one")
        assert len(find_traces(tmp_path / name, name="flagged rows", x=[0, 0, 0, 1])) == (
            name != "hidden"
        )
    page = open_report(browser, tmp_path / "kept")
    ticks = {tick.strip() for tick in page.locator(".ytick text").all_text_contents()}
    assert {HOSTILE[0], "(empty)", "(all others)", "category 2"} <= ticks and "lone" not in ticks
    page.close()
    for figure in read_figures(tmp_path / "kept"):
        go.Figure(figure)


def test_size_is_bounded_whatever_the_sites_columns_and_names(tmp_path):
    names = [f"{'<&' * 100}{i}" for i in range(1500)]
    rows = np.random.default_rng(0).standard_t(3, (300, 1500))
    distad.detect(pd.DataFrame(rows, columns=names), "zscore", top=150, out=tmp_path / "wide")
    frame = pd.DataFrame(make_correlated(6000, 16), columns=names[:16])
    frame = frame.assign(site=np.repeat(names[:150], 40))
    distad.detect(frame, "zscore", site_column="site", top=2000, keep="all", out=tmp_path / "many")
    distad.correlate(make_shifted_series(names[:300], 2000), time="t", out=tmp_path / "long")
    assert max(path.stat().st_size for path in tmp_path.glob("*/report.html")) < SIX_MB


def test_the_heat_map_shows_the_deviations_and_boxes_the_event(tmp_path):
    result = distad.correlate(make_shifted_series(list("abcdefgh")), time="t", out=tmp_path)
    near = read_figures(tmp_path)[0]
    (box,), cells = near["layout"]["shapes"], near["data"][0]
    # The axis keeps one offset, which here is that of summer time.
    starts = pd.DatetimeIndex(cells["x"][:-1]).tz_localize("Etc/GMT-2").tz_convert("Europe/Oslo")
    np.testing.assert_allclose(cells["z"], result.heat.loc[starts].T, atol=0.006)
    assert starts[cells["x"].index(box["x0"])] == result.events["start"][0]
    assert starts[cells["x"].index(box["x1"]) - 1] == result.events["end"][0]


def test_results_show_in_a_notebook():
    result = distad.detect(with_foreign_cluster(HOSTILE[:3]), "mahalanobis", top=60, report=True)
    joint = distad.correlate(make_shifted_series(HOSTILE), time="t")
    for shown, words in [(result, "no site could see alone"), (joint, "1 event stands out")]:
        html = shown._repr_html_()
        assert words in html and "&lt;a href" in html and "<a " not in html and len(html) < 10_000
    assert result._repr_html_().count("<tr>") == 10
    assert re.fullmatch(r'<iframe [^<>]* srcdoc="[^<>"]*"></iframe>', result.report._repr_html_())
