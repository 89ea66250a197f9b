"""The shape of each site's rows: coarse counts of a sample, on bins that all sites share.

Three rounds: the columns' scales; histograms and a covariance; counts in the plane of the first
two principal components. No minimum, maximum or quantile of the cells is sent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.io.rows import MAX_VALUE, Rows
from distad.pipeline.site_samples import SiteSamples, count_site_rows
from distad.sites.dataset import Dataset
from distad.sites.driver import merge
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.counts import ArraySum
from distad.summaries.modes import ModeCounts

MAX_COLUMNS = 16
# With several sites, no statistic is sent and no bin is drawn for fewer rows than this.
MIN_ROWS = MIN_PINNED_ROWS
_MAX_BINS, _WIDEST_GRID = 48, 36
_HISTOGRAMS = 6
MIN_ROWS_TO_DRAW_PER_SITE = 20
_SAMPLE, _MIN_PER_SITE, _MAX_PER_SITE = 100_000, 500, 20_000
_TRIMMED_SHARE = 0.01
# The standard deviations that the bins cover, and that the grid covers round each site shown.
_REACH, _SITE_REACH = 4.0, 2.5
_ROUND_STEPS = np.array([1, 1.5, 2, 2.5, 4, 5, 8, 10])


@dataclass(frozen=True)
class _Spread:
    """Each column's count, mean and variance, which a few wild cells do not move."""

    count: Floats
    mean: Floats
    variance: Floats

    @classmethod
    def from_sample(cls, sample: Floats) -> Self:
        spread = np.zeros((3, sample.shape[1]))
        for column, line in enumerate(np.sort(sample.T)):
            line = line[~np.isnan(line)]
            if len(line) >= MIN_ROWS:
                cut = math.ceil(_TRIMMED_SHARE * len(line))
                # A column that is nearly always one value has only its rare cells to show.
                rest = line[cut:-cut] if line[cut] < line[-cut - 1] else line
                spread[:, column] = len(line), rest.mean(), (rest - rest[0]).var()
        return cls(*spread)

    def merge(self, other: Self) -> _Spread:
        count = self.count + other.count
        share, gap = other.count / np.maximum(count, 1), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return _Spread(count, self.mean + share * gap, variance)


@dataclass(frozen=True)
class Scales:
    """Each column's centre and spread, and its `bins` of width `step` from `start`."""

    centre: Floats
    spread: Floats
    start: Floats
    step: Floats
    bins: int

    def standardise(self, values: Floats) -> Floats:
        """Empty cells go to the centre, and infinite ones make the row NaN."""
        standard = np.clip(values - self.centre, -MAX_VALUE, MAX_VALUE) / self.spread
        return np.where(np.abs(values) > MAX_VALUE, np.nan, np.nan_to_num(standard))

    def clip_values(self, values: Floats) -> Floats:
        return np.clip(values, self.start, self.start + self.bins * self.step)


@dataclass(frozen=True)
class Plane:
    """Two principal `axes` as columns, their `shares` of the variance, and a square grid."""

    axes: Floats
    shares: Floats
    start: Floats
    step: Floats
    cells: int

    def place(self, standard: Floats) -> Floats:
        return standard @ self.axes


@dataclass(frozen=True)
class Ellipse:
    centre: Floats
    covariance: Floats


@dataclass(frozen=True)
class Shape:
    """One site, or all. `shares` has a line of bins for each of the first few columns.

    `shown` is `shares` with zero in the bins that hold too few rows to draw.
    """

    shares: Floats
    shown: Floats
    ellipse: Ellipse | None


@dataclass(frozen=True)
class Shapes:
    """`density` is the estimated count of rows in each cell of the plane's grid, by x and y."""

    columns: tuple[str, ...]
    scales: Scales
    pooled: Shape
    sites: dict[str, Shape]
    plane: Plane | None
    density: Floats | None
    sampled: int


