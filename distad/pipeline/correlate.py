"""The job for cross-site scanners, which are the methods of `correlate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.config.correlate import CorrelateConfig
from distad.detectors.cross_site.base import CrossSiteScanner
from distad.detectors.registry import make_detector, select_detectors
from distad.detectors.verdicts import VERDICTS, Verdicts
from distad.errors import InputError, require, require_choice, require_count
from distad.io.columns import Column, list_default_features
from distad.pipeline.job import Job, JobConfig, LocalView, Outcome
from distad.sites import Sites
from distad.sites.dataset import ColumnRoles, Dataset
from distad.summaries.scores import Scored, TopKRows

_MAX_TOP = 10_000
_UNSUPPORTED_OPTIONS = ("contamination", "sample", "label", "context", "period", "joint", "keep")


def create_scanner(config: CorrelateConfig) -> CrossSiteScanner:
    """The scanner named by `config.method`, with the options that are its parameters."""
    methods = select_detectors(CrossSiteScanner)
    require_choice("--method", config.method, tuple(methods))
    options = {"alpha": config.alpha, "every": config.every, "limit": config.limit}
    parameters = {name: value for name, value in options.items() if value is not None}
    for name in parameters:
        require(hasattr(methods[config.method], name), f"{config.method} takes no --{name}")
    return make_detector(config.method, **parameters)


@dataclass(frozen=True, kw_only=True)
class CrossSiteRoles(ColumnRoles):
    """With a key, or with no numeric column, there are no features and rows are counted."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.categorical,
            "correlate takes no categories as features, so --categorical does not apply; "
            "to count the values of a column, use --key",
        )

    def choose_features(self, available: Sequence[Column]) -> tuple[str, ...]:
        roles = {self.resolve_role(role, available) for role in ("key", "site_column")}
        roles.update(self.list_time_columns(available))
        if self.columns is None and (
            self.key or roles.issuperset(list_default_features(available))
        ):
            return ()
        return super().choose_features(available)


@dataclass(frozen=True)
class CrossSiteJob(Job):
    detector: CrossSiteScanner

    @classmethod
    def from_options(
        cls, detector: Any, roles: ColumnRoles, config: JobConfig, parameters: dict[str, Any]
    ) -> Self:
        scanner = make_detector(detector, **parameters)
        scanner.check_parameters()
        name, uses_key = scanner.traits.name, scanner.traits.uses_key
        require(uses_key or roles.key is None, f"{name} takes no --key")
        require(roles.key or not uses_key, f"{name} needs --key, the column of entities")
        if config.top is not None:
            require_count("--top", config.top, maximum=_MAX_TOP)
        job = cls(scanner, CrossSiteRoles(**vars(roles)), config)
        job.reject_options(*_UNSUPPORTED_OPTIONS, *vars(config.rules))
        return replace(job, config=replace(config, keep=()))

    async def load(self, dataset: Dataset) -> Sites:
        return self.detector.load_partitions(dataset)

    async def find_anomalies(self, dataset: Dataset, with_plots: bool) -> Outcome:
        """`with_plots` has no effect, since the heat map needs no further messages."""
        scanner, top = self.detector, self.config.top
        strategy = self.choose_strategy(len(dataset.rows.names))
        candidates = await scanner.find_events(dataset, top)
        events = candidates.select_flagged(top)
        table = events.table.reset_index(drop=True)
        if dataset.missing_sites:
            table["missing_sites"] = ", ".join(dataset.missing_sites)
        codes = np.array([VERDICTS.index(verdict) for verdict in table["verdict"]], np.int64)
        flagged = Scored(np.arange(len(events)), events.scores)
        summary = {"method": scanner.traits.name, "alpha": scanner.alpha, "top": top}
        # These are not counted by row. `unused_cells` and `unused_sites` cover them.
        summary |= dict.fromkeys(["constant_columns", "incomplete_rows", "infinite_rows"])

        async def score_all() -> Sites:
            raise InputError(f"{scanner.traits.name} scores events, not rows; read `events`")

        return Outcome(
            detector=scanner,
            strategy=strategy,
            limits=dict.fromkeys(dataset.rows.names, candidates.select_limit(top)),
            flagged=TopKRows(len(flagged), len(flagged), flagged),
            view=LocalView(Verdicts.from_codes(flagged, codes, -np.inf)),
            score_all=score_all,
            anomalies=table,
            local_only=table.iloc[:0],
            summary=summary | {"events": len(events)} | events.summary,
            events=table,
            heat=events.heat,
        )
