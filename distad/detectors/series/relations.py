"""Columns that stop moving together."""

import numpy as np

from distad.arrays import Floats
from distad.detectors.series.noise import estimate_noise
from distad.detectors.series.tails import estimate_tail_limit, mask_typical

_MIN_ROWS_PER_COLUMN = 20
_RIDGE = 1e-3
# A column is judged by the others only if they leave at most this fraction of its variance.
_MAX_UNEXPLAINED = 0.25
_MAX_FITTED_SIGMAS = 5.0


def score_relations(residuals: Floats, alpha: float) -> Floats:
    """Signed errors of predicting each column from the others, whose limit is 1.

    `residuals` and the result have shape (columns, rows).
    """
    scores = np.zeros(residuals.shape)
    scales = np.array([estimate_noise(line) for line in residuals])
    varying = np.flatnonzero(scales > 0)
    if not 1 < len(varying) <= residuals.shape[1] / _MIN_ROWS_PER_COLUMN:
        return scores
    standardised = residuals[varying] / scales[varying, None]
    sizes = np.abs(standardised).max(axis=0)
    fitted = (standardised / np.maximum(sizes / _MAX_FITTED_SIGMAS, 1))[:, mask_typical(sizes)]
    covariance = fitted @ fitted.T / fitted.shape[1] + _RIDGE * np.eye(len(varying))
    precision = np.linalg.inv(covariance)
    is_related = precision.diagonal() * covariance.diagonal() > 1 / _MAX_UNEXPLAINED
    weights = (precision / precision.diagonal()[:, None])[is_related]
    for column, errors in zip(varying[is_related], weights @ standardised, strict=True):
        # The ridge alone leaves errors in proportion to the residuals.
        scores[column] = errors / max(estimate_tail_limit(np.abs(errors), alpha), 0.2)
    return scores
