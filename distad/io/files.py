"""From a path, pattern or URL to partitions' worth of file ranges."""

import glob
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from distad.config.parsing import ParseOptions
from distad.errors import InputError, require
from distad.io import storage
from distad.io.arrow_ipc import split_arrow
from distad.io.delimited import split_csv
from distad.io.delta import DeltaFile, apply_logs, split_delta
from distad.io.hive import FileRange, RowRange, parse_partition_keys
from distad.io.json_lines import split_json
from distad.io.parquet import split_parquet
from distad.io.storage import File, is_url, without_credentials
from distad.io.streams import COMPRESSIONS
from distad.io.workbook import split_workbook

type Cut = Callable[[File, ParseOptions, int], Iterator[RowRange]]

TABLES: dict[str, Cut] = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], split_parquet),
    **dict.fromkeys([".csv", ".tsv"], split_csv),
    **dict.fromkeys([".jsonl", ".ndjson"], split_json),
}
# Beside the formats above, these are more often copies, reports or settings than further rows.
_SECONDARY_TABLES: dict[str, Cut] = {
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], split_arrow),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], split_workbook),
    ".json": split_json,
}
_FORMATS: dict[str, Cut] = {**TABLES, **_SECONDARY_TABLES, ".txt": split_csv, ".zip": split_csv}
_FORMAT_NAMES = "Parquet, CSV, TSV, JSON, Arrow or Excel"
ENDINGS, _SECONDARY_ENDINGS = (
    tuple(ending + compression for ending in formats for compression in ("", *COMPRESSIONS))
    for formats in (TABLES, _SECONDARY_TABLES)
)


@dataclass(frozen=True)
class Listing:
    """A site's files, cut and grouped, and the size and version that each of them had.

    `skipped` are the tables in its directories that were passed over for their format.
    """

    partitions: list[tuple[FileRange, ...]]
    stamps: dict[str, tuple[int, str]]
    skipped: list[str]


def plan_partitions(
    pattern: str, directory: str | None, parse_options: ParseOptions, target_bytes: int
) -> Listing:
    """Cut large files and group small ones. A relative `pattern` starts from `directory`."""
    (files, skipped), shown = _find_tables(pattern, directory), without_credentials(pattern)
    require(files, f"{shown} holds no {_FORMAT_NAMES} file")
    shown = shown if is_url(shown) else str(Path(shown).expanduser())
    partitions: list[list[FileRange]] = [[]]
    weight = 0
    for file, entry in apply_logs(files, shown).items():
        for part in _split_file(file, entry, shown, parse_options, target_bytes):
            if weight and weight + part.rows.weight > target_bytes:
                partitions.append([])
                weight = 0
            partitions[-1].append(part)
            weight += part.rows.weight
    return Listing([tuple(parts) for parts in partitions if parts], _get_versions(files), skipped)


def _find_tables(pattern: str, directory: str | None) -> tuple[list[File], list[str]]:
    """The files to read, and those of a secondary format in directories that have primary ones."""
    files = storage.find(pattern, directory, ENDINGS + _SECONDARY_ENDINGS)
    if not any(file.name.endswith(_SECONDARY_ENDINGS) for file in files):
        return files, []
    chosen = storage.find(pattern, directory, ENDINGS) or files
    return chosen, sorted(file.source for file in set(files) - set(chosen))


def _split_file(
    file: File,
    entry: DeltaFile | None,
    pattern: str,
    parse_options: ParseOptions,
    target_bytes: int,
) -> Iterator[FileRange]:
    ranges: Iterator[RowRange]
    if entry is None:
        keys = parse_partition_keys(file.source, pattern)
        ranges = _choose_splitter(file, parse_options)(file, parse_options, target_bytes)
    else:
        keys = parse_partition_keys(f"{entry.table_source}/file", pattern) | entry.partition
        ranges = split_delta(split_parquet(file, parse_options, target_bytes), entry)
    return (FileRange(rows, keys) for rows in ranges)


def check_unchanged(
    pattern: str, directory: str | None, stamps: dict[str, tuple[int, str]]
) -> None:
    try:
        current = _get_versions(_find_tables(pattern, directory)[0])
    except storage.NoMatch:
        current = {}
    if current != stamps:
        source = min(source for source, _ in current.items() ^ stamps.items())
        event = "was added" if source not in stamps else "changed"
        event = "was removed" if source not in current else event
        raise InputError(f"{source} {event} while the job was running")


def get_stem(pattern: str) -> str:
    """A file's name without its endings; for a pattern, the directory that it searches."""
    if is_url(pattern):
        path = Path("/", without_credentials(pattern).partition("://")[2].partition("::")[0])
    else:
        path = Path(pattern).expanduser().absolute()
    while glob.has_magic(path.name) and not path.exists():
        path = path.parent
    if path.name == "..":
        path = path.resolve()
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return (path.stem if path.suffix.lower() in _FORMATS else path.name) or "data"


def _get_versions(files: list[File]) -> dict[str, tuple[int, str]]:
    return {file.source: (file.size, file.version) for file in files}


def _choose_splitter(file: File, parse_options: ParseOptions) -> Cut:
    path = PurePath(file.name)
    inner = PurePath(path.stem).suffix if path.suffix in COMPRESSIONS else ""
    cut = (
        _FORMATS.get(inner) or _FORMATS.get(path.suffix) or (parse_options.separator and split_csv)
    )
    if not cut:
        raise InputError(
            f"{file.source}: only {_FORMAT_NAMES} files can be read. "
            "For delimited text with another ending, give its --separator"
        )
    return cut
