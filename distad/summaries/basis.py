"""A low-rank approximation of a large covariance matrix."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Bools, Floats
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.summaries.standardiser import Standardiser


@with_schema("Basis", "rank factor")
@dataclass(frozen=True)
class Basis:
    """At most `rank` orthogonal rows, whose Gram matrix approximates the standardised scatter.

    Each merge truncates again, so the result depends slightly on the split.
    """

    rank: int
    factor: Floats

    @classmethod
    def from_rows(cls, rows: Rows, standardise: Standardiser, rank: int) -> Self:
        from sklearn.utils.extmath import randomized_svd

        standard = standardise(rows.values)
        if not len(rows):
            return cls(rank, standard)
        _, singular_values, axes = randomized_svd(
            standard, min(rank, *standard.shape), random_state=0
        )
        return cls(rank, singular_values[:, None] * axes)

    def merge(self, other: Self) -> Basis:
        stacked = np.vstack([self.factor, other.factor])
        _, singular_values, axes = np.linalg.svd(stacked, full_matrices=False)
        return Basis(self.rank, (singular_values[:, None] * axes)[: self.rank])

    def decorrelate(self, is_selected: Bools, count: int) -> Basis:
        """With the selected columns uncorrelated with all others, each on a separate axis."""
        unit_axes = np.sqrt(count) * (
            np.flatnonzero(is_selected)[:, None] == np.arange(len(is_selected))
        )
        return Basis(self.rank, np.vstack([self.factor * ~is_selected, unit_axes]))

    def compute_principal_axes(self, count: int, min_variance: float) -> tuple[Floats, Floats]:
        """Variances in descending order, and the axis of each as a row."""
        _, singular_values, axes = np.linalg.svd(self.factor, full_matrices=False)
        return np.maximum(singular_values**2 / count, min_variance), axes
