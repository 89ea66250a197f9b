"""Bounded samples of each site's rows, which stay at the site and are summarised there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.backends.tasks import get_given_value
from distad.io.rows import MAX_VALUE, Rows
from distad.sites import Sites


def choose_sample_size(row_count: int, quota: int) -> int:
    """All rows, or at most half of them.

    The summary of a sample that omitted a few rows would reveal them, by its difference from the
    summary of all rows.
    """
    return row_count if row_count < 2 * quota else quota


def count_site_rows(rows: Sites, min_row_count: int = 0) -> dict[str, int]:
    """The row count of each site that has at least `min_row_count` rows."""
    row_counts = {name: site.n_rows for name, site in rows.group_by_site().items()}
    return {name: count for name, count in row_counts.items() if count >= min_row_count}


@dataclass(frozen=True)
class SiteSamples:
    """`values` are partitions of (rows, columns) arrays, with NaN for empty and infinite cells.

    `weights` has, by site, the number of rows that one sampled row represents.
    """

    values: Sites
    weights: dict[str, float]
    row_count: int

    @classmethod
    def from_rows(
        cls, rows: Sites, row_counts: dict[str, int], quota: int, columns: Sequence[int], seed: int
    ) -> Self:
        """About `quota` rows of `columns`, at each site in `row_counts`."""
        sizes = {name: choose_sample_size(count, quota) for name, count in row_counts.items()}
        weights = {name: row_counts[name] / size for name, size in sizes.items()}
        rows = rows.filter_partitions(part.site in sizes for part in rows.partitions)
        fractions = [1 / weights[part.site] for part in rows.partitions]
        values = rows.address(_draw_sample, fractions, np.array(columns, np.int32), seed)
        return cls(values.map(get_given_value), weights, sum(sizes.values()))


def _draw_sample(rows: Rows, fraction: float, columns: Ints, seed: int) -> Floats:
    rng = np.random.default_rng([seed, *rows.ids[:1]])
    indices = np.sort(rng.choice(len(rows), math.ceil(fraction * len(rows)), replace=False))
    sample = rows.values[np.ix_(indices, columns)]
    return np.where(np.abs(sample) > MAX_VALUE, np.nan, sample)
