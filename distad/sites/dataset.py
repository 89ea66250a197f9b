"""A data set opened at its sites: its features as `Rows`, and the way back to each row's file."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distad.arrays import Ints
from distad.backends.ledger import Ledger
from distad.backends.tasks import Task
from distad.coroutines import gather
from distad.errors import require
from distad.io.columns import ALL_NUMBERS, FeatureTypes, abridge
from distad.io.context import SITE, ContextColumn, add_site_column, read_context
from distad.io.rows import Context, Rows
from distad.io.storage import without_credentials
from distad.io.table import Table
from distad.sites.alignment import RowIndex
from distad.sites.driver import Session
from distad.sites.features import Features
from distad.sites.federated import federate_partitions
from distad.sites.profiling import collect_profile
from distad.sites.roles import ColumnRoles, resolve_columns
from distad.sites.shared_columns import SharedColumns
from distad.sites.site_column import SiteColumn
from distad.sites.sites import Sites
from distad.sites.sources import is_path, open_tables
from distad.sites.surveys import RowRuns, Surveys
lazy from distad.federation.member import Member

__all__ = ["ColumnRoles", "Dataset", "resolve_columns"]


class Dataset:
    """A row's position counts through the tables as given, and its identity through the sites.

    The two differ only where a site column splits a table. `tables` are the partitions as they
    were read. `notes` say what their readers skipped or assumed, and `offsets` what was subtracted
    from features of large integers. In a `federation`, the data set has this site's rows only, and
    the features that all sites' rows determine.
    """

    def __init__(
        self,
        tables: Sites,
        surveys: Surveys,
        roles: ColumnRoles,
        features: Features,
        split: SiteColumn | None,
        index: RowIndex,
    ) -> None:
        self.tables = tables
        self._split = split
        self.missing_sites = list(tables.session.missing_sites)
        self._checks: dict[str, Task] = {}
        self.federation: Member | None = None
        self.origin: dict[str, Any] | None = None
        self.columns = columns = surveys.columns
        self.features, self.roles = features.names, features.roles
        self.types = features.types
        self.categorical, self.dates = features.types.categorical, features.types.dates
        self.context = tuple(ContextColumn.named(n, self.columns) for n in roles.context_columns)
        self.rows = self.load(self.features, features.types)
        if self.context:
            self.rows = self.rows.zip(self._read_context()).view(_attach_context)
        self.label, self.time, self.key = (
            roles.resolve_role(role, columns) for role in ("label", "time", "key")
        )
        used = {*self.features, self.key, *(column.name for column in self.context)}
        used.update(roles.list_time_columns(columns))
        self.left_out = [column.name for column in self.columns if column.name not in used]
        self.is_regrouped = split is not None
        self.index = index
        runs = surveys.list_row_runs()
        self.row_runs = RowRuns.concatenate(runs)
        self.table_runs = dict(zip((part.origin for part in tables.partitions), runs, strict=True))
        self.notes = surveys.describe([column.name for column in columns]) + features.notes
        self.offsets = surveys.offsets

    @classmethod
    async def open(
        cls,
        sources: dict[str, Any],
        roles: ColumnRoles,
        session: Session,
        federation: Member | None = None,
    ) -> Dataset:
        sources = {name: s for name, s in sources.items() if name not in session.missing_sites}
        tables, checks, skipped = await open_tables(sources, session, roles.reading)
        if any(isinstance(source, np.ndarray) for source in sources.values()):
            roles = replace(roles, finds_identifiers=False)
        replies, profile = await gather(
            tables.collect(Table.survey, roles.takes_dates), collect_profile(tables, roles)
        )
        tables = tables.numbered([survey.row_count for survey in replies])
        require(tables.n_rows, "the data has no rows")
        sites = [partition.site for partition in tables.partitions]
        surveys = Surveys(sites, replies, roles.reading)
        all_tables, facts, offsets = tables, surveys.collect_facts(), roles.offsets
        if federation is not None:
            shared = await SharedColumns.from_surveys(
                federation, surveys, profile, tables.n_rows, roles
            )
            facts, profile, offsets = shared.facts, shared.profile, shared.offsets
            all_tables = federate_partitions(tables, federation, federation.row_counts)
            surveys.columns = facts.columns
        features = await Features.from_facts(roles, all_tables, facts, profile)
        surveys.select_numbers(features.list_numbers(), offsets)
        starts = [partition.ids.start for partition in tables.partitions]
        tables = tables.address(
            Table.configure, list(zip(starts, surveys.list_formats(), strict=True))
        )
        split = None
        if roles.site_column:
            require(len(sources) == 1, "--site-column splits one table, but several were given")
            name = str(roles.resolve_role("site_column", surveys.columns))
            split = await SiteColumn.read(tables, name)
        dataset = cls(tables, surveys, roles, features, split, RowIndex(sources.values(), tables))
        if skipped:
            dataset.notes.append(f"{abridge(skipped, 1)}: skipped; name such a file to read it")
        dataset._checks, dataset.federation = checks, federation
        dataset.origin = _describe_origin(sources, roles, session)
        return dataset

    @contextmanager
    def freeze_sources(self) -> Iterator[None]:
        """Meanwhile, a round fails if a file has changed, come or gone, cached or not."""
        session = self.tables.session
        session.checks = self._checks
        try:
            yield
        finally:
            session.checks = {}

    @property
    def total_row_count(self) -> int:
        """The rows of all sites, also in a federation."""
        return sum(self.federation.row_counts.values()) if self.federation else self.rows.n_rows

    @property
    def ledger(self) -> Ledger | None:
        return self.federation.ledger if self.federation else self.rows.session.ledger

    @property
    def shows_values(self) -> bool:
        """Whether cells reach the outputs unasked: only where one site is all that was given."""
        refuses = self.rows.session.runner.refuses_rows(self.rows.partitions[0].task.host)
        return len(self.rows.names) == 1 and not (self.missing_sites or refuses)

    def load(self, names: Sequence[str], types: FeatureTypes = ALL_NUMBERS) -> Sites:
        """The named columns as partitions of `Rows`."""
        if self._split:
            return self._split.load(names, types)
        return self.tables.map(Table.rows, names, types)

    def _read_context(self) -> Sites:
        context = self.derive(read_context, self.context)
        for index, column in enumerate(self.context):
            if column.rule == SITE:
                context = context.address(
                    add_site_column, [p.site for p in context.partitions], index
                )
        return context

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Sites:
        """`function(table, *arguments)` by site. Its value must be indexable by row."""
        if self._split:
            return self._split.divide(self.tables.view(function, *arguments))
        return self.tables.map(function, *arguments)

    def positions(self) -> Sites:
        """Each partition's rows' positions."""
        if self._split:
            return self._split.positions()
        return self.tables.view(Table.positions)

    async def find_positions(self, ids: Ints) -> Ints:
        return await self._split.find_positions(ids) if self._split else ids

    def find_sites(self, ids: Ints) -> pd.Series:
        partitions = self.rows.partitions
        owners = np.searchsorted([p.ids.stop for p in partitions], ids, "right")
        return pd.Series([p.site for p in partitions]).take(owners).reset_index(drop=True)

    async def cells(self, positions: Ints, names: Sequence[str]) -> pd.DataFrame:
        """Raw values of the rows at `positions`, in that order."""
        order = np.argsort(positions)
        replies = await self.tables.pick(Table.cells, positions[order], names).collect()
        pieces = [cells.table for reply in replies for cells in reply]
        if not pieces:
            return pd.DataFrame(columns=list(names))
        try:
            frame = pa.concat_tables(pieces, promote_options="permissive").to_pandas()
        except pa.ArrowException:  # A column is text in one file and numbers in another.
            frame = pd.concat([piece.to_pandas() for piece in pieces])
        return frame.iloc[np.argsort(order)].reset_index(drop=True)


def _attach_context(rows: Rows, context: Context) -> Rows:
    return replace(rows, context=context)


def _describe_origin(
    sources: dict[str, Any], roles: ColumnRoles, session: Session
) -> dict[str, Any] | None:
    """How to open the same rows again, if they are all in files."""
    if not all(map(is_path, sources.values())):
        return None

    def normalise_path(path: str) -> str:
        is_local = "://" not in path and not session.runner.pinned_sites
        return str(Path(path).expanduser().absolute()) if is_local else without_credentials(path)

    paths = {name: normalise_path(os.fspath(path)) for name, path in sources.items()}
    return {
        "sources": paths,
        "options": vars(roles.reading)
        | {"site_column": roles.site_column, "date_order": roles.date_order},
    }
