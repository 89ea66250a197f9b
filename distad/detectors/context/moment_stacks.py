"""`zscore`, `mahalanobis` and `pca` in all segments at once."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.context.stack import SegmentMoments, Stack, apply_to_runs, select_segments
from distad.detectors.ellipsoid import (
    Ellipsoid,
    compute_chi2_limit,
    compute_principal_axes,
    measure,
    triangularise_axes,
)
from distad.detectors.statistical.mahalanobis import Mahalanobis
from distad.detectors.statistical.zscore import ZScore
from distad.detectors.subspace.pca import PCA
from distad.kernels import lanes
from distad.kernels.compiler import kernel
from distad.kernels.parallel import get_thread_count, map_parallel, split_range
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.summaries.standardiser import Standardiser, compute_row_maxima


@with_schema("ZScoreStack", "keys limits standardise")
@dataclass(frozen=True)
class ZScoreStack(Stack):
    standardise: Standardiser

    @classmethod
    def from_moments(cls, model: ZScore, keys: Ints, moments: SegmentMoments) -> Self:
        varying_counts, inverse = np.unique(np.sum(~moments.constant, axis=1), return_inverse=True)
        limits = np.array([model.correct_limit(max(1, count)) for count in varying_counts])
        return cls(keys, limits[inverse], moments.build_standardiser())

    def score(self, values: Floats, runs: Ints) -> Floats:
        scores = np.zeros(len(values))
        fields = self.standardise.origin, self.standardise.offset, self.standardise.scale
        apply_to_runs(_score_runs, values, runs, *fields, scores)
        return scores

    def compute_contributions(self, values: Floats, runs: Ints) -> Floats:
        z = np.zeros(values.shape)
        for segment, start, stop in runs:
            z[start:stop] = select_segments(self.standardise, segment)(values[start:stop])
        return z * np.abs(z)

    def fill(self, values: Floats, segment: int) -> Floats:
        return np.where(np.isnan(values), self.standardise.origin[segment], values)

    def validate_state(self, n_features: int) -> None:
        require_shape((len(self.keys), n_features), *vars(self.standardise).values())


@with_schema("EllipsoidStack", "keys limits standardise triangles")
@dataclass(frozen=True)
class EllipsoidStack(Stack):
    """`triangles` are those of each segment's `Ellipsoid`, before and after its split."""

    standardise: Standardiser
    triangles: tuple[Floats, Floats]

    @classmethod
    def from_moments(cls, model: Mahalanobis | PCA, keys: Ints, moments: SegmentMoments) -> Self:
        standardise, correlation = moments.build_standardiser(), moments.correlation
        batches = split_range(len(keys), 1 + len(keys) // get_thread_count())
        parts = map_parallel(lambda span: compute_principal_axes(correlation[span]), batches)
        variances, axes = map(np.concatenate, zip(*parts, strict=True))
        if isinstance(model, PCA):
            is_major = model.select_major_axes(variances, moments)
            weights, limits = model.weigh_axes(variances, is_major, variances[:, :0])
            groups = [axes * (weights * side)[..., None] for side in (is_major, ~is_major)]
            limits = np.ones(len(keys))
        else:
            groups = [axes[:, :0], axes / np.sqrt(variances)[..., None]]
            limits = compute_chi2_limit(variances, model.alpha)
        first, rest = (triangularise_axes(group, standardise.scale) for group in groups)
        return cls(keys, limits, standardise, (first, rest))

    def score(self, values: Floats, runs: Ints) -> Floats:
        scores, centres = np.zeros(len(values)), (self.standardise.origin, self.standardise.offset)

        def measure_batch(values: Floats, runs: Ints) -> None:
            tile = lanes.aligned_zeros(values.shape[1], lanes.WIDTH)
            _measure_runs(values, runs, *centres, *self.triangles, tile, scores)

        apply_to_runs(measure_batch, values, runs)
        return scores

    def compute_contributions(self, values: Floats, runs: Ints) -> Floats:
        contributions = np.zeros(values.shape)
        for segment, start, stop in runs:
            ellipsoid = self._build_ellipsoid(segment)
            contributions[start:stop] = ellipsoid.compute_contributions(values[start:stop])
        return contributions

    def fill(self, values: Floats, segment: int) -> Floats:
        return self._build_ellipsoid(segment).fill(values)

    def _build_ellipsoid(self, segment: int) -> Ellipsoid:
        standardiser = select_segments(self.standardise, segment)
        first, rest = (group[segment] for group in self.triangles)
        axes = np.concatenate([first, rest]) if rest.any() else first
        return Ellipsoid(standardiser, axes * standardiser.scale, len(first))

    def validate_state(self, n_features: int) -> None:
        require_shape((len(self.keys), n_features), *vars(self.standardise).values())
        for axes in self.triangles:
            require_shape((len(self.keys), 4 * (axes.shape[1] // 4), n_features), axes)


@kernel()
def _score_runs(
    values: Floats, runs: Ints, origins: Floats, offsets: Floats, scales: Floats, scores: Floats
) -> None:
    for segment, start, stop in runs:
        weights = 1 / scales[segment]
        compute_row_maxima(
            values, start, origins[segment], offsets[segment], weights, scores[start:stop]
        )


@kernel()
def _measure_runs(
    values: Floats,
    runs: Ints,
    origins: Floats,
    offsets: Floats,
    first: Floats,
    rest: Floats,
    tile: Floats,
    scores: Floats,
) -> None:
    for segment, start, stop in runs:
        groups = (first[segment], rest[segment])
        measure(values, start, origins[segment], offsets[segment], groups, tile, scores[start:stop])
