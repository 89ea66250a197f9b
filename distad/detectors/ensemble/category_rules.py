"""Rare categories, and rare combinations such as a country with the wrong currency.

Each categorical column has a parent: the other one that predicts it best, if any does. A category b
with the parent category a has the probability

    (count(a, b) - 1 + strength * P(b)) / (count(a) - 1 + strength)

which leaves the row itself out. A row's surprisal is measured from the mean for its parent
category, so that a column of many equally rare categories adds nothing.

A combination's deficit is log(P(b) / P(b | a)). A second set of rules has only the surprisals of
combinations with a deficit, where a nearly determines b. So a broken rule does not compete with
rare categories.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.preprocessing.levels import count_leading_levels
from distad.preprocessing.preprocessor import Preprocessor
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_indexes, require_valid
from distad.sites import Sites
from distad.summaries.counts import CompactCounts

_MAX_LEVELS = 768
# With more rows times pairs of columns than this, only the sample is counted.
_MAX_PAIRS = 1 << 29
_STRENGTHS = (0.1, 1.0, 10.0, 100.0)
# In nats per row. A parent that predicts less than this is not worth its noise.
_MIN_GAIN = 0.05
# An unseen category counts as this many rows.
_MIN_COUNT = 0.5
# In nats. A combination with a smaller deficit counts only in proportion.
_FULL_DEFICIT = 2.0
# In nats. The tail of the surprisals is then at least that of a tenfold rarer category.
MIN_SURPRISAL_SPREAD = 3.8


@with_schema("CategoryRules", "parents surprisals")
@dataclass(frozen=True)
class CategoryRules:
    """`surprisals[j][parent code, code]` is for column j, where the last code stands for the rest.

    A column with no parent is its own parent, and its table has one row.
    """

    parents: Ints
    surprisals: tuple[Floats, ...]

    @classmethod
    async def fit(cls, rows: Sites, sample: Sites, preprocessor: Preprocessor) -> tuple[Self, ...]:
        """One round. The rules for all categories, if any is frequent, and for any deficits."""
        levels = preprocessor.levels
        sizes = count_leading_levels(levels, 0, _MAX_LEVELS) + 1
        columns = np.flatnonzero(sizes > 1)
        if not len(columns):
            return ()
        parents, tables = np.arange(len(levels)), [np.zeros((1, 1))] * len(levels)
        violations = list(tables)
        counted = rows if rows.n_rows * len(columns) ** 2 <= _MAX_PAIRS else sample
        upper = (await counted.reduce(_count_pairs, preprocessor, columns, sizes[columns])).wide
        pairs = upper + np.triu(upper, 1).T
        starts = np.cumsum(sizes[columns]) - sizes[columns]
        spans = [slice(*ends) for ends in zip(starts, starts + sizes[columns], strict=True)]
        counts, row_count = pairs.diagonal(), pairs[spans[0], spans[0]].sum()
        priors = np.maximum(counts - 1, _MIN_COUNT) / max(row_count, 1)
        # (parent, strength, child): the log-likelihood gained over the column's own frequencies.
        gains = np.array(
            [
                [
                    np.add.reduceat(np.sum(pairs[span] * np.log(table / priors), axis=0), starts)
                    for table in (
                        _estimate_probabilities(pairs[span], counts[span], priors, s)
                        for s in _STRENGTHS
                    )
                ]
                for span in spans
            ]
        )
        for child, span in enumerate(spans):
            gains[child, :, child] = -np.inf
            parent, strength = divmod(int(gains[..., child].argmax()), len(_STRENGTHS))
            observed, table = counts[None, span], priors[None, span]
            if gains[parent, strength, child] > _MIN_GAIN * row_count:
                parents[columns[child]], observed = columns[parent], pairs[spans[parent], span]
                table = _estimate_probabilities(
                    observed, observed.sum(1), priors[span], _STRENGTHS[strength]
                )
            surprisals = tables[columns[child]] = _subtract_mean_surprisal(table, observed)
            deficits = np.maximum(np.log(priors[span] / table), 0)
            # The last code stands for many categories, so it is no rule.
            certainties = table[:, :-1].max(axis=1, keepdims=True) ** 2
            weights = certainties * np.minimum(deficits / _FULL_DEFICIT, 1)
            violations[columns[child]] = weights * surprisals
        has_parents = np.any(parents != np.arange(len(levels)))
        return tuple(cls(parents, tuple(each)) for each in [tables, violations][: 1 + has_parents])

    def compute_surprisals(self, codes: Ints) -> Floats:
        """(rows, columns), in nats."""
        surprisals = np.empty(codes.shape, order="F")
        for column, (parent, table) in enumerate(zip(self.parents, self.surprisals, strict=True)):
            cells = np.minimum(codes[:, [parent, column]], np.subtract(table.shape, 1))
            surprisals[:, column] = table[cells[:, 0], cells[:, 1]]
        return surprisals

    def measure(self, codes: Ints) -> Floats:
        """Each row's largest surprisal."""
        return self.compute_surprisals(codes).max(axis=1)

    def compute_contributions(self, codes: Ints, preprocessor: Preprocessor) -> Floats:
        """(rows, features): 1 for the most surprising column, and half for its parent."""
        columns, rows = self.compute_surprisals(codes).argmax(axis=1), np.arange(len(codes))
        features = preprocessor.layout.categorical
        contributions = np.zeros((len(codes), preprocessor.number_count + len(features)))
        contributions[rows, features[self.parents[columns]]] = 0.5
        contributions[rows, features[columns]] = 1
        return contributions

    def validate_state(self, preprocessor: Preprocessor) -> None:
        column_count = len(preprocessor.levels)
        require_valid(self.parents.shape == (column_count,), len(self.surprisals) == column_count)
        require_indexes(self.parents, column_count)
        require_valid(*(table.ndim == 2 and table.size for table in self.surprisals))


def _estimate_probabilities(
    pairs: Ints, parent_counts: Ints, priors: Floats, strength: float
) -> Floats:
    """The probabilities in the module's formula."""
    totals = np.maximum(parent_counts - 1, 0)[:, None] + strength
    return (np.maximum(pairs - 1, 0) + strength * priors) / totals


def _subtract_mean_surprisal(probabilities: Floats, observed: Ints) -> Floats:
    surprisals = -np.log(probabilities)
    weights = observed + probabilities
    return surprisals - np.average(surprisals, axis=1, weights=weights, keepdims=True)


def _count_pairs(
    rows: Rows, preprocessor: Preprocessor, columns: Ints, sizes: Ints
) -> CompactCounts:
    """The upper triangle of the Gram matrix of the one-hot `columns`."""
    counts = np.zeros((sizes.sum(),) * 2, np.int64)
    codes = preprocessor.encode_categories(rows.values)
    indexes = np.minimum(codes[:, columns], sizes - 1) + (np.cumsum(sizes) - sizes)
    _add_pairs(np.ascontiguousarray(indexes), counts)
    return CompactCounts.from_counts(counts)


@kernel()
def _add_pairs(indexes: Ints, counts: Ints) -> None:
    for row in indexes:
        for first in range(len(row)):
            line = counts[row[first]]
            for second in range(first, len(row)):
                line[row[second]] += 1
