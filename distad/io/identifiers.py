"""Profiles of a chunk's default features, which show whether they identify rows."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from distad.arrays import Ints
from distad.io import number_text, text
from distad.io.categories import read_categories
from distad.io.chunk import Chunk
from distad.io.columns import list_default_features, match_key
from distad.io.counters import PowerSums, ResidueCounts
from distad.io.dates import starts_with_dates
from distad.io.profiles import DistinctCount, TableProfile

_MIN_TEXT_CELLS = 20
_MIN_UNIQUE_FRACTION = 0.8


def profile_identifiers(chunk: Chunk, with_text: bool, takes_dates: bool) -> TableProfile:
    """`PowerSums` of the columns of integers and, `with_text`, a `DistinctCount` of the text."""
    integers = _read_integers(chunk, list_default_features(chunk.list_integer_columns()))
    others = [c for c in chunk.columns() if not (c.numeric or c.is_opaque)] if with_text else []
    names: Sequence[str] = list_default_features(others, with_categories=True)
    if names and takes_dates:
        heads = zip(names, chunk.read_heads(names), strict=True)
        names = [name for name, head in heads if not starts_with_dates(head)]
    return TableProfile(
        len(chunk),
        {key: PowerSums.from_integers(values) for key, values in integers},
        {match_key(n): DistinctCount.from_hashes(read_categories(chunk, n)) for n in names},
    )


def profile_residues(chunk: Chunk, names: Sequence[str]) -> TableProfile:
    counts = {key: ResidueCounts.from_integers(each) for key, each in _read_integers(chunk, names)}
    return TableProfile(len(chunk), counts)


def _read_integers(chunk: Chunk, names: Sequence[str]) -> Iterator[tuple[str, Ints]]:
    """By `match_key`, those of the columns that hold an integer in every row."""
    for name in names:
        (cells,) = chunk.read([name])
        if text.is_text(cells.type):
            cells = number_text.parse_numbers(cells, chunk.parse_options.number_format)
        if cells is not None and pa.types.is_integer(cells.type) and not cells.null_count:
            yield match_key(name), cells.to_numpy()


def is_nearly_unique(distinct: DistinctCount) -> bool:
    count = distinct.cell_count
    return count >= _MIN_TEXT_CELLS and distinct.estimate_count() >= _MIN_UNIQUE_FRACTION * count
