"""Spikes, temporary changes and level shifts, after Chen and Liu (1993)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from distad.arrays import Bools, Floats
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between
from distad.detectors.series.base import (
    Fit,
    SeriesDetector,
    SeriesTraits,
    compute_gaussian_limit,
    compute_t_factor,
)
from distad.detectors.series.noise import estimate_scale
from distad.detectors.series.seasons import interpolate_gaps
from distad.detectors.series.series import Grid, Series
from distad.kernels.compiler import kernel
from distad.kernels.parallel import split_range

# A long series is split into segments, each with its own model and a margin on both sides.
_SEGMENT_LENGTH, _MARGIN = 2000, 100
_MAX_LAGS = 6
_MAX_EFFECTS = 40
# Values are clipped at this many noise levels, or the others would be lost to rounding.
_MAX_NOISE_LEVELS = 1e6
# The limit of each pass. Early passes use a lower one, since effects still bias the model.
_LIMIT_FRACTIONS = (0.8, 0.9, 1.0)


@with_parameters
class Interventions(SeriesDetector):
    """Effects on an autoregression with a trend and a season, found in order of t statistic.

    `alpha` is the probability of a false alarm in a whole series, so the limit on t rises with its
    length. Scores are t over that limit. A temporary change shrinks by `decay` at each step.

    Parameters
    ----------
    alpha : float, default=0.01
        The significance level for a whole series.
    decay : float, default=0.7
        The factor by which a temporary change shrinks at each step.

    References
    ----------
    Chen and Liu, "Joint estimation of model parameters and outlier effects in time series", 1993.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, Interventions(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(name="interventions", finds="a spike, a fading change or a level shift")
    kinds = ("additive", "temporary-change", "level-shift")
    removes_season = holds_gil = True
    limit = 1.0
    min_points = 20

    alpha: float = 0.01
    decay: Annotated[float, Between(0, 0.99)] = 0.7

    def fit(self, series: Series) -> Fit:
        grid = Grid.from_series(series)
        n, is_observed, slots = len(grid.values), ~np.isnan(grid.values), grid.slots
        season = grid.compute_season()
        residuals, point_alpha = interpolate_gaps(grid.values - season), self.alpha / len(series)
        median = np.median(residuals)
        bound = _MAX_NOISE_LEVELS * estimate_scale(residuals - median, series.values)
        clipped = residuals.clip(median - bound, median + bound)
        critical = compute_gaussian_limit(point_alpha) * compute_t_factor(
            point_alpha, min(len(series), _SEGMENT_LENGTH)
        )
        if grid.period > 1:  # A season estimated from few cycles overfits.
            critical *= np.sqrt(1 + 2 / grid.cycles)
        output = np.full((4, n), np.nan)
        for span in split_range(n, _SEGMENT_LENGTH):
            padded = slice(max(0, span.start - _MARGIN), span.stop + _MARGIN)
            if is_observed[padded].sum() >= self.min_points:
                inner = slice(span.start - padded.start, span.stop - padded.start)
                output[:, span] = self._fit_segment(clipped[padded], is_observed[padded], critical)[
                    :, inner
                ]
        expected, scale, scores, kinds = output[:, slots]
        expected += season[slots]
        kinds = np.nan_to_num(kinds).astype(np.int64)
        # Of the points in one slot, only the most distant keeps the slot's score and kind.
        distances, max_distances = np.nan_to_num(np.abs(series.values - expected)), np.zeros(n)
        np.maximum.at(max_distances, slots, distances)
        is_other = distances < max_distances[slots]
        scores[is_other], kinds[is_other] = np.minimum(distances / scale, 1)[is_other], 0
        return Fit(expected, scale, scores=scores, kinds=kinds, period=grid.period)

    def _fit_segment(self, values: Floats, is_observed: Bools, critical: float) -> Floats:
        """Each slot's expected value, half-width, score and kind."""
        centred = values - np.median(values)
        clean, decays = centred, (0.0, self.decay, 1.0)
        for fraction in _LIMIT_FRACTIONS:
            regression = _StepwiseRegression(
                centred, is_observed, _fit_whitening_filter(clean, is_observed), decays
            )
            regression.select_effects(fraction * critical)
            clean = centred - regression.sum_effects()
            if not regression.selected:
                break
        scores = np.minimum(np.abs(regression.compute_t_statistics()[0]) / critical, 1)
        sizes, kinds = regression.errors.copy(), np.zeros(len(values))
        for (kind, index), size, t in zip(
            regression.selected, regression.sizes, regression.t, strict=True
        ):
            sizes[index], scores[index], kinds[index] = size, abs(t) / critical, kind + 1
        return np.array(
            [values - sizes, np.full(len(kinds), critical * regression.noise), scores, kinds]
        )


def _fit_whitening_filter(values: Floats, is_observed: Bools) -> Floats:
    """The lag polynomial of the autoregression with the best BIC, fitted with a linear trend."""
    max_lag = min(_MAX_LAGS, len(values) // 10)
    lagged = np.lib.stride_tricks.sliding_window_view(values, max_lag + 1)[:, ::-1]
    n, is_used = len(lagged), is_observed[max_lag:]
    trend = [np.ones(n), np.linspace(-1, 1, n)]
    table = np.column_stack([*trend, lagged[:, 1:], lagged[:, 0]])[is_used]
    triangle = np.asarray(np.linalg.qr(table, mode="r"))
    errors = np.cumsum(triangle[::-1, -1] ** 2)[::-1][2:] + 1e-20 * (values @ values) + 1e-300
    size = 2 + np.argmin(len(table) * np.log(errors) + np.arange(len(errors)) * np.log(n))
    weights = np.linalg.lstsq(triangle[:size, :size], triangle[:size, -1])[0]
    return np.append(1.0, -weights[2:])


@dataclass
class _StepwiseRegression:
    """Stepwise regression of the whitened series on whitened effects, as (kind, slot)."""

    values: Floats
    is_observed: Bools
    lags: Floats
    decays: tuple[float, ...]

    def __post_init__(self) -> None:
        n, order = len(self.values), len(self.lags) - 1
        self.patterns = np.array([decay ** np.arange(n) for decay in self.decays])
        self.whitened = _apply_filter(self.lags, 0.0, self.patterns)
        # The first `order` points have no lags, so each gets an indicator term.
        self.base = np.vstack([np.ones(n), np.linspace(-1, 1, n), np.eye(order, n)])
        self.target = _apply_filter(self.lags, 0.0, np.array([self.values]))[0]
        self.norms = np.cumsum(self.whitened**2, axis=1)[:, ::-1]
        self.selected: list[tuple[int, int]] = []
        self.basis: Floats
        self.residual_norms: Floats
        self._refit_effects()

    def select_effects(self, limit: float) -> None:
        while len(self.selected) < min(_MAX_EFFECTS, int(self.is_observed.sum()) // 8):
            sizes = np.abs(self.compute_t_statistics())
            sizes[:, [index for _, index in self.selected]] = 0
            kind, index = divmod(int(sizes.argmax()), sizes.shape[1])
            if sizes[kind, index] <= limit:
                break
            self.selected.append((kind, index))
            self._add_column(self._build_column(kind, index))
        self._refit_effects()
        while self.selected and np.abs(self.t).min() <= limit:
            del self.selected[np.argmin(np.abs(self.t))]
            self._refit_effects()

    def compute_t_statistics(self) -> Floats:
        """The t statistic that each effect would have if added, with shape (kinds, slots)."""
        usable = self.is_observed & (self.residual_norms > 1e-6 * self.norms)
        roots = np.sqrt(np.where(usable, self.residual_norms, np.inf))
        return self._correlate_effects(self.errors) / (roots * self.noise)

    def sum_effects(self) -> Floats:
        total = np.zeros(len(self.values))
        for (kind, index), size in zip(self.selected, self.sizes, strict=True):
            total[index:] += size * self.patterns[kind, : len(total) - index]
        return total

    def _build_column(self, kind: int, index: int) -> Floats:
        return np.append(np.zeros(index), self.whitened[kind, : len(self.values) - index])

    def _correlate_effects(self, rows: Floats) -> Floats:
        """The inner product of `rows` with every whitened effect, by filtering in reverse."""
        backwards = np.atleast_2d(rows)[:, ::-1].copy()
        sums = [_apply_filter(self.lags, decay, backwards) for decay in self.decays]
        return np.array(sums)[..., ::-1].reshape(-1, *rows.shape)

    def _add_column(self, column: Floats) -> None:
        column = column - (self.basis @ column) @ self.basis
        column /= np.linalg.norm(column)
        self.basis = np.vstack([self.basis, column])
        self.residual_norms = self.residual_norms - self._correlate_effects(column) ** 2
        self._set_errors(self.errors - column * (column @ self.errors))

    def _refit_effects(self) -> None:
        design = np.vstack([self.base, *(self._build_column(*effect) for effect in self.selected)])
        basis, triangle = np.linalg.qr(design.T)
        self.basis, inverse = basis.T, np.linalg.inv(triangle)[len(self.base) :]
        self.residual_norms = self.norms - np.sum(self._correlate_effects(self.basis) ** 2, axis=1)
        coordinates = self.basis @ self.target
        self._set_errors(self.target - coordinates @ self.basis)
        self.sizes = inverse @ coordinates
        self.t = self.sizes / (self.noise * np.linalg.norm(inverse, axis=1))

    def _set_errors(self, errors: Floats) -> None:
        self.errors = errors
        self.noise = estimate_scale(errors[self.is_observed], self.values) + 1e-150


@kernel()
def _apply_filter(lags: Floats, decay: float, rows: Floats) -> Floats:
    """`scipy.signal.lfilter(lags, [1, -decay], rows)`, at a third of its cost on short rows."""
    filtered = np.zeros(rows.shape)
    for row in range(len(rows)):
        source, output = rows[row], filtered[row]
        for lag in range(len(lags)):
            later = output[lag:]
            for t in range(len(later)):
                later[t] += lags[lag] * source[t]
        for t in range(1, len(output) if decay else 0):
            output[t] += decay * output[t - 1]
    return filtered
