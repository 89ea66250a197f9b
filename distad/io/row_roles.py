"""Which of a table's first records are titles, the header, units and data."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from distad.io.number_text import NULL_VALUES

type Fields = Sequence[str]
type CellKind = Literal["missing", "number", "date", "word"]

_DATE = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ][a-zA-Z]{3}[- ]\d\d|\d\d?:\d\d"
)
_NUMBER = re.compile(
    r"[-+(\u2212]?[$\xa3-\xa5\u20a0-\u20bf]?[.,]?\d(?:[\d.,'\u2019\xa0\u202f]| (?=\d{3}))*"
    r"(?:[eE][-+]?\d+)?(?:[-)]|\s?[$%\u20a0-\u20bf])?|[-+]?(?i:inf|infinity)"
)
_MISSING = frozenset(NULL_VALUES)
_MIN_AXIS_NAMES = 8
_YEARS = range(1800, 2200)


def classify_cell(cell: str) -> CellKind:
    if cell in _MISSING:
        return "missing"
    return "date" if _DATE.match(cell) else "number" if _NUMBER.fullmatch(cell) else "word"


def has_values(fields: Fields) -> bool:
    """Whether some field is a number or a date."""
    return any(classify_cell(cell) in ("number", "date") for cell in fields)


def find_header_index(records: Sequence[Fields]) -> int:
    """The number of title records: those above a wider record of names."""
    index, widest = 0, sum(map(bool, records[0]))
    for candidate, fields in enumerate(records[1:-1], 1):
        filled_count, body = sum(map(bool, fields)), records[candidate + 1 :]
        # A header may leave one name out, as above an index.
        is_padded = len(fields) == len(records[index])
        if filled_count > widest + is_padded and _is_names(fields, body, is_padded):
            index = candidate
        widest = max(widest, filled_count) if index != candidate else filled_count
    return index


def _is_names(fields: Fields, body: Sequence[Fields], is_padded: bool) -> bool:
    """Whether a record could head `body`. Above only text, its field count must show that."""
    above_numbers = [fields[index] for index in _find_columns(body, "number", len(fields))]
    if not above_numbers:
        return not (is_padded or has_values(fields)) and len(body[-1]) == len(fields)
    kinds = {classify_cell(cell) for cell in above_numbers if cell}
    numbers = _parse_floats(above_numbers)
    return kinds == {"word"} or (bool(numbers) and _is_numbering(numbers))


def is_header(fields: Fields, body: Sequence[Fields]) -> bool | None:
    """Whether the first record names the columns of `body`, or None if it has both readings."""
    if not has_values(fields):
        return True
    kinds = list(map(classify_cell, fields))
    numbers = _parse_floats(fields)
    dates = _find_columns(body, "date", len(fields)) if body else range(len(fields) * bool(numbers))
    if any(kinds[index] == "date" for index in dates):
        return False
    if not numbers or _is_numbering(numbers):
        return True
    columns = _find_columns(body, "number", len(fields))
    is_increasing = all(left < right for left, right in pairwise(numbers))
    is_whole = all(number.is_integer() for number in numbers)
    if any(kinds[index] == "word" for index in columns):
        return is_increasing or (is_whole and 2 * len(numbers) < len(fields)) or None
    indices = [index for index, kind in enumerate(kinds) if kind == "number"]
    if body and all(_is_typical(fields[index], _get_cells(body, index)) for index in indices):
        return False
    if is_increasing and len(numbers) >= _MIN_AXIS_NAMES:  # Such as wavelengths.
        return True
    if is_increasing and is_whole:
        return 2 * len(numbers) < len(fields) or len(numbers) == 1 < len(fields) or None
    return False


def is_units_row(fields: Fields, body: Sequence[Fields]) -> bool:
    """Whether a record has words or dashes above the numbers of `body`, and none of its cells."""
    if has_values(fields):
        return False
    above = {fields[index] for index in _find_columns(body, "number", len(fields))} - {""}
    recurs = (cell and cell in _get_cells(body, index) for index, cell in enumerate(fields))
    has_units = above == {"-"} or "word" in map(classify_cell, above)
    return has_units and not any(recurs)


def _get_cells(body: Sequence[Fields], index: int) -> list[str]:
    return [fields[index] for fields in body if index < len(fields)]


def _find_columns(body: Sequence[Fields], kind: CellKind, column_count: int) -> list[int]:
    """The columns in which at least half of the cells that have a value are of this kind."""

    def is_mostly_kind(index: int) -> bool:
        kinds = list(map(classify_cell, _get_cells(body, index)))
        return 2 * kinds.count(kind) >= max(1, len(kinds) - kinds.count("missing"))

    return list(filter(is_mostly_kind, range(column_count)))


def _parse_floats(cells: Fields) -> list[float]:
    """The rough values of the numbers, taking the last point or comma for the decimal mark."""
    numbers = []
    for cell in cells:
        if classify_cell(cell) == "number":
            digits = re.sub(r"[.,](?=.*[.,])|[^\d.,]", "", re.split(r"[eE]", cell)[0])
            numbers.append(float(digits.replace(",", ".") or "inf") * (-1 if "-" in cell[0] else 1))
    return numbers


def _is_numbering(numbers: Sequence[float]) -> bool:
    """Whether the numbers count up from 0 or 1, or through years."""
    is_consecutive = all(right - left == 1 for left, right in pairwise(numbers))
    starts = (0, 1, *_YEARS) if len(numbers) > 1 else (0,)
    return is_consecutive and numbers[0] in starts


def _is_typical(cell: str, column: Fields) -> bool:
    """Whether a number lies within one range's width of the column's range."""
    (number,), numbers = _parse_floats([cell]), _parse_floats(column)
    if not numbers:
        return False
    width = max(numbers) - min(numbers)
    return min(numbers) - width <= number <= max(numbers) + width
