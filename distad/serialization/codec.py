"""Values as bytes: a JSON header and raw arrays, with no pickle.

Layout: `distad`, a 2-byte version, a 4-byte header length, the header, then each array in the order
of the header. Integers are little-endian.

In the header, scalars and lists are plain JSON. Any other value is an object with one key: "a" for
an array's dtype and shape, "o" for an object array, "t" for a tuple, "d" for a dict's pairs,
"arrow" for an Arrow table, and "@" plus a type name for the fields of a dataclass instance.
"""

import dataclasses
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from distad.serialization.wire_types import WireTypes

VERSION = 2
_MAGIC = b"distad"
_PREFIX = struct.Struct("<6sHI")
# In ascending order of disclosure. A message has the highest kind of the values in it.
KINDS = ("summary", "model", "scores", "rows")


class TypeTable(Protocol):
    """The dataclasses that a message may hold. A persistent one holds no table or function."""

    is_persistent: bool

    def describe_object(self, value: Any) -> tuple[str, list[Any] | dict[str, Any]]:
        """The type name of `value`, and its fields by position or by name."""

    def get_builder(self, type_name: str) -> Callable[[Any], Any]:
        """The function that builds an instance from those fields. Raises for an unknown name."""


class Size(NamedTuple):
    bytes: int
    kind: str
    rows: int


class EncodedMessage:
    """A header and references to arrays, so that `size` copies no array."""

    def __init__(self, value: Any, types: TypeTable | None = None) -> None:
        self._types = types or WireTypes()
        self._buffers: list[np.ndarray] = []
        self._kind = KINDS[0]
        self._row_count = 0
        self._header = json.dumps(self._describe_value(value), separators=(",", ":")).encode()

    @property
    def size(self) -> Size:
        payload = sum(buffer.nbytes for buffer in self._buffers)
        return Size(_PREFIX.size + len(self._header) + payload, self._kind, self._row_count)

    def to_bytes(self) -> bytes:
        prefix = _PREFIX.pack(_MAGIC, VERSION, len(self._header))
        return b"".join([prefix, self._header, *(buffer.tobytes() for buffer in self._buffers)])

    def _describe_value(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return {"o": self._describe_value(value.tolist())}
            self._buffers.append(value)
            return {"a": [value.dtype.str, *value.shape]}
        if isinstance(value, list):
            return [self._describe_value(item) for item in value]
        if isinstance(value, tuple):
            return {"t": [self._describe_value(item) for item in value]}
        if isinstance(value, dict):
            return {"d": [self._describe_value(list(pair)) for pair in value.items()]}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._describe_object(value)
        if isinstance(value, pa.Table) and not self._types.is_persistent:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, value.schema) as writer:
                writer.write_table(value)
            return {"arrow": self._describe_value(np.frombuffer(sink.getvalue(), np.uint8))}
        if is_stateless_function(value) and not self._types.is_persistent:
            return {"function": value.__qualname__}  # It is measured, and never decoded.
        action = "be written to a file" if self._types.is_persistent else "cross between sites"
        raise TypeError(f"a {type(value).__name__} cannot {action}")

    def _describe_object(self, value: Any) -> Any:
        kind = getattr(value, "payload_kind", KINDS[0])
        self._kind = max(self._kind, kind, key=KINDS.index)
        if kind == "rows":
            self._row_count += len(value)
        type_name, fields = self._types.describe_object(value)
        if isinstance(fields, list):
            return {f"@{type_name}": self._describe_value(fields)}
        return {f"@{type_name}": {name: self._describe_value(fields[name]) for name in fields}}


def is_stateless_function(function: Any) -> bool:
    """Whether `function` has no closure or bound instance, whose data the ledger would miss."""
    if isinstance(getattr(function, "__self__", None), type):
        function = function.__func__
    code = getattr(function, "__code__", None)
    is_method = hasattr(function, "__self__")
    return code is not None and not is_method and set(code.co_freevars) <= {"__class__"}


def decode(
    message: bytes,
    types: TypeTable | None = None,
    migrate_header: Callable[[Any], Any] | None = None,
) -> Any:
    """The value in `message`, which may hold only `types`: by default, distad's own dataclasses.

    `migrate_header` converts the header of a message of an earlier version.
    """
    types = types or WireTypes()
    magic, version, header_length = _PREFIX.unpack_from(message)
    if magic != _MAGIC or not (version < VERSION if migrate_header else version == VERSION):
        raise ValueError("the message comes from another version of distad")
    position = _PREFIX.size + header_length

    def read_array(dtype_name: str, *shape: int) -> np.ndarray:
        nonlocal position
        dtype = np.dtype(dtype_name)
        if dtype.hasobject or dtype.str != dtype_name or min(shape, default=0) < 0:
            raise ValueError("the message has an invalid dtype or shape")
        array = np.ndarray(shape, dtype, message, position)
        position += array.nbytes
        return array.copy()  # Kernels need aligned memory.

    def build_value(node: Any) -> Any:
        if isinstance(node, list):
            return [build_value(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        match tag:
            case "a":
                return read_array(*content)
            case "o":
                return np.array(build_value(content), dtype=object)
            case "t":
                return tuple(map(build_value, content))
            case "d":
                return dict(map(build_value, content))
            case "arrow" if not types.is_persistent:
                return pa.ipc.open_stream(pa.py_buffer(build_value(content))).read_all()
            case _ if tag.startswith("@"):
                build_object = types.get_builder(tag[1:])
                if isinstance(content, list):
                    return build_object(build_value(content))
                return build_object({name: build_value(content[name]) for name in content})
        raise ValueError("the message holds something other than data")

    header = json.loads(message[_PREFIX.size : position])
    value = build_value(migrate_header(header) if migrate_header else header)
    if position != len(message):
        raise ValueError("the message is longer than its header declares")
    return value
