"""Importing this keeps one broken TLS connection from breaking others. It is a Dask preload.

When a TLS socket fails with a system error such as EPIPE, CPython 3.15.1 leaves that error in
OpenSSL's per-thread queue. The next read that would block, on any socket of that thread, then
raises it too. A Dask event loop serves all of a process's connections from one thread.
"""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def _clear_error_queue_on_failure() -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise
    except OSError:
        # `ssl` does not expose ERR_clear_error, but calls it when it rejects a cipher list.
        with suppress(ssl.SSLError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("invalid")
        raise


class _IsolatedSocket(ssl.SSLSocket):
    read = _clear_error_queue_on_failure()(ssl.SSLSocket.read)
    send = _clear_error_queue_on_failure()(ssl.SSLSocket.send)
    do_handshake = _clear_error_queue_on_failure()(ssl.SSLSocket.do_handshake)


ssl.SSLContext.sslsocket_class = _IsolatedSocket
