"""The rows that neighbours are sought among, indexed where they live."""

from itertools import pairwise

import numpy as np

from distad.arrays import Bools, Ints
from distad.io.rows import Rows
from distad.neighbours import search as protocol
from distad.neighbours.index import Index
from distad.neighbours.metric import Metric
from distad.neighbours.regions import RegionMap, Regions
from distad.neighbours.search import Search
from distad.sites import Sites, gather
from distad.sites.exchange import exchange
from distad.summaries.standardiser import Standardiser


class Reference:
    """`points` are partitions of `Rows`; `units` give their rough centre and spread.

    The indexes hold the only copy of the points, so those given may be a view.
    """

    def __init__(self, points: Sites, metric: Metric, units: Standardiser) -> None:
        self.metric = metric
        self.units = units
        self.indexes = points.map(_build_index, metric)
        self.points = self.indexes.view(select_points)
        self._regions: list[Regions] = []
        self._own_atlases: Sites | None = None

    async def find_nearest(self, queries: Sites, search: Search) -> Sites:
        """Partitions of `Found`, for partitions of `Rows`: some of `points`, or new rows."""
        if queries.derives_from_same_rows(self.points):
            return await self._search_remote(
                queries, await self._search_local(queries, search), search
            )
        names = self.points.names
        atlas = await self._build_region_map() if len(names) > 1 else None
        found = await self._exchange_queries(
            queries.view(protocol.query_nearest_site, names, atlas, search)
        )
        if atlas is None:
            return found
        everywhere = (0, len(names))
        asking = queries.zip(found).view(protocol.query_other_sites, atlas, everywhere, search)
        return await self._exchange_queries(asking)

    async def _search_local(self, queries: Sites, search: Search) -> Sites:
        """Among the rows of each query's own site. No row crosses."""
        if queries is self.points:
            found = self.indexes.store(protocol.search_all_home, search)
        else:
            found = queries.zip(self.indexes).store(protocol.search_home, search)
        is_split = {
            name: len(site.partitions) > 1 for name, site in self.points.group_by_site().items()
        }
        homes = [part.site if is_split[part.site] else None for part in queries.partitions]
        if not any(homes):
            return found
        asking = queries.zip(found, self.indexes).address(protocol.query_own_site, homes, search)
        return await self._exchange_queries(asking)

    async def _search_remote(self, queries: Sites, found: Sites, search: Search) -> Sites:
        """With a floor, ask one other site, then two, then four: most queries drop out early."""
        count = len(self.points.names)
        if count == 1:
            return found
        if self._own_atlases is None:
            self._own_atlases = self.points.broadcast_value(await self._build_region_map())
        home = {name: index for index, name in enumerate(self.points.names)}
        homes = [home[part.site] for part in queries.partitions]
        starts = [1 << wave for wave in range((count - 1).bit_length())] if search.floor else [1]
        for start, stop in pairwise([*starts, count]):
            site_ranges = [(index + start, index + stop) for index in homes]
            asking = queries.zip(found, self._own_atlases)
            found = await self._exchange_queries(
                asking.address(protocol.query_other_sites, site_ranges, search)
            )
        return found

    async def _exchange_queries(self, asking: Sites) -> Sites:
        return await exchange(asking, self.indexes, protocol.answer_query, protocol.merge_replies)

    async def _build_region_map(self) -> RegionMap:
        if not self._regions:
            sites = self.indexes.group_by_site().values()
            self._regions = await gather(
                *(site.reduce(Regions.from_index, self.units) for site in sites)
            )
        return RegionMap(self.points.names, tuple(self._regions), self.units, self.metric)


def _build_index(points: Rows, metric: Metric) -> Index:
    return Index(points.values, np.asarray(points.ids), metric)


def select_points(index: Index, which: Bools | Ints | slice = slice(None)) -> Rows:
    return Rows(index.points(which), index.ids[which], clean=True)
