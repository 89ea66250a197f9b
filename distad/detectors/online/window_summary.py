"""Sufficient statistics of one period at one site, and the model that is built from them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from distad.arrays import Floats
from distad.detectors.base import Detector
from distad.detectors.density.histogram import Histogram
from distad.detectors.density.marginal import Counts
from distad.detectors.model import MAX_CORRELATED_COLUMNS, MAX_INCOMPLETE_LEFT_OUT
from distad.detectors.online.half_space_trees import HalfSpaceTrees
from distad.detectors.series.base import compute_gaussian_limit
from distad.detectors.thresholds import (
    Bulk,
    default_limit,
    extrapolate_tail,
    raise_above_rounding,
    sample_bulk,
)
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.sites.driver import Session
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.counts import ArraySum
from distad.summaries.extremes import MinMax
from distad.summaries.histograms import compute_histogram
from distad.summaries.moments import Moments
from distad.summaries.scores import HIGHEST_SCORE

PERCENTILE_COUNT = 100
_HISTOGRAM_SPREADS = 3.0
# The minimum ratio of a bin's count to that of an adjacent bin.
_MIN_BIN_RATIO = 0.1
_MAX_EXCLUDED_FRACTION = 0.003
# Where scores are negative log densities, rows up to this far above the limit are still learned.
_LOG_DENSITY_MARGIN = 2.0
_MAX_TAIL_RATIO = 10.0
_NO_ROWS = Sites(Session(), ())


def is_streamable(detector: Detector) -> bool:
    """Whether `rebuild_model` supports `detector`."""
    return has_bins(detector) or (detector.traits.mergeable and detector.is_exact)


def has_bins(detector: Detector) -> bool:
    """Whether `detector` counts rows in bins or leaves, whose edges only a refit can move."""
    return isinstance(detector, Histogram | HalfSpaceTrees)


@with_schema("Digest", "moments counts ends=extremes")
@dataclass(frozen=True)
class RowStatistics:
    """The moments of some rows and, for a model with bins, the row count of each bin."""

    moments: Moments
    counts: np.ndarray
    extremes: MinMax | None = None

    @classmethod
    def from_rows(cls, rows: Rows, model: Detector) -> Self:
        """Incomplete rows are dropped if they are rare, as in any fit, and otherwise imputed."""
        incomplete_count = 0 if rows.clean else rows.mask_incomplete().sum()
        needs_imputation = incomplete_count > MAX_INCOMPLETE_LEFT_OUT * len(rows)
        rows = _impute_missing(rows, model.centre_) if needs_imputation else rows.drop_incomplete()
        if len(rows) < MIN_PINNED_ROWS:
            rows = rows.take(slice(0))
        moments = Moments.from_rows(rows, rows.values.shape[1] <= model._covariance_up_to)
        count_type = np.min_scalar_type(len(rows))
        if isinstance(model, Histogram):
            counts = compute_histogram(rows, model.bins_).value
            return cls(moments, counts.astype(count_type), MinMax.from_rows(rows))
        if isinstance(model, HalfSpaceTrees):
            return cls(moments, model.compute_masses(rows.values).astype(count_type))
        return cls(moments, np.zeros(0))

    def merge(self, other: Self) -> RowStatistics:
        extremes = self.extremes and other.extremes and self.extremes.merge(other.extremes)
        counts = np.add(self.counts, other.counts, dtype=np.float64)
        return RowStatistics(self.moments.merge(other.moments), counts, extremes)

    def apply_decay(self, factor: float) -> RowStatistics:
        # Without the offset, empty bins would decay to subnormal numbers, which are slow.
        counts = self.counts * factor + 1e-100
        return RowStatistics(self.moments.scale_weight(factor), counts, self.extremes)


def _impute_missing(rows: Rows, centre: Floats) -> Rows:
    """Fill the finite rows with each column's observed values, which preserves its variance."""
    rows = rows.drop_infinite()
    values = rows.values.copy()
    for column, default in zip(values.T, centre, strict=True):
        observed = column[~(is_empty := np.isnan(column))]
        column[is_empty] = np.resize(observed, is_empty.sum()) if len(observed) else default
    return replace(rows, values=values, clean=True)


@with_schema("Lesson", "size=row_count kept=inlier_count digest=statistics percentiles")
@dataclass(frozen=True)
class WindowSummary:
    """The `statistics` and score `percentiles` of the inliers among a period's `row_count` rows."""

    row_count: int
    inlier_count: int
    statistics: RowStatistics
    percentiles: Floats

    @classmethod
    def from_rows(cls, inliers: Rows, scores: Floats, row_count: int, model: Detector) -> Self:
        scores = np.sort(scores)
        scores = scores[: scores.searchsorted(HIGHEST_SCORE)]
        indices = (2 * np.arange(PERCENTILE_COUNT) + 1) * len(scores) // (2 * PERCENTILE_COUNT)
        percentiles = scores[indices] if len(scores) >= MIN_PINNED_ROWS else scores[:0]
        return cls(row_count, len(inliers), RowStatistics.from_rows(inliers, model), percentiles)

    def estimate_flag_rate(self, limit: float) -> float:
        """The fraction of the period's rows above `limit`, which must not exceed the cutoff."""
        unflagged = np.mean(self.percentiles <= limit) if len(self.percentiles) else 1.0
        return (self.row_count - self.inlier_count * float(unflagged)) / max(1, self.row_count)


