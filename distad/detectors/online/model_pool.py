"""The shared model of a stream, and the separate models of sites that have drifted from it."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from statistics import median_low
from typing import Any

import numpy as np

from distad.config.stream import Schedule
from distad.detectors.base import Detector
from distad.detectors.model import score_rows
from distad.detectors.online.learner import (
    DRIFT_THRESHOLDS,
    MAX_NORMAL_FLAG_RATE,
    Learner,
    ModelSnapshot,
    Summaries,
    has_shifted,
)
from distad.errors import make_printable
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.moments import Moments

# Calls `PeriodBuffer.get_inliers` at the given sites, with the given argument.
type RowGetter = Callable[[Collection[str], bool], Sites]

_MAX_BASELINE_FLAG_RATE = 0.1

_log = logging.getLogger("distad")


@with_schema("Conduct", "usual=baseline flagged=flag_rate strikes=consecutive_drifts")
@dataclass
class DriftState:
    """One site under the shared model. `baseline` is its last period with a normal flag rate."""

    baseline: Moments
    flag_rate: float = 0.0
    consecutive_drifts: int = 0


class ModelPool:
    """A site that drifts permanently while most do not is isolated, with a model of its own.

    In a shared fit its rows would remain outliers, and would reduce sensitivity at other sites.
    """

    def __init__(self, detector: Detector, schedule: Schedule) -> None:
        self._create_learner = partial(Learner, detector, schedule)
        self._shared = self._create_learner()
        self._isolated: dict[str, Learner] = {}
        # A site that the shared model has never fitted has no baseline, so it cannot drift.
        self._drift_states: dict[str, DriftState] = {}

    def get_snapshot(self, site: str) -> ModelSnapshot | None:
        return self._isolated.get(site, self._shared).snapshot

    async def update_model(
        self, summaries: Summaries, sites: Collection[str], get_rows: RowGetter
    ) -> None:
        """As `Learner.update_model`. `sites` are all that have ever ended a period."""
        isolated = {site: self._isolated[site] for site in summaries if site in self._isolated}
        for site, learner in isolated.items():
            await learner.update_model({site: summaries[site]}, partial(get_rows, [site]))
        members = {*sites} - self._isolated.keys()
        drifted = self._detect_drift({s: x for s, x in summaries.items() if s in members})
        if 2 * len(drifted) <= len(members):
            for site in drifted:
                await self._isolate_site(site, get_rows)
        members -= self._isolated.keys()
        if shared := {s: x for s, x in summaries.items() if s in members}:
            await self._shared.update_model(shared, partial(get_rows, members))
        for site in isolated:
            if await self._fits_shared_model(get_rows([site], False)):
                del self._isolated[site]
                _log.info(make_printable(f"Site {site} is scored by the shared model again"))

    def _detect_drift(self, summaries: Summaries) -> list[str]:
        """A high flag rate alone is not drift, since anomalies may occur at a constant rate."""
        if not (self._shared.snapshot and self._shared.state):
            return []
        limit, states = self._shared.snapshot.limit, self._drift_states
        for site in sorted(summaries.keys() - states.keys()):
            last = self._shared.state.latest_summaries.get(site)
            is_fitted = last and last.estimate_flag_rate(limit) <= _MAX_BASELINE_FLAG_RATE
            if last and is_fitted and last.statistics.moments.count:
                states[site] = DriftState(last.statistics.moments)
        updated = []
        for site, summary in summaries.items():
            if site in states and summary and summary.statistics.moments.count:
                states[site].flag_rate = summary.estimate_flag_rate(limit)
                updated.append((states[site], summary.statistics.moments))
        median_rate = median_low([state.flag_rate for state in states.values()] or [0.0])
        for state, moments in updated:
            if state.flag_rate <= MAX_NORMAL_FLAG_RATE + 2 * median_rate:
                state.baseline, state.consecutive_drifts = moments, 0
            else:
                has_drifted = has_shifted(state.baseline, moments, *DRIFT_THRESHOLDS)
                state.consecutive_drifts = state.consecutive_drifts + 1 if has_drifted else 0
        return [
            site
            for site, summary in summaries.items()
            if site in states and (summary is None or states[site].consecutive_drifts > 1)
        ]

    async def _isolate_site(self, site: str, get_rows: RowGetter) -> None:
        learner = self._create_learner()
        await learner.update_model({site: None}, partial(get_rows, [site]))
        if learner.snapshot and self._shared.state:
            self._isolated[site] = learner
            self._drift_states[site] = DriftState(self._drift_states[site].baseline)
            self._shared.state.latest_summaries.pop(site, None)
            _log.warning(make_printable(f"Site {site} has changed, and now has a model of its own"))

    async def _fits_shared_model(self, rows: Sites) -> bool:
        shared = self._shared.snapshot
        assert shared is not None
        (rate,) = await rows.collect(
            _compute_flag_rate, shared.model.strip_fit_state(), shared.limit
        )
        return bool(rate <= shared.flag_rate + MAX_NORMAL_FLAG_RATE)

    def get_state(self) -> dict[str, Any]:
        states = {site: learner.get_state() for site, learner in self._isolated.items()}
        return {"shared": self._shared.get_state(), "apart": states, "conduct": self._drift_states}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._shared.restore_state(state["shared"])
        self._drift_states = state["conduct"]
        for site, learner_state in state["apart"].items():
            self._isolated[site] = self._create_learner()
            self._isolated[site].restore_state(learner_state)


def _compute_flag_rate(rows: Rows, model: Detector, limit: float) -> float:
    return float(np.mean(score_rows(rows, model).scores > limit)) if len(rows) else 1.0
