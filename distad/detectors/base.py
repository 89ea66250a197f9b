"""The scikit-learn face of a point detector."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.backends.ledger import COORDINATOR
from distad.backends.threads import ThreadRunner
from distad.detectors.model import with_parameters
from distad.detectors.model_file import write_model
from distad.detectors.redaction import Redactable, warn_withheld_columns
from distad.detectors.seeding import fix_seed, get_seed_parameters
from distad.detectors.thresholds import Threshold, default_limit
from distad.detectors.traits import MODEL_EXCHANGE
from distad.errors import make_printable, require
from distad.io.column_formats import ColumnFormat
from distad.io.columns import FeatureTypes, abridge, make_array_names, match_key
from distad.io.memory import as_chunk, is_table, read_array
from distad.io.table import Table
from distad.serialization.schemas import list_declared_values, with_schema
from distad.serialization.validation import require_indexes, require_numbers, require_shape
from distad.sites import Sites, run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.driver import Session
from distad.sites.placement import Placement
from distad.sites.sources import as_dask_frame, is_dask, is_one_table, name_sites
from distad.summaries.scores import Scored


@with_schema(
    fields="contamination n_incomplete_ n_infinite_ categorical_ missing_sites_ centre_ "
    "constant_columns_ n_varying_ _parts _moments _summaries? _filled_for_fit? imputer_? "
    "n_features_in_? limit_? features_? feature_names_in_? offsets_? withheld_columns_? "
    "_is_approximate? _near_constant_columns? _exposed_columns? dates_? respells_categories_?"
)
@with_parameters
class Detector(Redactable):
    """`X` is an array, a pandas, Arrow or Dask table, a path, or a dict of those by site name.

    `contamination` is the share of the fitted rows to flag. Left at None, the detector's default
    threshold applies, which may flag nothing.
    """

    def fit(self, X: Any, y: Any = None, *, strategy: str | None = None, **placement: Any) -> Self:
        """`placement` is `client=`, `shared_pool=` and the like, as for `detect`."""
        self._fit_rows(X, strategy, Placement(**placement), flag=False)
        return self

    def fit_predict(
        self, X: Any, y: Any = None, *, strategy: str | None = None, **placement: Any
    ) -> Ints:
        scored = self._fit_rows(X, strategy, Placement(**placement), flag=True)
        labels = np.ones(scored.n_rows, np.int64)
        labels[Scored.join(run(scored.collect(Scored.above, self.limit_))).ids] = -1
        return labels

    def anomaly_score(self, X: Any) -> Any:
        """One score a row, higher for more anomalous. A Dask table gives a lazy Dask series."""
        self._require_fitted()
        if is_dask(X):
            return self._score_lazily(as_dask_frame(X))
        return run(self._compute_all_scores(self._prepare_rows(X)))

    def score_samples(self, X: Any) -> Any:
        return -self.anomaly_score(X)

    def decision_function(self, X: Any) -> Any:
        """Negative for anomalies."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Any:
        """-1 for anomalies, and +1 for the other rows."""
        return _compute_labels(self.decision_function(X))

    def save(self, path: str | os.PathLike[str], *, allow_rows: bool = False) -> None:
        """Write the fitted model as arrays and JSON, for `distad.load`.

        Without `allow_rows`, a model of under five rows is refused, and covariances and
        cluster centres that would reveal rows are withheld.
        """
        self._require_fitted()
        model = self if allow_rows else self.copy_redacted()
        write_model(model, path)
        warn_withheld_columns(model)

    def validate_state(self, n_features: int) -> None:
        """Raise if attributes that were read from a file are inconsistent.

        This calls the `validate_state` of each attribute in the schema that has one.
        """
        self._validate_common_state(n_features)
        require_numbers(self.n_varying_)
        for value in list_declared_values(self):
            for part in value if isinstance(value, list | tuple) else [value]:
                if hasattr(part, "validate_state"):
                    part.validate_state(n_features)

    def _validate_common_state(self, n_features: int) -> None:
        require_shape((n_features,), self.centre_)
        require_indexes(self.categorical_, n_features)
        require_indexes(self.dates_, n_features)
        require_indexes(self.constant_columns_, n_features)

    def get_stored_state(self) -> dict[str, Any]:
        """The attributes that a model file holds."""
        state = vars(self) | get_seed_parameters(self)
        return {name: state[name] for name in state if name not in ("_origin", "_seed_parameters")}

    def copy_for_scoring(self) -> Self:
        """As if saved and read again."""
        twin = self.clone_unfitted()
        twin.__dict__.update(self.get_stored_state())
        return twin

    def get_required_sources(self) -> dict[str, Any]:
        """The data, by site, that a model read from a file needs before it can score."""
        return {}

    async def restore(self, session: Session) -> None:
        """Open the required sources in this session."""

    def select_own_columns(self, roles: ColumnRoles) -> ColumnRoles:
        """Selects this model's features: by name, or if it was fitted on an array by place."""
        roles = replace(roles, offsets=self.get_offsets())
        if not (hasattr(self, "feature_names_in_") or self.categorical_ or self.dates_):
            return roles
        return replace(roles, columns=self.features_, fitted_types=self.get_feature_types())

    def get_feature_types(self) -> FeatureTypes:
        is_respelled = getattr(self, "respells_categories_", not self.categorical_)
        return FeatureTypes(tuple(self.categorical_), tuple(self.dates_), is_respelled)

    def get_offsets(self) -> dict[str, int]:
        """What was subtracted from features of large integers, by `match_key`."""
        return getattr(self, "offsets_", {})

    def assume_normal_rows(self) -> None:
        """Adapt the parameters to a fit on rows that are all known to be normal."""

    def fit_dataset(self, dataset: Dataset, *, flag: bool = False) -> Sites:
        """With `flag`, gives scores that include every flagged row."""
        rows = dataset.rows
        with fix_seed(self):
            self.fit_and_audit(rows)
            if flag or self.contamination is not None:
                limit, rows = run(Threshold(contamination=self.contamination).apply(self, rows))
            else:
                limit = run(default_limit(self, rows))
        self.finalize_fit(dataset.features, limit, dataset.origin, dataset.offsets)
        return rows

    @property
    def n_samples_seen_(self) -> int:
        return self._moments.count

    @property
    def offset_(self) -> float:
        return -self.limit_

    def finalize_fit(
        self,
        features: Sequence[str],
        limit: float,
        origin: dict[str, Any] | None = None,
        offsets: Mapping[str, int] | None = None,
    ) -> None:
        """Finish a fit, by recording the features and the score above which rows are flagged."""
        self.n_features_in_ = len(features)
        self.limit_ = limit
        if self.categorical_:
            self.respells_categories_ = True
        if offsets:
            self.offsets_ = dict(offsets)
        if tuple(features) != make_array_names(len(features)):
            self.feature_names_in_ = np.array(features, dtype=object)
        self.features_, self._origin = tuple(features), origin

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "limit_")

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit first")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags

        inputs = InputTags(sparse=True, allow_nan=True, positive_only=self.traits.counts_only)
        return Tags("outlier_detector", TargetTags(required=False), input_tags=inputs)

    def _fit_rows(self, X: Any, strategy: str | None, placement: Placement, flag: bool) -> Sites:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        own = self.traits.strategy
        require(strategy in (None, own), f"an estimator fits by {own}; use detect for the others")
        sources = name_sites(_check_matrix(X) if is_matrix(X) else X)
        with placement.session(sources) as session:
            dataset = run(Dataset.open(sources, self._selection(), session))
            rows = dataset.rows
            self._warn_of_left_out(dataset)
            placement.check_sizes(rows)
            rows_cross = len(rows.names) > 1 and not isinstance(session.runner, ThreadRunner)
            require(
                strategy or own == MODEL_EXCHANGE or not rows_cross,
                f"{self.traits.name} sends rows between sites; allow that with strategy={own!r}",
            )
            with dataset.freeze_sources():
                return self.fit_dataset(dataset, flag=flag)

    def _selection(self) -> ColumnRoles:
        """An estimator's caller cannot name columns, so it uses all that it can."""
        categories = "never" if self.traits.categories == "never" else "always"
        return ColumnRoles(
            categories=categories,
            takes_dates=self.traits.takes_dates,
            context_columns=self.context_columns,
            every_column=True,
        )

    def _warn_of_left_out(self, dataset: Dataset) -> None:
        unusable = [
            c.name for c in dataset.columns if c.name in dataset.left_out and not c.is_metadata
        ]
        if unusable:
            message = (
                f"{self.traits.name} leaves out columns that are not numbers: {abridge(unusable)}"
            )
            logging.getLogger("distad").warning(make_printable(message))

    def _get_scoring_session(self) -> Session:
        return Session()

    def _prepare_rows(self, X: Any) -> Sites:
        if not is_matrix(X):
            return self.load_own_rows(self._open_for_scoring(X))
        chunk = as_chunk(_check_matrix(X), "X")
        names = make_array_names(len(chunk.columns()))
        self._check_width(len(names))
        if offsets := self.get_offsets():
            by_position = zip(names, map(match_key, self.features_), strict=True)
            chunk = chunk.with_formats(
                {name: ColumnFormat(offset=offsets.get(key, 0)) for name, key in by_position}
            )
        # A matrix holds its dates as seconds already.
        rows = Table((chunk,)).rows(names, replace(self.get_feature_types(), dates=()))
        return Sites.holding(replace(rows, dates=self.dates_), self._get_scoring_session())

    def _open_for_scoring(self, X: Any) -> Dataset:
        sources = {COORDINATOR: X} if is_one_table(X) else name_sites(X)
        roles = self.select_own_columns(ColumnRoles(every_column=True))
        return run(Dataset.open(sources, roles, self._get_scoring_session()))

    def load_own_rows(self, dataset: Dataset) -> Sites:
        """The rows of a data set that was opened with `select_own_columns`."""
        if dataset.features != self.features_ and set(self.features_) <= set(dataset.features):
            return dataset.load(self.features_)
        self._check_width(len(dataset.features))
        require(
            dataset.offsets == self.get_offsets(),
            f"this model was fitted on large integers in {abridge(list(self.get_offsets()))}, "
            "so it needs columns of those names",
        )
        return dataset.rows

    def _check_width(self, width: int) -> None:
        require(
            width == self.n_features_in_,
            f"X has {width} features, but {type(self).__name__} is expecting "
            f"{self.n_features_in_} features as input",
        )

    async def _compute_all_scores(self, rows: Sites) -> Floats:
        parts = await (await self.scores(rows)).collect()
        return parts[0].scores.copy() if len(parts) == 1 else Scored.join(parts).scores

    def _score_lazily(self, frame: Any) -> Any:
        return frame.map_partitions(_score_frame, self, meta=("score", float))


def is_matrix(X: Any) -> bool:
    return is_one_table(X) and not is_table(X)


def _check_matrix(X: Any) -> Any:
    """A matrix of floats or, for integers that floats would round, an Arrow table."""
    if type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2 and X.size:
        return X  # On a small table, the check would cost as much as the fit.
    from sklearn.utils.validation import check_array

    converted = read_array(X, "X")
    if is_table(converted) and X.ndim == 2:
        return converted
    return check_array(
        X if is_table(converted) else converted, dtype=np.float64, ensure_all_finite=False
    )


def _compute_labels(decision: Any) -> Any:
    return 1 - 2 * (decision < 0).astype(np.int64)


def _score_frame(frame: Any, detector: Detector) -> Any:
    scores = detector.anomaly_score(frame) if len(frame) else np.zeros(0)
    return frame[[]].assign(score=scores)["score"]
