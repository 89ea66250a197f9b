"""Batches of rows, and the queue from which a site reads them."""

from collections import deque
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from distad.arrays import Floats, Ints
from distad.errors import require
from distad.io import text
from distad.io.chunk import Chunk
from distad.io.table import Table
from distad.io.time_axis import TimeAxis
from distad.streaming.settings import Layout


@dataclass(slots=True)
class Batch:
    """`values` are the features, and `cells` the other columns that alerts show.

    The last four fields locate the rows in a watched file. `file_id` distinguishes the files that
    have had the name `source`. Without `first_row`, rows are numbered within their site.
    """

    values: Floats
    time_axis: TimeAxis | None = None
    keys: np.ndarray | None = None
    cells: pa.Table | None = None
    lines: Ints | None = None
    source: str | None = None
    file_id: str = ""
    first_row: int | None = None

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def from_chunk(cls, chunk: Chunk, layout: Layout, lines: Ints | None = None) -> Self:
        batch = cls(chunk.read_matrix(layout.features), lines=lines)
        if layout.time:
            batch.time_axis = TimeAxis.from_table(Table((chunk,)), layout.time, with_offsets=True)
            clock = batch.time_axis.clock
            require(
                clock is None or clock.is_clock == layout.has_timestamps,
                f"--time {layout.time!r} mixes numbers and dates",
            )
        if layout.key:
            keys = text.decode_column(chunk.read([layout.key])[0]).cast(pa.string())
            batch.keys = text.without_missing(keys).fill_null("").to_numpy()
        if others := [name for name in layout.kept_columns if name not in layout.features]:
            batch.cells = chunk.cells(np.arange(len(chunk)), others)
        return batch

    def select_rows(self, rows: Ints | slice) -> Batch:
        """The result has no `first_row`."""
        time_axis, keys, cells, lines = self.time_axis, self.keys, self.cells, self.lines
        if cells is not None:
            cells = cells[rows] if isinstance(rows, slice) else cells.take(rows)
        return Batch(
            self.values[rows],
            time_axis and TimeAxis(time_axis.times[rows], time_axis.offsets[rows], time_axis.clock),
            None if keys is None else keys[rows],
            cells,
            None if lines is None else lines[rows],
            self.source,
            self.file_id,
        )


class BatchReader:
    """A queue of non-empty `batches`, which a site reads up to each period boundary."""

    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()

    def read_batch(self, max_rows: int) -> Batch | None:
        """The next rows, or None if there are none yet."""
        if not self.batches:
            return None
        batch = self.batches.popleft()
        if len(batch) <= max_rows:
            return batch
        self.batches.appendleft(batch.select_rows(slice(max_rows, None)))
        return batch.select_rows(slice(max_rows))
