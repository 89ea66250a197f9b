"""Rules that judge each column alone, by its distance from a centre in units of a spread."""

from abc import abstractmethod
from typing import Annotated

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.detectors.base import Detector
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Rate
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.moments import Moments
from distad.summaries.standardiser import Standardiser

# A Gaussian's standard deviation over its mean absolute deviation.
_PER_MEAN_DEVIATION = np.sqrt(np.pi / 2)


@with_schema(fields="alpha standardise_")
@with_parameters
class ColumnRule(Detector):
    """`_fit` sets `standardise_`, and a row's score is its largest absolute standardised value.

    With several columns the textbook cut-off is widened (Šidák), so that Gaussian rows are flagged
    as often as with one. `alpha` sets that rate in place of the cut-off.
    """

    alpha: Rate | None = None

    @abstractmethod
    def _get_textbook_z(self) -> float:
        """The cut-off for one column, in a Gaussian's standard deviations."""

    def _score(self, values: Floats) -> Floats:
        return self.standardise_.largest(values)

    def _contributions(self, values: Floats) -> Floats:
        z = self.standardise_(values)
        return z * np.abs(z)

    async def default_limit(self, rows: Sites) -> float:
        return self.correct_limit(self.n_varying_)

    def correct_limit(self, width: int) -> float:
        log_tail = (
            np.log(self.alpha / 2) if self.alpha else special.log_ndtr(-self._get_textbook_z())
        )
        rate = 2 * np.exp(log_tail)
        if rate > 1e-12:
            return float(-special.ndtri(-np.expm1(np.log1p(-rate) / width) / 2))
        return float(-special.ndtri_exp(log_tail - np.log(width)))

    async def _set_centre(
        self, rows: Sites, centre: Floats, scale: Floats, moments: Moments
    ) -> None:
        """Where most values are equal and so `scale` is zero, the mean deviation stands in."""
        if not scale.all():
            deviations = (await rows.reduce(_sum_deviations, centre)).value / moments.count
            fallback = np.where(deviations > 0, _PER_MEAN_DEVIATION * deviations, moments.scale)
            scale = np.where(scale > 0, scale, fallback)
        self.standardise_: Standardiser = Standardiser(centre, np.zeros_like(centre), scale)

    def _fill_missing(self, values: Floats) -> Floats:
        return np.where(np.isnan(values), self.standardise_.origin, values)


@with_parameters
class SigmaRule(ColumnRule):
    """A rule whose textbook cut-off is a number of standard deviations."""

    cutoff: Annotated[float, Between(0, 1e6)] = 3.0

    def _get_textbook_z(self) -> float:
        return self.cutoff


def compute_deviations(rows: Rows, centre: Floats) -> Floats:
    gaps = rows.values - centre
    return np.abs(gaps, out=gaps)


def _sum_deviations(rows: Rows, centre: Floats) -> ArraySum:
    return ArraySum(compute_deviations(rows, centre).sum(axis=0))
