"""Flagged rows as a table, under the rule that cells leave a site only on request."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from distad.arrays import Ints
from distad.config.base import Names
from distad.detectors.reasons import Reasons
from distad.io.table import Table
from distad.pipeline.explanations import format_explanations
from distad.pipeline.usual_values import UsualValues
from distad.preprocessing.preprocessor import Preprocessor
from distad.sites.dataset import Dataset, resolve_columns
from distad.summaries.scores import Scored


@dataclass(frozen=True)
class AnomalyTableBuilder:
    """`kept` are the columns whose cells are shown. A lone site's own cells cross no boundary.

    `is_on_ledger` says that fetching them counts as traffic. `preprocessor` is the model's.
    """

    dataset: Dataset
    kept: tuple[str, ...]
    is_on_ledger: bool
    preprocessor: Preprocessor | None = None

    @classmethod
    def from_option(cls, dataset: Dataset, keep: Names | None) -> Self:
        is_default_all = keep is None and dataset.shows_values
        if is_default_all or (isinstance(keep, str) and keep == "all"):
            kept = tuple(column.name for column in dataset.columns)
        else:
            kept = resolve_columns(keep, dataset.columns, "--keep")
        return cls(dataset, kept, keep is not None)

    def exclude_roles(self, **roles: str | None) -> AnomalyTableBuilder:
        """Without a column that the table shows anyway, under the name of its role."""
        repeated = {name for role, name in roles.items() if name == role}
        kept = tuple(name for name in self.kept if name not in repeated)
        return replace(self, kept=kept)

    def fetch_values(self) -> AbstractContextManager[None]:
        """A context for the rounds that fetch raw values."""
        session = self.dataset.rows.session
        return session.suspend_ledger(unless=self.is_on_ledger or bool(session.runner.pinned_sites))

    async def build_table(
        self,
        listed: Scored,
        verdicts: Any,
        reasons: Reasons | list[str],
        details: Mapping[str, Any] | None = None,
        usual: UsualValues | None = None,
    ) -> pd.DataFrame:
        """`details` are further columns, to go before the kept ones.

        With `usual`, `Reasons` also give the column `explanation`.
        """
        dataset = self.dataset
        positions = await dataset.find_positions(listed.ids)
        cells = pd.DataFrame()
        if self.kept:
            with self.fetch_values():
                cells = await dataset.cells(positions, self.kept)
        if isinstance(reasons, Reasons):
            features, context = dataset.features, dataset.context
            if usual is not None:
                texts = format_explanations(
                    reasons.select(listed.ids), features, context, cells, usual
                )
                details = {"explanation": pd.Series(texts, dtype="str"), **(details or {})}
            reasons = reasons.format_texts(listed.ids, features, context)
        table = pd.DataFrame(
            {
                "site": dataset.find_sites(listed.ids),
                **dataset.row_runs.locate(positions),
                "score": listed.scores,
                "verdict": pd.Series(verdicts, range(len(listed)), dtype="str"),
                "reason": pd.Series(reasons, dtype="str"),
                **(details or {}),
            }
        )
        if dataset.missing_sites:
            table["missing_sites"] = ", ".join(dataset.missing_sites)
        if not self.kept:
            return table
        return pd.concat([table, cells.rename(columns=partial(self.choose_name, table))], axis=1)

    async def build_explained_table(
        self,
        listed: Scored,
        verdicts: Any,
        reasons: Reasons,
        details: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """`build_table`, with explanations that give the usual values of the kept columns."""
        with self.fetch_values():
            usual = await UsualValues.from_listed(
                self.dataset, reasons.select(listed.ids), self.kept, self.preprocessor
            )
        return await self.build_table(listed, verdicts, reasons, details, usual)

    def choose_name(self, table: pd.DataFrame, name: str) -> str:
        """A name for a kept column that `table` does not have yet."""
        if name.casefold() not in table:
            return name
        while name.casefold() in table or name in self.kept:
            name = f"input_{name}"
        return name


@dataclass(frozen=True)
class _Keys:
    payload_kind: ClassVar[str] = "scores"

    tables: list[pa.Table]


async def fetch_keys(dataset: Dataset, ids: Ints, key: str | None) -> pd.Series:
    """The cell of each row in the column `key`. A key says what is flagged, so it always shows."""
    if key is None or not len(ids):
        return pd.Series([None] * len(ids), dtype="str")
    positions = await dataset.find_positions(ids)
    order = np.argsort(positions)
    replies = await dataset.tables.pick(_read_keys, positions[order], key).collect()
    keys = pd.concat([table[key].to_pandas() for reply in replies for table in reply.tables])
    return keys.iloc[np.argsort(order)].reset_index(drop=True)


def _read_keys(table: Table, positions: Ints, key: str) -> _Keys:
    return _Keys([cells.table for cells in table.cells(positions, [key])])
