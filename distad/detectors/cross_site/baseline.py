"""Each site's baseline: a level, a trend, and the cycles detected in the spectrum."""

import numpy as np
from scipy import ndimage

from distad.arrays import Floats
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.grid import Grid
from distad.detectors.series.series import DAY
from distad.io.time_axis import Clock

_PADDING = 16
_SITES_IN_SPECTRUM = 16
_MIN_CYCLES = 2.5
_MAX_HARMONICS = 100
_MAX_ITERATIONS = 6
# Thresholds on power over the local median. Noise exceeds them with probability 2 ** -value.
_CYCLE_RATIO, _HARMONIC_RATIO = 24, 14


def remove_baseline(values: Floats, grid: Grid, clocks: list[Clock]) -> tuple[Floats, Floats]:
    """The residuals and the baseline of standardised `values` of shape (buckets, sites)."""
    cycles: dict[float, int] = {}
    baseline = _fit_baseline(values, cycles, grid, clocks)
    for _ in range(_MAX_ITERATIONS):
        extended = _extend_cycles(robust.standardise_columns(values - baseline), cycles, grid)
        if extended == cycles:
            break
        cycles = extended
        baseline = _fit_baseline(values, cycles, grid, clocks)
    return values - baseline, baseline


def _extend_cycles(residuals: Floats, cycles: dict[float, int], grid: Grid) -> dict[float, int]:
    """`cycles`, a map from period in buckets to harmonic count, extended to fit `residuals`."""
    count = len(residuals)
    power, prominence = _compute_spectrum(np.nan_to_num(residuals).clip(-4, 4))
    frequencies = np.arange(len(power)) / _PADDING
    is_peak = (prominence > _CYCLE_RATIO) & (frequencies >= _MIN_CYCLES)
    extended = dict(cycles)
    if is_peak.any():
        peak = frequencies[np.argmax(power * is_peak)]
        if all(_measure_harmonic_distance(peak, period, count) > 0.5 for period in cycles):
            extended[_round_period(peak, grid)] = 1
    for period, n_harmonics in extended.items():
        harmonics = np.arange(1, min(_MAX_HARMONICS, int(period / 2)) + 1)
        indices = np.minimum(np.rint(harmonics * count / period * _PADDING), len(power) - 1)
        extended[period] = int(
            harmonics[prominence[indices.astype(int)] > _HARMONIC_RATIO].max(initial=n_harmonics)
        )
    return extended if 2 * sum(extended.values()) <= count / 2.5 else cycles


def _compute_spectrum(residuals: Floats) -> tuple[Floats, Floats]:
    """The power and its prominence over the local median.

    The sum over sites detects a weak common cycle, and single sites one that differs in phase.
    """
    count, sites = residuals.shape
    sampled = residuals[:, :: -(-sites // _SITES_IN_SPECTRUM)]
    series = np.column_stack([residuals.sum(axis=1) / np.sqrt(sites), sampled])
    powers = np.abs(np.fft.rfft(series * np.hanning(count)[:, None], _PADDING * count, axis=0)) ** 2
    spectra = powers[:, 0], powers[:, 1:].mean(axis=1)
    noise_floors = [
        ndimage.median_filter(power[::_PADDING], 31, mode="mirror") for power in spectra
    ]
    prominences = [
        power / (np.repeat(noise_floor, _PADDING)[: len(power)] + 1e-12)
        for power, noise_floor in zip(spectra, noise_floors, strict=True)
    ]
    return spectra[0] + spectra[1], np.maximum(*prominences)


def _measure_harmonic_distance(frequency: float, period: float, count: int) -> float:
    """The distance from `frequency` to the nearest harmonic of `period`, in cycles per series."""
    fundamental = count / period
    harmonic = np.clip(round(frequency / fundamental), 1, _MAX_HARMONICS)
    return abs(frequency - fundamental * harmonic)


def _round_period(frequency: float, grid: Grid) -> float:
    """The period in buckets, rounded to a day, a week or an integer if one is close."""
    calendar = [DAY / grid.width, 7 * DAY / grid.width] if grid.clock.is_clock else []
    for period in calendar:
        if (
            2 <= period <= grid.count / _MIN_CYCLES
            and _measure_harmonic_distance(frequency, period, grid.count) < 0.4
        ):
            return period
    rounded = round(grid.count / frequency)
    return rounded if abs(grid.count / rounded - frequency) < 0.1 else grid.count / frequency


def _fit_baseline(
    values: Floats, cycles: dict[float, int], grid: Grid, clocks: list[Clock]
) -> Floats:
    """Across a daylight saving change, each site uses local or UTC time, whichever fits better."""
    uniform = np.arange(grid.count, dtype=float)
    baseline = _fit_robustly(values, _build_basis(uniform, cycles))
    for clock in dict.fromkeys(clocks if cycles else []):
        positions = grid.compute_local_positions(clock)
        if not np.allclose(positions, uniform):
            sites = np.flatnonzero([each == clock for each in clocks])
            local = _fit_robustly(values[:, sites], _build_basis(positions, cycles))
            errors = [
                robust.compute_mean(np.abs(values[:, sites] - f))
                for f in (local, baseline[:, sites])
            ]
            baseline[:, sites] = np.where(errors[0] < errors[1], local, baseline[:, sites])
    return baseline


def _build_basis(positions: Floats, cycles: dict[float, int]) -> Floats:
    trend = np.linspace(-1, 1, len(positions))[:, None]
    terms = [np.ones_like(trend), trend]
    for period, harmonics in cycles.items():
        angles = np.outer(positions, 2 * np.pi / period * np.arange(1, harmonics + 1))
        # A linearly modulated first harmonic compensates for a small error in the period.
        terms += [t for w in (np.cos(angles), np.sin(angles)) for t in (w, w[:, :1] * trend)]
    return np.hstack(terms)


def _fit_robustly(values: Floats, basis: Floats) -> Floats:
    """Iterated least squares with clipped residuals, so that events do not bias the fit."""
    fitted = np.zeros_like(values)
    for sites in robust.group_equal_rows(np.isnan(values).T):
        is_observed = ~np.isnan(values[:, sites[0]])
        terms, observed = basis[is_observed], values[np.ix_(is_observed, sites)]
        if not is_observed.any():
            continue
        solver = np.linalg.solve(terms.T @ terms + 1e-6 * np.eye(terms.shape[1]), terms.T)
        fit = np.zeros_like(observed)
        for _ in range(4):
            bound = 3 * robust.estimate_scale(observed - fit - np.median(observed - fit, axis=0))
            fit = terms @ (solver @ (fit + (observed - fit).clip(-bound, bound)))
        fitted[np.ix_(is_observed, sites)] = fit
    return fitted
