"""Starting and joining Dask clusters."""

import asyncio
import logging
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, default_client
from distributed.core import Status

from distad.backends import processes
from distad.backends.cluster_file import ClusterFile, WorkerGroup
from distad.backends.launchers import (
    NO_DASHBOARD,
    Launch,
    default_to_loopback,
    import_launcher,
    launch_of,
)
from distad.backends.monitor import SITE_TIMEOUT, ClusterMonitor, require_synchronous
from distad.errors import InputError, SiteError, require

CONNECT_SECONDS = 10.0
_START_SECONDS = 50.0
_CLOSE_SECONDS = 1.5
_TLS_PRELOAD = "distad.tls"
_PRIVATE = {
    "distributed": {
        # Dask serves logs and exceptions over plain HTTP even with its dashboard off.
        "scheduler": {"http": {"routes": []}},
        # Sampling stacks every 10 ms takes a measurable share of short tasks.
        "worker": {"http": {"routes": []}, "profile": {"enabled": False}},
    }
}
# One client for each cluster object, by `id`. A client references its cluster, so ids are unique.
_cluster_clients: weakref.WeakValueDictionary[int, Client] = weakref.WeakValueDictionary()


def start_local_cluster(workers: int, **options: Any) -> AbstractContextManager[Client]:
    """Worker processes that share this machine's cores and listen on loopback only."""
    return start_cluster(ClusterFile(groups=(WorkerGroup(count=workers, options=options),)))


@contextmanager
def open_cluster(file: str | os.PathLike[str]) -> Iterator[Client]:
    """A client of the cluster in `file`, to pass as `client=` to several jobs.

    Parameters
    ----------
    file : path
        A cluster file. A cluster that it launches is shut down when the context exits.
    """
    cluster = ClusterFile.read(file)
    with join_cluster(cluster) if cluster.address else start_cluster(cluster) as client:
        timeout = cluster.site_timeout or SITE_TIMEOUT
        ClusterMonitor(client, timeout).await_start(cluster.sites, is_pinned=bool(cluster.sites))
        yield client


def join_cluster(cluster: ClusterFile) -> Client:
    with _override_config(cluster.settings):
        is_tls = str(cluster.address).startswith("tls://")
        security = _build_security("client") if is_tls else Security()
        try:
            return Client(
                cluster.address, set_as_default=False, timeout=CONNECT_SECONDS, security=security
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"no Dask scheduler answers at {cluster.address}: {error}") from error


def resolve_client(target: Any) -> Client | None:
    """The client for `client=`: a client, a cluster object, or None for Dask's default client."""
    if target is None:
        try:
            target = default_client()
        except ValueError:
            return None
    require_synchronous(target)
    if isinstance(target, Client):
        require(
            target.status not in ("closing", "closed"),
            "the Dask client is closed; pass an open one as client=",
        )
        return target
    kind = type(target).__name__
    require(
        getattr(target, "status", None) not in (Status.closing, Status.closed),
        f"the {kind} passed as client= is closed",
    )
    require(
        isinstance(getattr(target, "scheduler_address", None), str),
        f"client= takes a Dask Client, a cluster object or a scheduler's address, not {kind}",
    )
    client = _cluster_clients.get(id(target))
    if client is None or client.status != "running":
        client = Client(target, set_as_default=False, timeout=CONNECT_SECONDS)
        _cluster_clients[id(target)] = client
    return client


@contextmanager
def start_cluster(
    cluster: ClusterFile, failures: dict[str | None, str] | None = None
) -> Iterator[Client]:
    """Workers that do not start are an error, unless there are `failures` to note them in."""
    import_launcher(cluster.launcher)
    cluster = replace(cluster, settings=dask.config.merge(_PRIVATE, cluster.settings))
    if cluster.has_tls:
        _add_tls_preload(cluster.settings)
    with ExitStack() as stack:
        stack.enter_context(_override_config(cluster.settings))
        security = Security(require_encryption=False)
        if cluster.has_tls:
            stack.enter_context(dask.config.set({"distributed.comm.require-encryption": True}))
            security = _build_security("client", "scheduler")
        if cluster.launcher == "local":
            processes.prepare_workers()
            processes.require_main_guard()
            method = {"distributed.worker.multiprocessing-method": processes.START_METHOD}
            stack.enter_context(dask.config.set(method))
        parent = dask.config.get("temporary-directory", None)
        scratch = stack.enter_context(tempfile.TemporaryDirectory("", "distad-", parent, True))
        # Workers are started from the scheduler's thread, and inherit its signal mask.
        with processes.block_child_signals() if cluster.launcher == "local" else nullcontext():
            hub = stack.enter_context(_start_scheduler(cluster, security, scratch))
        crew = WorkerPool(hub.scheduler.contact_address or hub.scheduler.address)
        stack.callback(hub.sync, crew.close)
        launches = [
            (group.site, launch_of(cluster, group, security, scratch))
            for group in cluster.groups
            for _ in range(group.count)
        ]
        seconds = max(_START_SECONDS, cluster.site_timeout or 0)
        for site, cause in hub.sync(crew.start, launches, seconds):
            if failures is None:
                raise build_start_error(site, cause)
            failures[site] = cause
        yield stack.enter_context(Client(hub, set_as_default=False, security=security))


