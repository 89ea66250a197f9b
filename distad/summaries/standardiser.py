"""Centring and scaling of columns."""

from dataclasses import dataclass

import numpy as np

from distad.arrays import Floats
from distad.kernels.compiler import kernel
from distad.kernels.tiles import TILE_ROWS, load_tile, run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape


@with_schema("Standardiser", "origin offset scale")
@dataclass(frozen=True)
class Standardiser:
    """`(values - origin - offset) / scale`, where `offset` holds digits that `origin` cannot."""

    origin: Floats
    offset: Floats
    scale: Floats

    @classmethod
    def identity(cls, column_count: int) -> Standardiser:
        return cls(np.zeros(column_count), np.zeros(column_count), np.ones(column_count))

    def centre_at(self, standard: Floats) -> Standardiser:
        return Standardiser(self.origin, self.offset + standard * self.scale, self.scale)

    def __call__(self, values: Floats) -> Floats:
        standard = values - self.origin
        standard -= self.offset
        standard /= self.scale
        return standard

    def to_row_major(self, values: Floats, bound: float) -> Floats:
        """`self(values)` clipped to ±`bound`, in one pass and in C order."""
        standard = np.empty(values.shape)
        _standardise_rows(values, self.origin, self.offset, self.scale, bound, standard)
        return standard

    def invert(self, standard: Floats) -> Floats:
        return standard * self.scale + self.offset + self.origin

    def largest(self, values: Floats) -> Floats:
        """`abs(self(values)).max(axis=1)`"""
        largest = np.zeros(len(values))
        fields = (self.origin, self.offset, 1 / self.scale)
        run_blocks(
            lambda span: compute_row_maxima(values, span.start, *fields, largest[span]), values
        )
        return largest

    def round_digits(self) -> Standardiser:
        """Rounded to ten digits, which makes it bitwise identical for any split.

        Methods that break ties between distances need that.
        """
        # The 0.123 keeps common scales, such as exactly 1, away from a change of `step`.
        step = np.exp2(np.ceil(np.log2(self.scale) + 0.123) - 34)
        origin = np.round(self.origin / step) * step
        offset = np.round(((self.origin - origin) + self.offset) / step) * step
        return Standardiser(
            origin + offset, np.zeros_like(step), np.round(self.scale / step) * step
        )

    def validate_state(self, n_features: int) -> None:
        require_shape((n_features,), self.origin, self.offset, self.scale)


@kernel()
def compute_row_maxima(
    values: Floats, start: int, origin: Floats, offset: Floats, weights: Floats, largest: Floats
) -> None:
    tile = np.empty((values.shape[1], TILE_ROWS))
    for first in range(0, len(largest), TILE_ROWS):
        maxima = largest[first : first + TILE_ROWS]
        load_tile(values, start + first, start + first + len(maxima), origin, offset, tile)
        for column in range(len(tile)):
            deviations, weight = tile[column], weights[column]
            for row in range(len(maxima)):
                maxima[row] = max(maxima[row], abs(deviations[row]) * weight)


@kernel()
def _standardise_rows(
    values: Floats, origin: Floats, offset: Floats, scale: Floats, bound: float, standard: Floats
) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            value = ((values[row, column] - origin[column]) - offset[column]) / scale[column]
            standard[row, column] = min(max(value, -bound), bound)
