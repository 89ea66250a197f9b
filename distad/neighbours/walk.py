"""The one search: packets of 32 queries walk the tree together.

At a node, one vector pass over the box finds the queries that it could still help; a bit mask
holds them. At a leaf each of those is compared with all 32 points at once. Where boxes prune
nothing, this is a tiled brute-force search, so there is no second algorithm to choose.
"""

from typing import Any, NamedTuple

import numpy as np

from distad.arrays import Floats, Ints
from distad.kernels import lanes
from distad.kernels.compiler import kernel
from distad.kernels.lanes import WIDTH, Lanes, aligned_zeros, inlined
from distad.neighbours.metric import (
    MINKOWSKI,
    Formula,
    accumulate,
    compute_minkowski,
    compute_total_bound,
    finish,
    measure_to_box,
)
from distad.neighbours.tree import Tree

_NO_ROW = np.iinfo(np.int64).max  # Loses every tie, which makes the radius inclusive.
_RETIRED = -1.0  # A limit that no total meets.
_ZERO: Any = np.int64(0)  # A literal 0 would compile each helper once more.
_TILE = 4  # The queries that share each load of a leaf.


class Goal(NamedTuple):
    formula: Formula
    k: int
    identify: bool = False  # Keep the neighbours' rows as well as their distances.
    distinct: bool = False  # Ignore points at distance 0.
    floor: float = 0.0  # A query stops once its k-th distance is below this.


class Queries(NamedTuple):
    """Query i is in slot `slots[i]` of `blocks`, and fills row `targets[i]` unless that is -1."""

    blocks: Floats  # (any, d, any)
    slots: Ints
    targets: Ints
    radii: Floats  # One for all, or one for each row of the answers.
    excluded: Ints = np.zeros((0, 2), np.int64)  # None, or a range of ids for each such row.


class Answers(NamedTuple):
    """One row for each query. An array that is not requested has no columns."""

    distances: Floats  # All k, or only the k-th.
    ids: Ints


class _Packet(NamedTuple):
    block: Floats  # (d, WIDTH): the queries.
    limits: Floats  # (WIDTH,): the largest total that could still matter.
    totals: Floats  # (_TILE, WIDTH): from some queries to the current leaf.
    distances: Floats  # (WIDTH, at least k and WIDTH): ascending, then padded with the radius.
    rows: Ints  # (WIDTH, k)
    counts: Ints  # (WIDTH,)
    excluded: Ints  # (WIDTH, 2): the start and stop of the ids to ignore.
    stack: Ints  # Of (node, the queries to visit it, those of them that fall inside it).


def walk(tree: Tree, goal: Goal, queries: Queries, answers: Answers) -> None:
    """Answer the queries; fastest if those next to each other are close in space."""
    columns = tree.blocks.shape[1]
    vectors = aligned_zeros(columns + 1 + _TILE, WIDTH)
    packet = _Packet(
        block=vectors[:columns],
        limits=vectors[columns],
        totals=vectors[columns + 1 :],
        distances=aligned_zeros(WIDTH, max(WIDTH, goal.k)),
        rows=np.empty((WIDTH, goal.k), np.int64),
        counts=np.empty(WIDTH, np.int64),
        excluded=np.zeros((WIDTH, 2), np.int64),
        stack=np.empty((2 * tree.depth + 3, 3), np.int64),
    )
    _search_packets(tree, goal, queries, answers, packet)


@kernel(_nrt=False)
def _search_packets(
    tree: Tree, goal: Goal, queries: Queries, answers: Answers, packet: _Packet
) -> None:
    for start in range(0, len(queries.slots), WIDTH):
        all_lanes = 0
        for lane in range(min(WIDTH, len(queries.slots) - start)):
            if queries.targets[start + lane] >= 0:
                all_lanes |= 1 << lane
                _load_query(goal, queries, start + lane, packet, lane)
        _traverse_tree(tree, goal, packet, all_lanes)
        while all_lanes:
            lane = lanes.first_lane(all_lanes)
            all_lanes &= all_lanes - 1
            _write_answer(tree.ids, goal, packet, lane, answers, queries.targets[start + lane])


