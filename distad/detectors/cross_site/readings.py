"""A partition's times, values and keys. They never leave the site."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from distad.arrays import Floats
from distad.errors import require
from distad.io import text
from distad.io.rows import MAX_VALUE
from distad.io.table import Table
from distad.io.time_axis import Clock, TimeAxis


@dataclass(frozen=True)
class Readings:
    """NaN stands for a time or value that is empty or infinite."""

    times: Floats
    clocks: frozenset[Clock]
    values: Floats
    keys: pa.ChunkedArray | None

    def __getitem__(self, rows: Any) -> Readings:
        keys = self.keys
        if keys is not None:
            keys = keys[rows] if isinstance(rows, slice) else keys.take(rows)
        return Readings(self.times[rows], self.clocks, self.values[rows], keys)

    @classmethod
    def from_table(
        cls, table: Table, names: Sequence[str], time: str | None, key: str | None
    ) -> Self:
        """If `time` is None, a row's position is its time."""
        if time:
            axis = TimeAxis.from_table(table, time)
            times, clock = axis.times, axis.clock
        else:
            times, clock = table.positions().astype(float), Clock(is_clock=False, zone=None)
        values = (
            table.read_matrix(names) if names and len(table) else np.ones((len(table), len(names)))
        )
        keys = text.without_missing(table.text(key)) if key else None
        require(
            key is None or not (values < 0).any(), "spread cannot sum a column with negative values"
        )
        return cls(
            _mask_infinite(times), frozenset(filter(None, [clock])), _mask_infinite(values), keys
        )


def _mask_infinite(values: Floats) -> Floats:
    return np.where(np.abs(values) <= MAX_VALUE, values, np.nan)
