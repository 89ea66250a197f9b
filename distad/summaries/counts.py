"""Summaries that merge by addition or by top-k selection."""

from dataclasses import dataclass
from typing import ClassVar, Self, SupportsInt

import numpy as np

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.fixed_point import MAX_COUNT, MAX_FLOAT
from distad.arrays import Floats, Ints
from distad.serialization.schemas import with_schema


@with_schema("Total", "value")
@dataclass(frozen=True)
class ArraySum:
    """An array of counts or sums."""

    takes_several_rounds: ClassVar[bool] = False

    value: np.ndarray

    def merge(self, other: Self) -> ArraySum:
        return ArraySum(self.value + other.value)

    async def aggregate(self, aggregator: Aggregator) -> ArraySum:
        return ArraySum(await aggregator.add("sums", self.value))

    def split_for_masking(self) -> tuple[ArraySum, ArraySum]:
        value = np.asarray(self.value)
        is_in_range = np.abs(value) < (MAX_FLOAT if value.dtype.kind == "f" else MAX_COUNT)
        return ArraySum(np.where(is_in_range, value, 0)), ArraySum(np.where(is_in_range, 0, value))

    @classmethod
    def from_values(cls, *counts: SupportsInt) -> Self:
        return cls(np.array(counts, np.int64))


@with_schema("Tally", "counts")
@dataclass(frozen=True)
class CompactCounts:
    """An array of counts, in the smallest integer dtype that holds them."""

    takes_several_rounds: ClassVar[bool] = False

    counts: np.ndarray

    @classmethod
    def from_counts(cls, counts: Ints) -> Self:
        return cls(counts.astype(np.min_scalar_type(counts.max(initial=0))))

    @property
    def wide(self) -> Ints:
        return self.counts.astype(np.int64)

    def merge(self, other: Self) -> CompactCounts:
        return CompactCounts.from_counts(self.wide + other.wide)

    async def aggregate(self, aggregator: Aggregator) -> CompactCounts:
        return CompactCounts.from_counts(await aggregator.add("counts", self.wide))

    def split_for_masking(self) -> tuple[CompactCounts, CompactCounts]:
        return self, CompactCounts(np.zeros(self.counts.shape, np.uint8))


@dataclass(frozen=True)
class TopKScores:
    """The `size` highest scores, descending."""

    payload_kind: ClassVar[str] = "scores"

    size: int
    scores: Floats

    @classmethod
    def from_scores(cls, scores: Floats, size: int) -> Self:
        if len(scores) > size:
            scores = np.partition(scores, len(scores) - size)[-size:]
        return cls(size, np.sort(scores)[::-1])

    def merge(self, other: Self) -> TopKScores:
        return TopKScores.from_scores(np.concatenate([self.scores, other.scores]), self.size)
