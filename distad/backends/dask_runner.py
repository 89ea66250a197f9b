"""The runner for a Dask cluster."""

import uuid
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from typing import Any

from dask.delayed import Delayed, delayed
from distributed import Future, KilledWorker

from distad.backends.guard import NO_ROWS_RESOURCE, check_egress
from distad.backends.handles import Handle, Lineage, ValueWithheld, execute
from distad.backends.ledger import COORDINATOR
from distad.backends.monitor import (
    SITE_RESOURCE,
    ClusterMonitor,
    Workers,
    group_workers_by_site,
    list_sites,
)
from distad.backends.tasks import CachePolicy, Task, find_frontier, get_given_value
from distad.backends.threads import PARTITION_BYTES
from distad.backends.transfer_guard import confine_graph, register_transfer_guard
from distad.errors import SiteError

# A resource also caps concurrency, so a task asks for a sliver. Powers of two add up exactly.
_RESOURCE_SHARE = 2.0**-10
_ATTEMPTS = 4  # As many as Dask gives a task whose worker dies.


class DaskRunner:
    """`workers` is the non-empty snapshot that determines which sites are pinned."""

    stores_at_sites = True

    def __init__(
        self, monitor: ClusterMonitor, workers: Workers, partition_bytes: int | None = None
    ) -> None:
        self.monitor = monitor
        self.client = monitor.client
        self._kept: weakref.WeakKeyDictionary[Task, Future] = weakref.WeakKeyDictionary()
        self._from_memory: weakref.WeakSet[Task] = weakref.WeakSet()
        self.pinned_sites = frozenset(group_workers_by_site(workers))
        self._needs_transfer_guard = bool(self.pinned_sites)
        refusing = {a: w for a, w in workers.items() if NO_ROWS_RESOURCE in w["resources"]}
        self._refusing = set(group_workers_by_site(refusing))
        self._pool_refuses = bool(refusing) and not self.pinned_sites
        shares = [w["memory_limit"] // w["nthreads"] for w in workers.values() if w["memory_limit"]]
        self.partition_bytes = partition_bytes or min(
            [PARTITION_BYTES, *(share // 32 for share in shares)]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a model whose rows stay on a Dask cluster cannot be pickled")

    def refuses_rows(self, host: str) -> bool:
        return host in self._refusing or (self._pool_refuses and host != COORDINATOR)

    def get_gather_policy(self, host: str) -> CachePolicy | None:
        return None if self.refuses_rows(host) and not self._is_pinned(host) else CachePolicy.TASK

    def prepare_hosts(self, hosts: Iterable[str]) -> None:
        """Monitor `hosts`, and install the transfer guard before any value reaches them."""
        self.monitor.hosts.update((host, self._is_pinned(host)) for host in hosts)
        attempt = 0
        while self._needs_transfer_guard:
            try:
                self.monitor.wait(
                    partial(register_transfer_guard, self.client, replace=attempt > 0)
                )
                self._needs_transfer_guard = False
            except OSError as error:  # A worker died during the broadcast.
                attempt += 1
                if attempt == _ATTEMPTS:
                    raise SiteError("a worker did not accept distad's Dask plugin") from error

    def run(self, tasks: Sequence[Task], report: Callable[[float], None]) -> list[Any]:
        for _ in range(_ATTEMPTS):
            try:
                return self._run_once(tasks, report)
            except (CancelledError, ValueWithheld) as error:
                # Dask recomputes neither a lost table from memory nor a tombstone's value.
                self._kept.clear()
                cause = error
        raise SiteError(f"the cluster lost this job's data {_ATTEMPTS} times") from cause

    def delay(self, tasks: Sequence[Task]) -> list[Any]:
        leaving = [Task(task.host, CachePolicy.STORED, _export_value, (task,)) for task in tasks]
        if self.pinned_sites:  # Only `run` recovers from a tombstone among the inputs.
            self.run(
                [Task(s.host, CachePolicy.TASK, _discard_value, (s,)) for s in leaving],
                _discard_value,
            )
        return [delayed(Handle.load, pure=False)(future) for future in self._submit_all(leaving)]

    def _run_once(self, tasks: Sequence[Task], report: Callable[[float], None]) -> list[Any]:
        futures = self._submit_all(tasks)

        def report_progress() -> None:
            report((1 + sum(future.done() for future in futures)) / (1 + len(futures)))

        try:
            handles = self.monitor.wait(partial(self.client.gather, futures), report_progress)
        except BaseException as error:
            self.monitor.cancel_tasks(futures)
            if isinstance(error, KilledWorker):
                raise _build_killed_error(error) from error
            raise
        return [handle.load() for handle in handles]

    def _submit_all(self, tasks: Sequence[Task]) -> list[Future]:
        """Earlier tasks get higher priority, so that a load is used before it can be spilled."""
        self.monitor.require_open()
        graph = self._sort_topologically(tasks)
        self.prepare_hosts(task.host for task in graph)
        self._scatter_inputs([task for task in graph if task.mode is CachePolicy.GIVEN])
        futures = ChainMap[Task, Future]({}, self._kept)
        for position, (task, sources) in enumerate(graph.items()):
            if task.mode is not CachePolicy.GIVEN:
                inputs = {source: futures[source] for source in sources}
                futures[task] = self._submit_task(task, inputs, priority=-position)
                if task.mode is not CachePolicy.TASK:
                    self._kept[task] = futures[task]
        return [futures[task] for task in tasks]

    def _sort_topologically(self, tasks: Sequence[Task]) -> dict[Task, list[Task]]:
        """Each task that Dask does not hold yet, after the tasks that it depends on."""
        graph: dict[Task, list[Task]] = {}
        pending = list(reversed(tasks))
        while pending:
            task = pending[-1]
            if task not in graph and task not in self._kept:
                sources = find_frontier(task, _is_scheduled)
                if missing := [s for s in sources if s not in graph and s not in self._kept]:
                    pending.extend(reversed(missing))
                    continue
                graph[task] = sources
            pending.pop()
        return graph

    def _submit_task(self, task: Task, inputs: dict[Task, Future], priority: int) -> Future:
        # A recipe that starts from a table in memory would hold that whole table.
        if any(source in self._from_memory for source in inputs):
            self._from_memory.add(task)
        slots = {source: Task(source.host, source.mode, get_given_value) for source in inputs}
        lineage = Lineage(
            _detach_task(task, dict(slots)),
            tuple(slots.values()),
            repeatable=task not in self._from_memory,
            guarded=self.refuses_rows(task.host),
            exported=task.function is _export_value,
        )
        return self.client.submit(
            execute,
            lineage,
            *inputs.values(),
            key=f"{task.function.__name__.strip('_')}-{uuid.uuid4().hex}",
            resources=self._get_resources(task.host),
            priority=priority,
            fifo_timeout="1h",
        )

    def _is_pinned(self, host: str) -> bool:
        return bool(self.pinned_sites) and host != COORDINATOR

    def _get_resources(self, host: str) -> dict[str, float] | None:
        return {SITE_RESOURCE + host: _RESOURCE_SHARE} if self._is_pinned(host) else None

    def _scatter_inputs(self, tasks: list[Task]) -> None:
        """Put the user's tables at their sites, with one call for each site."""
        self._from_memory.update(tasks)
        groups: dict[tuple[str, bool], list[Task]] = {}
        for task in tasks:
            host = task.host if self._is_pinned(task.host) else COORDINATOR
            groups.setdefault((host, isinstance(task.arguments[0], Delayed)), []).append(task)
        for (host, is_lazy), group in groups.items():
            values = [task.arguments[0] for task in group]
            site = host if self._is_pinned(host) else None
            if is_lazy:
                handles = [delayed(Handle, pure=False)(value, site) for value in values]
                with confine_graph(site):
                    futures = self.client.compute(handles, resources=self._get_resources(host))
            else:
                futures = self._scatter_to_site(values, site)
            self._kept.update(zip(group, futures, strict=True))

    def _scatter_to_site(self, values: list[Any], site: str | None) -> list[Future]:
        workers = self.monitor.await_workers(site)
        handles = [Handle(value, site) for value in values]
        try:
            return self.monitor.wait(partial(self.client.scatter, handles, workers, hash=False))
        except (OSError, KeyError) as error:  # KeyError: the scheduler has removed a worker.
            raise CancelledError("a worker was lost while it received a table") from error


def _export_value(value: Any) -> Any:
    return check_egress(value)


def _discard_value(value: Any) -> None:
    pass


def _build_killed_error(error: KilledWorker) -> SiteError:
    location = "".join(f" at {site}" for site in list_sites(error.last_worker.resources))
    return SiteError(f"a task killed each worker that ran it{location}; they may need more memory")


def _is_scheduled(task: Task) -> bool:
    return task.mode is not CachePolicy.INLINE


def _detach_task(task: Task, copies: dict[Task, Task]) -> Task:
    """A copy of `task` in which each scheduled input is replaced by its slot."""
    if task not in copies:
        copies[task] = replace(task, inputs=tuple(_detach_task(s, copies) for s in task.inputs))
    return copies[task]
