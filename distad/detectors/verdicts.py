"""The verdict on a flag: whether its own site could have seen it alone."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from distad.arrays import Ints
from distad.summaries.scores import Scored, TopKRows

VERDICTS = ("both", "global-only", "borderline", "unknown")
BOTH, GLOBAL_ONLY, BORDERLINE, UNKNOWN = range(4)
# A global-only row ranks locally below this multiple of the flag rate, and below this many rows.
TAIL_MARGIN = 5


def assign_verdicts(
    is_flagged_locally: ArrayLike, is_hidden_locally: ArrayLike, is_unknown: ArrayLike = False
) -> Ints:
    """Indices into `VERDICTS`, for flags of the global model.

    `is_hidden_locally` marks those that are clearly ordinary at their site, and `is_unknown` those
    whose site has no model of its own.
    """
    cases = np.broadcast_arrays(is_unknown, is_flagged_locally, is_hidden_locally)
    return np.select(cases, [UNKNOWN, BOTH, GLOBAL_ONLY], BORDERLINE)


def choose_default_verdict(site_count: int) -> int:
    """Where no local model is consulted. A single site's model is the global one."""
    return BOTH if site_count == 1 else UNKNOWN


@dataclass(frozen=True)
class Verdicts:
    """The number of flagged rows with each verdict, and the verdicts of the listed ones."""

    payload_kind: ClassVar[str] = "scores"

    counts: Ints
    ids: Ints
    codes: np.ndarray

    @classmethod
    def from_codes(cls, flagged: Scored, codes: np.ndarray, min_listed_score: float) -> Self:
        is_listed = flagged.scores >= min_listed_score
        counts = np.bincount(codes, minlength=len(VERDICTS))
        return cls(counts, flagged.ids[is_listed], codes[is_listed].astype(np.int8))

    @classmethod
    def from_constant(cls, verdict: int, flagged: TopKRows) -> Self:
        counts = flagged.count * (np.arange(len(VERDICTS)) == verdict)
        return cls(counts, np.sort(flagged.listed.ids), np.full(len(flagged.listed), verdict))

    def merge(self, other: Self) -> Verdicts:
        ids, codes = np.concatenate([self.ids, other.ids]), np.append(self.codes, other.codes)
        return Verdicts(self.counts + other.counts, ids, codes)

    def get_names(self, ids: Ints) -> np.ndarray:
        order = np.argsort(self.ids, kind="stable")
        return np.array(VERDICTS, object)[self.codes[order[self.ids[order].searchsorted(ids)]]]
