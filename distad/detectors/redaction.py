"""What a model file may hold without `allow_rows`: nothing from which a row can be computed.

A covariance reveals the rows that carry nearly all the variance in some direction, if they are
fewer than five (see `leverage`). A file treats the columns of such a direction as uncorrelated with
all others, both in its moments and in every parameter that was fitted from a covariance.

Finding those directions takes a pass over the rows, the audit. Where the direction is one column
that is constant in all other rows, `Moments.modes` also identifies it, without the rows: in merged
models, and in tables with too few rows for leverage to mean anything.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.leverage import Covariance, find_exposed_columns, list_all_rows
from distad.detectors.model import RowModel
from distad.errors import make_printable, require
from distad.sites import Sites, run
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.moments import Moments

ALLOW_ROWS_ADVICE = "Allow that with --allow-rows"
NO_COLUMNS = np.zeros(0, np.int64)


class Redactable(RowModel):
    """A detector that fits parameters from a covariance overrides `_redact_parameters`.

    The covariance of all rows is audited here. For that of a subset or a component, `_fit` calls
    `_audit_covariances` if `_begin_audit` returns True.
    """

    features_: tuple[str, ...]
    # Whether withholding a column changes the scores.
    _scores_by_covariance: ClassVar[bool] = False
    # False if a file holds only the covariance of a subset, which `_fit` audits.
    _stores_total_covariance: ClassVar[bool] = True

    # What the audit found; None if the fit skipped it. Unannotated, so that it is no parameter.
    _exposed_columns = cast(Ints | None, NO_COLUMNS)

    def fit_and_audit(self, rows: Sites) -> None:
        """Fit a model that can be saved after `rows` are gone."""
        rows.session.audits_covariances = True
        try:
            run(self.fit_partitions(rows))
        finally:
            rows.session.audits_covariances = False

    async def fit_partitions(self, rows: Sites, *, alone: bool = False) -> Self:
        self._reset_audit()
        await super().fit_partitions(rows, alone=alone)
        self._defer_audit(rows, alone)
        return self

    async def _fit_from(self, rows: Sites, moments: Moments, centre: Floats | None) -> None:
        await super()._fit_from(rows, moments, centre)
        is_stored = self._stores_total_covariance and (
            self._scores_by_covariance or self.traits.mergeable
        )
        if is_stored and moments.has_covariance and self._begin_audit(rows):
            covariance = Covariance.from_moments(moments)
            await self._audit_covariances(rows.view(list_all_rows), [covariance])

    def _reset_audit(self) -> None:
        for name in ("_exposed_columns", "_unaudited_rows"):
            vars(self).pop(name, None)

    def _begin_audit(self, rows: Sites) -> bool:
        """Whether to audit in this fit. If the audit is deferred, this records that."""
        if not rows.partitions or len(self.centre_) + len(self.context_columns) == 1:
            return False
        if not rows.session.audits_covariances:
            self._exposed_columns = None
        return rows.session.audits_covariances

    async def _audit_covariances(self, groups: Sites, covariances: Sequence[Covariance]) -> None:
        """The arguments are those of `find_exposed_columns`."""
        self._add_exposed_columns(*await find_exposed_columns(groups, covariances))

    def _add_exposed_columns(self, *columns: Ints) -> None:
        assert self._exposed_columns is not None
        self._exposed_columns = np.unique(np.concatenate([self._exposed_columns, *columns]))

    def _defer_audit(self, rows: Sites, alone: bool) -> None:
        if self._exposed_columns is None and not alone:
            self._unaudited_rows = rows

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_unaudited_rows"}

    def complete_audit(self) -> None:
        """Run a deferred audit, by fitting again, if the rows are still available and unchanged."""
        if rows := getattr(self, "_unaudited_rows", None):
            audited = self.clone_unfitted()
            audited.fit_and_audit(rows)
            if audited._parts == self._parts:
                self._copy_audit(audited)
            del self._unaudited_rows

    def _copy_audit(self, audited: Self) -> None:
        self._exposed_columns = audited._exposed_columns

    def copy_redacted(self) -> Self:
        """A copy that is safe to write. Raises `InputError` if it has too few rows."""
        self._check_row_counts()
        self.complete_audit()
        require(
            self._exposed_columns is not None,
            "this model's covariance was not checked against its rows, which are gone or have "
            "changed; fit it again with distad.fit. Without that check, its file may reveal rows. "
            f"{ALLOW_ROWS_ADVICE}",
        )
        redacted: Any = copy.copy(self)
        columns = redacted._redact_in_place(NO_COLUMNS, is_mergeable=not self.get_merge_obstacle())
        if len(columns):
            names = [*self.features_, *self.context_columns]
            withheld = {*self.withheld_columns_, *(names[column] for column in columns)}
            redacted.withheld_columns_ = tuple(name for name in names if name in withheld)
            redacted._is_approximate = redacted.is_approximate or self._scores_by_covariance
        return redacted

    def _check_row_counts(self) -> None:
        imputer = self.imputer_
        count = self._moments.count if imputer is None else imputer.observed_counts.max()
        check_row_count(int(count))

    def _redact_in_place(self, columns: Ints, is_mergeable: bool = False) -> Ints:
        """Withhold `columns` and the model's own exposed columns, and return them all."""
        moments = self._moments
        recorded = vars(self).pop("_near_constant_columns", NO_COLUMNS)
        exposed = vars(self).pop("_exposed_columns", NO_COLUMNS)
        is_multivariate = len(self.centre_) + len(self.context_columns) > 1
        if is_multivariate and (is_mergeable or self._scores_by_covariance):
            found = [columns, recorded, exposed, moments.find_near_constant()]
            columns = np.unique(np.concatenate(found))
        is_withheld = np.isin(np.arange(len(self.centre_)), columns)
        if len(columns):
            self._redact_parameters(is_withheld, columns)
        if is_mergeable:
            self._moments = redact_moments(moments, is_withheld)
        else:
            variances = moments.scatter if moments.scatter.ndim == 1 else moments.scatter.diagonal()
            self._moments = replace(moments, scatter=variances.copy(), modes=None)
        return columns

    def _redact_parameters(self, is_withheld: Bools, columns: Ints) -> None:
        """Decorrelate the features in `is_withheld`. `columns` also indexes context columns."""


