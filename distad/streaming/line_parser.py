"""Incremental parsing of CSV and JSON Lines, which separates malformed lines from records."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from distad.arrays import Ints
from distad.config.parsing import ParseOptions
from distad.errors import InputError, require
from distad.io import number_text, streams
from distad.io.chunk import Chunk
from distad.io.csv_syntax import Syntax
from distad.io.delimited import CsvChunk, CsvRange
from distad.io.header import Header, read_header
from distad.io.json_lines import JsonChunk, parse_line
from distad.io.storage import File
from distad.io.streams import MAX_LINE_LENGTH, TOO_LONG, HeldSpan, count_lines
from distad.streaming.cursors import JSON_SEPARATOR, FileCursor

BLOCK_BYTES = 1 << 20
STDIN_NAME = "standard input"
# A quote that is still open after this many lines is an error, and must not block the stream.
_MAX_QUOTED_LINES = 20
_MAX_TITLE_LINES = 50
_DATA_ROW = re.compile(rb'^\s*\{|(^|[,;\t|])[ "]*[-+]?\.?\d[\d.,eE+-]*["\s]*($|[,;\t|])')
_UNCLOSED_QUOTE = "a quote that never closes"

# A line number and a message.
type LineError = tuple[int, str]
# Each record with its error message, which is empty if it is valid and None if it is blank.
type Records = Iterator[tuple[bytes, str | None]]


@dataclass
class Block:
    """The input that follows `cursor`: the rows, their line numbers, and the malformed lines.

    `failure` is an error of the whole file. It `is_recoverable` if a writer may yet complete it.
    """

    cursor: FileCursor
    chunk: Chunk | None = None
    lines: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    errors: list[LineError] = field(default_factory=list)
    failure: str = ""
    is_recoverable: bool = False


class LineParser:
    """`cursor` is at the start of `pending`, the UTF-8 text that is not yet a complete record.

    The first `skip_bytes` of the decoded input precede `cursor`, and are discarded.
    """

    def __init__(self, cursor: FileCursor, options: ParseOptions, skip_bytes: int = 0) -> None:
        self.cursor, self._options, self._skip_bytes = cursor, options, skip_bytes
        self.pending, self._dropped_bytes = b"", 0
        encoding = codecs.lookup(options.encoding or "utf-8")
        self._decoder = None if encoding.name == "utf-8" else encoding.incrementaldecoder("replace")

    def parse_bytes(self, data: bytes, is_final: bool = False) -> Iterator[Block]:
        """The records that `data` completes. With `is_final`, the last needs no terminator."""
        data = self._decoder.decode(data).encode() if self._decoder else data
        skip_bytes, self._skip_bytes = self._skip_bytes, max(0, self._skip_bytes - len(data))
        data = self.pending + data[skip_bytes:]
        # A trailing carriage return may be the first byte of a CRLF.
        end = len(data) if is_final else streams.find_lines_end(data.removesuffix(b"\r"))
        if not end and len(data) > MAX_LINE_LENGTH:
            require(self.cursor.separator, f"{self.cursor.source} starts with {TOO_LONG}")
            self.pending, self._dropped_bytes = b"x", self._dropped_bytes + len(data) - 1
            return
        self.pending = data
        if self._dropped_bytes and end:
            length = len(data[:end].splitlines(keepends=True)[0])
            yield Block(self.cursor, errors=[(self.cursor.line, TOO_LONG)])
            self.cursor = replace(self.cursor, offset=self.cursor.offset + self._dropped_bytes)
            self._dropped_bytes, end = 0, end - self._consume_bytes(length)
        if not self.cursor.separator:
            end -= self._consume_bytes(self._parse_header(data[:end], is_final))
        if end and self.cursor.separator:
            block, length = self._parse_records(self.pending[:end], is_final)
            self._consume_bytes(length)
            yield block

    def _consume_bytes(self, length: int) -> int:
        line = self.cursor.line + count_lines(self.pending[:length])
        self.cursor = replace(self.cursor, offset=self.cursor.offset + length, line=line)
        self.pending = self.pending[length:]
        return length

    def _parse_header(self, data: bytes, is_final: bool) -> int:
        """Detect the format once `data` has a data row. Returns the length of the header."""
        source = self.cursor.source
        start = streams.find_text_start(data, source)
        lines = data[start:].splitlines(keepends=True)
        skipped_count = max(self._options.list_skipped_lines(), default=0)
        max_lines = skipped_count + _MAX_TITLE_LINES
        candidates = enumerate(lines[skipped_count:max_lines], skipped_count)
        first = next((index for index, line in candidates if _DATA_ROW.search(line)), None)
        if not data[start:].strip() or (first is None and len(lines) < max_lines and not is_final):
            return 0
        row = b"" if first is None else lines[first].strip()
        if row.startswith(b"{") or re.search(r"\.(nd)?jsonl?(\.\w+)?$", source.lower()):
            require(
                not data[start:].lstrip().startswith(b"["),
                f"{source} holds a JSON array; write one object a line instead",
            )
            self.cursor = replace(self.cursor, separator=JSON_SEPARATOR)
            return start
        if source == STDIN_NAME and first == 0 and re.match(number_text.NUMBER.encode(), row):
            header = Header(("value",), ",", start)
        else:
            # Later lines are excluded, since a malformed one could be mistaken for the header.
            head = data[:start] + b"".join(lines[: max_lines if first is None else first + 1])
            header = read_header(head, start, source, self._options)
        self.cursor = replace(self.cursor, separator=header.separator, column_names=header.names)
        return header.end

    def _parse_records(self, data: bytes, is_final: bool) -> tuple[Block, int]:
        """The block, and the number of bytes of `data` that it covers."""
        block, line = Block(self.cursor), self.cursor.line
        line_count = count_lines(data) + (data[-1] not in b"\r\n")
        with suppress(InputError):
            if len(chunk := self._create_chunk(data)) == line_count:
                return Block(self.cursor, chunk, np.arange(line, line + line_count)), len(data)
        valid, lines, length = [], [], 0
        is_json = self.cursor.separator == JSON_SEPARATOR
        for record, error in _split_json(data) if is_json else self._split_csv(data, is_final):
            if error:
                block.errors.append((line, error))
            elif error is not None:
                valid.append(record)
                lines.append(line)
            line, length = line + count_lines(record), length + len(record)
        if valid:
            block.chunk, block.lines = self._create_chunk(b"".join(valid)), np.array(lines)
            require(len(block.chunk) == len(lines), f"{self.cursor.source} is not well formed")
        return block, min(length, len(data))

    def _create_chunk(self, data: bytes) -> Chunk:
        cursor = self.cursor
        file = File(cursor.source, "", "", 0, "")
        span = HeldSpan(file, self._options, 0, len(data), False, data, cursor.line)
        if cursor.separator == JSON_SEPARATOR:
            return JsonChunk(span)
        header = Header(cursor.column_names, cursor.separator, 0)
        return CsvChunk(CsvRange(span, header, is_first=False))

    def _split_csv(self, data: bytes, is_final: bool) -> Records:
        """Stops at an open quote that later data may close."""
        syntax, separator = Syntax(self.cursor.separator), self.cursor.separator.encode()
        lines = (data if data[-1] in b"\r\n" else data + b"\n").splitlines(keepends=True)
        index, width = 0, len(self.cursor.column_names)
        while index < len(lines):
            record, line_count = lines[index], 1
            field_count = record.count(separator) + 1
            if b'"' in record:
                window = lines[index : index + _MAX_QUOTED_LINES]
                while not (is_closed := syntax.find_records_end(record)) and line_count < len(
                    window
                ):
                    record, line_count = record + window[line_count], line_count + 1
                may_close = line_count < _MAX_QUOTED_LINES and b'"' not in b"".join(window[1:])
                if not is_closed and may_close and not is_final:
                    return
                field_count = next((len(x.fields) for x in syntax.records(record)), 0)
                if field_count != width:
                    record, line_count = lines[index], 1
            index += line_count
            if not record.strip(separator + b' \t\r\n"'):
                yield record, _UNCLOSED_QUOTE if record.count(b'"') % 2 else None
            elif field_count != width:
                mismatch = f"{field_count} fields, but the header has {width}"
                yield record, mismatch if field_count else _UNCLOSED_QUOTE
            elif not streams.is_utf8(record):
                yield record, streams.format_encoding_error("the line")
            else:
                yield record, TOO_LONG if len(record) > MAX_LINE_LENGTH else ""


def _split_json(data: bytes) -> Records:
    for line in data.splitlines(keepends=True):
        record = parse_line(line.decode()) if streams.is_utf8(line) else None
        is_valid = isinstance(record, dict) and record and len(line) <= MAX_LINE_LENGTH
        yield line, None if line.isspace() else "" if is_valid else "not one whole JSON object"
