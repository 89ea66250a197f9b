"""The reconstruction error of a small neural network."""

from typing import Annotated

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.ellipsoid import compute_principal_axes
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.sampled import SampledDetector
from distad.detectors.seeding import draw_seed
from distad.detectors.subspace.network import Network, train
from distad.detectors.traits import Traits
from distad.errors import require_count
from distad.kernels.tiles import map_blocks
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.cells import as_points
from distad.summaries.moments import Moments

_MAX_DEFAULT_COMPONENTS = 8


@with_schema("autoencoder", "n_components hidden_size max_iter standardise_ network_ n_iter_")
@with_parameters
class Autoencoder(CalibratedDetector, SampledDetector):
    """The squared error of a standardised row after a bottleneck of `n_components` numbers.

    That is a quarter of the columns by default, and at most 8. The network starts as PCA. Each
    round, the sites add up its gradient over their rows, so a skewed split does not bias it.

    Parameters
    ----------
    max_samples : int, default=8192
        The number of rows sampled for the fit.
    n_components : int, optional
        The width of the bottleneck.
    hidden_size : int, default=16
        The width of each hidden layer.
    max_iter : int, default=100
        The maximum number of iterations.
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    Attributes
    ----------
    n_iter_ : int
        The number of iterations run.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Hawkins, He, Williams and Baxter, "Outlier detection using replicator neural networks", 2002.

    Examples
    --------
    >>> curve = [[t / 25, (t / 25) ** 2] for t in range(-50, 50)]
    >>> Autoencoder().fit(curve).predict([[1.0, 1.0], [0.0, 6.0]])
    array([ 1, -1])
    """

    traits = Traits(
        name="autoencoder",
        family="subspace",
        finds="a row off the curved surface that the others lie near",
        assumes="few underlying dimensions",
        rounds="up to `max_iter`",
        sends="means, covariances, summed gradients",
        exact=False,
    )

    _scores_by_covariance = True

    max_samples: int | None = 8192
    n_components: int | None = None
    hidden_size: Annotated[int, Count(1, 4096)] = 16
    max_iter: Annotated[int, Count(1)] = 100

    def check_parameters(self) -> None:
        super().check_parameters()
        if self.n_components is not None:
            require_count("n_components", self.n_components, maximum=self.hidden_size)

    @property
    def _covariance_up_to(self) -> float:
        return np.inf

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.standardise_ = moments.build_standardiser().round_digits()
        # Rounding gives every split the same axes, even among those of equal variance.
        _, axes = compute_principal_axes(np.round(moments.correlation, 3))
        default = min((self.n_varying_ + 2) // 4, _MAX_DEFAULT_COMPONENTS, self.hidden_size)
        start = axes[: self.n_components or default]
        network = Network.from_projection(start, self.hidden_size, draw_seed(self.random_state))
        standard = self._sample(rows, moments).map(as_points, self.standardise_)
        self.network_, self.n_iter_ = await train(network, standard, self.max_iter)

    def _compute_errors(self, values: Floats) -> Floats:
        standard = self.standardise_(values)
        return standard - self.network_.compute_activations(standard)[-1]

    def _score(self, values: Floats) -> Floats:
        return map_blocks(lambda block: np.sum(self._compute_errors(block) ** 2, axis=1), values)

    def _contributions(self, values: Floats) -> Floats:
        errors = self._compute_errors(values)
        return errors * np.abs(errors)

    def _redact_parameters(self, is_withheld: Bools, columns: Ints) -> None:
        self.network_ = self.network_.disconnect_columns(is_withheld)
