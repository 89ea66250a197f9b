"""The kernel of `surprise`: four features of each point, scored against their recent extremes.

A value is the sum of a slow baseline, a season and a residual. The features are:

    novelty   the distance to the nearest value in `memory`
    error     the absolute error of the one-step forecast
    level     the recent mean of the residual
    spread    the recent mean of the absolute first difference
"""

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.series.block_extremes import (
    BLOCK_SIZE,
    get_extreme,
    is_gaussian,
    update_peaks,
)
from distad.detectors.series.lags import (
    count_missed_steps,
    forecast_and_update,
    push_value,
    update_weights,
)
from distad.kernels.compiler import kernel

WARM_UP = 40
_LEVEL_SPAN = 16
_SPREAD_SPAN = 128
_BASELINE_SPAN = 256
_NOISE_SPAN = 1024
# An extreme is at least `_MIN_SIGMAS` of white noise. A feature that equals it scores
# `_SCORE_AT_EXTREME`.
_MIN_SIGMAS = 3.0
_SCORE_AT_EXTREME = 3.5
# With Gaussian errors, outliers raise the extreme to at most this multiple of its minimum.
_MAX_GAUSSIAN_INFLATION = 1.5
# Early extremes are underestimates. They are doubled after this many blocks and spans, and the
# factor then decays to 1.
_WARM_UP_INFLATION = 3.0
_FIRST_CYCLE = 256
# The maximum error of an isolated outlier stored in the history, in units of the forecast's scale.
_MAX_STORED_ERROR = 6.0
_MAE_TO_SIGMA = 1.25

# `_DETRENDED` is not scored. Its extremes bound the values that update the model.
_NOVELTY, _ERROR, _LEVEL, _SPREAD, _DETRENDED = range(5)
FEATURE_COUNT = 5
# Indices into `running`, and into `counters`.
_BASELINE, _STEP, _NOISE = range(3)
_SEEN, _HEAD, _PERIOD, _SEASONAL_SINCE, _IS_GAUSSIAN, _WAS_CLIPPED, _WAS_OUTLIER = range(7)
RUNNING_COUNT, COUNTER_COUNT = 3, 7
# Exponential smoothers of the residual with spans 1, 4, 16 and 64. The best one forecasts it.
SMOOTHER_COUNT = 4


@kernel()
def score_and_update(
    values: Floats,
    times: Floats,
    first: int,
    counters: Ints,
    running: Floats,
    sampling: Floats,
    memory: Floats,
    smoothers: Floats,
    features: Floats,
    peaks: Floats,
    extremes: Floats,
    output: Floats,
    kinds: Ints,
) -> None:
    """From `first` on, fill `output` with forecasts, scales and scores. `times` may be empty."""
    past, history, lag_errors, weights = memory[0], memory[1], memory[2], memory[3]
    for i in range(first, len(values)):
        t, value = counters[_SEEN], values[i]
        if not t:
            running[_BASELINE] = past[:] = value
        elif not t % BLOCK_SIZE:
            counters[_PERIOD] = update_weights(lag_errors, weights, min(t, len(lag_errors)))
            _update_extremes(extremes, peaks, counters, running[_NOISE])
        missed = count_missed_steps(sampling, times[i]) if len(times) else 0
        if missed and counters[_PERIOD]:
            _realign_phase(history, counters, running, missed)

        baseline = running[_BASELINE]
        head = counters[_HEAD]
        slow_rate = _compute_rate(_NOISE_SPAN, t)
        features[_DETRENDED] = value - baseline
        detrended = _clip_detrended(value, extremes, counters, running)
        season = forecast_and_update(history, head, lag_errors, weights, detrended, slow_rate)
        residual, step = detrended - season, abs(detrended - history[head])
        predicted = _forecast_residual(smoothers, residual, t)
        features[_NOVELTY] = _find_nearest_distance(past, value)
        features[_ERROR] = abs(features[_DETRENDED] - season - predicted)
        features[_LEVEL] += _compute_rate(_LEVEL_SPAN, t) * (residual - features[_LEVEL])
        features[_SPREAD] += _compute_rate(_SPREAD_SPAN, t) * (step - features[_SPREAD])

        if t >= WARM_UP:
            rounding = 1e-12 * max(abs(value), abs(baseline)) + 1e-150
            output[0, i] = baseline + season + predicted
            output[1, i], output[2, i], kinds[i] = _score_features(
                features, extremes, counters, running, rounding
            )
            detrended = _clip_isolated_error(
                detrended, season, predicted, _MAX_STORED_ERROR * output[1, i], history, counters
            )

        update_peaks(peaks, features, t % BLOCK_SIZE == 0)
        running[_STEP] += slow_rate * (step - running[_STEP])
        running[_NOISE] += slow_rate * (abs(residual - predicted) - running[_NOISE])
        past[t % len(past)] = value
        counters[_SEEN], counters[_HEAD] = t + 1, push_value(history, head, detrended)


@kernel()
def _compute_rate(span: float, t: int) -> float:
    """The update rate at step `t` of an exponentially weighted mean that starts as a plain mean."""
    return max(2 / (span + 1), 1 / (t + 1))


