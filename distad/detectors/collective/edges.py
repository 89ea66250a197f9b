"""Edge lists, and the undirected graph built from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from distad.arrays import Bools, Floats, Ints
from distad.detectors.collective.symbols import NULL_HASH, Hashes, hash_column
from distad.detectors.columnar import Columnar
from distad.errors import require
from distad.io.rows import MAX_VALUE
from distad.io.table import Table

MAX_EDGES = 200_000_000


@dataclass(frozen=True)
class Edges(Columnar):
    """`ends` has shape (rows, 2). `weights` has shape (rows, 1), or (rows, 0) if unweighted."""

    payload_kind: ClassVar[str] = "rows"

    ends: Hashes
    weights: Floats

    @classmethod
    def from_table(cls, table: Table, names: Sequence[str]) -> Self:
        ends = np.column_stack([hash_column(table, name, is_name=True) for name in names[:2]])
        weights = np.zeros((len(table), len(names) - 2))
        if weights.size:
            weights = table.read_matrix(names[2:])
            require(
                not np.any((weights < 0) | (weights > MAX_VALUE)),
                f"the weights in {names[2]!r} must be finite and not negative",
            )
        return cls(table.positions(), ends, weights)

    def is_complete(self) -> Bools:
        return (self.ends[:, 0] != NULL_HASH) & (self.ends[:, 1] != NULL_HASH)


@dataclass(frozen=True)
class Network:
    """Nodes in order of first appearance, and each pair of adjacent nodes once.

    A node first appears in row `first_ids`, as the source if `sides` is 0 and the target if it is
    1. A pair's weight is the sum over its rows, with NaN counted as 0.
    """

    nodes: Hashes
    first_ids: Ints
    sides: np.ndarray
    pairs: Ints
    weights: Floats

    @classmethod
    def from_edges(cls, edges: Edges) -> Self:
        is_link = edges.is_complete() & (edges.ends[:, 0] != edges.ends[:, 1])
        edges = edges if is_link.all() else edges[is_link]
        codes, nodes = pd.factorize(edges.ends.ravel())
        rows, sides = np.divmod(np.maximum.accumulate(codes).searchsorted(np.arange(len(nodes))), 2)
        sources, targets = codes[::2], codes[1::2]
        keys = np.minimum(sources, targets) << 32 | np.maximum(sources, targets)
        if edges.weights.size:
            keys, indices = np.unique(keys, return_inverse=True)
            weights = np.bincount(indices, np.nan_to_num(edges.weights[:, 0])).astype(float)
        else:
            keys.sort()
            keys = keys[np.diff(keys, prepend=-1) > 0]
            weights = np.zeros(len(keys))
        pairs = np.stack([keys >> 32, keys & 0xFFFFFFFF])
        return cls(nodes, edges.ids[rows], sides.astype(np.int8), pairs, weights)

    def sum_by_node(self, amounts: Floats | None = None) -> np.ndarray:
        """For each node, the sum of `amounts` over its pairs. By default, its degree."""
        sources, targets = (np.bincount(ends, amounts, len(self.nodes)) for ends in self.pairs)
        return sources + targets
