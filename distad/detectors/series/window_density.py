"""Distance-based outliers in a sliding window."""

from typing import Annotated

import numpy as np

from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Count
from distad.detectors.series.base import Fit, SeriesDetector, SeriesTraits, standardise_distances
from distad.detectors.series.series import Series
from distad.detectors.series.windows import compute_past_moments, compute_window_medians
from distad.errors import require, require_count

_MAX_WINDOW_LENGTH = 100_000
_RADIUS_SIGMAS = 2.75
_MIN_PER_NEIGHBOUR = 15


@with_parameters
class WindowDensity(SeriesDetector):
    """A point with fewer than `n_neighbors` values within `radius` in the `window` before it.

    The score is the distance to that neighbour, in radii. The radius defaults to 2.75 standard
    deviations of the window. The band is the median, and the radius on each side of it.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    window : int, default=500
        The number of preceding points.
    n_neighbors : int, default=3
        The minimum number of values within `radius`.
    radius : float, optional
        The radius, in the units of the series.

    References
    ----------
    Angiulli and Fassetti, "Detecting distance-based outliers in streams of data", 2007.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, WindowDensity(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(
        name="window-density", finds="a value that few recent values are near", causal=True
    )
    limit = 1.0

    window: Annotated[int, Count(2, _MAX_WINDOW_LENGTH)] = 500
    n_neighbors: int = 3
    radius: Annotated[float | None, Between(0, np.inf)] = None

    def check_parameters(self) -> None:
        require(self.alpha == SeriesDetector.alpha, "window-density has no --alpha; set its radius")
        super().check_parameters()
        require_count("n_neighbors", self.n_neighbors, 1, self.window)

    @property
    def overlap(self) -> tuple[int, int]:
        return self.window, 0

    def fit(self, series: Series) -> Fit:
        values = series.values
        medians, distances = compute_window_medians(values, self.window, -1, self.n_neighbors)
        distances[: min(self.window, _MIN_PER_NEIGHBOUR * self.n_neighbors)] = np.nan
        radius = self.radius or _RADIUS_SIGMAS * compute_past_moments(values, self.window)[1]
        return Fit(
            medians, radius, scores=standardise_distances(distances, radius, values, medians)
        )
