"""Sequences from a data set: one for each row, or one for each key's events at each site."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.backends.tasks import get_given_value
from distad.detectors.collective.sequences import Sequences, compute_offsets
from distad.detectors.collective.symbols import NULL_HASH, Hashes, hash_column
from distad.detectors.columnar import Columnar
from distad.errors import require
from distad.io.table import Table
from distad.io.time_axis import TimeAxis
from distad.kernels.compiler import kernel
from distad.sites import Sites
from distad.sites.dataset import Dataset
from distad.sites.driver import Partition
from distad.sites.labels import load_labels
from distad.sites.placement import reject_tiny_sites
from distad.sites.shuffle import join_by_site, map_with_site_value, shuffle_pieces
from distad.summaries.scores import Scored

# The shuffle creates one task for each pair of a block and a partition.
_MAX_BLOCKS = 32


@dataclass(frozen=True)
class EventRows(Columnar):
    """An event that lacks its key, time or symbol has the key `NULL_HASH`."""

    keys: Hashes
    times: Floats
    symbols: Hashes

    @classmethod
    def from_table(cls, table: Table, name: str, key: str, time: str | None) -> Self:
        ids, symbols = table.positions(), hash_column(table, name)
        times = TimeAxis.from_table(table, time).times if time else np.zeros(len(table))
        keys = hash_column(table, key, is_name=True)
        keys[(symbols == NULL_HASH) | np.isnan(times)] = NULL_HASH
        return cls(ids, keys, times, symbols)


@dataclass(frozen=True)
class SequenceData:
    """Partitions of `Sequences`. `incomplete_count` is the number of rows that hold no symbol.

    The partitions' `ids` count sequences, not rows. For an event table, `events` are its partitions
    and `blocks` pair sequences with their keys.
    """

    sequences: Sites
    max_length: int
    incomplete_count: int
    events: Sites | None = None
    blocks: Sites | None = None

    @classmethod
    async def from_dataset(cls, dataset: Dataset) -> Self:
        key, time = dataset.key, dataset.time
        require(key or not time, "--time needs --key, the column that names an event's sequence")
        (name,), first_ids = dataset.features, [part.ids.start for part in dataset.rows.partitions]
        events = blocks = None
        if key:
            events = dataset.derive(EventRows.from_table, name, key, time)
            events = events.address(EventRows.renumber, first_ids)
            blocks = _shuffle_by_key(events)
            sequences = blocks.view(_get_sequences)
        else:
            sequences = dataset.derive(Sequences.from_table, name).address(
                Sequences.renumber, first_ids
            )
            sequences = sequences.map(get_given_value) if dataset.is_regrouped else sequences
        counts, max_lengths, symbols, empty_counts = np.array(
            await sequences.collect(_count_symbols)
        ).T
        sequences = sequences.numbered(counts.tolist())
        require(sequences.n_rows, "no event has all of a key, a time and a symbol")
        incomplete_count = dataset.rows.n_rows - symbols.sum() if key else empty_counts.sum()
        return cls(sequences, int(max_lengths.max()), int(incomplete_count), events, blocks)

    def require_sequences(self) -> None:
        """Raise if no sequence has two symbols, which indicates a wrong or missing `key`."""
        require(
            self.max_length > 1,
            "no sequence has two symbols: "
            + (
                "separate the symbols with spaces, or for a table of events name its --key"
                if self.events is None
                else "if each row holds a whole sequence, drop --key"
            ),
        )

    async def select_normal_sequences(self, dataset: Dataset, label: str) -> Sites:
        """The sequences that have a row labelled 0, and no row labelled otherwise."""
        labels, _ = await load_labels(dataset, label)
        if self.events is None or self.blocks is None:
            sequences = self.sequences.zip(labels).map(_take_normal_sequences)
        else:
            by_key = join_by_site(self.events.zip(labels).view(_flag_keys), _concatenate_scores)
            sequences = map_with_site_value(self.blocks, by_key, _take_normal_keys)
        counts = await sequences.collect(Sequences.__len__)
        require(sum(counts), f"--label {label!r} marks no sequence as normal (0)")
        sequences = sequences.numbered(counts)
        site_counts = {name: site.n_rows for name, site in sequences.group_by_site().items()}
        reject_tiny_sites(sequences, site_counts, " or sequences labelled 0")
        return sequences

    def broadcast_to_rows(self, scored: Sites) -> Sites:
        """Each row's score. An event has the score of its sequence."""
        if self.events is None or self.blocks is None:
            return scored
        by_key = join_by_site(self.blocks.zip(scored).view(_index_by_key), _concatenate_scores)
        return map_with_site_value(self.events, by_key, _look_up_scores)


