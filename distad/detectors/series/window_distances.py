"""Each window's distance to the nearest windows that it does not overlap, at several sizes.

A window is 16 cells of equal length. It has three views, which are searched separately: its
statistics, its shape, and the roughness of its cells.
"""

from dataclasses import dataclass

import numpy as np

from distad.arrays import Floats, Ints
from distad.kernels.compiler import kernel
from distad.neighbours.index import Index
from distad.neighbours.metric import Metric

CELL_COUNT = 16
_CELL_LENGTHS = (4, 8, 16)
# A series has at least this many windows that do not overlap.
_MIN_WINDOW_COUNT = 4
MIN_POINTS = _MIN_WINDOW_COUNT * CELL_COUNT
_QUERY_STRIDE = 2
_MAX_REFERENCES, _NEIGHBOUR_COUNT = 2048, 3
_EUCLIDEAN = Metric(2.0)
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# Added to the variances of the standardised statistics before they are whitened.
_RIDGE = 0.02
_STATISTIC_COUNT, _LOCATION_COUNT = 8, 3


@dataclass(frozen=True)
class WindowDistances:
    """`distances` has shape (views, windows). Each view is scaled to a total variance of 1."""

    size: int
    starts: Ints
    distances: Floats


class WindowLayout:
    """The query and reference windows of one size, by their first cell."""

    def __init__(self, point_count: int, cell_length: int) -> None:
        self.cell_length = cell_length
        count = point_count // cell_length - CELL_COUNT + 1
        self.queries = np.append(np.arange(0, count - 1, _QUERY_STRIDE), count - 1)
        self.references = np.arange(min(count, _MAX_REFERENCES))
        if count > _MAX_REFERENCES:
            # Even spacing could sample a single phase of a season.
            positions = self.references + self.references**2 * _GOLDEN_RATIO % 1
            self.references = np.unique((positions * count / _MAX_REFERENCES).astype(np.int64))
        self.windows = np.concatenate([self.queries, self.references])
        self._excluded = self.queries[:, None] + np.array([1 - CELL_COUNT, CELL_COUNT])

    def search_views(self, views: list[Floats]) -> WindowDistances:
        """Each of `views` has a row for each of `windows`."""
        distances = np.empty((len(views), len(self.queries)))
        for index, view in enumerate(views):
            queries, references = view[: len(self.queries)], view[len(self.queries) :]
            nearest, _ = Index(references, self.references, _EUCLIDEAN).find_nearest(
                queries, _NEIGHBOUR_COUNT, excluded=self._excluded, identify=False
            )
            distances[index] = nearest.sum(axis=1) / _NEIGHBOUR_COUNT
        size = CELL_COUNT * self.cell_length
        return WindowDistances(size, self.queries * self.cell_length, distances)


def list_layouts(point_count: int) -> list[WindowLayout]:
    """A layout for each size that fits. A series too short for any has cells of one point."""
    lengths = [length for length in _CELL_LENGTHS if length * MIN_POINTS <= point_count]
    return [WindowLayout(point_count, n) for n in lengths or [1] * (point_count >= MIN_POINTS)]


