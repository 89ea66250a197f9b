"""The BLAS thread limit under concurrent fits."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy  # noqa: F401 (loads BLAS)
import pytest
from threadpoolctl import ThreadpoolController

from distad.kernels.parallel import limit_blas_threads


def get_thread_counts():
    return [info["num_threads"] for info in ThreadpoolController().select(user_api="blas").info()]


@pytest.mark.parametrize("exit_order", list(itertools.permutations(range(3))), ids=str)
def test_blas_threads_are_restored_in_any_exit_order(exit_order):
    original_counts = get_thread_counts()
    if max(original_counts) == 1:
        pytest.skip("BLAS has one thread on this machine")
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in exit_order]
        limits = [ExitStack() for _ in exit_order]
        for thread, limit in zip(threads, limits, strict=True):
            thread.submit(lambda limit=limit: limit.enter_context(limit_blas_threads())).result()
        counts_inside = []
        for index in exit_order:
            counts_inside.append(min(threads[index].submit(get_thread_counts).result()))
            threads[index].submit(limits[index].close).result()
        assert get_thread_counts() == original_counts
        assert counts_inside == [1, 1, 1]