def _shuffle_by_key(events: Sites) -> Sites:
    """Hash-partition each site's events by key, so that each block holds whole sequences."""
    blocks, max_events = [], max(1, events.session.runner.partition_bytes // 32)
    for name, site in events.group_by_site().items():
        count = max(1, min(-(-site.n_rows // max_events), len(site.partitions), _MAX_BLOCKS))
        host = site.partitions[0].task.host
        for block in range(count):
            messages = dict.fromkeys(site.partitions, (block, count))
            step = shuffle_pieces(
                events.session, host, messages, _select_block, _assemble_sequences, always_join=True
            )
            blocks.append(Partition(name, step, range(0), object()))
    return Sites(events.session, tuple(blocks))


def _select_block(events: EventRows, block: int, count: int, is_moved: bool) -> EventRows:
    return events if count == 1 else events[np.flatnonzero(events.keys % np.uint64(count) == block)]


def _assemble_sequences(*pieces: EventRows) -> tuple[Sequences, Hashes]:
    """Sequences in order of first row, and their keys. Events with equal times keep row order."""
    events = EventRows.join(*pieces)
    events = events if events.keys.all() else events[events.keys != NULL_HASH]
    codes, keys = pd.factorize(events.keys)
    starts = compute_offsets(np.bincount(codes))
    order, is_time_ordered = _sort_by_group(codes, starts, events.times)
    ids = events.ids[order[starts[:-1]]]
    if not is_time_ordered:
        by_time = np.argsort(events.times, kind="stable")
        order = by_time[_sort_by_group(codes[by_time], starts, events.times[by_time])[0]]
    return Sequences(events.symbols[order], starts, ids), keys


@kernel()
def _sort_by_group(codes: Ints, starts: Ints, times: Floats) -> tuple[Ints, bool]:
    """A stable counting sort by `codes`, and whether `times` then ascend within each group."""
    order, cursors = np.empty(len(codes), np.int64), starts.copy()
    latest, is_time_ordered = np.full(len(starts), -np.inf), True
    for index in range(len(codes)):
        code = codes[index]
        order[cursors[code]] = index
        cursors[code] += 1
        is_time_ordered &= times[index] >= latest[code]
        latest[code] = times[index]
    return order, is_time_ordered


def _get_sequences(block: tuple[Sequences, Hashes]) -> Sequences:
    return block[0]


def _count_symbols(sequences: Sequences) -> list[int]:
    lengths = sequences.lengths
    return [
        len(sequences),
        *map(int, (lengths.max(initial=0), lengths.sum(), np.sum(lengths == 0))),
    ]


def _take_normal_sequences(sequences: Sequences, labels: Floats) -> Sequences:
    return sequences[np.flatnonzero(labels == 0)]


def _flag_keys(events: EventRows, labels: Floats) -> pd.Series:
    """For each key with a labelled event, whether any of its labels differs from 0."""
    is_labelled = ~np.isnan(labels)
    return pd.Series(labels[is_labelled] != 0).groupby(events.keys[is_labelled]).max()


def _take_normal_keys(block: tuple[Sequences, Hashes], by_key: pd.Series) -> Sequences:
    is_anomalous = by_key.groupby(level=0).max().reindex(block[1], fill_value=True)
    return block[0][np.flatnonzero(~is_anomalous.to_numpy(bool))]


def _index_by_key(block: tuple[Sequences, Hashes], scored: Scored) -> pd.Series:
    return pd.Series(scored.scores, block[1])


def _concatenate_scores(*parts: pd.Series) -> pd.Series:
    return pd.concat(parts)


def _look_up_scores(events: EventRows, by_key: pd.Series) -> Scored:
    return Scored(events.ids, by_key.reindex(events.keys).to_numpy())
