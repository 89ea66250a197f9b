"""The distances, each defined once so that every search path gives the same bits.

A distance is a *total*, accumulated over the columns in order, and then finished (by a square
root, say). Every step is monotone even after rounding, so the total to the nearest corner of a
box is never above the total to a point inside it.

Minkowski powers other than 1, 2 and infinity would be slow and could overflow in lanes. They use
the Euclidean total as a filter, and `compute_minkowski` for the points that pass it.
"""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from distad.arrays import Floats
from distad.errors import require, require_choice
from distad.kernels import lanes
from distad.kernels.compiler import kernel
from distad.kernels.lanes import WIDTH, Lanes, inlined
from distad.kernels.parallel import map_parallel, split_range

HAMMING, MANHATTAN, EUCLIDEAN, CHEBYSHEV, MINKOWSKI = range(5)
_KINDS = {0.0: HAMMING, 1.0: MANHATTAN, 2.0: EUCLIDEAN, np.inf: CHEBYSHEV}

# Margins far above the rounding error and the underflow of any total.
_ROUNDING = 1 + 1e-10
_UNDERFLOW = 1e-300
_VALUES_PER_TASK = 1 << 26


class Formula(NamedTuple):
    """A metric on a known number of columns, as kernels take it."""

    kind: int
    p: float
    scale: float  # Hamming: the columns. Otherwise the most that Euclidean / Minkowski can be.


@dataclass(frozen=True)
class Metric:
    """The Minkowski distance of power `p >= 1`, or with `p = 0` the share of unequal columns."""

    p: float

    def __post_init__(self) -> None:
        require(self.p == 0 or self.p >= 1, f"p must be at least 1, not {self.p}")

    @classmethod
    def named(cls, name: str, p: float = 2.0) -> Metric:
        """The metric of that name; only "minkowski" reads `p`."""
        powers = {"euclidean": 2.0, "manhattan": 1.0, "minkowski": p, "hamming": 0.0}
        require_choice("metric", name, tuple(powers))
        require(isinstance(p, Real) and p >= 1, f"p must be at least 1, not {p!r}")
        return cls(float(powers[name]))

    def formula(self, columns: int) -> Formula:
        kind = _KINDS.get(self.p, MINKOWSKI)
        scale = columns if kind == HAMMING else columns ** max(0.0, 0.5 - 1 / self.p)
        return Formula(kind, float(self.p), float(scale))

    def to_boxes(self, queries: Floats, lower: Floats, upper: Floats) -> Floats:
        """A lower bound on the distance from each of (q, d) queries to the nearest (b, d) box."""
        bounds = np.full(len(queries), np.inf)
        if len(lower) == 0:
            return bounds
        columns = queries.shape[1]
        lower, upper = to_kernel_layout(lower, columns), to_kernel_layout(upper, columns)
        formula = self.formula(columns)

        def bound_span(span: slice) -> None:
            _to_boxes(formula, to_kernel_layout(queries[span], columns), lower, upper, bounds[span])

        map_parallel(bound_span, split_range(len(queries), _VALUES_PER_TASK // lower.size))
        return bounds


def to_kernel_layout(rows: Floats, columns: int) -> Floats:
    """Rows in the one layout that kernels are compiled for."""
    rows = np.ascontiguousarray(rows, np.float64)
    if rows.ndim != 2 or rows.shape[1] != columns:
        raise ValueError(f"expected rows of {columns} columns, not the shape {rows.shape}")
    rows = rows.view()
    rows.flags.writeable = False
    return rows


@inlined
def accumulate(kind: int, total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """Take one more column into the totals."""
    difference = lanes.subtract(a, b)
    if kind == MANHATTAN:
        return lanes.add(total, lanes.absolute(difference))
    if kind == CHEBYSHEV:
        return lanes.larger(total, lanes.absolute(difference))
    if kind == HAMMING:
        return lanes.add(total, lanes.nonzero(difference))
    return lanes.add_square(total, difference)


@inlined
def measure_to_box(kind: int, block: Floats, lower: Floats, upper: Floats) -> Lanes:
    """The totals from the points of a (d, WIDTH) block to the nearest spot in one box."""
    total = lanes.spread(0.0)
    for column in range(len(block)):
        values = lanes.load(block[column])
        raised = lanes.larger(values, lanes.spread(lower[column]))
        total = accumulate(kind, total, values, lanes.smaller(raised, lanes.spread(upper[column])))
    return total


@inlined
def finish(formula: Formula, total: float) -> float:
    """The distance that a total stands for; for MINKOWSKI only a lower bound on it."""
    if formula.kind == EUCLIDEAN:
        return np.sqrt(total)
    if formula.kind == HAMMING:
        return total / formula.scale
    if formula.kind == MINKOWSKI:
        return np.sqrt(max(total - _UNDERFLOW, 0.0)) / (formula.scale * _ROUNDING)
    return total


@inlined
def compute_total_bound(formula: Formula, distance: float) -> float:
    """A total that no point within `distance` exceeds."""
    stretched = distance * formula.scale * _ROUNDING
    if formula.kind == HAMMING:
        return stretched
    if formula.kind in (EUCLIDEAN, MINKOWSKI):
        return stretched * stretched + _UNDERFLOW
    return distance


@kernel(_nrt=False)
def compute_minkowski(p: float, a: Floats, b: Floats) -> float:
    """`sum(|a - b| ** p) ** (1 / p)`, scaled so that no power overflows."""
    largest = 0.0
    for column in range(len(a)):
        largest = max(largest, abs(a[column] - b[column]))
    if largest == 0:
        return 0.0
    total = 0.0
    for column in range(len(a)):
        total += (abs(a[column] - b[column]) / largest) ** p
    return largest * total ** (1 / p)


@kernel()
def _to_boxes(formula: Formula, queries: Floats, lower: Floats, upper: Floats, out: Floats) -> None:
    block = np.zeros((queries.shape[1], WIDTH))
    totals = np.zeros(WIDTH)
    for start in range(0, len(queries), WIDTH):
        size = min(WIDTH, len(queries) - start)
        for lane in range(size):
            for column in range(len(block)):
                block[column, lane] = queries[start + lane, column]
        minimum = lanes.spread(np.inf)
        for box in range(len(lower)):
            minimum = lanes.smaller(
                minimum, measure_to_box(formula.kind, block, lower[box], upper[box])
            )
        lanes.store(totals, minimum)
        for lane in range(size):
            out[start + lane] = finish(formula, totals[lane])
