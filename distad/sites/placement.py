"""Choosing a runner, and refusing placements that would let rows stray or leave a site out."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distad.backends.processes import prepare_workers
from distad.backends.threads import ThreadRunner
from distad.config.placement import PlacementOptions
from distad.errors import make_printable, require
from distad.io.columns import abridge
from distad.sites.driver import Session
from distad.sites.presence import without_files
from distad.sites.sites import Sites
from distad.sites.sources import is_dask, is_path

if TYPE_CHECKING:  # Dask takes a second to import, so that waits until a job needs it.
    from distad.backends.cluster_file import ClusterFile

MIN_PINNED_ROWS = 5


@dataclass(frozen=True, kw_only=True)
class Placement(PlacementOptions):
    """Connects to where a job runs. `lost` are the sites that an earlier attempt lost."""

    lost: tuple[str, ...] = ()

    @property
    def dispensable(self) -> list[str]:
        """The sites that the job may run without."""
        names = self.allow_missing or []
        return [names] if isinstance(names, str) else list(map(str, names))

    @contextmanager
    def session(self, sources: dict[str, Any]) -> Iterator[Session]:
        """A session whose partitions stay usable afterwards, for scores asked for later."""
        with self.connect(sources) as (session, absent):
            self.admit(sources, session, absent)
            if session.runner.pinned_sites:  # `watch` submits tasks without going through `run`.
                present = (name for name in sources if name not in session.missing_sites)
                session.runner.prepare_hosts(present)  # type: ignore[attr-defined]
            if session.missing_sites:
                names = make_printable(", ".join(session.missing_sites))
                logging.getLogger("distad").warning("Running without missing sites: %s", names)
            yield session

    @contextmanager
    def connect(self, sources: dict[str, Any]) -> Iterator[tuple[Session, dict[str, str]]]:
        """A session, and the sites that have no worker, each with what is known of the cause."""
        unknown = [name for name in self.dispensable if name not in sources]
        require(not unknown, f"--allow-missing: there is no site {abridge(unknown)} in the data")
        session = Session(ThreadRunner(self.partition_bytes), allow_rows=self.allow_rows)
        is_lazy = any(map(is_dask, sources.values()))
        if self.client is None and not (is_lazy or self.workers or self.scheduler or self.cluster):
            yield session, {}
            return
        if self.workers:
            prepare_workers()

        from distad.backends import clusters
        from distad.backends.dask_runner import DaskRunner
        from distad.backends.monitor import SITE_TIMEOUT, ClusterMonitor

        file = self._read_cluster_file()
        chosen = self.site_timeout or (file and file.site_timeout)
        timeout = chosen or SITE_TIMEOUT
        requested = [name for name in sources if name not in self.lost]
        if file is None or file.address:
            client = clusters.join_cluster(file) if file else clusters.resolve_client(self.client)
            if client is not None:
                monitor = ClusterMonitor(client, timeout)
                needed = {name for name in requested if name not in self.dispensable}
                workers = monitor.await_start(needed, None if chosen else clusters.CONNECT_SECONDS)
                session.runner = DaskRunner(monitor, workers, self.partition_bytes)
            pinned = session.runner.pinned_sites
            yield session, {name: "" for name in sources if pinned and name not in pinned}
            return
        failures: dict[str | None, str] = {}
        with clusters.start_cluster(file, failures) as client:
            declared = file.sites
            if None in failures or (failures and declared <= failures.keys()):
                raise clusters.build_start_error(*failures.popitem())
            monitor, threads = ClusterMonitor(client, timeout), session.runner
            expected = declared.intersection(requested) - failures.keys()
            workers = monitor.await_start(expected, is_pinned=bool(declared))
            session.runner = DaskRunner(monitor, workers, self.partition_bytes)
            absent = [n for n in sources if declared and n not in session.runner.pinned_sites]
            try:
                yield session, {name: failures.get(name, "") for name in absent}
            finally:
                if file.launcher == "local" and not any(map(session.runner.refuses_rows, sources)):
                    session.runner = threads  # The rows are on this machine in any case.

    def _read_cluster_file(self) -> ClusterFile | None:
        from distad.backends.cluster_file import ClusterFile, WorkerGroup

        if self.workers:
            return ClusterFile(groups=(WorkerGroup(count=self.workers),))
        if self.scheduler:
            return ClusterFile(address=self.scheduler)
        if self.client and isinstance(self.client, str):
            return ClusterFile(address=self.client)
        return ClusterFile.read(self.cluster) if self.cluster else None

    def admit(self, sources: dict[str, Any], session: Session, absent: dict[str, str]) -> None:
        """Settle the session's missing sites, unless the job may not run as it is placed."""
        pinned = session.runner.pinned_sites
        needed = [name for name in absent if name not in self.dispensable]
        causes = "".join(f"; at {name}: {absent[name]}" for name in needed[:3] if absent[name])
        require(
            not needed,
            f"no worker declares a site:NAME resource for {abridge(needed)}{causes}; the cluster "
            f"has workers for {abridge(sorted(pinned))}. To run without a site: --allow-missing",
        )
        is_own = isinstance(session.runner, ThreadRunner) or self.workers or self._starts_locally()
        require(
            pinned or is_own or self.shared_pool or sum(map(is_path, sources.values())) < 2,
            "no worker declares a site:NAME resource, so any of them could read any site's files. "
            "Declare the resources, or allow that with --shared-pool",
        )
        missing = {*absent, *self.lost}
        doubtful = {name: sources[name] for name in self.dispensable if name not in missing}
        missing.update(without_files(doubtful, session, None if pinned else str(Path.cwd())))
        session.missing_sites = tuple(name for name in sources if name in missing)
        require(len(missing) < len(sources), f"every site is missing: {abridge(list(sources))}")

    def _starts_locally(self) -> bool:
        file = self._read_cluster_file()
        return file is not None and not file.address and file.launcher == "local"

    def check_sizes(self, rows: Sites) -> None:
        reject_tiny_sites(rows, {name: site.n_rows for name, site in rows.group_by_site().items()})


def reject_tiny_sites(rows: Sites, counts: dict[str, int], of_what: str = "") -> None:
    """`counts` has, by site, the fewest rows that one summary would be made of."""
    runner = rows.session.runner
    if not runner.pinned_sites:
        return
    hosts = {part.site: part.task.host for part in rows.partitions}
    tiny = [name for name, count in counts.items() if 0 < count < MIN_PINNED_ROWS]
    refusing = [name for name in tiny if runner.refuses_rows(hosts[name])]
    require(
        not refusing and (rows.session.allow_rows or not tiny),
        f"fewer than {MIN_PINNED_ROWS} rows{of_what} at {abridge(refusing or tiny)}: a summary "
        "would give them away. "
        + ("Its workers refuse to send rows" if refusing else "Allow that with --allow-rows"),
    )
