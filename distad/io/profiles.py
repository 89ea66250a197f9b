"""Mergeable summaries of columns' values, from which identifiers and bands are recognised.

Each is a function of the multiset of a column's cells, so no split or order of the rows changes it.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.search import find_maxima
from distad.arrays import Floats
from distad.coroutines import gather
from distad.io import text

_REGISTER_BITS = 9
_REGISTER_COUNT = 1 << _REGISTER_BITS
_EMPTY_HASH = text.hash_categories(pa.array([""]))[0]


@dataclass(frozen=True)
class DistinctCount:
    """A HyperLogLog sketch of `cell_count` cells that are not empty. Its error is about 5%."""

    cell_count: int
    registers: np.ndarray

    @classmethod
    def from_hashes(cls, hashes: Floats) -> Self:
        filled = hashes[hashes != _EMPTY_HASH]
        rest, indices = np.divmod(pd.unique(filled).astype(np.int64), _REGISTER_COUNT)
        leading_zeros = text.HASH_BITS - _REGISTER_BITS - np.frexp(rest)[1]
        registers = np.zeros(_REGISTER_COUNT, np.uint8)
        np.maximum.at(registers, indices, (leading_zeros + 1).astype(np.uint8))
        return cls(len(filled), registers)

    def merge(self, other: Self) -> DistinctCount:
        registers = np.maximum(self.registers, other.registers)
        return DistinctCount(self.cell_count + other.cell_count, registers)

    async def aggregate(self, aggregator: Aggregator) -> DistinctCount:
        cell_count, registers = await gather(
            aggregator.add("cells", self.cell_count),
            find_maxima(aggregator, "sketch of distinct values", self.registers),
        )
        return DistinctCount(int(cell_count), registers)

    def estimate_count(self) -> float:
        size, zero_count = _REGISTER_COUNT, np.count_nonzero(self.registers == 0)
        estimate = 0.7213 / (1 + 1.079 / size) * size**2 / np.sum(0.5**self.registers)
        is_small = estimate <= 2.5 * size and zero_count
        return size * math.log(size / zero_count) if is_small else float(estimate)


@dataclass(frozen=True)
class TableProfile:
    """A summary for some columns of `row_count` rows, by `match_key`, in each of its two fields."""

    row_count: int = 0
    numbers: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, DistinctCount] = field(default_factory=dict)

    def merge(self, other: Self) -> TableProfile:
        return TableProfile(
            self.row_count + other.row_count,
            _merge_columns(self.numbers, other.numbers),
            _merge_columns(self.texts, other.texts),
        )

    async def aggregate(self, aggregator: Aggregator) -> TableProfile:
        """Every site must have the same keys."""

        async def merge_columns(summaries: dict[str, Any]) -> dict[str, Any]:
            keys = sorted(summaries)
            merged = await gather(*(aggregator.enter_scope(k).combine(summaries[k]) for k in keys))
            return dict(zip(keys, merged, strict=True))

        row_count, numbers, texts = await gather(
            aggregator.add("rows", self.row_count),
            merge_columns(self.numbers),
            merge_columns(self.texts),
        )
        return TableProfile(int(row_count), numbers, texts)


def _merge_columns(left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    return left | {
        key: left[key].merge(each) if key in left else each for key, each in right.items()
    }
