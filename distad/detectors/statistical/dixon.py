"""Dixon's ratio tests for small samples (Dixon, 1951)."""

import math
from functools import lru_cache
from typing import Annotated

import numpy as np
from scipy import optimize, special

from distad.detectors.model import with_parameters
from distad.detectors.parameters import Choice
from distad.detectors.statistical.deviates import compute_critical_deviate
from distad.detectors.statistical.tail_test import Steps, TailTest
from distad.detectors.traits import Traits
from distad.errors import require
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.moments import Moments
from distad.summaries.tails import Tails

_MAX_ROWS = 30
# The values that the gap spans, and those left out of the range at the far end.
_RATIOS = {"r10": (1, 0), "r11": (1, 1), "r21": (2, 1), "r22": (2, 2)}


@with_schema("dixon", "ratio")
@with_parameters
class Dixon(TailTest):
    """Test each end of a column by the gap to its next values, as a share of the range.

    By default the `ratio` is r10 for 3 to 7 rows, r11 up to 10, r21 up to 13 and r22 up to 30.
    The Q test is r10 at any size.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level of the test.
    side : str, default="both"
        The tails to test: both, upper or lower.
    ratio : str, optional
        The name of the ratio, such as r10.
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
    Dixon, "Ratios involving extreme values", 1951.

    Examples
    --------
    >>> Dixon().fit_predict([[5.1], [4.9], [5.0], [5.2], [9.0]])
    array([ 1,  1,  1,  1, -1])
    """

    traits = Traits(
        name="dixon",
        family="statistical",
        finds="an extreme value among at most 30 rows",
        assumes="Gaussian columns, one outlier a side",
        rounds="4",
        sends="means, variances, each column's three lowest and highest values",
        reveals_values=True,
        textbook_limit=True,
        most_rows=_MAX_ROWS,
    )

    ratio: Annotated[str | None, Choice(_RATIOS)] = None

    def min_rows(self, width: int) -> int:
        return 2 + sum(_RATIOS[self.ratio or "r10"])

    def _compute_critical_z(self, count: int) -> float:
        return float(compute_critical_deviate(count, self.alpha / self._tails_tested))

    async def _test(self, rows: Sites, moments: Moments) -> list[Steps]:
        count, width = moments.count, len(moments.origin)
        require(count <= _MAX_ROWS, f"dixon is for at most 30 rows, not {count:,}; use esd")
        name = self.ratio or choose_ratio(count)
        gap, trim = _RATIOS[name]
        require(count >= gap + trim + 2, f"{name} needs {gap + trim + 2} rows, and has {count}")
        critical = np.full(2, find_critical_ratio(count, name, self.alpha / self._tails_tested))
        is_high = np.array([False, True])
        tested = np.array([self.side != "upper", self.side != "lower"])
        results = []
        for tails in await rows.reduce(
            Tails.from_columns, np.arange(width), np.full(width, gap + 1)
        ):
            ends = np.array([tails.low, tails.high])
            gaps, ranges = ends[:, 0] - ends[:, gap], ends[:, 0] - ends[::-1, trim]
            ratios = np.divide(gaps, ranges, out=np.zeros(2), where=gaps != 0)
            p_values = np.minimum(
                [self._tails_tested * compute_ratio_tail(r, count, name) for r in ratios], 1
            )
            columns = (ends[:, 0], is_high, ratios, critical, p_values, ratios > critical)
            results.append(Steps(*(figures[tested] for figures in columns)))
        return results


def choose_ratio(count: int) -> str:
    return "r10" if count <= 7 else "r11" if count <= 10 else "r21" if count <= 13 else "r22"


def compute_ratio_tail(ratio: float, count: int, name: str) -> float:
    """The chance that one end of a Gaussian sample has a larger ratio.

    Given the two ends of the range, the values between them are independent, and the ratio is
    larger when fewer than `gap` of those lie in the top `ratio` of the range.
    """
    gap, trim = _RATIOS[name]
    between = count - trim - 2
    nodes, weights = special.roots_legendre(64)
    start, length = 6 * nodes[:, None], 6 * (nodes + 1)
    below, end = special.ndtr(start), special.ndtr(start + length)
    cut = special.ndtr(start + length * (1 - ratio))
    few_above = sum(
        math.comb(between, above) * (end - cut) ** above * (cut - below) ** (between - above)
        for above in range(gap)
    )
    orders = math.factorial(count) / math.factorial(trim) / math.factorial(between)
    density = np.exp(-(start**2 + (start + length) ** 2) / 2) / (2 * np.pi)
    return float(36 * orders * weights @ (below**trim * density * few_above) @ weights)


@lru_cache(maxsize=256)
def find_critical_ratio(count: int, name: str, tail: float) -> float:
    return optimize.brentq(lambda ratio: compute_ratio_tail(ratio, count, name) - tail, 0, 1)
