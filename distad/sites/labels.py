"""The `--label` column as 1 for anomalies, 0 for normal rows and NaN for unlabelled ones."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distad.arrays import Floats
from distad.errors import require
from distad.io import text
from distad.io.rows import Rows
from distad.io.table import Table
from distad.sites.dataset import Dataset
from distad.sites.placement import reject_tiny_sites
from distad.sites.sites import Sites

_ANOMALY_WORDS = {"1", "true", "yes", "y", "anomaly", "anomalous", "abnormal", "outlier", "fraud"}
_NORMAL_WORDS = {"0", "false", "no", "n", "normal", "ok", "good", "inlier", "benign", "legit"}


@dataclass(frozen=True)
class _LabelCounts:
    """The rows of each label, or None if there are over two labels: those stay at their site."""

    counts: dict[str, int] | None

    @classmethod
    def from_counts(cls, counts: dict[str, int]) -> Self:
        return cls(dict(counts) if len(counts) <= 2 else None)

    def merge(self, other: Self) -> Self:
        if self.counts is None or other.counts is None:
            return type(self)(None)
        return self.from_counts(Counter(self.counts) + Counter(other.counts))


async def load_labels(dataset: Dataset, name: str) -> tuple[Sites, str | None]:
    """Partitions with a label for each row and, for a text column, the value that marks anomalies.

    That is the value with a conventional meaning, such as yes or normal, or else the rarer one.
    """
    if any(column.numeric for column in dataset.columns if column.name == name):
        return dataset.load([name]).view(_get_first_column), None
    counts = (await dataset.tables.reduce(_count_labels, name)).counts
    usage = f"--label {name!r} needs 1 (anomaly) and 0 (normal), or two different words"
    require(counts is not None, f"{usage}, but it has more than two values")
    scores = {
        label: ((label in _ANOMALY_WORDS) - (label in _NORMAL_WORDS), -count)
        for label, count in counts.items()
    }
    anomaly = max(scores, key=scores.__getitem__, default="")
    is_settled = len(set(scores.values())) == 2 or any(meaning for meaning, _ in scores.values())
    require(is_settled, f"{usage}, of which one is rarer or means anomaly, such as yes")
    anomaly = "" if anomaly in _NORMAL_WORDS and len(scores) == 1 else anomaly
    return dataset.derive(_encode_labels, name, anomaly), anomaly or None


async def select_normal_rows(dataset: Dataset, name: str) -> Sites:
    """The rows labelled as normal, numbered as if they were all of the data."""
    labels, _ = await load_labels(dataset, name)
    rows = dataset.rows.zip(labels).map(_take_normal_rows)
    counts = await rows.collect(_count_rows)
    require(sum(counts), f"--label {name!r} marks no row as normal (0), so there is none to fit")
    rows = rows.numbered(counts)
    reject_tiny_sites(
        rows, {n: site.n_rows for n, site in rows.group_by_site().items()}, " labelled 0"
    )
    return rows.address(_renumber_rows, [part.ids.start for part in rows.partitions])


def _take_normal_rows(rows: Rows, labels: Floats) -> Rows:
    return rows.take(labels == 0)


def _count_rows(rows: Rows) -> int:
    return len(rows)


def _renumber_rows(rows: Rows, first_id: int) -> Rows:
    return replace(rows, ids=np.arange(first_id, first_id + len(rows)))


def _get_first_column(rows: Rows) -> Floats:
    return rows.values[:, 0]


def _read_labels(table: Table, name: str) -> pa.ChunkedArray:
    return pc.utf8_lower(text.without_missing(table.text(name)))


def _count_labels(table: Table, name: str) -> _LabelCounts:
    labels, counts = pc.value_counts(_read_labels(table, name).drop_null()).flatten()
    return _LabelCounts.from_counts(
        dict(zip(labels[:3].to_pylist(), counts[:3].tolist(), strict=True))
    )


def _encode_labels(table: Table, name: str, anomaly: str) -> Floats:
    return pc.equal(_read_labels(table, name), anomaly).cast(pa.float64()).to_numpy()
