"""The generalised extreme studentised deviate test (Rosner, 1983)."""

import numpy as np

from distad.arrays import Bools
from distad.detectors.model import with_parameters
from distad.detectors.statistical.deviates import DeviateTest
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema


@with_schema("esd", "max_outliers")
@with_parameters
class ESD(DeviateTest):
    """Take out up to `max_outliers` values; those up to the last significant step are outliers.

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
    Rosner, "Percentage points for a generalized ESD many-outlier procedure", 1983.

    Examples
    --------
    >>> values = [[5.1], [4.9], [5.0], [5.2], [4.8], [5.0], [9.0], [9.1]]
    >>> ESD(max_outliers=3).fit_predict(values)
    array([ 1,  1,  1,  1,  1,  1, -1, -1])
    """

    traits = Traits(
        name="esd",
        family="statistical",
        finds="several significantly extreme values",
        assumes="Gaussian columns",
        rounds="5 to 12",
        sends="means, variances, each column's most extreme values",
        reveals_values=True,
        textbook_limit=True,
    )

    def _count_outliers(self, is_significant: Bools) -> tuple[int, int]:
        return int(np.flatnonzero(is_significant).max(initial=-1)) + 1, len(is_significant)
