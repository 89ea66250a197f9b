"""Count, mean and covariance."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.fixed_point import FULL_RANGE, UNIT_SCALE, FixedPoint
from distad.arrays import Bools, Floats, Ints
from distad.coroutines import gather
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.kernels.tiles import NARROW, REORDER, TILE_ROWS, load_tile, run_blocks
from distad.serialization.schemas import with_schema
from distad.sites.driver import merge
from distad.summaries.extremes import MinMax
from distad.summaries.modes import ModeCounts
from distad.summaries.standardiser import Standardiser

# A constant column's scale: any deviation from the constant then has a very large z-score.
_CONSTANT_SCALE = 1e-12
_RESOLUTION = 1e-15
# A secure sum's unit is this many bits below a column's norm, which centres it in its field.
_UNIT_BITS = 50
# Sums up to 1e154, in steps so small that their squares underflow.
_SUMS_OF_CELLS = FixedPoint(134, 540)


@with_schema("Moments", "count origin offset scatter modes")
@dataclass(frozen=True)
class Moments:
    """The mean is `origin + offset`, stored separately so that values near 1.7e9 keep precision.

    `scatter` sums products of deviations: (columns, columns), or only its diagonal. `modes` goes
    with a full `scatter`, and identifies the columns whose covariances would reveal rows.

    The arrays may have a leading segment axis; `count` then has the shape (segments, 1).
    """

    takes_several_rounds: ClassVar[bool] = True

    count: int
    origin: Floats
    offset: Floats
    scatter: Floats
    modes: ModeCounts | None = None

    @classmethod
    def from_rows(cls, rows: Rows, full: bool = False) -> Self:
        """`rows` must have no missing values. With `full`, `scatter` is the whole matrix."""
        column_count = rows.values.shape[1]
        if not len(rows):
            return cls(
                0,
                np.zeros(column_count),
                np.zeros(column_count),
                np.zeros((column_count,) * (1 + full)),
            )
        # A block's scatter matrix should be small relative to the block.
        min_rows = 4 * column_count if full else 0
        moments = merge(
            run_blocks(partial(_compute_block_moments, rows.values, full), rows.values, min_rows)
        )
        return replace(moments, modes=ModeCounts.from_rows(rows)) if full else moments

    @classmethod
    def from_sums(cls, count: Any, origin: Floats, sums: Floats, products: Floats) -> Self:
        """From the sums, and the sums of products, of the deviations from `origin`."""
        offset = sums / np.maximum(count, 1)
        scatter = products - _scale_products(offset, count, products.ndim > origin.ndim)
        return cls(count, *_normalise_mean(origin, offset), scatter)

    def merge(self, other: Self) -> Self:
        if not np.count_nonzero(self.count):
            return other
        if not np.count_nonzero(other.count):
            return self
        count = self.count + other.count
        divisor = np.maximum(count, 1)
        origin = np.where(self.count, self.origin, other.origin)
        delta = (other.origin - origin) + (other.offset - self.offset)
        between = _scale_products(delta, self.count * other.count / divisor, self.has_covariance)
        mean = _normalise_mean(origin, self.offset + delta * (other.count / divisor))
        modes = self.modes and other.modes and self.modes.merge(other.modes)
        return type(self)(count, *mean, self.scatter + other.scatter + between, modes)

    async def aggregate(self, aggregator: Aggregator) -> Self:
        """Two rounds: for a rough origin and a unit, and then for the sums about that origin."""
        column_count, is_full = self.origin.shape[-1], self.has_covariance
        squares = self.scatter.diagonal(0, -2, -1) if is_full else self.scatter
        mean = self.origin.astype(float)
        empty = ModeCounts.create_empty(np.size(self.count))
        count, raw_sums, raw_squares, *modes = await gather(
            aggregator.add("rows", np.asarray(self.count, np.int64)),
            aggregator.add("rough sums", self.count * mean, _SUMS_OF_CELLS),
            aggregator.add("rough squares", squares + self.count * mean**2, FULL_RANGE),
            *([(self.modes or empty).aggregate(aggregator, column_count)] if is_full else []),
        )
        count = 1.0 * count if count.ndim else int(count)
        origin = raw_sums / np.maximum(count, 1)
        exponents = np.frexp(np.sqrt(np.abs(raw_squares)))[1] - _UNIT_BITS
        delta = (self.origin - origin) + self.offset
        products = self.scatter + _scale_products(delta, self.count, is_full)
        first, second = np.triu_indices(column_count) if is_full else (slice(None),) * 2
        pairs = (..., first, second) if is_full else (..., first)
        pair_exponents = exponents[..., first] + exponents[..., second]
        sums, upper = await gather(
            aggregator.add("scaled sums", np.ldexp(self.count * delta, -exponents), UNIT_SCALE),
            aggregator.add(
                "scaled products", np.ldexp(products[pairs], -pair_exponents), UNIT_SCALE
            ),
        )
        products[pairs] = upper = np.ldexp(upper, pair_exponents)
        if is_full:
            products[..., second, first] = upper
        total = self.from_sums(count, origin, np.ldexp(sums, exponents), products)
        if is_full:
            is_varying = total.scatter.diagonal(0, -2, -1) > 0
            scatter = total.scatter * (is_varying[..., None] & is_varying[..., None, :])
            return replace(total, scatter=scatter, modes=modes[0])
        return total

    def split_for_masking(self) -> tuple[Self, Self]:
        zeros: Any = (np.zeros(a.shape, np.uint8) for a in (self.origin, self.offset, self.scatter))
        return self, type(self)(0 * self.count, *zeros)

    def get_modes(self) -> ModeCounts:
        """`modes`, or for a file without them, those that the moments themselves determine.

        Those are the constant columns, and the columns in which one row differs from an integer.
        """
        if self.modes is not None:
            return self.modes
        mean = self.origin + self.offset
        step = np.sqrt(self.variance / max(1, self.count - 1))
        candidates = np.array([mean - step, mean + step])
        is_mode = np.abs(candidates - candidates.round()) < 1e-9 * step
        is_mode &= np.spacing(np.abs(mean)) < 1e-9 * step  # Otherwise rounding could match.
        values = np.where(self.constant, mean, np.where(is_mode[0], *candidates.round()))
        columns = np.flatnonzero(self.constant | is_mode.any(axis=0))
        counts = self.count - 1 + self.constant[columns].astype(np.int64)
        return ModeCounts.from_columns(self.count, columns, values[columns], counts)

    def find_near_constant(self) -> Ints:
        """The columns whose covariances in `scatter` would reveal one to four rows."""
        if not self.has_covariance or self.origin.shape[-1] == 1:
            return np.zeros(0, np.int64)
        return np.unique(self.get_modes().find_near_constant()[1])

    def scale_weight(self, factor: float) -> Moments:
        """The same mean and covariance, with the weight of fewer rows."""
        count = round(self.count * factor)
        return Moments(count, self.origin, self.offset, self.scatter * (count / max(1, self.count)))

    @property
    def has_covariance(self) -> bool:
        return self.scatter.ndim > self.origin.ndim

    @property
    def variance(self) -> Floats:
        diagonal = self.scatter.diagonal(0, -2, -1) if self.has_covariance else self.scatter
        return np.maximum(diagonal, 0) / self.count

    @property
    def constant(self) -> Bools:
        return self.variance == 0

    @property
    def scale(self) -> Floats:
        """The standard deviation, with a lower bound where it is zero or rounding error."""
        deviation = np.where(self.constant, _CONSTANT_SCALE, np.sqrt(self.variance))
        return np.maximum(deviation, _RESOLUTION * np.abs(self.origin))

    @property
    def correlation(self) -> Floats:
        scale, count = self.scale, np.asarray(self.count)
        return self.scatter / count[..., None] / scale[..., None, :] / scale[..., None]

    def weigh_variances(self, weights: Floats) -> Floats:
        """The variances of the independent terms of `sum(weights * deviation ** 2)`.

        Without a covariance, the columns are assumed to be independent.
        """
        if not self.has_covariance:
            return weights * self.variance
        roots = np.sqrt(weights / self.count)
        weighted = self.scatter * roots[..., None, :] * roots[..., None]
        return np.maximum(np.linalg.eigvalsh(weighted), 0)

    def fingerprint(self) -> str:
        """A hash that is independent of the split of the rows and the order of the columns."""
        snapped = self.build_standardiser().round_digits()
        statistics = np.append(np.sort([snapped.origin, snapped.scale]), self.count)
        return hashlib.sha256(statistics.tobytes()).hexdigest()[:32]

    def build_standardiser(self) -> Standardiser:
        return Standardiser(self.origin, self.offset, self.scale)


def compute_clipped_moments(rows: Rows, extremes: MinMax, full: bool = False) -> Moments:
    return Moments.from_rows(
        replace(rows, values=np.clip(rows.values, extremes.least, extremes.greatest)), full
    )


def _scale_products(vector: Floats, weight: Any, full: bool) -> Floats:
    """`weight` times the outer product of `vector` with itself, or only its diagonal."""
    if not full:
        return vector * vector * weight
    products = vector[..., None] * vector[..., None, :]
    products *= np.asarray(weight)[..., None]
    return products


def _normalise_mean(origin: Floats, offset: Floats) -> tuple[Floats, Floats]:
    """The float nearest to `origin + offset`, and the exact remainder (Knuth's two-sum)."""
    mean = origin + offset
    shift = mean - origin
    return mean, (origin - (mean - shift)) + (offset - shift)


def _compute_block_moments(values: Floats, full: bool, span: slice) -> Moments:
    block = values[span]
    count, column_count = block.shape
    # Close enough to the mean to avoid cancellation, and exact for a constant column.
    origin = block[0] + (block[:: 1 + count // 256] - block[0]).mean(axis=0)
    if full and column_count > NARROW:
        centred = block - origin
        sums, scatter = centred.sum(axis=0), centred.T @ centred
    else:
        sums, scatter = (
            np.empty(column_count),
            np.empty((column_count if full else 1, column_count)),
        )
        sum_products(values, span.start, span.stop, origin, full, sums, scatter)
        scatter = scatter if full else scatter[0]
    return Moments.from_sums(count, origin, sums, scatter)


@kernel(fastmath=REORDER)
def sum_products(
    values: Floats, start: int, stop: int, origin: Floats, full: bool, sums: Floats, scatter: Floats
) -> None:
    """With x = values[start:stop] - origin, write x's column sums to `sums`.

    `scatter` receives x.T @ x if `full`, and otherwise the diagonal of that as its only row.
    """
    column_count = values.shape[1]
    tile = np.zeros((column_count + 3, TILE_ROWS))
    no_offset, totals = np.zeros(column_count), np.zeros(column_count)
    products = np.zeros((column_count + 1 if full else 1, column_count + 3))
    for first in range(start, stop, TILE_ROWS):
        load_tile(values, first, min(first + TILE_ROWS, stop), origin, no_offset, tile)
        for j in range(column_count):
            total = squares = 0.0
            for row in range(TILE_ROWS):
                total += tile[j, row]
                squares += tile[j, row] * tile[j, row]
            totals[j] += total
            if not full:
                products[0, j] += squares
        if full:
            _add_products(tile, column_count, products)
    for j in range(column_count):
        sums[j] = totals[j]
        for k in range(len(scatter)):
            scatter[k, j] = products[min(j, k), max(j, k)]


@kernel(fastmath=REORDER)
def _add_products(tile: Floats, column_count: int, products: Floats) -> None:
    """Two columns against four at a time, so that each load feeds several multiplications."""
    for j in range(0, column_count, 2):
        for k in range(j - j % 4, column_count, 4):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
            for row in range(tile.shape[1]):
                a, b = tile[j, row], tile[j + 1, row]
                x0, x1, x2, x3 = tile[k, row], tile[k + 1, row], tile[k + 2, row], tile[k + 3, row]
                a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
                b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
            for step, (a_product, b_product) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
                products[j, k + step] += a_product
                products[j + 1, k + step] += b_product
