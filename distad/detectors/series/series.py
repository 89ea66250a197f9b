"""A single time series, and its resampling to a regular grid."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.config.incidents import parse_duration
from distad.detectors.series.noise import find_gross_outliers
from distad.detectors.series.seasons import estimate_season, find_period, interpolate_gaps
from distad.errors import require

SECOND = 1e6
HOUR = 3600 * SECOND
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365.2425 * DAY
_SIXTIETHS = np.array([1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30])
_ROUND_STEPS = np.concatenate(
    [SECOND * _SIXTIETHS, 60 * SECOND * _SIXTIETHS, HOUR * _SIXTIETHS[:8], [DAY, WEEK]]
)
_MONTHS = YEAR / 12 * np.array([1, 2, 3, 4, 6, 12])
# Longer gaps, in steps, are shortened by whole seasons.
_MAX_GAP_LENGTH = 10_000
_MAX_SLOTS_PER_POINT, _BASE_SLOT_LIMIT = 20, 2_000_000


@dataclass(frozen=True)
class Series:
    """Finite `values` in order of time.

    With `is_clock`, `times` are local times in microseconds, so they decrease when daylight saving
    ends. `period` is the user's season, in steps or as a duration.
    """

    times: Floats
    values: Floats
    is_clock: bool = False
    period: int | str | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, span: slice) -> Series:
        return replace(self, times=self.times[span], values=self.values[span])


@dataclass(frozen=True)
class Grid:
    """`slots` has each point's index in `values`, which are `step` apart and NaN in gaps.

    The period is estimated from the first `n_training` slots only.
    """

    series: Series
    step: float
    slots: Ints
    values: Floats
    n_training: int

    @classmethod
    def from_series(cls, series: Series) -> Self:
        """Points that share a slot are averaged."""
        step = estimate_step(series)
        slots = _assign_slots(series, step)
        with np.errstate(invalid="ignore"):
            values = np.bincount(slots, series.values) / np.bincount(slots)
        return cls(series, step, slots, values, len(values))

    @classmethod
    def from_history(cls, series: Series, training_count: int) -> Self:
        """A causal grid. The first `training_count` points set the step; past slots are final."""
        step = estimate_step(series[:training_count])
        slots = _assign_slots(series, step)
        latest_slots = np.maximum.accumulate(slots)
        is_first = np.diff(latest_slots, prepend=-1) > 0
        values = np.full(latest_slots[-1] + 1, np.nan)
        values[slots[is_first]] = series.values[is_first]
        return cls(series, step, slots, values, int(latest_slots[training_count - 1]) + 1)

    @cached_property
    def period(self) -> int:
        """The period in slots. It is 1 if there is no season, or fewer than two cycles."""
        if period := convert_period_to_steps(self.series, self.step):
            return period if 2 * period <= self.n_training else 1
        cycles = np.array([HOUR, DAY, WEEK, YEAR] if self.series.is_clock else []) / self.step
        calendar_periods = [
            round(cycle) for cycle in cycles if abs(cycle - round(cycle)) < 0.005 * cycle
        ]
        return find_period(self.values[: self.n_training], calendar_periods)

    @property
    def cycles(self) -> float:
        """The mean number of training values at each phase, and at least 2."""
        return max(2.0, np.count_nonzero(~np.isnan(self.values[: self.n_training])) / self.period)

    def compute_season(self) -> Floats:
        """The seasonal component in each slot."""
        return np.resize(
            estimate_season(self.values[: self.n_training], self.period), len(self.values)
        )

    def mask_outliers(self) -> Grid:
        """A grid with gross outliers set to NaN. Peaks that recur every season are kept."""
        if not find_gross_outliers(self.values).any():
            return self
        values = np.where(
            find_gross_outliers(self.values - self.compute_season()), np.nan, self.values
        )
        return replace(self, series=replace(self.series, period=self.period), values=values)

    def fill_gaps(self) -> Floats:
        """`values` with each gap interpolated after removing the season."""
        if not np.isnan(self.values).any():
            return self.values
        season = self.compute_season()
        return season + interpolate_gaps(self.values - season)


def estimate_step(series: Series) -> float:
    """The median interval, or the round interval or number of months that it is close to."""
    intervals = np.diff(series.times)
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return 1.0
    middle = (len(intervals) - 1) // 2
    step = float(np.partition(intervals, middle)[middle])
    if series.is_clock:
        for steps, tolerance in ((_ROUND_STEPS, 0.03), (_MONTHS, 0.09)):
            if len(close := steps[np.abs(step / steps - 1) < tolerance]):
                return float(close[0])
    # Jitter in the timestamps cancels in a mean, so the grid does not drift away from them.
    return float(intervals[np.abs(intervals - step) < step / 2].mean())


def convert_period_to_steps(series: Series, step: float) -> int | None:
    if isinstance(series.period, str):
        return max(1, round(parse_duration(series.period) / step))
    return series.period


def _assign_slots(series: Series, step: float) -> Ints:
    slots = np.maximum(np.rint((series.times - series.times[0]) / step), 0)
    if slots[-1] > _MAX_GAP_LENGTH + len(slots):
        cycle = convert_period_to_steps(series, step) or 1
        if series.is_clock and series.period is None:
            cycle = round(WEEK / step) if step <= DAY else 1
        excess = np.maximum(np.diff(slots, prepend=0) - _MAX_GAP_LENGTH, 0)
        slots -= np.cumsum(excess // cycle * cycle)
    require(
        slots.max() <= _BASE_SLOT_LIMIT + _MAX_SLOTS_PER_POINT * len(slots),
        "a series is almost all gaps at its usual interval; resample it, "
        "or use a detector that needs no even steps, such as rolling-hampel",
    )
    return slots.astype(np.int64)