@inlined
def _load_query(goal: Goal, queries: Queries, query: int, packet: _Packet, lane: int) -> None:
    block, index = divmod(queries.slots[query], queries.blocks.shape[2])
    for column in range(len(packet.block)):
        packet.block[column, lane] = queries.blocks[block, column, index]
    radius = queries.radii[queries.targets[query] if len(queries.radii) > 1 else 0]
    packet.limits[lane] = compute_total_bound(goal.formula, radius)
    packet.counts[lane] = 0
    for edge in range(2 if len(queries.excluded) else 0):
        packet.excluded[lane, edge] = queries.excluded[queries.targets[query], edge]
    lanes.store(packet.distances[lane], lanes.spread(radius))
    for rank in range(0 if _is_in_lanes(goal) else goal.k):
        packet.distances[lane, rank] = radius
        packet.rows[lane, rank] = _NO_ROW


@inlined
def _write_answer(
    ids: Ints, goal: Goal, packet: _Packet, lane: int, answers: Answers, target: int
) -> None:
    count = packet.counts[lane]
    skipped = goal.k - answers.distances.shape[1]
    for i in range(answers.distances.shape[1]):
        found = skipped + i < count
        answers.distances[target, i] = packet.distances[lane, skipped + i] if found else np.inf
    for i in range(answers.ids.shape[1]):
        answers.ids[target, i] = ids[packet.rows[lane, i]] if i < count else -1


@inlined
def _traverse_tree(tree: Tree, goal: Goal, packet: _Packet, all_lanes: int) -> None:
    stack = packet.stack
    height = _push_node(stack, _ZERO, _ZERO, all_lanes, all_lanes)
    while height:
        height -= 1
        number, active, home = stack[height, 0], stack[height, 1], stack[height, 2]
        limits = lanes.load(packet.limits)
        active &= lanes.at_most(lanes.spread(0.0), limits)
        if active & ~home:
            lower, upper = tree.lower[number], tree.upper[number]
            totals = measure_to_box(goal.formula.kind, packet.block, lower, upper)
            active &= lanes.at_most(totals, limits)
        if not active:
            continue
        node = tree.nodes[number]
        if not node.left:
            _scan_leaf(tree, goal, packet, active, node.start, node.stop)
            continue
        # The majority picks the order, but each query must reach its own leaf before any other,
        # so those whose leaf is in the second child come back for the first afterwards.
        home &= active
        leftward = lanes.at_most(
            lanes.load(packet.block[node.column]), lanes.spread(node.threshold)
        )
        if 2 * lanes.lane_count(active & leftward) >= lanes.lane_count(active):
            first, second, late = node.left, node.left + 1, home & ~leftward
        else:
            first, second, late = node.left + 1, node.left, home & leftward
        height = _push_node(stack, height, first, late, _ZERO)
        height = _push_node(stack, height, second, active, late)
        height = _push_node(stack, height, first, active & ~late, home & ~late)


@inlined
def _push_node(stack: Ints, height: int, node: int, active: int, home: int) -> int:
    stack[height, 0], stack[height, 1], stack[height, 2] = node, active, home
    return height + (active != 0)


