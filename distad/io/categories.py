"""Categories as hashes that do not depend on the type of file or column that holds them."""

import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Floats
from distad.errors import InputError
from distad.io import number_text, text
from distad.io.chunk import Chunk
from distad.io.number_text import match_cells

_MOMENT = r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
_SPELLINGS = (
    (r"^(\d{4}-\d\d-\d\d)T", r"\1 "),
    (r"^(\d{4}-\d\d-\d\d \d\d:\d\d)$", r"\1:00"),
    (_MOMENT + r"(?:\.\d*[1-9])?)\.?0*([-+Z]|$)", r"\1\2"),
    (_MOMENT + r"[.\d]*[-+]\d\d):", r"\1"),
    (_MOMENT + r"[.\d]*)Z$", r"\1+0000"),
    (r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1"),
    (r"^(-?\d+)\.0+$", r"\1"),
    (r"^(?i)true$", "true"),
    (r"^(?i)false$", "false"),
)
_HAS_OTHER_SPELLINGS = r"(?i)^(\d{4}-\d\d-\d\d[ t]|-?\d+\.0+$|true$|false$)"
# With no sign, an exponent needs a point before it: 12e3 may be a hexadecimal code.
_FLOAT = r"(?i)^([-+]?((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]\d+)|\+\d{1,6})$"


def respell_words(words: pa.Array) -> pa.Array:
    """One spelling for each time, whole number and boolean. Model files depend on it."""
    words = pc.utf8_trim_whitespace(words)
    mask = match_cells(words, _HAS_OTHER_SPELLINGS).fill_null(False)
    if not mask.true_count:
        return words
    respelled = words.filter(mask)
    for pattern, replacement in _SPELLINGS:
        respelled = pc.replace_substring_regex(respelled, pattern, replacement)
    return pc.replace_with_mask(words, mask, respelled)


def _respell_features(words: pa.Array) -> pa.Array:
    """As `respell_words`, and a number in text as it is spelled in a numeric column."""
    words = respell_words(number_text.nullify_missing(words))
    mask = match_cells(words, _FLOAT).fill_null(False)
    floats = words.filter(mask).cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(floats), floats), pc.less(pc.abs(floats), 2.0**63))
    integers = pc.if_else(is_whole, floats, None).cast(pa.int64(), safe=False)
    spelled = pc.coalesce(integers.cast(pa.string()), floats.cast(pa.string()))
    return pc.replace_with_mask(words, mask, spelled)


def hash_other_spellings() -> Floats:
    """The hashes of common words that respelling changes. Only format 1 models have them."""
    words = ["True", "TRUE", "False", "FALSE", *(f"{number}.0" for number in range(-1, 100))]
    return text.hash_categories(pa.array(words))


def read_categories(chunk: Chunk, name: str, is_respelled: bool = True) -> Floats:
    """A hash for each cell. Without `is_respelled`, `True` and `true` are two categories."""
    cells = chunk.read_dictionary(name)
    if is_respelled:
        cells = chunk.apply_number_format(cells, name)
    try:
        return text.hash_as_text(cells, _respell_features if is_respelled else None)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        pass  # Arrow's message may quote a cell, so ours is raised outside this block.
    raise InputError(f"{chunk.source or 'the table'}: column {name!r} holds {cells.type}, not text")
