"""A site's own record of what it contributed and what it learned."""

import json
import os
import stat
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from distad.errors import InputError, make_printable

_MAX_VALUES_SHOWN = 64


class ContributionLog:
    """Lines of text, appended before each message is sent. Only the owner can read the file."""

    def __init__(self, path: Path) -> None:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            # The mode of `os.open` applies only to a new file.
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.fchmod(descriptor, 0o600)
        except OSError as error:
            raise InputError(
                f"the log {path} cannot be written: {error.strerror}; name another file with "
                "--federation-log"
            ) from None
        self._file = os.fdopen(descriptor, "w", buffering=1, encoding="utf-8")

    def write_line(self, text: str) -> None:
        self._file.write(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {make_printable(text)}\n")

    def write_value(self, verb: str, label: str, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic):
            omitted_count = value.size - _MAX_VALUES_SHOWN
            text = json.dumps(value.ravel()[:_MAX_VALUES_SHOWN].tolist())
            text += f" and {omitted_count:,} more" * (omitted_count > 0)
        else:
            text = json.dumps(value, ensure_ascii=False)
        self.write_line(f"  {verb} {label} = {text}")

    def close(self) -> None:
        self._file.close()
