"""The positions of flags in their series, and the table of incidents, for any detector."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from distad.arrays import Ints, locate
from distad.config.incidents import IncidentRules, Length
from distad.detectors.series.series import SECOND
from distad.errors import require
from distad.io.time_axis import Clock
from distad.pipeline.listing import fetch_keys
from distad.pipeline.series.blocks import Blocks, SortedPartitions
from distad.pipeline.series.incidents import Incident, IncidentTracker, Moment
from distad.pipeline.series.payloads import ScoreRecords
from distad.pipeline.series.points import Points
from distad.sites.dataset import Dataset

# `length` counts the later rows that a flag covers, or is -1. Offsets are from UTC, in seconds.
POSITION_FIELDS = [
    *((name, "int64") for name in ("rank", "id", "series", "length")),
    *((name, "float64") for name in ("time", "offset", "end", "end_offset")),
]


def require_timestamps(is_clock: bool, rules: IncidentRules, period: Length | None = None) -> None:
    require(
        is_clock or not (rules.needs_timestamps or isinstance(period, str)),
        "--budget and durations need timestamps, but --time holds plain numbers",
    )


def list_positions(points: Points, indices: Ints, first_rank: int, lengths: Ints) -> list[Any]:
    """An array for each of `POSITION_FIELDS`, for the points at `indices`."""
    times, ends = points.times[indices], indices + lengths.clip(0)
    return [
        *(first_rank + indices, points.ids[indices], points.keys[indices], lengths),
        *(np.where(np.isfinite(times), times, np.nan), points.offsets[indices]),
        *(np.where(lengths < 0, np.nan, points.times[ends]), points.offsets[ends]),
    ]


@dataclass(frozen=True)
class LocatedFlags:
    """The incident of each flag, and the `columns` time, key and incident of its table."""

    clock: Clock
    incidents: list[Incident]
    columns: dict[str, Any]

    def list_raised_ranks(self) -> Ints:
        """The first and the last rank of each raised incident, of shape (incidents, 2)."""
        ranks = {(x.first.index, x.last.index) for x in self.incidents if x.status == "raised"}
        return np.array(sorted(ranks), np.int64).reshape(-1, 2)

    def tabulate_incidents(
        self, anomalies: pd.DataFrame, details: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        """`anomalies` has a row for each flag, worst first. `details` are further columns."""
        numbers, worst, sizes = np.unique(
            self.columns["incident"], return_index=True, return_counts=True
        )
        incidents = [self.incidents[index] for index in worst]

        def format_times(moments: list[Moment]) -> pd.Series:
            times, offsets = np.reshape([(m.time, m.offset) for m in moments], (-1, 2)).T
            return self.clock.format_times(times, offsets / SECOND)

        def take_worst(*names: str) -> dict[str, object]:
            return {name: anomalies[name].array[worst] for name in names if name in anomalies}

        return pd.DataFrame(
            {
                "incident": numbers,
                **take_worst("site", "key"),
                "start": format_times([incident.first for incident in incidents]),
                "end": format_times([incident.last for incident in incidents]),
                "flags": sizes,
                **take_worst("score", "reason"),
                **(details or {}),
                "status": pd.array([incident.status for incident in incidents], "str"),
                **take_worst("missing_sites"),
            }
        )


@dataclass(frozen=True)
class Timeline:
    """A data set's rows, sorted by key and time within each partition."""

    dataset: Dataset
    data: SortedPartitions
    rules: IncidentRules

    @classmethod
    async def from_dataset(cls, dataset: Dataset, rules: IncidentRules) -> Self:
        data = await SortedPartitions.from_dataset(dataset)
        require_timestamps(data.clock.is_clock, rules)
        return cls(dataset, data, rules)

    async def locate_flags(self, ids: Ints) -> LocatedFlags:
        """For flagged rows that a point detector has identified by `ids`."""
        blocks = (await Blocks.from_sorted(self.data, whole_series=False)).points
        flagged = np.sort(ids)
        sites = self.dataset.find_sites(flagged).to_numpy()
        messages = [(flagged[sites == part.site], part.ids.start) for part in blocks.partitions]
        replies = await blocks.address(_find_positions, messages).collect()
        records = np.rec.fromarrays(list(np.hstack([r.records for r in replies])), POSITION_FIELDS)
        order = np.argsort(records.id)
        return await self.group_flags(records[order[flagged.searchsorted(ids)]].view(np.recarray))

    async def group_flags(self, positions: np.recarray) -> LocatedFlags:
        """`positions` has the `POSITION_FIELDS` of each flag."""
        tracker, incidents = IncidentTracker(self.rules), {}
        sites = self.dataset.find_sites(positions.id).tolist()
        records = positions[[name for name, _ in POSITION_FIELDS]].tolist()
        for index in np.lexsort((positions.id, positions.time)).tolist():
            rank, _, series, length, time, offset, end, end_offset = records[index]
            last = Moment(rank + length, end, SECOND * end_offset) if length > 0 else None
            flag = Moment(rank, time, SECOND * offset)
            incidents[index] = tracker.add_flag((sites[index], series), flag, last)
        ordered = [incidents[index] for index in range(len(positions))]
        columns = {
            "time": self.data.clock.format_times(positions.time, positions.offset),
            "key": await fetch_keys(self.dataset, positions.id, self.dataset.key),
            "incident": np.array([incident.number for incident in ordered], np.int64),
        }
        return LocatedFlags(self.data.clock, ordered, columns)

    def summarize_incidents(self, incidents: pd.DataFrame) -> dict[str, Any]:
        """Entries for the summary."""
        counts = {status: int(n) for status, n in incidents["status"].value_counts().items()}
        return {"time": self.dataset.time, "key": self.dataset.key, "incidents": counts}


def _find_positions(points: Points, message: tuple[Ints, int]) -> ScoreRecords:
    ids, first_rank = message
    indices = locate(points.ids, ids)[0]
    lengths = np.full(len(indices), -1)
    return ScoreRecords(np.array(list_positions(points, indices, first_rank, lengths), float))
