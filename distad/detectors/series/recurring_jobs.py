"""Tolerance for daily jobs whose start drifts."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from distad.arrays import Floats
from distad.detectors.series.cycles import Calendar

_MAX_BINS_PER_DAY, _MIN_BINS_PER_DAY, _MIN_DAYS = 288, 12, 3
_MAX_CELLS_PER_POINT = 4
# At a job, the usual range within three bins is this many times that of the whole day.
_MIN_RANGE_RATIO = 6
# A run may exceed the usual one by this fraction of its height.
_HEIGHT_TOLERANCE = 0.5
_MAX_MISSED_FRACTION = 0.15


@dataclass(frozen=True)
class JobTolerance:
    """For each point: the range that a job explains, and the height of a missed run, or NaN."""

    lower: Floats
    upper: Floats
    missed: Floats


def find_job_tolerance(calendar: Calendar, detrended: Floats) -> JobTolerance | None:
    """None if no time of day has a sharp change on most days.

    A day has bins of at least five minutes and one step, and a job may move by one bin.
    """
    steps_per_day = calendar.steps_per_day
    bin_count = min(steps_per_day, _MAX_BINS_PER_DAY)
    if bin_count < _MIN_BINS_PER_DAY or len(detrended) < _MIN_DAYS * steps_per_day:
        return None
    day_count = int(calendar.slots.max()) // steps_per_day + 1
    if not _MIN_DAYS <= day_count <= _MAX_CELLS_PER_POINT * len(detrended) / bin_count:
        return None
    cells = calendar.slots * bin_count // steps_per_day
    extremes = np.full((2, day_count * bin_count), -np.inf)
    np.maximum.at(extremes[0], cells, detrended)
    np.maximum.at(extremes[1], cells, -detrended)
    nearby = ndimage.maximum_filter1d(extremes, 3, axis=1).reshape(2, day_count, bin_count)
    is_observed = np.isfinite(nearby[0])
    counts = is_observed.sum(axis=0)
    medians = np.sort(nearby, axis=1)[:, -1 - counts // 2, np.arange(bin_count)]
    upper, lower = medians[0], -medians[1]
    ranges = nearby.sum(axis=0)[is_observed]
    is_job = counts >= _MIN_DAYS
    is_job &= upper - lower > _MIN_RANGE_RATIO * ranges.clip(max=np.max(upper - lower)).mean()
    if not is_job.any():
        return None
    upper, lower = np.where(is_job, upper, np.nan), np.where(is_job, lower, np.nan)
    # An empty bin may hold the run.
    highest = ndimage.maximum_filter1d(
        np.where(np.isfinite(extremes[0]), extremes[0], np.inf), 5, mode="constant", cval=np.inf
    )
    margin = _HEIGHT_TOLERANCE * (upper - lower)
    is_missed = highest.reshape(day_count, bin_count) < lower + margin / 2
    is_missed &= is_missed.sum(axis=0) <= max(1, _MAX_MISSED_FRACTION * day_count)
    is_missed &= counts > _MIN_DAYS
    bins = cells % bin_count
    missed = np.where(is_missed.ravel()[cells], upper[bins], np.nan)
    return JobTolerance((lower - margin)[bins], (upper + margin)[bins], missed)
