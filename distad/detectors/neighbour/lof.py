"""The local outlier factor (Breunig, Kriegel, Ng and Sander, 2000)."""

import numpy as np

from distad.arrays import Floats
from distad.detectors.interface import ScoreQuery
from distad.detectors.model import with_parameters
from distad.detectors.neighbour.base import MAX_NEIGHBOURS, NeighbourDetector
from distad.detectors.traits import DISTRIBUTED_KNN, Traits
from distad.errors import require_count
from distad.io.rows import Rows
from distad.neighbours.index import Index
from distad.neighbours.lookup import fetch_notes
from distad.neighbours.reference import select_points
from distad.neighbours.search import Found, Search
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.scores import HIGHEST_SCORE, Scored


@with_schema("lof", "n_neighbors")
@with_parameters
class LOF(NeighbourDetector):
    """The density around a row's neighbours, as a multiple of the density around the row.

    `n_neighbors` is 20 by default, or half the rows if that is fewer. A row with that many exact
    copies takes half the distance to the nearest different row as its k-distance, so no density
    is infinite.

    Parameters
    ----------
    metric : str, default="euclidean"
        euclidean, manhattan, minkowski or hamming.
    p : float, default=2.0
        The order of the minkowski metric.
    standardise : bool, default=True
        Scale each column before measuring distances.
    n_neighbors : int, optional
        The number of neighbours, k.
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    n_neighbors_ : int
        The number of neighbours used.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Breunig, Kriegel, Ng and Sander, "LOF: identifying density-based local outliers", 2000.

    Examples
    --------
    >>> LOF(n_neighbors=2).fit([[0.0], [1.0], [2.0], [3.0]]).predict([[1.5], [9.0]])
    array([ 1, -1])
    """

    traits = Traits(
        name="lof",
        family="neighbour",
        finds="a row in a sparser spot than its neighbours",
        assumes="clusters of different densities",
        rounds="about 12",
        sends="rows near another site's rows, distances, densities, coarse boxes",
        strategy=DISTRIBUTED_KNN,
        reveals_values=True,
    )

    _prunes_search = False

    n_neighbors: int | None = None

    def check_parameters(self) -> None:
        super().check_parameters()
        if self.n_neighbors is not None:
            require_count("n_neighbors", self.n_neighbors, maximum=MAX_NEIGHBOURS)

    def _count_neighbours(self, n_rows: int) -> int:
        return self.n_neighbors or min(20, max(1, n_rows // 2))

    async def _take_notes(self) -> Sites:
        """Each fitted row's k-distance and mean reachability distance."""
        found = await self._find_neighbours(self._reference.points)
        copied = self._reference.indexes.zip(found).map(_select_duplicated)
        different = await self._reference.find_nearest(copied, Search(1, distinct=True))
        k_distances = found.zip(different).store(_get_k_distances)
        fetched = await fetch_notes(found, k_distances, width=1)
        return found.zip(k_distances, fetched).store(_append_mean_reach)

    async def _score_points(self, points: Sites, need: ScoreQuery | None) -> Sites:
        is_fitted = points is self._reference.points
        if is_fitted and self._known.scores is not None:
            return self._known.scores
        notes, found = await self._notes(), await self._find_neighbours(points)
        scored = found.zip(await fetch_notes(found, notes, width=2)).map(_compute_factors)
        if is_fitted:
            self._known.scores = scored
        return scored

    async def _score_sample(self, rows: Sites, sample_size: int) -> tuple[Sites, Sites]:
        """All fitted rows, since any one factor needs the neighbours of all of them."""
        assert self._fitted_rows is not None
        rows = self._imputed[0] if self._imputed else self._fitted_rows
        return await self._score_points(self._reference.points, None), rows


def _select_duplicated(index: Index, found: Found) -> Rows:
    return select_points(index, found.nearest.distances[:, -1] == 0)


def _get_k_distances(found: Found, different: Found) -> Rows:
    distances = found.nearest.distances[:, -1:].copy()
    # Where all rows are the same, any positive distance makes their factors 1.
    distances[distances == 0] = np.nan_to_num(different.nearest.distances[:, 0], posinf=1.0) / 2
    return Rows(distances, found.ids, clean=True)


def _compute_mean_reach(found: Found, fetched: Floats) -> Floats:
    return np.maximum(found.nearest.without_self().distances, fetched[:, :, 0]).mean(axis=1)


def _append_mean_reach(found: Found, k_distances: Rows, fetched: Floats) -> Rows:
    notes = np.column_stack([k_distances.values, _compute_mean_reach(found, fetched)])
    return Rows(notes, found.ids, clean=True)


def _compute_factors(found: Found, fetched: Floats) -> Scored:
    with np.errstate(over="ignore"):
        factors = _compute_mean_reach(found, fetched) * np.mean(1 / fetched[:, :, 1], axis=1)
    return Scored(found.ids, np.minimum(factors, HIGHEST_SCORE))
