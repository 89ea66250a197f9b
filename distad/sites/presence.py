"""Whether a site's files are there at all."""

import os
from typing import Any

from distad.backends.tasks import CachePolicy, Task
from distad.io import storage
from distad.sites.driver import Partition, Session, run
from distad.sites.sites import Sites
from distad.sites.sources import is_path


def without_files(sources: dict[str, Any], session: Session, directory: str | None) -> list[str]:
    """The sites whose path matches nothing there. A relative one starts from `directory`."""
    tasks = [
        Task(name, CachePolicy.INLINE, _is_absent, (), (os.fspath(source), directory))
        for name, source in sources.items()
        if is_path(source)
    ]
    asked = Sites(session, tuple(Partition(task.host, task, range(0), task) for task in tasks))
    return [name for name, absent in zip(asked.names, run(asked.collect()), strict=True) if absent]


def _is_absent(pattern: str, directory: str | None) -> bool:
    try:
        storage.find(pattern, directory, ())
    except storage.NoMatch:
        return True
    return False
