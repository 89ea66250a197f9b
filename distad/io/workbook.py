"""Excel and OpenDocument workbooks. A sheet is written as CSV text, and then read as that."""

import csv
import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

lazy import python_calamine

from distad.config.parsing import ParseOptions
from distad.errors import InputError, require
from distad.io.columns import abridge, match_key
from distad.io.delimited import CsvChunk, CsvRange
from distad.io.header import read_header
from distad.io.row_roles import has_values
from distad.io.storage import File, translate_errors
from distad.io.streams import MAX_LINE_LENGTH, HeldSpan

MAX_UNPACKED_BYTES = 2 << 30
MAX_SHEET_CELLS = 100_000_000  # python-calamine enforces this.
_BYTES_PER_PACKED_BYTE = 16
_SAMPLE_ROWS = 100
_MIN_TABLE_ROWS = 3
# Line breaks within cells become spaces, so that a line number is the sheet's row number.
_LINE_BREAKS = str.maketrans("\r\n", "  ")


@dataclass(frozen=True)
class WorkbookRange:
    """One whole sheet."""

    file: File
    parse_options: ParseOptions

    @property
    def weight(self) -> int:
        return _BYTES_PER_PACKED_BYTE * self.file.size

    def open(self) -> CsvChunk:
        source, parse_options = self.file.source, replace(self.parse_options, separator=",")
        with self.file.open() as stream, translate_errors(source):
            packed = io.BytesIO(stream.read())
            _check_size(packed, source)
            with python_calamine.CalamineWorkbook.from_filelike(packed) as workbook:
                sheet = _choose_sheet(workbook, parse_options.sheet, source)
                is_chosen = parse_options.sheet is None and len(workbook.sheet_names) > 1
                data = _write_csv(sheet, parse_options.decimal_mark)
        header = read_header(data[:MAX_LINE_LENGTH], 0, source, parse_options)
        if is_chosen:
            header = replace(header, notes=(f"read the sheet {sheet.name!r}", *header.notes))
        line = 1 + data.count(b"\n", 0, header.end)
        span = HeldSpan(self.file, parse_options, 0, len(data), True, data[header.end :], line)
        return CsvChunk(CsvRange(span, header, is_first=True))


def split_workbook(
    file: File, parse_options: ParseOptions, target_bytes: int
) -> Iterator[WorkbookRange]:
    yield WorkbookRange(file, parse_options)


def _check_size(packed: io.BytesIO, source: str) -> None:
    if zipfile.is_zipfile(packed):
        size = sum(member.file_size for member in zipfile.ZipFile(packed).infolist())
        require(
            size <= MAX_UNPACKED_BYTES,
            f"{source} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, which is the limit",
        )
    packed.seek(0)


def _choose_sheet(workbook: Any, name: str | None, source: str) -> Any:
    """The named sheet, or else the only visible one that holds a table."""

    def load_sheet(name: str) -> Any:
        try:
            return workbook.get_sheet_by_name(name, load_merged_cells=False)
        except python_calamine.CalamineError:
            pass  # Its message may quote a cell.
        raise InputError(
            f"{source}: the sheet {name!r} is damaged, or spans over {MAX_SHEET_CELLS:,} cells"
        )

    if name is not None:
        for candidate in workbook.sheet_names:
            if match_key(candidate) == match_key(name):
                return load_sheet(candidate)
        raise InputError(f"{source} has no sheet {name!r}, only {abridge(workbook.sheet_names)}")
    sheets = [
        load_sheet(metadata.name)
        for metadata in workbook.sheets_metadata
        if metadata.visible == python_calamine.SheetVisibleEnum.Visible
        and metadata.typ == python_calamine.SheetTypeEnum.WorkSheet
    ]
    require(sheets, f"{source} has no visible sheet; name one with --sheet")
    filled = [sheet for sheet in sheets if sheet.height] or sheets[:1]
    tables = list(filter(_has_table, filled)) or filled
    require(
        len(tables) == 1,
        f"{source} has several sheets of data ({abridge([sheet.name for sheet in tables])}); "
        "name one with --sheet",
    )
    return tables[0]


def _has_table(sheet: Any) -> bool:
    """A sheet of notes has few rows with a number or a date."""
    rows = islice(sheet.iter_rows(), _SAMPLE_ROWS) if sheet.height else ()
    return sum(has_values([str(cell).strip() for cell in row]) for row in rows) >= _MIN_TABLE_ROWS


def _write_csv(sheet: Any, decimal_mark: str) -> bytes:
    def format_cell(cell: object) -> object:
        if isinstance(cell, str):
            return cell.translate(_LINE_BREAKS)
        if not isinstance(cell, float):
            return cell
        if cell.is_integer() and abs(cell) < 1e15:
            return int(cell)
        digits = repr(cell)
        # A fourth decimal keeps 1.234 from being taken for a thousand and more.
        return (digits + "0" * (digits[-4:-3] == "." and "e" not in digits)).replace(
            ".", decimal_mark
        )

    buffer = io.StringIO()
    if sheet.height:
        rows = (map(format_cell, row) for row in sheet.iter_rows())
        csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue().encode(errors="replace")
