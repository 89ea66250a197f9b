"""The tables and plots of a series result."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from distad.arrays import Ints
from distad.detectors.reasons import Reasons
from distad.detectors.series.base import SeriesDetector
from distad.detectors.series.joint import JointSeriesDetector
from distad.pipeline.job import JobConfig
from distad.pipeline.listing import AnomalyTableBuilder
from distad.pipeline.series.flagging import Flags
from distad.pipeline.series.listing import (
    BAND,
    MAX_RANKED_COLUMNS,
    fetch_bands,
    fetch_details,
    fetch_leading_columns,
)
from distad.pipeline.series.plots import Plot, gather_plots
from distad.pipeline.series.timeline import LocatedFlags, Timeline
from distad.sites import Sites
from distad.summaries.scores import Scored

# A column is part of an incident if its weight is at least this fraction of the first column's.
_MIN_COLUMN_WEIGHT = 0.2


@dataclass
class SeriesTables:
    """Times and keys locate an anomaly, so they are always shown. Values are shown if in `keep`.

    `pairs` are partitions of (`Points`, `ScoredBlock`).
    """

    timeline: Timeline
    pairs: Sites
    flags: Flags
    model: SeriesDetector
    config: JobConfig

    def __post_init__(self) -> None:
        dataset = self.timeline.dataset
        builder = AnomalyTableBuilder.from_option(dataset, self.config.keep)
        self._is_shown = {name: name in builder.kept for name in dataset.features}
        builder = replace(builder, is_on_ledger=builder.is_on_ledger or len(self.pairs.names) > 1)
        self._builder = builder.exclude_roles(time=dataset.time, key=dataset.key)
        is_row_score = self.flags.reasons is not None or isinstance(self.model, JointSeriesDetector)
        self._band_limit = self.model.limit if is_row_score else self.flags.limit

    async def build_tables(
        self, with_plots: bool
    ) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, list[Plot], LocatedFlags]:
        """The anomalies, their incidents, the local-only points, any plots, and the locations."""
        listed, view = self.flags.flagged.listed, self.flags.view
        verdicts = view.verdicts.get_names(listed.ids)
        anomalies, records, located = await self._build_table(listed, verdicts, self.flags.reasons)
        local_only = anomalies.iloc[:0]
        if len(local_rows := view.local_only.listed):
            verdicts = np.full(len(local_rows), "local-only")
            local_only, *_ = await self._build_table(local_rows, verdicts, view.explanations)
        plots = await self._gather_plots(anomalies, records) if with_plots else []
        details = await self._describe_incidents(anomalies, records.rank)
        incidents = located.tabulate_incidents(anomalies, details)
        return anomalies, incidents, local_only.assign(incident=np.nan), plots, located

    async def _describe_incidents(self, anomalies: pd.DataFrame, ranks: Ints) -> dict[str, Any]:
        """Each incident's `kind`, which is its worst row's, and its `columns` by summed score."""
        names = np.array(self.timeline.dataset.features, object)
        _, worst, members = np.unique(anomalies["incident"], return_index=True, return_inverse=True)
        weights = np.full((len(worst), len(names)), float(len(names) == 1))
        if len(names) > 1 and len(ranks):
            leading = await fetch_leading_columns(self.pairs, np.sort(ranks))
            columns, tenths = leading[ranks.argsort().argsort()].transpose(1, 0, 2)
            scores = anomalies["score"].to_numpy()
            fractions = scores / scores[worst][members]
            np.add.at(weights, (members[:, None], columns), tenths * fractions[:, None])
        ranked = []
        for line in weights:
            order = np.argsort(-line.round(6), kind="stable")[:MAX_RANKED_COLUMNS]
            ranked.append(", ".join(names[order[line[order] >= _MIN_COLUMN_WEIGHT * line.max()]]))
        return {"kind": anomalies["kind"].array[worst], "columns": pd.array(ranked, "str")}

    async def _gather_plots(self, anomalies: pd.DataFrame, records: np.recarray) -> list[Plot]:
        flagged = anomalies[["site", "key", "time", "end", "incident"]].assign(
            series=records.series, column=records.column
        )
        limits, clock = (self.flags.limit, self._band_limit), self.timeline.data.clock
        with self._builder.fetch_values():
            return await gather_plots(
                self.pairs, self.flags.scored, flagged, limits, self._is_shown, clock
            )

    async def _build_table(
        self, listed: Scored, verdicts: np.ndarray, reasons: Reasons | None
    ) -> tuple[pd.DataFrame, np.recarray, LocatedFlags]:
        """The table by descending score (ties in input order), its records and its locations."""
        features, by_rank = self.timeline.dataset.features, np.argsort(listed.ids)
        ranks = listed.ids[by_rank]
        records, own_reasons = await fetch_details(self.pairs, ranks)
        with self._builder.fetch_values():
            bands = await fetch_bands(
                self.pairs, ranks, self._band_limit, [*self._is_shown.values()]
            )
        ordered = Scored(records.id, listed.scores[by_rank]).sort_descending()
        by_id = records.id.argsort()
        order = by_id[records.id[by_id].searchsorted(ordered.ids)]
        records = records[order].view(np.recarray)
        texts = (reasons or own_reasons).format_texts(records.rank, features)
        names = np.array(features, object)[records.column]
        kinds = np.array([None, *self.model.kinds], object)[records.kind]
        for index in np.flatnonzero((records.length >= 0) | (kinds == "shape")):
            texts[index] = _describe_interval(names[index], kinds[index], records.is_high[index])
        located = await self.timeline.group_flags(records)
        details = {
            "time": located.columns["time"],
            "key": located.columns["key"],
            "column": pd.array(names, "str"),
            **dict(zip(BAND, bands[order].T, strict=True)),
            "kind": pd.array(kinds, "str"),
            "end": located.clock.format_times(records.end, records.end_offset),
            "incident": located.columns["incident"],
        }
        table = await self._builder.build_table(ordered, verdicts[by_rank][order], texts, details)
        return table, records, located


def _describe_interval(column: str, kind: str, is_high: bool) -> str:
    if kind in ("discord", "shape"):
        return f"{column} has an unusual shape"
    return f"{column} {kind} {'high' if is_high else 'low'}"
