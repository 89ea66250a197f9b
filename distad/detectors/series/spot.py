"""Streaming peaks over threshold (Siffer et al. 2017)."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Boolean, Count
from distad.detectors.series.base import Fit, SeriesDetector, SeriesTraits
from distad.detectors.series.series import Series
from distad.detectors.series.windows import compute_window_medians
from distad.errors import require
from distad.kernels.compiler import kernel
from distad.serialization.schemas import with_schema

# When this many of about twice as many recent points are alarms, the model is reset.
_MAX_ALARM_RUN = 20
_MAX_WINDOW_LENGTH = 100_000
_MAX_PEAK_WIDTHS = 2
# With `robust`, calibration values are clipped at the first multiple of the tail's start, and
# ignored beyond the second. One extreme peak among few would imply a heavy tail.
_CLIP_MULTIPLE, _OUTLIER_MULTIPLE = 3, 4
# Under `robust`, a peak's weight falls by e in this many points.
_MEMORY = 5000
_GROWTH, _MIN_PEAKS = 4, 40
# The shape that Gaussian peaks show, and the lowest that is used. A lower one would put the end
# point below values that have been seen.
_GAUSSIAN_SHAPE, _MIN_SHAPE, _MIN_BOUNDED_PEAKS = -0.1, -0.3, 20


@with_schema("Peaks", "due=refit_at seen recent early=calibration centre tails alarms")
@dataclass
class SpotState:
    """The state since the burn-in began. `calibration` holds the initial detrended values.

    The tails are fitted to those when `seen` reaches `refit_at`; never for 0. Each row of `tails`
    is an (upper, lower) pair: the start, peak count, sum, sum of squares, and half-width.
    """

    refit_at: int
    seen: int = 0
    recent: Floats = field(default_factory=lambda: np.zeros(0))
    calibration: Floats = field(default_factory=lambda: np.zeros(0))
    centre: float = 0.0
    tails: Floats = field(default_factory=lambda: np.zeros((5, 2)))
    alarms: float = 0.0


@with_parameters
class SPOT(SeriesDetector):
    """A point beyond the `alpha` quantiles of generalised Pareto tails, fitted as points arrive.

    The tails start at the `level` quantiles of the first `burn_in` points, which are not scored.
    They are refitted on four times as many points, until 40 lie beyond them. The median of the last
    `window` points is subtracted as drift; 0 disables that. After a run of alarms the burn-in
    restarts. Scores are in half-widths of the band.

    With `robust`, alarms and gross outliers in the burn-in are excluded from the tails, and old
    peaks decay. By default `robust` applies only to streams.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    window : int, default=50
        The number of points whose median estimates the drift.
    burn_in : int, default=30
        The number of initial points that are not scored.
    level : float, default=0.9
        The quantile at which the tails start.
    robust : bool, optional
        Exclude alarms from the model.

    References
    ----------
    Siffer, Fouque, Termier and Largouet, "Anomaly detection in streams with extreme value theory",
    2017.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, SPOT(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="spot", finds="an extreme, even among heavy tails", causal=True)
    limit = 1.0

    window: Annotated[int, Count(0, _MAX_WINDOW_LENGTH)] = 50
    burn_in: Annotated[int, Count(20)] = 30
    level: Annotated[float, Between(0.5, 0.999)] = 0.9
    robust: Boolean | None = None

    def check_parameters(self) -> None:
        super().check_parameters()
        require(self.alpha < 1 - self.level, "alpha must be below 1 - level")

    @property
    def min_points(self) -> int:
        return self.burn_in + 1

    def fit(self, series: Series) -> Fit:
        return self.advance(self.start(), series.values)

    def start(self) -> SpotState:
        return SpotState(self.burn_in)

    def advance(self, state: SpotState, values: Floats, times: Ints | None = None) -> Fit:
        past = np.concatenate([state.recent, values])
        drift = self._estimate_drift(past)[len(state.recent) :]
        residuals, band = values - drift, np.full((3, len(values)), np.nan)
        first = 0
        while first < len(values):
            if 0 < state.refit_at == state.seen:
                self._fit_tails(state)
            stop = (
                min(len(values), first + state.refit_at - state.seen)
                if state.refit_at
                else len(values)
            )
            if state.seen >= self.burn_in:
                model = (state.centre, state.tails, state.alarms, self.alpha / 2, bool(self.robust))
                stop, state.alarms = _update_tails(residuals, first, stop, state.seen, *model, band)
            if state.refit_at:
                state.calibration = np.concatenate([state.calibration, residuals[first:stop]])
            state.seen += stop - first
            if state.alarms > _MAX_ALARM_RUN:
                vars(state).update(vars(self.start()))
                past, restarted = values[stop:], slice(stop, stop + self.window)
                drift[restarted] = self._estimate_drift(values[restarted])
                residuals[restarted] = values[restarted] - drift[restarted]
            first = stop
        state.recent = past[max(0, len(past) - self.window) :].copy()
        return Fit(drift + band[2], band[0], band[1])

    def _fit_tails(self, state: SpotState) -> None:
        ranked, tail = np.sort(state.calibration), int((1 - self.level) * state.seen)
        state.centre, state.alarms = float(ranked[state.seen // 2]), 0.0
        state.tails = np.zeros((5, 2))
        state.tails[[0, 4]] = ranked[-1 - tail] - state.centre, state.centre - ranked[tail]
        model = (state.centre, state.tails, 0.0, self.alpha / 2, False)
        calibration, tail_start = state.calibration, state.tails[0].max()
        if self.robust and tail_start > 0:
            sizes, bound = calibration - state.centre, _CLIP_MULTIPLE * tail_start
            sizes[np.abs(sizes) > _OUTLIER_MULTIPLE * tail_start] = 0
            calibration = state.centre + sizes.clip(-bound, bound)
        _update_tails(calibration, 0, state.seen, 0, *model, np.zeros((3, 0)))
        state.refit_at = _GROWTH * state.seen
        if tail >= _MIN_PEAKS:
            state.refit_at, state.calibration = 0, np.zeros(0)

    def _estimate_drift(self, values: Floats) -> Floats:
        if not (self.window and len(values)):
            return np.zeros(len(values))
        return np.append(values[0], compute_window_medians(values, self.window, -1, 1)[0][1:])


@kernel()
def _update_tails(
    values: Floats,
    first: int,
    stop: int,
    seen: int,
    centre: float,
    tails: Floats,
    alarms: float,
    tail_alpha: float,
    is_robust: bool,
    band: Floats,
) -> tuple[int, float]:
    """Fill `band` with the upper and lower half-widths and the centre, until a run of alarms.

    If `band` is empty, only `tails` is updated. Returns the stop index and the alarm level. Alarms
    that must be excluded from a later refit are overwritten in `values`.
    """
    starts, peaks, sums, squares, half_widths = tails[0], tails[1], tails[2], tails[3], tails[4]
    for t in range(first, stop):
        side, size = int(values[t] < centre), abs(values[t] - centre)
        count = seen + t - first + 1
        if is_robust and count > _MEMORY:
            count = _MEMORY
            for each in range(2):
                decay = 1 - 1 / _MEMORY if peaks[each] > 1 else 1.0
                peaks[each] *= decay
                sums[each] *= decay
                squares[each] *= decay
        if band.size:
            band[0, t], band[1, t], band[2, t] = half_widths[0], half_widths[1], centre
            alarms = alarms * (1 - 0.5 / _MAX_ALARM_RUN) + (size > half_widths[side])
            if alarms > _MAX_ALARM_RUN:
                return t + 1, alarms
            # An extreme alarm or a run of alarms is excluded, since it would mask the next one.
            if peaks[side] and size > (1 if is_robust else _MAX_PEAK_WIDTHS) * half_widths[side]:
                values[t] = centre
                continue
            # With `is_robust`, points between alarms must update the tail, or it could not adapt.
            if peaks[side] and alarms >= 1.5 and not is_robust:
                continue
        if size > starts[side]:
            peaks[side] += 1
            sums[side] += size - starts[side]
            squares[side] += (size - starts[side]) ** 2
            return_period = peaks[side] / (tail_alpha * count)
            half_widths[side] = starts[side] + _estimate_excess(
                peaks[side], sums[side], squares[side], return_period
            )
    return stop, alarms


@kernel()
def _estimate_excess(count: float, total: float, squares: float, return_period: float) -> float:
    """The excess that one peak in `return_period` exceeds, by the method of moments.

    A finite end point estimated from few peaks is unreliable. So unless the tail is lighter than a
    Gaussian's by two standard errors, the lightest allowed is the predictive distribution of an
    exponential whose mean is estimated from `count` peaks.
    """
    mean, return_period = total / count, max(return_period, 1.0)
    variance = squares / count - mean**2
    shape = (1 - mean**2 / max(variance, mean**2 / 3)) / 2
    if count >= _MIN_BOUNDED_PEAKS and shape + 2 / np.sqrt(count) < _GAUSSIAN_SHAPE:
        shape = max(shape, _MIN_SHAPE)
    elif shape <= 1 / count:
        return total * (return_period ** (1 / count) - 1)
    return mean * (1 - shape) / shape * (return_period**shape - 1)
