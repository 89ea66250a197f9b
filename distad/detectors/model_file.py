"""The model file format, and writing it. This module imports no detector."""

import os
import uuid
from pathlib import Path
from typing import Any

from distad.serialization.file_format import FileFormat
from distad.serialization.migrations import migrate_model_header

MODEL_FORMAT = FileFormat(b"distad-model", 2, "model", {1: migrate_model_header}, max_bytes=1 << 30)


def write_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Write the part of `model.get_stored_state()` that its schema declares. Redact it first."""
    stored = object.__new__(type(model))
    vars(stored).update(model.get_stored_state())
    MODEL_FORMAT.write_value(stored, Path(path).expanduser(), f".distad-{uuid.uuid4().hex}")
