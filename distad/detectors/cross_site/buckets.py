"""Each site's mean of each column in each time bucket."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distad.arrays import Floats
from distad.detectors.cross_site.grid import Grid, build_grid
from distad.detectors.cross_site.readings import Readings
from distad.detectors.cross_site.site_queries import query_sites
from distad.errors import require
from distad.io.time_axis import Clock
from distad.sites import Sites
from distad.sites.dataset import Dataset
from distad.summaries.counts import ArraySum

MIN_BUCKETS = 20
_TARGET_BUCKETS = 5_000
_MAX_BUCKETS = 100_000
_MAX_CELLS = 50_000_000


@dataclass(frozen=True)
class Panel:
    """`means` and `counts` have shape (columns, buckets, sites). An empty bucket's mean is NaN."""

    grid: Grid
    sites: tuple[str, ...]
    clocks: list[Clock]
    columns: tuple[str, ...]
    means: Floats
    counts: Floats
    summary: dict[str, Any]


async def build_panel(dataset: Dataset, readings: Sites, every: Any) -> Panel:
    """One table with no site column is wide: each of its columns is a site.

    In a federation, every bucket of the other sites is empty.
    """
    member, columns = dataset.federation, dataset.features or ("the row count",)
    sites = member.names if member else dataset.rows.names
    is_wide = len(sites) == 1 and not dataset.is_regrouped
    require(dataset.time or is_wide, "name the column that lines the sites up with --time")
    require(
        len(columns if is_wide else sites) > 1,
        "correlate needs several sites: several tables, --site-column, or a column for each site",
    )
    max_buckets = min(_MAX_BUCKETS, _MAX_CELLS // (len(sites) * len(columns)))
    target_buckets = min(_TARGET_BUCKETS, max_buckets // 2 + 1)
    grid, clocks = await build_grid(
        readings, dataset.time or "", every, target_buckets, max_buckets, member
    )
    require(
        grid.count >= MIN_BUCKETS,
        f"{grid.count} time bucket(s) are too few to tell what is normal; {MIN_BUCKETS} are "
        "needed, so narrow --every or bring a longer history",
    )
    replies = await query_sites(readings.view(_sum_by_bucket, grid), _compute_means)
    if member:
        empty = np.full_like(replies[0][0], np.nan), np.zeros_like(replies[0][1])
        replies = [replies[0] if site == member.site else empty for site in sites]
    means, counts = (np.stack(part, axis=2) for part in zip(*replies, strict=True))
    unused_cell_count = dataset.rows.n_rows * len(columns) - int(counts.sum())
    summary = {**grid.summarize_buckets(), "unused_cells": unused_cell_count}
    if not dataset.features:
        means, counts = _extract_row_counts(counts)
    if is_wide:
        summary["sites"] = dict.fromkeys(columns, dataset.rows.n_rows)
        means, counts = means.T, counts.T
        sites, clocks, columns = columns, clocks * len(columns), ("the value",)
    return Panel(grid, sites, clocks, columns, means, counts.astype(float), summary)


def _sum_by_bucket(readings: Readings, grid: Grid) -> ArraySum:
    timed = readings[~np.isnan(readings.times)]
    buckets = grid.assign_buckets(timed.times)
    values = timed.values if timed.values.shape[1] else np.ones((len(buckets), 1))
    parts = np.nan_to_num(values), ~np.isnan(values)
    sums = [[np.bincount(buckets, column, grid.count) for column in part.T] for part in parts]
    return ArraySum(np.array(sums, float))


def _compute_means(totals: ArraySum) -> tuple[Floats, np.ndarray]:
    sums, counts = totals.value
    means = sums / np.where(counts, counts, np.nan)
    return means, counts.astype(np.min_scalar_type(int(counts.max())))


def _extract_row_counts(counts: np.ndarray) -> tuple[Floats, np.ndarray]:
    """Row counts and their validity mask. A site's first and last buckets may be partial: NaN."""
    cumulative = np.cumsum(counts, axis=1)
    is_complete = (cumulative > counts) & (cumulative < cumulative[:, -1:])
    return np.where(is_complete, counts, np.nan), is_complete
