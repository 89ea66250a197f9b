"""`auto` in many segments at once."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.context.segments import Grouped, Segmenter
from distad.detectors.context.stack import Stack, compute_scores
from distad.detectors.ensemble.auto import Auto
from distad.detectors.ensemble.blend import Blend, mix_contributions, take_log_root
from distad.detectors.ensemble.category_rules import MIN_SURPRISAL_SPREAD, CategoryRules
from distad.detectors.ensemble.group_residuals import GroupedNumbers, GroupResiduals, GroupScales
from distad.detectors.ensemble.table_model import (
    LEADER_WEIGHT,
    MIN_LOG_SPREAD,
    TableModel,
    is_gaussian_spread,
)
from distad.preprocessing.preprocessor import Encoded, Preprocessor
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.scores import Scored


@with_schema("ResidualStack", "keys limits preprocessor rules residuals blend")
@dataclass(frozen=True)
class ResidualStack(Stack):
    """The numbers' `residuals` within each segment, and the pooled `rules` for categories."""

    preprocessor: Preprocessor
    rules: tuple[CategoryRules, ...]
    residuals: GroupResiduals
    blend: Blend

    @classmethod
    async def fit(
        cls, pooled: Auto, rows: Sites, grouped: Sites, segmenter: Segmenter, keys: Ints
    ) -> Self:
        model, moments = pooled.model_, pooled._moments
        assert isinstance(model, TableModel)
        preprocessor = model.preprocessor
        sample = pooled._sample(rows, moments)
        grouped_sample = sample.map(Grouped.from_rows, segmenter)
        numbers, sampled = (
            part.map(_encode_numbers, preprocessor, keys) for part in (grouped, grouped_sample)
        )
        first_step = await GroupScales.fit_first_step(numbers, len(keys), preprocessor.number_count)
        residuals = await GroupResiduals.fit(numbers, sampled, first_step)
        unset: Any = None
        draft = cls(keys, np.zeros(len(keys)), preprocessor, model.rules, residuals, unset)
        weights = np.array([LEADER_WEIGHT] + [0.0] * len(model.rules))
        min_spreads = np.array([MIN_LOG_SPREAD] + [MIN_SURPRISAL_SPREAD] * len(model.rules))
        measures = grouped_sample.map(_measure_segments, draft)
        stack = replace(draft, blend=await Blend.fit(measures, weights, min_spreads, moments.count))
        scored = grouped_sample.map(_score_segments, stack)
        is_gaussian = is_gaussian_spread(stack.blend.spreads[0], preprocessor)
        limit = await pooled.calibrate(scored, sample, moments.count, is_gaussian)
        return replace(stack, limits=stack.limits + limit)

    def score(self, values: Floats, runs: Ints) -> Floats:
        return self.blend.score(self._measure(values, runs)[2])

    def compute_contributions(self, values: Floats, runs: Ints) -> Floats:
        encoded, residuals, measures = self._measure(values, runs)
        contributions = self.residuals.shape.compute_contributions(residuals)
        members = [self.preprocessor.sum_by_feature(contributions, encoded)]
        members += [
            each.compute_contributions(encoded.codes, self.preprocessor) for each in self.rules
        ]
        return mix_contributions(members, self.blend.weigh(measures))

    def _measure(self, values: Floats, runs: Ints) -> tuple[Encoded, Floats, Floats]:
        """The encoded rows, their residuals, and their measures."""
        encoded = self.preprocessor.encode_without_indicators(values)
        groups = np.full(len(values), -1)
        for segment, start, stop in runs.tolist():
            groups[start:stop] = segment
        residuals = self.residuals.compute_residuals(encoded.points, groups)
        measures = [take_log_root(self.residuals.shape.compute_distances(residuals))]
        measures += [rules.measure(encoded.codes) for rules in self.rules]
        return encoded, residuals, np.array(measures)

    def fill(self, values: Floats, segment: int) -> Floats:
        """Empty cells are filled after the transform."""
        return values

    def validate_state(self, n_features: int) -> None:
        self.blend.validate_state(1 + len(self.rules))
        self.preprocessor.validate_state(n_features)
        self.residuals.validate_state(self.preprocessor.number_count)
        for rules in self.rules:
            rules.validate_state(self.preprocessor)


def _encode_numbers(grouped: Grouped, preprocessor: Preprocessor, keys: Ints) -> GroupedNumbers:
    """A row with an infinite value gets no group."""
    groups = np.where(grouped.rows.mask_infinite(), -1, grouped.segments(keys))
    return preprocessor.encode_numbers(grouped.rows.values), groups


def _measure_segments(grouped: Grouped, stack: ResidualStack) -> Floats:
    measures = stack._measure(grouped.rows.values, grouped.runs(stack.keys))[2]
    return measures[:, (grouped.segments(stack.keys) >= 0) & ~grouped.rows.mask_infinite()]


def _score_segments(grouped: Grouped, stack: ResidualStack) -> Scored:
    """The rows that are in a segment of `stack`, in order of identity."""
    scored = Scored(grouped.rows.ids, compute_scores(grouped, stack))
    return Scored.join_sorted(scored.take(grouped.segments(stack.keys) >= 0))
