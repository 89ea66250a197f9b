"""Scoring a batch at a site: with the shared point model, or with one model for each series."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.detectors.online.late_models import LateModels, normalize_weights
from distad.detectors.online.learner import ModelSnapshot
from distad.detectors.online.periods import LocalModel, PeriodBuffer, pad_columns
from distad.detectors.online.series_tracker import SeriesTracker
from distad.detectors.online.window_summary import PERCENTILE_COUNT, WindowSummary
from distad.detectors.series.series import SECOND
from distad.detectors.thresholds import raise_above_rounding
from distad.detectors.verdicts import BOTH, TAIL_MARGIN, UNKNOWN, assign_verdicts
from distad.errors import require
from distad.io.rows import MAX_VALUE
from distad.streaming.batch import Batch
from distad.streaming.settings import Layout, Settings
from distad.summaries.scores import HIGHEST_SCORE, get_tie_tolerance

MAX_SERIES = 100_000

# The length and the summary of a period that has ended.
type ClosedPeriod = tuple[int, WindowSummary | None]


@dataclass
class Explanation:
    """Of flagged rows. `matrix` has their values while `snapshot` is set, and then weights."""

    matrix: Floats
    snapshot: ModelSnapshot | None
    verdicts: Ints
    kinds: list[str | None] | None = None

    def compute_weights(self) -> Floats:
        """The weight of each cell in its row's score. This is expensive, so it is lazy."""
        if self.snapshot:
            self.matrix, self.snapshot = self.snapshot.compute_weights(self.matrix), None
        return self.matrix


