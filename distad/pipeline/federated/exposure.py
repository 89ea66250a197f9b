"""Finding the rows that another site could compute from a fit's totals.

A site can subtract its own summary from a total, which leaves the sum over the other sites. That
sum shows a row if the row is one of a few, outside that site, in some subset that the fit sums
over: a segment, a category, or the rows that differ from a column's only other value. The rare
categories of a column are one subset, since their sum is the total less that of the frequent ones.

Each site counts its rows in every such subset, up to five. Since no site adds more than five, a
total of ten leaves at least five outside any one site. Under a smaller total, a site that has one
to four of the rows leaves them out of the fit. That can expose others, so the search repeats.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from distad.aggregation.search import count_frequent_keys
from distad.arrays import Bools, Ints, locate
from distad.detectors.base import Detector
from distad.detectors.context.base import get_context
from distad.detectors.context.census import count_by_partition, take_census
from distad.detectors.context.segmented import Contextual
from distad.detectors.context.segments import Grouped, Segmenter, hash_column
from distad.detectors.ensemble.auto import Auto
from distad.detectors.model import MAX_CORRELATED_COLUMNS
from distad.detectors.sampled import SampledDetector
from distad.detectors.statistical.mahalanobis import Mahalanobis
from distad.detectors.statistical.zscore import ZScore
from distad.detectors.subspace.pca import PCA
from distad.errors import InputError
from distad.io.rows import Rows
from distad.pipeline.federated.admission import get_inner_detector, is_user_defined
from distad.preprocessing.preprocessor import MIN_INDICATOR_FRACTION
from distad.sites import Sites, gather
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.counts import ArraySum
from distad.summaries.modes import ModeCounts

_SAFE_TOTAL = 2 * MIN_PINNED_ROWS
_MAX_ITERATIONS = 50
_TOKEN_BITS = 40
_NO_IDS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Exposure:
    """`ids` are this site's exposed rows. `is_found` says that some site has any."""

    ids: Ints
    is_found: bool

    @classmethod
    async def from_rows(cls, rows: Sites, model: Detector, column_count: int) -> Self:
        exposure, config = cls(_NO_IDS, False), _Plan(model, column_count, rows.n_rows)
        for _ in range(_MAX_ITERATIONS):
            kept = exposure.drop_rows(rows)
            gaps, subsets = await gather(kept.reduce(_count_gaps), config.search_subsets(kept))
            if (corrected := config.correct_counts(gaps.value, rows.n_rows)) != config:
                config = corrected  # The search was of another sample than the fit's.
                continue
            if not any(each.is_found for each in subsets):
                return exposure
            exposure = cls.join([exposure, *subsets])
        raise InputError(
            "the columns are so sparse that totals would reveal rows, whichever are left out; "
            "use fewer columns or segments, or let every site give --allow-rows"
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.unique(np.concatenate([part.ids for part in parts])),
            any(part.is_found for part in parts),
        )

    def drop_rows(self, rows: Sites) -> Sites:
        return rows.map(_drop_rows, self.ids) if self.is_found else rows


