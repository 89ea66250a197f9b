"""Online seasonal forecasts, as a weighted mean over the lags with the lowest error.

`ring` holds the last values, the newest at `head` and older ones after it. `lag_errors` has the
mean absolute error of each lag from 1, and `weights` its weight in the forecast.
"""

import numpy as np

from distad.arrays import Floats
from distad.detectors.series.series import HOUR
from distad.kernels.compiler import kernel

# A lag's weight is zero once its error is this multiple of the lowest error.
_TOLERANCE = 1.5
# A season is detected if the lowest lag error is below this fraction of the mean.
_MAX_SEASONAL_RATIO = 0.5

# Indices into `sampling`: the latest time, the estimated step, and a confidence counter.
_LATEST, _STEP, _CONFIDENCE = range(3)
SAMPLING_STATE_SIZE = 3
_JITTER, _MIN_CONFIDENCE, _MAX_CONFIDENCE = 0.25, 8, 32


@kernel()
def push_value(ring: Floats, head: int, value: float) -> int:
    """Returns the new head."""
    head = (head - 1) % len(ring)
    ring[head] = value
    return head


@kernel()
def forecast_and_update(
    ring: Floats, head: int, lag_errors: Floats, weights: Floats, value: float, rate: float
) -> float:
    """Forecast `value` from `ring` alone, and then update `lag_errors` at `rate`."""
    wrap = len(ring) - head
    newer = _update_lags(ring[head:], lag_errors[:wrap], weights[:wrap], value, rate)
    return newer + _update_lags(ring[:head], lag_errors[wrap:], weights[wrap:], value, rate)


@kernel(fastmath=True)
def _update_lags(
    past: Floats, lag_errors: Floats, weights: Floats, value: float, rate: float
) -> float:
    forecast = 0.0
    for lag in range(len(lag_errors)):
        forecast += weights[lag] * past[lag]
        lag_errors[lag] += rate * (abs(value - past[lag]) - lag_errors[lag])
    return forecast


@kernel()
def update_weights(lag_errors: Floats, weights: Floats, lag_count: int) -> int:
    """Set the `weights` of the first `lag_count` lags. Returns the seasonal lag, or 0.

    The shortest lags fit any smooth series and would track an anomaly. So weights start at the
    first lag whose error is at least the mean. Lags beyond `lag_count` get the mean error.
    """
    mean, first = lag_errors[:lag_count].sum() / lag_count, 0
    while first < lag_count - 1 and lag_errors[first] < mean:
        first += 1
    best = first
    for lag in range(first, lag_count):
        if lag_errors[lag] < lag_errors[best]:
            best = lag
    # The added terms keep the weights positive where the best lag's error is zero.
    cutoff = _TOLERANCE * lag_errors[best] + 1e-6 * mean + 1e-150
    weights[:first] = 0.0
    for lag in range(first, lag_count):
        weights[lag] = max(cutoff - lag_errors[lag], 0.0)
    normaliser = 1 / weights.sum()
    for lag in range(first, lag_count):
        weights[lag] *= normaliser
    lag_errors[lag_count:] = mean
    return best + 1 if lag_errors[best] < _MAX_SEASONAL_RATIO * mean else 0


@kernel()
def count_missed_steps(sampling: Floats, time: float) -> int:
    """The number of steps missing before `time`, or 0 if the intervals are irregular.

    A repeated or late time gives -1, and the end of daylight saving minus one hour of steps.
    """
    interval, step = time - sampling[_LATEST], sampling[_STEP]
    if abs(interval - step) < _JITTER * step:
        sampling[_LATEST] = time
        sampling[_CONFIDENCE] = min(sampling[_CONFIDENCE] + 1, _MAX_CONFIDENCE)
        sampling[_STEP] += (interval - step) / sampling[_CONFIDENCE]
        return 0
    sampling[_CONFIDENCE] -= 1
    if sampling[_CONFIDENCE] < _MIN_CONFIDENCE:
        sampling[_LATEST] = time
        if sampling[_CONFIDENCE] < 1:
            sampling[_STEP], sampling[_CONFIDENCE] = interval, 1
        return 0
    ends_summer_time = abs(interval + HOUR - step) < _JITTER * step
    if interval < 0 and not ends_summer_time:
        return -1
    sampling[_LATEST] = time
    return int(np.rint(min(interval / step, 1e15))) - 1
