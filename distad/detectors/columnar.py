"""Row-wise operations for a dataclass whose fields are parallel arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.arrays import Ints


@dataclass(frozen=True)
class Columnar:
    """Every field is an array with one entry for each row. `ids` are the rows' identities."""

    ids: Ints

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*(column[index] for column in vars(self).values()))

    @classmethod
    def join(cls, *parts: Self) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(concatenate_arrays, columns))

    def renumber(self, first_id: int) -> Self:
        """A copy whose `ids` count up from `first_id`."""
        return replace(self, ids=np.arange(first_id, first_id + len(self)))


def concatenate_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, without a copy if there is only one array."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
