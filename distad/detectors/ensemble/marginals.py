"""The summed surprisal of a row's cells, each under its own column's frequencies.

This adds a small, bounded bonus to the score: a row that is somewhat unusual in many columns ranks
above one that is as far out in few.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.kernels.compiler import kernel
from distad.preprocessing.preprocessor import Encoded, Preprocessor
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_numbers, require_shape, require_valid
from distad.sites import Sites
from distad.summaries.counts import CompactCounts
from distad.summaries.quantiles import estimate_quantiles

_BINS_PER_DEVIATION = 1.5
# Odd, so that a bin is centred on the mean. A further bin holds the empty cells.
_BIN_COUNT = 41
# Integers would often lie on an edge, and rounding would then decide their bin.
_CENTRE = _BIN_COUNT / 2 + 3e-4
_MAX_BONUS = 1.0
_MIN_SPREAD = 1.0


@with_schema("Marginals", "numbers categories median spread")
@dataclass(frozen=True)
class Marginals:
    """Surprisals, less their column's mean: by bin for `numbers`, and by code for `categories`.

    The categories that have no indicator share the last code.
    """

    numbers: Floats
    categories: tuple[Floats, ...]
    median: float
    spread: float

    @classmethod
    async def fit(cls, encoded: Sites, preprocessor: Preprocessor) -> Self:
        """Two rounds."""
        numbers, *categories = await encoded.reduce(
            _count_cells, preprocessor.number_count, preprocessor.indicator_counts
        )
        table = np.pad(_compute_surprisals(numbers.wide[:, :-1]), [(0, 0), (0, 1)])
        tables = tuple(_compute_surprisals(counts.wide) for counts in categories)
        totals = encoded.view(_sum_surprisals, cls(table, tables, 0.0, 1.0))
        median, upper = (await estimate_quantiles(totals, [0.5, 0.9], 0.0, 1.0)).tolist()
        return cls(table, tables, median, max(upper - median, _MIN_SPREAD))

    def compute_totals(self, encoded: Encoded) -> Floats:
        totals = np.zeros(len(encoded.points))
        _add_surprisals(encoded.points.T, self.numbers, totals)
        for codes, table in zip(encoded.codes.T, self.categories, strict=True):
            totals += table.take(codes, mode="clip")
        return totals

    def compute_bonus(self, encoded: Encoded) -> Floats:
        """0 at the median of the totals, half the maximum at their 90th percentile."""
        standard = (self.compute_totals(encoded) - self.median) / self.spread
        return _MAX_BONUS * np.minimum(standard / 2, 1)

    def validate_state(self, preprocessor: Preprocessor) -> None:
        require_numbers(self.median, self.spread)
        require_shape((preprocessor.number_count, _BIN_COUNT + 1), self.numbers)
        require_valid(len(self.categories) == len(preprocessor.levels))
        require_valid(*(table.ndim == 1 and table.size for table in self.categories))


def _compute_surprisals(counts: np.ndarray) -> Floats:
    surprisals = -np.log(counts + 0.5)
    return surprisals - np.average(surprisals, -1, counts + 1e-9, keepdims=True)


def _sum_surprisals(encoded: Encoded, marginals: Marginals) -> Floats:
    return marginals.compute_totals(encoded)


def _count_cells(encoded: Encoded, number_count: int, sizes: Ints) -> tuple[CompactCounts, ...]:
    counts = np.zeros((number_count, _BIN_COUNT + 1), np.int64)
    _add_counts(encoded.points.T, counts)
    columns = zip(np.minimum(encoded.codes, sizes).T, sizes, strict=True)
    categories = (np.bincount(codes, minlength=size + 1) for codes, size in columns)
    return tuple(map(CompactCounts.from_counts, (counts, *categories)))


@kernel(inline="always")
def _find_bin(value: float) -> int:
    if np.isnan(value):
        return _BIN_COUNT
    return int(min(max(value * _BINS_PER_DEVIATION + _CENTRE, 0.0), _BIN_COUNT - 1.0))


@kernel()
def _add_counts(lines: Floats, counts: np.ndarray) -> None:
    for column in range(len(counts)):
        for value in lines[column]:
            counts[column, _find_bin(value)] += 1


@kernel()
def _add_surprisals(lines: Floats, table: Floats, totals: Floats) -> None:
    for column in range(len(table)):
        line, surprisals = lines[column], table[column]
        for row in range(len(totals)):
            totals[row] += surprisals[np.uint64(_find_bin(line[row]))]
