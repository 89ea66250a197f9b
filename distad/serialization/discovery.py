"""Finding the dataclasses that loaded code refers to. Nothing is imported."""

import dataclasses
import sys
import sysconfig
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARY_DIRECTORIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def find_dataclasses(roots: Iterable[Any]) -> list[type]:
    """The dataclasses in the modules of `roots`, which are functions, classes or modules.

    Imports are followed into the packages of `roots` and into modules that are not installed.
    """
    pending = list(roots)
    packages = {_get_module_name(root).partition(".")[0] for root in pending}
    found: list[type] = []
    visited: dict[int, Any] = {}

    def is_followed(value: Any) -> bool:
        name = _get_module_name(value)
        if name.partition(".")[0] in packages:
            return True
        path = getattr(sys.modules.get(name), "__file__", None)
        return not (path is None or is_distad_module(name) or path.startswith(_LIBRARY_DIRECTORIES))

    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, type) and dataclasses.is_dataclass(value):
            found.append(value)
        if is_followed(value):
            pending.extend(filter(is_code, _list_references(value)))
    return found


def is_code(value: Any) -> bool:
    # `isinstance` would read `__class__`, which a proxy object may compute.
    return issubclass(type(value), type | FunctionType | MethodType | ModuleType | classmethod)


def is_distad_module(name: str) -> bool:
    return name.partition(".")[0] == "distad"


def _get_module_name(value: Any) -> str:
    return str(getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", ""))


def _list_references(value: Any) -> list[Any]:
    match value:
        case ModuleType():
            return list(vars(value).values())
        case FunctionType():
            return list(value.__globals__.values())
        case type():
            return [sys.modules.get(value.__module__), *value.__bases__, *vars(value).values()]
    return [value.__func__, getattr(value, "__self__", None)]
