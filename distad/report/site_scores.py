"""Every row's score as Parquet, written by each site on its own side."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd

from distad.errors import require
from distad.pipeline.result import Result
from distad.report.directory import SCORES, OutputDirectory
from distad.sites import run

_MAX_NAME_LENGTH = 80


@contextmanager
def stage_site_scores(result: Result, directory: OutputDirectory) -> Iterator[Path]:
    """As `directory.staging`, with the scores added. A site with a disk of its own stages there."""
    tables = result.score_tables()
    tables.session.checks = {}  # Nothing may stop the rounds that publish or discard.
    # A pinned site reads a relative path from its own directory, so it writes one there too.
    is_pinned = bool(tables.session.runner.pinned_sites)
    target = directory.given if is_pinned else directory.path
    names = _make_directory_names(tables.names)
    parts = [(names[part.site], f"part-{i:05}.parquet") for i, part in enumerate(tables.partitions)]
    missing = list(tables.session.missing_sites)
    sites, own = tables.create_site_partitions(), list(names.values())
    with directory.staging() as stage:
        relative = (".." if stage.parent != directory.path else ".", stage.name)
        destination = (str(target), *relative)
        try:
            run(
                tables.address(
                    _write_partition, parts, *destination, directory.overwrite, missing
                ).collect()
            )
            yield stage
        except BaseException:
            with suppress(Exception):
                run(sites.address(_discard_scores, own, *destination).collect())
            raise
    run(sites.address(_publish_scores, own, *destination).collect())


def _make_directory_names(sites: tuple[str, ...]) -> dict[str, str]:
    """A site's own name where that is safe on any file system, and else one with a digest."""
    names: dict[str, str] = {}
    taken = set()
    for site in sites:
        name = re.sub(r"^[^A-Za-z0-9]|[^A-Za-z0-9_.-]", "-", site)[:_MAX_NAME_LENGTH]
        if name != site or name.casefold() in taken:
            name = f"site{name}-{hashlib.sha256(site.encode(errors='replace')).hexdigest()[:12]}"
        names[site] = name
        taken.add(name.casefold())
    return names


def _get_staging_path(target: str, beside: str, stage: str) -> Path:
    directory = Path(target).absolute()
    return (directory.parent if beside == ".." else directory) / stage / SCORES


def _write_partition(
    table: pd.DataFrame,
    part: tuple[str, str],
    target: str,
    beside: str,
    stage: str,
    overwrite: bool,
    missing_sites: list[str],
) -> None:
    site, name = part
    final = Path(target, SCORES, site)
    require(overwrite or not final.exists(), f"{final} exists; replace it with --overwrite")
    directory = _get_staging_path(target, beside, stage) / site
    directory.mkdir(parents=True, exist_ok=True)
    if missing_sites:
        table.attrs["missing_sites"] = missing_sites
    table.to_parquet(directory / name, index=False)


def _publish_scores(_: None, site: str, target: str, beside: str, stage: str) -> None:
    """Where the site shares the coordinator's disk, its files have moved already."""
    staged, final = _get_staging_path(target, beside, stage) / site, Path(target, SCORES, site)
    if staged.exists():
        final.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(final, ignore_errors=True)
        staged.rename(final)
        _discard_scores(None, site, target, beside, stage)


def _discard_scores(_: None, site: str, target: str, beside: str, stage: str) -> None:
    staged = _get_staging_path(target, beside, stage)
    shutil.rmtree(staged / site, ignore_errors=True)
    with suppress(OSError):  # Another site on this machine may still be using them.
        staged.rmdir()
        staged.parent.rmdir()
