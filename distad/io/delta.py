"""Delta tables: the Parquet files, rows and columns that belong to the current snapshot."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
lazy import deltalake

from distad.arrays import Ints
from distad.errors import require
from distad.io import storage
from distad.io.chunk import Chunk
from distad.io.columns import Column, match_key
from distad.io.parquet import ParquetRange
from distad.io.storage import File, translate_errors

_LOG_DIRECTORY = "_delta_log"
_MAX_PREFIX_LENGTH = 4
# Reader features that the snapshot accounts for, or that do not alter what a file's cells mean.
_SUPPORTED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}


@dataclass(frozen=True)
class DeltaFile:
    """A file's entry in the log. `columns` maps the table's column names to the file's."""

    table_source: str
    version: int
    partition: dict[str, str]
    columns: dict[str, str]
    deleted_rows: Ints


@dataclass(frozen=True)
class DeltaRange:
    """`deleted_rows` count from the start of `rows`."""

    rows: ParquetRange
    columns: dict[str, str]
    deleted_rows: Ints
    version: int

    @property
    def weight(self) -> int:
        return self.rows.weight

    def open(self) -> DeltaChunk:
        return DeltaChunk(self)


def split_delta(ranges: Iterator[ParquetRange], entry: DeltaFile) -> Iterator[DeltaRange]:
    start = 0
    for rows in ranges:
        stop = start + rows.stop - rows.start
        first, last = entry.deleted_rows.searchsorted([start, stop])
        yield DeltaRange(rows, entry.columns, entry.deleted_rows[first:last] - start, entry.version)
        start = stop


class DeltaChunk(Chunk):
    """A column that was added to the table after the file was written is empty."""

    def __init__(self, part: DeltaRange) -> None:
        self._range = part
        self._file_chunk = part.rows.open()
        self.source, self.parse_options = self._file_chunk.source, self._file_chunk.parse_options
        self.notes = (f"read version {part.version} of the Delta table",)
        if len(part.deleted_rows):
            self.skipped_rows = part.deleted_rows - np.arange(len(part.deleted_rows))

    def __len__(self) -> int:
        return len(self._file_chunk) - len(self._range.deleted_rows)

    def _names(self) -> Sequence[str]:
        return list(self._range.columns)

    def columns(self) -> tuple[Column, ...]:
        stored = {match_key(column.name): column for column in self._file_chunk.columns()}
        return tuple(
            replace(stored.get(match_key(stored_name), Column(name, numeric=False)), name=name)
            for name, stored_name in self._range.columns.items()
        )

    def list_integer_columns(self) -> list[Column]:
        stored = {match_key(column.name) for column in self._file_chunk.list_integer_columns()}
        return [c for c in self.columns() if match_key(self._range.columns[c.name]) in stored]

    @cached_property
    def _is_kept(self) -> pa.Array:
        is_kept = np.ones(len(self._file_chunk), bool)
        is_kept[self._range.deleted_rows] = False
        return pa.array(is_kept)

    def _read(self, positions: Sequence[int]) -> list[pa.ChunkedArray]:
        stored_names = list(self._range.columns.values())
        names = [stored_names[position] for position in positions]
        present = list(filter(self._file_chunk.has, names))
        columns = dict(zip(present, self._file_chunk.read(present), strict=True))
        if self.skipped_rows is not None:
            columns = {name: column.filter(self._is_kept) for name, column in columns.items()}
        return [columns.get(name, pa.chunked_array([pa.nulls(len(self))])) for name in names]

    def _read_evidence_columns(self) -> Iterator[tuple[Column, pa.ChunkedArray]]:
        names = {match_key(stored): name for name, stored in self._range.columns.items()}
        for column, cells in self._file_chunk._read_evidence_columns():
            if name := names.get(match_key(column.name)):
                yield replace(column, name=name), cells


