"""The job for regions and graphs: a global search, and local searches for the verdicts."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from distad.arrays import Bools, Ints
from distad.detectors.collective.base import CollectiveRoles
from distad.detectors.collective.graph import Nodes
from distad.detectors.collective.lists import is_nested_list
from distad.detectors.collective.patterns import PatternDetector, Patterns
from distad.detectors.registry import make_detector
from distad.detectors.scanner import Events
from distad.detectors.thresholds import Threshold
from distad.detectors.traits import LOCAL, MODEL_EXCHANGE
from distad.detectors.verdicts import (
    UNKNOWN,
    VERDICTS,
    Verdicts,
    assign_verdicts,
    choose_default_verdict,
)
from distad.errors import InputError, TooFewRows, require
from distad.io.columns import make_array_names
from distad.pipeline.job import Job, JobConfig, LocalView, Outcome
from distad.pipeline.listing import AnomalyTableBuilder, fetch_keys
from distad.pipeline.strategies import leave_unscored, scatter_scores
from distad.sites import Sites, run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.shuffle import hold_values, join_by_site, map_with_site_value
from distad.summaries.scores import Scored, TopKRows

_ScoreAll = Callable[[], Awaitable[Sites]]


@dataclass(frozen=True)
class _Flags:
    """Patterns, each with the code of its verdict and the sites that hold its rows."""

    patterns: Patterns
    codes: Ints
    sites: Sequence[str]


@dataclass(frozen=True)
class _SearchResult:
    """The global flags, the local-only flags, and each site's limit."""

    flags: list[_Flags]
    limits: dict[str, float]
    score_all: _ScoreAll
    local_only: Sequence[_Flags] = ()
    small_sites: tuple[str, ...] = ()


@dataclass(frozen=True)
class PatternJob(Job):
    detector: PatternDetector

    @classmethod
    def from_options(
        cls, detector: Any, roles: ColumnRoles, config: JobConfig, parameters: dict[str, Any]
    ) -> Self:
        scanner = make_detector(detector, **{"seed": config.seed, **parameters})
        scanner.check_parameters()
        require(config.sample is None, f"{scanner.traits.name} needs every row, so drop --sample")
        job = cls(scanner, CollectiveRoles(**vars(roles), detector=scanner), config)
        job.reject_options("time", "key", "context", "period", "joint", *vars(config.rules))
        return job

    def adapt_data(self, data: Any) -> Any:
        """Convert a list of tuples to a frame, since it may hold strings."""
        if not (is_nested_list(data) and len(data)):
            return super().adapt_data(data)
        frame = pd.DataFrame(data)
        return frame.set_axis(make_array_names(frame.shape[1]), axis=1)

    async def load(self, dataset: Dataset) -> Sites:
        return self.detector.bind_columns(dataset.features).load_partitions(dataset)

    async def find_anomalies(self, dataset: Dataset, with_plots: bool) -> Outcome:
        """`with_plots` has no effect, since the report plots only the listed anomalies."""
        config, scanner = self.config, self.detector.bind_columns(dataset.features)
        strategy = self.choose_strategy(len(dataset.rows.names))
        search = await _search_sites(scanner.load_partitions(dataset), scanner, strategy, config)
        flags = search.flags
        anomalies, flagged = await _build_table(dataset, config, flags, VERDICTS)
        local_only, local_rows = anomalies.iloc[:0], TopKRows(0, config.list_size, Scored.join([]))
        if any(np.any(part.codes >= 0) for part in search.local_only):
            local_only, local_rows = await _build_table(
                dataset, config, search.local_only, ("local-only",)
            )
        counts = np.bincount(
            np.concatenate([part.codes for part in flags]), minlength=len(VERDICTS)
        )
        verdicts = replace(Verdicts.from_constant(UNKNOWN, flagged), counts=counts)
        summary = flags[0].patterns.summary
        if len(flags) > 1:
            summary = {"incomplete_rows": sum(f.patterns.summary["incomplete_rows"] for f in flags)}
        requested = config.top
        if config.contamination is not None:
            requested = sum(part.patterns.count_at_rate(config.contamination) for part in flags)
        return Outcome(
            detector=None if strategy == LOCAL else scanner,
            strategy=strategy,
            limits=search.limits,
            flagged=flagged,
            view=LocalView(verdicts, local_rows, small_sites=search.small_sites),
            score_all=search.score_all,
            anomalies=anomalies,
            local_only=local_only,
            summary={
                "unit": scanner.traits.unit,
                "asked": requested,
                "parameters": scanner.describe_settings(),
                **summary,
            },
        )


