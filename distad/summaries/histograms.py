"""Bins that are common to all sites, and their counts."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.kernels.tiles import TILE_ROWS, run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape, require_valid
from distad.sites import Sites
from distad.sites.driver import merge
from distad.summaries.counts import ArraySum
from distad.summaries.extremes import MinMax
from distad.summaries.quantiles import Ordered

# Integers often lie on an edge. Lowering the edges by this fraction of a bin keeps them in the
# same bin after a change of units.
EDGE_TOLERANCE = 1e-6
OUTER_BINS = 12
_SAMPLE_ROWS = 2048


@with_schema("Bins", "low width count")
@dataclass(frozen=True)
class Bins:
    """`count` equal bins per column, from `low`; the last one includes its upper edge.

    Each side has `OUTER_BINS` more, each twice as wide as the previous one; the last is unbounded.
    `low` and `width` may have a leading segment axis.
    """

    low: Floats
    width: Floats
    count: int

    @classmethod
    def between(cls, low: Floats, high: Floats, count: int, default_width: Floats) -> Self:
        return cls(low, np.where(high > low, (high - low) / count, default_width), count)

    @classmethod
    async def from_bulk(cls, rows: Sites, count: int, extremes: MinMax, scale: Floats) -> Self:
        """Bins over each column's range, up to two interdecile ranges past the outer deciles."""
        sample = await Ordered.of(rows.sample(_SAMPLE_ROWS))
        low, high = extremes.least, extremes.greatest
        if sample.count:
            decile_rank = sample.count // 10
            ranks = np.array([decile_rank, sample.count - 1 - decile_rank])
            low, high = await sample.near(ranks, np.full(2, decile_rank // 4))
        # A column in which most rows have one value keeps its whole range.
        margin = np.where(high > low, 2 * (high - low), np.inf)
        return cls.from_clipped_range(low - margin, high + margin, count, extremes, scale)

    @classmethod
    def from_clipped_range(
        cls, low: Floats, high: Floats, count: int, extremes: MinMax, scale: Floats
    ) -> Self:
        """Bins over the intersection of `[low, high]` and the range of `extremes`."""
        low, high = np.maximum(extremes.least, low), np.minimum(extremes.greatest, high)
        return cls.between(low, high, count, scale)

    def allocate_counts(self) -> Ints:
        """A zero for each bin, including the outer bins."""
        return np.zeros((*self.low.shape, self.count + 2 * OUTER_BINS), np.int64)

    def validate_counts(self, shape: tuple[int, ...], counts: np.ndarray) -> None:
        """Check stored bins, one set for each element of `shape`, against their `counts`."""
        require_shape(shape, self.low, self.width)
        require_shape((*shape, self.count + 2 * OUTER_BINS), counts)
        require_valid(self.count > 0, np.all(np.isfinite(self.low + self.width) & (self.width > 0)))


def compute_histogram(rows: Rows, bins: Bins) -> ArraySum:
    """Counts of complete rows, as (columns, bins), with the outer bins at either end."""

    def count_block(span: slice) -> ArraySum:
        counts = bins.allocate_counts()
        count_in_bins(rows.values, span.start, span.stop, bins.low, bins.width, counts)
        return ArraySum(counts)

    return merge(run_blocks(count_block, rows.values))


@kernel(inline="always")
def locate_bin(position: float, count: int) -> tuple[np.uint32, float]:
    """The bin index `position` widths above the low edge, and the widths outside the range."""
    excess = max(-position, position - count)
    if excess <= EDGE_TOLERANCE:
        return np.uint32(OUTER_BINS + min(int(position + EDGE_TOLERANCE), count - 1)), 0.0
    outer_index = int(min(math.log2(1 + excess) + EDGE_TOLERANCE, OUTER_BINS - 1))
    index = OUTER_BINS - 1 - outer_index if position < 0 else OUTER_BINS + count + outer_index
    return np.uint32(index), excess


@kernel()
def count_in_bins(
    values: Floats, start: int, stop: int, low: Floats, width: Floats, counts: Ints
) -> None:
    """Add the rows from `start` to `stop` to `counts`, which has the shape (columns, bins)."""
    count = counts.shape[1] - 2 * OUTER_BINS
    for first in range(start, stop, TILE_ROWS):
        rows = values[first : min(first + TILE_ROWS, stop)]
        for column in range(values.shape[1]):
            edge, inverse_width, column_counts = low[column], 1.0 / width[column], counts[column]
            for row in range(len(rows)):
                column_counts[locate_bin((rows[row, column] - edge) * inverse_width, count)[0]] += 1
