"""An exact neighbour index over the points of one process: arrays in, arrays out."""

import heapq
from typing import Any

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.kernels.lanes import WIDTH, aligned_zeros
from distad.kernels.parallel import get_thread_count, map_parallel, split_range
from distad.neighbours.metric import Metric, to_kernel_layout
from distad.neighbours.tree import Tree, build_tree, find_leaf_slots
from distad.neighbours.walk import Answers, Goal, Queries, walk

_MAX_POINTS = 2**30  # Slots, padding included, are 32-bit.
_MIN_IN_BOX = 32
_UNBOUNDED = np.array([np.inf])
_SERIAL_WORK = 1 << 25  # Below this many queries x stored values, threads cost more than they save.
_TASKS_PER_THREAD = 8  # Some regions take much longer than others.


class Index:
    """Exact searches among (n, d) finite `points`, which have (n,) ascending `ids`.

    A distance depends only on its two rows, and ties go to the smaller id, so the answers of
    several indexes merge into exactly the answer of one. Searches change nothing, and may run in
    several threads at once.

    It keeps no reference to `points`. It holds 16 bytes for each row, and about 10 d + 7 for each
    distinct row: one float64 copy, with padding, and the tree's boxes.
    """

    def __init__(self, points: Floats, ids: Ints, metric: Metric) -> None:
        if points.ndim != 2 or points.shape[1] == 0 or np.shape(ids) != (len(points),):
            raise ValueError(
                f"expected (n, d) points and n ids, not shapes {points.shape} and {np.shape(ids)}"
            )
        if len(points) > _MAX_POINTS:
            raise ValueError(f"an index holds at most {_MAX_POINTS:,} points")
        self.metric = metric
        self._columns = points.shape[1]
        self._formula = metric.formula(self._columns)
        self._tree = build_tree(self._check_finite_rows(points), np.array(ids, np.int64))

    def __len__(self) -> int:
        return len(self.ids)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickled arrays may be read-only or misaligned, which would compile new, slower kernels.
        *arrays, depth = state["_tree"]
        tree = Tree._make(
            [*(np.require(array, requirements=["A", "W"]) for array in arrays), depth]
        )
        blocks = aligned_zeros(*tree.blocks.shape)
        blocks[:] = tree.blocks
        self.__dict__.update(state, _tree=tree._replace(blocks=blocks))

    @property
    def ids(self) -> Ints:
        return self._tree.ids

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._tree if isinstance(part, np.ndarray))

    def points(self, rows: Bools | Ints | slice) -> Floats:
        """A copy of the points at these places."""
        blocks, indices = np.divmod(self._tree.slots[rows], WIDTH)
        return self._tree.blocks[blocks, :, indices]

    def find_nearest(
        self,
        queries: Floats | None,
        k: int,
        *,
        radius: Floats | None = None,
        excluded: Ints | None = None,
        distinct: bool = False,
        identify: bool = True,
    ) -> tuple[Floats, Ints]:
        """The (q, k) ascending distances and ids of the nearest points, padded with inf and -1.

        `queries=None` stands for the index's own points, each of which finds itself or a copy.
        `radius` bounds each of `queries`, inclusively. `distinct` ignores points at distance 0.
        `excluded` has, for each of `queries`, the start and stop of a range of ids to ignore.
        Without `identify`, the ids have no columns.
        """
        goal = self._build_goal(k)._replace(identify=bool(identify), distinct=bool(distinct))
        count = len(self if queries is None else queries)
        answers = _allocate_answers(count, distances=k, ids=k if identify else 0)
        if queries is None:
            self._search_own(goal, answers)
        else:
            radii = _UNBOUNDED if radius is None else np.array(radius, np.float64)
            foreign = self._pack_queries(queries, radii)
            if excluded is not None:
                foreign = foreign._replace(excluded=np.array(excluded, np.int64).reshape(count, 2))
            self._run_queries(foreign, goal, answers)
        return answers.distances, answers.ids

    def compute_upper_bounds(self, k: int) -> Floats:
        """For each own point, a cheap bound on its k-th distance: the k-th in or near its leaf."""
        answers = _allocate_answers(len(self), distances=1)
        self._search_own(self._build_goal(k, floor=np.inf), answers)
        return answers.distances[:, 0]

    def tighten_bounds(self, rows: Ints, k: int, floor: float) -> Floats:
        """The k-th distance of the own points at `rows`, or a bound on it that is below `floor`."""
        answers = _allocate_answers(len(rows), distances=1)
        slots = self._tree.slots[rows].astype(np.int64)
        order = slots.argsort()
        queries = Queries(self._tree.blocks, slots[order], order, _UNBOUNDED)
        self._run_queries(queries, self._build_goal(k, floor=floor), answers)
        return answers.distances[:, 0]

    def boxes(self, count: int) -> tuple[Floats, Floats]:
        """The (b, d) lower and upper corners of at most `count` boxes that cover every point.

        Each holds at least 32 points, unless the index has fewer.
        """
        if count < 1:
            raise ValueError(f"at least one box is needed to cover the points, not {count}")
        tree = self._tree
        sizes = tree.starts[tree.nodes["stop"]] - tree.starts[tree.nodes["start"]]
        final: list[int] = []
        largest_first = [(0.0, 0)] if len(self) else []
        while largest_first and len(final) + len(largest_first) < count:
            _, node = heapq.heappop(largest_first)
            left = int(tree.nodes["left"][node])
            if left == 0 or min(sizes[left], sizes[left + 1]) < _MIN_IN_BOX:
                final.append(node)
                continue
            for child in (left, left + 1):
                extent = float(np.sum(tree.upper[child] - tree.lower[child]))
                heapq.heappush(largest_first, (-extent * int(sizes[child]), child))
        chosen = sorted(final + [node for _, node in largest_first])
        return tree.lower[chosen], tree.upper[chosen]

    def _build_goal(self, k: int, *, floor: float = 0.0) -> Goal:
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        return Goal(self._formula, int(k), floor=float(floor))

    def _check_finite_rows(self, rows: Floats) -> Floats:
        rows = to_kernel_layout(rows, self._columns)
        if not np.isfinite(rows.sum()):
            raise ValueError("neighbour search needs finite values")
        return rows

    def _search_own(self, goal: Goal, answers: Answers) -> None:
        if len(self) == 0:
            return
        # Search once from each slot, a leaf to a packet, and pass the answer on to the copies.
        tree = self._tree
        occupied = tree.starts[:-1] < tree.starts[1:]
        targets = np.full(len(occupied), -1)
        targets[occupied] = tree.rows[tree.starts[:-1][occupied]]
        self._run_queries(
            Queries(tree.blocks, np.arange(len(targets)), targets, _UNBOUNDED), goal, answers
        )
        if np.count_nonzero(occupied) < len(self):
            firsts = targets[tree.slots]
            copies = np.flatnonzero(firsts != np.arange(len(self)))
            for answer_span in answers:
                answer_span[copies] = answer_span.take(firsts[copies], axis=0)

    def _pack_queries(self, queries: Floats, radii: Floats) -> Queries:
        queries = np.require(self._check_finite_rows(queries), requirements=["W"])
        homes = np.empty(len(queries), np.int64)
        find_leaf_slots(self._tree.nodes, queries, homes)
        order = homes.argsort()
        return Queries(queries.reshape(*queries.shape, 1), order, order, radii)

    def _run_queries(self, queries: Queries, goal: Goal, answers: Answers) -> None:
        packets = -(-len(queries.slots) // WIDTH)
        if len(queries.slots) * self._tree.blocks.size < _SERIAL_WORK:
            walk(self._tree, goal, queries, answers)
            return

        def answer_span(span: slice) -> None:
            part = slice(span.start * WIDTH, span.stop * WIDTH)
            some = queries._replace(slots=queries.slots[part], targets=queries.targets[part])
            walk(self._tree, goal, some, answers)

        map_parallel(
            answer_span, split_range(packets, packets // (_TASKS_PER_THREAD * get_thread_count()))
        )


def _allocate_answers(count: int, *, distances: int, ids: int = 0) -> Answers:
    return Answers(np.empty((count, distances)), np.empty((count, ids), np.int64))
