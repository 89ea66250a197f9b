"""A weighted graph over named nodes, and the weighted median of each node's neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints, locate
from distad.errors import require
from distad.io.columns import Column, FeatureTypes, match_key
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.sites import run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.driver import Session
from distad.sites.sources import is_path, name_sites

_WEIGHTS = ("weight", "weights", "w")


class _EveryColumn(ColumnRoles):
    def choose_features(self, available: Sequence[Column]) -> tuple[str, ...]:
        return tuple(column.name for column in available)


@with_schema("Edges", "sources targets weights")
@dataclass(frozen=True)
class Edges:
    """Between the hashes of the nodes' names, in both directions."""

    sources: Ints
    targets: Ints
    weights: Floats

    @classmethod
    def read(cls, graph: Any) -> Self:
        """From a table or file of two columns of nodes, and perhaps one of weights."""
        if isinstance(graph, cls):
            return graph
        is_table = is_path(graph) or hasattr(graph, "columns")
        require(is_table or np.ndim(graph) == 2, "graph must be a file, table or list of edges")
        sources = name_sites(graph if is_table else pd.DataFrame(graph))
        table = run(Dataset.open(sources, _EveryColumn(), Session()))
        names = sorted(table.features, key=lambda name: match_key(name) in _WEIGHTS)
        require(
            len(names) in (2, 3),
            f"the graph needs two columns of nodes and may have a weight, not {len(names)} columns",
        )
        values = Rows.join(
            run(table.load(names, FeatureTypes((0, 1), is_respelled=False)).collect())
        ).values
        weights = values[:, 2] if len(names) == 3 else np.ones(len(values))
        require(
            np.all(np.isfinite(weights) & (weights >= 0)), "the graph's weights must be 0 or more"
        )
        kept = (values[:, 0] != values[:, 1]) & (weights > 0)
        ends = values[kept, :2].astype(np.int64)
        return cls(ends.T.ravel(), ends.T[::-1].ravel(), np.tile(weights[kept], 2))

    def medians(self, keys: Ints, means: Floats) -> tuple[Ints, Floats]:
        """The ascending nodes that have neighbours among `keys`, and the medians of those."""
        which, indices = locate(self.targets, keys)
        nodes, owners = np.unique(self.sources[which], return_inverse=True)
        lines = [
            _compute_weighted_medians(owners, line[indices], self.weights[which], len(nodes))
            for line in means.T
        ]
        return nodes, np.array(lines).T


def _compute_weighted_medians(owners: Ints, values: Floats, weights: Floats, count: int) -> Floats:
    """Halfway between two values, where the weight below them and above them is the same."""
    edges = pd.DataFrame({"owner": owners, "value": values, "weight": weights})
    edges = edges.dropna().sort_values(["owner", "value"])
    by_owner = edges.groupby("owner")["weight"]
    share = by_owner.cumsum() / by_owner.transform("sum")
    low, high = (edges[share >= 0.5 + e].groupby("owner")["value"].first() for e in (-1e-9, 1e-9))
    return ((low + high) / 2).reindex(range(count)).to_numpy()
