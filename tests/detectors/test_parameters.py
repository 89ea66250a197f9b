"""Constraints that a user's detector declares in its annotations."""

from typing import TYPE_CHECKING, Annotated

import numpy as np
import pytest

import distad
from distad.detectors.estimator import with_parameters
from distad.detectors.parameters import Between, Choice, Count
from distad.errors import require

if TYPE_CHECKING:
    from decimal import Decimal

ROWS = np.arange(40.0)[:, None]


@with_parameters
class Custom(distad.Mahalanobis):
    alpha: float = 0.01
    depth: Annotated[int, Count(1, 10)] = 3
    ratio: Annotated[float, Between(0, 1)] | None = None
    mode: "Annotated[str | None, Choice(('fast', 'exact'))]" = None  # noqa: UP037
    budget: Decimal | None = None

    def check_parameters(self):
        super().check_parameters()
        require(self.mode != "fast" or self.depth < 5, "mode fast needs a depth below 5")


@with_parameters
class Deep(Custom):
    depth: Annotated[int, Count(11, 20)] = 11


@with_parameters
class Deeper(Deep):
    depth: int = 20


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        (Custom(depth=0), "depth must be a whole number of at least 1, not 0"),
        (Custom(depth=11), "depth must be at most 10, not 11"),
        (Custom(depth=None), "depth must be a whole number"),
        (Custom(ratio=0), "ratio must be a number above 0 and at most 1, not 0"),
        (Custom(mode="slow"), "mode must be one of fast, exact, not 'slow'"),
        (Custom(mode="fast", depth=5), "mode fast needs a depth below 5"),
        (Custom(alpha=0.6), "alpha must be a number above 0 and at most 0.5"),
        (Custom(contamination=0.6), "contamination must be a number above 0 and at most 0.5"),
        (Deeper(depth=10), "depth must be a whole number of at least 11"),
    ],
)
def test_a_fit_rejects_an_invalid_parameter(detector, message):
    with pytest.raises(distad.InputError, match=message):
        detector.fit(ROWS)


@pytest.mark.parametrize("detector", [Custom(), Custom(depth=10, ratio=1, mode="exact"), Deeper()])
def test_a_fit_accepts_the_bounds_and_optional_values(detector):
    assert detector.fit(ROWS).n_samples_seen_ == len(ROWS)
