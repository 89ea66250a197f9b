"""Several seasons at once, from each point's phase in each cycle. No regular grid is needed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.series.seasons import compute_min_gain, find_peak_lags
from distad.detectors.series.series import (
    DAY,
    HOUR,
    WEEK,
    YEAR,
    Series,
    convert_period_to_steps,
    estimate_step,
)
from distad.kernels.compiler import kernel

# A median at one phase rejects an anomaly only among this many values.
_MIN_CYCLES = 3
_MAX_SLOTS_CORRELATED = 1 << 15
_MAX_SLOTS_PER_POINT = 4
# The last days of a month are counted from its end.
_MONTH_END_DAYS = 3
_WEEKDAY_OF_EPOCH = 3
_LEAP_DAY = 31 + 28


@dataclass(frozen=True)
class Cycle:
    """Each point's phase, below `phase_count`, in a cycle that lasts about `length` steps."""

    phases: Ints
    phase_count: int
    length: int


class Calendar:
    """The `step` of a series, each point's number of steps from the first, and its cycles."""

    def __init__(self, series: Series) -> None:
        self.series, self.step = series, estimate_step(series)
        self.steps_per_day = round(DAY / self.step) if series.is_clock else 0
        if self.steps_per_day:
            self.step = DAY / self.steps_per_day
        steps = np.rint((series.times - series.times[0]) / self.step)
        self.slots = steps.clip(0, 2.0**62).astype(np.int64)

    @cached_property
    def day_phases(self) -> Ints:
        return self.slots % self.steps_per_day

    def create_cycle(self, period: int) -> Cycle:
        return Cycle(self.slots % period, period, period)

    def find_cycles(
        self, values: Floats, min_length: int | None = None
    ) -> tuple[list[Cycle], Floats]:
        """The cycles that predict `values`, shortest first, and a rough sum of their seasons.

        The user's period is the only cycle. Otherwise the candidates are those of the calendar
        and, if none of them is significant, the peaks of the autocorrelation. With `min_length`
        they are only the calendar's cycles of at least that length.
        """
        clipped, cycles = _winsorise(values), list[Cycle]()
        season = np.zeros(len(values))
        candidates: Iterator[Cycle]
        period = convert_period_to_steps(self.series, self.step)
        if min_length:
            candidates = (cycle for cycle in self._iterate_calendar() if cycle.length >= min_length)
        elif period is None:
            candidates = self._iterate_candidates(clipped, cycles)
        else:
            candidates = iter([self.create_cycle(period)] if 2 <= period <= len(values) / 2 else [])
        for cycle in candidates:
            trend = compute_moving_means(clipped - season, cycle.length)
            residuals = _winsorise(values - season - trend)
            means, gain, correlation = _fit_phase_means(residuals, cycle.phases, cycle.phase_count)
            is_calendar = period is None and cycle.length in self._calendar_lengths
            if period or gain > compute_min_gain(
                cycle.phase_count, len(values), correlation, is_calendar
            ):
                cycles.append(cycle)
                season += means[cycle.phases]
        return cycles, season

    @cached_property
    def _calendar_lengths(self) -> list[int]:
        durations = (HOUR, DAY, WEEK, YEAR / 12, YEAR) if self.series.is_clock else ()
        return [round(duration / self.step) for duration in durations]

    def _iterate_candidates(self, values: Floats, accepted: list[Cycle]) -> Iterator[Cycle]:
        if self.series.is_clock:
            yield from (cycle for cycle in self._iterate_calendar() if cycle.length > 1)
        if accepted:
            return
        count = int(np.maximum.accumulate(self.slots).searchsorted(_MAX_SLOTS_CORRELATED))
        slots = self.slots[:count]
        if 4 * _MIN_CYCLES <= slots.max() <= _MAX_SLOTS_PER_POINT * count:
            grid = np.full(slots.max() + 1, np.nan)
            grid[slots] = values[:count]
            yield from (self.create_cycle(lag) for lag in find_peak_lags(grid) if lag > 1)

    def _iterate_calendar(self) -> Iterator[Cycle]:
        hour, day, week, month, year = self._calendar_lengths
        max_length = len(self.series) // _MIN_CYCLES
        if 0 < hour <= max_length and day == 24 * hour:
            yield self.create_cycle(hour)
        if not self.steps_per_day:
            if 0 < year <= max_length and abs(year * self.step / YEAR - 1) < 0.005:
                yield self.create_cycle(year)
            return
        if day > max_length:
            return
        yield Cycle(self.day_phases, day, day)
        days = np.floor(self.series.times / DAY).astype(np.int64)
        if len(self.series) > 1.25 * week:
            is_weekend = (days + _WEEKDAY_OF_EPOCH) % 7 >= 5
            yield Cycle(self.day_phases + day * is_weekend, 2 * day, week)
        if week <= max_length:
            yield self.create_cycle(week)
        if month > max_length:
            return
        dates = days.astype("M8[D]")
        months = dates.astype("M8[M]")
        next_months = months + np.timedelta64(1, "M")
        elapsed, remaining = (dates - months).astype(int), (next_months - dates).astype(int)
        month_days = np.where(remaining <= _MONTH_END_DAYS, 31 - remaining, elapsed)
        yield Cycle(self.day_phases + day * month_days, 31 * day, month)
        if year <= max_length:
            year_days = 31 * (months.astype(int) % 12) + elapsed
            year_days[year_days == _LEAP_DAY] -= 1
            yield Cycle(self.day_phases + day * year_days, 12 * 31 * day, year)


