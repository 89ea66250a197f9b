"""The additive model of Prophet (Taylor and Letham), solved from its normal equations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from distad.arrays import Floats
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Count
from distad.detectors.series.base import (
    Fit,
    SeriesDetector,
    SeriesTraits,
    compute_t_factor,
    iterate_refits,
)
from distad.detectors.series.noise import find_gross_outliers
from distad.detectors.series.series import (
    DAY,
    WEEK,
    Grid,
    Series,
    convert_period_to_steps,
    estimate_step,
)
from distad.kernels.compiler import kernel
from distad.kernels.parallel import split_range
from distad.kernels.tiles import REORDER

# Each calendar season's length, its harmonics, and the history that it needs.
_CALENDAR = ((365.25 * DAY, 10, 730 * DAY), (WEEK, 3, 2 * WEEK), (DAY, 4, 2 * DAY))
_HARMONICS = 10
_LINE_PRIOR, _SEASON_PRIOR = 5.0, 10.0
_CHANGEPOINT_RANGE = 0.8
_REWEIGHTINGS = 60
_BATCH_ROWS = 8192
_OUTLYING_SIGMAS = 5.0


@with_parameters
class Prophet(SeriesDetector):
    """A point against a piecewise-linear trend plus Fourier seasons.

    The seasons are the year, week and day where the series is long and fine enough, and
    `--period`. By default the model is fitted to the whole series. With `burn_in` it is fitted to
    earlier points only, again every `refit` points, once for 0, or whenever the past has doubled.

    Parameters
    ----------
    alpha : float, default=1e-05
        The false-positive rate that the default limit targets.
    n_changepoints : int, default=25
        The number of points at which the trend may bend.
    changepoint_prior_scale : float, default=0.05
        The prior scale of each change of slope.
    burn_in : int, optional
        The number of initial points that are not scored.
    refit : int, optional
        The number of points between fits; 0 fits once.

    References
    ----------
    Taylor and Letham, "Forecasting at scale", 2018.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, Prophet(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="prophet", finds="a point off a bending trend and calendar seasons")
    has_gaussian_band = True

    n_changepoints: Annotated[int, Count(0, 1000)] = 25
    changepoint_prior_scale: Annotated[float, Between(0, 1e6)] = 0.05
    burn_in: Annotated[int | None, Count(10)] = None
    refit: Annotated[int | None, Count(0)] = None

    @property
    def min_points(self) -> int:
        return 10 if self.burn_in is None else self.burn_in + 1

    @property
    def is_local(self) -> bool:
        return self.burn_in is not None

    def fit(self, series: Series) -> Fit:
        if self.burn_in is None:
            return Fit(*self._forecast_values(series, series.times))
        fitted = np.full((2, len(series)), np.nan)
        for _, start, stop in iterate_refits(len(series), self.burn_in, len(series), self.refit):
            fitted[:, start:stop] = self._forecast_values(series[:start], series.times[start:stop])
        return Fit(*fitted)

    def _forecast_values(self, past: Series, times: Floats) -> tuple[Floats, Floats]:
        is_in_sample, is_kept = times is past.times, ~find_gross_outliers(past.values)
        past = replace(past, times=past.times[is_kept], values=past.values[is_kept])
        terms = _Terms.from_history(past, self.n_changepoints)
        level = past.values.mean()
        # Prophet divides by the maximum. The range is similar, and is invariant to an offset.
        unit = np.ptp(past.values) or 1.0
        y = (past.values - level) / unit
        gram, moments = np.zeros((terms.count, terms.count)), np.zeros(terms.count)
        for span, design in terms.iterate_designs(past.times):
            gram += design @ design.T
            moments += design @ y[span]
        weights, precision, variance = self._solve_weights(
            gram, moments, y, len(terms.changepoints)
        )
        root = np.linalg.inv(np.linalg.cholesky(precision))
        means, leverage = np.empty(len(times)), np.empty(len(times))
        for span, design in terms.iterate_designs(times):
            means[span], spread = weights @ design, root @ design
            leverage[span] = np.einsum("ij,ij->j", spread, spread)
        if is_in_sample:
            squares = (y - means[is_kept]) ** 2
            variance = max(squares[squares <= _OUTLYING_SIGMAS**2 * variance].mean(), 1e-12)
        variance *= len(y) / max(1, len(y) - np.sum((root @ gram) * root))
        # Future slope changes have the fitted rate and size, so their variance grows cubically.
        changes = np.abs(weights[2 : 2 + len(terms.changepoints)])
        horizon = np.maximum((times - terms.start) / terms.length - 1, 0)
        drift = 2 * changes.sum() ** 2 / max(1, len(changes)) * horizon**3 / 3
        deviations = np.sqrt(variance * (1 + leverage) + drift)
        return level + unit * means, unit * deviations * compute_t_factor(self.alpha, len(y) / 2)

    def _solve_weights(
        self, gram: Floats, moments: Floats, y: Floats, n_changes: int
    ) -> tuple[Floats, Floats, float]:
        """The MAP weights. Iteratively reweighted ridge regression implements the Laplace prior."""
        priors = np.full(len(moments), _SEASON_PRIOR**2)
        priors[:2], priors[2 : 2 + n_changes] = _LINE_PRIOR**2, 1.0
        fixed = (float(y @ y), len(y), n_changes, float(self.changepoint_prior_scale))
        return _solve_reweighted(gram, moments, priors, *fixed)


