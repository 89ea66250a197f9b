"""Robust column statistics of a matrix with missing values (NaN) and outliers."""

import numpy as np
import pandas as pd
from scipy import special

from distad.arrays import Floats, Ints

_MAD_TO_SIGMA = 1.4826
_OUTLIER_SIGMAS = 4.0
_MAX_STANDARDISED = 1e9
_MAX_SKEWNESS = 0.3
_INNER_TAIL, _OUTER_TAIL = 0.15, 0.025


def compute_quantile(values: Floats, fraction: float) -> Floats:
    """As `np.nanquantile`, which is slow on many columns and warns of empty ones."""
    ordered = np.sort(values, axis=0)
    position = fraction * np.maximum(count_observed(values) - 1, 0)
    low, high = (
        np.take_along_axis(ordered, rounding(position).astype(int)[None], axis=0)[0]
        for rounding in (np.floor, np.ceil)
    )
    return low + (high - low) * (position % 1)


def count_observed(values: Floats, axis: int = 0) -> np.ndarray:
    return np.sum(~np.isnan(values), axis=axis)


def group_equal_rows(patterns: np.ndarray) -> list[Ints]:
    """The row indices of each group of equal rows of `patterns`."""
    groups: dict[bytes, list[int]] = {}
    for row, pattern in enumerate(patterns):
        groups.setdefault(pattern.tobytes(), []).append(row)
    return [np.array(rows) for rows in groups.values()]


def compute_mean(values: Floats, axis: int = 0) -> Floats:
    return np.nansum(values, axis=axis) / np.maximum(count_observed(values, axis), 1)


def divide_or_nan(numerator: Floats, denominator: Floats) -> Floats:
    """NaN where `denominator` is zero."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def estimate_scale(deviations: Floats) -> Floats:
    """The root mean square without outliers or, if that is zero, with them."""
    magnitudes = np.abs(deviations)
    mad_scale = _MAD_TO_SIGMA * compute_quantile(magnitudes, 0.5)
    trimmed_scale = np.sqrt(
        compute_mean(np.where(magnitudes <= _OUTLIER_SIGMAS * mad_scale, magnitudes, np.nan) ** 2)
    )
    return np.where(trimmed_scale > 0, trimmed_scale, np.sqrt(compute_mean(magnitudes**2)))


def standardise_columns(values: Floats) -> Floats:
    deviations = values - compute_quantile(values, 0.5)
    return divide_or_nan(deviations, estimate_scale(deviations)).clip(
        -_MAX_STANDARDISED, _MAX_STANDARDISED
    )


def to_normal_scores(values: Floats) -> Floats:
    """Rank-based normal scores of each column, which remove skew and heavy tails.

    Ranks alone would cap the largest value, so each tail is extrapolated as an exponential.
    """
    ranks = pd.DataFrame(np.nan_to_num(values, nan=np.inf)).rank().to_numpy(copy=True)
    fractions = np.where(np.isnan(values), np.nan, ranks / (count_observed(values) + 1))
    scores = special.ndtri(fractions)
    for sign in (1, -1):
        signed = sign * values
        cutoff = compute_quantile(signed, 1 - _OUTER_TAIL)
        decay = (cutoff - compute_quantile(signed, 1 - _INNER_TAIL)) / np.log(
            _INNER_TAIL / _OUTER_TAIL
        )
        excess = divide_or_nan(signed - cutoff, np.where(decay > 0.05, decay, 0))
        is_tail = excess > 0
        scores[is_tail] = -sign * special.ndtri_exp(np.log(_OUTER_TAIL) - excess[is_tail])
    return scores - compute_mean(scores)


def remove_skew(values: Floats) -> Floats:
    """`values` with each strongly skewed column replaced by its normal scores."""
    low, middle, high = (compute_quantile(values, fraction) for fraction in (0.1, 0.5, 0.9))
    is_skewed = np.abs(low + high - 2 * middle) > _MAX_SKEWNESS * (high - low)
    values = values.copy()
    values[:, is_skewed] = to_normal_scores(standardise_columns(values[:, is_skewed]))
    return values


def estimate_dof(series: Floats) -> float:
    """The degrees of freedom in the variance of one standardised, autocorrelated series."""
    power = np.abs(np.fft.rfft(np.nan_to_num(series).clip(-3, 3))) ** 2
    independent = 4 * power.sum() ** 2 / max(np.sum(power**2), 1e-300)
    return max(3.0, independent * float(count_observed(series)) / len(series))
