"""Case counts and baselines, summed in the cells of a grid that all sites share."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.errors import TooFewRows, require
from distad.io.rows import Rows
from distad.sites import Sites
from distad.summaries.extremes import MinMax

# Limits on refining the grid when the rows occupy few cells.
_MAX_REFINEMENTS, _MAX_SIDE_LENGTH = 8, 2**30
_ROWS_PER_CELL = 4
_MAX_CASES = 2**53


@dataclass(frozen=True)
class Grid:
    """`side` by `side` square cells of size `width`. The first is centred on `origin`."""

    origin: Floats
    width: float
    side: int

    def compute_keys(self, values: Floats) -> Ints:
        """The cell key of each row of `values`, which must be complete."""
        x, y = (np.rint((values[:, i] - self.origin[i]) / self.width) for i in (0, 1))
        return (x * self.side + y).astype(np.int64)

    def compute_indices(self, keys: Ints) -> Ints:
        return np.column_stack(np.divmod(keys, self.side))

    def compute_centres(self, keys: Ints) -> Floats:
        return self.origin + self.width * self.compute_indices(keys)

    def refine_cells(self, factor: int) -> Grid:
        return replace(self, width=self.width / factor, side=(self.side - 1) * factor + 1)


@dataclass(frozen=True)
class CellCounts:
    """The non-empty cells in key order. `first_ids` has the id of each cell's first row."""

    keys: Ints
    first_ids: Ints
    rows: Floats
    cases: Floats
    baselines: Floats

    @classmethod
    def from_rows(cls, rows: Rows, grid: Grid) -> Self:
        rows = rows.drop_incomplete()
        values, ones = rows.values, np.ones(len(rows))
        baselines = values[:, 3] if values.shape[1] > 3 else ones
        return cls._sum_by_key(grid.compute_keys(values), rows.ids, ones, values[:, 2], baselines)

    @classmethod
    def _sum_by_key(cls, keys: Ints, ids: Ints, *amounts: Floats) -> Self:
        indices, keys = pd.factorize(keys, sort=True)
        first_ids = np.full(len(keys), np.iinfo(np.int64).max)
        np.minimum.at(first_ids, indices, ids)
        return cls(keys, first_ids, *(np.bincount(indices, x).astype(float) for x in amounts))

    def merge(self, other: Self) -> CellCounts:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return self._sum_by_key(*map(np.concatenate, pairs))


async def count_cells(rows: Sites, side: int, is_geographic: bool) -> tuple[Grid, CellCounts]:
    """The grid and its sums, for `rows` with columns x, y, count and optionally baseline."""
    box = await rows.reduce(_compute_bounds, is_geographic)
    if not np.isfinite(box.least).all():
        raise TooFewRows("no row has its coordinates and its counts")
    span = float(np.max(box.greatest - box.least))
    if not span:
        raise TooFewRows("every row has the same coordinates")
    grid = Grid(box.least, span / (side - 1), side)
    cells = await rows.reduce(CellCounts.from_rows, grid)
    # An outlying coordinate or clustered rows would otherwise occupy only a few cells.
    target_count = min(side**2 / 8, cells.rows.sum() / _ROWS_PER_CELL)
    for _ in range(_MAX_REFINEMENTS):
        # The factor that reaches `target_count` if rows are uniform within their cells.
        factor = 2 ** int(np.ceil(np.log2(target_count / len(cells.keys)) / 2).clip(0))
        if factor == 1 or grid.side * factor > _MAX_SIDE_LENGTH:
            break
        grid = grid.refine_cells(factor)
        cells = await rows.reduce(CellCounts.from_rows, grid)
    require(cells.cases.sum() < _MAX_CASES, "the counts add up to over 2^53, which is the limit")
    return grid, cells


def _compute_bounds(rows: Rows, is_geographic: bool) -> MinMax:
    values = rows.drop_incomplete().values
    require(not np.any(values[:, 2:] < 0), "spatial-scan takes no negative count or baseline")
    require(
        np.array_equal(values[:, 2], np.rint(values[:, 2])),
        "spatial-scan takes whole counts, not rates; --columns gives x, y, count and baseline",
    )
    box = MinMax.from_rows(Rows(values[:, :2], rows.ids, clean=True))
    require(
        not is_geographic
        or (np.all(box.least >= [-360, -90]) and np.all(box.greatest <= [360, 90])),
        "a longitude or latitude is not in degrees; for a flat map, --set geographic=false",
    )
    return box
