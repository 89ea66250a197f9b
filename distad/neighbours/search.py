"""The messages of a search across sites, and what each side does with them."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.io.rows import Rows
from distad.neighbours.index import Index
from distad.neighbours.regions import RegionMap


@dataclass(frozen=True)
class Search:
    """The `k` nearest rows. `distinct` skips exact copies of the query.

    A query whose `reduce_distances` falls below `floor` is of no more interest, and goes no
    further. Without `identify`, replies hold distances alone.
    """

    k: int
    floor: float = 0.0
    by_mean: bool = False
    distinct: bool = False
    identify: bool = False

    def reduce_distances(self, nearest: Nearest) -> Floats:
        """The distance to the farthest of the other rows, or with `by_mean` their mean distance."""
        distances = nearest.without_self().distances
        return distances.mean(axis=1) if self.by_mean else distances[:, -1].copy()


@dataclass(frozen=True)
class Nearest:
    """(queries, k) ascending distances, padded with infinity, and the rows at those distances."""

    payload_kind: ClassVar[str] = "scores"

    distances: Floats
    neighbours: Ints | None

    @classmethod
    def none(cls, count: int, search: Search) -> Self:
        shape = (count, search.k)
        return cls(np.full(shape, np.inf), np.full(shape, -1) if search.identify else None)

    @classmethod
    def within(
        cls, index: Index, queries: Floats | None, radius: Floats | None, search: Search
    ) -> Self:
        distances, ids = index.find_nearest(
            queries, search.k, radius=radius, distinct=search.distinct, identify=search.identify
        )
        return cls(distances, ids if search.identify else None)

    @property
    def ids(self) -> Ints:
        assert self.neighbours is not None, "the search did not identify its neighbours"
        return self.neighbours

    def take(self, which: Ints | Bools) -> Nearest:
        return Nearest(self.distances[which], None if self.neighbours is None else self.ids[which])

    def without_self(self) -> Nearest:
        """One neighbour fewer: a row at distance zero if there is one, and else the farthest."""
        is_self = self.distances[:, :1] == 0

        def shorten(table: np.ndarray) -> np.ndarray:
            return table[:, 1:] if is_self.all() else np.where(is_self, table[:, 1:], table[:, :-1])

        neighbours = None if self.neighbours is None else shorten(self.neighbours)
        return Nearest(shorten(self.distances), neighbours)

    def merge_replies(self, replies: list[tuple[Ints, Nearest]]) -> Nearest:
        """With each reply merged into the given queries; ties go to the earlier row."""
        if not replies:
            return self
        distances = self.distances.copy()
        neighbours = None if self.neighbours is None else self.neighbours.copy()
        k = distances.shape[1]
        for queries, reply in replies:
            useful = np.isfinite(reply.distances[:, 0])
            is_first = np.isinf(distances[queries, 0])
            distances[queries[is_first]] = reply.distances[is_first]
            if neighbours is not None:
                neighbours[queries[is_first]] = reply.ids[is_first]
            queries, reply = queries[useful & ~is_first], reply.take(useful & ~is_first)
            both = np.hstack([distances[queries], reply.distances])
            if neighbours is None:
                distances[queries] = np.sort(both, axis=1)[:, :k]
                continue
            ids = np.hstack([neighbours[queries], reply.ids])
            best = np.lexsort((ids, both), axis=1)[:, :k]
            distances[queries] = np.take_along_axis(both, best, axis=1)
            neighbours[queries] = np.take_along_axis(ids, best, axis=1)
        return Nearest(distances, neighbours)


@dataclass(frozen=True)
class Found:
    """The state of one partition's queries. `asked` is the site that each went to first."""

    ids: Ints
    nearest: Nearest
    asked: np.ndarray | None = None

    def take(self, which: Ints | Bools) -> Found:
        return Found(self.ids[which], self.nearest.take(which))

    def joined(self, other: Found) -> Found:
        """Both sets of queries, in order of identity."""
        left, right = self.nearest, other.nearest
        neighbours = None if left.neighbours is None else np.vstack([left.ids, right.ids])
        nearest = Nearest(np.vstack([left.distances, right.distances]), neighbours)
        ids = np.concatenate([self.ids, other.ids])
        return Found(ids, nearest).take(np.argsort(ids, kind="stable"))


