"""Blocks that hold whole segments, so that a segment's scores depend on its series alone."""

from itertools import pairwise

import numpy as np

from distad.pipeline.series.blocks import Blocks, SortedPartitions, slice_points
from distad.pipeline.series.points import Points
from distad.sites import Sites
from distad.sites.driver import Partition
from distad.sites.shuffle import shuffle_pieces


def list_segments(span: slice, length: int) -> list[slice]:
    """`span` in segments of `length` rows. The last one also takes the remainder."""
    starts = range(span.start, max(span.start + 1, span.stop - length + 1), length)
    return list(map(slice, starts, [*starts[1:], span.stop], strict=True))


async def create_segment_blocks(data: SortedPartitions, length: int) -> Blocks:
    """Blocks in which a series is cut only where one of its `list_segments` starts."""
    blocks = await Blocks.from_sorted(data, whole_series=False)
    if not blocks.n_continued:
        return blocks
    parts = blocks.points.partitions
    run_lengths = await blocks.points.collect(_count_end_rows)
    # Every start of a series that is next to a block's boundary.
    series_starts = {parts[-1].ids.stop}
    for index, (part, (first_count, last_count)) in enumerate(zip(parts, run_lengths, strict=True)):
        if not blocks.is_continued(index):
            series_starts.add(part.ids.start)
        if first_count < len(part.ids):
            series_starts |= {part.ids.start + first_count, part.ids.stop - last_count}
    starts, boundaries = np.array(sorted(series_starts)), {parts[-1].ids.stop}
    for part in parts:
        index = int(starts.searchsorted(part.ids.start, "right"))
        start, stop = starts[index - 1 : index + 1].tolist()
        last_segment = max((stop - start) // length - 1, 0)
        boundaries.add(start + length * min((part.ids.start - start) // length, last_segment))

    session, aligned, sources = blocks.points.session, [], []
    for start, stop in pairwise(sorted(boundaries)):
        owners = [i for i, p in enumerate(parts) if p.ids.start < stop and start < p.ids.stop]
        messages = {
            part: (max(start - part.ids.start, 0), min(stop, part.ids.stop) - part.ids.start)
            for part in (parts[index] for index in owners)
        }
        first = parts[owners[0]]
        step = shuffle_pieces(session, first.task.host, messages, slice_points, Points.join_sorted)
        aligned.append(Partition(first.site, step, range(start, stop), object()))
        sources.append(list(dict.fromkeys(p for index in owners for p in blocks.sources[index])))
    continued_count = len(boundaries - series_starts)
    return Blocks(Sites(session, tuple(aligned)), sources, blocks.max_length, [], continued_count)


def _count_end_rows(points: Points) -> tuple[int, int]:
    """The rows with the first key, and those with the last."""
    first, last = points.find_key(points.keys[0]), points.find_key(points.keys[-1])
    return first.stop - first.start, last.stop - last.start
