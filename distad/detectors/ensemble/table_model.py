"""The fitted state of `auto`: a preprocessor, the measures of a row, and their blend."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.detectors.ellipsoid import Ellipsoid
from distad.detectors.ensemble.blend import Blend, mix_contributions, take_log_root
from distad.detectors.ensemble.category_residuals import CategoryResiduals
from distad.detectors.ensemble.category_rules import MIN_SURPRISAL_SPREAD, CategoryRules
from distad.detectors.ensemble.marginals import Marginals
from distad.detectors.ensemble.nearest_prototype import NearestPrototype
from distad.detectors.ensemble.prototypes import Prototypes
from distad.detectors.ensemble.weighted_ellipsoid import Shape, fill_points, fit_weighted_ellipsoid
from distad.io.rows import Rows
from distad.kernels.tiles import map_blocks
from distad.preprocessing.preprocessor import (
    ColumnLayout,
    Encoded,
    Preprocessor,
    encode_rows,
    round_points,
)
from distad.serialization.schemas import with_schema
from distad.sites import Sites, gather
from distad.summaries.extremes import MinMax
from distad.summaries.scores import Scored
from distad.summaries.standardiser import Standardiser

MIN_LOG_SPREAD = 0.05
# Of the distance to the prototypes, in ranges.
_MIN_DISTANCE_SPREAD = 0.02
# Sampling reaches about this ratio in 100 Gaussian rows. Nearly all real tables exceed 1.9.
_MAX_GAUSSIAN_RATIO = 1.5
LEADER_WEIGHT = 2.0
_ELLIPSOID_WEIGHT = 2.5


@dataclass(frozen=True)
class _Measure:
    """How odd some rows are in one respect, and each feature's part in that, both on demand."""

    compute: Callable[[], Floats]
    explain: Callable[[], Floats]
    min_spread: float
    weight: float = 0.0


@with_schema("TableModel", "preprocessor shape prototypes marginals residuals rules blend")
@dataclass(frozen=True)
class TableModel:
    """A model of known-normal rows has a `NearestPrototype`, and no `marginals`."""

    preprocessor: Preprocessor
    shape: Shape
    prototypes: Prototypes | NearestPrototype
    marginals: Marginals | None
    residuals: tuple[CategoryResiduals, ...]
    rules: tuple[CategoryRules, ...]
    blend: Blend

    @classmethod
    async def fit(
        cls, rows: Sites, sample: Sites, layout: ColumnLayout, row_count: int, is_normal: bool
    ) -> tuple[Self, Sites, Sites]:
        """`rows` are `row_count` finite rows. Most rounds read only their `sample`.

        Also gives two `Scored` of the sample: its scores, and its distances under `shape`.
        """
        preprocessor = await Preprocessor.fit(rows, sample, layout, row_count)
        encoded = sample.map(encode_rows, preprocessor)
        # The extremes of known-normal rows are normal too, so they are not clipped.
        bounds = preprocessor.numbers.bounds
        if is_normal:
            bounds = MinMax(bounds.least - np.inf, bounds.greatest + np.inf)
        points = encoded.map(round_points, bounds)
        (shape, prototypes), residuals, rules, *bonus = await gather(
            _fit_distances(points, preprocessor, is_normal),
            CategoryResiduals.fit_best(rows, encoded, preprocessor),
            CategoryRules.fit(rows, sample, preprocessor),
            *([] if is_normal else [Marginals.fit(encoded, preprocessor)]),
        )
        unset: Any = None
        draft = cls(preprocessor, shape, prototypes, None, residuals, rules, unset)
        listed = draft._list_measures(preprocessor.encode(np.zeros((0, layout.width))))
        weights, min_spreads = np.array([(each.weight, each.min_spread) for each in listed]).T
        measures = encoded.map(_compute_measures, draft)
        blend = await Blend.fit(measures, weights.copy(), min_spreads, row_count)
        marginals = next(iter(bonus), None)
        scored = sample.zip(encoded, measures).map(_score_sample, blend, marginals)
        distances = sample.zip(measures).view(_get_shape_distances)
        return replace(draft, marginals=marginals, blend=blend), scored, distances

    @property
    def has_gaussian_bulk(self) -> bool:
        """A model of known-normal rows does not score by the ellipsoid, so it never has."""
        return bool(self.marginals) and is_gaussian_spread(self.blend.spreads[1], self.preprocessor)

    def score(self, values: Floats) -> Floats:
        return map_blocks(self._score_block, values, len(self.preprocessor.ranges))

    def compute_contributions(self, values: Floats) -> Floats:
        return map_blocks(self._explain_block, values, len(self.preprocessor.ranges))

    def _score_block(self, values: Floats) -> Floats:
        encoded = self.preprocessor.encode(values)
        return _combine_scores(
            encoded, _compute_measures(encoded, self), self.blend, self.marginals
        )

    def _explain_block(self, values: Floats) -> Floats:
        measures = self._list_measures(self.preprocessor.encode(values))
        evidence = self.blend.weigh(np.array([measure.compute() for measure in measures]))
        return mix_contributions([measure.explain() for measure in measures], evidence)

    def _list_measures(self, encoded: Encoded) -> list[_Measure]:
        preprocessor, prototypes = self.preprocessor, self.prototypes
        points, count = fill_points(encoded.points, self.shape), preprocessor.number_count
        is_normal, numbers = isinstance(prototypes, NearestPrototype), points[:, :count]
        by_feature = partial(preprocessor.sum_by_feature, encoded=encoded)

        def measure_shape(shape: Shape, values: Floats, weight: float) -> _Measure:
            return _Measure(
                cache(lambda: take_log_root(shape.compute_distances(values))),
                lambda: by_feature(shape.compute_contributions(values)),
                MIN_LOG_SPREAD,
                weight,
            )

        def measure_residuals(member: CategoryResiduals) -> _Measure:
            return _Measure(
                lambda: take_log_root(member.compute_distances(encoded)),
                lambda: by_feature(member.compute_contributions(encoded, count)),
                MIN_LOG_SPREAD,
                LEADER_WEIGHT,
            )

        ellipsoid = measure_shape(self.shape, points, 0.0 if is_normal else _ELLIPSOID_WEIGHT)

        def measure_prototypes() -> Floats:
            if not is_normal:
                return np.sqrt(prototypes.measure(points))
            # Among patterns of flags and categories, the nearest centre says less than the whole.
            coarse = preprocessor.discrete_fraction * ellipsoid.compute()
            return take_log_root(prototypes.measure(points)) + coarse

        measures = [
            _Measure(
                measure_prototypes,
                lambda: by_feature(_square_with_sign(prototypes.gaps(points))),
                MIN_LOG_SPREAD if is_normal else _MIN_DISTANCE_SPREAD,
                LEADER_WEIGHT,
            ),
            ellipsoid,
            *map(measure_residuals, self.residuals),
        ]
        if isinstance(self.shape, Ellipsoid) and 1 < count < points.shape[1]:
            measures.append(measure_shape(_select_leading_columns(self.shape, count), numbers, 0.0))
        if (is_continuous := preprocessor.numbers.is_continuous).any():
            scales = np.where(is_continuous, 1, np.inf)
            continuous = Standardiser(np.zeros(count), np.zeros(count), scales)
            measures.append(
                _Measure(
                    lambda: take_log_root(continuous.largest(numbers) ** 2),
                    lambda: by_feature(_square_with_sign(continuous(numbers))),
                    MIN_LOG_SPREAD,
                )
            )
        for rules in self.rules:
            measures.append(
                _Measure(
                    partial(rules.measure, encoded.codes),
                    partial(rules.compute_contributions, encoded.codes, preprocessor),
                    MIN_SURPRISAL_SPREAD,
                )
            )
        return measures

    def validate_state(self, n_features: int) -> None:
        preprocessor = self.preprocessor
        preprocessor.validate_state(n_features)
        self.shape.validate_state(len(preprocessor.ranges))
        self.prototypes.validate_state(len(preprocessor.ranges))
        for member in filter(None, (self.marginals, *self.rules, *self.residuals)):
            member.validate_state(preprocessor)
        measures = self._list_measures(preprocessor.encode(np.zeros((0, n_features))))
        self.blend.validate_state(len(measures))


