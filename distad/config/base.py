"""How an option is declared, and how a group of options is built from a function's arguments."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

# One name, a list of names, or a string with commas between them.
type Names = str | Sequence[Any]
type ColumnName = str | int
type FilePath = str | os.PathLike[str]


def option(description: str, metavar: str | None = None, default: Any = None) -> Any:
    """A dataclass field that is also a flag. Other fields are for Python only."""
    return field(default=default, metadata={"help": description, "metavar": metavar})


@dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """From those `arguments` that are fields of this class. None leaves a field's default."""
        values = {each.name: arguments.get(each.name) for each in fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})
