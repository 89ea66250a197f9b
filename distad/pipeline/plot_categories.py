"""The commonest categories of a few columns, from counts of a sample at each site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.io.columns import FeatureTypes
from distad.io.rows import Rows
from distad.io.table import Table
from distad.io.text import without_missing
from distad.pipeline.plot_shapes import MIN_ROWS, MIN_ROWS_TO_DRAW_PER_SITE, choose_quota
from distad.pipeline.site_samples import SiteSamples, count_site_rows
from distad.sites import gather
from distad.sites.dataset import Dataset
from distad.summaries.categories import Categories

MAX_CATEGORY_COLUMNS = 6
_MAX_CATEGORIES = 8


@dataclass(frozen=True)
class CategoryFractions:
    """The fraction of rows in each of a column's commonest categories, and last in all others.

    `names` and `flagged`, the fractions of the listed rows, are None unless the column is kept.
    A site's fraction is NaN where it has too few rows to draw.
    """

    column: str
    names: list[str] | None
    pooled: Floats
    flagged: Floats | None
    sites: dict[str, Floats]


async def gather_categories(
    dataset: Dataset,
    columns: Sequence[int],
    sites: Sequence[str],
    listed_ids: Ints,
    kept: Sequence[str],
    seed: int,
) -> list[CategoryFractions]:
    """For the categorical features at `columns`: of all rows, and of each of `sites`."""
    row_counts = count_site_rows(dataset.rows, MIN_ROWS)
    if not (row_counts and columns):
        return []
    samples = SiteSamples.from_rows(
        dataset.rows, row_counts, choose_quota(len(row_counts)), columns, seed
    )
    replies = await samples.values.reduce_by_site(_count_sample)
    min_row_count = 1 if dataset.shows_values else MIN_ROWS
    if any(dataset.rows.session.runner.refuses_rows(p.task.host) for p in dataset.rows.partitions):
        kept = ()  # A category's name is a cell.
    drawn = [name for name in sites if row_counts.get(name, 0) >= MIN_ROWS_TO_DRAW_PER_SITE]

    async def describe_column(position: int, index: int) -> CategoryFractions | None:
        by_site = {name: reply[position] for name, reply in replies.items()}
        if any(categories.dropped for categories in by_site.values()):
            return None
        counts = pd.concat({n: pd.Series(c.tally.wide, c.keys) for n, c in by_site.items()})
        weighted = counts.mul(pd.Series(samples.weights), level=0).groupby(level=1).sum()
        is_shown = counts.groupby(level=1).sum() >= min_row_count
        keys = weighted[is_shown].nlargest(_MAX_CATEGORIES).index.to_numpy()
        if not len(keys):
            return None
        site_fractions = {
            name: _compute_fractions(counts[name], keys, min_row_count)
            for name in drawn * (len(dataset.rows.names) > 1)
        }
        pooled, name = _compute_fractions(weighted, keys), dataset.features[index]
        result = CategoryFractions(name, None, pooled, None, site_fractions)
        if name not in kept:
            return result
        types = replace(dataset.types, categorical=(0,), dates=())
        requests = [dataset.tables.reduce(_CategoryNames.from_table, name, keys, types)]
        if len(listed_ids):
            listed = dataset.rows.pick(Rows.select, np.sort(listed_ids))
            requests.append(listed.reduce(_count_listed, index))
        names, *listed_counts = await gather(*requests)
        result = replace(result, names=[names.by_hash[key] for key in keys.tolist()])
        if listed_counts:
            own = listed_counts[0].get_counts(keys)
            flagged = np.append(own, len(listed_ids) - own.sum()) / len(listed_ids)
            result = replace(result, flagged=flagged)
        return result

    found = await gather(*(describe_column(*pair) for pair in enumerate(columns)))
    return [fractions for fractions in found if fractions]


def _compute_fractions(counts: pd.Series, keys: Ints, min_count: int = 0) -> Floats:
    """Of each of `keys`, and then of all others. A positive count below `min_count` gives NaN."""
    selected = counts.reindex(keys, fill_value=0).to_numpy(float)
    selected = np.append(selected, counts.drop(keys, errors="ignore").sum())
    return np.where((selected > 0) & (selected < min_count), np.nan, selected) / counts.sum()


def _count_sample(sample: Floats) -> tuple[Categories, ...]:
    return Categories.from_columns(Rows.from_values(sample, 0, tuple(range(sample.shape[1]))))


def _count_listed(rows: Rows, column: int) -> Categories:
    return Categories.from_columns(replace(rows, categorical=(column,)))[0]


@dataclass(frozen=True)
class _CategoryNames:
    by_hash: dict[int, str]

    @classmethod
    def from_table(cls, table: Table, name: str, hashes: Ints, types: FeatureTypes) -> Self:
        """The text of those `hashes` that occur in the column `name`. An empty cell's is ""."""
        cells = table.read_matrix([name], types)[:, 0] if len(table) else np.zeros(0)
        firsts = {
            key: int(np.argmax(match)) for key in hashes.tolist() if (match := cells == key).any()
        }
        indices = np.array(list(firsts.values()), np.int64)
        names = without_missing(table.text(name).take(indices)).fill_null("").to_pylist()
        return cls(dict(zip(firsts, names, strict=True)))

    def merge(self, other: Self) -> _CategoryNames:
        return _CategoryNames(other.by_hash | self.by_hash)
