"""The series layer and the job: what every series detector inherits."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import distad
from distad.cli.program import cli
from distad.pipeline.series import scoring
from distad.pipeline.series.plots import MAX_POINTS
from tests.helpers import SERIES_DETECTORS, assert_same_scores, start_pinned_cluster
from tests.report.test_report import read_figures

ALL_DETECTORS = list(SERIES_DETECTORS)
BANDLESS = ("discord", "odd-series", "window-knn")
POINTWISE = [name for name in ALL_DETECTORS if name not in BANDLESS]
CAUSAL = [name for name, cls in SERIES_DETECTORS.items() if cls.traits.causal]
WINDOWED = [name for name, cls in SERIES_DETECTORS.items() if cls().overlap]
BAND = ["expected", "lower", "upper"]
BURN_IN = 45


def create_hours(days=21, **options):
    return pd.date_range("2024-03-01", periods=24 * days, freq="h", **options)


def compute_daily_cycle(times):
    return 3 * np.sin(np.asarray(times.hour) * np.pi / 12)


def create_series(times=None, shape=compute_daily_cycle, count=6, seed=0):
    """Series k0, k1, ... one after another."""
    times, rng = create_hours() if times is None else times, np.random.default_rng(seed)
    parts = [
        pd.DataFrame({"t": times, "k": f"k{i}", "v": shape(times) + rng.normal(size=len(times))})
        for i in range(count)
    ]
    return pd.concat(parts, ignore_index=True)


def add_spikes(frame, *rows, size=30):
    return frame.assign(v=frame["v"] + size * frame.index.isin(rows))


def detect_series(data, name=None, **options):
    return distad.detect(data, name, **{"time": "t", "key": "k", **options})


def compute_scores(data, name, **options):
    return detect_series(data, name, **options).scores()["score"].to_numpy()


@pytest.mark.parametrize("name", POINTWISE)
def test_a_spike_is_listed_with_its_band(name):
    frame = add_spikes(create_series(), 900)
    result = detect_series(frame, name)
    worst = result.anomalies.iloc[0]
    assert (worst["row"], worst["time"], worst["key"]) == (900, frame["t"][900], "k1")
    assert (worst["verdict"], worst["reason"]) == ("both", "v high")
    assert worst["lower"] < worst["expected"] < worst["upper"] < worst["v"] == frame["v"][900]
    all_scores = result.scores()
    assert sorted(all_scores["row"][all_scores["flagged"]]) == sorted(result.anomalies["row"])
    assert result.summary["flagged"] <= 2
    assert result.summary["series"] == 6


@pytest.mark.parametrize("name", ALL_DETECTORS)
def test_order_partitions_and_sites_change_nothing(name):
    frame = add_spikes(create_series(), 900)
    frame.loc[np.r_[40, 1200:1330], "v"] = np.nan
    whole = detect_series(frame, name, top=5)
    expected = whole.scores()["score"].to_numpy()
    shuffled = frame.sample(frac=1, random_state=0)
    partitioned = detect_series(shuffled, name, top=5, partition_bytes=12_000)
    assert_same_scores(partitioned.scores()["score"], expected[shuffled.index])
    assert shuffled.index[partitioned.anomalies["row"]].tolist() == whole.anomalies["row"].tolist()
    assert_same_scores(partitioned.anomalies[BAND], whole.anomalies[BAND])
    assert partitioned.summary["series"] == 6
    sites = {"a": frame[:1008], "none": frame[:0], "b": frame[1008:]}
    assert_same_scores(compute_scores(sites, name), expected)
    mixed = shuffled.assign(host=np.where(shuffled["k"] < "k2", "a", "b"))
    assert_same_scores(compute_scores(mixed, name, site_column="host"), expected[shuffled.index])


@pytest.mark.parametrize("name", WINDOWED)
def test_a_window_longer_than_a_partition(name):
    frame = create_series(create_hours(50), count=1).assign(w=lambda f: f["v"].to_numpy()[::-1])
    frame.loc[300:700, "w"] = np.nan
    partitioned = compute_scores(frame, name, window=301, partition_bytes=4000)
    assert_same_scores(partitioned, compute_scores(frame, name, window=301))


@pytest.mark.parametrize("name", WINDOWED)
def test_no_task_holds_a_long_series_whole(name, monkeypatch):
    sizes, store_fit = [], scoring._store_fit
    monkeypatch.setattr(scoring, "_store_fit", lambda *a: sizes.append(len(a[1])) or store_fit(*a))
    frame = add_spikes(create_series(create_hours(5000), count=1), 70_000)
    partitioned = compute_scores(frame, name, partition_bytes=400_000)
    assert max(sizes) < len(frame) / 2
    assert_same_scores(partitioned, compute_scores(frame, name))
    assert max(sizes) == len(frame)


@pytest.mark.parametrize("name", ["ewma", "stl", "odd-series", "seasonal-knn"])
def test_on_workers(name, client, tmp_path):
    frame = add_spikes(create_series(), 900).sort_values("t", kind="stable", ignore_index=True)
    frame.to_parquet(tmp_path / "plant.parquet", row_group_size=400)
    options = {"client": client, "partition_bytes": 16_000}
    expected = compute_scores(frame, name)
    assert_same_scores(compute_scores(tmp_path / "plant.parquet", name, **options), expected)
    lazy = detect_series(dd.from_pandas(frame, npartitions=3), name, **options).scores()
    assert lazy.npartitions == 3
    assert_same_scores(lazy.compute(scheduler=client)["score"], expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in CAUSAL), ("arima", {"refit": 60}), ("prophet", {"burn_in": 60})],
)
def test_forecasts_use_only_the_past(name, options):
    # The clocks go back in this series, so its wall time is not in order.
    times = pd.date_range("2024-10-25", periods=500, freq="15min", tz="Europe/Paris")
    frame = create_series(times, count=1).drop(range(90, 95))
    whole = compute_scores(frame, name, **options)
    for stop in (121, 198, 201, 340):
        assert np.isfinite(whole[stop - 1])
        assert_same_scores(compute_scores(frame[:stop], name, **options), whole[:stop])
        other = add_spikes(frame, *frame.index[stop:], size=1e6)
        assert_same_scores(compute_scores(other, name, **options)[:stop], whole[:stop])


@pytest.mark.parametrize("name", ALL_DETECTORS)
def test_one_empty_cell_and_one_infinite(name):
    frame = create_series()
    frame.loc[300, "v"], frame.loc[900, "v"], frame.loc[1300, "t"] = np.nan, -np.inf, pd.NaT
    result = detect_series(frame, name)
    unscored = np.flatnonzero(result.scores()["score"].isna())
    assert unscored[unscored % 504 >= BURN_IN * (name in CAUSAL)].tolist() == [300, 1300]
    assert result.anomalies[["row", "reason"]].iloc[0].tolist() == [900, "v infinite"]
    assert [result.summary[f"{x}_rows"] for x in ("incomplete", "infinite", "untimed")] == [1] * 3


@pytest.mark.parametrize("size", [1e3, 1e38])
@pytest.mark.parametrize("name", [name for name in POINTWISE if name not in WINDOWED])
def test_a_gross_outlier_neither_propagates_nor_masks_a_later_spike(name, size):
    frame = add_spikes(add_spikes(create_series(count=1), 100, size=size), 400)
    assert sorted(detect_series(frame, name).anomalies["row"]) == [100, 400]


@pytest.mark.parametrize("name", [None, "seasonal-esd", "interventions"])
def test_a_rare_but_regular_peak_is_the_season(name):
    times = pd.date_range("2024", periods=288 * 10, freq="5min")
    frame = create_series(times, lambda t: 200.0 * ((t.hour == 2) & (t.minute == 0)), count=1)
    assert detect_series(add_spikes(frame, 1000), name).anomalies["row"].tolist() == [1000]


@pytest.mark.parametrize("name", ALL_DETECTORS)
def test_missing_hours_raise_no_alarm(name):
    frame = create_series(shape=lambda times: 7 * compute_daily_cycle(times), seed=1)
    gapped = frame[~frame["t"].between("2024-03-13 09:00", "2024-03-13 14:00")]
    assert detect_series(gapped, name).summary["flagged"] == 0


def compute_office_load(times):
    return 20.0 * ((times.hour >= 9) & (times.hour < 17))


@pytest.mark.parametrize("name", ALL_DETECTORS)
def test_daylight_saving_raises_no_alarm(name):
    frame = create_series(create_hours(tz="America/New_York"), compute_office_load, seed=1)
    assert detect_series(frame, name).summary["flagged"] == 0
    assert str(detect_series(frame, name, top=1).anomalies["time"].dt.tz) == "America/New_York"


def test_offsets_in_text_give_local_time(tmp_path):
    frame = add_spikes(
        create_series(create_hours(tz="America/New_York"), compute_office_load, count=1), 100, 400
    )
    frame.to_csv(tmp_path / "office.csv", index=False)
    result = detect_series(tmp_path / "office.csv", "stl", out=tmp_path / "out")
    assert_same_scores(result.scores()["score"], compute_scores(frame, "stl"))
    written = pd.read_csv(tmp_path / "out" / "anomalies.csv")["time"]
    assert sorted(written) == ["2024-03-05 04:00:00-05:00", "2024-03-17 17:00:00-04:00"]


@pytest.mark.parametrize("name", ALL_DETECTORS)
def test_monthly_and_repeated_times_are_scored(name):
    months = pd.date_range("2000", periods=144, freq="ME")
    frame = add_spikes(
        create_series(months, lambda times: 8 * np.sin(times.month * np.pi / 6)), 100
    )
    frame = pd.concat([frame, frame[60:63]], ignore_index=True)
    result = detect_series(frame, name, top=1)
    assert result.summary["repeated_times"] == 3
    assert result.scores()["score"][-3:].notna().all()
    worst = result.anomalies.iloc[0]
    last = worst["time"] if name in POINTWISE else worst["end"]
    assert worst["key"] == "k0"
    if name == "window-knn":  # It scores every point of a window of 16 points.
        assert months[100 - 15] <= worst["time"] <= months[100 + 15]
    else:
        assert worst["time"] <= months[100] <= last
    assert set(result.summary["periods"]) <= {"12"}


@pytest.mark.parametrize("name", ALL_DETECTORS)
def test_units_and_flat_series(name):
    frame = add_spikes(create_series(), 900)
    rows = detect_series(frame, name).anomalies["row"].tolist()
    for changed in (frame["v"] + 1.7e9, frame["v"] * 1e-5):
        assert detect_series(frame.assign(v=changed), name).anomalies["row"].tolist() == rows
    assert detect_series(frame.assign(v=0.1), name).summary["flagged"] == 0
    anomalies = detect_series(add_spikes(frame.assign(v=0.1), 900), name).anomalies
    assert set(anomalies["key"]) == {"k1"}
    assert anomalies["row"][0] == 900 or name not in POINTWISE


def test_values_follow_the_rule_for_keep(tmp_path):
    frame = add_spikes(create_series(), 900, 2400).assign(w=create_series(seed=1)["v"])
    frame.loc[400, "w"] += 20
    sites = {"a": frame[:1008], "b": frame[1008:]}
    without_keep = detect_series(sites, "stl", out=tmp_path / "closed")
    assert sorted(without_keep.anomalies["key"]) == ["k0", "k1", "k4"]
    assert without_keep.anomalies[BAND].isna().all(axis=None)
    assert "rows" not in set(without_keep.traffic["kind"])
    assert {name for plot in without_keep.plot_data for name in plot.points} == {
        "time",
        "score",
        "flagged",
    }
    with_keep = detect_series(sites, "stl", keep="v", out=tmp_path / "open")
    assert with_keep.anomalies["expected"].notna().tolist() == [True, True, False]
    assert [("value" in plot.points) for plot in with_keep.plot_data] == [True, True, False]
    assert with_keep.summary["traffic"]["rows"] > 1008


def test_series_stay_at_pinned_sites(tmp_path):
    frame = add_spikes(create_series(create_hours(400)), 900, 40_000).sort_values(
        "t", ignore_index=True
    )
    sites = {"a": frame[frame["k"] < "k3"], "b": frame[frame["k"] >= "k3"]}
    paths = {name: tmp_path / f"{name}.parquet" for name in sites}
    for name, table in sites.items():
        table.to_parquet(paths[name], row_group_size=3000)
    with start_pinned_cluster(["a", "b", "b"]) as client:
        result = detect_series(paths, "rolling-hampel", client=client, partition_bytes=200_000)
        logs = client.run(lambda dask_worker: list(dask_worker.transfer_outgoing_log))
        workers = client.scheduler_info()["workers"]
        assert_same_scores(result.scores()["score"], compute_scores(sites, "rolling-hampel"))
    between = [
        (a, entry["who"]) for a, log in logs.items() for entry in log if entry["who"] in logs
    ]
    assert between
    assert all(workers[a]["resources"] == workers[b]["resources"] for a, b in between)


def test_the_report_draws_bands_and_intervals(tmp_path):
    frame = add_spikes(create_series(), 900).replace("k1", "<b>k1")
    detect_series(frame, "stl", out=tmp_path / "stl")
    (figure,) = read_figures(tmp_path / "stl")
    traces = {trace["name"]: trace for trace in figure["data"]}
    assert traces["flagged"]["x"] == [str(frame["t"][900])]
    np.testing.assert_allclose(traces["value"]["y"], frame["v"][504:1008])
    assert traces["band"]["y"][900 - 504] < traces["flagged"]["y"][0]
    assert "<b>k1" not in (tmp_path / "stl" / "report.html").read_text()
    found = detect_series(frame, "discord", top=1, out=tmp_path / "discord").anomalies
    (shade,) = read_figures(tmp_path / "discord")[0]["layout"]["shapes"]
    assert [shade["x0"], shade["x1"]] == [str(found[name][0]) for name in ("time", "end")]


def test_traffic_does_not_grow_with_the_series():
    few, many = (
        detect_series(
            {"a": create_series(create_hours(days)), "b": create_series(create_hours(days))},
            "stl",
            top=5,
        ).traffic["bytes"]
        for days in (10, 100)
    )
    assert many.sum() < 1.1 * few.sum()


def test_plots_are_bounded_and_keep_the_anomalies(tmp_path):
    frame = add_spikes(create_series(create_hours(2000), count=1), 31_234)
    (plot,) = detect_series(frame, "ewma", top=1, out=tmp_path / "out").plot_data
    assert MAX_POINTS / 2 < len(plot.points) <= MAX_POINTS
    assert plot.points["value"][plot.points["flagged"]].tolist() == [frame["v"][31_234]]


def test_joint_residuals_show_a_broken_relation():
    frame = create_series()
    frame["w"] = frame["v"] + np.random.default_rng(1).normal(0, 0.1, len(frame))
    frame.loc[900, ["v", "w"]] += [1.0, -1.0]
    assert 900 not in detect_series(frame, "stl").anomalies["row"].tolist()
    joint = detect_series(frame, "stl", joint="mahalanobis", alpha=1e-6)
    assert joint.anomalies["row"].tolist() == [900]
    split = detect_series(
        {"a": frame[:1008], "b": frame[1008:]}, "stl", joint="mahalanobis", alpha=1e-6
    )
    assert_same_scores(split.scores()["score"], joint.scores()["score"])
    assert split.anomalies["verdict"].tolist() == ["both"]


def test_a_site_of_odd_series_is_global_only():
    normal, anomalous = (
        create_series(count=60),
        create_series(shape=lambda times: 3 * compute_daily_cycle(times), count=8, seed=1),
    )
    result = detect_series({"usual": normal, "odd": anomalous}, "odd-series")
    assert result.anomalies["site"].tolist() == ["odd"] * 8
    assert result.summary["verdicts"]["global-only"] == 3
    assert "rows" not in set(result.traffic["kind"])


def test_the_top_across_sites_says_which_a_site_would_flag():
    clean = create_series(count=1)
    sites = {
        "a": add_spikes(clean, 100, 200, 300, 400, size=10),
        "b": create_series(count=1, seed=1),
    }
    verdicts = detect_series(sites, "stl", top=4).anomalies["verdict"]
    assert verdicts.tolist() == ["both"] * 4
    found = detect_series(sites, "stl", top=6).anomalies
    assert found["verdict"][4:].eq("both").tolist() == found["site"][4:].eq("b").tolist()


@pytest.mark.parametrize("length", [3, 12, 70, 504])
def test_the_default_scores_a_series_of_any_length(length):
    result = detect_series(create_series(create_hours()[:length]))
    assert (result.summary["detector"], result.summary["flagged"]) == ("seasonal-knn", 0)
    assert result.scores()["score"].notna().all()


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, [(3, "raised"), (1, "raised"), (1, "raised"), (1, "raised")]),
        ({"cool_down": 2}, [(4, "raised"), (1, "raised"), (1, "raised")]),
        ({"cool_down": "3h"}, [(4, "raised"), (1, "raised"), (1, "raised")]),
        ({"min_duration": "2h"}, [(3, "raised"), *[(1, "too-short")] * 3]),
        ({"budget": 1}, [(3, "raised"), (1, "over-budget"), (1, "over-budget"), (1, "raised")]),
    ],
)
def test_incidents(rules, expected):
    frame = add_spikes(create_series(), 241, 242, 243, 246, 504 + 250, 400)
    result = detect_series(frame, "stl", **rules)
    incidents = result.incidents
    assert list(zip(incidents["flags"], incidents["status"], strict=True)) == expected
    assert incidents["start"][0] == frame["t"][241]
    assert incidents["end"][0] == frame["t"][246 if "cool_down" in rules else 243]
    assert result.anomalies.groupby("incident").size().tolist() == incidents["flags"].tolist()


def test_the_command(tmp_path):
    frame = add_spikes(create_series(), 900).assign(truth=lambda f: (f.index == 900).astype(int))
    frame.sample(frac=1, random_state=0).to_csv(tmp_path / "plant.csv", index=False)
    options = "--time T --key k --period 1d --label truth --scores --cool-down 2h --out"
    arguments = ["detect", str(tmp_path / "plant.csv"), *options.split(), str(tmp_path / "out")]
    printed = CliRunner().invoke(cli, arguments, catch_exceptions=False).output
    assert printed.startswith("seasonal-knn")
    assert "event_recall 1.000" in printed
    assert str(frame["t"][900]) in printed
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["metrics"]["auroc"], summary["periods"]) == (1, {"24": 6})
    assert len(pd.read_parquet(tmp_path / "out" / "scores")) == len(frame)
    assert pd.read_csv(tmp_path / "out" / "incidents.csv")["key"].tolist() == ["k1"]
    assert "v of k1" in (tmp_path / "out" / "report.html").read_text()


def test_an_index_a_detector_object_and_clashing_names():
    frame = add_spikes(create_series(count=1), 300).rename(columns={"t": "time", "k": "kind"})
    model = distad.EWMA(window=5)
    found = distad.detect(frame.set_index("time"), model, time="time").anomalies
    assert found[["row", "time", "input_kind"]].values.tolist() == [[300, frame["time"][300], "k0"]]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("stl", {"time": None, "key": None}, "needs `detect` with `time`"),
        (None, {"time": None}, "`key`, .* need `time`"),
        ("stl", {"time": "when"}, "`time`: there is no column 'when'"),
        ("stl", {"time": "k", "key": None}, "not dates"),
        ("stl", {"period": "soon"}, "`period` must be"),
        ("stl", {"period": 400}, "two cycles"),
        ("stl", {"strategy": "centralised"}, "stays at its site"),
        ("stl", {"seasonal": 8}, "must be odd"),
        ("arima", {"order": 2}, "three numbers"),
        ("arima", {"burn_in": 600}, "no series is long enough"),
        ("odd-series", {"key": None}, "at least 5 series"),
        ("discord", {"joint": "pca"}, "no residuals"),
        ("window-density", {"alpha": 0.01}, "no `alpha`"),
        (None, {"window": 3}, "name the `detector`"),
    ],
)
def test_bad_usage(name, options, message):
    with pytest.raises(distad.InputError, match=message):
        detect_series(create_series(), name, **options)


def test_limits_and_mixed_times_are_refused(monkeypatch):
    with pytest.raises(distad.InputError, match="in some tables"):
        detect_series({"a": create_series(), "b": create_series(create_hours(tz="UTC"))}, "stl")
    with pytest.raises(distad.InputError, match="need timestamps"):
        detect_series(create_series().assign(t=range(6 * 504)), "stl", budget=3)
    monkeypatch.setattr(SERIES_DETECTORS["discord"], "max_points", 500)
    with pytest.raises(distad.InputError, match="over the limit of 500 points"):
        detect_series(create_series(), "discord")
