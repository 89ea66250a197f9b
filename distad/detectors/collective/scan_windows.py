"""Circular windows of cells, and Kulldorff's log likelihood ratio in each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.kernels.compiler import kernel
from distad.kernels.parallel import map_parallel, split_range

# Windows of up to `_MIN_NEIGHBOURS` cells are centred on every cell, windows four times as large on
# every fourth cell, and so on. Within `_MAX_PAIRS` cell pairs, every window is tested.
_MIN_NEIGHBOURS, _MAX_PAIRS = 64, 512**2
_REPLICATE_BATCH_SIZE = 128


@dataclass(frozen=True)
class ScanWindows:
    """`members[starts[i]:starts[i + 1]]` are the cells around cell i, nearest first.

    A window ends at each member where `is_boundary` is true. `fractions` has the cumulative
    fraction of the baseline up to each member.
    """

    members: Ints
    starts: Ints
    fractions: Floats
    is_boundary: Bools

    @classmethod
    def from_points(
        cls, points: Floats, coords: Ints, fractions: Floats, max_fraction: float
    ) -> Self:
        """`coords` has shape (cells, 2), and `fractions` each cell's part of the baseline."""
        from scipy.spatial import KDTree

        count, tree = len(points), KDTree(points)
        sizes = np.full(count, max(_MIN_NEIGHBOURS, _MAX_PAIRS // count))
        z_order, stride = np.argsort(_compute_z_order(coords)), 4
        while stride * _MIN_NEIGHBOURS < 4 * count:
            sizes[z_order[::stride]] = sizes[z_order[::stride]].clip(stride * _MIN_NEIGHBOURS)
            stride *= 4
        windows: list[tuple[Ints, Floats, Bools]] = [None] * count  # type: ignore[list-item]
        for size in np.unique(sizes := sizes.clip(max=count)):
            centres = np.flatnonzero(sizes == size)
            # The distance beyond the last cell is infinite, which makes that cell a boundary.
            distances, members = tree.query(points[centres], size + 1)
            inside = fractions[members[:, :-1]].cumsum(axis=1)
            is_boundary = distances[:, 1:] > distances[:, :-1] * (1 + 1e-9)
            for row, stop in enumerate(np.sum(inside <= max_fraction * (1 + 1e-9), axis=1)):
                windows[centres[row]] = (
                    members[row, :stop],
                    inside[row, :stop],
                    is_boundary[row, :stop],
                )
        members, inside, is_boundary = map(np.concatenate, zip(*windows, strict=True))
        starts = np.cumsum([0, *(len(row[0]) for row in windows)])
        return cls(members, starts, inside, is_boundary & (inside > 0))

    def select_disjoint(self, cases: Floats) -> tuple[Ints, Floats, Ints]:
        """Greedily select non-overlapping windows by descending log likelihood ratio.

        Returns each one's centre and ratio, and each cell's window index or -1.
        """
        ratios = _compute_ratios(self.members, self.starts, self.fractions, self.is_boundary, cases)
        ends = np.flatnonzero(ratios > 1e-6)
        # The cast to float32 keeps rounding errors from ordering identical windows.
        ends = ends[np.argsort(-ratios[ends].astype(np.float32), kind="stable")]
        centres = self.starts.searchsorted(ends, "right") - 1
        is_selected, labels = _select_disjoint(self.members, self.starts[centres], ends, len(cases))
        return centres[is_selected], ratios[ends[is_selected]], labels

    def simulate_max_ratios(
        self, fractions: Floats, total: int, replicates: int, seed: int
    ) -> Floats:
        """The maximum ratio in each of `replicates` multinomial samples of `total` cases."""
        # Rounding to float32 makes the samples independent of the summation order.
        weights = fractions.astype(np.float32).astype(float)

        def simulate_batch(span: slice) -> Floats:
            rng = np.random.default_rng([seed, span.start])
            cases = rng.multinomial(total, weights / weights.sum(), span.stop - span.start)
            by_cell = np.ascontiguousarray(cases.T, float)
            return _compute_max_ratios(
                self.members, self.starts, self.fractions, self.is_boundary, by_cell, total
            )

        return np.concatenate(
            map_parallel(simulate_batch, split_range(replicates, _REPLICATE_BATCH_SIZE))
        )


def _compute_z_order(coords: Ints) -> Ints:
    bits = np.arange(31)
    return (((coords[:, :, None] >> bits) & 1) << (2 * bits + np.arange(2)[:, None])).sum((1, 2))


@kernel()
def _compute_ratio(cases: float, expected: float, total: float) -> float:
    if cases <= expected:
        return 0.0
    excess, rest = cases - expected, total - cases
    outside = rest * np.log1p(-excess / (total - expected)) if rest else 0.0
    return cases * np.log1p(excess / expected) + outside


@kernel()
def _compute_ratios(
    members: Ints, starts: Ints, fractions: Floats, is_boundary: Bools, cases: Floats
) -> Floats:
    ratios, total = np.zeros(len(members)), cases.sum()
    for centre in range(len(starts) - 1):
        inside = 0.0
        for end in range(starts[centre], starts[centre + 1]):
            inside += cases[members[end]]
            if is_boundary[end]:
                ratios[end] = _compute_ratio(inside, fractions[end] * total, total)
    return ratios


@kernel()
def _select_disjoint(
    members: Ints, starts: Ints, ends: Ints, cell_count: int
) -> tuple[Bools, Ints]:
    is_selected, labels, count = np.zeros(len(ends), np.bool_), np.full(cell_count, -1), 0
    for window in range(len(ends)):
        inside = members[starts[window] : ends[window] + 1]
        for cell in inside:
            if labels[cell] >= 0:
                break
        else:
            for cell in inside:
                labels[cell] = count
            is_selected[window] = True
            count += 1
    return is_selected, labels


@kernel()
def _compute_max_ratios(
    members: Ints, starts: Ints, fractions: Floats, is_boundary: Bools, cases: Floats, total: int
) -> Floats:
    """`cases` has shape (cells, replicates), so that the inner loops vectorise."""
    best, inside = np.zeros(cases.shape[1]), np.zeros(cases.shape[1])
    for centre in range(len(starts) - 1):
        inside[:] = 0
        for end in range(starts[centre], starts[centre + 1]):
            added, expected = cases[members[end]], fractions[end] * total
            # The ratio is at most excess^2 * bound, which avoids nearly all the logarithms.
            bound, improved_count = 0.5 / expected + 1 / (total - expected), 0
            for replicate in range(len(best)):
                inside[replicate] += added[replicate]
                excess = inside[replicate] - expected
                improved_count += excess * abs(excess) * bound > best[replicate]
            if improved_count and is_boundary[end]:
                for replicate in range(len(best)):
                    excess = inside[replicate] - expected
                    if excess * abs(excess) * bound > best[replicate]:
                        ratio = _compute_ratio(inside[replicate], expected, float(total))
                        best[replicate] = max(best[replicate], ratio)
    return best