@dataclass(frozen=True)
class _Plan:
    """Which subsets a fit sums over. That depends on how many rows have empty cells.

    `usable_count` sizes the fit's sample. Without a sample, it stays at the number of all rows.
    """

    model: Detector
    column_count: int
    usable_count: int
    is_imputed: bool = False
    may_impute_segments: bool = False

    @property
    def _detector(self) -> Any:
        return get_inner_detector(self.model)

    def correct_counts(self, counts: Ints, row_count: int) -> _Plan:
        finite_count, incomplete_count = counts.tolist()
        detector = self._detector
        is_imputed = incomplete_count > detector._max_left_out * row_count
        is_imputed &= not detector._takes_empty_cells
        if not (is_imputed or detector._takes_empty_cells):
            finite_count -= incomplete_count
        # A stack leaves out incomplete rows, unless the model of all rows imputes them.
        is_stacked = type(detector) in (ZScore, Mahalanobis, PCA) and not is_imputed
        is_stacked &= self.column_count <= MAX_CORRELATED_COLUMNS
        may_impute_segments = isinstance(self.model, Contextual) and incomplete_count > 0
        may_impute_segments &= not (is_stacked or detector._takes_empty_cells)
        is_sampled = (getattr(detector, "max_samples", None) or row_count) < finite_count
        usable_count = finite_count if is_sampled else row_count
        return _Plan(self.model, self.column_count, usable_count, is_imputed, may_impute_segments)

    async def search_subsets(self, rows: Sites) -> list[Exposure]:
        detector, width = self._detector, self.column_count
        links_columns = width > 1 and (
            detector._covariance_up_to >= width
            or isinstance(detector, Auto)
            or is_user_defined(detector)
        )
        whole = _Subsets(width * links_columns, isinstance(detector, Auto))
        is_filled = detector._takes_empty_cells or self.is_imputed
        usable = rows.view(Rows.drop_infinite if is_filled else Rows.drop_incomplete)
        searches = [self._search_views(whole, rows, usable, self.is_imputed)]
        if isinstance(detector, SampledDetector):
            sample = detector.draw_sample(usable, self.usable_count)
            if sample is not usable:
                # Only a frequent category has sums over the sample. The factor 3 is a margin.
                frequent_count = int(MIN_INDICATOR_FRACTION * (detector.max_samples or 0) / 3)
                searches.append(replace(whole, min_category_rows=frequent_count).search(sample))
        if isinstance(self.model, Contextual):
            searches.append(self._search_segments(whole, rows, usable, is_filled))
        return await gather(*searches)

    async def _search_segments(
        self, whole: _Subsets, rows: Sites, usable: Sites, is_filled: bool
    ) -> Exposure:
        model = self.model
        assert isinstance(model, Contextual)
        min_rows = model.get_min_segment_rows(self.column_count)
        segmenter = await Segmenter.from_rows(rows, len(model.detector.context_columns), min_rows)
        census, _ = await take_census(rows.view(Grouped.from_rows, segmenter))
        keys = census[0][0]
        keys = keys[count_by_partition(census, keys, int(not is_filled)).sum(axis=1) >= min_rows]
        segments = replace(whole, segmenter=segmenter, keys=keys)
        return await self._search_views(segments, rows, usable, self.may_impute_segments)

    async def _search_views(
        self, subsets: _Subsets, rows: Sites, usable: Sites, is_imputed: bool
    ) -> Exposure:
        if not is_imputed:
            return await subsets.search(usable)
        finite, marks = (
            rows.view(Rows.drop_infinite),
            replace(subsets, column_count=self.column_count + 1),
        )
        return Exposure.join(
            await gather(
                subsets.search(finite),
                subsets.search(rows.view(Rows.drop_incomplete)),
                marks.search(finite.view(_mark_empty_cells)),
            )
        )


@dataclass(frozen=True)
class _Counts:
    """One site's rows by group: its modes, and its counts by hash of group, column and category."""

    modes: ModeCounts
    tokens: Ints
    token_counts: Ints

    def merge(self, other: Self) -> _Counts:
        tokens, indexes = np.unique(np.append(self.tokens, other.tokens), return_inverse=True)
        counts = np.bincount(indexes, np.append(self.token_counts, other.token_counts))
        return _Counts(self.modes.merge(other.modes), tokens, counts.astype(np.int64))


@dataclass(frozen=True)
class _Subsets:
    """Groups of rows, and in each the rows off the mode of `column_count` columns or by category.

    The groups are the segments `keys` and all other rows. Without a `segmenter` there is one.
    A category counts only if some site has `min_category_rows` of it.
    """

    column_count: int
    has_categories: bool
    segmenter: Segmenter | None = None
    keys: Ints | None = None
    min_category_rows: int = 0

    async def search(self, rows: Sites) -> Exposure:
        member, own = rows.session.federation, rows.select_own_partitions()
        assert member is not None
        aggregator = member.aggregator.enter_scope("search for exposed rows")
        counts: _Counts = await own.reduce(_count_subsets, self)
        sizes = np.minimum(counts.modes.row_counts, MIN_PINNED_ROWS)
        deviating = np.column_stack([counts.modes.count_deviating_rows(self.column_count), sizes])
        token_counts = np.minimum(counts.token_counts, MIN_PINNED_ROWS)
        totals, has_tokens = await gather(
            aggregator.add("rows off the mode and in all, up to 5", deviating),
            aggregator.find_any("categorical columns", len(token_counts) > 0),
        )
        tokens = _NO_IDS
        if has_tokens:
            arguments = counts.tokens, token_counts, _TOKEN_BITS, MIN_PINNED_ROWS
            keys, sums, _ = await count_frequent_keys(aggregator, "rows, up to 5", *arguments)
            unsafe = keys[sums < _SAFE_TOTAL]
            if self.min_category_rows >= MIN_PINNED_ROWS and len(unsafe):
                frequent = counts.tokens[counts.token_counts >= self.min_category_rows]
                unsafe = unsafe[await aggregator.find_any("frequent", np.isin(unsafe, frequent))]
            tokens = np.intersect1d(unsafe, counts.tokens[_is_few(token_counts)])
            rare: ArraySum = await own.reduce(_count_rare_categories, self, keys)
            rare_counts = np.minimum(rare.value, MIN_PINNED_ROWS)
            rare_totals = await aggregator.add("rows in rare categories, up to 5", rare_counts)
            if (is_few := _is_few(rare_counts) & (rare_totals < _SAFE_TOTAL)).any():
                rare_tokens = await own.collect(_find_rare_tokens, self, keys, is_few)
                tokens = np.concatenate([tokens, *rare_tokens])
        is_exposed = _is_few(deviating) & (totals < _SAFE_TOTAL)
        if not (has_tokens or np.any((totals > 0) & (totals < _SAFE_TOTAL))):
            return Exposure(_NO_IDS, False)
        ids = _NO_IDS
        if is_exposed.any() or len(tokens):
            replies = await own.collect(_find_rows, self, counts.modes, is_exposed, tokens)
            ids = np.concatenate(replies)
        is_found = await aggregator.find_any("exposed rows", len(ids) > 0)
        return Exposure(ids, bool(is_found))

    @property
    def group_count(self) -> int:
        return 1 if self.keys is None else len(self.keys) + 1

    def assign_groups(self, rows: Rows) -> Ints:
        if self.segmenter is None or self.keys is None:
            return np.zeros(len(rows), np.int64)
        own_keys, codes = self.segmenter.segments(get_context(rows))
        matched, indexes = locate(own_keys, self.keys)
        groups = np.full(len(own_keys), len(self.keys))
        groups[matched] = indexes
        return groups[codes]

    def iterate_tokens(self, rows: Rows, groups: Ints) -> Iterator[Ints]:
        for column in rows.categorical if self.has_categories else ():
            salts = pd.util.hash_array(groups * rows.values.shape[1] + column).view(np.int64)
            yield hash_column(rows.values[:, column], salts) % (1 << _TOKEN_BITS)


