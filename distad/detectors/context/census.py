"""The number of rows that each partition has in each segment."""

import numpy as np

from distad.aggregation.search import count_frequent_keys
from distad.arrays import Ints, locate
from distad.detectors.context.segments import Grouped
from distad.sites import Sites
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.counts import ArraySum

# For each partition, its segments' keys and their counts: of all rows, and of the complete ones.
Census = list[tuple[Ints, ArraySum]]

_KEY_BITS = 62
_NO_ROWS = np.zeros(0, np.int64), ArraySum(np.zeros((2, 0), np.int64))


async def take_census(grouped: Sites) -> tuple[Census, Ints]:
    """The census, and the two counts of the rows in the segments that it does not list.

    In a federation it lists the segments of five rows or more, and the first partition of another
    site has the rows of all other sites.
    """
    census, member = await collect_own_census(grouped), grouped.session.federation
    if member is None:
        return census, np.zeros(2, np.int64)
    aggregator = member.aggregator.enter_scope("segments")
    own_keys = np.concatenate([keys for keys, _ in census])
    own_counts = np.hstack([counts.value for _, counts in census]).astype(np.int64)
    keys, *_ = await count_frequent_keys(
        aggregator, "rows", own_keys, own_counts[0], _KEY_BITS, MIN_PINNED_ROWS
    )
    listed = np.array([count_by_partition(census, keys, line) for line in range(2)])
    own = listed.sum(axis=2)
    unlisted = own_counts.sum(axis=1) - own.sum(axis=1)
    totals = await aggregator.add("all and complete rows", np.column_stack([own, unlisted]))
    other = next(i for i, part in enumerate(grouped.partitions) if part.site != member.site)
    listed[..., other] = totals[:, :-1] - own
    return [(keys, ArraySum(counts)) for counts in np.moveaxis(listed, 2, 0)], totals[:, -1]


async def collect_own_census(grouped: Sites) -> Census:
    """In a federation, the partitions of other sites count as empty."""
    own = grouped.select_own_partitions()
    replies = dict(zip(own.partitions, await own.collect(Grouped.count_by_segment), strict=True))
    return [replies.get(partition, _NO_ROWS) for partition in grouped.partitions]


async def disclose_census(grouped: Sites, census: Census, keys: Ints) -> Census:
    """With each site's own row counts in the segments `keys`, from which row identities follow."""
    member = grouped.session.federation
    if member is None:
        return census
    sites = [partition.site for partition in grouped.partitions]
    own = count_by_partition(census, keys)[:, [site == member.site for site in sites]].sum(axis=1)
    replies = await member.aggregator.disclose("rows in each large segment", own.tolist())
    counts = {site: np.array([r], np.int64) for site, r in zip(member.names, replies, strict=True)}
    return [
        entry if site == member.site else (keys, ArraySum(counts[site]))
        for site, entry in zip(sites, census, strict=True)
    ]


def count_by_partition(census: Census, keys: Ints, line: int = 0) -> Ints:
    """(keys, partitions): all rows, or with `line` 1 the complete ones."""
    counts = np.zeros((len(keys), len(census)), np.int64)
    for partition, (held, total) in enumerate(census):
        which, indices = locate(keys, held)
        counts[which, partition] = total.value[line, indices]
    return counts
