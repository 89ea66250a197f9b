"""The update policies of a stream's model, and drift detection."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from distad.arrays import Floats
from distad.config.stream import PERIODIC, REACTIVE, Schedule
from distad.detectors.base import Detector
from distad.detectors.model import score_rows
from distad.detectors.online.half_space_trees import HalfSpaceTrees
from distad.detectors.online.window_summary import (
    PERCENTILE_COUNT,
    RowStatistics,
    WindowSummary,
    compute_cutoff,
    has_bins,
    rebuild_model,
    rescale_trees,
)
from distad.errors import TooFewRows
from distad.io.rows import Rows
from distad.serialization.schemas import build_object, dump_fields, with_schema
from distad.sites import Sites
from distad.sites.driver import merge
from distad.summaries.moments import Moments

# A summary is None if the current model does not describe the site's period.
type Summaries = dict[str, WindowSummary | None]

MAX_NORMAL_FLAG_RATE = 0.02
_SCORE_HISTORY_SIZE = 5 * PERCENTILE_COUNT
# The `max_shift` and `max_ratio` of `has_shifted` for drift, and for stale bins.
DRIFT_THRESHOLDS, _STALE_THRESHOLDS = (0.25, 1.3), (0.5, 1.5)


@with_schema("Standard", "model limit cutoff rate=flag_rate")
@dataclass(frozen=True)
class ModelSnapshot:
    """What a site scores with. Rows above `limit` are flagged, and above `cutoff` not learned."""

    payload_kind: ClassVar[str] = "model"

    model: Detector
    limit: float
    cutoff: float
    flag_rate: float

    def compute_weights(self, values: Floats) -> Floats:
        """The signed weight of each cell in its row's score. It is 0 in rows with an infinity."""
        rows, weights = Rows.from_values(values), np.zeros(values.shape)
        if len(scorable := self.model.make_scorable(rows).values):
            with np.errstate(over="ignore", invalid="ignore"):
                weights[~rows.mask_infinite()] = self.model._contributions(scorable)
        return weights

    def get_state(self) -> dict[str, Any]:
        return dump_fields(self) | {"model": dump_fields(self.model)}

    @classmethod
    def from_state(cls, state: dict[str, Any], detector: Detector) -> ModelSnapshot:
        # A format 1 checkpoint lacks the parameters that were added later.
        model = build_object(type(detector), detector.get_params() | state["model"])
        model.check_parameters()
        return build_object(cls, state | {"model": model})


@with_schema(
    "Knowledge",
    "digest=statistics fitted=fitted_moments latest=latest_summaries scores rows=row_count "
    "strikes=consecutive_drifts",
)
@dataclass
class LearnerState:
    """`statistics` cover all learned rows, and `fitted_moments` those of the last refit.

    `scores` are recent percentiles of the inliers. `row_count` counts the rows since the refit.
    """

    statistics: RowStatistics
    fitted_moments: Moments
    latest_summaries: dict[str, WindowSummary]
    scores: Floats = field(default_factory=lambda: np.zeros(0))
    row_count: int = 0
    consecutive_drifts: int = 0

    def merge_latest(self) -> RowStatistics:
        return merge([summary.statistics for summary in self.latest_summaries.values()])

    def has_drifted(self) -> bool:
        """A change in the columns' correlation shows in the scores, even if not in the moments."""
        moments = self.merge_latest().moments
        scores = np.concatenate([summary.percentiles for summary in self.latest_summaries.values()])
        if not (moments.count and len(scores)):
            return False
        has_risen = np.median(scores) > np.quantile(self.scores, 0.7)
        return bool(has_risen) or has_shifted(self.statistics.moments, moments, *DRIFT_THRESHOLDS)