def _is_few(counts: Ints) -> Bools:
    return (counts > 0) & (counts < MIN_PINNED_ROWS)


def _count_subsets(rows: Rows, subsets: _Subsets) -> _Counts:
    groups, values = subsets.assign_groups(rows), rows.values
    sizes = np.bincount(groups, minlength=subsets.group_count)
    if len(sizes) > 1:
        values = values[np.argsort(groups, kind="stable")]
        values.flags.writeable = False  # The type that the kernel is already compiled for.
    stops = np.cumsum(sizes)
    runs = np.column_stack([np.arange(len(sizes)), stops - sizes, stops])
    modes = ModeCounts(sizes, _NO_IDS, _NO_IDS)
    if subsets.column_count:
        modes = ModeCounts.from_runs(values, runs, len(sizes))
    tokens = np.concatenate([_NO_IDS, *subsets.iterate_tokens(rows, groups)])
    return _Counts(modes, *np.unique(tokens, return_counts=True))


def _count_rare_categories(rows: Rows, subsets: _Subsets, frequent_tokens: Ints) -> ArraySum:
    """(groups, categorical columns): the rows whose token is not among `frequent_tokens`."""
    groups = subsets.assign_groups(rows)
    counts = [
        np.bincount(groups[~np.isin(tokens, frequent_tokens)], minlength=subsets.group_count)
        for tokens in subsets.iterate_tokens(rows, groups)
    ]
    return ArraySum(np.column_stack(counts))


def _find_rare_tokens(
    rows: Rows, subsets: _Subsets, frequent_tokens: Ints, is_exposed: Bools
) -> Ints:
    """`is_exposed` has the shape of `_count_rare_categories`."""
    groups = subsets.assign_groups(rows)
    tokens = np.column_stack(list(subsets.iterate_tokens(rows, groups)))
    return np.setdiff1d(tokens[is_exposed[groups]], frequent_tokens)


def _find_rows(
    rows: Rows, subsets: _Subsets, modes: ModeCounts, is_exposed: Bools, tokens: Ints
) -> Ints:
    """The last column of `is_exposed`, which is by group and column, stands for a whole group."""
    groups = subsets.assign_groups(rows)
    is_found = is_exposed[groups, -1]
    for column in np.flatnonzero(is_exposed[:, :-1].any(axis=0)).tolist():
        is_mode = modes.match_modes(groups, column, rows.values[:, column])
        is_found |= is_exposed[groups, column] & ~is_mode
    for own_tokens in subsets.iterate_tokens(rows, groups):
        is_found |= np.isin(own_tokens, tokens)
    return rows.ids[is_found]


def _mark_empty_cells(rows: Rows) -> Rows:
    """An imputer sums over the rows that have each column, and over the complete rows."""
    is_empty = np.isnan(rows.values)
    marks = np.column_stack([is_empty, is_empty.any(axis=1)]).astype(float)
    return Rows(marks, rows.ids, clean=True, context=rows.context)


def _count_gaps(rows: Rows) -> ArraySum:
    finite = rows.drop_infinite()
    return ArraySum.from_values(len(finite), finite.mask_incomplete().sum())


def _drop_rows(rows: Rows, ids: Ints) -> Rows:
    return rows.take(~np.isin(rows.ids, ids))
