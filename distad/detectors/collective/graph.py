"""`graph`: nodes whose egonets deviate from the power laws fitted to the whole graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.detectors.collective import power_laws
from distad.detectors.collective.base import CollectiveTraits, find_column
from distad.detectors.collective.edges import MAX_EDGES, Edges, Network
from distad.detectors.collective.egonets import measure_egonets
from distad.detectors.collective.patterns import PatternDetector, Patterns
from distad.detectors.model import with_parameters
from distad.detectors.thresholds import count_at_rate
from distad.detectors.traits import DATA_EXCHANGE
from distad.errors import TooFewRows, require
from distad.io.columns import Column, abridge, make_array_names
from distad.sites import Sites
from distad.sites.dataset import Dataset
from distad.summaries.scores import Scored

MIN_NODES = 10
_EVEN_DEGREES = 2.5
_ROLES = ("source src from u node1", "target dst dest destination to v node2", "weight weights w")
_CLIQUE, _SPARSE, _HUB, _DENSE, _HEAVY = range(5)
_KINDS = np.array(["clique", "star", "star", "dense", "heavy"], object)
_LINKS = (
    "{neighbours:,} neighbours with {links:,} links among them ({expected_links:,.1f} expected)"
)
_REASONS = (
    f"near-clique: {_LINKS}",
    f"near-star: {_LINKS}",
    "star: {neighbours:,} neighbours, far more than other nodes have",
    "dense subgraph: in a group where each has at least {core:,} links to the others",
    "heavy vicinity: {weight_ratio:,.1f} times the weight that so many edges usually have",
)


@dataclass(frozen=True)
class Nodes(Patterns):
    def _find_indices(self, hashes: np.ndarray) -> Ints:
        """The index of the node with each of `hashes`, or -1 if it is absent."""
        return pd.Index(self.fields["hash"]).get_indexer(hashes.ravel()).reshape(hashes.shape)

    def count_at_rate(self, rate: float) -> int:
        return max(1, count_at_rate(self.summary["nodes"], rate))

    def score_rows(self, data: Edges) -> Scored:
        """Stars and heavy vicinities score all their node's edges; groups only internal edges."""
        ends = self._find_indices(data.ends)
        is_group = np.isin(self.fields["test"], (_CLIQUE, _DENSE))
        by_star = np.append(np.where(is_group, 0, self.scores), 0)[ends].max(axis=1)
        by_group = np.append(self.scores, 0)[ends].min(axis=1)
        return Scored(data.ids, np.where(data.is_complete(), np.maximum(by_star, by_group), np.nan))

    def count_rows(self, data: Edges) -> Ints:
        return np.bincount(1 + self._find_indices(data.ends).ravel(), minlength=1 + len(self))[1:]

    def score_overlap(self, other: Self, data: Edges) -> Floats:
        return np.append(other.scores, 0)[other._find_indices(self.fields["hash"])]

    def format_reasons(self) -> list[str]:
        records = pd.DataFrame(self.fields).to_dict("records")
        return [_REASONS[record["test"]].format(**record) for record in records]

    def get_columns(self) -> dict[str, Any]:
        counts = ("neighbours", "links", "expected_links", "core")
        return {
            "kind": pd.array(_KINDS[self.fields["test"]], "str"),
            **{name: self.fields[name] for name in counts},
            "p_value": np.minimum(1, self.summary["tests"] * 10**-self.scores),
        }


@with_parameters
class Graph(PatternDetector):
    """OddBall's near-cliques, near-stars and heavy vicinities, and dense subgraphs.

    The score is -log10 of the smallest p-value among a node's features.

    Parameters
    ----------
    alpha : float, default=0.01
        The significance level for flagging any node.

    References
    ----------
    Akoglu, McGlohon and Faloutsos, "OddBall: spotting anomalies in weighted graphs", 2010.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> clique = [(a, b) for a in range(12) for b in range(a)]
    >>> background = np.random.default_rng(0).integers(1000, size=(4000, 2))
    >>> edges = pd.DataFrame([*background, *clique], columns=["src", "dst"])
    >>> set(distad.detect(edges, Graph()).anomalies["kind"])
    {'clique'}
    """

    traits: ClassVar[CollectiveTraits] = CollectiveTraits(
        name="graph",
        unit="node",
        finds="cliques, stars, heavy vicinities and dense subgraphs",
        rounds="1",
        sends="the edges, with their nodes hashed",
        strategy=DATA_EXCHANGE,
    )
    join_partitions = Edges.join

    def choose_columns(self, candidates: Sequence[Column], is_named: bool) -> tuple[str, ...]:
        names = tuple(column.name for column in candidates)
        matches = [find_column(candidates, aliases) for aliases in _ROLES]
        matched = tuple(name for name in matches if name)
        if all(matches[:2]) and (not is_named or len(matched) == len(names)):
            return matched
        is_in_order = is_named or names == make_array_names(len(names)) or matches[2] in names[-1:]
        # An unnamed column indicates that a title line was parsed as the header.
        is_pair = len(names) == 2 and (is_named or not any(n.startswith("Unnamed") for n in names))
        require(
            is_pair or (len(names) == 3 and is_in_order),
            "graph reads a source, a target and any weight; name them in that order with "
            f"--columns, from {abridge(names)}",
        )
        return names

    def load_partitions(self, dataset: Dataset) -> Sites:
        rows = dataset.rows
        require(rows.n_rows <= MAX_EDGES, f"graph takes at most {MAX_EDGES:,} edges")
        edges = dataset.derive(Edges.from_table, dataset.features)
        return edges.address(Edges.renumber, [part.ids.start for part in rows.partitions])

    async def find_events(self, data: Sites, top: int | None = None) -> Nodes:
        """`data` must be one partition with all the edges."""
        (nodes,) = await data.collect(_score_nodes, self.alpha)
        return nodes


