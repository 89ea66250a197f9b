"""The most remote rows, found while searching for few of the others.

A row's k-th distance inside its own partition bounds its true one from above. Rows are searched
in batches, in descending order of that bound, until the next bound is below the cut.
"""

from dataclasses import dataclass, replace

import numpy as np

from distad.arrays import Bools, Floats
from distad.io.rows import Rows
from distad.neighbours.index import Index
from distad.neighbours.reference import Reference, select_points
from distad.neighbours.search import Found, Search
from distad.sites import Sites
from distad.summaries.counts import TopKScores
from distad.summaries.scores import HIGHEST_SCORE, Scored, get_tie_tolerance, select_scores_at_ranks

# The bounds that a partition reports, on average, for choosing where a batch ends.
_MARKS_A_PARTITION = 32


@dataclass(frozen=True)
class _Bounds:
    """`tight` marks the rows whose bound is the true distance within their partition."""

    values: Floats
    tight: Bools

    def between(self, floor: float, ceiling: float) -> Bools:
        return (self.values >= floor) & (self.values < ceiling)


async def find_top_distances(
    reference: Reference, search: Search, top: int, above: float
) -> tuple[Sites, float]:
    """A floor, and partitions of `Found` with every one of the points that is at least as remote.

    The floor admits the `top` most remote points with their ties, and all those `above`.
    """
    points, indexes = reference.points, reference.indexes
    bounds = indexes.store(_initialise_bounds, search.k)
    floor, ceiling, batch = (0.0, np.inf, top) if top else (above, np.inf, points.n_rows)
    kept: Sites | None = None
    while floor < ceiling or kept is None:
        # Twice a fair share, since remote rows are seldom spread evenly.
        share = min(1.0, 2 * batch / points.n_rows)
        bounds = bounds.zip(indexes).store(_tighten_bounds, search.k, share, floor, ceiling)
        cut = await _estimate_batch_bound(bounds, batch, floor, ceiling) if top else floor
        queries = indexes.zip(bounds).map(_select_between, cut, ceiling)
        found = await reference.find_nearest(queries, replace(search, floor=floor))
        kept = found if kept is None else kept.zip(found).store(Found.joined)
        if top:
            (score,) = await select_scores_at_ranks(kept.view(_score_found, search, floor), [top])
            floor = max(floor, min(above, score - get_tie_tolerance(score)))
        ceiling, batch = cut, batch * (1 if np.isinf(ceiling) else 2)
    return kept.view(_select_at_least, search, floor), floor


async def _estimate_batch_bound(bounds: Sites, batch: int, floor: float, ceiling: float) -> float:
    """Roughly the bound of the batch's last row, from every few of each partition's bounds."""
    stride = max(1, batch // (_MARKS_A_PARTITION * len(bounds.partitions)))
    marks = await bounds.reduce(_sample_bounds, -(-batch // stride), stride, floor, ceiling)
    return float(marks.scores[-1]) if len(marks.scores) == marks.size else floor


def _initialise_bounds(index: Index, k: int) -> _Bounds:
    return _Bounds(
        np.minimum(index.compute_upper_bounds(k), HIGHEST_SCORE), np.zeros(len(index), bool)
    )


def _tighten_bounds(
    bounds: _Bounds, index: Index, k: int, share: float, floor: float, ceiling: float
) -> _Bounds:
    """Make the highest bounds between `floor` and `ceiling` tight, for `share` of the rows."""
    values, tight = bounds.values.copy(), bounds.tight.copy()
    requested = step = max(1, int(np.ceil(share * len(values))))
    open_, level = np.flatnonzero(bounds.between(floor, ceiling)), floor
    while True:
        settled = values[open_[tight[open_]]]
        if len(settled) >= requested:
            level = max(level, np.partition(settled, -requested)[-requested])
        open_ = open_[values[open_] >= level]
        loose = open_[~tight[open_]]
        if not len(loose):
            return _Bounds(values, tight)
        step *= 2
        rows = loose if len(loose) <= step else loose[np.argpartition(values[loose], -step)[-step:]]
        values[rows] = np.minimum(index.tighten_bounds(rows, k, level), HIGHEST_SCORE)
        tight[rows] = values[rows] >= level


def _sample_bounds(
    bounds: _Bounds, size: int, stride: int, floor: float, ceiling: float
) -> TopKScores:
    highest = TopKScores.from_scores(bounds.values[bounds.between(floor, ceiling)], size * stride)
    return TopKScores(size, highest.scores[::stride].copy())


def _select_between(index: Index, bounds: _Bounds, cut: float, ceiling: float) -> Rows:
    return select_points(index, bounds.between(cut, ceiling))


def _select_at_least(found: Found, search: Search, floor: float) -> Found:
    return found.take(search.reduce_distances(found.nearest) >= floor)


def _score_found(found: Found, search: Search, floor: float) -> Scored:
    found = _select_at_least(found, search, floor)
    return Scored(found.ids, search.reduce_distances(found.nearest))
