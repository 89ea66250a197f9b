"""A site's rows under a point detector: scored on arrival, and buffered until their period ends."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.backends.ledger import COORDINATOR
from distad.config.stream import Schedule
from distad.detectors.base import Detector
from distad.detectors.model import score_rows
from distad.detectors.online.learner import Learner, ModelSnapshot
from distad.detectors.online.window_summary import (
    WindowSummary,
    compute_cutoff,
    compute_stream_limit,
    estimate_bulk,
    rescale_trees,
)
from distad.errors import TooFewRows, require
from distad.io.rows import MAX_VALUE, Rows
from distad.kernels.compiler import kernel
from distad.kernels.tiles import REORDER
from distad.serialization.schemas import with_schema
from distad.sites import Sites, run
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.moments import Moments
from distad.summaries.scores import HIGHEST_SCORE

_MAX_BUFFERED_CELLS = 1 << 26
# A flag rate above this in every tenth of a period indicates a permanent change.
REFIT_FLAG_RATE = 0.2
_MAX_TRIMMING_PASSES, _CONVERGED_FRACTION = 2, 0.005
# In multiples of the 90th percentile of a column's absolute deviations from its median.
_GROSS_ERROR_THRESHOLD = 4.0


@with_schema("Period", "values scores kept=is_inlier")
@dataclass
class Period:
    """Only the rows with `is_inlier` are learned."""

    values: Floats
    scores: Floats
    is_inlier: Bools


class PeriodBuffer:
    """The current period has `length` rows of `width` columns, of which `capacity` are unfilled."""

    def __init__(self, detector: Detector, schedule: Schedule, width: int) -> None:
        self._detector, self._schedule = detector, schedule
        self.snapshot: ModelSnapshot | None = None
        self.previous: Period | None = None
        self._is_trimmed = False
        self._row_count = 0
        # Columns that are added later do not lengthen the warm-up, or it would depend on batches.
        self._min_rows = detector.min_rows(width)
        self._start_period(width)

    def _start_period(self, width: int) -> None:
        length = self._schedule.get_period_length(self._row_count, self._min_rows)
        require(
            width * max(self._schedule.every, length) <= _MAX_BUFFERED_CELLS,
            f"a period is over the limit of {_MAX_BUFFERED_CELLS:,} cells; "
            "lower --every or --warm-up",
        )
        self.width, self.length, self.capacity = width, length, length
        values = np.empty((length, width))
        self._current = Period(values, np.full(length, np.nan), np.ones(length, bool))
        self._read_only_values = _make_read_only(values)

    def get_buffered_values(self) -> Floats:
        """The rows of the previous and the current period."""
        current = self._current.values[: self.length - self.capacity]
        return np.vstack([self.previous.values, current]) if self.previous else current

    def set_columns(self, columns: Ints) -> None:
        """Keep only `columns`, before there is a model. An index past `width` adds a column."""
        state, width = self.get_state(), max(self.width, int(columns.max()) + 1)
        for period in filter(None, [state["begun"], self.previous]):
            period.values = pad_columns(period.values, width).take(columns, axis=1)
        if self.previous:
            self.previous.is_inlier = ~_find_gross_errors(self.previous.values)
        self.restore_state(state | {"is_cleaned": False})

    def score_rows(self, values: Floats) -> Floats:
        """Score and buffer at most `capacity` rows."""
        period, snapshot, start = self._current, self.snapshot, self.length - self.capacity
        span = slice(start, start + len(values))
        period.values[span] = values
        values = self._read_only_values[span]
        if snapshot is None:
            scores = np.where(np.any(np.abs(values) > MAX_VALUE, axis=1), HIGHEST_SCORE, np.nan)
        elif _is_bounded(values):
            scores = snapshot.model._score(values)
        else:
            scores = score_rows(Rows.from_values(values), snapshot.model).scores
        period.scores[span] = scores
        if snapshot:
            period.is_inlier[span] = scores <= snapshot.cutoff
        self.capacity -= len(values)
        return scores

    def close_period(self) -> WindowSummary | None:
        """End a full period. Returns None unless there is a model that describes its rows."""
        period = self.previous = self._current
        length, self._is_trimmed = self.length, False
        self._row_count += length
        self._start_period(self.width)
        inlier_counts = period.is_inlier[: length - length % 10].reshape(10, -1).sum(axis=1)
        if self.snapshot is None or inlier_counts.max() < (1 - REFIT_FLAG_RATE) * (length // 10):
            period.is_inlier[:] = ~_find_gross_errors(period.values)
            return None
        rows = _create_rows(period.values.compress(period.is_inlier, axis=0))
        scores = period.scores[period.is_inlier]
        if not rows.clean:
            is_nonempty = find_nonempty_rows(rows.values)
            rows, scores = rows.take(is_nonempty), scores[is_nonempty]
            length -= int(np.sum(~is_nonempty))
        return WindowSummary.from_rows(rows, scores[~np.isnan(scores)], length, self.snapshot.model)

    def get_inliers(self, trim: bool) -> Rows:
        """The inliers of the previous period. With `trim`, a fit on those rows selects them anew.

        That fit is local, since the difference between two summaries would reveal single rows.
        """
        assert self.previous is not None
        rows = _create_rows(self.previous.values)
        # An empty row is scored, but learning its imputed values would narrow the model.
        is_nonempty = find_nonempty_rows(rows.values)
        is_inlier = self.previous.is_inlier & is_nonempty
        if trim and not self._is_trimmed:
            for _ in range(_MAX_TRIMMING_PASSES):
                if (fitted := self._fit_local_model(rows.take(is_inlier))) is None:
                    break
                model, limit = fitted
                scores = score_rows(rows, model).scores
                cutoff = compute_cutoff(model, limit, np.sort(scores[is_inlier]))
                was_inlier, is_inlier = is_inlier, is_nonempty & (scores <= cutoff)
                if np.count_nonzero(is_inlier != was_inlier) <= _CONVERGED_FRACTION * len(rows):
                    break
            self.previous.is_inlier, self._is_trimmed = is_inlier, True
        return rows.take(is_inlier & (is_inlier.sum() >= MIN_PINNED_ROWS))

    def _fit_local_model(self, rows: Rows) -> tuple[Detector, float] | None:
        """A model of `rows` and its limit, or None if there are too few rows."""
        if self.snapshot and rows.clean and len(rows) >= self._detector.min_rows(self.width):
            moments = Moments.from_rows(rows)
            if trees := rescale_trees(self.snapshot.model, moments):
                trees.set_masses(trees.compute_masses(rows.values))
                return trees, trees.compute_stream_limit(
                    estimate_bulk(np.sort(trees._score(rows.values)))
                )
        sites = Sites.holding(rows)
        try:
            model = run(self._detector.clone_unfitted().fit_partitions(sites, alone=True))
        except TooFewRows:
            return None
        return model, run(compute_stream_limit(model, sites))

    def get_state(self) -> dict[str, Any]:
        filled = (array[: self.length - self.capacity] for array in vars(self._current).values())
        return {
            "seen": self._row_count,
            "begun": Period(*filled),
            "last": self.previous,
            "is_cleaned": self._is_trimmed,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._row_count, self.previous, current = state["seen"], state["last"], state["begun"]
        self._is_trimmed = state["is_cleaned"]
        self._start_period(current.values.shape[1])
        for name, array in vars(current).items():
            getattr(self._current, name)[: len(array)] = array
        self.capacity -= len(current.values)


class LocalModel:
    """A model that learns from one site's rows only."""

    def __init__(self, detector: Detector, schedule: Schedule, width: int) -> None:
        self.buffer = PeriodBuffer(detector, schedule, width)
        self.learner = Learner(detector, schedule)

    def update_model(self, summary: WindowSummary | None) -> None:
        """Learn the period that `buffer` has closed, whose summary is `summary`."""
        run(self.learner.update_model({COORDINATOR: summary}, self._get_inliers))
        self.buffer.snapshot = self.learner.snapshot

    def _get_inliers(self, trim: bool) -> Sites:
        return Sites.holding(self.buffer.get_inliers(trim))

    def get_state(self) -> dict[str, Any]:
        return {"periods": self.buffer.get_state(), "learner": self.learner.get_state()}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.buffer.restore_state(state["periods"])
        self.learner.restore_state(state["learner"])
        self.buffer.snapshot = self.learner.snapshot


