"""Formats that one cell cannot settle: decimal marks, date orders and large integers' offsets.

Each chunk reports `Evidence`, which merges like a summary. The formats are resolved from the
merged evidence, so they do not depend on how files are cut into partitions.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from distad.config.number_format import PLAIN_NUMBERS, NumberFormat
from distad.config.parsing import DATE_ORDERS, ParseOptions
from distad.io import number_text
from distad.io.number_text import has_match, match_cells

# Integers above this lose digits as floats.
MAX_EXACT_INTEGER = 2**53
# An offset is a multiple of 2**32, which reveals no more of a column than its mean does.
_OFFSET_BITS = 32
# Over a wider range, in those multiples, rounding to a float is negligible.
_MAX_OFFSET_RANGE = 256
_SAMPLE_CELLS = 64
_NUMERIC_DATE = r"^\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})(\D|$)"
_ABOVE_TWELVE = r"(1[3-9]|[23]\d)"
_EXCLUDED_BY = {
    "dmy": rf"^\d\d?[-/.]{_ABOVE_TWELVE}[-/.]",
    "mdy": rf"^{_ABOVE_TWELVE}[-/.]",
    "ymd": rf"^\d[-/.]|^\d\d[-/.]({_ABOVE_TWELVE}[-/.]|\d\d?[-/.](\d{{4}}|3[2-9]|[4-9]\d))",
}


@dataclass(frozen=True)
class Evidence:
    """What some cells of one column show about its format.

    `point_count` and `comma_count` count the cells that are valid with only that decimal mark.
    `ambiguous_marks` occur in cells such as 1,234, which are valid with both. `symbols` has ""
    for cells with no currency or percent sign. `magnitudes` are the least and greatest integer
    above `MAX_EXACT_INTEGER`, in multiples of 2**32. `has_words` says that some cell is not a
    number in any format.
    """

    point_count: int = 0
    comma_count: int = 0
    ambiguous_marks: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()
    has_integers: bool = False
    is_decorated: bool = False
    excluded_date_orders: tuple[str, ...] = ()
    magnitudes: tuple[int, ...] = ()
    has_words: bool = False

    def merge(self, other: Self) -> Evidence:
        def merge_sets[Item: str | int](
            left: tuple[Item, ...], right: tuple[Item, ...]
        ) -> tuple[Item, ...]:
            return tuple(sorted({*left, *right}))

        return Evidence(
            self.point_count + other.point_count,
            self.comma_count + other.comma_count,
            merge_sets(self.ambiguous_marks, other.ambiguous_marks),
            merge_sets(self.symbols, other.symbols),
            self.has_integers or other.has_integers,
            self.is_decorated or other.is_decorated,
            merge_sets(self.excluded_date_orders, other.excluded_date_orders),
            merge_sets(self.magnitudes, other.magnitudes),
            self.has_words or other.has_words,
        )

    @classmethod
    def from_number_text(cls, column: pa.ChunkedArray) -> Self:
        cells = number_text.nullify_missing(column).drop_null()
        symbols = {""} if len(cells) else set()
        is_plain = bool(pc.all(match_cells(cells, number_text.NUMBER), min_count=0).as_py())
        if not is_plain and has_match(cells, number_text.SYMBOL):
            found = pc.extract_regex(cells, f"(?P<symbol>{number_text.SYMBOL})")
            symbols = set(pc.unique(pc.struct_field(found, "symbol").fill_null("")).to_pylist())
            cells = number_text.remove_symbol(cells, number_text.SYMBOL)
        cells = number_text.normalize_signs(cells)
        fits_point, fits_comma = (match_cells(cells, NumberFormat(mark).pattern) for mark in ".,")
        digits = cells.filter(match_cells(cells, r"^-?(\d{16,18}|[1-8]\d{18})$"))
        fits_both = cells.filter(pc.and_(fits_point, fits_comma))
        unfitting = cells.filter(pc.invert(pc.or_(fits_point, fits_comma)))
        return cls(
            point_count=pc.sum(fits_point, min_count=0).as_py() - len(fits_both),
            comma_count=pc.sum(fits_comma, min_count=0).as_py() - len(fits_both),
            ambiguous_marks=tuple(mark for mark in ",." if has_match(fits_both, f"[{mark}]")),
            symbols=tuple(sorted(symbols)),
            has_integers=has_match(fits_both, r"^[^.,]*$"),
            is_decorated=not is_plain,
            magnitudes=cls.from_integers(pc.cast(digits, pa.int64())).magnitudes,
            has_words=bool(pc.any(number_text.match_words(unfitting)).as_py()),
        )

    @classmethod
    def from_date_text(cls, column: pa.ChunkedArray) -> Self:
        cells = pc.utf8_trim_whitespace(column)
        dates = cells.filter(match_cells(cells, _NUMERIC_DATE))
        excluded = (order for order in DATE_ORDERS if has_match(dates, _EXCLUDED_BY[order]))
        return cls(excluded_date_orders=tuple(excluded))

    @classmethod
    def from_integers(cls, column: pa.ChunkedArray) -> Self:
        if not exceeds_float_precision(pc.min_max(column).as_py().values()):
            return cls()
        is_large = pc.greater_equal(pc.abs(column.cast(pa.float64(), safe=False)), 2.0**53)
        bounds = pc.min_max(column.filter(is_large)).as_py().values()
        return cls(magnitudes=tuple(sorted({bound >> _OFFSET_BITS for bound in bounds})))

    @property
    def decimal_mark(self) -> str | None:
        """The mark that most cells need. The other cells then fail to parse, and are named."""
        if not (self.point_count or self.comma_count):
            return None
        return "," if self.comma_count > self.point_count else "."

    @property
    def date_order(self) -> str | None:
        orders = [order for order in DATE_ORDERS if order not in self.excluded_date_orders]
        return orders[0] if len(orders) == 1 else None


NO_EVIDENCE = Evidence()


def exceeds_float_precision(bounds: Iterable[int | None]) -> bool:
    return any(abs(bound or 0) > MAX_EXACT_INTEGER for bound in bounds)


def may_hold_numeric_dates(column: pa.ChunkedArray) -> bool:
    """Whether the first cells that are not empty include a date such as 01/02/2024."""
    sample = number_text.nullify_missing(column[:_SAMPLE_CELLS]).drop_null()
    return has_match(sample if len(sample) else column, _NUMERIC_DATE)


@dataclass(frozen=True)
class ChunkEvidence:
    """`columns` has the evidence of a chunk's columns, by `match_key`, where there is any.

    `has_decimal_points` says that the reader has parsed some column of text as floats.
    `separator` is that of a CSV file, which hints at the meaning of 1.234.
    """

    columns: dict[str, Evidence] = field(default_factory=dict)
    has_decimal_points: bool = False
    separator: str = ","


@dataclass(frozen=True)
class ColumnFormat:
    """`offset` is subtracted before a column becomes floats.

    `ambiguous_mark` is a point or comma whose meaning no cell settles.
    """

    numbers: NumberFormat = PLAIN_NUMBERS
    date_order: str | None = None
    offset: int = 0
    ambiguous_mark: str = ""
    is_decorated: bool = False

    def describe(self) -> Iterable[str]:
        """The assumptions, as phrases that precede the names of the columns."""
        if self.numbers.decimal == ",":
            yield "read decimal commas in"
        elif self.is_decorated and not self.numbers.symbol:
            yield "read thousands separators or signs in"
        if self.numbers.symbol:
            is_percent = self.numbers.symbol == "%"
            yield "read percentages as fractions in" if is_percent else "ignored the currency of"
        if self.date_order:
            yield f"read dates in the order {self.date_order} in"
        if self.offset:
            yield f"subtracted {self.offset}, to keep every digit, from"


type Formats = dict[str, ColumnFormat]


@dataclass
class FileEvidence:
    """The merged evidence of the chunks of one file, table or stream."""

    columns: dict[str, Evidence] = field(default_factory=dict)
    decimal_marks: set[str] = field(default_factory=set)
    separator: str = ","
    chunk_count: int = 0
    text_chunk_counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))

    def add(self, chunk: ChunkEvidence) -> None:
        self.separator = chunk.separator
        self.chunk_count += 1
        if chunk.has_decimal_points:
            self.decimal_marks.add(".")
        for key, evidence in chunk.columns.items():
            self.columns[key] = self.columns.get(key, NO_EVIDENCE).merge(evidence)
            self.text_chunk_counts[key] += 1

    def get_decimal_marks(self) -> set[str]:
        marks = (evidence.decimal_mark for evidence in self.columns.values())
        return self.decimal_marks | set(filter(None, marks))


def resolve_offsets(magnitudes: Mapping[str, set[int]]) -> dict[str, int]:
    """An offset, common to all sites, for each column of large integers that lie close together."""
    return {
        key: min(found) << _OFFSET_BITS
        for key, found in magnitudes.items()
        if max(found) - min(found) <= _MAX_OFFSET_RANGE
    }


def resolve_formats(
    files: Sequence[FileEvidence], parse_options: ParseOptions, offsets: Mapping[str, int]
) -> list[Formats]:
    """The formats of each file of one site.

    The evidence of a column in its own file comes first. Then come the file's other columns, for
    the decimal mark, and last the site's other files.
    """
    site_marks = set().union(*(file.get_decimal_marks() for file in files))
    site_columns = {
        key: reduce(Evidence.merge, (file.columns.get(key, NO_EVIDENCE) for file in files))
        for key in {key for file in files for key in file.columns}
    }
    resolved = []
    for file in files:
        formats, file_marks = {}, file.get_decimal_marks()
        for key, evidence in file.columns.items():
            # In the chunks that have no evidence for it, the reader has parsed the column.
            has_integers = evidence.has_integers or file.text_chunk_counts[key] < file.chunk_count
            is_point_decimal = file.separator == "," or not (file.separator == ";" or has_integers)
            is_default = evidence.ambiguous_marks == (".",) and is_point_decimal
            decimal = (
                parse_options.number_format.decimal
                or evidence.decimal_mark
                or _get_only(file_marks)
                or ("." if is_default or not evidence.ambiguous_marks else _get_only(site_marks))
            )
            numbers = PLAIN_NUMBERS
            is_pending = evidence.ambiguous_marks and (decimal == "," or file.separator != ",")
            if decimal and (evidence.is_decorated or is_pending):
                symbol = _choose_symbol(site_columns[key].symbols)
                numbers = NumberFormat(decimal, parse_options.thousands, symbol)
            formats[key] = ColumnFormat(
                numbers,
                evidence.date_order or site_columns[key].date_order,
                is_decorated=evidence.is_decorated,
                ambiguous_mark="" if decimal else evidence.ambiguous_marks[0],
            )
        for key, offset in offsets.items():
            formats[key] = replace(formats.get(key, ColumnFormat()), offset=offset)
        resolved.append({key: each for key, each in formats.items() if each != ColumnFormat()})
    return resolved


def _get_only(marks: set[str]) -> str | None:
    return next(iter(marks)) if len(marks) == 1 else None


def _choose_symbol(symbols: tuple[str, ...]) -> str:
    """A column's only symbol. 5 beside 5% has two readings, so a percent sign must be on all."""
    signs = list(filter(None, symbols))
    return signs[0] if len(signs) == 1 and symbols != ("", "%") else ""
