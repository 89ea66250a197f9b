"""Saving and restoring detectors that need their fitted rows to score."""

from dataclasses import replace
from typing import Any, Self, cast

import numpy as np

from distad.backends.ledger import COORDINATOR
from distad.detectors.base import Detector
from distad.detectors.model import with_parameters
from distad.errors import require
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_valid
from distad.sites import Sites, run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.driver import Session
from distad.sites.labels import select_normal_rows


@with_schema(fields="_origin?")
@with_parameters
class RowBackedDetector(Detector):
    """A model file holds the origin of the rows, and `restore` fits on them again.

    The origin has the "sources" and reading "options" of rows in files, which stay at their sites.
    For one table in memory it has the "rows" themselves, and any "context". `_parts` must cover
    all that the fit depends on, since `restore` compares it to detect changed rows.
    """

    _fitted_rows = cast(Sites | None, None)

    @property
    def is_row_backed(self) -> bool:
        """A wrapper overrides this, to be stored whole when its detector is."""
        return True

    async def fit_partitions(self, rows: Sites, *, alone: bool = False) -> Self:
        self._fitted_rows = rows
        return await super().fit_partitions(rows, alone=alone)

    def get_stored_state(self) -> dict[str, Any]:
        if not self.is_row_backed:
            return super().get_stored_state()
        state = {**vars(self.strip_fit_state()), "_moments": self._moments, "_parts": self._parts}
        return state | {"_origin": self._describe_origin()}

    def _describe_origin(self) -> dict[str, Any]:
        sites = self._fitted_rows
        assert sites is not None
        if self._origin and sites.names != (COORDINATOR,):
            return self._origin
        require(
            len(sites.names) == 1,
            f"a {self.traits.name} model is its rows, which stay at their sites; "
            "to save one of several sites, fit it on files",
        )
        rows = Rows.join(run(sites.collect()))
        return {"rows": rows.values} | ({"context": rows.context} if rows.context else {})

    def validate_state(self, n_features: int) -> None:
        self._validate_common_state(n_features)
        origin: Any = self._origin
        if "rows" not in origin:
            self._build_selection(origin["options"])
            require_valid(origin["sources"], *(type(x) is str for x in origin["sources"].values()))
            return
        rows = origin["rows"]
        require_valid(rows.shape[1:] == (n_features,), rows.dtype == np.float64, len(rows))
        if self.context_columns:
            context, width = origin["context"], len(self.context_columns)
            require_valid(context.values.shape == (len(rows), width))
            require_valid(len(context.is_hashed) == len(context.bins) == width)

    def get_required_sources(self) -> dict[str, Any]:
        if not self.is_row_backed or self._fitted_rows is not None:
            return {}
        assert self._origin is not None
        return self._origin.get("sources") or {COORDINATOR: self._origin["rows"]}

    async def restore(self, session: Session) -> None:
        if not (sources := self.get_required_sources()):
            return
        origin, parts, missing_sites = self._origin or {}, self._parts, self.missing_sites_
        if "rows" in origin:
            require(not session.runner.pinned_sites, "a model that holds rows has no pinned site")
            held = Rows.from_values(origin["rows"], 0, self.categorical_, self.dates_)
            held = replace(held, context=origin.get("context"))
            rows = Sites.holding(held, session)
        else:
            roles = self._build_selection(origin["options"])
            dataset = await Dataset.open(sources, roles, session)
            label = dataset.label
            rows = dataset.rows if label is None else await select_normal_rows(dataset, label)
        await self._refit_rows(rows)
        self.missing_sites_ = missing_sites
        require(self._parts == parts, "the rows that this model was fitted on have changed since")

    async def _refit_rows(self, rows: Sites) -> None:
        await self.fit_partitions(rows)

    def _build_selection(self, options: dict[str, Any]) -> ColumnRoles:
        return ColumnRoles(
            columns=self.features_,
            fitted_types=self.get_feature_types(),
            offsets=self.get_offsets(),
            context_columns=self.context_columns,
            **options,
        )
