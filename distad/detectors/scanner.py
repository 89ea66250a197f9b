"""The interface of a detector that searches the whole data set for events and keeps no model.

An event is a finding that spans many rows: a region, a node, a time window, a key or a site.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from distad.arrays import Floats
from distad.detectors.estimator import BaseDetector, with_parameters
from distad.detectors.parameters import Rate
from distad.sites import Sites
from distad.sites.dataset import Dataset
from distad.summaries.scores import get_tie_tolerance


@dataclass(frozen=True)
class Events:
    """Candidate events by descending score. Those that score above `limit` are significant.

    `summary` holds entries for the result's summary.
    """

    payload_kind: ClassVar[str] = "scores"
    # Only scores above this are flagged, whatever count is requested.
    min_score: ClassVar[float] = 0.0

    scores: Floats
    limit: float
    summary: dict[str, Any]

    def __len__(self) -> int:
        return len(self.scores)

    def take_top(self, count: int) -> Self:
        """The first `count` events. A subclass also truncates its own arrays."""
        return replace(self, scores=self.scores[:count])

    def select_above(self, limit: float) -> Self:
        return self.take_top(int(np.count_nonzero(self.scores > limit)))

    def select_limit(self, count: int | None) -> float:
        """The limit that flags the top `count` events and their ties; `limit` if that is None."""
        if count is None:
            return self.limit
        cutoff = self.scores[count - 1] if count <= len(self) else self.min_score
        return max(self.min_score, float(cutoff - get_tie_tolerance(cutoff)))


@with_parameters
class Scanner[Data](BaseDetector, ABC):
    """`alpha` is the probability of flagging any event in data that contains none."""

    alpha: Rate = 0.01

    @abstractmethod
    def load_partitions(self, dataset: Dataset) -> Sites:
        """The partitions that the search reads. Computing them validates every cell in use."""

    @abstractmethod
    async def find_events(self, data: Data, top: int | None = None) -> Events:
        """Candidates that include the `top` best or, if `top` is None, all significant events."""
