"""JSON Lines files: one object a line."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.json

from distad.config.parsing import ParseOptions
from distad.errors import InputError
from distad.io.json_document import DocumentRange, has_row_labels
from distad.io.json_records import MAX_DEPTH, JsonRecordsChunk, build_table
from distad.io.memory import flatten_structs
from distad.io.storage import File
from distad.io.streams import (
    MAX_LINE_LENGTH,
    TOO_LONG,
    Span,
    Stream,
    find_lines_end,
    format_encoding_error,
    read_head,
    split_text,
)
from distad.kernels.parallel import get_thread_count

_SAMPLE_RECORDS = 200
_LINES_ENDING = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$")


@dataclass(frozen=True)
class JsonRange:
    span: Span

    @property
    def weight(self) -> int:
        return self.span.weight

    def open(self) -> JsonChunk:
        return JsonChunk(self.span)


def split_json(
    file: File, parse_options: ParseOptions, target_bytes: int
) -> Iterator[JsonRange | DocumentRange]:
    with Stream(file, parse_options) as stream:
        head, start = read_head(stream)
        if _is_document(head[start:], file.name):
            yield DocumentRange(file, parse_options)
        else:
            yield from map(
                JsonRange, split_text(stream, head[start:], target_bytes, find_lines_end)
            )


def _is_document(head: bytes, name: str) -> bool:
    """Whether the file is one JSON value. A single object is a row where the ending says so."""
    lines = [line for _, line in islice(_iterate_lines(head), 2)]
    if not lines or lines[0].lstrip().startswith("["):
        return bool(lines)
    first = parse_line(lines[0])
    if _LINES_ENDING.search(name):
        return len(lines) == 1 and has_row_labels(first)
    return first is None or len(lines) == 1


class JsonChunk(JsonRecordsChunk):
    def __init__(self, span: Span) -> None:
        self._span = span
        self.source = source = span.file.source
        data = span.read()
        table = self._read_uniform_table(data)
        if table is None:
            table = build_table(self._parse_objects(data), len(data), source, span.parse_options)
        super().__init__(table, source, span.parse_options)

    def _read_uniform_table(self, data: bytes) -> pa.Table | None:
        """Arrow's fast reading, if the first lines show every key and its type.

        Left to infer types, Arrow would turn text into timestamps and drop their offsets.
        """
        sample = list(islice(self._parse_objects(data), _SAMPLE_RECORDS))
        try:
            exact = pa.schema(pa.array(sample).type)
        except pa.ArrowException, OverflowError, TypeError, UnicodeError:
            return None
        # A column may start with small whole numbers, and go on to fractions.
        widened = pa.schema(
            field.with_type(pa.float64())
            if field.type == pa.int64() and abs(sample[0].get(field.name) or 0) < 2**40
            else field
            for field in exact
        )
        for schema in dict.fromkeys([exact, widened]):
            with suppress(pa.ArrowException):
                table = pyarrow.json.read_json(
                    pa.BufferReader(data),
                    pyarrow.json.ReadOptions(get_thread_count() > 1, MAX_LINE_LENGTH),
                    pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
                )
                table.validate(full=True)
                table = flatten_structs(table)
                if table.num_columns and not any(map(pa.types.is_nested, table.schema.types)):
                    return table
        return None

    def _parse_objects(self, data: bytes) -> Iterator[dict[str, Any]]:
        for row, (_, line) in enumerate(_iterate_lines(data)):
            if len(line) > MAX_LINE_LENGTH:
                raise InputError(f"{self._format_location(row)}: {TOO_LONG}")
            try:
                record = parse_line(line.encode("latin-1").decode())
            except UnicodeError:
                raise InputError(format_encoding_error(self._format_location(row))) from None
            if not isinstance(record, dict):
                raise InputError(
                    f"{self._format_location(row)}: not one whole JSON object. "
                    "JSON Lines has one a line, with no commas between them and no comments"
                )
            yield record

    def _find_line(self, row: int) -> int | None:
        data, first = self._span.read_with_line()
        return next((first + offset for offset, _ in islice(_iterate_lines(data), row, None)), None)


def parse_line(line: str) -> Any:
    """None for bad JSON, and for nesting so deep that Arrow would run out of stack."""
    try:
        record = json.loads(line)
    except ValueError, RecursionError:
        return None
    level = [record] if line.count("{") + line.count("[") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH if level else 0):
        inner = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        level = list(chain.from_iterable(inner))
    return None if level else record


def _iterate_lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Those that are not blank, by number, and undecoded: each byte is a Latin-1 letter."""
    lines = enumerate(io.TextIOWrapper(io.BytesIO(data), "latin-1"))
    return ((offset, line) for offset, line in lines if not line.isspace())
