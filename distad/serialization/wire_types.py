"""The types that a message between sites may hold. A message names each one by a short hash."""

import base64
import dataclasses
import hashlib
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from distad.serialization.discovery import find_dataclasses, is_code, is_distad_module

_OWN_TYPES: dict[str, type] = {}


class WireTypes:
    """distad's loaded dataclasses, and those that the code from `list_roots` refers to.

    `list_roots` returns functions and classes. It is called only if a type is not distad's own.
    """

    is_persistent = False

    def __init__(self, list_roots: Callable[[], Iterable[Any]] = tuple) -> None:
        self._list_roots = list_roots
        self._user_types: dict[str, type] = {}

    def describe_object(self, value: Any) -> tuple[str, list[Any] | dict[str, Any]]:
        type_id, field_names = _describe_type(type(value))  # type: ignore[arg-type]
        state = value.__getstate__() or {}
        return type_id, list(state.values()) if tuple(state) == field_names else state

    def get_builder(self, type_name: str) -> Callable[[Any], Any]:
        if type_name not in _OWN_TYPES and type_name not in self._user_types:
            self._discover_types()
        cls = _OWN_TYPES.get(type_name) or self._user_types.get(type_name)
        if cls is None:
            raise ValueError(
                "the message holds a dataclass that the detector's code neither defines nor "
                "imports, or whose fields differ between the site and the coordinator"
            )
        return partial(_build_object, cls)

    def _discover_types(self) -> None:
        roots = [root for root in self._list_roots() if not is_distad_module(str(root.__module__))]
        self._user_types = {_describe_type(cls)[0]: cls for cls in find_dataclasses(roots)}
        for name, module in list(sys.modules.items()):
            if is_distad_module(name):
                for cls in filter(is_code, list(vars(module).values())):
                    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
                        _OWN_TYPES[_describe_type(cls)[0]] = cls


@lru_cache(maxsize=1024)
def _describe_type(cls: type) -> tuple[str, tuple[str, ...]]:
    """The id and field names. The id covers those names, since fields are sent by position."""
    field_names = tuple(field.name for field in dataclasses.fields(cls))
    # A spawned worker process imports the main module as `__mp_main__`.
    module = cls.__module__.replace("__mp_main__", "__main__")
    digest = hashlib.sha256(" ".join([module, cls.__name__, *field_names]).encode()).digest()
    return base64.b64encode(digest)[:6].decode(), field_names


def _build_object(cls: type, fields: list[Any] | dict[str, Any]) -> Any:
    value: Any = object.__new__(cls)
    is_positional = isinstance(fields, list)
    vars(value).update(
        zip(_describe_type(cls)[1], fields, strict=True) if is_positional else fields
    )
    return value