def is_gaussian_spread(spread: float, preprocessor: Preprocessor) -> bool:
    """Whether log distances with this spread in `Blend` are about those of Gaussian points."""
    numbers = preprocessor.numbers
    if preprocessor.levels or not np.all(numbers.is_continuous | numbers.is_constant):
        return False
    median, upper = special.chdtri(preprocessor.varying_count, [0.5, 0.1])
    return spread <= _MAX_GAUSSIAN_RATIO * max(np.log(upper / median) / 2, MIN_LOG_SPREAD)


async def _fit_distances(
    points: Sites, preprocessor: Preprocessor, is_normal: bool
) -> tuple[Shape, Prototypes | NearestPrototype]:
    ranges, varying_count = preprocessor.ranges, preprocessor.varying_count
    fit_shape = fit_weighted_ellipsoid(points, preprocessor.means, varying_count)
    if not (is_normal or preprocessor.numbers.empty_counts.any()):
        shape, prototypes = await gather(fit_shape, Prototypes.fit(points, ranges))
        return shape, prototypes
    shape = await fit_shape
    points = points.map(fill_points, shape)
    if is_normal:
        return shape, await NearestPrototype.fit(points, ranges, varying_count)
    return shape, await Prototypes.fit(points, ranges)


def _select_leading_columns(ellipsoid: Ellipsoid, count: int) -> Ellipsoid:
    """The marginal ellipsoid. The axes are lower triangular, so their leading block is its own."""
    standardise = Standardiser(*(field[:count] for field in vars(ellipsoid.standardise).values()))
    return Ellipsoid(standardise, ellipsoid.axes[:count, :count])


def _square_with_sign(values: Floats) -> Floats:
    return values * np.abs(values)


def _compute_measures(encoded: Encoded, model: TableModel) -> Floats:
    return np.array([measure.compute() for measure in model._list_measures(encoded)])


def _combine_scores(
    encoded: Encoded, measures: Floats, blend: Blend, marginals: Marginals | None
) -> Floats:
    scores = blend.score(measures)
    return scores if marginals is None else scores + marginals.compute_bonus(encoded)


def _get_shape_distances(rows: Rows, measures: Floats) -> Scored:
    return Scored(rows.ids, np.exp(measures[1]))


def _score_sample(rows: Rows, *arguments: Any) -> Scored:
    return Scored(rows.ids, _combine_scores(*arguments))
