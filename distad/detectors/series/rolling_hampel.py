"""The Hampel filter."""

from typing import Annotated

import numpy as np

from distad.arrays import Floats
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Check, Count
from distad.detectors.series.base import Fit, SeriesDetector, SeriesTraits
from distad.detectors.series.noise import MIN_STEP_FRACTION, QUANTISATION_NOISE
from distad.detectors.series.series import Series
from distad.detectors.series.windows import compute_centred_medians, compute_past_moments
from distad.detectors.statistical.hampel import MAD_SCALE
from distad.errors import require

# The mean distance between two Gaussian draws, in standard deviations.
_MEAN_ABS_DIFFERENCE = 2 / np.sqrt(np.pi)
_MAX_WINDOW_LENGTH = 100_001


def _check_noise_window(name: str, window: int) -> None:
    require(window != 1, f"{name} must be 0, or at least 2")


@with_parameters
class RollingHampel(SeriesDetector):
    """A point against the median and MAD of the `window` points centred on it.

    The MAD of a few points is often far too small. So the scale is at least the noise estimated
    from the `noise_window` differences around the point; 0 gives the plain filter.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    window : int, default=11
        The number of points in the centred window.
    noise_window : int, default=200
        The number of differences that give the minimum scale.

    References
    ----------
    Pearson, "Outliers in process modeling and identification", 2002.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, RollingHampel(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="rolling-hampel", finds="a spike among its neighbours")
    has_gaussian_band = True
    holds_gil = True
    min_points = 3

    window: Annotated[int, Count(3, _MAX_WINDOW_LENGTH)] = 11
    noise_window: Annotated[int, Count(0, _MAX_WINDOW_LENGTH), Check(_check_noise_window)] = 200

    @property
    def overlap(self) -> tuple[int, int]:
        margin = max(self.window // 2, self.noise_window + 1)
        return margin, margin

    def fit(self, series: Series) -> Fit:
        medians, mads = compute_centred_medians(series.values, self.window)
        mads *= MAD_SCALE
        if self.noise_window:
            np.maximum(mads, self._estimate_noise(series.values), out=mads)
        return Fit(medians, mads)

    def _estimate_noise(self, values: Floats) -> Floats:
        """The local noise level. Near an end of the series, the nearest complete window is used."""
        size = min(self.noise_window, len(values) - 1)
        differences = np.abs(np.diff(values, append=0.0))
        means = compute_past_moments(differences, size)[0][size:] / _MEAN_ABS_DIFFERENCE
        if not differences[:-1].all():
            fractions = compute_past_moments(np.sign(differences), size)[0][size:]
            is_rounded = fractions * size >= max(4.5, MIN_STEP_FRACTION * size - 0.5)
            means[is_rounded] *= np.maximum(
                1, QUANTISATION_NOISE * _MEAN_ABS_DIFFERENCE / fractions[is_rounded]
            )
        ends = np.full(size // 2, means[0]), np.full(size - size // 2, means[-1])
        return np.concatenate([ends[0], means, ends[1]])