async def _search_sites(
    data: Sites, scanner: PatternDetector, strategy: str, config: JobConfig
) -> _SearchResult:
    names, site_data = data.names, join_by_site(data, scanner.join_partitions)
    local = site_data.store(_search_locally, scanner)
    if strategy == LOCAL or (
        len(names) == 1 and strategy == scanner.traits.strategy != MODEL_EXCHANGE
    ):
        return await _search_each_site(data, local, config)
    candidates, score_all = await _search_globally(scanner, data, strategy)
    limit = candidates.select_limit(candidates.count_requested(config.threshold))
    flagged = candidates.select_above(limit)
    codes, replies = np.full(len(flagged), choose_default_verdict(len(names))), {}
    if len(names) > 1 and config.local:
        replies = dict(
            zip(names, await site_data.zip(local).collect(_compare_flags, flagged), strict=True)
        )
    usable = {name: reply for name, reply in replies.items() if reply}
    if usable:
        is_flagged_locally = np.any([reply[0] for reply in usable.values()], axis=0)
        codes = assign_verdicts(is_flagged_locally, flagged.scores > flagged.limit)
    return _SearchResult(
        [_Flags(flagged, codes, await _list_member_sites(data, flagged))],
        dict.fromkeys(names, limit),
        score_all,
        [
            _assign_to_site(name, reply[1], np.where(reply[2], 0, -1))
            for name, reply in usable.items()
        ],
        tuple(name for name in replies if name not in usable),
    )


async def _search_globally(
    scanner: PatternDetector, data: Sites, strategy: str
) -> tuple[Patterns, _ScoreAll]:
    parts = None if strategy == MODEL_EXCHANGE else await data.collect()
    joined = parts and scanner.join_partitions(*parts)
    patterns = await scanner.find_events(hold_values([joined]) if parts else data)

    async def score_all() -> Sites:
        if parts:
            return scatter_scores(patterns.score_rows(joined), data, [part.ids for part in parts])
        return data.map(_score_rows, patterns)

    return patterns, score_all


async def _search_each_site(data: Sites, local: Sites, config: JobConfig) -> _SearchResult:
    """With `top`, the highest-scoring patterns of all sites; otherwise each site's own flags."""
    replies = dict(
        zip(local.names, await local.collect(_flag_locally, config.threshold), strict=True)
    )
    by_site = {site: reply for site, reply in replies.items() if not isinstance(reply, str)}
    if not by_site:
        raise InputError(next(iter(replies.values())) + " at every site" * (len(replies) > 1))
    limits = dict.fromkeys(local.names, np.nan) | {
        site: limit for site, (limit, _) in by_site.items()
    }
    if config.threshold.top is not None:
        scores = np.sort(np.concatenate([patterns.scores for _, patterns in by_site.values()]))
        merged = Events(scores[::-1], np.inf, {})
        limits |= dict.fromkeys(by_site, merged.select_limit(config.top))
    verdict = choose_default_verdict(len(replies))
    flagged = {site: patterns.select_above(limits[site]) for site, (_, patterns) in by_site.items()}
    flags = [
        _assign_to_site(site, patterns, np.full(len(patterns), verdict))
        for site, patterns in flagged.items()
    ]

    async def score_all() -> Sites:
        return map_with_site_value(data, local, _score_rows)

    return _SearchResult(flags, limits, score_all)


