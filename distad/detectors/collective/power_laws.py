"""Power-law models of egonet features, and the surprisal of deviations from them.

A surprisal is the negative natural logarithm of a p-value.
"""

import numpy as np
from scipy import special

from distad.arrays import Bools, Floats, Ints

# The coefficient of variation of large counts tends to 1 / sqrt of this.
_NEGATIVE_BINOMIAL_SIZE = 100.0
_TAIL_FRACTION = 0.2
# Values with a tail p-value below this are excluded from the tail's fit.
_EXCLUSION_ALPHA = 0.01
_MAX_GROUP = 50
# A node within this many links of its prediction is always an inlier.
_LINK_TOLERANCE = 2
_REFITS, _NEWTON_STEPS = 4, 25


def compute_deviance(counts: np.ndarray, expected: Floats | float) -> Floats:
    """The signed root of the negative binomial deviance, which is about a z-score."""
    size = _NEGATIVE_BINOMIAL_SIZE
    divergence = special.rel_entr(counts, expected) - special.rel_entr(
        counts + size, expected + size
    )
    return np.sign(counts - expected) * np.sqrt(2 * divergence.clip(0))


def predict_links(degrees: Ints, links: Ints) -> Floats:
    """The expected links among a node's neighbours, as a power of the number of neighbour pairs.

    Cliques and stars would bias the fit, so it is repeated without the outlying nodes.
    """
    levels, indices = np.unique(degrees, return_inverse=True)
    pairs = levels * (levels - 1) / 2
    # The power law flattens for the largest hubs, so predictions are capped at the observed
    # maximum.
    max_links = np.minimum(pairs, links.max(initial=1))
    is_inlier = (degrees <= np.quantile(degrees, 0.98)) & (
        links
        <= max(
            _LINK_TOLERANCE,
            np.quantile(links, min(0.85, 0.95 - _get_max_group_size(len(links)) / len(links))),
        )
    )
    for _ in range(_REFITS):
        nodes, totals = (
            np.bincount(indices, x, len(levels)) for x in (is_inlier, links * is_inlier)
        )
        expected = np.minimum(_fit_power_law(pairs, nodes, totals), max_links)[indices]
        deviances = np.abs(compute_deviance(links, expected))
        is_inlier = (deviances <= max(4, 3 * np.quantile(deviances, 0.7))) | (
            np.abs(links - expected) <= _LINK_TOLERANCE
        )
    return expected


def compute_extrapolation_factor(degrees: Ints) -> Floats:
    """The inflation of the prediction error for degrees far above the 98th percentile."""
    return np.sqrt(1 + np.log(degrees / (3 * np.quantile(degrees, 0.98))).clip(0))


def _fit_power_law(sizes: Floats, nodes: np.ndarray, totals: np.ndarray) -> Floats:
    """Negative binomial regression on log size. Weak priors regularise a triangle-free graph."""
    predicted, used = np.zeros(len(sizes)), sizes > 0
    if not nodes[used].any():
        return sizes
    logs, nodes, totals = np.log(sizes[used]), nodes[used], totals[used]
    design = np.column_stack([np.ones(len(logs)), logs - np.average(logs, weights=nodes)])
    coefficients = np.array([np.log((totals.sum() + 0.5) / nodes.sum()), 0.75])
    for _ in range(_NEWTON_STEPS):
        means = np.exp(design @ coefficients)
        damping, prior_counts = 1 / (1 + means / _NEGATIVE_BINOMIAL_SIZE), 0.5 * nodes / nodes.sum()
        gradient = design.T @ ((totals + prior_counts - nodes * means) * damping) - [
            0,
            4 * (coefficients[1] - 0.75),
        ]
        hessian = (design.T * (nodes * means * damping)) @ design + np.diag([1e-9, 4])
        coefficients += np.linalg.solve(hessian, gradient).clip(-0.5, 0.5)
    predicted[used] = np.exp(design @ coefficients)
    return predicted


def compute_log_residuals(sizes: Floats, totals: Floats) -> Floats:
    """Residuals of a log-log regression of `totals` on `sizes`, refitted without outliers."""
    x, y = np.log(sizes), np.log(totals)
    is_inlier = np.ones(len(x), bool)
    for _ in range(_REFITS):
        dx, dy = x - x[is_inlier].mean(), y - y[is_inlier].mean()
        # Adding 1 shrinks the slope towards 1, which matters only if all sizes are similar.
        power = (dx[is_inlier] @ dy[is_inlier] + 1) / (dx[is_inlier] @ dx[is_inlier] + 1)
        residuals = dy - power * dx
        is_inlier = np.abs(residuals) <= 3 * np.quantile(np.abs(residuals), 0.7) + 1e-9
    return residuals


def compute_tail_surprisal(values: Floats, min_scale: float, mask: Bools | None = None) -> Floats:
    """Surprisals under an exponential tail fitted to the highest fifth of `values[mask]`.

    The tail's scale is estimated, so p-values follow a Lomax distribution. A group that is
    improbable given the values below it is excluded from the fit, to prevent masking.
    """
    ranked = np.sort(values if mask is None else values[mask])[::-1]
    size = int(_TAIL_FRACTION * len(ranked))
    if size < 2:
        return np.zeros(len(values))
    ranked = ranked[_find_outlier_group(ranked, size, min_scale) :]
    excess = ranked[:size] - ranked[size]
    excluded = np.arange(1, size // 2 + 1)
    remaining = size - excluded
    # Excluded values are censored at the next lower value.
    excess_sum = excess.sum() - excess.cumsum()[excluded - 1] + excluded * excess[excluded]
    excess_sum = np.maximum(excess_sum, remaining * min_scale)
    is_outlier = remaining * np.log1p(excess[excluded - 1] / excess_sum) > np.log(
        size / _EXCLUSION_ALPHA
    )
    cut = np.flatnonzero(is_outlier).max(initial=0)
    surprisals = remaining[cut] * np.log1p((values - ranked[size]).clip(0) / excess_sum[cut])
    return np.where(values > ranked[size], surprisals - np.log(_TAIL_FRACTION), 0)


def _get_max_group_size(node_count: int) -> int:
    return min(node_count // 4, _MAX_GROUP)


def _find_outlier_group(ranked: Floats, size: int, min_scale: float) -> int:
    """The size of a separated top group, or 0. In a small graph, one can fill much of the tail."""
    for count in range(_get_max_group_size(len(ranked)), max(3, size // 8), -1):
        base = ranked[count + size]
        excess_sum = max(np.sum(ranked[count : count + size] - base), size * min_scale)
        if size * np.log1p((ranked[count - 1] - base) / excess_sum) > np.log(
            size / _EXCLUSION_ALPHA
        ):
            return count
    return 0


def compute_core_surprisal(cores: Ints, degrees: Ints, pairs: Ints) -> Floats:
    """The surprisal of the density of each node's core under the configuration model.

    It is corrected for the number of node sets of that size.
    """

    def sum_from_level(levels: Ints, amounts: Ints | None = None) -> Floats:
        return np.bincount(levels, amounts, cores.max() + 1)[::-1].cumsum(dtype=float)[::-1]

    sizes, inside = sum_from_level(cores), sum_from_level(cores[pairs].min(axis=0))
    expected = sum_from_level(cores, degrees) ** 2 / (2 * degrees.sum())
    log_sets = -special.betaln(len(cores) - sizes + 1, sizes + 1)
    return np.where(inside > expected, special.kl_div(inside, expected) - log_sets, 0).clip(0)[
        cores
    ]
