"""Principal components of the correlation matrix."""

from typing import Annotated, Any

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.base import Detector
from distad.detectors.ellipsoid import (
    MIN_VARIANCE,
    Ellipsoid,
    compute_chi2_limit,
    compute_principal_axes,
)
from distad.detectors.leverage import Covariance, list_all_rows
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Check, Choice, Count, Rate
from distad.detectors.redaction import redact_moments
from distad.detectors.squares import SumOfSquares
from distad.detectors.traits import Traits
from distad.kernels.tiles import map_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.sites import Sites, gather
from distad.summaries.basis import Basis
from distad.summaries.modes import ModeCounts
from distad.summaries.moments import Moments

_MAJOR_SHARE = {"components": 0.5, "reconstruction": 0.9}
# Axes with closer variances than this are not well defined apart, so they stay on one side.
_MIN_GAP = 1e-5
_CLEAR_GAP = 0.25


def _check_components(name: str, value: int | float) -> None:
    """A float is a fraction of the variance, and an integer is a number of components."""
    constraint = Between(0, 1) if isinstance(value, float) else Count(1)
    constraint.check_value(name, value)


@with_schema(
    "pca", "method n_components rank alpha n_components_ ellipsoid_ residual_weights_ axes_ _basis?"
)
@with_parameters
class PCA(Detector):
    """Distances along the major and the minor components, each as a multiple of its limit.

    With `method="components"` the score is the larger of two sums of y² / λ, over the major and
    over the minor components. With `"reconstruction"` it is the squared error left by the major
    ones. A score above 1 is flagged by default, which is `alpha` of Gaussian rows.

    `n_components` is the number of major components, or their share of the variance: by default
    0.5, moved to a clear gap between variances, or 0.9 for reconstruction. With `rank`, each site
    sends only that many of its own axes in place of a covariance. That suits wide data, and is
    approximate.

    Parameters
    ----------
    method : str, default="components"
        components or reconstruction.
    n_components : int or float, optional
        The number of major components, or their fraction of the variance.
    rank : int, optional
        The number of axes that each site sends.
    alpha : float, default=0.001
        The false-positive rate that the default limit targets.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    n_components_ : int
        The number of major components.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Shyu, Chen, Sarinnapakorn and Chang, "A novel anomaly detection scheme based on principal
    component classifier", 2003.

    Examples
    --------
    >>> line = [[t, 2.0 * t + (-1) ** t] for t in range(50)]
    >>> PCA().fit(line).predict([[20.0, 40.0], [20.0, 80.0]])
    array([ 1, -1])
    """

    traits = Traits(
        name="pca",
        family="subspace",
        finds="a row that is extreme along, or breaks, the columns' correlations",
        assumes="linear relations between columns",
        mergeable=True,
        rounds="1; 2 with `rank`",
        sends="means and covariances, or `rank` axes",
    )

    _scores_by_covariance = True

    method: Annotated[str, Choice(_MAJOR_SHARE)] = "components"
    n_components: Annotated[int | float | None, Check(_check_components)] = None
    rank: Annotated[int | None, Count(1)] = None
    alpha: Rate = 0.001

    def min_rows(self, width: int) -> int:
        return max(10, 2 * (min(width, self.rank or width) + 1))

    @property
    def is_exact(self) -> bool:
        return self.rank is None

    @property
    def _covariance_up_to(self) -> float:
        return np.inf if self.rank is None else 0

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self._near_constant_columns = np.zeros(0, np.int64)
        if self.rank is None:
            self._fit_axes(moments)
            return
        basis, modes = await gather(
            rows.reduce(Basis.from_rows, moments.build_standardiser(), self.rank),
            rows.reduce(ModeCounts.from_rows),
        )
        self._basis, self._near_constant_columns = basis, modes.find_near_constant()[1]
        self._fit_axes(moments, basis)
        if self._begin_audit(rows):
            covariance = Covariance.from_basis(basis, moments)
            await self._audit_covariances(rows.view(list_all_rows), [covariance])

    def _fit_axes(self, moments: Moments, basis: Basis | None = None) -> None:
        standardise = moments.build_standardiser()
        if basis is None:
            variances, axes = compute_principal_axes(moments.correlation)
        else:
            variances, axes = basis.compute_principal_axes(moments.count, MIN_VARIANCE)
        # Each column's variance outside the known axes; only truncation leaves any.
        unexplained = np.maximum(~moments.constant - variances @ axes**2, MIN_VARIANCE)
        n_unknown = len(unexplained) - len(axes)
        by_components = self.method == "components"
        unknown = np.sort(unexplained)[::-1][
            : n_unknown if by_components or not n_unknown else None
        ]
        is_major = self.select_major_axes(variances, moments)
        weights, limit = self.weigh_axes(variances, is_major, unknown)
        self.n_components_ = major = int(is_major.sum())
        known = axes * weights[:, None]
        self.ellipsoid_ = (
            Ellipsoid(standardise, known, major)
            if by_components
            else Ellipsoid(standardise, known[major:])
        )
        residual_weights = 1 / (limit * np.where(by_components, unexplained, 1))
        self.residual_weights_ = residual_weights if n_unknown else None
        self.axes_ = axes if n_unknown else None

    def select_major_axes(self, variances: Floats, moments: Moments) -> Bools:
        """This and `weigh_axes` also take a first axis of segments."""
        requested: Any = self.n_components or _MAJOR_SHARE[self.method]
        if isinstance(requested, float):
            share = requested * np.sum(~moments.constant, axis=-1, keepdims=True) * (1 - 1e-9)
            requested = 1 + np.sum(variances.cumsum(axis=-1) < share, axis=-1, keepdims=True)
        gaps = -np.diff(variances, prepend=np.inf, append=-np.inf)
        is_cut, gap_indices = gaps > _MIN_GAP, np.arange(gaps.shape[-1])
        if self.method == "reconstruction":  # It needs something left out to measure.
            is_cut &= gap_indices < moments.origin.shape[-1]
        elif self.n_components is None:
            # Across a gap that is mere sampling noise, each site would split its own way.
            noise = variances[..., 1:] * (_CLEAR_GAP + 5 / np.sqrt(moments.count))
            is_cut[..., 1:-1] &= gaps[..., 1:-1] > noise
            is_cut[..., -1] = ~is_cut[..., 1:-1].any(axis=-1)
        last = np.max(gap_indices * is_cut, axis=-1, keepdims=True)
        cut = np.where(is_cut & (gap_indices >= requested), gap_indices, last).min(
            axis=-1, keepdims=True
        )
        return gap_indices[:-1] < cut

    def weigh_axes(self, variances: Floats, is_major: Bools, unknown: Floats) -> tuple[Any, Any]:
        """Each axis's factor, and the minor axes' limit. Those include the `unknown` variances."""
        minor = np.concatenate([variances * ~is_major, unknown], axis=-1)
        if self.method == "reconstruction":
            limit = SumOfSquares.from_variances(minor).limit(self.alpha)
            return ~is_major / np.sqrt(limit)[..., None], limit
        first, limit = (
            compute_chi2_limit(v, self.alpha / 2) for v in (variances * is_major, minor)
        )
        limits = np.where(is_major, first[..., None], limit[..., None])
        return 1 / np.sqrt(variances * limits), limit

    def _fill_missing(self, values: Floats) -> Floats:
        return self.ellipsoid_.fill(values) if self.axes_ is None else super()._fill_missing(values)

    def _compute_residuals(self, values: Floats) -> Floats:
        """What truncated axes leave of each cell, scaled so that the squares add to the score."""
        assert self.axes_ is not None and self.residual_weights_ is not None
        standard = self.ellipsoid_.standardise(values)
        return (standard - standard @ self.axes_.T @ self.axes_) * np.sqrt(self.residual_weights_)

    def _score(self, values: Floats) -> Floats:
        if self.axes_ is None:
            return self.ellipsoid_.compute_distances(values)
        return map_blocks(self._score_truncated, values)

    def _score_truncated(self, values: Floats) -> Floats:
        major, minor = self.ellipsoid_.sums(values)
        return np.maximum(major, minor + np.sum(self._compute_residuals(values) ** 2, axis=1))

    def _contributions(self, values: Floats) -> Floats:
        if self.axes_ is None:
            return self.ellipsoid_.compute_contributions(values)
        major, _ = self.ellipsoid_.sums(values)
        is_major = major >= self._score_truncated(values)
        standard = self.ellipsoid_.standardise(values)
        deviations = np.where(is_major[:, None], standard, self._compute_residuals(values))
        return deviations * np.abs(deviations)

    async def default_limit(self, rows: Sites) -> float:
        return 1.0

    def _redact_in_place(self, columns: Ints, is_mergeable: bool = False) -> Ints:
        columns = super()._redact_in_place(columns, is_mergeable)
        vars(self).pop("_basis", None)
        return columns

    def _redact_parameters(self, is_withheld: Bools, columns: Ints) -> None:
        if self.rank is None:
            self._fit_axes(redact_moments(self._moments, is_withheld))
        elif hasattr(self, "_basis"):
            self._fit_axes(self._moments, self._basis.decorrelate(is_withheld, self._moments.count))

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        if self.axes_ is not None:
            require_shape((len(self.axes_), n_features), self.axes_)
            require_shape((n_features,), np.asarray(self.residual_weights_))