def build_start_error(site: str | None, cause: str) -> SiteError:
    return SiteError(f"the workers of {site or 'the cluster'} did not start: {cause}")


def _override_config(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    merged = dask.config.merge(dask.config.config, settings)
    return dask.config.set(
        {key: merged[dask.config.canonical_name(key, merged)] for key in settings}
    )


def _add_tls_preload(settings: dict[str, Any]) -> None:
    for key in ("distributed.nanny.preload", "distributed.worker.preload"):
        preloads = dask.config.get(key, None, settings) or dask.config.get(key) or []
        preloads = [preloads] if isinstance(preloads, str) else preloads
        dask.config.set({key: [*preloads, _TLS_PRELOAD]}, config=settings)


def _build_security(*roles: str) -> Security:
    import_module(_TLS_PRELOAD)
    try:
        security = Security(require_encryption=True)
        lacking = [role for role in roles if not security.get_listen_args(role)["ssl_context"]]
    except (OSError, ValueError) as error:
        raise InputError(f"the files in distributed.comm.tls cannot be used: {error}") from error
    if lacking:
        raise InputError(f"TLS needs distributed.comm.tls.ca-file and .{lacking[0]}.cert")
    return security


def _start_scheduler(cluster: ClusterFile, security: Security, scratch: str) -> SpecCluster:
    options = default_to_loopback(
        {"port": 0, "local_directory": scratch, **NO_DASHBOARD, **cluster.scheduler}
    )
    options |= {"security": security, "protocol": "tls" if security.require_encryption else "tcp"}
    if "://" in str(options.get("host")):
        raise InputError("distad.scheduler.host is a name or an IP address, with no protocol")
    try:
        return SpecCluster(
            scheduler={"cls": Scheduler, "options": options},
            security=security,
            silence_logs=logging.CRITICAL,
        )
    except RuntimeError as error:
        raise InputError(f"the scheduler did not start: {error.__cause__ or error}") from error


class WorkerPool:
    """The workers. `SpecCluster` would give up on all if one failed, and would retire them at the
    end, which hands their data to each other and waits for any that hangs.
    """

    def __init__(self, scheduler: str) -> None:
        self._scheduler = scheduler
        self._workers: list[Any] = []
        self._starts: dict[asyncio.Task[None], str | None] = {}

    async def start(
        self, launches: list[tuple[str | None, Launch]], seconds: float
    ) -> list[tuple[str | None, str]]:
        """The site of each worker that failed, and the cause."""
        for number, (site, launch) in enumerate(launches):
            name = f"{site or 'worker'}-{number}"
            self._starts[asyncio.create_task(self._start_one(launch, name))] = site
        _, late = await asyncio.wait(self._starts, timeout=seconds)
        return [
            (site, f"no answer in {seconds:g} s" if task in late else repr(task.exception()))
            for task, site in self._starts.items()
            if task in late or task.cancelled() or task.exception()
        ]

    async def _start_one(self, launch: Launch, name: str) -> None:
        self._workers.append(worker := launch(self._scheduler, name=name))
        await worker

    async def close(self) -> None:
        if self._starts:  # A job that is being submitted has no number to cancel it by yet.
            await asyncio.wait(self._starts, timeout=_CLOSE_SECONDS)
        for task in self._starts:
            task.cancel()
        closing = (
            worker.close(timeout=_CLOSE_SECONDS) if isinstance(worker, Nanny) else worker.close()
            for worker in self._workers
        )
        await asyncio.gather(*closing, return_exceptions=True)
