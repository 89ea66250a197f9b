"""The minimum covariance determinant (Rousseeuw and Van Driessen, 1999)."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.concentration import compute_moments_within, concentrate, list_rows_within
from distad.detectors.ellipsoid import Ellipsoid, compute_principal_axes, count_free_axes
from distad.detectors.leverage import Covariance
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between
from distad.detectors.statistical.mahalanobis import Mahalanobis
from distad.detectors.statistical.mcd_search import select_initial_ellipsoids
from distad.detectors.traits import Traits
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.sites import Sites, gather
from distad.summaries.moments import Moments
from distad.summaries.quantiles import Ordered
from distad.summaries.scores import get_tie_tolerance
from distad.summaries.standardiser import Standardiser

_MAX_STEPS = 6
_SETTLED = 2e-3  # Of the log determinant, for each column.
_REWEIGHTING = 0.975
# The fraction of the classical degrees of freedom that reproduces the 99.8th percentile of the
# scores of Gaussian rows, in simulations of 15 to 200 rows and 1 to 10 columns.
_EFFICIENCY = 0.25


@dataclass(frozen=True)
class _Candidate:
    ellipsoid: Ellipsoid
    variances: Floats
    log_determinant: float


@with_schema("mcd", "support_fraction _overall_scale raw_log_determinant_")
@with_parameters
class MCD(CalibratedDetector, Mahalanobis):
    """The squared Mahalanobis distance under the tightest half of the rows, reweighted.

    Concentration steps run on a sample from fixed starts, and the best go on over all rows.
    `support_fraction` is the share of the rows in the tight part: by default just over half.

    Parameters
    ----------
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    support_fraction : float, optional
        The fraction of the rows in the raw estimate.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    raw_log_determinant_ : float
        The objective before reweighting.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Rousseeuw and Van Driessen, "A fast algorithm for the minimum covariance determinant estimator",
    1999.

    Examples
    --------
    >>> MCD().fit_predict([[4.9], [5.0], [5.1], [5.2], [4.8], [5.05], [90.0], [91.0]])
    array([ 1,  1,  1,  1,  1,  1, -1, -1])
    """

    traits = Traits(
        name="mcd",
        family="statistical",
        finds="a row far from one elliptical cloud, even among many such rows",
        assumes="an elliptical majority",
        rounds="about 30",
        sends="means and covariances of subsets, extremes, counts",
        reveals_values=True,
    )

    _stores_total_covariance = False

    support_fraction: Annotated[float | None, Between(0, 1)] = None

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        count, width = moments.count, len(moments.origin)
        self._overall_scale = moments.scale
        half = min(count, (count + width + 2) // 2)
        support = max(1, int(self.support_fraction * count)) if self.support_fraction else half
        starts = await select_initial_ellipsoids(rows, moments, support / count)
        settled = await gather(
            *(self._run_c_steps(rows, start, support / count) for start in starts)
        )
        best = min(settled, key=lambda candidate: round(candidate.log_determinant, 5)).ellipsoid

        ordered = await Ordered.of(rows.view(_compute_distances, best))
        cut = float((await ordered.at(np.array([support - 1])))[0, 0])
        tight = await rows.reduce(compute_moments_within, best, cut + get_tie_tolerance(cut))
        raw = self._build_candidate(tight)
        self.raw_log_determinant_, freedom = raw.log_determinant, count_free_axes(raw.variances)
        reach = special.chdtri(freedom, 1 - _REWEIGHTING) * _compute_consistency(
            tight.count / count, freedom
        )
        kept = await rows.reduce(compute_moments_within, raw.ellipsoid, float(reach))
        factor = _compute_consistency(_REWEIGHTING, freedom)
        self._set_moments(replace(kept, scatter=kept.scatter * factor))
        if self._begin_audit(rows):
            subset = rows.view(list_rows_within, raw.ellipsoid, float(reach))
            await self._audit_covariances(subset, [Covariance.from_moments(kept)])

    @property
    def _min_limit(self) -> float:
        """An F quantile: in a small table, normal rows outside the subset score high."""
        freedom = count_free_axes(self.variances_)
        residual = max(1, _EFFICIENCY * (self._moments.count - freedom))
        quantile = special.fdtri(freedom, residual, 1 - self.alpha)
        return float(quantile * (residual + freedom + 1) * freedom / residual)

    def _build_standardiser(self, moments: Moments) -> Standardiser:
        """A column that is constant in a subset keeps a small share of its overall spread."""
        scale = np.where(moments.constant, 1e-3 * self._overall_scale, moments.scale)
        return replace(moments.build_standardiser(), scale=scale)

    def _build_candidate(self, moments: Moments) -> _Candidate:
        standardise, (variances, axes) = (
            self._build_standardiser(moments),
            compute_principal_axes(moments.correlation),
        )
        log_determinant = np.log(variances).sum() + 2 * np.log(standardise.scale).sum()
        return _Candidate(
            Ellipsoid.from_variances(standardise, variances, axes), variances, log_determinant
        )

    async def _run_c_steps(self, rows: Sites, ellipsoid: Ellipsoid, share: float) -> _Candidate:
        before, cut = np.inf, float(np.log(len(self.centre_)))
        for _ in range(_MAX_STEPS):
            tight, cut = await concentrate(rows, ellipsoid, share, cut)
            current = self._build_candidate(tight)
            if before - current.log_determinant < _SETTLED * len(self.centre_):
                break
            before, ellipsoid = current.log_determinant, current.ellipsoid
        return current


def _compute_consistency(share: float, freedom: int) -> float:
    """A Gaussian's covariance over that of its innermost `share`."""
    return float(share / special.chdtr(freedom + 2, special.chdtri(freedom, 1 - share)))


def _compute_distances(rows: Rows, ellipsoid: Ellipsoid) -> Floats:
    return np.minimum(ellipsoid.compute_distances(rows.values), 1e200)[:, None]
