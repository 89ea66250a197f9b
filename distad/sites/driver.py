"""Driving coroutines: requests that are pending together share one round."""

import logging
import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from itertools import groupby
from typing import Any

from distad.aggregation.terms import Term
from distad.backends.guard import check_egress
from distad.backends.ledger import COORDINATOR, Ledger
from distad.backends.tasks import CachePolicy, Runner, Task, list_parts
from distad.backends.threads import ThreadRunner
from distad.errors import require
from distad.kernels.parallel import limit_blas_threads
from distad.serialization.codec import EncodedMessage, Size, decode
from distad.serialization.discovery import is_code
from distad.serialization.wire_types import WireTypes
lazy from distad.federation.member import Member

_FAN_IN = 32

_log = logging.getLogger("distad")


def _ignore_progress(share: float) -> None:
    pass


@dataclass(eq=False)
class Session:
    """One job's runner and ledger. Without a ledger nothing crosses, and nothing is encoded.

    `missing_sites` were asked for, but the job runs without them: every output must say so.
    """

    runner: Runner = field(default_factory=ThreadRunner)
    ledger: Ledger | None = None
    report: Callable[[float], None] = _ignore_progress
    missing_sites: tuple[str, ...] = ()
    allow_rows: bool = False
    # Whether a fit also finds the columns that a model file must withhold, which takes a round.
    audits_covariances: bool = False
    # For each host, a step that runs with every round and raises if the round must not count.
    checks: dict[str, Task] = field(default_factory=dict)
    # In a federation's session only totals cross. This site's own tasks run in `own_session`.
    federation: Member | None = None
    own_session: Session | None = None
    # Whether a reduce over pinned sites masks their sums, with these keys by site.
    masks_sums: bool = False
    site_secrets: dict[str, Task] = field(default_factory=dict)
    public_keys: dict[str, Any] = field(default_factory=dict)

    def record(self, sender: str, receivers: Sequence[str], message: Any) -> None:
        if self.ledger is not None:
            size = EncodedMessage(message).size
            for receiver in receivers:
                self.ledger.record(sender, receiver, size)

    @contextmanager
    def suspend_ledger(self, *, unless: bool) -> Iterator[None]:
        ledger = self.ledger
        self.ledger = ledger if unless else None
        try:
            yield
        finally:
            self.ledger = ledger


@dataclass(frozen=True, eq=False)
class Partition:
    """Some rows of one site, or something derived from them, and the step that produces it.

    The rows have the identities in `ids`. Partitions with one `origin` come from the same load.
    """

    site: str
    task: Task
    ids: range
    origin: object


@dataclass(eq=False)
class Request[Reply]:
    """The values of `partitions`, for the coordinator: as they are, or one merged reply a site.

    `finish` is applied to each site's merged value, at the site.
    """

    session: Session
    partitions: Sequence[Partition]
    merged: bool = False
    finish: Callable[[Any], Any] | None = None

    def __await__(self) -> Generator[list[Request], list[Any], list[Reply]]:
        (replies,) = yield [self]
        return replies


def run[Reply](job: Awaitable[Reply]) -> Reply:
    coroutine = job.__await__()
    replies = None
    with limit_blas_threads():
        while True:
            try:
                requests = coroutine.send(replies)
            except StopIteration as stop:
                return stop.value
            replies = _answer_requests(requests)


def _answer_requests(pending: list[Any]) -> list[Any]:
    """Terms wait until no request is left, so that every site has the same terms in a round."""
    requests = [each for each in pending if not isinstance(each, Term)]
    if not requests:
        return pending[0].exchange(pending)
    replies: dict[Request, list[Any]] = {}
    for session in dict.fromkeys(request.session for request in requests):
        require(
            session.federation is None,
            "this job needs a reply from each site, and under --federation only totals may cross",
        )
        replies |= _Round(session, [r for r in requests if r.session is session]).run_round()
    return [replies.get(each) for each in pending]


@dataclass(frozen=True)
class _Message:
    """How a site makes one reply: which values to merge, as (input, place in that input)."""

    parts: list[tuple[int, int]]
    finish: Callable[[Any], Any] | None


