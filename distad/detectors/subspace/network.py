"""A small autoencoder, and its training by L-BFGS on gradients that the sites add up."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from distad.arrays import Bools, Floats
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_indexes, require_shape, require_valid
from distad.sites import Sites
from distad.summaries.counts import ArraySum

# Inputs are clipped, so a far value is never reconstructed, and cannot steer the training.
CLIP = 3.0
_GAIN = 0.25  # Keeps tanh nearly straight at the start.
_DECAY = 1e-4
_MEMORY = 10
_SETTLED = 1e-6
# Rounding the totals hides the order in which they were added, which training would amplify.
_ROUNDING = 2.0**24


@with_schema("Network", "sizes weights")
@dataclass(frozen=True)
class Network:
    """Layers of these `sizes`: tanh, a linear bottleneck, tanh, and a linear output."""

    sizes: tuple[int, ...]
    weights: Floats

    @classmethod
    def from_projection(cls, axes: Floats, hidden: int, seed: int) -> Self:
        """One that starts as the projection on these orthonormal rows."""
        code, width = axes.shape
        rng, lift = np.random.default_rng(seed), np.eye(code, hidden)
        matrices = (axes.T @ lift * _GAIN, lift.T / _GAIN, lift * _GAIN, lift.T @ axes / _GAIN)
        layers = []
        for index, matrix in enumerate(matrices):
            layer = np.vstack([matrix, np.zeros(matrix.shape[1])])
            if index % 2 == 0:  # The spare units start with curves of their own, and no say.
                spare = rng.normal(size=(len(layer), hidden - code))
                layer[:, code:] = spare / np.sqrt(len(layer))
            layers.append(layer.ravel())
        return cls((width, hidden, code, hidden, width), _round_values(np.concatenate(layers)))

    def disconnect_columns(self, is_selected: Bools) -> Network:
        """With zero weights from the selected inputs and to the same outputs."""
        network = Network(self.sizes, self.weights.copy())
        first, *_, last = network._split_layers()
        first[:-1][is_selected], last[:, is_selected] = 0, 0
        return network

    def _split_layers(self) -> list[Floats]:
        """Each has a row for each input, and last the bias."""
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(self.sizes)]
        parts = np.split(self.weights, list(accumulate(a * b for a, b in shapes))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def compute_activations(self, standard: Floats) -> list[Floats]:
        """From the clipped input to its reconstruction."""
        signals = [standard.clip(-CLIP, CLIP)]
        for index, layer in enumerate(self._split_layers()):
            signal = signals[-1] @ layer[:-1] + layer[-1]
            signals.append(signal if index % 2 else np.tanh(signal, out=signal))
        return signals

    def validate_state(self, n_features: int) -> None:
        require_valid(len(self.sizes) == 5, self.sizes[0] == self.sizes[-1] == n_features)
        require_indexes(self.sizes, len(self.weights))
        require_shape((sum((a + 1) * b for a, b in pairwise(self.sizes)),), self.weights)


async def train(network: Network, standard: Sites, rounds: int) -> tuple[Network, int]:
    """Each round tries one step, which is halved next time if the loss did not fall.

    Also gives the rounds taken.
    """
    loss, gradient = await _evaluate_loss(network, standard)
    history: list[tuple[Floats, Floats]] = []
    step = -0.1 * gradient / np.maximum(1, np.linalg.norm(gradient))
    taken = 1
    while taken < rounds and -(step @ gradient) > _SETTLED:
        taken += 1
        trial = replace(network, weights=network.weights + step)
        new_loss, new_gradient = await _evaluate_loss(trial, standard)
        if new_loss > loss + 1e-4 * (step @ gradient):
            step = step / 2
            continue
        if step @ (new_gradient - gradient) > 1e-12:
            history = [*history[1 - _MEMORY :], (step, new_gradient - gradient)]
        network, loss, gradient = trial, new_loss, new_gradient
        step = -_compute_direction(gradient, history)
    return network, taken


def _compute_direction(gradient: Floats, history: list[tuple[Floats, Floats]]) -> Floats:
    """The two-loop recursion, over past (step, change in gradient) pairs."""
    direction, shares = gradient.copy(), []
    for step, change in reversed(history):
        shares.append(step @ direction / (step @ change))
        direction -= shares[-1] * change
    step, change = history[-1] if history else (0.1 * gradient, gradient)
    direction *= step @ change / (change @ change + 1e-300)
    for step, change in history:
        direction += step * (shares.pop() - change @ direction / (step @ change))
    return direction


async def _evaluate_loss(network: Network, standard: Sites) -> tuple[float, Floats]:
    sums = (await standard.reduce(_backpropagate_loss, network)).value
    means, weights = _round_values(sums[1:] / sums[0]), network.weights
    return means[0] + _DECAY * (weights @ weights) / 2, means[1:] + _DECAY * weights


def _backpropagate_loss(standard: Floats, network: Network) -> ArraySum:
    """The rows, half their squared error, and its gradient."""
    signals, gradients = network.compute_activations(standard), []
    pull = signals[-1] - signals[0]
    loss = np.sum(pull * pull) / 2
    for index, layer in reversed(list(enumerate(network._split_layers()))):
        if index % 2 == 0:
            pull *= 1 - signals[index + 1] ** 2
        gradients.append(np.append(signals[index].T @ pull, pull.sum(axis=0)))
        pull = pull @ layer[:-1].T
    return ArraySum(np.concatenate([[len(standard), loss], *reversed(gradients)]))


def _round_values(values: Floats) -> Floats:
    return np.round(values * _ROUNDING) / _ROUNDING
