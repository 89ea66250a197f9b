"""Block maxima and minima of a stream's features.

`peaks` has shape (features, 2, blocks): each feature's maximum and negated minimum in each block,
newest first. `extremes` has shape (features, 2): the robust maximum and minimum.
"""

import numpy as np

from distad.arrays import Floats
from distad.kernels.compiler import kernel

BLOCK_SIZE = 32
# An extreme must be reached in this many blocks, so that one outlier or short incident sets none.
EXTREME_RANK = 3
# Gaussian noise exceeds this many standard deviations in a quarter of all blocks.
_QUARTILE_PEAK = 2.6
_TOLERANCE = 0.1


@kernel()
def update_peaks(peaks: Floats, features: Floats, starts_block: bool) -> None:
    for feature in range(len(features)):
        for side in range(2):
            signed = -features[feature] if side else features[feature]
            if starts_block:
                for block in range(peaks.shape[2] - 1, 0, -1):
                    peaks[feature, side, block] = peaks[feature, side, block - 1]
            if starts_block or signed > peaks[feature, side, 0]:
                peaks[feature, side, 0] = signed


@kernel()
def get_extreme(peaks: Floats) -> float:
    """The `EXTREME_RANK`-th highest of `peaks`, or their median if there are few."""
    top = np.full(min(EXTREME_RANK, (len(peaks) + 1) // 2), -np.inf)
    for peak in peaks:
        for index in range(len(top)):
            if peak > top[index]:
                top[index], peak = peak, top[index]
    return top[-1]


@kernel()
def is_gaussian(peaks: Floats, deviation: float) -> bool:
    """Whether the upper quartile of these peaks of absolute errors is that of Gaussian noise."""
    expected, near_count, above_count = _QUARTILE_PEAK * deviation, 0, 0
    for peak in peaks:
        near_count += peak > (1 - _TOLERANCE) * expected
        above_count += peak > (1 + _TOLERANCE) * expected
    return above_count < max(1, len(peaks) // 4) <= near_count