def standardise_values(values: Floats) -> Floats:
    """`values` in units of their central range, with a logarithmic scale far outside it."""
    ranked, tail = np.sort(values), max(1, len(values) // 200)
    width = ranked[-1 - tail] - ranked[tail] or ranked[-1] - ranked[0] or 1.0
    scaled = (values - ranked[len(values) // 2]) / width
    is_far = np.abs(scaled) > 2
    scaled[is_far] = np.copysign(2 + np.log(np.abs(scaled[is_far]) - 1), scaled[is_far])
    return scaled


def compute_window_distances(standardised: Floats) -> list[WindowDistances]:
    """The distances at each size, for the result of `standardise_values`."""
    return [
        layout.search_views(describe_windows(standardised, layout))
        for layout in list_layouts(len(standardised))
    ]


def describe_windows(standardised: Floats, layout: WindowLayout) -> list[Floats]:
    """The three views, each with a row for each of `layout.windows`."""
    cells = _summarise_cells(standardised, layout.cell_length)
    statistics, shapes, roughness = _describe_windows(cells, layout.windows)
    # The shape of a nearly flat window is mostly noise, so it is not scaled up to unit variance.
    deviations, middle = statistics[_LOCATION_COUNT], len(shapes) // 2
    floor = np.partition(deviations, middle)[middle] / 2
    shapes /= np.sqrt(deviations**2 + floor**2 + 1e-12)[:, None]
    spreads = statistics[_LOCATION_COUNT:]
    spreads[:] = np.log(spreads + 0.3 * spreads.mean(axis=1, keepdims=True) + 1e-6)
    return [whiten_features(statistics), _scale_view(shapes), _scale_view(roughness)]


def whiten_features(features: Floats, max_components: int = CELL_COUNT) -> Floats:
    """The leading principal components of (features, windows), as rows of equal variance."""
    centred = features - features.mean(axis=1, keepdims=True)
    covariance = centred @ centred.T / centred.shape[1]
    scales = np.sqrt(covariance.diagonal() + 1e-4)
    variances, axes = np.linalg.eigh(covariance / scales / scales[:, None])
    weights = axes / scales[:, None] / np.sqrt(variances + _RIDGE)
    weights = weights[:, -max_components:]
    return centred.T @ (weights / np.sqrt(weights.shape[1]))


@kernel(fastmath={"reassoc"})
def _scale_view(view: Floats) -> Floats:
    """Divide `view` by the root of its total variance, in place."""
    sums, squares = np.zeros(view.shape[1]), 0.0
    for row in range(len(view)):
        for column in range(view.shape[1]):
            sums[column] += view[row, column]
            squares += view[row, column] ** 2
    variance = squares / len(view) - ((sums / len(view)) ** 2).sum()
    view *= 1 / np.sqrt(max(variance, 0.0) + 1e-4)
    return view


@kernel(fastmath={"nnan", "nsz"})
def _summarise_cells(values: Floats, cell_length: int) -> Floats:
    """For each cell: the mean, minimum, maximum and mean square of its values; the mean and
    maximum size of their first differences, and of their second; the root of that first mean."""
    cells, last = np.empty((len(values) // cell_length, 9)), len(values) - 1
    for cell in range(len(cells)):
        total = squares = steps = max_step = bends = max_bend = 0.0
        lowest = highest = values[cell * cell_length]
        for index in range(cell * cell_length, (cell + 1) * cell_length):
            value, inner = values[index], min(max(index, 1), last - 1)
            step = abs(values[max(index, 1)] - values[max(index, 1) - 1])
            bend = abs(values[inner + 1] - 2 * values[inner] + values[inner - 1])
            total, squares = total + value, squares + value * value
            lowest, highest = min(lowest, value), max(highest, value)
            steps, max_step = steps + step, max(max_step, step)
            bends, max_bend = bends + bend, max(max_bend, bend)
        row = cells[cell]
        row[0], row[1], row[2], row[3] = total / cell_length, lowest, highest, squares / cell_length
        row[4], row[5] = steps / cell_length, max_step
        row[6], row[7] = bends / cell_length, max_bend
        row[8] = np.sqrt(row[4])
    return cells


@kernel(fastmath={"nnan", "nsz"})
def _describe_windows(cells: Floats, windows: Ints) -> tuple[Floats, Floats, Floats]:
    """The statistics, of shape (8, windows); and each window's centred means and roughness."""
    statistics = np.empty((_STATISTIC_COUNT, len(windows)))
    shapes, roughness = np.empty((len(windows), CELL_COUNT)), np.empty((len(windows), CELL_COUNT))
    for index in range(len(windows)):
        total = squares = steps = max_step = bends = max_bend = 0.0
        lowest, highest = cells[windows[index], 1], cells[windows[index], 2]
        for offset in range(CELL_COUNT):
            cell = cells[np.uint64(windows[index] + offset)]
            total, squares = total + cell[0], squares + cell[3]
            lowest, highest = min(lowest, cell[1]), max(highest, cell[2])
            steps, max_step = steps + cell[4], max(max_step, cell[5])
            bends, max_bend = bends + cell[6], max(max_bend, cell[7])
            shapes[index, offset], roughness[index, offset] = cell[0], cell[8]
        mean = total / CELL_COUNT
        for offset in range(CELL_COUNT):
            shapes[index, offset] -= mean
        column = statistics[:, index]
        column[0], column[1], column[2] = mean, lowest, highest
        column[3] = np.sqrt(max(squares / CELL_COUNT - mean * mean, 0.0))
        column[4], column[5] = steps / CELL_COUNT, max_step
        column[6], column[7] = bends / CELL_COUNT, max_bend
    return statistics, shapes, roughness
