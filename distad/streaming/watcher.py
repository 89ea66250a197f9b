"""The driver of `watch`: it polls the sites in rounds, and saves checkpoints."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from distad.backends.guard import create_refusal
from distad.backends.tasks import CachePolicy, Task
from distad.backends.threads import ThreadRunner
from distad.errors import make_printable, require
from distad.io.columns import abridge, match_key
from distad.sites import Sites, run
from distad.sites.driver import Partition, Session
from distad.sites.placement import Placement
from distad.streaming.checkpoint import read_checkpoint, write_checkpoint
from distad.streaming.column_inference import create_layout
from distad.streaming.coordinator import ClosedPeriods, CumulativeLedger, StreamCoordinator, Updates
from distad.streaming.output import AlertSink
from distad.streaming.settings import Layout, Settings
from distad.streaming.site_worker import STDIO_PATH, RoundReport, SiteWorker, get_site_worker
lazy from distad.backends.dask_actors import DaskActorRunner

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.2
_SAVE_INTERVAL_SECONDS = 1.0
# Saving and polling each take at most about this fraction of the time.
_MAX_OVERHEAD = 0.1

_log = logging.getLogger("distad")


@contextmanager
def open_watcher(
    sources: dict[str, str],
    settings: Settings,
    placement: Placement,
    once: bool,
    checkpoint: str | None,
) -> Iterator[Watcher]:
    files = {site: source for site, source in sources.items() if source != STDIO_PATH}
    require(len(files) + 1 >= len(sources), "only one site can read standard input")
    with (
        placement.session(files) if files else nullcontext(Session()) as session,
        closing(Watcher(sources, settings, session, once, checkpoint)) as watcher,
    ):
        watcher.open_sources()
        yield watcher


class Watcher:
    """With `once`, each source ends at the rows that it has now."""

    def __init__(
        self,
        sources: dict[str, str],
        settings: Settings,
        session: Session,
        once: bool,
        checkpoint: str | None,
    ) -> None:
        self._settings, self._once, self._checkpoint = settings, once, checkpoint
        self._sources = {s: x for s, x in sources.items() if s not in session.missing_sites}
        self._is_single_site = len(sources) == 1
        self._runner: Any = ThreadRunner()
        self._remote_sites: list[str] = []
        if not isinstance(session.runner, ThreadRunner):
            self._remote_sites = [s for s, x in self._sources.items() if x != STDIO_PATH]
            self._runner = DaskActorRunner(session.runner, self._remote_sites)  # type: ignore[arg-type]
        self._session = Session(self._runner, missing_sites=session.missing_sites)
        self.ledger = CumulativeLedger()
        if not self._is_single_site or self._runner.pinned_sites:
            self._session.ledger = self.ledger
        self._run_id = uuid.uuid4().hex
        tasks = map(self._create_worker_task, self._sources)
        self._sites = Sites(self._session, tuple(Partition(x.host, x, range(0), x) for x in tasks))
        self._coordinator: StreamCoordinator | None = None
        # A local site's `SiteWorker`, or the future that keeps a remote one alive.
        self._workers: dict[str, Any] = {}
        self._site_states: dict[str, Any] = {}
        self._counts = Counter[str]()
        self._row_counts = dict.fromkeys(self._sources, 0)
        self._late_features: dict[str, str] = {}
        self._warnings: set[str] = set()
        self._has_unsaved_changes = self._has_new_input = self._has_ended = False

    def _create_worker_task(self, site: str) -> Task:
        return Task(site, CachePolicy.INLINE, get_site_worker, (), (self._run_id, site))

    def _create_call(self, site: str, method: Callable[..., Any], *arguments: Any) -> Task:
        """A task that calls `method` on the worker of `site`."""
        return Task(site, CachePolicy.INLINE, method, (self._create_worker_task(site),), arguments)

    def open_sources(self) -> None:
        """Create the site workers, and restore the checkpoint if it exists."""
        state, checkpoint = {}, self._checkpoint
        if path := checkpoint and Path(checkpoint).expanduser():
            require(path.parent.is_dir(), f"{path.parent}: no such directory")
            if path.exists():
                state = read_checkpoint(path)
                require("asked" in state, f"{checkpoint} is one site's part of a checkpoint")
                self._settings.require_compatible(state["asked"], str(checkpoint))
                self._site_states = state["sites"]
        tasks = []
        for site, source in self._sources.items():
            arguments = self._run_id, site, self._settings
            if site in self._remote_sites:
                self._workers[site] = self._runner.create_actor(site, SiteWorker, *arguments)
            else:
                self._workers[site] = SiteWorker(*arguments)
            # Relative paths start at a pinned worker's working directory, and otherwise at ours.
            is_pinned = site in self._runner.pinned_sites
            directory = None if is_pinned else str(Path.cwd())
            site_checkpoint = str(path.absolute()) if path and not is_pinned else checkpoint
            options = directory, self._once, site_checkpoint, self._site_states.get(site)
            tasks.append(self._create_call(site, SiteWorker.open_source, source, *options))
        self._runner.run(tasks, self._session.report)
        if coordinator_state := state.get("hub"):
            coordinator = self._start_coordinator(coordinator_state["shape"])
            coordinator.restore_state(coordinator_state, self._site_states.keys() & self._sources)

    def close(self) -> None:
        for worker in self._workers.values():
            if isinstance(worker, SiteWorker):
                worker.close()
        self._workers.clear()

    def _start_coordinator(self, layout: Layout) -> StreamCoordinator:
        settings, refusing = self._settings, list(filter(self._runner.refuses_rows, self._sources))
        layout = settings.apply_alert_options(layout, self._is_single_site and not refusing)
        if refusing and layout.kept_columns:
            raise create_refusal(refusing[0])
        with_verdicts = settings.local and not self._is_single_site
        run(self._sites.collect(SiteWorker.start_scoring, layout, with_verdicts))
        get_scorer_task = partial(self._create_call, method=SiteWorker.get_scorer)
        self._coordinator = StreamCoordinator(layout, settings, self._session, get_scorer_task)
        if not layout.features:
            _log.warning("No column has numbers yet; rows are not scored until one does")
        used = {*layout.features, layout.time, layout.key}
        unused = [column.name for column in layout.columns if column.name not in used]
        suffix = f"; left out: {abridge(unused)}" if unused else ""
        _log.info(
            make_printable(f"Watching {abridge(layout.features)} with {layout.detector}{suffix}")
        )
        return self._coordinator

    def follow_sources(self, sink: AlertSink, stop: threading.Event) -> None:
        """Run rounds until every source has ended or `stop` is set."""
        self._poll_sources(sink, stop)
        self._save_checkpoint(sink)
        if self._once and self._checkpoint and not stop.is_set():
            # A line without a terminator may be incomplete, so the checkpoint stays before it.
            self._checkpoint = None
            run(self._sites.collect(SiteWorker.enable_partial_lines))
            self._poll_sources(sink, stop)

    def _poll_sources(self, sink: AlertSink, stop: threading.Event) -> None:
        interval, save_deadline = _MIN_POLL_SECONDS, time.monotonic() + _SAVE_INTERVAL_SECONDS
        while not stop.is_set():
            round_start = time.monotonic()
            if self._coordinator:
                self._coordinator.run_round(self._sources, partial(self._score_sites, sink))
            else:
                self._infer_layout()
            if self._has_ended:
                return
            if (round_end := time.monotonic()) > save_deadline:
                self._save_checkpoint(sink)
                now = time.monotonic()
                save_deadline = now + max(_SAVE_INTERVAL_SECONDS, (now - round_end) / _MAX_OVERHEAD)
            if self._has_new_input:
                interval = _MIN_POLL_SECONDS
            else:
                time.sleep(
                    min(max(interval, (round_end - round_start) / _MAX_OVERHEAD), 5 * interval)
                )
                interval = min(2 * interval, _MAX_POLL_SECONDS)

    def _infer_layout(self) -> None:
        replies = run(self._sites.collect(SiteWorker.infer_columns))
        if inferred := [columns for columns, _ in replies if columns]:
            self._start_coordinator(create_layout(inferred, self._settings))
        self._has_new_input = bool(inferred)
        self._has_ended = not inferred and all(has_ended for _, has_ended in replies)

    def _score_sites(self, sink: AlertSink, updates: Updates) -> ClosedPeriods:
        """The transport of `StreamCoordinator.run_round`. It also writes the round's alerts."""
        assert self._coordinator is not None
        replies = run(self._sites.address(SiteWorker.score_period, [*updates.values()]).collect())
        reports: dict[str, RoundReport] = dict(zip(updates, replies, strict=True))
        flags = {site: report.flags for site, report in reports.items()}
        alerts = self._coordinator.create_alerts(flags, self._is_single_site)
        sink.write_alerts(alerts)
        self._counts["alerts"] += len(alerts)
        for site, report in reports.items():
            self._row_counts[site] += report.row_count
            self._counts.update(flagged=len(report.flags.entries), skipped=len(report.problems))
            self._log_report(report)
        self._has_new_input = any(report.row_count or report.problems for report in replies)
        self._has_unsaved_changes |= self._has_new_input or any(x.has_new_cursors for x in replies)
        self._has_ended = all(report.has_ended for report in replies)
        return {site: report.period for site, report in reports.items()}

    def _log_report(self, report: RoundReport) -> None:
        """A message about a column is logged once, however many sites report it."""
        for problem in report.problems:
            _log.warning("Skipped %s", make_printable(problem))
        for warning in report.warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                _log.warning(make_printable(warning))
        if names := [x for x in report.late_features if match_key(x) not in self._late_features]:
            self._late_features.update((match_key(name), name) for name in names)
            _log.info(make_printable(f"Also watching {abridge(names)}"))

    def _save_checkpoint(self, sink: AlertSink) -> None:
        """Remote sites write their states first. The main file then commits them, by `token`."""
        if not (self._has_unsaved_changes and self._coordinator and self._checkpoint):
            return
        sink.sync_file()
        token, tasks = uuid.uuid4().hex, []
        for site, worker in self._workers.items():
            if isinstance(worker, SiteWorker):
                self._site_states[site] = worker.get_state()
            else:
                slot = 1 - self._site_states.get(site, {}).get("slot", 1)
                self._site_states[site] = {"slot": slot, "token": token}
                tasks.append(self._create_call(site, SiteWorker.save_state, slot, token))
        self._runner.run(tasks, self._session.report)
        state = {"asked": self._settings.options, "hub": self._coordinator.get_state()}
        write_checkpoint(state | {"sites": self._site_states}, self._checkpoint)
        self._has_unsaved_changes = False

    def get_summary(self) -> dict[str, Any]:
        """The counts cover only this run."""
        layout = self._coordinator.layout if self._coordinator else None
        return {
            "detector": layout and layout.detector,
            "features": [*layout.features, *self._late_features.values()] if layout else [],
            "policy": self._settings.schedule.policy,
            "rows": sum(self._row_counts.values()),
            "sites": dict(self._row_counts),
            **{name: self._counts[name] for name in ("flagged", "alerts", "skipped")},
            "missing_sites": list(self._session.missing_sites),
            "traffic": self.ledger.totals(),
        }
