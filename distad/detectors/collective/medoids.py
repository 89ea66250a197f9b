"""`sequence-medoids`: sequences that are dissimilar to every medoid."""

from typing import Annotated, ClassVar

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.collective.base import CollectiveTraits
from distad.detectors.collective.sequence_model import sample_sequences
from distad.detectors.collective.sequences import Sequences, UniqueSequences, deduplicate_sequences
from distad.detectors.collective.similarity import (
    SimilarityDetector,
    compute_dissimilarities,
    update_nearest,
)
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count, Seed
from distad.detectors.seeding import draw_seed
from distad.detectors.traits import DATA_EXCHANGE
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_valid
from distad.sites import Sites
from distad.sites.shuffle import join_by_site
from distad.summaries.scores import Scored

SAMPLE_SIZE = 2048
# A cluster smaller than this fraction of the mean cluster size is dropped as anomalous.
_MIN_CLUSTER_FRACTION = 0.2
_MAX_PASSES = 30


@with_schema("sequence-medoids", "metric n_clusters random_state medoids_")
@with_parameters
class SequenceMedoids(SimilarityDetector):
    """The inverse similarity to the nearest of up to `n_clusters` medoids.

    The medoids are chosen from a sample of 2,048 sequences, and those of small clusters dropped.

    Parameters
    ----------
    alpha : float, optional
        The false-positive rate that the default limit targets.
    metric : str, default="lcs"
        lcs, for the longest common subsequence, or manhattan, on the counts of symbols.
    n_clusters : int, default=8
        The maximum number of medoids.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    Attributes
    ----------
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Budalakoti, Srivastava and Otey, "Anomaly detection and diagnosis algorithms for discrete symbol
    sequences with applications to airline safety", 2009.

    Examples
    --------
    >>> model = SequenceMedoids().fit([list("abcd")] * 50 + [list("wxyz")] * 50 + [list("axcx")])
    >>> model.anomaly_score([list("wxyz"), list("axcx")])
    array([1., 2.])
    """

    traits: ClassVar[CollectiveTraits] = CollectiveTraits(
        name="sequence-medoids",
        unit="sequence",
        finds="sequences unlike every typical one",
        rounds="3",
        sends="a sample of 2,048 sequences, and the medoids",
        strategy=DATA_EXCHANGE,
    )
    reference_name = "the nearest medoid"

    n_clusters: Annotated[int, Count(1, SAMPLE_SIZE // 8)] = 8
    random_state: Seed = 0

    async def _fit_sequences(self, sequences: Sites) -> None:
        sample = await sample_sequences(sequences, SAMPLE_SIZE, draw_seed(self.random_state))
        settings = self.metric, self.n_clusters
        if len(sample.names) == 1:
            joined = join_by_site(sample, Sequences.join).view(deduplicate_sequences)
            (self.medoids_,) = await joined.collect(_fit_medoids, *settings)
        else:
            self.medoids_ = _fit_medoids(await sample.reduce(deduplicate_sequences), *settings)

    async def score_sequences(self, sequences: Sites, are_new: bool) -> Sites:
        return sequences.map(_score_partition, self.medoids_, self.metric)

    def validate_state(self, n_features: int) -> None:
        require_valid(self.medoids_.is_valid())


def _fit_medoids(sample: UniqueSequences, metric: str, count: int) -> UniqueSequences:
    """PAM's greedy initialisation, then alternating assignment and update until convergence."""
    dissimilarities, weights = compute_dissimilarities(sample.sequences, metric), sample.copies
    distances = 1 - 1 / dissimilarities if metric == "lcs" else dissimilarities - 1
    chosen = _initialise_medoids(distances, weights, count)
    for _ in range(_MAX_PASSES):
        clusters = distances[chosen].argmin(axis=0)
        members = weights[:, None] * (clusters[:, None] == np.arange(len(chosen)))
        updated = np.where(members > 0, distances @ members, np.inf).round(9).argmin(axis=0)
        if np.array_equal(updated, chosen):
            break
        chosen = updated
    sizes = np.bincount(distances[chosen].argmin(axis=0), weights, len(chosen))
    is_large = sizes >= min(sizes.max(), max(2, _MIN_CLUSTER_FRACTION * weights.sum() / count))
    return deduplicate_sequences(sample.sequences[chosen[is_large]])


def _initialise_medoids(distances: Floats, weights: Ints, count: int) -> Ints:
    chosen: list[int] = []
    min_distances = np.full(len(weights), np.inf)
    while len(chosen) < count and min_distances.any():
        chosen.append(int((np.minimum(distances, min_distances) @ weights).round(9).argmin()))
        min_distances = np.minimum(min_distances, distances[chosen[-1]])
    return np.array(chosen)


def _score_partition(sequences: Sequences, medoids: UniqueSequences, metric: str) -> Scored:
    unique, indices = UniqueSequences.from_sequences(sequences)
    initial = np.full((len(unique.copies), 1), np.inf)
    return Scored(
        sequences.ids, update_nearest(unique.sequences, medoids, metric, initial)[indices, 0]
    )
