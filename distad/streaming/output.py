"""The result of `watch`, and the destinations of its alerts."""

import fnmatch
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from distad.errors import require
from distad.io.storage import is_hidden
from distad.streaming.coordinator import Alert
from distad.streaming.site_worker import STDIO_PATH

_MAX_RETAINED_ALERTS = 100_000
_MAX_ALERT_BYTES = 1 << 24


@dataclass(frozen=True)
class WatchResult:
    """`alerts` are the last 100,000, if they went to no `out` or `on_alert`."""

    alerts: pd.DataFrame
    summary: dict[str, Any]
    traffic: pd.DataFrame


def check_output_path(out: Path, sources: dict[str, str], checkpoint: str | None) -> None:
    is_shared = checkpoint and Path(checkpoint).expanduser().resolve() == out
    require(not is_shared, "--out and --checkpoint must be different files")
    for source in sources.values():
        path = Path(source).expanduser().resolve()
        is_inside = out.is_relative_to(path) or fnmatch.fnmatch(str(out), str(path))
        require(
            source == STDIO_PATH or not is_inside or (out != path and is_hidden(out.name)),
            f"the alerts would be read back as rows of {source}; put --out somewhere else",
        )


@contextmanager
def open_alert_file(out: str | os.PathLike[str] | None) -> Iterator[TextIO | None]:
    if out in (None, STDIO_PATH):
        yield None if out is None else sys.stdout
        return
    path = Path(str(out)).expanduser()
    require(path.parent.is_dir(), f"{path.parent}: no such directory")
    require(not path.is_dir(), f"{path} is a directory; --out names the file of alerts")
    if path.is_file():
        with path.open("r+b") as raw:
            raw.seek(max(0, path.stat().st_size - _MAX_ALERT_BYTES))
            tail = raw.read().rpartition(b"\n")[2]
            # A killed run may have left a partial alert, which this run will write again.
            require(b'{"id": "'.startswith(tail[:8]), f"{path} holds something other than alerts")
            if tail:
                raw.truncate(raw.tell() - len(tail))
    with path.open("a", encoding="utf-8") as file:
        yield file


class AlertSink:
    def __init__(self, file: TextIO | None, on_alert: Callable[[Alert], object] | None) -> None:
        self._file = file
        self.retained: deque[Alert] = deque(maxlen=0 if file else _MAX_RETAINED_ALERTS)
        self._on_alert = on_alert or self.retained.append

    def write_alerts(self, alerts: list[Alert]) -> None:
        if self._file and alerts:
            self._file.write("".join(json.dumps(alert) + "\n" for alert in alerts))
            self._file.flush()
        for alert in alerts:
            self._on_alert(alert)

    def sync_file(self) -> None:
        """Make the alerts durable, before a checkpoint records their rows as consumed."""
        if self._file and self._file is not sys.stdout and Path(self._file.name).is_file():
            os.fsync(self._file.fileno())
