"""Telling bands such as "2", "3 years" and "more than 7" from numbers with a few bad cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from distad.aggregation.aggregator import Aggregator
from distad.io import number_text, text
from distad.io.categories import read_categories
from distad.io.chunk import Chunk, is_numeric
from distad.io.columns import match_key
from distad.io.profiles import DistinctCount, TableProfile

_MAX_BANDS = 20
# Fewer words than this, as a count or as a fraction of the cells, may be mistakes.
_MIN_WORD_COUNT, _MIN_WORD_FRACTION = 5, 0.05
_BAND_WORDING = (
    r"(?i)[<>\x{2264}\x{2265}]|\d ?\+|\d ?(-|\x{2013}|to|\.\.) ?\d"
    r"|(^|[^a-z])(more|less|fewer|over|under|above|below|least|most|up|plus)($|[^a-z])"
)


@dataclass(frozen=True)
class WordCounts:
    """The cells that are not numbers in any format, and those of them worded like a band."""

    word_count: int
    band_count: int

    @classmethod
    def from_cells(cls, column: pa.ChunkedArray) -> Self:
        if is_numeric(column.type):
            return cls(0, 0)
        cells = number_text.nullify_missing(
            text.decode_column(column).cast(pa.string())
        ).drop_null()
        words = cells.filter(number_text.match_words(cells))
        band_count = pc.sum(number_text.match_cells(words, _BAND_WORDING), min_count=0).as_py()
        return cls(len(words), band_count)

    def merge(self, other: Self) -> WordCounts:
        return WordCounts(self.word_count + other.word_count, self.band_count + other.band_count)

    async def aggregate(self, aggregator: Aggregator) -> WordCounts:
        counts = await aggregator.add("words and bands", [self.word_count, self.band_count])
        return WordCounts(*counts.tolist())


def profile_bands(chunk: Chunk, names: Sequence[str]) -> TableProfile:
    keys = {match_key(c.name): c.name for c in chunk.columns() if not c.is_opaque}
    present = {key: keys[key] for key in map(match_key, names) if key in keys}
    return TableProfile(
        len(chunk),
        {key: WordCounts.from_cells(chunk.read([name])[0]) for key, name in present.items()},
        {key: DistinctCount.from_hashes(read_categories(chunk, n)) for key, n in present.items()},
    )


def has_bands(words: WordCounts, distinct: DistinctCount) -> bool:
    """Whether a few values recur, among them words that are too regular to be mistakes."""
    value_count, cell_count = int(distinct.estimate_count()), distinct.cell_count
    if not words.word_count or value_count > min(_MAX_BANDS, cell_count / 2):
        return False
    is_frequent = words.word_count >= max(_MIN_WORD_COUNT, _MIN_WORD_FRACTION * cell_count)
    # A sensor that is mostly "offline" also has few values, but its numbers do not recur.
    has_lone_numbers = 0 < cell_count - words.word_count < 2 * (value_count - 1)
    if is_frequent:
        return words.band_count > 0 or not has_lone_numbers
    return words.band_count == words.word_count
