"""The state of one site of a stream: its features, its scorer and its flagged rows."""

import math
from dataclasses import dataclass, replace
from datetime import timedelta, timezone
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.detectors.base import Detector
from distad.detectors.online.coverage import Coverage
from distad.detectors.online.learner import ModelSnapshot
from distad.detectors.online.periods import pad_columns
from distad.detectors.reasons import Reasons
from distad.detectors.registry import select_detectors
from distad.detectors.verdicts import VERDICTS
from distad.errors import require
from distad.io.rows import Rows
from distad.streaming.batch import Batch, BatchReader
from distad.streaming.features import Features
from distad.streaming.scorers import (
    MAX_SERIES,
    ClosedPeriod,
    Explanation,
    RowScorer,
    SeriesScorer,
    group_by_key,
)
from distad.streaming.settings import Layout, Settings

# An `Explanation` references a model until its weights are computed, so this bounds memory.
_MAX_LAZY_EXPLANATIONS = 128


@dataclass
class FlaggedBatch:
    """The flagged rows of a batch, with their indices in their source, site and series."""

    batch: Batch
    source_rows: Ints
    site_rows: Ints
    series_rows: Ints
    scores: Floats
    limit: float
    explanation: Explanation


@dataclass(frozen=True)
class Flags:
    """A site's message about its flagged rows, with their `cells` if alerts show any."""

    payload_kind: ClassVar[str] = "scores"

    entries: list[dict[str, Any]]
    cells: CellValues | None


@dataclass(frozen=True)
class CellValues:
    payload_kind: ClassVar[str] = "rows"

    rows: list[dict[str, Any]]

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class ModelUpdate:
    """A site's first update also has the `features` of the shared model, in its column order."""

    snapshot: ModelSnapshot
    features: list[str] | None


