"""The noise rows of DBSCAN (Ester, Kriegel, Sander and Xu, 1996)."""

from dataclasses import replace

import numpy as np

from distad.arrays import Floats
from distad.detectors.interface import ScoreQuery
from distad.detectors.model import with_parameters
from distad.detectors.neighbour.base import MAX_NEIGHBOURS, NeighbourDetector
from distad.detectors.traits import DISTRIBUTED_KNN, Traits
from distad.errors import require_between, require_count
from distad.io.rows import Rows
from distad.neighbours.lookup import fetch_notes
from distad.neighbours.search import Found
from distad.neighbours.top import find_top_distances
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.scores import Scored, get_tie_tolerance, select_scores_at_ranks


@with_schema("dbscan", "eps min_samples eps_?")
@with_parameters
class DBSCAN(NeighbourDetector):
    """The least radius at which a row would be a core row, or within reach of one.

    Noise is then a score above `eps`, and the other rows are ranked too. A core row has
    `min_samples` rows within the radius, itself included. Without `eps`, the radius is the
    core distance that `alpha` of the normal rows exceed, so at most that fraction are noise.

    Parameters
    ----------
    metric : str, default="euclidean"
        euclidean, manhattan, minkowski or hamming.
    p : float, default=2.0
        The order of the minkowski metric.
    standardise : bool, default=True
        Scale each column before measuring distances.
    eps : float, optional
        The radius of a neighbourhood.
    min_samples : int, default=5
        The number of rows within `eps` that makes a core row.
    alpha : float, default=0.002
        Without `eps`, the fraction of normal rows that are expected not to be core rows.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    eps_ : float
        The radius used.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Ester, Kriegel, Sander and Xu, "A density-based algorithm for discovering clusters in large
    spatial databases with noise", 1996.

    Examples
    --------
    >>> rows = [[0.0], [1.0], [2.0], [9.0]]
    >>> DBSCAN(eps=1.0, min_samples=3, standardise=False).fit_predict(rows)
    array([ 1,  1,  1, -1])
    """

    traits = Traits(
        name="dbscan",
        family="neighbour",
        finds="a row that belongs to no dense cluster",
        assumes="clusters of like density",
        rounds="10 to 40",
        sends="rows that are not core rows at home, distances, coarse boxes",
        strategy=DISTRIBUTED_KNN,
        reveals_values=True,
    )

    eps: float | None = None
    min_samples: int = 5

    def check_parameters(self) -> None:
        super().check_parameters()
        require_count("min_samples", self.min_samples, minimum=2, maximum=MAX_NEIGHBOURS)
        if self.eps is not None:
            require_between("eps", self.eps, 0, np.inf)

    def _count_neighbours(self, n_rows: int) -> int:
        return self.min_samples - 1

    async def _take_notes(self) -> Sites:
        return (await self._find_neighbours(self._reference.points)).map(_get_core_distances)

    async def _score_points(self, points: Sites, need: ScoreQuery | None) -> Sites:
        if need is None:
            return await _find_min_radii(
                await self._find_neighbours(points), await self._notes(), 0.0
            )
        # No score exceeds the row's core distance, so only remote rows can matter. A neighbour
        # that is not remote has a core distance below the floor, and zero can stand in for it.
        wider = replace(need, top=2 * need.top)
        while True:
            found, floor = await find_top_distances(
                self._reference, self._search, wider.top, wider.above
            )
            scored = await _find_min_radii(found, found.view(_get_core_distances), floor)
            if not need.top or floor <= 0:
                return scored
            (cut,) = await select_scores_at_ranks(scored, [need.top])
            if cut - get_tie_tolerance(cut) >= floor:
                return scored
            wider = replace(wider, top=4 * wider.top)

    @property
    def is_calibrated(self) -> bool:
        return self.eps is None

    async def compute_limit(self, rows: Sites, sample_size: int) -> float:
        self.eps_ = self.eps or await super().compute_limit(rows, sample_size)
        return self.eps_


async def _find_min_radii(found: Sites, core_distances: Sites, floor: float) -> Sites:
    return found.zip(await fetch_notes(found, core_distances, width=1)).map(
        _compute_min_radius, floor
    )


def _get_core_distances(found: Found) -> Rows:
    return Rows(found.nearest.distances[:, -1:].copy(), found.ids, clean=True)


def _compute_min_radius(found: Found, neighbour_cores: Floats, floor: float) -> Scored:
    """Only a neighbour nearer than the row's own core distance can lower its radius."""
    distances = found.nearest.without_self().distances
    radii = np.minimum(
        distances[:, -1], np.maximum(distances, neighbour_cores[:, :, 0]).min(axis=1)
    )
    return Scored(found.ids, radii).take(radii >= floor)
