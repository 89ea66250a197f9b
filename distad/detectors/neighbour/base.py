"""What detectors that score a row by its neighbours have in common."""

import copy
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from distad.arrays import Floats
from distad.backends.threads import ThreadRunner
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.imputation import Imputer
from distad.detectors.model import (
    MAX_INCOMPLETE_LEFT_OUT,
    ScoreQuery,
    Scorer,
    compute_observed_means,
    with_infinite_rows,
    with_parameters,
)
from distad.detectors.neighbour.portable import Portable
from distad.detectors.neighbour.row_backed import RowBackedDetector
from distad.detectors.reasons import Reasons, encode_contributions
from distad.detectors.thresholds import CALIBRATION_ROWS
from distad.errors import TooFewRows
from distad.io.rows import Rows
from distad.neighbours.lookup import compare_with_farthest
from distad.neighbours.metric import Metric
from distad.neighbours.reference import Reference
from distad.neighbours.search import Found, Search
from distad.serialization.schemas import with_schema
from distad.sites import Sites, run
from distad.sites.driver import Session
from distad.sites.placement import Placement
from distad.sites.sources import is_by_site
from distad.summaries.moments import Moments
from distad.summaries.scores import Scored
from distad.summaries.standardiser import Standardiser

MAX_NEIGHBOURS = 10_000
# Standardised values beyond this would overflow a squared distance.
_FARTHEST = 1e150
# Across a gap, the distance grows by this fraction, and the density falls by this factor.
_MIN_GAP, _MIN_DENSITY_RATIO = 0.25, 5.0


@dataclass
class _Known:
    """Results for the fitted rows, each worked out when it is first needed."""

    neighbours: Sites | None = None
    notes: Sites | None = None
    scores: Sites | None = None


