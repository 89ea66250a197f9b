"""Dissimilarity between sequences: 1 for equal sequences, and higher otherwise."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.detectors.collective.sequence_model import SequenceDetector
from distad.detectors.collective.sequences import Sequences, UniqueSequences
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Choice
from distad.errors import require
from distad.kernels.compiler import kernel
from distad.kernels.parallel import map_parallel, split_range
from distad.sites import Sites
from distad.summaries.scores import Scored

METRICS = ("lcs", "manhattan")
# The score of a sequence that shares no symbol with the other.
MAX_DISSIMILARITY = 1e6
MAX_SYMBOLS = 1_000_000
MAX_SYMBOL_PAIRS = 10**14
_BATCH_PAIRS = 1 << 21
_MIN_BATCH_QUERIES = 64


@with_parameters
class SimilarityDetector(SequenceDetector):
    """With `lcs`, the score is sqrt(len a * len b) over the longest common subsequence.

    With `manhattan`, it is one more than the distance between the counts of each symbol.
    """

    metric: Annotated[str, Choice(METRICS)] = "lcs"

    @property
    @abstractmethod
    def reference_name(self) -> str: ...

    def _get_min_margin(self, high: float) -> float:
        return 0.25 if self.metric == "lcs" else 3

    async def describe_sequences(self, sequences: Sites, listed: Scored) -> dict[int, str]:
        other = self.reference_name
        texts = [
            f"{1 / score:.0%} like {other}"
            if self.metric == "lcs"
            else f"differs by {score - 1:,.0f} symbols from {other}"
            for score in listed.scores.tolist()
        ]
        return dict(zip(listed.ids.tolist(), texts, strict=True))


def update_nearest(
    queries: Sequences, unique: UniqueSequences, metric: str, best: Floats
) -> Floats:
    """A copy of `best`, each query's smallest dissimilarities, updated with those to `unique`."""
    best, references = best.copy(), unique.sequences
    if not (len(queries) and len(references)):
        return best
    hashes, requested = references.compute_fingerprints(), queries.compute_fingerprints()
    indices = hashes.searchsorted(requested).clip(max=len(hashes) - 1)
    best[(hashes[indices] == requested) & (unique.copies[indices] >= best.shape[1])] = 1
    pending = np.flatnonzero(best[:, -1] > 1)
    # RapidFuzz batches short queries of similar length.
    pending = pending[np.argsort(queries.lengths[pending], kind="stable")]
    comparison, found = _Comparison(queries[pending], references, metric), best[pending]

    def compare_batch(span: slice) -> None:
        _insert_nearest(*comparison.compute_lcs(span), unique.copies, found[span])

    map_parallel(compare_batch, list(comparison.list_batches()))
    best[pending] = found
    return best


def compute_dissimilarities(sequences: Sequences, metric: str) -> Floats:
    return _fill_dissimilarities(
        *_Comparison(sequences, sequences, metric).compute_lcs(slice(None))
    )


class _Comparison:
    """Queries and references encoded as strings, which are RapidFuzz's fastest input."""

    def __init__(self, queries: Sequences, references: Sequences, metric: str) -> None:
        require(
            len(queries.symbols) * len(references.symbols) <= MAX_SYMBOL_PAIRS,
            f"comparing {len(queries):,} different sequences with {len(references):,} is over the "
            "limit of 10^14 pairs of symbols; use sequence-window, or --sample with data-exchange",
        )
        codes, alphabet = pd.factorize(references.symbols)
        require(len(alphabet) <= MAX_SYMBOLS, f"over {MAX_SYMBOLS:,} different symbols")
        self._is_lcs = metric == "lcs"
        self._lengths = queries.lengths, references.lengths
        self._references = self._encode_strings(codes + 1, references)
        self._queries = self._encode_strings(
            pd.Index(alphabet).get_indexer(queries.symbols) + 1, queries
        )

    def _encode_strings(self, codes: Ints, sequences: Sequences) -> list[str]:
        if not self._is_lcs:
            # The longest common subsequence of sorted sequences is their multiset intersection.
            offsets = np.repeat(np.arange(len(sequences)) << 32, sequences.lengths)
            codes = np.sort(codes + offsets) - offsets
        text = codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        return [text[start:stop] for start, stop in pairwise(sequences.starts.tolist())]

    def list_batches(self) -> Iterator[slice]:
        size = max(_MIN_BATCH_QUERIES, _BATCH_PAIRS // len(self._references))
        return (span for span in split_range(len(self._queries), size) if span.stop)

    def compute_lcs(self, span: slice) -> tuple[np.ndarray, Ints, Ints, bool]:
        """The LCS lengths, the query and reference lengths, and whether the metric is lcs."""
        from rapidfuzz.distance import LCSseq
        from rapidfuzz.process import cdist

        lcs_lengths = cdist(
            self._queries[span], self._references, scorer=LCSseq.similarity, dtype=np.int32
        )
        return lcs_lengths, self._lengths[0][span], self._lengths[1], self._is_lcs


@kernel()
def _compute_dissimilarity(lcs_length: int, length: int, other: int, is_lcs: bool) -> float:
    if not is_lcs:
        return 1.0 + length + other - 2 * lcs_length
    if lcs_length == 0:
        return MAX_DISSIMILARITY if length or other else 1.0
    return min(MAX_DISSIMILARITY, np.sqrt(length * other) / lcs_length)


@kernel()
def _fill_dissimilarities(
    lcs_lengths: np.ndarray, lengths: Ints, others: Ints, is_lcs: bool
) -> Floats:
    table = np.empty(lcs_lengths.shape)
    for row in range(len(lengths)):
        for column, other in enumerate(others):
            table[row, column] = _compute_dissimilarity(
                lcs_lengths[row, column], lengths[row], other, is_lcs
            )
    return table


@kernel()
def _insert_nearest(
    lcs_lengths: np.ndarray, lengths: Ints, others: Ints, is_lcs: bool, copies: Ints, best: Floats
) -> None:
    for row in range(len(lengths)):
        nearest, length = best[row], lengths[row]
        for column, other in enumerate(others):
            # This bound rejects most pairs without a square root or division.
            if is_lcs and nearest[-1] < MAX_DISSIMILARITY:
                bound = nearest[-1] * lcs_lengths[row, column]
                if length * other > 1.000001 * bound * bound:
                    continue
            value = _compute_dissimilarity(lcs_lengths[row, column], length, other, is_lcs)
            for _ in range(copies[column]):
                if value >= nearest[-1]:
                    break
                index = len(nearest) - 1
                while index and nearest[index - 1] > value:
                    nearest[index] = nearest[index - 1]
                    index -= 1
                nearest[index] = value
