"""Isolation trees that grow a level a round from merged counts, and their evaluation."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from scipy import special

from distad.aggregation.aggregator import Aggregator
from distad.aggregation.search import find_maxima
from distad.arrays import Floats, Ints, locate
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.kernels.lanes import inlined
from distad.kernels.tiles import load_scaled_tile, run_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_indexes, require_shape, require_valid
from distad.sites import Sites
from distad.summaries.counts import CompactCounts
from distad.summaries.quantile_table import QuantileTable, encode_ranks
from distad.summaries.standardiser import Standardiser

_TILE_ROWS = 512
# Columns that a node tries, where many values are shared and so some columns may be constant in it.
_CANDIDATES = 8


@dataclass(frozen=True)
class Draw:
    """Each tree's rows: `size` identities from `population` that start at `first_id`."""

    first_id: int
    population: int
    size: int
    trees: int
    seed: int

    def ids(self) -> Ints:
        return _draw_ids(self)


@with_schema("Forest", "standardise low high starts columns thresholds labels right_labels lengths")
@dataclass(frozen=True)
class Forest:
    """The splits of all trees, each after its parent, with tree t's at `starts[t]:starts[t + 1]`.

    A row carries a label, at first 0. At a split, a row with that split's label and a key above
    the threshold takes `right_labels` instead. Its last label indexes `lengths[t]`. A tree's rows
    usually span `low` to `high`, which in standard units is 1 unless the column is constant.
    """

    standardise: Standardiser
    low: Floats
    high: Floats
    starts: Ints
    columns: np.ndarray
    thresholds: np.ndarray
    labels: np.ndarray
    right_labels: np.ndarray
    lengths: np.ndarray

    def measure(self, values: Floats) -> tuple[Floats, Floats]:
        """Each row's mean path length, and its summed chances of isolation past the usual range."""
        sums = np.zeros((2, len(values)))
        units = (self.standardise.origin, self.standardise.offset, 1 / self.standardise.scale)
        splits = (self.starts, self.columns, self.thresholds, self.labels, self.right_labels)
        forest = (units, (self.low, self.high), splits, self.lengths)
        run_blocks(
            lambda s: _traverse_trees(values, s.start, *forest, sums[0, s], sums[1, s]), values
        )
        return sums[0] / len(self.lengths), sums[1]

    def validate_state(self, n_features: int) -> None:
        self.standardise.validate_state(n_features)
        require_shape((n_features,), self.low, self.high)
        require_shape(self.columns.shape, self.thresholds, self.labels, self.right_labels)
        require_shape((len(self.lengths) + 1,), self.starts)
        require_valid(self.lengths.ndim == 2, self.lengths.size, not np.any(self.starts % 4))
        require_valid(self.thresholds.dtype == self.labels.dtype == np.int16)
        require_indexes(self.columns, n_features)
        require_indexes(self.right_labels, self.lengths.shape[1])
        require_indexes(self.starts, len(self.columns) + 1)


def compute_mean_depth(counts: Ints | int) -> Floats:
    """The mean depth at which a random tree isolates one of this many rows."""
    counts = np.maximum(counts, 1)
    return 2 * (special.digamma(counts + 1) + np.euler_gamma - 1)


def select_sampled_rows(rows: Rows, draw: Draw) -> Rows:
    """The rows here that are in any tree."""
    return rows.select(_list_sampled_ids(draw))


