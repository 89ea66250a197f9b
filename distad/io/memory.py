"""Arrays, pandas frames and Arrow streams as chunks."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distad.arrays import Floats
from distad.config.parsing import PLAIN, ParseOptions
from distad.errors import InputError, require
from distad.io import number_text, text
from distad.io.chunk import Chunk, describe_column, is_numeric, may_hold_integers
from distad.io.column_formats import exceeds_float_precision
from distad.io.columns import Column, make_array_names
from distad.kernels.parallel import split_range

MAX_SPARSE_CELLS = 2**30


class ArrowChunk(Chunk):
    def __init__(
        self, table: pa.Table, numeric: Sequence[bool], label: str, parse_options: ParseOptions
    ) -> None:
        self.parse_options = parse_options
        self._table = table
        self._numeric = numeric
        self._name = label

    def __len__(self) -> int:
        return self._table.num_rows

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    @property
    def _label(self) -> str:
        return self._name

    def _names(self) -> Sequence[str]:
        return [name.strip() for name in self._table.column_names]

    def columns(self) -> tuple[Column, ...]:
        index_names, schema = get_index_names(self._table.schema), self._table.schema
        return tuple(
            describe_column(field.name, field.type, numeric, field.name in index_names)
            for field, numeric in zip(schema, self._numeric, strict=True)
        )

    def list_integer_columns(self) -> list[Column]:
        pairs = zip(ArrowChunk.columns(self), self._table.schema.types, strict=True)
        return [column for column, data_type in pairs if may_hold_integers(column, data_type)]

    def _read_evidence_columns(self) -> Iterator[tuple[Column, pa.ChunkedArray]]:
        return zip(self.columns(), self._table.columns, strict=True)

    def _read(self, positions: Sequence[int]) -> list[pa.ChunkedArray]:
        return [self._table.column(position) for position in positions]

    def __getitem__(self, span: slice) -> ArrowChunk:
        chunk = ArrowChunk(self._table[span], self._numeric, self._name, self.parse_options)
        return chunk.with_formats(self.formats) if self.formats else chunk

    def __getstate__(self) -> dict[str, Any]:
        # A pickled slice would carry the whole table's buffers.
        compact = [pa.concat_arrays(column.chunks) for column in self._table.columns if len(self)]
        table = pa.table(compact, schema=self._table.schema) if compact else self._table
        return {**vars(self), "_table": table}


class ArrayChunk(Chunk):
    """A matrix, whose columns are called x0, x1, ... It is not copied."""

    def __init__(self, values: Floats, label: str) -> None:
        self._values = values
        self._name = label

    def __len__(self) -> int:
        return len(self._values)

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    @property
    def _label(self) -> str:
        return self._name

    def columns(self) -> tuple[Column, ...]:
        return tuple(Column(name, numeric=True) for name in make_array_names(self._values.shape[1]))

    def _read(self, positions: Sequence[int]) -> list[pa.ChunkedArray]:
        return [pa.chunked_array([self._values[:, position]]) for position in positions]

    def read_matrix(self, names: Sequence[str]) -> Floats:
        if self.formats or not len(self):
            return super().read_matrix(names)
        positions = self._locate_columns(names)
        is_everything = positions == list(range(self._values.shape[1]))
        return self._values if is_everything else self._values[:, positions]

    def __getitem__(self, span: slice) -> ArrayChunk:
        return ArrayChunk(self._values[span], self._name)


def is_table(data: Any) -> bool:
    """Whether `data` has named columns: a pandas frame, or anything that gives an Arrow stream."""
    return hasattr(data, "__arrow_c_stream__") or _get_stream_opener(data) is not None


def _get_stream_opener(data: Any) -> Callable[[], Any] | None:
    """The method that evaluates an Arrow dataset or scanner, or a lazy Polars frame."""
    library = type(data).__module__.partition(".")[0]
    return getattr(data, {"pyarrow": "to_table", "polars": "collect"}.get(library, ""), None)


def read_stream(data: Any) -> Any:
    """The Arrow table of any table but pandas's. Other data is returned unchanged."""
    if isinstance(data, pd.DataFrame | pd.Series | pa.Table) or not is_table(data):
        return data
    stream = pa.chunked_array(opener() if (opener := _get_stream_opener(data)) else data)
    if pa.types.is_struct(stream.type):
        return pa.Table.from_struct_array(stream)
    return pa.table({getattr(data, "name", None) or make_array_names(1)[0]: stream})


