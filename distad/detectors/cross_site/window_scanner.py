"""The base class of `simultaneous` and `network-pca`, which test windows of time buckets."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy import special

from distad.arrays import Floats, Ints
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.base import CrossSiteEvents, CrossSiteScanner, build_event_table
from distad.detectors.cross_site.buckets import Panel, build_panel
from distad.detectors.cross_site.deviations import (
    Deviations,
    compute_deviations,
    compute_shift_evidence,
    list_window_lengths,
    score_windows,
)
from distad.detectors.cross_site.window_events import WindowEvent, WindowTest, select_events
from distad.detectors.estimator import with_parameters
from distad.errors import require
from distad.sites.dataset import Dataset


class WindowStatistic(ABC):
    """The test statistic of one method on one column."""

    def __init__(self, deviations: Deviations) -> None:
        self.deviations = deviations

    @abstractmethod
    def test_windows(self, length: int) -> Iterator[WindowTest]: ...

    @abstractmethod
    def compute_fit(self, length: int, sign: int, group: int) -> Floats:
        """Each window's goodness of fit, which ranks overlapping windows."""

    @abstractmethod
    def explain_event(self, event: WindowEvent, panel: Panel) -> tuple[Ints, str]:
        """The indices of the sites that contribute to `event`, and its reason."""


@with_parameters
class WindowScanner(CrossSiteScanner):
    """Tests every window of time buckets in each column with a `statistic_type`."""

    statistic_type: ClassVar[type[WindowStatistic]]

    every: Any = None

    async def find_events(self, data: Dataset, top: int | None = None) -> CrossSiteEvents:
        panel = await build_panel(data, self.load_partitions(data), self.every)
        deviations = [compute_deviations(panel, column) for column in range(len(panel.columns))]
        is_varying = np.array([robust.count_observed(each.values) > 0 for each in deviations])
        statistics = {
            column: self.statistic_type(deviations[column])
            for column in np.flatnonzero(is_varying.sum(axis=1) > 1).tolist()
        }
        require(statistics, "no column varies over enough time buckets at two sites or more")
        lengths, limit = list_window_lengths(panel.grid.count), self.significant_score
        tests = [
            (c, test) for c in statistics for n in lengths for test in statistics[c].test_windows(n)
        ]

        @cache
        def compute_fit(column: int, length: int, sign: int, group: int) -> Floats:
            return statistics[column].compute_fit(length, sign, group)

        @cache
        def score_locally(column: int) -> Floats:
            return compute_local_scores(deviations[column].values, lengths)

        local_test_count = 2 * is_varying.sum() * panel.grid.count * len(lengths)
        local_limit = -special.ndtri(self.alpha / local_test_count)
        records = []
        for event in select_events(tests, compute_fit, panel.grid.count, limit, top):
            sites, reason = statistics[event.column].explain_event(event, panel)
            is_local = score_locally(event.column)[event.start : event.stop].max() > local_limit
            names = ", ".join(panel.sites[site] for site in sites)
            records.append((event.onset, event.stop, event.score, is_local, names, reason))
        unused_sites = [panel.sites[site] for site in np.flatnonzero(~is_varying.any(axis=0))]
        summary = panel.summary | {"unused_sites": unused_sites}
        return build_window_events(records, limit, summary, panel, deviations)


def build_window_events(
    records: list[tuple[Any, ...]],
    limit: float,
    summary: dict[str, Any],
    panel: Panel,
    deviations: list[Deviations],
) -> CrossSiteEvents:
    """`records` are those of `build_event_table`. Their subject is a start and an end bucket."""
    table = build_event_table(records, "start", "end")
    table = table.assign(**{e: panel.grid.get_start_times(table[e]) for e in ("start", "end")})
    return CrossSiteEvents.from_table(table, limit, summary, _build_heat_map(panel, deviations))


def compute_local_scores(values: Floats, lengths: list[int]) -> Floats:
    """For each bucket and site, the largest z-score of a window centred there."""
    evidence = compute_shift_evidence(values, gaussian=False)
    max_scores = np.zeros_like(values)
    for length in lengths:
        scores = np.abs(score_windows(evidence, length))
        centres = max_scores[length // 2 :][: len(scores)]
        np.fmax(centres, scores, out=centres)
    return max_scores


def _build_heat_map(panel: Panel, deviations: list[Deviations]) -> pd.DataFrame:
    """For each bucket and site, the z-score of the column with the largest absolute deviation."""
    heat = deviations[0].values
    for other in deviations[1:]:
        heat = np.where(np.isnan(heat) | (np.abs(other.values) > np.abs(heat)), other.values, heat)
    starts = panel.grid.get_start_times(np.arange(panel.grid.count)).rename("start")
    return pd.DataFrame(heat, starts, list(panel.sites))
