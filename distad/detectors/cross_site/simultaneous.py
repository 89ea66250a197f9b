"""`simultaneous`: small deviations at many sites at once."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from distad.arrays import Floats, Ints
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.base import CrossSiteEvents, CrossSiteTraits
from distad.detectors.cross_site.buckets import Panel, build_panel
from distad.detectors.cross_site.deviations import (
    Z_CAP,
    Deviations,
    compute_shift_evidence,
    score_windows,
)
from distad.detectors.cross_site.summed_shift import find_summed_shifts
from distad.detectors.cross_site.window_events import Shape, WindowEvent, WindowTest
from distad.detectors.cross_site.window_scanner import WindowScanner, WindowStatistic
from distad.detectors.estimator import with_parameters
from distad.sites.dataset import Dataset

# The standard deviation of the norm of a Gaussian vector's positive part: 0.79, higher in the tail.
_NORM_STD = 0.85
_POWER_ITERATIONS = 12
_STEP_LENGTHS = (8, 21)


class _JointShift(WindowStatistic):
    def __init__(self, deviations: Deviations) -> None:
        super().__init__(deviations)
        self._evidence = compute_shift_evidence(
            robust.remove_skew(deviations.values / deviations.noise_scale), gaussian=True
        )

    def test_windows(self, length: int) -> Iterator[WindowTest]:
        scores = score_windows(self._evidence, length)
        scores[robust.count_observed(scores, axis=1) < 2] = np.nan
        sites = robust.count_observed(scores, axis=1)
        combined = _combine_stouffer(scores, sites)
        dof = robust.estimate_dof(combined)
        scores = np.nan_to_num(scores)
        eigenvalue = _estimate_top_eigenvalue(scores.clip(-Z_CAP, Z_CAP), length, sites)
        for sign in (1, -1):
            yield WindowTest(length, special.stdtr(dof, -sign * combined), sign)
            sparse = _score_sparse_shift(sign * scores, sites, eigenvalue)
            yield WindowTest(length, special.stdtr(dof, -sparse), sign)
        if length in _STEP_LENGTHS:
            yield from self._test_steps(length)

    def _test_steps(self, length: int) -> Iterator[WindowTest]:
        """Test differences of adjacent windows, since the baseline absorbs a persistent shift."""
        scores = score_windows(self._evidence, length)
        steps = robust.standardise_columns(scores[length:] - scores[:-length])
        steps[robust.count_observed(steps, axis=1) < 2] = np.nan
        combined = _combine_stouffer(steps, robust.count_observed(steps, axis=1))
        for sign in (1, -1):
            p_values = special.stdtr(robust.estimate_dof(combined), -sign * combined)
            yield WindowTest(2 * length, p_values, sign, shape=Shape.STEP)

    def compute_fit(self, length: int, sign: int, group: int) -> Floats:
        scores = sign * score_windows(self._evidence, length)
        common_shift = robust.compute_mean(scores, axis=1).clip(0) ** 2 * robust.count_observed(
            scores, axis=1
        )
        return common_shift + np.nansum(scores.clip(0) ** 2 - 0.5, axis=1)

    def explain_event(self, event: WindowEvent, panel: Panel) -> tuple[Ints, str]:
        shifts = event.sign * _compute_change(self._evidence, event)
        shifts /= np.nan_to_num(robust.estimate_scale(self._evidence), nan=1).clip(1e-9)
        shifts *= np.sqrt(event.stop - event.onset)
        order = np.argsort(-shifts, kind="stable")
        # The best fit of a model in which the top sites share one shift and the others have none.
        fits = np.cumsum(np.minimum(shifts[order], 2 * Z_CAP)) / np.sqrt(np.arange(len(order)) + 1)
        affected = order[: max(2, int(np.argmax(fits)) + 1)]
        size = abs(_compute_change(self.deviations.values, event)[affected].mean())
        is_step = event.shape is Shape.STEP
        directions = ("steps down", "steps up") if is_step else ("low", "high")
        duration = "" if is_step else f" for {event.stop - event.start:,} bucket(s)"
        return affected, (
            f"{panel.columns[event.column]} {directions[event.sign > 0]} at {len(affected):,} of "
            f"{len(order):,} sites, by {size:,.1f} sigma on average{duration}"
        )


@with_parameters
class Simultaneous(WindowScanner):
    """Time windows in which many sites deviate in the same direction.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level for flagging any event.
    every : str, timedelta or float, optional
        The width of a time bucket. By default it is derived from the sites' sampling steps.

    References
    ----------
    Stouffer and others, "The American Soldier", volume 1, 1949.

    Examples
    --------
    >>> import distad, numpy as np
    >>> loads = np.random.default_rng(0).normal(size=(500, 25))  # A column for each site.
    >>> loads[300:305] += 1.5
    >>> distad.correlate(loads, "simultaneous").events["start"].tolist()
    [300]
    """

    traits = CrossSiteTraits(
        name="simultaneous",
        finds="many sites that shift a little at the same time",
        rounds="2",
        sends="the first and last time, and a mean and a count for each time bucket",
        reveals_values=True,
    )
    statistic_type = _JointShift

    async def find_events(self, data: Dataset, top: int | None = None) -> CrossSiteEvents:
        if data.federation is None:
            return await super().find_events(data, top)
        panel = await build_panel(data, self.load_partitions(data), self.every)
        return await find_summed_shifts(data.federation, panel, self.alpha, top)


def _compute_change(values: Floats, event: WindowEvent) -> Floats:
    before, after = values[event.start : event.onset], values[event.onset : event.stop]
    return robust.compute_mean(after) - robust.compute_mean(before)


def _combine_stouffer(scores: Floats, sites: Floats) -> Floats:
    """The sum of the z-scores, standardised for the correlation among the sites present."""
    bound = np.fmax(Z_CAP, np.abs(robust.compute_quantile(scores.T, 0.5)))[:, None]
    bound[sites < 3] = np.fmax(Z_CAP, np.fmin.reduce(np.abs(scores[sites < 3]), axis=1))[:, None]
    total = np.where(sites > 0, np.nansum(scores.clip(-bound, bound), axis=1), np.nan)
    site_count = max(2.0, float(sites.max()))
    excess = robust.estimate_scale(robust.divide_or_nan(total, np.sqrt(sites))) ** 2 - 1
    correlation = max(0.0, float(excess)) / (site_count - 1)
    combined = robust.divide_or_nan(total, np.sqrt(sites * (1 + (sites - 1).clip(0) * correlation)))
    return robust.divide_or_nan(combined, robust.estimate_scale(combined))


def _score_sparse_shift(scores: Floats, sites: Floats, eigenvalue: float) -> Floats:
    """The standardised norm of the positive z-scores, which detects a shift at few sites.

    The norm is a Lipschitz function of the z-scores, so its tail is Gaussian with a variance of at
    most `eigenvalue`, the largest of their correlation matrix.
    """
    norms = np.linalg.norm(scores.clip(0, Z_CAP), axis=1) - np.sqrt(sites / 2)
    norms[sites == 0] = np.nan
    norms -= robust.compute_quantile(norms, 0.5)
    return norms / max(_NORM_STD * np.sqrt(eigenvalue), 1.05 * float(robust.estimate_scale(norms)))


def _estimate_top_eigenvalue(scores: Floats, length: int, sites: Floats) -> float:
    """The top eigenvalue of the sites' correlation, debiased under the spiked covariance model."""
    vector = np.ones(scores.shape[1]) + np.cos(np.arange(scores.shape[1]))
    for _ in range(_POWER_ITERATIONS):
        vector = scores.T @ (scores @ vector)
        vector /= np.linalg.norm(vector) or 1
    largest = float(robust.estimate_scale(np.where(sites > 0, scores @ vector, np.nan))) ** 2
    aspect = scores.shape[1] * length / max(1, np.count_nonzero(sites))
    if largest <= (1 + np.sqrt(aspect)) ** 2:
        return 1.0
    middle = (largest + 1 - aspect) / 2
    return float(middle + np.sqrt(middle**2 - largest))
