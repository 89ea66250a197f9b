"""Numbers judged within the categories of a column that explains them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.ensemble.group_residuals import GroupedNumbers, GroupResiduals, GroupScales
from distad.io.rows import Rows
from distad.preprocessing.preprocessor import Encoded, Preprocessor
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_indexes
from distad.sites import Sites, gather

_MAX_COLUMNS = 2
# A column must explain this fraction of some number's variance.
_MIN_EXPLAINED_VARIANCE = 0.4
# The limit on a column's categories times the numeric columns. Its rarest categories give way.
_MAX_CELLS = 1 << 16


@with_schema("CategoryResiduals", "column numbers residuals")
@dataclass(frozen=True)
class CategoryResiduals:
    """`column` counts among the categorical columns, and `numbers` among the numeric ones."""

    column: int
    numbers: Ints
    residuals: GroupResiduals

    @classmethod
    async def fit_best(
        cls, rows: Sites, sample: Sites, preprocessor: Preprocessor
    ) -> tuple[Self, ...]:
        """For the columns that explain the most, in all `rows`. The `sample` is `Encoded`."""
        numbers, levels = np.flatnonzero(preprocessor.numbers.is_continuous), preprocessor.levels
        width = len(numbers)
        columns = [j for j in range(len(levels)) if width and len(levels[j].counts) > 1]
        if not columns:
            return ()
        encoded = rows.map(_encode_rows, preprocessor)
        sizes = [min(len(levels[j].counts), _MAX_CELLS // width) for j in columns]
        first_steps = await gather(
            *(
                GroupScales.fit_first_step(encoded.view(_group_by_column, numbers, j), size, width)
                for j, size in zip(columns, sizes, strict=True)
            )
        )
        explained = np.array([step.compute_explained_variances().max() for step in first_steps])
        best = np.argsort(-explained.round(6), kind="stable")[:_MAX_COLUMNS]

        async def fit_column(column: int, scales: GroupScales) -> Self:
            grouped = encoded.view(_group_by_column, numbers, column)
            sampled = sample.view(_group_by_column, numbers, column)
            return cls(column, numbers, await GroupResiduals.fit(grouped, sampled, scales))

        chosen = best[explained[best] >= _MIN_EXPLAINED_VARIANCE]
        return tuple(await gather(*(fit_column(columns[i], first_steps[i]) for i in chosen)))

    def compute_distances(self, encoded: Encoded) -> Floats:
        return self.residuals.shape.compute_distances(self._compute_residuals(encoded))

    def compute_contributions(self, encoded: Encoded, number_count: int) -> Floats:
        """(rows, numeric columns)"""
        contributions = np.zeros((len(encoded.points), number_count))
        residuals = self._compute_residuals(encoded)
        contributions[:, self.numbers] = self.residuals.shape.compute_contributions(residuals)
        return contributions

    def validate_state(self, preprocessor: Preprocessor) -> None:
        require_indexes(self.column, len(preprocessor.levels))
        require_indexes(self.numbers, preprocessor.number_count)
        self.residuals.validate_state(len(self.numbers))

    def _compute_residuals(self, encoded: Encoded) -> Floats:
        grouped = _group_by_column(encoded, self.numbers, self.column)
        return self.residuals.compute_residuals(*grouped)


def _encode_rows(rows: Rows, preprocessor: Preprocessor) -> Encoded:
    return preprocessor.encode_without_indicators(rows.values)


def _group_by_column(encoded: Encoded, numbers: Ints, column: int) -> GroupedNumbers:
    return encoded.points.T[numbers].T, encoded.codes[:, column]