def read_array(data: Any, label: str) -> Any:
    """A sparse matrix as a dense one, and a masked array with NaN or null in its masked cells.

    Integers too large for floats become an Arrow table, whose reader keeps their digits.
    """
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data):
        require(
            math.prod(data.shape) <= MAX_SPARSE_CELLS,
            f"{label} is a sparse matrix of {math.prod(data.shape):,} cells, zeros included, "
            f"which is over the limit of {MAX_SPARSE_CELLS:,}",
        )
        return data.astype(np.float64).toarray()
    if not isinstance(data, np.ndarray) or data.ndim not in (1, 2):
        return data
    is_integer = data.dtype in (np.int64, np.uint64) and np.ma.count(data) > 0
    if is_integer and exceeds_float_precision([int(data.min()), int(data.max())]):
        columns = data.reshape(len(data), -1).T
        return pa.table(list(map(pa.array, columns)), make_array_names(len(columns)))
    is_masked = isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf"
    return np.ma.filled(data.astype(np.float64), np.nan) if is_masked else data


def reset_index_levels(data: Any, names: Iterable[object]) -> Any:
    """Copy the index levels of a pandas table that are among `names` to columns.

    An existing column takes precedence. Other `data` is returned unchanged.
    """
    if not isinstance(data, pd.Series | pd.DataFrame):
        return data
    frame = data.to_frame() if isinstance(data, pd.Series) else data
    requested = {*names} - {None, *frame.columns}
    levels = [name for name in frame.index.names if name in requested]
    return frame.reset_index(levels).set_axis(frame.index) if levels else frame


def as_chunk(data: Any, label: str, parse_options: ParseOptions = PLAIN) -> ArrowChunk | ArrayChunk:
    data = read_array(read_stream(data), label)
    if isinstance(data, pd.Series):
        data = data.to_frame()
    if isinstance(data, pd.DataFrame):
        columns = [_from_pandas(column) for _, column in data.items()]
        data = pa.table(columns, names=list(map(str, data.columns)))
    if isinstance(data, pa.Table):
        return ArrowChunk(*infer_types(data, parse_options), label, parse_options)
    try:
        values = np.asarray(data).astype(np.float64, casting="same_kind", copy=False)
    except TypeError, ValueError:
        raise InputError(
            f"{label} must be a numeric array, a pandas or Dask table, an Arrow stream or a path, "
            f"not this {type(data).__name__}"
        ) from None
    require(values.ndim in (1, 2), f"{label} must have one or two dimensions, not {values.ndim}")
    if values.ndim == 1:
        values = values.reshape(len(values), min(1, len(values)))
    return ArrayChunk(values, label)


def split_table(
    data: Any, label: str, parse_options: ParseOptions, target_bytes: int
) -> Iterator[Chunk]:
    chunk = as_chunk(data, label, parse_options)
    max_rows = target_bytes * len(chunk) // max(1, chunk.nbytes)
    return (chunk[span] for span in split_range(len(chunk), max_rows))


def flatten_structs(table: pa.Table) -> pa.Table:
    """The field `b` of the struct `a` becomes the column `a.b`, at any depth."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def get_index_names(schema: pa.Schema) -> list[str]:
    """The columns in which pandas saved a frame's index."""
    entries = (schema.pandas_metadata or {}).get("index_columns", [])
    return [entry for entry in entries if isinstance(entry, str)]


def infer_types(table: pa.Table, parse_options: ParseOptions) -> tuple[pa.Table, list[bool]]:
    """The flat table, and which columns are numeric. Text is judged as it is in a CSV file."""
    table = flatten_structs(table)
    columns = [
        text.decode_column(column)
        if pa.types.is_run_end_encoded(column.type)
        else text.remove_views(column)
        for column in table.columns
    ]
    numeric = [
        number_text.infer_column(column, parse_options.number_format)[1]
        if text.is_text(column.type)
        else is_numeric(column.type)
        for column in columns
    ]
    return pa.table(columns, table.column_names, metadata=table.schema.metadata), numeric


def _from_pandas(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return pa.array(column.to_numpy())
    if isinstance(
        getattr(column.dtype, "categories", column).dtype, pd.IntervalDtype | pd.PeriodDtype
    ):
        column = column.astype("string")
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowException, OverflowError:
        return pa.array(column.astype("string"), pa.string())
