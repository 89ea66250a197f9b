"""Asking the site that owns a neighbour for a few numbers about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints, locate
from distad.io.rows import Rows
from distad.neighbours.index import Index
from distad.neighbours.search import Found
from distad.sites import Sites
from distad.sites.exchange import exchange


@dataclass(frozen=True)
class _Comparison:
    """Query i is to be compared with the row `ids[i]`."""

    payload_kind: ClassVar[str] = "rows"

    ids: Ints
    queries: Floats
    describe: Callable[[Floats], np.ndarray]

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class _Reply:
    payload_kind: ClassVar[str] = "scores"

    values: np.ndarray


@dataclass(frozen=True)
class _ValuesReply(_Reply):
    payload_kind: ClassVar[str] = "rows"

    def __len__(self) -> int:
        return len(self.values)


# The shape of the result, each site's places in it, and for each neighbour its row there.
_Context = tuple[tuple[int, int], dict[str, Ints], np.ndarray | slice]


async def fetch_notes(found: Sites, notes: Sites, width: int, are_values: bool = False) -> Sites:
    """For partitions of `Found`, the (queries, k, width) notes on their neighbours.

    `notes` are partitions of `Rows`. A neighbour that has none there reads as zeros. Notes
    that `are_values` of the data count as rows.
    """
    asking = found.view(_request_notes, _get_id_stops(notes), width)
    answer = _serve_values if are_values else _serve_notes
    return (await exchange(asking, notes, answer, _merge_replies)).view(_expand_values)


async def compare_with_farthest(
    queries: Sites, found: Sites, indexes: Sites, describe: Callable[[Floats], np.ndarray]
) -> Sites:
    """`describe(query - its farthest neighbour)`, worked out at that neighbour's site."""
    asking = queries.zip(found).view(_request_comparison, _get_id_stops(indexes), describe)
    return (await exchange(asking, indexes, _serve_comparison, _merge_replies)).view(_expand_values)


def _get_id_stops(sites: Sites) -> dict[str, int]:
    return {part.site: part.ids.stop for part in sites.partitions}


def _route_ids(ids: Ints, stops: dict[str, int]) -> dict[str, Ints]:
    owners, names = np.searchsorted(list(stops.values()), ids, "right"), list(stops)
    return {names[owner]: np.flatnonzero(owners == owner) for owner in np.unique(owners)}


def _request_notes(found: Found, stops: dict[str, int], width: int) -> tuple[_Context, Any]:
    neighbours = found.nearest.without_self().ids
    codes, ids = pd.factorize(neighbours.ravel())
    routes = _route_ids(ids, stops)
    context = ((len(ids), width), routes, codes.astype(np.int32).reshape(neighbours.shape))
    return context, {site: ids[indices] for site, indices in routes.items()}


def _serve_notes(notes: Rows, ids: Ints, so_far: _Reply | None) -> _Reply:
    values = so_far.values.copy() if so_far else np.zeros((len(ids), notes.values.shape[1]))
    here, indices = locate(ids, notes.ids)
    values[here] = notes.values[indices]
    return _Reply(values)


def _serve_values(notes: Rows, ids: Ints, so_far: _Reply | None) -> _Reply:
    return _ValuesReply(_serve_notes(notes, ids, so_far).values)


def _request_comparison(
    queries: Rows, found: Found, stops: dict[str, int], describe: Callable[[Floats], np.ndarray]
) -> tuple[_Context, Any]:
    ids = found.nearest.without_self().ids[:, -1]
    routes = _route_ids(ids, stops)
    questions = {
        site: _Comparison(ids[indices], queries.values[indices], describe)
        for site, indices in routes.items()
    }
    return ((len(ids), queries.values.shape[1]), routes, slice(None)), questions


def _serve_comparison(index: Index, question: _Comparison, so_far: _Reply | None) -> _Reply:
    here, indices = locate(question.ids, index.ids)
    described = question.describe(question.queries[here] - index.points(indices))
    values = so_far.values.copy() if so_far else np.zeros(question.queries.shape, described.dtype)
    values[here] = described
    return _Reply(values)


def _merge_replies(
    context: _Context, replies: dict[str, _Reply]
) -> tuple[Floats, np.ndarray | slice]:
    shape, routes, codes = context
    values = np.empty(shape)
    for site, reply in replies.items():
        values[routes[site]] = reply.values
    return values, codes


def _expand_values(gathered: tuple[Floats, np.ndarray | slice]) -> Floats:
    values, codes = gathered
    return values[codes] if isinstance(codes, slice) else values.take(codes, axis=0)
