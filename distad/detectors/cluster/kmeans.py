"""The distance to the nearest large k-means cluster."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.cluster.centres import find_clusters, find_nearest_centres
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.sampled import SampledDetector
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_numbers, require_shape
from distad.sites import Sites
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.cells import as_points
from distad.summaries.moments import Moments

_MIN_PER_CLUSTER = 4
# A small cluster has under half an even share of the rows; together they hold at most this share.
_MAX_IN_SMALL_CLUSTERS = 0.2
# In standard deviations of the omitted rows' mean, whose error is then uniform within ±2.
_ROUNDING_STEP = 4


@with_schema(
    "kmeans",
    "n_clusters max_iter standardise standardise_ unit_ n_iter_ cluster_centers_ large_centres_ "
    "_cluster_sizes?",
)
@with_parameters
class KMeans(CalibratedDetector, SampledDetector):
    """The Euclidean distance to the centre of the nearest large cluster.

    Small clusters do not count, so a tight group of anomalies cannot hide as one.

    Parameters
    ----------
    max_samples : int, default=32768
        The number of rows sampled for the fit.
    n_clusters : int, default=8
        The number of clusters, small ones included.
    max_iter : int, default=30
        The maximum number of iterations.
    standardise : bool, default=True
        Scale each column before measuring distances.
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres.
    n_iter_ : int
        The number of iterations run.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    He, Xu and Deng, "Discovering cluster-based local outliers", 2003.

    Examples
    --------
    >>> rows = [[x + 0.1 * i] for x in (0.0, 10.0) for i in range(10)]
    >>> KMeans(n_clusters=2).fit(rows).predict([[0.4], [5.0]])
    array([ 1, -1])
    """

    traits = Traits(
        name="kmeans",
        family="cluster",
        finds="a row far from every large cluster",
        assumes="round clusters of like size",
        rounds="15 to 45",
        sends="means, variances, each cluster's count and sums of rounded values",
    )

    n_clusters: Annotated[int, Count(1, 4096)] = 8
    max_iter: Annotated[int, Count(1)] = 30
    standardise: bool = True

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.standardise_, self.unit_ = moments.build_standardiser().round_digits(), 1.0
        if not self.standardise:
            self.unit_ = float(self.standardise_.scale.max())
            self.standardise_ = replace(
                self.standardise_, scale=np.full_like(self.centre_, self.unit_)
            )
        points = self._sample(rows, moments).map(as_points, self.standardise_)
        count = min(self.n_clusters, max(1, moments.count // _MIN_PER_CLUSTER))
        clusters, self.n_iter_ = await find_clusters(
            points, len(self.centre_), count, self.max_iter
        )
        clusters = clusters.take(np.argsort(clusters.counts, kind="stable"))
        shares = clusters.counts / clusters.counts.sum()
        is_small = (shares < 0.5 / len(shares)) & (shares.cumsum() <= _MAX_IN_SMALL_CLUSTERS + 1e-9)
        self.cluster_centers_ = self.standardise_.invert(clusters.means)
        self.large_centres_ = clusters.means[~is_small]
        self._cluster_sizes = clusters.counts

    def _redact_in_place(self, columns: Ints, is_mergeable: bool = False) -> Ints:
        sizes = vars(self).pop("_cluster_sizes", None)
        if sizes is not None and sizes.min() < MIN_PINNED_ROWS:
            # The clusters are in ascending order of size, so the large ones are last.
            small_count = len(sizes) - len(self.large_centres_)
            small_centres = self.standardise_(self.cluster_centers_[:small_count])
            centres, sizes, is_large = _merge_tiny_clusters(
                np.vstack([small_centres, self.large_centres_]),
                sizes,
                np.arange(len(sizes)) >= small_count,
            )
            is_stored = is_large | (sizes >= MIN_PINNED_ROWS)
            centres, sizes, is_large = centres[is_stored], sizes[is_stored], is_large[is_stored]
            # The mean of all rows minus the stored clusters is the mean of the omitted rows.
            omitted_count = self._moments.count - sizes.sum()
            if 0 < omitted_count < MIN_PINNED_ROWS:
                step = _ROUNDING_STEP * omitted_count / sizes.max()
                centres[sizes.argmax()] = np.round(centres[sizes.argmax()] / step) * step
            if not np.array_equal(centres[is_large], self.large_centres_):
                self._is_approximate = True
            self.cluster_centers_ = self.standardise_.invert(centres)
            self.large_centres_ = centres[is_large]
        return super()._redact_in_place(columns, is_mergeable)

    def _score(self, values: Floats) -> Floats:
        squares, _ = find_nearest_centres(values, self.standardise_, self.large_centres_)
        return self.unit_ * np.sqrt(squares)

    def _contributions(self, values: Floats) -> Floats:
        _, labels = find_nearest_centres(values, self.standardise_, self.large_centres_)
        gaps = self.standardise_(values) - self.large_centres_[labels]
        return gaps * np.abs(gaps)

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        require_shape((n_features,), self.large_centres_[0])
        require_numbers(self.unit_)


def _merge_tiny_clusters(
    centres: Floats, sizes: Floats, is_large: Bools
) -> tuple[Floats, Floats, Bools]:
    """Merge each cluster of under five rows into the nearest with the same `is_large`, if any.

    A tiny large cluster with no such neighbour absorbs a small one, so that one always remains.
    """
    for source_is_large in (True, False):
        while (is_tiny := (sizes < MIN_PINNED_ROWS) & (is_large == source_is_large)).any():
            source, is_other_class = is_tiny.argmax(), is_large != source_is_large
            distances = np.sum((centres - centres[source]) ** 2, axis=1)
            order = np.lexsort([distances, is_other_class])
            targets = order[(order != source) & (source_is_large | ~is_other_class[order])]
            if not len(targets):
                break
            pair = [source, targets[0]]
            merged = np.average(centres[pair], axis=0, weights=sizes[pair])
            centres = np.vstack([np.delete(centres, pair, axis=0), merged])
            sizes = np.append(np.delete(sizes, pair), sizes[pair].sum())
            is_large = np.append(np.delete(is_large, pair), source_is_large)
    return centres, sizes, is_large
