"""What the file of a model with segments must withhold.

Besides each segment's own model, the pooled model minus the segments' can reveal rows.
"""

import copy
from dataclasses import replace
from typing import Self

import numpy as np

from distad.arrays import Bools, Ints
from distad.detectors.base import Detector
from distad.detectors.context.base import ContextDetector
from distad.detectors.context.moment_stacks import EllipsoidStack
from distad.detectors.context.residual_stack import ResidualStack
from distad.detectors.context.segments import Grouped
from distad.detectors.context.separate import Separate
from distad.detectors.context.stack import select_segments
from distad.detectors.context.stacks import Stack
from distad.detectors.leverage import Covariance, WeightedRows, find_exposed_columns, list_all_rows
from distad.detectors.model import MAX_COVARIANCE_COLUMNS
from distad.detectors.neighbour.row_backed import RowBackedDetector
from distad.detectors.redaction import ALLOW_ROWS_ADVICE, NO_COLUMNS, decorrelate_covariances
from distad.detectors.statistical.mahalanobis import Mahalanobis
from distad.detectors.subspace.pca import PCA
from distad.errors import require
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.modes import ModeCounts
from distad.summaries.moments import Moments


@with_schema()
class RedactableSegments(ContextDetector, RowBackedDetector):
    """The base class of `Contextual`. It extends the hooks of `Redactable` to the segments."""

    detector: Detector
    pooled_: Detector
    segments_: Separate | Stack
    _small_segment_row_count: int

    async def _audit_segments(self, grouped: Sites, moments: Moments | None) -> None:
        """Keep what redaction needs, for a detector whose pooled covariance is a plain sum."""
        self._segment_moments: Moments | None = None
        self._is_exposed_in_segment: Bools | None = None
        if type(self.pooled_) not in (Mahalanobis, PCA) or len(self.centre_) == 1:
            return
        if not self._begin_audit(grouped):
            return
        keys = self.segments_.keys
        if moments:
            is_exposed = await _find_exposed_in_segments(grouped, keys, moments)
            if is_exposed.any():
                self._segment_moments, self._is_exposed_in_segment = moments, is_exposed
        if self._small_segment_row_count:
            # Their covariance is the pooled one minus those of the other segments.
            remainder = grouped.view(Grouped.select_other_rows, keys).view(Rows.drop_incomplete)
            if len(self.centre_) > MAX_COVARIANCE_COLUMNS:
                modes = await remainder.reduce(ModeCounts.from_rows)
                self._add_exposed_columns(modes.find_near_constant()[1])
            elif (total := await remainder.reduce(Moments.from_rows, True)).count:
                self._add_exposed_columns(total.find_near_constant())
                covariance = Covariance.from_moments(total)
                await self._audit_covariances(remainder.view(list_all_rows), [covariance])

    def _list_models(self) -> list[Detector]:
        return [self.pooled_, *getattr(self.segments_, "models", ())]

    def _copy_audit(self, audited: Self) -> None:
        super()._copy_audit(audited)
        self._segment_moments = audited._segment_moments
        self._is_exposed_in_segment = audited._is_exposed_in_segment
        for model, audited_model in zip(self._list_models(), audited._list_models(), strict=True):
            model._copy_audit(audited_model)
            vars(model).pop("_unaudited_rows", None)

    @property
    def _scores_by_covariance(self) -> bool:  # type: ignore[override]
        return self.detector._scores_by_covariance

    def _check_row_counts(self) -> None:
        for model in self._list_models():
            model._check_row_counts()
        require(
            self.is_row_backed  # These two store no moments of segments to subtract.
            or isinstance(self.segments_, ResidualStack)
            or not 0 < getattr(self, "_small_segment_row_count", 0) < MIN_PINNED_ROWS,
            f"the --context segments that are too small for a model hold fewer than "
            f"{MIN_PINNED_ROWS} rows in total; the model file would reveal them, as the "
            f"difference between the pooled model and the other segments. {ALLOW_ROWS_ADVICE}",
        )

    def _redact_in_place(self, columns: Ints, is_mergeable: bool = False) -> Ints:
        """The pooled model withholds every segment's columns, or subtraction would recover them."""
        segments, withheld = (
            self.segments_,
            [columns, vars(self).pop("_exposed_columns", NO_COLUMNS)],
        )
        if isinstance(segments, Separate):
            models = tuple(map(copy.copy, segments.models))
            withheld += [model._redact_in_place(NO_COLUMNS) for model in models]
            self.segments_ = replace(segments, models=models)
        elif moments := vars(self).pop("_segment_moments", None):
            is_withheld = vars(self).pop("_is_exposed_in_segment")
            scatter = decorrelate_covariances(moments.scatter, is_withheld)
            assert isinstance(self.pooled_, Mahalanobis | PCA)
            stack = EllipsoidStack.from_moments(
                self.pooled_, segments.keys, replace(moments, scatter=scatter)
            )
            self.segments_ = replace(stack, limits=segments.limits)
            withheld.append(np.flatnonzero(is_withheld.any(axis=0)))
        columns = np.unique(np.concatenate(withheld))
        self.pooled_ = copy.copy(self.pooled_)
        pooled_columns = self.pooled_._redact_in_place(columns[columns < len(self.centre_)])
        self._moments, self.centre_ = self.pooled_._moments, self.pooled_.centre_
        if any(model.is_approximate for model in self._list_models()):
            self._is_approximate = True
        return np.union1d(columns, pooled_columns)


async def _find_exposed_in_segments(grouped: Sites, keys: Ints, moments: Moments) -> Bools:
    """(segments, columns): what each segment of a stack must withhold."""
    standardise, counts = moments.build_standardiser(), np.ravel(moments.count).tolist()
    covariances = [
        Covariance.from_matrix(counts[index], select_segments(standardise, index), correlation)
        for index, correlation in enumerate(moments.correlation)
    ]
    exposed = await find_exposed_columns(grouped.view(_list_segments, keys), covariances)
    is_exposed = np.zeros(moments.origin.shape, bool)
    is_exposed[moments.get_modes().find_near_constant()] = True
    for index, columns in enumerate(exposed):
        is_exposed[index, columns] = True
    return is_exposed


def _list_segments(grouped: Grouped, keys: Ints) -> list[WeightedRows]:
    grouped = grouped.drop_incomplete()
    bounds = {index: slice(start, stop) for index, start, stop in grouped.runs(keys).tolist()}
    segments = (grouped.rows.take(bounds.get(index, slice(0))) for index in range(len(keys)))
    return [(np.ascontiguousarray(rows.values), None) for rows in segments]
