"""A table's time column as one numeric axis, for series, sequences, streams and `correlate`."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta, timezone
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from distad.arrays import Floats
from distad.errors import require
from distad.io.table import Table
from distad.io.times import parse_local_times, parse_times

# The zone of timestamps that each give their own offset from UTC.
_OWN_OFFSETS = ""
# Microseconds since 1970 at the start of 1990 and of 2100.
_MIN_EPOCH_TIME, _MAX_EPOCH_TIME = 631_152_000e6, 4_102_444_800e6


def find_epoch_unit(numbers: Floats) -> int:
    """Microseconds in the unit in which all finite `numbers` lie from 1990 to 2099, or 0.

    >>> find_epoch_unit(np.array([1.7e12])), find_epoch_unit(np.array([0, 1.7e9]))
    (1000, 0)
    """
    finite = numbers[np.isfinite(numbers)]
    for unit in (1_000_000, 1000, 1) if len(finite) else ():
        if _MIN_EPOCH_TIME <= unit * finite.min() <= unit * finite.max() < _MAX_EPOCH_TIME:
            return unit
    return 0


@dataclass(frozen=True)
class Clock:
    """The type of a time column: plain numbers, or timestamps with or without a `zone`.

    Timestamps that were read from epoch numbers have the microseconds in their `epoch_unit`.
    """

    is_clock: bool
    zone: str | None
    epoch_unit: int = 0

    @classmethod
    def from_clocks(cls, clocks: Iterable[Clock | None], name: str) -> Clock:
        """The common type of the column `name` in several tables. None stands for no times."""
        known = {clock for clock in clocks if clock is not None}
        require(known, f"--time {name!r} is empty in every row")
        require(
            len({clock.is_clock for clock in known}) == 1,
            f"--time {name!r} holds numbers in some tables and timestamps in others",
        )
        require(
            len({clock.zone is None for clock in known}) == 1,
            f"--time {name!r} has a time zone in some tables and none in others",
        )
        return known.pop() if len(known) == 1 else cls(True, _OWN_OFFSETS)

    @property
    def common_zone(self) -> str | None:
        """`zone`, or UTC where each timestamp has its own offset."""
        return "UTC" if self.zone == _OWN_OFFSETS else self.zone

    def format_times(self, times: Floats, offsets: np.ndarray | None = None) -> pd.Series:
        """`times` in the input's type. Without `offsets`, timestamps are in `common_zone`."""
        if self.epoch_unit or not self.is_clock:
            times = times / (self.epoch_unit or 1)
            is_whole = np.all((times == np.rint(times)) & (np.abs(times) < 2**63))
            return pd.Series(times.astype(np.int64) if is_whole else times)
        ticks = pa.array(np.nan_to_num(times).astype(np.int64), mask=np.isnan(times))
        stamps = ticks.cast(pa.timestamp("us", self.common_zone)).to_pandas()
        if self.zone != _OWN_OFFSETS or offsets is None:
            return stamps
        local = [
            part.dt.tz_convert(timezone(timedelta(seconds=int(offset))))
            for offset, part in stamps.groupby(offsets)
        ]
        return pd.concat(local).sort_index() if local else stamps


@dataclass(frozen=True)
class TimeAxis:
    """Each row's time, as `parse_times` gives it, and its offset from UTC in seconds.

    `clock` is None if no row has a time.
    """

    times: Floats
    offsets: np.ndarray
    clock: Clock | None

    @classmethod
    def from_table(cls, table: Table, name: str, *, with_offsets: bool = False) -> Self:
        """The offsets cost a second parse, so they are zero unless `with_offsets` is set."""
        times, clocks, offsets, start = [], [], np.zeros(len(table), np.int32), 0
        for chunk in filter(len, table.chunks):
            arguments = chunk.read_time_column(name)
            parsed, lead = (
                parse_local_times(*arguments) if with_offsets else (parse_times(*arguments), None)
            )
            zone = parsed.zone
            if zone is not None and not pa.types.is_timestamp(arguments[0].type):
                zone = _OWN_OFFSETS
            if zone is not None and lead is not None:
                offsets[start : start + len(chunk)] = np.rint(lead / 1e6)
            if np.isfinite(parsed.values).any():
                clocks.append(Clock(parsed.is_clock, zone))
            times.append(parsed.values)
            start += len(chunk)
        joined = times[0] if len(times) == 1 else np.concatenate([np.zeros(0), *times])
        return cls(joined, offsets, Clock.from_clocks(clocks, name) if clocks else None)
