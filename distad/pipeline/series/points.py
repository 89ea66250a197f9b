"""Rows with their keys and times, in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Floats, Ints
from distad.detectors.columnar import Columnar, concatenate_arrays
from distad.io import text
from distad.io.rows import MAX_VALUE, Rows
from distad.io.table import Table
from distad.io.time_axis import Clock, TimeAxis
from distad.kernels.parallel import map_parallel

# Runs of one key that are this long are faster to copy as slices than by index.
_MIN_RUN_LENGTH = 32


@dataclass(frozen=True)
class Stamps:
    """Each row's key hash, time, and UTC offset in seconds."""

    keys: Floats
    times: Floats
    offsets: np.ndarray
    clock: Clock | None

    def __getitem__(self, index: Any) -> Stamps:
        return Stamps(self.keys[index], self.times[index], self.offsets[index], self.clock)

    @classmethod
    def from_table(cls, table: Table, time: str, key: str | None) -> Self:
        axis = TimeAxis.from_table(table, time, with_offsets=True)
        is_timed = np.isfinite(axis.times)
        hashes = [_hash_keys(chunk.read([key])[0]) for chunk in table.chunks if key and len(chunk)]
        return cls(
            concatenate_arrays(hashes) if hashes else np.zeros(len(table)),
            axis.times if is_timed.all() else np.where(is_timed, axis.times, np.inf),
            axis.offsets,
            axis.clock,
        )


def _hash_keys(column: pa.ChunkedArray) -> Floats:
    """Keys match as text, so 7 in a Parquet file is the 7 of a CSV file."""
    cells, repeats = column.combine_chunks(), None
    if _has_long_runs(cells):
        starts = np.append(0, 1 + np.flatnonzero(_find_changes(cells)))
        cells, repeats = cells.take(starts), np.diff(starts, append=len(cells))
    hashes = text.hash_as_text(cells)
    return hashes if repeats is None else np.repeat(hashes, repeats)


def _has_long_runs(cells: pa.Array) -> bool:
    is_plain = pa.types.is_integer(cells.type) or text.is_text(cells.type)
    return (
        is_plain
        and len(cells) > 1024
        and _find_changes(cells[:1024]).sum() < 1024 / _MIN_RUN_LENGTH
    )


def _find_changes(cells: pa.Array) -> np.ndarray:
    return pc.not_equal(cells[1:], cells[:-1]).fill_null(True).to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class Points(Columnar):
    """Rows in order of key, time and identity. A row with no time has an infinite one."""

    payload_kind: ClassVar[str] = "rows"

    keys: Floats
    times: Floats
    offsets: np.ndarray
    values: Floats

    @classmethod
    def from_rows(cls, rows: Rows, stamps: Stamps) -> Points:
        return cls.join_sorted(
            cls(rows.ids, stamps.keys, stamps.times, stamps.offsets, rows.values)
        )

    @classmethod
    def join_sorted(cls, *parts: Points) -> Points:
        """Concatenate and sort `parts`. The sort by time is skipped if each key is in order."""
        points = cls._sort_by_key(parts)
        steps_back = np.flatnonzero(points.times[1:] < points.times[:-1])
        if np.any(points.keys[steps_back] == points.keys[steps_back + 1]):
            points = points[np.lexsort((points.times, points.keys))]
        return points

    @classmethod
    def _sort_by_key(cls, parts: Sequence[Points]) -> Points:
        starts = [part._find_series_starts() for part in parts]
        keys = np.concatenate(
            [part.keys[indices] for part, indices in zip(parts, starts, strict=True)]
        )
        if not np.any(keys[1:] < keys[:-1]):
            return cls.join(*parts)
        if len(keys) * _MIN_RUN_LENGTH > sum(map(len, parts)):
            points = cls.join(*parts)
            codes, keys = pd.factorize(points.keys, sort=True)
            return points[np.argsort(codes.astype(np.min_scalar_type(len(keys))), kind="stable")]
        runs = [(vars(part), span) for part in parts for span in part.list_series_slices()]
        runs = [runs[index] for index in np.argsort(keys, kind="stable").tolist()]

        def gather_field(name: str) -> np.ndarray:
            return np.concatenate([columns[name][span] for columns, span in runs])

        return cls(*map_parallel(gather_field, list(vars(parts[0]))))

    def _find_series_starts(self) -> Ints:
        return np.flatnonzero(np.append(len(self) > 0, self.keys[1:] != self.keys[:-1]))

    def mask_usable(self) -> np.ndarray:
        """A mask of shape (rows, columns): the finite values that have a time."""
        return (np.abs(self.values) <= MAX_VALUE) & np.isfinite(self.times)[:, None]

    def list_series_slices(self) -> list[slice]:
        starts = self._find_series_starts().tolist()
        return list(map(slice, starts, [*starts[1:], len(self)], strict=False))

    def find_key(self, key: float) -> slice:
        return slice(int(self.keys.searchsorted(key)), int(self.keys.searchsorted(key, "right")))
