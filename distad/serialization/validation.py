"""Assertions for `validate_state` methods, which check values that were read from a file.

Kernels do not check their indexes, so these methods do. `FileFormat` reports a failure as damage.
"""

from typing import Any

import numpy as np


def require_valid(*conditions: object) -> None:
    if not all(conditions):
        raise ValueError("the stored state is inconsistent")


def require_shape(shape: tuple[int, ...], *arrays: np.ndarray) -> None:
    require_valid(*(array.shape == shape for array in arrays))


def require_numbers(*values: object) -> None:
    require_valid(*(isinstance(value, int | float) for value in values))


def require_indexes(indexes: Any, stop: int) -> None:
    """`indexes` must be integers from 0 to `stop - 1`."""
    indexes = np.asarray(indexes)
    require_valid(not indexes.size or indexes.dtype.kind in "iu")
    require_valid(np.all((indexes >= 0) & (indexes < stop)))
