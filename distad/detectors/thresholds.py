"""From scores to flags. A row is flagged when its score is above the limit."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.arrays import Floats
from distad.detectors.interface import ModelDetector, ScoreQuery
from distad.detectors.model import RowModel
from distad.errors import require, require_between, require_count
from distad.sites import Sites
from distad.summaries.counts import TopKScores
from distad.summaries.scores import (
    HIGHEST_SCORE,
    Scored,
    count_above,
    get_tie_tolerance,
    select_scores_at_ranks,
)

CALIBRATION_ROWS = 2048


@dataclass(frozen=True)
class Threshold:
    """A count of rows, a share of them, a fixed score, or with none the detector's default."""

    top: int | None = None
    contamination: float | None = None
    limit: float | None = None

    def __post_init__(self) -> None:
        require(None in (self.top, self.contamination), "give --top or --contamination, not both")
        if self.top is not None:
            require_count("--top", self.top)
        if self.contamination is not None:
            require_between("--contamination", self.contamination, 0, 0.5)

    @classmethod
    def from_rate(cls, rate: float | None, n_rows: int) -> Self:
        return cls(top=None if rate is None else max(1, count_at_rate(n_rows, rate)))

    def rate(self, n_rows: int) -> float | None:
        return self.contamination if self.top is None else self.top / n_rows

    def count(self, n_rows: int) -> int | None:
        return self.top if self.contamination is None else count_at_rate(n_rows, self.contamination)

    async def apply(
        self,
        model: ModelDetector,
        data: Sites,
        fitted: Sites | None = None,
        scorer: Any = None,
        are_new: bool = False,
    ) -> tuple[float, Sites]:
        """The limit, and scores of `data` that include every flagged unit.

        If `model` learned from other partitions, those are `fitted` and `scorer` stands for it.
        """
        scorer, count = scorer or model, self.count(data.n_rows)
        query = ScoreQuery(are_new=are_new)
        if count is not None:
            scored = await scorer.scores(data, replace(query, top=count))
            return await find_top_limit(scored, count), scored
        if self.limit is not None:
            return self.limit, await scorer.scores(data, replace(query, above=self.limit))
        return await score_with_default_limit(model, data, fitted or data, scorer, query, True)


async def score_with_default_limit(
    model: ModelDetector, data: Sites, fitted: Sites, scorer: Any, query: ScoreQuery, flags: bool
) -> tuple[float, Sites]:
    """The default limit, and the scores in `query`. With `flags`, also those above the limit."""
    if model.limit_needs_scores:
        scored = await scorer.scores(data, query)
        return await model.default_limit(scored), scored
    limit = await default_limit(model, fitted)
    return limit, await scorer.scores(data, replace(query, above=limit) if flags else query)


def count_at_rate(n_rows: int, rate: float) -> int:
    """Rounded up, but not by the noise in a product such as 0.07 * 100."""
    return math.ceil(round(rate * n_rows, 6))


async def default_limit(model: ModelDetector, rows: Sites) -> float:
    return raise_above_rounding(min(float(await model.default_limit(rows)), HIGHEST_SCORE / 2))


def raise_above_rounding(limit: float) -> float:
    """A score that sits on the limit in exact arithmetic must not be flagged by rounding."""
    return limit + 1e-4 * get_tie_tolerance(limit)


async def find_top_limit(scored: Sites, count: int) -> float:
    """Ties at the cut are all flagged, unless that would flag over half the rows."""
    if count == 0:
        return HIGHEST_SCORE / 2
    count = min(count, scored.n_rows)
    cut, following = await select_scores_at_ranks(scored, [count, count + 1])
    with_ties, without_ties = cut - get_tie_tolerance(cut), cut + get_tie_tolerance(cut)
    if following <= with_ties or 2 * await count_above(scored, with_ties) <= scored.n_rows:
        return with_ties
    return min(without_ties, HIGHEST_SCORE / 2)


@dataclass(frozen=True)
class Bulk:
    """Where ordinary scores lie: their means from the 20th to 40th and 60th to 80th percentile.

    The highest fifth has no say in those, so anomalies do not move them. `tail` does heed it: it
    is the 99.8th percentile of an exponential tail through the 90th and the 98th.
    """

    low: float
    high: float
    tail: float

    def fence(self, spreads: float, max_spreads: float = 0.0) -> float:
        """`spreads` above the bulk; or up to `max_spreads`, where the tail is that long."""
        near, far = (self.high + n * (self.high - self.low) for n in (spreads, max_spreads))
        return max(near, min(self.tail, far))

    @classmethod
    def from_scores(cls, sample: TopKScores) -> Self:
        return cls(*_estimate_quantiles(sample.scores))


async def sample_bulk(model: RowModel, rows: Sites) -> Bulk:
    scored = await model.scores(rows.sample(CALIBRATION_ROWS))
    return await scored.reduce(_collect_finite_scores, finish=Bulk.from_scores)


def _collect_finite_scores(scored: Scored) -> TopKScores:
    return TopKScores.from_scores(scored.scores[scored.scores < HIGHEST_SCORE], CALIBRATION_ROWS)


def _estimate_quantiles(scores: Floats) -> tuple[float, float, float]:
    if not len(scores):
        return 0.0, 0.0, 0.0
    bands = np.quantile(scores, np.linspace([0.2, 0.6, 0.88, 0.975], [0.4, 0.8, 0.92, 0.985], 41))
    low, high, upper, top = bands.mean(axis=0).tolist()
    return low, high, extrapolate_tail(upper, top)


def extrapolate_tail(percentile_90: float, percentile_98: float) -> float:
    """The 99.8th percentile of the exponential tail through these two."""
    return percentile_98 + 1.4 * (percentile_98 - percentile_90)
