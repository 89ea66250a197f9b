"""`sequence-window`: sequences that contain rare n-grams."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.detectors.collective.base import CollectiveTraits
from distad.detectors.collective.sequence_model import SequenceDetector
from distad.detectors.collective.sequences import Sequences, compute_offsets
from distad.detectors.collective.symbols import HASH_MULTIPLIER, Hashes
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.errors import require
from distad.kernels.compiler import kernel
from distad.kernels.parallel import map_parallel, split_range
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_valid
from distad.sites import Sites
from distad.summaries.counts import CompactCounts
from distad.summaries.scores import Scored

# A polynomial hash modulo 2^64 has built-in collisions on much longer windows.
MAX_WINDOW_LENGTH = 64
MAX_WINDOWS = 50_000_000
_SYMBOLS_PER_TASK = 1 << 19


@with_schema("WindowCounts", "keys tally=frequencies")
@dataclass(frozen=True, eq=False)
class WindowCounts:
    """How often each window occurs, in order of the windows' hashes."""

    keys: Hashes
    frequencies: CompactCounts

    @classmethod
    def from_sequences(cls, sequences: Sequences, width: int) -> Self:
        codes, keys = pd.factorize(_hash_windows(sequences.symbols, sequences.starts, width))
        return cls._sum_by_key(keys, np.bincount(codes))

    @classmethod
    def _sum_by_key(cls, keys: Hashes, counts: Ints) -> Self:
        keys, inverse = np.unique(keys, return_inverse=True)
        require(
            len(keys) <= MAX_WINDOWS,
            f"over {MAX_WINDOWS:,} different windows, which is the limit; use a shorter window",
        )
        return cls(keys, CompactCounts.from_counts(np.bincount(inverse, counts).astype(np.int64)))

    def merge(self, other: Self) -> WindowCounts:
        counts = np.append(self.frequencies.wide, other.frequencies.wide)
        return self._sum_by_key(np.append(self.keys, other.keys), counts)


@with_schema("sequence-window", "window counts_")
@with_parameters
class SequenceWindow(SequenceDetector):
    """The mean of 1 / (1 + training count) over a sequence's runs of `window` symbols.

    A shorter sequence is one window, which matches only the same whole sequence.

    Parameters
    ----------
    alpha : float, optional
        The false-positive rate that the default limit targets.
    window : int, default=4
        The number of symbols in a window.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Warrender, Forrest and Pearlmutter, "Detecting intrusions using system calls: alternative data
    models", 1999.

    Examples
    --------
    >>> model = SequenceWindow(window=2).fit([["open", "read", "close"]] * 9)
    >>> model.anomaly_score([["open", "read", "close"], ["open", "read", "open"]])
    array([0.1 , 0.55])
    """

    traits: ClassVar[CollectiveTraits] = CollectiveTraits(
        name="sequence-window",
        unit="sequence",
        finds="sequences with rare runs of symbols",
        rounds="1",
        sends="counts of hashed windows",
    )
    batch_symbol_count: ClassVar[int] = 1 << 18

    window: Annotated[int, Count(1, MAX_WINDOW_LENGTH)] = 4

    async def _fit_sequences(self, sequences: Sites) -> None:
        self.counts_: WindowCounts = await sequences.reduce(
            WindowCounts.from_sequences, self.window
        )

    async def score_sequences(self, sequences: Sites, are_new: bool) -> Sites:
        return sequences.map(_score_partition, self.counts_, self.window, 0)

    def _get_min_margin(self, high: float) -> float:
        """Nine times `high`, capped because scores are at most 1."""
        return min(9 * high, 0.125)

    def _score_leave_one_out(self, sequences: Sites, scored: Sites) -> Sites:
        return sequences.map(_score_partition, self.counts_, self.window, 1)

    async def describe_sequences(self, sequences: Sites, listed: Scored) -> dict[int, str]:
        replies = await sequences.collect(_find_rarest, self.counts_, self.window)
        return {
            id_: _format_reason(*fields) for reply in replies for id_, *fields in reply.tolist()
        }

    def validate_state(self, n_features: int) -> None:
        keys, counts = self.counts_.keys, self.counts_.frequencies.counts
        require_valid(keys.shape == counts.shape == (len(keys),), keys.dtype == np.uint64)


# Hash tables are cached by model, since building one costs more than scoring a batch.
_hash_tables: WeakKeyDictionary[WindowCounts, dict[int, tuple[Hashes, Floats]]] = (
    WeakKeyDictionary()
)


