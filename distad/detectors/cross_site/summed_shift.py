"""`simultaneous` in a federation, where no site may see another's series.

The centralised statistic takes medians and eigenvectors over the sites. This one needs one sum for
each time bucket. Sums with other weights would let a site solve for the series of the others, so
windows of all lengths are tested on that one total.
"""

from functools import cache

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.base import CrossSiteEvents, compute_score
from distad.detectors.cross_site.buckets import Panel
from distad.detectors.cross_site.deviations import (
    Z_CAP,
    compute_deviations,
    compute_shift_evidence,
    list_window_lengths,
    score_windows,
)
from distad.detectors.cross_site.window_events import WindowEvent, WindowTest, select_events
from distad.detectors.cross_site.window_scanner import build_window_events, compute_local_scores
from distad.errors import require
from distad.sites import gather
lazy from distad.federation.member import Member

# A site counts as affected above this z-score, which is the 95th percentile.
_AFFECTED_Z = 1.645


async def find_summed_shifts(
    member: Member, panel: Panel, alpha: float, top: int | None
) -> CrossSiteEvents:
    """`panel` has this site's series, and NaN for the others. Three rounds."""
    aggregator, own = member.aggregator.enter_scope("simultaneous"), panel.sites.index(member.site)
    deviations = [compute_deviations(panel, column) for column in range(len(panel.columns))]
    values = np.column_stack([each.values[:, own] for each in deviations])
    noise_scales = np.column_stack([each.noise_scale[:, own] for each in deviations])
    evidence = compute_shift_evidence(robust.remove_skew(values / noise_scales), gaussian=True)
    standard = robust.divide_or_nan(evidence, robust.estimate_scale(evidence)).clip(-Z_CAP, Z_CAP)
    site_counts = await aggregator.add("sites with a reading, by bucket", ~np.isnan(standard))
    is_shared = site_counts >= member.min_sites
    require(
        is_shared.any(), f"no column varies in the same time buckets at {member.min_sites} sites"
    )
    totals = await aggregator.add("deviations, by bucket", np.nan_to_num(standard) * is_shared)
    combined = robust.divide_or_nan(totals, np.sqrt(site_counts * is_shared))

    lengths, limit = list_window_lengths(panel.grid.count), -np.log10(alpha)
    events, test_count = _select_windows(combined, lengths, limit, top)
    own_scores = np.array(
        [
            e.sign * score_windows(evidence[:, [e.column]], e.stop - e.start)[e.start, 0]
            for e in events
        ]
    )
    local_test_count = 2 * site_counts.max(axis=0).sum() * panel.grid.count * len(lengths)
    is_local = compute_local_scores(values, lengths) > -special.ndtri(alpha / local_test_count)
    is_affected = own_scores > _AFFECTED_Z
    sums, (affected_counts, observed_counts), are_local = await gather(
        aggregator.add("capped z-scores of events", np.nan_to_num(own_scores).clip(-Z_CAP, Z_CAP)),
        aggregator.add("sites affected and observed", [is_affected, ~np.isnan(own_scores)]),
        aggregator.find_any(
            "events seen alone", [is_local[e.start : e.stop, e.column].any() for e in events]
        ),
    )
    # The cap on each site's z-score keeps a long shift at one site from being an event.
    z_scores = sums / np.sqrt(np.maximum(observed_counts, 1))
    capped_scores = compute_score(special.ndtr(-z_scores), test_count)
    records = []
    for index, event in enumerate(events):
        reason = (
            f"{panel.columns[event.column]} {'high' if event.sign > 0 else 'low'} at "
            f"{affected_counts[index]:,} of {len(panel.sites):,} sites "
            f"for {event.stop - event.start:,} bucket(s)"
        )
        score, sites = (
            min(event.score, capped_scores[index]),
            member.site * bool(is_affected[index]),
        )
        records.append((event.start, event.stop, score, are_local[index], sites, reason))
    summary = panel.summary | {"exact": False, "unused_sites": []}
    return build_window_events(records, limit, summary, panel, deviations)


def _select_windows(
    combined: Floats, lengths: list[int], limit: float, top: int | None
) -> tuple[list[WindowEvent], int]:
    """The candidate events of a (buckets, columns) array, and the number of windows tested."""

    @cache
    def score_totals(column: int, length: int) -> Floats:
        return score_windows(combined[:, [column]], length)[:, 0]

    def compute_fit(column: int, length: int, sign: int, group: int) -> Floats:
        return np.nan_to_num(sign * score_totals(column, length)).clip(0) ** 2

    tests = []
    for column in np.flatnonzero(robust.count_observed(combined)).tolist():
        for length in lengths:
            scores = score_totals(column, length)
            dof = robust.estimate_dof(scores)
            tests += [
                (column, WindowTest(length, special.stdtr(dof, -s * scores), s)) for s in (1, -1)
            ]
    test_count = sum(int(robust.count_observed(test.p_values)) for _, test in tests)
    return select_events(tests, compute_fit, len(combined), limit, top), max(1, test_count)
