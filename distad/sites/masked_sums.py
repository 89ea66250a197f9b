"""A reduce over pinned sites, in which the coordinator learns sums only as totals.

A summary type takes part by declaring `aggregate`, `takes_several_rounds` and `split_for_masking`.
The last returns the part to mask and a part to send in clear, which merge into the summary. The
clear part gives the coordinator the shape, and is zero unless a value is too large for a mask.
Other types, such as extremes, describe each column on its own and are sent in clear.

A site's tasks keep no state. To find its next terms, a site runs `aggregate` again from the start,
with the totals so far. Its summary waits at the coordinator meanwhile, encrypted for that site.
"""

import secrets
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.terms import Term, Vector, describe_layout
from distad.backends.ledger import COORDINATOR
from distad.backends.tasks import CachePolicy, Task
from distad.coroutines import gather
from distad.errors import SiteError
from distad.serialization.codec import EncodedMessage, decode
from distad.sites.driver import Partition, Request, Session, merge, run
lazy from distad.federation import keys, ring

_MAX_ATTEMPTS = 4
_NO_BYTES = np.zeros(0, np.uint8)


@dataclass(frozen=True)
class _Instruction:
    """`public_key` is the site's own, as its `neighbours` know it. `totals` are by round.

    `state` is the site's encrypted summary, if its partitions are not read in this round.
    `masked_size` is the size of the reply's vector, if that is known.
    """

    index: int
    site_count: int
    public_key: np.ndarray
    neighbours: dict[int, np.ndarray]
    round_id: str
    totals: list[np.ndarray]
    state: np.ndarray
    masked_size: int


@dataclass(frozen=True)
class _Reply:
    """If `public_key` is not the one in the instruction, the site lost its key with a worker."""

    public_key: np.ndarray
    clear: Any
    layout: str
    masked: np.ndarray
    state: np.ndarray


@dataclass(frozen=True)
class _Pending:
    """A partition's summary on its way to being masked, once its site has merged them all."""

    summary: Any
    secret: bytes
    instruction: _Instruction

    def merge(self, other: Self) -> Self:
        return replace(self, summary=merge([self.summary, other.summary]))


async def reduce_with_masks(session: Session, partitions: Sequence[Partition]) -> Any:
    """The merged value of `partitions`."""
    reduction = _Reduction(session, partitions)
    await reduction.fetch_public_keys()
    replies = await reduction.play_round(0)
    clear = merge([reply.clear for reply in replies])
    # The coordinator follows the same protocol as a site with no rows, and its terms are unused.
    zeros = tuple(leaf.split_for_masking()[0] for leaf in _iterate_maskable(replies[0].clear))
    protocol, terms = _start_protocol(zeros, len(replies))
    while isinstance(terms, list):
        if reduction.totals:
            replies = await reduction.play_round(sum(len(term.data) for term in terms))
        reduction.totals.append(_add_replies(replies, reduction.sites, terms))
        terms = _advance_protocol(protocol, terms, reduction.totals[-1])
    sums = iter(terms)
    return _map_maskable(clear, lambda leaf: leaf.merge(next(sums)))


class _Reduction:
    """The coordinator's side of the rounds of one reduce."""

    def __init__(self, session: Session, partitions: Sequence[Partition]) -> None:
        self._session, self._partitions = session, partitions
        self._states: dict[str, np.ndarray] = {}
        self.sites = list(dict.fromkeys(partition.site for partition in partitions))
        self.totals: list[np.ndarray] = []

    async def fetch_public_keys(self) -> None:
        session = self._session
        absent, tasks = [site for site in self.sites if site not in session.public_keys], []
        for site in absent:
            secret = Task(site, CachePolicy.STORED, _generate_secret)
            secret = session.site_secrets.setdefault(site, secret)
            tasks.append(Task(site, CachePolicy.INLINE, _derive_public_key, (secret,)))
        if absent:
            replies: list[Any] = await Request(session, list(map(_create_partition, tasks)))
            session.public_keys.update(zip(absent, replies, strict=True))

    async def play_round(self, masked_size: int) -> list[_Reply]:
        """A repetition after a lost key is no new round, just as one after a lost task is not."""
        session = self._session
        keys_used = [session.public_keys[site] for site in self.sites]
        replies = await self._create_request(session, keys_used, masked_size)
        for _ in range(_MAX_ATTEMPTS):
            current_keys = [reply.public_key for reply in replies]
            if np.array_equal(current_keys, keys_used):
                if not self._states:
                    self._states = {s: r.state for s, r in zip(self.sites, replies, strict=True)}
                return replies
            session.public_keys.update(zip(self.sites, current_keys, strict=True))
            keys_used, self._states = current_keys, {}
            unrecorded = replace(session, ledger=None, report=_discard_progress)
            replies = run(self._create_request(unrecorded, keys_used, masked_size))
        raise SiteError(f"the sites lost their keys {_MAX_ATTEMPTS} times, as their workers died")

    def _create_request(
        self, session: Session, public_keys: Sequence[np.ndarray], masked_size: int
    ) -> Request[_Reply]:
        round_id, instructions, site_count = secrets.token_hex(16), {}, len(self.sites)
        for index, site in enumerate(self.sites):
            neighbours = {i: public_keys[i] for i in ring.list_neighbours(index, site_count)}
            progress = self.totals.copy(), self._states.get(site, _NO_BYTES), masked_size
            instructions[site] = _Instruction(
                index, site_count, public_keys[index], neighbours, round_id, *progress
            )
            session.record(COORDINATOR, [site], instructions[site])
        partitions, attached = self._partitions, []
        if self._states:
            tasks = (Task(site, CachePolicy.INLINE, _get_no_summary) for site in self.sites)
            partitions = list(map(_create_partition, tasks))
        for part in partitions:
            inputs = part.task, session.site_secrets[part.site]
            task = Task(part.site, CachePolicy.INLINE, _attach, inputs, (instructions[part.site],))
            attached.append(replace(part, task=task))
        return Request(session, attached, True, _mask_summary)


