"""Any point detector, within each segment of a context."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.arrays import Floats, Ints, locate
from distad.detectors.base import Detector
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.context.base import ContextDetector
from distad.detectors.context.census import Census, count_by_partition, take_census
from distad.detectors.context.segment_redaction import RedactableSegments
from distad.detectors.context.segments import Grouped, Segmenter, require_few
from distad.detectors.context.separate import Separate, calibrate_model
from distad.detectors.context.stacks import fit_stack
from distad.detectors.interface import ScoreQuery
from distad.detectors.model import Scorer, count_gaps, with_parameters
from distad.detectors.reasons import Reasons
from distad.errors import require
from distad.io.context import EACH, parse_context_names
from distad.io.rows import Rows
from distad.preprocessing.preprocessor import Preprocessor
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_numbers, require_shape, require_valid
from distad.sites import Sites, gather
from distad.sites.driver import Session
from distad.sites.placement import reject_tiny_sites
from distad.summaries.moments import Moments
from distad.summaries.scores import HIGHEST_SCORE, Scored

_AS_POOLED = ("categorical_", "dates_", "centre_", "constant_columns_", "missing_sites_", "_parts")


@dataclass(frozen=True)
class _Fitted:
    """The fitted rows, already grouped and cut."""

    rows: Sites
    grouped: Sites
    pieces: list[Sites] | None


@with_schema(
    "contextual",
    "detector segmenter_ pooled_? pooled_limit_ margin_ segments_ n_small_segments_ "
    "_segment_moments? _is_exposed_in_segment? _small_segment_row_count? -n_varying_",
)
@with_parameters
class Contextual(RedactableSegments):
    """`detector` in each segment of the `context`, and on all rows for segments that are too small.

    A score is that of the segment's model. Where that model's default limit differs from the pooled
    model's, it is mapped linearly onto the pooled scale, so that one threshold suits all segments.

    Parameters
    ----------
    context : str or list of str, optional
        The context columns, which are not features.
    detector : detector
        The point detector to fit in each segment.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    pooled_ : detector
        The model of all rows.
    n_small_segments_ : int
        The number of segments that `pooled_` scores.
    limit_ : float
        Scores above this are flagged.

    Examples
    --------
    >>> import distad, pandas as pd
    >>> year = pd.DataFrame({"season": ["winter", "summer"] * 50, "heat": [0, 25, 2, 27] * 25})
    >>> model = Contextual(detector=distad.ZScore(), context="season").fit(year)
    >>> model.anomaly_score(pd.DataFrame({"season": ["winter", "summer"], "heat": [26, 26]}))
    array([25.,  0.])
    """

    detector: Detector

    @property
    def traits(self) -> Any:  # type: ignore[override]
        return self.detector.traits

    @property
    def is_exact(self) -> bool:
        return self.detector.is_exact

    @property
    def context_columns(self) -> tuple[str, ...]:
        return (*self.detector.context_columns, *parse_context_names(self.context))

    @property
    def is_row_backed(self) -> bool:
        return getattr(self.detector, "is_row_backed", False)

    def check_parameters(self) -> None:
        require(isinstance(self.detector, Detector), "detector= takes a point detector")
        require(self.context, "context= must name a column")
        super().check_parameters()
        self.detector.check_parameters()

    def describe_settings(self) -> dict[str, Any]:
        return self.detector.describe_settings() | {"context": ", ".join(self.context_columns)}

    def min_rows(self, width: int) -> int:
        return self.detector.min_rows(width)

    def get_min_segment_rows(self, width: int) -> int:
        """With fewer rows, an anomaly would weigh so much in its own model as to stay hidden."""
        return 2 * self.min_rows(width)

    def assume_normal_rows(self) -> None:
        self.detector = self.detector.clone_unfitted()
        self.detector.assume_normal_rows()

    def get_merge_obstacle(self) -> str | None:
        return "the segments of a --context need several rounds over all sites"

    async def fit_partitions(self, rows: Sites, *, alone: bool = False) -> Self:
        self.check_parameters()
        self._reset_audit()
        first = len(self.detector.context_columns)
        self.pooled_, self.pooled_limit_, self.margin_ = await self._fit_pooled(rows, first, alone)
        min_segment_rows = self.get_min_segment_rows(len(self.pooled_.centre_))
        self.segmenter_ = await Segmenter.from_rows(rows, first, min_segment_rows)
        self.__dict__.update({name: getattr(self.pooled_, name) for name in _AS_POOLED})
        self._moments = self.pooled_._moments
        grouped = rows.map(Grouped.from_rows, self.segmenter_)
        (census, unlisted), gaps = await gather(take_census(grouped), rows.reduce(count_gaps))
        self.n_incomplete_, self.n_infinite_ = gaps.value.tolist()
        keys, pieces = np.unique(np.concatenate([held for held, _ in census])), None
        require_few(len(keys))
        is_filled = self.pooled_._filled_for_fit or self.pooled_._takes_empty_cells
        line = int(not is_filled)
        counts = count_by_partition(census, keys, line).sum(axis=1)
        large = keys[counts >= min_segment_rows]
        _reject_tiny_segments(rows, census, large)
        stack, moments = await fit_stack(self.pooled_, rows, grouped, self.segmenter_, large)
        if stack is None:
            self.segments_, pieces = await Separate.fit(self.detector, grouped, census, large)
        else:
            self.segments_ = stack
        self.n_small_segments_ = len(keys) - len(self.segments_.keys)
        self._fitted = _Fitted(rows, grouped, pieces)
        small_counts = counts[~np.isin(keys, self.segments_.keys)]
        self._small_segment_row_count = int(small_counts.sum() + unlisted[line])
        await self._audit_segments(grouped, moments)
        if any(model._exposed_columns is None for model in self._list_models()):
            self._exposed_columns = None
        self._defer_audit(rows, alone)
        if self.is_row_backed and isinstance(self.segments_, Separate):
            self._fitted_rows = rows
            self._parts += (self.segments_.compute_fingerprint(),)
        return self

    async def _fit_pooled(
        self, rows: Sites, first: int, alone: bool
    ) -> tuple[Detector, float, float]:
        rows = rows.sample(self.traits.most_rows or rows.n_rows).view(_keep_inner_context, first)
        return await calibrate_model(
            await self.detector.clone_unfitted().fit_partitions(rows, alone=alone), rows
        )

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        raise NotImplementedError

    async def default_limit(self, rows: Sites) -> float:
        """A small segment's limit misses a long tail, which the scores of all segments show."""
        detector = self.pooled_
        if not (isinstance(detector, CalibratedDetector) and detector.is_calibrated):
            return self.pooled_limit_
        sample = rows.sample(detector.calibration_row_count)
        limit = await detector.calibrate_scores(await self.scores(sample), sample)
        return max(self.pooled_limit_, limit)

    async def scores(self, rows: Sites, need: ScoreQuery | None = None) -> Sites:
        fitted, keys = getattr(self, "_fitted", None), self.segments_.keys
        if fitted is None or rows is not fitted.rows:
            fitted = _Fitted(rows, rows.map(Grouped.from_rows, self.segmenter_), None)
        own, others = await gather(
            self.segments_.scores(fitted.grouped, fitted.pieces),
            self.pooled_.scores(fitted.grouped.view(Grouped.select_other_rows, keys)),
        )
        slopes = self.segments_.slopes(self.pooled_limit_, self.margin_)
        shifts = self.pooled_limit_ - slopes * self.segments_.limits
        return rows.zip(fitted.grouped, own, others).map(_restore_order, keys, slopes, shifts)

    async def reasons(self, rows: Sites) -> Reasons:
        grouped = rows.view(Grouped.from_rows, self.segmenter_)
        own, others = await gather(
            self.segments_.reasons(grouped),
            self.pooled_.reasons(grouped.view(Grouped.select_other_rows, self.segments_.keys)),
        )
        return Reasons.join([Reasons.join(own).mark_contextual(), others]).sort_by_id()

    async def make_portable(self) -> Scorer:
        twin: Any = self.strip_fit_state()
        twin.pooled_, twin.segments_ = await gather(
            self.pooled_.make_portable(), self.segments_.make_portable()
        )
        return twin

    def summarise_findings(self, features: Sequence[str]) -> dict[str, Any]:
        counts = {"segments": len(self.segments_.keys), "small_segments": self.n_small_segments_}
        return super().summarise_findings(features) | counts

    def get_preprocessor(self) -> Preprocessor | None:
        return self.pooled_.get_preprocessor()

    def get_stored_state(self) -> dict[str, Any]:
        """Of row-backed models, only the limits are stored. `restore` fits the rest again."""
        state = super().get_stored_state()
        if self.is_row_backed:
            del state["pooled_"]
            state["segments_"] = replace(state["segments_"], models=())
        return state

    async def _refit_rows(self, rows: Sites) -> None:
        stored: Any = copy.copy(self)
        await self.fit_partitions(rows)
        self._is_restored = True
        self.pooled_limit_, self.margin_ = stored.pooled_limit_, stored.margin_
        if self._parts == stored._parts and isinstance(self.segments_, Separate):
            self.segments_ = replace(stored.segments_, models=self.segments_.models)

    def copy_for_scoring(self) -> Self:
        """A model from a file is restored again, in the session that scores."""
        return super().copy_for_scoring() if hasattr(self, "_is_restored") else copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        """The fitted rows are no part of the model."""
        return {name: value for name, value in super().__getstate__().items() if name != "_fitted"}

    def _get_scoring_session(self) -> Session:
        return self.pooled_._get_scoring_session()

    def validate_state(self, n_features: int) -> None:
        require_shape(self.segments_.keys.shape, self.segments_.limits)
        require_valid(self.segments_.keys.dtype == np.int64, self.segments_.keys.ndim == 1)
        require_numbers(self.pooled_limit_, self.margin_)
        self.segmenter_.validate_columns(
            len(self.detector.context_columns), len(self.context_columns)
        )
        if self.is_row_backed:
            require_valid(isinstance(self.segments_, Separate))
            super().validate_state(n_features)
            return
        self._validate_common_state(n_features)
        self.pooled_.check_parameters()
        self.pooled_.validate_state(n_features)
        self.segments_.validate_state(n_features)


