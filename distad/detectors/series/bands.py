"""Bands around any expected values, for noise of varying size and of any distribution."""

from dataclasses import dataclass

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.series.base import compute_gaussian_limit
from distad.detectors.series.cycles import Calendar, Cycle, compute_moving_means
from distad.detectors.series.tails import estimate_tail_limit, mask_typical
from distad.kernels.compiler import kernel

_MAX_LEVEL_BINS, _MIN_POINTS_PER_BIN, _MAX_PHASE_BINS = 12, 25, 24
# A magnitude counts as at most this many times the mean of its bin.
_CLIP_MULTIPLE = 3.0
# No side of a band is narrower than Gaussian noise of its mean magnitude needs. The magnitudes of
# discrete values omit their many zeros, so they overstate the deviation.
_SIGMAS_PER_MAGNITUDE, _DISCRETE_SIGMAS_PER_MAGNITUDE = 1.25, 1.0
_MIN_NOISE_RATIO, _MIN_NONZERO_FRACTION = 4.0, 0.9
# Runs of errors with one sign give few independent values, so their band is this much wider.
_CORRELATION_MARGIN = 0.6
_MIN_STEP_COUNT, _MIN_TIE_FRACTION = 10, 0.1
_ROUNDING = 1e-13
# A slope with the level, or one bin's difference, is real from this many standard errors.
_SIGNIFICANT_ERRORS = 5.0
# A noise estimate that is too low raises false alarms, so it gets this many standard errors more.
_MARGIN_ERRORS = 1.5
# The variance of the log of a mean magnitude, times its count; and the multiple that chance gives.
_LOG_VARIANCE, _CHANCE_MULTIPLE = 0.6, 2.5


@dataclass(frozen=True)
class Band:
    """Normal values lie within `below` and `above` of `expected`."""

    expected: Floats
    below: Floats
    above: Floats

    def score_values(self, values: Floats) -> Floats:
        """Signed distances, which are 1 or -1 on the edges of the band."""
        residuals = values - self.expected
        return residuals / np.where(residuals < 0, self.below, self.above)


