"""Numbers written as text: which cells look like numbers, and their values in a given format."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Bools
from distad.config.number_format import PLAIN_NUMBERS, SPACE, NumberFormat
from distad.io import text

NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
SYMBOL = r"[$%\xa3-\xa5\x{20a0}-\x{20bf}]"
# Arrow compiles a pattern at each call, and Unicode's classes would make that take milliseconds.
_UNIT = r"[$%a-z\x{80}-\x{ffff}]"
_CURRENCY = r"([a-z]{0,2}[$\xa2-\xa5\x{20a0}-\x{20bf}]|usd|eur|gbp|chf|jpy|cad|aud|inr|kr|rs\.?)"
_DIGIT = r"[\d\x{ff10}-\x{ff19}]"
_POINT = r"[.,\x{ff0e}]"
_DIGITS = rf"[.,]?{_DIGIT}+(([,'_\x{{2019}}]|{SPACE})\d{{2,3}}|\.\d{{3}})*({_POINT}{_DIGIT}*)?"
# What a person would read as a number: 1,5 and 1 200 and $3 and (4) and 5% and 6 kg and <7.
_DECORATED = (
    rf"(?i)^[='\x22(<>~\x{{2264}}\x{{2265}}]* ?[-+\x{{2212}}\x{{2013}}\x{{ff0d}}]?"
    rf"{_CURRENCY}?{SPACE}*[-(]?"
    rf"{_DIGITS}([de][-+]?\d+)?-?( ?{_UNIT}+(/{_UNIT}+)?[.23]?)?[)'\x22*]?$"
)
_LOOKALIKE = r"(?i)^(\d+(st|nd|rd|th)|\d{1,3}(\.\d{1,3}){3}|\d+ ?[ap]m)$"
_GROUPED_BY_POINT = r"^(0|[-+]?[1-9]\d{0,2}(\.\d{3})?)$"
_CAUSES = {
    "decimal commas; read them with --decimal ,": r"^[-+]?\d*,\d+([eE][-+]?\d+)?$",
    "thousands commas; read them with --thousands ,": r"^[-+]?\d{1,3}(,\d{2,3})+(\.\d+)?$",
    "thousands points; read them with --thousands .": r"^[-+]?\d{1,3}(\.\d{3})+(,\d+)?$",
    "spaces between thousands; read them with --thousands space": r"^[-+]?\d+\pZ\d{3}",
    'apostrophes between thousands; read them with --thousands "\'"': r"^[-+]?\d+['\x{2019}]\d{3}",
    "decimal points, which --decimal . reads": r"^[-+]?\d*\.\d+$",
}
_SPREADSHEET_ERRORS = ["#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"]
_SPREADSHEET_ERRORS += ["#CALC!", "#ERROR!", "#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#VALEUR!"]
NULL_VALUES = [*text.MISSING_AS_TYPED, *_SPREADSHEET_ERRORS]
_SAMPLE_CELLS = 2048
_INVALID = "x"


def match_cells(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, pattern)


def has_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(match_cells(cells, pattern)).as_py())


def nullify_missing(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trim the cells, and make missing values and spreadsheet errors null."""
    cells = text.without_missing(column)
    return pc.if_else(pc.is_in(cells, pa.array(_SPREADSHEET_ERRORS)), None, cells)


