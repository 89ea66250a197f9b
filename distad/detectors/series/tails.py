"""Limits from a series' own scores, by extrapolating their upper tail.

The tail is that of Tukey's h distribution, `scale * z * exp(h * z**2 / 2)` for a Gaussian z. It is
Gaussian for h = 0, and otherwise falls like a power.
"""

import math

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.kernels.compiler import kernel

# The fit omits the highest eighth of these blocks, so that a few long events do not bias it.
_BLOCK_COUNT, _BLOCKS_PER_OMITTED = 32, 8
# An omitted block holds an outlier if its maximum is this many times that of the kept ones.
_OUTLIER_RATIO = 2.0
# The tail is fitted between these fractions of the positive values, counted from the top.
_MAX_FRACTION, _MIN_FRACTION, _QUANTILE_COUNT = 0.3, 0.01, 8
# A tail as heavy as that of Student's t with two degrees of freedom.
_MAX_SHAPE = 0.3
# The shape is shrunk towards 0 if it is within its sampling error, whose variance is about this
# over the count, or if the values are fewer than this.
_SHAPE_VARIANCE, _MIN_SHAPE_COUNT = 1.0, 30


@kernel()
def _list_block_edges(length: int) -> Ints:
    block_count = min(_BLOCK_COUNT, length)
    return np.arange(block_count + 1) * length // block_count


@kernel()
def mask_typical(values: Floats) -> Bools:
    """A mask without the blocks of consecutive `values` that have the highest maxima."""
    edges = _list_block_edges(len(values))
    block_count = len(edges) - 1
    maxima, mask = np.full(block_count, -np.inf), np.ones(len(values), np.bool_)
    for block in range(block_count):
        for value in values[edges[block] : edges[block + 1]]:
            maxima[block] = max(maxima[block], value)
    for _ in range(block_count // _BLOCKS_PER_OMITTED):
        block = int(maxima.argmax())
        mask[edges[block] : edges[block + 1]], maxima[block] = False, -np.inf
    return mask


def estimate_tail_limit(values: Floats, alpha: float) -> float:
    """The level that a fraction `alpha` of typical `values` exceeds, or 0 if none is positive.

    >>> round(estimate_tail_limit(np.random.default_rng(0).normal(size=100_000), 1e-3), 1)
    3.1
    """
    positives, omitted_count = _select_positives(values)
    positives.sort()
    return _fit_tail(positives, omitted_count, len(values), alpha)


@kernel()
def _select_positives(values: Floats) -> tuple[Floats, int]:
    """The positive typical values, and the number of omitted blocks that hold no outlier."""
    mask, positives, count = mask_typical(values), np.empty(len(values)), 0
    for index in range(len(values)):
        positives[count] = values[index]
        count += int(mask[index] & (values[index] > 0))
    bound = _OUTLIER_RATIO * positives[:count].max() if count else 0.0
    edges, omitted_count = _list_block_edges(len(values)), 0
    for block in range(len(edges) - 1):
        if not mask[edges[block]]:
            omitted_count += int(values[edges[block] : edges[block + 1]].max() <= bound)
    return positives[:count], omitted_count


@kernel()
def _fit_tail(ascending: Floats, omitted_count: int, total_count: int, alpha: float) -> float:
    count = len(ascending)
    if not count:
        return 0.0
    kept_fraction = 1 - 1 / _BLOCKS_PER_OMITTED
    omitted = kept_fraction * omitted_count  # Normal values that outrank all those kept.
    first_rank, last_rank = max(1.0, _MIN_FRACTION * count), max(1.0, _MAX_FRACTION * count)
    exponents, log_scales = np.empty(_QUANTILE_COUNT), np.empty(_QUANTILE_COUNT)
    for index in range(_QUANTILE_COUNT):
        rank = int(first_rank * (last_rank / first_rank) ** (index / (_QUANTILE_COUNT - 1)))
        z = invert_half_normal((rank + omitted) / (count + omitted + 1))
        exponents[index], log_scales[index] = z * z / 2, np.log(ascending[count - rank] / z)
    target = invert_half_normal(alpha * kept_fraction * total_count / count)
    # The margin is about two standard errors of the fitted scale.
    return extrapolate_tail(exponents, log_scales, count, target) * (1 + 1.5 / np.sqrt(count))


@kernel()
def extrapolate_tail(exponents: Floats, log_scales: Floats, count: float, target: float) -> float:
    """The quantile that matches the Gaussian quantile `target`.

    `exponents` are `z**2 / 2`, descending, and `log_scales` are `log(quantile / z)`. They
    come from `count` values.
    """
    size, covariance, variance = len(exponents), 0.0, 1e-9
    mean_exponent = exponents.mean()
    for index in range(size):
        covariance += (exponents[index] - mean_exponent) * log_scales[index]
        variance += (exponents[index] - mean_exponent) ** 2
    shape = min(max(covariance / variance, 0.0), _MAX_SHAPE)
    shape *= shape**2 / (shape**2 + _SHAPE_VARIANCE / count) / (1 + (_MIN_SHAPE_COUNT / count) ** 2)
    top = max(1, size // 3)
    log_scale = log_scales[:top].mean() + shape * (target**2 / 2 - exponents[:top].mean())
    return target * np.exp(log_scale)


@kernel()
def invert_half_normal(probability: float) -> float:
    """The z that the magnitude of a Gaussian exceeds with `probability`, and at least 1."""
    if probability > 0.3173:
        return 1.0
    z = np.sqrt(-2 * np.log(probability))
    for _ in range(4):  # Newton's method on the logarithm of the survival function.
        survival = math.erfc(z / np.sqrt(2))
        z += np.log(survival / probability) * survival / (np.sqrt(2 / np.pi) * np.exp(-z * z / 2))
    return z
