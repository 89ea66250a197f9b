"""Statistics of sliding windows."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distad.arrays import Floats
from distad.kernels.compiler import kernel

# The minimum number of points for estimating a window's variance.
MIN_IN_WINDOW = 10
# An unsigned index avoids Numba's check for negative indices.
_unsigned = np.uint64
_LANES, _MAX_SIMD_WINDOW = 32, 151


@kernel()
def compute_past_moments(values: Floats, window: int) -> tuple[Floats, Floats]:
    """The mean and sample standard deviation of the `window` points before each point.

    A window is a suffix of one block plus a prefix of the next. Nothing is subtracted from a sum,
    so a huge value causes no rounding error after it has left the window.
    """
    n = len(values)
    means, deviations = np.full(n, np.nan), np.full(n, np.nan)
    sums, squares = np.zeros(min(window, n) + 1), np.zeros(min(window, n) + 1)
    for start in range(0, n - 1, window):
        origin = values[start]
        for back in range(1, window if start else 0):
            offset = values[start - back] - origin
            sums[back], squares[back] = sums[back - 1] + offset, squares[back - 1] + offset**2
        total = square = 0.0
        for last in range(start, min(start + window, n - 1)):
            total += values[last] - origin
            square += (values[last] - origin) ** 2
            back = window - 1 - (last - start) if start else 0
            count = back + last - start + 1
            mean = (total + sums[back]) / count
            scatter = max(square + squares[back] - count * mean**2, 0.0)
            means[last + 1], deviations[last + 1] = origin + mean, np.sqrt(scatter / (count - 1))
    return means, deviations


@kernel(inline="always")
def _find_nearest_run(ranked: Floats, first: int, stop: int, centre: float, k: int) -> int:
    """Where the k values nearest to `centre` start, in the ascending `ranked[first:stop]`."""
    start, size = first, stop - k - first + 1
    while size > 1:
        half = size >> 1
        low, high = ranked[_unsigned(start + half - 1)], ranked[_unsigned(start + half - 1 + k)]
        start += half * (centre - low > high - centre)
        size -= half
    return start


@kernel(inline="always")
def _find_kth_distance(ranked: Floats, first: int, stop: int, centre: float, k: int) -> float:
    start = _find_nearest_run(ranked, first, stop, centre, k)
    return max(centre - ranked[_unsigned(start)], ranked[_unsigned(start + k - 1)] - centre)


@kernel(inline="always")
def _get_median(ranked: Floats, first: int, stop: int) -> float:
    return (ranked[_unsigned((first + stop - 1) >> 1)] + ranked[_unsigned((first + stop) >> 1)]) / 2


@kernel(inline="always")
def compute_median_and_mad(ranked: Floats, first: int, stop: int) -> tuple[float, float]:
    median, half = _get_median(ranked, first, stop), (stop - first) >> 1
    mad = _find_kth_distance(ranked, first, stop, median, half + 1)
    if (stop - first) & 1 == 0:
        mad = (mad + _find_kth_distance(ranked, first, stop, median, half)) / 2
    return median, mad


@kernel()
def compute_window_medians(
    values: Floats, before: int, after: int, k: int
) -> tuple[Floats, Floats]:
    """The median of each window `i - before` to `i + after`, and a distance within it.

    That is the distance from point i to its k-th nearest, or for k = 0 the MAD.
    """
    n = len(values)
    medians, distances = np.full(n, np.nan), np.full(n, np.nan)
    # The window is kept sorted, and padded with infinity.
    size = min(before + after + 1, n) + 1
    ranked, count = np.full(size, np.inf), 0
    for i in range(min(-after, 0), n):
        leaving = values[i - before - 1] if i > before else np.inf
        entering = values[i + after] if 0 <= i + after < n else np.inf
        count += (entering < np.inf) - (leaving < np.inf)
        removal, insertion, span = 0, 0, size
        while span > 1:  # Two binary searches in step, without a branch to mispredict.
            half = span >> 1
            removal += half * (ranked[_unsigned(removal + half - 1)] < leaving)
            insertion += half * (ranked[_unsigned(insertion + half - 1)] < entering)
            span -= half
        is_rising = insertion > removal
        _move_elements(
            ranked,
            removal + 1 if is_rising else insertion,
            removal if is_rising else insertion + 1,
            abs(insertion - removal) - is_rising,
        )
        ranked[_unsigned(insertion - is_rising)] = entering
        if i >= 0 and k == 0:
            medians[i], distances[i] = compute_median_and_mad(ranked, 0, count)
        elif i >= 0 and count >= k:
            medians[i] = _get_median(ranked, 0, count)
            distances[i] = _find_kth_distance(ranked, 0, count, values[i], k)
    return medians, distances


def compute_centred_medians(values: Floats, window: int) -> tuple[Floats, Floats]:
    """The median and the MAD of each centred window. Windows are cut off at the ends."""
    before, after = window // 2, (window - 1) // 2
    lane_length = (len(values) - window + 1) // _LANES
    if before != after or window > _MAX_SIMD_WINDOW or lane_length < 2 * window:
        return compute_window_medians(values, before, after, 0)
    output, done = np.empty((2, len(values))), _LANES * lane_length
    _compute_medians_simd(values, window, lane_length, output[0, before:], output[1, before:])
    output[:, :before] = np.array(compute_window_medians(values[:window], before, after, 0))[
        :, :before
    ]
    remainder = np.array(compute_window_medians(values[done:], before, after, 0))
    output[:, done + before :] = remainder[:, before:]
    return output[0], output[1]


@kernel(fastmath={"nnan", "nsz"})
def _compute_medians_simd(
    values: Floats, window: int, lane_length: int, medians: Floats, mads: Floats
) -> None:
    """Medians and MADs of complete windows of odd length, with one chunk in each SIMD lane."""
    ranked, half = np.full((window + 1) * _LANES, np.inf), window // 2
    entering, leaving, carried = np.empty(_LANES), np.empty(_LANES), np.empty(_LANES)
    for step in range(lane_length + window - 1):
        for lane in range(_LANES):
            entering[lane], carried[lane] = values[np.uint64(lane * lane_length + step)], -np.inf
            leaving[lane] = (
                values[np.uint64(lane * lane_length + step - window)] if step >= window else np.inf
            )
        for rank in range(window):
            for lane in range(_LANES):
                index = np.uint64(rank * _LANES + lane)
                current, above = ranked[index], ranked[index + np.uint64(_LANES)]
                kept = current if current < leaving[lane] else above
                ranked[index], carried[lane] = max(carried[lane], min(kept, entering[lane])), kept
        if step < window - 1:
            continue
        # The MAD is the smallest radius of any `half + 1` consecutive sorted values.
        for lane in range(_LANES):
            entering[lane], carried[lane] = ranked[np.uint64(half * _LANES + lane)], np.inf
        for rank in range(half + 1):
            for lane in range(_LANES):
                low = ranked[np.uint64(rank * _LANES + lane)]
                high = ranked[np.uint64((rank + half) * _LANES + lane)]
                carried[lane] = min(carried[lane], max(entering[lane] - low, high - entering[lane]))
        for lane in range(_LANES):
            index = np.uint64(lane * lane_length + step - window + 1)
            medians[index], mads[index] = entering[lane], carried[lane]


@intrinsic
def _move_elements(typing: Any, array: Any, source: Any, target: Any, count: Any) -> Any:
    """`array[target : target + count] = array[source : source + count]`, as one memmove."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        start, destination = (builder.gep(data, [index]) for index in arguments[1:3])
        cgutils.raw_memmove(builder, destination, start, arguments[3], 8)

    return types.void(array, types.intp, types.intp, types.intp), generate_code
