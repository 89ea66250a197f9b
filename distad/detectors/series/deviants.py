"""Deviants: points whose removal most improves a piecewise-constant histogram of the series."""

from typing import Annotated

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.series.base import Fit, SeriesDetector, SeriesTraits, compute_t_factor
from distad.detectors.series.noise import estimate_scale
from distad.detectors.series.series import Series
from distad.errors import require_count
from distad.kernels.compiler import kernel

_MAX_PASSES = 6


@with_parameters
class Deviants(SeriesDetector):
    """The root of the fall in squared error when a point leaves its bucket, in units of noise.

    Buckets hold `shortest` to `longest` points, and minimise the error plus a penalty for each.
    Each pass removes the worst deviant of each bucket, and recomputes the buckets.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    shortest : int, default=4
        The minimum number of points in a bucket.
    longest : int, default=64
        The maximum number of points in a bucket.

    References
    ----------
    Jagadish, Koudas and Muthukrishnan, "Mining deviants in a time series database", 1999.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, Deviants(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="deviants", finds="a point that spoils a stepwise summary")
    has_gaussian_band = True

    shortest: Annotated[int, Count(2, 1000)] = 4
    longest: int = 64

    def check_parameters(self) -> None:
        super().check_parameters()
        require_count("longest", self.longest, 2 * self.shortest, 10_000)

    @property
    def min_points(self) -> int:
        return 3 * self.shortest

    def fit(self, series: Series) -> Fit:
        values, n = series.values, len(series)
        penalty = np.log(n) * estimate_scale(np.diff(values), values) ** 2
        is_kept = np.ones(n, bool)
        for remaining in range(_MAX_PASSES, 0, -1):
            kept = values[is_kept]
            starts = _find_buckets(kept, penalty, self.shortest, self.longest)
            sizes = np.diff(starts, append=len(kept))
            bucket = np.repeat(np.arange(len(starts)), sizes)[(np.cumsum(is_kept) - 1).clip(0)]
            expected, size = (np.add.reduceat(kept, starts) / sizes)[bucket], sizes[bucket]
            # Removing a point from a bucket of m reduces the error by m / (m - 1) * distance^2.
            scale_factors = np.sqrt(np.where(is_kept, size - 1, size + 1) / size)
            gains = np.abs(values - expected) / scale_factors
            noise = estimate_scale(gains[is_kept], values) * compute_t_factor(self.alpha, n / 3)
            max_gains = np.maximum.reduceat(gains[is_kept], starts)[bucket]
            is_removed = is_kept & (gains == max_gains) & (gains > 0.75 * self.limit * noise)
            if not (remaining > 1 and 0 < is_removed.sum() <= len(kept) - 2 * self.shortest):
                break
            is_kept &= ~is_removed
        return Fit(expected, noise * scale_factors)


@kernel()
def _find_buckets(values: Floats, penalty: float, shortest: int, longest: int) -> Ints:
    """The first point of each bucket, by dynamic programming."""
    n = len(values)
    costs, bucket_starts = np.full(n + 1, np.inf), np.zeros(n + 1, np.int64)
    costs[0] = 0.0
    reciprocals = 1 / np.arange(longest + 1)
    for stop in range(shortest, n + 1):
        total = squares = 0.0
        min_cost, best = np.inf, 0
        for size in range(1, min(longest, stop) + 1):
            offset = values[stop - size] - values[stop - 1]
            total, squares = total + offset, squares + offset**2
            cost = costs[stop - size] + (squares - total**2 * reciprocals[size])
            if size >= shortest and cost <= min_cost:
                min_cost, best = cost, stop - size
        costs[stop], bucket_starts[stop] = min_cost + penalty, best
    is_first = np.zeros(n, np.bool_)
    while n > 0:
        n = bucket_starts[n]
        is_first[n] = True
    return np.nonzero(is_first)[0]
