"""Each series detector's mathematics, against a peer or a slow and obvious version."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import signal, spatial, stats
from statsmodels.tsa.arima.model import ARIMA
from statsmodels.tsa.seasonal import STL

import distad
from distad.detectors.series.arma import ArimaModel
from distad.detectors.series.deviants import _find_buckets
from distad.detectors.series.discord import compute_matrix_profile
from distad.detectors.series.seasons import find_period
from distad.detectors.series.series import Grid, Series
from distad.detectors.series.windows import compute_past_moments


def create_noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


def create_wave(n, period, height=3):
    return height * np.sin(2 * np.pi * np.arange(n) / period)


def create_series(values, period=None):
    return Series(np.arange(len(values), dtype=float), values, period=period)


def fit_series(name, values, period=None, **parameters):
    return distad.make_detector(name, **parameters).fit(create_series(values, period))


def detect_series(values, name, **options):
    return distad.detect(
        pd.DataFrame({"t": range(len(values)), "v": values}), name, time="t", **options
    )


def test_moving_average_is_the_student_interval():
    values = create_noise(200)
    found, past = fit_series("moving-average", values, window=30), pd.Series(values).rolling(30, 10)
    np.testing.assert_allclose(found.expected[10:], past.mean().shift()[10:])
    half = past.std() * np.sqrt(1 + 1 / past.count()) * stats.t.isf(5e-6, past.count() - 1)
    np.testing.assert_allclose(found.scale * stats.norm.isf(5e-6), half.shift())


def test_a_huge_value_does_not_affect_later_windows():
    values = create_noise(100)
    with_outlier = np.where(np.arange(100) == 20, 1e30, values)
    np.testing.assert_allclose(
        compute_past_moments(with_outlier, 10)[1][31:], compute_past_moments(values, 10)[1][31:]
    )


def test_ewma_matches_pandas():
    values = pd.Series(create_noise(300))
    found = fit_series("ewma", values.to_numpy(copy=True), window=9, noise_window=40)
    means = values.ewm(span=9).mean().shift()
    np.testing.assert_allclose(found.expected, means)
    errors = np.sqrt(((values - means) ** 2).ewm(span=40).mean().shift())
    t_factor = stats.t.isf(5e-6, 40) / stats.norm.isf(5e-6)
    np.testing.assert_allclose(found.scale[50:], t_factor * errors[50:])


@pytest.mark.parametrize(("window", "n"), [(3, 900), (10, 900), (11, 2003), (101, 400), (501, 60)])
def test_hampel_matches_pandas(window, n):
    values = create_noise(n).round(1)
    found = fit_series("rolling-hampel", values, window=window, noise_window=0)
    windows = pd.Series(values).rolling(window, 1, center=True)
    np.testing.assert_allclose(found.expected, windows.median())
    mads = windows.apply(lambda x: np.median(np.abs(x - np.median(x))), raw=True)
    np.testing.assert_allclose(found.scale, 1.4826 * mads)


def test_window_density_counts_neighbours():
    values = create_noise(400)
    flagged = detect_series(values, "window-density", window=40, n_neighbors=4, radius=0.4).scores()
    is_isolated = [
        np.sum(np.abs(values[i - 40 : i] - values[i]) <= 0.4) < 4 for i in range(40, 400)
    ]
    assert flagged["flagged"][40:].tolist() == is_isolated
    assert 10 < sum(is_isolated) < 100


def test_buckets_are_the_best_from_all_sums():
    values = create_noise(13) + 2 * (np.arange(13) // 5)

    def compute_cost(starts):
        parts = np.split(values, starts[1:])
        is_allowed = all(2 <= len(part) <= 6 for part in parts)
        return sum(part.var() * len(part) + 1.5 for part in parts) if is_allowed else np.inf

    choices = [[0, *c] for size in range(6) for c in itertools.combinations(range(1, 13), size)]
    assert _find_buckets(values, 1.5, 2, 6).tolist() == min(choices, key=compute_cost)


def test_a_deviant_is_found_between_levels_and_a_step_is_none():
    values = create_noise(400) + 20 * (np.arange(400) >= 200)
    values[100] = 10
    assert detect_series(values, "deviants").anomalies["row"].tolist() == [100]


@pytest.mark.parametrize(
    ("period", "seasonal", "degree", "jump", "outer"),
    [(12, 7, 1, 1, 0), (12, 7, 1, 1, 15), (24, 35, 0, 4, 2), (7, 13, 1, 3, 5)],
)
def test_stl_matches_statsmodels(period, seasonal, degree, jump, outer):
    values = (
        create_wave(500, period)
        + 0.02 * np.arange(500)
        + create_noise(500)
        + 9 * (np.arange(500) == 77)
    )
    shared = {"seasonal": seasonal, "seasonal_deg": degree}
    jumps = dict.fromkeys(("seasonal_jump", "trend_jump", "low_pass_jump"), jump)
    reference = STL(values, period, **shared, **jumps).fit(inner_iter=2, outer_iter=outer)
    model = distad.make_detector("stl", **shared, jump=jump, outer_iter=outer)
    season, trend = model.compute_components(Grid.from_series(create_series(values, period)))
    np.testing.assert_allclose(season, reference.seasonal, atol=1e-7)
    np.testing.assert_allclose(trend, reference.trend, atol=1e-7)


def test_seasonal_esd_finds_the_published_anomalies(public_data):
    frame = pd.read_parquet(public_data / "twitter" / "raw_data.parquet")
    case = json.loads((public_data / "twitter" / "expected.json").read_text())["cases"][6]
    options = {"time": "timestamp", "max_anoms": 0.02, "direction": "both"}
    assert distad.detect(frame, "seasonal-esd", **options).summary["flagged"] == 131
    frame.loc[[*range(10), len(frame) - 1], "count"] = np.nan
    found = distad.detect(frame, "seasonal-esd", **options).summary["flagged"]
    assert found == case["expected_n_anomalies"]


def test_seasonal_esd_respects_direction_and_max_anoms():
    values = create_wave(500, 10) + create_noise(500)
    values[[50, 150, 250, 350]] += [10, -12, 14, -16]

    def list_flagged_rows(**options):
        return sorted(detect_series(values, "seasonal-esd", **options).anomalies["row"])

    assert list_flagged_rows() == [50, 150, 250, 350]
    assert (list_flagged_rows(direction="pos"), list_flagged_rows(direction="neg")) == (
        [50, 250],
        [150, 350],
    )
    assert list_flagged_rows(max_anoms=0.004) == [250, 350]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("order", [(2, 0, 0), (1, 0, 1), (0, 1, 1), (2, 1, 2)])
def test_arima_matches_statsmodels(order):
    p, d, q = order
    values = signal.lfilter([1, 0.4, 0.2][: q + 1], [1, -0.5, 0.3][: p + 1], create_noise(700))
    values = 10 + (values.cumsum() if d else values)
    values[650:653] = np.nan
    reference, model = ARIMA(values[:600], order=order).fit(), ArimaModel.fit(values[:600], *order)
    found = [*[model.mean][d:], *model.ar, *model.ma, model.sigma**2]
    np.testing.assert_allclose(found, reference.params, atol=2e-3)
    bands = reference.apply(values).get_prediction(600).conf_int(0.05)
    options = {"order": order, "burn_in": 600, "alpha": 0.05}
    listed = detect_series(values, "arima", **options).anomalies
    assert len(listed) > 1
    np.testing.assert_allclose(listed[["lower", "upper"]], bands[listed["row"] - 600], atol=0.03)


def test_prophet_forecasts_a_piecewise_trend_with_calibrated_intervals():
    steps = np.arange(1200)
    truth = 0.03 * steps - 0.05 * (steps - 500).clip(0) + create_wave(1200, 30)
    found = fit_series("prophet", truth + create_noise(1200), 30, burn_in=1000, refit=0)
    assert np.abs(found.expected - truth)[1000:].mean() < 0.3
    is_inside = np.abs(truth + create_noise(1200) - found.expected) < 1.96 * found.scale
    assert is_inside[1000:].mean() > 0.9
    assert found.scale[-1] > found.scale[1000]


@pytest.mark.parametrize("window", [0, 50])
def test_spot_recovers_after_a_level_shift(window):
    values = create_noise(4000) + 30 * (np.arange(4000) >= 2000) + 15 * (np.arange(4000) == 3000)
    list_flagged_rows = sorted(detect_series(values, "spot", window=window).anomalies["row"])
    assert (list_flagged_rows[0], list_flagged_rows[-1]) == (2000, 3000)
    assert list_flagged_rows[-2] < 2060


def test_spot_holds_its_rate_in_heavy_tails():
    values = np.random.default_rng(0).standard_t(4, 100_000)
    assert 50 <= detect_series(values, "spot", window=0, alpha=1e-3).summary["flagged"] <= 200


def test_interventions_are_named():
    values, steps = signal.lfilter([1], [1, -0.4], create_noise(4500)), np.arange(4500)
    planted = {300: "additive", 700: "temporary-change", 1500: "level-shift", 4000: "level-shift"}
    for index, decay in zip(planted, (0.0, 0.7, 1.0, 1.0), strict=True):
        values[index:] += 8 * decay ** steps[: 4500 - index]
    found = detect_series(values + create_wave(4500, 24), "interventions").anomalies
    assert dict(zip(found["row"], found["kind"], strict=True)) == planted


def test_the_matrix_profile_is_that_of_every_pair():
    values, window = create_noise(900).cumsum(), 12
    values[200:230] = values[600:620] = 3.0
    windows = np.lib.stride_tricks.sliding_window_view(values, window)
    z = (windows - windows.mean(1, keepdims=True)) / windows.std(1, keepdims=True).clip(1e-9)
    distances = spatial.distance.cdist(z, z)
    indices = np.arange(len(z))
    distances[np.abs(indices[:, None] - indices) < window] = np.inf
    found = compute_matrix_profile(values, window, np.zeros(900, bool))
    np.testing.assert_allclose(found, distances.min(axis=1), atol=1e-5)


def test_discords_do_not_overlap():
    values = create_wave(2000, 40) + 0.1 * create_noise(2000)
    values[800:820] *= -1
    found = detect_series(values, "discord", top=4).anomalies
    assert found["time"][0] <= 810 <= found["end"][0] == found["time"][0] + 39
    assert np.diff(np.sort(found["time"])).min() >= 40


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("level", lambda x: x + 2),
        ("spread", lambda x: 2 * x),
        ("shape", lambda x: np.roll(x, 50)),
    ],
)
def test_an_odd_series_is_named(kind, change):
    all_values = [create_wave(400, 100) + create_noise(400, seed) for seed in range(40)]
    all_values[7] = change(all_values[7])
    keys, steps = np.indices((40, 400)).reshape(2, -1)
    frame = pd.DataFrame({"t": steps, "k": keys, "v": np.ravel(all_values)})
    found = distad.detect(frame, "odd-series", time="t", key="k").anomalies
    assert found[["key", "kind", "time", "end"]].values.tolist() == [[7, kind, 0, 399]]


def test_periods():
    steps = np.arange(2000)
    assert find_period(create_wave(2000, 37) + 0.05 * steps + create_noise(2000)) == 37
    assert find_period(create_wave(2000, 24) + create_noise(2000), [24, 168]) == 24
    weekends = steps // 24 % 7 >= 5
    assert find_period(create_wave(2000, 24) * ~weekends + create_noise(2000), [24, 168]) == 168
    assert (
        find_period(create_noise(2000), [24, 168])
        == find_period(create_noise(2000).cumsum(), [24])
        == 1
    )


def test_a_long_gap_keeps_the_phase():
    times = np.r_[0:240, 10**12 + 8 : 10**12 + 248]
    frame = pd.DataFrame({"t": times, "v": 9 * np.sin(times % 24 * np.pi / 12) + create_noise(480)})
    frame.loc[300, "v"] += 8
    assert distad.detect(frame, "stl", time="t", period=24).anomalies["row"].tolist() == [300]


@pytest.mark.parametrize(("height", "size"), [(0, 0), (10, 0), (10, 0.01)])
def test_a_steep_clean_trend_raises_no_alarm(height, size):
    values = (
        np.arange(5000.0)
        + height * np.sin(np.arange(5000) * np.pi / 12)
        + size * create_noise(5000)
    )
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=5000, freq="h"), "v": values})
    for name in (None, "stl"):
        assert distad.detect(frame, name, time="t").summary["flagged"] <= 1


@pytest.mark.parametrize("name", ["rolling-hampel", "stl", "deviants", "interventions"])
def test_one_step_of_a_rounded_reading_is_no_anomaly(name):
    values = np.round(20 + 0.3 * create_noise(2000))
    values[700] = 25
    assert detect_series(values, name).anomalies["row"].tolist() == [700]
