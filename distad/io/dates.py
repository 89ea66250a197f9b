"""Dates as features: which columns hold them, and their values in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Floats
from distad.errors import require
from distad.io import number_text, text
from distad.io.chunk import Chunk
from distad.io.columns import match_key
from distad.io.times import ANY_ORDER, is_temporal, list_valid_orders, match_dates, parse_times

MIXED_ZONES = "only some of its times have a time zone"


@dataclass(frozen=True)
class DateEvidence:
    """What one chunk's cells show about one column. Empty cells are not counted.

    `valid_orders` are the date orders under which every cell parses; None stands for no order.
    """

    date_count: int = 0
    other_count: int = 0
    valid_orders: tuple[str | None, ...] = ()
    is_zoned: bool = False


def collect_date_evidence(chunk: Chunk) -> dict[str, DateEvidence]:
    """By `match_key`, for each column that is neither numeric nor empty."""
    names = [c.name for c in chunk.columns() if not (c.numeric or c.is_boolean or c.is_opaque)]
    if not (names and len(chunk)):
        return {}
    evidence = {
        match_key(name): _inspect_column(chunk, name, text.decode_column(head))
        for name, head in zip(names, chunk.read_heads(names), strict=True)
    }
    return {key: each for key, each in evidence.items() if each.date_count or each.other_count}


def _inspect_column(chunk: Chunk, name: str, head: pa.ChunkedArray) -> DateEvidence:
    if is_temporal(head.type):
        date_count = pc.count(chunk.read([name])[0]).as_py()
        return DateEvidence(date_count, 0, ANY_ORDER, bool(getattr(head.type, "tz", None)))
    if not text.is_text(head.type):
        return DateEvidence(other_count=pc.count(head).as_py())
    sample = number_text.nullify_missing(head).drop_null()
    if len(sample) and not pc.any(match_dates(sample)).as_py():
        return DateEvidence(other_count=len(chunk) * len(sample) // len(head))
    cells = number_text.nullify_missing(text.decode_column(chunk.read([name])[0])).drop_null()
    date_count = pc.sum(match_dates(cells), min_count=0).as_py()
    if date_count < len(cells):
        return DateEvidence(date_count, len(cells) - date_count)
    return DateEvidence(date_count, 0, *list_valid_orders(cells))


def starts_with_dates(head: pa.ChunkedArray) -> bool:
    """Whether most of a column's first cells are dates."""
    head = text.decode_column(head)
    if not text.is_text(head.type):
        return is_temporal(head.type)
    return (pc.mean(match_dates(number_text.nullify_missing(head))).as_py() or 0) > 0.5


def has_dates(evidence: Sequence[DateEvidence]) -> bool:
    """Whether most cells of a column look like dates."""
    return sum(each.date_count - each.other_count for each in evidence) > 0


def explain_unreadable(
    evidence: Sequence[DateEvidence], orders: Sequence[str | None]
) -> str | None:
    """Why a column of dates will not parse, where `orders` has the date order of each chunk."""
    for each, order in zip(evidence, orders, strict=True):
        if each.valid_orders and order is None and order not in each.valid_orders:
            return "its dates could be day or month first; say which with --date-order"
        if order not in each.valid_orders:
            return "some of its cells are not valid dates"
    if len({each.is_zoned for each in evidence}) > 1:
        return MIXED_ZONES
    return None


def read_seconds(chunk: Chunk, name: str) -> Floats:
    """Seconds since 1970, with NaN in empty cells. A time with no zone is taken as UTC."""
    label = f"{chunk.source or 'the table'}: column"
    times = parse_times(*chunk.read_time_column(name), label)
    require(
        times.is_clock or np.isnan(times.values).all(), f"{label} {name!r} holds numbers, not dates"
    )
    return times.values / 1e6
