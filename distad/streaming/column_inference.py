"""Inferring a stream's layout from its first rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from distad.config.parsing import ParseOptions
from distad.errors import AmbiguousInput, InputError, require
from distad.io import number_text, text
from distad.io.chunk import Chunk
from distad.io.columns import Column, match_key, union_columns
from distad.io.memory import ArrowChunk
from distad.io.table import Table
from distad.io.time_axis import Clock, TimeAxis
from distad.sites.dataset import ColumnRoles
from distad.streaming.features import find_present_cells
from distad.streaming.settings import Layout, Settings, resolve_detector

# Every warm-up is at least this long, so waiting for these rows delays no alert.
SAMPLE_ROWS = 10

# Chunks, each with the number of its leading rows that are in the sample.
type Sample = list[tuple[Chunk, int]]


@dataclass(frozen=True)
class InferredColumns:
    """`text_columns` are the non-numeric columns that are not empty in the sampled rows."""

    columns: tuple[Column, ...]
    has_timestamps: bool
    text_columns: list[str]

    @classmethod
    def from_tables(cls, chunks: list[Chunk], roles: ColumnRoles) -> Self:
        """From the column types of the caller's tables."""
        columns = union_columns(chunk.columns() for chunk in chunks)
        time = _resolve_time(roles, columns)
        clock = TimeAxis.from_table(Table((chunks[0],)), time).clock if time else None
        text_columns = _find_text_columns([(chunk, len(chunk)) for chunk in chunks], columns)
        return cls(columns, clock.is_clock if clock else bool(time), text_columns)

    @classmethod
    def from_first_rows(cls, chunks: list[Chunk], roles: ColumnRoles) -> Self:
        """By a majority vote of the first `SAMPLE_ROWS` rows, of which some may be malformed."""
        sample, remaining, votes = [], SAMPLE_ROWS, Counter[str]()
        for chunk in chunks:
            if remaining > 0:
                sample.append((chunk, remaining))
                for name, is_numeric, weight in _vote_on_types(chunk, remaining):
                    votes[match_key(name)] += weight if is_numeric else -weight
            remaining -= len(chunk)
        numeric = {key for key, total in votes.items() if total >= 0}
        names = [column.name for column in union_columns(chunk.columns() for chunk in chunks)]
        columns = tuple(Column(name, match_key(name) in numeric) for name in names)
        time = _resolve_time(roles, columns)
        has_timestamps = _vote_on_timestamps(sample, time, roles.date_order) if time else False
        return cls(columns, has_timestamps, _find_text_columns(sample, columns))


def _resolve_time(roles: ColumnRoles, columns: tuple[Column, ...]) -> str | None:
    require(len(roles.list_time_columns(columns)) <= 1, "a stream's --time names one column")
    return roles.resolve_role("time", columns)


def create_layout(inferred: list[InferredColumns], settings: Settings) -> Layout:
    """Combine the columns of several sites, and select the features and the default detector."""
    roles, parameters = settings.roles, settings.options["set"]
    columns = union_columns(site.columns for site in inferred)
    text_keys = tuple(sorted({match_key(name) for site in inferred for name in site.text_columns}))
    time, key = (roles.resolve_role(role, columns) for role in ("time", "key"))
    try:
        features = expected = roles.choose_features(columns)
    except InputError:  # The stream can still start if a column is empty so far.
        possible = [Column(x.name, match_key(x.name) not in text_keys) for x in columns]
        features, expected = (), roles.choose_features(possible)
    multivariate_default = "mahalanobis" if "alpha" in parameters else "half-space-trees"
    default = "surprise" if key or len(expected) == 1 else multivariate_default
    detector = resolve_detector(settings.options["detector"] or default, parameters)
    has_timestamps = inferred[0].has_timestamps
    return Layout(*detector, columns, features, time, key, has_timestamps, (), text_keys)


def _find_text_columns(sample: Sample, columns: Iterable[Column]) -> list[str]:
    names = [column.name for column in columns if not column.numeric]
    return [
        name
        for chunk, row_count in sample
        for name in filter(chunk.has, names)
        if pc.any(find_present_cells(chunk.read([name])[0][:row_count])).as_py()
    ]


def _vote_on_types(chunk: Chunk, row_count: int) -> Iterator[tuple[str, bool, int]]:
    """Each vote has a column's name, whether it is numeric, and a weight."""
    columns, number_format = chunk.columns(), chunk.parse_options.number_format
    if not isinstance(chunk, ArrowChunk):  # Parquet declares its types.
        yield from ((column.name, column.numeric, 1) for column in columns)
        return
    for column, cells in zip(columns, chunk.read([x.name for x in columns]), strict=True):
        if text.is_text(cells.type):
            for cell in _split_cells(number_text.nullify_missing(cells[:row_count]).drop_null()):
                yield column.name, number_text.infer_column(cell, number_format)[1], 1
        elif value_count := len(cells[:row_count].drop_null()):
            yield column.name, column.numeric, value_count


def _vote_on_timestamps(sample: Sample, name: str, date_order: str | None) -> bool:
    def parse_clock(cell: pa.ChunkedArray) -> Clock | None:
        options = ParseOptions(date_order=date_order)
        chunk = ArrowChunk(pa.table({name: cell}), [False], name, options)
        return TimeAxis.from_table(Table((chunk,)), name).clock

    columns = [chunk.read([name])[0][:row_count] for chunk, row_count in sample if chunk.has(name)]
    cells, clocks = [cell for column in columns for cell in _split_cells(column)], []
    for cell in cells:
        with suppress(InputError):
            clocks.append(parse_clock(cell))
    if cells and not clocks:
        with suppress(AmbiguousInput):  # Later rows may resolve the order of day and month.
            parse_clock(cells[0])
    return sum(1 if clock.is_clock else -1 for clock in clocks if clock) >= 0


def _split_cells(column: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    return [column[row : row + 1] for row in range(len(column))]
