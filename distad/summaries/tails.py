"""Each column's few lowest and highest values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.io.rows import Rows
from distad.kernels.parallel import map_parallel


@dataclass(frozen=True)
class Tails:
    """Up to `size` values from each end of a column, the most extreme first."""

    size: int
    low: Floats
    high: Floats

    @classmethod
    def from_columns(cls, rows: Rows, columns: Ints, sizes: Ints) -> tuple[Tails, ...]:
        def select_tails(index: int) -> Tails:
            ordered, size = np.sort(rows.values[:, columns[index]]), int(sizes[index])
            return cls(size, ordered[:size].copy(), ordered[::-1][:size].copy())

        indexes = range(len(columns))
        is_large = len(rows) > 1 << 14
        return tuple(
            map_parallel(select_tails, indexes) if is_large else map(select_tails, indexes)
        )

    def merge(self, other: Self) -> Tails:
        low = np.sort(np.concatenate([self.low, other.low]))
        high = np.sort(np.concatenate([self.high, other.high]))[::-1]
        return Tails(self.size, low[: self.size], high[: self.size])
