"""Spatial outliers by the median of the neighbours (Lu, Chen and Kou, 2003)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy import special

from distad.arrays import Floats, Ints, locate
from distad.detectors.context.base import ContextDetector, get_context
from distad.detectors.context.edges import Edges
from distad.detectors.context.locations import Locations, Sums, assign_locations
from distad.detectors.interface import ScoreQuery
from distad.detectors.model import with_parameters
from distad.detectors.neighbour.base import MAX_NEIGHBOURS
from distad.detectors.neighbour.row_backed import RowBackedDetector
from distad.detectors.reasons import Reasons
from distad.detectors.statistical.hampel import Hampel
from distad.detectors.traits import CENTRALISED, DISTRIBUTED_KNN, LOCAL, Traits
from distad.errors import TooFewRows, require, require_between, require_count
from distad.io.context import EACH
from distad.io.rows import Rows
from distad.neighbours.lookup import fetch_notes
from distad.neighbours.metric import Metric
from distad.neighbours.reference import Reference
from distad.neighbours.search import Search
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.sites.driver import Session
from distad.summaries.moments import Moments
from distad.summaries.standardiser import Standardiser

_DEGREES = ("lat(itude)?", "lon(g|gitude)?|lng")


@dataclass(frozen=True, kw_only=True)
class _Traits(Traits):
    @property
    def strategies(self) -> tuple[str, ...]:
        return DISTRIBUTED_KNN, CENTRALISED, LOCAL


@dataclass(frozen=True)
class _Expected:
    """A median is one neighbour's own mean. `spreads` are half the neighbours' quartile range."""

    payload_kind: ClassVar[str] = "rows"

    values: Floats
    spreads: Floats

    def __len__(self) -> int:
        return len(self.values)


@with_schema("neighbourhood", "n_neighbors graph alpha n_places_")
@with_parameters
class Neighbourhood(ContextDetector, RowBackedDetector):
    """A value less the median of the neighbouring places' means, as `hampel` scores it.

    The `context` is the coordinates, and the neighbours are the `n_neighbors` nearest other
    places. With `graph`, an edge list, the context names each row's node, and the median is
    weighted.

    Parameters
    ----------
    context : str or list of str, optional
        The context columns, which are not features.
    n_neighbors : int, default=8
        The number of nearest other locations.
    graph : path, table or list, optional
        An edge list: a path, a table or a list of pairs.
    alpha : float, default=0.0001
        The false-positive rate that the default limit targets.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.

    Attributes
    ----------
    n_places_ : int
        The number of distinct locations.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Lu, Chen and Kou, "Algorithms for spatial outlier detection", 2003.

    Examples
    --------
    >>> line = np.column_stack([np.arange(40.0), np.sin(np.arange(40.0)) + np.arange(40.0)])
    >>> line[5, 1] = 30
    >>> int(Neighbourhood(context="x0", n_neighbors=4).fit(line).anomaly_score(line).argmax())
    5
    """

    traits = _Traits(
        name="neighbourhood",
        compares_at_times=True,
        family="contextual",
        finds="a value unlike those of the nearest places, or of a node's neighbours",
        assumes="values that change smoothly from place to place",
        rounds="about 25",
        sends="places near another site's places, and their means; with `graph`, every node's mean",
        strategy=DISTRIBUTED_KNN,
        reveals_values=True,
    )

    n_neighbors: int = 8
    graph: Any = None
    alpha: float = 1e-4

    def check_parameters(self) -> None:
        super().check_parameters()
        require_count("n_neighbors", self.n_neighbors, maximum=MAX_NEIGHBOURS)
        require_between("alpha", self.alpha, 0, 0.5)
        require(
            self.graph is None or len(self.context_columns) == 1,
            "with a graph, --context is the one column that names each row's node",
        )

    @property
    def context_columns(self) -> tuple[str, ...]:
        names = super().context_columns
        return names if self.graph is None else tuple(f"{name}:{EACH}" for name in names)

    def describe_settings(self) -> dict[str, Any]:
        graph = (
            self.graph if self.graph is None else f"{len(self._load_edges().weights) // 2:,} edges"
        )
        return super().describe_settings() | {"graph": graph}

    def _load_edges(self) -> Edges:
        if getattr(self, "_read", (None,))[0] is not self.graph:
            self._read = self.graph, Edges.read(self.graph)
        return self._read[1]

    def clone_unfitted(self) -> Neighbourhood:
        return replace(self, graph=None if self.graph is None else self._load_edges())

    def __getstate__(self) -> dict[str, Any]:
        """Sites get the edges, since they may not have the file."""
        graph = None if self.graph is None else self._load_edges()
        return {name: v for name, v in vars(self).items() if name != "_read"} | {"graph": graph}

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        locations = rows.map(_find_locations, self._find_degree_columns(), self.graph is not None)
        if self.graph is None:
            await self._build_index(locations)
        else:
            sums = await locations.reduce(_get_sums)
            self._medians = self._load_edges().medians(sums.keys, sums.means)
            self.n_places_ = len(sums)
            if not len(locate(sums.keys, self._medians[0])[0]):
                raise TooFewRows("no edge of the graph joins two nodes of the --context column")
        residuals = await self._compute_residuals(rows)
        self._fitted = rows, residuals
        self._rule = await Hampel(alpha=self.alpha).fit_partitions(residuals.view(_select_complete))
        self._parts += self._rule._parts  # The residuals depend on the context too.

    async def _build_index(self, locations: Sites) -> None:
        owned, self.n_places_ = await assign_locations(locations)
        if self.n_places_ < 3:
            raise TooFewRows(f"neighbourhood needs 3 places, and has {self.n_places_}")
        points, self._means = owned.view(_get_part, 0), owned.map(_get_part, 1)
        units = (await points.reduce(Moments.from_rows)).build_standardiser().round_digits()
        units = Standardiser(units.origin, units.offset, np.maximum(units.scale, 1e-9))
        self._reference = Reference(points, Metric.named("euclidean", 2), units)

    def _find_degree_columns(self) -> tuple[int, ...]:
        """The places of latitude and longitude, if those are the context."""
        names = [name.casefold() for name in self.context_columns]
        found = [i for d in _DEGREES for i, name in enumerate(names) if re.fullmatch(d, name)]
        return tuple(found) if len(found) == len(names) == 2 else ()

    async def _compute_residuals(self, rows: Sites) -> Sites:
        if rows is getattr(self, "_fitted", (None,))[0]:
            return self._fitted[1]
        locations = rows.map(_find_locations, self._find_degree_columns(), self.graph is not None)
        if self.graph is None:
            search = Search(min(self.n_neighbors, self.n_places_ - 1) + 1, identify=True)
            found = await self._reference.find_nearest(locations.view(_get_queries), search)
            neighbour_means = await fetch_notes(
                found, self._means, len(self.centre_), are_values=True
            )
            expected = locations.zip(neighbour_means).view(_compute_medians)
        else:
            expected = locations.scatter_values(
                [self._predict_nodes(k) for k in await locations.collect(Locations.keys)]
            )
        return rows.zip(locations, expected).map(_subtract_expected)

    async def _damp_residuals(self, rows: Sites) -> Sites:
        return (await self._compute_residuals(rows)).view(
            _damp_residuals, self._rule.standardise_.scale
        )

    def min_rows(self, width: int) -> int:
        return 4

    def _predict_nodes(self, keys: Ints) -> _Expected:
        (nodes, medians), values = self._medians, np.full((len(keys), len(self.centre_)), np.nan)
        which, indices = locate(keys, nodes)
        values[which] = medians[indices]
        return _Expected(values, np.zeros_like(values))

    @property
    def _max_left_out(self) -> float:
        return 1.0  # The mean of all places is no guess at one place's empty cell.

    async def scores(self, rows: Sites, need: ScoreQuery | None = None) -> Sites:
        return await self._rule.scores(await self._damp_residuals(rows))

    async def reasons(self, rows: Sites) -> Reasons:
        return (await self._rule.reasons(await self._damp_residuals(rows))).mark_contextual()

    async def default_limit(self, rows: Sites) -> float:
        # The MAD of few residuals is unsure: it is worth about a third as many for a deviation.
        freedom = max(2, self._rule.n_samples_seen_ / 3)
        return float(-special.stdtrit(freedom, special.ndtr(-await self._rule.default_limit(rows))))

    def summarise_findings(self, features: Sequence[str]) -> dict[str, Any]:
        unscored = self._fitted[0].n_rows - self.n_incomplete_ - self.n_infinite_
        return {
            "places": self.n_places_,
            "rows_without_neighbours": unscored - self._rule._moments.count,
        }

    def _get_scoring_session(self) -> Session:
        return self._fitted[0].session


def _find_locations(rows: Rows, degrees: tuple[int, ...], are_nodes: bool) -> Locations:
    context = get_context(rows)
    require(
        are_nodes or not any(context.is_hashed),
        "neighbourhood needs coordinates as its --context, or --set graph=FILE for named nodes",
    )
    if degrees:  # On the unit sphere, the nearest by chord are the nearest by great circle.
        north, east = np.radians(context.values[:, degrees].clip(-1e3, 1e3)).T
        require(not np.any(np.abs(north) > np.pi / 2), "latitudes must be from -90 to 90 degrees")
        sphere = [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
        context = replace(context, values=np.array(sphere).T)
    return Locations.from_rows(replace(rows, context=context), are_nodes)


def _get_part(pair: tuple[Rows, Rows], index: int) -> Rows:
    return pair[index]


def _get_sums(locations: Locations) -> Sums:
    return locations.sums


def _get_queries(locations: Locations) -> Rows:
    return locations.points.take(locations.order)


def _compute_medians(locations: Locations, neighbour_means: Floats) -> _Expected:
    ranked = np.sort(neighbour_means, axis=1)
    at = np.array([0.25, 0.5, 0.75]) * (neighbour_means.shape[1] - 1)
    low, high = (ranked[:, side(at).astype(int)] for side in (np.floor, np.ceil))
    quartiles = np.empty(low.shape)
    quartiles[locations.order] = low + (high - low) * (at % 1)[:, None]
    return _Expected(quartiles[:, 1], (quartiles[:, 2] - quartiles[:, 0]) / 2)


def _subtract_expected(
    rows: Rows, locations: Locations, expected: _Expected
) -> tuple[Rows, Floats]:
    none = np.full(rows.values.shape[1], np.nan)
    medians, spreads = (
        np.vstack([part, none])[locations.of_rows] for part in vars(expected).values()
    )
    residuals = np.where(rows.mask_infinite()[:, None], rows.values, rows.values - medians)
    return replace(Rows.from_values(residuals), ids=rows.ids), spreads


def _select_complete(residuals: tuple[Rows, Floats]) -> Rows:
    return residuals[0].drop_incomplete()


def _damp_residuals(residuals: tuple[Rows, Floats], usual: Floats) -> Rows:
    """On a steep slope, a place at the edge differs from its neighbours as much as they differ."""
    rows, spreads = residuals
    return replace(rows, values=rows.values / np.fmax(spreads / usual, 1))
