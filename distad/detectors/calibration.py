"""A default limit from the tail of the data's own scores, found by counting.

1. Rows beyond a clear gap in the scores are anomalies, and are set aside.
2. An exponential tail through the 90th and 98th percentile of the other scores gives the score that
   the fraction `alpha` of them would exceed.
3. Where the real tail is shorter, the limit falls until nearly that fraction do. Where it is
   longer, the limit rises until little more than `alpha` of them do.
4. A few more may exceed it if they lie beyond any tail that the other scores suggest.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.separate_groups import GroupColumns
from distad.sites import Sites
from distad.summaries.quantiles import GridCounts
from distad.summaries.scores import HIGHEST_SCORE, Scored, get_tie_tolerance

_ANCHOR_FRACTION, _ANCHOR_RATIO = 0.02, 5
# How far the fraction flagged may exceed `alpha`, rows beyond a gap apart.
_MAX_EXCESS = 1.2
# In a small table, this many rows may be flagged whatever `alpha` times the row count is.
_MIN_ALLOWED_ROWS = 3
# Step 3: the least fraction flagged, as a multiple of `alpha`.
_MIN_RATIO = 0.9
# Step 4: the most flagged, as a multiple of `alpha` and as a fraction of the rows.
_MAX_REMOTE_EXCESS, _MAX_REMOTE_FRACTION = 2.0, 0.004
# Their least distance above the 90th percentile, in units of its distance from the median. An
# exponential tail has 1e-5 there.
_MIN_REMOTE_SPREADS = 6.0
_MAX_SEPARATED_FRACTION = 0.25
# Up to this fraction, rows beyond a gap count towards `alpha`. A larger group does not, so that it
# cannot hide the other anomalies.
_MAX_SHARED_FRACTION = 0.02
# So few rows beyond a gap are set aside without asking what separates them.
_MAX_UNCHECKED_ROWS = 10
# A grid is fine enough with this many bins between the median and the 90th percentile.
_MIN_BULK_BINS, _MAX_LOCATING_ROUNDS = 16, 5
# Beyond every compressed score, and below the overflow of sinh.
_MAX_POSITION = 600.0


@dataclass(frozen=True)
class ScoreTail:
    """`above[i]` of the `count` finite scores exceed `edges[i]`, and the edges ascend."""

    edges: Floats
    above: Ints
    count: int

    @classmethod
    async def from_scores(cls, scored: Sites, median: float, spread: float) -> Self:
        """One round. The edges are finest within `spread` of `median`, and cover every score."""
        grid = await GridCounts.from_scores(scored.view(_compress_scores, median, spread), 0.0, 1.0)
        count = int(grid.cumulative[-1])
        edges = median + spread * np.sinh(grid.edges.clip(-_MAX_POSITION, _MAX_POSITION))
        return cls(edges, count - grid.cumulative, count)

    @classmethod
    async def from_unlocated_scores(cls, scored: Sites) -> Self:
        """One to five rounds, usually two, each with a grid that is centred by the previous one."""
        median, spread = 0.0, 1.0
        for _ in range(_MAX_LOCATING_ROUNDS):
            tail = await cls.from_scores(scored, median, spread)
            cuts = tail.find_cuts(np.array([0.5, 0.1]) * tail.count)
            lower, upper = np.searchsorted(tail.edges, cuts)
            if upper - lower >= _MIN_BULK_BINS or not tail.count:
                break
            median = float(cuts[0])
            spread = max(
                float(cuts[1] - tail.edges[max(lower - 1, 0)]), 100 * get_tie_tolerance(median)
            )
        return tail

    def find_cuts(self, max_counts: Floats | Ints | float) -> Floats:
        """For each count, the lowest edge that at most so many scores exceed."""
        return self.edges[np.searchsorted(-self.above, -np.asarray(max_counts) - 1e-9)]

    def count_above(self, cuts: Floats) -> Ints:
        return self.above[np.searchsorted(self.edges, cuts)]

    def count_allowed(self, alpha: float) -> int:
        """The most scores that the limit for `alpha` may flag."""
        # New rows exceed the cut below k of n scores with probability (k + 1) / (n + 1).
        return max(_MIN_ALLOWED_ROWS, int(_MAX_EXCESS * alpha * (self.count + 1)) - 1)

    def find_gaps(self, min_gap: float, min_limit: float) -> Floats:
        """The edge in the middle of each gap, ascending.

        At a gap, a tenth more or fewer rows span more of the score than any smooth tail allows:
        twice the span of the next rows, three times as many, and half the way down to the median.
        It also spans the fraction `min_gap` of the score below it, and ends above `min_limit`.
        """
        max_count = max(1, _MAX_SEPARATED_FRACTION * self.count)
        sizes = np.unique(np.geomspace(1, max_count, 200).astype(np.int64))
        outer = np.floor(1.1 * sizes)
        middle = (self.count + outer) / 2
        ranks = np.array([np.floor(0.9 * sizes), outer, np.minimum(3 * outer + 3, middle), middle])
        upper, lower, nearby, median = self.find_cuts(ranks)
        is_gap = upper - lower > np.maximum(2 * (lower - nearby), (lower - median) / 2)
        is_gap &= (upper - lower > min_gap * np.abs(lower)) & (upper > min_limit) & (self.count > 2)
        indexes = np.searchsorted(self.edges, (upper + lower)[is_gap] / 2, "right") - 1
        return np.unique(self.find_cuts(self.above[indexes]))

    def extrapolate(self, alpha: float, excluded_count: int) -> float:
        """Step 2, for all but the `excluded_count` highest scores."""
        count = self.count - excluded_count
        upper = min(max(int(max(_ANCHOR_FRACTION, alpha) * count), 2), count // 4)
        lower = min(_ANCHOR_RATIO * max(upper, 1), 3 * count // 4)
        high, low = self.find_cuts(excluded_count + np.array([upper, lower], float))
        # A new score exceeds the cut that k of n scores exceed with probability (k + 1) / (n + 1).
        slope = (high - low) / np.log(max(lower + 1, upper + 2) / (upper + 1))
        return float(high + slope * np.log((upper + 1) / (count + 1) / alpha))

    def find_remote_score(self, alpha: float) -> float:
        """Step 4, from a Pareto tail through the 50th, 90th and 98th percentile."""
        fractions = _ANCHOR_FRACTION * _ANCHOR_RATIO ** np.arange(3)
        high, low, median = self.find_cuts(fractions * self.count).tolist()
        if low <= median:
            return np.inf
        shape = np.log(max((high - low) / (low - median), 1.01)) / np.log(_ANCHOR_RATIO)
        with np.errstate(over="ignore"):
            growth = ((_ANCHOR_FRACTION / alpha) ** shape - 1) / (1 - _ANCHOR_RATIO**-shape)
            return max(high + (high - low) * growth, low + _MIN_REMOTE_SPREADS * (low - median))


async def calibrate_limit(
    scored: Sites,
    rows: Sites,
    alpha: float,
    location: tuple[float, float] | None = None,
    *,
    min_gap: float = 0.0,
    min_limit: float = -np.inf,
    gap_alpha: float | None = None,
    max_fraction: float = 0.0,
) -> float:
    """The score that about `alpha` of the normal rows exceed.

    `scored` has the `Scored` of every row in `rows`, partition by partition. `location` is their
    median and spread, roughly; without it, finding those takes more rounds. The result is at
    least `min_limit`, and `min_gap` is as in `ScoreTail.find_gaps`. `gap_alpha` replaces `alpha`
    if there is a gap. Up to `max_fraction` of the rows may lie beyond the limit of step 2.
    """
    tail = await (
        ScoreTail.from_scores(scored, *location)
        if location
        else ScoreTail.from_unlocated_scores(scored)
    )
    if not tail.count:
        return HIGHEST_SCORE / 2
    cuts = tail.find_gaps(min_gap, min_limit)
    sizes = tail.count_above(cuts)
    is_group = sizes > max(_MAX_UNCHECKED_ROWS, tail.count_allowed(alpha))
    is_accepted = ~is_group
    if is_group.any():
        groups = await GroupColumns.from_cuts(rows, scored, cuts[is_group], sizes[is_group])
        is_accepted[is_group] = groups.is_separate
    separated_count = int(sizes[is_accepted].max(initial=0))
    if separated_count and gap_alpha:
        alpha = gap_alpha
    allowed_count, limit = tail.count_allowed(alpha), tail.extrapolate(alpha, separated_count)
    if (min_count := int(_MIN_RATIO * alpha * tail.count)) >= _MIN_ALLOWED_ROWS:
        limit = min(limit, float(tail.find_cuts(separated_count + min_count)))
    if separated_count > _MAX_SHARED_FRACTION * tail.count and np.any(is_accepted & is_group):
        allowed_count += separated_count
    allowed_count = max(allowed_count, separated_count, int(max_fraction * tail.count))
    remote_fraction = min(_MAX_REMOTE_EXCESS * alpha, _MAX_REMOTE_FRACTION)
    remote_count = max(allowed_count, _MAX_UNCHECKED_ROWS, remote_fraction * tail.count)
    bounds = tail.find_cuts(np.array([remote_count, allowed_count]))
    return max(limit, float(np.clip(tail.find_remote_score(alpha), *bounds)), min_limit)


def _compress_scores(scored: Scored, median: float, spread: float) -> Floats:
    finite = scored.scores[scored.scores < HIGHEST_SCORE]
    return np.arcsinh(np.minimum(finite - median, 1e200) / spread)
