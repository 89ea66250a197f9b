"""Confines a pinned site's values to that site's workers.

Dask's restrictions select where a task runs, not where its result is stored: retirement,
`rebalance` and `replicate` copy results to any worker. Every copy is a `get_data` request to the
worker that holds the value, so that worker filters its response. A value leaves its site only for
the client, or for a worker that the scheduler has chosen to run a task that depends on it.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from types import MethodType
from typing import Any

import dask
from dask.typing import Key
from distributed import Client, Scheduler, SchedulerPlugin, Worker, WorkerPlugin
from distributed.comm import Comm
from distributed.protocol import to_serialize
from distributed.scheduler import TaskState, WorkerState

from distad.backends.handles import Handle
from distad.backends.monitor import SITE_RESOURCE

_SITE_ANNOTATION = "distad_site"


async def register_transfer_guard(client: Client, *, replace: bool) -> None:
    """Guard all current and future workers. `replace` repeats an incomplete registration."""
    await client.register_plugin(_TransferPolicy())
    await client.register_plugin(_TransferFilter(idempotent=not replace))


def confine_graph(site: str | None) -> AbstractContextManager[None]:
    """Confine to `site` the results, which are not handles, of graphs submitted in this context."""
    annotations: dict[str, Any] = {_SITE_ANNOTATION: site}
    return dask.annotate(**annotations)


class _TransferPolicy(SchedulerPlugin):
    name = "distad-transfer-policy"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        scheduler.handlers["distad_review_transfer"] = MethodType(_authorise_transfer, scheduler)


def _authorise_transfer(
    scheduler: Scheduler, recipient: str, keys: list[Key], handle_sites: list[str | None]
) -> list[bool]:
    """Whether each of `keys` may be sent to the worker at the address `recipient`."""
    worker = scheduler.workers.get(recipient)
    decisions = []
    for key, handle_site in zip(keys, handle_sites, strict=True):
        task = scheduler.tasks.get(key)
        if worker is None or task is None:
            decisions.append(False)
            continue
        site = handle_site or _get_annotated_site(task)
        is_allowed = site is None or _is_entitled(worker, task, site)
        if site and not is_allowed and not handle_site:
            _replicate_within_site(scheduler, task, site)
        decisions.append(is_allowed)
    return decisions


def _get_annotated_site(task: TaskState) -> str | None:
    """None for a key that a client holds a future of: that is the user's own persisted data."""
    return None if task.who_wants else (task.annotations or {}).get(_SITE_ANNOTATION)


def _is_entitled(worker: WorkerState, task: TaskState, site: str) -> bool:
    return SITE_RESOURCE + site in worker.resources or any(
        dependent.processing_on is worker for dependent in task.dependents
    )


def _replicate_within_site(scheduler: Scheduler, task: TaskState, site: str) -> None:
    """A retiring worker waits for a second replica of `task`, which was refused to another site."""
    if task.who_has and not task.who_has & scheduler.running:
        peers = (peer for peer in scheduler.running if SITE_RESOURCE + site in peer.resources)
        if peer := min(peers, key=lambda peer: peer.nbytes, default=None):
            scheduler.request_acquire_replicas(peer.address, [task.key], stimulus_id="distad")


class _TransferFilter(WorkerPlugin):
    name = "distad-transfer-filter"

    def __init__(self, idempotent: bool) -> None:
        self.idempotent = idempotent

    def setup(self, worker: Worker) -> None:
        async def get_data(
            comm: Comm, keys: Collection[Key], who: str | None = None, **options: Any
        ) -> Any:
            # `who` is None when the client gathers results, directly or through the scheduler.
            channel: Any = comm if who is None else _FilteredComm(comm, worker, who)
            return await worker.get_data(channel, keys, who, **options)

        worker.handlers["get_data"] = get_data
        # A worker that has already served data would keep calling the unfiltered handler.
        worker._get_handler_cache.pop("get_data", None)


class _FilteredComm:
    """A connection to the worker at `recipient` that drops refused values from a response."""

    def __init__(self, comm: Comm, worker: Worker, recipient: str) -> None:
        self._comm = comm
        self._review: Callable[..., Any] = partial(
            worker.scheduler.distad_review_transfer, recipient=recipient
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, response: dict[str, Any], **options: Any) -> int:
        values = {key: wrapper.data for key, wrapper in response["data"].items()}
        sites = [value.site if isinstance(value, Handle) else None for value in values.values()]
        decisions = await self._review(keys=list(values), handle_sites=sites)
        data = {}
        for (key, value), is_allowed in zip(values.items(), decisions, strict=True):
            if is_allowed:
                data[key] = response["data"][key]
            elif isinstance(value, Handle):
                # Retirement and `replicate` do not finish until the recipient holds something.
                data[key] = to_serialize(Handle.create_tombstone())
        return await self._comm.write({**response, "data": data}, **options)
