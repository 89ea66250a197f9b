"""Numbers such as -999 that stand for an empty cell."""

import numpy as np

from distad.arrays import Floats, Ints
from distad.summaries.counts import ArraySum
from distad.summaries.quantiles import Ordered

_NINES = [10.0**digits - 1 for digits in range(3, 10)] + [999.9, 9999.9, 999.99, 9999.99]
_CANDIDATES = np.array([*_NINES, *(-code for code in _NINES), -99.0, -99.9, -99.99])
_MIN_CODE_CELLS = 5
# A rarer 9999 is likelier to be a value at the limit of its field, which is worth a flag.
_MIN_POSITIVE_FRACTION = 0.005
# A code outnumbers by this factor the other values that are within a factor of two of it.
_MIN_ISOLATION = 10


async def find_missing_codes(ordered: Ordered) -> Floats:
    """For each column its most frequent code, or NaN. A code is frequent and far from the rest."""
    ends, codes = ordered.ends, np.full(len(ordered.ends.least), np.nan)
    is_in_range = (ends.least[:, None] <= _CANDIDATES) & (ends.greatest[:, None] >= _CANDIDATES)
    columns = np.flatnonzero(is_in_range.any(axis=1) & (ends.least < ends.greatest))
    if len(columns):
        equal, near = (await ordered.columns.reduce(_count_candidates, columns)).value
        min_cells = _MIN_POSITIVE_FRACTION * ordered.count * (_CANDIDATES > 0)
        is_code = equal >= np.maximum(min_cells, _MIN_CODE_CELLS)
        is_code &= equal >= _MIN_ISOLATION * (near - equal)
        best = np.argmax(equal * is_code, axis=1)
        codes[columns] = np.where(is_code.any(axis=1), _CANDIDATES[best], np.nan)
    return codes


def mask_missing_codes(values: Floats, codes: Floats) -> Floats:
    return np.where(values == codes, np.nan, values)


def _count_candidates(sorted_columns: Floats, columns: Ints) -> ArraySum:
    """(2, columns, candidates): the cells equal to each, and those within a factor of two."""
    low, high = np.sort([_CANDIDATES / 2, _CANDIDATES * 2], axis=0)
    starts, stops = np.array([_CANDIDATES, low]), np.array([_CANDIDATES, high])
    counts = [
        line.searchsorted(stops, "right") - line.searchsorted(starts, "left")
        for line in (sorted_columns[column] for column in columns)
    ]
    return ArraySum(np.stack(counts, axis=1))
