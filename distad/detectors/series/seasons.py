"""The length and shape of a season, in evenly spaced values with NaN in their gaps."""

from collections.abc import Sequence

import numpy as np
from scipy import fft, ndimage

from distad.arrays import Floats
from distad.detectors.series.noise import find_gross_outliers

_MAX_SLOTS_SEARCHED = 1 << 18
# A later candidate replaces the best one only if their error ratio is below this.
_MAX_ERROR_RATIO = 0.9
# Variance below this may be periodic rounding error.
_MIN_RELATIVE_VARIANCE = 1e-20


def interpolate_gaps(values: Floats) -> Floats:
    """`values` with NaN replaced by linear interpolation."""
    observed = np.flatnonzero(~np.isnan(values))
    if len(observed) == len(values):
        return values
    return np.interp(np.arange(len(values)), observed, values[observed])


def estimate_season(values: Floats, period: int) -> Floats:
    """The winsorised mean of the detrended `values` at each phase."""
    if period == 1:
        return np.zeros(1)
    trend = _estimate_trend(np.where(find_gross_outliers(values), np.nan, values), period)
    cycles = _reshape_by_cycle(values - trend, period)
    counts = np.sum(~np.isnan(cycles), axis=0)
    ranked, phases = np.sort(cycles, axis=0), np.arange(period)
    medians = (ranked[(counts - 1) // 2, phases] + ranked[counts // 2, phases]) / 2
    offsets = cycles - medians
    bound = 2 * np.nanquantile(np.abs(offsets), 0.9)
    return interpolate_gaps(
        medians + np.nansum(offsets.clip(-bound, bound), axis=0) / counts.clip(1)
    )


def find_period(values: Floats, calendar_periods: Sequence[int] = ()) -> int:
    """The period with the lowest leave-one-cycle-out error, or 1 if none is significant.

    The candidates are `calendar_periods`, which need two cycles, and the peaks of the
    autocorrelation, which need three.

    >>> find_period(np.tile([0.0, 1.0, 5.0, 2.0, 1.0], 8))
    5
    """
    values = values[:_MAX_SLOTS_SEARCHED]
    observed = np.sort(values[~np.isnan(values)])
    if len(observed) < 8 or observed[0] == observed[-1]:
        return 1
    low, high = observed[[len(observed) // 100, -1 - len(observed) // 100]]
    period = _search_periods(values.clip(low, high) - low, calendar_periods) if low < high else 1
    # Peaks that are rarer than one value in a hundred may be the season, and not outliers.
    lowest, highest = observed[[1, -2]]
    if period == 1 and highest - lowest > 2 * (high - low):
        return _search_periods(values.clip(lowest, highest) - low, calendar_periods)
    return period


def _search_periods(values: Floats, calendar_periods: Sequence[int]) -> int:
    best = 1
    for period in dict.fromkeys([*calendar_periods, *find_peak_lags(values)]):
        if 2 <= period <= len(values) / 2:
            residuals = values - _estimate_trend(values, period)
            error, total, correlation = _compute_holdout_error(residuals, period)
            min_gain = compute_min_gain(
                period, len(values), correlation, period in calendar_periods
            )
            is_significant = (
                error < (1 - min_gain) * total
                and total > _MIN_RELATIVE_VARIANCE * np.nanmax(values) ** 2
            )
            if is_significant and (best == 1 or _is_better_period(values, period, best)):
                best = period
    return best


def compute_min_gain(period: int, count: int, correlation: float, is_calendar: bool) -> float:
    """The fraction of the variance of `count` values that a significant season explains.

    An autocorrelated series has spurious periods, especially over few cycles.
    """
    return 0.05 + (1.0 if is_calendar else 2.5) * max(0.3, correlation) * period / count


def _is_better_period(values: Floats, period: int, other: int) -> bool:
    """Both use the longer period's trend, since a shorter trend would absorb the longer season."""
    residuals = values - _estimate_trend(values, max(period, other))
    error, total, _ = _compute_holdout_error(residuals, period)
    return error + 1e-9 * total < _MAX_ERROR_RATIO * _compute_holdout_error(residuals, other)[0]


def find_peak_lags(values: Floats) -> list[int]:
    """The first and the highest of the lags at which the autocorrelation has risen again."""
    n = len(values)
    ramp, level = np.arange(n) - (n - 1) / 2, interpolate_gaps(values)
    level = level - level.mean() - ramp * (ramp @ level) / (ramp @ ramp)
    level[np.isnan(values)] = 0
    size = fft.next_fast_len(2 * n, real=True)
    products = fft.irfft(np.abs(fft.rfft(level, size)) ** 2, size)[: 2 * n // 3 + 2]
    near = products[: n // 3 + 2]
    rise = near - np.minimum.accumulate(near)
    if not rise.max() > 0:
        return []
    first = int(np.argmax(rise > 0.4 * rise.max()))
    first += int(np.argmax(rise[first : first + first // 2 + 1]))
    means = products / (n - np.arange(len(products)))
    lags = sorted({_refine_lag(means, lag) for lag in (first, int(np.argmax(rise)))})
    return [lag for lag in lags if lag <= n / 3]


def _refine_lag(correlations: Floats, lag: int) -> int:
    """The lag near `lag` whose multiples have the highest total autocorrelation."""
    lags = np.arange(lag - lag // 12, min(lag + lag // 12 + 1, len(correlations)))
    repeats = np.arange(1, min(30, (len(correlations) - 1) // lags[-1]) + 1)
    return int(lags[np.argmax(correlations[np.outer(lags, repeats)].sum(axis=1))])


def _compute_holdout_error(residuals: Floats, period: int) -> tuple[float, float, float]:
    """The leave-one-cycle-out MSE, the mean square, and the errors' autocorrelation."""
    cycles = _reshape_by_cycle(residuals, period)
    counts = np.sum(~np.isnan(cycles), axis=0)
    cycles, counts = cycles[:, counts > 1], counts[counts > 1]
    if len(counts) < 2:
        return np.inf, 0.0, 0.0
    errors = (cycles - np.nansum(cycles, axis=0) / counts) * (counts / (counts - 1))
    errors = errors[~np.isnan(errors)]
    squares = errors @ errors
    correlation = errors[1:] @ errors[:-1] / (squares or 1.0)
    return squares / len(errors), np.nansum(cycles**2) / len(errors), correlation


def _estimate_trend(values: Floats, period: int) -> Floats:
    """The moving average over one cycle, extrapolated linearly at both ends."""
    filled = interpolate_gaps(values)
    if filled is not values:  # Linear interpolation alone would bias the cycle's mean.
        cycles = _reshape_by_cycle(values, period)
        shape = np.nansum(cycles, axis=0) / np.sum(~np.isnan(cycles), axis=0).clip(1)
        season = np.resize(shape, len(values))
        filled = season + interpolate_gaps(values - season)
    means = ndimage.uniform_filter1d(filled, period)
    first, last = period // 2, len(values) - 1 - (period - 1) // 2
    run = min(period, last - first)
    start, end = (means[first + run] - means[first]) / run, (means[last] - means[last - run]) / run
    means[:first] = means[first] - start * np.arange(first, 0, -1)
    means[last:] = means[last] + end * np.arange(len(values) - last)
    return means


def _reshape_by_cycle(values: Floats, period: int) -> Floats:
    return np.append(values, np.full(-len(values) % period, np.nan)).reshape(-1, period)
