"""Finds the directions in which fewer than five rows carry nearly all of a covariance's variance.

If one row z carries the fraction f of the variance along w, `scatter @ w` is proportional to z,
with an error of about sqrt((1 - f) / f) standard deviations in each column. For two to four rows it
is their weighted mean. The largest f of a set of rows, over all w, is the largest eigenvalue of
their block of the hat matrix. For one row that is its leverage.

Each site searches its own rows, and replies with column indexes and variance fractions only.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import special

from distad.aggregation.aggregator import Aggregator
from distad.arrays import Floats, Ints
from distad.detectors.ellipsoid import Ellipsoid
from distad.io.rows import Rows
from distad.kernels.parallel import split_range
from distad.sites import Sites, gather
from distad.sites.driver import merge
from distad.summaries.basis import Basis
from distad.summaries.modes import MAX_DEVIATING_ROWS
from distad.summaries.moments import Moments
from distad.summaries.standardiser import Standardiser

# The values of one covariance's rows in one partition, and their weights if those are not all 1.
type WeightedRows = tuple[Floats, Floats | None]

# At this fraction of the variance, the error of a reconstruction is 0.1 standard deviations.
MIN_FRACTION = 0.99
# For approximate directions: those truncated to a few columns, or estimated at separate sites.
_MIN_APPROXIMATE_FRACTION = 0.9
# The probability that Gaussian rows reach the required fraction by chance.
_FALSE_POSITIVE_RATE = 1e-6
# Relative to the largest eigenvalue. Smaller ones are mostly rounding error.
_MIN_EIGENVALUE = 1e-13
# A set of rows that reaches `MIN_FRACTION` includes one of at least this leverage.
_MIN_SEED_LEVERAGE = MIN_FRACTION / MAX_DEVIATING_ROWS
_MIN_MEMBER_LEVERAGE = (1 - MIN_FRACTION) / MAX_DEVIATING_ROWS
_MIN_CANDIDATES, _MAX_CANDIDATES = 256, 4096
_BLOCK_ROWS = 8192
# With fewer rows, the search costs less than a round of screening.
_MIN_SCREENED_ROWS = 20_000
_BLOCK_COUNT = MAX_DEVIATING_ROWS + 1
# The fraction of the variance that a block is sized for, with a margin for non-Gaussian rows.
_BLOCK_FRACTION = 1.25 * (1 - MIN_FRACTION)


@dataclass(frozen=True)
class Covariance:
    """`factor.T @ factor` is the covariance of `count` rows, after `standardise`.

    The rows of `factor` are orthogonal. With `is_truncated`, they are only the leading axes.
    """

    count: float
    standardise: Standardiser
    factor: Floats
    is_truncated: bool = False

    @classmethod
    def from_moments(cls, moments: Moments) -> Self:
        return cls.from_matrix(moments.count, moments.build_standardiser(), moments.correlation)

    @classmethod
    def from_basis(cls, basis: Basis, moments: Moments) -> Self:
        factor = basis.factor / np.sqrt(moments.count)
        variances = np.vecdot(factor, factor)
        factor = factor[variances > _MIN_EIGENVALUE * variances.max()]
        return cls(moments.count, moments.build_standardiser(), factor, is_truncated=True)

    @classmethod
    def from_matrix(cls, count: float, standardise: Standardiser, matrix: Floats) -> Self:
        """`standardise` must subtract the mean of the rows whose covariance is `matrix`."""
        return cls(count, standardise, _factorise_covariance(matrix))


async def find_exposed_columns(groups: Sites, covariances: Sequence[Covariance]) -> list[Ints]:
    """For each covariance, the columns to withhold so that no such direction remains.

    This takes one round, or two if a site's screening fails. Each partition of `groups` is a
    sequence with the `WeightedRows` of each covariance.
    """
    arguments = tuple(covariances), len(groups.names) > 1
    sites = groups.select_own_partitions().group_by_site().values()
    replies = await gather(*(_audit_site(site, *arguments) for site in sites))
    if member := groups.session.federation:
        pairs = zip(replies[0], covariances, strict=True)
        return await gather(*(_combine_in_federation(member.aggregator, *pair) for pair in pairs))
    return [_combine_sites(findings) for findings in zip(*replies, strict=True)]


def list_all_rows(rows: Rows) -> list[WeightedRows]:
    return [(rows.values, None)]


@dataclass(frozen=True)
class _Candidates:
    """The standardised rows of highest leverage, which never leave their site.

    `products` sums the weighted products of (1, row) over all rows, if there are other sites.
    """

    payload_kind: ClassVar[str] = "rows"

    covariance: Covariance
    values: Floats
    weights: Floats
    leverages: Floats
    products: Floats | None

    def __len__(self) -> int:
        return len(self.values)

    def merge(self, other: Self) -> _Candidates:
        values = np.vstack([self.values, other.values])
        weights = np.append(self.weights, other.weights)
        leverages = np.append(self.leverages, other.leverages)
        products = None
        if self.products is not None and other.products is not None:
            products = self.products + other.products
        kept = _select_highest(leverages, values.shape[1])
        return _Candidates(self.covariance, values[kept], weights[kept], leverages[kept], products)


@dataclass(frozen=True)
class _Direction:
    """`row_count` rows carry nearly all the variance along `vector`."""

    row_count: int
    vector: Floats


@dataclass(frozen=True)
class _SiteFindings:
    """`columns` are exposed by this site's rows alone.

    `fractions[k - 1, column]` is the fraction of all sites' variance in a direction that involves
    `column`, and in which k rows carry nearly all of this site's variance.
    """

    columns: Ints
    fractions: Floats | None = None


async def _audit_site(
    site: Sites, covariances: tuple[Covariance, ...], has_other_sites: bool
) -> tuple[_SiteFindings, ...]:
    if len(covariances) == 1 and await _screen_site(site, covariances[0]):
        return (_SiteFindings(np.zeros(0, np.int64)),)
    return await site.reduce(_select_candidates, covariances, has_other_sites, finish=_search_site)


async def _screen_site(site: Sites, covariance: Covariance) -> bool:
    """Whether a sample proves that the search would find nothing at `site`.

    Any four rows leave one of five disjoint blocks whole. If each block carries over 1% of the
    total sum of squares in every direction, they carry under 99% of that total, or of the site's.
    """
    if covariance.is_truncated or covariance.count < _MIN_SCREENED_ROWS:
        return False
    # The smallest eigenvalue of m whitened Gaussian rows is about (sqrt(m) - sqrt(rank)) ** 2.
    root = np.sqrt(_BLOCK_FRACTION * covariance.count) + np.sqrt(len(covariance.factor))
    stride = int(min(site.n_rows, covariance.count) / root**2)
    if stride < _BLOCK_COUNT or not len(covariance.factor):
        return False
    return await site.reduce(_summarise_blocks, covariance, stride, finish=_check_blocks)


@dataclass(frozen=True)
class _Blocks:
    """The moments of disjoint blocks of rows, which never leave their site."""

    payload_kind: ClassVar[str] = "rows"

    covariance: Covariance
    moments: tuple[Moments, ...]

    def __len__(self) -> int:
        return sum(block.count for block in self.moments)

    def merge(self, other: Self) -> _Blocks:
        return _Blocks(self.covariance, merge([self.moments, other.moments]))


def _summarise_blocks(
    groups: Sequence[WeightedRows], covariance: Covariance, stride: int
) -> _Blocks:
    """Weighted rows give empty blocks, which fail the screening."""
    ((values, weights),) = groups
    values = values if weights is None else values[:0]
    blocks = (np.ascontiguousarray(values[first::stride]) for first in range(_BLOCK_COUNT))
    rows = (Rows(block, np.arange(len(block)), clean=True) for block in blocks)
    return _Blocks(covariance, tuple(Moments.from_rows(block, True) for block in rows))


def _check_blocks(blocks: _Blocks) -> bool:
    """Whitened, the products of (1, row) over all rows are `count` times the identity."""
    standardise, factor = blocks.covariance.standardise, blocks.covariance.factor
    whitening = factor / np.vecdot(factor, factor)[:, None]
    scaled = whitening / standardise.scale
    required = (1 - MIN_FRACTION) * blocks.covariance.count * np.eye(len(factor) + 1)
    for block in blocks.moments:
        mean = np.append(1, whitening @ standardise(block.origin) + scaled @ block.offset)
        products = block.count * np.outer(mean, mean)
        products[1:, 1:] += scaled @ block.scatter @ scaled.T
        try:
            root = np.linalg.cholesky(products - required)
        except np.linalg.LinAlgError:
            return False
        if not np.isfinite(root).all():
            return False
    return True


def _factorise_covariance(covariance: Floats) -> Floats:
    variances, axes = np.linalg.eigh(covariance)
    is_kept = variances > _MIN_EIGENVALUE * max(variances[-1], 0)
    return (axes[:, is_kept] * np.sqrt(variances[is_kept])).T


def _compute_whitening(factor: Floats) -> Floats:
    _, deviations, axes = np.linalg.svd(factor, full_matrices=False)
    is_kept = deviations**2 > _MIN_EIGENVALUE * deviations.max(initial=0) ** 2
    return axes[is_kept] / deviations[is_kept, None]


def _select_highest(leverages: Floats, column_count: int) -> Ints:
    indexes = np.flatnonzero(leverages >= _MIN_MEMBER_LEVERAGE)
    limit = min(_MIN_CANDIDATES + MAX_DEVIATING_ROWS * column_count, _MAX_CANDIDATES)
    return indexes[np.argsort(-leverages[indexes], kind="stable")[:limit]]


def _select_candidates(
    groups: Sequence[WeightedRows], covariances: Sequence[Covariance], has_other_sites: bool
) -> tuple[_Candidates, ...]:
    candidates = []
    for (values, given_weights), covariance in zip(groups, covariances, strict=True):
        weights = np.broadcast_to(1.0 if given_weights is None else given_weights, len(values))
        standardise, factor = covariance.standardise, covariance.factor
        ellipsoid = Ellipsoid(standardise, factor / np.vecdot(factor, factor)[:, None])
        leverages = ellipsoid.compute_distances(values) if len(values) else np.zeros(0)
        leverages += 1
        leverages *= weights
        leverages /= covariance.count
        products = None
        if has_other_sites and not covariance.is_truncated:
            products = _sum_products(values, weights, standardise)
        kept = _select_highest(leverages, values.shape[1])
        standard = standardise(values[kept])
        candidates.append(
            _Candidates(covariance, standard, weights[kept], leverages[kept], products)
        )
    return tuple(candidates)


def _sum_products(values: Floats, weights: Floats, standardise: Standardiser) -> Floats:
    products = np.zeros((values.shape[1] + 1,) * 2)
    for span in split_range(len(values), _BLOCK_ROWS):
        block = np.insert(standardise(values[span]), 0, 1, axis=1) * np.sqrt(weights[span, None])
        products += block.T @ block
    return products


def _search_site(groups: tuple[_Candidates, ...]) -> tuple[_SiteFindings, ...]:
    return tuple(map(_search_candidates, groups))


def _search_candidates(candidates: _Candidates) -> _SiteFindings:
    covariance, values, weights = candidates.covariance, candidates.values, candidates.weights
    directions = []
    if candidates.leverages.max(initial=0) >= _MIN_SEED_LEVERAGE:
        directions = list(_find_directions(covariance, values, weights))
    columns = np.flatnonzero(np.any([direction.vector for direction in directions], axis=0))
    products = candidates.products
    if products is None or not len(values):
        return _SiteFindings(columns)
    count, mean = products[0, 0], products[0, 1:] / products[0, 0]
    local_factor = _factorise_covariance(products[1:, 1:] / count - np.outer(mean, mean))
    local = replace(covariance, count=count, factor=local_factor)
    fractions = np.zeros((MAX_DEVIATING_ROWS, len(mean)))
    for direction in _find_directions(local, values - mean, weights):
        vector = direction.vector
        total = covariance.count * np.sum((covariance.factor @ vector) ** 2)
        if total > 0:
            fraction = vector @ products[1:, 1:] @ vector / total
            fractions[direction.row_count - 1, vector != 0] = np.round(fraction, 2)
    return _SiteFindings(columns, fractions if fractions.any() else None)


def _combine_sites(findings: Sequence[_SiteFindings]) -> Ints:
    """Adds the columns that up to four rows of several sites expose together."""
    columns = [site.columns for site in findings]
    tables = [site.fractions for site in findings if site.fractions is not None]
    if len(tables) > 1:
        # A knapsack: `best[k]` is the largest total fraction of at most k rows.
        best = np.zeros((MAX_DEVIATING_ROWS + 1, tables[0].shape[1]))
        for table in tables:
            previous = best.copy()
            for row_count, fractions in enumerate(table, 1):
                best[row_count:] = np.maximum(best[row_count:], previous[:-row_count] + fractions)
        is_shared = np.count_nonzero(np.any(tables, axis=1), axis=0) > 1
        columns.append(np.flatnonzero(is_shared & (best[-1] >= _MIN_APPROXIMATE_FRACTION)))
    return np.unique(np.concatenate(columns))


async def _combine_in_federation(
    aggregator: Aggregator, own: _SiteFindings, covariance: Covariance
) -> Ints:
    """As `_combine_sites`, from totals. It ignores how many rows a shared direction has in all."""
    columns = np.arange(covariance.factor.shape[1])
    fractions = np.zeros(len(columns)) if own.fractions is None else own.fractions.max(axis=0)
    is_exposed, (totals, site_counts) = await gather(
        aggregator.find_any("columns that a model file withholds", np.isin(columns, own.columns)),
        aggregator.add("variance fractions of few rows", np.array([fractions, fractions > 0])),
    )
    return columns[is_exposed | ((site_counts > 1) & (totals >= _MIN_APPROXIMATE_FRACTION))]


def _find_directions(
    covariance: Covariance, values: Floats, weights: Floats
) -> Iterator[_Direction]:
    """Yields the sparsest directions, removes their columns, and repeats until there are none."""
    scales = np.sqrt(weights / covariance.count)[:, None]
    columns = np.flatnonzero(np.abs(covariance.factor).max(axis=0, initial=0) > 0)
    while len(columns):
        factor, scaled = covariance.factor[:, columns], values[:, columns] * scales
        whitening = _compute_whitening(factor)
        points = np.hstack([scales, scaled @ whitening.T])
        found = []
        for members, axis in _find_dominant_rows(points, covariance.count):
            vector = np.zeros(values.shape[1])
            vector[columns] = _truncate_vector(
                axis[1:] @ whitening, factor, scaled[members], scales[members, 0]
            )
            found.append(_Direction(len(members), vector))
        if not found:
            return
        sizes = np.array([np.count_nonzero(direction.vector) for direction in found])
        for index in np.flatnonzero(sizes == sizes.min()):
            yield found[index]
            columns = columns[found[index].vector[columns] == 0]


def _find_dominant_rows(points: Floats, count: float) -> Iterator[tuple[Ints, Floats]]:
    """Sets of up to four `points`, each with the axis whose variance it carries.

    `points @ points.T` is a block of the hat matrix of `count` rows. Each set grows greedily from
    one point, by the point with the largest projection on the set's principal axis.
    """
    members = np.flatnonzero(np.vecdot(points, points) >= _MIN_SEED_LEVERAGE)[:, None]
    for size in range(1, min(MAX_DEVIATING_ROWS, len(points)) + 1):
        residual_limit = _compute_residual_limit(count, points.shape[1] - 1, size)
        if not len(members) or not residual_limit:
            return
        block = points[members]
        fractions, coefficients = np.linalg.eigh(block @ block.mT)
        axes = np.vecmat(coefficients[..., -1], block)
        is_dominant = 1 - fractions[:, -1] < residual_limit
        yield from zip(members[is_dominant], axes[is_dominant], strict=True)
        members, projections = members[~is_dominant], np.abs(axes[~is_dominant] @ points.T)
        np.put_along_axis(projections, members, -1, axis=1)
        members = np.column_stack([members, projections.argmax(axis=1)])


def _compute_residual_limit(count: float, rank: int, size: int) -> float:
    """The fraction of the variance below which the rows outside a set of `size` are negligible.

    With `count` near `rank`, every row has a high leverage, in a direction that the covariance
    does not identify. The limit is therefore relative to the residual of an average row,
    `freedom / count`, and at most a quantile that Gaussian rows do not reach.
    """
    freedom = count - rank - size
    if freedom < 1 or not rank:
        return 0.0
    probability = _FALSE_POSITIVE_RATE / special.binom(count, size)
    quantile = special.betaincinv(freedom / 2, (rank + size - 1) / 2, probability)
    limit = min((1 - MIN_FRACTION) * freedom / count, quantile)
    return limit if limit > _MIN_EIGENVALUE else 0.0


def _truncate_vector(vector: Floats, factor: Floats, members: Floats, scales: Floats) -> Floats:
    """The fewest largest entries of `vector` along which `members` still carry the variance."""
    order = np.argsort(-np.abs(vector), kind="stable")
    totals = np.sum(np.cumsum((factor * vector)[:, order], axis=1) ** 2, axis=0)
    projections = np.cumsum((members * vector)[:, order], axis=1)
    # The second term is the variance that `members` cause by shifting the mean.
    carried = np.sum(projections**2, axis=0) + (scales @ projections) ** 2 / (1 - scales @ scales)
    is_sufficient = carried >= _MIN_APPROXIMATE_FRACTION * totals
    is_sufficient[-1] = True
    truncated = vector.copy()
    truncated[order[is_sufficient.argmax() + 1 :]] = 0
    return truncated
