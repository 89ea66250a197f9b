"""The table of flagged sequences."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from distad.arrays import Ints
from distad.detectors.collective.sequence_data import EventRows, SequenceData
from distad.detectors.collective.sequence_model import SequenceReasons
from distad.detectors.collective.sequences import Sequences
from distad.detectors.collective.symbols import Hashes
from distad.pipeline.job import JobConfig
from distad.pipeline.listing import AnomalyTableBuilder, fetch_keys
from distad.sites.dataset import Dataset
from distad.summaries.scores import Scored


@dataclass(frozen=True)
class SequenceTables:
    """Keys are always shown, since they identify sequences. Symbols are shown only if in `keep`."""

    dataset: Dataset
    data: SequenceData
    config: JobConfig

    async def build_table(
        self, listed: Scored, verdicts: np.ndarray | str, reasons: SequenceReasons
    ) -> pd.DataFrame:
        dataset, ids, (symbols,) = self.dataset, listed.ids, self.dataset.features
        builder = AnomalyTableBuilder.from_option(dataset, self.config.keep)
        details = {"length": np.array([reasons.lengths[id_] for id_ in ids.tolist()], np.int64)}
        shows_symbols = bool(dataset.key) and symbols in builder.kept
        if dataset.key:
            details = {"key": await fetch_keys(dataset, ids, dataset.key), **details}
            # The first event does not represent a sequence, so its cells need an explicit `keep`.
            others = (name for name in builder.kept if builder.is_on_ledger and name != symbols)
            builder = replace(builder, kept=tuple(others))
        texts = [reasons.texts[id_] for id_ in ids.tolist()]
        table = await builder.build_table(listed, verdicts, texts, details)
        if shows_symbols:
            with builder.fetch_values():
                table[builder.choose_name(table, symbols)] = await self._fetch_symbol_text(
                    ids, symbols
                )
        for name in table.columns[table.dtypes == "object"]:
            table[name] = table[name].map(_format_cell)
        return table

    async def _fetch_symbol_text(self, ids: Ints, column: str) -> pd.Series:
        """Sequences hold only hashes, so each symbol's text is read from a row that contains it."""
        if not len(ids) or self.data.events is None:
            return pd.Series(dtype="str")
        chosen = Sequences.join(*await self.data.sequences.collect(Sequences.select, np.sort(ids)))
        codes, hashes = pd.factorize(chosen.symbols)
        rows = np.max(await self.data.events.collect(_find_symbol_rows, hashes), axis=0)
        texts = (
            (await fetch_keys(self.dataset, rows, column)).astype(str).str.strip().to_numpy()[codes]
        )
        lines = [" ".join(texts[start:stop]) for start, stop in pairwise(chosen.starts)]
        return (
            pd.Series(lines, dtype="str").take(chosen.ids.searchsorted(ids)).reset_index(drop=True)
        )


def _find_symbol_rows(events: EventRows, symbols: Hashes) -> Ints:
    """For each symbol the last row that has it, or -1."""
    rows = np.full(len(symbols) + 1, -1)
    np.maximum.at(rows, pd.Index(symbols).get_indexer(events.symbols), events.ids)
    return rows[:-1]


def _format_cell(cell: object) -> object:
    return " ".join(map(str, cell)) if isinstance(cell, np.ndarray) else cell
