"""The read position and identity of a watched file, as a checkpoint stores them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from distad.io.storage import File
from distad.serialization.schemas import with_schema
from distad.streaming.fingerprints import EMPTY_FINGERPRINT, Fingerprint, compute_file_checksum
from distad.streaming.rotation import get_compression, strip_compression

JSON_SEPARATOR = "{"


@with_schema(
    "Mark",
    "source origin=file_id inode checksum size stamp=signature separator names=column_names "
    "offset line done=consumed_line rows=row_count content rotated_from live_mtime_ns is_closed",
)
@dataclass(frozen=True)
class FileCursor:
    """A position in one file: `line` starts at byte `offset` of its UTF-8 text.

    The lines up to `consumed_line` have been scored or reported, and `row_count` of them were rows.
    `checksum` covers the `size` raw bytes that were read, and `signature` is set once that is the
    whole file. `separator` is `JSON_SEPARATOR` for JSON Lines, and empty for Parquet or if unknown.

    `content` identifies the uncompressed bytes that were read. `rotated_from` is the name that
    the file had before a rotation, and `live_mtime_ns` its last mtime under that name, or under
    `source` if it has not been rotated. `is_closed` means that the file no longer exists.
    """

    source: str
    file_id: str
    inode: int = 0
    checksum: int = 0
    size: int = 0
    signature: tuple[int, str] | None = None
    separator: str = ""
    column_names: tuple[str, ...] = ()
    offset: int = 0
    line: int = 1
    consumed_line: int = 0
    row_count: int = 0
    content: Fingerprint = EMPTY_FINGERPRINT
    rotated_from: str = ""
    live_mtime_ns: int = 0
    is_closed: bool = False

    @property
    def has_rows(self) -> bool:
        """Whether more than a header was read."""
        return self.line > 2 or self.row_count > 0 or not self.content.is_short

    @property
    def base_name(self) -> str:
        """The file's name before any rotation or compression."""
        return self.rotated_from or strip_compression(self.source)

    def is_same_file(self, file: File) -> bool:
        """Whether `file`, which has the name `source`, is certainly the one that was read."""
        if self.signature == get_signature(file):
            return True
        is_unchanged = (file.size, int(file.version)) == (self.size, self.live_mtime_ns)
        is_identifiable = self.has_rows or is_unchanged
        return is_identifiable and get_inode(file) == self.inode and self.is_prefix_of(file)

    def is_prefix_of(self, file: File) -> bool:
        """Whether the raw bytes of `file` start with those that were read."""
        if get_compression(file.source) == get_compression(self.source):
            with suppress(PermissionError):
                return compute_file_checksum(file, self.size) == self.checksum
        return False


def get_signature(file: File) -> tuple[int, str]:
    """The size and the mtime."""
    return file.size, file.version


def get_inode(file: File) -> int:
    return Path(file.path).stat().st_ino


def migrate_cursors(cursors: dict[str, FileCursor]) -> dict[str, FileCursor]:
    """Derive the fields that the cursors of a format 1 checkpoint lack."""
    migrated, latest = dict(cursors), {cursor.source: cursor for cursor in cursors.values()}
    for file_id, cursor in cursors.items():
        if cursor.content is None:
            is_text = cursor.separator and not get_compression(cursor.source)
            migrated[file_id] = replace(
                cursor,
                content=Fingerprint(cursor.size, cursor.checksum) if is_text else EMPTY_FINGERPRINT,
                live_mtime_ns=int(cursor.signature[1]) if cursor.signature else 0,
                is_closed=latest[cursor.source] is not cursor,
            )
    return migrated
