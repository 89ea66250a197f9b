"""Matrices that sites send about flagged points, each with its kind for the ledger."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np


@dataclass(frozen=True)
class ScoreRecords:
    """Records with positions and scores, but no value of a series."""

    payload_kind: ClassVar[str] = "scores"

    records: np.ndarray


@dataclass(frozen=True)
class ValueRecords(ScoreRecords):
    """Records that hold values of a series, or from which those can be computed."""

    payload_kind: ClassVar[str] = "rows"

    def __len__(self) -> int:
        return len(self.records)