@kernel()
def _update_extremes(extremes: Floats, peaks: Floats, counters: Ints, noise: float) -> None:
    blocks = counters[_SEEN] // BLOCK_SIZE
    if counters[_PERIOD] and not counters[_SEASONAL_SINCE]:
        counters[_SEASONAL_SINCE] = blocks
    # Forecast errors from before the season was detected are not representative.
    forecast_blocks = blocks - min(counters[_SEASONAL_SINCE], blocks // 2)
    for feature in range(FEATURE_COUNT):
        count = forecast_blocks if feature in (_ERROR, _LEVEL) else blocks
        extremes[feature, 0] = get_extreme(peaks[feature, 0, :count])
        extremes[feature, 1] = -get_extreme(peaks[feature, 1, :count])
    deviation = _MAE_TO_SIGMA * noise
    counters[_IS_GAUSSIAN] = is_gaussian(peaks[_ERROR, 0, :forecast_blocks], deviation)


@kernel()
def _realign_phase(history: Floats, counters: Ints, running: Floats, missed: int) -> None:
    """Fill `missed` steps from one season earlier or, if it is negative, rewind the history."""
    head, period = counters[_HEAD], counters[_PERIOD]
    if missed < 0:
        head = (head - missed) % len(history)
    for _ in range(missed if missed < len(history) else missed % period):
        head = push_value(history, head, history[(head + period - 1) % len(history)])
        running[_BASELINE] += _compute_rate(_BASELINE_SPAN, counters[_SEEN]) * history[head]
    counters[_HEAD] = head


@kernel()
def _clip_detrended(value: float, extremes: Floats, counters: Ints, running: Floats) -> float:
    """The detrended `value`, clipped to one range beyond its extremes. Updates the baseline.

    Two consecutive clipped values indicate a level shift, and reset the baseline.
    """
    detrended = clipped = value - running[_BASELINE]
    if counters[_SEEN] >= BLOCK_SIZE:
        high, low = extremes[_DETRENDED, 0], extremes[_DETRENDED, 1]
        clipped = min(max(detrended, 2 * low - high), 2 * high - low)
    if clipped != detrended and counters[_WAS_CLIPPED]:
        running[_BASELINE] = value - clipped
    counters[_WAS_CLIPPED] = clipped != detrended
    running[_BASELINE] += _compute_rate(_BASELINE_SPAN, counters[_SEEN]) * clipped
    return clipped


@kernel()
def _clip_isolated_error(
    detrended: float,
    season: float,
    predicted: float,
    max_error: float,
    history: Floats,
    counters: Ints,
) -> float:
    """The value to store. An isolated error is clipped to `max_error`, to keep it out of forecasts.

    An error that also occurred one season earlier is kept.
    """
    error = detrended - season - predicted
    is_isolated = abs(error) > max_error and not counters[_WAS_OUTLIER]
    counters[_WAS_OUTLIER] = abs(error) > max_error
    before = history[(counters[_HEAD] + counters[_PERIOD] - 1) % len(history)] - season
    if is_isolated and counters[_PERIOD] and before * np.sign(error) < max_error / 2:
        return season + predicted + np.sign(error) * max_error
    return detrended


@kernel()
def _forecast_residual(smoothers: Floats, residual: float, t: int) -> float:
    """Forecast `residual` with the smoother that has the lowest error, and then update them all."""
    forecast, min_error, span = 0.0, np.inf, 1.0
    for index in range(SMOOTHER_COUNT):
        mean, error = smoothers[index, 0], smoothers[index, 1]
        if error < min_error:
            forecast, min_error = mean, error
        smoothers[index, 0] += _compute_rate(span, t) * (residual - mean)
        smoothers[index, 1] += _compute_rate(_NOISE_SPAN, t) * (abs(residual - mean) - error)
        span *= 4
    return forecast


@kernel(fastmath=True)
def _find_nearest_distance(past: Floats, value: float) -> float:
    nearest = abs(value - past[0])
    for index in range(len(past)):
        nearest = min(nearest, abs(value - past[index]))
    return nearest


@kernel()
def _score_features(
    features: Floats, extremes: Floats, counters: Ints, running: Floats, rounding: float
) -> tuple[float, float, int]:
    """The forecast error's scale, the highest score of any feature, and its 1-based index."""
    noise = _MIN_SIGMAS * _MAE_TO_SIGMA * running[_NOISE] + rounding
    scale, score, kind = 0.0, 0.0, 0
    for feature in range(_DETRENDED):
        high, low = extremes[feature, 0], extremes[feature, 1]
        centre, span = 0.0, 1.0
        if feature == _NOVELTY:
            half_range = max(high, running[_STEP])
        elif feature == _ERROR:
            # The heavier the observed tail, the further new extremes exceed old ones.
            inflation = max(1.0, high / noise) ** 2
            half_range = noise * (
                min(inflation, _MAX_GAUSSIAN_INFLATION) if counters[_IS_GAUSSIAN] else inflation
            )
        elif feature == _LEVEL:
            # The range of a long season is unknown until its first cycle ends.
            early_inflation = (_FIRST_CYCLE / counters[_SEEN]) ** 4
            centre, span = (high + low) / 2, _LEVEL_SPAN
            half_range = max((high - centre) * (1 + early_inflation), noise / np.sqrt(span))
        else:
            centre, span = (high + low) / 2, _SPREAD_SPAN
            half_range = max(high - centre, _MIN_SIGMAS * running[_STEP] / np.sqrt(span))
        unit = (
            half_range * (1 + _WARM_UP_INFLATION * (BLOCK_SIZE + span) / counters[_SEEN]) + rounding
        ) / _SCORE_AT_EXTREME
        if feature == _ERROR:
            scale = unit
        if abs(features[feature] - centre) > score * unit:
            score, kind = abs(features[feature] - centre) / unit, feature + 1
    return scale, score, kind
