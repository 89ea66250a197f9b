"""The default detector, for tables of numbers, dates and categories."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.calibration import calibrate_limit
from distad.detectors.ensemble.distance_sum import DistanceSum
from distad.detectors.ensemble.normal_group import NormalGroup, SeparateGroup
from distad.detectors.ensemble.table_model import TableModel
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Rate
from distad.detectors.sampled import SampledDetector
from distad.detectors.traits import Traits
from distad.io.rows import Rows
from distad.preprocessing.preprocessor import ColumnLayout, Preprocessor
from distad.serialization.schemas import with_schema
from distad.sites import Sites, gather
from distad.summaries.moments import Moments
from distad.summaries.scores import Scored

_FOLD_COUNT = 3
# The default `alpha` gives this many normal rows, within these bounds.
_DEFAULT_FLAG_COUNT, _MIN_ALPHA, _MAX_ALPHA = 80, 0.004, 0.01
# Where the bulk is Gaussian, so is the normal tail: few rows need a second look, and any that lie
# beyond that tail are anomalies.
_GAUSSIAN_ALPHA, _MAX_GAUSSIAN_FRACTION = 0.001, 0.02
# Where scores end below this, as those of evenly spread rows do, the highest ones are ordinary.
_MIN_DEFAULT_LIMIT, _MIN_GAUSSIAN_LIMIT = 3.0, 4.5


@with_schema("auto", "alpha novelty model_ normal_group_? _limit")
@with_parameters
class Auto(SampledDetector):
    """The strongest of several measures, after a transform of each column for its role.

    - The distance to the nearest tenth of the rows, for which 32 prototypes stand in.
    - The Mahalanobis distance under a robust covariance, and the largest single value.
    - The distance from rows of the same category, where a categorical column explains the numbers.
    - The surprisal of a category, given the other categorical column that predicts it best.

    A typical row scores about 1, and one in ten scores above 3.

    Parameters
    ----------
    max_samples : int, default=16384
        The number of rows sampled for the fit. Categories are counted in all rows.
    alpha : float, optional
        The fraction of normal rows that the limit is expected to flag. By default it is 0.01 up to
        8,000 rows and falls to 0.004 at 20,000. It is 0.004 too if some rows stand clearly apart,
        and 0.001 if the bulk of the rows is Gaussian.
    novelty : bool, default=False
        The fitted rows are known to be normal. The first distance is then that to the nearest of
        up to 512 centres, and the limit is calibrated on held-out rows.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    Attributes
    ----------
    limit_ : float
        Scores above this are flagged.

    Examples
    --------
    >>> Auto().fit([[float(x)] for x in range(100)]).predict([[50.0], [1e9]])
    array([ 1, -1])
    """

    traits = Traits(
        name="auto",
        family="ensemble",
        finds="an odd value, a rare category, or an unusual combination of either",
        assumes="at least three quarters of the rows are normal",
        rounds="about 20",
        sends="extremes, counts, and smoothly weighted sums of rounded values",
        reveals_values=True,
        categories="always",
        takes_dates=True,
    )

    max_samples: int | None = 16_384
    alpha: Rate | None = None
    novelty: bool = False

    _takes_empty_cells = True
    # Absent from a format 1 model.
    normal_group_ = cast(NormalGroup | None, None)

    def assume_normal_rows(self) -> None:
        self.novelty = True

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        sample, count = self._sample(rows, moments), moments.count
        layout = ColumnLayout.from_indices(len(self.centre_), self.categorical_, self.dates_)
        # Known-normal rows lie near their own centres, so the limit comes from held-out ones.
        folds = range(_FOLD_COUNT * (self.novelty and count >= _FOLD_COUNT * self.min_rows(0)))
        (model, scored, distances), *fold_fits = await gather(
            TableModel.fit(rows, sample, layout, count, self.novelty),
            *(
                TableModel.fit(
                    rows.view(_drop_fold, fold),
                    sample.map(_drop_fold, fold),
                    layout,
                    count - count // _FOLD_COUNT,
                    is_normal=True,
                )
                for fold in folds
            ),
        )
        self.model_: TableModel | DistanceSum = model
        # A column may vary outside the sample only.
        constant = model.preprocessor.list_constant_columns(count)
        self.constant_columns_ = constant[moments.constant[constant] | (sample is rows)]
        if fold_fits:
            scored = sample.map(_score_folds, tuple(fold_model for fold_model, *_ in fold_fits))
        self._limit, group = await gather(
            self.calibrate(scored, sample, count, model.has_gaussian_bulk),
            SeparateGroup.find_largest(sample, distances),
        )
        if group and not self.novelty:
            self._limit = await group.lower_limit(scored, self._limit)
        self.normal_group_ = await group.find_normal_group(scored, self._limit) if group else None

    async def calibrate(
        self, scored: Sites, sample: Sites, row_count: int, is_gaussian: bool
    ) -> float:
        """The default limit, from the scores of a `sample` of `row_count` rows."""
        calibrate = partial(calibrate_limit, scored, sample, location=(1.0, 2.0))
        if self.alpha is not None:
            return await calibrate(self.alpha)
        if is_gaussian:
            return await calibrate(
                _GAUSSIAN_ALPHA, min_limit=_MIN_GAUSSIAN_LIMIT, max_fraction=_MAX_GAUSSIAN_FRACTION
            )
        alpha = float(np.clip(_DEFAULT_FLAG_COUNT / row_count, _MIN_ALPHA, _MAX_ALPHA))
        return await calibrate(alpha, min_limit=_MIN_DEFAULT_LIMIT, gap_alpha=_MIN_ALPHA)

    def _score(self, values: Floats) -> Floats:
        return self.model_.score(values)

    def _fill_missing(self, values: Floats) -> Floats:
        """Empty cells are filled after the transform."""
        return values

    def _contributions(self, values: Floats) -> Floats:
        return self.model_.compute_contributions(values)

    async def default_limit(self, rows: Sites) -> float:
        return self._limit

    def summarise_findings(self, features: Sequence[str]) -> dict[str, Any]:
        findings = super().summarise_findings(features)
        if self.normal_group_ is not None:
            findings["notes"].append(self.normal_group_.describe(features))
        return findings

    def get_preprocessor(self) -> Preprocessor | None:
        return self.model_.preprocessor if isinstance(self.model_, TableModel) else None


def _assign_folds(ids: Ints) -> Ints:
    """By a multiplicative hash, so that a table with a period does not align with the folds."""
    return (ids * 2654435761 >> 16) % _FOLD_COUNT


def _drop_fold(rows: Rows, fold: int) -> Rows:
    return rows.take(_assign_folds(rows.ids) != fold)


def _score_folds(rows: Rows, models: tuple[TableModel, ...]) -> Scored:
    folds, scores = _assign_folds(rows.ids), np.empty(len(rows))
    for fold, model in enumerate(models):
        scores[folds == fold] = model.score(rows.take(folds == fold).values)
    return Scored(rows.ids, scores)
