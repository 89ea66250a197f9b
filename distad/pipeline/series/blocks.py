"""Sorting each site's rows into blocks of series, and restoring row order. No row leaves a site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.backends.ledger import COORDINATOR
from distad.backends.tasks import CachePolicy, Task
from distad.io.time_axis import Clock, find_epoch_unit
from distad.pipeline.series.points import Points, Stamps
from distad.sites import Sites, gather
from distad.sites.dataset import Dataset
from distad.sites.driver import Partition, pack_values
from distad.sites.shuffle import shuffle_pieces
from distad.summaries.scores import Scored

# Blocks are small enough for parallelism, and large enough to amortise the task overhead.
_BLOCKS_PER_JOB, _MIN_ROWS = 16, 20_000
# Windowed detectors are fast, so they need larger blocks to amortise it.
_MIN_WINDOWED_ROWS = 250_000
_SAMPLES_PER_BLOCK = 8


@dataclass(frozen=True)
class SortedPartitions:
    """Partitions of `Points`, each sorted independently.

    `samples` has, for each partition, the key, time and weight of evenly spaced rows.
    """

    points: Sites
    samples: list[Floats]
    clock: Clock
    block_rows: int
    windowed_rows: int

    @classmethod
    async def from_dataset(cls, dataset: Dataset, rows: Sites | None = None) -> Self:
        """`rows` replace the data set's own, and are partitioned alike."""
        time, rows = str(dataset.time), dataset.rows if rows is None else rows
        keyed_times = dataset.derive(Stamps.from_table, time, dataset.key)
        max_rows = rows.session.runner.partition_bytes // (8 * (len(dataset.features) + 4))
        block_rows = max(1, min(max_rows, max(_MIN_ROWS, rows.n_rows // _BLOCKS_PER_JOB)))
        windowed_rows = max(block_rows, min(max_rows, _MIN_WINDOWED_ROWS))
        points = rows.zip(keyed_times).map(Points.from_rows)
        is_large = {name: site.n_rows > block_rows for name, site in rows.group_by_site().items()}
        large = points.filter_partitions(is_large[part.site] for part in points.partitions)
        clocks, samples = await gather(
            keyed_times.collect(_describe_clock),
            large.collect(_sample_points, -(-block_rows // _SAMPLES_PER_BLOCK)),
        )
        found = iter(samples)
        samples = [next(found) if is_large[p.site] else np.zeros((0, 3)) for p in points.partitions]
        clock = Clock.from_clocks((clock for clock, _ in clocks), time)
        units = {unit for own_clock, unit in clocks if own_clock}
        if len(units) == 1 and (unit := units.pop()):
            clock = Clock(is_clock=True, zone=None, epoch_unit=unit)
            points = points.map(_scale_times, unit)
            samples = [sample * [1, unit, 1] for sample in samples]
        return cls(points, samples, clock, block_rows, windowed_rows)


@dataclass(frozen=True)
class Blocks:
    """Partitions of `Points` that are globally sorted within each site. Their ids are ranks.

    `sources` has the sorted partitions that may hold each block's rows. `max_length` is a lower
    bound on the longest series. If series are split, `ends` has each block's `_describe_ends`.
    `n_continued` blocks start inside a series.
    """

    points: Sites
    sources: list[list[Partition]]
    max_length: int
    ends: list[Any]
    n_continued: int = 0

    @classmethod
    async def from_sorted(cls, data: SortedPartitions, whole_series: bool) -> Self:
        samples = dict(zip(data.points.partitions, data.samples, strict=True))
        sites = list(data.points.group_by_site().values())
        rows = data.block_rows if whole_series else data.windowed_rows
        boundaries = [
            _choose_boundaries(np.vstack([samples[p] for p in site.partitions]), rows, whole_series)
            for site in sites
        ]
        found = await gather(*map(_locate_sources, sites, boundaries, strict=False))
        sources = [source for site in found for source in site]
        session, blocks, rank = data.points.session, [], 0
        for source in sources:
            size, site = sum(span.stop - span.start for span in source.values()), next(iter(source))
            messages = {part: (span.start, span.stop) for part, span in source.items()}
            task = shuffle_pieces(
                session, site.task.host, messages, slice_points, Points.join_sorted
            )
            blocks.append(Partition(site.site, task, range(rank, rank + size), object()))
            rank += size
        points = Sites(session, tuple(blocks))
        is_cut = any(np.isfinite(site[:, 1]).any() for site in boundaries)
        max_length = max(_bound_max_length([samples[p] for p in site.partitions]) for site in sites)
        ends = await points.collect(_describe_ends) if is_cut else []
        result = cls(points, [list(source) for source in sources], max_length, ends)
        return replace(result, n_continued=sum(map(result.is_continued, range(len(ends)))))

    def is_continued(self, index: int) -> bool:
        """Whether the block at `index` starts inside a series, according to `ends`."""
        blocks, ends = self.points.partitions, self.ends
        return (
            index > 0
            and blocks[index - 1].site == blocks[index].site
            and bool(ends[index - 1][1][0] == ends[index][0][0])
        )

    def add_margins(self, before: int, after: int) -> Sites:
        """Triples of `Points`: each block between the adjacent points of its end series."""
        blocks, ends = self.points.partitions, self.ends
        padded = []
        for index, block in enumerate(blocks):
            sides = []
            for overlap, direction in ((before, -1), (after, 1)):
                adjacent = (
                    _select_overlapping(blocks, ends, index, overlap, direction) if ends else []
                )
                self.points.session.record(
                    COORDINATOR, [p.site for p in adjacent], (overlap, direction)
                )
                host = block.task.host
                pieces = [
                    Task(host, CachePolicy.CACHED, _take_margin, (p.task,), (overlap, direction))
                    for p in adjacent
                ]
                sides.append(
                    Task(host, CachePolicy.INLINE, pack_values, tuple(pieces[::direction]))
                )
            task = Task(
                block.task.host, CachePolicy.INLINE, pack_values, (sides[0], block.task, sides[1])
            )
            padded.append(replace(block, task=task))
        return Sites(self.points.session, tuple(padded))

    def restore_row_order(self, scored: Sites, rows: Sites) -> Sites:
        """The blocks' `Scored`, by identity in the partitions of `rows`."""
        by_identity = self.points.zip(scored).map(_sort_by_id)
        blocks_by_origin: dict[tuple[str, object], list[Partition]] = {}
        for block, source in zip(by_identity.partitions, self.sources, strict=True):
            for part in source:
                blocks_by_origin.setdefault((part.site, part.origin), []).append(block)
        restored = []
        for part in rows.partitions:
            owners = blocks_by_origin.get((part.site, part.origin), [])
            messages = dict.fromkeys(owners, (part.ids.start, part.ids.stop))
            task = shuffle_pieces(
                rows.session, part.task.host, messages, _slice_by_id, Scored.join_sorted
            )
            restored.append(replace(part, task=task))
        return Sites(rows.session, tuple(restored))


def _choose_boundaries(samples: Floats, block_rows: int, whole_series: bool) -> Floats:
    """The key and time at which each block after the first starts. Short series stay whole."""
    keys, times, weights = samples[np.lexsort((samples[:, 1], samples[:, 0]))].T
    chosen = 1 + np.flatnonzero(np.diff((np.cumsum(weights) - weights) // block_rows))
    codes = np.unique(keys, return_inverse=True)[1]
    is_long = (np.bincount(codes, weights)[codes] > block_rows) & np.isfinite(times)
    times = np.where(is_long & (not whole_series), times, -np.inf)
    return np.unique(np.column_stack([keys, times])[chosen], axis=0)


def _bound_max_length(samples: list[Floats]) -> int:
    """A lower bound on the longest series: rows between two samples of a key have that key."""
    keys, _, weights = np.vstack([m[:-1][m[:-1, 0] == m[1:, 0]] for m in samples]).T
    return int(np.bincount(np.unique(keys, return_inverse=True)[1], weights).max(initial=0))


async def _locate_sources(site: Sites, boundaries: Floats) -> list[dict[Partition, slice]]:
    parts = site.partitions
    inner = (
        await site.collect(_find_boundary_indices, boundaries)
        if len(boundaries)
        else [[]] * len(parts)
    )
    edges = [[0, *indices, len(part.ids)] for part, indices in zip(parts, inner, strict=True)]
    sources = [
        {p: slice(e[i], e[i + 1]) for p, e in zip(parts, edges, strict=True) if e[i] < e[i + 1]}
        for i in range(len(boundaries) + 1)
    ]
    return [source for source in sources if source]


def _select_overlapping(
    blocks: Sequence[Partition], ends: list[Any], index: int, overlap: int, direction: int
) -> list[Partition]:
    """The blocks in `direction`, nearest first, with the next `overlap` values of each column."""
    own_end, facing_end = (0, 1) if direction < 0 else (1, 0)
    key, own_counts = ends[index][own_end]
    requested, adjacent, other = np.where(own_counts > 0, overlap, 0), [], index + direction
    while requested.max() > 0 and 0 <= other < len(blocks):
        other_key, counts = ends[other][facing_end]
        if other_key != key or blocks[other].site != blocks[index].site:
            break
        if counts[requested > 0].any():
            adjacent.append(blocks[other])
        requested, other = requested - counts, other + direction
    return adjacent


def _describe_clock(keyed_times: Stamps) -> tuple[Clock | None, int]:
    clock = keyed_times.clock
    return clock, find_epoch_unit(keyed_times.times) if clock and not clock.is_clock else 0


def _scale_times(points: Points, unit: int) -> Points:
    return replace(points, times=unit * points.times)


def _sample_points(points: Points, stride: int) -> Floats:
    indices = np.arange(0, len(points), stride)
    weights = np.minimum(stride, len(points) - indices)
    return np.column_stack([points.keys[indices], points.times[indices], weights])


def _find_boundary_indices(points: Points, boundaries: Floats) -> list[int]:
    spans = map(points.find_key, boundaries[:, 0])
    return [
        span.start + int(points.times[span].searchsorted(time))
        for span, time in zip(spans, boundaries[:, 1], strict=True)
    ]


def slice_points(points: Points, start: int, stop: int, is_moved: bool) -> Points:
    """With `is_moved` the slice is copied, since a view would keep its source in memory."""
    return points[np.arange(start, stop) if is_moved else slice(start, stop)]


def _describe_ends(points: Points) -> list[tuple[float, Ints]]:
    """The first and last key, each with its number of usable values in each column."""
    usable, keys = points.mask_usable().T, points.keys[[0, -1]]
    return [(k, np.array([np.count_nonzero(x[points.find_key(k)]) for x in usable])) for k in keys]


def _take_margin(points: Points, overlap: int, direction: int) -> Points:
    """The rows with the first (`direction` 1) or last `overlap` usable values of each column."""
    series = points[points.find_key(points.keys[0 if direction > 0 else -1])]
    outermost = series[slice(overlap) if direction > 0 else slice(-overlap, None)]
    if outermost.mask_usable().all():
        return outermost[np.arange(len(outermost))]
    indices = [np.flatnonzero(column)[::direction][:overlap] for column in series.mask_usable().T]
    return series[np.unique(np.concatenate(indices))]


def _sort_by_id(points: Points, scored: Scored) -> Scored:
    return Scored.join_sorted(Scored(points.ids, scored.scores))


def _slice_by_id(scored: Scored, start: int, stop: int, is_moved: bool) -> Scored:
    first, last = scored.ids.searchsorted([start, stop])
    return scored.take(np.arange(first, last) if is_moved else slice(first, last))