async def grow(pool: Sites, draw: Draw, table: QuantileTable) -> Forest:
    usual = np.array([table.get_quantile(rank / (draw.size + 1)) for rank in (1, draw.size)])
    spans = [usual[1] - usual[0], table.knots[:, -1] - table.knots[:, 0]]
    scale = np.select(np.greater(spans, 0), spans, np.maximum(1e-12, 1e-15 * np.abs(usual[0])))
    standardise = Standardiser(table.get_quantile(0.5), np.zeros_like(scale), scale)
    rng, depth = np.random.default_rng([draw.seed, 1]), int(draw.size - 1).bit_length()
    varying = np.flatnonzero(table.knots[:, -1] > table.knots[:, 0])
    varying = varying if len(varying) else np.arange(1)
    tries = _CANDIDATES if np.any(table.through[varying] - table.below[varying] > 1) else 1
    members = pool.map(_Members.from_pool, draw, table.knots, standardise)
    trees, labels = np.arange(draw.trees), np.zeros(draw.trees, np.int16)
    lengths, levels = np.zeros((draw.trees, 1 << depth), np.float32), []
    for level in range(depth + 1):
        options = rng.choice(varying, (len(trees), tries * (level < depth))).astype(np.int32)
        nodes = await members.reduce(_Nodes.from_members, options)
        lengths[trees, labels] = level + compute_mean_depth(nodes.tally.wide)
        crowded = np.flatnonzero(nodes.tally.counts > 1)
        if level == depth or not len(crowded):
            break
        lowest, highest = nodes.lowest[crowded].astype(int), nodes.highest[crowded].astype(int)
        low, high = table.bounds(options[crowded].astype(int), lowest, highest)
        rows = np.flatnonzero(np.any(high > low, axis=1))
        pick = rows, np.argmax(high > low, axis=1)[rows]
        split, columns = crowded[rows], options[crowded][pick]
        cuts = low[pick] + (high[pick] - low[pick]) * rng.random(len(trees))[split]
        thresholds = encode_keys((cuts - standardise.origin[columns]) / standardise.scale[columns])
        trees, labels = trees[split], labels[split]
        right_labels = labels + (1 << (depth - level - 1))
        levels.append((trees, columns, thresholds, labels, right_labels))
        members = members.map(_Members.descend, split.astype(np.int32), columns, thresholds)
        trees, labels = np.repeat(trees, 2), np.column_stack([labels, right_labels]).ravel()
    # The kernel takes four splits at a time, so each tree gets up to three that no row meets.
    counts = np.bincount(
        np.concatenate([trees[:0], *(level[0] for level in levels)]), minlength=draw.trees
    )
    padded = np.repeat(np.arange(draw.trees), -counts % 4)
    blank = np.zeros(len(padded), np.int16)
    levels.append((padded, blank.astype(np.int32), blank, blank - 1, blank))
    trees, *fields = map(np.concatenate, zip(*levels, strict=True))
    order = np.argsort(trees, kind="stable")
    starts = np.searchsorted(trees[order], np.arange(draw.trees + 1))
    splits = (field[order] for field in fields)
    return Forest(standardise, *standardise(usual), starts, *splits, lengths)  # type: ignore[call-arg]


