"""One table split into sites by the values of a column. The rows stay where they were read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow.compute as pc

from distad.arrays import Floats, Ints
from distad.backends.tasks import CachePolicy, Task
from distad.errors import require
from distad.io.columns import FeatureTypes
from distad.io.rows import Rows
from distad.io.table import Table
from distad.sites.driver import Partition
from distad.sites.sites import Sites
from distad.sites.sources import MAX_SITES, check_site_names


@dataclass(frozen=True)
class _Grouping:
    """A table's rows ordered by site, with the sites in order of first appearance."""

    counts: dict[str, int]
    order: Ints
    positions: Ints


@dataclass(frozen=True)
class _Piece:
    """One site's rows within one table, as a range of that table's grouped rows."""

    site: str
    table: int
    start: int
    ids: range


class SiteColumn:
    def __init__(self, tables: Sites, groupings: Sites, pieces: Sequence[_Piece]) -> None:
        self._tables = tables
        self._groupings = groupings
        self._pieces = pieces

    @classmethod
    async def read(cls, tables: Sites, name: str) -> Self:
        groupings = tables.map(_group_by_site, name)
        ranges: dict[str, list[tuple[int, int, int]]] = {}
        for table, counts in enumerate(await groupings.collect(_get_counts)):
            start = 0
            for site, count in counts.items():
                ranges.setdefault(site, []).append((table, start, count))
                start += count
        check_site_names(list(ranges))
        pieces, first_id = [], 0
        for site, parts in ranges.items():
            for table, start, count in parts:
                pieces.append(_Piece(site, table, start, range(first_id, first_id + count)))
                first_id += count
        return cls(tables, groupings, pieces)

    def load(self, names: Sequence[str], types: FeatureTypes) -> Sites:
        grouped = self._tables.zip(self._groupings).map(_read_grouped_numbers, names, types)
        return self._split_groups(grouped).view(_build_rows, types)

    def divide(self, derived: Sites) -> Sites:
        return self._split_groups(derived.zip(self._groupings).map(_sort_by_site)).view(_get_values)

    def positions(self) -> Sites:
        return self._split_groups(self._groupings.view(_get_positions)).view(_get_values)

    async def find_positions(self, ids: Ints) -> Ints:
        order = np.argsort(ids)
        pieces = self._split_groups(self._groupings.view(_get_positions))
        found = await pieces.pick(_take_values, ids[order]).collect()
        return np.concatenate([ids[:0], *found])[np.argsort(order)]

    def _split_groups(self, grouped: Sites) -> Sites:
        partitions = []
        for piece in self._pieces:
            whole = grouped.partitions[piece.table]
            arguments = (piece.start, len(piece.ids), piece.ids.start)
            task = Task(whole.task.host, CachePolicy.INLINE, _slice_group, (whole.task,), arguments)
            partitions.append(Partition(piece.site, task, piece.ids, whole.origin))
        return Sites(grouped.session, tuple(partitions))


def _group_by_site(table: Table, name: str) -> _Grouping:
    cells = pc.utf8_trim_whitespace(table.text(name)).fill_null("").combine_chunks()
    encoded = cells.dictionary_encode()
    require(
        len(encoded.dictionary) <= MAX_SITES,
        f"--site-column {name!r} has over {MAX_SITES:,} different values",
    )
    sites = encoded.dictionary.to_pylist()
    require("" not in sites, f"--site-column {name!r} has empty cells")
    codes = encoded.indices.to_numpy()
    order = np.argsort(codes.astype(np.int16), kind="stable")
    counts = dict(zip(sites, np.bincount(codes).tolist(), strict=True))
    return _Grouping(counts, order, table.first + order)


def _get_counts(grouping: _Grouping) -> dict[str, int]:
    return grouping.counts


def _get_positions(grouping: _Grouping) -> Ints:
    return grouping.positions


def _sort_by_site(rows: np.ndarray, grouping: _Grouping) -> np.ndarray:
    return rows[grouping.order]


def _read_grouped_numbers(
    table: Table, grouping: _Grouping, names: Sequence[str], types: FeatureTypes
) -> Floats:
    return np.ascontiguousarray(table.read_matrix(names, types)[grouping.order])


def _slice_group(
    grouped: np.ndarray, start: int, count: int, first_id: int
) -> tuple[np.ndarray, int]:
    return grouped[start : start + count], first_id


def _build_rows(piece: tuple[Floats, int], types: FeatureTypes) -> Rows:
    return Rows.from_values(*piece, types.categorical, types.dates)


def _get_values(piece: tuple[Ints, int]) -> Ints:
    return piece[0]


def _take_values(piece: tuple[Ints, int], ids: Ints) -> Ints:
    values, first_id = piece
    return values[ids - first_id]
