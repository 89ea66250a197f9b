"""The Hampel identifier."""

from distad.detectors.model import with_parameters
from distad.detectors.statistical.rule import SigmaRule, compute_deviations
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.moments import Moments
from distad.summaries.quantiles import Ordered

MAD_SCALE = 1.4826


@with_schema("hampel", "cutoff median_ mad_")
@with_parameters
class Hampel(SigmaRule):
    """A row's largest distance from a column's median, in scaled median absolute deviations.

    Parameters
    ----------
    alpha : float, optional
        The false-positive rate that the default limit targets.
    cutoff : float, default=3.0
        The limit on the score, unless `alpha` is given.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    median_, mad_ : ndarray of shape (n_features,)
        The median and the median absolute deviation of each column.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Davies and Gather, "The identification of multiple outliers", 1993.

    Examples
    --------
    >>> Hampel().fit_predict([[1.0], [2.0], [3.0], [4.0], [50.0]])
    array([ 1,  1,  1,  1, -1])
    """

    traits = Traits(
        name="hampel",
        family="statistical",
        finds="a value far from its column's median",
        assumes="symmetric columns",
        rounds="about 12",
        sends="counts, extremes, a few values around each median",
        reveals_values=True,
        textbook_limit=True,
    )

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        (self.median_,) = await (await Ordered.of(rows)).quantiles([0.5])
        gaps = await Ordered.of(rows.view(compute_deviations, self.median_))
        (self.mad_,) = await gaps.quantiles([0.5])
        await self._set_centre(rows, self.median_, MAD_SCALE * self.mad_, moments)
