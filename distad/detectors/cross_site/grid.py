"""The time buckets that all sites share."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from distad.aggregation.search import find_maxima
from distad.arrays import Floats, Ints
from distad.detectors.cross_site.readings import Readings
from distad.detectors.cross_site.site_queries import query_sites
from distad.detectors.series.series import DAY, SECOND
from distad.errors import InputError, require
from distad.io.time_axis import Clock
from distad.sites import Sites, gather
lazy from distad.federation.member import Member

_CLOCK_STEPS = SECOND * np.outer([1, 60], [1, 2, 5, 10, 15, 30]).ravel()
_CLOCK_STEPS = np.append(_CLOCK_STEPS, DAY / 24 * np.array([1, 2, 3, 6, 12, 24, 48, 168]))
_STEP_SAMPLE_SIZE = 512
# A site with no regular step gets buckets of about this many rows, so that few are empty.
_IRREGULAR_ROWS = 4


@dataclass(frozen=True)
class Grid:
    """`count` buckets of `width` from `origin`."""

    origin: float
    width: float
    count: int
    clock: Clock

    def assign_buckets(self, times: Floats) -> Ints:
        # The epsilon corrects rounding errors: 0.3 / 0.1 is slightly below 3.
        indices = np.floor((times - self.origin) / self.width + 1e-6)
        return np.clip(indices, 0, self.count - 1).astype(np.int64)

    def get_start_times(self, buckets: Any) -> pd.Index:
        times = self.origin + self.width * np.asarray(buckets, float)
        is_integral = self.clock.is_clock or self.origin % 1 == self.width % 1 == 0
        return pd.Index(self.clock.format_times(times) if is_integral else times)

    def compute_local_positions(self, clock: Clock) -> Floats:
        """Each bucket's position in the local time of `clock`, which daylight saving shifts."""
        buckets = np.arange(self.count, dtype=float)
        if clock.zone is None:
            return buckets
        local_times = (
            self.get_start_times(buckets).tz_convert(clock.common_zone).tz_localize(None).asi8
        )
        return (local_times - local_times[0]) / self.width

    def summarize_buckets(self) -> dict[str, Any]:
        every = str(pd.Timedelta(self.width, "us")) if self.clock.is_clock else self.width
        return {"every": every, "buckets": self.count}


class _Extent(NamedTuple):
    first: float
    last: float
    step: float
    clocks: list[Clock]


@dataclass(frozen=True)
class _TimeSample:
    """The earliest distinct times, which give the sampling step independently of the split."""

    earliest: Floats
    last: float
    clocks: frozenset[Clock]

    @classmethod
    def from_readings(cls, readings: Readings) -> Self:
        times = np.unique(readings.times[~np.isnan(readings.times)])
        return cls(times[:_STEP_SAMPLE_SIZE], times.max(initial=-np.inf), readings.clocks)

    def merge(self, other: Self) -> _TimeSample:
        earliest = np.union1d(self.earliest, other.earliest)[:_STEP_SAMPLE_SIZE]
        return _TimeSample(earliest, max(self.last, other.last), self.clocks | other.clocks)

    def compute_extent(self) -> tuple[Any, ...]:
        gaps, step = np.diff(self.earliest), 0.0
        if len(gaps) >= 2:
            step = np.quantile(gaps, 0.5, method="lower")
            if np.mean(np.abs(gaps - step) <= 0.2 * step) < 0.4:
                step *= _IRREGULAR_ROWS
        elif len(gaps):
            step = gaps[0]
        return self.earliest.min(initial=np.inf), self.last, step, sorted(self.clocks, key=str)


async def build_grid(
    readings: Sites,
    name: str,
    every: Any,
    target_count: int,
    max_count: int,
    member: Member | None = None,
) -> tuple[Grid, list[Clock]]:
    """The grid and each site's clock. If `every` is None, about `target_count` buckets at most."""
    extents = [
        _Extent(*reply)
        for reply in await query_sites(
            readings.view(_TimeSample.from_readings), _TimeSample.compute_extent
        )
    ]
    if member:
        extents = await _share_extent(member, extents[0])
    clock = Clock.from_clocks((clock for extent in extents for clock in extent.clocks), name)
    first, last = min(e.first for e in extents), max(e.last for e in extents)
    if every is None:
        width = _choose_width([e.step for e in extents], (last - first) / target_count, clock)
    else:
        width = _parse_width(every, clock)
    offset = 0.0
    if zone := clock.common_zone:
        offset = pd.Timestamp(int(first), unit="us", tz=zone).utcoffset().total_seconds() * SECOND
    origin = np.floor((first + offset) / width + 1e-6) * width - offset
    count = np.floor((last - origin) / width + 1e-6) + 1
    require(
        count <= max_count,
        f"{count:,.0f} time buckets is over the limit of {max_count:,}; widen --every",
    )
    clocks = [extent.clocks[0] if extent.clocks else clock for extent in extents]
    return Grid(float(origin), float(width), int(count), clock), clocks


async def _share_extent(member: Member, own: _Extent) -> list[_Extent]:
    """Each site's step and clocks, with the first and last time of the whole federation."""
    clocks = [(clock.is_clock, clock.zone) for clock in own.clocks]
    (negated_first, last), replies = await gather(
        find_maxima(
            member.aggregator, "negated first and last time", np.array([-own.first, own.last])
        ),
        member.aggregator.disclose("sampling step and time zones", [float(own.step), clocks]),
    )
    return [
        _Extent(-negated_first, last, step, [Clock(*fields) for fields in clocks])
        for step, clocks in replies
    ]


def _parse_width(every: Any, clock: Clock) -> float:
    number = None
    with suppress(TypeError, ValueError):
        number = float(every)
    if not clock.is_clock:
        if number is None or not 0 < number < np.inf:
            raise InputError(f"--time holds numbers, so --every must be one above 0, not {every!r}")
        return number
    with suppress(TypeError, ValueError):
        if number is None and (width := pd.Timedelta(every) / pd.Timedelta(1, "us")) >= 1:
            return width
    raise InputError(f"--every must be a duration such as 30s, 5min, 1h or 7D, not {every!r}")


def _choose_width(steps: list[float], min_width: float, clock: Clock) -> float:
    """The largest of `steps` within 16 times their median, raised to `min_width` and rounded."""
    median_step = np.median([step for step in steps if step] or [0])
    step = max(step for step in steps if step <= 16 * median_step)
    requested = max(step, min_width) or 1.0
    if clock.is_clock and requested > _CLOCK_STEPS[-1]:
        return DAY * np.ceil(requested / DAY)
    round_widths = 10 ** np.floor(np.log10(requested)) * np.array([1, 2, 5, 10])
    if clock.is_clock and requested >= SECOND:
        round_widths = _CLOCK_STEPS
    exact = float(f"{step:.3g}") if not clock.is_clock else SECOND * round(step / SECOND)
    if step >= min_width and step and abs(exact - step) <= 1e-6 * step:
        return exact
    return round_widths[np.searchsorted(round_widths, 0.95 * requested)]
