"""Reading the files of a watched source as blocks. A scan reads what exists, and never waits."""

import glob
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Self

import numpy as np

from distad.config.parsing import PLAIN, ParseOptions
from distad.errors import InputError, require
from distad.io import storage
from distad.io.columns import abridge
from distad.io.files import ENDINGS, TABLES
from distad.io.parquet import split_parquet
from distad.io.storage import File
from distad.io.streams import Stream
from distad.streaming.cursors import FileCursor, get_signature, migrate_cursors
from distad.streaming.fingerprints import (
    Fingerprint,
    FingerprintBuilder,
    compute_checksum,
    compute_file_checksum,
)
from distad.streaming.line_parser import BLOCK_BYTES, Block, LineParser
from distad.streaming.matching import FileMatcher, Matches, StaleListing
from distad.streaming.rotation import get_compression

# The cursors of this many deleted files are retained, in case the files reappear.
_MAX_CLOSED_CURSORS = 10_000
_MAX_FAILED_LISTINGS = 50
# A file that has a successor is complete after this long without a modification.
_IDLE_SECONDS = 2.0
# On Windows an open handle would stop the writer from renaming or deleting the file.
_KEEPS_FILE_OPEN = os.name != "nt"


@dataclass(frozen=True)
class _FileIdentity:
    """A file as it was when listed, for detecting a rotation before it is read."""

    inode: int
    checksum: int | None
    directory_mtime_ns: int

    @classmethod
    def from_file(cls, file: File) -> Self:
        path, checksum = Path(file.path), None
        with suppress(PermissionError):
            checksum = compute_file_checksum(file, file.size)
        return cls(path.stat().st_ino, checksum, path.parent.stat().st_mtime_ns)

    def is_current(self, file: File, cursor: FileCursor) -> bool:
        current, size = self.from_file(file), Path(file.path).stat().st_size
        if size < file.size or current.inode != cursor.inode:
            return False
        if size > file.size and not cursor.has_rows:
            # A bare header survives `copytruncate`, so only the directory shows the new copy.
            return current == self
        return (current.inode, current.checksum) == (self.inode, self.checksum)


class _OpenFile(LineParser):
    """An open text file, which can be read to its end even after it is renamed or removed."""

    def __init__(self, path: str, cursor: FileCursor, options: ParseOptions) -> None:
        super().__init__(cursor, options, cursor.offset)
        self.file = Path(path).open("rb", buffering=0)  # noqa: SIM115
        if not self._decoder:  # The offset counts UTF-8 bytes, so other encodings cannot seek.
            self._skip_bytes -= self.file.seek(cursor.offset)

    def is_intact(self) -> bool:
        """Whether the file still starts with the bytes that were read from it."""
        return compute_checksum(self.file, self.cursor.size) == self.cursor.checksum

    def read_blocks(self, is_final: bool) -> Iterator[Block]:
        while self.is_intact() and (data := self.file.read(BLOCK_BYTES)):
            if (size := self.file.tell()) > self.cursor.size:
                content = Fingerprint.from_file(self.file, size)
                cursor = replace(self.cursor, size=size, checksum=content.checksum, content=content)
                self.cursor = cursor
            yield from self.parse_bytes(data)
        if is_final and self.is_intact():
            yield from self.parse_bytes(b"", is_final=True)
        yield Block(self.cursor)


