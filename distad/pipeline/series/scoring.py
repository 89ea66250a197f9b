"""Scoring the series of one block."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from itertools import cycle
from typing import Any, Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.series.adaptive_bands import adapt_band
from distad.detectors.series.base import Fit, SeriesDetector
from distad.detectors.series.joint import Columns, JointSeriesDetector
from distad.detectors.series.series import SECOND, Series
from distad.errors import InputError
from distad.io.rows import MAX_VALUE
from distad.kernels.parallel import get_thread_count, limit_blas_threads, map_parallel, split_range
from distad.pipeline.series.points import Points
from distad.pipeline.series.segments import list_segments
from distad.summaries.scores import HIGHEST_SCORE, Scored

PaddedBlock = tuple[tuple[Points, ...], Points, tuple[Points, ...]]

# On shorter series, threads that fit in Python mostly contend for the GIL.
_MIN_PARALLEL_LENGTH = 5000
_gil_bound_lock = threading.Lock()
# A period that the user gives may be too long for a detector's own segments.
_SEGMENT_LENGTH_WITH_PERIOD = 1 << 20


@dataclass(frozen=True)
class TimeSettings:
    """The settings that every `Series` of a job shares. `is_adaptive` applies `adapt_band`."""

    is_clock: bool
    period: int | str | None
    is_adaptive: bool = False

    def choose_segment_length(self, model: JointSeriesDetector) -> int:
        return model.segment_length if self.period in (None, 1) else _SEGMENT_LENGTH_WITH_PERIOD

    def iterate_series(
        self, points: Points, row_spans: list[slice] | None = None
    ) -> Iterator[tuple[int, slice | Ints, Series]]:
        """For each column and key: the column, the indices of usable values, and the series.

        `row_spans` replace the rows of each key.
        """
        row_spans = row_spans or points.list_series_slices()
        usable, times = points.mask_usable(), points.times
        is_complete, shared = usable.all(), (self.is_clock, self.period)
        if points.offsets.any():
            times = times + SECOND * points.offsets
        for column, column_values in enumerate(points.values.T):
            values = np.require(
                column_values, requirements=["C", "W"]
            )  # Kernels then compile for one type.
            for span in row_spans:
                indices: slice | Ints = span
                if not is_complete and not usable[span, column].all():
                    indices = span.start + np.flatnonzero(usable[span, column])
                yield column, indices, Series(times[indices], values[indices], *shared)


@dataclass(frozen=True)
class SeriesCounts:
    """Counts by name, and the number of series with each period."""

    counts: dict[str, int]
    periods: dict[int, int]

    def merge(self, other: Self) -> SeriesCounts:
        counts = {name: count + other.counts[name] for name, count in self.counts.items()}
        return SeriesCounts(counts, dict(Counter(self.periods) + Counter(other.periods)))


@dataclass(frozen=True)
class ScoredBlock:
    """Arrays of shape (columns, rows). `signed` are the scores, negative where the value is low.

    The band is `expected`, minus `below` and plus `above` for each unit of score. `lengths` is the
    number of later rows in the interval that a row starts, or -1.
    """

    first_rank: int
    signed: Floats
    expected: Floats
    below: Floats
    above: Floats
    kinds: np.ndarray
    lengths: np.ndarray
    periods: dict[int, int]

    @property
    def ranks(self) -> Ints:
        return np.arange(self.first_rank, self.first_rank + self.signed.shape[1])

    def compute_scores(self) -> Scored:
        """Each row's highest score, which is NaN if it has none."""
        return Scored(self.ranks, reduce(np.fmax, np.abs(self.signed)))