class SiteScorer:
    def __init__(self, layout: Layout, settings: Settings, with_verdicts: bool) -> None:
        self._layout, self.features = layout, Features(layout, settings.roles)
        self.scorer = (
            RowScorer(layout, settings, with_verdicts)
            if layout.detector in select_detectors(Detector)
            else SeriesScorer(layout, settings)
        )
        self.flagged_batches: list[FlaggedBatch] = []
        self._row_count = self._flag_count = 0
        self._row_counts_by_key: dict[str, int] = {}

    @property
    def _row_scorer(self) -> RowScorer:
        assert isinstance(self.scorer, RowScorer)
        return self.scorer

    def measure_coverage(self) -> Coverage:
        """The coverage of the last closed period, before `set_shared_features`."""
        period, names = self._row_scorer.buffer.previous, self.features.names
        assert period is not None
        return Coverage.from_values(pad_columns(period.values, len(names)), names)

    def set_shared_features(self, names: list[str]) -> None:
        columns = np.array(self.features.add_names(names))
        self._row_scorer.set_shared_columns(columns, len(self.features.names))

    def get_inliers(self, first_id: int, trim: bool) -> Rows:
        rows = self._row_scorer.buffer.get_inliers(trim)
        return replace(rows, ids=rows.ids + first_id)

    def score_period(
        self, update: ModelUpdate | None, reader: BatchReader
    ) -> tuple[list[Floats], ClosedPeriod | None]:
        """Apply `update`, and score the rows of `reader` up to the end of the current period.

        Returns the scores of each batch, and the period if it has ended.
        """
        if update:
            if update.features:
                self.set_shared_features(update.features)
            self._row_scorer.buffer.snapshot = update.snapshot
        scorer, scores, capacity = self.scorer, [], self.scorer.capacity
        while capacity and (batch := reader.read_batch(capacity)) is not None:
            scores.append(self.score_batch(batch))
            capacity -= len(batch)
        if capacity or not isinstance(scorer, RowScorer):
            return scores, None
        return scores, scorer.close_period()

    def score_batch(self, batch: Batch) -> Floats:
        """Score at most `scorer.capacity` rows. Trailing late features may be absent."""
        if batch.values.shape[1] < (width := len(self.features.names)):
            batch = replace(batch, values=pad_columns(batch.values, width))
        scores, limit = self.scorer.score_batch(batch), self.scorer.limit
        series_rows = None if batch.keys is None else self._assign_series_rows(batch)
        if len(indices := (scores > limit).nonzero()[0]):
            flagged, site_rows = batch.select_rows(indices), self._row_count + indices
            source_rows = site_rows if batch.first_row is None else batch.first_row + indices
            rows = (
                source_rows,
                site_rows,
                site_rows if series_rows is None else series_rows[indices],
            )
            explanation = self.scorer.explain_rows(flagged, indices)
            pending = self.flagged_batches
            pending.append(FlaggedBatch(flagged, *rows, scores[indices], limit, explanation))
            if len(pending) > _MAX_LAZY_EXPLANATIONS:
                pending[-1 - _MAX_LAZY_EXPLANATIONS].explanation.compute_weights()
            self._flag_count += len(indices)
        self._row_count += len(scores)
        return scores

    def _assign_series_rows(self, batch: Batch) -> Ints:
        """The index of each row among all rows with its key."""
        indices, counts = np.empty(len(batch), np.int64), self._row_counts_by_key
        for key, rows in group_by_key(batch):
            start = counts.get(key, 0)
            indices[rows], counts[key] = start + np.arange(len(rows)), start + len(rows)
        require(len(counts) <= MAX_SERIES, f"--key has over {MAX_SERIES:,} values")
        return indices

    def pop_flags(self) -> Flags:
        """Describe and clear `flagged_batches`."""
        flagged, self.flagged_batches, names = self.flagged_batches, [], self.features.names
        if not flagged:
            return Flags([], None)
        values = np.vstack([pad_columns(x.batch.values, len(names)) for x in flagged])
        weights = [pad_columns(x.explanation.compute_weights(), len(names)) for x in flagged]
        rows = Rows.from_values(values)
        reasons = Reasons.from_contributions(rows, np.vstack(weights)[~rows.mask_infinite()])
        entries = [_create_entry(x, index) for x in flagged for index in range(len(x.batch))]
        for entry, reason in zip(entries, reasons.format_texts(rows.ids, names), strict=True):
            entry["reason"] = reason
        if not (self._layout.kept_columns or self._layout.shows_features):
            return Flags(entries, None)
        return Flags(
            entries, CellValues([row for x in flagged for row in self._get_cells(x.batch)])
        )

    def _get_cells(self, batch: Batch) -> list[dict[str, Any]]:
        layout, values = self._layout, pad_columns(batch.values, len(self.features.names))
        rows = [dict(zip(self.features.names, row, strict=True)) for row in values.tolist()]
        if batch.cells is not None:
            rows = [a | b for a, b in zip(rows, batch.cells.to_pylist(), strict=True)]
        late_names = self.features.late_names if layout.shows_features else []
        return [
            {name: _to_json_value(row[name]) for name in layout.kept_columns}
            | {name: _to_json_value(row[name]) for name in late_names if not math.isnan(row[name])}
            for row in rows
        ]

    def get_state(self) -> dict[str, Any]:
        return {
            "judge": self.scorer.get_state(),
            "features": self.features.get_state(),
            "rows": self._row_count,
            "flagged": self._flag_count,
            "key_rows": self._row_counts_by_key,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self.scorer.restore_state(state["judge"])
        if "features" in state:
            self.features.restore_state(state["features"])
        self._row_count, self._flag_count = state["rows"], state["flagged"]
        self._row_counts_by_key = state["key_rows"]


def _create_entry(flagged: FlaggedBatch, index: int) -> dict[str, Any]:
    batch, time, offset, formatted_time = flagged.batch, math.nan, 0, None
    if (axis := batch.time_axis) and axis.clock and np.isfinite(axis.times[index]):
        time, offset = float(axis.times[index]), int(axis.offsets[index])
        formatted_time = int(time) if time.is_integer() else time
        if axis.clock.is_clock:
            zone = None if axis.clock.zone is None else timezone(timedelta(seconds=offset))
            formatted_time = pd.Timestamp(formatted_time, unit="us", tz=zone).isoformat()
    return {
        "source": batch.source,
        "row": int(flagged.source_rows[index]),
        "line": None if batch.lines is None else int(batch.lines[index]),
        "time": formatted_time,
        "key": None if batch.keys is None else batch.keys[index],
        "score": float(flagged.scores[index]),
        "limit": float(flagged.limit),
        "verdict": VERDICTS[flagged.explanation.verdicts[index]],
        "kind": flagged.explanation.kinds and flagged.explanation.kinds[index],
        "file_id": batch.file_id,
        "index": int(flagged.site_rows[index]),
        "moment": [int(flagged.series_rows[index]), time, offset],
    }


def _to_json_value(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, bool | int | float | str | None) else str(value)
