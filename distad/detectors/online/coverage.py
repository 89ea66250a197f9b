"""Selecting the columns that have enough values in a warm-up to share one model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats
from distad.io.columns import match_key

_LEADING_ROWS = 10
# Imputing the rest of a column shrinks its standard deviation by about a tenth at most.
_MIN_COVERAGE = 0.8


@dataclass(frozen=True)
class Coverage:
    """The number of values in each column, among the `row_count` non-empty rows of one site.

    `leading` names the columns that have a value in the first `_LEADING_ROWS` of those rows.
    """

    row_count: int
    value_counts: dict[str, int]
    leading: list[str]

    @classmethod
    def from_values(cls, values: Floats, names: Sequence[str]) -> Self:
        is_present = ~np.isnan(values)
        is_present = is_present[is_present.any(axis=1)]
        counts = dict(zip(names, is_present.sum(axis=0).tolist(), strict=True))
        leading = np.flatnonzero(is_present[:_LEADING_ROWS].any(axis=0)).tolist()
        return cls(len(is_present), counts, [names[index] for index in leading])


def select_columns(coverages: Sequence[Coverage]) -> list[str]:
    """The columns that are `leading` at every site, or that have values in most rows.

    If there is none, it is the column with the most values. With no values, the list is empty.
    """
    coverages = [coverage for coverage in coverages if coverage.row_count]
    spellings: dict[str, str] = {}
    counts, leading_sites = Counter[str](), Counter[str]()
    for coverage in coverages:
        for name, count in coverage.value_counts.items():
            counts[spellings.setdefault(match_key(name), name)] += count
        leading_sites.update(spellings[match_key(name)] for name in coverage.leading)
    min_count = _MIN_COVERAGE * sum(coverage.row_count for coverage in coverages)
    selected = [
        name
        for name, count in counts.items()
        if leading_sites[name] == len(coverages) or count >= min_count
    ]
    return selected or [name for name, _ in counts.most_common(1)]
