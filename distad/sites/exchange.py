"""Questions from partitions to particular sites, and the replies, from worker to worker."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from distad.backends.guard import check_egress, create_refusal
from distad.backends.tasks import CachePolicy, Task
from distad.serialization.codec import EncodedMessage, Size
from distad.sites.driver import Partition
from distad.sites.sites import Sites

# Questions of up to this size in all pass through a site's partitions together.
_BATCH_BYTES = 16 << 20
# A task costs about as much as moving this much between two workers.
_WORTH_A_TASK_BYTES = 1 << 20

Outbox = tuple[Any, dict[str, Any]]


async def exchange(
    askers: Sites, holders: Sites, answer: Callable[..., Any], absorb: Callable[..., Any]
) -> Sites:
    """Deliver questions, and leave what each asker makes of the replies at its site.

    An asker's value is an `Outbox`: `(context, {site: question})`. A question passes through that
    site's partitions in order: `reply = answer(held value, question, reply so far or None)`. The
    new partition is `absorb(context, {site: reply})`. The coordinator sees only the sizes.
    """
    session = askers.session
    sent = await askers.collect(_measure_questions)
    _check_egress_early(askers, holders, sent)
    outboxes = [
        Task(p.task.host, CachePolicy.TASK, _get_outbox, (p.task,)) for p in askers.partitions
    ]
    inboxes: list[dict[str, Task]] = [{} for _ in outboxes]
    for name, site in holders.group_by_site().items():
        inbound = {asker: Size(*sizes[name]) for asker, sizes in enumerate(sent) if name in sizes}
        for batch in _split_batches(inbound):
            asking = {outboxes[asker]: inbound[asker] for asker in batch}
            replies = _chain_answers(site, asking, answer)
            for asker, reply in zip(batch, replies, strict=True):
                inboxes[asker][name] = reply
    absorbed: list[Partition] = []
    for partition, outbox, inbox in zip(askers.partitions, outboxes, inboxes, strict=True):
        inputs, arguments = (outbox, *inbox.values()), (tuple(inbox), absorb)
        task = Task(outbox.host, CachePolicy.STORED, _merge_replies, inputs, arguments)
        absorbed.append(replace(partition, task=task))
    outcomes = Sites(session, tuple(absorbed))
    if session.ledger is not None and any(sent):
        received = await outcomes.collect(_get_reply_sizes)
        for partition, questions, answers in zip(absorbed, sent, received, strict=True):
            for name in questions:
                session.ledger.record(partition.site, name, Size(*questions[name]), played=True)
                session.ledger.record(name, partition.site, Size(*answers[name]), played=True)
    return outcomes.view(_get_result)


def _check_egress_early(askers: Sites, holders: Sites, sent: list[dict[str, Any]]) -> None:
    """A site that refuses would end the job anyway, but after the others had sent their rows."""
    hosts = {held.site: held.task.host for held in holders.partitions}
    for asker, sizes in zip(askers.partitions, sent, strict=True):
        home = asker.task.host
        leaving = (Size(*size).rows for name, size in sizes.items() if hosts[name] != home)
        if askers.session.runner.refuses_rows(home) and any(leaving):
            raise create_refusal(home)


def _split_batches(inbound: dict[int, Size]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for asker, size in inbound.items():
        if batch and total + size.bytes > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(asker)
        total += size.bytes
    if batch:
        yield batch


def _chain_answers(site: Sites, asking: dict[Task, Size], answer: Callable[..., Any]) -> list[Task]:
    """The tasks that give each outbox's reply.

    Dask moves whole values, so between pinned sites each question and reply is a task of its own.
    Where workers are shared, small ones are picked out by the task that needs them.
    """
    host, is_pinned = site.partitions[0].task.host, bool(site.session.runner.pinned_sites)
    questions = []
    for box, size in asking.items():
        leaves = box.host != host
        is_apart = (is_pinned and leaves) or size.bytes > _WORTH_A_TASK_BYTES
        mode = CachePolicy.TASK if is_apart else CachePolicy.INLINE
        questions.append(Task(box.host, mode, _get_question, (box,), (site.names[0], leaves)))
    chain = Task(host, CachePolicy.INLINE, _initialise_pairs, tuple(questions))
    for held in site.partitions:
        chain = Task(host, CachePolicy.TASK, _answer_questions, (held.task, chain), (answer,))
    return [
        Task(host, question.mode, _get_reply, (chain,), (index, question.host != host))
        for index, question in enumerate(questions)
    ]


def _measure_sizes(messages: dict[str, Any]) -> dict[str, Any]:
    return {site: tuple(EncodedMessage(message).size) for site, message in messages.items()}


def _measure_questions(outbox: Outbox) -> dict[str, Any]:
    return _measure_sizes(outbox[1])


def _get_outbox(outbox: Outbox) -> Outbox:
    return outbox


def _get_question(outbox: Outbox, site: str, leaves: bool) -> Any:
    return check_egress(outbox[1][site]) if leaves else outbox[1][site]


def _initialise_pairs(*questions: Any) -> list[tuple[Any, Any]]:
    return [(question, None) for question in questions]


def _answer_questions(
    held: Any, pairs: list[tuple[Any, Any]], answer: Callable[..., Any]
) -> list[tuple[Any, Any]]:
    return [(question, answer(held, question, reply)) for question, reply in pairs]


def _get_reply(pairs: list[tuple[Any, Any]], index: int, leaves: bool) -> Any:
    return check_egress(pairs[index][1]) if leaves else pairs[index][1]


def _merge_replies(outbox: Outbox, *arguments: Any) -> tuple[Any, dict[str, Any]]:
    *replies, sites, absorb = arguments
    inbox = dict(zip(sites, replies, strict=True))
    return absorb(outbox[0], inbox), _measure_sizes(inbox)


def _get_result(absorbed: tuple[Any, dict[str, Any]]) -> Any:
    return absorbed[0]


def _get_reply_sizes(absorbed: tuple[Any, dict[str, Any]]) -> dict[str, Any]:
    return absorbed[1]
