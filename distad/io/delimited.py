"""CSV and TSV files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distad.config.parsing import ParseOptions
from distad.errors import InputError
from distad.io import number_text, text
from distad.io.column_formats import ChunkEvidence
from distad.io.columns import Column
from distad.io.csv_syntax import Syntax
from distad.io.header import Header, read_header
from distad.io.memory import ArrowChunk
from distad.io.storage import File
from distad.io.stray_quotes import find_swallowed_rows
from distad.io.streams import (
    MAX_LINE_LENGTH,
    TOO_LONG,
    Span,
    Stream,
    count_lines,
    find_lines_end,
    format_encoding_error,
    is_utf8,
    read_head,
    split_text,
)
from distad.io.totals import ends_in_totals
from distad.kernels.parallel import get_thread_count, map_parallel

_SAMPLE_BYTES = 1 << 15
_SUMMED_BYTES = 64 << 20


@dataclass(frozen=True)
class CsvRange:
    span: Span
    header: Header
    is_first: bool

    @property
    def weight(self) -> int:
        return self.span.weight

    def open(self) -> CsvChunk:
        return CsvChunk(self)


def split_csv(file: File, parse_options: ParseOptions, target_bytes: int) -> Iterator[CsvRange]:
    with Stream(file, parse_options) as stream:
        head, start = read_head(stream)
        header = read_header(head, start, file.source, parse_options)
        syntax = Syntax(header.separator)

        def whole_records(data: bytes) -> int:
            return syntax.find_records_end(data) if b'"' in data else find_lines_end(data)

        for span in split_text(stream, head[header.end :], target_bytes, whole_records):
            yield CsvRange(span, header, span.start == header.end)


class CsvChunk(ArrowChunk):
    """Blank lines are not rows. Nor are lines of bare separators, but row numbers count those."""

    def __init__(self, part: CsvRange) -> None:
        self._range = part
        self._syntax = Syntax(part.header.separator)
        self.source = source = part.span.file.source
        self.parse_options, data = part.span.parse_options, part.span.read()
        self.notes = part.header.notes if part.is_first else ()
        # Between commas, 1.234 has a decimal point unless other numbers have quoted commas.
        self._is_point_ambiguous = self.parse_options.number_format.decimal is None and (
            part.header.separator != "," or bool(re.search(rb'\d,\d+"', data[:_SAMPLE_BYTES]))
        )
        cells = self._read_cells(data)
        if (is_blank := _find_blank_rows(cells)) is not None:
            blank_rows = np.flatnonzero(is_blank.to_numpy())
            self.skipped_rows = blank_rows - np.arange(len(blank_rows))
            self.notes += ("skipped rows of empty cells",)
            cells = cells.filter(pc.invert(is_blank))
        may_end_in_totals = part.span.is_last and len(cells) > 2 * part.is_first
        if may_end_in_totals and ends_in_totals(
            cells, self.parse_options.number_format, partial(self._read_file_cells, cells)
        ):
            self.notes += ("skipped the last row, which holds totals",)
            cells = cells[:-1]
        parsed = map_parallel(self._infer_column, cells.columns)
        table = pa.table([column for column, _ in parsed], part.header.names)
        super().__init__(table, [numeric for _, numeric in parsed], source, self.parse_options)

    def columns(self) -> tuple[Column, ...]:
        """A separator at the end of each line makes a column with no name and no values."""
        return tuple(
            column
            for column, cells in zip(super().columns(), self._table.columns, strict=True)
            if not (column.name.startswith("Unnamed: ") and cells.null_count == len(cells))
        )

    def _read_evidence_columns(self) -> Iterator[tuple[Column, pa.ChunkedArray]]:
        return zip(super().columns(), self._table.columns, strict=True)

    def collect_evidence(self) -> ChunkEvidence:
        return replace(
            super().collect_evidence(),
            has_decimal_points=pa.float64() in self._table.schema.types,
            separator=self._syntax.separator,
        )

    def _infer_column(self, cells: pa.ChunkedArray) -> tuple[pa.ChunkedArray, bool]:
        """Cells such as 1.234 stay text until the whole file has settled what they mean."""
        if not text.is_text(cells.type):
            return cells, True
        column, is_numeric = number_text.infer_column(cells, self.parse_options.number_format)
        is_unsettled = (
            self._is_point_ambiguous
            and column.type == pa.float64()
            and number_text.may_have_thousands_points(cells)
        )
        return pc.utf8_trim_whitespace(cells) if is_unsettled else column, is_numeric

    def _read_cells(self, data: bytes) -> pa.Table:
        if not data or data.isspace():
            keys = map(str, range(len(self._range.header.names)))
            return pa.table(dict.fromkeys(keys, pa.array([], pa.string())))
        is_quoted = b'"' in data
        if is_quoted:
            data = self._syntax.strip_padding(data)
        floats = self._find_float_columns(data)
        cells = self._parse_csv(data, floats) if floats else None
        # Once parsed, a line of bare separators cannot be told from a row of missing values.
        if cells is None or _find_blank_rows(cells) is not None:
            cells = self._parse_csv(data, set())
        if cells is None:
            raise InputError(self._diagnose_parse_error())
        if is_quoted:
            self._check_quotes(data, cells)
        return cells

    def _read_file_cells(self, last_cells: pa.Table) -> Iterator[pa.Table]:
        """The cells of the whole file, of which this chunk is the last."""
        if self._range.is_first:
            yield last_cells
            return
        for part in split_csv(self._range.span.file, self.parse_options, _SUMMED_BYTES):
            if (
                cells := self._parse_csv(self._syntax.strip_padding(part.span.read()), set())
            ) is not None:
                yield cells

    def _find_float_columns(self, data: bytes) -> set[int]:
        """The columns that start with floats. Arrow reads those faster as such than as text."""
        if len(data) < 16 * _SAMPLE_BYTES or self.parse_options.decimal_mark != ".":
            return set()
        sample = self._parse_csv(data[: self._syntax.find_records_end(data[:_SAMPLE_BYTES])], set())
        return {
            position
            for position, cells in enumerate([] if sample is None else sample.columns)
            if self._infer_column(cells)[0].type == pa.float64()
        }

    def _parse_csv(self, data: bytes, floats: set[int]) -> pa.Table | None:
        header = self._range.header
        types = {
            str(position): pa.float64() if position in floats else pa.string()
            for position in range(len(header.names))
        }
        blanks = header.separator + ' \t"'
        if not data.isascii() and not is_utf8(data):
            return None  # Arrow would print the line, on failing to hand it to the handler.
        try:
            return pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    column_names=list(types),
                    use_threads=get_thread_count() > 1,
                    block_size=MAX_LINE_LENGTH,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.separator,
                    newlines_in_values=b'"' in data,
                    invalid_row_handler=lambda row: "error" if row.text.strip(blanks) else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=types, null_values=number_text.NULL_VALUES
                ),
            )
        except pa.ArrowInvalid:
            return None  # Arrow's message quotes the line.

    def _check_quotes(self, data: bytes, cells: pa.Table) -> None:
        line_count = (data.count(b"\n") or data.count(b"\r")) + (data[-1] not in b"\r\n")
        if len(cells) == line_count and data.count(b'"') % 2 == 0:
            return
        if self._syntax.find_records_end(data + b"\n") <= len(data):
            raise InputError(self._diagnose_parse_error())
        if lines := find_swallowed_rows(data, cells, self._syntax):
            first_line = self._range.span.read_with_line()[1]
            raise InputError(
                f"{self.source}, line {first_line + lines.start}: a quote closes only on line "
                f"{first_line + lines.stop}, and the lines between look like rows. "
                'Write a cell that is a quote as """"'
            )

    def _diagnose_parse_error(self) -> str:
        data, line = self._range.span.read_with_line()
        if not is_utf8(data):
            return format_encoding_error(str(self.source))
        width = len(self._range.header.names)
        for record in self._syntax.records(data + b"\n", line):
            location = f"{self.source}, line {record.line}"
            if record.end - record.start > MAX_LINE_LENGTH:
                return f"{location}: {TOO_LONG}"
            if len(record.fields) != width:
                return (
                    f"{location}: {len(record.fields)} fields, but the header has {width}. "
                    "Is the line cut off, or a note? Otherwise see --skip-rows for a title, "
                    "--decimal for decimal commas, and --separator"
                )
        end = self._syntax.find_records_end(data + b"\n")
        if end <= len(data):
            return (
                f"{self.source}, line {line + count_lines(data[:end])}: a quote that never closes"
            )
        return f"{self.source} is not a well-formed CSV file"

    def _find_line(self, row: int) -> int | None:
        data, line = self._range.span.read_with_line()
        records = islice(self._syntax.records(data + b"\n", line), row, None)
        return next((record.line for record in records), None)

    def _get_text_hint(self, row: int) -> str:
        if row or not self._range.is_first:
            return ""
        line = self._find_line(0) or 2
        above = sorted(self._range.span.parse_options.list_skipped_lines())
        ranges = f"{above[0]}-{above[-1]},{line}-{line}" if above else f"{line}-{line}"
        return (
            f"If this is a units row, use --skip-rows {ranges}; "
            f"if it is the header, --skip-rows {line - 1}. "
        )


def _find_blank_rows(cells: pa.Table) -> pa.ChunkedArray | None:
    """A mask of the rows that hold nothing, if there are any."""
    if not len(cells):
        return None
    blank = pa.scalar(True)
    for column in sorted(cells.columns, key=lambda column: text.is_text(column.type)):
        if text.is_text(column.type):
            blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(column), ""))
        else:
            blank = pc.and_(blank, column.is_null())
        if not pc.any(blank).as_py():
            return None
    return blank
