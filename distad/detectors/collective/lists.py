"""Sequences that are given as Python lists."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from distad.arrays import Ints
from distad.detectors.collective.sequences import Sequences, compute_offsets
from distad.detectors.collective.symbols import hash_cells
from distad.errors import InputError
from distad.kernels.parallel import split_range
from distad.sites import Sites
from distad.sites.shuffle import hold_values
from distad.sites.sources import is_by_site

LISTS_COLUMN = "sequence"
_LISTS = (list, tuple, np.ndarray)
_LENGTHS_SAMPLED = 1000


def is_nested_list(data: Any) -> bool:
    return isinstance(data, _LISTS) and (len(data) == 0 or isinstance(data[0], _LISTS))


def convert_to_tables(data: Any) -> Any:
    """Convert lists of symbols to tables. Other `data` is returned unchanged."""
    if is_by_site(data):
        return {site: convert_to_tables(part) for site, part in data.items()}
    if _is_text_lines(data):
        return pa.table({LISTS_COLUMN: pa.array(data, pa.string())})
    return pa.table({LISTS_COLUMN: convert_to_list_array(data)}) if is_nested_list(data) else data


def _is_text_lines(data: Any) -> bool:
    """Whether `data` is a list of space-separated symbol strings, and not a list of paths."""
    if not (isinstance(data, list) and all(isinstance(line, str) for line in data)):
        return False
    is_spaced = 2 * sum(" " in line for line in data) > len(data)
    return is_spaced and not any(
        "." in line or "/" in line or Path(line[:200]).exists() for line in data[:9]
    )


def convert_to_list_array(lists: Any) -> pa.Array:
    if not all(issubclass(kind, _LISTS) for kind in set(map(type, lists))):
        raise InputError("each sequence must be a list of symbols")
    try:
        return pa.array(list(lists))
    except pa.ArrowException, OverflowError:  # The symbols are of several types.
        return pa.array([[str(s) for s in symbols if s is not None] for symbols in lists])


def split_into_batches(lists: Any, batch_size: int) -> Sites:
    """Partitions of `Sequences`, so that one thread can convert while another scores."""
    sample = lists[:: 1 + len(lists) // _LENGTHS_SAMPLED]
    size = batch_size * len(sample) // (1 + sum(len(s) for s in sample if isinstance(s, _LISTS)))
    batches = hold_values([lists[span] for span in split_range(len(lists), size)])
    return batches.address(_convert_batch, [part.ids.start for part in batches.partitions])


def _convert_batch(lists: Any, first_id: int) -> Sequences:
    """Joining strings or small integers is several times faster than converting each symbol."""
    if set(map(type, lists)) <= {list, tuple}:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        with suppress(TypeError, ValueError):
            lines = pa.array(list(map(" ".join, lists)), pa.large_string())
            if _is_round_trip(
                lines, sequences := Sequences.from_cells(lines, LISTS_COLUMN), lengths
            ):
                return sequences.renumber(first_id)
        if type(next(filter(None, lists), [None])[0]) is int:
            with suppress(TypeError, ValueError):
                codes = np.frombuffer(b"".join(map(bytes, lists)), np.uint8)
                symbols = hash_cells(pa.chunked_array([np.arange(256)]), LISTS_COLUMN).take(codes)
                return Sequences(
                    symbols, compute_offsets(lengths), first_id + np.arange(len(lists))
                )
    return Sequences.from_cells(convert_to_list_array(lists), LISTS_COLUMN).renumber(first_id)


def _is_round_trip(lines: pa.Array, sequences: Sequences, lengths: Ints) -> bool:
    """Whether splitting `lines` recovered exactly the symbols that were joined."""
    data = np.frombuffer(lines.buffers()[2] or b"", np.int8)
    # As signed bytes, non-ASCII values are negative and so are counted as separators.
    n_separators = np.count_nonzero(data <= ord(" ")) + np.count_nonzero(data == ord("["))
    return n_separators == (lengths - 1).clip(0).sum() and np.array_equal(
        sequences.lengths, lengths
    )
