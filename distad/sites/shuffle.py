"""Moving values between the partitions of one site, or to the coordinator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from distad.backends.ledger import COORDINATOR
from distad.backends.tasks import CachePolicy, Task, get_given_value
from distad.sites.driver import Partition, Session
from distad.sites.sites import Sites

# With more sources than this, each piece is cut where its source lies.
_MAX_WHOLE_SOURCES = 3


def shuffle_pieces(
    session: Session,
    host: str,
    messages: Mapping[Partition, tuple[Any, ...]],
    cut: Callable[..., Any],
    join: Callable[..., Any],
    *,
    always_join: bool = False,
) -> Task:
    """The step `join(*pieces)` of some partitions of one site.

    A single piece is returned as it is, unless `always_join` is set.
    A piece is `cut(value, *message, is_moved)`. One that is moved must not be a view of `value`.
    """
    is_moved = len(messages) > _MAX_WHOLE_SOURCES
    mode, pieces = CachePolicy.TASK if is_moved else CachePolicy.INLINE, []
    for source, message in messages.items():
        session.record(COORDINATOR, [source.site], message)
        pieces.append(Task(source.task.host, mode, cut, (source.task,), (*message, is_moved)))
    if len(pieces) == 1 and not always_join:
        return pieces[0]
    return Task(host, CachePolicy.CACHED, join, tuple(pieces))


def join_by_site(data: Sites, join: Callable[..., Any]) -> Sites:
    """One partition at each site: `join(*values)`, unless it has only one already."""
    joined = []
    for site in data.group_by_site().values():
        first, *others = site.partitions
        task = Task(
            first.task.host, CachePolicy.CACHED, join, tuple(p.task for p in site.partitions)
        )
        ids = range(first.ids.start, first.ids.start + site.n_rows)
        joined.append(
            Partition(first.site, task, ids, ("joined", first.origin)) if others else first
        )
    return Sites(data.session, tuple(joined))


def map_with_site_value(data: Sites, per_site: Sites, function: Callable[[Any, Any], Any]) -> Sites:
    """`function(value of a partition, value of its site's one partition in per_site)`."""
    tasks = {partition.site: partition.task for partition in per_site.partitions}
    derived = (
        replace(p, task=Task(p.task.host, CachePolicy.CACHED, function, (p.task, tasks[p.site])))
        for p in data.partitions
    )
    return Sites(data.session, tuple(derived))


def hold_values(values: Sequence[Any], session: Session | None = None) -> Sites:
    """A partition for each value, at the coordinator, where nothing crosses."""
    partitions, start = [], 0
    for value in values:
        task = Task(COORDINATOR, CachePolicy.GIVEN, get_given_value, (), (value,))
        partitions.append(Partition(COORDINATOR, task, range(start, start + len(value)), task))
        start += len(value)
    return Sites(session or Session(), tuple(partitions))