class RowScorer:
    """Scores with a point detector.

    `buffer` holds every column until `set_shared_columns` selects those of the shared model.
    The other columns then go to the site's `LateModels`.
    """

    def __init__(self, layout: Layout, settings: Settings, with_verdicts: bool) -> None:
        detector, schedule, width = layout.make_detector(), settings.schedule, len(layout.features)
        self.buffer = PeriodBuffer(detector, schedule, width)
        self._local = LocalModel(detector, schedule, width) if with_verdicts else None
        self._user_limit = settings.limit
        self._local_scores = self._shared_scores = np.zeros(0)
        self._shared_columns: Ints | None = None
        self._is_in_order = True
        self._late = LateModels(detector, schedule, settings.limit)
        # Not None if the last batch had columns outside the shared model.
        self._late_weights: Floats | None = None

    @property
    def capacity(self) -> int:
        return self.buffer.capacity

    @property
    def limit(self) -> float:
        if self._user_limit is not None:
            return self._user_limit
        if self.buffer.snapshot:
            return self.buffer.snapshot.limit
        return HIGHEST_SCORE / 2 if self._late_weights is None else 1.0

    def set_shared_columns(self, columns: Ints, width: int) -> None:
        """`columns` are indices into the site's `width` features. Later calls have no effect."""
        if self._shared_columns is not None:
            return
        self._store_shared_columns(columns)
        if len(columns) < width:
            self._late.score_rows(pad_columns(self.buffer.get_buffered_values(), width), columns)
        if not np.array_equal(columns, np.arange(self.buffer.width)):
            self._set_columns(columns)
        if self._local and self._local.buffer.previous and not self._local.learner.snapshot:
            self._local.update_model(None)

    def _store_shared_columns(self, columns: Ints) -> None:
        self._shared_columns = columns
        self._is_in_order = np.array_equal(columns, np.arange(len(columns)))

    def _set_columns(self, columns: Ints) -> None:
        self.buffer.set_columns(columns)
        if self._local:
            self._local.buffer.set_columns(columns)

    def score_batch(self, batch: Batch) -> Floats:
        values, columns = batch.values, self._shared_columns
        if columns is None:
            if values.shape[1] > self.buffer.width:
                self._set_columns(np.arange(values.shape[1]))
            return self._score_shared(values)
        if self._is_in_order and values.shape[1] == len(columns):
            return self._score_shared(values)
        self._shared_scores = self._score_shared(values[:, columns])
        scores, self._late_weights = self._late.score_rows(values, columns)
        if self._user_limit is None:
            with np.errstate(over="ignore"):
                scores = np.where(scores < HIGHEST_SCORE, scores * self.limit, scores)
        return np.fmax(self._shared_scores, np.minimum(scores, HIGHEST_SCORE))

    def _score_shared(self, values: Floats) -> Floats:
        if self._local:
            self._local_scores = self._local.buffer.score_rows(values)
        return self.buffer.score_rows(values)

    def close_period(self) -> ClosedPeriod:
        if self._local:
            summary = self._local.buffer.close_period()
            if self._shared_columns is not None:
                self._local.update_model(summary)
        return self.buffer.length, self.buffer.close_period()

    def explain_rows(self, flagged: Batch, indices: Ints) -> Explanation:
        """`flagged` has the rows at `indices` of the batch that was scored last."""
        snapshot, verdicts = self.buffer.snapshot, self._assign_verdicts(indices)
        if self._late_weights is None:
            return Explanation(flagged.values, snapshot, verdicts)
        weights, columns = self._late_weights[indices], self._shared_columns
        assert columns is not None
        is_shared = self._shared_scores[indices] > self.limit
        if self._local:  # A late model is local, so the site alone would flag those rows too.
            verdicts = np.where(is_shared & ~weights.any(axis=1), verdicts, BOTH)
        if snapshot:
            cells = np.ix_(np.flatnonzero(is_shared), columns)
            weights[cells] = normalize_weights(snapshot.compute_weights(flagged.values[cells]))
        return Explanation(weights, None, verdicts)

    def _assign_verdicts(self, indices: Ints) -> Ints:
        shared, local = self.buffer.snapshot, self._local
        if not (shared and local and local.learner.snapshot and local.learner.state):
            return np.full(len(indices), UNKNOWN)
        assert local.buffer.previous is not None
        resolution = 1 / min(len(local.buffer.previous.values), PERCENTILE_COUNT)
        tail_fraction = TAIL_MARGIN * max(shared.flag_rate, resolution)
        history, scores = np.sort(local.learner.state.scores), self._local_scores[indices]
        tail_start = history[max(0, int((1 - tail_fraction) * len(history)) - 1)]
        limit = local.learner.snapshot.limit if self._user_limit is None else self._user_limit
        return assign_verdicts(scores > limit, scores <= tail_start + get_tie_tolerance(tail_start))

    def get_state(self) -> dict[str, Any]:
        return {
            "periods": self.buffer.get_state(),
            "alone": self._local and self._local.get_state(),
            "shared_columns": self._shared_columns,
            "late": self._late.get_state(),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self.buffer.restore_state(state["periods"])
        if state.get("shared_columns") is not None:
            self._store_shared_columns(state["shared_columns"])
            self._late.restore_state(state["late"])
        if self._local and state["alone"]:
            self._local.restore_state(state["alone"])
        else:
            self._local = None


class SeriesScorer:
    """Each column of each key is a series, and a row's score is the maximum over its columns."""

    capacity = 1 << 16

    def __init__(self, layout: Layout, settings: Settings) -> None:
        self._detector, self._schedule = layout.make_detector(), settings.schedule
        self._has_timestamps = layout.has_timestamps
        self._trackers: dict[str, list[SeriesTracker]] = {}
        self._signed_scores: Floats = np.zeros((0, 0))
        self._kinds: np.ndarray = np.zeros((0, 0), np.int8)
        default_limit = raise_above_rounding(self._detector.limit)
        self.limit = default_limit if settings.limit is None else settings.limit

    def score_batch(self, batch: Batch) -> Floats:
        values, times, magnitudes = batch.values, None, np.abs(batch.values)
        is_valid, is_infinite = magnitudes <= MAX_VALUE, magnitudes > MAX_VALUE
        if axis := batch.time_axis:
            has_time = np.isfinite(axis.times)
            is_valid &= has_time[:, None]
            if self._has_timestamps:
                times = np.where(has_time, axis.times + SECOND * axis.offsets, 0).astype(np.int64)
        scores = np.where(is_infinite, np.copysign(HIGHEST_SCORE, values), np.nan)
        self._signed_scores, self._kinds = scores, np.zeros(values.shape, np.int8)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            for key, key_rows in group_by_key(batch):
                for column, tracker in enumerate(self._get_trackers(key, values.shape[1])):
                    if len(rows := key_rows[is_valid[key_rows, column]]):
                        points = values[rows, column], None if times is None else times[rows]
                        result = tracker.score_points(self._detector, self._schedule, *points)
                        scores[rows, column], self._kinds[rows, column] = result
        return np.minimum(np.fmax.reduce(np.abs(scores), axis=1, initial=np.nan), HIGHEST_SCORE)

    def _get_trackers(self, key: str, width: int) -> list[SeriesTracker]:
        trackers = self._trackers.setdefault(key, [])
        if missing_count := max(0, width - len(trackers)):
            require(
                len(self._trackers) * width <= MAX_SERIES,
                f"a site is over the limit of {MAX_SERIES:,} series; is --key the right column?",
            )
            trackers += [SeriesTracker(self._detector.start()) for _ in range(missing_count)]
        return trackers

    def explain_rows(self, flagged: Batch, indices: Ints) -> Explanation:
        scores, names = self._signed_scores[indices], (None, *self._detector.kinds)
        weights = np.where(np.abs(scores) > self.limit, scores, 0.0)
        kinds = [names[kind] for kind in self._kinds[indices, np.abs(weights).argmax(axis=1)]]
        return Explanation(weights, None, np.full(len(indices), BOTH), kinds)

    def get_state(self) -> dict[str, Any]:
        return {key: [x.get_state() for x in trackers] for key, trackers in self._trackers.items()}

    def restore_state(self, state: dict[str, Any]) -> None:
        for key, trackers in state.items():
            self._trackers[key] = [SeriesTracker.from_state(x, self._detector) for x in trackers]


def group_by_key(batch: Batch) -> Iterator[tuple[str, Ints]]:
    """Each key, with the indices of its rows."""
    if batch.keys is None:
        yield "", np.arange(len(batch))
        return
    codes, keys = pd.factorize(batch.keys)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    yield from zip(keys, groups, strict=True)
