"""Each column's minimum and maximum."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.search import find_maxima
from distad.arrays import Floats
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.kernels.tiles import run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.sites.driver import merge


@with_schema("Extremes", "least greatest")
@dataclass(frozen=True)
class MinMax:
    least: Floats
    greatest: Floats

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """`rows` must have no missing values."""
        values = rows.values
        if not values.flags.c_contiguous:
            return cls(values.min(axis=0, initial=np.inf), values.max(axis=0, initial=-np.inf))

        def reduce_block(span: slice) -> MinMax:
            extremes = cls.create_empty(values.shape[1])
            update_extremes(values, span.start, span.stop, extremes.least, extremes.greatest)
            return extremes

        return merge(run_blocks(reduce_block, values))

    @classmethod
    def create_empty(cls, *shape: int) -> Self:
        """The identity of `merge`."""
        return cls(np.full(shape, np.inf), np.full(shape, -np.inf))

    def merge(self, other: Self) -> MinMax:
        return MinMax(
            np.minimum(self.least, other.least), np.maximum(self.greatest, other.greatest)
        )

    async def aggregate(self, aggregator: Aggregator) -> MinMax:
        ends = np.array([-self.least, self.greatest], float)
        negated, greatest = await find_maxima(aggregator, "negated minima and maxima", ends)
        return MinMax(0.0 - negated, greatest)

    def validate_state(self, n_features: int) -> None:
        require_shape((n_features,), self.least, self.greatest)


@kernel()
def update_extremes(values: Floats, start: int, stop: int, minima: Floats, maxima: Floats) -> None:
    """NumPy is slow to reduce the first axis of a narrow row-major matrix."""
    for row in values[start:stop]:
        for column in range(len(row)):
            minima[column] = min(minima[column], row[column])
            maxima[column] = max(maxima[column], row[column])