def check_row_count(row_count: int, unit: str = "row") -> None:
    require(
        row_count >= MIN_PINNED_ROWS,
        f"the model was fitted on fewer than {MIN_PINNED_ROWS} {unit}s, which its file would "
        f"reveal. {ALLOW_ROWS_ADVICE}",
    )


def warn_withheld_columns(detector: object) -> None:
    if isinstance(detector, RowModel) and detector.withheld_columns_:
        subject = "the model" if detector.is_approximate else "a model merged from this one"
        logging.getLogger("distad").warning(
            "The covariances of %s are withheld, because they would reveal rows, so %s is not "
            "exact. To keep them, write every model file with --allow-rows.",
            make_printable(", ".join(detector.withheld_columns_)),
            subject,
        )
    elif isinstance(detector, RowModel) and detector.is_approximate:
        logging.getLogger("distad").warning(
            "Clusters of fewer than %d rows are withheld, because their centres would reveal "
            "rows, so the model is not exact. To keep them, write it with --allow-rows.",
            MIN_PINNED_ROWS,
        )


def redact_moments(moments: Moments, is_withheld: Bools) -> Moments:
    if moments.scatter.ndim == 1:
        return moments
    scatter = decorrelate_covariances(moments.scatter, is_withheld)
    return replace(moments, scatter=scatter, modes=moments.get_modes().drop_unique_values())


def decorrelate_covariances(covariances: Floats, is_withheld: Bools) -> Floats:
    """Zero the off-diagonal entries of the withheld columns, in one matrix or a stack."""
    is_zero = is_withheld[..., None] | is_withheld[..., None, :]
    return np.where(is_zero & ~np.eye(is_withheld.shape[-1], dtype=bool), 0.0, covariances)


def decorrelate_axes(axes: Floats, is_withheld: Bools) -> Floats:
    """As `decorrelate_covariances`, for square whitening matrices."""
    roots = np.linalg.inv(axes)
    return np.linalg.inv(np.linalg.cholesky(decorrelate_covariances(roots @ roots.mT, is_withheld)))
