"""Which rows share a segment, and each partition's rows in order of segment."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.search import count_frequent_keys
from distad.arrays import Floats, Ints, locate
from distad.detectors.context.base import get_context, require_alike
from distad.errors import require
from distad.io.rows import MAX_VALUE, Context, Rows
from distad.kernels.parallel import map_parallel
from distad.kernels.tiles import run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_valid
from distad.sites import Sites, gather
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.categories import Categories
from distad.summaries.counts import ArraySum
from distad.summaries.quantiles import Ordered

MAX_SEGMENTS = 100_000
_MAX_BINS = 20
# Whole numbers are categories if this share of the rows have a value that is common enough.
_COMMON_SHARE = 0.9
# Few enough that they do not spell out a value.
_VALUE_HASH_BITS = 20


@with_schema("Segmenter", "first is_hashed edges")
@dataclass(frozen=True)
class Segmenter:
    """For each context column from `first` on, the edges of its bins, or None for categories."""

    first: int
    is_hashed: tuple[bool, ...]
    edges: tuple[Floats | None, ...]

    @classmethod
    async def from_rows(cls, rows: Sites, first: int, min_segment_rows: int) -> Self:
        """`min_segment_rows` rows are enough for a segment's own model."""
        look = await rows.reduce(_Look.from_rows, first)
        binned = [
            index
            for index, counts in look.numbers.items()
            if look.bins[index] or not _are_categories(counts, min_segment_rows, look.row_count)
        ]
        usual = (rows.n_rows / max(40, 2 * min_segment_rows)) ** (1 / max(1, len(binned)))
        counts = (look.bins[index] or int(np.clip(usual, 2, _MAX_BINS)) for index in binned)
        edges = await gather(
            *(_compute_edges(rows, *pair) for pair in zip(binned, counts, strict=True))
        )
        found = dict(zip(binned, edges, strict=True))
        return cls(first, look.is_hashed, tuple(map(found.get, range(first, len(look.bins)))))

    def segments(self, context: Context) -> tuple[Ints, Ints]:
        """The ascending hashes of the segments, and each row's place among them.

        An empty cell is a category like any other.
        """
        require_alike(context, self.is_hashed)
        keys, codes = np.zeros(1, np.int64), np.zeros(len(context.values), np.int64)
        for line, edges in zip(context.values.T[self.first :], self.edges, strict=True):
            if edges is not None:
                line = np.where(np.isnan(line), np.nan, np.searchsorted(edges, line))
            own, values = pd.factorize(line, use_na_sentinel=False)
            pairs = np.arange(len(values))
            if len(keys) > 1:
                own, pairs = pd.factorize(codes * len(values) + own)
            earlier, indices = np.divmod(pairs, max(1, len(values)))
            keys, codes = hash_column(values[indices], keys[earlier]), own
        keys, ranks = np.unique(keys, return_inverse=True)
        return keys, ranks.astype(np.min_scalar_type(len(keys)))[codes]

    def validate_columns(self, first: int, count: int) -> None:
        """Check stored state against the `count` context columns of its detector."""
        require_valid(self.first == first, len(self.is_hashed) == first + len(self.edges) == count)
        require_valid(*(edges is None or edges.ndim == 1 for edges in self.edges))


def hash_column(line: Floats, so_far: Ints | int = 0) -> Ints:
    # Both zeros, and every kind of NaN, must give one hash.
    bits = np.fmax(line + 0.0, -np.inf).view(np.int64)
    return (pd.util.hash_array(bits ^ so_far) >> 2).view(np.int64)


@dataclass(frozen=True)
class _Values(Categories):
    most = MAX_SEGMENTS


@dataclass(frozen=True)
class _Look:
    """For each column of numbers, the rows with each value; None unless all values are whole."""

    is_hashed: tuple[bool, ...]
    bins: tuple[int, ...]
    numbers: dict[int, Categories | None]
    row_count: int

    @classmethod
    def from_rows(cls, rows: Rows, first: int) -> Self:
        context, numbers = get_context(rows), {}
        for index, line in list(enumerate(context.values.T))[first:]:
            if not context.is_hashed[index]:
                is_whole = not context.bins[index] and not np.any(line > np.floor(line))
                numbers[index] = _count_values(line) if is_whole else None
        return cls(context.is_hashed, context.bins, numbers, len(rows))

    def merge(self, other: Self) -> _Look:
        pairs = zip(self.numbers.items(), other.numbers.values(), strict=True)
        numbers = {at: a and b and a.merge(b) for (at, a), b in pairs}
        return replace(self, numbers=numbers, row_count=self.row_count + other.row_count)

    async def aggregate(self, aggregator: Aggregator) -> _Look:
        """Without the values of under five rows, which cannot make a column categorical."""

        async def count_values(own: Categories | None, is_continuous: bool) -> Categories | None:
            if own is None or is_continuous:
                return None
            arguments = own.keys, own.tally.wide, _VALUE_HASH_BITS, MIN_PINNED_ROWS
            keys, counts, _ = await count_frequent_keys(aggregator, "rows by value", *arguments)
            return _Values.from_counts(keys, counts)

        flags = [own is None or own.dropped > 0 for own in self.numbers.values()]
        row_count, flags = await gather(
            aggregator.add("rows", self.row_count), aggregator.find_any("continuous columns", flags)
        )
        totals = await gather(*map(count_values, self.numbers.values(), flags, strict=True))
        numbers = dict(zip(self.numbers, totals, strict=True))
        return replace(self, numbers=numbers, row_count=int(row_count))


