"""Checkpoint files, which hold the state of a stream.

The keys of every `get_state` dict are part of the file format, and differ from the attribute names.
At the top level, `asked` has the options, `hub` the coordinator's state, and `sites` each site's:
its scorer under `post`, and its file cursors under `marks`.
"""

import os
from pathlib import Path
from typing import Any

import distad.detectors.online.model_pool

# Importing these modules registers the schemas of every type in a checkpoint.
import distad.detectors.online.periods
import distad.streaming.cursors
import distad.streaming.settings  # noqa: F401
from distad.serialization.file_format import FileFormat
from distad.serialization.migrations import migrate_header

FORMAT_VERSION = 2
# A checkpoint holds recent rows, so only its owner may read it.
_FILE_FORMAT = FileFormat(
    b"distad-watch", FORMAT_VERSION, "checkpoint", {1: migrate_header}, permissions=0o600
)


def write_checkpoint(state: dict[str, Any], path: str | os.PathLike[str]) -> None:
    target = Path(path).expanduser()
    # The temporary name is fixed, so that files left by killed processes do not accumulate.
    _FILE_FORMAT.write_value(state, target, f".{target.name}.draft")


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    with _FILE_FORMAT.open_value(Path(path).expanduser()) as state:
        return state
