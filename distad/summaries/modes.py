"""Which columns are constant except in a few rows. Their covariances would reveal those rows."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.search import find_maxima
from distad.arrays import Bools, Floats, Ints
from distad.coroutines import gather
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.serialization.schemas import with_schema
from distad.sites.placement import MIN_PINNED_ROWS

MAX_DEVIATING_ROWS = MIN_PINNED_ROWS - 1
_HASH_BITS, _COLUMN_BITS = 24, 20
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@with_schema("ModeCounts", "row_counts keys counts")
@dataclass(frozen=True)
class ModeCounts:
    """For each group of rows and each column, the values that all but at most four rows have.

    A key packs the group, the column and a hash of the value. A value that a part omits cannot
    qualify in the whole, so merging is exact. Most columns have no such value, and cost nothing.
    """

    takes_several_rounds: ClassVar[bool] = True

    row_counts: Ints
    keys: Ints
    counts: Ints

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """One group of complete rows."""
        return cls.from_runs(rows.values, np.array([[0, 0, len(rows)]]), 1)

    @classmethod
    def from_runs(cls, values: Floats, runs: Ints, group_count: int) -> Self:
        """Each of `runs` is a group index, and the start and stop of that group's rows."""
        row_counts = np.zeros(group_count, np.int64)
        row_counts[runs[:, 0]] = runs[:, 2] - runs[:, 1]
        groups, columns, rows, counts = _find_modes(values, runs).T
        return cls(row_counts, _pack_keys(groups, columns, values[rows, columns]), counts.copy())

    @classmethod
    def from_columns(cls, row_count: int, columns: Ints, modes: Floats, counts: Ints) -> Self:
        """One group, in which `counts` rows have the value `modes` in `columns`."""
        return cls(np.array([row_count]), _pack_keys(0 * columns, columns, modes), counts)

    @classmethod
    def create_empty(cls, group_count: int) -> Self:
        return cls(np.zeros(group_count, np.int64), *np.zeros((2, 0), np.int64))

    def split_for_masking(self) -> tuple[ModeCounts, ModeCounts]:
        return self, self.create_empty(len(self.row_counts))

    def merge(self, other: Self) -> ModeCounts:
        row_counts, keys = self.row_counts + other.row_counts, np.append(self.keys, other.keys)
        if not len(keys):
            return ModeCounts(row_counts, keys, self.counts)
        keys, indexes = np.unique(keys, return_inverse=True)
        counts = np.bincount(indexes, np.append(self.counts, other.counts)).astype(np.int64)
        is_kept = row_counts[_unpack_keys(keys)[0]] - counts <= MAX_DEVIATING_ROWS
        return ModeCounts(row_counts, keys[is_kept], counts[is_kept])

    async def aggregate(self, aggregator: Aggregator, column_count: int = 0) -> ModeCounts:
        """Without the values' hashes, so a column may qualify by another value at each site."""
        if not column_count:
            last_column = _unpack_keys(self.keys)[1].max(initial=0, keepdims=True)
            column_count = 1 + int((await find_maxima(aggregator, "columns", 1.0 * last_column))[0])
        row_counts, deviating = await gather(
            aggregator.add("rows", self.row_counts),
            aggregator.add("rows off the mode, up to 5", self.count_deviating_rows(column_count)),
        )
        groups, columns = np.nonzero(deviating <= MAX_DEVIATING_ROWS)
        keys = _pack_keys(groups, columns, np.zeros(len(groups)))
        return ModeCounts(row_counts, keys, row_counts[groups] - deviating[groups, columns])

    def count_deviating_rows(self, column_count: int) -> Ints:
        """(groups, columns): the rows that differ from the mode, up to five.

        In a group of under five rows all of them count, since other sites may have another mode.
        """
        sizes = np.minimum(self.row_counts, MIN_PINNED_ROWS)
        deviating = np.repeat(sizes[:, None], column_count, axis=1)
        groups, columns = _unpack_keys(self.keys)
        np.minimum.at(deviating, (groups, columns), self.row_counts[groups] - self.counts)
        return np.where(sizes[:, None] < MIN_PINNED_ROWS, sizes[:, None], deviating)

    def match_modes(self, groups: Ints, column: int, values: Floats) -> Bools:
        """Whether each of `values` is the most frequent one of its group, in `column`."""
        order = np.argsort(-self.counts, kind="stable")
        modes = self.keys[order][np.unique(self.keys[order] >> _HASH_BITS, return_index=True)[1]]
        is_large = self.row_counts[groups] >= MIN_PINNED_ROWS
        return np.isin(_pack_keys(groups, np.full_like(groups, column), values), modes) & is_large

    def find_near_constant(self) -> tuple[Ints, Ints]:
        """The groups and columns in which one to four rows differ from a repeated value."""
        groups, columns = _unpack_keys(self.keys)
        is_near_constant = (self.counts > 1) & (self.counts < self.row_counts[groups])
        return groups[is_near_constant], columns[is_near_constant]

    def drop_unique_values(self) -> ModeCounts:
        """Without the hashes of values that one row has, which a group of five rows would list."""
        return ModeCounts(self.row_counts, self.keys[self.counts > 1], self.counts[self.counts > 1])

    def reorder_columns(self, order: Ints) -> ModeCounts:
        """Column `order[i]` becomes column i."""
        _, columns = _unpack_keys(self.keys)
        keys = self.keys + ((np.argsort(order)[columns] - columns) << _HASH_BITS)
        return ModeCounts(self.row_counts, keys, self.counts)


def _pack_keys(groups: Ints, columns: Ints, values: Floats) -> Ints:
    bits = (values + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
    hashes = ((bits ^ (bits >> 32)) * _HASH_MULTIPLIER) >> (64 - _HASH_BITS)
    return (((groups << _COLUMN_BITS) + columns) << _HASH_BITS) + hashes.astype(np.int64)


def _unpack_keys(keys: Ints) -> tuple[Ints, Ints]:
    """Groups and columns."""
    return np.divmod(keys >> _HASH_BITS, 1 << _COLUMN_BITS)


@kernel()
def _find_modes(values: Floats, runs: Ints) -> Ints:
    """For each qualifying value: its group, its column, its first row and its count."""
    found = [0][:0]
    for group, start, stop in runs:
        for column in range(values.shape[1]):
            # A qualifying value first occurs in one of the first five rows.
            for first in range(start, min(stop, start + MAX_DEVIATING_ROWS + 1)):
                value, deviating = values[first, column], 0
                for row in range(start, stop):
                    if values[row, column] != value:
                        deviating += 1
                        if deviating > MAX_DEVIATING_ROWS:
                            break
                    elif row < first:  # Already counted.
                        break
                else:
                    for field in (group, column, first, stop - start - deviating):
                        found.append(field)
    return np.array(found).reshape(-1, 4)
