"""Seasonal hybrid ESD (Hochenbaum, Vallis and Kejariwal)."""

from typing import Annotated

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Choice
from distad.detectors.series.base import Fit, SeriesDetector, SeriesTraits, compute_holdout_factor
from distad.detectors.series.loess import Smoother, decompose_series, round_up_to_odd
from distad.detectors.series.noise import estimate_scale
from distad.detectors.series.series import Grid, Series
from distad.detectors.series.windows import compute_median_and_mad
from distad.detectors.statistical.deviates import compute_critical_deviate
from distad.detectors.statistical.hampel import MAD_SCALE
from distad.kernels.compiler import kernel

_SIDES = {"both": 0, "pos": 1, "neg": -1}
_ROBUST_PASSES = 15


@with_parameters
class SeasonalESD(SeriesDetector):
    """The generalised ESD test, with median and MAD, on the residuals of a fixed season.

    `alpha` is the level of the test for a whole series, and `max_anoms` the largest fraction of it
    to flag. `direction` is "both", "pos" or "neg". Scores are in half-widths of the band that holds
    the points which the test keeps.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level for a whole series.
    max_anoms : float, default=0.02
        The maximum fraction of a series to flag.
    direction : str, default="both"
        The tails to test: both, pos or neg.

    References
    ----------
    Hochenbaum, Vallis and Kejariwal, "Automatic anomaly detection in the cloud via statistical
    learning", 2017.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, SeasonalESD(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="seasonal-esd", finds="points far from a fixed season and level")
    removes_season = True
    limit = 1.0

    alpha: float = 0.05
    max_anoms: Annotated[float, Between(0, 0.49)] = 0.02
    direction: Annotated[str, Choice(_SIDES)] = "both"

    def fit(self, series: Series) -> Fit:
        grid = Grid.from_series(series)
        season = _fit_fixed_season(grid.mask_outliers())[grid.slots]
        residuals = series.values - season
        ranked, side = np.sort(residuals), _SIDES[self.direction]
        n, max_count = len(ranked), max(1, int(self.max_anoms * len(ranked)))
        medians, mads, lows = _remove_extremes(ranked, max_count, side)
        # The MAD is too small where most values are equal, or where a season from few cycles
        # overfits. First differences still measure the noise.
        noise = estimate_scale(np.diff(residuals), series.values) / np.sqrt(2)
        sigmas = np.maximum(MAD_SCALE * mads, noise * compute_holdout_factor(grid.cycles) ** 1.5)
        limits = sigmas * compute_critical_deviate(
            n - np.arange(max_count + 1), self.alpha / (1 if side else 2)
        )
        highs = n - 1 - np.arange(max_count + 1) + lows
        below, above = medians - ranked[lows], ranked[highs] - medians
        distances = np.where(np.diff(lows) > 0, below[:-1], above[:-1])
        count = np.flatnonzero(np.append(True, distances > limits[:-1]))[-1]
        centre, low, high = medians[count], lows[count], highs[count]
        half_width = limits[count]
        up = _choose_half_width(ranked[high:] - centre, half_width) if side >= 0 else np.inf
        down = _choose_half_width(centre - ranked[low::-1], half_width) if side <= 0 else np.inf
        return Fit(season + centre, up, down, period=grid.period)


def _fit_fixed_season(grid: Grid) -> Floats:
    """Robust STL with a seasonal window that covers every cycle."""
    period, n = grid.period, len(grid.values)
    if period == 1:
        return np.zeros(n)
    smoothers = (
        Smoother(10 * n + 1, 0),
        Smoother(round_up_to_odd(1.5 * period / (1 - 1.5 / (10 * n + 1)))),
        Smoother(round_up_to_odd(period)),
    )
    values, is_observed = grid.fill_gaps(), ~np.isnan(grid.values)
    season, _ = decompose_series(
        values - np.median(values), is_observed, period, smoothers, 1, _ROBUST_PASSES
    )
    phases = np.arange(n) % period
    return (np.bincount(phases, season) / np.bincount(phases))[phases]


def _choose_half_width(distances: Floats, limit: float) -> float:
    """`limit` if it separates kept from removed `distances`; otherwise their midpoint."""
    removed = distances[1] if len(distances) > 1 else np.inf
    if distances[0] <= limit < removed:
        return limit
    return (distances[0] + removed) / 2 if removed < np.inf else distances[0] * (1 + 1e-6)


@kernel()
def _remove_extremes(ranked: Floats, max_count: int, side: int) -> tuple[Floats, Floats, Ints]:
    """After each number of removals: the median, the MAD, and the low values removed."""
    medians = np.empty(max_count + 1)
    mads = np.empty(max_count + 1)
    lows = np.empty(max_count + 1, np.int64)
    first, stop = 0, len(ranked)
    for step in range(max_count + 1):
        median, mads[step] = compute_median_and_mad(ranked, first, stop)
        medians[step], lows[step] = median, first
        if side < 0 or (side == 0 and median - ranked[first] > ranked[stop - 1] - median):
            first += 1
        else:
            stop -= 1
    return medians, mads, lows