class FileReader:
    """Reads the files of a path or pattern, in order of name. With `once`, it ends after a scan."""

    def __init__(
        self,
        pattern: str,
        directory: str | None,
        options: ParseOptions,
        once: bool,
        cursors: dict[str, FileCursor],
    ) -> None:
        require(not storage.is_url(pattern), "watch reads local files and directories, not URLs")
        self._pattern, self._directory = pattern, directory
        self._options, self._once, self.cursors = options, once, migrate_cursors(cursors)
        self._matcher = FileMatcher(Path(directory or Path.cwd()), self._is_idle)
        self._open_file: _OpenFile | None = None
        self._failed_listings = 0
        self.has_ended = False
        try:
            storage.find(pattern, directory, ENDINGS)
        except storage.NoMatch:
            if not cursors and (once or not glob.has_magic(pattern)):
                raise

    def read_blocks(self, partial_lines: bool) -> Iterator[Block]:
        """One scan. With `partial_lines`, the last line of a file needs no terminator."""
        for block in self._scan_files(partial_lines):
            has_content = block.chunk or block.errors or block.failure
            if has_content or block.cursor != self.cursors.get(block.cursor.file_id):
                self.cursors[block.cursor.file_id] = block.cursor
                yield block
        if not _KEEPS_FILE_OPEN:
            self.close()
        self.has_ended = self._once

    def _scan_files(self, partial_lines: bool) -> Iterator[Block]:
        for _ in range(_MAX_FAILED_LISTINGS):
            with suppress(FileNotFoundError):  # A file was renamed or deleted after the listing.
                if (files := self._list_files()) is None:
                    return
                matches = self._matcher.match_files(files, self.cursors)
                unread = [
                    (file, cursor, _FileIdentity.from_file(file))
                    for file, cursor in matches.changed
                    if not cursor.signature
                ]
                yield from self._update_cursors(matches)
                yield from self._read_files(unread, files, partial_lines)
                return
        require(not self._once, f"the files of {self._pattern} keep being renamed or replaced")

    def _list_files(self) -> list[File] | None:
        """None after a transient failure."""
        try:
            files = storage.find(self._pattern, self._directory, ENDINGS)
        except storage.NoMatch:
            files = []
        except InputError:  # A file may be deleted during a listing, but not during every one.
            self._failed_listings += 1
            if self._once or self._failed_listings > _MAX_FAILED_LISTINGS:
                raise
            return None
        self._failed_listings = 0
        closed = [cursor.file_id for cursor in self.cursors.values() if cursor.is_closed]
        if len(closed) > 2 * _MAX_CLOSED_CURSORS:
            for file_id in closed[:-_MAX_CLOSED_CURSORS]:
                del self.cursors[file_id]
        return files

    def _update_cursors(self, matches: Matches) -> Iterator[Block]:
        """Record the files that have moved or disappeared, and report any loss of rows."""
        moved = {x.file_id: x for _, x in matches.changed if x.file_id in self.cursors}
        closed = {cursor.file_id: replace(cursor, is_closed=True) for cursor in matches.missing}
        lost = matches.lost
        if open_file := self._open_file:
            file_id = open_file.cursor.file_id
            cursor = moved.get(file_id) or closed.pop(file_id, open_file.cursor)
            if cursor.inode != open_file.cursor.inode or not open_file.is_intact():
                self.close()
                closed |= {file_id: cursor} if cursor.is_closed else {}
            elif cursor.is_closed:
                open_file.cursor = replace(cursor, signature=None)
                lost = [other for other in lost if other.file_id != file_id]
                yield from open_file.read_blocks(is_final=False)
        if lost:
            yield Block(closed[lost[0].file_id], failure=_describe_loss(lost), is_recoverable=True)
        yield from map(Block, (closed | moved).values())

    def _read_files(
        self,
        unread: list[tuple[File, FileCursor, _FileIdentity]],
        listed: list[File],
        partial_lines: bool,
    ) -> Iterator[Block]:
        """Raises `StaleListing` if a file was rotated after the listing."""
        newest = max(((int(file.version), file.source) for file in listed), default=None)
        for file, cursor, identity in unread:
            if self._open_file and self._open_file.cursor.file_id != cursor.file_id:
                if self._open_file.cursor.is_closed:
                    yield from self._open_file.read_blocks(is_final=True)
                self.close()
            if not identity.is_current(file, cursor):
                raise StaleListing
            is_idle = self._is_idle(file)
            has_successor = bool(cursor.rotated_from) or (int(file.version), file.source) != newest
            is_final = partial_lines or (is_idle and has_successor)
            yield from self._read_file(file, cursor, is_final, is_idle)

    def _is_idle(self, file: File) -> bool:
        return self._once or time.time() - int(file.version) / 1e9 > _IDLE_SECONDS

    def _read_file(
        self, file: File, cursor: FileCursor, is_final: bool, is_idle: bool
    ) -> Iterator[Block]:
        is_parquet = TABLES.get(PurePath(file.source).suffix.lower()) is split_parquet
        is_binary, signature = is_parquet or bool(get_compression(file.source)), get_signature(file)
        try:
            if is_binary:
                checksum = compute_file_checksum(file, file.size)
                cursor = replace(cursor, size=file.size, checksum=checksum)
                read_blocks = _read_parquet if is_parquet else _read_compressed
                blocks = read_blocks(file, cursor, self._options)
            else:
                self._open_file = self._open_file or _OpenFile(file.path, cursor, self._options)
                self._open_file.cursor = cursor
                blocks = self._open_file.read_blocks(is_final)
            for block in blocks:
                cursor = block.cursor
                yield block
        except PermissionError:
            failure = f"{file.source} cannot be read: permission denied"
            yield Block(replace(cursor, signature=signature), failure=failure)
        except InputError as error:
            self.close()
            # A binary file is unreadable until its writer has finished.
            if is_idle or not is_binary:
                cursor, failure = replace(cursor, signature=signature), error.flag_message
                yield Block(cursor, failure=failure, is_recoverable=is_binary and not self._once)
        else:
            if cursor.size >= file.size and not (self._open_file and self._open_file.pending):
                yield Block(replace(cursor, signature=signature))

    def close(self) -> None:
        if self._open_file:
            self._open_file.file.close()
        self._open_file = None


def _describe_loss(cursors: list[FileCursor]) -> str:
    positions = [f"{x.source} after line {max(x.line - 1, x.consumed_line)}" for x in cursors]
    return (
        f"the rest of {abridge(positions)}: the file was deleted, truncated or moved to another "
        "directory, so any rows past that line are lost"
    )


def _read_parquet(file: File, cursor: FileCursor, options: ParseOptions) -> Iterator[Block]:
    """Row numbers, counted from 1, serve as line numbers."""
    line = 1
    for part in split_parquet(file, options, 8 * BLOCK_BYTES):
        lines, line = np.arange(line, line + part.stop - part.start), line + part.stop - part.start
        if line > cursor.line:
            yield Block(replace(cursor, line=int(lines[0])), part.open(), lines)
    yield Block(replace(cursor, line=line))


def _read_compressed(file: File, cursor: FileCursor, options: ParseOptions) -> Iterator[Block]:
    parser, builder = LineParser(cursor, options, cursor.offset), FingerprintBuilder()
    with Stream(file, PLAIN) as stream:
        while data := stream.read(BLOCK_BYTES):
            builder.add_bytes(data)
            if builder.size > cursor.content.size:
                parser.cursor = replace(parser.cursor, content=builder.build_fingerprint())
            yield from parser.parse_bytes(data)
    yield from parser.parse_bytes(b"", is_final=True)
    yield Block(parser.cursor)