def choose_quota(site_count: int) -> int:
    """The rows to sample at each site. Twice as many must fit the uint16 counts."""
    return int(np.clip(_SAMPLE // site_count, _MIN_PER_SITE, _MAX_PER_SITE))


async def gather_shapes(
    dataset: Dataset, columns: Sequence[int], requested: Sequence[str], seed: int
) -> Shapes | None:
    """Of all sites together and of the `requested` ones; None if no column has a shape to show."""
    sizes = count_site_rows(dataset.rows, MIN_ROWS)
    if not (sizes and columns):
        return None
    samples = SiteSamples.from_rows(dataset.rows, sizes, choose_quota(len(sizes)), columns, seed)
    weights, sampled = samples.weights, samples.row_count
    is_alone = len(dataset.rows.names) == 1
    named = [n for n in requested if not is_alone and sizes.get(n, 0) >= MIN_ROWS_TO_DRAW_PER_SITE]
    min_row_count = 1 if dataset.shows_values else MIN_ROWS

    def pool(counts: dict[str, np.ndarray]) -> tuple[Floats, Floats]:
        """Scaled up to all rows: whole, and without the bins that hold too few of the sample."""
        whole = np.sum([weights[name] * own for name, own in counts.items()], axis=0, dtype=float)
        return whole, whole * (np.sum(list(counts.values()), axis=0) >= min_row_count)

    spreads = await samples.values.reduce_by_site(_Spread.from_sample)
    total = merge([_Spread(weights[n] * s.count, s.mean, s.variance) for n, s in spreads.items()])
    varying = np.flatnonzero(np.sqrt(total.variance) > 1e-13 * np.abs(total.mean) + 1e-140)
    if not len(varying):
        return None
    scales = _choose_scales([total, *(spreads[name] for name in named)], varying, sampled)

    is_pinned = bool(dataset.rows.session.runner.pinned_sites)
    replies = await samples.values.reduce_by_site(_summarise_sample, varying, scales, is_pinned)
    products = {name: reply[1].value.astype(float) for name, reply in replies.items()}
    ellipses = {name: _fit_ellipse(products[name]) for name in named}
    overall = _fit_ellipse(pool(products)[0])
    plane = _fit_plane(overall, ellipses, sampled) if overall and len(varying) > 1 else None
    density = None
    if plane:
        grids = await samples.values.reduce_by_site(_count_grid_cells, varying, scales, plane)
        density = pool({name: grid.value for name, grid in grids.items()})[1]

    def shape(names: Sequence[str], ellipse: Ellipse | None) -> Shape:
        whole, shown = pool({name: replies[name][0].value for name in names})
        count = whole.sum(axis=1, keepdims=True).clip(1)
        return Shape(whole / count, shown / count, _project_ellipse(plane, ellipse))

    return Shapes(
        tuple(dataset.features[columns[index]] for index in varying.tolist()),
        scales,
        shape(list(sizes), overall),
        {name: shape([name], ellipses[name]) for name in named},
        plane,
        density,
        sampled,
    )


def _choose_scales(spreads: list[_Spread], varying: Ints, sampled: int) -> Scales:
    """Bins with round edges that cover each of `spreads`, of which the first is the total."""
    means = np.array([np.where(s.count > 0, s.mean, spreads[0].mean) for s in spreads])[:, varying]
    deviations = np.sqrt([spread.variance for spread in spreads])[:, varying]
    low, high = _compute_span(means, _REACH * deviations)
    bins = int(np.clip(sampled // 8, 12, _MAX_BINS))
    min_step = (high - low) / (bins - 1)
    decade = 10 ** np.floor(np.log10(min_step))
    step = decade * _ROUND_STEPS[np.searchsorted(_ROUND_STEPS[:-1], min_step / decade)]
    start = np.round((low + high) / 2 / step - bins / 2) * step
    return Scales(means[0], deviations[0], start, step, bins)


def _compute_span(centres: Floats, reaches: Floats) -> tuple[Floats, Floats]:
    return (centres - reaches).min(axis=0), (centres + reaches).max(axis=0)


def _fit_ellipse(products: Floats) -> Ellipse | None:
    """From sums of products of the standardised columns, after a column of ones."""
    if not products[0, 0]:
        return None
    means = products / products[0, 0]
    return Ellipse(means[0, 1:], means[1:, 1:] - np.outer(means[0, 1:], means[0, 1:]))


def _fit_plane(overall: Ellipse, sites: dict[str, Ellipse | None], sampled: int) -> Plane | None:
    """Each site shown weighs as much as the whole, so that a small one's difference is in view."""
    ellipses = [overall, *filter(None, sites.values())]
    gaps = [ellipse.centre - overall.centre for ellipse in ellipses]
    mixed = sum(e.covariance + np.outer(gap, gap) for e, gap in zip(ellipses, gaps, strict=True))
    variances, axes = np.linalg.eigh(mixed)
    if variances[-1] < 1e-6:
        return None
    axes = axes[:, :-3:-1]
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    centres = np.array([ellipse.centre @ axes for ellipse in ellipses])
    spreads = np.sqrt([np.diag(axes.T @ e.covariance @ axes).clip(1e-4) for e in ellipses])
    spreads[0] *= _REACH / _SITE_REACH
    low, high = _compute_span(centres, _SITE_REACH * spreads)
    cells = int(np.clip(np.sqrt(sampled / 2), 6, _WIDEST_GRID))
    shares = variances[:-3:-1].clip(0) / variances.sum()
    return Plane(axes, shares, low, (high - low) / cells, cells)


def _project_ellipse(plane: Plane | None, ellipse: Ellipse | None) -> Ellipse | None:
    """Blurred by a cell of the grid, so that a site of identical rows is not drawn as a point."""
    if plane is None or ellipse is None:
        return None
    covariance = plane.axes.T @ ellipse.covariance @ plane.axes + np.diag(plane.step**2 / 12)
    return Ellipse(plane.place(ellipse.centre), covariance)


def _select_usable(sample: Floats, varying: Ints) -> Floats:
    """Without the columns that have too few cells here, and the rows that are then empty."""
    values = sample[:, varying]
    values[:, np.sum(~np.isnan(values), axis=0) < MIN_ROWS] = np.nan
    return values[~np.isnan(values).all(axis=1)]


def _summarise_sample(
    sample: Floats, varying: Ints, scales: Scales, hides_sparse_columns: bool
) -> tuple[ArraySum, ArraySum]:
    values = scales.clip_values(_select_usable(sample, varying))
    bins = np.minimum((values - scales.start) / scales.step + 1e-9, scales.bins - 1).T[:_HISTOGRAMS]
    counts = [
        np.bincount(line[~np.isnan(line)].astype(int), minlength=scales.bins) for line in bins
    ]
    standard = np.column_stack([np.ones(len(values)), scales.standardise(values)])
    products = standard.T @ standard
    if hides_sparse_columns and len(standard):
        # The products of a column that varies in only a few rows would be those rows.
        modes = ModeCounts.from_rows(Rows.from_values(standard))
        columns, independent = modes.find_near_constant()[1], np.outer(*products[[0, 0]])
        is_hidden = np.isin(np.arange(len(products)), columns)
        is_replaced = (is_hidden[:, None] | is_hidden) & ~np.eye(len(products), dtype=bool)
        products = np.where(is_replaced, independent / len(standard), products)
    return ArraySum(np.array(counts, np.uint16)), ArraySum(products.astype(np.float32))


def _count_grid_cells(sample: Floats, varying: Ints, scales: Scales, plane: Plane) -> ArraySum:
    cells = (
        plane.place(scales.standardise(_select_usable(sample, varying))) - plane.start
    ) / plane.step
    counts, _ = np.histogramdd(cells, [np.arange(plane.cells + 1)] * 2)
    return ArraySum(counts.astype(np.uint16))
