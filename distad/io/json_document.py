"""A file that is one JSON value: an array of records, or any layout of `DataFrame.to_json`."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from distad.config.parsing import ParseOptions
from distad.errors import InputError, require
from distad.io.columns import make_array_names
from distad.io.json_records import JsonRecordsChunk, build_table
from distad.io.storage import File
from distad.io.streams import Stream, format_encoding_error

MAX_DOCUMENT_BYTES = 512 << 20
_BYTES_PER_FILE_BYTE = 2
_INDEX_LABEL = re.compile(r"-?\d+(\.\d+)?|\d{4}-\d\d-\d\d.*")
_INDEX_COLUMN = "index"

type Records = list[dict[str, Any]]


@dataclass(frozen=True)
class DocumentRange:
    """The whole file."""

    file: File
    parse_options: ParseOptions

    @property
    def weight(self) -> int:
        return _BYTES_PER_FILE_BYTE * self.file.size

    def open(self) -> JsonRecordsChunk:
        source = self.file.source
        with Stream(self.file, self.parse_options) as stream:
            data = b"".join(stream.read_blocks_until(MAX_DOCUMENT_BYTES + 1))
        require(
            len(data) <= MAX_DOCUMENT_BYTES,
            f"{source} is a JSON document over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB; "
            "write one object a line instead",
        )
        records, layout = find_records(_parse_document(data, source), source)
        table = build_table(records, len(data), source, self.parse_options)
        chunk = JsonRecordsChunk(table, source, self.parse_options)
        chunk.notes = (f"read {layout}",) if layout else ()
        return chunk


def _parse_document(data: bytes, source: str) -> Any:
    try:
        return json.loads(data.decode("utf-8-sig"))
    except UnicodeError:
        message = format_encoding_error(source)
    except json.JSONDecodeError as error:
        message = f"{source}, line {error.lineno}: not valid JSON ({error.msg})"
    except RecursionError, ValueError:
        message = f"{source} is JSON with nesting or numbers past Python's limits"
    raise InputError(message)  # Inside `except`, the document would travel along with the error.


def has_row_labels(document: Any) -> bool:
    """Whether an object is `DataFrame.to_json()` of a frame indexed by numbers or dates."""
    return _is_nested_table(document) and _are_index_labels(next(iter(document.values())))


def find_records(document: Any, source: str) -> tuple[Records, str]:
    """The rows, and a description of their layout if it is not a plain array."""
    match document:
        case list():
            return _read_array(document, source), ""
        case {"columns": list(names), "data": list(rows)} if _are_all(rows, list):
            require(
                all(len(row) == len(names) for row in rows),
                f"{source} has rows in 'data' that do not match its 'columns'",
            )
            records = [dict(zip(map(str, names), row, strict=True)) for row in rows]
            return _add_index(records, document.get("index")), "the rows in 'data'"
        case dict() if _is_nested_table(document):
            return _read_nested(document)
        case dict() if (
            document and _are_all(document.values(), list) and not _find_arrays(document)
        ):
            lengths = set(map(len, document.values()))
            require(len(lengths) == 1, f"{source} has arrays of different lengths")
            records = [
                dict(zip(document, row, strict=True))
                for row in zip(*document.values(), strict=True)
            ]
            return records, "each array as a column"
        case dict() if keys := _find_arrays(document):
            require(
                len(keys) == 1,
                f"{source} has {len(keys)} arrays of objects, any of which could be the table",
            )
            return document[keys[0]], f"the rows in {keys[0]!r}"
        case dict():
            return [document], ""
    raise InputError(f"{source} holds a single JSON value, not a table")


def _read_array(items: list[Any], source: str) -> Records:
    if _are_all(items, dict):
        return items
    rows = items if _are_all(items, list) else [[item] for item in items]
    require(
        len(set(map(len, rows))) == 1 and not any(isinstance(row[0], dict) for row in rows if row),
        f"{source} is not a table: its items are not all objects, or all arrays of one length",
    )
    names = make_array_names(len(rows[0]))
    return [dict(zip(names, row, strict=True)) for row in rows]


def _read_nested(document: dict[str, dict[str, Any]]) -> tuple[Records, str]:
    """The level whose keys look like an index has the rows. Failing that, the longer level has."""
    inner_keys = list(next(iter(document.values())))
    is_by_column = _are_index_labels(inner_keys) or (
        not _are_index_labels(document) and len(inner_keys) >= len(document)
    )
    if not is_by_column:
        return _add_index(list(document.values()), list(document)), "each outer key as a row"
    records = [{name: cells[key] for name, cells in document.items()} for key in inner_keys]
    return _add_index(records, inner_keys), "each outer key as a column"


def _add_index(records: Records, labels: Any) -> Records:
    """With the labels as a column, unless they only number the rows."""
    if not isinstance(labels, list) or len(labels) != len(records):
        return records
    if list(map(str, labels)) == list(map(str, range(len(labels)))):
        return records
    return [{_INDEX_COLUMN: label, **record} for label, record in zip(labels, records, strict=True)]


def _is_nested_table(document: Any) -> bool:
    if not (isinstance(document, dict) and document and _are_all(document.values(), dict)):
        return False
    first = next(iter(document.values()))
    return bool(first) and all(inner.keys() == first.keys() for inner in document.values())


def _find_arrays(document: dict[str, Any]) -> list[str]:
    """The keys whose values are arrays of objects."""
    arrays = ((key, value) for key, value in document.items() if isinstance(value, list))
    return [key for key, items in arrays if items and _are_all(items, dict)]


def _are_index_labels(keys: Iterable[str]) -> bool:
    return all(map(_INDEX_LABEL.fullmatch, keys))


def _are_all(items: Iterable[Any], item_type: type) -> bool:
    return all(isinstance(item, item_type) for item in items)
