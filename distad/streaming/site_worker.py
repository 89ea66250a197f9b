"""The actor of a watched site, which holds its reader and its scorer across rounds."""

import hashlib
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distad.errors import require
from distad.streaming.checkpoint import read_checkpoint, write_checkpoint
from distad.streaming.column_inference import InferredColumns
from distad.streaming.file_reader import FileReader
from distad.streaming.scorers import ClosedPeriod
from distad.streaming.settings import Layout, Settings
from distad.streaming.site_scorer import Flags, ModelUpdate, SiteScorer
from distad.streaming.source_reader import SourceReader
from distad.streaming.stdin_reader import StdinReader

# As a path, this means standard input or standard output.
STDIO_PATH = "-"

_WORKERS: weakref.WeakValueDictionary[tuple[str, str], SiteWorker] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class RoundReport:
    """`problems` describe skipped input. `late_features` have not been reported before."""

    row_count: int
    flags: Flags
    problems: list[str]
    warnings: list[str]
    late_features: list[str]
    has_new_cursors: bool
    has_ended: bool
    period: ClosedPeriod | None


class SiteWorker:
    def __init__(self, run_id: str, site: str, settings: Settings) -> None:
        self._site, self._settings = site, settings
        _WORKERS[run_id, site] = self

    def open_source(
        self, source: str, directory: str | None, once: bool, checkpoint: str | None, state: Any
    ) -> None:
        """`source` is relative to `directory`. `state` is this site's entry in `checkpoint`."""
        self._checkpoint, parse_options = checkpoint, self._settings.roles.reading
        if state and "slot" in state:
            token, path = state["token"], self._get_slot_path(state["slot"])
            state = read_checkpoint(path)
            require(state["token"] == token, f"{path} does not belong with {checkpoint}")
        self._scorer_state: dict[str, Any] | None = state and state["post"]
        cursors = state["marks"] if state else {}
        if source == STDIO_PATH:
            cursors = {key: replace(cursor, consumed_line=0) for key, cursor in cursors.items()}
            self._reader = SourceReader(StdinReader(parse_options), cursors)
        else:
            files = FileReader(source, directory, parse_options, once, cursors)
            self._reader = SourceReader(files, cursors)
        self._reader.reads_partial_lines = once and not checkpoint

    def enable_partial_lines(self) -> None:
        self._reader.reads_partial_lines = True

    def infer_columns(self) -> tuple[InferredColumns | None, bool]:
        """The columns if enough rows have arrived, and whether the source has ended."""
        return self._reader.infer_columns(self._settings.roles), self._reader.has_ended

    def start_scoring(self, layout: Layout, with_verdicts: bool) -> None:
        self._scorer = SiteScorer(layout, self._settings, with_verdicts)
        if self._scorer_state:
            self._scorer.restore_state(self._scorer_state)
        self._reader.features = self._scorer.features
        self._scorer_state, self._reported_feature_count = None, len(layout.features)

    def score_period(self, update: ModelUpdate | None) -> RoundReport:
        reader, features = self._reader, self._scorer.features
        scores, period = self._scorer.score_period(update, reader)
        report = RoundReport(
            row_count=sum(map(len, scores)),
            flags=self._scorer.pop_flags(),
            problems=reader.problems,
            warnings=features.warnings,
            late_features=features.names[self._reported_feature_count :],
            has_new_cursors=reader.has_new_cursors,
            has_ended=reader.has_ended,
            period=period,
        )
        reader.problems, features.warnings, reader.has_new_cursors = [], [], False
        self._reported_feature_count = len(features.names)
        return report

    def get_scorer(self) -> SiteScorer:
        return self._scorer

    def get_state(self) -> dict[str, Any]:
        return {"post": self._scorer.get_state(), "marks": self._reader.get_cursors()}

    def save_state(self, slot: int, token: str) -> None:
        """The state holds rows, so it is written at the site. `slot` must not be the live one."""
        path = self._get_slot_path(slot)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(self.get_state() | {"token": token}, path)

    def close(self) -> None:
        if hasattr(self, "_reader"):
            self._reader.block_reader.close()

    def _get_slot_path(self, slot: int) -> Path:
        site_hash = hashlib.sha256(self._site.encode(errors="replace")).hexdigest()[:12]
        return Path(f"{self._checkpoint}.{site_hash}.{slot}").expanduser()


def get_site_worker(run_id: str, site: str) -> SiteWorker:
    return _WORKERS[run_id, site]
