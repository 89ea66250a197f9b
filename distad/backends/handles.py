"""What runs on a Dask worker: recipes, and the handles that hold their values."""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import get_worker

from distad.backends.guard import NO_ROWS_RESOURCE, contains_rows, guard_site
from distad.backends.ledger import COORDINATOR
from distad.backends.monitor import SITE_RESOURCE, track_task
from distad.backends.tasks import CachePolicy, Task, estimate_size, evaluate
from distad.errors import InputError, SiteError
from distad.kernels.parallel import run_serially


class ValueWithheld(SiteError):
    """A task needed a value that was replaced by a tombstone. The runner recomputes it."""


@dataclass(frozen=True)
class Lineage:
    """A task with its inline inputs. The values of `slots` arrive from other Dask tasks.

    `guarded` says that some worker of the site refuses to send rows, which binds them all.
    `exported` values are results for the user's own Dask graphs, and may move to any worker.
    """

    task: Task
    slots: tuple[Task, ...]
    repeatable: bool
    guarded: bool
    exported: bool = False

    def replay(self, inputs: tuple[Handle, ...]) -> Any:
        values = [handle.load() for handle in inputs]
        return evaluate(self.task, dict(zip(self.slots, values, strict=True)))


class Handle:
    """A value that Dask holds. With a recipe, it pickles to the recipe alone.

    Spilling such a handle drops its rows, and moving it to another worker moves none. It always
    reports its loaded size, because Dask measures a value only once.

    `site` is the pinned site that the transfer guard confines the value to, if any.
    """

    def __init__(
        self,
        value: Any,
        site: str | None = None,
        lineage: Lineage | None = None,
        inputs: tuple[Handle, ...] = (),
    ) -> None:
        self.site = site
        self._is_tombstone = False
        self._value = value
        self._recipe = lineage
        self._inputs = inputs
        self._size = estimate_size(value)

    @classmethod
    def create_tombstone(cls) -> Handle:
        """The empty handle that a worker receives instead of another site's value."""
        tombstone = cls(None)
        tombstone._is_tombstone = True
        return tombstone

    def __sizeof__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_value": None} if self._recipe else vars(self)

    def copy_metadata(self) -> Handle:
        twin = object.__new__(Handle)
        vars(twin).update(self.__getstate__())
        return twin

    def load(self) -> Any:
        if self._is_tombstone:
            raise ValueWithheld("a value was dropped when Dask tried to move it out of its site")
        if self._value is None and self._recipe:
            # Inputs are loaded through throwaway twins, so that only this value stays in memory.
            self._value = self._recipe.replay(tuple(h.copy_metadata() for h in self._inputs))
        return self._value


def execute(lineage: Lineage, *handles: Handle) -> Handle:
    worker, site = get_worker(), lineage.task.host
    refuses = NO_ROWS_RESOURCE in worker.state.total_resources and site != COORDINATOR
    guarded = refuses or lineage.guarded
    try:
        with run_serially(), track_task(worker), guard_site(site if guarded else None):
            value = lineage.replay(handles)
    except Exception as error:
        failure = _sanitise_error(error, site)
    else:
        is_pinned = SITE_RESOURCE + site in worker.state.total_resources
        owner = site if is_pinned and not lineage.exported else None
        # The transfer guard covers pinned sites only, and a pool's workers can declare no-rows too.
        stays = lineage.task.mode is CachePolicy.CACHED or (guarded and contains_rows(value))
        if not (lineage.repeatable and stays):
            return Handle(value, owner)
        return Handle(value, owner, lineage, tuple(handle.copy_metadata() for handle in handles))
    raise failure  # Inside `except`, the original would travel along as its context.


def _sanitise_error(error: Exception, site: str) -> Exception:
    """Dask sends errors to the scheduler and its logs, and a library's may quote cells."""
    if isinstance(error, InputError | SiteError):
        return type(error)(*error.args)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    return SiteError(
        f"site {site!r} failed with {type(error).__name__}{cause} "
        f"in {frame.name} ({Path(frame.filename).name}, line {frame.lineno})"
    )
