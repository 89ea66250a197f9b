"""The distribution of a sum of squared Gaussians."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.serialization.schemas import with_schema


@with_schema("SumOfSquares", "mean scale freedom")
@dataclass(frozen=True)
class SumOfSquares:
    """The shifted, scaled chi-square that has the sum's first three moments."""

    mean: float | Floats
    scale: float | Floats
    freedom: float | Floats

    @classmethod
    def from_variances(cls, variances: Floats) -> Self:
        """Of independent Gaussians with these variances; with none above zero, of one standard."""
        largest = variances.max(axis=-1, initial=0)
        unit, is_none = np.where(largest > 0, largest, 1), largest <= 0
        shares = variances / unit[..., None]
        first, second, third = (np.sum(shares**power, axis=-1) + is_none for power in (1, 2, 3))
        return cls(unit * first, unit * third / second, second**3 / third**2)

    def limit(self, alpha: float) -> Any:
        return self.mean + self.scale * (special.chdtri(self.freedom, alpha) - self.freedom)

    def tail(self, sums: Floats) -> Floats:
        with np.errstate(over="ignore"):
            standard = np.maximum((sums - self.mean) / self.scale + self.freedom, 0)
        return special.chdtrc(self.freedom, standard)