@kernel(fastmath=REORDER)
def _solve_reweighted(
    gram: Floats,
    moments: Floats,
    priors: Floats,
    total: float,
    n: int,
    n_changes: int,
    scale: float,
) -> tuple[Floats, Floats, float]:
    precision, weights, variance = gram.copy(), moments, max(total / n, 1e-8)
    for _ in range(_REWEIGHTINGS):
        for i in range(len(gram)):
            precision[i, i] = gram[i, i] + variance / priors[i]
        weights, errors = _solve_cholesky(precision, moments), total
        for i in range(len(gram)):
            ridge = precision[i, i] - gram[i, i]
            errors -= weights[i] * (moments[i] + ridge * weights[i])
            if 2 <= i < 2 + n_changes:
                priors[i] = scale * (abs(weights[i]) + 1e-9)
        variance = max(errors / n, 1e-8)
    return weights, precision, variance


@kernel(fastmath=REORDER)
def _solve_cholesky(matrix: Floats, target: Floats) -> Floats:
    """`np.linalg.solve` for a small positive definite matrix, several times faster."""
    size = len(target)
    root, solution = np.empty((size + 1, size)), np.empty(size)
    for i in range(size + 1):  # The last row performs forward substitution.
        for j in range(min(i + 1, size)):
            remainder = matrix[i, j] if i < size else target[j]
            for k in range(j):
                remainder -= root[i, k] * root[j, k]
            root[i, j] = remainder * root[j, j] if i > j else 1 / np.sqrt(max(remainder, 1e-300))
    for i in range(size - 1, -1, -1):
        solution[i] = root[size, i] * root[i, i]
        for k in range(i):
            root[size, k] -= root[i, k] * solution[i]
    return solution


@dataclass(frozen=True)
class _Terms:
    """Time runs from 0 at `start` to 1 after `length`. A season is a length and its harmonics."""

    start: float
    length: float
    changepoints: Floats
    seasons: list[tuple[float, int]]

    @classmethod
    def from_history(cls, past: Series, n_changepoints: int) -> _Terms:
        start, length, step = past.times.min(), np.ptp(past.times) or 1.0, estimate_step(past)
        seasons = {
            season: harmonics
            for season, harmonics, min_length in (_CALENDAR if past.is_clock else ())
            if length >= min_length and step < season
        }
        period = convert_period_to_steps(past, step) or (
            1 if seasons else Grid.from_series(past).period
        )
        if period > 1 and not any(abs(period * step / season - 1) < 1e-3 for season in seasons):
            seasons[period * step] = min(_HARMONICS, period // 2)
        last = int(_CHANGEPOINT_RANGE * len(past)) - 1
        indices = np.linspace(0, last, min(n_changepoints, last) + 1).round().astype(int)[1:]
        return cls(start, length, (past.times[indices] - start) / length, list(seasons.items()))

    @property
    def count(self) -> int:
        return 2 + len(self.changepoints) + 2 * sum(harmonics for _, harmonics in self.seasons)

    def iterate_designs(self, times: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield each batch of `times` as a slice and its design matrix of shape (terms, points)."""
        for span in split_range(len(times), _BATCH_ROWS):
            elapsed = times[span] - self.start
            design, row = np.empty((self.count, len(elapsed))), 2 + len(self.changepoints)
            design[0], design[1] = 1.0, elapsed / self.length
            np.maximum(design[1] - self.changepoints[:, None], 0, out=design[2:row])
            for season, harmonics in self.seasons:
                wave = rotation = np.exp(2j * np.pi * (elapsed / season % 1))
                for _ in range(harmonics):
                    design[row], design[row + 1] = wave.real, wave.imag
                    wave, row = wave * rotation, row + 2
            yield span, design