def normalize_signs(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Write negative numbers with a leading hyphen, and full-width characters as ASCII."""
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = pc.replace_substring(cells, "\u2212", "-")
        # NFKC on any other cell would turn a superscript into a digit.
        is_full_width = match_cells(cells, r"^[ -~\x{ff01}-\x{ff5e}]*$")
        cells = pc.if_else(is_full_width, pc.utf8_normalize(cells, "NFKC"), cells)
    if pc.any(pc.or_(pc.ends_with(cells, ")"), pc.ends_with(cells, "-"))).as_py():
        cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")
    return cells


def remove_symbol(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    """Remove a currency or percent sign that precedes or follows the digits."""
    prefix, suffix = rf"^([-+(]?){pattern}{SPACE}*", rf"{SPACE}*{pattern}(\)?)$"
    return pc.replace_substring_regex(cells, f"{prefix}|{suffix}", r"\1\2")


def normalize_numbers(cells: pa.ChunkedArray, number_format: NumberFormat) -> pa.ChunkedArray:
    """Write trimmed cells as -1234.5. A cell that does not fit the format will not parse."""
    if number_format.symbol:
        cells = remove_symbol(cells, re.escape(number_format.symbol))
    cells = normalize_signs(cells)
    if number_format.decimal is None:
        return cells
    is_valid = match_cells(cells, number_format.pattern)
    if has_match(cells, number_format.group_pattern):
        cells = pc.replace_substring_regex(cells, number_format.group_pattern, "")
    return pc.if_else(is_valid, pc.replace_substring(cells, ",", "."), _INVALID)


def parse_numbers(column: pa.ChunkedArray, number_format: NumberFormat) -> pa.ChunkedArray | None:
    """The text as integers or floats, or None if a cell is neither a number nor missing."""
    numbers = None if number_format.decimal == "," else _cast_numbers(column)
    if numbers is None:
        numbers = _cast_numbers(normalize_numbers(nullify_missing(column), number_format))
    if numbers is not None and number_format.symbol == "%":
        return pc.divide(numbers.cast(pa.float64(), safe=False), 100)
    return numbers


def infer_column(
    column: pa.ChunkedArray, number_format: NumberFormat = PLAIN_NUMBERS
) -> tuple[pa.ChunkedArray, bool]:
    """The text as numbers or booleans where that loses nothing, and whether it is numeric."""
    numbers = None if number_format.decimal == "," else _cast_numbers(column)
    if numbers is not None and not _is_code(column, numbers):
        return numbers, numbers.null_count < len(numbers)
    trimmed = pc.utf8_trim_whitespace(column)
    if _is_plainly_words(trimmed):
        return trimmed, False
    cells = nullify_missing(trimmed)
    if cells.null_count == len(cells):
        # NA may yet be a region, and name a site.
        is_blank = not pc.any(pc.not_equal(trimmed, "")).as_py()
        return pa.chunked_array([pa.nulls(len(cells))]) if is_blank else trimmed, False
    digits = normalize_numbers(cells, number_format)
    if (numbers := _cast_numbers(digits)) is not None:
        return trimmed if _is_code(digits, numbers) else numbers, True
    if _is_boolean(cells):
        return cells.cast(pa.bool_()), False
    if _cast_numbers(pc.replace_substring(cells, ",", "")) is not None:
        return trimmed, True  # This spares a column of decimal commas the slow pattern below.
    # Counting distinct values finds the numbers in a column that mostly says "offline".
    values, counts = pc.value_counts(cells.drop_null()).flatten()
    is_number = mask_numeric_text(values).to_numpy(zero_copy_only=False)
    fraction = np.average(is_number, weights=counts.to_numpy())
    return trimmed, bool(fraction >= 0.5 or is_number.mean() > 0.5)


def mask_numeric_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A mask of the cells that a person would read as numbers, in any format."""
    has_digits = match_cells(cells, f"(?i){_DIGIT}|inf")
    if not pc.any(has_digits).as_py():
        return has_digits
    return pc.and_not(match_cells(cells, f"{_DECORATED}|{NUMBER}"), match_cells(cells, _LOOKALIKE))


def match_words(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A mask of the trimmed cells that no number format reads."""
    patterns = (NUMBER, *(NumberFormat(mark).pattern for mark in ".,"))
    digits = normalize_signs(remove_symbol(cells, SYMBOL))
    return pc.invert(match_cells(digits, "|".join(f"({pattern})" for pattern in patterns)))


def has_numbers(cells: pa.ChunkedArray) -> bool:
    return bool(pc.any(mask_numeric_text(cells)).as_py())


def may_have_thousands_points(cells: pa.ChunkedArray) -> bool:
    """Whether the cells have points, all of which could as well be thousands separators."""

    def is_grouped_by_three(part: pa.ChunkedArray) -> bool:
        digits = normalize_signs(nullify_missing(part))
        return pc.all(match_cells(digits, _GROUPED_BY_POINT), min_count=0).as_py()

    return (
        is_grouped_by_three(cells[:16])
        and bool(pc.any(pc.match_substring(cells, ".")).as_py())
        and is_grouped_by_three(cells)
    )


def find_invalid_numbers(cells: pa.ChunkedArray, number_format: NumberFormat) -> Bools:
    """A mask of the trimmed text `cells` that are neither null nor a number."""
    return ~match_cells(normalize_numbers(cells, number_format), NUMBER).fill_null(True).to_numpy()


def find_non_number(cells: pa.ChunkedArray, number_format: NumberFormat) -> tuple[int, str | None]:
    """The row of the first cell that does not parse and, if it looks numeric, the cause."""
    is_invalid = find_invalid_numbers(cells, number_format)
    row = int(is_invalid.argmax())
    if not has_numbers(cells[row : row + 1]):
        return row, None
    invalid = cells.filter(is_invalid)[:_SAMPLE_CELLS]
    fractions = {
        cause: pc.mean(match_cells(invalid, pattern)).as_py() for cause, pattern in _CAUSES.items()
    }
    if not (best := max(fractions.values())):
        return row, "a unit, a currency, a sign or other marks on its numbers; remove them"
    return row, ", or else ".join(cause for cause in fractions if fractions[cause] == best)


def _is_boolean(cells: pa.ChunkedArray) -> bool:
    words = pc.ascii_lower(cells.drop_null())
    return bool(pc.all(pc.is_in(words, pa.array(["true", "false"]))).as_py())


def _is_plainly_words(cells: pa.ChunkedArray) -> bool:
    """Whether a large sample holds text and not one number, which saves a look at every cell."""
    if len(cells) < 8 * _SAMPLE_CELLS:
        return False
    indices = np.sort(np.random.default_rng(0).integers(len(cells), size=_SAMPLE_CELLS))
    sample = nullify_missing(cells.take(indices)).drop_null()
    is_large = len(sample) > _SAMPLE_CELLS // 2
    return is_large and not (_is_boolean(sample) or has_numbers(sample))


def _cast_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    for data_type in (pa.int64(), pa.float64()):
        try:
            cells[:64].cast(data_type)  # A failing cast is slow, so try a few cells first.
            return cells.cast(data_type)
        except pa.ArrowInvalid:
            continue
    return None


def _is_code(cells: pa.ChunkedArray, numbers: pa.ChunkedArray) -> bool:
    """Codes (007, or 20 digits) stay text in the output. They still parse as features."""
    if numbers.type == pa.int64():
        return bool(pc.any(pc.starts_with(cells.filter(pc.not_equal(cells, "0")), "0")).as_py())
    return bool(pc.all(pc.ascii_is_decimal(cells)).as_py())
