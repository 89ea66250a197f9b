"""Sequences of symbols, stored as one flat array with offsets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Ints, locate
from distad.detectors.collective.symbols import (
    HASH_MULTIPLIER,
    NULL_HASH,
    Hashes,
    format_values,
    hash_cells,
    hash_words,
    mix_bits,
)
from distad.errors import require
from distad.io import text
from distad.io.table import Table
from distad.kernels.compiler import kernel
from distad.serialization.schemas import with_schema


@with_schema("Sequences", "symbols starts ids")
@dataclass(frozen=True)
class Sequences:
    """Sequence i is `symbols[starts[i]:starts[i + 1]]`. Its id is that of its first row."""

    payload_kind: ClassVar[str] = "rows"

    symbols: Hashes
    starts: Ints
    ids: Ints

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Sequences:
        offsets, lengths = self.starts[:-1][index], self.lengths[index]
        starts = compute_offsets(lengths)
        indices = np.repeat(offsets - starts[:-1], lengths) + np.arange(starts[-1])
        return Sequences(self.symbols[indices], starts, self.ids[index])

    @property
    def lengths(self) -> Ints:
        return np.diff(self.starts)

    @classmethod
    def from_table(cls, table: Table, name: str) -> Sequences:
        columns = [chunk.read([name])[0] for chunk in table.chunks if len(chunk)]
        return cls.concatenate_parts(
            [cls.from_cells(text.decode_column(c).combine_chunks(), name) for c in columns]
        )

    @classmethod
    def from_cells(cls, cells: pa.Array, name: str) -> Self:
        """From lists, or from text with spaces between the symbols."""
        ids = np.arange(len(cells))
        if not pa.types.is_nested(cells.type):
            return cls(
                *hash_words(cells if text.is_text(cells.type) else format_values(cells)), ids
            )
        is_list = hasattr(cells.type, "value_type")
        require(is_list, f"column {name!r} holds {cells.type}, not text or lists")
        symbols = hash_cells(pa.chunked_array([pc.list_flatten(cells)]), name)
        starts = compute_offsets(pc.list_value_length(cells).fill_null(0).to_numpy())
        if symbols.all():
            return cls(symbols, starts, ids)
        return cls(
            symbols[symbols != NULL_HASH], compute_offsets(symbols != NULL_HASH)[starts], ids
        )

    @classmethod
    def concatenate_parts(cls, parts: Sequence[Sequences]) -> Sequences:
        if len(parts) == 1:
            return parts[0]
        empty = np.zeros(0, np.int64)
        return cls(
            np.concatenate([empty.astype(np.uint64), *(part.symbols for part in parts)]),
            compute_offsets(np.concatenate([empty, *(part.lengths for part in parts)])),
            np.concatenate([empty, *(part.ids for part in parts)]),
        )

    @classmethod
    def join(cls, *parts: Sequences) -> Sequences:
        """Concatenate `parts` and sort by id."""
        joined = cls.concatenate_parts(parts)
        return joined[np.argsort(joined.ids)] if np.any(np.diff(joined.ids) < 0) else joined

    def renumber(self, first_id: int) -> Self:
        return replace(self, ids=np.arange(first_id, first_id + len(self)))

    def select(self, ids: Ints) -> Sequences:
        """The sequences whose ids are among the ascending `ids`."""
        return self[locate(ids, self.ids)[1]]

    def compute_fingerprints(self) -> Hashes:
        return _hash_sequences(self.symbols, self.starts)

    def is_valid(self) -> bool:
        return (
            (self.symbols.dtype, self.starts.dtype) == (np.uint64, np.int64)
            and self.starts.shape == (len(self) + 1,)
            and self.starts[0] == 0
            and self.symbols.shape == (self.starts[-1],)
            and bool(np.all(self.lengths >= 0))
        )


@with_schema("Distinct", "sequences copies")
@dataclass(frozen=True)
class UniqueSequences:
    """Unique sequences in fingerprint order. `copies` has the multiplicity of each."""

    sequences: Sequences
    copies: Ints

    @classmethod
    def from_sequences(cls, sequences: Sequences) -> tuple[Self, Ints]:
        """Also returns the index of each of `sequences` in the result."""
        _, offsets, inverse, copies = np.unique(sequences.compute_fingerprints(), True, True, True)
        return cls(sequences[offsets].renumber(0), copies), inverse

    def merge(self, other: Self) -> UniqueSequences:
        merged, inverse = UniqueSequences.from_sequences(
            Sequences.concatenate_parts([self.sequences, other.sequences])
        )
        copies = np.bincount(inverse, np.append(self.copies, other.copies))
        return UniqueSequences(merged.sequences, copies.astype(np.int64))

    def is_valid(self) -> bool:
        is_counted = self.copies.shape == (len(self.sequences),) and self.copies.dtype == np.int64
        return is_counted and self.sequences.is_valid()


def deduplicate_sequences(sequences: Sequences) -> UniqueSequences:
    return UniqueSequences.from_sequences(sequences)[0]


def compute_offsets(lengths: np.ndarray) -> Ints:
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


@kernel()
def _hash_sequences(symbols: Hashes, starts: Ints) -> Hashes:
    hashes = np.empty(len(starts) - 1, np.uint64)
    for sequence in range(len(hashes)):
        value = HASH_MULTIPLIER
        for symbol in symbols[starts[sequence] : starts[sequence + 1]]:
            value = mix_bits(value + symbol)
        hashes[sequence] = value
    return hashes
