"""The level of a series without its seasons, and the shifts in that level."""

from dataclasses import dataclass

import numpy as np

from distad.arrays import Floats
from distad.detectors.series.noise import estimate_noise
from distad.detectors.series.tails import estimate_tail_limit
from distad.detectors.series.windows import compute_centred_medians
from distad.summaries.range_precision import find_runs

# The medians of this many points on either side of a shift are compared.
_SIDE_LENGTH = 25
# The smallest shift, in standard deviations of the noise around the level.
_MIN_SHIFT = 3.0
# Neighbouring differences are alike, so their tail is estimated from few independent values.
_LIMIT_MARGIN = 1.3
_SAMPLE_LENGTH = 61


@dataclass(frozen=True)
class Shift:
    """The level changes by `size` at the point `index`. `score` is `abs(size)` over its limit."""

    index: int
    size: float
    score: float


def compute_moving_medians(values: Floats, window: int) -> Floats:
    """The median of each centred window of odd length. Windows are cut off at the ends."""
    return compute_centred_medians(values, window)[0]


def estimate_rough_level(values: Floats, window: int) -> Floats:
    """`compute_moving_medians` from a sample of each long window, which is much faster."""
    stride = max(1, window // _SAMPLE_LENGTH)
    indices = np.arange(len(values))
    medians = compute_moving_medians(values[::stride].copy(), window // stride | 1)
    return np.interp(indices, indices[::stride], medians)


def compute_level_slack(level: Floats, window: int) -> Floats:
    """A bound on the error of a moving median of `window` points on a slope.

    An outlier moves it by a step, and it lags where its window is cut off.
    """
    steps = np.abs(level[1:] - level[:-1])
    slack, half = np.zeros(len(level)), min(window // 2, len(level) - 1)
    slack[1:-1] = np.minimum(steps[1:], steps[:-1])
    taper = np.arange(half, 0, -1) * (1.5 / max(half, 1))
    slack[:half] += abs(level[half] - level[0]) * taper
    slack[len(level) - half :] += abs(level[-1 - half] - level[-1]) * taper[::-1]
    return slack


def find_shifts(values: Floats, level: Floats, window: int, alpha: float) -> list[Shift]:
    """The abrupt changes that `level`, the moving median of `window` values, follows."""
    side, count = _SIDE_LENGTH, len(values)
    if count < 4 * side:
        return []
    medians = compute_moving_medians(values, side)[side // 2 : count - side // 2]
    # Entry i compares the values from `i + side` on with those before.
    changes = medians[side:] - medians[:-side]
    slope = np.partition(changes, len(changes) // 2)[len(changes) // 2]
    changes -= slope
    sizes = np.abs(changes)
    limit = max(
        _LIMIT_MARGIN * estimate_tail_limit(sizes, alpha),
        _MIN_SHIFT * estimate_noise(values - level),
        1e-9 * np.abs(medians).max() * (slope != 0),
        1e-150,
    )
    shifts: list[Shift] = []
    for start, stop in zip(*find_runs(sizes > limit), strict=True):
        peak = start + int(sizes[start:stop].argmax())
        size, middle = changes[peak], (medians[peak] + medians[peak + side]) / 2
        # The split that leaves the fewest values on the wrong side of the middle.
        votes = ((values[peak : peak + 2 * side] - middle) / size).clip(-0.5, 0.5)
        index = peak + 1 + int(votes.cumsum()[:-1].argmin())
        first, last = max(index - window // 2, 0), min(index + window // 2, count - 1)
        is_lasting = (level[last] - level[first] - slope / side * (last - first)) / size > 0.5
        if is_lasting and not (shifts and index - shifts[-1].index < side):
            shifts.append(Shift(index, float(size), float(sizes[peak] / limit)))
    return shifts
