"""Waiting on a Dask cluster, which by itself would wait for ever for a lost or hung site."""

import asyncio
import concurrent.futures
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, Future, Worker

from distad.backends.ledger import COORDINATOR
from distad.errors import InputError, SiteError, SiteLost, require
from distad.io.columns import abridge

SITE_RESOURCE = "site:"
SITE_TIMEOUT = 60.0
_POLL_SECONDS = 0.25
_CLEARING_UP_SECONDS = 6.0
_CALL_OFF_SECONDS = 2.0
_EFFORT = "distad-effort"
# Below this share of a core, a worker's tasks are idle. Dask's profiler always uses a little.
_IDLE_SHARE = 0.02

Workers = dict[str, dict[str, Any]]


class ClusterMonitor:
    """`hosts` are the sites that the job needs, each with whether it has workers of its own."""

    def __init__(self, client: Client, timeout: float) -> None:
        self.client = client
        self.timeout = timeout
        self.hosts: dict[str, bool] = {}
        # For each sign of life: when it last rose, and to what.
        self._signs: dict[tuple[str, str], tuple[float, float]] = {}

    def require_open(self) -> None:
        if self.client.status in ("closing", "closed") and self.client.cluster is not None:
            raise SiteError(
                "the cluster has closed; to go on using a result, start the cluster with "
                "`with distad.open_cluster(FILE) as client` and pass client="
            )
        require_synchronous(self.client)
        if self.client.status != "running":
            raise SiteError("the connection to the Dask scheduler is lost")

    def workers(self) -> Workers:
        self.require_open()
        try:
            asking = self._start_coroutine(lambda: self.client.scheduler.identity(n_workers=-1))
            return asking.result(max(_compute_wait_time(self.timeout), _CALL_OFF_SECONDS))[
                "workers"
            ]
        except (OSError, AttributeError) as error:  # A client that disconnects drops its scheduler.
            raise SiteError("the Dask scheduler does not answer") from error

    def wait(
        self, call: Callable[[], Awaitable[Any]], tell: Callable[[], None] | None = None
    ) -> Any:
        """The result of one of the client's methods, unless a site is lost first."""
        pending = self._start_coroutine(call)
        while not concurrent.futures.wait([pending], _POLL_SECONDS).done:
            if tell:
                tell()
            self._inspect_workers(self.workers())
        self._signs.clear()
        return pending.result()

    def await_start(
        self, sites: set[str], seconds: float | None = None, is_pinned: bool = False
    ) -> Workers:
        """The workers, once `sites` have one each or `seconds` (by default the timeout) are over.

        Where no worker is pinned, any one will do. A cluster without workers may be scaling up
        from zero, so its first worker always has the full timeout.
        """
        deadline = time.monotonic() + _compute_wait_time(self.timeout)
        if not (workers := self.workers()):
            with self._request_worker():
                while not (workers := self.workers()):
                    if time.monotonic() > deadline:
                        waiting = f" for {abridge(sorted(sites))}" if sites else ""
                        raise InputError(
                            f"the cluster has had no worker{waiting} in {self.timeout:g} s; "
                            "if it needs longer to start one, raise --site-timeout"
                        )
                    time.sleep(_POLL_SECONDS)
        if seconds is not None:
            deadline = time.monotonic() + _compute_wait_time(seconds)
        while time.monotonic() < deadline:
            staffed = group_workers_by_site(workers)
            if sites <= staffed.keys() or not (staffed or is_pinned):
                break
            time.sleep(_POLL_SECONDS)
            workers = self.workers() or workers
        return workers

    def await_workers(self, site: str | None) -> list[str]:
        """The addresses of the running workers of `site`, or of the cluster if it is None."""

        def find_addresses() -> list[str]:
            self._inspect_workers(workers := self.workers())
            running = _select_running(workers)
            return list(running) if site is None else group_workers_by_site(running).get(site, [])

        if not (addresses := find_addresses()):
            with self._request_worker():
                while not (addresses := find_addresses()):
                    time.sleep(_POLL_SECONDS)
        return addresses

    @contextmanager
    def _request_worker(self) -> Iterator[None]:
        """Hold a trivial task, because an adaptive cluster scales up only for pending tasks."""
        future = self.client.submit(int, key=f"request-worker-{uuid.uuid4().hex}")
        try:
            yield
        finally:
            future.release()

    def cancel_tasks(self, futures: list[Future]) -> None:
        """Let running tasks end, or one could write a file after the job has cleared up."""

        async def cancel() -> None:
            await self.client.cancel(futures)
            await self.client.run(_wait_until_idle, on_error="ignore")

        with suppress(Exception):
            pending = self._start_coroutine(cancel)
            concurrent.futures.wait([pending], min(_CALL_OFF_SECONDS, self.timeout / 20))
            pending.cancel()

    def _start_coroutine(
        self, call: Callable[[], Awaitable[Any]]
    ) -> concurrent.futures.Future[Any]:
        async def run_on_loop() -> Any:  # There, the client's methods do not block.
            return await call()

        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(run_on_loop(), loop.asyncio_loop)

    def _inspect_workers(self, workers: Workers) -> None:
        running = _select_running(workers)
        staffed, now = group_workers_by_site(running), time.monotonic()
        sites_without_workers = []
        for host, is_pinned in self.hosts.items():
            is_staffed = host in staffed if is_pinned else bool(running)
            if self._is_stuck(host, "staffed", None if is_staffed else 0, now):
                sites_without_workers.append(host)
        if sites_without_workers:
            raise self._build_loss_error(sites_without_workers, "no worker is running")
        for address, worker in workers.items():
            own = list_sites(worker["resources"])
            served = [host for host, pinned in self.hosts.items() if host in own or not pinned]
            if served and self._is_stuck(address, "heard", worker["last_seen"], now):
                raise self._build_loss_error(
                    own or served, f"the worker at {address} does not answer"
                )
            if served and self._is_stuck(address, "effort", worker["metrics"].get(_EFFORT), now):
                raise self._build_loss_error(
                    own or served, f"a task hangs on the worker at {address}"
                )

    def _is_stuck(self, subject: str, sign: str, level: float | None, now: float) -> bool:
        """Whether a level that should keep rising has stood still too long. None is all well."""
        if level is None:
            self._signs.pop((subject, sign), None)
            return False
        since, earlier = self._signs.setdefault((subject, sign), (now, level))
        if level - earlier > _IDLE_SHARE * max(now - since, 1):
            self._signs[subject, sign] = now, level
            return False
        return now - since > _compute_wait_time(self.timeout)

    def _build_loss_error(self, hosts: list[str], cause: str) -> SiteLost:
        sites = sorted(set(hosts) - {COORDINATOR}) or [COORDINATOR]
        message = f"lost {abridge(sites)}: {cause} (--site-timeout is {self.timeout:g} s)"
        return SiteLost(message, tuple(sites))


