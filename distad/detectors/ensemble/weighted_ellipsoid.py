"""A robust mean and covariance, by reweighting every row smoothly in each step.

A row at squared distance d weighs 1 / (1 + (d / c) ** 4), where c is the 60th percentile of d.
No row is ever included or excluded outright, so no two rounds' sums differ by one row.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from distad.arrays import Floats
from distad.detectors.concentration import LOG_UNIT
from distad.detectors.ellipsoid import Ellipsoid
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.quantiles import estimate_quantiles
from distad.summaries.standardiser import Standardiser

# With more columns, time and memory would grow faster than the table.
MAX_CORRELATED_POINT_COLUMNS = 512
_CUT_LEVEL, _STEP_COUNT = 0.6, 4
_MIN_SHRINKAGE, _SHRINKAGE_PER_COLUMN = 0.02, 3
_MIN_VARIANCE = 1e-4
_NEGLIGIBLE_DISTANCE = 1e-6


@with_schema("Sphere", "standardise")
@dataclass(frozen=True)
class Sphere:
    """An `Ellipsoid` without correlations, in memory proportional to the number of columns."""

    standardise: Standardiser

    def compute_distances(self, values: Floats) -> Floats:
        standard = self.standardise(values)
        return np.einsum("ij,ij->i", standard, standard)

    def compute_contributions(self, values: Floats) -> Floats:
        standard = self.standardise(values)
        return standard * np.abs(standard)

    def fill(self, values: Floats) -> Floats:
        return np.where(np.isnan(values), self.standardise.origin, values)

    def validate_state(self, n_features: int) -> None:
        self.standardise.validate_state(n_features)


type Shape = Ellipsoid | Sphere


async def fit_weighted_ellipsoid(points: Sites, means: Floats, varying_count: int) -> Shape:
    """`points` are partitions of matrices with about these `means` and unit variances, or NaN."""
    zeros = np.zeros_like(means)
    shape: Shape = Sphere(Standardiser(means, zeros, zeros + 1))
    cut = np.log(varying_count)
    for _ in range(_STEP_COUNT):
        measured = points.map(_measure_points, shape)
        distances = measured.view(_get_log_distances)
        (cut,) = await estimate_quantiles(distances, [_CUT_LEVEL], cut, LOG_UNIT)
        sums = await measured.reduce(_sum_weighted_products, float(cut), shape.standardise.origin)
        weights, totals, products = (part.value for part in sums)
        shape = _update_shape(shape, weights, totals, products, varying_count)
    return shape


def fill_points(points: Floats, shape: Shape) -> Floats:
    """Read-only points, in which empty cells have their likeliest values given the others."""
    incomplete = np.flatnonzero(np.isnan(points.sum(axis=1)))
    if len(incomplete):
        points = points.copy("F")
        points[incomplete] = shape.fill(points[incomplete])
    points = points.view()
    points.flags.writeable = False  # The type that the kernels are already compiled for.
    return points


def compute_whitening(
    covariance: Floats, weight: float, shrinkage: float, varying_count: int
) -> Floats:
    """Axes that whiten the `covariance` of `weight` rows, shrunk towards a multiple of identity.

    The off-diagonal entries are rounded to more than any one row adds to them, so that no row can
    be computed from the axes. That error is small beside the shrinkage.
    """
    variance = max(np.trace(covariance) / varying_count, _MIN_VARIANCE)
    step = variance * np.sqrt(varying_count * shrinkage) / weight
    shrunk = (1 - shrinkage) * step * np.round(covariance / step)
    np.fill_diagonal(shrunk, (1 - shrinkage) * covariance.diagonal() + shrinkage * variance)
    root = np.linalg.cholesky(shrunk)
    return np.ascontiguousarray(linalg.lapack.dtrtri(root, lower=True)[0])


def _update_shape(
    shape: Shape, weights: Floats, sums: Floats, products: Floats, varying_count: int
) -> Shape:
    """`weights` are the total, and that of the rows in which each column is empty."""
    weight, empty_fractions = weights[0], weights[1:] / weights[0]
    offsets = sums / weight - shape.standardise.origin
    standardise = replace(shape.standardise, origin=sums / weight)
    if products.ndim == 1:
        return Sphere(standardise)
    # A filled cell lacks its conditional variance, as in the EM algorithm.
    precisions = np.sum(shape.axes**2, axis=0) if isinstance(shape, Ellipsoid) else 1
    covariance = products / weight - np.outer(offsets, offsets)
    covariance += np.diag(empty_fractions / precisions)
    shrinkage = min(1, _MIN_SHRINKAGE + _SHRINKAGE_PER_COLUMN * varying_count / weight)
    return Ellipsoid(standardise, compute_whitening(covariance, weight, shrinkage, varying_count))


def _measure_points(points: Floats, shape: Shape) -> tuple[Floats, Floats, Floats]:
    """The points, the same filled in, and the logarithms of their squared distances."""
    filled = fill_points(points, shape)
    return points, filled, np.log(shape.compute_distances(filled) + _NEGLIGIBLE_DISTANCE)


def _get_log_distances(measured: tuple[Floats, Floats, Floats]) -> Floats:
    return measured[2]


def _sum_weighted_products(
    measured: tuple[Floats, Floats, Floats], log_cut: float, origin: Floats
) -> tuple[ArraySum, ArraySum, ArraySum]:
    points, filled, log_distances = measured
    weights = 1 / (1 + np.exp(4 * (log_distances - log_cut)))
    is_complete = np.may_share_memory(filled, points)
    empty_weights = np.zeros(len(origin)) if is_complete else weights @ np.isnan(points)
    products = np.zeros(0)
    if len(origin) <= MAX_CORRELATED_POINT_COLUMNS:
        scaled = (filled - origin) * np.sqrt(weights)[:, None]
        products = scaled.T @ scaled
    sums = weights @ filled
    return ArraySum(np.append(weights.sum(), empty_weights)), ArraySum(sums), ArraySum(products)
