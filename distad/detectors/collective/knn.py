"""`sequence-knn`: sequences that are dissimilar to their nearest neighbours."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np

from distad.arrays import Floats, Ints
from distad.backends.ledger import COORDINATOR
from distad.backends.threads import ThreadRunner
from distad.detectors.collective.base import CollectiveTraits
from distad.detectors.collective.sequences import Sequences, UniqueSequences, deduplicate_sequences
from distad.detectors.collective.similarity import SimilarityDetector, update_nearest
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.traits import DISTRIBUTED_KNN
from distad.errors import require
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_valid
from distad.sites import Sites, run
from distad.sites.exchange import Outbox, exchange
from distad.summaries.scores import Scored

MAX_NEIGHBOURS = 1000


@with_schema("sequence-knn", "metric n_neighbors references_")
@with_parameters
class SequenceKNN(SimilarityDetector):
    """The inverse similarity to the `n_neighbors`-th nearest fitted sequence.

    `detect` does not count a sequence as its own neighbour. A new sequence that equals a fitted one
    may be that one or a duplicate, so it gets the geometric mean of the two scores.

    Parameters
    ----------
    alpha : float, optional
        The false-positive rate that the default limit targets.
    metric : str, default="lcs"
        lcs, for the longest common subsequence, or manhattan, on the counts of symbols.
    n_neighbors : int, default=1
        The rank of the neighbour that gives the score.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Chandola, Banerjee and Kumar, "Anomaly detection for discrete sequences: a survey", 2012.

    Examples
    --------
    >>> model = SequenceKNN().fit([list("abcd"), list("abcd"), list("abdc")])
    >>> model.anomaly_score([list("abcd"), list("axcx")])
    array([1., 2.])
    """

    traits: ClassVar[CollectiveTraits] = CollectiveTraits(
        name="sequence-knn",
        unit="sequence",
        finds="sequences unlike their nearest neighbours",
        rounds="4",
        sends="sequences that are rare at their own site, and similarities",
        strategy=DISTRIBUTED_KNN,
    )

    n_neighbors: Annotated[int, Count(1, MAX_NEIGHBOURS)] = 1

    @property
    def reference_name(self) -> str:
        return f"neighbour {self.n_neighbors}" if self.n_neighbors > 1 else "the nearest sequence"

    @property
    def min_sequences(self) -> int:
        return self.n_neighbors + 1

    async def _fit_sequences(self, sequences: Sites) -> None:
        self.references_: UniqueSequences | None = None
        if sequences.names == (COORDINATOR,):
            self.references_ = await sequences.reduce(deduplicate_sequences)
        else:
            self._site_references = sequences.map(deduplicate_sequences)

    async def score_sequences(self, sequences: Sites, are_new: bool) -> Sites:
        settings = self.metric, self.n_neighbors + 1
        if self.references_ is not None:
            return sequences.map(_score_partition, self.references_, *settings, are_new)
        searches = sequences.map(_Search.from_sequences, *settings)
        if are_new:
            return await self._query_via_coordinator(searches)
        local_sites = [[part.site] for part in searches.partitions]
        remote_sites = [
            [name for name in searches.names if name != local_site] for (local_site,) in local_sites
        ]
        for sites in (local_sites, remote_sites) if len(searches.names) > 1 else (local_sites,):
            outboxes = searches.address(_build_outbox, sites)
            searches = await exchange(
                outboxes, self._site_references, _answer_query, _merge_replies
            )
            searches = sequences.zip(searches).view(_Search.from_distances, self.metric)
        return searches.map(_Search.compute_scores, are_new)

    async def _query_via_coordinator(self, searches: Sites) -> Sites:
        """New sequences may be at other sites, so the coordinator forwards their queries."""
        replies = []
        for query in await searches.collect(_Search.build_query):
            replies.append(await self._site_references.reduce(_answer_query, query, None))
        return searches.zip(searches.scatter_values(replies)).map(_finish_search)

    def get_stored_state(self) -> dict[str, Any]:
        if self.references_ is not None:
            return super().get_stored_state()
        require(
            len(self._site_references.names) == 1
            or isinstance(self._site_references.session.runner, ThreadRunner),
            "a model file holds the fitted sequences; allow that with --strategy data-exchange",
        )
        return super().get_stored_state() | {"references_": run(self._site_references.reduce())}

    def validate_state(self, n_features: int) -> None:
        require_valid(self.references_ is not None and self.references_.is_valid())


@dataclass(frozen=True)
class _Nearest:
    """`best` has, for each query, the smallest dissimilarities in ascending order."""

    payload_kind: ClassVar[str] = "scores"

    best: Floats

    def merge(self, other: _Nearest) -> _Nearest:
        merged = np.sort(np.hstack([self.best, other.best]))
        return _Nearest(np.ascontiguousarray(merged[:, : self.best.shape[1]]))


_NeighbourQuery = tuple[Sequences, str, int]


@dataclass(frozen=True)
class _Search:
    """The search state of one partition.

    `queries` are its unique sequences, `inverse` maps `ids` to them, and `best` has the smallest
    dissimilarities found so far.
    """

    queries: Sequences
    inverse: Ints
    ids: Ints
    metric: str
    best: Floats

    @classmethod
    def from_sequences(cls, sequences: Sequences, metric: str, count: int) -> _Search:
        unique, inverse = UniqueSequences.from_sequences(sequences)
        best = np.full((len(unique.copies), count), np.inf)
        return cls(unique.sequences, inverse, sequences.ids, metric, best)

    @classmethod
    def from_distances(cls, sequences: Sequences, best: Floats, metric: str) -> _Search:
        unique, inverse = UniqueSequences.from_sequences(sequences)
        return cls(unique.sequences, inverse, sequences.ids, metric, best)

    def build_query(self) -> _NeighbourQuery:
        """Omits sequences whose neighbours are all exact duplicates, since those are final."""
        return self.queries[self.best[:, -1] > 1], self.metric, self.best.shape[1]

    def compute_scores(self, are_new: bool) -> Scored:
        kth, following = self.best[:, -2], self.best[:, -1]
        duplicate_scores = np.sqrt(kth * following) if are_new else following
        return Scored(self.ids, np.where(self.best[:, 0] == 1, duplicate_scores, kth)[self.inverse])


def _build_outbox(search: _Search, sites: list[str]) -> Outbox:
    query = search.build_query()
    return search.best, dict.fromkeys(sites if len(query[0]) else [], query)


def _answer_query(
    references: UniqueSequences, query: _NeighbourQuery, reply: _Nearest | None
) -> _Nearest:
    queries, metric, count = query
    best = np.full((len(queries), count), np.inf) if reply is None else reply.best
    return _Nearest(update_nearest(queries, references, metric, best))


def _merge_replies(best: Floats, replies: dict[str, _Nearest]) -> Floats:
    """Returns only dissimilarities, since the result of an exchange may move between workers."""
    best, is_pending = best.copy(), best[:, -1] > 1
    for reply in replies.values():
        best[is_pending] = _Nearest(best[is_pending]).merge(reply).best
    return best


def _finish_search(search: _Search, reply: _Nearest, are_new: bool = True) -> Scored:
    return replace(search, best=reply.best).compute_scores(are_new)


def _score_partition(
    sequences: Sequences, references: UniqueSequences, metric: str, count: int, are_new: bool
) -> Scored:
    search = _Search.from_sequences(sequences, metric, count)
    return _finish_search(search, _answer_query(references, search.build_query(), None), are_new)
