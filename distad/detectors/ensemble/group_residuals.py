"""Numbers judged within groups of rows, such as an amount within its product.

Each group has its own mean and deviation in each column. The residuals of all groups share one
robust covariance, so a group needs few rows, and thousands of groups take no more rounds than one.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.ensemble.weighted_ellipsoid import Shape, fill_points, fit_weighted_ellipsoid
from distad.kernels.compiler import kernel
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape, require_valid
from distad.sites import Sites
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.cells import round_to_grid
from distad.summaries.counts import ArraySum

# Transformed numbers with NaN in empty cells, and each row's group. Other indices mean no group.
type GroupedNumbers = tuple[Floats, Ints]

_STEP_COUNT = 3
# Residuals are clipped at this many deviations, as in Huber's estimator. They are also rounded to
# this many steps per deviation, since a group may have a single row at a site.
_CLIP, _GRID_STEPS = 3.0, 4
# A group's variance is shrunk towards the typical one, with the weight of this many rows.
_PRIOR_ROWS = 8
_MIN_DEVIATION = 0.02


@dataclass(frozen=True)
class GroupScales:
    """(groups, columns) arrays. A mean is NaN where the group has too few cells in the column."""

    counts: Floats
    means: Floats
    deviations: Floats

    @classmethod
    async def fit_first_step(cls, grouped: Sites, group_count: int, column_count: int) -> Self:
        shape = group_count, column_count
        return await cls(np.zeros(shape), np.zeros(shape), np.ones(shape)).refine(grouped, np.inf)

    async def refine(self, grouped: Sites, clip: float = _CLIP) -> Self:
        """One round."""
        summary = await grouped.reduce(_sum_residuals, self.means, self.deviations, clip)
        counts, sums, squares = np.moveaxis(summary.value, 2, 0)
        offsets = sums / np.maximum(counts, 1)
        variances = np.maximum(squares - sums * offsets, 0) / np.maximum(counts - 1, 1)
        variances = (variances + 1 / (12 * _GRID_STEPS**2)) * self.deviations**2
        typical = np.exp(np.sum(counts * np.log(variances), 0) / np.maximum(counts.sum(0), 1))
        variances = (counts * variances + _PRIOR_ROWS * typical) / (counts + _PRIOR_ROWS)
        means = np.where(counts >= MIN_PINNED_ROWS, self.means + offsets * self.deviations, np.nan)
        return type(self)(counts, means, np.maximum(np.sqrt(variances), _MIN_DEVIATION))

    def compute_explained_variances(self) -> Floats:
        """For each column of unit variance, the variance between the groups, without its bias."""
        squares = self.means**2 - self.deviations**2 / np.maximum(self.counts, 1)
        weights = self.counts * ~np.isnan(self.means)
        total = np.maximum(weights.sum(axis=0), 1)
        centres = np.nansum(weights * self.means, axis=0) / total
        return np.nansum(weights * squares, axis=0) / total - centres**2


@with_schema("GroupResiduals", "means deviations shape")
@dataclass(frozen=True)
class GroupResiduals:
    means: Floats
    deviations: Floats
    shape: Shape

    @classmethod
    async def fit(cls, grouped: Sites, sample: Sites, scales: GroupScales) -> Self:
        """Continue from the first step's `scales`. The `Sites` have `GroupedNumbers`."""
        for _ in range(_STEP_COUNT - 1):
            scales = await scales.refine(grouped)
        points = sample.map(_round_residuals, scales.means, scales.deviations)
        width = scales.means.shape[1]
        shape = await fit_weighted_ellipsoid(points, np.zeros(width), width)
        return cls(scales.means, scales.deviations, shape)

    def compute_residuals(self, numbers: Floats, groups: Ints) -> Floats:
        """A row with no group has only empty cells, and so is filled with the centre."""
        return fill_points(
            _standardise_by_group(numbers, groups, self.means, self.deviations), self.shape
        )

    def validate_state(self, n_features: int) -> None:
        require_valid(len(self.means))
        require_shape((len(self.means), n_features), self.means, self.deviations)
        self.shape.validate_state(n_features)


def _standardise_by_group(
    numbers: Floats, groups: Ints, means: Floats, deviations: Floats
) -> Floats:
    residuals = np.empty(numbers.shape, order="F")
    _subtract_group_means(numbers.T, groups, means, deviations, residuals.T)
    return residuals


def _round_residuals(grouped: GroupedNumbers, means: Floats, deviations: Floats) -> Floats:
    residuals = _standardise_by_group(*grouped, means, deviations)
    return round_to_grid(residuals[~np.isnan(residuals).all(axis=1)].T, 16).T


def _sum_residuals(
    grouped: GroupedNumbers, means: Floats, deviations: Floats, clip: float
) -> ArraySum:
    """(groups, columns, 3): counts, sums and sums of squares, all exact."""
    residuals = _standardise_by_group(*grouped, means, deviations).clip(-clip, clip)
    sums = np.zeros((*means.shape, 3))
    _add_powers(round_to_grid(residuals.T, _GRID_STEPS), grouped[1], sums)
    return ArraySum(sums)


@kernel()
def _subtract_group_means(
    lines: Floats, groups: Ints, means: Floats, deviations: Floats, residuals: Floats
) -> None:
    for column in range(len(lines)):
        for row, group in enumerate(groups):
            residual = np.nan
            if 0 <= group < len(means):
                residual = (lines[column, row] - means[group, column]) / deviations[group, column]
            residuals[column, row] = residual


@kernel()
def _add_powers(lines: Floats, groups: Ints, sums: Floats) -> None:
    for column in range(len(lines)):
        for row, group in enumerate(groups):
            value = lines[column, row]
            if not np.isnan(value):
                sums[group, column, 0] += 1
                sums[group, column, 1] += value
                sums[group, column, 2] += value * value
