"""An output directory that changes in one step, and only in the files that are ours."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distad.errors import InputError, require

SUMMARY = "summary.json"
REPORT = "report.html"
SCORES = "scores"
_FILES = (
    "anomalies.csv",
    "local_only.csv",
    "comparison.csv",
    "events.csv",
    "incidents.csv",
    REPORT,
    SUMMARY,
)


class OutputDirectory:
    """Checked when it is made, so that a long job does not end in a refusal."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool, scores: bool = False) -> None:
        self.given = Path(path).expanduser()
        self.path = self.given.absolute()
        self.overwrite = overwrite
        self._scores = scores
        nearest = next(
            directory for directory in (self.path, *self.path.parents) if directory.exists()
        )
        require(nearest.is_dir(), f"--out {self.given}: {nearest.name} is a file, not a directory")
        require(os.access(nearest, os.W_OK), f"--out {self.given}: the directory is not writable")
        self._list_previous_results()

    def _list_previous_results(self) -> list[Path]:
        names = [*_FILES, *([SCORES] if self._scores or self._has_own_scores() else [])]
        earlier = [self.path / name for name in names if os.path.lexists(self.path / name)]
        if earlier and not self.overwrite:
            raise InputError(
                f"{self.given} already holds {earlier[0].name}; replace it with --overwrite"
            )
        require(
            self.path / SCORES not in earlier or self._has_own_scores(),
            f"{self.given / SCORES} is not from an earlier run, so it is left alone; move it",
        )
        return earlier

    def _has_own_scores(self) -> bool:
        with suppress(OSError, ValueError, AttributeError):
            return json.loads((self.path / SUMMARY).read_bytes()).get(SCORES) == SCORES
        return False

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A staging directory, whose content replaces earlier results on success."""
        is_new = not self.path.exists()
        stage = (self.path.parent if is_new else self.path) / f".distad-{uuid.uuid4().hex}"
        stage.mkdir(parents=True)
        try:
            yield stage
            if is_new and not self.path.exists():
                stage.rename(self.path)
            else:
                self._swap_in(stage)
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    def _swap_in(self, stage: Path) -> None:
        """The summary leaves first and arrives last, so a directory that has one is whole."""
        fresh = sorted(stage.iterdir(), key=lambda path: path.name == SUMMARY)
        earlier = sorted(self._list_previous_results(), key=lambda path: path.name != SUMMARY)
        moves = [(path, stage / f"earlier-{path.name}") for path in earlier]
        moves += [(path, self.path / path.name) for path in fresh]
        done = []
        try:
            for source, target in moves:
                source.rename(target)
                done.append((source, target))
        except BaseException:
            for source, target in reversed(done):
                target.rename(source)
            raise
