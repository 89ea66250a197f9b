"""A Gaussian mixture, by expectation-maximisation on merged weighted moments."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.cluster.centres import find_clusters, label_points
from distad.detectors.ellipsoid import MIN_VARIANCE, Ellipsoid, compute_mean_covariance
from distad.detectors.leverage import Covariance, WeightedRows
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Count
from distad.detectors.redaction import decorrelate_axes
from distad.detectors.sampled import SampledDetector
from distad.detectors.traits import Traits
from distad.io.rows import Rows
from distad.kernels.parallel import map_parallel, split_range
from distad.kernels.tiles import map_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape, require_valid
from distad.sites import Sites
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.cells import as_points, round_to_grid
from distad.summaries.counts import ArraySum
from distad.summaries.modes import ModeCounts
from distad.summaries.moments import Moments
from distad.summaries.standardiser import Standardiser

_MIN_WEIGHT = 0.01
_START_STEPS = 5
_CELLS_IN_CACHE = 1 << 17
# On these grids the sums are exact. EM would amplify any rounding that depended on the split.
_VALUE_GRID, _WEIGHT_GRID = 4096, 1024


@with_schema("Mixture", "means axes peaks")
@dataclass(frozen=True)
class Mixture:
    """Over standardised rows. `peaks` is each component's weighted log density at its mean."""

    means: Floats
    axes: Floats
    peaks: Floats

    @classmethod
    def from_sums(cls, sums: Floats, centres: Floats) -> tuple[Self, Floats]:
        """From each component's weighted products of (1, row - centre); also gives the weights.

        A component with too few rows for a covariance of its own, or a mere sliver of them, would
        only hide anomalies, and is dropped.
        """
        counts = sums[:, 0, 0]
        kept = has_enough_rows(counts, centres.shape[1], _MIN_WEIGHT * counts.sum())
        return cls.from_all_sums(sums[kept], centres[kept])

    @classmethod
    def from_all_sums(cls, sums: Floats, centres: Floats) -> tuple[Self, Floats]:
        shifts, covariances = compute_mean_covariance(sums)
        weights = sums[:, 0, 0] / sums[:, 0, 0].sum()
        variances, axes = np.linalg.eigh(covariances)
        variances = np.maximum(variances, 0) + MIN_VARIANCE
        peaks = np.log(weights) - np.log(2 * np.pi * variances).sum(axis=1) / 2
        whitening = axes.transpose(0, 2, 1) / np.sqrt(variances)[..., None]
        return cls(round_to_grid(centres, _VALUE_GRID) + shifts, whitening, peaks), weights

    def build_ellipsoids(self, standardise: Standardiser) -> list[Ellipsoid]:
        pairs = zip(self.means, self.axes, strict=True)
        return [Ellipsoid(standardise.centre_at(mean), axes) for mean, axes in pairs]

    def list_covariances(self, sums: Floats) -> list[Covariance]:
        """For an audit: those of the `sum_weighted_products` about this mixture's means."""
        sums, identity = sums.copy(), Standardiser.identity(self.means.shape[1])
        sums[:, 0, 0] = counts = np.maximum(sums[:, 0, 0], 1 / _WEIGHT_GRID)
        shifts, matrices = compute_mean_covariance(sums)
        means = round_to_grid(self.means, _VALUE_GRID) + shifts
        return [
            Covariance.from_matrix(float(count), identity.centre_at(mean), matrix)
            for count, mean, matrix in zip(counts, means, matrices, strict=True)
        ]

    def log_densities(self, values: Floats, ellipsoids: list[Ellipsoid]) -> Floats:
        """(components, rows)"""
        squares = np.array([ellipsoid.compute_distances(values) for ellipsoid in ellipsoids])
        return self.peaks[:, None] - np.fmin(squares, 1e300) / 2

    def validate_state(self, n_features: int) -> None:
        require_shape((len(self.peaks), n_features), self.means)
        require_valid(self.peaks.ndim == 1)
        require_shape((len(self.peaks), n_features, n_features), self.axes)

    def decorrelate_columns(self, is_withheld: Bools) -> Mixture:
        axes = decorrelate_axes(self.axes, is_withheld)
        peaks = self.peaks + np.linalg.slogdet(axes)[1] - np.linalg.slogdet(self.axes)[1]
        return replace(self, axes=axes, peaks=peaks)


