"""Putting several measures of a row on the scale of one score.

A measure in standard units is 0 at its median and 1 at its 90th percentile. The first measure
leads: its evidence is its weight times those units. Each other one gives evidence in two ways.

- With a weight, as the leader does, but only up to the leader's 98th percentile. It then orders the
  ordinary rows, and its own long tail does not fill the top of the list.
- Beyond its fence, which lies far past its own 99th percentile, it outranks the leader's tail.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.kernels.compiler import kernel
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape, require_valid
from distad.sites import Sites
from distad.summaries.quantiles import estimate_quantiles

_MIN_SQUARE = 1e-4
# The fence lies this many tail lengths past the 99th percentile. A tail starts at the 90th.
_FENCE_LENGTHS = 1.5
# In standard units: about a Gaussian's.
_MIN_TAIL_LENGTH = 0.6
_MIN_TAIL_FRACTION = 0.01
# The 99th percentile is itself anomalous, and the 98th replaces it, if they differ by this multiple
# of the distance from the 90th to the 98th. In an exponential tail the multiple is 0.43.
_MAX_TAIL_STEP = 1.5
# Past its fence, a measure gains this many of the leader's tail lengths for each of its own.
_GAIN = 2.0
# The slope above the cap, which keeps rows from tying there, and that below a fence.
_CAPPED_SLOPE, _UNFENCED_SLOPE = 0.02, 20.0
_TIE_WEIGHT = 0.01


@with_schema("Blend", "medians spreads tails tail_lengths weights cap")
@dataclass(frozen=True)
class Blend:
    """An array entry for each measure. `tails` are the 99th percentiles, in standard units."""

    medians: Floats
    spreads: Floats
    tails: Floats
    tail_lengths: Floats
    weights: Floats
    cap: float

    @classmethod
    async def fit(cls, measures: Sites, weights: Floats, min_spreads: Floats, count: int) -> Self:
        """Two rounds. `measures` are (measures, rows) arrays, of a table of `count` rows."""
        # In a small table, the 99th percentile would be the anomaly itself.
        tail = float(np.clip(4 / count, _MIN_TAIL_FRACTION, 0.05))
        (medians,) = await estimate_quantiles(measures, [0.5], np.zeros_like(weights), 1.0)
        max_level = max(0.85, 1 - 1 / count)  # From seven rows on, no quantile is the maximum.
        levels = [min(level, max_level) for level in (0.5, 0.9, 1 - 2 * tail, 1 - tail)]
        medians, upper, caps, tails = await estimate_quantiles(measures, levels, medians, 0.05)
        spreads = np.maximum(upper - medians, min_spreads)
        if tail == _MIN_TAIL_FRACTION:
            max_steps = _MAX_TAIL_STEP * np.maximum(caps - upper, _MIN_TAIL_LENGTH * spreads)
            tails[1:] = np.where(tails - caps > max_steps, caps, tails)[1:]
        lengths = np.maximum((tails - upper) / spreads, _MIN_TAIL_LENGTH)
        cap = weights[0] * max(1.0, (caps[0] - medians[0]) / spreads[0])
        return cls(medians, spreads, (tails - medians) / spreads, lengths, weights, cap)

    def score(self, measures: Floats) -> Floats:
        """The strongest evidence. The leader's breaks ties."""
        evidence = self.weigh(measures)
        return evidence.max(axis=0) + _TIE_WEIGHT * evidence[0]

    def weigh(self, measures: Floats) -> Floats:
        """The evidence, in an array of the same shape."""
        evidence = np.empty_like(measures)
        tails, lengths, weight = self.tails, self.tail_lengths, self.weights[0]
        fences = tails + _FENCE_LENGTHS * lengths
        top = max(self.cap, weight * tails[0]), _GAIN * weight * max(1.0, lengths[0])
        scales = self.medians, 1 / self.spreads, self.weights, fences, 1 / lengths
        _weigh_measures(measures, *scales, self.cap, *top, evidence)
        return evidence

    def validate_state(self, measure_count: int) -> None:
        require_shape((measure_count,), self.medians, self.spreads, self.weights)
        require_shape((measure_count,), self.tails, self.tail_lengths)
        require_valid(isinstance(self.cap, float))


def take_log_root(squares: Floats) -> Floats:
    """The logarithms of distances, finite even where those are zero or overflowed."""
    return np.log(np.fmin(squares, 1e300) + _MIN_SQUARE) / 2


def mix_contributions(members: list[Floats], evidence: Floats) -> Floats:
    """The measures with the most evidence divide a row's score, by their own contributions."""
    stacked = np.array(members)
    stacked /= np.maximum(np.abs(stacked).sum(axis=2, keepdims=True), 1e-300)
    return np.einsum("mij,mi->ij", stacked, special.softmax(evidence, axis=0))


@kernel()
def _weigh_measures(
    measures: Floats,
    medians: Floats,
    factors: Floats,
    weights: Floats,
    fences: Floats,
    tail_factors: Floats,
    cap: float,
    leader_tail: float,
    gain: float,
    evidence: Floats,
) -> None:
    for row in range(measures.shape[1]):
        evidence[0, row] = (measures[0, row] - medians[0]) * factors[0] * weights[0]
    for index in range(1, len(measures)):
        line, out = measures[index], evidence[index]
        median, factor, weight = medians[index], factors[index], weights[index]
        fence, tail_factor = fences[index], tail_factors[index]
        floor = 0.0 if weight else -np.inf
        # A row at the median gains no evidence, however long the leader's tail is.
        slope = max(_UNFENCED_SLOPE, leader_tail / (fence * tail_factor))
        for row in range(len(line)):
            standard = (line[row] - median) * factor
            weighted = standard * weight + floor
            capped = min(weighted, cap + _CAPPED_SLOPE * (weighted - cap))
            excess = (standard - fence) * tail_factor
            out[row] = max(capped, leader_tail + excess * (gain if excess > 0 else slope))