def estimate_seasons(detrended: Floats, cycles: list[Cycle]) -> Floats:
    """The sum of a robust season for each of `cycles`, at each point."""
    season = np.zeros(len(detrended))
    for cycle in cycles:
        season += _compute_phase_medians(detrended - season, cycle.phases, cycle.phase_count)
    return season


def _winsorise(values: Floats) -> Floats:
    """`values` clipped at their 1% quantiles or, if those are equal, at their third extremes."""
    ranked, tail = np.sort(values), min(2, len(values) // 8)
    trimmed = max(tail, len(values) // 100)
    rank = trimmed if ranked[trimmed] < ranked[-1 - trimmed] else tail
    return values.clip(ranked[rank], ranked[-1 - rank])


@kernel()
def compute_moving_means(values: Floats, window: int) -> Floats:
    """The mean of each centred window. Near an end, the nearest complete window is used."""
    window = min(window, len(values))
    means, total, before = np.empty(len(values)), 0.0, window // 2
    for index in range(window):
        total += values[index] - values[0]
    means[: before + 1] = values[0] + total / window
    for start in range(1, len(values) - window + 1):
        total += values[start + window - 1] - values[start - 1]
        means[start + before] = values[0] + total / window
    means[len(values) - window + before :] = values[0] + total / window
    return means


@kernel()
def _fit_phase_means(values: Floats, phases: Ints, phase_count: int) -> tuple[Floats, float, float]:
    """Each phase's mean, the fraction of variance explained out of sample, and the lag-1
    autocorrelation of the errors."""
    sums, counts, mean = np.zeros(phase_count), np.zeros(phase_count), values.mean()
    for index in range(len(values)):
        sums[phases[index]] += values[index] - mean
        counts[phases[index]] += 1
    total = squares = products = previous = 0.0
    for index in range(len(values)):
        value, phase = values[index] - mean, phases[index]
        error = value - (sums[phase] - value) / max(counts[phase] - 1, 1)
        total, squares, products = total + value**2, squares + error**2, products + error * previous
        previous = error
    gain = 1 - squares / total if total > 0 else 0.0
    return sums / np.maximum(counts, 1), gain, products / max(squares, 1e-300)


@kernel()
def _compute_phase_medians(values: Floats, phases: Ints, phase_count: int) -> Floats:
    """For each point, the median of the other values at its phase.

    Among three, the point itself is included, so that one anomaly cannot move the median. Two
    values give their mean, and one gives 0.
    """
    starts = np.zeros(phase_count + 1, np.int64)
    for phase in phases:
        starts[phase + 1] += 1
    starts = starts.cumsum()
    ranked, cursors = np.empty(len(values)), starts.copy()
    for index in range(len(values)):
        ranked[cursors[phases[index]]] = values[index]
        cursors[phases[index]] += 1
    for phase in range(phase_count):
        ranked[starts[phase] : starts[phase + 1]].sort()
    medians = np.zeros(len(values))
    for index in range(len(values)):
        start, value = starts[phases[index]], values[index]
        count = starts[phases[index] + 1] - start
        if count > _MIN_CYCLES:
            low, high = start + (count - 2) // 2, start + (count - 1) // 2
            low, high = low + (ranked[low] >= value), high + (ranked[high] >= value)
            medians[index] = (ranked[low] + ranked[high]) / 2
        elif count > 1:
            medians[index] = (ranked[start + (count - 1) // 2] + ranked[start + count // 2]) / 2
    return medians
