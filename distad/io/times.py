"""Timestamps, however they are written, as instants."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Bools, Floats, Ints
from distad.config.parsing import DATE_ORDERS
from distad.errors import AmbiguousInput, InputError, require
from distad.io import number_text, text
from distad.io.chunk import is_numeric

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: number
    for number, name in enumerate(_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_PARTS = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?P<a>\d{1,4}|[a-z]{3,9})[-/. ]+(?P<b>\d{1,2}|[a-z]{3,9})(?:[-/., ]+(?P<c>\d{1,4}))?"
    r"(?:(?:[t:_]|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\pZ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt)? ?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)
_MONTH_NAME = f"({'|'.join(_MONTHS)})"
# Stricter than `_PARTS`, which also matches bands and codes such as 10-20 and 4711-2.
_DATE_START = (
    r"(?i)^((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?("
    rf"\d{{4}}[-/. ]+(\d\d?|{_MONTH_NAME})[-/. ]+\d\d?"
    rf"|(\d\d?|{_MONTH_NAME})[-/. ]+(\d\d?|{_MONTH_NAME})[-/., ]+(\d{{4}}|\d\d)"
    r"|(19|20)\d\d[-/](0[1-9]|1[0-2])$)($|[t:_, ])"
)
ANY_ORDER = (None, *DATE_ORDERS)
_OFFSET = r"(?i)\s*(z|utc|gmt)?\s*([-+]\d\d(:?\d\d)?)?$"
_FIRST_YEAR_OF_TWO_DIGITS = 1969


@dataclass(frozen=True)
class Times:
    """`values` are plain numbers, or with `is_clock` whole microseconds since 1970; NaN is none.

    With a `zone` they count from 1970 in UTC. Without, they are wall-clock readings.
    """

    values: Floats
    is_clock: bool
    zone: str | None = None


def is_temporal(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)


def match_dates(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A mask of the trimmed cells that start like a date, valid or not."""
    # Arrow compiles a pattern at each call, and this spares most text the long one.
    may_match = number_text.match_cells(cells, r"\d[-/., ]")
    return number_text.match_cells(cells, _DATE_START) if pc.any(may_match).as_py() else may_match


def list_valid_orders(cells: pa.ChunkedArray) -> tuple[tuple[str | None, ...], bool]:
    """Those of `ANY_ORDER` in which all these trimmed dates parse, and whether they have zones."""
    if (timestamps := _cast_iso_text(cells)) is not None:
        return ANY_ORDER, bool(getattr(timestamps.type, "tz", None))
    orders, is_zoned = [], False
    with suppress(InputError):
        parts = _Parts(pa.chunked_array([cells.unique()]), "")
        is_zoned = parts.is_zoned()
        parts.count_microseconds()
        for order in ANY_ORDER:
            with suppress(InputError):
                parts.count_days(order)
                orders.append(order)
    return tuple(orders), is_zoned


def parse_times(
    column: pa.ChunkedArray, name: str, date_order: str | None = None, role: str = "--time"
) -> Times:
    """Each cell is read on its own, so neither the result nor an error depends on the split.

    `role` precedes the column's name in errors.
    """
    column, label = text.decode_column(column), f"{role} {name!r}"
    if text.is_text(column.type):
        column = _from_text(number_text.nullify_missing(column), label, date_order)
    if is_numeric(column.type) or pa.types.is_null(column.type):
        return Times(pc.cast(column, pa.float64(), safe=False).to_numpy(), is_clock=False)
    require(is_temporal(column.type), f"{label} holds {column.type}, not timestamps or numbers")
    zone = getattr(column.type, "tz", None)
    ticks = pc.cast(column, pa.timestamp("us", zone), safe=False).cast(pa.int64())
    return Times(ticks.to_numpy().astype(np.float64), is_clock=True, zone=zone)


def parse_local_times(
    column: pa.ChunkedArray, name: str, date_order: str | None
) -> tuple[Times, Floats]:
    """The times, and the microseconds by which the local clock was ahead of each."""
    times = parse_times(column, name, date_order)
    if times.zone is None:
        return times, np.zeros(len(column))
    if pa.types.is_timestamp(column.type):
        local = pc.local_timestamp(column)
    else:
        local = pc.replace_substring_regex(
            number_text.nullify_missing(column.cast(pa.string())), _OFFSET, ""
        )
    return times, np.nan_to_num(parse_times(local, name, date_order).values - times.values)


