"""The principal subspace of a group of sites, and the residuals outside it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, special

from distad.arrays import Bools, Floats, Ints
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.deviations import Z_CAP

_EM_ITERATIONS = 8
# A direction with less variance is an exact linear dependency, such as a total and its terms.
_MIN_VARIANCE = 1e-9
_FULL_WEIGHT_QUANTILE = 0.999
_MIN_OBSERVED = 0.5
_MIN_SIMILARITY = 0.8
# Bounds on the residual variance fraction: the maximum of a relation, and the minimum of an
# unrelated site.
_MAX_RELATED_VARIANCE, _MIN_UNRELATED_VARIANCE = 0.5, 0.7


@dataclass(frozen=True)
class Subspace:
    """`residuals` are each bucket's coordinates on the whitened minor `axes`; NaN if unknown."""

    axes: Floats
    residuals: Floats

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """EM imputes missing values, and outlying buckets are down-weighted."""
        buckets, sites = values.shape
        missing = np.isnan(values)
        has_data = robust.count_observed(values, axis=1) > 0
        weights = (
            has_data / np.maximum(1, np.nanmax(np.abs(values), axis=1, initial=0) / Z_CAP) ** 2
        )
        cutoff = special.chdtri(sites, 1 - _FULL_WEIGHT_QUANTILE)
        filled = np.nan_to_num(values)
        covariance = (filled.T * weights) @ filled / has_data.sum()
        for _ in range(_EM_ITERATIONS * (2 if missing[has_data].any() else 1)):
            precision = np.linalg.inv(covariance + _MIN_VARIANCE * np.eye(sites))
            filled, posteriors = _impute_gaps(values, precision)
            weights = (
                has_data * cutoff / np.maximum(cutoff, np.sum(filled @ precision * filled, axis=1))
            )
            covariance = (filled.T * weights) @ filled
            for rows, gaps, gap_covariance in posteriors:
                covariance[gaps[:, None], gaps] += gap_covariance * has_data[rows].sum()
            covariance /= has_data.sum()
        # Spurious correlations would propagate a spike at an unrelated site into the other axes.
        bound = np.where(
            precision.diagonal() * covariance.diagonal() < 1 / _MIN_UNRELATED_VARIANCE,
            Z_CAP,
            np.inf,
        )
        filled, posteriors = _impute_gaps(values.clip(-bound, bound), precision)
        variances, axes = np.linalg.eigh(covariance)
        # Marchenko and Pastur's edge: the largest eigenvalue that unrelated sites would show.
        bulk_edge = (1 + np.sqrt(sites / has_data.sum())) ** 2 * variances.mean()
        is_minor = (variances > 10 * _MIN_VARIANCE) & (variances < bulk_edge)
        axes = axes[:, is_minor] / np.sqrt(variances[is_minor])
        # Rotate the axes towards single sites, so that one site's gaps and spikes affect few of
        # them.
        axes = axes @ linalg.qr(axes.T, pivoting=True)[0]
        observed = np.ones((buckets, axes.shape[1]))
        for rows, gaps, gap_covariance in posteriors:
            observed[rows] -= np.sum(gap_covariance @ axes[gaps] * axes[gaps], axis=0)
        observed[observed < _MIN_OBSERVED] = np.nan
        return cls(axes, filled @ axes / np.sqrt(observed))

    @property
    def is_relation(self) -> Bools:
        """Whether each axis has much less variance than a single site."""
        return np.sum(self.axes**2, axis=0) > 1 / _MAX_RELATED_VARIANCE

    def attribute_residual(self, buckets: slice, *, use_principal_axis: bool) -> dict[int, float]:
        """The fewest sites that explain the residual in `buckets`, each with its error in sigmas.

        Collinear sites that explain it equally well are all included. `use_principal_axis` uses the
        residuals' first principal axis in place of their mean.
        """
        residual = robust.compute_mean(self.residuals[buckets])
        if use_principal_axis:
            span = np.nan_to_num(self.residuals[buckets]) * self.is_relation
            _, singular_values, components = np.linalg.svd(span, full_matrices=False)
            residual = components[0] * singular_values[0] / np.sqrt(len(span))
        norms = np.linalg.norm(self.axes, axis=1, keepdims=True)
        directions = np.nan_to_num(robust.divide_or_nan(self.axes, norms))
        min_error = max(
            Z_CAP / np.sqrt(buckets.stop - buckets.start), 0.2 * np.linalg.norm(residual)
        )
        by_site: dict[int, float] = {}
        for _ in range(len(residual)):
            errors = directions @ residual
            top_site = np.argmax(np.abs(errors))
            if by_site and abs(errors[top_site]) < min_error:
                break
            chosen = directions[top_site]
            similarity = np.abs(directions @ chosen)
            is_named = (similarity > _MIN_SIMILARITY) & (
                np.abs(errors) > _MIN_SIMILARITY * abs(errors[top_site])
            )
            for site in [top_site, *np.flatnonzero(is_named)]:
                by_site.setdefault(int(site), float(errors[site]))
            residual = residual - chosen * (chosen @ residual)
            directions = directions - np.outer(directions @ chosen, chosen)
            norms = np.linalg.norm(directions, axis=1, keepdims=True)
            directions = np.where(norms > 1e-6, directions / norms.clip(1e-6), 0)
        return by_site


def _impute_gaps(
    values: Floats, precision: Floats
) -> tuple[Floats, list[tuple[Ints, Ints, np.ndarray]]]:
    """Impute conditional means. Also returns each gap pattern's rows, sites and covariance."""
    missing, filled, posteriors = np.isnan(values), np.nan_to_num(values), []
    projections = filled @ precision
    for rows in robust.group_equal_rows(missing):
        gaps = np.flatnonzero(missing[rows[0]])
        if len(gaps):
            gap_covariance = np.linalg.inv(precision[gaps[:, None], gaps])
            cells = np.ix_(rows, gaps)
            filled[cells] = -projections[cells] @ gap_covariance
            posteriors.append((rows, gaps, gap_covariance))
    return filled, posteriors
