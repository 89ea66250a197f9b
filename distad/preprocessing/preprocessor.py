"""Rows of numbers, dates and categories as points: transformed numbers, then one-hot categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.io.rows import Rows
from distad.preprocessing.levels import Levels, count_leading_levels
from distad.preprocessing.numbers import FLAG, NumberTransform
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_indexes, require_shape, require_valid
from distad.sites import Sites, gather
from distad.summaries.cells import round_to_grid
from distad.summaries.extremes import MinMax

_MAX_INDICATORS = 256
MIN_INDICATOR_FRACTION = 0.002
# The range that indicators count as, beside the 6 or so deviations of a Gaussian column.
_INDICATOR_RANGE = 4.0
# The fit rounds to this many steps per deviation, so that no sum holds a cell's exact value.
_GRID_STEPS = 16
_ROLE_NAMES = ("amount", "count", "flag")


@with_schema("ColumnLayout", "numeric categorical dates")
@dataclass(frozen=True)
class ColumnLayout:
    """The indices of the features of each type. `numeric` includes `dates`."""

    numeric: Ints
    categorical: Ints
    dates: Ints

    @classmethod
    def from_indices(cls, width: int, categorical: tuple[int, ...], dates: tuple[int, ...]) -> Self:
        numeric = np.setdiff1d(np.arange(width), categorical).astype(np.int64)
        return cls(numeric, np.array(categorical, np.int64), np.array(dates, np.int64))

    @property
    def width(self) -> int:
        return len(self.numeric) + len(self.categorical)

    def select_numbers(self, values: Floats) -> Floats:
        """The numeric columns. Each date after the first is the time since the previous one."""
        if not len(self.categorical) and len(self.dates) < 2:
            return values
        numbers = values.T[self.numeric].T
        durations = np.diff(values[:, self.dates], axis=1)
        numbers[:, np.searchsorted(self.numeric, self.dates[1:])] = durations
        numbers.flags.writeable = False  # The type that the kernels are already compiled for.
        return numbers


@dataclass(frozen=True)
class Encoded:
    """`points` are column-major, with NaN for empty cells. `codes` are those of `Levels`."""

    points: Floats
    codes: Ints


@with_schema("Preprocessor", "layout numbers levels indicator_counts indicator_fractions")
@dataclass(frozen=True)
class Preprocessor:
    """The `indicator_counts[j]` most frequent levels of column j have an indicator each.

    `indicator_fractions` are their fractions of the rows.
    """

    layout: ColumnLayout
    numbers: NumberTransform
    levels: tuple[Levels, ...]
    indicator_counts: Ints
    indicator_fractions: Floats

    @classmethod
    async def fit(cls, rows: Sites, sample: Sites, layout: ColumnLayout, row_count: int) -> Self:
        """Categories are counted in all `row_count` rows, and numbers measured in the `sample`."""
        is_date = np.isin(layout.numeric, layout.dates[:1])
        is_duration = np.isin(layout.numeric, layout.dates[1:])
        numbers, levels = await gather(
            NumberTransform.fit(sample.view(_select_numbers, layout), is_date, is_duration),
            Levels.fit(rows, len(layout.categorical)),
        )
        sizes = count_leading_levels(levels, MIN_INDICATOR_FRACTION * row_count, _MAX_INDICATORS)
        counts = [column.counts[:size] for column, size in zip(levels, sizes, strict=True)]
        if not (len(layout.numeric) or sizes.any()):  # The points need at least one column.
            sizes[0], counts = 1, [np.array([max(1, levels[0].counts[:1].sum())])]
        return cls(layout, numbers, levels, sizes, np.concatenate([[], *counts]) / row_count)

    @property
    def number_count(self) -> int:
        return len(self.layout.numeric)

    @property
    def indicator_heights(self) -> Floats:
        """An indicator's squared distance from its mean grows with the surprisal of its level."""
        fractions = np.minimum(self.indicator_fractions, 0.999)
        return np.sqrt(-np.log(fractions) / (1 - fractions)) / 2

    @property
    def means(self) -> Floats:
        indicator_means = self.indicator_fractions * self.indicator_heights
        return np.append(np.zeros(self.number_count), indicator_means)

    @property
    def ranges(self) -> Floats:
        indicator_ranges = np.full(len(self.indicator_fractions), _INDICATOR_RANGE)
        return np.append(self.numbers.ranges, indicator_ranges)

    @property
    def varying_count(self) -> int:
        """The number of columns of the points that vary, or else 1."""
        return max(1, int(np.sum(~self.numbers.is_constant) + np.sum(self.indicator_fractions < 1)))

    @property
    def discrete_fraction(self) -> float:
        """The fraction of the features that are flags or categories."""
        return (np.count_nonzero(self.numbers.roles == FLAG) + len(self.levels)) / self.layout.width

    def list_constant_columns(self, row_count: int) -> Ints:
        is_constant = [column.counts[:1].sum() == row_count for column in self.levels]
        categorical = self.layout.categorical[np.array(is_constant, bool)]
        return np.union1d(self.layout.numeric[self.numbers.is_constant], categorical)

    def encode_categories(self, values: Floats) -> Ints:
        codes = np.empty((len(values), len(self.levels)), np.int64, order="F")
        for line, levels, column in zip(codes.T, self.levels, self.layout.categorical, strict=True):
            line[:] = levels.encode(values[:, column])
        return codes

    def encode_numbers(self, values: Floats) -> Floats:
        return self.numbers.transform(self.layout.select_numbers(values))

    def encode_without_indicators(self, values: Floats) -> Encoded:
        return Encoded(self.encode_numbers(values), self.encode_categories(values))

    def encode(self, values: Floats) -> Encoded:
        points = np.zeros((len(values), len(self.ranges)), order="F")
        self.numbers.transform(self.layout.select_numbers(values), points[:, : self.number_count])
        codes = self.encode_categories(values)
        rows, columns = np.nonzero(codes < self.indicator_counts)
        starts = np.cumsum(self.indicator_counts) - self.indicator_counts
        indicators = starts[columns] + codes[rows, columns]
        points[rows, self.number_count + indicators] = self.indicator_heights[indicators]
        return Encoded(points, codes)

    def sum_by_feature(self, contributions: Floats, encoded: Encoded) -> Floats:
        """From the points' leading columns to the features. An empty cell contributes nothing."""
        width = contributions.shape[1]
        sources = np.repeat(self.layout.categorical, self.indicator_counts)
        sums = np.zeros((len(contributions), self.number_count + len(self.levels)))
        known = np.where(np.isnan(encoded.points[:, :width]), 0, contributions)
        sums[:, self.layout.numeric] = known[:, : self.number_count]
        for source, line in zip(sources, known.T[self.number_count :], strict=False):
            sums[:, source] += np.abs(line)
        return sums

    def describe_roles(self, features: Sequence[str]) -> dict[str, str]:
        """The role of each feature that is a number."""
        pairs = zip(self.layout.numeric.tolist(), self.numbers.roles.tolist(), strict=True)
        return {features[i]: _ROLE_NAMES[role] for i, role in pairs if i not in self.layout.dates}

    def list_notes(self, features: Sequence[str]) -> list[str]:
        dates, codes = [features[i] for i in self.layout.dates], self.numbers.missing_codes
        return [
            *(
                f"{features[column]}: took {code:.10g} for a missing value"
                for column, code in zip(self.layout.numeric, codes, strict=True)
                if not np.isnan(code)
            ),
            *(f"{b}: measured as the time since {a}" for a, b in pairwise(dates)),
        ]

    def validate_state(self, n_features: int) -> None:
        layout = self.layout
        columns = np.append(layout.numeric, layout.categorical)
        require_valid(np.array_equal(np.sort(columns), np.arange(n_features)))
        require_indexes(columns, n_features)
        require_valid(np.isin(layout.dates, layout.numeric).all())
        self.numbers.validate_state(self.number_count)
        require_indexes(self.numbers.roles, len(_ROLE_NAMES))
        require_shape((len(self.levels),), layout.categorical, self.indicator_counts)
        require_indexes(self.indicator_counts, _MAX_INDICATORS + 1)
        require_shape((int(self.indicator_counts.sum()),), self.indicator_fractions)
        for levels in self.levels:
            levels.validate_state()


def encode_rows(rows: Rows, preprocessor: Preprocessor) -> Encoded:
    return preprocessor.encode(rows.values)


def round_points(encoded: Encoded, bounds: MinMax) -> Floats:
    """The points for a fit, with their numbers clipped to `bounds` and rounded."""
    count = len(bounds.least)
    numbers = encoded.points[:, :count].clip(bounds.least, bounds.greatest)
    points = np.vstack([round_to_grid(numbers.T, _GRID_STEPS), encoded.points.T[count:]]).T
    points.flags.writeable = False
    return points


def _select_numbers(rows: Rows, layout: ColumnLayout) -> Floats:
    return layout.select_numbers(rows.values)
