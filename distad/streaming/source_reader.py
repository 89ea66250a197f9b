"""Converting a watched source's blocks to batches, with a cursor for each file."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from distad.arrays import Ints
from distad.errors import AmbiguousInput, InputError, require
from distad.io import number_text, text
from distad.io.chunk import Chunk
from distad.io.column_formats import FileEvidence, resolve_formats
from distad.io.memory import ArrowChunk
from distad.sites.dataset import ColumnRoles
from distad.streaming.batch import Batch, BatchReader
from distad.streaming.column_inference import SAMPLE_ROWS, InferredColumns
from distad.streaming.cursors import FileCursor
from distad.streaming.features import Features
from distad.streaming.file_reader import FileReader
from distad.streaming.line_parser import Block, LineError
from distad.streaming.stdin_reader import StdinReader

# If the first lines have this many errors, and more errors than rows, an option must be wrong.
_MIN_FATAL_ERRORS = 5


class SourceReader(BatchReader):
    """Skips malformed lines and unreadable files, and describes each in `problems`.

    The owner sets `features` before the first `read_batch`. `has_new_cursors` is set when a file
    is added, read, moved or closed.
    """

    features: Features

    def __init__(
        self, block_reader: FileReader | StdinReader, cursors: dict[str, FileCursor]
    ) -> None:
        super().__init__()
        self.block_reader, self._cursors = block_reader, cursors
        self.reads_partial_lines = self.has_new_cursors = False
        self.problems: list[str] = []
        self._scan: Iterator[Block] | None = None
        self._blocks: deque[Block] = deque()
        # The file and the unreported errors of the block whose rows are in `batches`.
        self._file_id, self._errors = "", deque[LineError]()
        self._evidence = FileEvidence()
        self._has_rows = any(cursor.row_count for cursor in cursors.values())

    @property
    def has_ended(self) -> bool:
        return self.block_reader.has_ended and not (self._scan or self._blocks or self.batches)

    def get_cursors(self) -> dict[str, FileCursor]:
        if isinstance(files := self.block_reader, FileReader):
            self._cursors = {key: x for key, x in self._cursors.items() if key in files.cursors}
        return self._cursors

    def _fetch_block(self) -> bool:
        """Append the next block to `_blocks`. Returns False at the end of a scan."""
        self._scan = self._scan or self.block_reader.read_blocks(self.reads_partial_lines)
        if (block := next(self._scan, None)) is None:
            self._scan = None
            return False
        require(self._has_rows or block.is_recoverable or not block.failure, block.failure)
        if block.chunk:
            # A stream cannot wait for a cell that disambiguates 1.234, so it reads that as in TSV.
            evidence = block.chunk.collect_evidence()
            self._evidence.add(replace(evidence, separator=evidence.separator.replace(";", "\t")))
        self._blocks.append(block)
        return True

    def infer_columns(self, roles: ColumnRoles) -> InferredColumns | None:
        """None until `SAMPLE_ROWS` rows have arrived, or the source has ended with fewer."""
        while (row_count := sum(len(block.lines) for block in self._blocks)) < SAMPLE_ROWS:
            if not self._fetch_block():
                break
        errors = [_format_error(x.cursor, error) for x in self._blocks for error in x.errors]
        is_empty = self.block_reader.has_ended and not row_count
        if len(errors) > row_count and (is_empty or len(errors) >= _MIN_FATAL_ERRORS):
            raise _create_format_error(errors[0])
        if is_empty:
            self._blocks.clear()
        if is_empty or (row_count < SAMPLE_ROWS and not self.block_reader.has_ended):
            return None
        return InferredColumns.from_first_rows([x.chunk for x in self._blocks if x.chunk], roles)

    def read_batch(self, max_rows: int) -> Batch | None:
        while (batch := super().read_batch(max_rows)) is None:
            if not (self._blocks or self._fetch_block()):
                return None
            self._enqueue_block(self._blocks.popleft())
        cursor = self._cursors[self._file_id]
        assert batch.lines is not None
        self._advance_cursor(int(batch.lines[-1]), len(batch))
        batch.source, batch.file_id = cursor.source, cursor.file_id
        batch.first_row, batch.lines = cursor.row_count, batch.lines if cursor.separator else None
        return batch

    def _advance_cursor(self, line: int, row_count: int) -> None:
        """Consume `row_count` rows up to `line`, and report the errors that precede the next."""
        cursor = self._cursors[self._file_id]
        while self._errors and (self._errors[0][0] < line or not self.batches):
            line = max(line, self._errors[0][0])
            self.problems.append(_format_error(cursor, self._errors.popleft()))
        row_count += cursor.row_count
        self._cursors[self._file_id] = replace(cursor, consumed_line=line, row_count=row_count)

    def _enqueue_block(self, block: Block) -> None:
        self.has_new_cursors, self._file_id = True, block.cursor.file_id
        previous = self._cursors.get(self._file_id, block.cursor)
        consumed_line = previous.consumed_line
        cursor = replace(block.cursor, consumed_line=consumed_line, row_count=previous.row_count)
        self._cursors[self._file_id] = cursor
        errors, failure, batches = list(block.errors), block.failure, []
        if block.chunk:
            (formats,) = resolve_formats([self._evidence], block.chunk.parse_options, {})
            chunk = block.chunk.with_formats(formats)
            try:
                batches = self._convert_chunk(chunk, block.lines, errors)
                self.features.append_late_values(batches, chunk, block.lines)
            except InputError as error:
                if not self._has_rows or isinstance(error, AmbiguousInput):
                    raise
                failure = f"{error.flag_message} ({len(block.lines):,} rows)"
        row_count = sum(map(len, batches))
        if not self._has_rows and len(errors) >= max(_MIN_FATAL_ERRORS, row_count + 1):
            raise _create_format_error(_format_error(cursor, min(errors)))
        self._has_rows |= row_count > 0
        self.problems += [failure] if failure else []
        # After a restart, part of the first block has already been consumed.
        self._errors = deque(sorted(error for error in errors if error[0] > consumed_line))
        for batch in batches:
            assert batch.lines is not None
            if (start := int(batch.lines.searchsorted(consumed_line, "right"))) < len(batch):
                self.batches.append(batch.select_rows(slice(start, None)))
        self._advance_cursor(consumed_line, 0)

    def _convert_chunk(self, chunk: Chunk, lines: Ints, errors: list[LineError]) -> list[Batch]:
        """The valid rows of `chunk`. Each invalid row is appended to `errors`."""
        layout = self.features.layout
        if isinstance(batch := self._try_conversion(chunk, lines), Batch):
            return [batch]
        roles, kept = (
            filter(None, [layout.time, layout.key]),
            filter(chunk.has, layout.kept_columns),
        )
        names = list(dict.fromkeys([*layout.features, *roles, *kept]))
        table = pa.table(list(map(text.decode_column, chunk.read(names))), names)
        is_valid = np.ones(len(lines), bool)
        for name in layout.features:
            if text.is_text(table[name].type):
                cells = number_text.nullify_missing(table[name])
                is_invalid = number_text.find_invalid_numbers(cells, chunk.get_number_format(name))
                for row in np.flatnonzero(is_valid & is_invalid).tolist():
                    message = _describe_invalid_number(cells[row : row + 1], name, chunk)
                    errors.append((int(lines[row]), message))
                is_valid &= ~is_invalid
        remainder = ArrowChunk(
            table.filter(is_valid), [False] * len(names), str(chunk.source), chunk.parse_options
        ).with_formats(chunk.formats)
        remainder.read_matrix(layout.features)  # Raises if a whole column is invalid.
        return list(self._bisect_chunk(remainder, lines[is_valid], errors))

    def _bisect_chunk(
        self, chunk: ArrowChunk, lines: Ints, errors: list[LineError]
    ) -> Iterator[Batch]:
        """Find the remaining invalid rows, such as those with a malformed time."""
        if not len(lines):
            return
        if isinstance(result := self._try_conversion(chunk, lines), Batch):
            yield result
        elif len(lines) == 1:
            errors.append((int(lines[0]), result))
        else:
            for half in (slice(len(lines) // 2), slice(len(lines) // 2, None)):
                yield from self._bisect_chunk(chunk[half], lines[half], errors)

    def _try_conversion(self, chunk: Chunk, lines: Ints) -> Batch | str:
        """The batch, or an error message. Ambiguous input still raises: it needs an option."""
        try:
            return Batch.from_chunk(chunk, self.features.layout, lines)
        except AmbiguousInput:
            raise
        except InputError as error:
            return error.flag_message


def _describe_invalid_number(cell: pa.ChunkedArray, name: str, chunk: Chunk) -> str:
    has_digits = any(map(str.isdigit, cell[0].as_py()))
    cause = has_digits and number_text.find_non_number(cell, chunk.get_number_format(name))[1]
    return f"column {name!r} has {cause or 'text, not a number'}"


def _format_error(cursor: FileCursor, error: LineError) -> str:
    line, message = error
    location = f"line {line}" if cursor.separator else f"row {line - 1}"
    return f"{cursor.source}, {location}: {message}"


def _create_format_error(first_error: str) -> InputError:
    return InputError(
        f"most lines are malformed, starting with {first_error}. "
        "See --separator, --decimal, --thousands, --encoding and --skip-rows"
    )
