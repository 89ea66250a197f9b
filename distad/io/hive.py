"""Hive directories: `plant=north/year=2024/part.parquet` gives each row a plant and a year."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from operator import eq
from pathlib import PurePath
from typing import Protocol, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from distad.arrays import Floats
from distad.io import number_text
from distad.io.chunk import Chunk
from distad.io.column_formats import ChunkEvidence, ColumnFormat
from distad.io.columns import Column, match_key
from distad.io.delta import DeltaRange
from distad.io.parquet import ParquetRange

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def parse_partition_keys(source: str, pattern: str) -> dict[str, str]:
    """The keys of a file's directories, except the leading ones that `pattern` spells out."""
    directories, named = PurePath(source).parts[:-1], PurePath(pattern).parts
    shared = sum(takewhile(bool, map(eq, directories, named, strict=False)))
    pairs = (directory.partition("=") for directory in directories[shared:])
    return {unquote(key): unquote(value) for key, equals, value in pairs if key and equals}


class RowRange(Protocol):
    """Some rows of one file, unread. `weight` estimates their size in memory, in bytes."""

    @property
    def weight(self) -> int: ...

    def open(self) -> Chunk: ...


@dataclass(frozen=True)
class FileRange:
    """Some rows of one file, and the keys of its directories."""

    rows: RowRange
    keys: dict[str, str]

    @property
    def is_parsed(self) -> bool:
        """Opening Parquet reads only its footer; opening text parses it."""
        return not isinstance(self.rows, ParquetRange | DeltaRange)

    def open(self) -> Chunk:
        chunk = self.rows.open()
        return _KeyedChunk(chunk, self.keys) if self.keys else chunk


class _KeyedChunk(Chunk):
    """A column in the file itself comes before a key of the same name."""

    def __init__(self, chunk: Chunk, keys: dict[str, str]) -> None:
        self._chunk = chunk
        self.source, self.parse_options = chunk.source, chunk.parse_options
        self.notes, self.skipped_rows = chunk.notes, chunk.skipped_rows
        self._keys = {
            match_key(name): (
                name,
                *number_text.infer_column(pa.chunked_array([[value.replace(_NO_VALUE, "")]])),
            )
            for name, value in keys.items()
            if not chunk.has(name)
        }

    def __len__(self) -> int:
        return len(self._chunk)

    @property
    def nbytes(self) -> int:
        return getattr(self._chunk, "nbytes", 0)

    def columns(self) -> tuple[Column, ...]:
        keys = (Column(name, numeric, is_metadata=True) for name, _, numeric in self._keys.values())
        return (*self._chunk.columns(), *keys)

    def with_formats(self, formats: Mapping[str, ColumnFormat]) -> Self:
        copy = super().with_formats(formats)
        copy._chunk = self._chunk.with_formats(formats)
        return copy

    def collect_evidence(self) -> ChunkEvidence:
        return self._chunk.collect_evidence()

    def list_integer_columns(self) -> list[Column]:
        return self._chunk.list_integer_columns()

    @property
    def requires_columns(self) -> bool:
        return self._chunk.requires_columns

    def has(self, name: str) -> bool:
        return match_key(name) in self._keys or self._chunk.has(name)

    def read(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        own = iter(self._chunk.read([name for name in names if match_key(name) not in self._keys]))
        return [
            pa.chunked_array([pa.repeat(self._keys[key][1][0], len(self))])
            if key in self._keys
            else next(own)
            for key in map(match_key, names)
        ]

    def read_heads(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        own = [name for name in names if match_key(name) not in self._keys]
        heads = dict(zip(own, self._chunk.read_heads(own), strict=True)) if own else {}
        return [heads[name] if name in heads else self.read([name])[0][:1] for name in names]

    def _read(self, positions: Sequence[int]) -> list[pa.ChunkedArray]:
        columns = self.columns()
        return self.read([columns[position].name for position in positions])

    def read_matrix(self, names: Sequence[str]) -> Floats:
        is_key = np.array([match_key(name) in self._keys for name in names])
        if not is_key.any():
            return self._chunk.read_matrix(names)
        matrix = np.empty((len(self), len(names)), order="F")
        for mask, numbers in ((is_key, super().read_matrix), (~is_key, self._chunk.read_matrix)):
            if mask.any():
                matrix[:, mask] = numbers(list(compress(names, mask)))
        return matrix
