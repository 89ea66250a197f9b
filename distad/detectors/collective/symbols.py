"""Symbols, keys and nodes as 64-bit hashes of their text, so that 7 and "7" are the same.

Saved models hold these hashes, so the functions must never change.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from distad.arrays import Ints
from distad.errors import require
from distad.io import text
from distad.io.table import Table
from distad.kernels.compiler import kernel

type Hashes = NDArray[np.uint64]

NULL_HASH = np.uint64(0)
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BASE = np.uint64(257)
# Zero for separator bytes: row 0 for plain text, and row 1 for a list written as ["a", "b"].
_MASKS = np.full((2, 256), ~NULL_HASH)
_MASKS[:, list(b" \t\r\n")] = _MASKS[1, list(b"[],'\"")] = 0
_OPENING, _CLOSING = b"[]"


def hash_column(table: Table, name: str, *, is_name: bool = False) -> Hashes:
    columns = (chunk.read([name])[0] for chunk in table.chunks if len(chunk))
    parts = [hash_cells(column, name, is_name) for column in columns]
    return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.uint64), *parts])


def hash_cells(column: pa.ChunkedArray, name: str, is_name: bool = False) -> Hashes:
    """`NULL_HASH` for an empty cell and, with `is_name`, for missing-value markers like `n/a`."""
    require(
        not pa.types.is_nested(column.type),
        f"column {name!r} holds {column.type}, where a single value a row is needed",
    )
    if pa.types.is_null(column.type):
        return np.zeros(len(column), np.uint64)
    encoded = text.decode_column(column).combine_chunks().dictionary_encode()
    words = format_values(encoded.dictionary)
    if is_name:
        words = text.without_missing(words).fill_null("")
    hashes = np.append(_hash_cell_bytes(*_get_buffers(words)), NULL_HASH)
    return hashes[encoded.indices.fill_null(len(words)).to_numpy()]


def format_values(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
        with suppress(pa.ArrowInvalid):  # An empty cell turns pandas' whole numbers into floats.
            values = values.cast(pa.int64())
    return pc.utf8_trim_whitespace(values.cast(pa.large_string())).fill_null("")


def hash_words(cells: pa.Array) -> tuple[Hashes, Ints]:
    """The hash of each word in `cells`, and the offsets of each cell's words."""
    return _hash_word_bytes(*_get_buffers(cells.cast(pa.large_string()).fill_null("")), _MASKS)


def _get_buffers(cells: pa.LargeStringArray) -> tuple[np.ndarray, Ints]:
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64)[cells.offset : cells.offset + len(cells) + 1]
    return np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), bounds.copy()


@kernel()
def mix_bits(value: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser. It maps zero to zero."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel()
def _hash_cell_bytes(data: np.ndarray, bounds: Ints) -> Hashes:
    hashes = np.zeros(len(bounds) - 1, np.uint64)
    for cell in range(len(hashes)):
        value = NULL_HASH
        for byte in data[bounds[cell] : bounds[cell + 1]]:
            value = value * _BASE + np.uint64(byte)
        hashes[cell] = mix_bits(value)
    return hashes


@kernel()
def _hash_word_bytes(data: np.ndarray, bounds: Ints, masks: Hashes) -> tuple[Hashes, Ints]:
    hashes = np.empty((bounds[-1] - bounds[0] + len(bounds)) // 2 + 1, np.uint64)
    starts = np.zeros(len(bounds), np.int64)
    count = np.uint64(0)
    for cell in range(len(bounds) - 1):
        line = data[bounds[cell] : bounds[cell + 1]]
        mask = masks[1 if len(line) > 1 and line[0] == _OPENING and line[-1] == _CLOSING else 0]
        value = NULL_HASH
        # Words have uneven lengths, so a branch on each byte would often be mispredicted.
        for byte in line:
            hashes[count] = value
            count += np.uint64((value & ~mask[byte]) != NULL_HASH)
            value = (value * _BASE + np.uint64(byte)) & mask[byte]
        hashes[count] = value
        count += np.uint64(value != NULL_HASH)
        starts[cell + 1] = count
    hashes = hashes[: starts[-1]]
    for index in range(len(hashes)):
        hashes[index] = mix_bits(hashes[index])
    return hashes, starts
