"""The base class of series detectors that judge the columns of a series together."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.estimator import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.series.base import Fit, SeriesDetector
from distad.detectors.series.series import Series

# The evidence at which an unflagged row scores half the limit.
_EVIDENCE_SCALE = 10.0
# A column with two values is a state, whose changes say little beside a measurement's.
_SWITCH_WEIGHT = 0.05


@dataclass(frozen=True)
class Columns:
    """The columns of one series of `row_count` rows. `indices` has each one's usable rows."""

    series: list[Series]
    indices: list[slice | Ints]
    row_count: int

    def stack_rows(self, arrays: list[np.ndarray]) -> Floats:
        """An array for each column as a matrix (columns, rows), with 0 in unusable cells."""
        matrix = np.zeros((len(arrays), self.row_count))
        for line, indices, array in zip(matrix, self.indices, arrays, strict=True):
            line[indices] = array
        return matrix

    def compute_weights(self) -> Floats:
        """Each column's weight in a mean. It is 0 for a constant, and small for two values."""
        if len(self.series) == 1:
            return np.ones(1)
        weights = np.zeros(len(self.series))
        for index, series in enumerate(self.series):
            values = series.values
            lowest, highest = values.min(), values.max()
            if lowest < highest:
                is_switch = ((values == lowest) | (values == highest)).all()
                weights[index] = _SWITCH_WEIGHT if is_switch else 1.0
        return weights / (weights.sum() or 1.0)

    def distribute_scores(
        self, evidence: Floats, is_flagged: Bools, contributions: Floats
    ) -> list[Floats]:
        """Each column's scores. A row's highest is above 1 exactly if it `is_flagged`.

        That score rises with the row's `evidence`. The other columns get their fraction of the
        largest of the `contributions`, which have shape (columns, rows).
        """
        scaled = evidence / _EVIDENCE_SCALE
        scores = np.where(is_flagged, 1.001 + scaled, scaled / (1 + scaled))
        fractions = (contributions + 1e-12) / (contributions.max(axis=0) + 1e-12)
        return [(scores * line)[rows] for line, rows in zip(fractions, self.indices, strict=True)]


@with_parameters
class JointSeriesDetector(SeriesDetector):
    """Subclasses implement `fit_columns`. `alpha` applies to a row, whatever its columns.

    A series is cut into segments of `segment_length` rows, and the last takes the remainder. Each
    is fitted separately. Flags with at most `max_gap` rows between them are one incident.
    """

    limit = 1.0
    segment_length = 1 << 16

    max_gap: Annotated[int, Count(0)] = 30

    @abstractmethod
    def fit_columns(self, columns: Columns) -> list[Fit]:
        """A `Fit` for each of `columns.series`, which all have at least `min_points`."""

    def fit(self, series: Series) -> Fit:
        return self.fit_columns(Columns([series], [slice(None)], len(series)))[0]
