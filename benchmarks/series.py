"""Series detectors against their peers at equal settings, through `distad.detect`."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy import signal

import distad
from benchmarks.harness import PUBLIC_DATA, Line, compare_speed, format_target
from distad.detectors.series.series import Series


def make_table(values, every="5min"):
    return pd.DataFrame({"ds": pd.date_range("2020", periods=len(values), freq=every), "y": values})


def make_seasonal(n, period):
    noise = np.random.default_rng(0).normal(size=n)
    return 50 + 5 * np.sin(2 * np.pi * np.arange(n) / period) + 8 * np.arange(n) / n + noise


def prepare_detection(frame, name, **options):
    return partial(distad.detect, frame, name, time="ds", **options)


def measure_decompositions() -> Iterator[Line]:
    from statsmodels.tsa.seasonal import STL

    def peer(seasonal, trend, degree, **passes):
        windows = {"seasonal": seasonal, "trend": trend, "low_pass": 289}
        jumps = {f"{name}_jump": -(-window // 10) for name, window in windows.items()}
        model = STL(frame["y"], 288, robust=True, seasonal_deg=degree, **windows, **jumps)
        return {"statsmodels": partial(model.fit, **passes)}

    frame = make_table(make_seasonal(50_000, 288))
    passes = {"inner_iter": 2, "outer_iter": 15}
    stl = prepare_detection(
        frame, "stl", period=288, seasonal=7, seasonal_deg=1, trend=551, **passes
    )
    yield compare_speed("`stl`, 50k points, period 288", stl, peer(7, 551, 1, **passes), 2)
    fixed = peer(500_001, 433, 0, inner_iter=1, outer_iter=15)
    yield compare_speed(
        "`seasonal-esd`, the same", prepare_detection(frame, "seasonal-esd", period=288), fixed, 2
    )


def measure_arima() -> Iterator[Line]:
    from statsforecast.models import ARIMA

    shocks = np.random.default_rng(0).normal(size=20_001)
    values = signal.lfilter([1, 0.4, 0.2], [1, -0.5, 0.3], shocks).cumsum()
    mine = prepare_detection(make_table(values), "arima", order=(2, 1, 2), burn_in=20_000)
    peer = {"statsforecast": lambda: ARIMA((2, 1, 2)).fit(values[:-1]).predict_in_sample([95])}
    yield compare_speed("`arima` (2, 1, 2), 20k points", mine, peer, 3)


def measure_prophet() -> Iterator[Line]:
    from prophet import Prophet

    logging.getLogger("cmdstanpy").disabled = True
    frame = make_table(make_seasonal(10_000, 24), "h")
    peer = {"Prophet": lambda: Prophet().fit(frame).predict(frame)}
    yield compare_speed(
        "`prophet`, 10k points with intervals", prepare_detection(frame, "prophet"), peer, 20
    )

    days = np.arange(1500)
    bent = 0.02 * days - 0.05 * (days - 700).clip(0) + 4 * np.sin(2 * np.pi * days / 365.25)
    cases = {
        "hourly": frame[:3000],
        "daily, bent trend": make_table(make_seasonal(1500, 7) + bent, "D"),
    }
    if PUBLIC_DATA.is_dir():
        for name in ("nyc_taxi", "ambient_temperature_system_failure"):
            path = PUBLIC_DATA / "nab" / "data" / "realKnownCause" / f"{name}.csv"
            cases[name] = pd.read_csv(path, parse_dates=[0]).set_axis(["ds", "y"], axis=1)
    for case, frame in cases.items():
        cut = 9 * len(frame) // 10
        forecast = Prophet(uncertainty_samples=0).fit(frame[:cut]).predict(frame[cut:])["yhat"]
        theirs = np.abs(frame["y"][cut:].to_numpy() - forecast).mean()
        series = Series(
            frame["ds"].to_numpy("M8[us]").astype(float), frame["y"].to_numpy(float), True
        )
        fit = distad.make_detector("prophet", burn_in=cut, refit=0).fit(series)
        mine = np.abs(series.values - fit.expected)[cut:].mean()
        cells = f"{mine:.4g}", f"Prophet {theirs:.4g}", f"{mine / theirs - 1:+.1%}"
        yield (
            f"`prophet` held-out error, {case}",
            *cells,
            format_target("+10%", mine <= 1.1 * theirs),
        )


def measure_discords() -> Iterator[Line]:
    import stumpy

    def peer():
        profile, found = stumpy.stump(values, 100).P_.copy(), []
        for _ in range(5):
            found.append(int(profile.argmax()))
            profile[max(0, found[-1] - 99) : found[-1] + 100] = 0
        return found

    stumpy.config.STUMPY_EXCL_ZONE_DENOM = 100 / 98.5  # Neighbours may not overlap.
    values = signal.lfilter([1], [1, -0.9], make_seasonal(30_000, 100) - 50)
    mine = prepare_detection(make_table(values), "discord", window=100, top=5)
    yield compare_speed("`discord`, top 5 of 30k points, window 100", mine, {"STUMPY": peer}, 2)
    same = sum(np.equal(mine().anomalies["row"], peer()))
    yield "the same positions", "", "", f"{same} of 5", format_target("5", same == 5)


def measure_medians() -> Iterator[Line]:
    frame = make_table(make_seasonal(1_000_000, 288))
    for window in (11, 101, 1001):
        peer = {"pandas median": frame["y"].rolling(window, center=True).median}
        mine = prepare_detection(frame, "rolling-hampel", window=window)
        yield compare_speed(f"`rolling-hampel`, 1M points, window {window}", mine, peer, 2)


def run() -> Iterator[Line]:
    for cases in (
        measure_decompositions,
        measure_arima,
        measure_prophet,
        measure_discords,
        measure_medians,
    ):
        try:
            yield from cases()
        except ModuleNotFoundError as error:
            yield cases.__name__, "", f"{error.name} is not installed", "not run", ""