@with_schema("gmm", "n_components max_iter tol standardise_ mixture_ weights_ n_iter_")
@with_parameters
class GMM(CalibratedDetector, SampledDetector):
    """The negative log-likelihood under a mixture of Gaussians with full covariances.

    The components start from k-means.

    Parameters
    ----------
    max_samples : int, default=131072
        The number of rows sampled for the fit.
    n_components : int, default=4
        The number of Gaussians.
    max_iter : int, default=50
        The maximum number of iterations.
    tol : float, default=0.001
        EM stops when the mean log-likelihood gains less than this.
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        The weight of each Gaussian.
    n_iter_ : int
        The number of iterations run.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Dempster, Laird and Rubin, "Maximum likelihood from incomplete data via the EM algorithm", 1977.

    Examples
    --------
    >>> rows = [[x + 0.1 * i] for x in (0.0, 10.0) for i in range(10)]
    >>> GMM(n_components=2).fit(rows).predict([[0.4], [5.0]])
    array([ 1, -1])
    """

    traits = Traits(
        name="gmm",
        family="cluster",
        finds="a row that is unlikely under several elliptical clouds",
        assumes="a few elliptical clusters",
        rounds="15 to 60",
        sends="each component's weighted means and covariances",
    )

    _scores_by_covariance = True

    max_samples: int | None = 131_072
    n_components: Annotated[int, Count(1, round(1 / _MIN_WEIGHT) // 2)] = 4
    max_iter: Annotated[int, Count(1)] = 50
    tol: Annotated[float, Between(-1e-300, np.inf)] = 1e-3

    @property
    def _covariance_up_to(self) -> float:
        return np.inf

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.standardise_ = standardise = moments.build_standardiser().round_digits()
        sample = self._sample(rows, moments)
        min_component_rows = max(MIN_PINNED_ROWS, 2 * (len(self.centre_) + 1))
        count = min(self.n_components, max(1, moments.count // min_component_rows))
        self.mixture_, self.weights_ = Mixture.from_sums(
            *await compute_initial_sums(sample, standardise, count)
        )
        before = -np.inf
        for step in range(self.max_iter):
            self.n_iter_ = step + 1
            sums, compute_likelihood = await sample.reduce(
                _compute_soft_sums, standardise, self.mixture_
            )
            components, previous = len(self.weights_), self.mixture_
            self.mixture_, self.weights_ = Mixture.from_sums(sums.value, self.mixture_.means)
            mean = compute_likelihood.value[0] / sums.value[:, 0, 0].sum()
            if abs(mean - before) < self.tol and len(self.weights_) == components:
                break
            before = mean
        modes = await sample.reduce(_count_modes, standardise, previous)
        self._near_constant_columns = find_near_constant(modes)
        if self._begin_audit(rows):
            await self._audit_covariances(
                sample.view(_list_components, standardise, previous),
                previous.list_covariances(sums.value),
            )

    @property
    def _log_units(self) -> float:
        return float(np.log(self.standardise_.scale).sum())

    def _score(self, values: Floats) -> Floats:
        mixture, ellipsoids = self.mixture_, self.mixture_.build_ellipsoids(self.standardise_)

        def compute_likelihood(block: Floats) -> Floats:
            return log_sum(mixture.log_densities(block, ellipsoids))

        return self._log_units - map_blocks(compute_likelihood, values)

    def _contributions(self, values: Floats) -> Floats:
        ellipsoids = self.mixture_.build_ellipsoids(self.standardise_)
        best = self.mixture_.log_densities(values, ellipsoids).argmax(axis=0)
        return np.array([e.compute_contributions(values) for e in ellipsoids])[
            best, np.arange(len(values))
        ]

    def _fill_missing(self, values: Floats) -> Floats:
        if self.imputer_ is not None:  # As in the fit; the likeliest component can hide anomalies.
            return super()._fill_missing(values)
        options = np.array(
            [e.fill(values) for e in self.mixture_.build_ellipsoids(self.standardise_)]
        )
        best = np.argmin([self._score(option) for option in options], axis=0)
        return options[best, np.arange(len(values))]

    def _redact_parameters(self, is_withheld: Bools, columns: Ints) -> None:
        self.mixture_ = self.mixture_.decorrelate_columns(is_withheld)


def has_enough_rows(counts: Floats, width: int, min_count: float) -> Bools:
    return counts >= min(max(width + 1.5, MIN_PINNED_ROWS, min_count), counts.max() * (1 - 1e-9))


async def compute_initial_sums(
    rows: Sites, standardise: Standardiser, count: int
) -> tuple[Floats, Floats]:
    """The arguments of `Mixture.from_sums`, for at most `count` k-means clusters."""
    width, points = len(standardise.scale), rows.map(as_points, standardise)
    centres = (await find_clusters(points, width, count, _START_STEPS))[0].means
    return (await rows.zip(points).reduce(_compute_hard_sums, standardise, centres)).value, centres


def log_sum(logs: Floats) -> Floats:
    largest = logs.max(axis=0)
    return largest + np.log(np.exp(np.maximum(logs - largest, -100)).sum(axis=0))


def sum_weighted_products(standard: Floats, weights: Floats, centres: Floats) -> ArraySum:
    weights, centres = round_to_grid(weights, _WEIGHT_GRID), round_to_grid(centres, _VALUE_GRID)
    centres = np.column_stack([np.zeros(len(centres)), centres])

    def sum_block(span: slice) -> Floats:
        lifted = np.ones((span.stop - span.start, centres.shape[1]))
        lifted[:, 1:] = round_to_grid(standard[span], _VALUE_GRID)
        sums = []
        for weight, centre in zip(weights[:, span], centres, strict=True):
            matters = np.flatnonzero(weight)
            gaps = lifted[matters]
            gaps -= centre
            sums.append(gaps.T @ (gaps * weight[matters, None]))
        return np.array(sums)

    size = max(4 * centres.shape[1], _CELLS_IN_CACHE // centres.shape[1])
    return ArraySum(np.sum(map_parallel(sum_block, split_range(len(standard), size)), axis=0))


def _compute_hard_sums(
    rows: Rows, points: Floats, standardise: Standardiser, centres: Floats
) -> ArraySum:
    members = label_points(points, centres) == np.arange(len(centres))[:, None]
    return sum_weighted_products(standardise(rows.values), members.astype(float), centres)


def count_component_modes(rows: Rows, weights: Floats) -> tuple[ModeCounts, ...]:
    """For each component, over the rows with any weight in it and over those with most."""
    weights = round_to_grid(weights, _WEIGHT_GRID)
    return tuple(
        ModeCounts.from_rows(rows.take(mask)) for mask in np.vstack([weights > 0, weights > 0.5])
    )


def find_near_constant(modes: tuple[ModeCounts, ...]) -> Ints:
    """The columns that are near-constant in any component."""
    return np.unique(np.concatenate([part.find_near_constant()[1] for part in modes]))


def _compute_weights(
    rows: Rows, standardise: Standardiser, mixture: Mixture
) -> tuple[Floats, Floats]:
    """The (components, rows) responsibilities, and each row's log-likelihood."""
    logs = mixture.log_densities(rows.values, mixture.build_ellipsoids(standardise))
    likelihoods = log_sum(logs)
    return np.exp(np.maximum(logs - likelihoods, -100)), likelihoods


def _count_modes(rows: Rows, standardise: Standardiser, mixture: Mixture) -> tuple[ModeCounts, ...]:
    return count_component_modes(rows, _compute_weights(rows, standardise, mixture)[0])


def list_component_rows(standard: Floats, weights: Floats) -> list[WeightedRows]:
    """Each component's rows and weights, rounded as in `sum_weighted_products`."""
    standard, weights = round_to_grid(standard, _VALUE_GRID), round_to_grid(weights, _WEIGHT_GRID)
    return [(standard[weight > 0], weight[weight > 0]) for weight in weights]


def _list_components(rows: Rows, standardise: Standardiser, mixture: Mixture) -> list[WeightedRows]:
    weights, _ = _compute_weights(rows, standardise, mixture)
    return list_component_rows(standardise(rows.values), weights)


def _compute_soft_sums(
    rows: Rows, standardise: Standardiser, mixture: Mixture
) -> tuple[ArraySum, ArraySum]:
    weights, likelihoods = _compute_weights(rows, standardise, mixture)
    products = sum_weighted_products(standardise(rows.values), weights, mixture.means)
    return products, ArraySum(likelihoods.sum(keepdims=True))
