"""The exponentially weighted moving average."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Boolean, Count
from distad.detectors.series.base import Fit, SeriesDetector, SeriesTraits, compute_t_factor
from distad.detectors.series.series import Series
from distad.detectors.series.windows import MIN_IN_WINDOW
from distad.kernels.compiler import kernel
from distad.serialization.schemas import with_schema

# After this many spans a point's weight is below 1e-43, far under what float64 can resolve.
_MEMORY_SPANS = 50
_MAX_SPAN_LENGTH = 100_000
# When this many of about twice as many recent points are alarms, the model is reset.
_MAX_ALARM_RUN = 20
# An error beyond this many half-widths is excluded from the noise estimate.
_MAX_NOISE_WIDTHS = 1.5


@with_schema("Smoothed", "seen last lag weight squares squares_weight alarms")
@dataclass
class EwmaState:
    """The mean is `last + lag`, so that a large level costs no precision."""

    seen: int = 0
    last: float = 0.0
    lag: float = 0.0
    weight: float = 1.0
    squares: float = 0.0
    squares_weight: float = 0.0
    alarms: float = 0.0


@with_parameters
class EWMA(SeriesDetector):
    """A point against the weighted mean of the past, in units of the past errors of that forecast.

    The mean has the span `window`, and the mean squared error the span `noise_window`. A span s
    multiplies the weights by 1 - 2 / (s + 1) at each point.

    With `robust`, an alarm does not update the mean. Its error is clipped to the band if it is
    near, and is otherwise ignored. After a run of alarms the model is reset. By default `robust`
    applies only to streams.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    window : int, default=20
        The span of the mean.
    noise_window : int, default=500
        The span of the mean squared error.
    robust : bool, optional
        Exclude alarms from the model.

    References
    ----------
    Roberts, "Control chart tests based on geometric moving averages", 1959.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, EWMA(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="ewma", finds="a point far from the smoothed past", causal=True)

    window: Annotated[int, Count(1, _MAX_SPAN_LENGTH)] = 20
    noise_window: Annotated[int, Count(MIN_IN_WINDOW, _MAX_SPAN_LENGTH)] = 500
    robust: Boolean | None = None

    @property
    def overlap(self) -> tuple[int, int] | None:
        if self.robust:
            return None
        return _MEMORY_SPANS * (self.window + self.noise_window + 2), 0

    def fit(self, series: Series) -> Fit:
        return self.advance(self.start(), series.values)

    def start(self) -> EwmaState:
        return EwmaState()

    def advance(self, state: EwmaState, values: Floats, times: Ints | None = None) -> Fit:
        decay, noise_decay = (1 - 2 / (span + 1) for span in (self.window, self.noise_window))
        factors = _compute_interval_factors(self.alpha, self.noise_window)
        limit = self.limit if self.robust else np.inf
        before = tuple(vars(state).values())
        means, scales, after = _update_ewma(values, decay, noise_decay, factors, limit, before)
        vars(state).update(zip(vars(state), after, strict=True))
        return Fit(means, scales)


@lru_cache(maxsize=4)
def _compute_interval_factors(alpha: float, span: int) -> Floats:
    """The Student factor for each number of earlier points, up to `span`."""
    errors = np.arange(-1.0, span + 1)
    errors[:MIN_IN_WINDOW] = np.nan
    return compute_t_factor(alpha, errors)


@kernel()
def _update_ewma(
    values: Floats, decay: float, noise_decay: float, factors: Floats, limit: float, state: tuple
) -> tuple[Floats, Floats, tuple]:
    means, scales = np.full(len(values), np.nan), np.full(len(values), np.nan)
    seen, last, lag, weight, squares, squares_weight, alarms = state
    for i in range(len(values)):
        if not seen:
            seen, last = 1, values[i]
            continue
        means[i] = last + lag
        scales[i] = np.sqrt(squares / squares_weight) * factors[min(seen, len(factors) - 1)]
        error = values[i] - last - lag
        seen += 1
        # Flush to zero, since arithmetic on subnormal numbers is slow.
        alarms = alarms * (1 - 0.5 / _MAX_ALARM_RUN) if alarms > 1e-9 else 0.0
        is_noise = True
        if limit < np.inf and abs(error) > limit * scales[i] > 0:
            is_noise = abs(error) <= _MAX_NOISE_WIDTHS * limit * scales[i]
            error = limit * scales[i]
            alarms += 1
        else:
            weight = decay * weight + 1
            last, lag = values[i], error * (1 / weight - 1)
        if is_noise:
            squares = noise_decay * squares + error**2
            squares_weight = noise_decay * squares_weight + 1
        if alarms > _MAX_ALARM_RUN:
            seen, lag, weight, squares, squares_weight, alarms = 0, 0.0, 1.0, 0.0, 0.0, 0.0
    return means, scales, (seen, last, lag, weight, squares, squares_weight, alarms)
