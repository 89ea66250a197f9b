"""A mixture of ordinary rows and uniform anomalies (Eskin, 2000)."""

from typing import Annotated

import numpy as np

from distad.arrays import Floats
from distad.detectors.concentration import compute_moments_within, list_rows_within
from distad.detectors.ellipsoid import MIN_VARIANCE, count_free_axes
from distad.detectors.leverage import Covariance
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Rate
from distad.detectors.statistical.mahalanobis import EllipsoidDetector
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_numbers
from distad.sites import Sites
from distad.summaries.extremes import MinMax
from distad.summaries.moments import Moments

_MAX_REFITS = 20


@with_schema("likelihood", "anomaly_share min_gain gain_at_centre_")
@with_parameters
class Likelihood(EllipsoidDetector):
    """The log-likelihood gained by moving a row from a Gaussian to a uniform over the data's box.

    The data is `1 - anomaly_share` Gaussian and `anomaly_share` uniform. All rows that gain more
    than `min_gain` move, the Gaussian is fitted again, and so on until no row moves.

    Parameters
    ----------
    anomaly_share : float, default=0.01
        The prior weight of the uniform component.
    min_gain : float, default=0.0
        The gain in log-likelihood above which a row is flagged.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Eskin, "Anomaly detection over noisy data using learned probability distributions", 2000.

    Examples
    --------
    >>> Likelihood().fit_predict([[float(x % 7)] for x in range(40)] + [[60.0]])[-2:]
    array([ 1, -1])
    """

    traits = Traits(
        name="likelihood",
        family="statistical",
        finds="a row that uniform noise explains better than the Gaussian does",
        assumes="one Gaussian cloud",
        rounds="3 to 22",
        sends="means and covariances of subsets, extremes",
        reveals_values=True,
    )

    _stores_total_covariance = False

    anomaly_share: Rate = 0.01
    min_gain: Annotated[float, Between(-1e6, 1e6)] = 0.0

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        ends = await rows.reduce(MinMax.from_rows)
        kept, boundary = moments, None
        for refit in range(_MAX_REFITS + 1):
            self._set_moments(kept)
            self.gain_at_centre_ = self._compute_base_gain(ends, kept)
            if refit == _MAX_REFITS:
                break
            staying = await rows.reduce(
                compute_moments_within, self.ellipsoid_, self._solve_distance(kept.count)
            )
            if staying.count == kept.count or 2 * staying.count <= moments.count:
                break
            kept, boundary = staying, (self.ellipsoid_, self._solve_distance(kept.count))
        if self._begin_audit(rows):
            subset = rows.view(list_rows_within, *(boundary or (self.ellipsoid_, np.inf)))
            await self._audit_covariances(subset, [Covariance.from_moments(kept)])

    def _compute_base_gain(self, ends: MinMax, kept: Moments) -> float:
        """Directions in which the rows do not vary are in neither density."""
        varying = ~kept.constant
        log_box = np.log((ends.greatest - ends.least)[varying] / kept.scale[varying])
        variances = self.variances_[self.variances_ > MIN_VARIANCE]
        log_volume = log_box.sum() * len(variances) / max(1, len(log_box))
        odds = np.log(self.anomaly_share / (1 - self.anomaly_share))
        return float(min(odds - log_volume + np.log(2 * np.pi * variances).sum() / 2, odds))

    def _solve_distance(self, count: int) -> float:
        """The squared distance d at which a move gains `min_gain`, counting the refit.

        Losing the row multiplies the determinant by (n / (n - 1)) ** rank * (1 - d / (n - 1)).
        """
        rank, rest = count_free_axes(self.variances_), max(1, count - 1)
        needed = self.min_gain - self.gain_at_centre_ + rank * (rest * np.log1p(1 / rest) - 1) / 2
        return float(-rest * np.expm1(-2 * max(needed, 0) / rest))

    def _score(self, values: Floats) -> Floats:
        return self.gain_at_centre_ + super()._score(values) / 2

    async def default_limit(self, rows: Sites) -> float:
        return self.min_gain

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        require_numbers(self.gain_at_centre_)