class _Round:
    """One task for each load, whatever the number of requests, then one merge at each site."""

    def __init__(self, session: Session, requests: list[Request]) -> None:
        self._session = session
        self._requests = requests
        self._checks = dict(session.checks)
        # Each reply has a place in the output of one sending step, keyed by host or by load.
        self._senders: dict[object, list[tuple[Request, int, list[Partition]]]] = {}
        for request in requests:
            groups: dict[object, list[Partition]] = {}
            for index, partition in enumerate(request.partitions):
                groups.setdefault(partition.site if request.merged else index, []).append(partition)
            for index, group in enumerate(groups.values()):
                sender = group[0].task.host if request.merged else group[0].origin
                self._senders.setdefault(sender, []).append((request, index, group))

    def run_round(self) -> dict[Request, list[Any]]:
        ledger = self._session.ledger
        tasks = [self._build_send_task(replies) for replies in self._senders.values()]
        outputs = []
        if tasks:
            self._session.report(0.0)
            started = time.perf_counter()
            outputs = self._session.runner.run(tasks, self._session.report)
            if ledger is not None:
                seconds = time.perf_counter() - started
                _log.debug("Round %d: %d replies in %.3f s", ledger.rounds + 1, len(tasks), seconds)
        types = WireTypes(partial(list_code_references, tasks))
        placed: dict[Request, dict[int, Any]] = {request: {} for request in self._requests}
        for replies, output in zip(self._senders.values(), outputs, strict=True):
            for (request, index, group), reply in zip(replies, output, strict=True):
                if ledger is not None:
                    size, message = reply
                    ledger.record(group[0].site, COORDINATOR, Size(*size))
                    reply = decode(message, types)
                placed[request][index] = reply
        if ledger is not None and tasks:
            ledger.rounds += 1
        return {
            request: [replies[index] for index in range(len(replies))]
            for request, replies in placed.items()
        }

    def _build_send_task(self, replies: list[tuple[Request, int, list[Partition]]]) -> Task:
        loads: dict[object, tuple[int, list[Task]]] = {}
        messages = []
        for request, _, group in replies:
            parts = []
            for partition in group:
                load, tasks = loads.setdefault(partition.origin, (len(loads), []))
                parts.append((load, len(tasks)))
                tasks.append(partition.task)
            messages.append(_Message(parts, request.finish))
        host = replies[0][2][0].task.host
        mode = CachePolicy.TASK if len(loads) > 1 else CachePolicy.INLINE
        inputs = tuple(Task(host, mode, pack_values, tuple(tasks)) for _, tasks in loads.values())
        while len(inputs) > _FAN_IN:
            inputs, messages = _merge_in_groups(inputs, messages)
        if host in self._checks:
            inputs += (self._checks.pop(host),)
        encoded = self._session.ledger is not None
        # A job that runs whole inside one site's task is its own coordinator, and sends nothing.
        return Task(
            host, CachePolicy.TASK, _build_reply, inputs, (messages, encoded, host != COORDINATOR)
        )


def _merge_in_groups(
    loads: tuple[Task, ...], messages: list[_Message]
) -> tuple[tuple[Task, ...], list[_Message]]:
    """One level of a tree, so that no task has to hold the summaries of all of a site's loads."""
    shares: list[list[_Message]] = [[] for _ in range(0, len(loads), _FAN_IN)]
    rest = []
    for message in messages:
        parts = []
        for group, members in groupby(message.parts, lambda part: part[0] // _FAN_IN):
            parts.append((group, len(shares[group])))
            shares[group].append(_Message([(load % _FAN_IN, at) for load, at in members], None))
        rest.append(_Message(parts, message.finish))
    tasks = (
        Task(
            loads[0].host,
            CachePolicy.TASK,
            _build_reply,
            loads[start:][:_FAN_IN],
            (share, False, False),
        )
        for start, share in zip(range(0, len(loads), _FAN_IN), shares, strict=True)
    )
    return tuple(tasks), rest


def list_code_references(tasks: Sequence[Task]) -> list[Any]:
    """The functions that `tasks` and their inputs call, and the classes of their arguments."""
    references, visited, pending = [], set(), list[Any](tasks)
    while pending:
        value = pending.pop()
        if id(value) not in visited:
            visited.add(id(value))
            if is_code(value) or is_dataclass(value):
                references.append(value if is_code(value) else type(value))
            pending.extend(list_parts(value))
    return references


def pack_values(*values: Any) -> tuple[Any, ...]:
    return values


def merge(summaries: Sequence[Any]) -> Any:
    """Merge in order. A tuple holds independent summaries."""
    if len(summaries) == 1:
        return summaries[0]
    if isinstance(summaries[0], tuple):
        return tuple(map(merge, zip(*summaries, strict=True)))
    half = len(summaries) // 2
    return merge(summaries[:half]).merge(merge(summaries[half:]))


def _build_reply(*arguments: Any) -> list[Any]:
    *loads, messages, encoded, leaves = arguments
    replies = []
    for message in messages:
        value = merge([loads[load][index] for load, index in message.parts])
        if message.finish is not None:
            value = message.finish(value)
        if leaves:
            check_egress(value)
        if encoded:
            reply = EncodedMessage(value)
            value = tuple(reply.size), reply.to_bytes()
        replies.append(value)
    return replies
