"""Plot data for the flagged series and their bands, downsampled at the sites."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from distad.arrays import Floats
from distad.io.time_axis import Clock
from distad.pipeline.series.listing import BAND, compute_band, find_top_columns
from distad.pipeline.series.payloads import ScoreRecords, ValueRecords
from distad.pipeline.series.points import Points
from distad.pipeline.series.scoring import ScoredBlock
from distad.sites import Sites, gather
from distad.summaries.scores import Scored

MAX_PLOTS = 8
MAX_POINTS = 1200
_MAX_INTERVALS = 50
_SERIES = ["site", "series", "column"]
_COLUMNS = ["time", "offset", "score", "value", *BAND]


@dataclass(frozen=True)
class Plot:
    """`points` has `time`, `score` and `flagged`; and `value` and its band for kept columns.

    `intervals` has the `time` and `end` of the highest-scoring anomalies that have a duration.
    Epoch times are given as dates.
    """

    site: str
    key: Any
    column: str
    points: pd.DataFrame
    intervals: pd.DataFrame


async def gather_plots(
    pairs: Sites,
    scored: Sites,
    flags: pd.DataFrame,
    limits: tuple[float, float],
    shown: dict[str, bool],
    clock: Clock,
) -> list[Plot]:
    """`flags` has numeric `series` and `column`. `limits` is (flag limit, band limit)."""
    flags = flags.dropna(subset="time")
    # Each incident's first column comes before any further column of the worst one.
    leading = pd.concat([flags.drop_duplicates("incident"), flags]).drop_duplicates(_SERIES)
    requested = list(leading.head(MAX_PLOTS).itertuples())
    sites, names = pairs.group_by_site(), list(shown)
    requests = [
        sites[flag.site]
        .zip(scored)
        .collect(_downsample_series, flag.series, flag.column, limits[1], shown[names[flag.column]])
        for flag in requested
    ]
    plots = []
    for flag, replies in zip(requested, await gather(*requests), strict=True):
        records = np.vstack([reply.records for reply in replies])
        points = pd.DataFrame(
            records[_select_extremes(records)], columns=_COLUMNS[: records.shape[1]]
        )
        points["time"] = replace(clock, epoch_unit=0).format_times(
            points["time"].to_numpy(), points.pop("offset").to_numpy()
        )
        points["flagged"] = points["score"] > limits[0]
        own = flags[(flags[_SERIES] == [flag.site, flag.series, flag.column]).all(axis=1)]
        intervals = own[["time", "end"]].dropna().head(_MAX_INTERVALS)
        if clock.epoch_unit:
            intervals = (intervals * clock.epoch_unit).apply(pd.to_datetime, unit="us")
        plots.append(Plot(flag.site, flag.key, names[flag.column], points, intervals))
    return plots


def _downsample_series(
    pair: tuple[Points, ScoredBlock],
    scored: Scored,
    key: int,
    column: int,
    limit: float,
    shown: bool,
) -> ScoreRecords:
    points, block = pair
    span = points.find_key(key)
    indices = span.start + np.flatnonzero(np.isfinite(points.times[span]))
    own = np.abs(block.signed[column, indices])
    is_top_column = find_top_columns(block, indices) == column
    records = [points.times[indices], points.offsets[indices]]
    records.append(
        np.where(is_top_column, scored.scores[indices], np.fmin(own, scored.scores[indices]))
    )
    if shown:
        records += [points.values[indices, column], *compute_band(block, column, indices, limit)]
    table = np.column_stack(records)
    return (ValueRecords if shown else ScoreRecords)(table[_select_extremes(table)])


def _select_extremes(records: Floats) -> np.ndarray:
    """The indices of the top score and the extreme values in each of equal time intervals."""
    if len(records) <= MAX_POINTS:
        return np.arange(len(records))
    measures = [records[:, 2], *([records[:, 3], -records[:, 3]] if records.shape[1] > 3 else [])]
    edges = np.linspace(records[0, 0], records[-1, 0], MAX_POINTS // len(measures), endpoint=False)
    starts = np.unique(records[:, 0].searchsorted(edges))
    return np.unique(
        [
            start + chunk.argmax()
            for measure in measures
            for start, chunk in zip(
                starts, np.split(np.nan_to_num(measure, nan=-np.inf), starts[1:]), strict=True
            )
        ]
    )