class Learner:
    """`snapshot` and `state` are None until the first successful fit."""

    def __init__(self, detector: Detector, schedule: Schedule) -> None:
        self._detector, self._schedule = detector, schedule
        self.snapshot: ModelSnapshot | None = None
        self.state: LearnerState | None = None

    async def update_model(self, summaries: Summaries, get_rows: Callable[[bool], Sites]) -> None:
        """Merge the `summaries` of the sites that have ended a period, or refit if one is None.

        `get_rows` calls `PeriodBuffer.get_inliers` at each site, with the same argument.
        """
        valid = {site: summary for site, summary in summaries.items() if summary}
        if not (self.snapshot and self.state) or len(valid) < len(summaries):
            return await self._refit_model(get_rows(True))
        state, schedule, new = self.state, self._schedule, list(valid.values())
        state.latest_summaries.update(valid)
        site_count = len(state.latest_summaries)
        is_frozen = schedule.policy == REACTIVE
        is_frozen &= state.row_count >= 2 * schedule.every * site_count
        # Decay adapts slowly to a change whose rows are flagged, since those are not learned.
        is_noisy = any(x.inlier_count < (1 - MAX_NORMAL_FLAG_RATE) * x.row_count for x in new)
        has_drifted = (is_frozen or is_noisy) and state.has_drifted()
        state.consecutive_drifts = state.consecutive_drifts + 1 if has_drifted else 0
        if state.consecutive_drifts > 1:
            return await self._refit_model(get_rows(True))
        if is_frozen:
            return None
        if schedule.policy == PERIODIC:
            statistics = state.merge_latest()
        else:
            age = sum(summary.row_count for summary in new) / (schedule.memory * site_count)
            decayed = state.statistics.apply_decay(math.exp(-age))
            statistics = merge([decayed, *(summary.statistics for summary in new)])
        moments, detector = statistics.moments, self._detector
        if moments.count < detector.min_rows(len(moments.origin)):
            return None
        if has_bins(detector) and has_shifted(state.fitted_moments, moments, *_STALE_THRESHOLDS):
            return await self._refit_model(get_rows(False), moments)
        state.statistics = statistics
        return await self._update_snapshot(self.snapshot.model, state, new)

    async def _refit_model(self, rows: Sites, prior_moments: Moments | None = None) -> None:
        """Fit on `rows`. Trees are only rescaled, by `prior_moments` if those are given."""
        model: Detector | None = None
        if self.snapshot and isinstance(self._detector, HalfSpaceTrees):
            moments = prior_moments or await rows.reduce(_compute_complete_moments)
            # Otherwise too many rows have missing values.
            has_enough_rows = moments.count >= rows.n_rows / 2
            if has_enough_rows and (model := rescale_trees(self.snapshot.model, moments)):
                await model.fit_masses(rows)
        if model is None:
            try:
                model = await self._detector.clone_unfitted().fit_partitions(rows, alone=True)
            except TooFewRows:
                return
            prior_moments = None
        summaries = await rows.collect(_summarize_window, model.strip_fit_state())
        statistics = merge([summary.statistics for summary in summaries])
        if statistics.moments.count and any(len(summary.percentiles) for summary in summaries):
            statistics = replace(statistics, moments=prior_moments or statistics.moments)
            by_site = dict(zip(rows.names, summaries, strict=True))
            self.state = LearnerState(statistics, model._moments, by_site)
            await self._update_snapshot(model, self.state, summaries)

    async def _update_snapshot(
        self, model: Detector, state: LearnerState, summaries: list[WindowSummary]
    ) -> None:
        row_count = sum(summary.row_count for summary in summaries)
        inlier_rate = sum(summary.inlier_count for summary in summaries) / max(1, row_count)
        state.row_count += row_count
        history_size = max(_SCORE_HISTORY_SIZE, PERCENTILE_COUNT * len(state.latest_summaries))
        history = np.concatenate([state.scores, *(summary.percentiles for summary in summaries)])
        state.scores = history[-history_size:]
        scores = np.sort(state.scores)
        model, limit = await rebuild_model(model, state.statistics, scores)
        flag_rate = 1 - inlier_rate * int(scores.searchsorted(limit, "right")) / len(scores)
        self.snapshot = ModelSnapshot(model, limit, compute_cutoff(model, limit, scores), flag_rate)

    def get_state(self) -> dict[str, Any]:
        return {"standard": self.snapshot and self.snapshot.get_state(), "known": self.state}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.state, snapshot = state["known"], state["standard"]
        self.snapshot = snapshot and ModelSnapshot.from_state(snapshot, self._detector)


def _summarize_window(rows: Rows, model: Detector) -> WindowSummary:
    return WindowSummary.from_rows(rows, score_rows(rows, model).scores, len(rows), model)


def _compute_complete_moments(rows: Rows) -> Moments:
    return Moments.from_rows(rows.drop_incomplete())


def has_shifted(before: Moments, after: Moments, max_shift: float, max_ratio: float) -> bool:
    """Whether a column's mean or standard deviation has changed by more than sampling noise.

    `max_shift` bounds the mean's change in standard deviations, and `max_ratio` their ratio.
    """
    noise, scale = 4 / math.sqrt(min(before.count, after.count)), before.scale
    shift = (np.abs(after.origin - before.origin) / scale).max()
    log_ratio = np.abs(np.log(after.scale / scale)).max()
    return bool(shift > max(max_shift, noise) or log_ratio > max(math.log(max_ratio), noise))
