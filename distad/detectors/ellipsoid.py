"""Squared distances along the principal axes of a covariance."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.kernels import lanes
from distad.kernels.compiler import kernel
from distad.kernels.lanes import WIDTH
from distad.kernels.tiles import load_tile, run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_valid
from distad.summaries.standardiser import Standardiser

# A direction in which the rows do not vary gets this variance, so a step along it counts heavily.
# Any lower, and rounding in the covariance would show in the scores.
MIN_VARIANCE = 1e-6
# Past this many columns, BLAS beats the kernel.
_NARROW = 256


def compute_principal_axes(correlation: Floats) -> tuple[Floats, Floats]:
    """Variances in descending order, and the axis of each as a row; of one matrix, or a stack."""
    variances, axes = np.linalg.eigh(correlation)
    return np.maximum(variances[..., ::-1], MIN_VARIANCE), axes.mT[..., ::-1, :]


def compute_mean_covariance(products: Floats) -> tuple[Floats, Floats]:
    """Of several groups, from each one's summed products of (1, row)."""
    averages = products / products[:, :1, :1]
    means = averages[:, 0, 1:]
    return means, averages[:, 1:, 1:] - means[:, None] * means[..., None]


def count_free_axes(variances: Floats) -> Any:
    """The axes with real variance."""
    return np.maximum(1, np.sum(variances > MIN_VARIANCE, axis=-1))


def compute_chi2_limit(variances: Floats, alpha: float) -> Any:
    return special.chdtri(count_free_axes(variances), alpha)


def triangularise_axes(axes: Floats, scale: Floats) -> Floats:
    """Axes that give the same sum with half the products, padded to a multiple of four."""
    *stack, count, width = axes.shape
    padded = np.zeros((*stack, count + -count % 4, width))
    if count:
        padded[..., :count, :] = np.linalg.qr(axes, mode="r") / scale[..., None, :]
    return padded


@with_schema("Ellipsoid", "standardise axes split")
@dataclass(frozen=True)
class Ellipsoid:
    """The distance of x is `sum((axes @ standardise(x)) ** 2)`.

    With `split`, it is the larger of the sums over `axes[:split]` and `axes[split:]`.
    """

    standardise: Standardiser
    axes: Floats
    split: int = 0

    @classmethod
    def from_variances(cls, standardise: Standardiser, variances: Floats, axes: Floats) -> Self:
        return cls(standardise, axes / np.sqrt(variances)[:, None])

    def compute_distances(self, values: Floats) -> Floats:
        distances = np.empty(len(values))
        width = values.shape[1]
        centre = (self.standardise.origin, self.standardise.offset)
        groups = (
            tuple(
                triangularise_axes(a, self.standardise.scale)
                for a in np.split(self.axes, [self.split])
            )
            if width <= _NARROW
            else None
        )

        def measure_block(span: slice) -> None:
            if groups is None:
                distances[span] = np.maximum(*self.sums(values[span]))
            else:
                tile = lanes.aligned_zeros(width, WIDTH)
                measure(values, span.start, *centre, groups, tile, distances[span])

        run_blocks(measure_block, values)
        return distances

    def sums(self, values: Floats) -> tuple[Floats, Floats]:
        """Over the axes before and after the split."""
        return self._split_sums(self.standardise(values) @ self.axes.T)

    def _split_sums(self, along: Floats) -> tuple[Floats, Floats]:
        first, rest = along[:, : self.split], along[:, self.split :]
        return np.vecdot(first, first), np.vecdot(rest, rest)

    def compute_contributions(self, values: Floats) -> Floats:
        """How much the distance would fall if each column alone were corrected, with its sign."""
        standard = self.standardise(values)
        along = standard @ self.axes.T
        pull = along @ self.axes
        falls = pull * np.abs(pull) / np.maximum(np.vecdot(self.axes.T, self.axes.T), 1e-12)
        if not 0 < self.split < len(self.axes):
            return falls
        # A few leading axes cannot single out a column, so there its own deviation is its weight.
        is_first = np.greater(*self._split_sums(along))
        return np.where(is_first[:, None], standard * np.abs(standard), falls)

    def fill(self, values: Floats) -> Floats:
        """Give empty cells their likeliest values, so that a row is scored on its other cells."""
        precision = self.axes.T @ self.axes
        empty = np.isnan(values)
        standard = np.where(empty, 0.0, self.standardise(values))
        pull = standard @ precision
        _, pattern = np.unique(np.packbits(empty, axis=1), axis=0, return_inverse=True)
        order = np.argsort(pattern)
        for rows in np.split(order, np.flatnonzero(np.diff(pattern[order])) + 1):
            holes = np.flatnonzero(empty[rows[:1]])
            block = precision[np.ix_(holes, holes)] + 1e-9 * np.eye(len(holes))
            standard[np.ix_(rows, holes)] = -np.linalg.solve(block, pull[np.ix_(rows, holes)].T).T
        return np.where(empty, self.standardise.invert(standard), values)

    def validate_state(self, n_features: int) -> None:
        self.standardise.validate_state(n_features)
        require_valid(isinstance(self.split, int))
        require_valid(self.axes.shape[1:] == (n_features,), len(self.axes) <= n_features)


@kernel()
def measure(
    values: Floats,
    start: int,
    origin: Floats,
    offset: Floats,
    groups: tuple[Floats, ...],
    tile: Floats,
    distances: Floats,
) -> None:
    totals = np.empty(WIDTH)
    for first in range(0, len(distances), WIDTH):
        count = min(WIDTH, len(distances) - first)
        load_tile(values, start + first, start + first + count, origin, offset, tile)
        sums = _sum_squares(groups[0], tile), _sum_squares(groups[1], tile)
        lanes.store(totals, lanes.larger(sums[0], sums[1]))
        for row in range(count):
            distances[first + row] = totals[row]


@lanes.inlined
def _sum_squares(axes: Floats, tile: Floats) -> lanes.Lanes:
    """`((axes @ tile) ** 2).sum(axis=0)` for triangular `axes`, four axes at a time."""
    total = lanes.spread(0.0)
    for axis in range(0, len(axes), 4):
        a = b = c = d = lanes.spread(0.0)
        weights = axes[axis : axis + 4]
        for column in range(np.uint64(axis), np.uint64(len(tile))):
            line = lanes.load(tile[column])
            a = lanes.add_multiple(a, weights[0, column], line)
            b = lanes.add_multiple(b, weights[1, column], line)
            c = lanes.add_multiple(c, weights[2, column], line)
            d = lanes.add_multiple(d, weights[3, column], line)
        for along in (a, b, c, d):
            total = lanes.add_square(total, along)
    return total
