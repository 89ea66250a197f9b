"""Scores that add up, column by column, how few rows share a value's bin or category."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from scipy import special

from distad.aggregation.aggregator import Aggregator
from distad.arrays import Floats
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.kernels.tiles import TILE_ROWS, run_blocks
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.sites.driver import merge
from distad.summaries.categories import Categories
from distad.summaries.counts import ArraySum
from distad.summaries.extremes import MinMax
from distad.summaries.histograms import (
    EDGE_TOLERANCE,
    OUTER_BINS,
    Bins,
    compute_histogram,
    locate_bin,
)
from distad.summaries.moments import Moments

# Each column's low edge, bin width, ends, terms and slopes; and the term for a value past the ends.
Table = tuple[Floats, Floats, Floats, Floats, Floats, Any]


@with_schema("Counts", "bins categories")
@dataclass(frozen=True)
class Counts:
    bins: ArraySum
    categories: tuple[Categories, ...]

    @classmethod
    def from_rows(cls, rows: Rows, bins: Bins) -> Self:
        return cls(compute_histogram(rows, bins), Categories.from_columns(rows))

    def merge(self, other: Self) -> Counts:
        return Counts(self.bins.merge(other.bins), merge([self.categories, other.categories]))

    async def aggregate(self, aggregator: Aggregator) -> Counts:
        return Counts(*await aggregator.combine((self.bins, self.categories)))


@with_schema(fields="n_bins ends_ bins_ counts_")
@with_parameters
class Marginal(CalibratedDetector):
    """Write `_compute_term`, and a `_fit` that sets `ends_`, `bins_` and `counts_`.

    Each numeric column has `n_bins` equal bins over its range. Values far from the bulk would
    squeeze the rest into one bin, so they get bins of their own, which widen outwards and count
    for less. A value past the whole range scores highest. Inside a bin the term slopes as its
    neighbours do, so rows seldom tie.
    """

    n_bins: Annotated[int, Count(2, 10_000)] = 10

    @abstractmethod
    def _compute_term(self, counts: np.ndarray, total: Any) -> Floats:
        """What a cell adds when `counts` of the `total` rows are in its bin or category."""

    async def _count(self, rows: Sites, moments: Moments) -> None:
        self.ends_: MinMax = await rows.reduce(MinMax.from_rows)
        self.bins_ = await Bins.from_bulk(rows, self.n_bins, self.ends_, moments.scale)
        self.counts_: Counts = await rows.reduce(Counts.from_rows, self.bins_)

    @property
    def _total(self) -> int:
        return int(self.counts_.bins.value[0].sum())

    def _compute_min_terms(self) -> Floats:
        max_counts = self.counts_.bins.value.max(axis=1)
        for column, categories in zip(self.categorical_, self.counts_.categories, strict=True):
            max_counts[column] = categories.tally.counts.max()
        return self._compute_term(max_counts, self._total)

    def _fill_missing(self, values: Floats) -> Floats:
        return fill_with_modes(values, self.bins_, self.ends_, self.counts_.bins.value)

    def _score(self, values: Floats) -> Floats:
        (scores,) = self._sums(values, [range(values.shape[1])])
        return scores

    def _contributions(self, values: Floats) -> Floats:
        terms = np.column_stack(self._sums(values, ([j] for j in range(values.shape[1]))))
        return compute_contributions(terms, self._compute_min_terms(), values - self.centre_)

    def _sums(self, values: Floats, groups: Iterable[Iterable[int]]) -> list[Floats]:
        """The terms added up over each group of columns."""
        total, table = (
            self._total,
            build_term_table(self._compute_term, self.bins_, self.ends_, self.counts_.bins.value),
        )
        categories = dict(zip(self.categorical_, self.counts_.categories, strict=True))

        def add_up(columns: Iterable[int]) -> Floats:
            sums, numeric = (
                np.zeros(len(values)),
                np.array([j for j in columns if j not in categories], int),
            )
            run_blocks(lambda s: add_terms(values, s.start, numeric, table, sums[s]), values)
            for column in (j for j in columns if j in categories):
                sums += self._compute_term(categories[column].get_counts(values[:, column]), total)
            return sums

        return list(map(add_up, groups))

    @property
    def _min_limit(self) -> float:
        """The limit of one Gaussian column, since a step between bins looks like a gap."""
        return float(self._compute_min_terms().sum() + special.chdtri(1, self.alpha) / 2)

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        self.bins_.validate_counts((n_features,), self.counts_.bins.value)
        for categories in self.counts_.categories:
            categories.validate_state(n_features)


def compute_contributions(terms: Floats, min_terms: Floats, deviations: Floats) -> Floats:
    """Each term's excess over its column's minimum, with the sign of the value's deviation."""
    return np.copysign(np.maximum(terms - min_terms, 0), deviations)


def fill_with_modes(values: Floats, bins: Bins, extremes: MinMax, counts: np.ndarray) -> Floats:
    """Replace NaNs with the centre of the modal bin. The mean could lie in an empty bin."""
    indexes = counts[:, OUTER_BINS:-OUTER_BINS].argmax(axis=1)
    modes = np.minimum(bins.low + bins.width * (indexes + 0.5), extremes.greatest)
    return np.where(np.isnan(values), modes, values)


def build_term_table(
    term: Callable[..., Floats], bins: Bins, ends: MinMax, counts: np.ndarray
) -> Table:
    """What `add_terms` needs. The arguments may have a first axis of segments."""
    total = counts[..., :1, :].sum(axis=-1, keepdims=True).astype(np.int64)
    terms = term(counts, total)
    steps = np.diff(terms[..., OUTER_BINS - 1 : OUTER_BINS + bins.count + 1])
    # The gentler of the steps to either neighbour; none at a peak or a trough.
    before, after = steps[..., :-1], steps[..., 1:]
    slopes = np.clip(before, np.minimum(after, 0), np.maximum(after, 0))
    reach = np.stack([(end - bins.low) / bins.width for end in (ends.least, ends.greatest)], -1)
    past_range = term(np.zeros(1), total)[..., 0, 0] + np.log(2)
    return bins.low, bins.width, reach, terms, slopes, past_range


@kernel()
def add_terms(
    values: Floats,
    start: int,
    columns: np.ndarray,
    table: Table,
    scores: Floats,
) -> None:
    low, width, reach, all_terms, slopes, past_range = table
    count = slopes.shape[1]
    for first in range(0, len(scores), TILE_ROWS):
        sums = scores[first : first + TILE_ROWS]
        rows = values[start + first : start + first + len(sums)]
        for column in columns:
            edge, per_width, terms = low[column], 1.0 / width[column], all_terms[column]
            slope, lowest, highest = slopes[column], reach[column, 0], reach[column, 1]
            for row in range(len(sums)):
                position = (rows[row, column] - edge) * per_width
                index, beyond = locate_bin(position, count)
                if beyond == 0:
                    inner = np.uint32(index - OUTER_BINS)
                    sums[row] += terms[index] + slope[inner] * (position - inner - 0.5)
                else:
                    is_past = max(lowest - position, position - highest) > EDGE_TOLERANCE * (
                        1 + beyond
                    )
                    sums[row] += (past_range if is_past else terms[index]) + np.log1p(beyond)
