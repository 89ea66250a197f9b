"""The z-score rule."""

from distad.detectors.model import with_parameters
from distad.detectors.statistical.rule import SigmaRule
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.moments import Moments


@with_schema("zscore", "cutoff")
@with_parameters
class ZScore(SigmaRule):
    """A row's largest absolute z-score, under the population standard deviation.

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
    limit_ : float
        Scores above this are flagged.

    Examples
    --------
    >>> ZScore().fit([[0.0], [2.0]]).anomaly_score([[5.0]])
    array([4.])
    """

    traits = Traits(
        name="zscore",
        family="statistical",
        finds="a value far from its column's mean",
        assumes="bell-shaped columns, few anomalies",
        rounds="1",
        sends="means, variances",
        mergeable=True,
        textbook_limit=True,
    )

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.standardise_ = moments.build_standardiser()
