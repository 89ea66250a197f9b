"""Whether the rows beyond a gap in some score are a group of their own, and in which columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.io.rows import Rows
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.quantiles import Ordered
from distad.summaries.scores import Scored

# Of a group, the fraction that must lie at one end of a column.
_MIN_AGREEMENT = 0.5


@dataclass(frozen=True)
class GroupColumns:
    """`sides[group, column]` is 1 or -1 if most of a group is at that end of a continuous column.

    A column is continuous if its three quartiles differ.
    """

    sides: Ints
    has_discrete_columns: bool

    @classmethod
    async def from_cuts(cls, rows: Sites, scored: Sites, cuts: Floats, sizes: Ints) -> Self:
        """A group is the `sizes[i]` rows that score above `cuts[i]`."""
        ordered = await Ordered.from_magnitudes(rows.view(_select_finite_numbers))
        margins = 1.25 * sizes / max(ordered.count, int(sizes.max())) + 0.01
        levels = np.clip([0.0, 0.25, 0.5, 0.75, 1.0, *margins, *(1 - margins)], 0, 1)
        last = np.maximum(ordered.column_counts - 1, 0)
        ranks = (levels[:, None] * last).astype(np.int64)
        quartiles, lows, highs = np.split(
            await ordered.near(ranks, np.broadcast_to(last // 200, ranks.shape)), [5, 5 + len(cuts)]
        )
        is_continuous = np.all(np.diff(quartiles[1:4], axis=0) > 0, axis=0)
        is_constant = (quartiles[0] == quartiles[4]) & (ordered.column_counts > 0)
        counts = (await rows.zip(scored).reduce(_count_at_ends, cuts, lows, highs)).value
        is_low, is_high = counts * is_continuous >= _MIN_AGREEMENT * sizes[:, None]
        return cls(np.where(is_high, 1, -1 * is_low), not np.all(is_continuous | is_constant))

    @property
    def is_separate(self) -> Bools:
        """Flags, small counts and categories leave gaps among normal scores.

        So in a table that has such columns, a group must lie at one end of a continuous one.
        """
        return self.sides.any(axis=1) | (not self.has_discrete_columns)


def _select_finite_numbers(rows: Rows) -> Floats:
    """The finite rows, with their categorical columns empty."""
    values = rows.drop_infinite().values.copy()
    values[:, list(rows.categorical)] = np.nan
    return values


def _count_at_ends(
    rows: Rows, scored: Scored, cuts: Floats, lows: Floats, highs: Floats
) -> ArraySum:
    """(2, cuts, columns): the rows above each cut that are below `lows`, and above `highs`."""
    groups = [rows.select(scored.above(cut).ids).values for cut in cuts]
    below = [np.sum(group < low, axis=0) for group, low in zip(groups, lows, strict=True)]
    above = [np.sum(group > high, axis=0) for group, high in zip(groups, highs, strict=True)]
    return ArraySum(np.array([below, above]))