@dataclass(frozen=True)
class NeighbourQuery:
    """`searched` is the first row of the asker's own index, which need not be searched again."""

    payload_kind: ClassVar[str] = "rows"

    queries: Floats
    radius: Floats
    search: Search
    searched: int | None

    def __len__(self) -> int:
        return len(self.queries)


Outbox = tuple[tuple[Found, dict[str, Ints]], dict[str, NeighbourQuery]]


def search_home(queries: Rows, index: Index, search: Search) -> Found:
    return Found(queries.ids, Nearest.within(index, queries.values, None, search))


def search_all_home(index: Index, search: Search) -> Found:
    return Found(index.ids, Nearest.within(index, None, None, search))


def query_own_site(
    queries: Rows, found: Found, index: Index, site: str | None, search: Search
) -> Outbox:
    """Ask the site's other partitions; `site` is None where there are none."""
    routes = {} if site is None else {site: _mask_unresolved(found, search)}
    return _build_outbox(queries, found, routes, search, int(index.ids[0]) if len(index) else None)


def query_nearest_site(
    queries: Rows, sites: tuple[str, ...], region_map: RegionMap | None, search: Search
) -> Outbox:
    """A query with no site of its own starts at the one most likely to hold its neighbours."""
    asked = np.zeros(len(queries), np.int16)
    if region_map is not None:
        nearest = np.full(len(queries), np.inf)
        for index in range(len(sites)):
            distances = region_map.compute_distances(queries.values, index)
            asked[distances < nearest] = index
            nearest = np.minimum(nearest, distances)
    found = Found(queries.ids, Nearest.none(len(queries), search), asked)
    routes = {site: np.flatnonzero(asked == index) for index, site in enumerate(sites)}
    return _build_outbox(queries, found, routes, search)


def query_other_sites(
    queries: Rows, found: Found, region_map: RegionMap, site_range: tuple[int, int], search: Search
) -> Outbox:
    """Ask the sites in a range of indices, which wraps round, wherever they could matter."""
    unsettled = _mask_unresolved(found, search)
    values, bound = queries.values[unsettled], found.nearest.distances[unsettled, -1]
    routes = {}
    for index in (
        (np.arange(*site_range) % len(region_map.sites)).tolist() if len(unsettled) else []
    ):
        if region_map.has_rows(index):
            could_matter = region_map.compute_distances(values, index) <= bound
            if found.asked is not None:
                could_matter &= found.asked[unsettled] != index
            routes[region_map.sites[index]] = unsettled[could_matter]
    return _build_outbox(queries, found, routes, search)


def answer_query(index: Index, question: NeighbourQuery, so_far: Nearest | None) -> Nearest:
    search = question.search
    if len(index) == 0 or index.ids[0] == question.searched:
        return so_far or Nearest.none(len(question), search)
    if so_far is None:
        return Nearest.within(index, question.queries, question.radius, search)
    radius = np.minimum(question.radius, so_far.distances[:, -1])
    open_ = np.flatnonzero(radius >= search.floor)
    reply = Nearest.within(index, question.queries[open_], radius[open_], search)
    return so_far.merge_replies([(open_, reply)])


def merge_replies(context: tuple[Found, dict[str, Ints]], replies: dict[str, Nearest]) -> Found:
    found, routes = context
    improved = found.nearest.merge_replies(
        [(routes[site], reply) for site, reply in replies.items()]
    )
    return replace(found, nearest=improved)


def _mask_unresolved(found: Found, search: Search) -> Ints:
    """Nothing is nearer than distance zero, and exact copies are interchangeable."""
    is_open = found.nearest.distances[:, -1] > 0
    if search.floor > 0:
        is_open &= search.reduce_distances(found.nearest) >= search.floor
    return np.flatnonzero(is_open)


def _build_outbox(
    queries: Rows,
    found: Found,
    routes: dict[str, Ints],
    search: Search,
    searched: int | None = None,
) -> Outbox:
    questions = {
        site: NeighbourQuery(
            queries.values if len(chosen) == len(queries) else queries.values[chosen],
            found.nearest.distances[chosen, -1],
            search,
            searched,
        )
        for site, chosen in routes.items()
        if len(chosen)
    }
    return (found, routes), questions
