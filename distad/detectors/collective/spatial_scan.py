"""Regions with more cases than their baseline explains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from distad.arrays import Floats, Ints, locate
from distad.detectors.collective.base import CollectiveTraits, find_column
from distad.detectors.collective.cells import CellCounts, Grid, count_cells
from distad.detectors.collective.patterns import PatternDetector, Patterns
from distad.detectors.collective.scan_windows import ScanWindows
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Between, Boolean, Count, Rate, Seed
from distad.detectors.seeding import draw_seed
from distad.errors import TooFewRows, require
from distad.io.columns import Column, abridge, list_default_features, make_array_names, match_key
from distad.io.rows import Rows
from distad.sites import Sites
from distad.sites.dataset import Dataset
from distad.summaries.scores import Scored

MAX_REPLICATES = 99_999
_EARTH_RADIUS_KM = 6371.0088
_LONGITUDE, _LATITUDE = "lon long lng longitude", "lat latitude"
_ROLES = (
    f"x easting {_LONGITUDE}",
    f"y northing {_LATITUDE}",
    "count counts cases observed events",
    "baseline population pop expected exposure",
)


@dataclass(frozen=True)
class Regions(Patterns):
    """`cells` are the ascending keys of the cells in any region, and `labels` their regions."""

    grid: Grid
    cells: Ints
    labels: Ints

    def take_top(self, count: int) -> Self:
        kept = self.labels < count
        return replace(super().take_top(count), cells=self.cells[kept], labels=self.labels[kept])

    def count_at_rate(self, rate: float) -> int:
        """Regions vary in size, so `rate` is applied to the number of rows that they cover."""
        return 1 + int(
            self.fields["rows"].cumsum().searchsorted(rate * self.summary["placed_rows"])
        )

    def _assign_regions(self, rows: Rows) -> Ints:
        """The region index of each complete row, or `len(self)` if it is in no region."""
        values = rows.drop_incomplete().values
        regions = np.full(len(values), len(self))
        matched, cell_indices = locate(self.grid.compute_keys(values), self.cells)
        regions[matched] = self.labels[cell_indices]
        return regions

    def score_rows(self, data: Rows) -> Scored:
        scores = np.full(len(data), np.nan)
        is_complete = ~(data.mask_incomplete() | data.mask_infinite())
        scores[is_complete] = np.append(self.scores, 0)[self._assign_regions(data)]
        return Scored(data.ids, scores)

    def count_rows(self, data: Rows) -> Ints:
        return np.bincount(self._assign_regions(data), minlength=len(self) + 1)[:-1]

    def score_overlap(self, other: Self, data: Rows) -> Floats:
        best = np.zeros(len(self) + 1)
        np.maximum.at(
            best, self._assign_regions(data), other.score_rows(data.drop_incomplete()).scores
        )
        return best[:-1]

    def format_reasons(self) -> list[str]:
        counts = zip(self.fields["observed"], self.fields["expected"], strict=True)
        return [
            f"{cases:,} counted where {expected:,.1f} were expected" for cases, expected in counts
        ]

    def get_columns(self) -> dict[str, Any]:
        return dict(self.fields)


@with_parameters
class SpatialScan(PatternDetector):
    """Kulldorff's Poisson scan over circles that hold at most `max_share` of the baseline.

    Sites sum their rows on a grid of `cells` by `cells`. With `geographic`, the coordinates are
    degrees of longitude and latitude. By default that is inferred from the column names.

    Parameters
    ----------
    alpha : float, default=0.01
        The significance level for flagging any region.
    cells : int, default=64
        The number of grid cells along each axis.
    max_share : float, default=0.5
        The maximum fraction of the baseline in one circle.
    replicates : int, default=999
        The number of Monte Carlo replicates for the p-value.
    geographic : bool, optional
        Whether the coordinates are longitude and latitude.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    References
    ----------
    Kulldorff, "A spatial scan statistic", 1997.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> x, y = np.indices((12, 12)).reshape(2, -1)
    >>> table = pd.DataFrame({"x": x, "y": y, "cases": 20 + 9 * (np.hypot(x - 6, y - 6) < 1.5)})
    >>> distad.detect(table, SpatialScan()).anomalies["rows"].tolist()
    [9]
    """

    traits: ClassVar[CollectiveTraits] = CollectiveTraits(
        name="spatial-scan",
        unit="region",
        finds="regions with too many cases for their baseline",
        assumes="independent cases",
        rounds="2 or more",
        sends="the extremes of the coordinates, and sums by cell",
        reveals_values=True,
    )

    alpha: Annotated[float, Between(0.99 / (MAX_REPLICATES + 1), 0.5)] = 0.01
    cells: Annotated[int, Count(2, 512)] = 64
    max_share: Rate = 0.5
    replicates: Annotated[int, Count(1, MAX_REPLICATES)] = 999
    geographic: Boolean | None = None
    random_state: Seed = 0

    @staticmethod
    def join_partitions(*parts: Rows) -> Rows:
        return Rows.join(parts)

    def choose_columns(self, candidates: Sequence[Column], is_named: bool) -> tuple[str, ...]:
        names = tuple(column.name for column in candidates)
        matches = [find_column(candidates, aliases) for aliases in _ROLES]
        matched = tuple(name for name in matches if name)
        hint = "name them in the order x, y, count and any baseline with --columns"
        if is_named or names == make_array_names(len(names)):
            require(len(names) in (3, 4), f"spatial-scan reads three or four columns; {hint}")
            if len(matched) == len(names) and all(matches[:3]):
                return matched
            is_swapped = match_key(names[0]) in _LATITUDE.split()
            return (names[1], names[0], *names[2:]) if is_swapped else names
        require(all(matches[:3]), f"spatial-scan needs coordinates and counts; {hint}")
        # An unrecognised baseline column would cause every populous area to be flagged.
        others = [name for name in list_default_features(candidates) if name not in matched]
        require(
            matches[3] or not others,
            f"spatial-scan cannot tell whether a baseline is among {abridge(others)}; {hint}",
        )
        return matched

    def bind_columns(self, names: tuple[str, ...]) -> Self:
        if self.geographic is not None:
            return self
        x, y = map(match_key, names[:2])
        return replace(self, geographic=x in _LONGITUDE.split() and y in _LATITUDE.split())

    def load_partitions(self, dataset: Dataset) -> Sites:
        return dataset.rows

    async def find_events(self, data: Sites, top: int | None = None) -> Regions:
        grid, cells = await count_cells(data, self.cells, bool(self.geographic))
        if not cells.baselines.any():
            raise TooFewRows("the baseline is zero everywhere")
        if len(invalid := cells.keys[(cells.baselines == 0) & (cells.cases > 0)]):
            x, y = grid.compute_centres(invalid)[0]
            raise TooFewRows(
                f"the baseline is zero in a cell that has cases, near {x:.6g}, {y:.6g}"
            )
        total, fractions = int(cells.cases.sum()), cells.baselines / cells.baselines.sum()
        grid_indices = grid.compute_indices(cells.keys)
        points = (
            _project_to_sphere(grid.compute_centres(cells.keys))
            if self.geographic
            else grid_indices.astype(float)
        )
        windows = ScanWindows.from_points(points, grid_indices, fractions, self.max_share)
        centres, scores, labels = windows.select_disjoint(cells.cases)
        # With fewer replicates, no p-value could reach `alpha`.
        replicates = max(self.replicates, math.ceil(1 / self.alpha) - 1)
        null_maxima = np.sort(
            windows.simulate_max_ratios(fractions, total, replicates, draw_seed(self.random_state))
        )
        null_maxima += 1e-8 * (1 + null_maxima)
        limit = float(null_maxima[-max(1, int(round(self.alpha * (replicates + 1), 6)))])
        fields, ids = self._describe_regions(grid, cells, points, centres, labels)
        fields["p_value"] = (1 + replicates - null_maxima.searchsorted(scores)) / (1 + replicates)
        summary = {
            "placed_rows": int(cells.rows.sum()),
            "cells": len(points),
            "cell_width": grid.width,
        }
        summary["incomplete_rows"] = data.n_rows - summary["placed_rows"]
        inside = labels >= 0
        return Regions(
            scores, limit, summary, ids, fields, grid, cells.keys[inside], labels[inside]
        )

    def _describe_regions(
        self, grid: Grid, cells: CellCounts, points: Floats, centres: Ints, labels: Ints
    ) -> tuple[dict[str, np.ndarray], Ints]:
        """Each region's fields, and the id of the first row in its centre cell."""
        inside, radii = labels >= 0, np.zeros(len(centres))
        labels = labels[inside]
        np.maximum.at(
            radii, labels, np.linalg.norm(points[inside] - points[centres[labels]], axis=1)
        )
        x, y = grid.compute_centres(cells.keys[centres]).T
        if self.geographic:
            half_cell = np.radians(grid.width / 2)
            angles = 2 * np.arcsin(np.minimum(1, radii / 2)) + half_cell
            location = {"lon": x, "lat": y, "radius_km": _EARTH_RADIUS_KM * angles}
        else:
            location = {"x": x, "y": y, "radius": grid.width * (radii + 0.5)}
        rows, cases, baselines = (
            np.bincount(labels, amounts[inside])
            for amounts in (cells.rows, cells.cases, cells.baselines)
        )
        counts = {"rows": rows.astype(np.int64), "observed": cases.astype(np.int64)}
        expected = baselines * (cells.cases.sum() / cells.baselines.sum())
        return location | counts | {"expected": expected}, cells.first_ids[centres]


def _project_to_sphere(degrees: Floats) -> Floats:
    lon, lat = np.radians(degrees).T
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
