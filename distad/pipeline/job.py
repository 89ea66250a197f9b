"""What a job is for any kind of detector, and the settings that all kinds share."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd

from distad.arrays import Ints
from distad.config.detection import DetectionConfig
from distad.config.incidents import IncidentRules
from distad.detectors.estimator import BaseDetector
from distad.detectors.thresholds import Threshold
from distad.detectors.traits import DATA_EXCHANGE, MODEL_EXCHANGE, STRATEGIES, Traits
from distad.detectors.verdicts import Verdicts
from distad.errors import InputError, require, require_choice
from distad.io.memory import reset_index_levels
from distad.sites import Sites
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.sources import is_by_site
from distad.summaries.scores import Scored, TopKRows


@dataclass(frozen=True, kw_only=True)
class JobConfig(DetectionConfig):
    """The user's options, with what a fitted model adds: `is_fitted` and its own `fixed_limit`.

    `with_diagnosis` looks for differing sites and groups among the flagged rows.
    """

    rules: IncidentRules = field(default_factory=IncidentRules)
    is_fitted: bool = False
    fixed_limit: float | None = None
    with_diagnosis: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        Threshold(self.top, self.contamination)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        config = super().from_arguments(arguments)
        return replace(config, rules=IncidentRules.from_arguments(arguments))

    @property
    def threshold(self) -> Threshold:
        return Threshold(self.top, self.contamination, self.fixed_limit)

    @property
    def has_count(self) -> bool:
        """Whether the user asked for a number or a fraction of flags."""
        return self.top is not None or self.contamination is not None

    @property
    def list_size(self) -> int:
        return max(self.max_listed, self.top or 0)

    def inherit_threshold(self, model: Any) -> Self:
        """Without a count of its own: a fitted model's limit, or another's `contamination`."""
        if self.has_count:
            return self
        if self.is_fitted:
            return replace(self, fixed_limit=model.limit_)
        return replace(self, contamination=model.contamination)


@dataclass(frozen=True)
class LocalView:
    """What the sites' own models make of the flags.

    `local_only` are the units that their site flags and the global model clears, and
    `explanations` are theirs. `local_scores` are the listed flags', if they were asked for.
    """

    verdicts: Verdicts
    local_only: TopKRows = field(default_factory=lambda: TopKRows(0, 0, Scored.join([])))
    explanations: Any = None
    small_sites: tuple[str, ...] = ()
    local_scores: Scored | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What any job finds. `summary` has the entries that only its kind has, or that it overrides.

    `detector` is None under the local strategy. `limits` has each site's, which is NaN at a site
    too small for a model of its own. `score_all` gives partitions of `Scored` with every row.
    `incident_ranks` has each raised incident's first and last rank in order of key and time.
    `events` and `heat` are set only by the methods of `correlate`.
    """

    detector: BaseDetector | None
    strategy: str
    limits: dict[str, float]
    flagged: TopKRows
    view: LocalView
    score_all: Callable[[], Awaitable[Sites]]
    anomalies: pd.DataFrame
    local_only: pd.DataFrame
    summary: dict[str, Any]
    highlights: pd.DataFrame | None = None
    incidents: pd.DataFrame | None = None
    incident_ranks: Ints | None = None
    plot_data: Any = None
    events: pd.DataFrame | None = None
    heat: pd.DataFrame | None = None


@dataclass(frozen=True)
class Job(ABC):
    """The part of the pipeline that depends on what is scored: rows, series, sequences or patterns.

    `roles` says how to open the data for `detector`.
    """

    detector: Any
    roles: ColumnRoles
    config: JobConfig

    @property
    def traits(self) -> Traits:
        return self.detector.traits

    @property
    def strategies(self) -> tuple[str, ...]:
        """Those that can run, starting with the detector's own."""
        return self.traits.strategies

    def bind_data(self, data: Any) -> tuple[Job, Any]:
        """This job and the user's `data`, each adapted to the other."""
        return self, self.adapt_data(data)

    def adapt_data(self, data: Any) -> Any:
        """The user's data as tables. A pandas index can be the time, the key or a context."""
        if is_by_site(data):
            return {site: self.adapt_data(table) for site, table in data.items()}
        contexts = (name.partition(":")[0] for name in self.roles.context_columns)
        time = self.roles.time
        parts = time.split(",") if isinstance(time, str) and "," in time else []
        return reset_index_levels(data, [time, *parts, self.roles.key, *contexts])

    def choose_strategy(self, site_count: int) -> str:
        name, strategies, named = self.traits.name, self.strategies, self.config.strategy
        strategy, usable = named or strategies[0], ", ".join(strategies)
        require_choice("--strategy", strategy, STRATEGIES)
        require(
            named or strategy == MODEL_EXCHANGE or site_count == 1,
            f"{name} needs rows from other sites, so name a --strategy: {usable}",
        )
        require(
            strategy in strategies or site_count == 1,
            f"{name} cannot run under {strategy}; it can use {usable}",
        )
        require(
            self.config.sample is None or strategy == DATA_EXCHANGE,
            f"--sample applies only to --strategy {DATA_EXCHANGE}",
        )
        return strategy if strategy in strategies else strategies[0]

    def reject_options(self, *names: str) -> None:
        """Raise for any of these options that the user gave."""
        given = vars(self.roles) | vars(self.config) | vars(self.config.rules)
        for name in names:
            require(
                given[name] == vars(IncidentRules()).get(name),
                f"--{name.replace('_', '-')} does not apply to {self.traits.name}",
            )

    @abstractmethod
    async def load(self, dataset: Dataset) -> Sites:
        """The partitions that the detector reads. Computing them checks every cell in use."""

    @abstractmethod
    async def find_anomalies(self, dataset: Dataset, with_plots: bool) -> Outcome:
        """`with_plots` also gathers what a report draws."""

    def explain_unmergeable(self) -> str | None:
        """Why a model file of this job could not be merged, if that is known before the fit."""
        return None

    def fit_model(self, dataset: Dataset) -> None:
        """Fit `detector`, so that it can be saved."""
        raise InputError(
            f"{self.traits.name} judges the data as a whole and keeps no model; use detect"
        )
