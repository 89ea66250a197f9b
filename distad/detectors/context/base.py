"""What the detectors that need a context have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from distad.detectors.base import Detector, is_matrix
from distad.detectors.context.fitted_sites import record_fitted_sites, require_fitted_sites
from distad.detectors.model import with_parameters
from distad.errors import require
from distad.io.context import parse_context_names
from distad.io.memory import is_table, read_array
from distad.io.rows import Context, Rows
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_valid
from distad.sites import Sites
from distad.sites.dataset import ColumnRoles, Dataset


@with_schema(fields="context fitted_sites_?")
@with_parameters
class ContextDetector(Detector):
    """`context` names columns as `--context` does. Those of an array are x0, x1 and so on."""

    context: str | Sequence[str] | None = None

    def check_parameters(self) -> None:
        super().check_parameters()
        require(self.context_columns, f"{self.traits.name} needs --context")

    @property
    def context_columns(self) -> tuple[str, ...]:
        return parse_context_names(self.context)

    def select_own_columns(self, roles: ColumnRoles) -> ColumnRoles:
        roles = replace(roles, columns=self.features_, fitted_types=self.get_feature_types())
        return replace(roles, context_columns=self.context_columns, offsets=self.get_offsets())

    def fit_dataset(self, dataset: Dataset, *, flag: bool = False) -> Sites:
        record_fitted_sites(self, dataset)
        return super().fit_dataset(dataset, flag=flag)

    def load_own_rows(self, dataset: Dataset) -> Sites:
        require_fitted_sites(self, dataset)
        return super().load_own_rows(dataset)

    def _validate_common_state(self, n_features: int) -> None:
        super()._validate_common_state(n_features)
        require_valid(*(type(name) is str for name in getattr(self, "fitted_sites_", ())))

    def _prepare_rows(self, X: Any) -> Sites:
        return super()._prepare_rows(_name_columns(X) if is_matrix(X) else X)


def _name_columns(matrix: Any) -> Any:
    converted = read_array(matrix, "X")
    return converted if is_table(converted) else pd.DataFrame(converted).add_prefix("x")


def get_context(rows: Rows) -> Context:
    assert rows.context is not None
    return rows.context


def require_alike(context: Context, is_hashed: Sequence[bool]) -> None:
    require(
        context.is_hashed == tuple(is_hashed),
        "a --context column holds text here and numbers where the model was fitted, or the reverse",
    )
