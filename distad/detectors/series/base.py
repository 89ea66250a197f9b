"""The base class of series detectors, and their shared formulas."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy import special

from distad.arrays import Floats, Ints
from distad.detectors.estimator import BaseDetector, with_parameters
from distad.detectors.parameters import Rate
from distad.detectors.series.series import Series
from distad.detectors.traits import Traits

MAX_WINDOW_LENGTH = 1_000_000
_ROUNDING = 1e-12


@dataclass(frozen=True, kw_only=True)
class SeriesTraits(Traits):
    """`causal`: with its default parameters, no score depends on a later point."""

    family: str = "series"
    rounds: str = "0"
    sends: str = "counts, and the times at which series are cut"
    causal: bool = False

    @property
    def strategies(self) -> tuple[str, ...]:
        return (self.strategy,)


@dataclass(frozen=True)
class Fit:
    """A detector's output for each point. NaN leaves a point unscored.

    The score is the distance from `expected` in units of `scale`, or of `scale_below` on the low
    side, unless `scores` is given. `kinds` are 1-based indices into the detector's `kinds`. `ends`
    has the last index of the interval that each point starts, or -1.
    """

    expected: Floats | float = np.nan
    scale: Floats | float = np.nan
    scale_below: Floats | float | None = None
    scores: Floats | None = None
    kinds: Ints | None = None
    ends: Ints | None = None
    period: int = 1

    def compute_signed_scores(self, values: Floats) -> Floats:
        """The scores of `values`, negative where a value is below the expected one."""
        residuals, scale = values - self.expected, self.scale
        if self.scores is not None:
            return np.where(residuals < 0, -self.scores, self.scores)
        if self.scale_below is not None:
            scale = np.where(residuals < 0, self.scale_below, scale)
        return standardise_distances(residuals, scale, values, self.expected)


@with_parameters
class SeriesDetector(BaseDetector, ABC):
    """Subclasses implement `fit`. `alpha` is the false-positive rate under Gaussian noise."""

    traits: ClassVar[SeriesTraits]
    kinds: ClassVar[tuple[str, ...]] = ()
    removes_season: ClassVar[bool] = False
    # Whether `fit` on a short series spends most of its time in Python code.
    holds_gil: ClassVar[bool] = False
    # Whether its band assumes Gaussian noise, so that `adapt_band` applies by default.
    has_gaussian_band: ClassVar[bool] = False
    # A detector without an `overlap` holds a whole series in one task.
    max_points: ClassVar[int] = 20_000_000

    alpha: Rate = 1e-5

    @abstractmethod
    def fit(self, series: Series) -> Fit:
        """Fit and score `series`, which has at least `min_points`."""

    @property
    def limit(self) -> float:
        """The score above which a point is flagged when no count is requested."""
        return compute_gaussian_limit(self.alpha)

    @property
    def overlap(self) -> tuple[int, int] | None:
        """How many points before and after it a score depends on; None for the whole series."""
        return None

    @property
    def is_local(self) -> bool:
        """Whether a score depends only on earlier points, or only on those within `overlap`."""
        return self.traits.causal or self.overlap is not None

    @property
    def min_points(self) -> int:
        return 8


def adjust_alpha_for_columns(model: SeriesDetector, column_count: int) -> SeriesDetector:
    """`model` with the Šidák correction of `alpha` for `column_count` columns."""
    if column_count == 1:
        return model
    return replace(model, alpha=float(-np.expm1(np.log1p(-model.alpha) / column_count)))


def compute_gaussian_limit(alpha: float) -> float:
    return float(-special.ndtri(alpha / 2))


def compute_t_factor(alpha: float, dof: Any) -> Any:
    """The ratio of Student's quantile to the Gaussian one, for a band with an estimated scale."""
    return special.stdtrit(dof, alpha / 2) / special.ndtri(alpha / 2)


def compute_holdout_factor(cycles: float) -> float:
    """The ratio of out-of-sample to in-sample error for a mean over `cycles` values."""
    return float(np.sqrt((cycles + 1) / max(1, cycles - 1)))


def iterate_refits(
    length: int, burn_in: int, window: int, refit: int | None
) -> Iterator[tuple[int, ...]]:
    """Yield `first, start, stop`: fit on the points `first:start`, and forecast `start:stop`.

    The model is refitted every `refit` points; never for 0; and for None whenever the history has
    doubled or `window` points have passed.
    """
    start = burn_in
    while start < length:
        stop = start + (min(start, window) if refit is None else refit or length)
        yield max(0, start - max(window, burn_in)), start, min(stop, length)
        start = stop


def standardise_distances(distances: Floats, scale: Any, values: Floats, expected: Any) -> Floats:
    """`distances / scale`, where a scale of zero counts as the rounding error of the values."""
    rounding = _ROUNDING * np.maximum(np.abs(values), np.abs(expected)) + 1e-150
    return distances / np.maximum(scale, rounding)
