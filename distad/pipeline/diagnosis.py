"""What accounts for a run's flags in bulk: differing sites, groups, or an unsuitable threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from distad.arrays import Ints
from distad.detectors.reasons import Reasons
from distad.io.context import SITE
from distad.pipeline import diagnosis_text
from distad.pipeline.groups import (
    MIN_GROUP_ROWS,
    GroupRule,
    UnflaggedScores,
    assign_groups,
    decode_tokens,
    encode_tokens,
    find_common_tokens,
    find_group_rules,
)
from distad.pipeline.job import JobConfig
from distad.pipeline.site_differences import (
    FALSE_POSITIVE_RATE,
    MIN_DIFFERING_FRACTION,
    MIN_SITE_ROWS,
    ColumnKinds,
    compare_site_columns,
)
from distad.pipeline.site_samples import count_site_rows
from distad.pipeline.strategies import Findings
from distad.sites import gather
from distad.sites.dataset import Dataset
from distad.summaries.counts import ArraySum, TopKScores
from distad.summaries.scores import Scored, count_above, select_top_rows

# A default threshold is implausible above this fraction of the rows, and this multiple of the
# detector's own `alpha` or `contamination`.
_MAX_PLAUSIBLE_FRACTION, _MAX_RATE_MULTIPLE = 0.05, 3
_MIN_IMPLAUSIBLE_ROWS = 10
_SAMPLED_FLAGS = 4000


def can_sites_differ(dataset: Dataset) -> bool:
    return len(dataset.rows.names) > 1 and all(c.name != SITE for c in dataset.context)


async def find_column_differences(
    dataset: Dataset, seed: int, is_enabled: bool
) -> dict[str, ColumnKinds]:
    """The `differences` for `Diagnosis.from_flags`. It needs no model, so it can run with a fit."""
    is_needed = is_enabled and can_sites_differ(dataset)
    return await compare_site_columns(dataset, seed) if is_needed else {}


async def summarise_unflagged(findings: Findings, is_enabled: bool) -> UnflaggedScores | None:
    """None where no group can be found. Without every row's score, the limit stands for them."""
    if not (is_enabled and findings.model and findings.evaluated):
        return None
    if findings.flagged.count < MIN_GROUP_ROWS:
        return None
    limit = next(iter(findings.limits.values()))
    if findings.model.scores_every_row:
        highest, sums = await findings.evaluated[1].reduce(_summarise_scores_below, limit)
        if len(highest.scores):
            return UnflaggedScores(float(highest.scores[0]), float(sums.value[1] / sums.value[0]))
    return UnflaggedScores(limit, limit)


@dataclass(frozen=True)
class _Flags:
    """The flagged rows or, if not all are listed, a uniform sample of them.

    `counts` are the exact numbers of flagged rows by site.
    """

    scored: Scored
    tokens: Ints
    sites: pd.Series
    counts: dict[str, int]

    @classmethod
    async def from_findings(cls, dataset: Dataset, findings: Findings, reasons: Reasons) -> Self:
        scored, total = findings.flagged.listed, findings.flagged.count
        counts = dataset.find_sites(scored.ids).value_counts().to_dict()
        if len(scored) < total and total >= MIN_SITE_ROWS:
            assert findings.scored and findings.explain_units
            limit, by_site = findings.limits[dataset.rows.names[0]], findings.scored.group_by_site()
            parts, *site_counts = await gather(
                findings.scored.collect(_sample_flags, limit, math.ceil(total / _SAMPLED_FLAGS)),
                *(count_above(site, limit) for site in by_site.values()),
            )
            scored, counts = Scored.join(parts), dict(zip(by_site, site_counts, strict=True))
            reasons = await findings.explain_units(scored)
        tokens = encode_tokens(reasons.select(scored.ids))
        return cls(scored, tokens, dataset.find_sites(scored.ids), counts)


