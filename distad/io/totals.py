"""A last row of totals, which would pass for the worst anomaly and distort the model."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Floats
from distad.config.number_format import NumberFormat
from distad.io import number_text, text
from distad.io.chunk import is_numeric

_LABEL = re.compile(
    r"((grand )?totals?|sum|summe|gesamt(summe|ergebnis)?|totale?|totaal) ?:?", re.IGNORECASE
)
_MIN_SUMMED_ROWS = 5
_SAMPLE_ROWS = 1000
# A spreadsheet sums unrounded values, and then rounds them all.
_RELATIVE_TOLERANCE = 1e-4


def ends_in_totals(
    cells: pa.Table, number_format: NumberFormat, read_file: Callable[[], Iterable[pa.Table]]
) -> bool:
    """Whether the last row is labelled as a total, or has no text and equals the columns' sums.

    `cells` is the end of a file, and `read_file` gives all of its cells, a part at a time.
    """
    last_row = [column[-1].as_py() for column in cells.columns]
    filled = [
        index for index, cell in enumerate(last_row) if cell is not None and str(cell).strip()
    ]

    def parse_tail(index: int) -> Floats | None:
        return _parse_floats(cells.column(index)[-_SAMPLE_ROWS:], number_format)

    if any(_is_label(cells.column(index), last_row[index]) for index in filled):
        # A company may be called Total, but then its row is complete and in range.
        columns = [column for column in map(parse_tail, filled) if column is not None]
        return len(filled) < len(last_row) or not columns or any(map(_ends_out_of_range, columns))
    totals = {}
    for index in filled:
        column = parse_tail(index)
        if column is None or not _ends_out_of_range(column):
            return False
        totals[index] = column[-1]
    sums, row_count = np.zeros(len(totals)), 0
    for part in read_file():
        parsed = (_parse_floats(part.column(index), number_format) for index in totals)
        sums += [np.nan if column is None else np.nansum(column) for column in parsed]
        row_count += len(part)
    expected = 2 * np.array(list(totals.values()))  # The sums include the last row.
    return row_count > _MIN_SUMMED_ROWS and np.allclose(sums, expected, _RELATIVE_TOLERANCE, 0)


def _is_label(column: pa.ChunkedArray, cell: object) -> bool:
    is_match = isinstance(cell, str) and _LABEL.fullmatch(cell.strip())
    return bool(is_match) and pc.sum(pc.equal(column, cell)).as_py() == 1


def _ends_out_of_range(column: Floats) -> bool:
    """Whether the last value is finite, and outside the range of the others."""
    others = column[:-1][np.isfinite(column[:-1])]
    if not (len(others) and np.isfinite(column[-1])):
        return bool(np.isfinite(column[-1]))
    return not others.min() <= column[-1] <= others.max()


def _parse_floats(column: pa.ChunkedArray, number_format: NumberFormat) -> Floats | None:
    """The column in the given format or else the first that fits, or None if it is not numbers."""
    if text.is_text(column.type):
        is_given = number_format.decimal is not None
        formats = [number_format] if is_given else [NumberFormat("."), NumberFormat(",")]
        parsed = (number_text.parse_numbers(column, each) for each in formats)
        column = next((numbers for numbers in parsed if numbers is not None), column)
    return pc.cast(column, pa.float64(), safe=False).to_numpy() if is_numeric(column.type) else None
