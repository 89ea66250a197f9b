"""Context: the columns that say what a row should be compared with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from distad.arrays import Floats
from distad.errors import InputError, require, require_count
from distad.io.categories import respell_words
from distad.io.chunk import Chunk
from distad.io.columns import Column, match_key, resolve
from distad.io.rows import Context
from distad.io.table import Table
from distad.io.text import hash_as_text, hash_categories
from distad.io.times import parse_local_times

SITE, EACH = "site", "each"
CALENDAR = ("hour", "weekday", "month")
_MAX_BINS = 1000
_HOUR = 3_600_000_000
_THURSDAY = 3  # 1 January 1970, counting from Monday.


def parse_context_names(
    names: str | Iterable[Any] | None, time: str | None = None
) -> tuple[str, ...]:
    """One name, a list, or names with commas. `hour` and the like are those of `time`, if given."""
    items = [] if names is None else names if isinstance(names, list | tuple) else [names]
    parts = [part.strip() for item in items for part in str(item).split(",")]
    return tuple(f"{time}:{p}" if time and match_key(p) in CALENDAR else p for p in parts)


@dataclass(frozen=True)
class ContextColumn:
    """`rule` is a part of the `CALENDAR`, `EACH` for categories, `SITE`, or "" for numbers."""

    name: str
    rule: str = ""
    bins: int = 0

    @classmethod
    def named(cls, text: str, available: Sequence[Column]) -> Self:
        """From `NAME` or `NAME:RULE`. A column of the data goes before any other meaning."""
        columns = {match_key(column.name): column for column in available}
        name, rule = text, ""
        if match_key(text) not in columns:
            if match_key(text) == SITE:
                return cls(SITE, SITE)
            require(
                match_key(text) not in CALENDAR,
                f"--context {text} needs --time, to say which column has the times",
            )
            if ":" in text:
                name, rule = text.rsplit(":", 1)
        (name,), rule = resolve([name], available, "--context"), match_key(rule)
        is_numeric = columns[match_key(name)].numeric
        if rule.isdecimal():
            require(is_numeric, f"--context {text}: only numbers can be put in bins")
            require_count(f"the bins of --context {name}", int(rule), 2, _MAX_BINS)
            return cls(name, "", int(rule))
        require(
            rule in ("", EACH, *CALENDAR),
            f"--context {text}: after the colon goes a number of bins, {EACH}, "
            f"{', '.join(CALENDAR)}",
        )
        return cls(name, rule or ("" if is_numeric else EACH))

    @property
    def label(self) -> str:
        return self.rule if self.rule in CALENDAR else self.name

    def read(self, table: Table) -> Floats:
        if self.rule == SITE:  # A table may hold several sites, so `add_site_column` fills this in.
            return np.zeros(len(table))
        if not self.rule:
            return self._read_numbers(table)
        parts = (
            _hash_categories(chunk.read([self.name])[0])
            if self.rule == EACH
            else self._read_calendar(chunk)
            for chunk in table.chunks
            if len(chunk)
        )
        return np.concatenate([np.zeros(0), *parts])

    def _read_numbers(self, table: Table) -> Floats:
        advice = f"to take each value as a category, use --context {self.name}:{EACH}"
        try:
            numbers = table.read_matrix([self.name])[:, 0]
        except InputError as error:
            raise InputError(f"{error.flag_message.partition(';')[0]}; or {advice}") from None
        is_exact = self.bins or not np.any((np.abs(numbers) > 2**53) & np.isfinite(numbers))
        require(is_exact, f"--context {self.name!r} has numbers too large to tell apart; {advice}")
        return numbers

    def _read_calendar(self, chunk: Chunk) -> Floats:
        times, lead = parse_local_times(*chunk.read_time_column(self.name))
        is_timed = np.isfinite(times.values)
        require(
            times.is_clock or not is_timed.any(),
            f"--context {self.rule} needs dates, and {self.name!r} holds plain numbers",
        )
        hours = (np.where(is_timed, times.values, 0) + lead).astype(np.int64) // _HOUR
        if self.rule == "month":
            parts = hours.astype("datetime64[h]").astype("datetime64[M]").astype(np.int64) % 12
        else:
            parts = hours % 24 if self.rule == "hour" else (hours // 24 + _THURSDAY) % 7
        return np.where(is_timed, parts, np.nan)


def _hash_categories(cells: pa.ChunkedArray) -> Floats:
    """Hashes of the cells' text, spelled alike for every kind of file."""
    require(not pa.types.is_nested(cells.type), f"a --context cannot hold {cells.type}")
    return hash_as_text(cells, respell_words)


def read_context(table: Table, columns: Sequence[ContextColumn]) -> Context:
    return Context(
        np.array([column.read(table) for column in columns]).T,
        tuple(column.rule in (SITE, EACH) for column in columns),
        tuple(column.bins for column in columns),
    )


def add_site_column(context: Context, site: str, index: int) -> Context:
    values = context.values.copy("F")
    values[:, index] = hash_categories(pa.chunked_array([[site]]))[0]
    return Context(values, context.is_hashed, context.bins)
