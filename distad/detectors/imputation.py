"""Imputation of empty cells that preserves each column's distribution and the correlations.

The model is a Gaussian copula. A quantile table maps each column to standard normal scores, which
are treated as jointly Gaussian. A fit receives random draws from the conditional distribution of a
row's empty cells; scoring uses the conditional median. Random numbers are hashes of the row
identity and all sums are exact, so the imputed values do not depend on the split.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from distad.arrays import Floats, Ints
from distad.detectors.ellipsoid import Ellipsoid
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape, require_valid
from distad.sites import Sites
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.cells import round_to_grid
from distad.summaries.counts import ArraySum
from distad.summaries.extremes import MinMax
from distad.summaries.quantile_table import QuantileTable
from distad.summaries.quantiles import Ordered
from distad.summaries.standardiser import Standardiser

# Wider tables are imputed one column at a time.
_MAX_COPULA_COLUMNS = 128
_KNOT_LEVELS = special.ndtr(np.linspace(-3.5, 3.5, 29))
_MAX_NORMAL_SCORE = 5.0
_GRID_STEPS = 1024
_SAMPLE_SIZE, _SAMPLE_RUN_LENGTH = 4096, 8
_EM_ITERATIONS = 3
_TIE_BREAK_STREAM, _NOISE_STREAM = 1, 2


@with_schema("Imputer", "knots normal_scores observed_counts correlation centre")
@dataclass(frozen=True)
class Imputer:
    """`knots` and their `normal_scores`, both (columns, knots), define the quantile functions.

    `correlation` is that of the normal scores, or None if the columns are treated as independent.
    `observed_counts` has each column's number of non-empty cells. `centre` is the mean of the
    imputed rows, once that is known.
    """

    knots: Floats
    normal_scores: Floats
    observed_counts: Ints
    correlation: Floats | None = None
    centre: Floats | None = None

    @classmethod
    async def fit(cls, rows: Sites) -> tuple[Self, MinMax]:
        """The imputer, and the range of each column's observed values."""
        ordered = await Ordered.from_incomplete(rows.view(Rows.drop_infinite))
        imputer = cls(*await _fit_quantile_functions(ordered), ordered.column_counts)
        if not 1 < len(imputer.knots) <= _MAX_COPULA_COLUMNS:
            return imputer, ordered.ends
        sample = rows.sample(_SAMPLE_SIZE, run=_SAMPLE_RUN_LENGTH)
        sample = sample.map(_transform_rows, imputer, get_first_id(rows))
        correlation = _estimate_pairwise_correlation(*(await sample.reduce(_sum_pairs)).value)
        for iteration in range(1, _EM_ITERATIONS + 1):
            sums = await sample.reduce(_sum_imputed, correlation, _NOISE_STREAM + iteration)
            correlation = _estimate_correlation(sums.value)
        return replace(imputer, correlation=correlation), ordered.ends

    def fill_medians(self, values: Floats, centre: Floats | None = None) -> Floats:
        """`values` with each empty cell set to its conditional median.

        The distribution is shifted to `centre`, which changes as a stream's model follows drift.
        """
        shift = 0.0 if centre is None or self.centre is None else centre - self.centre
        scores = self.transform(values - shift, np.full(values.shape, 0.5))
        scores = _impute_scores(scores, self.correlation, np.zeros(values.shape))
        return np.where(np.isnan(values), self.inverse_transform(scores) + shift, values)

    def transform(self, values: Floats, tie_breaks: Floats) -> Floats:
        """Normal scores. A tied value spans a range of ranks; `tie_breaks` in (0, 1) pick one."""
        upper, lower = np.empty((2, *values.shape))
        for column, (knots, scores) in enumerate(zip(self.knots, self.normal_scores, strict=True)):
            upper[:, column] = np.interp(values[:, column], knots, scores)
            lower[:, column] = np.interp(-values[:, column], -knots[::-1], scores[::-1])
        upper, lower = special.ndtr(upper), special.ndtr(lower)
        return round_to_grid(special.ndtri(lower + tie_breaks * (upper - lower)), _GRID_STEPS)

    def inverse_transform(self, scores: Floats) -> Floats:
        columns = zip(scores.T, self.normal_scores, self.knots, strict=True)
        return np.column_stack([np.interp(*arguments) for arguments in columns])

    def validate_state(self, n_features: int) -> None:
        require_shape((n_features, self.knots.shape[1]), self.knots, self.normal_scores)
        require_valid(self.correlation is None or self.correlation.shape == (n_features,) * 2)


def get_first_id(rows: Sites) -> int:
    """Identities count from here, so one site of many is imputed as if it were the only one."""
    return rows.partitions[0].ids.start


def impute_rows(rows: Rows, imputer: Imputer, bounds: MinMax, first_id: int) -> Rows:
    """The finite rows, with random draws within `bounds` in their empty cells."""
    if rows.clean:
        return rows
    rows = rows.drop_infinite()
    incomplete = _transform_rows(rows.take(rows.mask_incomplete()), imputer, first_id)
    scores = _draw_scores(incomplete, imputer.correlation, _NOISE_STREAM)
    draws = imputer.inverse_transform(scores).clip(bounds.least, bounds.greatest)
    return rows.fill_with(lambda values: np.where(np.isnan(values), draws, values))


