"""Counts or sums by key and time bucket, and the sketch that selects candidate keys."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from distad.arrays import Floats, Ints
from distad.detectors.cross_site.grid import Grid
from distad.detectors.cross_site.readings import Readings
from distad.io.text import hash_strings

MAX_CELL = 255


@dataclass(frozen=True)
class KeyCounts:
    """One entry for each key and bucket, sorted by both. A key is its 64-bit hash."""

    keys: np.ndarray
    buckets: Ints
    amounts: Floats
    row_count: int

    @classmethod
    def from_readings(cls, readings: Readings, grid: Grid | None) -> KeyCounts:
        assert readings.keys is not None
        is_usable = readings.keys.is_valid().to_numpy() & ~np.isnan(readings.times)
        usable = readings[np.flatnonzero(is_usable & ~np.isnan(readings.values).any(axis=1))]
        _, hashes, codes = _encode_keys(usable)
        buckets = grid.assign_buckets(usable.times) if grid else np.zeros(len(codes), np.int64)
        # With no column to sum, each row's product is one.
        return _aggregate_entries(hashes[codes], buckets, usable.values.prod(axis=1), len(codes))

    def merge(self, other: Self) -> KeyCounts:
        pairs = (self.keys, other.keys), (self.buckets, other.buckets)
        keys, buckets = map(np.concatenate, pairs)
        amounts = np.concatenate([self.amounts, other.amounts])
        return _aggregate_entries(keys, buckets, amounts, self.row_count + other.row_count)

    def sum_by_key(self) -> tuple[Ints, Floats]:
        """The offset of each key's first entry, and its total."""
        firsts = np.flatnonzero(np.append(True, self.keys[1:] != self.keys[:-1])[: len(self.keys)])
        return firsts, np.add.reduceat(self.amounts, firsts)

    def compute_totals(self, bucket_count: int) -> tuple[int, int, Floats, float]:
        """The row count, key count, totals by bucket, and the keys' Pearson dispersion."""
        firsts, totals = self.sum_by_key()
        volumes = np.bincount(self.buckets, self.amounts, bucket_count).astype(float)
        fractions = volumes[self.buckets] / (volumes.sum() or 1)
        squares = np.add.reduceat(self.amounts**2 / np.where(fractions, fractions, 1), firsts)
        pearson = squares / np.where(totals, totals, 1) - totals
        dof = max(1, len(firsts) * (int(np.count_nonzero(volumes)) - 1))
        return self.row_count, len(firsts), volumes, pearson.sum() / dof

    def build_sketch(self, weights: Floats, width: int) -> np.ndarray:
        """The keys' `weights` summed into `width` one-byte cells, rounded up and saturated."""
        cells = _assign_cells(self.keys[self.sum_by_key()[0]], width)
        return np.ceil(np.bincount(cells, weights, width)).clip(0, MAX_CELL).astype(np.uint8)

    def select_entries(self, cells: Ints, width: int) -> tuple[np.ndarray, ...]:
        """The keys that hash to `cells`, their entry counts, and their buckets and amounts."""
        chosen = np.isin(_assign_cells(self.keys, width), cells)
        keys, entries = np.unique(self.keys[chosen], return_counts=True)
        return keys, *map(downcast_ints, (entries, self.buckets[chosen], self.amounts[chosen]))


def downcast_ints(values: np.ndarray) -> np.ndarray:
    """Non-negative integers in the smallest dtype that holds them. Other `values` are unchanged."""
    largest = values.max(initial=0)
    is_integral = largest < 2**32 and not np.any(values % 1)
    return values.astype(np.min_scalar_type(int(largest))) if is_integral else values


def look_up_keys(readings: Readings, requested: np.ndarray) -> dict[int, str]:
    """The text of each of the `requested` hashes that occurs in `readings`."""
    texts, hashes, _ = _encode_keys(readings)
    mask = np.isin(hashes, requested)
    return dict(zip(hashes[mask].tolist(), texts.filter(mask).to_pylist(), strict=True))


def _encode_keys(readings: Readings) -> tuple[pa.Array, np.ndarray, Ints]:
    assert readings.keys is not None
    encoded = readings.keys.drop_null().combine_chunks().dictionary_encode()
    return encoded.dictionary, hash_strings(encoded.dictionary), encoded.indices.to_numpy()


def _assign_cells(keys: np.ndarray, width: int) -> Ints:
    return (keys % np.uint64(width)).astype(np.int64)


def _aggregate_entries(
    keys: np.ndarray, buckets: Ints, amounts: Floats, row_count: int
) -> KeyCounts:
    order = np.lexsort((buckets, keys))
    keys, buckets = keys[order], buckets[order]
    is_new = np.append(True, (keys[1:] != keys[:-1]) | (buckets[1:] != buckets[:-1]))
    firsts = np.flatnonzero(is_new[: len(keys)])
    return KeyCounts(
        keys[firsts], buckets[firsts], np.add.reduceat(amounts[order], firsts), row_count
    )