def _score_partition(
    sequences: Sequences, counts: WindowCounts, width: int, held_out: int
) -> Scored:
    """`held_out` is subtracted from each window's count: 1 for leave-one-out scores."""
    tables = _hash_tables.setdefault(counts, {})
    if held_out not in tables:
        tables[held_out] = _build_hash_table(
            counts.keys, 1 / np.maximum(1, 1 + counts.frequencies.wide - held_out)
        )
    symbols, starts = sequences.symbols, sequences.starts

    def score_batch(span: slice) -> Floats:
        return _compute_mean_rarity(
            symbols, starts[span.start : span.stop + 1], width, *tables[held_out]
        )

    size = len(sequences) * _SYMBOLS_PER_TASK // max(1, len(symbols))
    return Scored(
        sequences.ids, np.concatenate(map_parallel(score_batch, split_range(len(sequences), size)))
    )


def _find_rarest(sequences: Sequences, counts: WindowCounts, width: int) -> Ints:
    """One record for each sequence, about its rarest window.

    The fields are the id, the window's first and last position and its count, the number of windows
    with that count, and the number of windows.
    """
    windows = _hash_windows(sequences.symbols, sequences.starts, width)
    indices = counts.keys.searchsorted(windows).clip(max=len(counts.keys) - 1)
    frequency = np.where(counts.keys[indices] == windows, counts.frequencies.wide[indices], 0)
    sizes = np.maximum(1, sequences.lengths - width + 1)
    offsets = compute_offsets(sizes)[:-1]
    min_counts = np.minimum.reduceat(frequency, offsets)
    rarest = np.flatnonzero(frequency == np.repeat(min_counts, sizes))
    before = rarest.searchsorted(offsets)
    start, tie_count = rarest[before] - offsets, np.diff(before, append=len(rarest))
    stop = np.minimum(start + width, sequences.lengths)
    return np.column_stack([sequences.ids, start + 1, stop, min_counts, tie_count, sizes])


def _format_reason(first: int, last: int, count: int, tie_count: int, windows: int) -> str:
    frequency = {0: "never seen", 1: "seen once"}.get(count, f"seen {count:,} times")
    if windows == 1:
        return f"whole sequence {frequency}"
    others = f"; {tie_count:,} of {windows:,} windows as rare" if tie_count > 1 else ""
    return f"symbols {first:,}-{last:,} {frequency}{others}"


@kernel()
def _hash_rolling(symbols: Hashes, width: int, windows: Hashes) -> int:
    """Write the rolling hash of each window of `symbols`, and return the window count."""
    value, leaving = np.uint64(0), np.uint64(1)
    for symbol in symbols[:width]:
        value, leaving = value * HASH_MULTIPLIER + symbol, leaving * HASH_MULTIPLIER
    windows[0] = value
    entering, later = symbols[width:], windows[1:]
    for index in range(len(entering)):
        value = value * HASH_MULTIPLIER + (entering[index] - symbols[index] * leaving)
        later[index] = value
    return 1 + len(entering)


@kernel()
def _hash_windows(symbols: Hashes, starts: Ints, width: int) -> Hashes:
    windows, count = np.empty(len(symbols) + len(starts), np.uint64), 0
    for sequence in range(len(starts) - 1):
        count += _hash_rolling(
            symbols[starts[sequence] : starts[sequence + 1]], width, windows[count:]
        )
    return windows[:count]


@kernel()
def _build_hash_table(keys: Hashes, rarities: Floats) -> tuple[Hashes, Floats]:
    """An open-addressing hash table. A slot whose value is zero is empty."""
    size = 1024
    while size < (8 if size < 1 << 16 else 2) * len(keys):
        size *= 2
    slots, values, mask = np.zeros(size, np.uint64), np.zeros(size), np.uint64(size - 1)
    for index in range(len(keys)):
        slot = (keys[index] >> np.uint64(32)) & mask
        while values[slot]:
            slot = (slot + np.uint64(1)) & mask
        slots[slot], values[slot] = keys[index], rarities[index]
    return slots, values


@kernel()
def _compute_mean_rarity(
    symbols: Hashes, starts: Ints, width: int, keys: Hashes, values: Floats
) -> Floats:
    scores, mask, longest = np.empty(len(starts) - 1), np.uint64(len(keys) - 1), 1
    for sequence in range(len(scores)):
        longest = max(longest, starts[sequence + 1] - starts[sequence])
    windows = np.empty(longest, np.uint64)
    for sequence in range(len(scores)):
        count = _hash_rolling(symbols[starts[sequence] : starts[sequence + 1]], width, windows)
        total = 0.0
        for window in windows[:count]:
            slot = (window >> np.uint64(32)) & mask
            while keys[slot] != window and values[slot]:
                slot = (slot + np.uint64(1)) & mask
            total += values[slot] if values[slot] else 1.0
        scores[sequence] = total / count
    return scores
