"""`Stream`, whose batches come from the caller."""

import logging
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from distad.arrays import Floats
from distad.backends.ledger import COORDINATOR
from distad.backends.tasks import CachePolicy, Task, get_given_value
from distad.config.base import ColumnName, Names
from distad.config.detection import Parameters
from distad.config.incidents import Length
from distad.errors import make_printable, require
from distad.io.chunk import Chunk
from distad.io.memory import ArrayChunk, as_chunk, reset_index_levels
from distad.kernels.parallel import run_serially
from distad.sites.driver import Session
from distad.sites.sources import MAX_SITES, check_site_names
from distad.streaming.batch import Batch, BatchReader
from distad.streaming.checkpoint import read_checkpoint, write_checkpoint
from distad.streaming.column_inference import InferredColumns, create_layout
from distad.streaming.coordinator import (
    LOCATION_FIELDS,
    SCORE_FIELDS,
    Alert,
    ClosedPeriods,
    CumulativeLedger,
    StreamCoordinator,
    Updates,
)
from distad.streaming.row_inputs import convert_to_table, is_row
from distad.streaming.settings import Layout, Settings
from distad.streaming.site_scorer import SiteScorer

_DEFAULT_SITE = "data"

_log = logging.getLogger("distad")


class Stream:
    """Scores each batch with the current model, and then learns from it.

    Parameters
    ----------
    detector : str or detector, optional
        By default surprise for one column, and otherwise half-space-trees.
    limit : float, optional
        Flag the rows that score above this, in place of the detector's own limit.
    policy : {"incremental", "periodic", "reactive"}, optional
        When the model is updated with new rows.
    every, warm_up, memory : int, optional
        In rows: the period between updates, the warm-up, and the time constant of the decay.

    The other parameters are those of `distad.detect`.

    Attributes
    ----------
    alerts : pandas.DataFrame
        The alerts of the last batch.

    Examples
    --------
    >>> stream = Stream("zscore", warm_up=20)
    >>> bool(np.isnan(stream.update([0.0, 2.0] * 10)).all())
    True
    >>> stream.update([1.5, 9.0])
    array([0.5, 8. ])
    >>> stream.alerts[["row", "reason"]].values.tolist()
    [[21, 'x0 high']]
    """

    def __init__(
        self,
        detector: Any = None,
        *,
        set: Parameters | None = None,
        seed: int | None = None,
        alpha: float | None = None,
        limit: float | None = None,
        policy: str | None = None,
        every: int | None = None,
        warm_up: int | None = None,
        memory: int | None = None,
        columns: Names | None = None,
        ignore: Names | None = None,
        time: ColumnName | None = None,
        key: ColumnName | None = None,
        min_duration: Length | None = None,
        cool_down: Length | None = None,
        budget: int | None = None,
        keep: Names | None = None,
        local: bool = True,
        separator: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        encoding: str | None = None,
        skip_rows: int | str | None = None,
        header: bool | None = None,
        sheet: str | None = None,
        date_order: str | None = None,
        **parameters: Any,
    ) -> None:
        self._settings = Settings.from_arguments(detector, locals(), parameters)
        self._session = Session()
        self._coordinator: StreamCoordinator | None = None
        self._scorers: dict[str, SiteScorer] = {}
        self._is_by_site = False
        # None until the flags of the last batch are converted.
        self._alerts: list[Alert] | None = []
        # The sites that may have flags from the last batch.
        self._active_sites: list[str] = []
        # The features, if the stream has one site and no other columns.
        self._fast_path_columns: tuple[str, ...] = ()

    def update(self, batch: Any) -> Any:
        """A score for each row, which is NaN during the warm-up.

        `batch` is an array, a pandas or Arrow table, a list of dicts, or one row. A dict of such
        batches by site gives a dict of scores. An invalid batch leaves the stream unchanged.
        """
        if self._fast_path_columns and (values := self._get_matrix(batch)) is not None:
            site = self._scorers[_DEFAULT_SITE]
            if not 0 < len(values) < site.scorer.capacity:
                batches = {_DEFAULT_SITE: Batch(values)} if len(values) else {}
                return self._score_batches(batches).get(_DEFAULT_SITE, np.empty(0))
            # No period ends within these rows, so they need no round.
            site.flagged_batches = []
            site_scores = site.score_batch(Batch(values))
            self._reset_alerts()
            return site_scores
        is_by_site = isinstance(batch, Mapping) and not is_row(batch)
        require(
            is_by_site == self._is_by_site or not self._scorers or not len(batch),
            "give a stream a dict by site every time, or never",
        )
        tables = batch if is_by_site else {_DEFAULT_SITE: batch}
        by_name = {str(site): table for site, table in tables.items()}
        require(len(by_name) == len(tables), "two sites of the batch have the same name")
        scores = self._score_batches(self._create_batches(by_name, is_by_site))
        results = {site: scores.get(str(site), np.empty(0)) for site in tables}
        return results if is_by_site else results[_DEFAULT_SITE]

    @property
    def alerts(self) -> pd.DataFrame:
        """The alerts of the last batch."""
        alerts, fields = [], [*LOCATION_FIELDS, *SCORE_FIELDS]
        if coordinator := self._coordinator:
            alerts = self._alerts = self._create_alerts() if self._alerts is None else self._alerts
            fields = coordinator.alert_fields + ["values"] * bool(coordinator.layout.kept_columns)
        return pd.DataFrame(alerts, columns=fields).drop(columns=["source", "line"])

    @property
    def traffic(self) -> pd.DataFrame:
        """The summaries and models that named sites have exchanged."""
        return (self._session.ledger or CumulativeLedger()).to_frame()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, for `Stream.load`."""
        state = {
            "asked": self._settings.options,
            "hub": self._coordinator and self._coordinator.get_state(),
            "sites": {site: {"post": scorer.get_state()} for site, scorer in self._scorers.items()},
            "is_by_site": self._is_by_site,
        }
        write_checkpoint(state, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The stream as it was saved, with its options."""
        state = read_checkpoint(path)
        require("is_by_site" in state, f"{path} is the checkpoint of a watch; resume that instead")
        stream = cls(**state["asked"])
        if state["hub"]:
            coordinator = stream._start_coordinator(state["hub"]["shape"], state["is_by_site"])
            coordinator.restore_state(state["hub"], state["sites"])
            for site, site_state in state["sites"].items():
                stream._get_scorer(site, coordinator.layout).restore_state(site_state["post"])
            stream._active_sites = list(state["sites"])
            stream._run_rounds(coordinator, {})
        return stream

    def _get_matrix(self, batch: Any) -> Floats | None:
        """The values of a `batch` that has exactly the features, without building a chunk."""
        batch_type, features = type(batch), self._fast_path_columns
        if batch_type is dict and tuple(batch) == features:
            batch = np.array([list(batch.values())])
        elif batch_type is pd.DataFrame:
            names = tuple(batch.columns.tolist())
            if names != features and tuple(map(str, names)) != features:
                return None
            batch = batch.values
        elif batch_type is not np.ndarray:
            return None
        elif batch.ndim == 1:
            batch = batch[:, None] if len(features) == 1 else batch[None]
        is_valid = batch.ndim == 2 and batch.shape[1] == len(features) and batch.dtype.kind in "fiu"
        return batch.astype(np.float64, copy=False) if is_valid else None

    def _create_batches(self, tables: dict[str, Any], is_by_site: bool) -> dict[str, Batch]:
        """A batch for each non-empty table. All are validated before any state changes."""
        if new_sites := [site for site in tables if site not in self._scorers]:
            check_site_names(new_sites)
            require(len(self._scorers) + len(new_sites) <= MAX_SITES, f"over {MAX_SITES:,} sites")
        settings, roles, chunks = self._settings, self._settings.roles, {}
        layout = self._coordinator.layout if self._coordinator else None
        for site, table in tables.items():
            table = convert_to_table(table, layout, settings.options["detector"])
            table = reset_index_levels(table, [roles.time, roles.key])
            label = f"the batch of site {site!r}" if is_by_site else "the batch"
            if len(chunk := as_chunk(table, label, roles.reading)):
                chunks[site] = chunk
        if not chunks:
            return {}
        if layout is None:
            inferred = InferredColumns.from_tables([*chunks.values()], roles)
            layout = settings.apply_alert_options(create_layout([inferred], settings), False)
        batches = {site: _convert_chunk(chunk, layout) for site, chunk in chunks.items()}
        if self._coordinator is None:
            self._start_coordinator(layout, is_by_site)
        for site, chunk in chunks.items():
            features = self._get_scorer(site, layout).features
            if not isinstance(chunk, ArrayChunk):
                features.append_late_values([batches[site]], chunk)
                while features.warnings:
                    _log.warning(make_printable(features.warnings.pop(0)))
        return batches

    def _start_coordinator(self, layout: Layout, is_by_site: bool) -> StreamCoordinator:
        coordinator = StreamCoordinator(
            layout, self._settings, self._session, self._get_scorer_task
        )
        self._coordinator, self._is_by_site = coordinator, is_by_site
        self._session.ledger = CumulativeLedger() if is_by_site else None
        return coordinator

    def _get_scorer(self, site: str, layout: Layout) -> SiteScorer:
        """The scorer of `site`, which is created on first use."""
        if site not in self._scorers:
            with_verdicts = self._is_by_site and self._settings.local
            self._scorers[site] = SiteScorer(layout, self._settings, with_verdicts)
            if not self._is_by_site and len(layout.features) == len(layout.columns):
                self._fast_path_columns = layout.features
        return self._scorers[site]

    def _get_scorer_task(self, site: str) -> Task:
        return Task(site, CachePolicy.INLINE, get_given_value, (), (self._scorers[site],))

    def _score_batches(self, batches: dict[str, Batch]) -> dict[str, Floats]:
        if not (coordinator := self._coordinator):
            return {}
        for site in self._active_sites:
            self._scorers[site].flagged_batches = []
        self._active_sites = sorted(batches if self._is_by_site else self._scorers)
        scores = self._run_rounds(coordinator, batches)
        self._reset_alerts()
        return scores

    def _run_rounds(
        self, coordinator: StreamCoordinator, batches: dict[str, Batch]
    ) -> dict[str, Floats]:
        """Run rounds until `batches` are scored, and one more that delivers the final model."""
        readers = {site: BatchReader() for site in self._active_sites}
        scores: dict[str, list[Floats]] = {site: [] for site in readers}
        for site, batch in batches.items():
            readers[site].batches.append(batch)

        def score_sites(updates: Updates) -> ClosedPeriods:
            periods = {}
            for site, update in updates.items():
                if update:
                    self._session.record(COORDINATOR, [site], update)
                new_scores, periods[site] = self._scorers[site].score_period(update, readers[site])
                scores[site] += new_scores
                if periods[site]:
                    self._session.record(site, [COORDINATOR], periods[site])
            return periods

        with run_serially():
            while sites := [site for site, reader in readers.items() if reader.batches]:
                coordinator.run_round(sites, score_sites)
            coordinator.run_round(self._active_sites, score_sites)
        return {site: np.concatenate(scores[site]) for site in batches}

    def _reset_alerts(self) -> None:
        """Alerts are created on demand, except with rules: an incident depends on every flag."""
        self._alerts = self._create_alerts() if self._settings.rules else None

    def _create_alerts(self) -> list[Alert]:
        assert self._coordinator is not None
        flags = {site: self._scorers[site].pop_flags() for site in self._active_sites}
        return self._coordinator.create_alerts(flags, not self._is_by_site)


def _convert_chunk(chunk: Chunk, layout: Layout) -> Batch:
    """If the stream began with named columns, an array's columns are matched by position."""
    if isinstance(chunk, ArrayChunk):
        names = [column.name for column in chunk.columns()]
        if not chunk.has(layout.first_column):
            needs_names = layout.time or layout.key or layout.kept_columns
            require(
                len(names) == len(layout.features) and not needs_names,
                "the stream began with named columns, "
                f"so it needs a table with {layout.first_column!r}",
            )
            return Batch(chunk.read_matrix(names))
        require(
            len(names) == len(layout.columns),
            f"the batch has {len(names)} columns, but the stream has {len(layout.columns)}",
        )
    return Batch.from_chunk(chunk, layout)
