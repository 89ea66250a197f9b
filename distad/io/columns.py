"""Column names: how they match, and which columns are features."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from distad.errors import InputError, require
from distad.serialization.schemas import with_schema

MAX_COLUMNS = 100_000
# Each group is named after the role that it suggests.
_BOOKKEEPING = re.compile(
    r"(?P<identifier>index|idx|row|row[ _]?(no|num|number)|unnamed: 0|__index_level_\d+__"
    r"|(.*[ _.-])?(id|uuid)|id[ _.-].*)"
    r"|(?P<time>time|ts|date|date[ _]?time|epoch|unix[ _]?time|(.*[ _.-])?timestamp)"
    r"|(?P<label>labels|target|class|(is[ _]?)?(anomaly|outlier|change[ _]?point)|(.*[ _.-])?label)"
)
_CAMEL_CASE_ID = re.compile(r".*[a-z](Id|ID)")


def match_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def check_width(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{where} has over {MAX_COLUMNS:,} columns, which is the limit")


@with_schema("Column", "name numeric is_boolean is_metadata is_opaque")
@dataclass(frozen=True)
class Column:
    """`is_metadata` marks a partition key or a saved index, which is a feature only if named.

    `is_opaque` marks lists, binary data and other values that have no text.
    """

    name: str
    numeric: bool
    is_boolean: bool = False
    is_metadata: bool = False
    is_opaque: bool = False


@dataclass(frozen=True)
class FeatureTypes:
    """The indices of the features that are categories and dates. The others are numbers.

    `is_respelled` is false for a format 1 model, which hashed each category as it was written.
    """

    categorical: tuple[int, ...] = ()
    dates: tuple[int, ...] = ()
    is_respelled: bool = True


ALL_NUMBERS = FeatureTypes()


def index_by_key(names: Iterable[str], where: str) -> dict[str, int]:
    """Each name's position, under the key by which it matches."""
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        first = positions.setdefault(match_key(name), position)
        require(first == position, f"{where} has two columns named {name.strip()!r}")
    return positions


def union_columns(groups: Iterable[Sequence[Column]]) -> tuple[Column, ...]:
    """Every column once, numeric if it is so anywhere: text elsewhere is then an error."""
    merged: dict[str, Column] = {}
    for columns in groups:
        for column in columns:
            first = merged.setdefault(match_key(column.name), column)
            if column != first:
                merged[match_key(column.name)] = Column(
                    first.name,
                    first.numeric or column.numeric,
                    first.is_boolean or column.is_boolean,
                    first.is_metadata or column.is_metadata,
                    first.is_opaque or column.is_opaque,
                )
    return tuple(merged.values())


def find_mixed_keys(merged: Sequence[Column], groups: Iterable[Sequence[Column]]) -> set[str]:
    """The columns that are numeric in `merged`, the union of `groups`, but not in every group."""
    texts = {match_key(c.name) for columns in groups for c in columns if not c.numeric}
    return texts and texts & {match_key(column.name) for column in merged if column.numeric}


def resolve(requested: Iterable[object], columns: Sequence[Column], option: str) -> tuple[str, ...]:
    """The data's own spelling of the names that a user gave for `option`."""
    spelling = {match_key(column.name): column.name for column in columns}
    names = []
    for name in map(str, requested):
        if match_key(name) not in spelling:
            known = abridge(list(spelling.values()))
            raise InputError(f"{option}: there is no column {name!r}; the columns are {known}")
        names.append(spelling[match_key(name)])
    return tuple(dict.fromkeys(names))


def infer_role(name: str) -> str | None:
    """The role that a name suggests: "identifier", "time" or "label"."""
    if match := _BOOKKEEPING.fullmatch(match_key(name)):
        return match.lastgroup
    return "identifier" if _CAMEL_CASE_ID.fullmatch(name) else None


def list_default_features(
    columns: Sequence[Column], with_categories: bool = False
) -> tuple[str, ...]:
    return tuple(
        column.name
        for column in columns
        if (column.numeric or with_categories)
        and not column.is_metadata
        and not infer_role(column.name)
    )


def make_array_names(width: int) -> tuple[str, ...]:
    return tuple(f"x{index}" for index in range(width))


def abridge(names: Sequence[str], max_count: int = 12) -> str:
    rest = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return (", ".join(names[:max_count]) or "none") + rest
