"""The array types that the package passes around, and a search among row identities."""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]


def locate(requested: Ints, ids: Ints) -> tuple[Ints, Ints]:
    """Which of `requested` are among the ascending `ids`, and the places of those."""
    if not len(ids):
        return requested[:0], requested[:0]
    which = np.flatnonzero((requested >= ids[0]) & (requested <= ids[-1]))
    if ids[-1] - ids[0] + 1 == len(ids):
        return which, requested[which] - ids[0]
    indices = np.searchsorted(ids, requested[which])
    is_here = ids[indices] == requested[which]
    return which[is_here], indices[is_here]