@dataclass(frozen=True)
class _Members:
    """One partition's part of the trees' samples: row `rows[i]` is at the open node `nodes[i]`."""

    values: np.ndarray
    codes: np.ndarray
    rows: Ints
    nodes: Ints

    @classmethod
    def from_pool(cls, pool: Rows, draw: Draw, knots: Floats, standardise: Standardiser) -> Self:
        which, rows = locate(draw.ids().ravel(), pool.ids)
        values = encode_keys((pool.values - standardise.origin) * (1 / standardise.scale))
        return cls(values, encode_ranks(pool.values, knots), rows, which // draw.size)

    def descend(self, split: Ints, columns: Ints, thresholds: Floats) -> _Members:
        """The children of the i-th node in `split` become the open nodes 2i and 2i + 1."""
        ranks = np.full(max(self.nodes.max(initial=0), split.max(initial=0)) + 1, -1)
        ranks[split] = np.arange(len(split))
        rows, nodes = _route_rows(self.values, self.rows, self.nodes, ranks, columns, thresholds)
        return replace(self, rows=rows, nodes=nodes)


@dataclass(frozen=True)
class _Nodes:
    """Each open node's rows, and their range in the columns that it may split, as table codes."""

    tally: CompactCounts
    lowest: np.ndarray
    highest: np.ndarray

    @classmethod
    def from_members(cls, members: _Members, options: Ints) -> Self:
        lowest, highest = np.full(options.shape, 255, np.uint8), np.zeros(options.shape, np.uint8)
        _find_ranges(members.codes, members.rows, members.nodes, options, lowest, highest)
        return cls(
            CompactCounts.from_counts(np.bincount(members.nodes, minlength=len(options))),
            lowest,
            highest,
        )

    def merge(self, other: Self) -> _Nodes:
        ends = np.minimum(self.lowest, other.lowest), np.maximum(self.highest, other.highest)
        return _Nodes(self.tally.merge(other.tally), *ends)

    async def aggregate(self, aggregator: Aggregator) -> _Nodes:
        """Only the codes that decide a split cross: a node's, up to its first varying column."""
        tally = await self.tally.aggregate(aggregator)
        own = np.array([~self.lowest, self.highest])
        lowest, highest = np.ones_like(own)
        nodes = np.flatnonzero(tally.counts > 1)
        for option in range(own.shape[2]):
            low, high = await find_maxima(aggregator, "bins of nodes", own[:, nodes, option])
            lowest[nodes, option], highest[nodes, option] = ~low, high
            # An odd code is a knot, so a node with only that code has one value.
            nodes = nodes[(~low == high) & (high % 2 == 1)]
        return _Nodes(tally, lowest, highest)


@lru_cache(maxsize=4)
def _draw_ids(draw: Draw) -> Ints:
    if draw.size == draw.population:
        return np.tile(draw.first_id + np.arange(draw.size), (draw.trees, 1))
    rng = np.random.default_rng(draw.seed)
    samples = [rng.choice(draw.population, draw.size, replace=False) for _ in range(draw.trees)]
    return draw.first_id + np.array(samples)


@lru_cache(maxsize=4)
def _list_sampled_ids(draw: Draw) -> Ints:
    ids = np.sort(draw.ids(), axis=None)
    return ids[np.diff(ids, prepend=-1) > 0]


def encode_keys(standard: Floats) -> np.ndarray:
    """Values as 16-bit numbers in the same order: a sign, 32 octaves around 1, and 10 bits more."""
    singles = np.ascontiguousarray(standard.clip(-1e38, 1e38), np.float32)
    found = np.empty(singles.shape, np.int16)
    _to_keys(singles.reshape(-1).view(np.int32), found.reshape(-1))
    return found


@kernel()
def _route_rows(
    values: np.ndarray, rows: Ints, nodes: Ints, ranks: Ints, columns: Ints, cuts: np.ndarray
) -> tuple[Ints, Ints]:
    kept, children, count = np.empty_like(rows), np.empty_like(nodes), 0
    for i in range(len(rows)):
        rank = ranks[nodes[i]]
        if rank >= 0:
            kept[count] = rows[i]
            children[count] = 2 * rank + (values[rows[i], columns[rank]] > cuts[rank])
            count += 1
    return kept[:count], children[:count]


@kernel()
def _find_ranges(
    codes: np.ndarray, rows: Ints, nodes: Ints, options: Ints, low: np.ndarray, high: np.ndarray
) -> None:
    for i in range(len(rows)):
        row, node = np.uint64(rows[i]), np.uint64(nodes[i])
        for option in range(options.shape[1]):
            code = codes[row, np.uint32(options[node, option])]
            low[node, option] = min(low[node, option], code)
            high[node, option] = max(high[node, option], code)


@kernel()
def _to_keys(bits: np.ndarray, found: np.ndarray) -> None:
    for index in range(len(bits)):
        size = min(max(((bits[index] & 0x7FFFFFFF) >> 13) - (107 << 10), 0), 32767)
        found[index] = -size if bits[index] < 0 else size


@kernel()
def _traverse_trees(
    values: Floats,
    start: int,
    units: tuple[Floats, Floats, Floats],
    usual: tuple[Floats, Floats],
    splits: tuple[np.ndarray, ...],
    lengths: np.ndarray,
    all_totals: Floats,
    all_chances: Floats,
) -> None:
    """Every row meets every split. With no gathers, that is far faster than following paths."""
    starts, columns, cuts, labels, rights = splits
    standard = np.empty((values.shape[1], _TILE_ROWS))
    singles, tile = np.empty(_TILE_ROWS, np.float32), np.empty(standard.shape, np.int16)
    carried = np.empty(_TILE_ROWS, np.int16)
    for first in range(0, len(all_totals), _TILE_ROWS):
        totals, chances = all_totals[first:][:_TILE_ROWS], all_chances[first:][:_TILE_ROWS]
        load_scaled_tile(values, start + first, start + first + len(totals), units, standard)
        for column in range(len(tile)):
            line, low, high = standard[column], usual[0][column], usual[1][column]
            for row in range(len(totals)):
                singles[row] = line[row]
                beyond = max(low - line[row], line[row] - high, 0.0)
                chances[row] += beyond / (1 + beyond)
            _to_keys(singles.view(np.int32), tile[column])
        for tree in range(len(lengths)):
            carried[:] = 0
            for at in range(starts[tree], starts[tree + 1] - 3, 4):
                a = (columns[at], cuts[at], labels[at], rights[at])
                b = (columns[at + 1], cuts[at + 1], labels[at + 1], rights[at + 1])
                c = (columns[at + 2], cuts[at + 2], labels[at + 2], rights[at + 2])
                d = (columns[at + 3], cuts[at + 3], labels[at + 3], rights[at + 3])
                for row in range(_TILE_ROWS):
                    label = _choose_child(_choose_child(carried[row], tile, row, a), tile, row, b)
                    carried[row] = _choose_child(_choose_child(label, tile, row, c), tile, row, d)
            for row in range(len(totals)):
                totals[row] += lengths[tree, np.uint16(carried[row])]


@inlined
def _choose_child(label: int, tile: np.ndarray, row: int, split: tuple[int, int, int, int]) -> int:
    column, threshold, own, right = split
    return right if (label == own) & (tile[np.uint32(column), row] > threshold) else label
