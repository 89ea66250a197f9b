"""A site's models of the columns that start too late to be part of the shared model."""

from typing import Any, NamedTuple

import numpy as np

from distad.arrays import Floats, Ints
from distad.config.stream import Schedule
from distad.detectors.base import Detector
from distad.detectors.online.coverage import Coverage, select_columns
from distad.detectors.online.periods import LocalModel, find_nonempty_rows, pad_columns
from distad.io.rows import MAX_VALUE
from distad.summaries.scores import HIGHEST_SCORE


class LateScores(NamedTuple):
    """For each row its highest score, and the weights of its cells if it is flagged."""

    scores: Floats
    weights: Floats


class LateModels:
    """Columns that start together share a model, which sees only the rows where they have values.

    The shared model is not refitted, so it keeps its state and continues to score. `limit` is the
    user's. Without it, each score is divided by its model's limit, so that 1 is the threshold.
    """

    def __init__(self, detector: Detector, schedule: Schedule, limit: float | None) -> None:
        self._detector, self._schedule, self._limit = detector, schedule, limit
        self._models: list[tuple[Ints, LocalModel]] = []
        # The rows that have a value in a column without a model. There are fewer than a warm-up.
        self._pending = np.zeros((0, 0))

    def score_rows(self, values: Floats, shared_columns: Ints) -> LateScores:
        """Score and learn the columns of `values` that are not among `shared_columns`."""
        result = LateScores(np.full(len(values), np.nan), np.zeros(values.shape))
        unassigned = values.copy()
        unassigned[:, shared_columns] = np.nan
        is_infinite = np.any(np.abs(unassigned) > MAX_VALUE, axis=1)
        for columns, model in self._models:
            self._score_columns(model, columns, values, result)
            unassigned[:, columns] = np.nan
        self._assign_columns(unassigned, result)
        result.scores[is_infinite] = HIGHEST_SCORE
        return result

    def _assign_columns(self, unassigned: Floats, result: LateScores) -> None:
        """Create a model each time that the pending rows fill a warm-up."""
        width = unassigned.shape[1]
        values = np.vstack([pad_columns(self._pending, width), unassigned])
        warm_up = self._schedule.get_period_length(0, self._detector.min_rows(1))
        while len(rows := np.flatnonzero(find_nonempty_rows(values))) >= warm_up:
            coverage = Coverage.from_values(values[rows[:warm_up]], list(map(str, range(width))))
            columns = np.array(select_columns([coverage])).astype(np.int64)
            model = LocalModel(self._detector, self._schedule, len(columns))
            self._models.append((columns, model))
            self._score_columns(model, columns, values, result)
            values[:, columns] = np.nan
        self._pending = values[rows]

    def _score_columns(
        self, model: LocalModel, columns: Ints, values: Floats, result: LateScores
    ) -> None:
        """`result` is for the last rows of `values`. Any earlier ones are in the warm-up."""
        offset, values = len(values) - len(result.scores), values[:, columns]
        remaining = np.flatnonzero(find_nonempty_rows(values))
        while len(remaining):
            rows, remaining = np.split(remaining, [model.buffer.capacity])
            scores = model.buffer.score_rows(values[rows])
            if snapshot := model.buffer.snapshot:
                limit = snapshot.limit if self._limit is None else self._limit
                flagged = rows[scores > limit]
                weights = normalize_weights(snapshot.compute_weights(values[flagged]))
                result.weights[np.ix_(flagged - offset, columns)] = weights
                scores = scores / limit if self._limit is None else scores
                result.scores[rows - offset] = np.fmax(result.scores[rows - offset], scores)
            if not model.buffer.capacity:
                model.update_model(model.buffer.close_period())

    def get_state(self) -> dict[str, Any]:
        models = [(columns, model.get_state()) for columns, model in self._models]
        return {"models": models, "pending": self._pending}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._pending = state["pending"]
        for columns, model_state in state["models"]:
            model = LocalModel(self._detector, self._schedule, len(columns))
            model.restore_state(model_state)
            self._models.append((columns, model))


def normalize_weights(weights: Floats) -> Floats:
    """Scale each row to a maximum magnitude of 1, so that models' weights can be combined."""
    weights = np.nan_to_num(weights)
    largest = np.abs(weights).max(axis=1, keepdims=True, initial=0)
    return weights / np.where(largest > 0, largest, 1)
