"""Text cells: missing values and category hashes."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Floats

HASH_BITS = 52
_MISSING_SPELLINGS = ["", "-", "--", "?", ".", "na", "n/a", "n.a.", "nan", "-nan", "null", "none"]
_MISSING_SPELLINGS += ["nil", "missing", "#n/a", "#na", "<na>", "nat", "\\n", "\u2013", "\u2014"]
_MISSING = pa.array(_MISSING_SPELLINGS)
MISSING_AS_TYPED = sorted(
    {case(word) for word in _MISSING_SPELLINGS for case in (str.lower, str.upper, str.title)}
)
_VIEW_REPLACEMENTS = {
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
}


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def decode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """An encoded column as the plain values that Arrow's functions take."""
    column = remove_views(column)
    if pa.types.is_run_end_encoded(column.type):
        return pc.run_end_decode(column)
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def remove_views(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast string and binary views, at any depth, to types that Arrow's `take` supports."""

    def replace_views(data_type: pa.DataType) -> pa.DataType:
        match data_type:
            case pa.DictionaryType():
                return pa.dictionary(data_type.index_type, replace_views(data_type.value_type))
            case pa.ListType() | pa.LargeListType() | pa.FixedSizeListType():
                values = replace_views(data_type.value_type)
                return data_type if values == data_type.value_type else pa.large_list(values)
            case pa.StructType():
                return pa.struct(field.with_type(replace_views(field.type)) for field in data_type)
        return _VIEW_REPLACEMENTS.get(data_type.id, data_type)

    plain_type = replace_views(column.type)
    return column if plain_type == column.type else column.cast(plain_type)


def without_missing(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trim each cell, and make the usual spellings of "no value" null."""
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(pc.ascii_lower(column), _MISSING), None, column)


def hash_strings(strings: pa.Array) -> np.ndarray:
    """64 bits for each string. Model files store these hashes, so the function cannot change."""
    return pd.util.hash_array(strings.to_numpy(zero_copy_only=False), categorize=False)


def hash_categories(cells: pa.Array | pa.ChunkedArray) -> Floats:
    """A whole number of `HASH_BITS` bits for each cell. No value is a category like any other."""
    hashes = hash_strings(without_missing(cells).fill_null(""))
    return (hashes >> np.uint64(64 - HASH_BITS)).astype(np.float64)


def hash_as_text(
    cells: pa.Array | pa.ChunkedArray, respell: Callable[[pa.Array], pa.Array] | None = None
) -> Floats:
    """`hash_categories` for cells of any plain type. Each distinct value is hashed once."""
    if isinstance(cells, pa.ChunkedArray):
        if pa.types.is_dictionary(cells.type) and cells.num_chunks > 1:
            return np.concatenate([hash_as_text(piece, respell) for piece in cells.chunks])
        cells = cells.combine_chunks()
    encoded = cells.dictionary_encode()
    words = encoded.dictionary.cast(pa.string())
    words = respell(words) if respell else words
    hashes = hash_categories(pa.chunked_array([words, pa.nulls(1, pa.string())]))
    return hashes[encoded.indices.cast(pa.int32()).fill_null(len(words)).to_numpy()]
