"""The five ways from rows or sequences at their sites to flagged ones."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from distad.arrays import Ints, locate
from distad.detectors.interface import ModelDetector, ScoreQuery
from distad.detectors.thresholds import Threshold
from distad.detectors.traits import CENTRALISED, DATA_EXCHANGE, LOCAL
from distad.errors import TooFewRows, require
from distad.pipeline.job import JobConfig
from distad.sites import Sites, gather
from distad.sites.driver import merge
from distad.sites.shuffle import map_with_site_value
from distad.summaries.counts import TopKScores
from distad.summaries.scores import Scored, TopKRows, select_top_rows


@dataclass(frozen=True)
class Findings:
    """`limits` has each site's limit, which is NaN at a site too small for a model of its own.

    `scored` are partitions at the sites that include every flagged unit, and `evaluated` are the
    units and scores where the model was applied; under the local strategy there are neither.
    `score_all` gives partitions with every unit. `find_highest` gives a few of the highest scores,
    flagged or not, with their explanations; under distributed-knn they are local scores.
    `explain_units` explains any units, except under the local strategy. In a federation, the units
    are this site's, and `total_counts` are the flagged units and all units of all sites.
    """

    model: ModelDetector | None
    limits: dict[str, float]
    flagged: TopKRows
    explain: Callable[[], Awaitable[Any]]
    score_all: Callable[[], Awaitable[Sites]]
    find_highest: Callable[[int], Awaitable[tuple[TopKRows, Any]]]
    scored: Sites | None = None
    evaluated: tuple[Sites, Sites] | None = None
    explain_units: Callable[[Scored], Awaitable[Any]] | None = None
    total_counts: tuple[int, int] | None = None


async def run_strategy(
    strategy: str, model: ModelDetector, data: Sites, config: JobConfig
) -> Findings:
    runners = {CENTRALISED: _run_centralised, DATA_EXCHANGE: _run_data_exchange, LOCAL: _run_local}
    return await runners.get(strategy, _run_in_place)(model, data, config)


async def fit_locally(model: ModelDetector, site: Sites) -> ModelDetector | None:
    """None where the site is too small for a model of its own."""
    try:
        return await model.clone_unfitted().fit_partitions(site, alone=True)
    except TooFewRows:
        return None


async def pool_sample(model: ModelDetector, data: Sites, config: JobConfig) -> Sites:
    """The units, or `config.sample` of them, at the coordinator."""
    sample = await model.sample_units(data, config.sample or data.n_rows, config.seed or 0)
    return model.pool_units(await sample.collect())


def scatter_scores(scored: Scored, data: Sites, ids: Sequence[Ints]) -> Sites:
    """Give each partition of `data` those of the ascending `scored` that are among its `ids`."""
    return data.scatter_values([scored.take(locate(own, scored.ids)[1]) for own in ids])


async def _run_in_place(model: ModelDetector, data: Sites, config: JobConfig) -> Findings:
    if not config.is_fitted:
        await model.fit_partitions(data)
    return await _flag_units(model, data, model, data, config)


async def _run_data_exchange(model: ModelDetector, data: Sites, config: JobConfig) -> Findings:
    pooled = await pool_sample(model, data, config)
    await model.fit_partitions(pooled)
    return await _flag_units(model, pooled, await model.make_portable(), data, config)


async def _run_centralised(model: ModelDetector, data: Sites, config: JobConfig) -> Findings:
    parts = await data.collect()
    ids, pooled = (
        [part.ids for part in parts],
        await _run_in_place(model, model.pool_units(parts), config),
    )
    (limit,) = pooled.limits.values()

    async def scatter(scored: Sites) -> Sites:
        return scatter_scores(Scored.join(await scored.collect()), data, ids)

    async def score_all() -> Sites:
        return await scatter(await pooled.score_all())

    assert pooled.scored is not None
    flagged = await scatter(pooled.scored.view(Scored.above, limit))
    limits = dict.fromkeys(data.names, limit)
    return replace(pooled, limits=limits, scored=flagged, score_all=score_all)


async def _flag_units(
    model: ModelDetector, fitted: Sites, scorer: Any, data: Sites, config: JobConfig
) -> Findings:
    """`model` learned from `fitted`, and `scorer` stands for it at the sites of `data`."""
    are_new = config.is_fitted or config.sample is not None
    limit, scored = await config.threshold.apply(model, data, fitted, scorer, are_new)
    return await collect_findings(model, scorer, data, scored, limit, config)


async def collect_findings(
    model: ModelDetector, scorer: Any, data: Sites, scored: Sites, limit: float, config: JobConfig
) -> Findings:
    """`scored` includes every unit of `data` that scores above `limit`."""
    flagged = await select_top_rows(scored, limit, config.list_size)

    async def score_all() -> Sites:
        return scored if model.scores_every_row else await scorer.scores(data)

    async def find_highest(count: int) -> tuple[TopKRows, Any]:
        is_complete = model.scores_every_row or scorer is not model
        if not is_complete and len(data.names) > 1:  # Ranking across sites would send more rows.
            return await _find_highest_locally(model, data, count)
        enough = scored if is_complete else await scorer.scores(data, ScoreQuery(top=count))
        highest = await enough.reduce(_select_highest, count)
        return highest, await model.explain_scores(scorer, data, highest.listed)

    explain_units = partial(model.explain_scores, scorer, data)
    explain = partial(explain_units, flagged.listed)
    limits = dict.fromkeys(data.names, limit)
    return Findings(
        model,
        limits,
        flagged,
        explain,
        score_all,
        find_highest,
        scored,
        (data, scored),
        explain_units,
    )


def _select_highest(scored: Scored, count: int) -> TopKRows:
    lowest = TopKScores.from_scores(scored.scores, count).scores.min(initial=np.inf)
    return TopKRows.from_scores(scored, -np.inf, count, lowest)


async def _run_local(model: ModelDetector, data: Sites, config: JobConfig) -> Findings:
    local_data = model.join_local_units(data)
    sites = local_data.group_by_site()
    job = (
        _flag_at_site,
        model.clone_unfitted(),
        config.threshold.rate(data.n_rows),
        config.list_size,
    )
    replies = await gather(*(site.run_per_site(*job) for site in sites.values()))
    limits, flagged, explanations = zip(*replies, strict=True)
    require(
        not np.isnan(limits).all(),
        f"every site is too small for a {model.traits.name} model of its own",
    )

    async def explain() -> Any:
        return model.explanations_type.join(explanations)

    async def score_all() -> Sites:
        scored = await local_data.map_per_site(_score_at_site, model.clone_unfitted())
        return scored if local_data is data else map_with_site_value(data, scored, select_scores)

    find_highest = partial(_find_highest_locally, model, local_data)
    by_site = dict(zip(sites, limits, strict=True))
    return Findings(None, by_site, merge(flagged), explain, score_all, find_highest)


def select_scores(units: Any, scored: Scored) -> Scored:
    """The scores of `units`, from among the ascending `scored`."""
    return scored.take(locate(units.ids, scored.ids)[1])


async def _flag_at_site(
    site: Sites, model: ModelDetector, rate: float | None, list_size: int
) -> tuple[float, TopKRows, Any]:
    if (fitted := await fit_locally(model, site)) is None:
        return np.nan, TopKRows(0, list_size, Scored.join([])), model.explanations_type.join([])
    config = JobConfig(top=Threshold.from_rate(rate, site.n_rows).top, max_listed=list_size)
    findings = await _flag_units(fitted, site, fitted, site, config)
    return findings.limits[site.names[0]], findings.flagged, await findings.explain()


async def _find_highest_locally(
    model: ModelDetector, data: Sites, count: int
) -> tuple[TopKRows, Any]:
    job = (_find_highest_at_site, model.clone_unfitted(), count)
    replies = await gather(*(site.run_per_site(*job) for site in data.group_by_site().values()))
    highest, explanations = zip(*replies, strict=True)
    return merge(highest), model.explanations_type.join(explanations)


async def _find_highest_at_site(
    site: Sites, model: ModelDetector, count: int
) -> tuple[TopKRows, Any]:
    if (fitted := await fit_locally(model, site)) is None:
        return TopKRows(0, count, Scored.join([])), model.explanations_type.join([])
    scored = await fitted.scores(site, ScoreQuery(top=count))
    highest = await scored.reduce(_select_highest, count)
    return highest, await fitted.explain_scores(fitted, site, highest.listed)


async def _score_at_site(site: Sites, model: ModelDetector) -> Sites:
    fitted = await fit_locally(model, site)
    return site.view(leave_unscored) if fitted is None else await fitted.scores(site)


def leave_unscored(units: Any) -> Scored:
    return Scored(units.ids, np.full(len(units), np.nan))
