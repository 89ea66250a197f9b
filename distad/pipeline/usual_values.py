"""What is usual in the columns that explanations show: a range, or a category's frequency."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints, locate
from distad.detectors.reasons import Reasons
from distad.io.columns import match_key
from distad.io.rows import MAX_VALUE, Rows
from distad.io.table import Table
from distad.io.times import parse_local_times
from distad.pipeline.site_samples import choose_sample_size
from distad.preprocessing.missing_codes import mask_missing_codes
from distad.preprocessing.preprocessor import Preprocessor
from distad.sites import Sites, gather
from distad.sites.dataset import Dataset
from distad.summaries.categories import Categories
from distad.summaries.quantiles import Ordered

_SAMPLE_ROWS = 10_000
_MAX_COLUMNS = 128
_TAIL_FRACTION = 0.025
_MIN_VALUES = 10


@dataclass(frozen=True)
class UsualValues:
    """All are by feature index.

    `ranges` hold the middle 95% of the unlisted rows, as numbers or timestamps. `frequencies` have
    the fraction of all rows that are in each listed row's category, indexed by row identity.
    `durations` are for dates that the model measures from an earlier column: its name, and the
    seconds since it in each listed row. Their ranges are in seconds too.
    """

    ranges: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    frequencies: dict[int, pd.Series] = field(default_factory=dict)
    durations: dict[int, tuple[str, pd.Series]] = field(default_factory=dict)

    @classmethod
    async def from_listed(
        cls,
        dataset: Dataset,
        reasons: Reasons,
        kept: Sequence[str],
        preprocessor: Preprocessor | None,
    ) -> Self:
        """For the `kept` columns that `reasons` name. Those that they name first take priority.

        With a context there are none, since what is usual then depends on the row's segment.
        Nor are there in a federation, where only this site's rows are at hand.
        """
        named, kept_names = pd.unique(reasons.columns[reasons.kinds > 0]).tolist(), set(kept)
        columns = [index for index in named if dataset.features[index] in kept_names][:_MAX_COLUMNS]
        if dataset.context or dataset.federation or not columns:
            return cls()
        rows, ids = dataset.rows, np.sort(reasons.ids)
        sample = rows.sample_in_place(choose_sample_size(rows.n_rows, _SAMPLE_ROWS))
        categorical = [index for index in columns if index in dataset.categorical]
        ordered = [index for index in columns if index not in dataset.categorical]
        starts: dict[int, int] = {}
        if preprocessor is not None:
            sample = sample.view(_prepare_numbers, preprocessor)
            starts = {end: start for start, end in pairwise(dataset.dates) if end in ordered}
        shown = {end: start for end, start in starts.items() if dataset.features[start] in kept}
        ordered = [index for index in ordered if index in shown or index not in starts]
        ranges, frequencies, durations = await gather(
            _compute_ranges(dataset, sample, ids, ordered, set(dataset.dates) - set(starts)),
            _compute_frequencies(rows, sample, ids, categorical),
            _fetch_durations(dataset, ids, shown),
        )
        return cls(ranges, frequencies, durations)


async def _compute_ranges(
    dataset: Dataset, sample: Sites, listed_ids: Ints, columns: list[int], date_columns: set[int]
) -> dict[int, tuple[Any, Any]]:
    if not columns:
        return {}
    dates = sorted(date_columns.intersection(columns))
    if dates:
        times = dataset.derive(_read_local_times, [dataset.features[index] for index in dates])
        sample = sample.zip(dataset.rows, times).view(_insert_times, dates)
    own_ids = [
        listed_ids[slice(*listed_ids.searchsorted([part.ids.start, part.ids.stop]))]
        for part in sample.partitions
    ]
    unlisted = sample.address(_drop_rows, own_ids, columns).gathered(_mask_infinite)
    ordered = await Ordered.from_incomplete(unlisted)
    counts = ordered.column_counts
    if counts.max() < _MIN_VALUES:
        return {}
    tails = (_TAIL_FRACTION * counts).astype(np.int64)
    bounds = await ordered.at(np.array([tails, np.maximum(counts - 1 - tails, 0)]))
    ranges = {}
    for index, count, pair in zip(columns, counts, bounds.T.tolist(), strict=True):
        if count < _MIN_VALUES:
            continue
        if index in dates:
            pair = [pd.Timestamp(int(bound), unit="us") for bound in pair]
        elif offset := dataset.offsets.get(match_key(dataset.features[index])):
            pair = [offset + round(bound) for bound in pair]
        ranges[index] = tuple(pair)
    return ranges


async def _compute_frequencies(
    rows: Sites, sample: Sites, listed_ids: Ints, columns: list[int]
) -> dict[int, pd.Series]:
    if not columns:
        return {}
    categories = await sample.reduce(_count_categories, columns)
    replies = await rows.pick(Rows.select, listed_ids).collect(_look_up_counts, columns, categories)
    fractions = np.hstack(replies) / categories[0].tally.wide.sum()
    return {
        index: pd.Series(values, listed_ids)
        for index, values in zip(columns, fractions, strict=True)
    }


async def _fetch_durations(
    dataset: Dataset, listed_ids: Ints, starts: dict[int, int]
) -> dict[int, tuple[str, pd.Series]]:
    if not starts:
        return {}
    listed = dataset.rows.pick(Rows.select, listed_ids)
    seconds = np.vstack(await listed.collect(_subtract_columns, [*starts], [*starts.values()]))
    return {
        end: (dataset.features[start], pd.Series(line, listed_ids))
        for (end, start), line in zip(starts.items(), seconds.T, strict=True)
    }


def _subtract_columns(rows: Rows, ends: list[int], starts: list[int]) -> Floats:
    return rows.values[:, ends] - rows.values[:, starts]


def _prepare_numbers(sample: Rows, preprocessor: Preprocessor) -> Rows:
    """With durations in place of later dates, and empty cells in place of missing-value codes."""
    layout, values = preprocessor.layout, sample.values.copy()
    numbers = layout.select_numbers(sample.values)
    values[:, layout.numeric] = mask_missing_codes(numbers, preprocessor.numbers.missing_codes)
    return replace(sample, values=values, clean=False)


def _read_local_times(table: Table, names: Sequence[str]) -> Floats:
    """(rows, names): microseconds since 1970 by the local clock, which is how cells are shown."""
    blocks = [np.zeros((0, len(names)))]
    for chunk in filter(len, table.chunks):
        parsed = (parse_local_times(*chunk.read_time_column(name)) for name in names)
        blocks.append(np.column_stack([times.values + offsets for times, offsets in parsed]))
    return np.concatenate(blocks)


def _insert_times(sample: Rows, rows: Rows, times: Floats, columns: list[int]) -> Rows:
    values = sample.values.copy()
    values[:, columns] = times[locate(sample.ids, rows.ids)[1]]
    return replace(sample, values=values, clean=False)


def _drop_rows(sample: Rows, ids: Ints, columns: list[int]) -> Rows:
    indices = np.delete(np.arange(len(sample)), locate(ids, sample.ids)[1])
    return Rows(sample.values[np.ix_(indices, columns)], sample.ids[indices], clean=False)


def _mask_infinite(rows: Rows) -> Rows:
    return replace(rows, values=np.where(np.abs(rows.values) > MAX_VALUE, np.nan, rows.values))


def _count_categories(sample: Rows, columns: list[int]) -> tuple[Categories, ...]:
    return Categories.from_columns(replace(sample, categorical=tuple(columns)))


def _look_up_counts(rows: Rows, columns: list[int], categories: Sequence[Categories]) -> Ints:
    pairs = zip(columns, categories, strict=True)
    return np.array([counts.get_counts(rows.values[:, index]) for index, counts in pairs])