def pad_columns(values: Floats, width: int) -> Floats:
    """Append empty columns up to `width`."""
    if values.shape[1] == width:
        return values
    return np.hstack([values, np.full((len(values), width - values.shape[1]), np.nan)])


def find_nonempty_rows(values: Floats) -> Bools:
    return ~np.isnan(values).all(axis=1)


def _make_read_only(values: Floats) -> Floats:
    view = values.view()
    view.flags.writeable = False
    return view


def _create_rows(values: Floats) -> Rows:
    values = _make_read_only(values)
    return Rows(values, np.arange(len(values)), _is_bounded(values))


def _find_gross_errors(values: Floats) -> Bools:
    """A mask of the rows with a value so far from its column's median that it would bias a fit."""
    values = np.where(np.abs(values) <= MAX_VALUE, values, np.nan)
    counts, columns = np.sum(~np.isnan(values), axis=0), np.arange(values.shape[1])
    deviations = np.abs(values - np.sort(values, axis=0)[counts // 2, columns])
    scales = np.sort(deviations, axis=0)[9 * counts // 10, columns]
    return np.any((deviations > _GROSS_ERROR_THRESHOLD * scales) & (scales > 0), axis=1)


@kernel(fastmath=REORDER)
def _is_bounded(values: Floats) -> bool:
    """Whether no cell is NaN, or large enough for a score to overflow."""
    cells, total = values.reshape(-1), 0.0
    for index in range(len(cells)):
        total += abs(cells[index])
    return total < 1e100
