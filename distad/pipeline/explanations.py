"""The `explanation` column: each reason with its share and, where shown, its value and range."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from distad.detectors.reasons import EMPTY, NO_REASON, RARE, WORDS, Reasons
from distad.errors import shorten_text
from distad.io.context import ContextColumn
from distad.pipeline.usual_values import UsualValues

_SHARES = ("under 10%", *(f"{10 * tenths}%" for tenths in range(1, 11)))
_VALUE_DIGITS, _RANGE_DIGITS, _MAX_DIGITS = 5, 3, 15
_MIN_FREQUENCY = 0.001
_TIME_UNITS = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def format_explanations(
    reasons: Reasons,
    features: Sequence[str],
    context: Sequence[ContextColumn],
    cells: pd.DataFrame,
    usual: UsualValues,
) -> list[str]:
    """Such as "fare 150 (60%; usually 3.5 to 52), tip high (20%)", for each row of `reasons`.

    `cells` has those rows' values, in the columns that may be shown.
    """
    kinds = reasons.plain_kinds
    parts = np.full(kinds.shape, "", object)
    rows, ranks = np.nonzero(kinds)
    by_column = pd.Series(rows).groupby(reasons.columns[rows, ranks]).indices
    for column, indices in by_column.items():
        name, entries = features[column], (rows[indices], ranks[indices])
        column_kinds = kinds[entries].tolist()
        shares = [_SHARES[tenths] for tenths in reasons.tenths[entries].tolist()]
        if name not in cells:
            pairs = zip(column_kinds, shares, strict=True)
            parts[entries] = [f"{name} {WORDS[kind]} ({share})" for kind, share in pairs]
            continue
        values = cells[name].take(entries[0])
        if column_kinds[0] == RARE:
            frequencies = usual.frequencies.get(column)
            fractions = None if frequencies is None else frequencies[reasons.ids[entries[0]]]
            details = _describe_categories(values, fractions)
        elif column in usual.durations:
            start, seconds = usual.durations[column]
            details = _describe_durations(
                seconds[reasons.ids[entries[0]]], start, usual.ranges.get(column)
            )
        else:
            details = _describe_values(values, column_kinds, usual.ranges.get(column))
        parts[entries] = [
            f"{name} {value} ({share}{note})"
            for share, (value, note) in zip(shares, details, strict=True)
        ]
    lines = zip(parts.tolist(), reasons.list_context_suffixes(context), strict=True)
    return [", ".join(filter(None, line)) + suffix or NO_REASON for line, suffix in lines]


def _describe_categories(
    values: pd.Series, fractions: pd.Series | None
) -> Iterator[tuple[str, str]]:
    """Each cell's text, and a note with its frequency if `fractions` are known."""
    codes, categories = pd.factorize(values)
    names = [f"'{shorten_text(name)}'" if name != "" else WORDS[EMPTY] for name in categories]
    names.append(WORDS[EMPTY])
    notes = [f"; {WORDS[RARE]}"] * len(codes)
    if fractions is not None:
        known = {fraction: _format_frequency(fraction) for fraction in fractions.unique().tolist()}
        notes = [known[fraction] for fraction in fractions.tolist()]
    return zip([names[code] for code in codes.tolist()], notes, strict=True)


def _format_frequency(fraction: float) -> str:
    if fraction < _MIN_FREQUENCY:
        return f"; in under {_MIN_FREQUENCY:.1%} of rows"
    return f"; in {fraction:.{int(fraction < 0.01)}%} of rows"


def _describe_durations(
    seconds: pd.Series, start: str, bounds: tuple[float, float] | None
) -> Iterator[tuple[str, str]]:
    """Such as "3 min after pickup", and a note with the usual range."""
    ends = dict.fromkeys(map(_format_duration, bounds or ()))
    note = f"; usually {' to '.join(ends)}" if ends else ""
    for value in seconds.tolist():
        text = f"{_format_duration(abs(value))} {'before' if value < 0 else 'after'} {start}"
        yield WORDS[EMPTY] if math.isnan(value) else text, note


def _format_duration(seconds: float) -> str:
    unit, length = next(
        (pair for pair in _TIME_UNITS if abs(seconds) >= 2 * pair[1]), _TIME_UNITS[-1]
    )
    return f"{_format_value(seconds / length, _RANGE_DIGITS)} {unit}"


def _describe_values(
    values: pd.Series, kinds: list[int], bounds: tuple[Any, Any] | None
) -> Iterator[tuple[str, str]]:
    """Each cell's text, and a note with the usual range or else the direction."""
    digits, usually = _VALUE_DIGITS, ""
    is_inside = np.zeros(len(values), bool)
    if bounds is not None:
        low, high = (bool(bound) for bound in bounds) if values.dtype == bool else bounds
        range_digits = _RANGE_DIGITS + _count_common_digits(low, high)
        digits = min(max(digits, range_digits + 2), _MAX_DIGITS)
        usually = f"; usually {_format_range(low, high, range_digits)}"
        if values.dtype.kind in "iuf":
            is_inside = values.between(low, high).to_numpy()
    # A value within its usual range is odd only in combination with the row's other cells.
    notes = {
        (kind, inside): f"; {word} for this row{usually}" if inside else usually or f"; {word}"
        for kind, word in WORDS.items()
        for inside in (False, True)
    }
    for value, kind, inside in zip(values.tolist(), kinds, is_inside.tolist(), strict=True):
        if kind == EMPTY:
            yield WORDS[EMPTY], usually
        else:
            yield _format_value(value, digits), notes[kind, inside]


def _count_common_digits(low: Any, high: Any) -> int:
    """The number of leading digits that do not distinguish two floats."""
    if not isinstance(low, float) or low == high:
        return 0
    return max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))


def _format_range(low: Any, high: Any, digits: int) -> str:
    if isinstance(low, pd.Timestamp):
        is_long = high - low >= pd.Timedelta(days=7) or low == low.normalize() == high
        ends = [str(end.date() if is_long else end.floor("s")) for end in (low, high)]
    else:
        ends = [_format_value(end, digits if low != high else _MAX_DIGITS) for end in (low, high)]
    return " to ".join(dict.fromkeys(ends))


def _format_value(value: Any, digits: int) -> str:
    """A float has `digits` significant digits, or all those before its decimal point."""
    if isinstance(value, pd.Timestamp) and value == value.normalize():
        return str(value.date())
    if not isinstance(value, float):
        return str(value) if isinstance(value, int) else shorten_text(value)
    return f"{value:.0f}" if 10.0 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"
