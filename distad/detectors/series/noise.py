"""Robust estimates of the noise level."""

import numpy as np

from distad.arrays import Bools, Floats

_OUTLIER_SIGMAS = 20.0
# If at least this fraction of differences is non-zero, the noise is at least this many quanta.
MIN_STEP_FRACTION, QUANTISATION_NOISE = 0.02, 0.3


def estimate_noise(residuals: Floats) -> float:
    """The root mean square without the outliers, which may be up to a tenth of the points."""
    magnitudes = np.abs(residuals)
    index = 9 * (len(magnitudes) - 1) // 10
    inliers = magnitudes[magnitudes <= 2.5 * np.partition(magnitudes, index)[index]]
    level = np.sqrt(np.mean(inliers**2))
    # If almost all residuals are zero, use the untrimmed value.
    return float(level or np.sqrt(np.mean(magnitudes**2)))


def estimate_scale(residuals: Floats, values: Floats) -> float:
    """`estimate_noise`, bounded below by the rounding and quantisation errors of `values`."""
    rounding = 1e-7 * estimate_noise(
        values - np.partition(values, len(values) // 2)[len(values) // 2]
    )
    level = estimate_noise(np.where(np.abs(residuals) > 1e-3 * rounding, residuals, 0.0))
    return max(level, rounding, QUANTISATION_NOISE * _estimate_quantum(values))


def _estimate_quantum(values: Floats) -> float:
    """The quantisation step of `values` if they are mostly constant and often step; otherwise 0."""
    differences = np.abs(values[1:] - values[:-1])
    count = np.count_nonzero(differences)
    if not max(10, MIN_STEP_FRACTION * len(differences)) <= count <= len(differences) / 2:
        return 0.0
    return float(np.quantile(differences[differences > 0], 0.25))


def find_gross_outliers(values: Floats) -> Bools:
    """A mask of values, such as a sentinel 9999, that are extreme enough to bias any fit."""
    observed = values[~np.isnan(values)]
    centre = np.median(observed)
    return np.abs(values - centre) > _OUTLIER_SIGMAS * estimate_noise(observed - centre)
