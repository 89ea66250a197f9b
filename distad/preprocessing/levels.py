"""The frequent categories of each categorical column, numbered by descending frequency."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints, locate
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_indexes, require_shape
from distad.sites import Sites
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.categories import Categories

# A rarer category is not kept, so that no statistic of a category describes fewer rows.
_MIN_LEVEL_ROWS = MIN_PINNED_ROWS


@dataclass(frozen=True)
class _ManyCategories(Categories):
    most = 1 << 15
    uses_rare_counts = False


@with_schema("Levels", "dropped_bits keys codes counts")
@dataclass(frozen=True)
class Levels:
    """The category with the hash `keys[i]` has the code `codes[i]`, and `counts[code]` rows.

    Every other category has the code `len(counts)`. `keys` ascend, and lack their `dropped_bits`.
    """

    dropped_bits: int
    keys: Ints
    codes: Ints
    counts: Ints

    @classmethod
    async def fit(cls, rows: Sites, column_count: int) -> tuple[Self, ...]:
        """One for each of the `column_count` categorical columns."""
        if not column_count:
            return ()
        return tuple(map(cls.from_categories, await rows.reduce(_count_categories)))

    @classmethod
    def from_categories(cls, categories: Categories) -> Self:
        counts = categories.tally.wide
        is_frequent = counts >= _MIN_LEVEL_ROWS
        order = np.argsort(-counts[is_frequent], kind="stable")
        keys = categories.keys[is_frequent]
        return cls(categories.dropped, keys, np.argsort(order), counts[is_frequent][order])

    def encode(self, hashes: Floats) -> Ints:
        inverse, distinct = pd.factorize(hashes, use_na_sentinel=False)
        matched, indexes = locate(distinct.astype(np.int64) >> self.dropped_bits, self.keys)
        codes = np.full(len(distinct), len(self.counts))
        codes[matched] = self.codes[indexes]
        return codes[inverse]

    def validate_state(self) -> None:
        require_shape((len(self.keys),), self.keys, self.codes, self.counts)
        require_indexes(self.codes, len(self.counts))
        require_indexes(self.dropped_bits, 65)


def count_leading_levels(levels: tuple[Levels, ...], min_rows: float, max_total: int) -> Ints:
    """How many levels of each column have `min_rows` and are among the most frequent of all."""
    counts = np.sort(np.concatenate([np.zeros(0), *(column.counts for column in levels)]))[::-1]
    if len(counts) > max_total:
        min_rows = max(min_rows, counts[max_total] + 1)
    return np.array([np.sum(column.counts >= min_rows) for column in levels], np.int64)


def _count_categories(rows: Rows) -> tuple[Categories, ...]:
    return _ManyCategories.from_columns(rows)