def _score_nodes(edges: Edges, alpha: float) -> Nodes:
    network = Network.from_edges(edges)
    if len(network.nodes) < MIN_NODES:
        raise TooFewRows(f"graph needs at least {MIN_NODES} linked nodes")
    fields, surprisals = _compute_surprisals(network)
    scores, tests = surprisals.max(axis=0) / np.log(10), surprisals.argmax(axis=0)
    limit = float(np.log10(surprisals.size / alpha))
    # A clique's members are also hubs and in a dense core. "clique" is the most specific kind.
    tests[surprisals[_CLIQUE] > limit * np.log(10)] = _CLIQUE
    fields |= {"hash": network.nodes, "side": network.sides, "test": tests}
    order = np.argsort(-scores.round(9), kind="stable")
    summary = {
        "nodes": len(scores),
        "edges": len(network.weights),
        "tests": surprisals.size,
        "incomplete_rows": int(np.sum(~edges.is_complete() | np.isnan(edges.weights).any(axis=1))),
    }
    fields = {name: values[order] for name, values in fields.items()}
    return Nodes(scores[order], limit, summary, network.first_ids[order], fields)


def _compute_surprisals(network: Network) -> tuple[dict[str, np.ndarray], Floats]:
    """Each node's features, and surprisals of shape (tests, nodes).

    A count's surprisal is the lower of those under its count model and under the empirical tail.
    """
    degrees = network.sum_by_node()
    links, inner_weights, cores = measure_egonets(network, degrees)
    expected = power_laws.predict_links(degrees, links)
    link_z = power_laws.compute_deviance(links, expected) / power_laws.compute_extrapolation_factor(
        degrees
    )
    degree_z = power_laws.compute_deviance(degrees, degrees.mean())
    clique = np.minimum(power_laws.compute_tail_surprisal(link_z, 0.25), link_z.clip(0) ** 2 / 2)
    sparse = np.minimum(
        power_laws.compute_tail_surprisal(-link_z, 0.25), link_z.clip(max=0) ** 2 / 2
    )
    is_inlier = clique < np.log(len(degrees))
    # Core numbers are heavily tied, so those up to the 80th percentile plus 1 are treated as equal.
    log_cores = np.log(2 + cores.clip(np.quantile(cores, 0.8) + 1))
    dense = np.minimum(
        power_laws.compute_tail_surprisal(log_cores, 0.04, is_inlier),
        power_laws.compute_core_surprisal(cores, degrees, network.pairs),
    )
    is_inlier &= dense < np.log(len(degrees))
    # Unless nearly all degrees fit the count model, their tail may be a power law.
    is_even = np.quantile(degree_z[is_inlier], 0.98) < _EVEN_DEGREES
    sizes, min_scale = (degree_z, 0.25) if is_even else (np.log(degrees), 0.05)
    hub = power_laws.compute_tail_surprisal(sizes, min_scale, is_inlier)
    surprisals = [clique, sparse, np.minimum(hub, degree_z.clip(0) ** 2 / 2), dense]
    fields = {"neighbours": degrees, "links": links, "expected_links": expected, "core": cores}
    if network.weights.any():
        weights = network.sum_by_node(network.weights) + inner_weights
        residuals, has_weight = np.zeros(len(weights)), weights > 0
        residuals[has_weight] = power_laws.compute_log_residuals(
            (degrees + links)[has_weight], weights[has_weight]
        )
        surprisals.append(power_laws.compute_tail_surprisal(residuals.round(12), 0.2, has_weight))
        fields["weight_ratio"] = np.exp(residuals)
    return fields, np.array(surprisals)
