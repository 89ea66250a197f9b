"""The transform of each numeric column: `(asinh((x - origin) / scale) - mean) / deviation`.

asinh is linear within `scale` of `origin`, and logarithmic beyond. So it keeps the order of extreme
values, and bounds their influence. Where the origin lies decides the treatment of skew:

- A column that is roughly symmetric, or mostly one value, has its origin at the median.
- A skewed column has it just outside the short tail, which gives a shifted logarithm.
- A duration has it at zero.

All of it follows from quantiles, so shifting or scaling a column does not change the result.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.kernels.asinh import apply_asinh
from distad.kernels.compiler import kernel
from distad.preprocessing.missing_codes import find_missing_codes, mask_missing_codes
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.extremes import MinMax
from distad.summaries.quantiles import Ordered

# The fit clips each column at the first and last of these.
_LEVELS = np.array([0.001, 0.02, 0.12, 0.25, 0.5, 0.75, 0.88, 0.98, 0.999])
_MEDIAN = 4
# The linear range of a symmetric column, in interquartile ranges: 5.4 Gaussian deviations.
_LINEAR_RANGE = 4
# A column is skewed if one tail is this many times as long as the other.
_MIN_TAIL_RATIO = 6
# A group of anomalies must not pass for such a tail. A small one leaves the 12th and 88th
# percentile symmetric, and in a large one the 98th lies little beyond the 88th.
_MIN_SHOULDER_RATIO, _MIN_TAIL_GROWTH = 1.8, 1.5
# The median of a skewed column, and of a duration, in units of `scale` from the origin.
_SKEWED_MEDIAN, _DURATION_MEDIAN = 8, 512
# Any other value in a constant column then lies about 28 deviations out.
_CONSTANT_SCALE = 1e-12
# A date is measured in centuries, so that later dates are normal and only absurd ones stand out.
_DATE_SCALE, _MIN_DATE_DEVIATION = 100 * 365.25 * 86_400, 0.2
# The range of a Gaussian, in deviations. It stands in where a column has no range of its own.
_USUAL_RANGE = 6.0

AMOUNT, COUNT, FLAG = range(3)


@with_schema(
    "NumberTransform",
    "missing_codes origins scales means weights bounds ranges roles empty_counts is_continuous",
)
@dataclass(frozen=True)
class NumberTransform:
    """`weights` are the inverse deviations; `bounds` and `ranges` are of the transformed values.

    A column `is_continuous` if its three quartiles differ.
    """

    missing_codes: Floats
    origins: Floats
    scales: Floats
    means: Floats
    weights: Floats
    bounds: MinMax
    ranges: Floats
    roles: Ints
    empty_counts: Ints
    is_continuous: Bools

    @classmethod
    async def fit(cls, values: Sites, is_date: Bools, is_duration: Bools) -> Self:
        """`values` are partitions of matrices, with NaN in empty cells."""
        ordered = await Ordered.from_incomplete(values)
        codes = await find_missing_codes(ordered)
        if not np.isnan(codes).all():
            ordered = await Ordered.from_incomplete(values.view(mask_missing_codes, codes))
        quantiles = await _find_quantiles(ordered)
        origins, scales = _choose_origins_and_scales(quantiles, is_duration)
        origins = np.where(is_date, quantiles[_MEDIAN], origins)
        scales = np.where(is_date, _DATE_SCALE, scales)
        bounds = np.arcsinh((quantiles[[0, -1]] - origins) / scales)
        # The sums are about the median, which avoids cancellation.
        medians, ones = np.arcsinh((quantiles[_MEDIAN] - origins) / scales), np.ones_like(scales)
        unused = np.zeros(len(scales), np.int64)
        is_continuous = np.all(np.diff(quantiles[3:6], axis=0) > 0, axis=0) & ~is_date
        clipping = MinMax(*(bounds - medians))
        draft = cls(
            codes, origins, scales, medians, ones, clipping, ones, unused, unused, is_continuous
        )
        summary = await values.reduce(_sum_columns, draft)
        sums, squares, fractional_counts, empty_counts = summary.value
        counts = np.maximum(ordered.column_counts, 1)
        offsets = sums / counts
        deviations = np.sqrt(np.maximum(squares / counts - offsets**2, 0))
        deviations = np.maximum(deviations, is_date * _MIN_DATE_DEVIATION)
        is_constant = quantiles[0] == quantiles[-1]
        weights = (ordered.column_counts > 0) / np.where(is_constant & ~is_date, 1, deviations)
        low, high = (bounds - medians - offsets) * weights
        extremes = np.array([ordered.ends.least, ordered.ends.greatest])
        # The other values of a column that is nearly always one value are too few to clip.
        is_sparse = quantiles[1] == quantiles[-2]
        full_ranges = np.diff(np.arcsinh((extremes - origins) / scales), axis=0)[0] * weights
        ranges = np.where(is_sparse, full_ranges, high - low)
        is_binary = extremes[1] - extremes[0] == 1
        return replace(
            draft,
            means=medians + offsets,
            weights=weights,
            bounds=MinMax(low, high),
            ranges=np.where(is_constant | is_date, _USUAL_RANGE, ranges),
            roles=np.select([fractional_counts > 0, is_binary], [AMOUNT, FLAG], COUNT),
            empty_counts=empty_counts.astype(np.int64),
        )

    @property
    def is_constant(self) -> Bools:
        return self.bounds.least == self.bounds.greatest

    def transform(self, values: Floats, out: Floats | None = None) -> Floats:
        """A column-major matrix, with NaN for empty cells and missing-value codes."""
        out = np.empty(values.shape, order="F") if out is None else out
        units = self.missing_codes, self.origins, 1 / self.scales, self.means, self.weights
        _transform_columns(values, *units, out.T)
        return out

    def clip(self, transformed: Floats) -> Floats:
        return transformed.clip(self.bounds.least, self.bounds.greatest)

    def validate_state(self, n_features: int) -> None:
        self.bounds.validate_state(n_features)
        arrays = (array for array in vars(self).values() if array is not self.bounds)
        require_shape((n_features,), *arrays)


async def _find_quantiles(ordered: Ordered) -> Floats:
    """(levels, columns), each to within a quarter of its distance from the nearer end."""
    last = np.maximum(ordered.column_counts - 1, 0)
    depths = np.minimum(_LEVELS, 1 - _LEVELS)[:, None] * last
    depths = np.minimum(np.ceil(depths), last // 2).astype(np.int64)
    ranks = np.where(_LEVELS[:, None] <= 0.5, depths, last - depths)
    quantiles = await ordered.near(ranks, np.minimum(depths // 4, last // 100))
    quantiles = np.maximum.accumulate(quantiles)
    # A column that is nearly constant would vanish if it were clipped.
    is_degenerate = quantiles[0] == quantiles[-1]
    quantiles[0] = np.where(is_degenerate, ordered.ends.least, quantiles[0])
    quantiles[-1] = np.where(is_degenerate, ordered.ends.greatest, quantiles[-1])
    return quantiles


def _choose_origins_and_scales(quantiles: Floats, is_duration: Bools) -> tuple[Floats, Floats]:
    minimum, low, low_shoulder, lower_quartile, median = quantiles[:5]
    upper_quartile, high_shoulder, high, maximum = quantiles[5:]
    scales = np.maximum(_LINEAR_RANGE * (upper_quartile - lower_quartile), (high - low) / 2)
    scales = np.where(scales > 0, scales, (maximum - minimum) / 2)
    scales = np.where(scales > 0, scales, _CONSTANT_SCALE * np.maximum(np.abs(median), 1))
    below, above = median - low, high - median
    short, long = np.minimum(below, above), np.maximum(below, above)
    # The margin keeps integers with exactly those ratios on one side, whatever their units.
    is_skewed = (short > 0) & (long > (_MIN_TAIL_RATIO + 1e-3) * short)
    shoulders = np.array([median - low_shoulder, high_shoulder - median])
    inner_short, inner_long = np.where(above > below, shoulders, shoulders[::-1])
    is_skewed &= inner_long > (_MIN_SHOULDER_RATIO + 1e-3) * inner_short
    is_skewed &= long > (_MIN_TAIL_GROWTH + 1e-3) * inner_long
    # The logarithm of the distance from this origin has two tails of equal length.
    shifts = below * (above / np.where(is_skewed, above - below, np.inf))
    is_logarithmic = is_duration & (median != 0)
    return (
        np.where(is_logarithmic, 0, median - shifts),
        np.select(
            [is_logarithmic, is_skewed],
            [np.abs(median) / _DURATION_MEDIAN, np.abs(shifts) / _SKEWED_MEDIAN],
            scales,
        ),
    )


def _sum_columns(values: Floats, draft: NumberTransform) -> ArraySum:
    """The sums and sums of squares of the clipped values; counts of non-integers and of NaNs."""
    clipped = draft.clip(draft.transform(values))
    is_empty = np.isnan(clipped)
    clipped[is_empty] = 0
    fractional_counts = np.sum((values > np.floor(values)) & ~is_empty, axis=0)
    sums, squares = clipped.sum(axis=0), np.vecdot(clipped.T, clipped.T)
    return ArraySum(np.array([sums, squares, fractional_counts, is_empty.sum(axis=0)]))


@kernel()
def _transform_columns(
    values: Floats,
    missing_codes: Floats,
    origins: Floats,
    factors: Floats,
    means: Floats,
    weights: Floats,
    lines: Floats,
) -> None:
    for start in range(0, len(values), 512):  # A block of a row-major matrix stays in the cache.
        block = values[start : start + 512]
        for column in range(values.shape[1]):
            line = lines[column, start : start + 512]
            code, origin, factor = missing_codes[column], origins[column], factors[column]
            for row in range(len(block)):
                value = block[row, column]
                line[row] = np.nan if value == code else (value - origin) * factor
            apply_asinh(line)
            mean, weight = means[column], weights[column]
            for row in range(len(line)):
                line[row] = (line[row] - mean) * weight
