"""Converting the scalars, rows and records that `Stream.update` accepts to tables."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from distad.errors import require
from distad.streaming.settings import Layout

_MULTIVARIATE_DETECTORS = ("half-space-trees", "mahalanobis", "pca")
_MAX_FLAT_ROW_LENGTH, _MIN_FLAT_COLUMN_LENGTH = 64, 200


def is_row(batch: Mapping[Any, Any]) -> bool:
    return bool(batch) and all(map(pd.api.types.is_scalar, batch.values()))


def convert_to_table(batch: Any, layout: Layout | None, detector: str | None) -> Any:
    """An input for `as_chunk`. `layout` is None before a stream's first rows."""
    if isinstance(batch, Real):
        return [batch]
    if isinstance(batch, pd.Series):
        if not _is_series_a_row(batch, layout, detector):
            return batch
        batch = batch.to_dict()
    if isinstance(batch, Mapping) and is_row(batch):
        batch = [batch]
    if isinstance(batch, list | tuple) and batch:
        if all(isinstance(row, Mapping) for row in batch):
            return pd.DataFrame(
                [{name: np.nan if x is None else x for name, x in row.items()} for row in batch]
            )
        batch = _replace_none(batch)
    if not isinstance(batch, list | np.ndarray) or not _is_flat(batch):
        return batch
    is_ambiguous = _MAX_FLAT_ROW_LENGTH < len(batch) < _MIN_FLAT_COLUMN_LENGTH
    require(
        layout or detector not in _MULTIVARIATE_DETECTORS or not is_ambiguous,
        f"a flat array of {len(batch):,} values could be one row or one column; "
        "start with array[None, :] for a row, or array[:, None] for a column",
    )
    return [batch] if _is_row_length(len(batch), layout, detector) else batch


def _is_flat(batch: list[Any] | np.ndarray) -> bool:
    if isinstance(batch, np.ndarray):
        return batch.ndim == 1
    return all(isinstance(cell, Real) for cell in batch)


def _is_row_length(length: int, layout: Layout | None, detector: str | None) -> bool:
    if layout:
        return 1 < length == len(layout.features)
    return detector in _MULTIVARIATE_DETECTORS and 1 < length <= _MAX_FLAT_ROW_LENGTH


def _is_series_a_row(series: pd.Series, layout: Layout | None, detector: str | None) -> bool:
    """Whether `series` is like those of `DataFrame.iterrows`, whose index has column names."""
    index = series.index
    if index.inferred_type == "string":
        if layout:
            return layout.first_column in index
        # Labels that start with a digit, or have a name, are the times or keys of a column.
        return index.name is None and index.is_unique and not all(x[:1].isdigit() for x in index)
    is_numbered = not isinstance(series.name, str) and index.equals(pd.RangeIndex(len(index)))
    return is_numbered and _is_row_length(len(index), layout, detector)


def _replace_none(cells: Any) -> Any:
    if isinstance(cells, list | tuple):
        return list(map(_replace_none, cells))
    return np.nan if cells is None else cells