async def _fit_quantile_functions(ordered: Ordered) -> tuple[Floats, Floats]:
    """Knots and normal scores. The tails are extrapolated, so lone outliers are not replicated."""
    counts = np.maximum(ordered.column_counts, 1)
    margin = np.minimum(np.clip(counts // 10, 1, MIN_PINNED_ROWS), (counts - 1) // 2)
    ranks = np.clip(_KNOT_LEVELS[:, None] * counts, margin, counts - 1 - margin).astype(np.int64)
    knots = await ordered.near(ranks, np.minimum(ranks, counts - 1 - ranks) // 8)
    table = await QuantileTable.from_knots(ordered, np.sort(knots.T, axis=1))
    # Each knot appears twice, with the ranks below and through it, so ties remain ties.
    knots = np.repeat(table.knots, 2, axis=1)
    levels = np.sort(np.hstack([table.below, table.through]), axis=1) / counts[:, None]
    scores = special.ndtri(levels).clip(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)
    slopes = np.ptp(knots, axis=1) / np.maximum(np.ptp(scores, axis=1), 1)
    lowest = knots[:, 0] - slopes * (_MAX_NORMAL_SCORE + scores[:, 0])
    highest = knots[:, -1] + slopes * (_MAX_NORMAL_SCORE - scores[:, -1])
    limit = np.full(len(knots), _MAX_NORMAL_SCORE)
    return np.column_stack([lowest, knots, highest]), np.column_stack([-limit, scores, limit])


def _draw_uniform(rows: Rows, stream: int) -> Floats:
    """One number in (0, 1) for each cell, determined by its row identity, column and `stream`."""
    row_hashes = pd.util.hash_array(rows.ids + (stream << 48))
    cells = row_hashes[:, None] + np.arange(rows.values.shape[1], dtype=np.uint64)
    return ((pd.util.hash_array(cells.ravel()) >> 32).reshape(cells.shape) + 0.5) / 2**32


def _transform_rows(rows: Rows, imputer: Imputer, first_id: int) -> Rows:
    rows = rows.drop_infinite()
    rows = Rows(rows.values, rows.ids - first_id, clean=False)
    scores = imputer.transform(rows.values, _draw_uniform(rows, _TIE_BREAK_STREAM))
    return replace(rows, values=scores)


def _draw_scores(scores: Rows, correlation: Floats | None, stream: int) -> Floats:
    return _impute_scores(scores.values, correlation, special.ndtri(_draw_uniform(scores, stream)))


def _impute_scores(scores: Floats, correlation: Floats | None, noise: Floats) -> Floats:
    """For standard normal `noise`, a conditional draw; for zero `noise`, the conditional mean.

    With u an unconditional draw, u + E[missing | observed - u] has the conditional distribution.
    """
    if correlation is not None and len(scores):
        root = np.linalg.cholesky(correlation)
        ellipsoid = Ellipsoid(Standardiser.identity(len(root)), np.linalg.inv(root))
        noise = noise @ root.T
        noise += ellipsoid.fill(scores - noise)
    return np.where(np.isnan(scores), round_to_grid(noise, _GRID_STEPS), scores)


def _sum_pairs(scores: Rows) -> ArraySum:
    """For each pair of columns, over the rows that have both: count, products and squares."""
    observed, values = 1.0 - np.isnan(scores.values), np.nan_to_num(scores.values)
    return ArraySum(np.array([observed.T @ observed, values.T @ values, (values**2).T @ observed]))


def _sum_imputed(scores: Rows, correlation: Floats, stream: int) -> ArraySum:
    values = _draw_scores(scores, correlation, stream)
    return ArraySum(values.T @ values)


def _estimate_pairwise_correlation(counts: Floats, products: Floats, squares: Floats) -> Floats:
    """The initial estimate for EM. A pair that few rows share is shrunk towards zero."""
    width = len(counts)
    correlation = products / np.sqrt(np.maximum(squares * squares.T, 1)) * counts / (counts + width)
    np.fill_diagonal(correlation, 1)
    # Pairwise estimates need not be positive definite; a negative eigenvalue measures their error.
    eigenvalues, axes = np.linalg.eigh(correlation)
    floor = max(-eigenvalues[0], 1 / _GRID_STEPS)
    return _normalise_diagonal((axes * np.maximum(eigenvalues, floor)) @ axes.T)


def _estimate_correlation(products: Floats) -> Floats:
    """With a prior of one independent row for each column, which keeps it positive definite."""
    return _normalise_diagonal(products + len(products) * np.eye(len(products)))


def _normalise_diagonal(covariance: Floats) -> Floats:
    scale = np.sqrt(covariance.diagonal())
    return covariance / scale / scale[:, None]
