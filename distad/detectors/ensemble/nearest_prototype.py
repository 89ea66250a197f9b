"""A fine model of rows that are known to be normal: the distance to the nearest of many centres.

The distance is the Mahalanobis norm under the covariance of the rows about their centres.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats
from distad.detectors.cluster.centres import (
    assign_clusters,
    find_clusters,
    find_nearest_centres,
    label_points,
)
from distad.detectors.ensemble.weighted_ellipsoid import (
    MAX_CORRELATED_POINT_COLUMNS,
    compute_whitening,
)
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape, require_valid
from distad.sites import Sites
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.cells import round_to_grid
from distad.summaries.counts import ArraySum
from distad.summaries.standardiser import Standardiser

_MAX_CENTRES = 512
# A centre of fewer rows would be nearly one of them.
_MIN_CENTRE_ROWS = MIN_PINNED_ROWS
_GRID_STEPS = 256
_MIN_SHRINKAGE = 0.02


@with_schema("NearestPrototype", "ranges axes centres")
@dataclass(frozen=True)
class NearestPrototype:
    """`centres` are in units of `ranges`. `axes` whiten those units; a wide table has none."""

    ranges: Floats
    axes: Floats | None
    centres: Floats

    @classmethod
    async def fit(cls, points: Sites, ranges: Floats, varying_count: int) -> Self:
        scaled = points.map(_scale_points, ranges)
        row_count = (await assign_clusters(scaled, np.zeros((1, len(ranges))))).counts[0]
        count = int(np.clip(row_count // _MIN_CENTRE_ROWS, 1, _MAX_CENTRES))
        cells, _ = await find_clusters(scaled, len(ranges), count, max_steps=0, growth=1)
        # Dropping a centre only adds rows to the others.
        is_kept = cells.counts >= min(_MIN_CENTRE_ROWS, cells.counts.max())
        cells = await assign_clusters(scaled, cells.means[is_kept])
        if len(ranges) > MAX_CORRELATED_POINT_COLUMNS:
            return cls(ranges, None, cells.means)
        weight = cells.counts.sum()
        covariance = (await scaled.reduce(_sum_residual_products, cells.means)).value / weight
        shrinkage = min(1, _MIN_SHRINKAGE + varying_count / weight)
        axes = compute_whitening(covariance, weight, shrinkage, varying_count)
        return cls(ranges, axes, cells.means)

    def measure(self, values: Floats) -> Floats:
        """The squared distance to the nearest centre."""
        return self._search(values / self.ranges)[0]

    def gaps(self, values: Floats) -> Floats:
        """From the nearest centre, in deviations of each column given the others."""
        scaled = values / self.ranges
        gaps = scaled - self.centres[self._search(scaled)[1]]
        if self.axes is None:
            return gaps
        return gaps @ self.axes.T @ self.axes / np.linalg.norm(self.axes, axis=0)

    def _search(self, scaled: Floats) -> tuple[Floats, np.ndarray]:
        centres = self.centres
        if self.axes is not None:
            scaled, centres = scaled @ self.axes.T, centres @ self.axes.T
        scaled.flags.writeable = False  # The type that the kernel is already compiled for.
        return find_nearest_centres(scaled, Standardiser.identity(len(self.ranges)), centres)

    def validate_state(self, n_features: int) -> None:
        require_valid(len(self.centres), self.axes is None or self.axes.shape == (n_features,) * 2)
        require_shape((n_features,), self.ranges, self.centres[0])


def _scale_points(points: Floats, ranges: Floats) -> Floats:
    return round_to_grid(points / ranges, _GRID_STEPS)


def _sum_residual_products(scaled: Floats, centres: Floats) -> ArraySum:
    residuals = scaled - centres[label_points(scaled, centres)]
    return ArraySum(residuals.T @ residuals)