async def rebuild_model(
    model: Detector, statistics: RowStatistics, sorted_scores: Floats
) -> tuple[Detector, float]:
    """A model of `statistics` with the bins of `model`, and its limit given the inliers' scores."""
    model = _replace_moments(model, statistics.moments)
    if isinstance(model, HalfSpaceTrees):
        model.set_masses(statistics.counts)
        return model, model.compute_stream_limit(estimate_bulk(sorted_scores))
    if isinstance(model, Histogram):
        counts, extremes, width = statistics.counts, statistics.extremes, model.bins_.width
        assert extremes is not None
        # Flagged rows are not learned, so without a lower bound a low count could only fall.
        padded = np.pad(counts.astype(np.float64), [(0, 0), (1, 1)])
        min_counts = _MIN_BIN_RATIO * np.maximum(padded[:, :-2], padded[:, 2:])
        model.counts_ = Counts(ArraySum(np.maximum(counts, min_counts)), ())
        model.ends_ = model.ends_.merge(MinMax(extremes.least - width, extremes.greatest + width))
        return model, _compute_histogram_limit(model, estimate_bulk(sorted_scores))
    await model._fit_from(_NO_ROWS, statistics.moments, None)
    return model, await default_limit(model, _NO_ROWS)


async def compute_stream_limit(model: Detector, rows: Sites) -> float:
    """The limit of a model that was fitted on `rows`, by the same rule as in `rebuild_model`."""
    if isinstance(model, HalfSpaceTrees):
        return raise_above_rounding(model.compute_stream_limit(await sample_bulk(model, rows)))
    if isinstance(model, Histogram) and model.is_calibrated:
        return raise_above_rounding(_compute_histogram_limit(model, await sample_bulk(model, rows)))
    return await default_limit(model, rows)


def _compute_histogram_limit(model: Histogram, bulk: Bulk) -> float:
    # Past that width the correlations are not known, and they can only lengthen the tail.
    spreads = _HISTOGRAM_SPREADS * (1 + (len(model.centre_) > MAX_CORRELATED_COLUMNS))
    return max(model.compute_gaussian_limit(), bulk.fence(spreads))


def rescale_trees(model: Detector, moments: Moments) -> HalfSpaceTrees | None:
    """The trees of `model`, standardised by `moments`. The caller must set their masses.

    None if `model` has no trees, or if a refit would draw different cuts.
    """
    has_same_constants = np.array_equal(np.flatnonzero(moments.constant), model.constant_columns_)
    if not (isinstance(model, HalfSpaceTrees) and has_same_constants):
        return None
    trees = _replace_moments(model, moments)
    trees.standardise_ = moments.build_standardiser().round_digits()
    return trees


def _replace_moments[Model: Detector](model: Model, moments: Moments) -> Model:
    copy = object.__new__(type(model))
    vars(copy).update(vars(model), _moments=moments, centre_=moments.origin)
    return copy


def compute_cutoff(model: Detector, limit: float, sorted_scores: Floats) -> float:
    """The score above which a row is an outlier and is not learned, given the inliers' scores.

    It exceeds `limit` where normal rows do: in sparse bins, in long tails, or for a large alpha.
    Excluding those rows would narrow the model, and so raise the flag rate in every period.
    """
    if has_bins(model):
        return limit + _LOG_DENSITY_MARGIN
    if not (count := len(sorted_scores)):
        return limit
    if (alpha := getattr(model, "alpha", None) or 0) > _MAX_EXCLUDED_FRACTION:
        limit *= (
            compute_gaussian_limit(_MAX_EXCLUDED_FRACTION) / compute_gaussian_limit(alpha)
        ) ** 2
    median, upper = float(sorted_scores[count // 2]), float(sorted_scores[count * 4 // 5])
    ratio = min(upper / median, _MAX_TAIL_RATIO) if median > 0 else 1.0
    return min(max(limit, upper * ratio**2), HIGHEST_SCORE / 2)


def estimate_bulk(sorted_scores: Floats) -> Bulk:
    """Percentiles are smooth enough to be read at the midpoint of each of `Bulk`'s bands."""
    indices = [len(sorted_scores) * percentile // 100 for percentile in (30, 70, 90, 98)]
    low, high, upper, top = map(sorted_scores.item, indices)
    return Bulk(low, high, extrapolate_tail(upper, top))
