"""The chi-square statistic of a row of counts (Ye and Chen, 2001)."""

import numpy as np

from distad.arrays import Floats
from distad.detectors.base import Detector
from distad.detectors.model import MAX_CORRELATED_COLUMNS, with_parameters
from distad.detectors.parameters import Rate
from distad.detectors.squares import SumOfSquares
from distad.detectors.traits import Traits
from distad.errors import require
from distad.io.rows import Rows
from distad.kernels.tiles import map_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_numbers, require_shape
from distad.sites import Sites
from distad.summaries.categories import Categories
from distad.summaries.moments import Moments

# What a count that was never seen stands at, in rows.
_UNSEEN = 0.5


@with_schema("chi-square", "alpha categories_ count_ standardise_ weights_ null_")
@with_parameters
class ChiSquare(Detector):
    """The sum of (value - mean)² / mean over the columns, which must not be negative.

    A categorical column counts as one 0-or-1 column for each category, which sum to 1 / share - 1.
    For independent Poisson counts the limit is the chi-square quantile at `alpha`. It follows the
    columns' real variances and correlations where they differ from that.

    Parameters
    ----------
    alpha : float, default=0.001
        The false-positive rate that the default limit targets.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Ye and Chen, "An anomaly detection technique based on a chi-square statistic for detecting
    intrusions into information systems", 2001.

    Examples
    --------
    >>> ChiSquare().fit([[2.0, 8.0], [6.0, 10.0]]).anomaly_score([[8.0, 12.0]])
    array([5.])
    """

    traits = Traits(
        name="chi-square",
        family="statistical",
        finds="counts far from their means, and rare categories",
        assumes="counts or categories",
        rounds="1; 2 with categories",
        sends="means, covariances, counts of hashed categories",
        unit_free=False,
        mergeable=True,
        categories="if named",
        counts_only=True,
    )

    alpha: Rate = 0.001

    @property
    def _covariance_up_to(self) -> float:
        return MAX_CORRELATED_COLUMNS

    @staticmethod
    def _check_rows(rows: Rows) -> None:
        negative = np.flatnonzero(np.any(rows.values < 0, axis=0))
        require(
            not len(negative),
            f"Negative values in data: feature {negative[:1].sum() + 1} has some, "
            "but chi-square is for counts; use mahalanobis or zscore",
        )

    async def _compute_summaries(self, rows: Sites) -> tuple[Categories, ...]:
        return await rows.reduce(Categories.from_columns) if self.categorical_ else ()

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.categories_, self.count_ = await self._get_summaries(rows), moments.count
        self.standardise_ = moments.build_standardiser()
        means = moments.origin + moments.offset
        self.weights_ = 1 / np.where(means > 0, means, _UNSEEN / moments.count)
        self.weights_[list(self.categorical_)] = 0
        variances = moments.weigh_variances(self.weights_)
        freedom = sum(len(categories.keys) - 1 for categories in self.categories_)
        self.null_ = SumOfSquares.from_variances(np.append(variances, np.ones(freedom)))

    def _fill_missing(self, values: Floats) -> Floats:
        return np.where(np.isnan(values), self.centre_, values)

    def _contributions(self, values: Floats) -> Floats:
        gaps = values - self.standardise_.origin - self.standardise_.offset
        terms = gaps * np.abs(gaps) * self.weights_
        for column, categories in zip(self.categorical_, self.categories_, strict=True):
            counts = np.maximum(categories.get_counts(values[:, column]), _UNSEEN)
            terms[:, column] = self.count_ / counts - 1
        return terms

    def _score(self, values: Floats) -> Floats:
        return map_blocks(lambda block: np.abs(self._contributions(block)).sum(axis=1), values)

    async def default_limit(self, rows: Sites) -> float:
        return self.null_.limit(self.alpha)

    def get_details(self, scores: Floats) -> dict[str, Floats]:
        critical = np.full(len(scores), self.null_.limit(self.alpha))
        return {"statistic": scores, "critical_value": critical, "p_value": self.null_.tail(scores)}

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        require_shape((n_features,), self.weights_)
        require_numbers(self.count_, self.null_.mean, self.null_.scale, self.null_.freedom)
