"""The interface of a detector that fits a model across sites and then scores with it.

The units that it scores are rows or sequences. The strategies, thresholds and verdicts of a job
are written once, against this interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from distad.detectors.estimator import BaseDetector, with_parameters
from distad.detectors.parameters import Rate
from distad.sites import Sites
from distad.summaries.scores import Scored


@dataclass(frozen=True)
class ScoreQuery:
    """The units whose scores are needed: the `top` highest with their ties, and any `above`.

    `are_new` says that they are not the ones that the model was fitted on.
    """

    top: int = 0
    above: float = np.inf
    are_new: bool = False


@with_parameters
class ModelDetector(BaseDetector, ABC):
    """`contamination` is the fraction of the fitted units to flag."""

    # What `explain_scores` gives. Its class method `join` combines several.
    explanations_type: ClassVar[type[Any]]
    # Whether `scores` gives every unit even when a `ScoreQuery` asks for fewer.
    scores_every_row: ClassVar[bool] = True
    # Whether `default_limit` takes the units' scores, and not the units.
    limit_needs_scores: ClassVar[bool] = False

    contamination: Rate | None = None

    @abstractmethod
    async def fit_partitions(self, data: Sites, *, alone: bool = False) -> Self:
        """Fit the model. A site's own, fitted `alone`, raises `TooFewRows` on fewer units."""

    @abstractmethod
    async def scores(self, data: Sites, need: ScoreQuery | None = None) -> Sites:
        """Partitions of `Scored`, with every unit or at least those in `need`."""

    @abstractmethod
    async def default_limit(self, data: Sites) -> float:
        """The score above which a unit is flagged when no count is asked for."""

    @abstractmethod
    async def explain_scores(self, scorer: Any, data: Sites, listed: Scored) -> Any:
        """Why the `listed` units scored as they did. `scorer` is this model or a portable copy."""

    @staticmethod
    @abstractmethod
    async def sample_units(data: Sites, size: int, seed: int) -> Sites:
        """`size` of the units, drawn by identity and left in their partitions."""

    @staticmethod
    @abstractmethod
    def pool_units(parts: Sequence[Any]) -> Sites:
        """The values of some partitions as one site at the coordinator."""

    def join_local_units(self, data: Sites) -> Sites:
        """The partitions on which each site fits a model of its own."""
        return data

    async def make_portable(self) -> Any:
        """This model in a form that can be sent to sites that it was not fitted on."""
        return self
