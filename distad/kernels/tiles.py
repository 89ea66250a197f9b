"""Tiles: a few hundred rows, centred and column-major, that a kernel works on in cache."""

from collections.abc import Callable

import numpy as np

from distad.arrays import Floats
from distad.kernels.compiler import kernel
from distad.kernels.parallel import map_parallel, split_range

TILE_ROWS = 128
# Reordered sums vectorise; unlike `fastmath=True`, this keeps NaN and infinity meaningful.
REORDER = {"reassoc", "contract"}
# Past this many columns, BLAS beats the tile kernels.
NARROW = 40
_BLOCK_CELLS = 1 << 20


def run_blocks[Output](
    function: Callable[[slice], Output], values: Floats, min_rows: int = 0, width: int = 1
) -> list[Output]:
    """Call `function` on consecutive row ranges of `values`, on every core.

    `width` is the number of columns of the function's temporaries, if those are wider.
    """
    rows, columns = values.shape
    size = max(TILE_ROWS, min_rows, _BLOCK_CELLS // max(width, columns))
    return map_parallel(function, split_range(rows, size))


def map_blocks(function: Callable[[Floats], Floats], values: Floats, width: int = 1) -> Floats:
    """`function(values)` for a function of each row alone, with small temporaries."""
    return np.concatenate(run_blocks(lambda span: function(values[span]), values, 0, width))


@kernel()
def load_tile(
    values: Floats, start: int, stop: int, origin: Floats, offset: Floats, tile: Floats
) -> None:
    """`tile[:columns] = (values[start:stop] - origin - offset).T`, padded with zeros."""
    rows = values[start:stop]
    for column in range(values.shape[1]):
        line, coarse, fine = tile[column], origin[column], offset[column]
        for row in range(len(rows)):
            line[row] = (rows[row, column] - coarse) - fine
        line[len(rows) :] = 0.0


@kernel()
def load_scaled_tile(
    values: Floats, start: int, stop: int, units: tuple[Floats, Floats, Floats], tile: Floats
) -> None:
    """As `load_tile`, where `units` are the origin, the offset and a factor for each column."""
    origin, offset, factors = units
    load_tile(values, start, stop, origin, offset, tile)
    for column in range(len(tile)):
        line, factor = tile[column], factors[column]
        for row in range(len(line)):
            line[row] *= factor
