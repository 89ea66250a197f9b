"""VUS-PR: the volume under the range-based precision-recall surface of one labelled series.

The definition is that of the TSB-AD benchmark (Liu and Paparrizos 2024).
"""

import numpy as np
from scipy import fft

from distad.arrays import Bools, Floats, Ints
from distad.kernels.compiler import kernel

_THRESHOLD_COUNT = 250
_MAX_POINTS_CORRELATED, _MAX_LAG_SEARCHED = 20_000, 400
_MIN_BUFFER, _MAX_BUFFER, _DEFAULT_BUFFER = 6, 303, 125


def find_runs(mask: Bools) -> tuple[Ints, Ints]:
    """The start and the exclusive stop of each run of true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2].copy(), edges[1::2].copy()


def estimate_buffer_length(values: Floats) -> int:
    """The lag of the highest autocorrelation peak, or 125 if that is not between 6 and 303."""
    if len(values) <= _MIN_BUFFER:
        return _DEFAULT_BUFFER
    centred = values[:_MAX_POINTS_CORRELATED] - values[:_MAX_POINTS_CORRELATED].mean()
    size = fft.next_fast_len(2 * len(centred), real=True)
    products = fft.irfft(np.abs(fft.rfft(centred, size)) ** 2, size)
    products = products[: min(len(centred), _MAX_LAG_SEARCHED + 1)]
    lags = np.arange(4, len(products) - 1)
    peaks = lags[products[lags] > np.maximum(products[lags - 1], products[lags + 1])]
    lag = int(peaks[products[peaks].argmax()]) if len(peaks) else 0
    return lag if _MIN_BUFFER <= lag <= _MAX_BUFFER else _DEFAULT_BUFFER


def compute_vus_pr(is_anomaly: Bools, scores: Floats, max_buffer: int) -> float:
    """Range-based average precision, averaged over buffers of 0 to `max_buffer` points.

    `is_anomaly` must have a true value, and `scores` no NaN.

    >>> compute_vus_pr(np.arange(500) == 70, 1.0 * (np.arange(500) == 70), 0)
    1.0
    """
    ascending = np.sort(scores)
    ranks = np.linspace(0, len(scores) - 1, _THRESHOLD_COUNT).astype(np.int64)
    thresholds = ascending[::-1][ranks]
    flag_counts = len(scores) - ascending.searchsorted(thresholds)
    levels = np.searchsorted(-thresholds, -scores)
    true_counts = np.bincount(levels[is_anomaly], minlength=_THRESHOLD_COUNT).cumsum()
    sums = _sum_by_level(levels, is_anomaly, *find_runs(is_anomaly), max_buffer)
    buffer_weights, found_counts = sums.cumsum(axis=2)
    hits = true_counts + buffer_weights
    recalls = np.minimum(hits / (true_counts[-1] + buffer_weights / 2), 1)
    recalls *= found_counts / found_counts[:, -1:]
    return float((np.diff(recalls, prepend=0) * hits / flag_counts).sum(axis=1).mean())


@kernel()
def _sum_by_level(
    levels: Ints, is_anomaly: Bools, starts: Ints, stops: Ints, max_buffer: int
) -> Floats:
    """For each buffer length and threshold: the buffer weight and the events that it adds.

    `levels` has the index of the first threshold that flags each point.
    """
    sums, weights = np.zeros((2, max_buffer + 1, _THRESHOLD_COUNT)), np.zeros(len(levels))
    for length in range(max_buffer + 1):
        half, first_event = length // 2, 0
        for event in range(len(starts)):
            for distance in range(1, half + 1):
                for index in (starts[event] - distance, stops[event] - 1 + distance):
                    if 0 <= index < len(levels) and not is_anomaly[index]:
                        weights[index] += np.sqrt(1 - distance / length)
            if event + 1 < len(starts) and stops[event] + half > starts[event + 1] - half:
                continue  # Events whose buffers overlap count as one.
            first_level = _THRESHOLD_COUNT - 1
            stop = min(stops[event] + half, len(levels))
            for index in range(max(starts[first_event] - half, 0), stop):
                sums[0, length, levels[index]] += min(weights[index], 1.0)
                first_level, weights[index] = min(first_level, levels[index]), 0.0
            sums[1, length, first_level] += 1
            first_event = event + 1
    return sums
