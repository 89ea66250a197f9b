"""The runner for sites whose state persists across rounds, as Dask actors on fixed workers."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from distributed import Future

from distad.backends.dask_runner import DaskRunner
from distad.backends.handles import Lineage, execute
from distad.backends.tasks import Task
from distad.backends.threads import ThreadRunner
from distad.errors import SiteLost


class DaskActorRunner(ThreadRunner):
    """Runs the tasks of each of `remote_sites` on one worker, and all others in this process.

    Dask neither spills nor moves an actor. Its state cannot be recomputed, so nothing is retried.
    """

    def __init__(self, runner: DaskRunner, remote_sites: Iterable[str]) -> None:
        super().__init__()
        self._runner, self._monitor, self._client = runner, runner.monitor, runner.client
        self.pinned_sites = runner.pinned_sites
        self._addresses: dict[str, str] = {}
        pool, site_counts = sorted(self._monitor.workers()), Counter[str]()
        for site in remote_sites:
            self._monitor.hosts[site] = is_pinned = site in self.pinned_sites
            workers = self._monitor.await_workers(site) if is_pinned else pool
            self._addresses[site] = min(workers, key=site_counts.__getitem__)
            site_counts[self._addresses[site]] += 1

    def refuses_rows(self, host: str) -> bool:
        return host in self._addresses and self._runner.refuses_rows(host)

    def create_actor(self, site: str, cls: type, *arguments: Any) -> Future:
        """Create `cls(*arguments)` at a remote `site`. It lives as long as the returned future."""
        future = self._submit_task(site, cls, *arguments, actor=True)
        self._gather_results([future])
        return future

    def run(self, tasks: Sequence[Task], report: Callable[[float], None]) -> list[Any]:
        futures = {}
        for task in tasks:
            if task.host in self._addresses:
                lineage = Lineage(task, (), False, self.refuses_rows(task.host))
                futures[task] = self._submit_task(task.host, execute, lineage)
        local_tasks = [task for task in tasks if task not in futures]
        values = dict(zip(local_tasks, super().run(local_tasks, report), strict=True))
        handles = self._gather_results(list(futures.values()))
        values.update((task, handle.load()) for task, handle in zip(futures, handles, strict=True))
        return [values[task] for task in tasks]

    def _submit_task(self, site: str, *arguments: Any, actor: bool = False) -> Future:
        self._monitor.require_open()
        key, workers = f"watch-{uuid.uuid4().hex}", [self._addresses[site]]
        return self._client.submit(*arguments, key=key, workers=workers, actor=actor)

    def _gather_results(self, futures: list[Future]) -> list[Any]:
        try:
            return self._monitor.wait(partial(self._client.gather, futures), self._require_workers)
        except BaseException as error:
            self._monitor.cancel_tasks(futures)
            if isinstance(error, CancelledError):
                self._require_workers()
            raise

    def _require_workers(self) -> None:
        workers = self._monitor.workers()
        if lost := tuple(site for site, x in self._addresses.items() if x not in workers):
            raise SiteLost(
                f"lost the worker of {', '.join(lost)}; start again to resume from the checkpoint",
                lost,
            )
