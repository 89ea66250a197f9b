"""The distance to the k nearest neighbours."""

from distad.detectors.interface import ScoreQuery
from distad.detectors.model import with_parameters
from distad.detectors.neighbour.base import MAX_NEIGHBOURS, NeighbourDetector, score_distances
from distad.detectors.traits import DISTRIBUTED_KNN, Traits
from distad.errors import require_choice, require_count
from distad.neighbours.search import Search
from distad.neighbours.top import find_top_distances
from distad.serialization.schemas import with_schema
from distad.sites import Sites


@with_schema("knn", "n_neighbors method")
@with_parameters
class KNN(NeighbourDetector):
    """The distance to the k-th nearest other row, or with `method="mean"` the mean of all k.

    `n_neighbors` is 10 by default, or half the rows if that is fewer.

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
    method : str, default="kth"
        kth or mean.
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
    Ramaswamy, Rastogi and Shim, "Efficient algorithms for mining outliers from large data sets",
    2000.

    Examples
    --------
    >>> KNN(n_neighbors=1, standardise=False).fit([[0.0], [1.0], [5.0]]).anomaly_score([[5.0]])
    array([4.])
    """

    traits = Traits(
        name="knn",
        family="neighbour",
        finds="a row far from all others",
        assumes="meaningful distances",
        rounds="10 to 40",
        sends="rows that might be flagged, distances, coarse boxes",
        strategy=DISTRIBUTED_KNN,
        reveals_values=True,
    )

    n_neighbors: int | None = None
    method: str = "kth"

    def check_parameters(self) -> None:
        super().check_parameters()
        require_choice("method", self.method, ("kth", "mean"))
        if self.n_neighbors is not None:
            require_count("n_neighbors", self.n_neighbors, maximum=MAX_NEIGHBOURS)

    def _count_neighbours(self, n_rows: int) -> int:
        return self.n_neighbors or min(10, max(1, n_rows // 2))

    @property
    def _search(self) -> Search:
        return Search(self.n_neighbors_ + 1, by_mean=self.method == "mean")

    async def _score_points(self, points: Sites, need: ScoreQuery | None) -> Sites:
        if need is None:
            found = await self._find_neighbours(points)
        else:
            found, _ = await find_top_distances(self._reference, self._search, need.top, need.above)
        return found.map(score_distances, self._search)
