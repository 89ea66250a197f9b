"""Exact accuracy against labels that stay at their sites.

The sites send the scores of their labelled anomalies, and then count the normal rows that score
below and level with each of those.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from distad.arrays import Floats
from distad.errors import require
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.scores import Scored


@dataclass(frozen=True)
class _Anomalies:
    payload_kind: ClassVar[str] = "scores"

    scores: Floats

    def merge(self, other: Self) -> _Anomalies:
        return _Anomalies(np.concatenate([self.scores, other.scores]))


async def measure_accuracy(
    scored: Sites, labels: Sites, limits: list[float], name: str
) -> dict[str, float | None]:
    """`limits` has one for each partition. Rows with an empty label are left out."""
    labelled = scored.zip(labels)
    anomalies, tally = (
        await labelled.view(_split_by_label, name).address(_count_outcomes, limits).reduce()
    )
    flagged_anomalies, flagged_normal, n_normal = tally.value.tolist()
    n_anomalies, n_flagged = len(anomalies.scores), flagged_anomalies + flagged_normal
    metrics: dict[str, float | None] = {
        "auroc": None,
        "average_precision": None,
        "precision": flagged_anomalies / n_flagged if n_flagged else None,
        "recall": flagged_anomalies / n_anomalies if n_anomalies else None,
    }
    if n_anomalies and n_normal:
        levels, counts = np.unique(anomalies.scores, return_counts=True)
        ranks = await labelled.view(_split_by_label, name).reduce(
            _rank_normal_scores, _Anomalies(levels)
        )
        below, through = ranks.value
        caught = np.cumsum(counts[::-1])[::-1]
        metrics["auroc"] = float(counts @ ((below + through) / 2) / n_anomalies / n_normal)
        precisions = caught / (caught + n_normal - below)
        metrics["average_precision"] = float(counts @ precisions / n_anomalies)
    return metrics


def _split_by_label(scored: Scored, truth: Floats, name: str) -> tuple[Floats, Floats]:
    require(
        np.all((truth == 0) | (truth == 1) | np.isnan(truth)),
        f"--label {name!r} must hold only 1 (anomaly), 0 (normal) or nothing, or two words",
    )
    scores = np.where(np.isnan(scored.scores), -np.inf, scored.scores)
    return scores[truth == 1], scores[truth == 0]


def _count_outcomes(scores: tuple[Floats, Floats], limit: float) -> tuple[_Anomalies, ArraySum]:
    anomalous, normal = scores
    counts = ArraySum.from_values(np.sum(anomalous > limit), np.sum(normal > limit), len(normal))
    return _Anomalies(np.sort(anomalous)), counts


def _rank_normal_scores(scores: tuple[Floats, Floats], levels: _Anomalies) -> ArraySum:
    normal = np.sort(scores[1])
    below, through = normal.searchsorted(levels.scores), normal.searchsorted(levels.scores, "right")
    return ArraySum(np.array([below, through]))
