"""Grubbs' test (Grubbs, 1969), repeated."""

import numpy as np

from distad.arrays import Bools
from distad.detectors.model import with_parameters
from distad.detectors.statistical.deviates import DeviateTest
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema


@with_schema("grubbs", "max_outliers")
@with_parameters
class Grubbs(DeviateTest):
    """Test the value farthest from the mean; while it is an outlier, take it out and test again.

    Outliers that lie close together can hide each other from this test, but not from `ESD`.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level of the test.
    side : str, default="both"
        The tails to test: both, upper or lower.
    max_outliers : int, optional
        The maximum number of outliers in a column.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    steps_ : DataFrame
        The statistic and the critical value of each step of the test.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Grubbs, "Procedures for detecting outlying observations in samples", 1969.

    Examples
    --------
    >>> Grubbs().fit_predict([[5.1], [4.9], [5.0], [5.2], [4.8], [9.0]])
    array([ 1,  1,  1,  1,  1, -1])
    """

    traits = Traits(
        name="grubbs",
        family="statistical",
        finds="a significantly extreme value",
        assumes="Gaussian columns, lone outliers",
        rounds="6 to 12",
        sends="means, variances, each column's most extreme values",
        reveals_values=True,
        textbook_limit=True,
    )

    def _count_outliers(self, is_significant: Bools) -> tuple[int, int]:
        found = int(np.argmin(np.append(is_significant, False)))
        return found, found + 1