def score_block(
    padded: PaddedBlock, first_rank: int, model: SeriesDetector, settings: TimeSettings
) -> ScoredBlock:
    before, block, after = padded
    points = Points.join(*before, block, *after)
    shape = points.values.T.shape
    floats = [np.full(shape, np.nan) for _ in range(4)]
    outputs = (*floats, np.zeros(shape, np.int8), np.full(shape, -1, np.int32))
    items: list[Any]
    if isinstance(model, JointSeriesDetector):
        items = _group_by_segment(points, model, settings)
        fit_batch = partial(_fit_segments, model, outputs)
    else:
        items = [x for x in settings.iterate_series(points) if len(x[2]) >= model.min_points]
        fit_batch = partial(_fit_batch, model, settings.is_adaptive, outputs)
    batches = [
        items[span] for span in split_range(len(items), len(items) // (4 * get_thread_count()))
    ]
    with limit_blas_threads():
        periods = map_parallel(fit_batch, batches)
    is_infinite = np.abs(points.values.T) > MAX_VALUE
    floats[0][is_infinite] = np.copysign(HIGHEST_SCORE, points.values.T[is_infinite])
    start = sum(map(len, before))
    signed, expected, below, above, kinds, lengths = (
        x[:, start : start + len(block)] for x in outputs
    )
    seasons = Counter(period for batch in periods for period in batch if period > 1)
    return ScoredBlock(first_rank, signed, expected, below, above, kinds, lengths, dict(seasons))


def _fit_batch(
    model: SeriesDetector,
    is_adaptive: bool,
    outputs: tuple[np.ndarray, ...],
    batch: list[tuple[int, slice | Ints, Series]],
) -> list[int]:
    periods, columns = [], list(zip(*outputs, strict=True))
    is_short = sum(len(series) for _, _, series in batch) < _MIN_PARALLEL_LENGTH * len(batch)
    with (
        _gil_bound_lock if is_short and model.holds_gil else nullcontext(),
        np.errstate(over="ignore", invalid="ignore", divide="ignore"),
    ):
        for column, indices, series in batch:
            if model.overlap is None and len(series) > model.max_points:
                raise_length_error(model)
            fit = model.fit(series)
            if is_adaptive:
                fit = adapt_band(model, series, fit)
            _store_fit(fit, series.values, indices, columns[column])
            periods.append(int(fit.period))
    return periods


def _group_by_segment(
    points: Points, model: JointSeriesDetector, settings: TimeSettings
) -> list[tuple[slice, list[int], Columns]]:
    """For each segment: its rows, the indices of the columns that it can score, and those."""
    length = settings.choose_segment_length(model)
    segments = [s for span in points.list_series_slices() for s in list_segments(span, length)]
    groups = [(span, list[int](), Columns([], [], span.stop - span.start)) for span in segments]
    items = settings.iterate_series(points, segments)
    for (column, indices, series), (span, members, columns) in zip(items, cycle(groups)):
        if len(series) >= model.min_points:
            members.append(column)
            columns.series.append(series)
            columns.indices.append(
                slice(None) if isinstance(indices, slice) else indices - span.start
            )
    return [group for group in groups if group[1]]


def _fit_segments(
    model: JointSeriesDetector,
    outputs: tuple[np.ndarray, ...],
    batch: list[tuple[slice, list[int], Columns]],
) -> list[int]:
    periods = []
    for span, members, columns in batch:
        with (
            _gil_bound_lock if columns.row_count < _MIN_PARALLEL_LENGTH else nullcontext(),
            np.errstate(over="ignore", invalid="ignore", divide="ignore"),
        ):
            fits = model.fit_columns(columns)
        for column, indices, series, fit in zip(
            members, columns.indices, columns.series, fits, strict=True
        ):
            _store_fit(fit, series.values, indices, [output[column, span] for output in outputs])
            periods.append(int(fit.period))
    return periods


def raise_length_error(model: SeriesDetector) -> None:
    raise InputError(
        f"a series is over the limit of {model.max_points:,} points for {model.traits.name}; "
        "name its --key, or use one that takes any length, such as seasonal-knn"
    )


def _store_fit(
    fit: Fit, values: Floats, indices: slice | Ints, outputs: Sequence[np.ndarray]
) -> None:
    signed, expected, below, above, kinds, lengths = outputs
    signed[indices], expected[indices] = fit.compute_signed_scores(values), fit.expected
    above[indices] = fit.scale
    below[indices] = fit.scale if fit.scale_below is None else fit.scale_below
    if fit.kinds is not None:
        kinds[indices] = fit.kinds
    if fit.ends is not None:
        rows = np.arange(indices.start, indices.stop) if isinstance(indices, slice) else indices
        lengths[indices] = np.where(fit.ends < 0, -1, rows[fit.ends] - rows)


def count_series(points: Points, block: ScoredBlock) -> SeriesCounts:
    is_timed = np.isfinite(points.times)
    is_same_key = points.keys[1:] == points.keys[:-1]
    is_infinite = (np.abs(points.values) > MAX_VALUE).any(axis=1)
    counts = {
        "incomplete_rows": np.isnan(points.values).any(axis=1) & ~is_infinite,
        "infinite_rows": is_infinite,
        "untimed_rows": ~is_timed,
        "repeated_times": is_same_key & (points.times[1:] == points.times[:-1]) & is_timed[1:],
        "unscored_rows": np.isnan(block.signed).all(axis=0),
        "series": np.append(True, ~is_same_key),
    }
    return SeriesCounts(
        {name: int(np.count_nonzero(x)) for name, x in counts.items()}, block.periods
    )
