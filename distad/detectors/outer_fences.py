"""Bounds far outside each column's usual range, for scores that depend on ranks alone.

Such a score saturates, so among many columns one gross error does not make a row stand out.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats
from distad.kernels.compiler import kernel
from distad.kernels.tiles import run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.summaries.quantile_table import QuantileTable

_TAIL_FRACTION = 0.05
# In multiples of the range between the two tails. For Gaussian values, 33 standard deviations.
_RADIUS = 10.0


@with_schema("OuterFences", "centres radii")
@dataclass(frozen=True)
class OuterFences:
    """The fences are at `centres ± radii`. A column that is nearly constant has infinite radii."""

    centres: Floats
    radii: Floats

    @classmethod
    def from_table(cls, table: QuantileTable) -> Self:
        low, high = table.get_quantile(_TAIL_FRACTION), table.get_quantile(1 - _TAIL_FRACTION)
        return cls((low + high) / 2, np.where(high > low, _RADIUS * (high - low), np.inf))

    def compute_excess(self, values: Floats) -> Floats:
        """(rows, columns): log(distance from the centre / radius), or 0 inside the fences."""
        return np.log(np.maximum(np.abs(values - self.centres) / self.radii, 1))

    def sum_excess(self, values: Floats) -> Floats:
        """`compute_excess(values).sum(axis=1)`, without its temporaries."""
        sums = np.zeros(len(values))
        fences = self.centres, self.radii
        run_blocks(lambda span: _add_excess(values, span.start, *fences, sums[span]), values)
        return sums

    def validate_state(self, n_features: int) -> None:
        require_shape((n_features,), self.centres, self.radii)


@kernel()
def _add_excess(values: Floats, start: int, centres: Floats, radii: Floats, sums: Floats) -> None:
    for row in range(len(sums)):
        for column in range(len(centres)):
            distance = abs(values[start + row, column] - centres[column])
            if distance > radii[column]:
                sums[row] += np.log(distance / radii[column])