def apply_logs(files: Sequence[File], pattern: str) -> dict[File, DeltaFile | None]:
    """The files, less those that a Delta table no longer holds, each with its entry if it has one.

    A table's files are in the order in which they were written. `pattern` is what listed them.
    """
    tables: dict[str | None, list[File]] = {}

    @cache
    def is_table(directory: str) -> bool:
        return storage.is_directory(files[0], posixpath.join(directory, _LOG_DIRECTORY))

    for file in files:
        may_be_in_table = file.source != pattern and file.name.endswith(".parquet")
        roots = _list_possible_roots(file.location) if may_be_in_table else ()
        tables.setdefault(next(filter(is_table, roots), None), []).append(file)
    entries: dict[File, DeltaFile | None] = dict.fromkeys(tables.pop(None, ()))
    for root, listed in tables.items():
        entries |= _read_snapshot(str(root), listed, pattern)
    return entries


def _list_possible_roots(location: str) -> Iterator[str]:
    """A data file lies below partition directories, or below one with a short random name."""
    directory = posixpath.dirname(location)
    yield directory
    while "=" in posixpath.basename(directory):
        directory = posixpath.dirname(directory)
        yield directory
    if len(posixpath.basename(directory)) <= _MAX_PREFIX_LENGTH:
        yield posixpath.dirname(directory)


def _read_snapshot(root: str, listed: list[File], pattern: str) -> dict[File, DeltaFile]:
    by_path = {file.location[len(root) :].lstrip("/"): file for file in listed}
    path, file = next(iter(by_path.items()))
    source = file.source[: -len(path)].rstrip("/\\") or "."
    require(find_spec("deltalake"), f"{source} is a Delta table; install distad[delta] at its site")
    url, options = storage.get_url(file, root)
    with translate_errors(source):
        table = deltalake.DeltaTable(url, storage_options=options)
        unsupported = set(table.protocol().reader_features or ()) - _SUPPORTED_FEATURES
        require(
            not unsupported,
            f"{source} needs unsupported Delta features: {', '.join(sorted(unsupported))}",
        )
        actions = pa.table(table.get_add_actions())
        names = {"path", "modification_time", "partition"}.intersection(actions.column_names)
        actions = actions.select(list(names)).to_pylist()
        deleted_rows = _read_deleted_rows(table)
        fields = json.loads(table.schema().to_json())["fields"]
    partition_names = table.metadata().partition_columns
    columns = dict(_map_names([field for field in fields if field["name"] not in partition_names]))
    entries = {}
    for action in sorted(actions, key=lambda action: (action["modification_time"], action["path"])):
        path = unquote(action["path"])
        if path not in by_path:
            require(
                not f"{source}/".startswith(pattern.rstrip("/") + "/"),
                f"{source} is a Delta table, but a file that its log lists is not in its directory",
            )
            continue
        values = action.get("partition") or {}
        candidates = deleted_rows.get(posixpath.basename(path), {}).items()
        entries[by_path[path]] = DeltaFile(
            source,
            table.version(),
            {name: "" if value is None else str(value) for name, value in values.items()},
            columns,
            next((rows for uri, rows in candidates if uri.endswith(f"/{path}")), np.zeros(0, int)),
        )
    return entries


def _read_deleted_rows(table: Any) -> dict[str, dict[str, Ints]]:
    """The rows that deletion vectors remove, by the name and then the whole URI of their file."""
    deleted: dict[str, dict[str, Ints]] = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, vector in zip(
            batch["filepath"].to_pylist(), batch["selection_vector"], strict=True
        ):
            rows = np.flatnonzero(~vector.values.to_numpy(zero_copy_only=False))
            deleted.setdefault(posixpath.basename(unquote(uri)), {})[unquote(uri)] = rows
    return deleted


def _map_names(fields: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Each flattened column's name in the table and in its files."""
    for field in fields:
        name, data_type = field["name"], field["type"]
        stored_name = field["metadata"].get("delta.columnMapping.physicalName", name)
        if isinstance(data_type, dict) and data_type["type"] == "struct":
            for inner, stored_inner in _map_names(data_type["fields"]):
                yield f"{name}.{inner}", f"{stored_name}.{stored_inner}"
        else:
            yield name, stored_name
