"""The default for time series, on the inputs that real metrics have."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import distad
from distad.detectors.series.joint import JointSeriesDetector
from distad.pipeline.series import scoring
from tests.helpers import assert_same_scores

SEEDS = range(4)
GAUSSIAN_BANDS = ["moving-average", "rolling-hampel", "deviants", "stl", "arima", "prophet"]


def create_times(days, step="h"):
    start = pd.Timestamp("2024-01-01")  # A Monday.
    return pd.date_range(start, start + pd.Timedelta(days=days), freq=step, inclusive="left")


def compute_wave(times):
    """From -1 at 04:00 to 1 at 16:00."""
    return -np.cos(np.asarray(times.hour + times.minute / 60 - 4) * np.pi / 12)


def detect_values(times, values, name=None, **options):
    columns = values if isinstance(values, dict) else {"v": values}
    return distad.detect(pd.DataFrame({"t": times, **columns}), name, time="t", **options)


def list_rows(result):
    return sorted(result.anomalies["row"])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [None, "stl"])
def test_noise_grows_with_the_level(name, seed):
    times = create_times(28)
    level = 2600 + 2400 * compute_wave(times)
    counts = np.rint(level * np.random.default_rng(seed).normal(1, 0.08, len(times)))
    counts[24 * 17 + 4] = 0
    rows = list_rows(detect_values(times, counts, name))
    assert 24 * 17 + 4 in rows
    assert len(rows) <= 6


@pytest.mark.parametrize(
    ("seed", "unit", "noise"), [(0, "s", 3), (1, "ms", 3), (2, "s", 1), (3, "us", 5), (4, "s", 0)]
)
def test_a_monday_at_weekend_level_in_epoch_numbers(seed, unit, noise):
    times = create_times(28)
    is_monday = (times >= "2024-01-15") & (times < "2024-01-16")
    level = np.where((times.day_of_week >= 5) | is_monday, 40, 100) * (
        1 + 0.4 * compute_wave(times)
    )
    values = level + np.random.default_rng(seed).normal(0, noise, len(times))
    epoch = times.as_unit(unit).astype("int64")
    result = detect_values(epoch, values, cool_down="1d")
    assert is_monday[list_rows(result)].all()
    assert len(result.anomalies) >= 12
    assert len(result.incidents) == 1
    assert result.anomalies["time"].tolist() == epoch[result.anomalies["row"]].tolist()


@pytest.mark.parametrize(("noise", "spread"), [(0, 0), (0, 8), (1, 8)])
def test_a_missed_daily_run(noise, spread):
    times, rng = create_times(30, "4h"), np.random.default_rng(0)
    values = (times.hour == 4) * rng.normal(100, spread, len(times))
    values[6 * 20 + 1] = 0
    found = detect_values(times, values + noise * rng.random(len(times))).anomalies
    assert found[["row", "kind", "reason"]].values.tolist() == [[6 * 20 + 1, "seasonal", "v low"]]


def create_drifting_job(seed, duration, step, missed_day=None):
    times, rng = create_times(14, "min"), np.random.default_rng(seed)
    values = rng.normal(10, 1, len(times))
    for day in range(14):
        start = 1440 * day + 120 + rng.integers(-2, 3)
        values[start : start + duration] += rng.normal(80, 4) * (day != missed_day)
    resampled = pd.Series(values, times).resample(step).mean()
    return resampled.index, resampled.to_numpy()


@pytest.mark.parametrize(
    ("name", "duration", "step"),
    [(None, 1, "min"), (None, 10, "min"), (None, 45, "min"), (None, 3, "5min"), ("stl", 10, "min")],
)
def test_a_job_whose_start_drifts_is_normal(name, duration, step):
    times, values = create_drifting_job(duration, duration, step)
    is_near_job = (times.hour >= 1) & (times.hour < 4)
    rows = list_rows(detect_values(times, values, name))
    assert not is_near_job[rows].any()
    assert len(rows) <= 1


@pytest.mark.parametrize("duration", [1, 10])
def test_a_missed_run_of_a_drifting_job(duration):
    incidents = detect_values(*create_drifting_job(0, duration, "min", missed_day=9)).incidents
    (incident,) = incidents.itertuples()
    assert abs(incident.start - pd.Timestamp("2024-01-10 02:00")) <= pd.Timedelta("15min")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("other", ["latency", "errors"])
def test_a_seasonal_metric_beside_a_skewed_one(other, seed):
    times, rng = create_times(14, "min" if seed < 2 else "5min"), np.random.default_rng(seed)
    skewed = (
        rng.lognormal(3, 1, len(times)) if other == "latency" else rng.poisson(0.03, len(times))
    )
    columns = {"load": 10 * compute_wave(times) + rng.normal(size=len(times)), other: skewed}
    assert len(detect_values(times, columns).incidents) <= 2


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("days", "step"), [(28, "h"), (10, "5min")])
def test_a_lasting_shift_is_one_incident(days, step, seed):
    times, rng = create_times(days, step), np.random.default_rng(seed)
    values = 10 * compute_wave(times) + rng.normal(size=len(times))
    start = int(rng.uniform(0.3, 0.8) * len(times))
    values[start:] += 5
    (incident,) = detect_values(times, values).incidents.itertuples()
    assert times[start - 2] <= incident.start <= times[start + 2]
    assert incident.kind == "level-shift"


def test_spot_fits_a_bounded_tail():
    values = np.random.default_rng(0).random(3000)
    values[2500] = 1.3
    assert list_rows(detect_values(range(3000), values, "spot")) == [2500]


def test_the_day_of_the_month_and_of_the_year_are_seasons():
    times, rng = create_times(4 * 365, "D"), np.random.default_rng(0)
    values = 100 - 30 * (times.day_of_week >= 5) + 25 * times.is_month_end + 20 * (times.day == 15)
    values = np.asarray(values + 15 * np.sin(times.day_of_year * 2 * np.pi / 365.25))
    values = values + rng.normal(size=len(times))
    missed = times.get_loc("2026-04-30")
    values[missed] -= 25
    assert list_rows(detect_values(times, values)) == [missed]


def test_each_kind_is_named():
    times, rng = create_times(20, "5min"), np.random.default_rng(0)
    values = 10 * compute_wave(times) + rng.normal(size=len(times))
    values[800] += 40
    values[288 * 6 + 48] += 15
    values[2500:2560] += 40
    values[3500:3564] = 10 * compute_wave(times[3500:3564]) + np.resize([2, -2], 64)
    values[4800:] -= 8
    result = detect_values(times, values)
    expected = ["spike", "seasonal", "temporary-change", "shape", "level-shift"]
    assert result.incidents["kind"].tolist() == expected
    banded = result.anomalies.query("kind != 'shape'")
    assert not banded["v"].between(banded["lower"], banded["upper"]).any()


@pytest.mark.parametrize("length", [1, 40, 400])
def test_one_event_is_one_incident_with_ranked_columns(length):
    rng = np.random.default_rng(length)
    columns = {name: rng.normal(size=4000) for name in "abcdefgh"}
    for name, size in {"f": 30, "b": 18, "d": 12}.items():
        columns[name][2000 : 2000 + length] += size
    (incident,) = detect_values(range(4000), columns).incidents.itertuples()
    assert (incident.start, incident.end) == (2000, 1999 + length)
    assert incident.columns == "f, b, d"


def test_columns_that_stop_moving_together():
    rng = np.random.default_rng(0)
    shared = rng.normal(size=3000)
    columns = {name: shared + rng.normal(0, 0.1, 3000) for name in "ab"}
    columns["a"][1700], columns["b"][1700] = 1.2, -1.2
    found = detect_values(range(3000), columns | {"c": rng.normal(size=3000)}).incidents
    assert found[["start", "kind"]].values.tolist() == [[1700, "relation"]]
    assert set(found["columns"][0].split(", ")) == {"a", "b"}


def create_clean_values(kind, shape):
    rng, steps = np.random.default_rng(0), np.arange(shape[1])
    noise = rng.normal(size=shape)
    return {
        "seasonal": noise + 5 * np.sin(steps * np.pi / 25),
        "trending": noise + 0.01 * steps,
        "autocorrelated": signal.lfilter([1], [1, -0.9], noise),
        "counts": rng.poisson(np.geomspace(0.05, 100, shape[0])[:, None], shape),
        "lognormal": np.exp(noise),
        "student": rng.standard_t(3, shape),
    }[kind]


def detect_lines(lines, name=None, **options):
    keys, steps = np.indices(lines.shape).reshape(2, -1)
    return detect_values(steps, {"k": keys, "v": lines.ravel()}, name, key="k", **options)


@pytest.mark.parametrize(
    "kind", ["seasonal", "trending", "autocorrelated", "counts", "lognormal", "student"]
)
def test_clean_series_raise_at_most_one_incident_in_10_000_points(kind):
    assert len(detect_lines(create_clean_values(kind, (10, 10_000))).incidents) <= 10


@pytest.mark.parametrize("name", GAUSSIAN_BANDS)
def test_a_named_detector_learns_heavy_tails_unless_alpha_is_given(name):
    lines = create_clean_values("lognormal", (2, 10_000))
    lines[0, 7000] = 2000
    adapted, gaussian = detect_lines(lines, name), detect_lines(lines, name, alpha=1e-5)
    assert 7000 in list_rows(adapted)
    assert len(adapted.anomalies) <= len(gaussian.anomalies) / 5


@pytest.mark.parametrize("name", ["seasonal-knn", "window-knn"])
def test_segments_bound_a_task_and_no_split_changes_the_result(name, monkeypatch):
    monkeypatch.setattr(JointSeriesDetector, "segment_length", 500)
    sizes, store_fit = [], scoring._store_fit
    monkeypatch.setattr(scoring, "_store_fit", lambda *a: sizes.append(len(a[1])) or store_fit(*a))
    rng, keys = np.random.default_rng(0), np.repeat(range(4), [3400, 90, 999, 1000])
    frame = pd.DataFrame({"t": range(len(keys)), "k": keys})
    frame[["v", "w"]] = rng.normal(size=(len(keys), 2))
    frame.loc[400:1100, "w"] = np.nan
    whole = distad.detect(frame, name, time="t", key="k", top=9)
    shuffled = frame.sample(frac=1, random_state=0)
    for partition_bytes in (8000, 60_000):
        split = distad.detect(
            shuffled, name, time="t", key="k", top=9, partition_bytes=partition_bytes
        )
        assert_same_scores(split.scores()["score"], whole.scores()["score"][shuffled.index])
        pd.testing.assert_frame_equal(split.incidents, whole.incidents)
        assert split.summary["series"] == 4
    assert max(sizes) == 999


def test_a_long_series_on_workers(client):
    values = np.random.default_rng(0).normal(size=140_000)
    values[100_000] = 12
    frame = pd.DataFrame({"t": range(len(values)), "v": values, "label": values == 12})
    options = {"time": "t", "label": "label"}
    whole = distad.detect(frame, **options)
    split = distad.detect(frame, **options, client=client, partition_bytes=2_000_000)
    assert_same_scores(split.scores()["score"], whole.scores()["score"])
    assert split.summary["metrics"] == pytest.approx(whole.summary["metrics"])
    assert split.anomalies["row"][0] == 100_000


@pytest.mark.parametrize(
    "names", [["year", "month", "day", "hour"], "hour,day,month,year", "date,hour", "date,clock"]
)
def test_a_time_in_several_columns(names, tmp_path):
    times = create_times(21)
    values = 10 * compute_wave(times) + np.random.default_rng(0).normal(size=len(times))
    values[300] += 30
    parts = {unit: getattr(times, unit) for unit in ("year", "month", "day", "hour")}
    parts |= {"date": times.strftime("%d/%m/%Y"), "clock": times.strftime("%H:%M:%S")}
    used = names.split(",") if isinstance(names, str) else names
    pd.DataFrame({n: parts[n] for n in used} | {"v": values}).to_csv(
        tmp_path / "a.csv", index=False
    )
    result = distad.detect(tmp_path / "a.csv", time=names)
    assert (result.summary["features"], result.summary["left_out"]) == (["v"], [])
    assert result.anomalies["time"].tolist() == [times[300]]
    assert_same_scores(result.scores()["score"], detect_values(times, values).scores()["score"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("year,day", "the first few of year, month"),
        ("year,month,day", "past the end of its month"),
        ("year,day2", "each month must be a whole number, 1 to 12"),
        ("year,week", "no column 'week'"),
    ],
)
def test_bad_time_parts(names, message):
    frame = pd.DataFrame({"year": 2023, "month": 2, "day": range(1, 31), "v": 1.0})
    with pytest.raises(distad.InputError, match=message):
        distad.detect(frame.assign(day2=frame["day"]), time=names, columns="v")


def test_event_metrics_follow_the_raised_incidents():
    values, labels = np.random.default_rng(0).normal(size=3000), np.zeros(3000)
    values[[500, 501, 1500, 1501, 2000, 2800, 2801]] = 30
    labels[[501, 502, 503, 1000, 2000, 2500]] = 1
    labels[2700:] = np.nan
    frame = pd.DataFrame({"t": range(3000), "v": values, "label": labels})
    shuffled = frame.sample(frac=1, random_state=0)
    for name in (None, "hampel"):
        options = {"time": "t", "label": "label", "min_duration": 2, "partition_bytes": 20_000}
        metrics = distad.detect(shuffled, name, **options).summary["metrics"]
        assert (metrics["event_precision"], metrics["event_recall"]) == (1 / 2, 1 / 4)
