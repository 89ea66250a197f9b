"""Recognising row counters and serial numbers among columns of integers.

Independent draws of a measurement leave gaps and ties, and a counter leaves too few of either.
`PowerSums` settles most columns. `ResidueCounts` tests those whose shape could be a counter's.
"""

import math
import re
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
lazy from scipy.special import gammainc

from distad.aggregation.aggregator import Aggregator
from distad.arrays import Ints

# Power sums take the values that equal 2 modulo this. Sums over all cells, less a detector's sums
# over the complete rows, would be the cells of a lone incomplete row. This omits 0 and 1 as well.
_STRIDE = 3
_MODULUS = 4096
_SUM_BYTES = 48  # For the fourth powers of 64-bit integers.
# The temporary arrays of such a block stay in the cache, which halves the time.
_BLOCK_ROWS = 1 << 16
_MIN_ROWS = 15
# A measurement of this many rows is a run of consecutive integers with a chance of about 1e-6.
_MIN_CONSECUTIVE_ROWS = 48
# Hours and days of the month restart too, but within a narrower range.
_MIN_SPAN, _MIN_NAMED_SPAN = 33, 12
# A uniform distribution has a kurtosis of 1.8, and normal and gamma ones 3 + 1.5 * skewness**2.
# Counters that restart in files of unequal length are skewed, and lie between the two.
_FLAT_KURTOSIS, _MAX_SKEWNESS = 2.6, 3
_SIGNIFICANCE, _NAMED_SIGNIFICANCE = 1e-6, 1e-2
_SERIAL_NAME = re.compile(
    r"(?i:(.*[ _.-])?(no|nr|num|number|serial|seq|key)\.?|.*#|level_\d+|unnamed: \d+)"
    r"|.*[a-z](No|Nr|Num|Number|Key)"
)
_NITRIC_OXIDE = "NO"


def _has_serial_name(name: str) -> bool:
    return name != _NITRIC_OXIDE and bool(_SERIAL_NAME.fullmatch(name))


@dataclass(frozen=True)
class PowerSums:
    """Sums of the powers 0 to 4 of `value // _STRIDE`, for a third of `cell_count` integers."""

    cell_count: int
    sums: tuple[int, ...]

    @classmethod
    def from_integers(cls, values: Ints) -> PowerSums:
        blocks = np.array_split(values, 1 + len(values) // _BLOCK_ROWS)
        return reduce(PowerSums.merge, map(cls._from_block, blocks))

    @classmethod
    def _from_block(cls, values: Ints) -> Self:
        quotients = values // _STRIDE
        is_selected = values - _STRIDE * quotients == _STRIDE - 1
        selected = quotients.compress(is_selected).astype(np.int64, copy=False)
        origin = int(selected[0]) if len(selected) else 0
        offsets = (selected - origin).astype(np.float64)
        squares = offsets * offsets
        totals = offsets.sum(), squares.sum(), squares @ offsets, squares @ squares
        return cls(
            len(values), _shift_sums((len(offsets), *(int(total) for total in totals)), origin)
        )

    def merge(self, other: Self) -> PowerSums:
        sums = tuple(left + right for left, right in zip(self.sums, other.sums, strict=True))
        return PowerSums(self.cell_count + other.cell_count, sums)

    async def aggregate(self, aggregator: Aggregator) -> PowerSums:
        values = self.cell_count, *self.sums
        cell_count, *sums = await aggregator.add_integers("sums of powers", values, _SUM_BYTES)
        return PowerSums(cell_count, tuple(sums))

    def classify_column(self, name: str) -> bool | None:
        """Whether the column is an identifier, or None if only its `ResidueCounts` can tell."""
        count, row_count, is_named = self.sums[0], self.cell_count, _has_serial_name(name)
        if row_count < _MIN_ROWS or count < 2:
            return False
        scaled = tuple(total * count**power for power, total in enumerate(self.sums))
        central = _shift_sums(scaled, -self.sums[1])
        variance, third, fourth = (central[power] / count ** (power + 1) for power in (2, 3, 4))
        if variance <= 0:
            return False
        skewness, kurtosis = third / variance**1.5, fourth / variance**2
        uniform_shape = (count**2 - 1) / 12, 0, 0.6 * (3 * count**2 - 7) / (count**2 - 1)
        if (
            row_count >= _MIN_CONSECUTIVE_ROWS
            and abs(_STRIDE * count - row_count) < _STRIDE
            and np.allclose((variance, skewness, kurtosis), uniform_shape, rtol=1e-9, atol=1e-9)
        ):
            return True
        if abs(skewness) > _MAX_SKEWNESS or kurtosis > _FLAT_KURTOSIS + 1.5 * skewness**2:
            return False
        span = _STRIDE * math.sqrt(12 * variance + 1)
        if is_named and kurtosis < _FLAT_KURTOSIS and span >= 2 * row_count:
            return True
        min_span = max(_MIN_NAMED_SPAN if is_named else _MIN_SPAN, math.sqrt(row_count))
        return None if span >= min_span else False


def _shift_sums(sums: tuple[int, ...], shift: int) -> tuple[int, ...]:
    """The power sums of `value + shift`, in exact arithmetic."""
    return tuple(
        sum(math.comb(power, k) * sums[k] * shift ** (power - k) for k in range(power + 1))
        for power in range(len(sums))
    )


@dataclass(frozen=True)
class ResidueCounts:
    """How many values leave each remainder modulo `_MODULUS`, in the smallest type that fits."""

    counts: np.ndarray

    @classmethod
    def from_integers(cls, values: Ints) -> Self:
        residues = values.astype(np.int64, copy=False) % _MODULUS
        return cls(_compact_counts(np.bincount(residues, minlength=_MODULUS)))

    def merge(self, other: Self) -> ResidueCounts:
        return ResidueCounts(_compact_counts(self.counts.astype(np.int64) + other.counts))

    async def aggregate(self, aggregator: Aggregator) -> ResidueCounts:
        return ResidueCounts(await aggregator.add("counts of remainders", self.counts))

    def is_counter(self, name: str) -> bool:
        """Whether adjacent counts differ significantly less than those of independent draws.

        For any distribution, the expected `roughness` of such draws is at least 1. It is near 0 for
        a counter, restarting or not, and 1 - p for one that keeps a fraction p of its rows.
        """
        counts = self.counts.astype(np.float64)
        following, total = np.roll(counts, 1), counts.sum()
        roughness = np.sum((counts - following) ** 2) / (2 * total)
        variance = max(1.0, float(counts @ (counts - 1 + 2 * following))) / total**2
        p_value = gammainc(1 / variance, roughness / variance)
        return bool(p_value < (_NAMED_SIGNIFICANCE if _has_serial_name(name) else _SIGNIFICANCE))


def _compact_counts(counts: Ints) -> np.ndarray:
    return counts.astype(np.min_scalar_type(counts.max()))
