"""Windows of several sizes against their nearest neighbours."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from distad.arrays import Bools, Floats
from distad.detectors.model import with_parameters
from distad.detectors.series.base import Fit, SeriesTraits
from distad.detectors.series.joint import Columns, JointSeriesDetector
from distad.detectors.series.series import Series
from distad.detectors.series.window_distances import (
    MIN_POINTS,
    compute_window_distances,
    standardise_values,
)
from distad.detectors.series.window_scores import (
    compute_joint_novelty,
    compute_novelty,
    score_shapes,
)
from distad.kernels.parallel import map_parallel

_JOINT_WEIGHT = 1 / 3


@dataclass(frozen=True)
class WindowFit:
    """For each point of a column: its `standardised` value, `novelty` and `score_shapes`."""

    standardised: Floats
    novelty: Floats
    shapes: Floats

    @classmethod
    def from_series(cls, series: Series, alpha: float, is_explained: Bools | None = None) -> Self:
        standardised = standardise_values(series.values)
        sizes = compute_window_distances(standardised) if standardised.any() else []
        if is_explained is None:
            is_explained = np.zeros(len(series), bool)
        novelty = compute_novelty(sizes, len(series))
        return cls(standardised, novelty, score_shapes(sizes, novelty, series, is_explained, alpha))


def combine_novelty(
    columns: Columns, fits: list[WindowFit], weights: Floats
) -> tuple[Floats, Floats]:
    """The novelty of each cell, of shape (columns, rows), and that of each row."""
    novelty = columns.stack_rows([fit.novelty for fit in fits])
    row_novelty, is_measured = weights @ novelty, weights > weights.max() / 2
    if is_measured.sum() > 1:
        standardised = columns.stack_rows([fit.standardised for fit in fits])
        row_novelty += _JOINT_WEIGHT * compute_joint_novelty(standardised[is_measured])
    return novelty, row_novelty


@with_parameters
class WindowKNN(JointSeriesDetector):
    """The windows of 64, 128 and 256 points around a point, against their three nearest neighbours.

    A window's statistics, shape and roughness are each compared with those of up to 2,048 windows
    that it does not overlap. Several columns are also compared by their means together.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    max_gap : int, default=30
        The most rows between two flags of one incident, unless a cool-down is given.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> load = np.sin(np.arange(2000) * np.pi / 12) + np.random.default_rng(0).normal(0, 0.05, 2000)
    >>> load[1200:1224] = np.abs(load[1200:1224])
    >>> table = pd.DataFrame({"t": np.arange(2000), "load": load})
    >>> (incident,) = distad.detect(table, WindowKNN(), time="t").incidents.itertuples()
    >>> incident.start < 1218 < incident.end
    True
    """

    traits = SeriesTraits(name="window-knn", finds="a stretch unlike any other, at several sizes")
    kinds = ("shape",)
    min_points = MIN_POINTS

    def fit_columns(self, columns: Columns) -> list[Fit]:
        fit_column = partial(WindowFit.from_series, alpha=self.alpha / len(columns.series))
        fits = map_parallel(fit_column, columns.series)
        novelty, row_novelty = combine_novelty(columns, fits, columns.compute_weights())
        shapes = columns.stack_rows([fit.shapes for fit in fits])
        is_flagged = shapes.max(axis=0) > 1
        contributions = np.where(is_flagged, shapes, novelty)
        return [
            Fit(scores=scores, kinds=np.ones(len(scores), np.int64))
            for scores in columns.distribute_scores(row_novelty, is_flagged, contributions)
        ]
