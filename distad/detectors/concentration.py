"""Concentration steps: fit an ellipsoid again to the rows that are nearest to it."""

import numpy as np

from distad.arrays import Floats
from distad.detectors.ellipsoid import Ellipsoid
from distad.detectors.leverage import WeightedRows
from distad.io.rows import Rows
from distad.sites import Sites
from distad.summaries.moments import Moments
from distad.summaries.quantiles import estimate_quantiles

# Added to a squared distance, so that its logarithm is finite and rounding near zero is lost.
_NEGLIGIBLE = 1e-6
LOG_UNIT = 0.05


async def concentrate(
    rows: Sites, ellipsoid: Ellipsoid, share: float, near: float
) -> tuple[Moments, float]:
    """The moments of the nearest `share` of the rows or a few more, in two rounds.

    Also gives the logarithm of the squared distance that holds them, of which `near` is a guess.
    """
    (cut,) = await estimate_quantiles(rows.view(log_distances, ellipsoid), [share], near, LOG_UNIT)
    return await rows.reduce(
        compute_moments_within, ellipsoid, float(np.exp(cut)) - _NEGLIGIBLE
    ), cut


def compute_moments_within(rows: Rows, ellipsoid: Ellipsoid, distance: float) -> Moments:
    return Moments.from_rows(
        rows.take(ellipsoid.compute_distances(rows.values) <= distance), full=True
    )


def list_rows_within(rows: Rows, ellipsoid: Ellipsoid, distance: float) -> list[WeightedRows]:
    """The rows of `compute_moments_within`, for an audit."""
    return [(rows.take(ellipsoid.compute_distances(rows.values) <= distance).values, None)]


def log_distances(rows: Rows, ellipsoid: Ellipsoid) -> Floats:
    return np.log(np.minimum(ellipsoid.compute_distances(rows.values), 1e200) + _NEGLIGIBLE)
