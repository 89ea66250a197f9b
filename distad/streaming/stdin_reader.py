"""Reading standard input as blocks, without blocking."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait

from distad.config.parsing import ParseOptions
from distad.streaming.cursors import FileCursor
from distad.streaming.line_parser import BLOCK_BYTES, STDIN_NAME, Block, LineParser

_READ_TIMEOUT_SECONDS = 0.01
# A blocked read cannot be cancelled, so the next reader of the same device and inode takes it over.
_pending_reads: dict[tuple[int, int], Future[bytes]] = {}


class StdinReader:
    """After a restart the input has a new header and line numbers, but row numbers continue."""

    def __init__(self, options: ParseOptions) -> None:
        self._parser = LineParser(FileCursor(STDIN_NAME, ""), options)
        status = os.fstat(0)
        self._identity = (status.st_dev, status.st_ino)
        self.has_ended = False

    def read_blocks(self, partial_lines: bool) -> Iterator[Block]:
        while not self.has_ended:
            data = self._read_available()
            yield from self._parser.parse_bytes(data, self.has_ended)
            if len(data) < BLOCK_BYTES:
                return

    def _read_available(self) -> bytes:
        """The bytes that arrive within `_READ_TIMEOUT_SECONDS`, up to about `BLOCK_BYTES`."""
        data, deadline = b"", time.monotonic() + _READ_TIMEOUT_SECONDS
        while not self.has_ended and len(data) < BLOCK_BYTES:
            read = _pending_reads.pop(self._identity, None) or _start_read()
            if not wait([read], max(0, deadline - time.monotonic())).done:
                _pending_reads[self._identity] = read
                break
            data += read.result()
            self.has_ended = not read.result()
        return data

    def close(self) -> None:
        pass


def _start_read() -> Future[bytes]:
    """Read standard input in a daemon thread, since no call polls it on every platform."""
    future = Future[bytes]()

    def read_block() -> None:
        try:
            future.set_result(os.read(0, BLOCK_BYTES))
        except OSError as error:
            future.set_exception(error)

    threading.Thread(target=read_block, name="distad-stdin", daemon=True).start()
    return future
