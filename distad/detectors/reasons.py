"""Why a row scored as it did: the columns behind the score, without their values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.io.context import ContextColumn
from distad.io.rows import MAX_VALUE, Rows

NO_REASON = "no column stands out"
_MAX_COLUMNS = 3
_MIN_SHARE_OF_FIRST = 1 / 3
UNUSED, HIGH, LOW, INFINITE, EMPTY, RARE = range(6)
# Added to the kind of a row's first column, where the row was judged within its context.
_IN_CONTEXT = 8
WORDS = {HIGH: "high", LOW: "low", INFINITE: "infinite", EMPTY: "empty", RARE: "rare"}
# `encode_contributions` stores a rank from 1 to `_MAX_COLUMNS` in this many lowest bits.
_RANK_BITS = 2


@dataclass(frozen=True)
class Reasons:
    """For each row, a few columns in order of weight, and what is odd about each.

    `tenths` are those columns' fractions of the row's absolute contributions. They are rounded
    at the site, since exact fractions and the score would determine the cells.
    """

    payload_kind: ClassVar[str] = "scores"

    ids: Ints
    columns: np.ndarray
    kinds: np.ndarray
    tenths: np.ndarray

    @classmethod
    def from_contributions(cls, rows: Rows, contributions: Floats) -> Self:
        """`contributions` are for the finite rows."""
        signed = (np.abs(rows.values) > MAX_VALUE).astype(float)
        signed[~rows.mask_infinite()] = np.nan_to_num(contributions)
        return cls._from_leading_columns(rows, *_find_leading_columns(signed))

    @classmethod
    def from_codes(cls, rows: Rows, codes: np.ndarray) -> Self:
        """`codes` are the result of `encode_contributions` for the finite rows."""
        all_codes = encode_contributions((np.abs(rows.values) > MAX_VALUE).astype(float))
        all_codes[~rows.mask_infinite()] = codes
        columns = np.argsort(-np.abs(all_codes), axis=1, kind="stable")[:, :_MAX_COLUMNS]
        leading = np.take_along_axis(all_codes, columns, axis=1)
        tenths = np.abs(leading) >> _RANK_BITS
        return cls._from_leading_columns(rows, columns, np.sign(leading), tenths)

    @classmethod
    def _from_leading_columns(
        cls, rows: Rows, columns: Ints, signs: np.ndarray, tenths: np.ndarray
    ) -> Self:
        cells = np.take_along_axis(rows.values, columns, axis=1)
        is_category = np.isin(columns, rows.categorical)
        cases = [signs == 0, is_category, np.abs(cells) > MAX_VALUE, np.isnan(cells), signs < 0]
        kinds = np.select(cases, [UNUSED, RARE, INFINITE, EMPTY, LOW], HIGH)
        return cls(rows.ids, columns.astype(np.int32), kinds.astype(np.int8), tenths)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if len(part.ids)]
        if not parts:
            return cls(np.zeros(0, np.int64), *np.zeros((3, 0, 1), np.int8))
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))

    def take(self, indices: Ints | Bools) -> Reasons:
        return Reasons(*(field[indices] for field in vars(self).values()))

    def select(self, ids: Ints) -> Reasons:
        """The reasons for `ids`, in that order. `self.ids` must ascend."""
        return self.take(np.searchsorted(self.ids, ids))

    def mark_contextual(self) -> Reasons:
        kinds = self.kinds.copy()
        kinds[:, 0] = np.where(kinds[:, 0], kinds[:, 0] % _IN_CONTEXT + _IN_CONTEXT, 0)
        return replace(self, kinds=kinds)

    def sort_by_id(self) -> Reasons:
        return self.take(np.argsort(self.ids))

    @property
    def plain_kinds(self) -> np.ndarray:
        """`kinds` without the context flag: keys of `WORDS`, or `UNUSED`."""
        return self.kinds % _IN_CONTEXT

    def list_context_suffixes(self, context: Sequence[ContextColumn]) -> list[str]:
        """For each row, text such as " for its weekday", or "" if no context applied."""
        suffixes = ("", " for its " + " and ".join(column.label for column in context))
        return [suffixes[flag] for flag in (self.kinds[:, 0] // _IN_CONTEXT).tolist()]

    def format_texts(
        self, ids: Ints, names: Sequence[str], context: Sequence[ContextColumn] = ()
    ) -> list[str]:
        """Such as "load high, latency low for its weekday", for each of `ids`."""
        selected = self.select(ids)
        suffixes = selected.list_context_suffixes(context)
        rows = zip(selected.columns.tolist(), selected.plain_kinds.tolist(), suffixes, strict=True)
        return [
            ", ".join(f"{names[c]} {WORDS[k]}" for c, k in zip(columns, kinds, strict=True) if k)
            + suffix
            or NO_REASON
            for columns, kinds, suffix in rows
        ]


def encode_contributions(contributions: Floats) -> np.ndarray:
    """An int8 matrix with only what `Reasons` holds: the leading columns' sign, tenths and rank."""
    columns, signs, tenths = _find_leading_columns(contributions)
    magnitudes = (tenths << _RANK_BITS) + _MAX_COLUMNS - np.arange(columns.shape[1])
    codes = np.zeros(contributions.shape, np.int8)
    np.put_along_axis(codes, columns, signs * magnitudes, axis=1)
    return codes


def _find_leading_columns(contributions: Floats) -> tuple[Ints, Floats, np.ndarray]:
    """Each row's largest contributions: columns, signs and tenths. A minor one has sign zero."""
    weights = np.abs(contributions)
    weights = weights / np.maximum(weights.max(axis=1, keepdims=True), 1e-300)
    # Rounding keeps equal weights in column order, whatever noise the split left in them.
    rounded = np.round(weights, 6)
    columns = np.argsort(-rounded, axis=1, kind="stable")[:, :_MAX_COLUMNS]
    leading = np.take_along_axis(rounded, columns, axis=1)
    signs = np.sign(np.take_along_axis(contributions, columns, axis=1))
    signs *= leading >= _MIN_SHARE_OF_FIRST
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    tenths = np.round(np.round(10 * leading / totals, 4)) * np.abs(signs)
    # Rounding up must not take a row's total past 100%.
    tenths = np.diff(np.minimum(tenths.cumsum(axis=1), 10), axis=1, prepend=0)
    return columns, signs, tenths.astype(np.int8)
