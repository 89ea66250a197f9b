"""Extreme studentised deviates: take out the value farthest from the mean, and repeat.

The steps run at the coordinator, on each column's tails and on the moments of the column clipped
to those tails. Outliers are added to these moments and never subtracted, which would lose digits.
"""

from abc import abstractmethod
from typing import Annotated

import numpy as np
from scipy import special

from distad.arrays import Bools, Floats, Ints
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.statistical.tail_test import Steps, TailTest
from distad.io.rows import Rows
from distad.kernels.tiles import run_blocks
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.extremes import MinMax
from distad.summaries.moments import Moments, compute_clipped_moments
from distad.summaries.standardiser import Standardiser
from distad.summaries.tails import Tails

MAX_OUTLIERS = 100_000
_SPARE_STEPS = 10


def compute_critical_deviate(count: Ints | int, tail: float) -> Floats:
    """The deviate that the farthest of `count` Gaussian values passes with chance `tail` a side."""
    t = -special.stdtrit(count - 2, tail / count)
    return (count - 1) / np.sqrt(count * (1 + (count - 2) / t**2))


def compute_deviate_tail(deviate: Floats, count: Ints) -> Floats:
    """The inverse of `compute_critical_deviate`."""
    share = np.minimum(count * deviate**2 / (count - 1) ** 2, 1 - 1e-16)
    return count * special.stdtr(count - 2, -np.sqrt((count - 2) * share / (1 - share)))


@with_parameters
class DeviateTest(TailTest):
    """Without `max_outliers`, the steps go on until ten in a row are not significant.

    They then also cover every value that is nearly significant at the start, and never take out
    more than a third of the rows.
    """

    max_outliers: Annotated[int | None, Count(1, MAX_OUTLIERS)] = None

    @abstractmethod
    def _count_outliers(self, is_significant: Bools) -> tuple[int, int]:
        """The number of outliers, and of the steps that the test took."""

    def _compute_critical_z(self, count: int) -> float:
        return float(compute_critical_deviate(count, self.alpha / self._tails_tested))

    async def _test(self, rows: Sites, moments: Moments) -> list[Steps]:
        count, width = moments.count, len(moments.origin)
        max_count = min(self.max_outliers or MAX_OUTLIERS, count // (2 if self.max_outliers else 3))
        sizes = np.full(width, max_count)
        if self.max_outliers is None and max_count > _SPARE_STEPS:
            nearly = max(3.0, self._compute_critical_z(count) - 1)
            suspects = await rows.reduce(_count_past, moments.build_standardiser(), nearly)
            sizes = np.minimum(suspects.value + _SPARE_STEPS, max_count)
        results: dict[int, Steps] = {}
        ends, open_ = MinMax(moments.origin.copy(), moments.origin.copy()), np.arange(width)
        while len(open_):
            tails = await rows.reduce(Tails.from_columns, open_, sizes[open_])
            ends.least[open_], ends.greatest[open_] = np.array(
                [(t.low[-1], t.high[-1]) for t in tails]
            ).T
            clipped = await rows.reduce(
                compute_clipped_moments, MinMax(ends.least.copy(), ends.greatest.copy())
            )
            for column, tail in zip(open_.tolist(), tails, strict=True):
                results[column] = self._compute_steps(tail, clipped, column)
            found = np.array([results[column].outlier.sum() for column in open_.tolist()])
            open_ = open_[(found + _SPARE_STEPS > sizes[open_]) & (sizes[open_] < max_count)]
            sizes[open_] = np.minimum(3 * sizes[open_], max_count)
        return [results[column] for column in range(width)]

    def _compute_steps(self, tails: Tails, clipped: Moments, column: int) -> Steps:
        origin, offset = clipped.origin[column], clipped.offset[column]
        low, high = tails.low - origin - offset, tails.high - origin - offset
        deviates, is_high = _take_out(low, high, clipped.count, clipped.scatter[column], self.side)
        values = np.empty(len(deviates))
        values[is_high], values[~is_high] = (
            tails.high[: is_high.sum()],
            tails.low[: (~is_high).sum()],
        )
        counts = clipped.count - np.arange(len(deviates))
        critical = compute_critical_deviate(counts, self.alpha / self._tails_tested)
        p_values = np.minimum(self._tails_tested * compute_deviate_tail(deviates, counts), 1)
        found, taken = self._count_outliers(deviates > critical)
        columns: tuple[np.ndarray, ...] = (
            values,
            is_high,
            deviates,
            critical,
            p_values,
            np.arange(len(values)) < found,
        )
        return Steps(*(figures[:taken] for figures in columns))


def _take_out(
    low: Floats, high: Floats, count: int, scatter: float, side: str
) -> tuple[Floats, Bools]:
    """The deviate and side of each step. The tails are relative to the clipped column's mean."""

    def sum_remaining(tail: Floats, power: int) -> list[float]:
        """What the tail adds to the clipped sum, after each number of its values is taken out."""
        return (np.cumsum(tail[::-1] ** power)[::-1] - len(tail) * tail[-1] ** power).tolist()

    sums = [sum_remaining(tail, power) for power in (1, 2) for tail in (low, high)]
    lows, highs, deviates, sides = low.tolist(), high.tolist(), [], []
    i = j = 0
    for left in range(count, count - len(low), -1):
        mean = (sums[0][i] + sums[1][j]) / left
        variance = (scatter + sums[2][i] + sums[3][j] - left * mean * mean) / (left - 1)
        below, above = mean - lows[i], highs[j] - mean
        is_high = above >= below * (1 - 1e-9) if side == "both" else side == "upper"
        is_varied = variance > 0 and highs[j] > lows[i]
        deviates.append((above if is_high else below) / variance**0.5 if is_varied else 0.0)
        sides.append(is_high)
        i, j = i + (not is_high), j + is_high
    return np.array(deviates), np.array(sides, bool)


def _count_past(rows: Rows, standardise: Standardiser, z: float) -> ArraySum:
    def count(span: slice) -> Ints:
        return np.count_nonzero(np.abs(standardise(rows.values[span])) > z + 1e-7, axis=0)

    return ArraySum(np.sum(run_blocks(count, rows.values), axis=0))
