"""Scanners whose events are sets of rows, such as regions and nodes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.collective.base import CollectiveDetector
from distad.detectors.estimator import with_parameters
from distad.detectors.scanner import Events, Scanner
from distad.detectors.thresholds import Threshold
from distad.sites import Sites
from distad.summaries.scores import Scored


@dataclass(frozen=True)
class Patterns(Events, ABC):
    """Events that rows belong to. `ids` has one representative row of each.

    `fields` maps a name to an array with one value for each pattern.
    """

    ids: Ints
    fields: dict[str, np.ndarray]

    def take_top(self, count: int) -> Self:
        fields = {name: values[:count] for name, values in self.fields.items()}
        return replace(super().take_top(count), ids=self.ids[:count], fields=fields)

    def count_requested(self, threshold: Threshold) -> int | None:
        """The number of patterns that `threshold` requests, or None for the default limit."""
        rate = threshold.contamination
        return threshold.top if rate is None else self.count_at_rate(rate)

    @abstractmethod
    def count_at_rate(self, rate: float) -> int:
        """The number of patterns to flag for the contamination `rate`; at least 1."""

    @abstractmethod
    def score_rows(self, data: Any) -> Scored:
        """The score of the pattern that each row belongs to; NaN for an incomplete row."""

    @abstractmethod
    def count_rows(self, data: Any) -> Ints:
        """The number of rows of `data` in each pattern."""

    @abstractmethod
    def score_overlap(self, other: Self, data: Any) -> Floats:
        """For each pattern, the highest score that `other` gives to its part of `data`."""

    @abstractmethod
    def format_reasons(self) -> list[str]: ...

    @abstractmethod
    def get_columns(self) -> dict[str, Any]:
        """The columns that these patterns add to the table of anomalies."""


@with_parameters
class PatternDetector(CollectiveDetector, Scanner[Sites]):
    """Searches partitions of rows that have `ids`, and returns every candidate."""

    def bind_columns(self, names: tuple[str, ...]) -> Self:
        """This detector with the parameters that follow from the column `names` resolved."""
        return self

    @staticmethod
    @abstractmethod
    def join_partitions(*parts: Any) -> Any:
        """Concatenate the values of partitions from `load_partitions`."""

    @abstractmethod
    async def find_events(self, data: Sites, top: int | None = None) -> Patterns:
        """Raises `TooFewRows` if `data` is too small to search."""
