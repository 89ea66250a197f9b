"""`network-pca`: sites that stop moving together."""

from collections.abc import Iterator

import numpy as np
from scipy import special
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from distad.arrays import Floats, Ints
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.base import CrossSiteEvents, CrossSiteTraits
from distad.detectors.cross_site.buckets import Panel
from distad.detectors.cross_site.deviations import (
    Z_CAP,
    Deviations,
    compute_shift_evidence,
    score_windows,
    sum_windows,
)
from distad.detectors.cross_site.subspace import Subspace
from distad.detectors.cross_site.window_events import Shape, WindowEvent, WindowTest
from distad.detectors.cross_site.window_scanner import WindowScanner, WindowStatistic
from distad.detectors.estimator import with_parameters
from distad.errors import require
from distad.sites.dataset import Dataset

_MAX_SITES = 5_000
_BUCKETS_PER_SITE = 8
_GROUP_SIZES = (4, 64)
_MIN_VARIANCE_WINDOW = 13


class _SubspaceResidual(WindowStatistic):
    def __init__(self, deviations: Deviations) -> None:
        super().__init__(deviations)
        # One factor for all sites, since per-site factors would distort their linear relations.
        noise_scale = robust.compute_mean(deviations.noise_scale, axis=1)[:, None]
        values = robust.divide_or_nan(deviations.values, noise_scale)
        self._groups = _cluster_sites(values)
        self._subspaces = [Subspace.fit(values[:, group]) for group in self._groups]
        self._evidence = [
            compute_shift_evidence(subspace.residuals, gaussian=True)
            for subspace in self._subspaces
        ]
        self._raw_evidence = [
            compute_shift_evidence(subspace.residuals, gaussian=False)
            for subspace in self._subspaces
        ]

    def test_windows(self, length: int) -> Iterator[WindowTest]:
        for group, (subspace, evidence) in enumerate(
            zip(self._subspaces, self._evidence, strict=True)
        ):
            squares = score_windows(evidence, length) ** 2
            dimensions = robust.count_observed(squares, axis=1)
            # Axes that are not relations are capped, so that a spike at an unrelated site is no
            # event.
            q = np.nansum(
                np.minimum(squares, np.where(subspace.is_relation, np.inf, Z_CAP**2)), axis=1
            )
            yield WindowTest(length, _test_q_statistic(q, dimensions), group=group)
            if length >= _MIN_VARIANCE_WINDOW and subspace.is_relation.any():
                p_values = _test_variance(subspace.residuals[:, subspace.is_relation], length)
                yield WindowTest(length, p_values, group=group, shape=Shape.VARIANCE)

    def compute_fit(self, length: int, sign: int, group: int) -> Floats:
        return np.nansum(score_windows(self._raw_evidence[group], length) ** 2 - 1, axis=1)

    def explain_event(self, event: WindowEvent, panel: Panel) -> tuple[Ints, str]:
        group, subspace = self._groups[event.group], self._subspaces[event.group]
        is_variance = event.shape is Shape.VARIANCE
        errors = subspace.attribute_residual(
            slice(event.start, event.stop), use_principal_axis=is_variance
        )
        names = [panel.sites[site] for site in group]
        sides = ("off", "off") if is_variance else ("below", "above")
        parts = [
            f"{abs(error):.1f} sigma {sides[error > 0]} at {names[site]}"
            for site, error in list(errors.items())[:3]
        ]
        return group[list(errors)], (
            f"{panel.columns[event.column]} departs from what the other sites predict: "
            + ", ".join(parts)
        )


@with_parameters
class NetworkPCA(WindowScanner):
    """Time windows with a large residual outside the sites' leading principal components.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level for flagging any event.
    every : str, timedelta or float, optional
        The width of a time bucket. By default it is derived from the sites' sampling steps.

    References
    ----------
    Lakhina, Crovella and Diot, "Diagnosing network-wide traffic anomalies", 2004.

    Examples
    --------
    >>> import distad, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> loads = rng.normal(size=(500, 1)) + 0.1 * rng.normal(size=(500, 6))
    >>> loads[300:305, 2] += 1
    >>> distad.correlate(loads, "network-pca").events[["start", "sites"]].values.tolist()
    [[300, 'x2']]
    """

    traits = CrossSiteTraits(
        name="network-pca",
        finds="sites that stop moving together",
        rounds="2",
        sends="the first and last time, and a mean and a count for each time bucket",
        reveals_values=True,
    )
    statistic_type = _SubspaceResidual

    async def find_events(self, data: Dataset, top: int | None = None) -> CrossSiteEvents:
        site_count = max(len(data.rows.names), len(data.features))
        require(
            site_count <= _MAX_SITES, f"network-pca takes at most {_MAX_SITES:,} sites or columns"
        )
        return await super().find_events(data, top)


def _cluster_sites(values: Floats) -> list[Ints]:
    """Groups of correlated sites, small enough to estimate each covariance from the history."""
    used = np.flatnonzero(robust.count_observed(values))
    max_size = np.clip(
        np.median(robust.count_observed(values)[used]) // _BUCKETS_PER_SITE, *_GROUP_SIZES
    )
    if len(used) <= max_size:
        return [used]
    # Prewhitened, since autocorrelated series have spurious correlations.
    filled = np.nan_to_num(compute_shift_evidence(values[:, used], gaussian=False)).clip(-4, 4)
    filled /= np.linalg.norm(filled, axis=0).clip(1e-300)
    distances = (1 - np.abs(filled.T @ filled)).clip(0)
    pending = [hierarchy.to_tree(hierarchy.linkage(squareform(distances, checks=False), "ward"))]
    groups: list[list[int]] = [[]]
    while pending:
        node = pending.pop()
        if node.count > max_size:
            pending += [node.left, node.right]
        elif len(groups[-1]) + node.count <= max_size:
            groups[-1] += node.pre_order()
        else:
            groups.append(node.pre_order())
    return [used[sorted(group)] for group in groups]


def _test_q_statistic(q: Floats, dimensions: Floats) -> Floats:
    """Chi-square p-values of `q`, corrected for its empirical location and overdispersion."""
    variance = robust.divide_or_nan(np.full(len(q), 2 / 9), dimensions)
    # Wilson and Hilferty: the cube root of a chi-square is nearly Gaussian.
    scores = (np.cbrt(robust.divide_or_nan(q, dimensions)) - 1 + variance) / np.sqrt(variance)
    scores -= max(0.0, float(robust.compute_quantile(scores, 0.5)))
    return special.ndtr(-scores / max(1.0, float(robust.estimate_scale(scores))))


def _test_variance(residuals: Floats, length: int) -> Floats:
    """P-values for increased variance.

    A long anomaly inflates the tails but not the median window.
    """
    squares = robust.standardise_columns(residuals).clip(-3, 3) ** 2
    counts = sum_windows(~np.isnan(squares) * 1.0, length)
    counts[counts < 0.75 * length] = np.nan
    scores = robust.standardise_columns(
        np.cbrt(sum_windows(np.nan_to_num(squares), length) / counts)
    )
    dofs = [robust.estimate_dof(np.where(axis > 3, np.nan, axis)) for axis in scores.T]
    return np.fmin.reduce(special.stdtr(dofs, -scores), axis=1) * len(dofs)
