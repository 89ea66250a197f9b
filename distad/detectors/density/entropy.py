"""The rows whose removal most lowers the columns' entropy (He, Deng, Xu and Huang, 2006)."""

from typing import Annotated

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.detectors.density.marginal import Counts, Marginal
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.thresholds import find_top_limit
from distad.detectors.traits import Traits
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_numbers
from distad.sites import Sites
from distad.summaries.moments import Moments
from distad.summaries.scores import Scored, get_tie_tolerance, select_scores_at_ranks

_MAX_BATCHES = 10
_DEFAULT_BATCHES = 3
_MAX_REMOVED = 0.1


@with_schema("entropy", "n_outliers is_removing_")
@with_parameters
class Entropy(Marginal):
    """How much a row would add to the summed entropy of the columns, times the number of rows.

    The rows that add most are removed in up to ten growing batches, and the counts are updated
    after each: `n_outliers` of them, or by default those above the default limit.

    Parameters
    ----------
    n_bins : int, default=10
        The number of bins of a numeric column.
    n_outliers : int, optional
        The number of rows to remove and, if it is positive, to flag in place of `alpha`.
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    He, Deng, Xu and Huang, "A fast greedy algorithm for outlier mining", 2006.

    Examples
    --------
    >>> import pandas as pd
    >>> visits = pd.DataFrame({"browser": ["fox", "chrome"] * 500 + ["lynx"]})
    >>> Entropy().fit_predict(visits)[-2:]
    array([ 1, -1])
    """

    traits = Traits(
        name="entropy",
        family="density",
        finds="the rows that add most disorder to categorical or binned columns",
        assumes="nearly independent columns",
        rounds="about 12; up to 28 with `n_outliers`",
        sends="means, variances, extremes, counts in bins and of hashed categories",
        reveals_values=True,
        categories="always",
    )

    n_outliers: Annotated[int | None, Count(0)] = None

    @property
    def is_calibrated(self) -> bool:
        return not self.n_outliers

    async def compute_limit(self, rows: Sites, sample_size: int) -> float:
        if self.n_outliers:
            return await find_top_limit(
                await self.scores(rows), min(self.n_outliers, rows.n_rows // 2)
            )
        return await super().compute_limit(rows, sample_size)

    def _compute_term(self, counts: np.ndarray, total: int) -> Floats:
        """While removing, a row is among the counts; afterwards it is scored as a newcomer."""
        own = int(self.is_removing_)
        return _compute_increment(total - own) - _compute_increment(np.maximum(counts - own, 0))

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.is_removing_ = True
        await self._count(rows, moments)
        if self.n_outliers is None:
            await self._remove_above(rows, await self.default_limit(rows), moments.count)
        else:
            await self._remove_worst(rows, min(self.n_outliers, moments.count // 2))
        self.is_removing_ = False

    async def _remove_above(self, rows: Sites, limit: float, count: int) -> None:
        for _ in range(_DEFAULT_BATCHES):
            before, kept = self._total, rows.zip(await self.scores(rows)).view(_select_up_to, limit)
            if (
                not await self._recount_rows(kept, (1 - _MAX_REMOVED) * count)
                or self._total == before
            ):
                return
            rows = kept

    async def _remove_worst(self, rows: Sites, requested: int) -> None:
        count = self._total
        # Batches grow from a single row, since the first removals change the counts most.
        goals = np.geomspace(1, max(requested, 1), _MAX_BATCHES).round()
        for goal in np.minimum(np.maximum(goals, 1 + np.arange(_MAX_BATCHES)), requested):
            if (batch := int(goal) - (count - self._total)) > 0:
                scored = await self.scores(rows)
                (cut,) = await select_scores_at_ranks(scored, [batch])
                rows = rows.zip(scored).view(_select_up_to, cut - get_tie_tolerance(cut))
                if not await self._recount_rows(rows, count / 2):
                    return

    async def _recount_rows(self, kept: Sites, min_count: float) -> bool:
        counts = await kept.reduce(Counts.from_rows, self.bins_)
        if is_enough := counts.bins.value[0].sum() >= min_count:
            self.counts_ = counts
        return is_enough

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        require_numbers(self.is_removing_)


def _compute_increment(count: np.ndarray | int) -> Floats:
    """(c + 1) log(c + 1) - c log c"""
    return np.log1p(count) + special.xlog1py(count, 1 / np.maximum(count, 1))


def _select_up_to(rows: Rows, scored: Scored, limit: float) -> Rows:
    return rows.take(scored.scores <= limit + 1e-4 * get_tie_tolerance(limit))
