"""The histogram-based outlier score (Goldstein and Dengel, 2012)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distad.arrays import Floats
from distad.detectors.density.marginal import Counts, Marginal
from distad.detectors.model import MAX_CORRELATED_COLUMNS, with_parameters
from distad.detectors.squares import SumOfSquares
from distad.detectors.traits import Traits
from distad.errors import InputError, require
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.extremes import MinMax
from distad.summaries.histograms import Bins
from distad.summaries.moments import Moments

# A fitted row is in its own bin, which hides it in a small sample, so most of it is taken out.
_OWN_SHARE = 0.75
_EMPTY_BIN = 0.125


@with_schema("histogram", "ranges")
@with_parameters
class Histogram(Marginal):
    """The sum over the columns of -log(the share of rows in the value's bin or category).

    `ranges` fixes the span of the bins: one (low, high) for all columns, or one for each. Models
    that were fitted apart can be merged only if they agree on it. The default limit then
    assumes Gaussian columns, since a merged model has no rows to calibrate on.

    Parameters
    ----------
    n_bins : int, default=10
        The number of bins of a numeric column.
    ranges : array-like, optional
        The span of the bins, of shape (2,) or (n_features, 2).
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
    Goldstein and Dengel, "Histogram-based outlier score (HBOS)", 2012.

    Examples
    --------
    >>> Histogram().fit([[float(x)] for x in range(100)]).predict([[50.0], [1e9]])
    array([ 1, -1])
    """

    traits = Traits(
        name="histogram",
        family="density",
        finds="rare values or categories, one column at a time",
        assumes="nearly independent columns",
        rounds="about 8; 2 with `ranges`",
        sends="means, covariances, extremes, counts in bins and of hashed categories",
        reveals_values=True,
        mergeable=True,
        categories="if named",
    )

    ranges: Sequence[float] | Sequence[Sequence[float]] | None = None

    @property
    def is_calibrated(self) -> bool:
        """A merged model has no rows to calibrate on."""
        return self.ranges is None

    @property
    def _covariance_up_to(self) -> float:
        return MAX_CORRELATED_COLUMNS

    def get_merge_obstacle(self) -> str | None:
        if self.ranges is None:
            return "histogram merges only on agreed bins: use the same --set ranges=[LOW,HIGH]"
        return super().get_merge_obstacle()

    @staticmethod
    def _compute_term(counts: np.ndarray, total: Any) -> Floats:
        return np.log(total / np.maximum(counts - _OWN_SHARE, _EMPTY_BIN))

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        if self.ranges is None:
            await self._count(rows, moments)
            return
        low, high = parse_ranges(self.ranges, len(moments.origin))
        self.bins_ = Bins.between(low, high, self.n_bins, moments.scale)
        ends, self.counts_ = await self._get_summaries(rows)
        self.ends_ = ends.merge(MinMax(low, high))

    async def _compute_summaries(self, rows: Sites) -> tuple[MinMax, Counts]:
        return await rows.reduce(_summarise_bins, self.bins_)

    async def compute_limit(self, rows: Sites, sample_size: int) -> float:
        if self.is_calibrated:
            return await super().compute_limit(rows, sample_size)
        return self.compute_gaussian_limit()

    def compute_gaussian_limit(self) -> float:
        return float(self._compute_min_terms().sum()) + compute_gaussian_margin(
            self._moments, self.alpha
        )


def compute_gaussian_margin(moments: Moments, alpha: float) -> Any:
    """The excess over the lowest score that the fraction `alpha` of Gaussian rows would pass.

    Above the modal bins, Gaussian columns give half the sum of their squared z-scores.
    """
    variances = moments.weigh_variances(0.5 / moments.scale**2)
    return SumOfSquares.from_variances(variances).limit(alpha)


def parse_ranges(ranges: object, width: int) -> tuple[Floats, Floats]:
    problem = f"ranges must be [low, high], or one such pair for each of the {width} features"
    try:
        low, high = np.broadcast_to(np.array(ranges, float), (width, 2)).T.copy()
    except TypeError, ValueError:
        raise InputError(problem) from None
    require(np.ndim(ranges) and np.all(np.isfinite(high - low) & (high > low)), problem)  # type: ignore[arg-type]
    return low, high


def _summarise_bins(rows: Rows, bins: Bins) -> tuple[MinMax, Counts]:
    return MinMax.from_rows(rows), Counts.from_rows(rows, bins)
