"""The seasonal-trend decomposition by loess of Cleveland et al. (1990)."""

from dataclasses import dataclass

import numpy as np

from distad.arrays import Floats
from distad.kernels.compiler import kernel


@dataclass(frozen=True)
class Smoother:
    """Local polynomials over `window` points, fitted at every `jump`-th and joined by lines."""

    window: int
    degree: int = 1
    jump: int | None = None

    def get_settings(self) -> tuple[int, int, int]:
        return self.window, self.degree, self.jump or -(-self.window // 10)


def round_up_to_odd(number: float) -> int:
    return int(np.ceil(number)) | 1


def decompose_series(
    values: Floats,
    is_observed: np.ndarray,
    period: int,
    smoothers: tuple[Smoother, Smoother, Smoother],
    inner: int,
    outer: int,
) -> tuple[Floats, Floats]:
    """The season and the trend. `smoothers` are for the season, the trend and the low pass.

    Values where `is_observed` is false have zero weight. A `period` of 1 has no season.
    """
    settings = np.array([smoother.get_settings() for smoother in smoothers])
    season, trend = np.zeros(len(values)), np.zeros(len(values))
    weights = is_observed.astype(float)
    middle = [(is_observed.sum() - 1) // 2, is_observed.sum() // 2]
    for remaining in range(outer, -1, -1):
        for _ in range(inner):
            _run_inner_loop(values, weights, period, settings, season, trend)
        if remaining:
            abs_residuals = np.abs(values - season - trend)
            bound = 3 * np.partition(abs_residuals[is_observed], middle)[middle].sum()
            _set_bisquare_weights(abs_residuals, bound, is_observed, weights)
    return season, trend


@kernel()
def _set_bisquare_weights(
    abs_residuals: Floats, bound: float, is_observed: np.ndarray, weights: Floats
) -> None:
    for i in range(len(abs_residuals)):
        ratio = abs_residuals[i] / bound if bound else 0.0
        weight = 1.0 if ratio <= 0.001 else (1 - ratio**2) ** 2 if ratio <= 0.999 else 0.0
        weights[i] = weight * is_observed[i]


@kernel()
def _run_inner_loop(
    values: Floats,
    weights: Floats,
    period: int,
    settings: np.ndarray,
    season: Floats,
    trend: Floats,
) -> None:
    n = len(values)
    if period > 1:
        cycles = np.empty(n + 2 * period)
        subseries, subweights = np.empty(n // period + 1), np.empty(n // period + 1)
        smooth = np.empty(n // period + 3)
        window, degree = settings[0, 0], settings[0, 1]
        tricube = np.empty(min(window, n))
        for phase in range(period):
            count = (n - phase - 1) // period + 1
            for i in range(count):
                index = phase + i * period
                subseries[i], subweights[i] = values[index] - trend[index], weights[index]
            y, w, size = subseries[:count], subweights[:count], min(window, count)
            _smooth_loess(y, w, settings[0], tricube, smooth[1 : count + 1])
            for index, first, neighbour in ((-1, 0, 1), (count, count - size, count)):
                _set_tricube_weights(tricube, index - first, size, window)
                smooth[index + 1] = _fit_locally(
                    y, w, tricube, first, size, index, degree, smooth[neighbour]
                )
            for i in range(count + 2):
                cycles[phase + i * period] = smooth[i]
        low = _smooth_mean(_smooth_mean(_smooth_mean(cycles, period), period), 3)
        _smooth_loess(low, np.ones(n), settings[2], np.empty(min(settings[2, 0], n)), season)
        for i in range(n):
            season[i] = cycles[period + i] - season[i]
    _smooth_loess(values - season, weights, settings[1], np.empty(min(settings[1, 0], n)), trend)


@kernel()
def _smooth_mean(values: Floats, window: int) -> Floats:
    means, total = np.empty(len(values) - window + 1), 0.0
    for i in range(len(values)):
        total += values[i]
        if i >= window - 1:
            means[i - window + 1] = total / window
            total -= values[i - window + 1]
    return means


@kernel()
def _smooth_loess(y: Floats, w: Floats, settings: np.ndarray, tricube: Floats, out: Floats) -> None:
    n, window, degree = len(y), settings[0], settings[1]
    size, jump = min(window, n), max(1, min(settings[2], n - 1))
    previous, cached_centre = 0, -1
    for step in range(0, n - 1 + jump, jump):
        index = min(step, n - 1)
        # As in the published algorithm, a last point between jumps keeps the previous window.
        first = max(0, min((index if step < n else previous) - window // 2, n - size))
        if index - first != cached_centre:
            cached_centre = index - first
            _set_tricube_weights(tricube, cached_centre, size, window)
        out[index] = _fit_locally(y, w, tricube, first, size, index, degree, y[index])
        slope = (out[index] - out[previous]) / max(1, index - previous)
        for i in range(previous + 1, index):
            out[i] = out[previous] + slope * (i - previous)
        previous = index


@kernel()
def _set_tricube_weights(tricube: Floats, centre: int, size: int, window: int) -> None:
    radius = max(centre, size - 1 - centre) + (window - size) // 2
    for i in range(size):
        ratio = abs(i - centre) / radius
        tricube[i] = 1.0 if ratio <= 0.001 else (1 - ratio**3) ** 3 if ratio <= 0.999 else 0.0


@kernel(fastmath={"reassoc", "contract"})
def _fit_locally(
    y: Floats,
    w: Floats,
    tricube: Floats,
    first: int,
    size: int,
    position: int,
    degree: int,
    fallback: float,
) -> float:
    """The weighted mean or line at `position`, or `fallback` where no point has any weight."""
    total = sum_x = sum_xx = sum_y = sum_xy = 0.0
    for i in range(size):
        index = np.uint64(first + i)
        weight, x = tricube[i] * w[index], float(first + i - position)
        total += weight
        sum_x += weight * x
        sum_xx += weight * x * x
        sum_y += weight * y[index]
        sum_xy += weight * x * y[index]
    if total <= 0:
        return fallback
    mean_x, mean_y = sum_x / total, sum_y / total
    variance = sum_xx / total - mean_x**2
    if degree == 0 or variance <= (0.001 * (len(y) - 1)) ** 2:
        return mean_y
    return mean_y - mean_x * (sum_xy / total - mean_x * mean_y) / variance