def wrap_in_context(model: Detector, names: tuple[str, ...], time: str | None) -> Detector:
    """`model` under `--context`, where `time` is `--time`."""
    if not names:
        return model
    is_time_used = any(name.startswith(f"{time}:") for name in names)
    if isinstance(model, ContextDetector):
        model, names = replace(model, context=names), ()
    if time and not is_time_used and model.traits.compares_at_times:
        names = (f"{time}:{EACH}",)
    if not names:
        return model
    return Contextual(detector=model, context=names, contamination=model.contamination)


def _reject_tiny_segments(rows: Sites, census: Census, keys: Ints) -> None:
    if rows.session.federation is not None or not rows.session.runner.pinned_sites:
        return
    counts = count_by_partition(census, keys, line=1)
    sites = np.array([part.site for part in rows.partitions], object)
    min_counts = {}
    for name in rows.names:
        shares = counts[:, sites == name].sum(axis=1)
        min_counts[name] = int(shares[shares > 0].min(initial=rows.n_rows))
    reject_tiny_sites(rows, min_counts, " of a --context segment")


def _keep_inner_context(rows: Rows, count: int) -> Rows:
    return replace(rows, context=rows.context and rows.context.columns(slice(count)))


def _restore_order(
    rows: Rows, grouped: Grouped, own: Floats, others: Scored, keys: Ints, *lines: Floats
) -> Scored:
    scores, segments = np.empty(len(rows)), grouped.segments(keys)
    slopes, shifts = (np.append(line, 0)[segments] for line in lines)
    with np.errstate(over="ignore"):
        moved = np.minimum(own * slopes + shifts, HIGHEST_SCORE)
    scores[grouped.order] = np.where(own < HIGHEST_SCORE, moved, own)
    scores[locate(others.ids, rows.ids)[1]] = others.scores
    return Scored(rows.ids, scores)
