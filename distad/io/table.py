"""The typed columns of one partition."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from distad.arrays import Floats, Ints
from distad.io.categories import read_categories
from distad.io.chunk import Chunk
from distad.io.column_formats import ChunkEvidence, Formats
from distad.io.columns import (
    ALL_NUMBERS,
    Column,
    FeatureTypes,
    find_mixed_keys,
    match_key,
    union_columns,
)
from distad.io.dates import DateEvidence, collect_date_evidence, read_seconds
from distad.io.hive import FileRange
from distad.io.rows import Rows


@dataclass(frozen=True)
class ChunkSurvey:
    """A chunk's attributes of the same names, and the evidence for its columns' formats."""

    source: str | None
    length: int
    notes: tuple[str, ...]
    skipped_rows: Ints | None
    evidence: ChunkEvidence
    dates: dict[str, DateEvidence]


@dataclass(frozen=True)
class Survey:
    """What a partition holds. In some chunk, the `mixed_keys` of its numeric columns are not.

    `absent_keys` are the other columns that some chunk lacks, or None if any may be absent.
    """

    columns: tuple[Column, ...]
    chunks: tuple[ChunkSurvey, ...]
    mixed_keys: tuple[str, ...]
    absent_keys: tuple[str, ...] | None

    @property
    def row_count(self) -> int:
        return sum(chunk.length for chunk in self.chunks)


@dataclass(frozen=True)
class Cells:
    """Raw values of some rows, on their way to the output."""

    payload_kind: ClassVar[str] = "rows"

    table: pa.Table

    def __len__(self) -> int:
        return self.table.num_rows


@dataclass(frozen=True)
class Table:
    """`first` is the position of its first row among all the tables.

    `index` labels the rows of a Dask partition.
    """

    chunks: tuple[Chunk, ...]
    first: int = 0
    index: pd.Index | None = None

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    @classmethod
    def open(cls, parts: Iterable[FileRange | Chunk]) -> Self:
        return cls(tuple(part.open() for part in parts))

    def configure(self, settings: tuple[int, Sequence[Formats]]) -> Table:
        """With the position of its first row, and the formats of each chunk if any has some."""
        first, formats = settings
        pairs = zip(self.chunks, formats or [{}] * len(self.chunks), strict=True)
        chunks = (chunk.with_formats(each) if each else chunk for chunk, each in pairs)
        return replace(self, chunks=tuple(chunks), first=first)

    def get_index(self) -> pd.Index | None:
        return self.index

    def positions(self) -> Ints:
        return np.arange(self.first, self.first + len(self))

    def rows(self, names: Sequence[str], types: FeatureTypes = ALL_NUMBERS) -> Rows:
        values = self.read_matrix(names, types)
        return Rows.from_values(values, self.first, types.categorical, types.dates)

    def survey(self, with_dates: bool = False) -> Survey:
        chunks = (
            ChunkSurvey(
                c.source,
                len(c),
                c.notes,
                c.skipped_rows,
                c.collect_evidence(),
                collect_date_evidence(c) if with_dates else {},
            )
            for c in self.chunks
        )
        groups = [chunk.columns() for chunk in self.chunks]
        columns = union_columns(groups)
        filled = (group for group, chunk in zip(groups, self.chunks, strict=True) if len(chunk))
        strict = [chunk for chunk in self.chunks if len(chunk) and chunk.requires_columns]
        texts = (column.name for column in columns if not column.numeric)
        absent = tuple(match_key(name) for name in texts if not all(c.has(name) for c in strict))
        mixed = tuple(find_mixed_keys(columns, filled))
        return Survey(columns, tuple(chunks), mixed, absent if strict else None)

    def read_matrix(self, names: Sequence[str], types: FeatureTypes = ALL_NUMBERS) -> Floats:
        others = {*types.categorical, *types.dates}
        if not others:
            matrices = [chunk.read_matrix(names) for chunk in self.chunks]
            return matrices[0] if len(matrices) == 1 else np.concatenate(matrices)
        matrix = np.empty((len(self), len(names)), order="F")
        numeric = [index for index in range(len(names)) if index not in others]
        if numeric:
            matrix[:, numeric] = self.read_matrix([names[index] for index in numeric])
        start = 0
        for chunk in filter(len, self.chunks):
            block = matrix[start : start + len(chunk)]
            start += len(chunk)
            for index in types.categorical:
                block[:, index] = read_categories(chunk, names[index], types.is_respelled)
            for index in types.dates:
                block[:, index] = read_seconds(chunk, names[index])
        return matrix

    def text(self, name: str) -> pa.ChunkedArray:
        columns = [chunk.read([name])[0].cast(pa.string()) for chunk in self.chunks if len(chunk)]
        return pa.chunked_array([part for column in columns for part in column.chunks], pa.string())

    def cells(self, positions: Ints, names: Sequence[str]) -> list[Cells]:
        """The rows at `positions`, a chunk at a time. A chunk gives the columns that it has."""
        found, start = [], self.first
        for chunk in self.chunks:
            here = positions[(positions >= start) & (positions < start + len(chunk))] - start
            start += len(chunk)
            if len(here):
                found.append(Cells(chunk.cells(here, names)))
        return found
