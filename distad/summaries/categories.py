"""Counts of categories, in bounded memory."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.search import count_frequent_keys, find_maxima
from distad.arrays import Floats, Ints, locate
from distad.coroutines import gather
from distad.io.rows import Rows
from distad.io.text import HASH_BITS
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_indexes, require_shape
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.counts import CompactCounts


@with_schema("Categories", "dropped keys tally")
@dataclass(frozen=True)
class Categories:
    """Row counts by the hash of the category, without its `dropped` lowest bits.

    Bits are dropped only until at most `most` keys remain. That number depends on the
    set of categories alone, so every split ends with the same keys and counts.
    """

    most: ClassVar[int] = 4096
    # Whether a model depends on the counts of categories of under five rows.
    uses_rare_counts: ClassVar[bool] = True

    dropped: int
    keys: Ints
    tally: CompactCounts

    @classmethod
    def from_columns(cls, rows: Rows) -> tuple[Self, ...]:
        """One summary per categorical column."""
        factorized = (pd.factorize(rows.values[:, column]) for column in rows.categorical)
        return tuple(
            cls.from_counts(keys.astype(np.int64), np.bincount(codes)) for codes, keys in factorized
        )

    @classmethod
    def from_counts(cls, keys: Ints, counts: Ints, dropped: int = 0) -> Self:
        order = np.argsort(keys, kind="stable")
        keys, counts = keys[order], counts[order]
        while len(starts := np.flatnonzero(np.diff(keys, prepend=-1))) > cls.most:
            keys, dropped = keys >> 1, dropped + 1
        return cls(
            dropped, keys[starts], CompactCounts.from_counts(np.add.reduceat(counts, starts))
        )

    def merge(self, other: Self) -> Self:
        dropped = max(self.dropped, other.dropped)
        keys = np.concatenate([part.keys >> (dropped - part.dropped) for part in (self, other)])
        return self.from_counts(keys, np.concatenate([self.tally.wide, other.tally.wide]), dropped)

    async def aggregate(self, aggregator: Aggregator) -> Self:
        """Unless rows are allowed, a category of under five rows in all is left out."""
        counts = self.tally.wide
        (dropped,), (row_count, key_count) = await gather(
            find_maxima(aggregator, "bits dropped from hashes", np.array([self.dropped], np.uint8)),
            aggregator.add("rows and categories", [counts.sum(), len(counts)]),
        )
        dropped = int(dropped)
        keys, counts, remaining_bits = await count_frequent_keys(
            aggregator,
            "rows by hashed category",
            self.keys >> (dropped - self.dropped),
            counts,
            HASH_BITS - dropped,
            1 if aggregator.allows_rows else MIN_PINNED_ROWS,
            self.most,
        )
        if rare_row_count := row_count - counts.sum():
            may_overflow = dropped or min(key_count, len(keys) + rare_row_count) > self.most
            if self.uses_rare_counts or may_overflow:
                aggregator.omissions.add(
                    f"categories of under {MIN_PINNED_ROWS} rows count as unseen"
                )
            keys, counts = np.append(keys, 0), np.append(counts, 0)  # One key stands for them.
        return self.from_counts(keys, counts, dropped + remaining_bits)

    def get_counts(self, hashes: Floats) -> Ints:
        """The count for each of `hashes`; zero for an unseen category."""
        matched, indexes = locate(hashes.astype(np.int64) >> self.dropped, self.keys)
        counts = np.zeros(len(hashes), np.int64)
        counts[matched] = self.tally.counts[indexes]
        return counts

    def validate_state(self, n_features: int) -> None:
        require_shape((len(self.keys),), self.keys, self.tally.counts)
        require_indexes(self.dropped, 65)
