"""Tukey's fences."""

from typing import Annotated

from scipy import special

from distad.arrays import Floats
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between
from distad.detectors.statistical.rule import ColumnRule
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.moments import Moments
from distad.summaries.quantiles import Ordered

_GAUSSIAN_IQR = float(2 * special.ndtri(0.75))


@with_schema("iqr", "factor quartiles_")
@with_parameters
class IQR(ColumnRule):
    """A row's largest distance outside a column's quartiles, in interquartile ranges.

    Between the quartiles the score is negative.

    Parameters
    ----------
    alpha : float, optional
        The false-positive rate that the default limit targets.
    factor : float, default=1.5
        The limit on the score, unless `alpha` is given.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    quartiles_ : ndarray of shape (2, n_features)
        The lower and the upper quartiles.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Tukey, "Exploratory Data Analysis", 1977.

    Examples
    --------
    >>> IQR().fit([[1.0], [2.0], [3.0], [4.0], [5.0]]).anomaly_score([[8.0]]).round(9)
    array([2.])
    """

    traits = Traits(
        name="iqr",
        family="statistical",
        finds="a value far outside its column's quartiles",
        assumes="columns with one mode",
        rounds="about 7",
        sends="counts, extremes, a few values around each quartile",
        reveals_values=True,
        textbook_limit=True,
    )

    factor: Annotated[float, Between(0, 1e6)] = 1.5

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.quartiles_ = await (await Ordered.of(rows)).quantiles([0.25, 0.75])
        low, high = self.quartiles_
        await self._set_centre(rows, low + (high - low) / 2, (high - low) / _GAUSSIAN_IQR, moments)

    def _score(self, values: Floats) -> Floats:
        return super()._score(values) / _GAUSSIAN_IQR - 0.5

    def _get_textbook_z(self) -> float:
        return (self.factor + 0.5) * _GAUSSIAN_IQR

    async def default_limit(self, rows: Sites) -> float:
        return await super().default_limit(rows) / _GAUSSIAN_IQR - 0.5
