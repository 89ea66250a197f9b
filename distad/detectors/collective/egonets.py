"""Egonet features of each node: triangle count, triangle weight and core number."""

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.collective.edges import Network
from distad.detectors.collective.sequences import compute_offsets
from distad.kernels.compiler import kernel


def measure_egonets(network: Network, degrees: Ints) -> tuple[Ints, Floats, Ints]:
    """For each node: the links among its neighbours, their weight, and its core number."""
    starts = compute_offsets(degrees)
    neighbours, weights = _build_adjacency(network.pairs, network.weights, starts)
    cores, order = _compute_cores(
        neighbours, starts, np.argsort(degrees), compute_offsets(np.bincount(degrees))
    )
    return *_count_triangles(neighbours, weights, starts, order), cores


@kernel()
def _build_adjacency(pairs: Ints, weights: Floats, starts: Ints) -> tuple[np.ndarray, Floats]:
    neighbours = np.empty(starts[-1], np.int32)
    edge_weights = np.empty(starts[-1])
    cursors = starts.copy()
    for pair in range(len(weights)):
        for side in range(2):
            node = pairs[side, pair]
            neighbours[cursors[node]] = pairs[1 - side, pair]
            edge_weights[cursors[node]] = weights[pair]
            cursors[node] += 1
    return neighbours, edge_weights


@kernel()
def _compute_cores(
    neighbours: np.ndarray, starts: Ints, queue: Ints, bins: Ints
) -> tuple[Ints, Ints]:
    """Core decomposition by repeated removal of a minimum-degree node (Batagelj and Zaversnik).

    `queue` has the nodes sorted by degree, and `bins` the offset of each degree in it. Returns each
    node's core number and its rank in the removal order.
    """
    degrees, ranks = np.empty_like(queue), np.empty_like(queue)
    for rank, node in enumerate(queue):
        degrees[node], ranks[node] = starts[node + 1] - starts[node], rank
    for rank in range(len(queue)):
        node = queue[rank]
        for other in neighbours[starts[node] : starts[node + 1]]:
            if degrees[other] > degrees[node]:
                front = bins[degrees[other]]
                displaced = queue[front]
                queue[front], queue[ranks[other]] = other, displaced
                ranks[displaced], ranks[other] = ranks[other], front
                bins[degrees[other]] += 1
                degrees[other] -= 1
    return degrees, ranks


@kernel()
def _count_triangles(
    neighbours: np.ndarray, weights: Floats, starts: Ints, ranks: Ints
) -> tuple[Ints, Floats]:
    """Each edge is followed only towards the higher of `ranks`, which bounds the cost of hubs."""
    count = len(ranks)
    stops = starts[:count].copy()
    for node in range(count):
        for index in range(starts[node], starts[node + 1]):
            if ranks[neighbours[index]] > ranks[node]:
                neighbours[stops[node]], weights[stops[node]] = neighbours[index], weights[index]
                stops[node] += 1
    links, weight_sums, edge_index = np.zeros(count, np.int64), np.zeros(count), np.full(count, -1)
    for node in range(count):
        for index in range(starts[node], stops[node]):
            edge_index[neighbours[index]] = index
        for index in range(starts[node], stops[node]):
            second = neighbours[index]
            for edge in range(starts[second], stops[second]):
                third = neighbours[edge]
                if edge_index[third] >= starts[node]:
                    links[node] += 1
                    links[second] += 1
                    links[third] += 1
                    weight_sums[node] += weights[edge]
                    weight_sums[second] += weights[edge_index[third]]
                    weight_sums[third] += weights[index]
    return links, weight_sums
