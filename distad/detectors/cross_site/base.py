"""The base class of the cross-site scanners, and the table of events that they return."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from distad.detectors.cross_site.readings import Readings
from distad.detectors.estimator import with_parameters
from distad.detectors.scanner import Events, Scanner
from distad.detectors.traits import Traits
from distad.detectors.verdicts import VERDICTS, assign_verdicts
from distad.sites import Sites
from distad.sites.dataset import Dataset
from distad.summaries.scores import HIGHEST_SCORE

_COLUMN_TYPES = {"score": "float64", "verdict": "str", "sites": "str", "reason": "str"}


@dataclass(frozen=True, kw_only=True)
class CrossSiteTraits(Traits):
    """`uses_key` is whether the method requires a key column. The others reject one."""

    family: str = "cross-site"
    uses_key: bool = False

    @property
    def strategies(self) -> tuple[str, ...]:
        return (self.strategy,)


@dataclass(frozen=True)
class CrossSiteEvents(Events):
    """`table` has a row for each event. `heat` holds z-scores of shape (buckets, sites)."""

    # A score is negative where the Bonferroni bound exceeds 1, and such events are still ranked.
    min_score: ClassVar[float] = -HIGHEST_SCORE

    table: pd.DataFrame
    heat: pd.DataFrame | None = None

    @classmethod
    def from_table(
        cls, table: pd.DataFrame, limit: float, summary: dict[str, Any], heat: Any = None
    ) -> Self:
        """Sort `table` by descending `score`. Ties keep their order."""
        table = table.sort_values("score", ascending=False, kind="stable")
        return cls(table["score"].to_numpy(), limit, summary, table, heat)

    def take_top(self, count: int) -> Self:
        return replace(super().take_top(count), table=self.table.head(count))

    def select_flagged(self, top: int | None) -> Self:
        """The events above `select_limit(top)`, without ties beyond the first `top`."""
        flagged = self.select_above(self.select_limit(top))
        return flagged.take_top(top or len(flagged))


@with_parameters
class CrossSiteScanner(Scanner[Dataset]):
    """A method of `correlate`. A score is -log10 of a Bonferroni-corrected p-value."""

    traits: ClassVar[CrossSiteTraits]

    alpha: float = 0.05

    @property
    def significant_score(self) -> float:
        """An event that scores above this is significant at `alpha`."""
        return -math.log10(self.alpha)

    def get_min_score(self, top: int | None) -> float:
        """The score that a candidate must exceed. With `top`, any score qualifies."""
        return -math.inf if top else self.significant_score

    def load_partitions(self, dataset: Dataset) -> Sites:
        return dataset.derive(Readings.from_table, dataset.features, dataset.time, dataset.key)

    @abstractmethod
    async def find_events(self, data: Dataset, top: int | None = None) -> CrossSiteEvents: ...

    def describe_settings(self) -> dict[str, Any]:
        """A duration object is given as text, which JSON can hold."""
        return {
            name: value if isinstance(value, Real | None) else str(value)
            for name, value in super().describe_settings().items()
        }


def compute_score(p_value: Any, test_count: float) -> Any:
    """-log10 of `p_value`, after the Bonferroni correction for `test_count` tests."""
    return -np.log10(np.maximum(p_value, np.finfo(float).tiny)) - np.log10(test_count)


def build_event_table(
    records: list[tuple[Any, ...]], *subject_columns: str, last_column: str = ""
) -> pd.DataFrame:
    """Each record has the subject, score, local flag, sites, reason and any `last_column`.

    The local flag is whether any site would raise the event alone. It becomes the verdict.
    """
    columns = [*subject_columns, *_COLUMN_TYPES, *([last_column] if last_column else [])]
    table = pd.DataFrame(records, columns=columns)
    table["verdict"] = np.take(VERDICTS, assign_verdicts(table["verdict"].to_numpy(bool), True))
    return table.astype(_COLUMN_TYPES)
