"""What each site's own model makes of its rows or sequences, and so the verdict on each flag."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.arrays import Ints, locate
from distad.detectors.interface import ModelDetector, ScoreQuery
from distad.detectors.thresholds import count_at_rate, find_top_limit, score_with_default_limit
from distad.detectors.verdicts import (
    TAIL_MARGIN,
    UNKNOWN,
    Verdicts,
    assign_verdicts,
    choose_default_verdict,
)
from distad.pipeline.job import JobConfig, LocalView
from distad.pipeline.strategies import Findings, fit_locally
from distad.sites import Sites, gather
from distad.sites.driver import merge, pack_values
from distad.sites.shuffle import join_by_site
from distad.summaries.scores import (
    Scored,
    TopKRows,
    get_tie_tolerance,
    select_scores_at_ranks,
    select_top_rows,
)


@dataclass(frozen=True)
class VerdictRequest:
    """The global outcome: units above `limit` were flagged, and listed from `min_listed_score`.

    `requested_rate` is the fraction of units that was asked for, if any, and `rate` the fraction
    reached. `with_scores` also asks for the listed units' local scores.
    """

    limit: float
    min_listed_score: float
    rate: float
    requested_rate: float | None
    list_size: int
    with_scores: bool = False

    @classmethod
    def from_flags(
        cls,
        flagged: TopKRows,
        limit: float,
        unit_count: int,
        config: JobConfig,
        with_scores: bool = False,
    ) -> Self:
        last = float(flagged.listed.scores.min(initial=np.inf))
        rates = flagged.count / unit_count, config.threshold.rate(unit_count)
        return cls(limit, last - get_tie_tolerance(last), *rates, config.list_size, with_scores)

    def count_at_same_rate(self, site: Sites) -> int:
        return count_at_rate(site.n_rows, self.requested_rate or self.rate)


async def run_local_models(
    model: ModelDetector,
    data: Sites,
    findings: Findings,
    config: JobConfig,
    with_scores: bool = False,
) -> LocalView:
    flagged, scored = findings.flagged, findings.scored
    site_count = len(data.names) + (findings.total_counts is not None)
    if site_count == 1 or scored is None or not config.local:
        verdicts = Verdicts.from_constant(choose_default_verdict(site_count), flagged)
        return LocalView(verdicts, explanations=model.explanations_type.join([]))
    limit = findings.limits[data.names[0]]
    flagged_count, unit_count = findings.total_counts or (flagged.count, data.n_rows)
    flagged = replace(flagged, count=flagged_count)
    request = VerdictRequest.from_flags(flagged, limit, unit_count, config, with_scores)
    if (local_data := model.join_local_units(data)) is not data:
        scored = join_by_site(scored, Scored.join_sorted)
    sites = local_data.zip(scored).view(pack_values).group_by_site()
    job = (_run_at_site, model.clone_unfitted(), request)
    views = await gather(*(site.run_per_site(*job) for site in sites.values()))
    return LocalView(
        merge([view.verdicts for view in views]),
        merge([view.local_only for view in views]),
        model.explanations_type.join([view.explanations for view in views]),
        tuple(name for name, view in zip(sites, views, strict=True) if view.small_sites),
        Scored.join([view.local_scores for view in views if view.local_scores]),
    )


async def _run_at_site(site: Sites, model: ModelDetector, request: VerdictRequest) -> LocalView:
    data, flagged = site.view(_get_units), site.view(_get_flagged, request.limit)
    if (fitted := await fit_locally(model, data)) is None:
        verdicts = await flagged.reduce(_mark_unknown, request.min_listed_score)
        nothing = TopKRows(0, request.list_size, Scored.join([]))
        return LocalView(verdicts, nothing, model.explanations_type.join([]), site.names)
    count, is_default = request.count_at_same_rate(site), request.requested_rate is None
    tail_count = int(max(TAIL_MARGIN, TAIL_MARGIN * request.rate * site.n_rows))
    query = ScoreQuery(top=max(count, tail_count + 1))
    by_default, scored = await score_with_default_limit(
        fitted, data, data, fitted, query, is_default
    )
    flags_scored = scored
    if not fitted.scores_every_row:
        flags_scored = await fitted.scores(data.zip(flagged).view(_select_units))
    by_rate, (below_tail,) = await gather(
        find_top_limit(scored, count), select_scores_at_ranks(scored, [tail_count + 1])
    )
    cuts = (min(by_default, by_rate), below_tail + get_tie_tolerance(below_tail))
    local_limit = by_default if is_default else by_rate
    cleared = flagged.zip(scored).view(_select_cleared, local_limit)
    verdicts, local_only = await gather(
        flagged.zip(flags_scored).reduce(compare_flags, *cuts, request.min_listed_score),
        select_top_rows(cleared, local_limit, request.list_size),
    )
    explanations, local_scores = await gather(
        fitted.explain_scores(fitted, data, local_only.listed),
        fetch_scores(flags_scored, verdicts.ids if request.with_scores else verdicts.ids[:0]),
    )
    return LocalView(verdicts, local_only, explanations, (), local_scores or None)


def compare_flags(
    flagged: Scored, local: Scored, local_limit: float, hidden_limit: float, min_listed_score: float
) -> Verdicts:
    """A flag is hidden at its site if its `local` score is at most `hidden_limit`."""
    scores = local.scores[np.searchsorted(local.ids, flagged.ids)]
    codes = assign_verdicts(scores > local_limit, scores <= hidden_limit)
    return Verdicts.from_codes(flagged, codes, min_listed_score)


async def fetch_scores(scored: Sites, ids: Ints) -> Scored:
    """Those of the ascending `ids` that have a score here."""
    return Scored.join(await scored.pick(_select_ids, ids).collect())


def _select_ids(scored: Scored, ids: Ints) -> Scored:
    return scored.take(locate(ids, scored.ids)[1])


def _get_units(pair: tuple[Any, Scored]) -> Any:
    return pair[0]


def _get_flagged(pair: tuple[Any, Scored], limit: float) -> Scored:
    return pair[1].above(limit)


def _select_units(units: Any, flagged: Scored) -> Any:
    return units.select(flagged.ids)


def _mark_unknown(flagged: Scored, min_listed_score: float) -> Verdicts:
    return Verdicts.from_codes(flagged, np.full(len(flagged), UNKNOWN), min_listed_score)


def _select_cleared(flagged: Scored, local: Scored, limit: float) -> Scored:
    local = local.above(limit)
    return local.take(~np.isin(local.ids, flagged.ids))
