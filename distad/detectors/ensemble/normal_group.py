"""A group that lies apart from the other rows. A small one is flagged; a large one is normal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Ints
from distad.detectors.calibration import ScoreTail
from distad.detectors.separate_groups import GroupColumns
from distad.io.columns import abridge
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_numbers, require_shape
from distad.sites import Sites
from distad.summaries.scores import Scored, count_above

_MIN_FRACTION, _MIN_ROWS = 0.03, 50
_MAX_FLAGGED_FRACTION = 0.055
# The limit that flags this fraction of a group may flag at most this multiple of its size.
_RECALL, _MAX_EXCESS = 0.99, 1.1


@with_schema("NormalGroup", "fraction sides")
@dataclass(frozen=True)
class NormalGroup:
    """`sides` are as in `GroupColumns`."""

    fraction: float
    sides: Ints

    def describe(self, features: Sequence[str]) -> str:
        pairs = zip(features, self.sides.tolist(), strict=True)
        reasons = [f"{name} {'high' if side > 0 else 'low'}" for name, side in pairs if side]
        return (
            f"{self.fraction:.0%} of the fitted rows form a separate group "
            f"({abridge(reasons, 3)}), which is large enough to count as normal"
        )

    def validate_state(self, n_features: int) -> None:
        require_numbers(self.fraction)
        require_shape((n_features,), self.sides)


@dataclass(frozen=True)
class SeparateGroup:
    """The `size` rows, or the `fraction` of them, whose `distances` exceed `cut`."""

    distances: Sites
    cut: float
    size: int
    fraction: float
    sides: Ints

    @classmethod
    async def find_largest(cls, rows: Sites, distances: Sites) -> Self | None:
        """`distances` are the `Scored` of `rows` under a robust ellipsoid. Usually one round."""
        tail = await ScoreTail.from_scores(distances, 1.0, 2.0)
        cuts = tail.find_gaps(0.0, -np.inf)[:1] if tail.count else np.zeros(0)
        sizes = tail.count_above(cuts)
        if (size := int(sizes.sum())) < _MIN_ROWS:
            return None
        (sides,) = (await GroupColumns.from_cuts(rows, distances, cuts, sizes)).sides
        return cls(distances, cuts[0], size, size / tail.count, sides) if sides.any() else None

    async def lower_limit(self, scored: Sites, limit: float) -> float:
        """At most `limit`: a limit that flags the group, if it is small and has the top scores.

        The scores compress large distances, so they may lack the gap that `distances` have.
        """
        if self.fraction > _MAX_FLAGGED_FRACTION:
            return limit
        members = scored.zip(self.distances).map(_select_members, self.cut)
        tail = await ScoreTail.from_scores(members, 1.0, 2.0)
        lowered = float(tail.edges[tail.above >= _RECALL * self.size].max(initial=-np.inf))
        if lowered >= limit or await count_above(scored, lowered) > _MAX_EXCESS * self.size:
            return limit
        return lowered

    async def find_normal_group(self, scored: Sites, limit: float) -> NormalGroup | None:
        """None for a small group, and for a flagged one, which is reported with the flags."""
        if self.fraction < _MIN_FRACTION or 2 * await count_above(scored, limit) > self.size:
            return None
        return NormalGroup(self.fraction, self.sides)


def _select_members(scored: Scored, distances: Scored, cut: float) -> Scored:
    return scored.take(distances.scores > cut)
