"""`Sites`: partitions that stay where they are, and the verbs that act on them."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from distad.arrays import Ints
from distad.backends.ledger import COORDINATOR
from distad.backends.tasks import CachePolicy, Task, estimate_size, get_given_value
from distad.coroutines import gather
from distad.errors import require
from distad.io.rows import Rows
from distad.kernels.parallel import split_range
from distad.serialization.codec import is_stateless_function
from distad.sites.driver import Partition, Request, Session, merge, run
from distad.sites.masked_sums import reduce_with_masks

_MAX_COPIES, _WORTH_SHARING_BYTES = 16, 16 << 10


@dataclass(frozen=True, eq=False)
class Sites:
    """Each verb calls `function(value of a partition, *arguments)` at the partition's site.

    Arguments go on the ledger, so a function may not be a closure. The partitions of zipped
    sites pass their values as separate arguments.
    """

    session: Session
    partitions: tuple[Partition, ...]
    zipped: tuple[Sites, ...] = ()

    @classmethod
    def holding(cls, rows: Rows, session: Session | None = None) -> Self:
        """One site at the coordinator, with these rows, numbered from zero."""
        session = session or Session()
        rows = replace(rows, ids=np.arange(len(rows)))
        max_rows = session.runner.partition_bytes // (8 * rows.values.shape[1])
        partitions = []
        for span in split_range(len(rows), max_rows):
            task = Task(COORDINATOR, CachePolicy.GIVEN, get_given_value, (), (rows.take(span),))
            partitions.append(Partition(COORDINATOR, task, range(span.start, span.stop), task))
        return cls(session, tuple(partitions))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(partition.site for partition in self.partitions))

    @property
    def n_rows(self) -> int:
        """The rows that these partitions were loaded with, before any filter."""
        return sum(len(partition.ids) for partition in self.partitions)

    def map(self, function: Callable[..., Any], *arguments: Any) -> Sites:
        """Derive partitions that stay at their sites, and are kept while memory allows."""
        return self._derive_partitions(CachePolicy.CACHED, function, arguments)

    def view(self, function: Callable[..., Any], *arguments: Any) -> Sites:
        """As `map`, for a function that is cheaper to repeat than its value is to keep."""
        return self._derive_partitions(CachePolicy.INLINE, function, arguments)

    def store(self, function: Callable[..., Any], *arguments: Any) -> Sites:
        """As `map`, for a costly value that holds no rows: it is spilled, never dropped."""
        return self._derive_partitions(CachePolicy.STORED, function, arguments)

    def broadcast_value(self, value: Any) -> Sites:
        """Send a value once, to wait beside each partition until it is zipped in."""
        self.session.record(COORDINATOR, self.names, value)
        tasks = {
            p.task.host: Task(p.task.host, CachePolicy.STORED, get_given_value, (), (value,))
            for p in self.partitions
        }
        return Sites(
            self.session, tuple(replace(p, task=tasks[p.task.host]) for p in self.partitions)
        )

    def scatter_values(self, values: Sequence[Any]) -> Sites:
        """As `broadcast_value`, with a value of its own for each partition."""
        partitions = []
        for part, value in zip(self.partitions, values, strict=True):
            self.session.record(COORDINATOR, [part.site], value)
            task = Task(part.task.host, CachePolicy.STORED, get_given_value, (), (value,))
            partitions.append(replace(part, task=task))
        return Sites(self.session, tuple(partitions))

    def create_site_partitions(self) -> Sites:
        """One empty partition at each site, for work on the site as a whole."""
        firsts = tuple(site.partitions[0] for site in self.group_by_site().values())
        return Sites(self.session, firsts).scatter_values([None] * len(firsts))

    async def reduce(
        self,
        function: Callable[..., Any] | None = None,
        *arguments: Any,
        finish: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Merge the summaries inside each site, send one a site, and merge those.

        `finish` turns the total into the answer. A lone site does that itself, and sends less.
        """
        summaries = self.view(function, *arguments) if function else self
        if self.session.federation is not None:
            total = await summaries._reduce_in_federation()
        elif len(self.names) == 1:
            return merge(await Request(self.session, summaries.partitions, True, finish))
        elif self._needs_masks():
            total = await reduce_with_masks(self.session, summaries.partitions)
        else:
            total = merge(await Request(self.session, summaries.partitions, True))
        return finish(total) if finish else total

    async def reduce_by_site(
        self,
        function: Callable[..., Any] | None = None,
        *arguments: Any,
        finish: Callable[[Any], Any] | None = None,
    ) -> dict[str, Any]:
        """`reduce` for each site separately, by site name."""
        sites = (self.view(function, *arguments) if function else self).group_by_site()
        replies = await gather(*(site.reduce(finish=finish) for site in sites.values()))
        return dict(zip(sites, replies, strict=True))

    def _needs_masks(self) -> bool:
        session, runner = self.session, self.session.runner
        return (
            session.masks_sums
            and runner.stores_at_sites
            and bool(self.partitions)
            and all(
                p.site == p.task.host and p.site in runner.pinned_sites for p in self.partitions
            )
            and (not session.allow_rows or any(map(runner.refuses_rows, self.names)))
        )

    async def _reduce_in_federation(self) -> Any:
        member = self.session.federation
        assert member is not None
        require(
            self.names == member.names,
            "this job needs a summary of only some sites, and under --federation only totals of "
            "all sites may cross",
        )
        task = next(part.task for part in self.partitions if part.site != member.site)
        aggregator = member.aggregator.enter_scope(task.function.__qualname__.lstrip("_"))
        return await aggregator.combine(await self.select_own_partitions().reduce())

    def select_own_partitions(self) -> Sites:
        """In a federation, this site's partitions, whose replies stay here. Otherwise all."""
        member, session = self.session.federation, self.session.own_session
        if member is None or session is None:
            return self
        return Sites(session, tuple(part for part in self.partitions if part.site == member.site))

    def collect(
        self, function: Callable[..., Any] | None = None, *arguments: Any
    ) -> Awaitable[list[Any]]:
        """One reply from each partition; with no function, the partition's own value."""
        sites = self.view(function, *arguments) if function else self
        return Request(self.session, sites.partitions)

    def delay(self) -> list[Any]:
        """Each partition's value as a Dask `Delayed`, which stays at its site."""
        tasks = [
            Task(p.task.host, CachePolicy.TASK, get_given_value, (p.task,)) for p in self.partitions
        ]
        return self.session.runner.delay(tasks)

    def zip(self, *others: Sites) -> Sites:
        """Pair each partition with the others' partitions that derive from the same rows."""
        return replace(self, zipped=others)

    def join(self, function: Callable[..., Any], others: Sequence[Sites], *arguments: Any) -> Sites:
        """`zip` and `view`, where each of the others has partners for only some partitions."""
        return self.zip(*others)._derive_partitions(
            CachePolicy.INLINE, function, arguments, all_paired=False
        )

    def numbered(self, lengths: Sequence[int]) -> Sites:
        """With identities that count from zero through partitions of these lengths."""
        parts = zip(self.partitions, pairwise(accumulate(lengths, initial=0)), strict=True)
        return Sites(self.session, tuple(replace(p, ids=range(*span)) for p, span in parts))

    def derives_from_same_rows(self, other: Sites) -> bool:
        """Whether each of these partitions has a partner in `other`, as `zip` needs."""
        partners = {(part.site, part.origin) for part in other.partitions}
        return all((part.site, part.origin) in partners for part in self.partitions)

    def filter_partitions(self, requested: Iterable[object]) -> Sites:
        """The partitions for which `requested` is true."""
        chosen = [part for part, keep in zip(self.partitions, requested, strict=True) if keep]
        return replace(self, partitions=tuple(chosen))

    def address(
        self, function: Callable[..., Any], messages: Sequence[Any], *arguments: Any
    ) -> Sites:
        """As `view`, with each partition's own message as the first argument."""
        for partition, message in zip(self.partitions, messages, strict=True):
            self.session.record(COORDINATOR, [partition.site], message)
        return self._derive_partitions(
            CachePolicy.INLINE, function, arguments, [(message,) for message in messages]
        )

    def pick(self, function: Callable[..., Any], ids: Ints, *arguments: Any) -> Sites:
        """Address the partitions that own some of the ascending `ids`, each with its share."""
        edges = np.searchsorted(ids, [(p.ids.start, p.ids.stop) for p in self.partitions])
        shares = [ids[start:stop] for start, stop in edges]
        owners = self.filter_partitions(map(len, shares))
        return owners.address(function, [share for share in shares if len(share)], *arguments)

    def sample(self, size: int, seed: int = 0, run: int = 1) -> Sites:
        """`size` of the `Rows`, drawn by identity, so that the split does not matter.

        Drawn in a `run` of neighbours, rows are seldom alone at a site, where a sum would be a row.
        """
        if size >= self.n_rows:
            return self
        return self.gathered(_draw_rows, *self._draw_of(size, seed, run))

    def sample_in_place(self, size: int, seed: int = 0) -> Sites:
        """As `sample`, in the partitions that the rows are in."""
        return self if size >= self.n_rows else self.map(_draw_rows, *self._draw_of(size, seed, 1))

    def _draw_of(self, size: int, seed: int, run: int) -> tuple[int, ...]:
        return self.partitions[0].ids.start, self.n_rows, size, seed, run

    def gathered(self, function: Callable[..., Rows], *arguments: Any) -> Sites:
        """As `map`, for a few of the rows. Each site joins them, so a round costs it one task."""
        joined: list[Partition] = []
        for site in self.map(function, *arguments).group_by_site().values():
            first, last = site.partitions[0], site.partitions[-1]
            mode = self.session.runner.get_gather_policy(first.task.host)
            if first is last or mode is None:
                joined.extend(site.partitions)
                continue
            pieces = tuple(replace(part.task, mode=mode) for part in site.partitions)
            task = Task(first.task.host, CachePolicy.CACHED, _join_rows, pieces)
            joined.append(Partition(first.site, task, range(first.ids.start, last.ids.stop), task))
        return Sites(self.session, tuple(joined))

    def group_by_site(self) -> dict[str, Sites]:
        """Every site on its own."""
        groups: dict[str, list[Partition]] = {name: [] for name in self.names}
        for partition in self.partitions:
            groups[partition.site].append(partition)
        return {name: Sites(self.session, tuple(group)) for name, group in groups.items()}

    async def run_per_site[Value](
        self, job: Callable[..., Awaitable[Value]], *arguments: Any
    ) -> Value:
        """`job(self, *arguments)` for one site. A single partition runs the whole job itself."""
        if len(self.partitions) > 1:
            return await job(self, *arguments)
        ids = self.partitions[0].ids
        (result,) = await self.collect(_run_inside, ids.start, ids.stop, job, *arguments)
        return result

    async def map_per_site(self, job: Callable[..., Awaitable[Sites]], *arguments: Any) -> Sites:
        """`run_per_site` at every site, for a job that derives partitions."""

        async def derive(site: Sites) -> Sites:
            if len(site.partitions) > 1:
                return await job(site, *arguments)
            ids = site.partitions[0].ids
            return site.map(_run_inside, ids.start, ids.stop, _get_only_value, job, *arguments)

        derived = await gather(*map(derive, self.group_by_site().values()))
        return Sites(self.session, tuple(part for site in derived for part in site.partitions))

    def _derive_partitions(
        self,
        mode: CachePolicy,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        messages: Sequence[tuple[Any, ...]] | None = None,
        all_paired: bool = True,
    ) -> Sites:
        if not is_stateless_function(function):
            raise TypeError(f"{function!r} carries data that the ledger cannot see")
        if arguments:
            self.session.record(COORDINATOR, self.names, arguments)
        partners = [{(p.site, p.origin): p.task for p in other.partitions} for other in self.zipped]
        derived, shared = [], self._share_arguments(function, arguments)
        for part, message in zip(
            self.partitions, messages or [()] * len(self.partitions), strict=True
        ):
            key = part.site, part.origin
            inputs = (part.task, *(tasks[key] for tasks in partners if all_paired or key in tasks))
            task = Task(part.task.host, mode, function, inputs, (*message, *arguments))
            if task.host in shared:
                task = Task(
                    task.host, mode, _call_with_shared, (shared[task.host], *inputs), message
                )
            derived.append(Partition(part.site, task, part.ids, part.origin))
        return Sites(self.session, tuple(derived))

    def _share_arguments(
        self, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> dict[str, Task]:
        """Large arguments go once to each host of many partitions, and not with every task."""
        if len(self.partitions) <= _MAX_COPIES or estimate_size(arguments) < _WORTH_SHARING_BYTES:
            return {}
        hosts = Counter(part.task.host for part in self.partitions)
        return {
            host: Task(host, CachePolicy.STORED, get_given_value, (), ((function, arguments),))
            for host, count in hosts.items()
            if count > _MAX_COPIES
        }


@lru_cache(maxsize=8)
def _draw_positions(population: int, size: int, seed: int, run: int) -> Ints:
    runs = np.random.default_rng(seed).choice(population // run, size // run, replace=False)
    return (run * np.sort(runs)[:, None] + np.arange(run)).ravel()


def _draw_rows(rows: Rows, first_id: int, population: int, size: int, seed: int, run: int) -> Rows:
    return rows.select(first_id + _draw_positions(population, size, seed, run))


def _join_rows(*pieces: Rows) -> Rows:
    return Rows.join(pieces)


def _call_with_shared(shared: tuple[Callable[..., Any], tuple[Any, ...]], *values: Any) -> Any:
    function, arguments = shared
    return function(*values, *arguments)


def _run_inside(
    value: Any, start: int, stop: int, job: Callable[..., Awaitable[Any]], *arguments: Any
) -> Any:
    task = Task(COORDINATOR, CachePolicy.GIVEN, get_given_value, (), (value,))
    site = Sites(Session(), (Partition(COORDINATOR, task, range(start, stop), task),))
    return run(job(site, *arguments))


async def _get_only_value(
    site: Sites, job: Callable[..., Awaitable[Sites]], *arguments: Any
) -> Any:
    (value,) = await (await job(site, *arguments)).collect()
    return value
