"""Queries that each site evaluates once, on the merged summaries of its partitions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from distad.sites import Sites


@dataclass(frozen=True)
class _SiteQuery:
    summary: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def merge(self, other: Self) -> Self:
        return replace(self, summary=self.summary.merge(other.summary))


async def query_sites(summaries: Sites, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Each site merges its `summaries`, and sends only `function(merged, *arguments)`."""
    queries = summaries.view(_create_query, function, *arguments)
    return list((await queries.reduce_by_site(finish=_evaluate_query)).values())


def _create_query(summary: Any, function: Callable[..., Any], *arguments: Any) -> _SiteQuery:
    return _SiteQuery(summary, function, arguments)


def _evaluate_query(query: _SiteQuery) -> Any:
    return query.function(query.summary, *query.arguments)
