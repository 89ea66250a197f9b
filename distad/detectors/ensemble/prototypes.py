"""A few dozen cells that stand in for the rows in a search for very many neighbours."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.kernels import lanes
from distad.kernels.compiler import kernel
from distad.kernels.lanes import WIDTH
from distad.kernels.tiles import load_scaled_tile, run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_indexes, require_shape
from distad.sites import Sites
from distad.summaries.cells import Cells, compute_squared_distances
from distad.summaries.counts import ArraySum
from distad.summaries.standardiser import Standardiser

# The rows of (1, point, point ** 2) transposed, and each point's weight in each cell.
type _Weighted = tuple[Floats, Floats]

_DEPTH = 5
_MIN_CELL_WEIGHT = 5
# Per deviation from the cut.
_GATE_SLOPE = 6.0
# A row's nearest neighbours in a cell are nearer than the cell's average row.
_SPREAD_WEIGHT = 0.5
_MASS = 0.1
_MIN_SQUARE = 1e-4
_BISECTION_COUNT = 10


@with_schema("Prototypes", "standardise means spreads shares bisection_count")
@dataclass(frozen=True)
class Prototypes:
    """Each cell's mean, what its spread adds to a squared distance, and its fraction of rows."""

    standardise: Standardiser
    means: Floats
    spreads: Floats
    shares: Floats
    bisection_count: int

    @classmethod
    async def fit(cls, points: Sites, ranges: Floats) -> Self:
        """Halve each cell at the mean of its widest column, a level a round.

        The halves overlap: a smooth gate gives every row some weight in every cell, so that no
        cell's sums at a site are those of one row.
        """
        standardise = Standardiser(np.zeros_like(ranges), np.zeros_like(ranges), ranges)
        weighted = points.map(_weigh_equally, 1 / ranges)
        cells = Cells.from_sums(await weighted.reduce(_sum_cells))
        # Equal variances go to the first column, whatever rounding the split left in them.
        tie_breaks = 1 - 1e-9 * np.arange(len(ranges))
        for _ in range(_DEPTH):
            is_split = cells.counts >= 2 * _MIN_CELL_WEIGHT - 1e-9
            if not is_split.any():
                break
            columns = np.argmax(cells.variances * tie_breaks, axis=1)
            widest = np.arange(len(columns)), columns
            slopes = is_split * _GATE_SLOPE / np.sqrt(cells.variances[widest] + _MIN_SQUARE**2)
            gates = columns, cells.means[widest]
            sums = (await weighted.view(_split_cells, *gates, slopes).reduce(_sum_cells)).value
            # A slope of zero makes both halves copies of their cell.
            halves = sums.reshape(2, len(columns), -1).copy()
            is_undone = halves[..., 0].min(axis=0) < _MIN_CELL_WEIGHT - 1e-9
            halves[:, is_undone] = halves[:, is_undone].mean(axis=0)
            weighted = weighted.map(_split_cells, *gates, slopes * ~is_undone)
            cells = Cells.from_sums(ArraySum(halves.reshape(sums.shape)))
        spreads = _SPREAD_WEIGHT * cells.variances.sum(axis=1) + _MIN_SQUARE
        return cls(
            standardise, cells.means, spreads, cells.counts / cells.counts.sum(), _BISECTION_COUNT
        )

    def measure(self, values: Floats) -> Floats:
        """The typical squared distance to the farther of the nearest tenth of the rows."""
        squares = np.empty(len(values))
        units = (self.standardise.origin, self.standardise.offset, 1 / self.standardise.scale)
        cells = (self.means, self.spreads, self.shares)

        def measure_block(span: slice) -> None:
            scratch = lanes.aligned_zeros(values.shape[1] + len(self.means) + 4, WIDTH)
            _estimate_radius(
                values, span.start, units, cells, self.bisection_count, scratch, squares[span]
            )

        run_blocks(measure_block, values)
        return np.fmin(squares, 1e300)

    def gaps(self, values: Floats) -> Floats:
        """From the nearest cell's mean."""
        standard = self.standardise(values)
        nearest = np.argmin(
            np.sum(self.means**2, axis=1) + self.spreads - 2 * standard @ self.means.T, axis=1
        )
        return standard - self.means[nearest]

    def validate_state(self, n_features: int) -> None:
        self.standardise.validate_state(n_features)
        require_shape((len(self.means), n_features), self.means)
        require_shape((len(self.means),), self.spreads, self.shares)
        require_indexes(self.bisection_count, 64)


def _weigh_equally(points: Floats, factors: Floats) -> _Weighted:
    width = len(factors)
    terms = np.ones((1 + 2 * width, len(points)))
    np.multiply(points.T, factors[:, None], out=terms[1 : 1 + width])
    np.square(terms[1 : 1 + width], out=terms[1 + width :])
    return terms, np.ones((1, len(points)))


def _split_cells(weighted: _Weighted, columns: Ints, cuts: Floats, slopes: Floats) -> _Weighted:
    terms, weights = weighted
    offsets = (terms[1 + columns] - cuts[:, None]) * slopes[:, None]
    upper = weights * (0.5 + 0.5 * offsets / np.sqrt(1 + offsets * offsets))
    return terms, np.concatenate([weights - upper, upper])


def _sum_cells(weighted: _Weighted) -> ArraySum:
    terms, weights = weighted
    return ArraySum(weights @ terms.T)


@kernel()
def _estimate_radius(
    values: Floats,
    start: int,
    units: tuple[Floats, Floats, Floats],
    cells: tuple[Floats, Floats, Floats],
    bisection_count: int,
    scratch: Floats,
    reach: Floats,
) -> None:
    """Halfway between the squared radius that holds `_MASS`, and the mean square within it."""
    means, spreads, shares = cells
    tile, squares = scratch[: values.shape[1]], scratch[values.shape[1] : -4]
    low, high, radius, total = scratch[-4], scratch[-3], scratch[-2], scratch[-1]
    for first in range(0, len(reach), WIDTH):
        count = min(WIDTH, len(reach) - first)
        load_scaled_tile(values, start + first, start + first + count, units, tile)
        compute_squared_distances(tile, means, squares)
        minimum, maximum = lanes.spread(np.inf), lanes.spread(0.0)
        for cell in range(len(means)):
            square = lanes.add(lanes.load(squares[cell]), lanes.spread(spreads[cell]))
            lanes.store(squares[cell], square)
            minimum, maximum = lanes.smaller(minimum, square), lanes.larger(maximum, square)
        lanes.store(low, minimum)
        lanes.store(high, maximum)
        for _ in range(bisection_count):
            for row in range(WIDTH):
                radius[row] = low[row] * np.sqrt(high[row] / low[row])
            trial, mass = lanes.load(radius), lanes.spread(0.0)
            for cell in range(len(means)):
                is_inside = lanes.one_if_at_most(lanes.load(squares[cell]), trial)
                mass = lanes.add_multiple(mass, shares[cell], is_inside)
            lanes.store(total, mass)
            for row in range(WIDTH):
                is_enough = total[row] >= _MASS - 1e-9
                low[row] = low[row] if is_enough else radius[row]
                high[row] = radius[row] if is_enough else high[row]
        found, slack = lanes.load(high), lanes.spread(0.0)
        for cell in range(len(means)):
            inside = lanes.larger(
                lanes.subtract(found, lanes.load(squares[cell])), lanes.spread(0.0)
            )
            slack = lanes.add_multiple(slack, shares[cell], inside)
        lanes.store(total, slack)
        for row in range(count):
            reach[first + row] = high[row] - total[row] / (2 * _MASS)
