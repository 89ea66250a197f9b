"""Checksums that identify a file by its content, under any name or compression."""

import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Self

from distad.config.parsing import PLAIN
from distad.errors import InputError
from distad.io.storage import File
from distad.io.streams import Stream
from distad.serialization.schemas import with_schema
from distad.streaming.rotation import get_compression

# The length of each end of a prefix that its checksum covers. Part of the checkpoint format.
_END_BYTES = 1024
_HEAD_LINES, _MAX_HEAD_BYTES = 10, 1 << 16


@with_schema("Fingerprint", "size checksum head_size head_checksum")
@dataclass(frozen=True)
class Fingerprint:
    """Identifies the first `size` uncompressed bytes of a file.

    `checksum` covers both ends of those bytes. `head_checksum` covers their first `head_size`,
    which is up to `_HEAD_LINES` lines, and rejects most other files without decompressing them.
    """

    size: int = 0
    checksum: int = 0
    head_size: int = 0
    head_checksum: int = 0

    @classmethod
    def from_head(cls, head: bytes, size: int, checksum: int) -> Self:
        lines = head.split(b"\n", _HEAD_LINES)
        head_size = len(head) - (len(lines[-1]) if len(lines) > _HEAD_LINES else 0)
        return cls(size, checksum, head_size, zlib.crc32(head[:head_size]))

    @classmethod
    def from_file(cls, file: FileIO, size: int) -> Self:
        head = _read_at(file, 0, min(size, _MAX_HEAD_BYTES))
        return cls.from_head(head, size, compute_checksum(file, size))

    @property
    def is_short(self) -> bool:
        """Whether it covers so few lines that other files with the same header may match."""
        return self.head_size == self.size


EMPTY_FINGERPRINT = Fingerprint()


class FingerprintBuilder:
    """Fingerprints a stream that cannot seek."""

    def __init__(self) -> None:
        self.head, self._tail, self.size = b"", b"", 0

    def add_bytes(self, data: bytes) -> None:
        self.head += data[: _MAX_HEAD_BYTES - len(self.head)]
        self._tail = (self._tail + data[-_END_BYTES:])[-_END_BYTES:]
        self.size += len(data)

    def build_fingerprint(self) -> Fingerprint:
        checksum = zlib.crc32(self.head[:_END_BYTES] + self._tail)
        return Fingerprint.from_head(self.head, self.size, checksum)


@dataclass
class Comparison:
    """`prefixes` are the fingerprints that a file starts with, in ascending order of size.

    `longer` are those whose head it has, but which extend past its readable bytes.
    `has_error` means that decompression failed, as it does while the file is being written.
    """

    prefixes: list[Fingerprint] = field(default_factory=list)
    longer: list[Fingerprint] = field(default_factory=list)
    head_size: int = 0
    has_error: bool = False


def compare_content(file: File, fingerprints: Collection[Fingerprint]) -> Comparison:
    """Decompress `file` once, and only as far as a fingerprint with the same head extends."""
    result, builder = Comparison(), FingerprintBuilder()
    if not fingerprints:
        return result
    try:
        with _open_content(file) as stream:
            head = stream.read(_MAX_HEAD_BYTES)
            result.head_size = len(head)
            result.longer = sorted(
                (x for x in fingerprints if zlib.crc32(head[: x.head_size]) == x.head_checksum),
                key=lambda fingerprint: -fingerprint.size,
            )
            while result.longer:
                expected = result.longer[-1]
                builder.add_bytes(head[builder.size : expected.size])
                while data := stream.read(min(expected.size - builder.size, _MAX_HEAD_BYTES)):
                    builder.add_bytes(data)
                if builder.size < expected.size:
                    break
                result.longer.pop()
                if builder.build_fingerprint().checksum == expected.checksum:
                    result.prefixes.append(expected)
    except InputError, PermissionError:
        result.has_error = True
    return result


def count_copied_bytes(copy: File, original: File) -> int | None:
    """The readable size of `copy` if its content is a prefix of `original`'s, and else None."""
    size = 0
    with suppress(InputError, PermissionError), _open_content(original) as expected:
        for data in _read_until_error(copy):
            if data != expected.read(len(data)):
                return None
            size += len(data)
        return size
    return None


def _read_until_error(file: File) -> Iterator[bytes]:
    """A compressed file is unreadable past the point that its writer has reached."""
    with suppress(InputError, PermissionError), _open_content(file) as stream:
        while data := stream.read(_MAX_HEAD_BYTES):
            yield data


def _open_content(file: File) -> Stream | BufferedReader:
    """A reader of the uncompressed bytes. Unlike `Stream`, it lets a plain file grow."""
    return Stream(file, PLAIN) if get_compression(file.source) else Path(file.path).open("rb")


def compute_checksum(file: FileIO, size: int) -> int:
    """The CRC-32 of both ends of the first `size` bytes."""
    length = min(size, _END_BYTES)
    return zlib.crc32(_read_at(file, 0, length) + _read_at(file, size - length, length))


def compute_file_checksum(file: File, size: int) -> int:
    with Path(file.path).open("rb", buffering=0) as raw:
        return compute_checksum(raw, size)


def _read_at(file: FileIO, offset: int, length: int) -> bytes:
    """Read without changing the file's position."""
    position = file.tell()
    file.seek(offset)
    data = file.read(length)
    file.seek(position)
    return data
