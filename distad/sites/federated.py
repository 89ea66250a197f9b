"""One site's partitions as part of a federation's, so that the same fit code runs on them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from distad.backends.tasks import CachePolicy, Task
from distad.errors import require
from distad.io.rows import Rows
from distad.sites.driver import Partition
from distad.sites.placement import MIN_PINNED_ROWS
from distad.sites.sites import Sites
lazy from distad.federation.member import Member


def federate_partitions(own: Sites, member: Member, row_counts: Mapping[str, int]) -> Sites:
    """`own`, and for each other site a placeholder that has only its range of identities."""
    partitions, start = list[Partition](), 0
    for site, count in row_counts.items():
        if site == member.site:
            partitions += [
                replace(part, ids=range(start + part.ids.start, start + part.ids.stop))
                for part in own.partitions
            ]
        else:
            task = Task(site, CachePolicy.INLINE, _load_remote_partition)
            partitions.append(Partition(site, task, range(start, start + count), site))
        start += count
    session = replace(own.session, federation=member, own_session=own.session)
    return Sites(session, tuple(partitions))


def federate_rows(own: Sites, member: Member, row_counts: Mapping[str, int]) -> Sites:
    """As `federate_partitions`, for `Rows`, whose identities then count through all sites."""
    partitions = federate_partitions(own, member, row_counts)
    return partitions.view(_shift_identities, get_first_own_id(partitions))


def get_first_own_id(federated: Sites) -> int:
    return federated.select_own_partitions().partitions[0].ids.start


def require_enough_rows(member: Member, row_count: int, qualifier: str = "") -> None:
    require(
        row_count >= MIN_PINNED_ROWS or member.aggregator.allows_rows,
        f"site {member.site!r} has fewer than {MIN_PINNED_ROWS} rows{qualifier}, which totals "
        "could reveal. Every site can allow that with --allow-rows",
    )


def _shift_identities(rows: Rows, offset: int) -> Rows:
    return replace(rows, ids=rows.ids + offset)


def _load_remote_partition() -> NoReturn:
    raise AssertionError("the partition of another site of a federation cannot be computed here")
