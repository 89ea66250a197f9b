"""The one way in which the package compiles a Numba kernel."""

from collections.abc import Callable
from typing import Any

import numba


def kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Compile serial code that releases the GIL; `map_parallel` supplies the threads.

    Numba's own `parallel=True` aborts the process when two threads enter it at once.
    """

    def compile_lazily(function: Function) -> Function:
        settings = {"nogil": True, "error_model": "numpy", **options}
        try:
            return numba.njit(cache=True, **settings)(function)
        except RuntimeError:  # No cache directory is writable, as in a read-only container.
            return numba.njit(**settings)(function)

    return compile_lazily
