"""The remainder of a seasonal-trend decomposition."""

from typing import Annotated, Any

import numpy as np

from distad.arrays import Floats
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Check, Count
from distad.detectors.series.base import (
    Fit,
    SeriesDetector,
    SeriesTraits,
    compute_holdout_factor,
    compute_t_factor,
)
from distad.detectors.series.loess import Smoother, decompose_series, round_up_to_odd
from distad.detectors.series.noise import estimate_scale
from distad.detectors.series.series import Grid, Series
from distad.errors import require, require_count

_SEASONAL_WINDOW, _MIN_TREND_WINDOW = 35, 25


def _check_window(name: str, window: int) -> None:
    require_count(name, window, 3, 10**9)
    require(window % 2, f"{name} must be odd, not {window}")


@with_parameters
class STL(SeriesDetector):
    """A point against season plus trend, in units of the remainder's noise.

    The windows, degrees and iterations have the meanings that statsmodels gives them; `seasonal`
    defaults to 35. `jump` applies to all three smoothers, and defaults to a tenth of each window. A
    series with no season is scored against its trend alone.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    seasonal : int, optional
        The window of the seasonal smoother.
    trend : int, optional
        The window of the trend smoother.
    low_pass : int, optional
        The window of the low-pass smoother.
    seasonal_deg : int, default=0
        The degree of the seasonal smoother: 0 or 1.
    jump : int, optional
        The step between the points at which a smoother is evaluated.
    robust : bool, default=True
        Down-weight large remainders.
    inner_iter : int, default=2
        The number of passes of the inner loop.
    outer_iter : int, default=2
        The number of reweighting passes.

    References
    ----------
    Cleveland, Cleveland, McRae and Terpenning, "STL: a seasonal-trend decomposition procedure based
    on loess", 1990.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, STL(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="stl", finds="a point that departs from season and trend")
    has_gaussian_band = True
    removes_season = True

    seasonal: Annotated[int | None, Check(_check_window)] = None
    trend: Annotated[int | None, Check(_check_window)] = None
    low_pass: Annotated[int | None, Check(_check_window)] = None
    seasonal_deg: Annotated[int, Count(0, 1)] = 0
    jump: Annotated[int | None, Count(1, 10**9)] = None
    robust: bool = True
    inner_iter: Annotated[int, Count(1, 100)] = 2
    outer_iter: Annotated[int, Count(0, 100)] = 2

    def compute_components(self, grid: Grid) -> tuple[Floats, Floats]:
        """The season and the trend, in each slot."""
        period, values = grid.period, grid.fill_gaps()
        seasonal = self.seasonal or _SEASONAL_WINDOW
        trend = round_up_to_odd(1.5 * period / (1 - 1.5 / seasonal))
        if period == 1 or self.seasonal is None:  # A short trend would follow the anomalies.
            trend = max(trend, _MIN_TREND_WINDOW)
        smoothers = (
            Smoother(seasonal, self.seasonal_deg, self.jump),
            Smoother(self.trend or trend, 1, self.jump),
            Smoother(self.low_pass or round_up_to_odd(period + 1), 1, self.jump),
        )
        level: Any = np.median(values)
        outer = self.outer_iter if self.robust else 0
        if self.seasonal is None:
            # A steep trend leaks into the first seasons, and the robust weights keep it there.
            slope = np.median(values[period:] - values[:-period]) / period
            level = level + slope * (np.arange(len(values)) - len(values) / 2)
        is_observed = ~np.isnan(grid.values)
        parts = decompose_series(
            values - level, is_observed, period, smoothers, self.inner_iter, outer
        )
        return parts[0], parts[1] + level

    def fit(self, series: Series) -> Fit:
        grid = Grid.from_series(series)
        if len(grid.values) < self.min_points:
            return Fit()
        is_published = self.seasonal is not None or not self.robust
        expected = np.add(*self.compute_components(grid if is_published else grid.mask_outliers()))[
            grid.slots
        ]
        scale = estimate_scale(series.values - expected, series.values)
        # A down-weighted point has an out-of-sample error, which exceeds the in-sample one.
        cycles = min(grid.cycles, self.seasonal or _SEASONAL_WINDOW)
        scale *= compute_holdout_factor(cycles) * compute_t_factor(self.alpha, len(series) / 2)
        return Fit(expected, scale, period=grid.period)
