"""Half-space trees (Tan, Ting and Liu, 2011)."""

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.model import with_parameters
from distad.detectors.seeding import RandomStateLike, check_random_state, draw_seed
from distad.detectors.thresholds import Bulk
from distad.detectors.traits import Traits
from distad.errors import require, require_count
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.kernels.tiles import TILE_ROWS, run_blocks
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.counts import CompactCounts
from distad.summaries.moments import Moments

# A column's range, in standard deviations. Every tree's workspace covers twice as much.
_RANGE = 3.0
_MAX_Z_SCORE = 2 * _RANGE - 1e-9
# A path ends at a node whose mass is below both this fraction of the total and this count.
_MIN_NODE_FRACTION, _MIN_NODE_MASS = 0.1, 20.0
_PSEUDOCOUNT = 0.5
_FENCE_SPREADS = (4.0, 10.0)
# The 99.8th percentile of Gaussian rows lies about 9 / sqrt(columns) above the bulk, within bounds.
_MARGIN, _MIN_MARGIN, _MAX_MARGIN = 9.0, 1.5, 5.5
_MAX_EXPLAINED_COLUMNS = 8
_MAX_LEAVES = 1 << 22
_TREES_PER_LOGARITHM = 16
# Most batches of a stream are too small to benefit from threads.
_MAX_SERIAL_ROWS = 64 * TILE_ROWS

# A row's side of a cut is the parity of `int(gain * z + shift)`. Each is (trees, height).
Cuts = tuple[Ints, Floats, Floats]


