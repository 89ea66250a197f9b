"""ARIMA models: exact maximum likelihood, and one-step forecasts across gaps."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import optimize

from distad.arrays import Floats
from distad.kernels.compiler import kernel

StateSpace = tuple[Floats, Floats, np.ndarray]

_DIFFUSE_VARIANCE = 1e7
_MAX_DOUBLINGS = 40
_SOLVER_OPTIONS = {"ftol": 1e-8, "xtol": 1e-7, "factor": 1.0, "epsfcn": 1e-14, "full_output": True}
# The filter skips an isolated point with a larger error, so that a spike does not affect later
# forecasts.
_GATE_SIGMAS = 6.0


@dataclass(frozen=True)
class ArimaModel:
    """After `d` differences: x - mean = sum(ar * earlier x) + shock + sum(ma * earlier shocks).

    `sigma` is the standard deviation of the shocks. If `d` > 0, `mean` is only an offset.
    """

    ar: Floats
    d: int
    ma: Floats
    mean: float
    sigma: float
    bic: float

    @classmethod
    def fit(cls, values: Floats, p: int, d: int, q: int) -> Self:
        """For evenly spaced values with NaN in the gaps."""
        level = float(np.nanmean(values))
        differences = np.diff(values - level, d)
        is_observed = ~np.isnan(differences)
        count = int(is_observed.sum())
        unit = (
            float(np.sqrt(np.mean(differences[is_observed] ** 2))) if count > p + q + 2 else np.nan
        )
        if not unit > 0:
            return cls(np.zeros(p), d, np.zeros(q), level, unit, np.inf)
        differences /= unit

        def compute_errors(parameters: Floats) -> Floats:
            return _compute_innovations(differences, parameters, p, q)[0]

        parameters = np.zeros(p + q + (d == 0))
        if len(parameters):
            parameters = optimize.leastsq(compute_errors, parameters, **_SOLVER_OPTIONS)[0]
        (ar, ma, mean) = _unpack_parameters(parameters, p, q)
        (errors, factor) = _compute_innovations(differences, parameters, p, q)
        sigma = unit * np.sqrt(errors @ errors / count) / factor
        bic = 2 * np.log(sigma * factor + 1e-300) + (len(parameters) + 1) * np.log(count) / count
        return cls(ar, d, ma, level + unit * mean, float(sigma), bic)

    def forecast_values(self, values: Floats) -> tuple[Floats, Floats]:
        """One-step forecasts of `values`, and their standard deviations."""
        lags = np.append(1.0, -self.ar)
        for _ in range(self.d):
            lags = np.convolve(lags, [1.0, -1.0])
        system = _build_state_space(-lags[1:], self.ma, self.d == 0)
        means, variances = _run_kalman_filter(
            values - self.mean, *system, _GATE_SIGMAS * self.sigma
        )
        return means + self.mean, self.sigma * np.sqrt(variances)


@kernel()
def _to_stationary(parameters: Floats) -> Floats:
    """Map unconstrained `parameters` to stationary coefficients, via partial autocorrelations."""
    coefficients, previous = np.zeros(len(parameters)), np.zeros(len(parameters))
    for k in range(len(parameters)):
        coefficients[k] = 0.9999 * parameters[k] / np.sqrt(1 + parameters[k] ** 2)
        for j in range(k):
            coefficients[j] = previous[j] - coefficients[k] * previous[k - 1 - j]
        for j in range(k + 1):
            previous[j] = coefficients[j]
    return coefficients


@kernel()
def _unpack_parameters(parameters: Floats, p: int, q: int) -> tuple[Floats, Floats, float]:
    return (
        _to_stationary(parameters[:p]),
        _to_stationary(parameters[p : p + q]) * -1.0,
        parameters[-1] if len(parameters) > p + q else 0.0,
    )


@kernel()
def _build_state_space(ar: Floats, ma: Floats, stationary: bool) -> StateSpace:
    """The transition's first column, a shock's effect on the state, and the first covariance.

    Each has a last entry of zero, for the state to shift in.
    """
    size = max(len(ar), len(ma) + 1) + 1
    column, loading = np.zeros(size), np.zeros(size)
    covariance, power = np.zeros((size, size)), np.zeros((size, size))
    for i in range(size - 1):
        column[i] = power[i, 0] = ar[i] if i < len(ar) else 0.0
        loading[i] = 1.0 if i == 0 else ma[i - 1] if i <= len(ma) else 0.0
        power[i, i + 1], covariance[i, i] = 1.0, _DIFFUSE_VARIANCE
    if not stationary:
        return column, loading, covariance
    for i, j in np.ndindex(size, size):
        covariance[i, j] = loading[i] * loading[j]
    # The sum over all earlier shocks, doubling their number at each step.
    for _ in range(_MAX_DOUBLINGS):
        growth = _matmul(_matmul(power, covariance), power.T.copy())
        remaining = 0.0
        for i, j in np.ndindex(size, size):
            covariance[i, j] += growth[i, j]
            remaining += float(abs(power[i, j]))
        if remaining < 1e-9:
            break
        power = _matmul(power, power)
    return column, loading, covariance


@kernel()
def _matmul(left: Floats, right: Floats) -> Floats:
    """`left @ right`, which at this size costs far less to compile and to call."""
    product = np.zeros(left.shape)
    for i, k, j in np.ndindex(len(left), len(left), len(left)):
        product[i, j] += left[i, k] * right[k, j]
    return product


@kernel()
def _compute_innovations(
    differences: Floats, parameters: Floats, p: int, q: int
) -> tuple[Floats, float]:
    """The standardised forecast errors times a factor, and that factor.

    The factor is the geometric mean of their standard deviations, which makes least squares
    equivalent to maximum likelihood.
    """
    ar, ma, mean = _unpack_parameters(parameters, p, q)
    column, loading, covariance = _build_state_space(ar, ma, len(differences) > 0)
    values = differences - mean
    errors, variances = _run_kalman_filter(values, column, loading, covariance, np.inf)
    count, logs = 0, 0.0
    for t in range(len(values)):
        if not np.isnan(values[t]):
            errors[count] = values[t] - errors[t]
            if variances[t] != 1:
                errors[count] /= np.sqrt(variances[t])
                logs += np.log(variances[t])
            count += 1
    factor = np.exp(logs / (2 * count))
    return errors[:count] * factor, factor


@kernel()
def _run_kalman_filter(
    values: Floats, column: Floats, loading: Floats, covariance: Floats, gate: float
) -> tuple[Floats, Floats]:
    """Forecast means and variances. After convergence, covariance updates stop until a gap."""
    size = len(column) - 1
    means, variances = np.empty(len(values)), np.empty(len(values))
    state, gain, posterior = np.zeros(size + 1), np.zeros(size + 1), np.zeros((size + 1, size + 1))
    is_converged = was_ignored = False
    for t in range(len(values)):
        means[t] = state[0]
        variances[t] = variance = 1.0 if is_converged else max(covariance[0, 0], 1.0)
        error = values[t] - state[0]
        was_ignored = not was_ignored and error**2 > gate**2 * variance
        is_observed = not (was_ignored or np.isnan(error))
        if not (is_converged and is_observed):
            uncertainty = 0.0
            for i in range(size):
                gain[i] = covariance[i, 0] / variance if is_observed else 0.0
                for j in range(size):
                    posterior[i, j] = covariance[i, j] - gain[i] * covariance[0, j]
                uncertainty += abs(posterior[i, i])
            for i in range(size):
                for j in range(size):
                    covariance[i, j] = (
                        column[i] * (column[j] * posterior[0, 0] + posterior[0, j + 1])
                        + (column[j] * posterior[i + 1, 0] + posterior[i + 1, j + 1])
                        + loading[i] * loading[j]
                    )
            is_converged = is_observed and uncertainty < 1e-12
        error = error if is_observed else 0.0
        first = state[0] + gain[0] * error
        for i in range(size):
            state[i] = column[i] * first + state[i + 1] + gain[i + 1] * error
    return means, variances
