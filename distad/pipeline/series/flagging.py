"""Flags and verdicts from scored blocks, by per-series scores or by a joint model."""

from dataclasses import dataclass, replace

import numpy as np

from distad.arrays import locate
from distad.detectors.base import Detector
from distad.detectors.reasons import Reasons
from distad.detectors.thresholds import find_top_limit, raise_above_rounding
from distad.detectors.verdicts import BOTH, TAIL_MARGIN, UNKNOWN, Verdicts, assign_verdicts
from distad.io.rows import Rows
from distad.pipeline.job import JobConfig, LocalView
from distad.pipeline.local import VerdictRequest, compare_flags, run_local_models
from distad.pipeline.series.scoring import ScoredBlock
from distad.pipeline.strategies import run_strategy
from distad.sites import Sites, gather
from distad.sites.driver import merge
from distad.summaries.scores import Scored, TopKRows, select_top_rows


@dataclass(frozen=True)
class Flags:
    """Points by rank. `scored` has every point, and `reasons` are a joint model's."""

    limit: float
    scored: Sites
    flagged: TopKRows
    view: LocalView
    reasons: Reasons | None = None


async def flag_by_series(
    block_scores: Sites, default_limit: float, config: JobConfig, local: Scored | None
) -> Flags:
    """`local` are the sites' own scores, where those differ from the global ones."""
    scored = block_scores.map(ScoredBlock.compute_scores)
    ranked, default_limit = scored.view(Scored.above, -np.inf), raise_above_rounding(default_limit)
    count = config.threshold.count(scored.n_rows)
    # A score of zero is never flagged, whatever count is requested.
    limit = default_limit if count is None else max(0.0, await find_top_limit(ranked, count))
    flagged = await select_top_rows(scored, limit, config.list_size)
    if len(scored.names) == 1 or (count is None and local is None):
        verdicts = Verdicts.from_constant(BOTH, flagged)
    elif not config.local:
        verdicts = Verdicts.from_constant(UNKNOWN, flagged)
    elif local is not None:
        verdicts = _compare_local_peers(scored, flagged.listed, local, default_limit)
    else:
        job = (
            _compare_at_site,
            VerdictRequest.from_flags(flagged, limit, scored.n_rows, config),
            default_limit,
        )
        verdicts = merge(
            await gather(*(site.run_per_site(*job) for site in ranked.group_by_site().values()))
        )
    return Flags(limit, scored, flagged, LocalView(verdicts))


async def flag_jointly(
    block_scores: Sites, model: Detector, strategy: str, config: JobConfig
) -> Flags:
    residuals = block_scores.map(_get_residual_rows)
    findings = await run_strategy(strategy, model, residuals, config)
    view, reasons = await gather(
        run_local_models(model, residuals, findings, config), findings.explain()
    )
    scored = (await findings.score_all()).zip(block_scores).view(_mask_unscored)
    return Flags(findings.limits[block_scores.names[0]], scored, findings.flagged, view, reasons)


async def _compare_at_site(site: Sites, request: VerdictRequest, default_limit: float) -> Verdicts:
    """Local scores equal the global ones, so no flag is global-only."""
    local_limit = min(default_limit, await find_top_limit(site, request.count_at_same_rate(site)))
    flags = site.view(Scored.above, request.limit).zip(site)
    return await flags.reduce(compare_flags, local_limit, -np.inf, request.min_listed_score)


def _compare_local_peers(blocks: Sites, listed: Scored, local: Scored, limit: float) -> Verdicts:
    codes = np.full(len(local), UNKNOWN)
    for site in blocks.group_by_site().values():
        first, last = site.partitions[0].ids, site.partitions[-1].ids
        span = slice(*local.ids.searchsorted([first.start, last.stop]))
        scores = local.scores[span]
        is_hidden = np.argsort(np.argsort(-scores)) >= TAIL_MARGIN
        codes[span] = assign_verdicts(scores > limit, is_hidden, np.isnan(scores))
    flagged = Scored.join_sorted(listed)
    flag_codes = np.full(len(flagged), BOTH)  # A row that starts no series has an infinite value.
    matched, indices = locate(flagged.ids, local.ids)
    flag_codes[matched] = codes[indices]
    return Verdicts.from_codes(flagged, flag_codes, -np.inf)


def _get_residual_rows(block: ScoredBlock) -> Rows:
    return Rows.from_values(np.ascontiguousarray(block.signed).T, block.first_rank)


def _mask_unscored(scored: Scored, block: ScoredBlock) -> Scored:
    return replace(
        scored, scores=np.where(np.isnan(block.signed).all(axis=0), np.nan, scored.scores)
    )
