"""The records and fields of delimited text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from distad.io.streams import count_lines


class Record(NamedTuple):
    """It begins on `line` and occupies the bytes `start:end`."""

    line: int
    start: int
    end: int
    fields: list[str]


class Syntax:
    """A quote opens a field only at its start, or one space after a separator: 5" is plain text."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        mark = re.escape(separator.encode())
        opens = rb"(?:(?<![^%s\r\n])|(?<=%s ))" % (mark, mark)
        # Two stray quotes would swallow the lines between them, so those must end their field.
        quoted = rb'"(?:[^"\r\n]++|"")*+"|"(?:[^"]++|"")*+"(?= *[%s\r\n])' % mark
        record = rb'(?:[^"\r\n]++|%s(?:%s)|(?!%s)")*+(?:\r\n?|\n)' % (opens, quoted, opens)
        self._record = re.compile(record)
        self._records = re.compile(rb"(?:%s)*+" % record)
        self._field = re.compile(
            rb'(?: ?"((?:[^"]++|"")*+)")?([^%s\r\n]*+)[%s\r\n]\n?' % (mark, mark)
        )
        self._padded = re.compile(rb'(?:(?<![^%s\r\n])|(?<=%s) )("(?:[^"]++|"")*+")' % (mark, mark))

    def find_records_end(self, data: bytes) -> int:
        """How many of the first bytes are complete records."""
        match = self._records.match(data)
        return match.end() if match else 0

    def records(self, data: bytes, line: int = 1) -> Iterator[Record]:
        """Those that are not blank, up to the first that is incomplete. This is slow."""
        position = 0
        while match := self._record.match(data, position):
            if b'"' in match[0]:
                pairs = self._field.findall(match[0])
                cells = [quoted.replace(b'""', b'"') + rest for quoted, rest in pairs]
                fields = [cell.decode(errors="replace").strip() for cell in cells]
            else:
                parts = match[0].decode(errors="replace").split(self.separator)
                fields = list(map(str.strip, parts))
            if any(fields):
                yield Record(line, position, match.end(), fields)
            line, position = line + count_lines(match[0]), match.end()

    def strip_padding(self, data: bytes) -> bytes:
        """Without the space between a separator and a quote, which Arrow would take for text."""
        is_padded = self.separator != " " and self.separator.encode() + b' "' in data
        return self._padded.sub(rb"\1", data) if is_padded else data