def require_synchronous(client: Any) -> None:
    """Reject a client or cluster whose event loop cannot run while this thread blocks."""
    require(
        not getattr(client, "asynchronous", False),
        f"the Dask {type(client).__name__} is asynchronous, and a distad call would block its "
        "event loop: use `await asyncio.to_thread(distad.detect, ...)`, or pass a synchronous "
        "Client as client=",
    )


def _select_running(workers: Workers) -> Workers:
    return {address: worker for address, worker in workers.items() if worker["status"] == "running"}


def _compute_wait_time(timeout: float) -> float:
    """How long to wait, so that the job has also cleared up within the timeout."""
    return timeout - min(_CLEARING_UP_SECONDS, timeout / 3)


def list_sites(resources: Iterable[str]) -> list[str]:
    return [
        name.removeprefix(SITE_RESOURCE) for name in resources if name.startswith(SITE_RESOURCE)
    ]


def group_workers_by_site(workers: Workers) -> dict[str, list[str]]:
    by_site: dict[str, list[str]] = {}
    for address, worker in workers.items():
        for site in list_sites(worker["resources"]):
            by_site.setdefault(site, []).append(address)
    return by_site


class _Effort:
    """A metric in a worker's heartbeats, which rises for as long as its tasks get anywhere."""

    def __init__(self) -> None:
        self.running: set[object] = set()
        self.started = 0

    def __call__(self, worker: Worker) -> float | None:
        # This runs on the event loop, whose thread is busy with heartbeats whatever tasks do.
        return self.started + time.process_time() - time.thread_time() if self.running else None


_effort = _Effort()


@contextmanager
def track_task(worker: Worker) -> Iterator[None]:
    if _EFFORT not in worker.metrics:
        worker.metrics = {**worker.metrics, _EFFORT: _effort}  # A heartbeat may be reading them.
    task = object()
    _effort.started += 1
    _effort.running.add(task)
    try:
        yield
    finally:
        _effort.running.remove(task)


async def _wait_until_idle() -> None:
    deadline = time.monotonic() + _CALL_OFF_SECONDS
    while _effort.running and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
