"""The coordinator of a stream: its rounds, its shared model, and the rules that raise alerts."""

import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import pandas as pd

from distad.backends.ledger import Ledger
from distad.backends.tasks import Task
from distad.detectors.base import Detector
from distad.detectors.online.coverage import select_columns
from distad.detectors.online.learner import ModelSnapshot
from distad.detectors.online.model_pool import ModelPool
from distad.detectors.series.series import SECOND
from distad.pipeline.series.incidents import IncidentTracker, Moment
from distad.serialization.codec import Size
from distad.sites import Sites, run
from distad.sites.driver import Partition, Session
from distad.streaming.scorers import ClosedPeriod
from distad.streaming.settings import Layout, Settings
from distad.streaming.site_scorer import Flags, ModelUpdate, SiteScorer

Alert = dict[str, Any]
LOCATION_FIELDS = ("id", "site", "source", "row", "line")
SCORE_FIELDS = ("score", "limit", "verdict", "reason")

type Updates = dict[str, ModelUpdate | None]
type ClosedPeriods = dict[str, ClosedPeriod | None]


class CumulativeLedger(Ledger):
    """Sums the traffic of all rounds, since entries for each round would grow without bound."""

    def record(self, sender: str, receiver: str, size: Size, *, played: bool = False) -> None:
        rounds, self.rounds = self.rounds, 0
        super().record(sender, receiver, size)
        self.rounds = rounds

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame().drop(columns="round")


class StreamCoordinator:
    """`get_scorer_task(site)` returns a task whose value is the `SiteScorer` of `site`."""

    def __init__(
        self,
        layout: Layout,
        settings: Settings,
        session: Session,
        get_scorer_task: Callable[[str], Task],
    ) -> None:
        self.layout, self._session, self._get_scorer_task = layout, session, get_scorer_task
        detector = self._detector = layout.make_detector()
        is_shared = isinstance(detector, Detector)
        self._pool = ModelPool(detector, settings.schedule) if is_shared else None
        self._incidents = settings.rules and IncidentTracker(settings.rules)
        self._period_lengths: dict[str, int] = {}
        self._sent_snapshots: dict[str, ModelSnapshot] = {}
        # The columns of the shared model, which the first period with values determines.
        self._shared_features: list[str] = []
        role_fields = [role for role in ("time", "key") if getattr(layout, role)]
        kind_fields = ["kind"] if getattr(detector, "kinds", ()) else []
        self.alert_fields = [*LOCATION_FIELDS, *role_fields, *SCORE_FIELDS, *kind_fields]

    def run_round(
        self, sites: Collection[str], score_sites: Callable[[Updates], ClosedPeriods]
    ) -> None:
        """One iteration of the stream loop: `sites` score their rows, then the model is updated.

        `score_sites` is the transport. It calls `SiteScorer.score_period` with each site's update.
        """
        results = score_sites({site: self._create_update(site) for site in sites})
        if self._pool and (periods := {s: x for s, x in sorted(results.items()) if x}):
            self._update_model(self._pool, periods)

    def _create_update(self, site: str) -> ModelUpdate | None:
        """None if there is no model, or if `site` already has it."""
        snapshot = self._pool.get_snapshot(site) if self._pool else None
        if snapshot is None or self._sent_snapshots.get(site) is snapshot:
            return None
        features = None if site in self._sent_snapshots else self._shared_features
        self._sent_snapshots[site] = snapshot
        if self._session.ledger is not None:
            snapshot = replace(snapshot, model=snapshot.model.strip_fit_state())
        return ModelUpdate(snapshot, features)

    def _update_model(self, pool: ModelPool, periods: dict[str, ClosedPeriod]) -> None:
        self._period_lengths.update((site, length) for site, (length, _) in periods.items())
        self._shared_features = self._shared_features or self._select_features(periods)
        if not self._shared_features:
            return
        if sites_without_model := self._period_lengths.keys() - self._sent_snapshots.keys():
            scorers = self._get_scorers(sites_without_model)
            run(scorers.collect(SiteScorer.set_shared_features, self._shared_features))
        summaries = {site: summary for site, (_, summary) in periods.items()}
        run(pool.update_model(summaries, self._period_lengths, self._get_inliers))

    def _select_features(self, sites: Collection[str]) -> list[str]:
        names = select_columns(run(self._get_scorers(sites).collect(SiteScorer.measure_coverage)))
        # The length of the warm-up accounts only for the initial features.
        row_count = min(self._period_lengths[site] for site in sites)
        while len(names) > 1 and names[-1] not in self.layout.features:
            if 2 * self._detector.min_rows(len(names)) <= row_count:
                break
            names.pop()
        return names

    def _get_scorers(self, sites: Collection[str]) -> Sites:
        """One partition for each site, with row ids for its last closed period."""
        tasks = list(map(self._get_scorer_task, sorted(sites)))
        scorers = Sites(self._session, tuple(Partition(x.host, x, range(0), x) for x in tasks))
        return scorers.numbered([self._period_lengths[task.host] for task in tasks])

    def _get_inliers(self, sites: Collection[str], trim: bool) -> Sites:
        scorers = self._get_scorers(sites)
        first_ids = [partition.ids.start for partition in scorers.partitions]
        return scorers.address(SiteScorer.get_inliers, first_ids, trim)

    def create_alerts(self, flags: dict[str, Flags], is_single_site: bool) -> list[Alert]:
        """In order of row index and then of site, which does not depend on batch boundaries."""
        queue = [
            (entry["index"], site, entry, site_flags.cells and site_flags.cells.rows[position])
            for site, site_flags in flags.items()
            for position, entry in enumerate(site_flags.entries)
        ]
        alerts, missing = [], self._session.missing_sites
        for _, site, entry, cells in sorted(queue, key=lambda item: item[:2]):
            if self._raises_alert(site, entry):
                identity = json.dumps([site, entry["file_id"], entry["row"]]).encode()
                alert: Alert = {"id": hashlib.sha256(identity).hexdigest()[:20], "site": site}
                alert |= {name: entry[name] for name in self.alert_fields if name in entry}
                alert |= {"verdict": "both"} if is_single_site else {}
                alert |= {"values": cells} if cells else {}
                alerts.append(alert | {"missing_sites": list(missing)} if missing else alert)
        return alerts

    def _raises_alert(self, site: str, entry: dict[str, Any]) -> bool:
        if not self._incidents:
            return True
        index, time, offset = entry["moment"]
        return self._incidents.add_and_check_raised(
            (site, entry["key"]), Moment(index, time, SECOND * offset)
        )

    def get_state(self) -> dict[str, Any]:
        return {
            "shape": self.layout,
            "learner": self._pool and self._pool.get_state(),
            "incidents": self._incidents and self._incidents.dump_state(),
            "lengths": self._period_lengths,
            "shared_features": self._shared_features,
        }

    def restore_state(self, state: dict[str, Any], sites: Collection[str]) -> None:
        """`sites` are those of the checkpoint that are also in this run."""
        self._period_lengths = {site: n for site, n in state["lengths"].items() if site in sites}
        if self._pool:
            self._pool.restore_state(state["learner"])
            # In a format 1 checkpoint, a model covers every feature.
            fitted = self.layout.features if state["learner"]["shared"]["standard"] else ()
            self._shared_features = state.get("shared_features", list(fitted))
        if self._incidents and state["incidents"]:
            self._incidents.restore_state(state["incidents"])
