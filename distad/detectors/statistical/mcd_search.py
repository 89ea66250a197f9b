"""Starts for the minimum covariance determinant: many concentrate at once on a sample."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats
from distad.detectors.concentration import LOG_UNIT
from distad.detectors.ellipsoid import MIN_VARIANCE, Ellipsoid, compute_mean_covariance
from distad.io.rows import Rows
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.moments import Moments
from distad.summaries.quantiles import Ordered, estimate_quantiles
from distad.summaries.standardiser import Standardiser

_ROWS, _ROWS_A_COLUMN = 1200, 20
_MAX_STARTS, _WORK_FOR_STARTS = 192, 25_000
# The steps of each stage, and the share of the starts that it passes on.
_STAGES = ((2, 1 / 3), (2, 1 / 3), (4, 0))
_FINALISTS = 3
_FARTHEST = 1e4  # In spreads. Products of larger values would drown the others.


@dataclass(frozen=True)
class _Shapes:
    """Ellipsoids over lifted points (1, x): each one's distance is `|point @ maps[i]| ** 2`."""

    maps: Floats

    @classmethod
    def from_covariances(cls, centres: Floats, covariances: Floats) -> tuple[Self, Floats]:
        """Also gives the log determinants."""
        roots = np.linalg.cholesky(covariances + MIN_VARIANCE * np.eye(centres.shape[1]))
        whitening = np.linalg.inv(roots).transpose(0, 2, 1)
        maps = np.concatenate([-centres[:, None] @ whitening, whitening], axis=1)
        return cls(maps), 2 * np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)

    def log_distances(self, points: Floats) -> Floats:
        along = points @ self.maps
        return np.log(np.einsum("sij,sij->si", along, along) + 1e-6)


async def select_initial_ellipsoids(rows: Sites, moments: Moments, share: float) -> list[Ellipsoid]:
    width = len(moments.origin)
    sample = rows.sample(max(_ROWS, _ROWS_A_COLUMN * width) * rows.n_rows // moments.count, run=8)
    standardise = await _fit_robust_scale(sample, moments)
    points = sample.map(_prepend_ones, standardise)
    centres, covariances = compute_mean_covariance(
        (await points.reduce(_sum_clipped_products)).value
    )
    shapes, _ = _Shapes.from_covariances(*_generate_starts(centres[0], covariances[0]))
    cuts = np.full(len(shapes.maps), np.log(width))
    for steps, passed in _STAGES:
        for _ in range(steps):
            distances = points.map(_log_distances, shapes)
            (cuts,) = await estimate_quantiles(distances, [share], cuts, 4 * LOG_UNIT)
            sums = await points.zip(distances).reduce(_sum_products_within, cuts)
            centres, covariances = compute_mean_covariance(sums.value)
            shapes, log_determinants = _Shapes.from_covariances(centres, covariances)
        _, distinct = np.unique(log_determinants.round(5), return_index=True)
        best = distinct[: max(_FINALISTS, int(passed * len(cuts)))]
        shapes, cuts, centres = _Shapes(shapes.maps[best]), cuts[best], centres[best]
    pairs = zip(centres, shapes.maps, strict=True)
    return [Ellipsoid(standardise.centre_at(centre), rest[1:].T.copy()) for centre, rest in pairs]


async def _fit_robust_scale(sample: Sites, moments: Moments) -> Standardiser:
    ordered = await Ordered.of(sample)
    ranks = (ordered.count - 1) * np.array([1, 3]) // 4
    low, high = await ordered.near(ranks, np.full(2, ordered.count // 8))
    spread = np.where(high > low, high - low, moments.build_standardiser().round_digits().scale)
    return Standardiser(low, (high - low) / 2, spread)


def _generate_starts(centre: Floats, covariance: Floats) -> tuple[Floats, Floats]:
    """The classical ellipsoid and a ball at the mean; then those, and random shapes, elsewhere."""
    width, rng = len(centre), np.random.default_rng(0)
    count = int(np.clip(_WORK_FOR_STARTS // width**2, 2, _MAX_STARTS))
    root = np.linalg.cholesky(covariance + MIN_VARIANCE * np.eye(width))
    centres = centre + rng.normal(size=(count, width)) @ root.T * (np.arange(count) > 1)[:, None]
    covariances = np.array([covariance, np.eye(width)])[np.arange(count) % 2]
    draws = root @ rng.normal(size=(len(covariances[2::3]), width, width + 1))
    covariances[2::3] = draws @ draws.transpose(0, 2, 1) / width
    return centres, covariances


def _prepend_ones(rows: Rows, standardise: Standardiser) -> Floats:
    standard = standardise(rows.values).clip(-_FARTHEST, _FARTHEST)
    return np.column_stack([np.ones(len(rows)), standard])


def _sum_clipped_products(points: Floats) -> ArraySum:
    clipped = points.clip(-3, 3)
    return ArraySum((clipped.T @ clipped)[None])


def _log_distances(points: Floats, shapes: _Shapes) -> Floats:
    return shapes.log_distances(points)


def _sum_products_within(points: Floats, log_distances: Floats, cuts: Floats) -> ArraySum:
    subsets = (points[inside] for inside in log_distances <= cuts[:, None])
    return ArraySum(np.array([subset.T @ subset for subset in subsets]))
