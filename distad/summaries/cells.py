"""Groups of rows, each summarised by its count, mean and variances.

The rows are first rounded to a grid. Their sums are then exact, and so bitwise identical for
any split, and a group with a single row does not reveal that row's exact values.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.io.rows import Rows
from distad.kernels import lanes
from distad.kernels.compiler import kernel
from distad.summaries.counts import ArraySum
from distad.summaries.standardiser import Standardiser

_POINT_GRID_STEPS = 256


@dataclass(frozen=True)
class Cells:
    counts: Floats
    means: Floats
    variances: Floats

    @classmethod
    def from_sums(cls, sums: ArraySum) -> Self:
        counts = sums.value[:, 0]
        means, squares = np.hsplit(sums.value[:, 1:] / np.where(counts, counts, 1)[:, None], 2)
        return cls(counts, np.ascontiguousarray(means), np.maximum(squares - means**2, 0))

    def take(self, index: np.ndarray) -> Cells:
        return Cells(self.counts[index], self.means[index], self.variances[index])


def round_to_grid(values: Floats, steps: int) -> Floats:
    """Round to the nearest multiple of `1 / steps`. `steps` is a power of two."""
    # Integer data often lies exactly at a midpoint, so the rounding has a small bias.
    rounded = np.multiply(values, float(steps), order="C")
    rounded += 0.5003
    np.floor(rounded, out=rounded)
    rounded *= 1 / steps
    return rounded


def as_points(rows: Rows, standardise: Standardiser) -> Floats:
    return round_to_grid(standardise(rows.values), _POINT_GRID_STEPS)


def sum_cells(points: Floats, labels: Ints, count: int) -> ArraySum:
    """For each of `count` cells: its row count, column sums and column sums of squares."""
    sums = np.zeros((count, 1 + 2 * points.shape[1]))
    _accumulate_sums(points, labels, sums)
    return ArraySum(sums)


@kernel()
def _accumulate_sums(points: Floats, labels: Ints, sums: Floats) -> None:
    column_count = points.shape[1]
    for row in range(len(points)):
        point, total = points[row], sums[labels[row]]
        total[0] += 1
        for column in range(column_count):
            total[1 + column] += point[column]
            total[1 + column_count + column] += point[column] * point[column]


@lanes.inlined
def compute_squared_distances(tile: Floats, centres: Floats, squares: Floats) -> None:
    """From a (columns, WIDTH) tile of points to each centre, into (centres, WIDTH) `squares`."""
    last = len(centres) - 1
    for first in range(0, len(centres), 2):
        second = min(first + 1, last)
        first_sum = second_sum = lanes.spread(0.0)
        for column in range(len(tile)):
            values = lanes.load(tile[column])
            delta = lanes.subtract(values, lanes.spread(centres[first, column]))
            first_sum = lanes.add_square(first_sum, delta)
            delta = lanes.subtract(values, lanes.spread(centres[second, column]))
            second_sum = lanes.add_square(second_sum, delta)
        lanes.store(squares[first], first_sum)
        lanes.store(squares[second], second_sum)
