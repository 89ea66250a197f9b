"""The Mahalanobis distance."""

from dataclasses import replace

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.base import Detector
from distad.detectors.ellipsoid import Ellipsoid, compute_chi2_limit, compute_principal_axes
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Rate
from distad.detectors.redaction import redact_moments
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.moments import Moments
from distad.summaries.standardiser import Standardiser


@with_schema(fields="_fitted_moments variances_ ellipsoid_")
@with_parameters
class EllipsoidDetector(Detector):
    """Scores by the squared distance under the moments that `_fit` gives to `_set_moments`."""

    _scores_by_covariance = True

    @property
    def _covariance_up_to(self) -> float:
        return np.inf

    def _build_standardiser(self, moments: Moments) -> Standardiser:
        return moments.build_standardiser()

    def _set_moments(self, moments: Moments) -> None:
        self._fitted_moments = moments
        self.variances_, axes = compute_principal_axes(moments.correlation)
        self.ellipsoid_ = Ellipsoid.from_variances(
            self._build_standardiser(moments), self.variances_, axes
        )

    @property
    def location_(self) -> Floats:
        return self._fitted_moments.origin

    @property
    def covariance_(self) -> Floats:
        return self._fitted_moments.scatter / self._fitted_moments.count

    def _fill_missing(self, values: Floats) -> Floats:
        return self.ellipsoid_.fill(values)

    def _score(self, values: Floats) -> Floats:
        return self.ellipsoid_.compute_distances(values)

    def _contributions(self, values: Floats) -> Floats:
        return self.ellipsoid_.compute_contributions(values)

    def _redact_in_place(self, columns: Ints, is_mergeable: bool = False) -> Ints:
        if self._fitted_moments.count < self._moments.count:
            # The moments of all rows minus those of the fitted subset would reveal the outliers.
            self._moments = replace(self._fitted_moments, count=self._moments.count)
            self.centre_ = self._moments.origin
        columns = super()._redact_in_place(columns, is_mergeable)
        is_withheld = np.isin(np.arange(len(self.centre_)), columns)
        self._fitted_moments = redact_moments(self._fitted_moments, is_withheld)
        return columns

    def _redact_parameters(self, is_withheld: Bools, columns: Ints) -> None:
        self._set_moments(redact_moments(self._fitted_moments, is_withheld))


@with_schema("mahalanobis", "alpha")
@with_parameters
class Mahalanobis(EllipsoidDetector):
    """The squared distance from the mean, under the maximum-likelihood covariance.

    The default limit is the chi-square quantile at `alpha`. A row with empty cells is scored on
    its other cells.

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
    Mahalanobis, "On the generalised distance in statistics", 1936.

    Examples
    --------
    >>> square = [[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]]
    >>> Mahalanobis().fit(square).anomaly_score([[3.0, 4.0]])
    array([25.])
    """

    traits = Traits(
        name="mahalanobis",
        family="statistical",
        finds="a row far from one elliptical cloud",
        assumes="one elliptical cloud, few anomalies",
        rounds="1",
        sends="means, covariances",
        mergeable=True,
    )

    alpha: Rate = 0.001

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self._set_moments(moments)

    async def default_limit(self, rows: Sites) -> float:
        return compute_chi2_limit(self.variances_, self.alpha)
