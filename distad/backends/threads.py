"""The default runner: threads in this process, and no open port."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from graphlib import TopologicalSorter
from typing import Any

from distad.backends.tasks import CachePolicy, Task, estimate_size, find_frontier
from distad.kernels.parallel import map_parallel, run_serially

PARTITION_BYTES = 128 << 20
_ALWAYS_AFFORDABLE = 512 << 20
_MANY_STEPS, _QUICK_SECONDS = 64, 0.01


class ThreadRunner:
    """Caches partitions up to `cache_bytes`: by default, a third of the memory limit.

    The first partitions to arrive keep their place. Rounds visit partitions in a cycle, so
    evicting the least recently used would miss every time.
    """

    pinned_sites: frozenset[str] = frozenset()
    stores_at_sites = False

    def __init__(self, partition_bytes: int | None = None, cache_bytes: int | None = None) -> None:
        self.partition_bytes = partition_bytes or PARTITION_BYTES
        self._cache_bytes = cache_bytes
        self._kept: weakref.WeakKeyDictionary[Task, Any] = weakref.WeakKeyDictionary()
        self._sizes: weakref.WeakKeyDictionary[Task, int] = weakref.WeakKeyDictionary()
        self._used = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadRunner, (self.partition_bytes, self._cache_bytes)

    def refuses_rows(self, host: str) -> bool:
        return False

    def get_gather_policy(self, host: str) -> CachePolicy:
        return CachePolicy.TASK

    def run(self, tasks: Sequence[Task], report: Callable[[float], None]) -> list[Any]:
        with self._lock:
            self._used = sum(self._sizes.values())
        needs = self._build_graph(tasks)
        users = Counter(source for sources in needs.values() for source in sources)
        users.update(tasks)
        values: dict[Task, Any] = {}
        finished: list[None] = []

        def execute(task: Task) -> Any:
            value = self._compute_value(task, {source: values[source] for source in needs[task]})
            finished.append(None)
            report(len(finished) / len(needs))
            return value

        order = TopologicalSorter(needs)
        order.prepare()
        while ready := order.get_ready():
            values.update(zip(ready, _execute_all(execute, ready), strict=True))
            order.done(*ready)
            for source in (source for task in ready for source in needs[task]):
                users[source] -= 1
                if not users[source]:
                    del values[source]
        return [values[task] for task in tasks]

    def delay(self, tasks: Sequence[Task]) -> list[Any]:
        from dask import delayed

        return [delayed(partial(self._run_one, task), pure=False)() for task in tasks]

    def _run_one(self, task: Task) -> Any:
        return self.run([task], lambda share: None)[0]

    def _build_graph(self, tasks: Sequence[Task]) -> dict[Task, list[Task]]:
        """Each task to schedule, with the scheduled tasks that it waits for."""
        needs: dict[Task, list[Task]] = {}
        pending = list(reversed(tasks))
        while pending:
            task = pending.pop()
            if task not in needs:
                needs[task] = [] if task in self._kept else find_frontier(task, self._is_boundary)
                needs[task] = [source for source in needs[task] if source not in self._kept]
                pending.extend(reversed(needs[task]))
        return needs

    def _is_boundary(self, task: Task) -> bool:
        return task.mode in (CachePolicy.TASK, CachePolicy.STORED) or task in self._kept

    def _compute_value(self, task: Task, known: dict[Task, Any]) -> Any:
        if task in self._kept:
            return self._kept[task]
        if task not in known:
            inputs = [self._compute_value(source, known) for source in task.inputs]
            known[task] = task.function(*inputs, *task.arguments)
            is_computed = task.mode is CachePolicy.GIVEN and known[task] is not task.arguments[0]
            if is_computed or task.mode in (CachePolicy.CACHED, CachePolicy.STORED):
                self._cache_value(task, known[task])
        return known[task]

    def _cache_value(self, task: Task, value: Any) -> None:
        size = estimate_size(value)
        with self._lock:
            # Large values stop short of the limit, which leaves room for small ones like scores.
            if task.mode is CachePolicy.STORED or self._can_cache(self._used + 2 * size):
                self._kept[task], self._sizes[task] = value, size
                self._used += size

    def _can_cache(self, size: int) -> bool:
        if self._cache_bytes is not None:
            return size <= self._cache_bytes
        return size <= _ALWAYS_AFFORDABLE or size <= _get_memory_limit() // 3


def _execute_all(execute: Callable[[Task], Any], tasks: Sequence[Task]) -> list[Any]:
    """Many quick tasks are mostly Python, where threads would only fight over the interpreter."""
    if len(tasks) < _MANY_STEPS:
        return map_parallel(execute, tasks)
    values, start = [], time.perf_counter()
    with run_serially():
        for task in tasks:
            values.append(execute(task))
            if time.perf_counter() - start > _QUICK_SECONDS * (len(values) + 4):
                break
    return values + map_parallel(execute, tasks[len(values) :])


@cache
def _get_memory_limit() -> int:
    from distributed.system import MEMORY_LIMIT  # Knows about containers, but is slow to import.

    return MEMORY_LIMIT
