"""A k-d tree of the distinct points, whose leaves are column-major blocks of 32.

A *slot* is a place for one point: lane `slot % WIDTH` of block `slot // WIDTH`.
"""

from typing import NamedTuple

import numpy as np

from distad.arrays import Floats, Ints
from distad.kernels.compiler import kernel
from distad.kernels.lanes import WIDTH, aligned_zeros, inlined
from distad.neighbours.copies import Positions, find_first_copies, group_by_slot

# A node's children are `left` and `left + 1`, after it; a leaf has `left == 0`. Its points are in
# the slots from `start` to `stop`, and those at or below `threshold` in `column` belong left.
NODE = np.dtype(
    [(name, np.int64) for name in ("left", "start", "stop", "column")] + [("threshold", np.float64)]
)

_SAMPLE = 48  # The rows that choose a node's split.
_PACKED = 12 * WIDTH  # Nodes up to this size are cut into full leaves rather than at the mean.
_LOPSIDED = 64  # No child is smaller than its parent by more than this, which bounds the depth.


class Tree(NamedTuple):
    nodes: np.ndarray  # Of NODE; the root is first.
    lower: Floats  # (nodes, d)
    upper: Floats  # (nodes, d)
    blocks: Floats  # (leaves, d, WIDTH)
    starts: Positions  # The rows that equal a slot's point are rows[starts[s] : starts[s + 1]].
    rows: Positions
    slots: Positions  # The slot of each row.
    ids: Ints  # The id of each row.
    depth: int


def build_tree(points: Floats, ids: Ints) -> Tree:
    """The tree of (n, d) C-ordered points. With no points it is one empty leaf."""
    first = find_first_copies(points)
    order = np.flatnonzero(first == np.arange(len(points)))
    nodes = np.zeros(4 * (len(order) // WIDTH) + 3, NODE)
    count, depth = _split_nodes(points, order, nodes)
    nodes = nodes[:count].copy()

    columns = points.shape[1]
    blocks = aligned_zeros((count + 1) // 2, columns, WIDTH)
    lower, upper = np.full((count, columns), np.inf), np.full((count, columns), -np.inf)
    slots = np.empty(len(points), np.int32)
    _fill_leaves(points, order, nodes, blocks, lower, upper, slots)
    slots = slots[first]
    starts, rows = group_by_slot(slots, len(blocks) * WIDTH)
    return Tree(nodes, lower, upper, blocks, starts, rows, slots, ids, depth)


@kernel()
def find_leaf_slots(nodes: np.ndarray, queries: Floats, out: Ints) -> None:
    """The first slot of the leaf that each query falls in."""
    for query in range(len(queries)):
        node = nodes[0]
        while node.left:
            node = nodes[node.left + (queries[query, node.column] > node.threshold)]
        out[query] = node.start


@kernel()
def _split_nodes(points: Floats, order: Ints, nodes: np.ndarray) -> tuple[int, int]:
    """Split depth first, leaving each node's `start` and `stop` as a range of `order`."""
    keys = np.empty(len(order))
    sums, squares = np.empty(points.shape[1]), np.empty(points.shape[1])
    nodes[0].stop = len(order)
    count, deepest = 1, 0
    pending = [(0, 0)]
    while pending:
        number, depth = pending.pop()
        deepest = max(deepest, depth)
        node = nodes[number]
        size = node.stop - node.start
        if size <= WIDTH:
            continue
        rows, values = order[node.start : node.stop], keys[node.start : node.stop]
        node.column, node.threshold = _find_widest_column(points, rows, sums, squares)
        for i in range(size):
            values[i] = points[rows[i], node.column]
        # The mean tends to fall between clusters, and never separates equal values.
        cut = _partition_values(values, rows, node.threshold) if size > _PACKED else 0
        if min(cut, size - cut) < max(WIDTH, size // _LOPSIDED):
            cut = (size + WIDTH - 1) // WIDTH // 2 * WIDTH
            node.threshold = _select_rank(values, rows, cut - 1)
        node.left = count
        nodes[count].start, nodes[count].stop = node.start, node.start + cut
        nodes[count + 1].start, nodes[count + 1].stop = node.start + cut, node.stop
        pending.append((count + 1, depth + 1))
        pending.append((count, depth + 1))
        count += 2
    return count, deepest


@inlined
def _find_widest_column(
    points: Floats, rows: Ints, sums: Floats, squares: Floats
) -> tuple[int, float]:
    """The column of most variance in a sample of the rows, and its mean there."""
    origin = points[rows[0]]
    for column in range(len(origin)):
        sums[column] = squares[column] = 0.0
    size = min(_SAMPLE, len(rows))
    for i in range(size):
        point = points[rows[i * len(rows) // size]]
        for column in range(len(origin)):
            offset = point[column] - origin[column]
            sums[column] += offset
            squares[column] += offset * offset
    widest, max_variance = 0, -1.0
    for column in range(len(origin)):
        scatter = squares[column] - sums[column] * sums[column] / size
        if scatter > max_variance:
            widest, max_variance = column, scatter
    return widest, origin[widest] + sums[widest] / size


@inlined
def _partition_values(values: Floats, rows: Ints, threshold: float) -> int:
    """Move the values at or below the threshold to the front, and count them."""
    front = np.uint64(0)
    for i in range(len(values)):
        # Swapping every time avoids a branch that cannot be predicted.
        value, row = values[i], rows[i]
        values[i], rows[i] = values[front], rows[front]
        values[front], rows[front] = value, row
        front += np.uint64(value <= threshold)
    return int(np.int64(front))


@inlined
def _select_rank(values: Floats, rows: Ints, rank: int) -> float:
    """Quickselect: put the value of that rank in its sorted place, and return it."""
    start, stop, draw = 0, len(values), 1
    while True:
        draw = draw * 48271 % 2147483647  # Random pivots, so that sorted input is no worse.
        pivot = values[start + draw % (stop - start)]
        cut = start + _partition_values(values[start:stop], rows[start:stop], pivot)
        if cut <= rank:
            start = cut
        elif cut < stop:
            stop = cut
        else:  # The pivot is the largest value left: set its ties aside.
            below = np.nextafter(pivot, -np.inf)
            stop = start + _partition_values(values[start:stop], rows[start:stop], below)
            if stop <= rank:
                return pivot


@kernel()
def _fill_leaves(
    points: Floats,
    order: Ints,
    nodes: np.ndarray,
    blocks: Floats,
    lower: Floats,
    upper: Floats,
    slots: Positions,
) -> None:
    """Copy the points into their leaves, turn ranges of `order` into slots, and find the boxes."""
    block = 0
    pending = [0]
    while pending:
        number = pending.pop()
        node = nodes[number]
        if node.left:
            pending.append(node.left + 1)
            pending.append(node.left)
            continue
        size = node.stop - node.start
        for lane in range(size):
            row = order[node.start + lane]
            slots[row] = block * WIDTH + lane
            for column in range(points.shape[1]):
                value = blocks[block, column, lane] = points[row, column]
                lower[number, column] = min(lower[number, column], value)
                upper[number, column] = max(upper[number, column], value)
        node.start, node.stop = block * WIDTH, block * WIDTH + size
        block += 1
    for number in range(len(nodes) - 1, -1, -1):
        node = nodes[number]
        left, right = node.left, node.left + 1
        if left:
            node.start, node.stop = nodes[left].start, nodes[right].stop
            for column in range(points.shape[1]):
                lower[number, column] = min(lower[left, column], lower[right, column])
                upper[number, column] = max(upper[left, column], upper[right, column])
