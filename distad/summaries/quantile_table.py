"""A bounded table of each column's distribution, finest in the tails."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape, require_valid
from distad.summaries.counts import CompactCounts
from distad.summaries.quantiles import Ordered, find_quantile_bins

MAX_KNOTS = 127
_TAIL_KNOTS, _LINEAR_KNOTS = 44, 18
# As a fraction of a rank's distance from the nearer end.
_RANK_TOLERANCE = 0.1


@with_schema("QuantileTable", "knots below through")
@dataclass(frozen=True)
class QuantileTable:
    """(columns, knots): ascending `knots`, and the exact counts `below` and `through` each.

    The first and last knot are the column's extremes.
    """

    knots: Floats
    below: np.ndarray
    through: np.ndarray

    @classmethod
    async def from_ordered(cls, ordered: Ordered) -> Self:
        half = (ordered.count + 1) // 2
        spaced = np.append(np.geomspace(1, half, _TAIL_KNOTS), np.linspace(1, half, _LINEAR_KNOTS))
        depths = np.unique(spaced.astype(np.int64)) - 1
        ranks = np.append(depths, ordered.count - 1 - depths[1:])
        tolerance = np.minimum(
            _RANK_TOLERANCE * np.append(depths, depths[1:]), half / _LINEAR_KNOTS / 2
        )
        inner = await ordered.near(ranks, tolerance.astype(np.int64))
        knots = np.sort(np.vstack([ordered.ends.least, inner, ordered.ends.greatest]).T, axis=1)
        return await cls.from_knots(ordered, knots)

    @classmethod
    async def from_knots(cls, ordered: Ordered, knots: Floats) -> Self:
        knots = np.ascontiguousarray(knots)
        below, through = (await ordered.columns.reduce(_count_at_knots, knots)).counts
        return cls(knots, below, through)

    @property
    def count(self) -> int:
        return int(self.through[0, -1])

    def get_quantile(self, fraction: float) -> Floats:
        """Each column's first knot with at least `fraction` of the rows at or below it."""
        indexes = find_quantile_bins(self.through, fraction * self.count)
        return self.knots[np.arange(len(indexes)), indexes]

    def bounds(self, columns: Ints, lowest: Ints, highest: Ints) -> tuple[Floats, Floats]:
        """Knots that enclose all values with codes from `lowest` to `highest`."""
        return self.knots[columns, (lowest - 1) // 2], self.knots[columns, highest // 2]

    def validate_state(self, n_features: int) -> None:
        require_shape((n_features, self.knots.shape[1]), self.knots, self.below, self.through)
        require_valid(1 < self.knots.shape[1] <= MAX_KNOTS)


def encode_ranks(values: Floats, knots: Floats) -> np.ndarray:
    """2i + 1 for a value at knot i, and 2i for one between knots i - 1 and i."""
    encoded = np.empty(values.shape, np.uint8, order="F")
    for column, (column_values, column_knots) in enumerate(zip(values.T, knots, strict=True)):
        indexes = column_knots.searchsorted(column_values)
        is_at_knot = column_knots.take(indexes, mode="clip") == column_values
        encoded[:, column] = 2 * indexes + is_at_knot
    return encoded


def _count_at_knots(ordered: Floats, knots: Floats) -> CompactCounts:
    pairs = list(zip(ordered, knots, strict=True))
    below = [values.searchsorted(column_knots) for values, column_knots in pairs]
    through = [values.searchsorted(column_knots, "right") for values, column_knots in pairs]
    return CompactCounts.from_counts(np.array([below, through]))
