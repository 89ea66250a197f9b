"""How the command reacts to Ctrl-C, SIGTERM and SIGHUP. This module is quick to import."""

import _thread
import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_MESSAGE = "distad: error: interrupted\n"
_REDELIVERY_SECONDS = 0.05


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """Exit with status 1 and one line on any of the signals, unless the parent ignores it.

    Until `enable_cleanup`, the process exits at once. It has written nothing yet, and a
    library that is being imported may print or swallow a `KeyboardInterrupt`.
    """
    names = ("SIGINT", "SIGTERM", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    for number in numbers:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _exit_immediately)
    previous_hook = sys.unraisablehook

    def redeliver_interrupt(unraisable: Any) -> None:
        """Python prints and discards an exception in a finalizer or a callback from C."""
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            previous_hook(unraisable)
        elif threading.current_thread() is threading.main_thread():
            threading.Timer(_REDELIVERY_SECONDS, _thread.interrupt_main).start()

    sys.unraisablehook = redeliver_interrupt
    try:
        yield
    except KeyboardInterrupt:
        sys.stderr.write(_MESSAGE)
        sys.exit(1)
    finally:
        sys.unraisablehook = previous_hook
        enable_cleanup()
        # Exit handlers run in reverse order, so this precedes those of the libraries.
        atexit.register(_replace_handler, signal.default_int_handler, signal.SIG_DFL)


def enable_cleanup() -> None:
    """From now on the signals raise `KeyboardInterrupt`, which stops workers and removes drafts."""
    _replace_handler(_exit_immediately, signal.default_int_handler)


def is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Click, Numba and extension modules wrap a `KeyboardInterrupt` in exceptions of their own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _replace_handler(current: Any, replacement: Any) -> None:
    for number in signal.Signals:
        if signal.getsignal(number) is current:
            signal.signal(number, replacement)


def _exit_immediately(*_: object) -> None:
    os.write(2, _MESSAGE.encode())
    atexit._run_exitfuncs()  # One of them stops the fork server that `--workers` starts early.
    os._exit(1)
