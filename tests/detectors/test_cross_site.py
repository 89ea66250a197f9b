"""The two time methods, and what all four share."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import distad
from benchmarks.scenes import (
    make_cycle,
    make_logins,
    make_long_tables,
    make_noise,
    make_plants,
    make_twins,
    select_overlapping,
)
from distad.cli.program import cli
from distad.detectors.cross_site.deviations import compute_shift_evidence


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def shifted(rng):
    values = make_noise(rng, 400, 25)
    values[200:205] += 1.2
    return values


def list_spans(events):
    return events[["start", "end"]].values.tolist()


def test_a_small_shift_at_every_site_is_one_global_only_event(shifted):
    result = distad.correlate(make_long_tables(shifted), "simultaneous", time="t")
    assert list(result.events) == ["start", "end", "score", "verdict", "sites", "reason"]
    assert list_spans(result.events) == [[200, 205]]
    assert result.events["verdict"][0] == "global-only"
    assert result.events["reason"][0].startswith("x high at")
    z_scores = (shifted - shifted.mean(axis=0)) / shifted.std(axis=0)
    assert np.abs(result.heat.to_numpy() - z_scores).mean() < 0.1
    assert result.summary["traffic"]["bytes"] == result.traffic["bytes"].sum()


def test_a_shift_at_few_sites_names_them_and_the_column(rng):
    sites = {
        name: one.assign(y=rng.normal(size=500))
        for name, one in make_long_tables(make_noise(rng, 500, 30)).items()
    }
    for name in ("s3", "s7", "s11", "s19"):
        sites[name].loc[100:107, "y"] -= 4
    (event,) = distad.correlate(sites, time="t").events.itertuples()
    assert set(event.sites.split(", ")) == {"s3", "s7", "s11", "s19"}
    assert (event.start, event.end, event.verdict) == (100, 108, "both")
    assert event.reason.startswith("y low at 4 of 30")
    assert distad.correlate(sites, time="t", ignore="y").events.empty
    assert distad.correlate(sites, time="t", columns="x").events.empty


@pytest.mark.parametrize("method", ["simultaneous", "network-pca"])
def test_one_unrelated_site_makes_no_event(rng, method):
    values = make_noise(rng, 400, 10)
    values[50:55, 0] += 100
    assert distad.correlate(values, method).events.empty


@pytest.mark.parametrize("method", ["simultaneous", "network-pca"])
def test_a_shared_cycle_with_autocorrelation_and_gaps_raises_few_alarms(rng, method):
    alarms = 0
    for _ in range(12):
        values = make_noise(rng, 400, 8, memory=0.7, shared=0.3) + make_cycle(rng, 400, 8, 24)
        values[rng.random(values.shape) < 0.02] = values[100:106] = np.nan
        alarms += len(distad.correlate(values, method).events) > 0
    assert alarms <= 1


def test_a_shift_is_found_under_a_strong_cycle(rng, shifted):
    events = distad.correlate(shifted + 5 * make_cycle(rng, 400, 25, 31.4)).events
    assert list_spans(events) == [[200, 205]]


def test_long_shifts_are_one_event_and_lasting_ones_a_step(rng):
    values = make_noise(rng, 1000, 12)
    values[200:260] -= 1.5
    ((start, end),) = list_spans(distad.correlate(values).events)
    assert abs(start - 200) <= 3 and abs(end - 260) <= 3
    values = make_noise(rng, 1000, 25)
    values[600:] += 1
    (event,) = distad.correlate(values).events.itertuples()
    assert abs(event.start - 600) <= 2 and "steps up" in event.reason


def test_a_sentinel_value_does_not_mask_its_site(shifted):
    shifted[7, 0] = 1e100
    result = distad.correlate(shifted)
    assert list_spans(result.events) == [[200, 205]]
    assert result.heat["x0"][8:].std() == pytest.approx(1, abs=0.1)


def test_logs_are_tested_on_their_row_counts(rng):
    def create_log():
        minutes = np.append(rng.uniform(30, 18_030, 6000), rng.uniform(6000, 6120, 16))
        return pd.DataFrame({"at": pd.to_datetime(minutes, unit="m"), "line": "refused"})

    events = distad.correlate(
        {f"s{i}": create_log() for i in range(12)}, time="at", every="1h"
    ).events
    assert list_spans(events) == [pd.to_datetime([100, 102], unit="h").tolist()]
    assert events["reason"][0].startswith("the row count high")


def test_a_long_loss_of_correlation_is_found(rng):
    values = make_noise(rng, 1000, 8)
    values[:, :2] = make_noise(rng, 1000, 2, shared=0.95)
    values[300:400, 1] = rng.normal(size=100)
    events = distad.correlate(values, "network-pca").events
    assert len(select_overlapping(events, 300, 400)) == len(events) > 0
    assert set(events["sites"][0].split(", ")) == {"x0", "x1"}


def test_shift_evidence_is_the_precision_matrix_times_the_series(rng):
    values = make_noise(rng, 1500, 1, memory=0.8)
    values[rng.random(1500) < 0.2] = np.nan
    observed = np.flatnonzero(~np.isnan(values))
    expected = np.linalg.solve(0.8 ** np.abs(observed[:, None] - observed), values[observed, 0])
    found = compute_shift_evidence(values, gaussian=False)[observed, 0]
    assert np.corrcoef(found, expected)[0, 1] > 0.999


def test_zones_rates_gaps_and_daylight_saving(rng):
    start = pd.Timestamp("2024-03-20 12:00", tz="UTC")
    sites = {}
    for site, zone in enumerate(["Europe/Berlin", "America/New_York", "Asia/Kolkata"] * 4):
        times = pd.date_range(
            "2024-03-01", "2024-04-10", freq=f"{[60, 15, 30, 20][site % 4]}min", tz="UTC"
        )
        local = times.tz_convert(zone)
        load = rng.normal(size=len(times)) + 6 * ((local.hour >= 9) & (local.hour < 17))
        load += 1.5 * ((times >= start) & (times < start + pd.Timedelta("4h")))
        table = pd.DataFrame({"when": local, "load": load})
        sites[f"s{site}"] = table.drop(index=range(40 * site, 40 * site + 24)).sample(
            frac=1, random_state=0
        )
    result = distad.correlate(sites, time="when")
    assert list_spans(result.events) == [[start, start + pd.Timedelta("4h")]]
    assert result.summary["every"] == "0 days 01:00:00"
    berlin = {name: sites[name] for name in ("s0", "s3", "s6", "s9")}
    heat = distad.correlate(berlin, time="when", every="2h").heat
    assert str(heat.index.tz) == "Europe/Berlin"
    assert heat.index[1] - heat.index[0] == pd.Timedelta("2h")


def test_traffic_grows_with_buckets_and_not_with_rows(rng):
    def measure_traffic(rows):
        table = pd.DataFrame({"t": np.linspace(0, 99.9, rows), "x": rng.normal(size=rows)})
        return distad.correlate({"a": table, "b": table}, time="t", every=1).summary["traffic"]

    assert measure_traffic(20_000)["bytes"] < 1.05 * measure_traffic(1000)["bytes"]


@pytest.mark.parametrize("sites", [2, 12, 90])
def test_correlated_sites_that_diverge_are_named(rng, sites):
    (event,) = distad.correlate(make_twins(rng, 400, sites, 300), "network-pca").events.itertuples()
    assert (event.start, event.end, event.verdict) == (300, 305, "global-only")
    assert set(event.sites.split(", ")) == {"x0", "x1"}


def test_sites_that_move_together_break_no_relation(rng):
    values = make_noise(rng, 400, 6, shared=0.95)
    values[100:105] += 6
    assert distad.correlate(values, "network-pca").events.empty
    assert len(select_overlapping(distad.correlate(values, "simultaneous").events, 100, 105)) == 1


def test_a_volume_anomaly_in_one_flow(public_data):
    path = public_data / "sites" / "network" / "link_loads.parquet"
    loads, route = pd.read_parquet(path), pd.read_parquet(path.with_name("routing.parquet"))["od17"]
    assert select_overlapping(distad.correlate(path, "network-pca").events, 250, 251).empty
    loads.iloc[250] += 1e9 * route.to_numpy()
    (sites,) = select_overlapping(distad.correlate(loads, "network-pca").events, 250, 251)["sites"]
    assert set(sites.split(", ")) & set(loads.columns[route > 0])


def test_top_lists_the_best_and_alpha_sets_the_limit(shifted):
    events = distad.correlate(shifted, top=3).events
    assert len(events) == 3 and list_spans(events)[0] == [200, 205]
    assert events["score"].is_monotonic_decreasing
    assert distad.correlate(shifted, alpha=10 ** -(events["score"][0] + 0.1)).events.empty


def test_empty_constant_and_damaged_sites_are_counted(shifted):
    sites = make_long_tables(shifted)
    sites["s0"].loc[5, "x"], sites["s1"].loc[9, "x"] = np.inf, np.nan
    sites["s2"] = sites["s2"].assign(t=lambda table: table["t"].mask(table["t"] == 7))
    sites |= {"none": sites["s3"][:0], "flat": sites["s3"].assign(x=0.1), "one": sites["s3"][:1]}
    result = distad.correlate(sites, time="t")
    assert list_spans(result.events) == [[200, 205]]
    assert result.summary["unused_sites"] == ["none", "flat", "one"]
    assert result.summary["unused_cells"] == 3


@pytest.mark.parametrize("method", ["simultaneous", "network-pca", "spread", "odd-site"])
def test_the_split_and_the_runner_do_not_matter(rng, shifted, client, tmp_path, method):
    sites, options = {
        "simultaneous": (make_long_tables(shifted[:, :8]), {"time": "t"}),
        "network-pca": (make_long_tables(make_twins(rng, 200, 4, 50)), {"time": "t"}),
        "spread": (make_logins(rng, 6, 400, 1000, [20] * 4), {"time": "hour", "key": "account"}),
        "odd-site": (make_plants(rng, 6, 100), {}),
    }[method]
    expected = distad.correlate(sites, method, top=2, **options).events
    assert len(expected) == 2
    whole = pd.concat(sites, names=["host"]).reset_index(level=0)
    whole.sort_index(kind="stable").to_csv(tmp_path / "all.csv", index=False)
    options |= {"top": 2, "site_column": "host", "partition_bytes": 40_000}
    for placement in ({}, {"client": client}):
        found = distad.correlate(tmp_path / "all.csv", method, **options, **placement).events
        pd.testing.assert_frame_equal(found, expected, rtol=1e-6)


def test_the_command_writes_events_and_a_summary(shifted, tmp_path):
    table = pd.DataFrame(shifted).add_prefix("=site")
    table["day"] = pd.date_range("2023-01-01", periods=400).strftime("%d/%m/%Y")
    table.to_csv(tmp_path / "wide.csv", index=False)
    arguments = [
        "correlate",
        str(tmp_path / "wide.csv"),
        "--method",
        "simultaneous",
        "--time",
        "day",
    ]
    done = CliRunner().invoke(
        cli, [*arguments, "--date-order", "dmy", "--out", str(tmp_path / "o")]
    )
    assert "found 1 event" in done.output
    events = pd.read_csv(tmp_path / "o" / "events.csv")
    assert list_spans(events) == [["2023-07-20", "2023-07-25"]]
    assert events["sites"][0].startswith("'=site")
    assert json.loads((tmp_path / "o" / "summary.json").read_text())["events"] == 1


_NUMBERED = pd.DataFrame({"t": np.arange(50), "x": np.sin(np.arange(50) ** 2)})
_DATED = _NUMBERED.assign(t=pd.date_range("2024-01-01", periods=50))


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (_NUMBERED, {"method": "guess"}, "`method` must be one of"),
        (_NUMBERED, {"time": None}, "lines the sites up with `time`"),
        (_NUMBERED, {"time": "when"}, "`time`: there is no column"),
        (_NUMBERED, {"every": "1h"}, "`every` must be one above 0"),
        (_NUMBERED, {"every": 10}, "too few"),
        (_NUMBERED, {"every": 1e-9}, "over the limit"),
        (_NUMBERED, {"key": "x"}, "takes no `key`"),
        (_NUMBERED, {"alpha": 2}, "`alpha` must be"),
        (_NUMBERED, {"method": "spread"}, "needs `key`"),
        (_NUMBERED, {"method": "spread", "key": "t", "time": None, "columns": "x"}, "negative"),
        (_NUMBERED, {"method": "odd-site"}, "at least 4 sites"),
        (_NUMBERED.assign(x=1), {}, "no column varies"),
        (_DATED, {}, "numbers in some tables"),
    ],
)
def test_bad_input_names_its_cause(other, options, message):
    with pytest.raises(distad.InputError, match=message):
        distad.correlate({"a": _NUMBERED, "b": other}, **{"time": "t", **options})


def test_incompatible_time_columns_are_rejected():
    zoned = _DATED.assign(t=_DATED["t"].dt.tz_localize("UTC"))
    with pytest.raises(distad.InputError, match="time zone in some tables"):
        distad.correlate({"a": _DATED, "b": zoned}, time="t")
    with pytest.raises(distad.InputError, match="must be a duration"):
        distad.correlate({"a": _DATED, "b": _DATED}, time="t", every=5)
