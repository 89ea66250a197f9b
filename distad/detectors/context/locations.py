"""The distinct locations among the rows, each with its mean values, held at one site only."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints, locate
from distad.detectors.context.base import get_context
from distad.detectors.context.segments import hash_column
from distad.io.rows import MAX_VALUE, Rows
from distad.sites import Sites


@dataclass(frozen=True)
class Sums:
    """For each of the ascending `keys`, each column's count of values and their sum."""

    payload_kind: ClassVar[str] = "rows"

    keys: Ints
    sums: Floats

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def from_terms(cls, keys: Ints, terms: Floats) -> Self:
        keys, indices = np.unique(keys, return_inverse=True)
        sums = [np.bincount(indices, line, len(keys)) for line in terms.T]
        return cls(keys, np.array(sums, float).T)

    def merge(self, other: Self) -> Sums:
        return Sums.from_terms(np.append(self.keys, other.keys), np.vstack([self.sums, other.sums]))

    def select_keys(self, keys: Ints) -> Sums:
        indices = locate(keys, self.keys)[1]
        return Sums(self.keys[indices], self.sums[indices])

    @property
    def means(self) -> Floats:
        counts, sums = np.hsplit(self.sums, 2)
        return sums / np.where(counts > 0, counts, np.nan)


@dataclass(frozen=True)
class Locations:
    """A partition's locations in order of key. `points` have the identity of each one's first row.

    `of_rows` is each row's location, or -1 where a coordinate is missing.
    """

    points: Rows
    sums: Sums
    of_rows: Ints

    @classmethod
    def from_rows(cls, rows: Rows, are_nodes: bool) -> Self:
        """A node's key is the hash of its name."""
        coordinates = get_context(rows).values
        known = np.flatnonzero(np.all(np.abs(coordinates) <= MAX_VALUE, axis=1))
        keys = np.zeros(len(known), np.int64)
        for line in coordinates[known].T:
            keys = line.astype(np.int64) if are_nodes else hash_column(line, keys)
        _, firsts, indices = np.unique(keys, return_index=True, return_inverse=True)
        of_rows, values = np.full(len(rows), -1), rows.values[known]
        of_rows[known], firsts = indices, known[firsts]
        is_value = np.abs(values) <= MAX_VALUE
        sums = Sums.from_terms(keys, np.hstack([is_value, np.where(is_value, values, 0)]))
        return cls(Rows(coordinates[firsts], rows.ids[firsts], clean=True), sums, of_rows)

    def keys(self) -> Ints:
        return self.sums.keys

    @property
    def order(self) -> Ints:
        return np.argsort(self.points.ids)


async def assign_locations(locations: Sites) -> tuple[Sites, int]:
    """Partitions of (points, their means), with each location where it first occurs; and the count.

    The coordinator sees the hashes of the locations, and the sums of those that partitions share.
    """
    held = await locations.collect(Locations.keys)
    keys = pd.Series(np.concatenate(held))
    cuts = np.cumsum([len(part) for part in held])[:-1]
    is_shared, is_repeat = (np.split(keys.duplicated(k).to_numpy(), cuts) for k in (False, "first"))
    asking = locations.address(
        _select_sums, [k[shared] for k, shared in zip(held, is_shared, strict=True)]
    )
    totals = await asking.reduce()
    messages = [
        (part[repeat], totals.select_keys(part[shared & ~repeat]))
        for part, shared, repeat in zip(held, is_shared, is_repeat, strict=True)
    ]
    return locations.address(_select_owned, messages), keys.nunique()


def _select_sums(locations: Locations, keys: Ints) -> Sums:
    return locations.sums.select_keys(keys)


def _select_owned(locations: Locations, message: tuple[Ints, Sums]) -> tuple[Rows, Rows]:
    (elsewhere, totals), keys, means = message, locations.sums.keys, locations.sums.means
    means[np.searchsorted(keys, totals.keys)] = totals.means
    order = locations.order
    kept = order[~np.isin(keys[order], elsewhere)]
    return locations.points.take(kept), Rows(means[kept], locations.points.ids[kept], clean=False)
