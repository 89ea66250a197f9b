"""Parquet files, cut along their row groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq

from distad.config.parsing import ParseOptions
from distad.errors import InputError
from distad.io import text
from distad.io.chunk import HEAD_ROWS, Chunk, describe_column, is_numeric, may_hold_integers
from distad.io.column_formats import exceeds_float_precision, may_hold_numeric_dates
from distad.io.columns import Column, check_width, match_key
from distad.io.memory import flatten_structs, get_index_names, infer_types
from distad.io.storage import File, translate_errors
from distad.kernels.parallel import split_range

_BATCH_ROWS = 1 << 15


@dataclass(frozen=True)
class ParquetRange:
    """Rows `start:stop` of some consecutive row groups."""

    file: File
    parse_options: ParseOptions
    groups: tuple[int, ...]
    start: int
    stop: int
    weight: int

    def open(self) -> ParquetChunk:
        return ParquetChunk(self)


def split_parquet(
    file: File, parse_options: ParseOptions, target_bytes: int
) -> Iterator[ParquetRange]:
    metadata = _read_metadata(file)
    check_width(metadata.num_columns, file.source)
    row_bytes = 8 * max(1, metadata.num_columns)
    max_rows = max(1, target_bytes // row_bytes)
    first = rows = 0

    def make_range(groups: range, start: int, stop: int) -> ParquetRange:
        return ParquetRange(
            file, parse_options, tuple(groups), start, stop, (stop - start) * row_bytes
        )

    for group in range(metadata.num_row_groups):
        size = metadata.row_group(group).num_rows
        if rows and rows + size > max_rows:
            yield make_range(range(first, group), 0, rows)
            first, rows = group, 0
        rows += size
        # Reading part of a row group decodes all that precedes it, so only large ones are cut.
        if size > 2.5 * max_rows:
            for part in split_range(size, max_rows):
                yield make_range(range(first, group + 1), part.start, part.stop)
            first, rows = group + 1, 0
    if rows or first == 0:
        yield make_range(range(first, metadata.num_row_groups), 0, rows)


def _read_metadata(file: File) -> pq.FileMetaData:
    with file.open() as stream, translate_errors(file.source):
        try:
            return pq.read_metadata(stream)
        except pa.ArrowInvalid:
            raise InputError(f"{file.source} is not a Parquet file, or is cut short") from None


class ParquetChunk(Chunk):
    def __init__(self, rows: ParquetRange) -> None:
        self._range = rows
        self.source = rows.file.source
        self.parse_options = rows.parse_options

    def __len__(self) -> int:
        return self._range.stop - self._range.start

    @cached_property
    def _footer(self) -> pq.FileMetaData:
        return _read_metadata(self._range.file)

    @cached_property
    def _schema(self) -> pa.Schema:
        """With a column for each field of a struct, named as Parquet names it."""
        schema = self._footer.schema.to_arrow_schema()
        if not any(map(pa.types.is_struct, schema.types)):
            return schema
        return flatten_structs(pa.Table.from_batches([], schema)).schema

    def _names(self) -> Sequence[str]:
        return self._schema.names

    def columns(self) -> tuple[Column, ...]:
        index_names, sample = get_index_names(self._schema), self._text_sample
        return tuple(
            describe_column(
                field.name,
                field.type,
                sample[field.name][1] if field.name in sample else is_numeric(field.type),
                field.name in index_names,
            )
            for field in self._schema
        )

    @cached_property
    def _text_sample(self) -> dict[str, tuple[pa.ChunkedArray, bool]]:
        """The first cells of each text column, and whether they are numeric, as in some exports."""
        names = [
            field.name
            for field in self._schema
            if text.is_text(field.type) or field.type == pa.string_view()
        ]
        if not (names and len(self)):
            return {}
        sample, numeric = infer_types(self._decode_head(names), self.parse_options)
        pairs = zip(sample.columns, numeric, strict=True)
        return dict(zip(sample.column_names, pairs, strict=True))

    def list_integer_columns(self) -> list[Column]:
        pairs = zip(self.columns(), self._schema.types, strict=True)
        return [column for column, data_type in pairs if may_hold_integers(column, data_type)]

    def _decode_head(self, names: list[str]) -> pa.Table:
        with self._open_file() as file:
            batches = file.iter_batches(HEAD_ROWS, self._range.groups, names, use_threads=False)
            return pa.table(next(batches))

    def read_heads(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        """Those of the first row group, even if this chunk starts later in it."""
        stored_names = [
            self._schema.field(position).name for position in self._locate_columns(names)
        ]
        table = flatten_structs(self._decode_head(stored_names))
        return [table[name] for name in stored_names]

    def read_dictionary(self, name: str) -> pa.ChunkedArray:
        field = self._schema.field(self._locate_columns([name])[0])
        if not text.is_text(field.type) or match_key(name) in self.formats:
            return super().read_dictionary(name)
        return flatten_structs(self._decode_columns([field.name], as_dictionary=True))[field.name]

    def _read_evidence_columns(self) -> Iterator[tuple[Column, pa.ChunkedArray]]:
        large_integers = self._find_large_integer_columns()
        for position, (column, name) in enumerate(
            zip(self.columns(), self._schema.names, strict=True)
        ):
            cells, is_numeric_text = self._text_sample.get(name, (None, False))
            if (
                name in large_integers
                or is_numeric_text
                or (cells and may_hold_numeric_dates(cells))
            ):
                yield column, self._read([position])[0]

    def _find_large_integer_columns(self) -> set[str]:
        """The 64-bit integer columns, less those whose statistics show that they fit floats."""
        names = {field.name for field in self._schema if field.type in (pa.int64(), pa.uint64())}
        schema, found = self._footer.schema, set()
        for index in range(len(schema) if names else 0):
            if (name := schema.column(index).path) in names:
                groups = map(self._footer.row_group, self._range.groups)
                if any(
                    not (statistics and statistics.has_min_max)
                    or exceeds_float_precision([statistics.min, statistics.max])
                    for statistics in (group.column(index).statistics for group in groups)
                ):
                    found.add(name)
        return found

    @contextmanager
    def _open_file(self, dictionary_names: list[str] | None = None) -> Iterator[pq.ParquetFile]:
        file = self._range.file
        with file.open() as stream, translate_errors(file.source):
            yield pq.ParquetFile(
                stream, metadata=self._footer, read_dictionary=dictionary_names, buffer_size=1 << 20
            )

    def _read(self, positions: Sequence[int]) -> list[pa.ChunkedArray]:
        names = [self._schema.field(position).name for position in positions]
        table = flatten_structs(self._decode_columns(names))
        return [text.remove_views(table[name]) for name in names]

    def _decode_columns(self, names: list[str], as_dictionary: bool = False) -> pa.Table:
        part = self._range
        with self._open_file(names if as_dictionary else None) as file:
            if len(self) == sum(self._footer.row_group(group).num_rows for group in part.groups):
                return file.read_row_groups(part.groups, names, use_threads=False)
            batches, seen = [], 0
            for batch in file.iter_batches(_BATCH_ROWS, part.groups, names, use_threads=False):
                if seen + len(batch) > part.start:
                    batches.append(batch[max(0, part.start - seen) : part.stop - seen])
                seen += len(batch)
                if seen >= part.stop:
                    break
            return pa.Table.from_batches(batches)