@dataclass(frozen=True)
class Diagnosis:
    """`differing_sites` and `groups` are entries of the summary. `rules` define those groups."""

    differing_sites: list[dict[str, Any]] = field(default_factory=list)
    groups: list[dict[str, Any]] = field(default_factory=list)
    rules: list[GroupRule] = field(default_factory=list)

    @classmethod
    async def from_flags(
        cls,
        dataset: Dataset,
        findings: Findings,
        reasons: Reasons,
        differences: dict[str, ColumnKinds],
        unflagged: UnflaggedScores | None,
        advice: str,
    ) -> Self:
        """`reasons` are those of the listed rows, and `advice` is for a site that differs."""
        flags = await _Flags.from_findings(dataset, findings, reasons)
        row_counts, total = count_site_rows(dataset.rows), findings.flagged.count
        if can_sites_differ(dataset):
            differences = _add_flagged_sites(differences, flags, row_counts, total)
        sites = [
            diagnosis_text.describe_site(
                name, row_counts[name], flags.counts.get(name, 0), columns, dataset.features, advice
            )
            for name, columns in differences.items()
        ]
        sites.sort(key=lambda site: (-site["flagged"], -len(site["columns"])))
        if unflagged is None:
            return cls(sites)
        is_candidate = ~flags.sites.isin(differences).to_numpy()
        tokens, scores = flags.tokens[is_candidate], flags.scored.scores[is_candidate]
        rules = find_group_rules(tokens, scores, unflagged)
        numbers, weight = assign_groups(rules, tokens, scores), total / max(1, len(flags.scored))
        groups = []
        for number in range(1, len(rules) + 1):
            counts = flags.sites[is_candidate][numbers == number].value_counts()
            groups.append(
                diagnosis_text.describe_group(
                    number,
                    {str(name): round(count * weight) for name, count in counts.items()},
                    weight > 1,
                    decode_tokens(find_common_tokens(tokens[numbers == number])),
                    dataset,
                )
            )
        return cls(sites, groups, rules)

    @property
    def site_names(self) -> list[str]:
        return [site["site"] for site in self.differing_sites]

    def build_group_column(
        self, dataset: Dataset, listed: Scored, reasons: Reasons
    ) -> dict[str, Any]:
        """The column of group numbers for `listed`, by its name. Without groups there is none."""
        if not self.rules:
            return {}
        tokens = encode_tokens(reasons.select(listed.ids))
        numbers = assign_groups(self.rules, tokens, listed.scores)
        is_outside = (numbers == 0) | dataset.find_sites(listed.ids).isin(
            self.site_names
        ).to_numpy()
        return {diagnosis_text.GROUP_COLUMN: pd.arrays.IntegerArray(numbers, is_outside)}

    async def find_displaced_rows(self, findings: Findings, count: int) -> Scored:
        """Of the `count` worst flags outside the differing sites and groups, those not listed."""
        flagged, scored, names = findings.flagged, findings.scored, set(self.site_names)
        if scored is None or len(flagged.listed) == flagged.count or not (names or self.rules):
            return Scored.join([])
        others = scored.filter_partitions(part.site not in names for part in scored.partitions)
        if not others.partitions:
            return Scored.join([])
        limit = findings.limits[others.names[0]]
        top = await select_top_rows(others.view(_drop_groups, limit, self.rules), limit, count)
        return top.listed.take(~np.isin(top.listed.ids, flagged.listed.ids))

    def list_warnings(
        self, dataset: Dataset, model: Any, config: JobConfig, count: int
    ) -> list[str]:
        """A warning if too many of the `count` flags are outside the differing sites and groups."""
        unexplained = count - sum(site["flagged"] for site in self.differing_sites)
        # A group of most rows is itself implausible.
        unexplained -= sum(group["size"] for group in self.groups if group["share"] <= 0.5)
        expected_rate = model.contamination or model.describe_settings().get("alpha") or 0
        max_fraction = max(_MAX_PLAUSIBLE_FRACTION, _MAX_RATE_MULTIPLE * expected_rate)
        row_count = dataset.rows.n_rows
        if config.has_count or unexplained < max(_MIN_IMPLAUSIBLE_ROWS, max_fraction * row_count):
            return []
        return [diagnosis_text.describe_excess(count / row_count, config.is_fitted)]


def _add_flagged_sites(
    differences: dict[str, ColumnKinds], flags: _Flags, row_counts: dict[str, int], total: int
) -> dict[str, ColumnKinds]:
    """With the sites whose rows are nearly all flagged, and without one that is the reference."""
    differences, row_count = dict(differences), sum(row_counts.values())
    for name, count in flags.counts.items():
        size = row_counts[name]
        if name in differences or size < MIN_SITE_ROWS or count < MIN_DIFFERING_FRACTION * size:
            continue
        p_value = special.bdtrc(count - 1, size, total / row_count)
        is_rest_ordinary = 2 * (total - count) < row_count - size
        if is_rest_ordinary and p_value * len(row_counts) < FALSE_POSITIVE_RATE:
            is_here = (flags.sites == name).to_numpy()
            differences[name] = decode_tokens(find_common_tokens(flags.tokens[is_here]))
    compared = {name: size for name, size in row_counts.items() if size >= MIN_SITE_ROWS}
    if len(differences) == len(compared) > 1:
        largest = max(compared, key=compared.__getitem__)
        if 2 * compared[largest] >= sum(compared.values()):
            del differences[largest]
    return differences


def _summarise_scores_below(scored: Scored, limit: float) -> tuple[TopKScores, ArraySum]:
    scores = scored.scores[scored.scores <= limit]
    with np.errstate(over="ignore"):
        sums = ArraySum(np.array([len(scores), scores.sum()]))
    return TopKScores(1, scores.max(keepdims=True) if len(scores) else scores), sums


def _sample_flags(scored: Scored, limit: float, step: int) -> Scored:
    """One in `step` of the flagged rows, chosen by identity so that the split does not matter."""
    flagged = scored.above(limit)
    return flagged.take(pd.util.hash_array(flagged.ids) % step == 0)


def _drop_groups(scored: Scored, limit: float, rules: Sequence[GroupRule]) -> Scored:
    flagged = scored.above(limit)
    for rule in rules:
        flagged = flagged.take(~rule.match_scores(flagged.scores))
    return flagged