def _count_values(line: Floats) -> Categories:
    codes, values = pd.factorize(line, use_na_sentinel=False)
    return _Values.from_counts(hash_column(values) % (1 << _VALUE_HASH_BITS), np.bincount(codes))


def _are_categories(values: Categories | None, min_segment_rows: int, row_count: int) -> bool:
    if values is None or values.dropped:
        return False
    counts = values.tally.wide
    return bool(counts[counts >= min_segment_rows].sum() >= _COMMON_SHARE * row_count)


async def _compute_edges(rows: Sites, index: int, bins: int) -> Floats:
    """Bins with about equal numbers of rows."""
    ordered = await Ordered.of(rows.view(_select_finite_column, index))
    if not ordered.count:
        return np.zeros(0)
    ranks = np.maximum(np.arange(1, bins) * ordered.count // bins - 1, 0)
    return np.unique(await ordered.near(ranks, np.full(bins - 1, ordered.count // (20 * bins))))


def _select_finite_column(rows: Rows, index: int) -> Floats:
    line = get_context(rows).values[:, index]
    return line[np.abs(line) <= MAX_VALUE, None]


@dataclass(frozen=True)
class Grouped:
    """The rows of segment `keys[i]` are `rows[starts[i]:starts[i + 1]]`, in order of identity.

    `order` has each one's place in the partition.
    """

    keys: Ints
    starts: Ints
    order: Ints
    rows: Rows

    @classmethod
    def from_rows(cls, rows: Rows, segmenter: Segmenter) -> Self:
        context = get_context(rows)
        keys, codes = segmenter.segments(context)
        require_few(len(keys))
        order = np.argsort(codes, kind="stable")
        starts = np.append(0, np.cumsum(np.bincount(codes)))
        inner = context.columns(slice(segmenter.first))[order] if segmenter.first else None
        rows = replace(
            rows, values=_take_rows(rows.values, order), ids=rows.ids[order], context=inner
        )
        return cls(keys, starts, order, rows)

    def count_by_segment(self) -> tuple[Ints, ArraySum]:
        """Each segment's rows, and how many of those are complete."""
        return self.keys, ArraySum(np.diff([self.starts, self.drop_incomplete().starts]))

    def drop_incomplete(self) -> Grouped:
        if self.rows.clean:
            return self
        kept = np.flatnonzero(~(self.rows.mask_infinite() | self.rows.mask_incomplete()))
        rows = replace(self.rows.take(kept), clean=True)
        return Grouped(self.keys, np.searchsorted(kept, self.starts), self.order[kept], rows)

    def runs(self, keys: Ints) -> Ints:
        """For each of the ascending `keys` with rows here: its index, their start and stop."""
        which, indices = locate(keys, self.keys)
        runs = np.column_stack([which, self.starts[indices], self.starts[indices + 1]])
        return runs[runs[:, 1] < runs[:, 2]]

    def segments(self, keys: Ints) -> Ints:
        """For each row, the index of its segment among the ascending `keys`, or -1."""
        which, indices = locate(keys, self.keys)
        segments = np.full(len(self.keys), -1)
        segments[indices] = which
        return np.repeat(segments, np.diff(self.starts))

    def select_other_rows(self, keys: Ints) -> Rows:
        """The rows outside the segments `keys`, in their original order."""
        indices = keys[:0]
        if not np.isin(self.keys, keys).all():
            indices = np.flatnonzero(self.segments(keys) < 0)
        return self.rows.take(indices[np.argsort(self.order[indices])])


def require_few(count: int) -> None:
    require(
        count <= MAX_SEGMENTS,
        f"--context makes over {MAX_SEGMENTS:,} segments, which is the limit; "
        "for times, use COL:hour, COL:weekday or COL:month",
    )


def _take_rows(values: Floats, order: Ints) -> Floats:
    """`values[order]`, on every core and in the layout that it has."""
    taken = np.empty_like(values)
    if values.flags.f_contiguous:
        lines = list(zip(values.T, taken.T, strict=True))
        map_parallel(lambda pair: pair[0].take(order, out=pair[1], mode="clip"), lines)
    else:
        whole = np.ascontiguousarray(values)
        run_blocks(lambda s: whole.take(order[s], axis=0, out=taken[s], mode="clip"), values)
    return taken
