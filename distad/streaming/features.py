"""A site's features: those of the first rows, then the columns whose values start later."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from distad.arrays import Bools, Floats
from distad.config.number_format import NumberFormat
from distad.io import number_text, text
from distad.io.chunk import Chunk, is_numeric
from distad.io.columns import list_default_features, match_key
from distad.sites.dataset import ColumnRoles, resolve_columns
from distad.streaming.batch import Batch
from distad.streaming.settings import Layout

_MAX_LATE_FEATURES = 1000


class Features:
    """`names` starts with the layout's features and only grows, so that indices stay valid.

    A column without values in the first rows is appended if its first value is a number.
    `warnings` collects one message for each column that has numbers but is not fully watched.
    """

    def __init__(self, layout: Layout, roles: ColumnRoles) -> None:
        self.layout, self.names = layout, list(layout.features)
        self.warnings: list[str] = []
        self._is_fixed = roles.columns is not None
        ignored = resolve_columns(roles.ignore, layout.columns, "--ignore")
        role_columns = filter(None, [layout.time, layout.key])
        self._resolved_keys = set(map(match_key, [*layout.features, *role_columns, *ignored]))
        self._text_keys = set(map(match_key, layout.text_columns))
        self._warned_names: set[str] = set()

    @property
    def late_names(self) -> list[str]:
        return self.names[len(self.layout.features) :]

    def add_names(self, names: Iterable[str]) -> list[int]:
        """Append those of `names` that are new. Returns the index of each."""
        indices = {match_key(name): index for index, name in enumerate(self.names)}
        result = []
        for name in names:
            result.append(indices.setdefault(match_key(name), len(self.names)))
            if result[-1] == len(self.names):
                self.names.append(name)
        self._resolved_keys.update(indices)
        return result

    def append_late_values(self, batches: list[Batch], chunk: Chunk, lines: ArrayLike = ()) -> None:
        """Add the features that start in `chunk`, and append all late ones to its `batches`.

        `lines` are the line numbers of `chunk`. A batch without line numbers has all its rows.
        """
        if not self._is_fixed:
            self._discover_features(chunk)
        if not (names := self.late_names):
            return
        values = np.full((len(chunk), len(names)), np.nan)
        for index, name in enumerate(names):
            if chunk.has(name):
                cells, number_format = chunk.read([name])[0], chunk.get_number_format(name)
                values[:, index], is_text = _parse_numbers(cells, number_format)
                if is_text.any() and name not in self._warned_names:
                    self._warned_names.add(name)
                    self.warnings.append(f"Cells of {name} that are not numbers count as empty")
        for batch in batches:
            rows = slice(None) if batch.lines is None else np.searchsorted(lines, batch.lines)
            batch.values = np.hstack([batch.values, values[rows]])

    def _discover_features(self, chunk: Chunk) -> None:
        first_rows = {}
        for column in chunk.columns():
            name, key = column.name, match_key(column.name)
            if key in self._resolved_keys or (key in self._text_keys and not column.numeric):
                continue
            if not list_default_features([replace(column, numeric=True)]):
                self._resolved_keys.add(key)
                continue
            cells = chunk.read([name])[0]
            if (row := pc.index(find_present_cells(cells), True).as_py()) < 0:
                continue
            first_cell, number_format = cells[row : row + 1], chunk.get_number_format(name)
            if key in self._text_keys or _parse_numbers(first_cell, number_format)[1][0]:
                self._text_keys.add(key)
                if column.numeric:
                    self._reject_column(name, "its first values are text")
            else:
                first_rows[name] = row
        for name in sorted(first_rows, key=first_rows.__getitem__):
            if len(self.late_names) < _MAX_LATE_FEATURES:
                self.add_names([name])
            else:
                self._reject_column(name, f"over {_MAX_LATE_FEATURES:,} columns have started late")

    def _reject_column(self, name: str, reason: str) -> None:
        self._resolved_keys.add(match_key(name))
        self.warnings.append(f"Not watching {name}: {reason}. See --columns")

    def get_state(self) -> dict[str, Any]:
        return {"late_names": self.late_names, "text": sorted(self._text_keys)}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.add_names(state["late_names"])
        self._text_keys.update(state["text"])


def find_present_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A boolean mask of the cells that are not null, NaN or a spelling of "no value"."""
    cells = text.decode_column(cells)
    cells = number_text.nullify_missing(cells) if text.is_text(cells.type) else cells
    return pc.invert(pc.is_null(cells, nan_is_null=True))


def _parse_numbers(cells: pa.ChunkedArray, number_format: NumberFormat) -> tuple[Floats, Bools]:
    """The values, and a mask of the cells that are present but not numbers, which become NaN."""
    cells, is_invalid = text.decode_column(cells), np.zeros(len(cells), bool)
    if text.is_text(cells.type):
        cells = number_text.nullify_missing(cells)
        is_invalid = number_text.find_invalid_numbers(cells, number_format)
        cells = pc.if_else(is_invalid, None, number_text.normalize_numbers(cells, number_format))
    elif not is_numeric(cells.type):
        return np.full(len(cells), np.nan), find_present_cells(cells).to_numpy()
    return pc.cast(cells, pa.float64(), safe=False).to_numpy(), is_invalid
