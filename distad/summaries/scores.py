"""Rows' scores, and exact ranks among them."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.quantiles import MAX_VALUES_SENT, select_largest

# The score of a row with an infinite value. It is finite so that sums, sorts and JSON work.
HIGHEST_SCORE = 1e300


def get_tie_tolerance(score: float) -> float:
    """The largest difference that is a tie. A row's score may vary this much between splits."""
    return 1e-8 * (1 + abs(score)) if np.isfinite(score) else 0.0


@dataclass(frozen=True)
class Scored:
    payload_kind: ClassVar[str] = "scores"

    ids: Ints
    scores: Floats

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def join(cls, parts: list[Scored]) -> Self:
        ids = np.concatenate([np.zeros(0, np.int64), *(part.ids for part in parts)])
        return cls(ids, np.concatenate([np.zeros(0), *(part.scores for part in parts)]))

    @staticmethod
    def join_sorted(*parts: Scored) -> Scored:
        """In order of identity."""
        scored = Scored.join(list(parts))
        return scored.take(np.argsort(scored.ids, kind="stable"))

    def take(self, index: Ints | Bools | slice) -> Scored:
        return Scored(self.ids[index], self.scores[index])

    def above(self, limit: float) -> Scored:
        return self.take(self.scores > limit)

    def sort_descending(self) -> Scored:
        """Sort by descending score. Scores that differ only by rounding are ordered by id."""
        ranked = self.take(np.argsort(-self.scores))
        is_new_score = -np.diff(ranked.scores, prepend=np.inf) > 1e-13 * np.abs(ranked.scores)
        return Scored(ranked.ids[np.lexsort((ranked.ids, np.cumsum(is_new_score)))], ranked.scores)


@dataclass(frozen=True)
class TopKRows:
    """The number of rows that score above a limit, and the `size` highest-scoring ones."""

    count: int
    size: int
    listed: Scored

    @classmethod
    def from_scores(cls, scored: Scored, limit: float, size: int, min_listed_score: float) -> Self:
        flagged = scored.above(limit)
        listed = (
            flagged.take(flagged.scores >= min_listed_score).sort_descending().take(slice(size))
        )
        return cls(len(flagged), size, listed)

    def merge(self, other: Self) -> TopKRows:
        listed = Scored.join([self.listed, other.listed]).sort_descending().take(slice(self.size))
        return TopKRows(self.count + other.count, self.size, listed)


async def select_top_rows(scored: Sites, limit: float, size: int) -> TopKRows:
    min_listed_score = limit
    if len(scored.names) > 1 and min(scored.n_rows, size * len(scored.names)) > MAX_VALUES_SENT:
        (cutoff,) = await select_scores_at_ranks(scored.view(Scored.above, limit), [size])
        min_listed_score = cutoff - get_tie_tolerance(cutoff)
    return await scored.reduce(TopKRows.from_scores, limit, size, min_listed_score)


async def select_scores_at_ranks(scored: Sites, ranks: list[int]) -> list[float]:
    """The score at each rank, where 1 is the highest; minus infinity past the last row."""
    return (await select_largest(scored.view(_get_scores), np.array(ranks))).tolist()


async def count_above(scored: Sites, limit: float) -> int:
    return int((await scored.reduce(_count_above, limit)).value[0])


def _get_scores(scored: Scored) -> Floats:
    return scored.scores


def _count_above(scored: Scored, limit: float) -> ArraySum:
    return ArraySum.from_values(np.count_nonzero(scored.scores > limit))