def _cast_iso_text(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The cells as numbers or timestamps, if Arrow can parse them."""
    for kind in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            cells.drop_null()[:16].cast(kind)  # A failing cast is slow, so try a few cells first.
            return cells.cast(kind)
    return None


def _from_text(cells: pa.ChunkedArray, label: str, date_order: str | None) -> pa.ChunkedArray:
    if (parsed := _cast_iso_text(cells)) is not None:
        return parsed
    parts = _Parts(cells.drop_null(), label)
    kind = pa.timestamp("us", "UTC" if parts.is_zoned() else None)
    is_missing = cells.is_null().to_numpy()
    ticks = np.zeros(len(cells), np.int64)
    ticks[~is_missing] = parts.count_days(date_order) * 86_400_000_000 + parts.count_microseconds()
    return pa.chunked_array([pa.array(ticks, kind, mask=is_missing)])


class _Parts:
    """Dates and times taken apart. pandas would swap day and month where one order fails."""

    def __init__(self, cells: pa.ChunkedArray, label: str) -> None:
        self._label = label
        self._parts = pc.extract_regex(pc.ascii_lower(cells), _PARTS).combine_chunks()
        self._require_valid(self._parts.null_count == 0)

    def _require_valid(self, are_valid: Bools | bool, advice: str = "") -> None:
        advice = advice or "write them like 2024-01-31 17:30:00"
        require(np.all(are_valid), f"{self._label} has cells that are not dates; {advice}")

    def _get_length(self, part: str) -> Ints:
        return pc.binary_length(self._parts.field(part)).to_numpy()

    def _match_part(self, part: str, value: str) -> Bools:
        return pc.equal(self._parts.field(part), value).to_numpy(zero_copy_only=False)

    def has(self, part: str) -> Bools:
        return self._get_length(part) > 0

    def is_zoned(self) -> bool:
        has_zone = self.has("zone") | self.has("sign")
        require(
            has_zone.all() or not has_zone.any(),
            f"{self._label} gives an offset from UTC in some rows and not in others",
        )
        return bool(has_zone.any())

    def _parse_number(self, part: str) -> Ints:
        """Zero where the part is absent or a word."""
        cells = self._parts.field(part)
        return pc.if_else(pc.ascii_is_decimal(cells), cells, "0").cast(pa.int64()).to_numpy()

    def _parse_month_name(self, part: str) -> Ints:
        indices = pc.index_in(self._parts.field(part), pa.array(list(_MONTHS)))
        return pa.array(list(_MONTHS.values())).take(indices).fill_null(0).to_numpy()

    def count_days(self, order: str | None) -> Ints:
        """Since 1970."""
        named_a, named_b = self._parse_month_name("a"), self._parse_month_name("b")
        a, b, c = (
            self._parse_number("a") + named_a,
            self._parse_number("b") + named_b,
            self._parse_number("c"),
        )
        starts_with_year = (self._get_length("a") == 4) & (named_a == 0)
        ends_with_year = self._get_length("c") == 4
        self._require_valid(starts_with_year | ends_with_year | (self._get_length("c") == 2))
        is_named = (named_a > 0) | (named_b > 0)
        is_settled = ends_with_year & ((a > 12) | (b > 12) | (a == b))
        if not (order or np.all(starts_with_year | is_named | is_settled)):
            raise AmbiguousInput(
                f"{self._label} has dates that could be day or month first; "
                "say which with --date-order dmy or --date-order mdy"
            )
        year_first = starts_with_year | ((order == "ymd") & ~ends_with_year & (named_a == 0))
        month_first = np.where(is_named, named_a > 0, order == "mdy" if order else b > 12)
        year = np.where(year_first, a, c)
        pivot = _FIRST_YEAR_OF_TWO_DIGITS
        year = np.where(starts_with_year | ends_with_year, year, pivot + (year - pivot) % 100)
        month = np.where(month_first & ~year_first, a, b)
        day = np.where(year_first, c + ~self.has("c"), np.where(month_first, b, a))
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        dates = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
        self._require_valid(
            (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months),
            f"is --date-order {order} right?" if order else "",
        )
        return dates.astype(np.int64)

    def count_microseconds(self) -> Ints:
        """Since midnight, less the offset from UTC."""
        hour, minute, second = map(self._parse_number, ("hour", "minute", "second"))
        is_halved = self.has("half")
        self._require_valid((hour <= np.where(is_halved, 12, 24)) & (minute < 60) & (second <= 60))
        hour = np.where(is_halved, hour % 12 + 12 * self._match_part("half", "pm"), hour)
        offset = 60 * self._parse_number("hours") + self._parse_number("minutes")
        minutes = 60 * hour + minute + np.where(self._match_part("sign", "-"), offset, -offset)
        digits = pc.utf8_slice_codeunits(pc.ascii_rpad(self._parts.field("fraction"), 6, "0"), 0, 6)
        return (60 * minutes + second) * 1_000_000 + digits.cast(pa.int64()).to_numpy()