def _add_replies(replies: Sequence[_Reply], sites: Sequence[str], terms: list[Term]) -> np.ndarray:
    layout, added_size = _hash_layout(terms), len(Vector.from_terms(terms).added)
    for site, reply in zip(sites, replies, strict=True):
        if reply.layout != layout:
            raise SiteError(f"the sums of site {site!r} differ in shape or type from the others'")
    first, *others = (Vector.from_bytes(reply.masked.tobytes(), added_size) for reply in replies)
    return _to_array(first.combine(others).to_bytes())


def _mask_summary(pending: _Pending) -> _Reply:
    secret, instruction = pending.secret, pending.instruction
    public_key, clear, state = _derive_public_key(secret), None, _NO_BYTES
    if not len(instruction.state):
        leaves = tuple(leaf.split_for_masking()[0] for leaf in _iterate_maskable(pending.summary))
        clear = _map_maskable(pending.summary, lambda leaf: leaf.split_for_masking()[1])
        if any(leaf.takes_several_rounds for leaf in leaves):
            state = _to_array(ring.encrypt_state(EncodedMessage(leaves).to_bytes(), secret))
    elif np.array_equal(public_key, instruction.public_key):
        leaves = decode(ring.decrypt_state(instruction.state.tobytes(), secret))
    else:  # This has the size of the reply that replaces it, which the ledger does not see.
        padding = np.zeros(instruction.masked_size, np.uint8)
        return _Reply(public_key, None, _hash_layout([]), padding, state)
    protocol, terms = _start_protocol(leaves, instruction.site_count)
    for total in instruction.totals:
        terms = _advance_protocol(protocol, terms, total)
    if not isinstance(terms, list):
        return _Reply(public_key, clear, "", _NO_BYTES, state)
    layout = _hash_layout(terms)
    neighbours = {index: key.tobytes() for index, key in instruction.neighbours.items()}
    context = instruction.index, neighbours, instruction.round_id.encode(), layout.encode()
    masked = ring.mask_vector(Vector.from_terms(terms), secret, *context)
    return _Reply(public_key, clear, layout, _to_array(masked.to_bytes()), state)


def _start_protocol(
    leaves: tuple[Any, ...], site_count: int
) -> tuple[Generator[Any, Any, Any], Any]:
    """The coroutine, and its first terms."""
    unused: Any = None
    protocol = gather(*map(Aggregator(site_count, unused).combine, leaves)).__await__()
    return protocol, _advance_protocol(protocol, None, _NO_BYTES)


def _advance_protocol(protocol: Generator[Any, Any, Any], terms: Any, total: np.ndarray) -> Any:
    """The list of the next terms or, at the end, the tuple of the merged summaries."""
    replies = None
    if terms is not None:
        vector = Vector.from_bytes(total.tobytes(), len(Vector.from_terms(terms).added))
        replies = list(map(vector.split(terms).get, terms))
    try:
        return protocol.send(replies)
    except StopIteration as stop:
        return tuple(stop.value)


def _iterate_maskable(summary: Any) -> Iterator[Any]:
    if isinstance(summary, tuple):
        yield from (leaf for part in summary for leaf in _iterate_maskable(part))
    elif hasattr(summary, "split_for_masking"):
        yield summary


def _map_maskable(summary: Any, function: Any) -> Any:
    if isinstance(summary, tuple):
        return tuple(_map_maskable(part, function) for part in summary)
    return function(summary) if hasattr(summary, "split_for_masking") else summary


def _hash_layout(terms: Sequence[Term]) -> str:
    return keys.compute_digest(describe_layout(terms)).hex()[:16]


def _to_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def _create_partition(task: Task) -> Partition:
    return Partition(task.host, task, range(0), task)


def _attach(summary: Any, secret: bytes, instruction: _Instruction) -> _Pending:
    return _Pending(summary, secret, instruction)


def _discard_progress(fraction: float) -> None:
    pass


def _get_no_summary() -> None:
    return None


def _generate_secret() -> bytes:
    return ring.generate_site_secret()


def _derive_public_key(secret: bytes) -> np.ndarray:
    return _to_array(ring.derive_public_key(secret))
