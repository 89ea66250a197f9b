"""`histogram` in all segments at once."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.context.segments import Grouped
from distad.detectors.context.stack import SegmentMoments, Stack, apply_to_runs, select_segments
from distad.detectors.density import marginal
from distad.detectors.density.histogram import Histogram, compute_gaussian_margin, parse_ranges
from distad.detectors.density.marginal import Table, add_terms
from distad.kernels.compiler import kernel
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.sites import Sites
from distad.summaries.counts import ArraySum, CompactCounts
from distad.summaries.extremes import MinMax, update_extremes
from distad.summaries.histograms import Bins, count_in_bins
from distad.summaries.standardiser import Standardiser

# In trimmed standard deviations. For Gaussian rows, the range is that of `Bins.from_bulk`.
_TRIM_RADIUS, _RANGE_RADIUS = 3.0, 6.4
_MAX_TRIM_ROUNDS = 6
# Trimming has converged when a round keeps this fraction of the standard deviation.
_CONVERGED_RATIO = 0.8


@with_schema("HistogramStack", "keys limits bins ends counts centres")
@dataclass(frozen=True)
class HistogramStack(Stack):
    """The bin range comes from trimmed moments, which cost less per segment than quantiles."""

    bins: Bins
    ends: MinMax
    counts: CompactCounts
    centres: Floats

    @classmethod
    async def fit(
        cls, model: Histogram, grouped: Sites, keys: Ints, moments: SegmentMoments
    ) -> Self:
        extremes = await grouped.reduce(_find_extremes, keys)
        standardiser = moments.build_standardiser().round_digits()
        if model.ranges is None:
            low, high = await _estimate_range(grouped, keys, standardiser)
        else:
            ranges = np.array(parse_ranges(model.ranges, standardiser.scale.shape[1]))
            low, high = np.repeat(ranges[:, None], len(keys), axis=1)
            extremes = extremes.merge(MinMax(low, high))
        bins = Bins.from_clipped_range(low, high, model.n_bins, extremes, moments.scale)
        counts = await grouped.reduce(_count_bins, keys, bins)
        min_scores = Histogram._compute_term(counts.counts.max(axis=2), moments.count).sum(axis=1)
        limits = min_scores + compute_gaussian_margin(moments, model.alpha)
        return cls(keys, limits, bins, extremes, counts, standardiser.origin)

    def score(self, values: Floats, runs: Ints) -> Floats:
        return _sum_terms(values, runs, np.arange(values.shape[1]), self._build_table(runs))

    def compute_contributions(self, values: Floats, runs: Ints) -> Floats:
        table, columns = self._build_table(runs), np.arange(values.shape[1])
        terms = np.column_stack([_sum_terms(values, runs, j, table) for j in columns[:, None]])
        for minima, (segment, start, stop) in zip(table[3].min(axis=2), runs, strict=True):
            span, centre = slice(start, stop), self.centres[segment]
            terms[span] = marginal.compute_contributions(terms[span], minima, values[span] - centre)
        return terms

    def fill(self, values: Floats, segment: int) -> Floats:
        return marginal.fill_with_modes(values, *self._select_histograms(segment))

    def _select_histograms(self, index: Ints | int) -> tuple[Bins, MinMax, Ints]:
        bins, extremes = select_segments(self.bins, index), select_segments(self.ends, index)
        return bins, extremes, self.counts.counts[index]

    def _build_table(self, runs: Ints) -> Table:
        return marginal.build_term_table(
            Histogram._compute_term, *self._select_histograms(runs[:, 0])
        )

    def validate_state(self, n_features: int) -> None:
        shape = len(self.keys), n_features
        self.bins.validate_counts(shape, self.counts.counts)
        require_shape(shape, self.ends.least, self.ends.greatest)


async def _estimate_range(
    grouped: Sites, keys: Ints, initial: Standardiser
) -> tuple[Floats, Floats]:
    """For each segment and column, the bounds of an interval around the trimmed mean."""
    centres, scales, active = initial.origin.copy(), initial.scale.copy(), np.arange(len(keys))
    radii = np.empty(scales.shape)
    for _ in range(_MAX_TRIM_ROUNDS):
        centre, scale = centres[active], scales[active]
        count, sums, squares = (
            await grouped.reduce(_sum_trimmed, keys[active], centre, scale)
        ).value
        mean = sums / np.maximum(count, 1)
        deviation = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
        # A column in which most rows have one value keeps its whole range.
        is_varying = deviation > 1e-7 * np.abs(mean)
        trimmed = Standardiser(centre, mean * scale, np.where(is_varying, deviation, 1) * scale)
        centres[active], _, scales[active] = vars(trimmed.round_digits()).values()
        radii[active] = np.where(is_varying, _RANGE_RADIUS * scales[active], np.inf)
        active = active[np.any(is_varying & (deviation < _CONVERGED_RATIO), axis=1)]
        if not len(active):
            break
    return centres - radii, centres + radii


def _find_extremes(grouped: Grouped, keys: Ints) -> MinMax:
    values = grouped.rows.values
    extremes = MinMax.create_empty(len(keys), values.shape[1])
    apply_to_runs(_find_run_extremes, values, grouped.runs(keys), extremes.least, extremes.greatest)
    return extremes


def _sum_trimmed(grouped: Grouped, keys: Ints, centres: Floats, scales: Floats) -> ArraySum:
    sums = np.zeros((3, *centres.shape))
    apply_to_runs(_sum_trimmed_runs, grouped.rows.values, grouped.runs(keys), centres, scales, sums)
    return ArraySum(sums)


def _count_bins(grouped: Grouped, keys: Ints, bins: Bins) -> CompactCounts:
    counts = bins.allocate_counts()
    apply_to_runs(
        _count_runs, grouped.rows.values, grouped.runs(keys), bins.low, bins.width, counts
    )
    return CompactCounts.from_counts(counts)


def _sum_terms(values: Floats, runs: Ints, columns: Ints, table: Table) -> Floats:
    """The first axis of the arrays in `table` corresponds to `runs`."""
    sums, numbered = np.zeros(len(values)), np.column_stack([np.arange(len(runs)), runs[:, 1:]])
    apply_to_runs(_add_run_terms, values, numbered, columns, table, sums)
    return sums


@kernel()
def _find_run_extremes(values: Floats, runs: Ints, minima: Floats, maxima: Floats) -> None:
    for segment, start, stop in runs:
        update_extremes(values, start, stop, minima[segment], maxima[segment])


@kernel()
def _sum_trimmed_runs(
    values: Floats, runs: Ints, centres: Floats, scales: Floats, sums: Floats
) -> None:
    for segment, start, stop in runs:
        weights = 1 / scales[segment]
        for row in range(start, stop):
            for column in range(values.shape[1]):
                z = (values[row, column] - centres[segment, column]) * weights[column]
                # The tolerance keeps integer data off the boundary.
                is_kept = abs(z) <= _TRIM_RADIUS + 1e-4
                z = z if is_kept else 0.0
                sums[0, segment, column] += is_kept
                sums[1, segment, column] += z
                sums[2, segment, column] += z * z


@kernel()
def _count_runs(values: Floats, runs: Ints, low: Floats, width: Floats, counts: Ints) -> None:
    for segment, start, stop in runs:
        count_in_bins(values, start, stop, low[segment], width[segment], counts[segment])


@kernel()
def _add_run_terms(values: Floats, runs: Ints, columns: Ints, table: Table, sums: Floats) -> None:
    low, width, bounds, terms, slopes, outside_terms = table
    for i, start, stop in runs:
        run_table = (low[i], width[i], bounds[i], terms[i], slopes[i], outside_terms[i])
        add_terms(values, start, columns, run_table, sums[start:stop])
