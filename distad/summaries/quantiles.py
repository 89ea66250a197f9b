"""Order statistics across sites, in bounded memory.

The sites count their values in common bins, and `find_quantile_bins` locates a rank in the merged
cumulative counts. The methods differ in their bins:

- `Ordered` keeps, for each rank, an interval that contains its value. Each round splits the
  interval into bins and keeps one. The sites also send their minimum and maximum in an interval,
  but only once it holds very few values or has stopped shrinking. That ends the search, and
  reveals few values other than the requested ones.
- `estimate_quantiles` takes one round on a fixed grid, and needs no sort.
- `select_largest` uses `Ordered` in a federation, or if sending each site's largest values would
  cost more.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.io.rows import Rows
from distad.kernels.parallel import map_parallel
from distad.sites import Sites
from distad.summaries.counts import CompactCounts, TopKScores
from distad.summaries.extremes import MinMax

# Counts that a site sends in one round, divided among the intervals.
_COUNTS_PER_ROUND = 4096
_MIN_BINS, _MAX_BINS = 16, 1024
_MAX_VALUES_FOR_EXTREMES = 4
_MAX_APPROXIMATE_ROUNDS = 12
# Integers would often lie on an evenly spaced edge, and rounding would then decide their bin.
_EDGE_SHIFT = 3e-4

_GRID_BINS, _GRID_RADIUS = 1024, 10.0
# The estimate is often a value that many rows have, so it must not lie on an edge.
_GRID_SHIFT = 0.37
_GRID_EDGES = np.sinh(
    (np.arange(1, _GRID_BINS + 1) + _GRID_SHIFT) * (2 * _GRID_RADIUS / _GRID_BINS) - _GRID_RADIUS
)

# Above this many values in total, counting rounds send less than each site's largest values.
MAX_VALUES_SENT = 500_000


@dataclass(frozen=True)
class Ordered:
    """Partitions of finite (rows, columns) arrays or `Rows`, each column sorted at its site."""

    columns: Sites
    count: int
    ends: MinMax
    observed_counts: Ints | None = None
    sends_extremes: bool = True

    @classmethod
    async def of(cls, values: Sites) -> Self:
        columns = values.map(_sort_columns)
        count, extremes = await columns.reduce(_summarise_complete)
        return cls(columns, int(count.counts[0]), extremes)

    @classmethod
    async def from_incomplete(cls, values: Sites) -> Self:
        """For `near` or `at` on columns with NaNs, which are ignored. Empty `ends` are zero."""
        columns = values.map(_sort_columns)
        tally, extremes = await columns.reduce(_summarise_observed)
        counts = tally.wide
        extremes = MinMax(*np.where(counts > 0, [extremes.least, extremes.greatest], 0.0))
        return cls(columns, int(counts.max(initial=0)), extremes, counts)

    @classmethod
    async def from_magnitudes(cls, values: Sites) -> Self:
        """As `from_incomplete`, but no site sends a value: `ends` are powers of two around them."""
        columns = values.map(_sort_columns)
        tally, bounds = await columns.reduce(_summarise_magnitudes)
        return cls(columns, int(tally.wide.max(initial=0)), bounds, tally.wide, False)

    @property
    def column_counts(self) -> Ints:
        if self.observed_counts is None:
            return np.full(len(self.ends.least), self.count)
        return self.observed_counts

    async def quantiles(self, levels: Floats | list[float]) -> Floats:
        """`np.quantile(all values, levels, axis=0)`"""
        positions = np.asarray(levels, float) * (self.count - 1)
        below = np.floor(positions).astype(np.int64)
        ranks = np.concatenate([below, np.minimum(below + 1, self.count - 1)])
        lower, upper = np.split(await self.at(ranks), 2)
        return lower + (upper - lower) * (positions - below)[:, None]

    async def at(self, ranks: Ints) -> Floats:
        """`np.sort(all values, axis=0)[ranks]`. A second axis of `ranks` is by column."""
        if len(self.columns.partitions) == 1:
            (selected,) = await self.columns.collect(_select_ascending, ranks)
            return selected
        return await self._narrow_intervals(ranks, None)

    async def near(self, ranks: Ints, tolerance: Ints) -> Floats:
        """For each rank, an upper bound on its value that is at most `tolerance` ranks higher.

        The bound is the same for any split, and is seldom a data value unless many rows have it.
        `ranks` and `tolerance` apply to all columns, or have a second axis with a value for each.
        """
        return await self._narrow_intervals(ranks, np.maximum(tolerance, 1))

    async def _narrow_intervals(self, ranks: Ints, tolerance: Ints | None) -> Floats:
        column_count, is_exact = len(self.ends.least), tolerance is None
        columns = np.tile(np.arange(column_count), len(ranks))
        local_ranks = _expand_to_columns(ranks, column_count)
        max_sizes = 0 if tolerance is None else _expand_to_columns(tolerance, column_count)
        low, high = self.ends.least[columns], self.ends.greatest[columns]
        sizes, needs_extremes = self.column_counts[columns], np.full(len(low), is_exact)
        # `local_ranks` are relative to the start of each interval, which holds `sizes` values.
        for round_index in itertools.count():
            active = np.flatnonzero((low < high) & (sizes > max_sizes))
            if not len(active) or (round_index == _MAX_APPROXIMATE_ROUNDS and not is_exact):
                break
            intervals, inverse = _find_unique_rows(
                columns[active], low[active], high[active], needs_extremes[active]
            )
            bin_count = int(np.clip(_COUNTS_PER_ROUND // len(intervals), _MIN_BINS, _MAX_BINS))
            tally, extremes = await self.columns.reduce(
                _count_in_intervals, intervals, bin_count, is_exact
            )
            edges, counts = _compute_edges(intervals, bin_count, is_exact), tally.wide
            cumulative = counts.cumsum(axis=1)
            rank, has_extremes = local_ranks[active], needs_extremes[active]
            bins = find_quantile_bins(cumulative[inverse], rank[:, None] + 1)
            minima = np.where(has_extremes, extremes.least[inverse], low[active])
            maxima = np.where(has_extremes, extremes.greatest[inverse], high[active])
            start = np.where(bins > 0, np.nextafter(edges[inverse, bins - 1], np.inf), minima)
            is_first = has_extremes & (rank == 0)
            is_last = has_extremes & (rank == sizes[active] - 1)
            low[active] = np.where(is_last, maxima, np.maximum(start, minima))
            high[active] = np.where(is_first, minima, np.minimum(edges[inverse, bins], maxima))
            bin_sizes = counts[inverse, bins]
            local_ranks[active] -= cumulative[inverse, bins] - bin_sizes
            is_stalled = bin_sizes > 0.9 * sizes[active]
            is_small = bin_sizes <= _MAX_VALUES_FOR_EXTREMES
            needs_extremes[active] = self.sends_extremes & (is_stalled | (is_exact & is_small))
            sizes[active] = bin_sizes
        return high.reshape(len(ranks), column_count)


@dataclass(frozen=True)
class GridCounts:
    """Along the last axis, `cumulative[i]` scores are at most `edges[i]`."""

    edges: Floats
    cumulative: Ints

    @classmethod
    async def from_scores(cls, scores: Sites, estimate: float | Floats, unit: float) -> Self:
        """The edges are `unit / 50` apart at `estimate`, and 2% of their distance from it beyond.

        Each partition is an array of scores, with a leading axis if there are several estimates.
        """
        counts = (await scores.reduce(_count_on_grid, estimate, unit)).wide
        return cls(np.add.outer(estimate, unit * _GRID_EDGES), counts.cumsum(axis=-1))


async def estimate_quantiles(
    scores: Sites, levels: list[float], estimate: float | Floats, unit: float
) -> Floats:
    """For each level, the first edge of `GridCounts` with that fraction of the scores below it."""
    cumulative = (await GridCounts.from_scores(scores, estimate, unit)).cumulative
    bins = [find_quantile_bins(cumulative, level * cumulative[..., -1:] - 1e-6) for level in levels]
    return estimate + unit * _GRID_EDGES[np.array(bins)]


async def select_largest(values: Sites, ranks: Ints) -> Floats:
    """The value at each rank of one-dimensional partitions, where rank 1 is the maximum.

    A rank beyond the number of values gives minus infinity.
    """
    if len(values.partitions) == 1:
        (selected,) = await values.collect(_select_descending, ranks)
        return selected
    max_rank = int(ranks.max())
    is_cheap = min(values.n_rows, max_rank * len(values.names)) <= MAX_VALUES_SENT
    if is_cheap and values.session.federation is None:
        return _select_descending(
            (await values.reduce(TopKScores.from_scores, max_rank)).scores, ranks
        )
    ordered = await Ordered.of(values.view(_to_column))
    selected, is_valid = np.full(len(ranks), -np.inf), ranks <= ordered.count
    selected[is_valid] = (await ordered.at(ordered.count - ranks[is_valid]))[:, 0]
    return selected


def find_quantile_bins(cumulative_counts: np.ndarray, min_count: float | np.ndarray) -> Ints:
    """Along the last axis, the index of the first cumulative count of at least `min_count`."""
    return np.argmax(cumulative_counts >= min_count, axis=-1)


def _count_on_grid(scores: Floats, estimate: float | Floats, unit: float) -> CompactCounts:
    estimates = np.reshape(estimate, (-1, 1))
    positions = np.arcsinh((scores - estimates) / unit) + _GRID_RADIUS
    positions = positions * (_GRID_BINS / _GRID_RADIUS / 2) - _GRID_SHIFT
    offsets = _GRID_BINS * np.arange(len(estimates))[:, None]
    bins = positions.clip(0, _GRID_BINS - 1).astype(np.intp) + offsets
    counts = np.bincount(bins.ravel(), minlength=_GRID_BINS * len(estimates))
    return CompactCounts.from_counts(counts.reshape(*np.shape(estimate), _GRID_BINS))


def _select_descending(values: Floats, ranks: Ints) -> Floats:
    descending = TopKScores.from_scores(values, int(ranks.max())).scores
    return np.append(descending, -np.inf)[np.minimum(ranks - 1, len(descending))]


def _to_column(values: Floats) -> Floats:
    return values[:, None]


def _expand_to_columns(values: Ints, column_count: int) -> Ints:
    return np.repeat(values, column_count) if values.ndim == 1 else values.flatten()


def _find_unique_rows(*fields: np.ndarray) -> tuple[Floats, Ints]:
    """`np.unique` of the rows with these fields, with its inverse, several times faster."""
    order = np.lexsort(fields[::-1])
    keys = np.column_stack(fields)[order]
    is_new = np.append(True, np.any(keys[1:] != keys[:-1], axis=1))
    inverse = np.empty_like(order)
    inverse[order] = np.cumsum(is_new) - 1
    return keys[is_new], inverse


def _summarise_complete(ordered: Floats) -> tuple[CompactCounts, MinMax]:
    extremes = ordered[:, :1].min(1, initial=np.inf), ordered[:, -1:].max(1, initial=-np.inf)
    return CompactCounts.from_counts(np.array(ordered.shape[1:])), MinMax(*extremes)


def _summarise_observed(ordered: Floats) -> tuple[CompactCounts, MinMax]:
    minima = np.fmin.reduce(ordered, axis=1, initial=np.inf)
    maxima = np.fmax.reduce(ordered, axis=1, initial=-np.inf)
    return CompactCounts.from_counts(np.sum(~np.isnan(ordered), axis=1)), MinMax(minima, maxima)


def _summarise_magnitudes(ordered: Floats) -> tuple[CompactCounts, MinMax]:
    tally, extremes = _summarise_observed(ordered)
    magnitudes = np.maximum(-extremes.least, extremes.greatest)
    bounds = np.where(magnitudes > 0, np.ldexp(1.0, np.frexp(magnitudes)[1]), 0.0)
    return tally, MinMax(-bounds, bounds)


def _count_in_intervals(
    ordered: Floats, intervals: Floats, bin_count: int, is_exact: bool
) -> tuple[CompactCounts, MinMax]:
    """Each row of `intervals` is a column index, two bounds, and whether to send extremes."""
    edges = np.hstack(
        [np.nextafter(intervals[:, 1:2], -np.inf), _compute_edges(intervals, bin_count, is_exact)]
    )
    columns = intervals[:, 0].astype(np.int64)
    stops = np.empty(edges.shape, np.int64)
    starts = np.searchsorted(columns, np.arange(len(ordered) + 1))
    for column_values, first, stop in zip(ordered, starts, starts[1:], strict=False):
        stops[first:stop] = column_values.searchsorted(edges[first:stop], "right")
    minima, maxima = np.full(len(edges), np.inf), np.full(len(edges), -np.inf)
    is_requested = (intervals[:, 3] > 0) & (stops[:, -1] > stops[:, 0])
    minima[is_requested] = ordered[columns[is_requested], stops[is_requested, 0]]
    maxima[is_requested] = ordered[columns[is_requested], stops[is_requested, -1] - 1]
    return CompactCounts.from_counts(np.diff(stops)), MinMax(minima, maxima)


def _compute_edges(intervals: Floats, bin_count: int, with_bit_edges: bool) -> Floats:
    """The inclusive upper edge of each bin. Every site computes the same edges.

    Edges that are evenly spaced in value converge fast on smooth data. Edges that are evenly spaced
    in bit pattern bound the number of rounds for any data, but depend on the units.
    """
    low, high = intervals[:, 1:2], intervals[:, 2:3]
    steps = np.arange(bin_count // 2 if with_bit_edges else bin_count)
    edges = low + (high / len(steps) - low / len(steps)) * (steps + _EDGE_SHIFT)
    if with_bit_edges:
        first, last = (
            _toggle_sortable_bits(low.view(np.int64)),
            _toggle_sortable_bits(high.view(np.int64)),
        )
        stride = (last - first).view(np.uint64) // np.uint64(len(steps))
        bit_edges = _toggle_sortable_bits(first + stride.view(np.int64) * steps).view(np.float64)
        edges = np.sort(np.hstack([edges, bit_edges]), axis=1)
    return np.hstack([np.clip(edges, low, high), high])


def _toggle_sortable_bits(bits: Ints) -> Ints:
    """Convert a float's bits to an integer with the same sort order, or back."""
    return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


def _sort_columns(rows: Rows | Floats) -> Floats:
    values = rows.values if isinstance(rows, Rows) else rows
    ordered = np.empty(values.shape[::-1])
    for start in range(0, len(values), 1024):  # Transposing in blocks stays in the cache.
        # Adding zero turns -0.0 into 0.0.
        np.add(values[start : start + 1024].T, 0.0, out=ordered[:, start : start + 1024])
    if ordered.size < 1 << 18:
        ordered.sort(axis=1)
    else:
        map_parallel(np.ndarray.sort, ordered)  # type: ignore[arg-type]
    return ordered


def _select_ascending(ordered: Floats, ranks: Ints) -> Floats:
    return ordered[np.arange(len(ordered)), ranks.reshape(len(ranks), -1)]
