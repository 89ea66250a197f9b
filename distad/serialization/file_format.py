"""Files that hold one codec message. Reading one runs no code from it.

Layout: 12 bytes that name the kind of file, a 2-byte format version, the SHA-256 of the rest, then
the message. Integers are little-endian.
"""

import hashlib
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distad.errors import InputError, require
from distad.serialization.codec import EncodedMessage, decode
from distad.serialization.schemas import SchemaError, StoredTypes

_PREFIX = struct.Struct("<12sH32s")
# NumPy raises SyntaxError for a dtype such as ",f8".
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
    *(RecursionError, SyntaxError),
)


@dataclass(frozen=True)
class FileFormat:
    """`noun` names such a file in errors. `migrations` convert the headers of earlier versions."""

    magic: bytes
    version: int
    noun: str
    migrations: Mapping[int, Callable[[Any], Any]]
    max_bytes: float = float("inf")
    permissions: int = 0o666

    def write_value(self, value: Any, target: Path, temporary_name: str) -> None:
        """Write atomically and durably, through a file named `temporary_name` beside `target`."""
        try:
            encoded = EncodedMessage(value, StoredTypes())
        except (SchemaError, TypeError) as error:
            raise InputError(f"the {self.noun} cannot be saved: {error}") from None
        self._check_size(encoded.size.bytes, f"the {self.noun}")
        require(target.parent.is_dir(), f"{target.parent}: no such directory")
        message, temporary = encoded.to_bytes(), target.with_name(temporary_name)
        temporary.unlink(missing_ok=True)
        try:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.permissions)
            with os.fdopen(descriptor, "wb") as file:
                file.write(_PREFIX.pack(self.magic, self.version, hashlib.sha256(message).digest()))
                file.write(message)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        if os.name == "posix":
            directory = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    @contextmanager
    def open_value(self, path: Path) -> Iterator[Any]:
        """The stored value. An error while the caller validates it is reported as damage."""
        require(path.is_file(), f"{path}: no such {self.noun} file")
        with path.open("rb") as file:
            prefix = file.read(_PREFIX.size)
            require(prefix.startswith(self.magic), f"{path} is not a distad {self.noun} file")
            require(len(prefix) == _PREFIX.size, f"{path} is damaged: it is cut short")
            _, version, digest = _PREFIX.unpack(prefix)
            require(
                version <= self.version,
                f"{path} has format version {version}, from a newer distad; upgrade to open it",
            )
            self._check_size(path.stat().st_size - _PREFIX.size, str(path))
            message = file.read()
        is_intact = version > 0 and hashlib.sha256(message).digest() == digest
        require(is_intact, f"{path} is damaged: it is cut short, or has been changed")
        try:
            yield decode(message, StoredTypes(), self.migrations.get(version))
        except SchemaError as error:
            raise InputError(f"{path} cannot be loaded: {error}") from None
        except (*_MALFORMED, struct.error, SyntaxError):  # `np.dtype(",")` raises SyntaxError.
            raise InputError(f"{path} is damaged: its content is not a {self.noun}") from None

    def _check_size(self, byte_count: int, subject: str) -> None:
        require(
            byte_count <= self.max_bytes,
            f"{subject} is over the limit of {self.max_bytes / 2**30:g} GiB for a {self.noun} file",
        )
