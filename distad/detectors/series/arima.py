"""One-step ARIMA forecasts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np

from distad.arrays import Floats
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Check, Count
from distad.detectors.series.arma import ArimaModel
from distad.detectors.series.base import (
    MAX_WINDOW_LENGTH,
    Fit,
    SeriesDetector,
    SeriesTraits,
    compute_holdout_factor,
    compute_t_factor,
    iterate_refits,
)
from distad.detectors.series.noise import find_gross_outliers
from distad.detectors.series.series import Grid, Series
from distad.errors import require, require_count

_ORDERS = ((1, 0, 0), (2, 0, 1), (0, 1, 1), (2, 1, 1))


def _check_order(name: str, order: Sequence[int]) -> None:
    is_triple = isinstance(order, list | tuple) and len(order) == 3
    require(is_triple, f"{name} must be three numbers, as in {name}=[2,1,2]")
    for symbol, value, maximum in zip("pdq", order, (12, 2, 12), strict=True):
        require_count(f"{symbol} in {name}", value, 0, maximum)


@with_parameters
class ARIMA(SeriesDetector):
    """A point against the prediction interval of a model that was fitted to earlier points.

    `order` is (p, d, q). Without it, each fit chooses one by BIC and detects a season to remove;
    with it, only `--period` gives a season. The first `burn_in` points are not scored. The model is
    fitted to the last `window` points: every `refit` points, once for 0, or by default whenever the
    history has doubled or the window has passed.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    order : tuple of int, optional
        (p, d, q).
    burn_in : int, default=30
        The number of initial points that are not scored.
    window : int, default=5000
        The maximum number of points in a fit.
    refit : int, optional
        The number of points between fits; 0 fits once.

    References
    ----------
    Box and Jenkins, "Time Series Analysis: Forecasting and Control", 1970.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, ARIMA(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="arima", finds="a point outside its forecast interval", causal=True)
    has_gaussian_band = True
    removes_season = holds_gil = True

    order: Annotated[Sequence[int] | None, Check(_check_order)] = None
    burn_in: Annotated[int, Count(10)] = 30
    window: Annotated[int, Count(10, MAX_WINDOW_LENGTH)] = 5000
    refit: Annotated[int | None, Count(0)] = None

    @property
    def min_points(self) -> int:
        return self.burn_in + 1

    def fit(self, series: Series) -> Fit:
        if self.order is not None:
            series = replace(series, period=series.period or 1)
        expected, scale, period = np.full(len(series), np.nan), np.full(len(series), np.nan), 1
        for first, start, stop in iterate_refits(
            len(series), self.burn_in, self.window, self.refit
        ):
            grid = Grid.from_history(series[first:stop], start - first)
            period, season = grid.period, grid.compute_season()
            residuals = grid.values - season
            means, deviations = self._select_model(residuals[: grid.n_training]).forecast_values(
                residuals
            )
            slots = grid.slots[start - first :]
            expected[start:stop] = (season + means)[slots]
            inflation = compute_holdout_factor(grid.cycles) * compute_t_factor(
                self.alpha, grid.cycles * period / 2
            )
            scale[start:stop] = inflation * deviations[slots]
        return Fit(expected, scale, period=period)

    def _select_model(self, past: Floats) -> ArimaModel:
        past = np.where(find_gross_outliers(past), np.nan, past)
        # A differenced model can be fitted only to consecutive observations.
        has_pairs = 2 * np.sum(~np.isnan(np.diff(past))) > np.sum(~np.isnan(past))
        orders = [self.order] if self.order else [o for o in _ORDERS if has_pairs or not o[1]]
        return min((ArimaModel.fit(past, *order) for order in orders), key=lambda model: model.bic)
