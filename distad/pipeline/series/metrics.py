"""Accuracy against labels in order of time: VUS-PR, and the precision and recall of incidents."""

import numpy as np

from distad.arrays import Floats, Ints
from distad.io.rows import MAX_VALUE, Rows
from distad.pipeline.series.blocks import SortedPartitions
from distad.pipeline.series.points import Points
from distad.pipeline.series.segments import create_segment_blocks, list_segments
from distad.sites import Sites
from distad.sites.dataset import Dataset
from distad.sites.driver import pack_values
from distad.summaries.counts import ArraySum
from distad.summaries.range_precision import compute_vus_pr, estimate_buffer_length, find_runs
from distad.summaries.scores import Scored

# A longer series counts as several, which bounds the memory of a task.
_SEGMENT_LENGTH = 1 << 21


async def compute_series_metrics(
    dataset: Dataset, scored: Sites, labels: Sites, incident_ranks: Ints
) -> dict[str, float | None]:
    """`incident_ranks` has the first and last rank of each raised incident.

    VUS-PR is the mean over the series that have an anomaly. An event is a run of anomalies. Rows
    with an empty label are left out, and so are the incidents that cover only such rows.
    """
    rows = dataset.rows.zip(scored).view(pack_values).zip(labels).view(_join_columns)
    data = await SortedPartitions.from_dataset(dataset, rows)
    blocks = (await create_segment_blocks(data, _SEGMENT_LENGTH)).points
    firsts, lasts = incident_ranks.T
    messages = [
        incident_ranks[(firsts < part.ids.stop) & (lasts >= part.ids.start)] - part.ids.start
        for part in blocks.partitions
    ]
    counts = await blocks.address(_count_matches, messages).reduce()
    names = ("vus_pr", "event_precision", "event_recall")
    return {
        name: part / whole if whole else None
        for name, (part, whole) in zip(names, counts.value.tolist(), strict=True)
    }


def _join_columns(pair: tuple[Rows, Scored], labels: Floats) -> Rows:
    rows, scored = pair
    return Rows(np.column_stack([rows.values[:, 0], scored.scores, labels]), rows.ids, clean=False)


def _count_matches(points: Points, incidents: Ints) -> ArraySum:
    """The numerator and the denominator of each metric."""
    values, scores, labels = points.values.T
    is_labelled = ~np.isnan(labels) & np.isfinite(points.times)
    is_anomaly, is_covered = is_labelled & (labels == 1), np.zeros(len(points), bool)
    counts = np.zeros((3, 2))
    for first, last in incidents.tolist():
        span = slice(max(first, 0), last + 1)
        is_covered[span] = True
        counts[1] += is_anomaly[span].any(), is_labelled[span].any()
    for series in points.list_series_slices():
        for span in list_segments(series, _SEGMENT_LENGTH):
            if not is_anomaly[span].any():
                continue
            rows = span.start + np.flatnonzero(is_labelled[span])
            finite = values[rows][np.abs(values[rows]) <= MAX_VALUE]
            ranked = np.where(np.isnan(scores[rows]), -np.inf, scores[rows])
            counts[0] += compute_vus_pr(is_anomaly[rows], ranked, estimate_buffer_length(finite)), 1
            for start, stop in zip(*find_runs(is_anomaly[rows]), strict=True):
                counts[2] += is_covered[rows[start:stop]].any(), 1
    return ArraySum(counts)
