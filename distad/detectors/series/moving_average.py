"""The moving average."""

from functools import lru_cache
from typing import Annotated

import numpy as np

from distad.arrays import Floats
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.series.base import (
    MAX_WINDOW_LENGTH,
    Fit,
    SeriesDetector,
    SeriesTraits,
    compute_t_factor,
)
from distad.detectors.series.series import Series
from distad.detectors.series.windows import MIN_IN_WINDOW, compute_past_moments


@with_parameters
class MovingAverage(SeriesDetector):
    """A point against the Student prediction interval of the `window` points before it.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    window : int, default=200
        The number of preceding points.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, MovingAverage(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(
        name="moving-average", finds="a point far from the recent mean", causal=True
    )
    has_gaussian_band = True

    window: Annotated[int, Count(2, MAX_WINDOW_LENGTH)] = 200

    @property
    def overlap(self) -> tuple[int, int]:
        return self.window, 0

    def fit(self, series: Series) -> Fit:
        means, deviations = compute_past_moments(series.values, self.window)
        factors = _compute_interval_factors(self.alpha, self.window)
        deviations[: self.window] *= factors[:-1][: len(series)]
        deviations[self.window :] *= factors[-1]
        return Fit(means, deviations)


@lru_cache(maxsize=4)
def _compute_interval_factors(alpha: float, window: int) -> Floats:
    """The prediction interval's factor for each number of points from 0 to `window`."""
    counts = np.arange(window + 1.0)
    counts[: min(window, MIN_IN_WINDOW)] = np.nan
    return np.sqrt(1 + 1 / counts) * compute_t_factor(alpha, counts - 1)
