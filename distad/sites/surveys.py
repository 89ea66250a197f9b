"""What the partitions' surveys add up to: row numbers, column formats and reading notes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from distad.arrays import Ints
from distad.config.parsing import ParseOptions
from distad.io.column_formats import (
    ColumnFormat,
    FileEvidence,
    Formats,
    resolve_formats,
    resolve_offsets,
)
from distad.io.columns import Column, abridge, find_mixed_keys, match_key, union_columns
from distad.io.dates import DateEvidence, explain_unreadable, has_dates
from distad.io.table import ChunkSurvey, Survey

# A site's name, and the path of one of its files or None for a table in memory.
type FileKey = tuple[str, str | None]


@dataclass(frozen=True)
class RowRuns:
    """Runs of rows with consecutive row numbers: each one's file, first position and first row."""

    sources: list[str | None]
    positions: Ints
    rows: Ints

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            [source for part in parts for source in part.sources],
            np.concatenate([part.positions for part in parts]),
            np.concatenate([part.rows for part in parts]),
        )

    def locate(self, positions: Ints) -> dict[str, Any]:
        runs = np.searchsorted(self.positions, positions, "right") - 1
        return {
            "source": pd.Series(self.sources, dtype="str").take(runs).reset_index(drop=True),
            "row": positions - self.positions[runs] + self.rows[runs],
        }


@dataclass(frozen=True)
class ColumnFacts:
    """What the choice of features needs to know of the surveys.

    `mixed` names the numeric columns that may also hold words, and `partial` the other columns that
    some file lacks. `dates` has the columns of dates by `match_key`, each with the reason if it
    will not parse.
    """

    columns: tuple[Column, ...]
    mixed: list[str]
    partial: list[str]
    dates: dict[str, str | None]


class Surveys:
    """`sites` has the site of each survey."""

    def __init__(
        self, sites: Sequence[str], surveys: Sequence[Survey], parse_options: ParseOptions
    ) -> None:
        self._partitions = [
            [((site, chunk.source), chunk) for chunk in survey.chunks]
            for site, survey in zip(sites, surveys, strict=True)
        ]
        self._evidence = defaultdict[str, dict[FileKey, FileEvidence]](dict)
        for key, chunk in self._iterate_chunks():
            file = self._evidence[key[0]].setdefault(key, FileEvidence())
            if chunk.length:
                file.add(chunk.evidence)
        self.columns = union_columns(survey.columns for survey in surveys)
        self._surveys = surveys
        self._parse_options = parse_options
        self._number_keys: set[str] = set()
        self.offsets: dict[str, int] = {}
        self._resolve_formats()

    def _resolve_formats(self) -> None:
        self._formats: dict[FileKey, Formats] = {}
        for files in self._evidence.values():
            formats = resolve_formats(list(files.values()), self._parse_options, self.offsets)
            self._formats.update(zip(files, formats, strict=True))

    def select_numbers(self, names: Iterable[str], offsets: Mapping[str, int] | None) -> None:
        """Record the features that are numbers. Only those get `offsets`, given or inferred."""
        if offsets is None:
            offsets = resolve_offsets(self.list_magnitudes())
        self._number_keys = set(map(match_key, names))
        self.offsets = {key: offsets[key] for key in offsets if key in self._number_keys}
        if self.offsets:
            self._resolve_formats()

    def list_magnitudes(self) -> dict[str, set[int]]:
        """The `Evidence.magnitudes` of each column of large integers, by `match_key`."""
        magnitudes = defaultdict[str, set[int]](set)
        for file in (file for site in self._evidence.values() for file in site.values()):
            for key, evidence in file.columns.items():
                magnitudes[key].update(evidence.magnitudes)
        return {key: found for key, found in magnitudes.items() if found}

    def collect_facts(self) -> ColumnFacts:
        found = self.list_date_evidence()
        dates = {key: explain_unreadable(*found[key]) for key in found if has_dates(found[key][0])}
        return ColumnFacts(
            self.columns, self._list_mixed_columns(), self._list_partial_columns(), dates
        )

    def _list_mixed_columns(self) -> list[str]:
        keys = find_mixed_keys(self.columns, (s.columns for s in self._surveys if s.row_count))
        keys.update(key for survey in self._surveys for key in survey.mixed_keys)
        for _, chunk in self._iterate_chunks():
            keys.update(key for key, each in chunk.evidence.columns.items() if each.has_words)
        return [column.name for column in self.columns if keys and match_key(column.name) in keys]

    def _list_partial_columns(self) -> list[str]:
        names = {
            match_key(column.name): column.name for column in self.columns if not column.numeric
        }
        common = set(names)
        for survey in self._surveys:
            if common and survey.absent_keys is not None:
                common &= {match_key(c.name) for c in survey.columns} - set(survey.absent_keys)
        return [name for key, name in names.items() if key not in common]

    def list_date_evidence(self) -> dict[str, tuple[list[DateEvidence], list[str | None]]]:
        """By `match_key`, the evidence and the date order of each chunk."""
        evidence = defaultdict[str, list[DateEvidence]](list)
        orders = defaultdict[str, list[str | None]](list)
        for file_key, chunk in self._iterate_chunks():
            for key, each in chunk.dates.items():
                inferred = self._formats[file_key].get(key, ColumnFormat()).date_order
                evidence[key].append(each)
                orders[key].append(self._parse_options.date_order or inferred)
        return {key: (evidence[key], orders[key]) for key in evidence}

    def _iterate_chunks(self) -> Iterator[tuple[FileKey, ChunkSurvey]]:
        return (pair for partition in self._partitions for pair in partition)

    def list_formats(self) -> list[list[Formats]]:
        """For each partition, the formats of its chunks, or nothing if none has any."""
        formats = ([self._formats[key] for key, _ in partition] for partition in self._partitions)
        return [each if any(each) else [] for each in formats]

    def list_row_runs(self) -> list[RowRuns]:
        """The runs of each partition."""
        next_rows, position, found = defaultdict[FileKey, int](int), 0, []
        for partition in self._partitions:
            runs = []
            for key, chunk in partition:
                skipped = (
                    np.zeros(0, np.int64) if chunk.skipped_rows is None else chunk.skipped_rows
                )
                starts = np.unique(np.append(0, skipped))
                rows = next_rows[key] + starts + skipped.searchsorted(starts, "right")
                runs.append(RowRuns([chunk.source] * len(starts), position + starts, rows))
                next_rows[key] += chunk.length + len(skipped)
                position += chunk.length
            found.append(RowRuns.concatenate(runs))
        return found

    def describe(self, names: Sequence[str]) -> list[str]:
        """What was skipped or assumed, once for all the files that it applies to.

        Of the columns `names`, only features have their number formats described.
        """
        files = defaultdict[str, dict[FileKey, None]](dict)
        for key, chunk in self._iterate_chunks():
            for note in chunk.notes:
                files[note][key] = None
        spellings = {match_key(name): name for name in names}
        for key, formats in self._formats.items():
            columns = defaultdict[str, list[str]](list)
            for column_key, column_format in formats.items():
                if column_key in self._number_keys or column_format.date_order:
                    for phrase in column_format.describe():
                        columns[phrase].append(spellings[column_key])
            for phrase, described in columns.items():
                files[f"{phrase} {abridge(described)}"][key] = None
        return [
            f"{abridge([source or site for site, source in keys], 1)}: {note}"
            for note, keys in files.items()
        ]
