"""Seasons plus a level, and the points that they do not explain."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.series.bands import Band, NoiseModel
from distad.detectors.series.cycles import Calendar, Cycle, estimate_seasons
from distad.detectors.series.level_shifts import (
    Shift,
    compute_level_slack,
    compute_moving_medians,
    estimate_rough_level,
    find_shifts,
)
from distad.detectors.series.recurring_jobs import JobTolerance, find_job_tolerance
from distad.detectors.series.series import Series
from distad.summaries.range_precision import find_runs

KINDS = ("spike", "seasonal", "level-shift", "temporary-change", "shape", "relation")
SPIKE, SEASONAL, LEVEL_SHIFT, TEMPORARY_CHANGE, SHAPE, RELATION = range(1, len(KINDS) + 1)

# The level is the median of three cycles, within these numbers of points.
_MIN_LEVEL_WINDOW, _MAX_LEVEL_WINDOW = 61, 4321
SPIKE_WINDOW = 7
# A shift that is reversed within this fraction of the series is one temporary change.
_MAX_CHANGE_FRACTION = 1 / 8
# Errors below this fraction of the seasonal range may be those of the fit.
_RESOLUTION = 1e-3


@dataclass(frozen=True)
class SeasonalFit:
    """`signed` are scores whose limit is 1, negative where the value is low.

    `spikes` are the distances from the median of the nearest points, without the seasons. `is_job`
    marks the times of day at which a job runs.
    """

    band: Band
    signed: Floats
    kinds: Ints
    spikes: Floats
    is_job: Bools
    period: int


def fit_seasonal_model(series: Series, alpha: float) -> SeasonalFit:
    """Each point is compared with the seasons plus the level, and with its nearest points."""
    values, calendar = series.values, Calendar(series)
    cycles, season = calendar.find_cycles(values)
    window = choose_level_window(calendar, cycles)
    if cycles:
        season = estimate_seasons(values - estimate_rough_level(values - season, window), cycles)
    adjusted = values - season
    level = compute_moving_medians(adjusted, window)
    shifts = find_shifts(adjusted, level, window, alpha)
    level_slack = compute_level_slack(level, window)
    if shifts:
        pieces = np.split(adjusted, [shift.index for shift in shifts])
        levels = [compute_moving_medians(piece, window) for piece in pieces]
        level = np.concatenate(levels)
        level_slack = np.concatenate([compute_level_slack(piece, window) for piece in levels])

    expected, local_level = level + season, compute_moving_medians(adjusted, SPIKE_WINDOW)
    noise_model = NoiseModel(calendar, cycles, expected, _RESOLUTION * np.ptp(season))
    if cycles:
        level = level + (noise_model.reweight_level(expected, window) - expected)
    jobs = find_job_tolerance(calendar, values - level)
    band = fit_band_with_jobs(noise_model, level, season, level_slack, jobs, alpha / 2)
    local_slack = compute_level_slack(local_level, SPIKE_WINDOW)
    local_band = noise_model.fit_band(
        local_level + season, _add_job_slack(local_slack, season, jobs), alpha / 2
    )
    signed, local_signed = band.score_values(values), local_band.score_values(values)
    kinds = _name_kinds(values, signed, expected if cycles or jobs else None)
    # A point that only its neighbours reveal gets their band.
    is_local = (np.abs(local_signed) > 1) & (np.abs(signed) <= 1)
    for name, array in vars(band).items():
        array[is_local] = getattr(local_band, name)[is_local]
    kinds[is_local] = SPIKE
    signed = np.where(np.abs(local_signed) > np.abs(signed), local_signed, signed)
    _mark_shifts(shifts, band, signed, kinds)
    period = max((c.length for c in cycles), default=1)
    is_job = ~np.isnan(jobs.upper) if jobs else np.zeros(len(values), bool)
    return SeasonalFit(band, signed, kinds, adjusted - local_level, is_job, period)


def fit_band_with_jobs(
    noise_model: NoiseModel,
    level: Floats,
    season: Floats,
    slack: Floats,
    jobs: JobTolerance | None,
    alpha: float,
) -> Band:
    """The band around `level + season`. It admits early and late runs, and expects missed ones."""
    slack_below, slack_above = _add_job_slack(slack, season, jobs)
    if jobs:
        is_missed = ~np.isnan(jobs.missed)
        season = np.where(is_missed, jobs.missed, season)
        slack_below = np.where(is_missed, slack, slack_below)
    return noise_model.fit_band(level + season, (slack_below, slack_above), alpha)


def _add_job_slack(
    slack: Floats, season: Floats, jobs: JobTolerance | None
) -> tuple[Floats, Floats]:
    if jobs is None:
        return slack, slack
    return np.fmax(slack, season - jobs.lower), np.fmax(slack, jobs.upper - season)


def choose_level_window(calendar: Calendar, cycles: list[Cycle]) -> int:
    longest = max((cycle.length for cycle in cycles), default=1)
    length = min(longest, calendar.steps_per_day or longest)
    return min(max(3 * length | 1, _MIN_LEVEL_WINDOW), _MAX_LEVEL_WINDOW)


def _name_kinds(values: Floats, signed: Floats, seasonal_values: Floats | None) -> Ints:
    """A value is `SEASONAL` if the model expects such values at another time."""
    kinds = np.full(len(values), SPIKE)
    for start, stop in zip(*find_runs(np.abs(signed) > 1), strict=True):
        if stop - start > SPIKE_WINDOW // 2:
            kinds[start:stop] = TEMPORARY_CHANGE
    if seasonal_values is not None:
        lowest, highest = seasonal_values.min(), seasonal_values.max()
        margin = (highest - lowest) / 10
        kinds[(lowest - margin <= values) & (values <= highest + margin)] = SEASONAL
    return kinds


def _mark_shifts(shifts: list[Shift], band: Band, signed: Floats, kinds: Ints) -> None:
    """Flag the first point of a lasting shift, and every point of a temporary change."""
    is_reversal = False
    for shift, following in pairwise([*shifts, None]):
        assert shift is not None
        if is_reversal:
            is_reversal = False
            continue
        span, kind = slice(shift.index, shift.index + 1), LEVEL_SHIFT
        if following and 0.5 < -following.size / shift.size < 2:
            is_reversal = following.index - shift.index <= _MAX_CHANGE_FRACTION * len(signed)
            if is_reversal:
                span, kind = slice(shift.index, following.index), TEMPORARY_CHANGE
        band.expected[span] -= shift.size
        signed[span], kinds[span] = np.copysign(shift.score, shift.size), kind
