"""Default limits from a series' own errors, for detectors whose bands assume Gaussian noise.

A band that is right for Gaussian noise of one size is left as it is.
"""

from dataclasses import replace

import numpy as np

from distad.arrays import Floats
from distad.detectors.series.bands import NoiseModel
from distad.detectors.series.base import Fit, SeriesDetector
from distad.detectors.series.cycles import Calendar, estimate_seasons
from distad.detectors.series.level_shifts import estimate_rough_level
from distad.detectors.series.recurring_jobs import find_job_tolerance
from distad.detectors.series.seasonal_model import choose_level_window, fit_band_with_jobs
from distad.detectors.series.series import Series
from distad.detectors.series.tails import extrapolate_tail, invert_half_normal, mask_typical
from distad.kernels.compiler import kernel

# A local detector's tail is fitted to this many earlier scores, once there are enough.
HISTORY_LENGTH, _MIN_HISTORY = 2000, 200
_TAIL_FRACTIONS, _MIN_RANK = (0.003, 0.01, 0.03), 3
# Scores below this fraction of the limit are left as they are.
_UNCHANGED_FRACTION = 0.8
# The relative sampling error of a limit, times the root of the number of points, at two sigma.
_LIMIT_ERROR = 8.0
_MIN_TREND_WINDOW = 13
# A model's own band allows for its errors of fit, so it is narrowed only by at least this factor.
_MIN_NARROWING = 2.0


def adapt_band(model: SeriesDetector, series: Series, fit: Fit) -> Fit:
    """`fit` with a band for the noise of `series`. A local detector's stays causal and bounded."""
    if len(series) < _MIN_HISTORY or np.ndim(fit.expected) == 0:
        return fit
    if model.is_local:
        signed = fit.compute_signed_scores(series.values) / model.limit
        return replace(fit, scale=fit.scale * _compute_widening(signed, model.alpha, model.limit))
    return _refit_band(model, series, fit)


def _refit_band(model: SeriesDetector, series: Series, fit: Fit) -> Fit:
    """Adds the calendar seasons that `fit` lacks, daily jobs, and noise by level and phase."""
    values, calendar = series.values, Calendar(series)
    expected = np.asarray(fit.expected)
    cycles = [calendar.create_cycle(fit.period)] if fit.period > 1 else []
    if model.removes_season and series.is_clock and series.period is None:
        missing, _ = calendar.find_cycles(values - expected, min_length=fit.period + 1)
        expected = expected + estimate_seasons(values - expected, missing)
    level, jobs = np.zeros(len(values)), None
    if calendar.steps_per_day > 1:
        level = estimate_rough_level(values, choose_level_window(calendar, cycles))
        jobs = find_job_tolerance(calendar, values - level)
    noise_model = NoiseModel(calendar, cycles, expected, 1e-3 * np.min(fit.scale))
    expected = noise_model.reweight_level(expected, max(fit.period | 1, _MIN_TREND_WINDOW))
    slack = np.zeros(len(values))
    band = fit_band_with_jobs(noise_model, level, expected - level, slack, jobs, model.alpha)
    # The band is widened only if the model's own is often reached.
    sizes = np.abs(fit.compute_signed_scores(values)) / model.limit
    is_reached = sizes[mask_typical(sizes)].max() > _UNCHANGED_FRACTION
    widest = fit.scale * (1 + _LIMIT_ERROR / np.sqrt(len(values))) if is_reached else np.inf
    # Without a full season, the errors are mostly misfit, and their local size is no guide.
    narrowest = fit.scale / _MIN_NARROWING if model.removes_season else 0.0
    below, above = (
        np.where((scale > widest) | (scale < narrowest), scale, fit.scale)
        for scale in (band.below / model.limit, band.above / model.limit)
    )
    # A model's own scale has floors for rounding, which an exact fit would lack.
    floor = np.min(fit.scale) / 20
    below, above = np.maximum(below, floor), np.maximum(above, floor)
    return replace(fit, expected=band.expected, scale=above, scale_below=below)


@kernel()
def _compute_widening(signed: Floats, alpha: float, gaussian_limit: float) -> Floats:
    """The factor on each point's scale, for `signed` scores whose Gaussian limit is 1.

    Scores from `_UNCHANGED_FRACTION` up to the limit of the earlier scores are compressed to 1.
    """
    factors, low = np.ones(len(signed)), _UNCHANGED_FRACTION
    for index in range(_MIN_HISTORY, len(signed)):
        size = abs(signed[index])
        if size > low:
            history = signed[max(0, index - HISTORY_LENGTH) : index] * np.sign(signed[index])
            limit = _estimate_past_limit(history, alpha / 2, gaussian_limit)
            if limit > 1 + _LIMIT_ERROR / np.sqrt(len(history)):
                compressed = low + (1 - low) * (size - low) / (limit - low)
                factors[index] = limit if size > limit else size / compressed
    return factors


@kernel()
def _estimate_past_limit(history: Floats, alpha: float, gaussian_limit: float) -> float:
    """The upper limit from the peaks of `history`. A run of high scores counts once."""
    ranks = [max(int(fraction * len(history)), _MIN_RANK) for fraction in _TAIL_FRACTIONS]
    highest, peak = np.zeros(ranks[-1]), 0.0
    for score in history:
        if score * gaussian_limit > 1:
            peak = max(peak, score)
            continue
        position = len(highest) - 1
        if peak > highest[position]:
            while position and highest[position - 1] < peak:
                highest[position], position = highest[position - 1], position - 1
            highest[position] = peak
        peak = 0.0
    ranks = [rank for rank in ranks if highest[rank - 1] > 0]
    if not len(ranks):
        return 0.0
    z = np.array([invert_half_normal(2 * rank / len(history)) for rank in ranks])
    log_scales = np.log(np.array([highest[rank - 1] for rank in ranks]) / z)
    return extrapolate_tail(z * z / 2, log_scales, len(history) / 15, invert_half_normal(2 * alpha))
