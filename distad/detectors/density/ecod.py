"""Outliers by empirical cumulative distribution (Li, Zhao, Hu, Botta, Ionescu and Chen, 2022)."""

from typing import cast

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.model import with_parameters
from distad.detectors.outer_fences import OuterFences
from distad.detectors.traits import Traits
from distad.kernels.compiler import kernel
from distad.kernels.tiles import TILE_ROWS, run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.sites import Sites
from distad.summaries.moments import Moments
from distad.summaries.quantile_table import MAX_KNOTS, QuantileTable
from distad.summaries.quantiles import Ordered


@with_schema("ecod", "table_ scale_ fences_?")
@with_parameters
class ECOD(CalibratedDetector):
    """The sum over the columns of -log(the share of rows as far out in the value's nearer tail).

    The shares come from a frozen table of quantiles, and between its knots are interpolated. Past
    a column's range, the term grows with the logarithm of the distance. Beyond the
    `OuterFences` it grows faster, so that one gross error outweighs any number of other columns.

    Parameters
    ----------
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Li, Zhao, Hu, Botta, Ionescu and Chen, "ECOD: unsupervised outlier detection using empirical
    cumulative distribution functions", 2022.

    Examples
    --------
    >>> ECOD().fit([[1.0], [2.0], [3.0], [4.0]]).anomaly_score([[4.0], [2.0]]).round(3)
    array([1.386, 0.693])
    """

    traits = Traits(
        name="ecod",
        family="density",
        finds="a row that is in the tails of its columns",
        assumes="columns with one mode",
        rounds="about 9",
        sends="means, variances, extremes, counts, values that many rows share",
        reveals_values=True,
    )

    # A format 1 model has none.
    fences_ = cast(OuterFences | None, None)

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.table_ = await QuantileTable.from_ordered(await Ordered.of(rows))
        self.scale_ = moments.scale
        self.fences_ = OuterFences.from_table(self.table_)

    def _fill_missing(self, values: Floats) -> Floats:
        return np.where(np.isnan(values), self.table_.get_quantile(0.5), values)

    def _score(self, values: Floats) -> Floats:
        (scores,) = self._sums(values, [np.arange(values.shape[1])])
        if self.fences_ is not None:
            scores += self._excess_weight * self.fences_.sum_excess(values)
        return scores

    @property
    def _excess_weight(self) -> float:
        """The standard deviation of the score, for independent columns."""
        return self.n_varying_**0.5

    def _contributions(self, values: Floats) -> Floats:
        terms = np.column_stack(self._sums(values, list(np.arange(values.shape[1])[:, None])))
        if self.fences_ is not None:
            terms += self._excess_weight * self.fences_.compute_excess(values)
        return np.copysign(np.maximum(terms - np.log(2), 0), values - self.table_.get_quantile(0.5))

    def _sums(self, values: Floats, groups: list[Ints]) -> list[Floats]:
        table, count = self.table_, self.table_.count
        below, through = table.below.astype(float), table.through.astype(float)

        def compute_term(left: Floats, right: Floats) -> Floats:
            return np.log(count / np.maximum(np.minimum(left, right), 1))

        # A value between two knots is itself one more row in its tail.
        left, right = through[:, :-1] + 1, count - below[:, 1:] + 1
        after = compute_term(left, np.maximum(count - through[:, :-1], right))
        before = compute_term(np.maximum(below[:, 1:], left), right)
        knots = np.full((len(below), MAX_KNOTS + 1), np.inf)
        knots[:, : below.shape[1]] = table.knots
        lookup = (
            knots,
            compute_term(through, count - below),
            after,
            before,
            self.scale_,
            np.log(2 * count),
        )

        def add_up(columns: Ints) -> Floats:
            sums = np.zeros(len(values))
            run_blocks(lambda s: _add_terms(values, s.start, columns, lookup, sums[s]), values)
            return sums

        return list(map(add_up, groups))

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        require_shape((n_features,), self.scale_)


@kernel()
def _add_terms(
    values: Floats,
    start: int,
    columns: Ints,
    lookup: tuple[Floats, Floats, Floats, Floats, Floats, float],
    scores: Floats,
) -> None:
    all_knots, at, after, before, scale, past_range = lookup
    line, indices = np.empty(TILE_ROWS), np.empty(TILE_ROWS, np.uint32)
    for first in range(0, len(scores), TILE_ROWS):
        sums = scores[first : first + TILE_ROWS]
        for column in columns:
            knots, last = all_knots[column], at.shape[1] - 1
            for row in range(len(sums)):
                line[row], indices[row] = values[start + first + row, column], 0
            # The rows take each step of a binary search together, so that their loads overlap.
            for step in (64, 32, 16, 8, 4, 2, 1):
                for row in range(len(sums)):
                    indices[row] += step * (knots[np.uint32(indices[row] + step - 1)] < line[row])
            for row in range(len(sums)):
                value, index = line[row], indices[row]
                if value == knots[index]:
                    sums[row] += at[column, index]
                elif 0 < index <= last:
                    gap = np.uint32(index - 1)
                    along = (value - knots[gap]) / (knots[index] - knots[gap])
                    sums[row] += after[column, gap] + along * (
                        before[column, gap] - after[column, gap]
                    )
                else:
                    beyond = max(knots[0] - value, value - knots[last])
                    sums[row] += past_range + np.log1p(beyond / scale[column])
