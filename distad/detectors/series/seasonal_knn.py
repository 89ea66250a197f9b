"""The default for time series: a seasonal model together with `window-knn`."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from distad.arrays import Bools, Floats
from distad.detectors.model import with_parameters
from distad.detectors.series.base import Fit, SeriesTraits
from distad.detectors.series.joint import Columns, JointSeriesDetector
from distad.detectors.series.relations import score_relations
from distad.detectors.series.seasonal_model import (
    KINDS,
    RELATION,
    SHAPE,
    SeasonalFit,
    fit_seasonal_model,
)
from distad.detectors.series.series import Series
from distad.detectors.series.tails import estimate_tail_limit
from distad.detectors.series.window_knn import WindowFit, combine_novelty
from distad.detectors.series.window_scores import smooth_scores
from distad.kernels.parallel import map_parallel

# A score counts as evidence from half its limit on, with this weight and up to this maximum.
_SCORE_WEIGHT, _MAX_EVIDENCE = 4.0, 10.0
_MIN_RANGE_FRACTION = 0.05
_SMOOTHING_WINDOWS = (5, 17)
# A mean over columns dilutes a spike, so its weight grows like the root of up to this many.
_MAX_DILUTION = 16
# A flagged row's evidence is among the highest `alpha` times this of its series.
_ROW_ALPHA_FACTOR = 200
# That limit is at most the evidence of every column at its own limit.
_MAX_LIMIT_PER_COLUMN = _SCORE_WEIGHT / 2
# With this much evidence outside its two leading columns, a row needs none past its limit.
_MIN_SHARED_EVIDENCE = 8.0
_MIN_RELATION_FRACTION = 0.7


@dataclass(frozen=True)
class _ColumnFit:
    """`excess` says how far a point's raw errors exceed those that are common in its column."""

    seasonal: SeasonalFit
    windows: WindowFit
    residuals: Floats
    excess: Floats

    @classmethod
    def from_series(cls, series: Series, alpha: float) -> Self:
        seasonal = fit_seasonal_model(series, alpha)
        residuals, ranked = series.values - seasonal.band.expected, np.sort(series.values)
        tail = len(ranked) // 200
        floor = _MIN_RANGE_FRACTION * (ranked[-1 - tail] - ranked[tail])
        spikes = _compute_excess(seasonal.spikes, floor)
        # The seasonal model has judged these points, so their windows raise no alarm of their own.
        is_explained = (np.abs(seasonal.signed) > 1) | (spikes > 0.9) | seasonal.is_job
        if 2 * np.count_nonzero(np.diff(series.values)) < len(series):
            # Where most values repeat, a chance cluster of the others has no close neighbour.
            is_explained |= seasonal.spikes != 0
        windows = WindowFit.from_series(series, alpha, is_explained)
        excess = _compute_excess(residuals, floor) + spikes
        return cls(seasonal, windows, residuals, excess)


def _compute_excess(errors: Floats, floor: float) -> Floats:
    """The size of each error over their 99th percentile, or over `floor`, less 1."""
    sizes, rank = np.abs(errors), 99 * (len(errors) - 1) // 100
    scale = max(np.partition(sizes, rank)[rank], floor, 1e-150)
    return (sizes / scale - 1).clip(0, _MAX_EVIDENCE)


def _flag_rows(evidence: Floats, has_outlier: Bools, alpha: float) -> Bools:
    """The rows whose total `evidence` is rare, and comes from an outlier or from many columns."""
    if len(evidence) == 1:
        return has_outlier
    totals = evidence.sum(axis=0)
    limit = estimate_tail_limit(totals, _ROW_ALPHA_FACTOR * alpha)
    is_flagged = totals > min(limit, _MAX_LIMIT_PER_COLUMN * len(evidence))
    shared = np.sort(evidence[:, is_flagged], axis=0)[:-2].sum(axis=0)
    is_flagged[is_flagged] = has_outlier[is_flagged] | (shared > _MIN_SHARED_EVIDENCE)
    return is_flagged


@with_parameters
class SeasonalKNN(JointSeriesDetector):
    """A point against its seasons, level and neighbours, and its windows against all others.

    Every limit comes from the tail of the series' own errors. With several columns, a row is
    flagged only if the evidence summed over them is rare in that series.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    max_gap : int, default=30
        The most rows between two flags of one incident, unless a cool-down is given.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400:, "load"] += 6
    >>> distad.detect(table, SeasonalKNN(), time="t").anomalies[["row", "kind"]]
       row         kind
    0  400  level-shift
    """

    traits = SeriesTraits(
        name="seasonal-knn", finds="spikes, wrong values for their time, shifts and odd shapes"
    )
    kinds = KINDS
    removes_season = True
    min_points = 3

    def fit_columns(self, columns: Columns) -> list[Fit]:
        alpha, weights = self.alpha / len(columns.series), columns.compute_weights()
        fits = map_parallel(partial(_ColumnFit.from_series, alpha=alpha), columns.series)
        sizes = columns.stack_rows([np.abs(fit.seasonal.signed) for fit in fits])
        kinds = columns.stack_rows([fit.seasonal.kinds for fit in fits])
        shapes = columns.stack_rows([fit.windows.shapes for fit in fits])
        excess = columns.stack_rows([fit.excess for fit in fits])
        kinds[(shapes > sizes) | ((sizes < 0.5) & (excess == 0))] = SHAPE
        sizes = np.maximum(sizes, shapes)
        if len(fits) > 1:
            residuals = columns.stack_rows([fit.residuals for fit in fits])
            is_complete = columns.stack_rows([np.ones(len(s)) for s in columns.series]).all(axis=0)
            relations = np.abs(score_relations(residuals * is_complete, alpha))
            # One wrong column would also break the prediction of those related to it.
            is_broken = (relations > 1) & (sizes.max(axis=0) <= 1)
            is_broken &= relations > _MIN_RELATION_FRACTION * relations.max(axis=0)
            sizes[is_broken], kinds[is_broken] = 2 - 1 / relations[is_broken], RELATION

        evidence = (_SCORE_WEIGHT * (sizes - 0.5)).clip(0, 2 * _MAX_EVIDENCE) + excess
        largest = sizes.max(axis=0)
        is_flagged = _flag_rows(evidence, largest > 1, self.alpha)

        novelty, ranking = combine_novelty(columns, [fit.windows for fit in fits], weights)
        dilution = np.clip(np.count_nonzero(weights > weights.max() / 2), 1, _MAX_DILUTION)
        ranking += 2 * dilution**0.5 * smooth_scores(weights @ evidence, _SMOOTHING_WINDOWS)
        ranking += np.log(largest.clip(1, 1e30)) * is_flagged
        contributions = evidence + np.where(is_flagged, np.log1p(sizes.clip(max=1e30)), novelty)
        all_scores = columns.distribute_scores(ranking, is_flagged, contributions)
        return [
            Fit(
                expected=fit.seasonal.band.expected,
                scale=fit.seasonal.band.above,
                scale_below=fit.seasonal.band.below,
                scores=scores,
                kinds=line[indices].astype(np.int64),
                period=fit.seasonal.period,
            )
            for fit, scores, line, indices in zip(
                fits, all_scores, kinds, columns.indices, strict=True
            )
        ]
