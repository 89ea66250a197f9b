"""Threads for the outermost loop that has several items; loops inside it run serially."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_serial = ContextVar("serial", default=False)


def get_thread_count() -> int:
    """The threads that `map_parallel` would use from here."""
    return 1 if _serial.get() else os.process_cpu_count() or 1


@contextmanager
def run_serially() -> Iterator[None]:
    """Keep `map_parallel` on this thread, because something else is filling the cores."""
    token = _serial.set(True)
    try:
        yield
    finally:
        _serial.reset(token)


class _BlasLimit:
    """Limits BLAS to one thread while any thread is inside `hold`.

    MKL and OpenMP builds have a limit for each thread, which each holder restores itself. The
    other builds have one for the process, which the first holder sets and the last one restores.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._process_limiter: Any = None

    @contextmanager
    def hold(self) -> Iterator[None]:
        per_process, per_thread = _find_blas_libraries()
        with self._lock:
            if not self._holder_count:
                self._process_limiter = per_process.limit(limits=1)
                _release_ownership(per_process)
            self._holder_count += 1
        try:
            with per_thread.limit(limits=1):
                yield
        finally:
            with self._lock:
                self._holder_count -= 1
                if not self._holder_count:
                    self._process_limiter.restore_original_limits()
                    _release_ownership(per_process)


@cache
def _find_blas_libraries() -> tuple[ThreadpoolController, ThreadpoolController]:
    """The loaded BLAS libraries whose limit is process-wide, and those whose limit is not."""
    libraries = ThreadpoolController().select(user_api="blas")
    per_thread = libraries.select(internal_api="mkl", threading_layer="openmp")
    paths = [c.filepath for c in libraries.lib_controllers if c not in per_thread.lib_controllers]
    return libraries.select(filepath=paths), per_thread


def _release_ownership(libraries: ThreadpoolController) -> None:
    """threadpoolctl ignores other threads' OpenBLAS limits until the setter exits a limiter."""
    with libraries.limit(limits=None):
        pass


_blas_limit = _BlasLimit()


def limit_blas_threads() -> AbstractContextManager[object]:
    """BLAS's idle threads spin for a while, which takes cores from ours."""
    return nullcontext() if _serial.get() else _blas_limit.hold()


def map_parallel[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item]
) -> list[Output]:
    """`[function(item) for item in items]`, on every core."""
    threads = min(get_thread_count(), len(items))
    if threads <= 1:
        return [function(item) for item in items]
    with (
        limit_blas_threads(),
        ThreadPoolExecutor(threads, initializer=_serial.set, initargs=(True,)) as pool,
    ):
        return list(pool.map(function, items))


def split_range(length: int, size: int) -> list[slice]:
    """Cut `range(length)` into the fewest even slices of at most `size`; never into none."""
    count = max(1, -(-length // max(1, size)))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]