def _assign_to_site(site: str, patterns: Patterns, codes: Ints) -> _Flags:
    return _Flags(patterns, codes, [site] * len(patterns))


async def _list_member_sites(data: Sites, flagged: Patterns) -> list[str]:
    if len(data.names) == 1 or not len(flagged):
        return [data.names[0]] * len(flagged)
    members: list[dict[str, None]] = [{} for _ in range(len(flagged))]
    for part, indices in zip(
        data.partitions, await data.collect(_list_present_patterns, flagged), strict=True
    ):
        for index in indices.tolist():
            members[index][part.site] = None
    return [", ".join(sites) for sites in members]


async def _build_table(
    dataset: Dataset, config: JobConfig, flags: Sequence[_Flags], verdict_names: Sequence[str]
) -> tuple[pd.DataFrame, TopKRows]:
    """The table by descending score, without the patterns whose code is negative."""
    records = pd.concat([_tabulate_flags(part) for part in flags]).query("code >= 0")
    count = len(records)
    records = records.sort_values("score", ascending=False, kind="stable", key=lambda s: s.round(9))
    records = records.head(config.list_size).reset_index(drop=True)
    listed = Scored(records.pop("id").to_numpy(), records.pop("score").to_numpy())
    verdicts = np.array(verdict_names, object)[records.pop("code")]
    reasons = records.pop("reason").tolist()
    if "side" in records:
        records.insert(
            0, "node", await _fetch_node_names(dataset, listed.ids, records.pop("side") == 1)
        )
    # One row is not representative of a pattern, so its cells are shown only with `keep`.
    builder = AnomalyTableBuilder.from_option(dataset, config.keep or [])
    table = await builder.build_table(listed, verdicts, reasons, dict(records.items()))
    return table, TopKRows(count, config.list_size, listed)


def _tabulate_flags(flags: _Flags) -> pd.DataFrame:
    patterns = flags.patterns
    records: dict[str, Any] = {"id": patterns.ids, "score": patterns.scores, "code": flags.codes}
    records |= {"reason": patterns.format_reasons(), **patterns.get_columns()}
    if isinstance(patterns, Nodes):
        records["side"] = patterns.fields["side"]
    return pd.DataFrame(records).assign(sites=pd.array(flags.sites, "str"))


async def _fetch_node_names(dataset: Dataset, ids: Ints, is_target: pd.Series) -> pd.Series:
    """The names of the listed nodes, as spelled in the input. No other name leaves a site."""
    names = []
    for column, is_chosen in zip(dataset.features, (~is_target, is_target), strict=False):
        if is_chosen.any():
            keys = await fetch_keys(dataset, ids[is_chosen], column)
            names.append(keys.set_axis(np.flatnonzero(is_chosen)))
    return pd.concat(names).sort_index() if names else pd.Series(dtype="str")


def _search_locally(joined: Any, scanner: PatternDetector) -> Patterns | str:
    """A site's local patterns or, if it has too few rows, the error message."""
    try:
        return run(scanner.find_events(hold_values([joined])))
    except TooFewRows as error:
        return error.flag_message


def _flag_locally(local: Patterns | str, threshold: Threshold) -> tuple[float, Patterns] | str:
    if isinstance(local, str):
        return local
    limit = local.select_limit(local.count_requested(threshold))
    return limit, local.select_above(limit)


def _compare_flags(
    joined: Any, local: Patterns | str, flagged: Patterns
) -> tuple[Bools, Patterns, Bools] | None:
    """A mask of the `flagged` that the site detects, its local flags, and a local-only mask."""
    if isinstance(local, str):
        return None
    local = local.select_above(local.limit)
    return (
        flagged.score_overlap(local, joined) > 0,
        local,
        local.score_overlap(flagged, joined) == 0,
    )


def _list_present_patterns(data: Any, flagged: Patterns) -> Ints:
    return np.flatnonzero(flagged.count_rows(data))


def _score_rows(data: Any, patterns: Patterns | str) -> Scored:
    return leave_unscored(data) if isinstance(patterns, str) else patterns.score_rows(data)