@with_schema(
    "half-space-trees", "n_estimators height random_state standardise_ cuts_ shares_=densities_"
)
@with_parameters
class HalfSpaceTrees(CalibratedDetector):
    """The mean, over random trees, of -log(the density at a row, per leaf volume).

    Each level of a tree halves every node along one random column. The cuts need only the columns'
    means and deviations, so the masses of all sites add up. Distance beyond three deviations, which
    the trees cannot resolve, adds log(1 + its square).

    Parameters
    ----------
    n_estimators : int, default=25
        The number of trees.
    height : int, default=8
        The depth of each tree.
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    Attributes
    ----------
    densities_ : ndarray of shape (n_estimators, 2 ** height)
        The smoothed fraction of the rows in each leaf.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Tan, Ting and Liu, "Fast anomaly detection for streaming data", 2011.

    Examples
    --------
    >>> HalfSpaceTrees().fit([[float(x)] for x in range(100)]).predict([[50.0], [1e9]])
    array([ 1, -1])
    """

    traits = Traits(
        name="half-space-trees",
        family="online",
        finds="a row in a sparse region",
        assumes="anomalies are few and spread out",
        rounds="about 4",
        sends="means, variances, counts in each tree's leaves",
    )

    n_estimators: int = 25
    height: int = 8
    random_state: RandomStateLike = 0

    def check_parameters(self) -> None:
        super().check_parameters()
        require_count("n_estimators", self.n_estimators, maximum=5000)
        require_count("height", self.height, maximum=16)
        check_random_state(self.random_state)
        require(
            self.n_estimators << self.height <= _MAX_LEAVES,
            f"n_estimators * 2 ** height is over the limit of {_MAX_LEAVES:,} leaves",
        )
        require(not hasattr(self, "densities_") or self._is_valid(), "the trees are damaged")

    def _is_valid(self) -> bool:
        """Kernels do no bounds checks, so trees that were read from a file are checked here."""
        trees, height = self.cuts_[0].shape
        return (
            all(part.shape == (trees, height) for part in self.cuts_)
            and self.densities_.shape == (trees, 1 << height)
            and bool(np.all((self.cuts_[0] >= 0) & (self.cuts_[0] < len(self.centre_))))
            and self.standardise_.origin.shape
            == self.standardise_.scale.shape
            == self.centre_.shape
        )

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.standardise_ = moments.build_standardiser().round_digits()
        varying = np.flatnonzero(~moments.constant | moments.constant.all())
        self.cuts_ = _draw_cuts(
            varying, self.n_estimators, self.height, draw_seed(self.random_state)
        )
        await self.fit_masses(rows)

    async def fit_masses(self, rows: Sites) -> None:
        self.set_masses((await rows.reduce(_summarize_masses, self.strip_fit_state())).wide)

    def compute_masses(self, values: Floats) -> Ints:
        """The row count of each leaf, with shape (trees, leaves). `values` must be complete."""
        trees = (self.standardise_.origin, self.standardise_.scale, *self.cuts_)
        if len(values) <= _MAX_SERIAL_ROWS:
            return _count_rows(values, *trees)
        return np.sum(run_blocks(lambda span: _count_rows(values[span], *trees), values), axis=0)

    def set_masses(self, masses: np.ndarray) -> None:
        self.densities_ = _compute_densities(masses.astype(np.float64, copy=False))

    def _score(self, values: Floats) -> Floats:
        model = (self.standardise_.origin, self.standardise_.scale, *self.cuts_, self.densities_)
        if len(values) <= _MAX_SERIAL_ROWS:
            return _score_rows(values, *model)
        return np.concatenate(run_blocks(lambda span: _score_rows(values[span], *model), values))

    def _contributions(self, values: Floats) -> Floats:
        """The score's decrease when one column is set to its mean, for the largest z-scores."""
        z_scores = self.standardise_(values)
        columns = np.argsort(-np.abs(z_scores), kind="stable")[:, :_MAX_EXPLAINED_COLUMNS]
        rows, count = np.arange(len(values))[:, None], columns.shape[1]
        variants = np.repeat(values[:, None], count + 1, axis=1)
        variants[rows, np.arange(count), columns] = self.standardise_.origin[columns]
        variants.flags.writeable = False
        scores = self._score(variants.reshape(-1, values.shape[1])).reshape(len(values), -1)
        decreases = np.zeros(values.shape)
        decreases[rows, columns] = np.maximum(scores[:, -1:] - scores[:, :-1], 0)
        return np.copysign(decreases, z_scores)

    @property
    def _min_gap(self) -> float:
        """Evenly spaced rows score alike, but for a small step at the edges."""
        return 0.25

    def compute_stream_limit(self, bulk: Bulk) -> float:
        """The limit in a stream, which has only the percentiles of its scores."""
        margin = min(max(_MARGIN / self.n_varying_**0.5, _MIN_MARGIN), _MAX_MARGIN)
        return max(bulk.fence(*_FENCE_SPREADS), bulk.high + margin)


def _draw_cuts(columns: Ints, trees: int, height: int, seed: int) -> Cuts:
    """The nodes of a level share their column. Each row's path is as random as if they did not."""
    rng, shape = np.random.default_rng(seed), (trees, height)
    cut_columns = rng.choice(columns, shape)
    is_same = cut_columns[:, :, None] == cut_columns[:, None, :]
    # The first cut of a column is the centre of the tree's workspace; later ones halve its parts.
    centres = np.take_along_axis(rng.uniform(-_RANGE, _RANGE, shape), is_same.argmax(2), 1)
    half_widths = 2 * (_RANGE + np.abs(centres))
    gains = np.exp2(np.tril(is_same).sum(axis=2)) / (2 * half_widths)
    return cut_columns, gains, gains * (half_widths - centres)


def _summarize_masses(rows: Rows, model: HalfSpaceTrees) -> CompactCounts:
    return CompactCounts.from_counts(model.compute_masses(rows.drop_incomplete().values))


@kernel()
def _load_tile(rows: Floats, origin: Floats, scale: Floats, tile: Floats, excess: Floats) -> None:
    """Standardise the rows into the tile's columns, and sum their squares beyond the range."""
    excess[:] = 0.0
    for column in range(rows.shape[1]):
        tile_column, centre, factor = tile[column], origin[column], 1 / scale[column]
        for row in range(len(rows)):
            tile_column[row] = (rows[row, column] - centre) * factor
        for row in range(len(rows)):
            excess[row] += max(abs(tile_column[row]) - _RANGE, 0.0) ** 2
            tile_column[row] = min(max(tile_column[row], -_MAX_Z_SCORE), _MAX_Z_SCORE)


