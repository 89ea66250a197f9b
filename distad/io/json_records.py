"""JSON objects as the rows of a table. The key `b` inside the key `a` is the column `a.b`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from distad.config.parsing import ParseOptions
from distad.errors import require
from distad.io.columns import check_width
from distad.io.memory import ArrowChunk, infer_types

MAX_DEPTH = 100
# Keys that change from record to record make a table far larger than its text.
_MAX_CELLS_PER_BYTE = 16


class JsonRecordsChunk(ArrowChunk):
    """A key that a record lacks is a missing value, even if every record here lacks it."""

    def __init__(self, table: pa.Table, source: str, parse_options: ParseOptions) -> None:
        self.source = source
        check_width(table.num_columns, source)
        super().__init__(*infer_types(table, parse_options), source, parse_options)

    @property
    def requires_columns(self) -> bool:
        return False

    def read(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        absent = pa.chunked_array([pa.nulls(len(self))])
        return [ArrowChunk.read(self, [name])[0] if self.has(name) else absent for name in names]


def build_table(
    records: Iterable[dict[str, Any]], text_bytes: int, source: str, parse_options: ParseOptions
) -> pa.Table:
    """A column whose values are of several types is text. `text_bytes` bounds the table's size."""
    columns: dict[str, dict[int, Any]] = {}
    row_count = 0
    for record in records:
        for name, value in _flatten_record(record):
            columns.setdefault(name, {})[row_count] = value
        row_count += 1
        check_width(len(columns), source)
        require(
            row_count * len(columns) <= _MAX_CELLS_PER_BYTE * text_bytes + (1 << 20),
            f"{source} is not a table: its keys change from line to line",
        )
    require(columns or not row_count, f"{source} has objects with no keys")
    return pa.table(
        {
            name: _build_column(list(map(cells.get, range(row_count))), parse_options.decimal_mark)
            for name, cells in columns.items()
        }
    )


def _build_column(values: list[Any], decimal_mark: str) -> pa.Array:
    value_types = set(map(type, values)) - {type(None)}
    if value_types <= {int, float} or value_types == {bool}:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)

    def encode_value(value: Any) -> bytes | None:
        if isinstance(value, float):
            value = repr(value).replace(".", decimal_mark)
        written = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return None if value is None else written.encode(errors="replace")

    return pa.array(map(encode_value, values), pa.string())


def _flatten_record(
    record: dict[str, Any], prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and depth < MAX_DEPTH:
            yield from _flatten_record(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value
