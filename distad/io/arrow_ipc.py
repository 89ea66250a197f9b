"""Arrow IPC files, also called Feather, cut along their record batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from distad.config.parsing import ParseOptions
from distad.io.columns import check_width
from distad.io.memory import ArrowChunk, infer_types
from distad.io.storage import File, translate_errors
from distad.kernels.parallel import split_range

_FILE_MAGIC = b"ARROW1"


@dataclass(frozen=True)
class ArrowRange:
    """The record batches `start:stop`. The streaming format has no index, so its `stop` is None."""

    file: File
    parse_options: ParseOptions
    start: int
    stop: int | None
    weight: int

    def open(self) -> ArrowChunk:
        with self.file.open() as stream, translate_errors(self.file.source):
            if self.stop is None:
                table = pa.ipc.open_stream(stream).read_all()
            else:
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(self.start, self.stop))
                table = pa.Table.from_batches(batches, reader.schema)
            table.validate(full=True)
        check_width(table.num_columns, self.file.source)
        chunk = ArrowChunk(
            *infer_types(table, self.parse_options), self.file.source, self.parse_options
        )
        chunk.source = self.file.source
        return chunk


def split_arrow(file: File, parse_options: ParseOptions, target_bytes: int) -> Iterator[ArrowRange]:
    with file.open() as stream, translate_errors(file.source):
        if stream.read(len(_FILE_MAGIC)) != _FILE_MAGIC:
            yield ArrowRange(file, parse_options, 0, None, file.size)
            return
        reader = pa.ipc.open_file(stream)
        batch_count = reader.num_record_batches
        # The size on disk says little about a compressed file.
        batch_bytes = max(1, reader.get_batch(0).nbytes if batch_count else 0)
    for span in split_range(batch_count, target_bytes // batch_bytes):
        yield ArrowRange(
            file, parse_options, span.start, span.stop, (span.stop - span.start) * batch_bytes
        )