@kernel(inline="always")
def _find_leaves(
    tile: Floats, count: int, columns: Ints, gains: Floats, shifts: Floats, leaves: np.ndarray
) -> None:
    for row in range(count):
        leaves[row] = 0
    for level in range(len(columns)):
        column, gain, shift = np.uint64(columns[level]), gains[level], shifts[level]
        for row in range(count):
            leaves[row] = 2 * leaves[row] + (np.int32(tile[column, row] * gain + shift) & 1)


@kernel()
def _count_rows(
    values: Floats, origin: Floats, scale: Floats, columns: Ints, gains: Floats, shifts: Floats
) -> Ints:
    masses = np.zeros((len(columns), 1 << columns.shape[1]), np.int64)
    tile, excess = np.empty((values.shape[1], TILE_ROWS)), np.empty(TILE_ROWS)
    leaves = np.empty(TILE_ROWS, np.uint32)
    for start in range(0, len(values), TILE_ROWS):
        rows = values[start : start + TILE_ROWS]
        _load_tile(rows, origin, scale, tile, excess)
        for tree in range(len(columns)):
            _find_leaves(tile, len(rows), columns[tree], gains[tree], shifts[tree], leaves)
            for row in range(len(rows)):
                masses[tree, leaves[row]] += 1
    return masses


@kernel()
def _score_rows(
    values: Floats,
    origin: Floats,
    scale: Floats,
    columns: Ints,
    gains: Floats,
    shifts: Floats,
    densities: Floats,
) -> Floats:
    scores, trees = np.zeros(len(values)), len(columns)
    tile, excess = np.empty((values.shape[1], TILE_ROWS)), np.empty(TILE_ROWS)
    leaves, products = np.empty(TILE_ROWS, np.uint32), np.ones(TILE_ROWS)
    for start in range(0, len(values), TILE_ROWS):
        rows, sums = values[start : start + TILE_ROWS], scores[start : start + TILE_ROWS]
        _load_tile(rows, origin, scale, tile, excess)
        for tree in range(trees):
            _find_leaves(tile, len(rows), columns[tree], gains[tree], shifts[tree], leaves)
            for row in range(len(rows)):
                products[row] *= densities[tree, leaves[row]]
            # Logarithms are slow, and a product of this many densities cannot underflow.
            if (tree + 1) % _TREES_PER_LOGARITHM == 0 or tree + 1 == trees:
                for row in range(len(rows)):
                    sums[row] -= np.log(products[row]) / trees
                    products[row] = 1.0
        for row in range(len(rows)):
            if excess[row]:
                sums[row] += np.log1p(excess[row])
    return scores


@kernel()
def _compute_densities(masses: Floats) -> Floats:
    """Each leaf's fraction of the rows. A small node's mass is divided evenly among its leaves."""
    trees, leaves = masses.shape
    densities, nodes = np.empty((trees, leaves)), np.empty(2 * leaves)
    node_densities = np.empty(2 * leaves)
    for tree in range(trees):
        for leaf in range(leaves):
            nodes[leaves + leaf] = masses[tree, leaf]
        for node in range(leaves - 1, 0, -1):
            nodes[node] = nodes[2 * node] + nodes[2 * node + 1]
        min_mass = min(_MIN_NODE_FRACTION * nodes[1], _MIN_NODE_MASS)
        unit = 1 / (nodes[1] + _PSEUDOCOUNT)
        node_densities[1] = 1.0
        for node in range(1, leaves):
            for child in (2 * node, 2 * node + 1):
                density = (nodes[child] + _PSEUDOCOUNT) * unit
                is_terminal = nodes[node] < min_mass
                node_densities[child] = node_densities[node] / 2 if is_terminal else density
        for leaf in range(leaves):
            densities[tree, leaf] = node_densities[leaves + leaf]
    return densities