class NoiseModel:
    """Groups the points of a series by their `expected` level, and by their phase in a cycle.

    Errors below `resolution` count as none.
    """

    def __init__(
        self, calendar: Calendar, cycles: list[Cycle], expected: Floats, resolution: float
    ) -> None:
        self._values = values = calendar.series.values
        ranked = np.sort(expected)
        self._resolution = max(resolution, _ROUNDING * abs(ranked[len(ranked) // 2]), 1e-150)
        self._heights = (expected - ranked[0]) / (ranked[-1] - ranked[0] or 1.0)
        self._quantum = _estimate_quantum(values)
        count = max(1, min(_MAX_LEVEL_BINS, len(values) // _MIN_POINTS_PER_BIN))
        # Quantiles separate a quiet night, and even edges the higher levels.
        quantiles = ranked[np.arange(1, count) * len(ranked) // count]
        even = ranked[0] + (ranked[-1] - ranked[0]) * np.array([0.25, 0.5, 0.75])
        edges = np.append(quantiles[quantiles < even[0]], even)
        self._groupings = [_assign_bins(expected, edges + self._resolution)]
        if calendar.steps_per_day > 1 and len(values) >= 3 * calendar.steps_per_day:
            cycles = [Cycle(calendar.day_phases, calendar.steps_per_day, calendar.steps_per_day)]
        for cycle in cycles[:1]:
            self._groupings.append(cycle.phases * _MAX_PHASE_BINS // cycle.phase_count)

    def fit_band(self, expected: Floats, slack: tuple[Floats, Floats], alpha: float) -> Band:
        """A band that a fraction `alpha` of normal points leave.

        `slack` is the distance below and above `expected` that is no error.
        """
        errors = _compute_errors(self._values, expected, *slack, self._resolution)
        noise = self._estimate_noise(errors)
        clipped = (errors / noise).clip(-1, 1)
        correlation = max(clipped[1:] @ clipped[:-1], 0) / max(clipped @ clipped, 1)
        if quantum := self._quantum:  # A continuity correction.
            errors = np.sign(errors) * (np.maximum(np.abs(errors), quantum) + quantum / 2)
        standardised = errors / noise
        noise *= 1 + _CORRELATION_MARGIN * correlation
        sigmas = _DISCRETE_SIGMAS_PER_MAGNITUDE if quantum else _SIGMAS_PER_MAGNITUDE
        floor = sigmas * compute_gaussian_limit(alpha)
        below, above = (
            noise * max(estimate_tail_limit(side, alpha / 2), floor) + distance
            for side, distance in zip((-standardised, standardised), slack, strict=True)
        )
        return Band(expected, below, above)

    def reweight_level(self, expected: Floats, window: int) -> Floats:
        """`expected` plus the precision-weighted mean of the clipped residuals in each `window`.

        Without it, the noise at a peak would reach a quiet night through their common level. If
        the noise varies little, or many residuals are zero, `expected` is returned as it is.
        """
        zeros = np.zeros(len(expected))
        errors = _compute_errors(self._values, expected, zeros, zeros, self._resolution)
        if np.count_nonzero(errors) < _MIN_NONZERO_FRACTION * len(errors):
            return expected
        for _ in range(2):
            noise = self._estimate_noise(errors)
            if noise.max() < _MIN_NOISE_RATIO * noise.min():
                break
            weights = (noise.min() / noise).clip(1e-3) ** 2
            clipped = errors.clip(-2 * noise, 2 * noise)
            offsets = compute_moving_means(weights * clipped, window)
            offsets /= compute_moving_means(weights, window)
            expected, errors = expected + offsets, errors - offsets
        return expected

    def _estimate_noise(self, errors: Floats) -> Floats:
        """The mean size of the non-zero `errors` of points like each one."""
        magnitudes = np.abs(errors)
        magnitudes *= mask_typical(magnitudes)
        if self._quantum:
            magnitudes[magnitudes > 0] = magnitudes[magnitudes > 0].clip(self._quantum / 2)
        if not magnitudes.any():
            return np.full(len(errors), self._resolution)
        noise = _fit_noise_line(self._heights, magnitudes, self._groupings[0])
        for bins in self._groupings:
            _rescale_noise(noise, magnitudes, bins)
        return noise


def _estimate_quantum(values: Floats) -> float:
    """The smallest difference between values that often repeat, as counts do; otherwise 0."""
    step_count = np.count_nonzero(values[1:] != values[:-1])
    if not _MIN_STEP_COUNT <= step_count < (1 - _MIN_TIE_FRACTION) * len(values):
        return 0.0
    return float(np.diff(np.unique(values)).min())


@kernel()
def _assign_bins(values: Floats, edges: Floats) -> Ints:
    """The number of `edges` below each value."""
    bins = np.zeros(len(values), np.int64)
    for edge in edges:
        for index in range(len(values)):
            bins[index] += values[index] > edge
    return bins


@kernel()
def _compute_errors(
    values: Floats,
    expected: Floats,
    slack_below: Floats,
    slack_above: Floats,
    resolution: float,
) -> Floats:
    """The residuals beyond the slack, or 0 within `resolution` of it."""
    errors = np.empty(len(values))
    for index in range(len(values)):
        residual = values[index] - expected[index]
        size = max(residual - slack_above[index], -residual - slack_below[index])
        errors[index] = np.copysign(size, residual) if size > resolution else 0.0
    return errors


@kernel()
def _compute_clipped_means(magnitudes: Floats, bins: Ints) -> tuple[Floats, Floats]:
    """The clipped mean and the count of the non-zero `magnitudes` in each bin."""
    size = bins.max() + 1
    means, counts = np.full(size, np.inf), np.zeros(size)
    for index in range(len(bins)):
        counts[bins[index]] += magnitudes[index] > 0
    for _ in range(3):
        sums = np.zeros(size)
        for index in range(len(bins)):
            sums[bins[index]] += min(magnitudes[index], _CLIP_MULTIPLE * means[bins[index]])
        means = sums / np.maximum(counts, 1)
    return means, counts


@kernel()
def _fit_noise_line(heights: Floats, magnitudes: Floats, bins: Ints) -> Floats:
    """The noise as a rising line in `heights`, fitted to the bins' means; or else all ones."""
    means, counts = _compute_clipped_means(magnitudes, bins)
    centres = np.zeros(len(means))
    for index in range(len(bins)):
        if magnitudes[index] > 0:
            centres[bins[index]] += heights[index] / counts[bins[index]]
    means /= means.max()
    weights = counts / (_LOG_VARIANCE * np.maximum(means, 1e-6) ** 2)
    centre, mean = (
        (weights * centres).sum() / weights.sum(),
        (weights * means).sum() / weights.sum(),
    )
    precision = (weights * (centres - centre) ** 2).sum()
    slope = (weights * (centres - centre) * means).sum() / max(precision, 1e-300)
    if not slope * np.sqrt(precision) > _SIGNIFICANT_ERRORS:
        return np.ones(len(heights))
    line = (
        mean
        + slope * (heights - centre)
        + _MARGIN_ERRORS * np.abs(heights - centre) / np.sqrt(precision)
    )
    return np.maximum(line, 0.7 * means[counts > 0].min())


@kernel()
def _rescale_noise(noise: Floats, magnitudes: Floats, bins: Ints) -> None:
    """Multiply `noise` by the clipped mean of the non-zero `magnitudes / noise` in each bin.

    The bins' log means are shrunk together, unless they vary far more than chance would make them.
    """
    means, counts = _compute_clipped_means(magnitudes / noise, bins)
    overall = (means * counts).sum() / counts.sum()
    differences = np.log(np.where(counts > 0, means / overall, 1.0))
    bin_count = np.count_nonzero(counts)
    scatter = (counts * differences**2).sum() - _CHANCE_MULTIPLE * _LOG_VARIANCE * bin_count
    variance = max(scatter, 0.0) / counts.sum()
    weights = variance / (variance + _LOG_VARIANCE / np.maximum(counts, 1))
    weights[counts * differences**2 > _SIGNIFICANT_ERRORS**2 * _LOG_VARIANCE] = 1
    margins = _MARGIN_ERRORS * np.sqrt(weights * _LOG_VARIANCE / np.maximum(counts, 1))
    means = overall * np.exp(weights * differences + margins)
    for index in range(len(bins)):
        noise[index] *= means[bins[index]]
