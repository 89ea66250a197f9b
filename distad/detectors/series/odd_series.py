"""Whole series that are unlike their peers."""

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.model import with_parameters
from distad.detectors.series.base import (
    Fit,
    SeriesDetector,
    SeriesTraits,
    compute_gaussian_limit,
    compute_t_factor,
)
from distad.detectors.series.series import Series
from distad.detectors.statistical.hampel import MAD_SCALE

MIN_PEERS = 5
_SEGMENT_COUNT = 16
# Each segment mean covers at least this many points, so that it reveals no single value.
_MIN_SEGMENT_LENGTH = 5
_MEASURES = ("level", "spread", "trend", "roughness", "tails", "rhythm")


@with_parameters
class OddSeries(SeriesDetector):
    """A series' largest robust z-score among all series, over a few measures of each.

    `alpha` is the false-positive rate where those measures are Gaussian. A series is scored at its
    first point; its other points score 0.

    Parameters
    ----------
    alpha : float, default=0.001
        The false-positive rate that the default limit targets.

    References
    ----------
    Hyndman, Wang and Laptev, "Large-scale unusual time series detection", 2015.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> meter, t = np.divmod(np.arange(3000), 100)
    >>> load = np.random.default_rng(0).normal(size=3000) + 9 * (meter == 7)
    >>> table = pd.DataFrame({"t": t, "meter": meter, "load": load})
    >>> distad.detect(table, OddSeries(), time="t", key="meter", top=1).anomalies["row"].tolist()
    [700]
    """

    traits = SeriesTraits(
        name="odd-series",
        finds="a whole series unlike its peers",
        rounds="1",
        sends="22 statistics of each series",
    )
    kinds = (*_MEASURES, "shape")
    feature_count = len(_MEASURES) + _SEGMENT_COUNT

    alpha: float = 0.001

    @property
    def limit(self) -> float:
        return compute_gaussian_limit(self.alpha / len(self.kinds))

    def fit(self, series: Series) -> Fit:
        """Every point scores 0 here. `score_features` compares the series with each other."""
        return Fit(scores=np.zeros(len(series)))

    def extract_features(self, series: Series) -> Floats:
        """The `_MEASURES`, followed by the mean z-score in each of `_SEGMENT_COUNT` segments."""
        values, n = series.values, len(series)
        level, spread = values.mean(), values.std()
        z = (values - level) / (spread or 1.0)
        power = np.cumsum(np.abs(np.fft.rfft(z)[1:]) ** 2)
        frequencies = np.log(np.arange(1, len(power) + 1) / n)
        measures = [
            level,
            np.log(spread + 1e-150),
            z @ np.linspace(-1, 1, n) / n,
            np.log(np.mean(np.diff(z) ** 2) + 1e-12),
            np.log(np.mean(z**4) + 1e-12),
            np.diff(power, prepend=0) @ frequencies / (power[-1] or 1.0),
        ]
        starts = np.arange(_SEGMENT_COUNT) * n // _SEGMENT_COUNT
        profile = np.full(_SEGMENT_COUNT, np.nan)
        if n >= _MIN_SEGMENT_LENGTH * _SEGMENT_COUNT:
            profile = np.add.reduceat(z, starts) / np.diff(starts, append=n)
        return np.append(measures, profile)

    def score_features(self, features: Floats) -> tuple[Floats, Ints]:
        """Each series' signed score and kind. Scores are NaN for fewer than `MIN_PEERS` series."""
        count = len(features)
        if count < MIN_PEERS:
            return np.full(count, np.nan), np.zeros(count, np.int64)
        measures, profiles = np.hsplit(features, [len(_MEASURES)])
        z = np.zeros((count, len(self.kinds)))
        z[:, :-1] = self._standardise_measures(measures)
        if (has_profile := ~np.isnan(profiles[:, 0])).sum() >= MIN_PEERS:
            profiles = profiles[has_profile]
            distances = np.linalg.norm(profiles - np.median(profiles, axis=0), axis=1)
            z[has_profile, -1] = self._standardise_measures(np.sqrt(distances)[:, None])[:, 0].clip(
                0
            )
        kinds = np.abs(z).round(6).argmax(axis=1)
        return z[np.arange(count), kinds], kinds + 1

    def _standardise_measures(self, measures: Floats) -> Floats:
        """Each side of the median has a scale of its own, since most measures are skewed."""
        low, centre, high = np.quantile(measures, [0.25, 0.5, 0.75], axis=0)
        offsets = measures - centre
        mad = np.median(np.abs(offsets), axis=0)
        scale = MAD_SCALE * np.maximum(mad, np.where(offsets > 0, high - centre, centre - low))
        rounding = 1e-9 * np.maximum(np.abs(centre), np.arange(len(centre)) > 0) + 1e-150
        inflation = compute_t_factor(self.alpha / len(self.kinds), 1 + len(measures) / 2)
        return offsets / np.maximum(scale * inflation, rounding)
