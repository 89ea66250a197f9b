"""Text files as UTF-8 bytes, whatever their compression and encoding, cut between records."""

import codecs
import lzma
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

import pyarrow as pa

from distad.config.parsing import ParseOptions
from distad.errors import require
from distad.io.storage import File, translate_errors

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz", ".zip": "zip"}
MAX_LINE_LENGTH = 4 << 20
TOO_LONG = f"a line over the limit of {MAX_LINE_LENGTH >> 20} MiB"
# Text, cells and numbers are all in memory while a range is parsed.
_PARSING_OVERHEAD = 2
_MAX_PAUSED = 32
_NEAR_BYTES = 1 << 16


class Stream:
    def __init__(self, file: File, parse_options: ParseOptions) -> None:
        self.file = file
        self.parse_options = parse_options
        self.position = 0
        compression = COMPRESSIONS.get(PurePath(file.name).suffix)
        encoding = codecs.lookup(parse_options.encoding or "utf-8").name
        self.is_direct = compression is None and encoding == "utf-8"
        with ExitStack() as layers, translate_errors(file.source):
            raw: Any = layers.enter_context(file.open())
            if compression == "xz":
                raw = layers.enter_context(lzma.open(raw))
            elif compression == "zip":
                archive = layers.enter_context(zipfile.ZipFile(raw))
                raw = layers.enter_context(archive.open(_get_only_member(archive, file)))
            elif compression:
                raw = layers.enter_context(pa.CompressedInputStream(raw, compression))
            if encoding != "utf-8":
                raw = pa.transcoding_input_stream(pa.PythonFile(raw, "r"), encoding, "utf-8")
            self._raw, self._layers = raw, layers.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._layers.close()

    def read(self, count: int) -> bytes:
        with translate_errors(self.file.source):
            data = self._raw.read(count)
        self.position += len(data)
        return data

    def read_blocks_until(self, position: int) -> Iterator[bytes]:
        while block := self.read(min(MAX_LINE_LENGTH, position - self.position)):
            yield block

    def advance_to(self, position: int) -> None:
        # Reading past a header is cheap, and suits web servers that send only whole files.
        if self.is_direct and position > _NEAR_BYTES:
            with translate_errors(self.file.source):
                self._raw.seek(position)
            self.position = position
        for _ in self.read_blocks_until(position):
            pass


def _get_only_member(archive: zipfile.ZipFile, file: File) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    require(len(names) == 1, f"{file.source} holds {len(names)} files, not one; unpack it")
    return names[0]


class _Paused:
    """Streams that cannot seek, left where a range ended so that a later range goes on from there.

    Ranges are read roughly in order, so a pass decompresses a file once for each thread at most.
    """

    def __init__(self) -> None:
        self._streams: list[Stream] = []
        self._lock = threading.Lock()

    def resume(self, file: File, parse_options: ParseOptions, position: int) -> Stream:
        with self._lock:
            usable = [
                stream
                for stream in self._streams
                if (stream.file, stream.parse_options) == (file, parse_options)
                and stream.position <= position
            ]
            nearest = max(usable, key=lambda stream: stream.position, default=None)
            if nearest:
                self._streams.remove(nearest)
        return nearest or Stream(file, parse_options)

    def broadcast_value(self, stream: Stream, is_finished: bool) -> None:
        with self._lock:
            self._streams.append(stream)
            is_done = is_finished or stream.is_direct
            done = [other for other in self._streams if is_done and other.file == stream.file]
            for other in done or self._streams[:-_MAX_PAUSED]:
                self._streams.remove(other)
                other.close()


_paused = _Paused()


@dataclass(frozen=True)
class Span:
    """Bytes `start:stop` of a `Stream`, which hold whole records."""

    file: File
    parse_options: ParseOptions
    start: int
    stop: int
    is_last: bool

    @property
    def weight(self) -> int:
        return _PARSING_OVERHEAD * (self.stop - self.start)

    def read(self) -> bytes:
        with ExitStack() as on_failure:
            stream = on_failure.enter_context(
                _paused.resume(self.file, self.parse_options, self.start)
            )
            stream.advance_to(self.start)
            data = stream.read(self.stop - self.start)
            self.file.check()
            on_failure.pop_all()
        _paused.broadcast_value(stream, self.is_last)
        return data

    def read_with_line(self) -> tuple[bytes, int]:
        """The bytes, and the number of their first line. This is slow, and serves errors only."""
        line, previous = 1, b""
        with Stream(self.file, self.parse_options) as stream:
            for block in stream.read_blocks_until(self.start):
                line += count_lines(block) - (previous + block[:1] == b"\r\n")
                previous = block[-1:]
            data = stream.read(self.stop - self.start)
        return data, line - (previous + data[:1] == b"\r\n")


@dataclass(frozen=True)
class HeldSpan(Span):
    """Bytes in memory, which begin on `line` of their source."""

    data: bytes
    line: int

    def read(self) -> bytes:
        return self.data

    def read_with_line(self) -> tuple[bytes, int]:
        return self.data, self.line


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def find_lines_end(data: bytes) -> int:
    """How many of the first bytes are complete lines."""
    after_feed = data.rfind(b"\n") + 1
    return data.rfind(b"\r", after_feed) + 1 or after_feed


def read_head(stream: Stream) -> tuple[bytes, int]:
    """The first bytes, and where the text starts in them."""
    head = stream.read(MAX_LINE_LENGTH)
    return head, find_text_start(head, stream.file.source)


def find_text_start(head: bytes, source: str) -> int:
    """The length of the byte order mark, if any. Raises if `head` does not start as UTF-8 text."""
    require(
        not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
        f"{source} is UTF-16 text; read it with --encoding utf-16",
    )
    require(
        not head.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")),
        f"{source} is a compressed file or a workbook, not the text that its name promises",
    )
    require(b"\0" not in head[:4], format_encoding_error(source))
    return len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeError:
        return False
    return True


def format_encoding_error(location: str) -> str:
    return f"{location} is not UTF-8 text; name its encoding, as in --encoding cp1252"


def split_text(
    stream: Stream, pending: bytes, target_bytes: int, whole_records: Callable[[bytes], int]
) -> Iterator[Span]:
    """Cut the rest of a stream, of which `pending` has been read already."""
    file, max_bytes = stream.file, max(1, target_bytes // _PARSING_OVERHEAD)
    start = stop = stream.position - len(pending)
    if stream.is_direct and stream.position <= file.size <= start + max_bytes:
        yield Span(file, stream.parse_options, start, file.size, is_last=True)
        return
    step = width = min(max_bytes, MAX_LINE_LENGTH)
    while len(pending := pending + stream.read(max(0, width - len(pending)))) >= width:
        length = whole_records(pending[:width])
        require(
            length or width < MAX_LINE_LENGTH,
            f"{file.source} has a quote that never closes, or {TOO_LONG}",
        )
        if length and start < stop and stop + length - start > max_bytes:
            yield Span(file, stream.parse_options, start, stop, is_last=False)
            start = stop
        pending, stop = pending[length:], stop + length
        width = step if length else min(2 * width, MAX_LINE_LENGTH)
    yield Span(file, stream.parse_options, start, stop + len(pending), is_last=True)
