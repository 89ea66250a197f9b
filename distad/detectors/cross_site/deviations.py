"""Each site's deviation from its baseline, by bucket and by window."""

from dataclasses import dataclass

import numpy as np

from distad.arrays import Floats
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.baseline import remove_baseline
from distad.detectors.cross_site.buckets import MIN_BUCKETS, Panel

# The cap on one site's z-score, so that a single site cannot cause an event.
Z_CAP = 4.0
_WINDOW_LENGTHS = (1, 2, 3, 5, 8, 13, 21, 34)
_MIN_WINDOW_COUNT = 12
_MIN_COVERAGE = 0.75
_MIN_TIED_FRACTION = 0.15


@dataclass(frozen=True)
class Deviations:
    """`values` are z-scores of shape (buckets, sites).

    `noise_scale` is the relative noise level.
    """

    values: Floats
    noise_scale: Floats


def compute_deviations(panel: Panel, column: int) -> Deviations:
    means, counts = panel.means[column].copy(), panel.counts[column]
    coverage = counts / robust.compute_quantile(np.where(counts, counts, np.nan), 0.5)
    # A bucket in which a site starts or stops covers only a part of any cycle.
    is_empty = np.pad(counts == 0, ((1, 1), (0, 0)), constant_values=True)
    means[(is_empty[:-2] | is_empty[2:]) & (coverage < _MIN_COVERAGE)] = np.nan
    is_short = robust.count_observed(means) < MIN_BUCKETS // 2
    # Means of a constant differ by rounding errors.
    variation = np.sqrt(robust.compute_mean((means - robust.compute_quantile(means, 0.5)) ** 2))
    means[:, is_short | (variation <= 1e-14 * robust.compute_mean(np.abs(means)))] = np.nan
    residuals, baseline = remove_baseline(
        robust.standardise_columns(_dither_ties(means)), panel.grid, panel.clocks
    )
    residuals[:, robust.compute_mean(residuals**2) < 1e-12] = np.nan
    residuals *= np.sqrt(np.minimum(coverage, 1))
    residuals = robust.divide_or_nan(residuals, robust.estimate_scale(residuals))
    return Deviations(residuals, _fit_noise_scale(residuals, baseline))


def _dither_ties(values: Floats) -> Floats:
    """Add uniform jitter of one step to heavily tied columns, so that their ranks are uniform."""
    median = np.take_along_axis(
        np.sort(values, axis=0), robust.count_observed(values)[None] // 2, axis=0
    )
    distances = np.abs(values - median)
    steps = np.nan_to_num(np.fmin.reduce(np.where(distances > 0, distances, np.nan), axis=0))
    steps[np.sum(distances == 0, axis=0) < _MIN_TIED_FRACTION * robust.count_observed(values)] = 0
    return values + steps * np.random.default_rng(0).uniform(-0.5, 0.5, values.shape)


def _fit_noise_scale(residuals: Floats, baseline: Floats) -> Floats:
    magnitudes = np.minimum(np.abs(residuals), 4)
    level = np.where(np.isnan(residuals), np.nan, baseline)
    level -= robust.compute_mean(level)
    slope = robust.divide_or_nan(
        robust.compute_mean(level * magnitudes),
        robust.compute_mean(level**2) * robust.compute_mean(magnitudes),
    )
    return np.maximum(1 + np.nan_to_num(slope) * level, 0.3)


def compute_shift_evidence(values: Floats, *, gaussian: bool) -> Floats:
    """A matrix whose sum over a window is the best test of a shift in it, under AR(1) noise.

    With A the filter that turns a series into its innovations, this is A'A values. Across a gap
    the correlation decays with the gap's length. `gaussian` takes normal scores of the innovations.
    """
    buckets, is_observed = np.arange(len(values))[:, None], ~np.isnan(values)
    latest = np.maximum.accumulate(np.where(is_observed, buckets, -1), axis=0)
    before = np.vstack([np.full_like(latest[:1], -1), latest[:-1]])
    has_previous = is_observed & (before >= 0)
    previous = np.where(has_previous, np.take_along_axis(values, before, axis=0), np.nan)
    gaps = np.where(has_previous, buckets - before, np.nan)
    gaps /= robust.compute_quantile(gaps, 0.5)
    current, lagged = (np.where(gaps <= 1, part.clip(-3, 3), np.nan) for part in (values, previous))
    correlation = robust.divide_or_nan(
        2 * robust.compute_mean(current * lagged), robust.compute_mean(current**2 + lagged**2)
    )
    decay = np.where(has_previous, np.nan_to_num(correlation).clip(0, 0.999) ** gaps, 0)
    noise = np.sqrt(1 - decay**2)
    innovations = robust.standardise_columns((values - decay * np.nan_to_num(previous)) / noise)
    evidence = (robust.to_normal_scores(innovations) if gaussian else innovations) / noise
    evidence[before[has_previous], np.nonzero(has_previous)[1]] -= (decay * evidence)[has_previous]
    return evidence - robust.compute_mean(evidence.clip(-4 / noise, 4 / noise))


def list_window_lengths(buckets: int) -> list[int]:
    return [length for length in _WINDOW_LENGTHS if length * _MIN_WINDOW_COUNT <= buckets]


def sum_windows(values: Floats, length: int) -> Floats:
    """Row i of the result is `values[i : i + length].sum(axis=0)`."""
    cumulative = np.cumsum(np.concatenate([np.zeros_like(values[:1]), values]), axis=0)
    return cumulative[length:] - cumulative[:-length]


def score_windows(evidence: Floats, length: int) -> Floats:
    """Each site's z-score for each window, relative to its other windows of that `length`."""
    counts = sum_windows(~np.isnan(evidence) * 1.0, length)
    counts[counts == 0] = np.nan
    # Under autocorrelation, a window with gaps has nearly the variance of a complete one.
    counts = np.maximum(counts, robust.compute_quantile(counts, 0.5))
    sums = sum_windows(np.nan_to_num(evidence), length) / np.sqrt(counts)
    return robust.divide_or_nan(sums, robust.estimate_scale(sums))
