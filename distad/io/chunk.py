"""Chunks: bounded runs of rows from one file or one table in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Floats, Ints
from distad.config.number_format import PLAIN_NUMBERS, NumberFormat
from distad.config.parsing import PLAIN, ParseOptions
from distad.errors import AmbiguousInput, InputError, require
from distad.io import number_text, text
from distad.io.column_formats import (
    NO_EVIDENCE,
    ChunkEvidence,
    ColumnFormat,
    Evidence,
    may_hold_numeric_dates,
)
from distad.io.columns import Column, index_by_key, match_key
from distad.io.time_parts import assemble_timestamps, join_date_and_time
from distad.kernels.parallel import map_parallel, split_range

# Columns are decoded a few at a time, so that a load peaks little above its result.
_CELLS_AT_ONCE = 1 << 19
# Fewer cells of text than this may be a units row or a note, in a chunk of their own.
_MIN_CATEGORY_ROWS = 5
HEAD_ROWS = 1 << 10
_DEFAULT_FORMAT = ColumnFormat()
_OPAQUE_TYPES = (
    *(pa.types.is_nested, pa.types.is_interval, pa.types.is_binary, pa.types.is_large_binary),
    *(pa.types.is_binary_view, pa.types.is_fixed_size_binary),
)
_ELSEWHERE = "; leave out that column (--ignore), or the files that differ (NAME=GLOB)"


class Chunk(ABC):
    """An open chunk, which knows its length and columns.

    `notes` say what its reader skipped or assumed. `skipped_rows` has, for each record of the
    source that counts in its row numbers but is not a row here, the index of the row that follows.
    `formats` are those of its columns, by `match_key`, where `parse_options` does not suffice.
    """

    source: str | None = None
    parse_options: ParseOptions = PLAIN
    notes: tuple[str, ...] = ()
    skipped_rows: Ints | None = None
    formats: Mapping[str, ColumnFormat] = frozendict()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def columns(self) -> tuple[Column, ...]: ...

    @abstractmethod
    def _read(self, positions: Sequence[int]) -> list[pa.ChunkedArray]: ...

    def open(self) -> Chunk:
        return self

    def _names(self) -> Sequence[str]:
        return [column.name for column in self.columns()]

    def _find_line(self, row: int) -> int | None:
        return None

    def _get_text_hint(self, row: int) -> str:
        return ""

    def _format_location(self, row: int) -> str:
        line = self._find_line(row)
        return f"{self.source}, line {line}" if line else self._label

    @property
    def _label(self) -> str:
        return self.source or "the table"

    @cached_property
    def _positions(self) -> dict[str, int]:
        return index_by_key(self._names(), self._label)

    def has(self, name: str) -> bool:
        return match_key(name) in self._positions

    @property
    def requires_columns(self) -> bool:
        """False if reading a column that is not here gives empty cells, and no error."""
        return True

    def _locate_columns(self, names: Sequence[str]) -> list[int]:
        for name in names:
            require(self.has(name), f"{self._label} has no column {name!r}{_ELSEWHERE}")
        return [self._positions[match_key(name)] for name in names]

    def read(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        return self._read(self._locate_columns(names))

    def list_integer_columns(self) -> list[Column]:
        """The columns of integers, and those of text that may spell integers."""
        return []

    def read_heads(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        """The first `HEAD_ROWS` cells of each column."""
        return [column[:HEAD_ROWS] for column in self.read(names)]

    def read_dictionary(self, name: str) -> pa.ChunkedArray:
        """A column, which is dictionary-encoded if that is faster to read."""
        return self.read([name])[0]

    def with_formats(self, formats: Mapping[str, ColumnFormat]) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), formats=formats)
        return copy

    def get_format(self, name: str) -> ColumnFormat:
        return (
            self.formats.get(match_key(name), _DEFAULT_FORMAT) if self.formats else _DEFAULT_FORMAT
        )

    def get_number_format(self, name: str) -> NumberFormat:
        inferred = self.get_format(name).numbers
        return self.parse_options.number_format if inferred == PLAIN_NUMBERS else inferred

    def collect_evidence(self) -> ChunkEvidence:
        evidence = {}
        for column, cells in self._read_evidence_columns():
            key = match_key(column.name)
            if cells.type in (pa.int64(), pa.uint64()):
                if (found := Evidence.from_integers(cells)) != NO_EVIDENCE:
                    evidence[key] = found
            elif text.is_text(cells.type) and column.numeric:
                evidence[key] = Evidence.from_number_text(cells)
            elif text.is_text(cells.type) and may_hold_numeric_dates(cells):
                evidence[key] = Evidence.from_date_text(cells)
        return ChunkEvidence(evidence)

    def _read_evidence_columns(self) -> Iterator[tuple[Column, pa.ChunkedArray]]:
        """At least the columns whose format may depend on other chunks."""
        return iter(())

    def read_time_column(self, name: str) -> tuple[pa.ChunkedArray, str, str | None]:
        """The arguments of `parse_times`. The user's date order overrides the inferred one.

        `name` may be several names with commas between them.
        """
        names = [name] if self.has(name) else name.split(",")
        column, *parts = self.read(names)
        column = self.apply_number_format(column, names[0])
        if parts and self.columns()[self._locate_columns(names)[0]].numeric:
            column = assemble_timestamps(self.read_matrix(names), names)
        elif parts:
            column = join_date_and_time(column, parts)
        return column, name, self.parse_options.date_order or self.get_format(names[0]).date_order

    def apply_number_format(self, column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        """Numbers in place of text that has an inferred number format, if every cell fits it."""
        number_format = self.get_format(name).numbers
        if number_format == PLAIN_NUMBERS or not text.is_text(column.type):
            return column
        numbers = number_text.parse_numbers(column, number_format)
        return column if numbers is None else numbers

    def read_matrix(self, names: Sequence[str]) -> Floats:
        """The named columns as a (rows, columns) matrix, with NaN in empty cells."""
        matrix = np.empty((len(self), len(names)), order="F")

        def fill(span: slice) -> None:
            lines = matrix.T[span]
            for line, name, column in zip(lines, names[span], self.read(names[span]), strict=True):
                pieces = self._as_floats(column, name).chunks
                np.concatenate([piece.to_numpy(zero_copy_only=False) for piece in pieces], out=line)

        if len(self):
            map_parallel(fill, split_range(len(names), _CELLS_AT_ONCE // len(self)))
        return matrix

    def cells(self, rows: Ints, names: Sequence[str]) -> pa.Table:
        """Raw values of some rows. A column that is not here is empty."""
        columns = dict.fromkeys(names, pa.nulls(len(rows)))
        present = list(filter(self.has, names))
        for span in split_range(len(present), _CELLS_AT_ONCE // len(self)):
            for name, column in zip(present[span], self.read(present[span]), strict=True):
                # Undecoded, a dictionary would carry other rows' values along.
                columns[name] = self.apply_number_format(
                    text.decode_column(column.take(rows)), name
                )
        return pa.table(columns)

    def _as_floats(self, column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        column, offset = text.decode_column(column), self.get_format(name).offset
        if text.is_text(column.type):
            column = self._parse_numbers(column, name)
        elif self.get_number_format(name).symbol == "%":
            require(
                column.null_count == len(column),
                f"{self._label}: column {name!r} has a percent sign on only some of its numbers",
            )
        try:
            if offset and pa.types.is_integer(column.type):
                return _subtract_exactly(column, offset)
            floats = pc.cast(column, pa.float64(), safe=False)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            pass  # Arrow's message quotes the cell, so ours is raised outside this block.
        else:
            return pc.subtract(floats, float(offset)) if offset else floats
        raise InputError(f"{self._label}: column {name!r} holds {column.type}, not numbers")

    def _parse_numbers(self, column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        if mark := self.get_format(name).ambiguous_mark:
            raise AmbiguousInput(
                f"{self._label}: column {name!r} has numbers like 1{mark}234, and no cell shows "
                f"what the mark means; say so with --thousands {mark} or --decimal {mark}"
            )
        number_format = self.get_number_format(name)
        if (numbers := number_text.parse_numbers(column, number_format)) is not None:
            return numbers
        cells = number_text.nullify_missing(column)
        row, marks = number_text.find_non_number(cells, number_format)
        require(
            marks or len(cells) < _MIN_CATEGORY_ROWS or number_text.has_numbers(cells),
            f"{self._label}: column {name!r} holds text, not numbers; "
            "only auto, histogram, entropy and chi-square take categories",
        )
        advice = self._get_text_hint(row)
        cause = marks or f"text among its numbers. {advice}Correct the cell"
        raise InputError(
            f"{self._format_location(row)}: column {name!r} has {cause} "
            "(or leave the column out with --ignore)"
        )


def _subtract_exactly(integers: pa.ChunkedArray, offset: int) -> pa.ChunkedArray:
    """The difference as floats. Decimals hold it where 64-bit integers would overflow."""
    wide_type = pa.decimal128(20)
    return pc.subtract(integers.cast(wide_type), pa.scalar(offset, wide_type)).cast(pa.float64())


def describe_column(name: str, data_type: pa.DataType, numeric: bool, is_index: bool) -> Column:
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    is_opaque = isinstance(data_type, pa.BaseExtensionType) or any(
        has_type(data_type) for has_type in _OPAQUE_TYPES
    )
    return Column(name.strip(), numeric, data_type == pa.bool_(), is_index, is_opaque)


def may_hold_integers(column: Column, data_type: pa.DataType) -> bool:
    return column.numeric and not (
        pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)
    )


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
