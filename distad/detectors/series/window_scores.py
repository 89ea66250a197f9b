"""Scores of points from the distances of the windows that cover them."""

import numpy as np
from scipy import ndimage

from distad.arrays import Bools, Floats, Ints
from distad.detectors.series.cycles import compute_moving_means
from distad.detectors.series.series import Series
from distad.detectors.series.tails import estimate_tail_limit, mask_typical
from distad.detectors.series.window_distances import (
    CELL_COUNT,
    WindowDistances,
    list_layouts,
    whiten_features,
)
from distad.kernels.compiler import kernel
from distad.summaries.range_precision import find_runs

_SMOOTHING_WINDOWS = (9, 33, 129)
# A curve's typical deviation counts as at least this fraction of its whole deviation.
_MIN_DEVIATION = 0.05
# Overlapping windows are alike, so their tail is estimated from few independent distances.
_LIMIT_MARGIN = 2.0
# No window is flagged within this distance, in deviations of its view.
_MIN_LIMIT = 0.5
_MIN_FITTED_FRACTION = 0.85
# A flagged run reaches this fraction of the highest novelty, and its flags this of its own peak.
_MIN_PEAK_FRACTION, _CORE_FRACTION = 0.6, 0.85


def compute_novelty(sizes: list[WindowDistances], point_count: int) -> Floats:
    """For each point: the root mean square over sizes of its standardised distance, averaged over
    the views and smoothed."""
    if not sizes:
        return np.zeros(point_count)
    squares = np.zeros((len(sizes[0].distances), point_count))
    for windows in sizes:
        _add_squared_scores(squares, windows.distances, windows.starts, windows.size // CELL_COUNT)
    return smooth_scores(np.sqrt(squares / len(sizes)).mean(axis=0), _SMOOTHING_WINDOWS)


def compute_joint_novelty(standardised: Floats) -> Floats:
    """`compute_novelty` for the window means of all columns, given as (columns, rows)."""
    column_count, row_count = standardised.shape
    sums = np.zeros((column_count, row_count + 1))
    np.cumsum(standardised, axis=1, out=sums[:, 1:])
    sizes = []
    for layout in list_layouts(row_count):
        starts, size = layout.windows * layout.cell_length, CELL_COUNT * layout.cell_length
        means = (sums[:, starts + size] - sums[:, starts]) / size
        sizes.append(layout.search_views([whiten_features(means)]))
    return compute_novelty(sizes, row_count)


def smooth_scores(scores: Floats, windows: tuple[int, ...]) -> Floats:
    """The mean of the non-negative `scores` and their moving means."""
    total = scores + sum(compute_moving_means(scores, window) for window in windows)
    return total.clip(0) / (1 + len(windows))


def score_shapes(
    sizes: list[WindowDistances], novelty: Floats, series: Series, is_explained: Bools, alpha: float
) -> Floats:
    """From 1 to 2 at the most novel points of a run of distant windows, and 0 elsewhere.

    A run is skipped if it covers a point that `is_explained`, or that a smaller size has flagged.
    So is one that covers a gap in time, unless most windows do, and one whose `novelty` is far
    below the highest of the series.
    """
    scores, intervals = np.zeros(len(series)), np.diff(series.times)
    usual = np.partition(intervals, len(intervals) // 2)[len(intervals) // 2]
    gaps = np.flatnonzero(np.abs(intervals - usual) > usual / 2)
    explained = np.flatnonzero(is_explained)
    for windows in sizes:
        starts, size, ratios = (
            windows.starts,
            windows.size,
            _compute_ratios(windows, explained, alpha),
        )
        if ratios.max() <= 1:
            continue
        has_gap = gaps.searchsorted(starts) < gaps.searchsorted(starts + size - 1)
        is_distant = (ratios > 1) & ~(has_gap & (has_gap.mean() < 0.5))
        is_affected = ndimage.maximum_filter1d(is_explained, 2 * sizes[-1].size + 1)
        min_peak = _MIN_PEAK_FRACTION * novelty[~is_affected].max(initial=0)
        for first, stop in zip(*find_runs(is_distant), strict=True):
            covered = slice(max(starts[first] - 2, 0), starts[stop - 1] + size + 2)
            peak = novelty[covered].max()
            if peak >= min_peak and not (is_explained[covered].any() or scores[covered].any()):
                is_core = novelty[covered] >= _CORE_FRACTION * peak
                scores[covered] = is_core * (2 - 1 / ratios[first:stop].max())
    return scores


def _compute_ratios(windows: WindowDistances, explained: Ints, alpha: float) -> Floats:
    """For each window, the highest ratio of a view's distance to that view's limit.

    The limits are fitted without the windows that cover an `explained` index, if those are few.
    """
    starts, ratios = windows.starts, np.zeros(len(windows.starts))
    is_fitted = explained.searchsorted(starts) == explained.searchsorted(starts + windows.size)
    is_fitted |= is_fitted.mean() < _MIN_FITTED_FRACTION
    for view in windows.distances:
        if view.max() > _MIN_LIMIT:
            # In a short series, the windows of one anomaly could fill the whole tail.
            others = view[is_fitted & (np.abs(starts - starts[view.argmax()]) >= windows.size)]
            limit = max(_LIMIT_MARGIN * estimate_tail_limit(others, alpha), _MIN_LIMIT)
            np.maximum(ratios, view / limit, out=ratios)
    ratios[[0, -1]] = 0  # The differences at the ends of a series are copies.
    return ratios


@kernel()
def _add_squared_scores(squares: Floats, distances: Floats, starts: Ints, cell_length: int) -> None:
    """Add, for each view, the square of each point's standardised mean distance if positive."""
    point_count = squares.shape[1]
    cell_count = point_count // cell_length
    for view in range(len(distances)):
        curve, counts = np.zeros(cell_count), np.zeros(cell_count)
        for window in range(len(starts)):
            first = starts[window] // cell_length
            for cell in range(first, first + CELL_COUNT):
                curve[cell] += distances[view, window]
                counts[cell] += 1
        curve /= counts
        typical = curve[mask_typical(curve)]
        curve = (curve - typical.mean()) / (typical.std() + _MIN_DEVIATION * curve.std() + 1e-4)
        for cell in range(cell_count):
            stop = point_count if cell == cell_count - 1 else (cell + 1) * cell_length
            for index in range(cell * cell_length, stop):
                squares[view, index] += max(curve[cell], 0.0) ** 2
