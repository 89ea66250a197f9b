"""Steps: descriptions of work at a site, which any runner can execute."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol


class CachePolicy(Enum):
    INLINE = auto()  # Cheap: computed again inside each task that uses it.
    CACHED = auto()  # Kept while memory allows, and otherwise computed again from its inputs.
    TASK = auto()  # Scheduled on its own; its value lasts for one round.
    STORED = auto()  # Scheduled on its own; its value lasts as long as the task.
    GIVEN = auto()  # The user's table in memory, or a Dask partition: `arguments[0]`.


@dataclass(frozen=True, eq=False)
class Task:
    """`function(*values of inputs, *arguments)`, to be run on a worker of the site `host`."""

    host: str
    mode: CachePolicy
    function: Callable[..., Any]
    inputs: tuple[Task, ...] = ()
    arguments: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"<Task {self.function.__name__} at {self.host}>"


class Runner(Protocol):
    partition_bytes: int
    pinned_sites: frozenset[str]
    # Whether a `STORED` value stays at a remote site between rounds, as a key for masks must.
    stores_at_sites: bool

    def refuses_rows(self, host: str) -> bool:
        """Whether that site's workers declare that its rows may not leave."""

    def get_gather_policy(self, host: str) -> CachePolicy | None:
        """The mode for pieces of that site's rows that one task is to join, if they may be."""

    def run(self, tasks: Sequence[Task], report: Callable[[float], None]) -> list[Any]:
        """The tasks' values. `report` is told the share of the work that is done."""

    def delay(self, tasks: Sequence[Task]) -> list[Any]:
        """The tasks' values as Dask `Delayed` objects, which stay where they are computed."""


def get_given_value(value: Any) -> Any:
    """The function of a `GIVEN` task, for runners that have no better way to place it."""
    return value.compute(scheduler="synchronous") if hasattr(value, "dask") else value


def evaluate(task: Task, known: dict[Task, Any]) -> Any:
    if task not in known:
        inputs = [evaluate(source, known) for source in task.inputs]
        known[task] = task.function(*inputs, *task.arguments)
    return known[task]


def find_frontier(task: Task, is_boundary: Callable[[Task], bool]) -> list[Task]:
    """The nearest boundary tasks that `task` depends on."""
    found: dict[Task, None] = {}
    for source in task.inputs:
        found.update(
            dict.fromkeys([source] if is_boundary(source) else find_frontier(source, is_boundary))
        )
    return list(found)


def estimate_size(value: Any) -> int:
    """Roughly the memory that a value holds."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    return sys.getsizeof(value) + sum(map(estimate_size, list_parts(value)))


def list_parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return vars(value).values() if is_record else ()
