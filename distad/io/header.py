"""The top of a CSV file: its separator, its column names, and the lines that are not data."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from distad.config.parsing import ParseOptions
from distad.errors import InputError, require
from distad.io import row_roles
from distad.io.columns import check_width, make_array_names
from distad.io.csv_syntax import Record, Syntax
from distad.io.streams import MAX_LINE_LENGTH, TOO_LONG, count_lines, format_encoding_error

# Commas come last, since they also occur in numbers and in names.
_SEPARATORS = "\t;|,"
_SAMPLE_BYTES = 1 << 16
_SAMPLE_RECORDS = 100
_MAX_UNITS_ROWS = 3
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n|\Z)")
_SEPARATOR_LINE = re.compile(rb'"?sep=([\t -!#-~])"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """The rows begin at byte `end`. `notes` say what was skipped or assumed."""

    names: tuple[str, ...]
    separator: str
    end: int
    notes: tuple[str, ...] = ()


def read_header(head: bytes, start: int, source: str, parse_options: ParseOptions) -> Header:
    """With `parse_options.skip_rows`, only those lines are skipped and the next one is the
    header.
    """
    skipped, notes, separator = parse_options.list_skipped_lines(), [], parse_options.separator
    is_automatic, is_whole_file = parse_options.skip_rows is None, len(head) < MAX_LINE_LENGTH
    start, line = _skip_lines(head, start, 1, skipped)
    if declaration := _SEPARATOR_LINE.match(head, start):
        notes.append(f"skipped line {line}, which declares the separator")
        separator = separator or declaration[1].decode()
        start, line = _skip_lines(head, declaration.end(), line + 1, skipped)
    data = head + b"\n" * is_whole_file
    lines = _sample_lines(data[start:])
    syntax = Syntax(separator or _detect_commonest_separator(lines))
    records = _sample_records(syntax, data[start:], line)
    if title_end := is_automatic and _find_title_end(records):
        notes.append(f"skipped {_format_line_range(line, title_end.line - 1)} above the header")
        start, line = start + title_end.start, title_end.line
        lines = _sample_lines(data[start:])
    separator = separator or _detect_separator(lines, parse_options)
    if title_end or separator != syntax.separator:
        syntax = Syntax(separator)
        records = _sample_records(syntax, data[start:], line)
    if not records:
        is_empty = is_whole_file and not head[start:].strip()
        require(is_empty, f"{source} starts with a quote that never closes, or {TOO_LONG}")
        return Header((), syntax.separator, len(head))
    first, body = records[0], [record.fields for record in records[1:]]
    check_width(len(first.fields), source)
    require("\ufffd" not in "".join(first.fields), format_encoding_error(source))
    has_header = parse_options.header
    if has_header is None:
        has_header = not is_automatic or row_roles.is_header(first.fields, body)
        if has_header is None:
            raise InputError(
                f"{source}, line {first.line} could be a header or a row of data; "
                "say which with --header or --no-header"
            )
        if not has_header:
            notes.append("found no header, and named the columns x0, x1, ...")
        elif is_automatic and row_roles.has_values(first.fields):
            notes.append(f"took line {first.line}, which has numbers, for the header")
    names, end = make_array_names(len(first.fields)), start
    if has_header:
        names, last = _choose_names(first.fields, body), first
        for index, record in enumerate(records[1 : 1 + _MAX_UNITS_ROWS * is_automatic], 1):
            if not row_roles.is_units_row(record.fields, body[index:]):
                break
            notes.append(f"skipped line {record.line}, a row of units")
            last = record
        end, line = start + last.end, line + count_lines(data[start : start + last.end])
    if line <= max(skipped, default=0):
        end, line = _skip_lines(head, end, line, skipped)
    require(
        line > max(skipped, default=0) or (is_whole_file and end >= len(head)),
        f"{source}: --skip-rows can skip only lines above the header and just below it",
    )
    return Header(names, syntax.separator, min(end, len(head)), tuple(notes))


def _format_line_range(first: int, last: int) -> str:
    return f"line {first}" if first == last else f"lines {first}-{last}"


def _choose_names(fields: list[str], body: list[list[str]]) -> tuple[str, ...]:
    """The header's fields, adjusted where only it or only the rows end in a separator."""
    if body and all(len(row) == len(fields) + 1 and not row[-1] for row in body):
        fields = [*fields, ""]
    elif body and not fields[-1] and all(len(row) == len(fields) - 1 for row in body):
        fields = fields[:-1]
    return tuple(name or f"Unnamed: {index}" for index, name in enumerate(fields))


def _skip_lines(head: bytes, position: int, line: int, skipped: set[int]) -> tuple[int, int]:
    """Pass over skipped and blank lines. Gives the next one's position and number."""
    for match in _LINE.finditer(head, position):
        is_complete = match.end() < MAX_LINE_LENGTH
        if not (match[0] and is_complete) or (
            line not in skipped and match[0].strip(b" \t\r\n,;|")
        ):
            break
        position, line = match.end(), line + 1
    return position, line


def _sample_records(syntax: Syntax, data: bytes, line: int) -> list[Record]:
    """The first records: at least three, and more while they fit in `_SAMPLE_BYTES`."""
    records: list[Record] = []
    for record in islice(syntax.records(data, line), _SAMPLE_RECORDS):
        if record.end > _SAMPLE_BYTES and len(records) >= 3:
            break
        records.append(record)
    return records


def _sample_lines(data: bytes) -> list[bytes]:
    lines = re.sub(rb'"[^"]*"', b"x", data[:_SAMPLE_BYTES]).splitlines()
    return [line for line in lines[:_SAMPLE_RECORDS] if line.strip()] or [b""]


def _detect_separator(lines: list[bytes], parse_options: ParseOptions) -> str:
    """Of the separators in the header, the one that splits the most lines alike."""

    def count_agreeing(separator: str) -> int:
        counts = [line.count(separator.encode()) for line in lines]
        return counts.count(counts[0])

    present = (separator for separator in _SEPARATORS if separator.encode() in lines[0])
    has_commas = "," in (parse_options.decimal_mark, parse_options.thousands)
    return max(present, key=count_agreeing, default="\t" if has_commas else ",")


def _detect_commonest_separator(lines: list[bytes]) -> str:
    """The one that splits the most lines alike, whatever the first of them holds."""

    def count_agreeing(separator: str) -> int:
        counts = Counter(filter(None, (line.count(separator.encode()) for line in lines)))
        return max(counts.values(), default=0)

    sample = b"".join(lines)
    present = (separator for separator in _SEPARATORS if separator.encode() in sample)
    return max(present, key=count_agreeing, default=",")


def _find_title_end(records: list[Record]) -> Record | None:
    """The header, if a title precedes it."""
    index = row_roles.find_header_index([record.fields for record in records]) if records else 0
    return records[index] if index else None
