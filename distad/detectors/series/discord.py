"""Discords, from the matrix profile."""

from functools import partial
from typing import Annotated

import numpy as np

from distad.arrays import Bools, Floats
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.series.base import Fit, SeriesDetector, SeriesTraits
from distad.detectors.series.series import Grid, Series
from distad.detectors.series.windows import compute_past_moments
from distad.kernels.compiler import kernel
from distad.kernels.parallel import get_thread_count, map_parallel

_WINDOW_WITHOUT_SEASON, _MIN_WINDOW = 32, 16
_DIAGONAL_BATCH_SIZE = 512
# Running sums are recomputed after this many window lengths, to bound rounding errors.
_WINDOWS_PER_BAND = 32
_MIN_SPREAD = 0.1
# With a larger fraction of gaps, as in business days, the points are treated as consecutive.
_MAX_GAP_FRACTION = 0.08


@with_parameters
class Discord(SeriesDetector):
    """The subsequences of `window` steps that are farthest from any that they do not overlap.

    `window` defaults to the period. Discords do not overlap each other either. Each is scored at
    its first point, by how far its distance lies above the median; other points score 0.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    window : int, optional
        The length of a subsequence, in steps.

    References
    ----------
    Yeh and others, "Matrix profile I: all pairs similarity joins for time series", 2016.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> load = np.sin(np.arange(600) * np.pi / 12) + np.random.default_rng(0).normal(0, 0.05, 600)
    >>> load[400:424] = np.abs(load[400:424])
    >>> table = pd.DataFrame({"t": np.arange(600), "load": load})
    >>> (row,) = distad.detect(table, Discord(window=24), time="t", top=1).anomalies["row"]
    >>> 376 < row < 424
    True
    """

    traits = SeriesTraits(name="discord", finds="a stretch whose shape occurs nowhere else")
    kinds = ("discord",)
    max_points = 1_000_000

    window: Annotated[int | None, Count(4, 100_000)] = None

    @property
    def min_points(self) -> int:
        return 3 * (self.window or _MIN_WINDOW)

    def fit(self, series: Series) -> Fit:
        grid = Grid.from_series(series)
        if np.isnan(grid.values).mean() > _MAX_GAP_FRACTION:
            grid = Grid.from_series(Series(np.arange(len(series), dtype=float), series.values))
        n, period = len(grid.values), 1 if self.window else grid.period
        seasonal_window = period * -(-_MIN_WINDOW // period)
        window = self.window or min(
            seasonal_window if period > 1 else _WINDOW_WITHOUT_SEASON, n // 3
        )
        if not 4 <= window <= n // 3:
            return Fit()
        distances = compute_matrix_profile(grid.fill_gaps(), window, np.isnan(grid.values))
        if np.isnan(distances).all():
            return Fit()
        median, high = np.nanquantile(distances, [0.5, 0.75])
        spread = max((high - median) / 0.6745, _MIN_SPREAD * median, 1e-3)
        scores, ends = np.zeros(len(series)), np.full(len(series), -1)
        latest_slots, is_taken = np.maximum.accumulate(grid.slots), np.zeros(n, bool)
        candidates = np.flatnonzero(distances > median)
        for start in candidates[
            np.argsort(-distances[candidates].round(9), kind="stable")
        ].tolist():
            if not is_taken[start]:
                is_taken[max(0, start - window + 1) : start + window] = True
                first, stop = np.searchsorted(latest_slots, [start, start + window])
                scores[first], ends[first] = (distances[start] - median) / spread, stop - 1
        return Fit(scores=scores, kinds=(ends >= 0).astype(np.int64), ends=ends, period=period)


def compute_matrix_profile(values: Floats, window: int, missing: Bools) -> Floats:
    """Each window's z-normalised distance to the nearest that it does not overlap.

    It is NaN for a window of which over a tenth is `missing`. Two flat windows are at distance 0,
    and a flat one is sqrt(window) from any other.
    """
    count, centred = len(values) - window + 1, values - np.median(values)
    means, deviations = (
        line[window:] for line in compute_past_moments(np.append(centred, 0.0), window)
    )
    gaps = np.cumsum(np.append(0, missing))
    is_usable = gaps[window:] - gaps[:count] <= window // 10
    is_flat = is_usable & (deviations == 0)
    norms = np.where(is_usable & ~is_flat, deviations * np.sqrt(window - 1), np.nan)
    # Along a diagonal, the covariance increases by half[i] * sums[j] + half[j] * sums[i].
    half = np.append(0.0, (centred[window:] - centred[: count - 1]) / 2)
    sums = np.append(0.0, (centred[window:] - means[1:]) + (centred[: count - 1] - means[:-1]))
    starts, threads = np.arange(0, count, _WINDOWS_PER_BAND * window), get_thread_count()
    search = partial(
        _find_max_correlations, centred, np.array([means, half, sums, 1 / norms]), window
    )
    best = np.max(map_parallel(search, [starts[i::threads].copy() for i in range(threads)]), axis=0)
    if len(flats := np.flatnonzero(is_flat)):
        indices = np.arange(count)
        has_flat = (indices - flats[0] >= window) | (flats[-1] - indices >= window)
        best = np.maximum(
            best, np.where(is_flat, 0.5 + 0.5 * has_flat, np.where(has_flat, 0.5, -2))
        )
    return np.sqrt(2 * window * np.where(is_usable & (best > -2), 1 - best, np.nan).clip(0))


@kernel(fastmath={"contract"})
def _find_max_correlations(
    values: Floats, terms: Floats, window: int, starts: np.ndarray
) -> Floats:
    """Each window's maximum correlation, over pairs that begin in the bands at `starts`."""
    means, half, sums, inverse = terms[0], terms[1], terms[2], terms[3]
    count = len(means)
    best, covariances = np.full(count, -2.0), np.empty(_DIAGONAL_BATCH_SIZE)
    for start in starts:
        for lag in range(window, count - start, _DIAGONAL_BATCH_SIZE):
            covariances[:] = 0.0
            for k in range(window):
                offset = values[start + k] - means[start]
                for d in range(min(_DIAGONAL_BATCH_SIZE, count - start - lag)):
                    j = np.uint64(start + lag + d)
                    covariances[d] += offset * (values[j + np.uint64(k)] - means[j])
            for i in range(start, min(start + _WINDOWS_PER_BAND * window, count - lag)):
                width = min(_DIAGONAL_BATCH_SIZE, count - i - lag)
                own_half, own_sum = (half[i], sums[i]) if i > start else (0.0, 0.0)
                own_inverse, own_best, improved_count = inverse[i], best[i], 0
                for d in range(width):
                    j = np.uint64(i + lag + d)
                    covariances[d] += own_half * sums[j] + own_sum * half[j]
                    correlation = covariances[d] * own_inverse * inverse[j]
                    best[j] = correlation if correlation > best[j] else best[j]
                    # A count vectorises, and a maximum does not.
                    improved_count += correlation > own_best
                for d in range(width if improved_count else 0):
                    correlation = covariances[d] * own_inverse * inverse[i + lag + d]
                    own_best = correlation if correlation > own_best else own_best
                best[i] = own_best
    return best
