"""Lloyd's algorithm on merged sums, started by splitting so that no centre is a row."""

import numpy as np

from distad.arrays import Floats, Ints
from distad.kernels import lanes
from distad.kernels.compiler import kernel
from distad.kernels.lanes import WIDTH
from distad.kernels.tiles import load_scaled_tile, run_blocks
from distad.sites import Sites
from distad.summaries.cells import Cells, compute_squared_distances, sum_cells
from distad.summaries.counts import ArraySum
from distad.summaries.standardiser import Standardiser

_STEPS_AFTER_A_SPLIT = 2
_SETTLED = 1e-4


async def find_clusters(
    points: Sites, width: int, count: int, max_steps: int, growth: float = 1 / 8
) -> tuple[Cells, int]:
    """At most `count` clusters of partitions of `as_points`, and the steps after the last split.

    Each split adds one cluster, and the fraction `growth` of those that exist.
    """
    cells = await assign_clusters(points, np.zeros((1, width)))
    for _ in range(2 * count):  # A split may leave a cluster empty, and so need repeating.
        scatter = cells.counts * cells.variances.sum(axis=1)
        added = 1 + int(growth * len(scatter))
        requested = min(count - len(scatter), added, int(np.count_nonzero(scatter)))
        if requested <= 0:
            break
        widest = np.argsort(-scatter, kind="stable")[:requested]
        columns, shifts = cells.variances[widest].argmax(axis=1), np.zeros((requested, width))
        shifts[np.arange(requested), columns] = np.sqrt(cells.variances[widest, columns])
        centres = np.vstack([cells.means, cells.means[widest] + shifts])
        centres[widest] -= shifts
        for _ in range(_STEPS_AFTER_A_SPLIT):
            cells = await assign_clusters(points, centres)
            centres = cells.means
    steps, before = 0, np.inf
    while steps < max_steps and _compute_inertia(cells) < (1 - _SETTLED) * before:
        steps, before, cells = (
            steps + 1,
            _compute_inertia(cells),
            await assign_clusters(points, cells.means),
        )
    return cells, steps


def find_nearest_centres(
    values: Floats, standardise: Standardiser, centres: Floats
) -> tuple[Floats, Ints]:
    """Each row's squared distance to its nearest centre, and that centre; the first wins a tie."""
    squares, labels = np.empty(len(values)), np.empty(len(values), np.int64)
    units = (standardise.origin, standardise.offset, 1 / standardise.scale)

    def search(span: slice) -> None:
        scratch = lanes.aligned_zeros(values.shape[1] + len(centres), WIDTH)
        _find_nearest(values, span.start, units, centres, scratch, squares[span], labels[span])

    run_blocks(search, values)
    return squares, labels


def label_points(points: Floats, centres: Floats) -> Ints:
    points.flags.writeable = False  # The type that the kernel is already compiled for.
    return find_nearest_centres(points, Standardiser.identity(points.shape[1]), centres)[1]


async def assign_clusters(points: Sites, centres: Floats) -> Cells:
    cells = Cells.from_sums(await points.reduce(_sum_clusters, centres))
    return cells.take(cells.counts > 0)


def _sum_clusters(points: Floats, centres: Floats) -> ArraySum:
    return sum_cells(points, label_points(points, centres), len(centres))


def _compute_inertia(cells: Cells) -> float:
    return float(np.sum(cells.counts * cells.variances.sum(axis=1)))


@kernel()
def _find_nearest(
    values: Floats,
    start: int,
    units: tuple[Floats, Floats, Floats],
    centres: Floats,
    scratch: Floats,
    minima: Floats,
    labels: Ints,
) -> None:
    tile, squares = scratch[: values.shape[1]], scratch[values.shape[1] :]
    best, label = np.empty(WIDTH), np.empty(WIDTH, np.int64)
    for first in range(0, len(minima), WIDTH):
        count = min(WIDTH, len(minima) - first)
        load_scaled_tile(values, start + first, start + first + count, units, tile)
        compute_squared_distances(tile, centres, squares)
        for row in range(WIDTH):
            best[row], label[row] = squares[0, row], 0
        for centre in range(1, len(centres)):
            for row in range(WIDTH):
                label[row] = centre if squares[centre, row] < best[row] else label[row]
                best[row] = min(best[row], squares[centre, row])
        for row in range(count):
            minima[first + row], labels[first + row] = best[row], label[row]
