"""From what a user passes as data to named sites of unread tables."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distad.backends.ledger import COORDINATOR
from distad.backends.tasks import CachePolicy, Task, get_given_value
from distad.config.parsing import PLAIN, ParseOptions
from distad.errors import require
from distad.io.columns import make_array_names
from distad.io.files import check_unchanged, get_stem, plan_partitions
from distad.io.hive import FileRange
from distad.io.memory import as_chunk, read_stream, split_table
from distad.io.table import Table
from distad.sites.driver import Partition, Session
from distad.sites.sites import Sites

MAX_SITES = 20_000
UNNAMED_SITE = "data"


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_dask(data: Any) -> bool:
    return "dask" in sys.modules and hasattr(data, "__dask_graph__")


def is_by_site(data: Any) -> bool:
    return isinstance(data, Mapping) and not hasattr(data, "shape")  # A sparse matrix can be both.


def is_one_table(data: Any) -> bool:
    """Whether `data` is a single table in this process's memory."""
    return not (is_by_site(data) or is_path(data) or is_dask(data) or _is_paths(data))


def _is_paths(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and all(map(is_path, data))


def name_sites(data: Any) -> dict[str, Any]:
    """A dict names its sites; a path, or each of a list of paths, is named after its stem."""
    if is_by_site(data):
        pairs = [(str(name), source) for name, source in data.items()]
    elif is_path(data) or _is_paths(data):
        pairs = [_parse_named_path(os.fspath(path)) for path in ([data] if is_path(data) else data)]
    else:
        pairs = [(UNNAMED_SITE, data)]
    check_site_names([name for name, _ in pairs])
    return dict(pairs)


def read_streams(data: Any) -> Any:
    """With a table in place of each Arrow stream, since some streams can be read only once."""
    if is_by_site(data):
        return {name: read_stream(source) for name, source in data.items()}
    return read_stream(data)


def check_site_names(names: list[str]) -> None:
    require(names, "there are no sites")
    require(len(names) <= MAX_SITES, f"{len(names):,} sites is over the limit of {MAX_SITES:,}")
    seen = set()
    for name in names:
        require(name not in ("", COORDINATOR), f"a site cannot be named {name!r}")
        require(name not in seen, f"two sites are named {name!r}; name them with NAME=PATH")
        seen.add(name)


def _parse_named_path(argument: str) -> tuple[str, str]:
    name, equals, pattern = argument.partition("=")
    # Path.exists raises for a very long URL, and its error would quote the credentials.
    if equals and not re.search(r"[/\\]", name) and not os.path.exists(argument):  # noqa: PTH110
        require(pattern, f"{argument!r} names no files")
        return name, pattern
    return get_stem(argument), argument


async def open_tables(
    sources: dict[str, Any], session: Session, parse_options: ParseOptions = PLAIN
) -> tuple[Sites, dict[str, Task], list[str]]:
    """Partitions of `Table`, steps that fail once a site's files change, and the files skipped.

    Files are listed at their site, which alone may be able to.
    """
    size = session.runner.partition_bytes
    # A pinned worker may be anywhere, so only there does a relative path mean its own directory.
    directory = None if session.runner.pinned_sites else str(Path.cwd())
    listings = []
    for name, source in sources.items():
        if is_path(source):
            arguments = (os.fspath(source), directory, parse_options, size)
            session.record(COORDINATOR, [name], arguments)
            listings.append(
                _make_partition(
                    name, Task(name, CachePolicy.INLINE, plan_partitions, (), arguments)
                )
            )
    listed = Sites(session, tuple(listings))
    plans = dict(zip(listed.names, await listed.collect(), strict=True))
    partitions, checks = [], {}
    for name, source in sources.items():
        label = f"site {name!r}" if len(sources) > 1 else "the data"
        if name in plans:
            session.record(COORDINATOR, [name], plans[name])
            tasks = [_make_file_task(name, ranges) for ranges in plans[name].partitions]
            listed_as = (os.fspath(source), directory, plans[name].stamps)
            checks[name] = Task(name, CachePolicy.INLINE, check_unchanged, (), listed_as)
        elif is_dask(source):
            tasks = [
                Task(
                    name,
                    CachePolicy.INLINE,
                    _wrap_frame,
                    (_make_value_task(name, frame),),
                    (label, parse_options),
                )
                for frame in _get_partitions(as_dask_frame(source))
            ]
        else:
            chunks = split_table(source, label, parse_options, size)
            tasks = [_make_value_task(name, Table((chunk,))) for chunk in chunks]
        partitions += [_make_partition(name, task) for task in tasks]
    skipped = [source for plan in plans.values() for source in plan.skipped]
    return Sites(session, tuple(partitions)), checks, skipped


def as_dask_frame(data: Any) -> Any:
    if hasattr(data, "to_dask_dataframe"):
        matrix = data[:, None] if data.ndim == 1 else data
        return matrix.to_dask_dataframe(columns=list(make_array_names(matrix.shape[1])))
    return data.to_frame() if data.ndim == 1 else data


def _get_partitions(frame: Any) -> list[Any]:
    """The frame's own partitions, which Dask's optimizer may fuse into fewer."""
    partitions = frame.to_delayed()
    is_fused = len(partitions) != frame.npartitions
    return frame.to_delayed(optimize_graph=False) if is_fused else partitions


def _make_partition(site: str, task: Task) -> Partition:
    return Partition(site, task, range(0), object())


def _make_value_task(site: str, value: Any) -> Task:
    return Task(site, CachePolicy.GIVEN, get_given_value, (), (value,))


def _make_file_task(site: str, ranges: tuple[FileRange, ...]) -> Task:
    is_parsed = any(part.is_parsed for part in ranges)
    return Task(
        site, CachePolicy.CACHED if is_parsed else CachePolicy.INLINE, Table.open, (), (ranges,)
    )


def _wrap_frame(frame: Any, label: str, parse_options: ParseOptions) -> Table:
    return Table((as_chunk(frame, label, parse_options),), index=frame.index)
