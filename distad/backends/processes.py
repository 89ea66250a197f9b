"""Where local worker processes come from. This module is quick to import."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import resource_tracker, util

import psutil

from distad.errors import require

# The system libraries of macOS do not survive a fork, and Windows has none.
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_PRELOADED = ["distributed", "distad.pipeline.kinds"]
# What Dask sets for a worker that it spawns. Libraries read these when they are loaded.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "PYTHONHASHSEED": "6640",
}


def prepare_workers() -> None:
    """Start to import the libraries, once, in the background process that workers fork from."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        os._exit(1)  # A new process is running the user's script again; its parent explains.
    if START_METHOD == "forkserver":
        _start_fork_server()


def require_main_guard() -> None:
    """Try one process first, since each worker that fails to start prints pages of tracebacks."""
    trial = multiprocessing.get_context(START_METHOD).Process(daemon=True)  # type: ignore[attr-defined]
    with block_child_signals():
        trial.start()
    trial.join()
    require(
        trial.exitcode == 0,
        "worker processes import the script that starts them, so it must be a file that does "
        'its work under `if __name__ == "__main__":`',
    )


@contextmanager
def block_child_signals() -> Iterator[None]:
    """Processes and threads that start in this context, and their descendants, block SIGINT.

    Ctrl-C reaches the whole process group, but it is the coordinator that stops the workers.
    """
    if not hasattr(signal, "pthread_sigmask"):  # Windows has no signal masks.
        yield
        return
    resource_tracker.ensure_running()  # Starting this later would unblock the signal.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@cache
@block_child_signals()
def _start_fork_server() -> None:
    from multiprocessing import forkserver

    environment = dict(os.environ)
    try:
        path = os.pathsep.join(entry or os.curdir for entry in sys.path)
        os.environ.update(WORKER_ENVIRONMENT, PYTHONPATH=path, PYTHONSAFEPATH="1")
        forkserver.set_forkserver_preload(_PRELOADED)
        try:
            forkserver.ensure_running()
        except OSError as error:
            require("too long" not in str(error), "TMPDIR is too long a path to hold a socket")
            raise
        server = psutil.Process(forkserver._forkserver._forkserver_pid)  # type: ignore[attr-defined]
        # After its children have ended.
        util.Finalize(None, _stop_server, (server,), exitpriority=-1)
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def _stop_server(server: psutil.Process) -> None:
    """Left alone, it would outlive this process until its imports are done."""
    with suppress(psutil.NoSuchProcess):
        server.kill()
