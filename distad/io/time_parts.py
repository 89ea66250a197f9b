"""A time that is spread over several columns."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Floats
from distad.errors import require
from distad.io import number_text

UNITS = ("year", "month", "day", "hour", "minute", "second")
_MINIMA, _MAXIMA = np.array([1, 1, 1, 0, 0, 0]), np.array([9999, 12, 31, 24, 59, 60])


def assemble_timestamps(parts: Floats, names: Sequence[str]) -> pa.ChunkedArray:
    """Timestamps from `parts` of shape (rows, names). A row with an empty part has none.

    The parts are the first few of `UNITS`. They are in that order unless `names` are those units.

    >>> assemble_timestamps(np.array([[3.0, 2024.0]]), ["Month", "Year"])[0].as_py()
    datetime.datetime(2024, 3, 1, 0, 0)
    """
    label, spelled = f"--time {','.join(names)!r}", [name.lower() for name in names]
    units = UNITS[: len(names)]
    require(
        len(names) == len(units) and set(spelled) & set(UNITS) <= set(units),
        f"{label} must be the first few of {', '.join(UNITS)}; or a date and a time of day",
    )
    if set(spelled) == set(units):
        parts = parts[:, [spelled.index(unit) for unit in units]]
    is_missing, fields = np.isnan(parts).any(axis=1), np.tile(_MINIMA * 1.0, (len(parts), 1))
    fields[~is_missing, : len(units)] = parts[~is_missing]
    for unit, field, low, high in zip(UNITS, fields.T, _MINIMA, _MAXIMA, strict=True):
        is_valid = (
            (low <= field) & (field <= high) & ((field == np.rint(field)) | (unit == "second"))
        )
        require(is_valid.all(), f"{label}: each {unit} must be a whole number, {low} to {high}")
    year, month, day = fields[:, :3].astype(np.int64).T
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    dates = months.astype("M8[D]") + (day - 1).astype("m8[D]")
    require((dates.astype("M8[M]") == months).all(), f"{label}: a day is past the end of its month")
    elapsed = np.rint(fields[:, 3:] @ [3600e6, 60e6, 1e6]).astype("m8[us]")
    return pa.chunked_array([pa.array(dates + elapsed, pa.timestamp("us"), mask=is_missing)])


def join_date_and_time(dates: pa.ChunkedArray, parts: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Text for `parse_times`. `parts` are a time of day, or an hour, a minute and a second."""
    if pa.types.is_timestamp(dates.type):
        dates = dates.cast(pa.date32())
    date, *fields = (number_text.nullify_missing(c.cast(pa.string())) for c in (dates, *parts))
    padded = (pc.utf8_lpad(field, 2, "0") for field in fields)
    time = pc.binary_join_element_wise(*padded, ":")
    time = pc.replace_substring_regex(time, r"^(\d\d)$", r"\1:00")
    return pc.binary_join_element_wise(date, time, " ")