@with_schema(fields="metric p standardise n_neighbors_ standardise_")
@with_parameters
class NeighbourDetector(CalibratedDetector, RowBackedDetector):
    """The model is the fitted rows themselves, which stay at their sites.

    One neighbour at distance zero is ignored, so a fitted row gets its leave-one-out score.
    Write `_count_neighbours` and `_score_points`.
    """

    scores_every_row = False
    _max_calibration_rows = CALIBRATION_ROWS
    # A pruned search needs each fitted row to equal its indexed point. It therefore indexes
    # conditional medians, and an imputer's random draws set only the scale and the default limit.
    _prunes_search: ClassVar[bool] = True

    metric: str = "euclidean"
    p: float = 2.0
    standardise: bool = True

    @abstractmethod
    def _count_neighbours(self, n_rows: int) -> int:
        """The other rows that a score depends on."""

    @abstractmethod
    async def _score_points(self, points: Sites, need: ScoreQuery | None) -> Sites:
        """Partitions of `Scored`. There is a `need` only where `points` are the fitted ones."""

    async def _take_notes(self) -> Sites | None:
        """Partitions of `Rows` with what scoring must know about each fitted point."""
        return None

    def check_parameters(self) -> None:
        super().check_parameters()
        Metric.named(self.metric, self.p)

    def min_rows(self, width: int) -> int:
        return max(10, self._count_neighbours(10) + 1)

    @property
    def _max_left_out(self) -> float:
        return 0.0

    async def _impute_rows(self, rows: Sites) -> tuple[Sites, Floats | None]:
        """Means suffice for a few incomplete rows, and restore a file that has no imputer."""
        if self._allows_imputer and self.n_incomplete_ > MAX_INCOMPLETE_LEFT_OUT * rows.n_rows:
            return await super()._impute_rows(rows)
        means = await compute_observed_means(rows)
        return rows.map(Rows.filled, means), means

    async def fit_partitions(
        self, rows: Sites, *, alone: bool = False, allow_imputer: bool = True
    ) -> Self:
        self._allows_imputer = allow_imputer
        return await super().fit_partitions(rows, alone=alone)

    async def _refit_rows(self, rows: Sites) -> None:
        await self.fit_partitions(rows, allow_imputer=self.imputer_ is not None)

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.n_neighbors_ = self._count_neighbours(moments.count)
        if moments.count <= self.n_neighbors_:
            raise TooFewRows(
                f"{self.traits.name} needs {self.n_neighbors_ + 1:,} usable rows with these "
                f"parameters, and has {moments.count:,} sample(s)"
            )
        metric, units = (
            Metric.named(self.metric, self.p),
            moments.build_standardiser().round_digits(),
        )
        is_scaled = self.standardise and self.metric != "hamming"
        self.standardise_ = units if is_scaled else None
        if is_scaled:
            units = Standardiser.identity(len(units.scale))
        reference = Reference(rows.view(_as_points, self.centre_, self.standardise_), metric, units)
        self._imputed = None if self.imputer_ is None else (rows, reference)
        if self._imputed and self._prunes_search:
            assert self._fitted_rows is not None
            reference = Reference(self._points(self._fitted_rows), metric, units)
        self._attach(reference, notes=None)

    def _attach(self, reference: Reference, notes: Sites | None) -> None:
        self._reference, self._known = reference, _Known(notes=notes)

    @property
    def _search(self) -> Search:
        return Search(self.n_neighbors_ + 1, identify=True)

    def _points(self, rows: Sites) -> Sites:
        return rows.map(_as_points, self.imputer_ or self.centre_, self.standardise_)

    async def _find_neighbours(self, points: Sites) -> Sites:
        if points is not self._reference.points:
            return await self._reference.find_nearest(points, self._search)
        if self._known.neighbours is None:
            self._known.neighbours = await self._reference.find_nearest(points, self._search)
        return self._known.neighbours

    async def _notes(self) -> Any:
        if self._known.notes is None:
            self._known.notes = await self._take_notes()
        return self._known.notes

    async def scores(self, rows: Sites, need: ScoreQuery | None = None) -> Sites:
        if rows is self._fitted_rows and (self.imputer_ is None or self._prunes_search):
            scored = await self._score_points(
                self._reference.points, None if self._known.neighbours else need
            )
        else:
            scored = await self._score_points(self._points(rows), None)
        if rows is self._fitted_rows and not self.n_infinite_:
            return scored
        return rows.zip(scored).map(with_infinite_rows)

    async def reasons(self, rows: Sites) -> Reasons:
        """The columns in which a row differs most from the farthest of its neighbours."""
        points = self._points(rows)
        found = await self._reference.find_nearest(points, replace(self._search, identify=True))
        describe = _encode_gap_signs if self.metric == "hamming" else _encode_squared_gaps
        gaps = await compare_with_farthest(points, found, self._reference.indexes, describe)
        return Reasons.join(await rows.zip(gaps).collect(Reasons.from_codes))

    @property
    def _min_gap(self) -> float:
        """Nearby rows share neighbours, so distances change in steps, most in few dimensions."""
        return max(_MIN_GAP, _MIN_DENSITY_RATIO ** (1 / self.n_varying_) - 1)

    async def _score_sample(self, rows: Sites, sample_size: int) -> tuple[Sites, Sites]:
        """The remoteness of a sample of the fitted rows, which takes one search."""
        assert self._fitted_rows is not None
        rows, reference = self._imputed or (self._fitted_rows, self._reference)
        sample = rows.sample_in_place(sample_size)
        found = await reference.find_nearest(self._points(sample), self._search)
        return found.view(score_distances, self._search), sample

    async def make_portable(self) -> Scorer:
        reference, notes = self._reference, await self._notes()
        points = Rows.join(await reference.points.collect())
        values = None if notes is None else Rows.join(await notes.collect()).values
        return Portable(self.strip_fit_state(), points, values, reference.metric, reference.units)

    def _fit_rows(self, X: Any, strategy: str | None, placement: Placement, flag: bool) -> Sites:
        self._table = _copy_input(X)  # The model must not change when the user's table does.
        return super()._fit_rows(self._table, strategy, placement, flag)

    def _get_scoring_session(self) -> Session:
        return self._reference.points.session

    def _prepare_rows(self, X: Any) -> Sites:
        if self._fitted_rows and _are_equal(X, getattr(self, "_table", None)):
            return self._fitted_rows
        return super()._prepare_rows(X)

    def _score_lazily(self, frame: Any) -> Any:
        dataset = self._open_for_scoring(frame)
        parts = run(self.scores(self.load_own_rows(dataset))).view(_score_column).delay()
        return dataset.index.align_lazily(parts, {"score": float})["score"]

    @property
    def is_tied_to_cluster(self) -> bool:
        """Whether its rows are on Dask workers, so that it cannot be pickled."""
        reference = getattr(self, "_reference", None)
        return reference is not None and not isinstance(
            reference.points.session.runner, ThreadRunner
        )


def score_distances(found: Found, search: Search) -> Scored:
    return Scored(found.ids, search.reduce_distances(found.nearest))


def _score_column(scored: Scored) -> pd.DataFrame:
    return pd.DataFrame({"score": scored.scores})


def _as_points(rows: Rows, fill: Imputer | Floats, standardise: Standardiser | None) -> Rows:
    rows = rows.fill_with(fill.fill_medians) if isinstance(fill, Imputer) else rows.filled(fill)
    if standardise is None:
        return rows
    return replace(rows, values=standardise.to_row_major(rows.values, _FARTHEST))


def _encode_squared_gaps(gaps: Floats) -> np.ndarray:
    return encode_contributions(gaps * np.abs(gaps))


def _encode_gap_signs(gaps: Floats) -> np.ndarray:
    return encode_contributions(np.sign(gaps))


def _copy_input(data: Any) -> Any:
    if is_by_site(data):
        return {name: _copy_input(source) for name, source in data.items()}
    return copy.deepcopy(data) if isinstance(data, np.ndarray | pd.DataFrame | pd.Series) else data


def _are_equal(table: Any, other: Any) -> bool:
    if isinstance(table, pd.DataFrame):
        return table.equals(other)
    return type(table) is type(other) is np.ndarray and np.array_equal(table, other)
