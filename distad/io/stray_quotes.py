"""Two stray quotes in one column of a CSV file, which enclose the rows between them."""

import pyarrow as pa
import pyarrow.compute as pc

from distad.io import text
from distad.io.csv_syntax import Syntax
from distad.io.row_roles import classify_cell


def find_swallowed_rows(data: bytes, cells: pa.Table, syntax: Syntax) -> range | None:
    """The lines, counted from 0, from the start to the end of a quoted cell that holds rows.

    `cells` are the parsed `data`. They spare most files the slow pass over their records.
    """
    if not any(_may_hold_rows(column, cells.num_columns, syntax) for column in cells.columns):
        return None
    for record in syntax.records(data + b"\n", 0):
        lines = data[record.start : record.end].decode(errors="replace").splitlines()
        rows = [line.split(syntax.separator) for line in lines if line.strip()]
        if (
            len(rows) > 1
            and all(len(row) == cells.num_columns for row in rows)
            and _are_alike(rows)
        ):
            return range(record.line, record.line + len(lines) - 1)
    return None


def _may_hold_rows(column: pa.ChunkedArray, column_count: int, syntax: Syntax) -> bool:
    if not text.is_text(column.type):
        return False
    has_separators = pc.greater_equal(
        pc.count_substring(column, syntax.separator), column_count - 1
    )
    return bool(pc.any(pc.match_substring_regex(column.filter(has_separators), r"[\r\n]")).as_py())


def _are_alike(rows: list[list[str]]) -> bool:
    """Whether most lines have values where the first has or, with none, the quotes stand alone."""
    first, *others = (
        {
            index
            for index, cell in enumerate(row)
            if classify_cell(cell.strip(' "')) in ("number", "date")
        }
        for row in rows
    )
    if not first:
        return all({'"', ""} < {"", *map(str.strip, row)} for row in (rows[0], rows[-1])) or (
            len(rows[0]) == 1 < len(rows) - 1 and rows[0] == rows[-1] == ['"']
        )
    return 2 * sum(bool(first & indices) for indices in others) > len(others)