@inlined
def _scan_leaf(tree: Tree, goal: Goal, packet: _Packet, active: int, start: int, stop: int) -> None:
    """Offer the points of one leaf to the active queries, a tile of them at a time."""
    block = tree.blocks[start // WIDTH]
    occupied = (1 << (stop - start)) - 1
    while active:
        a, active = _pop_lane(active, _ZERO)
        b, active = _pop_lane(active, a)
        c, active = _pop_lane(active, a)
        d, active = _pop_lane(active, a)
        tile = (a, b, c, d)
        if not _measure_block(goal.formula.kind, block, packet, tile):
            continue
        for i in range(_TILE):
            lane, totals = tile[i], packet.totals[i]
            if i and lane == a:
                break
            hits = lanes.at_most(lanes.load(totals), lanes.spread(packet.limits[lane])) & occupied
            if hits:
                _add_candidates(tree, goal, packet, lane, start, totals, hits)


@inlined
def _pop_lane(mask: int, otherwise: int) -> tuple[int, int]:
    """The first lane of the mask, and the rest."""
    return lanes.first_lane(mask) if mask else otherwise, mask & (mask - 1)


@inlined
def _measure_block(
    kind: int, block: Floats, packet: _Packet, tile: tuple[int, int, int, int]
) -> bool:
    """Whether any point of the block is within a tile query's limit; if so, store the totals."""
    a, b, c, d = np.uint64(tile[0]), np.uint64(tile[1]), np.uint64(tile[2]), np.uint64(tile[3])
    to_a = to_b = to_c = to_d = lanes.spread(0.0)
    for column in range(len(block)):
        points, queries = lanes.load(block[column]), packet.block[column]
        to_a = accumulate(kind, to_a, points, lanes.spread(queries[a]))
        to_b = accumulate(kind, to_b, points, lanes.spread(queries[b]))
        to_c = accumulate(kind, to_c, points, lanes.spread(queries[c]))
        to_d = accumulate(kind, to_d, points, lanes.spread(queries[d]))
    limits = packet.limits
    if not (
        _mask_within(to_a, limits[a])
        | _mask_within(to_b, limits[b])
        | _mask_within(to_c, limits[c])
        | _mask_within(to_d, limits[d])
    ):
        return False
    lanes.store(packet.totals[0], to_a)
    lanes.store(packet.totals[1], to_b)
    lanes.store(packet.totals[2], to_c)
    lanes.store(packet.totals[3], to_d)
    return True


@inlined
def _mask_within(totals: Lanes, limit: float) -> int:
    return lanes.at_most(totals, lanes.spread(limit))


@inlined
def _add_candidates(
    tree: Tree, goal: Goal, packet: _Packet, lane: int, start: int, totals: Floats, hits: int
) -> None:
    """Keep the leaf's points in `hits` for one query, and lower its limit."""
    distances, rows, count = packet.distances[lane], packet.rows[lane], packet.counts[lane]
    last, sorted_lanes = goal.k - 1, lanes.load(distances)
    start_id, stop_id = packet.excluded[lane, 0], packet.excluded[lane, 1]
    while hits:
        hit = lanes.first_lane(hits)
        hits &= hits - 1
        if goal.formula.kind == MINKOWSKI:
            point = tree.blocks[start // WIDTH, :, hit]
            distance = compute_minkowski(goal.formula.p, packet.block[:, lane], point)
        else:
            distance = finish(goal.formula, totals[hit])
        if distance > distances[last] or (goal.distinct and distance == 0):
            continue
        remaining = goal.k
        for copy in range(tree.starts[start + hit], tree.starts[start + hit + 1]):
            if start_id < stop_id and start_id <= tree.ids[tree.rows[copy]] < stop_id:
                continue
            if _is_in_lanes(goal):
                raised = lanes.larger(lanes.shift_up(sorted_lanes), lanes.spread(distance))
                sorted_lanes = lanes.smaller(sorted_lanes, raised)
            elif not _insert_neighbour(
                distances, rows, min(count, last), distance, tree.rows[copy]
            ):
                break
            count, remaining = min(count + 1, goal.k), remaining - 1
            if not remaining:
                break
    if _is_in_lanes(goal):
        lanes.store(distances, sorted_lanes)
    packet.counts[lane] = count
    finished = distances[last] < goal.floor
    packet.limits[lane] = (
        _RETIRED if finished else compute_total_bound(goal.formula, distances[last])
    )


@inlined
def _is_in_lanes(goal: Goal) -> bool:
    """A short list of bare distances takes a new one with no branch, which is much faster."""
    return goal.k <= WIDTH and not goal.identify


@inlined
def _insert_neighbour(distances: Floats, rows: Ints, end: int, distance: float, row: int) -> bool:
    """Sort a neighbour into the list, dropping the one at `end`, unless that one is better."""
    index, one = np.uint64(end), np.uint64(1)
    if distance > distances[index] or (distance == distances[index] and row > rows[index]):
        return False
    while index:
        before = index - one
        if distances[before] <= distance and (distances[before] < distance or rows[before] < row):
            break
        distances[index], rows[index] = distances[before], rows[before]
        index = before
    distances[index], rows[index] = distance, row
    return True
