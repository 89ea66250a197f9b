"""The base class of sequence detectors."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from distad.arrays import Floats, Ints
from distad.backends.threads import ThreadRunner
from distad.detectors.collective.base import CollectiveDetector, CollectiveRoles, find_column
from distad.detectors.collective.lists import (
    LISTS_COLUMN,
    convert_to_tables,
    is_nested_list,
    split_into_batches,
)
from distad.detectors.collective.sequence_data import SequenceData
from distad.detectors.collective.sequences import Sequences
from distad.detectors.interface import ModelDetector, ScoreQuery
from distad.detectors.model import with_parameters
from distad.detectors.model_file import write_model
from distad.detectors.parameters import Rate
from distad.detectors.redaction import check_row_count
from distad.detectors.seeding import fix_seed, get_seed_parameters
from distad.detectors.thresholds import count_at_rate, find_top_limit
from distad.detectors.traits import DATA_EXCHANGE, MODEL_EXCHANGE
from distad.errors import TooFewRows, require
from distad.io.columns import Column, abridge, list_default_features
from distad.serialization.schemas import with_schema
from distad.sites import Sites, gather, run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.placement import Placement
from distad.sites.shuffle import hold_values, join_by_site
from distad.sites.sources import name_sites
from distad.summaries.quantiles import Ordered
from distad.summaries.scores import Scored, get_tie_tolerance, select_scores_at_ranks

_COLUMN_ALIASES = "sequence sequences seq events symbols symbol event event_type event_id eventid"
_MIN_LOCAL_SEQUENCES = 10
# The default limit is p95 + this * (p95 - p80), for the percentiles of the scores.
_FENCE_STEPS = 3


@dataclass(frozen=True)
class SequenceReasons:
    """The length and the reason of each listed sequence, by id."""

    payload_kind: ClassVar[str] = "scores"

    lengths: dict[int, int]
    texts: dict[int, str]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            {id_: length for part in parts for id_, length in part.lengths.items()},
            {id_: texts for part in parts for id_, texts in part.texts.items()},
        )


@with_schema(
    fields="alpha contamination n_samples_seen_ features_ missing_sites_ key_ time_ limit_"
)
@with_parameters
class SequenceDetector(CollectiveDetector, ModelDetector):
    """`X` is a list of symbol lists, a table or a path, or a dict of those by site name.

    `alpha` bounds the false-positive rate on new sequences. `contamination` is the fraction of the
    fitted sequences to flag. With neither, only extreme outliers are flagged.
    """

    batch_symbol_count: ClassVar[int] = 1 << 24

    explanations_type: ClassVar[type[SequenceReasons]] = SequenceReasons
    limit_needs_scores: ClassVar[bool] = True

    alpha: Rate | None = None

    @abstractmethod
    async def _fit_sequences(self, sequences: Sites) -> None:
        """Set the learned attributes, which end in `_` and are saved in a model file."""

    @abstractmethod
    async def score_sequences(self, sequences: Sites, are_new: bool) -> Sites:
        """Partitions of `Scored` with every sequence. `are_new` is false for the fitted ones."""

    @abstractmethod
    def _get_min_margin(self, high: float) -> float:
        """The minimum distance of the default limit above `high`, the 95th percentile."""

    @abstractmethod
    async def describe_sequences(self, sequences: Sites, listed: Scored) -> dict[int, str]:
        """The reason for each id. `sequences` must hold only the `listed` sequences."""

    @abstractmethod
    def validate_state(self, n_features: int) -> None:
        """Raise if attributes that were read from a file are inconsistent."""

    @property
    def min_sequences(self) -> int:
        return 1

    def check_parameters(self) -> None:
        super().check_parameters()
        require(None in (self.alpha, self.contamination), "give alpha or contamination, not both")

    def choose_columns(self, candidates: Sequence[Column], is_named: bool) -> tuple[str, ...]:
        names = [column.name for column in candidates]
        if not is_named and len(names) > 1:
            matched = find_column(candidates, _COLUMN_ALIASES)
            names = (
                [matched]
                if matched
                else list(list_default_features(candidates, with_categories=True))
            )
        require(
            len(names) == 1,
            f"{self.traits.name} reads one column of symbols; name it with --columns, "
            f"from {abridge([column.name for column in candidates])}",
        )
        return tuple(names)

    async def fit_partitions(self, sequences: Sites, *, alone: bool = False) -> Self:
        """With `alone`, for a site's local model, `_MIN_LOCAL_SEQUENCES` are required."""
        min_count = max(self.min_sequences, _MIN_LOCAL_SEQUENCES * alone)
        if sequences.n_rows < min_count:
            raise TooFewRows(f"{self.traits.name} needs at least {min_count} sequences here")
        self.n_samples_seen_ = sequences.n_rows
        await self._fit_sequences(sequences)
        return self

    async def scores(self, data: Sites, query: ScoreQuery | None = None) -> Sites:
        return await self.score_sequences(data, bool(query and query.are_new))

    async def explain_scores(self, scorer: Any, data: Sites, listed: Scored) -> SequenceReasons:
        if not len(listed):
            return SequenceReasons({}, {})
        chosen = data.view(Sequences.select, np.sort(listed.ids))
        texts, lengths = await gather(
            self.describe_sequences(chosen, listed), chosen.collect(_list_lengths)
        )
        return SequenceReasons(dict(np.vstack(lengths).tolist()), texts)

    @staticmethod
    async def sample_units(data: Sites, size: int, seed: int) -> Sites:
        return await sample_sequences(data, size, seed)

    @staticmethod
    def pool_units(parts: Sequence[Sequences]) -> Sites:
        return hold_values([Sequences.join(*parts)])

    def join_local_units(self, data: Sites) -> Sites:
        """A model that stores sequences is fitted in one task, so that they stay at the site."""
        return (
            data if self.traits.strategy == MODEL_EXCHANGE else join_by_site(data, Sequences.join)
        )

    async def default_limit(self, scored: Sites) -> float:
        """The quantile of `scored` at `alpha` or, if that is None, an outlier fence."""
        count = scored.n_rows
        if self.alpha is not None:
            (limit,) = await select_scores_at_ranks(scored, [1 + int(round(self.alpha * count, 6))])
        else:
            ordered = await Ordered.of(scored.view(_to_column))
            low, high = (await ordered.at((count - 1) * np.array([80, 95]) // 100))[:, 0]
            limit = float(high + max(_FENCE_STEPS * (high - low), self._get_min_margin(high)))
        return limit + get_tie_tolerance(limit)

    async def finalize_fit(self, dataset: Dataset, sequences: Sites, scored: Sites) -> None:
        """Finish a fit, by recording the columns and the limit for new sequences."""
        self.features_, self.missing_sites_ = dataset.features, tuple(dataset.missing_sites)
        self.key_, self.time_ = dataset.key, dataset.time
        if self.contamination is None:
            self.limit_ = await self.default_limit(self._score_leave_one_out(sequences, scored))
        else:
            self.limit_ = await find_top_limit(
                scored, count_at_rate(scored.n_rows, self.contamination)
            )

    def _score_leave_one_out(self, sequences: Sites, scored: Sites) -> Sites:
        """The scores that the fitted sequences would have if they had been left out."""
        return scored

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        columns: Any = None,
        key: Any = None,
        time: Any = None,
        strategy: str | None = None,
        **placement: Any,
    ) -> Self:
        """`columns`, `key` and `time` describe tables. `placement` is as for `detect`."""
        self.check_parameters()
        own_strategy = self.traits.strategy
        cluster = Placement(**placement)
        sources = name_sites(convert_to_tables(X))
        usable = " or ".join(map(repr, dict.fromkeys([own_strategy, DATA_EXCHANGE])))
        require(strategy in (None, own_strategy, DATA_EXCHANGE), f"an estimator fits by {usable}")
        roles = CollectiveRoles(detector=self, columns=columns, key=key, time=time)
        with cluster.session(sources) as session:
            dataset = run(Dataset.open(sources, roles, session))
            cluster.check_sizes(dataset.rows)
            rows_cross = len(sources) > 1 and not isinstance(session.runner, ThreadRunner)
            require(
                strategy or own_strategy == MODEL_EXCHANGE or not rows_cross,
                f"{self.traits.name} sends sequences between sites; name strategy={usable}",
            )
            with dataset.freeze_sources():
                run(self.fit_dataset(dataset, strategy or own_strategy))
        return self

    async def fit_dataset(
        self, dataset: Dataset, strategy: str, sample: int | None = None, seed: int = 0
    ) -> None:
        self.__dict__ = self.get_params()
        data = await SequenceData.from_dataset(dataset)
        data.require_sequences()
        sequences = data.sequences
        if dataset.label is not None:
            sequences = await data.select_normal_sequences(dataset, dataset.label)
        with fix_seed(self):
            chosen = await sample_sequences(sequences, sample or sequences.n_rows, seed)
            is_pooled = strategy != self.traits.strategy
            await self.fit_partitions(
                self.pool_units(await chosen.collect()) if is_pooled else chosen
            )
        scored = await self.score_sequences(sequences, sample is not None)
        await self.finalize_fit(dataset, sequences, scored)

    def anomaly_score(self, X: Any) -> Floats:
        """One score for each sequence, in order of first row. Higher is more anomalous."""
        self.require_fitted()
        if is_nested_list(X):
            return run(self._collect_scores(split_into_batches(X, self.batch_symbol_count)))
        sources, roles = name_sites(convert_to_tables(X)), self.select_own_columns(ColumnRoles(), X)
        with Placement().session(sources) as session:
            data = run(SequenceData.from_dataset(run(Dataset.open(sources, roles, session))))
            return run(self._collect_scores(data.sequences))

    def predict(self, X: Any) -> Ints:
        """-1 for anomalies, and +1 for the other sequences."""
        return np.where(self.anomaly_score(X) > self.limit_, -1, 1)

    def select_own_columns(self, requested: ColumnRoles, data: Any) -> CollectiveRoles:
        """The roles of the fitted columns.

        A model fitted on lists uses the defaults of `detect`.
        """
        roles = CollectiveRoles.from_arguments(vars(requested) | {"detector": self})
        if all(map(is_nested_list, name_sites(data).values())):
            return roles
        roles = replace(roles, key=roles.key or self.key_, time=roles.time or self.time_)
        is_named = self.features_ != (LISTS_COLUMN,)
        return replace(roles, columns=self.features_) if is_named and not roles.columns else roles

    def save(self, path: str | os.PathLike[str], *, allow_rows: bool = False) -> None:
        """Write the fitted model as arrays and JSON, for `distad.load`.

        Without `allow_rows`, a model of under five sequences is refused.
        """
        self.require_fitted()
        if not allow_rows:
            check_row_count(self.n_samples_seen_, self.traits.unit)
        write_model(self, path)

    def get_stored_state(self) -> dict[str, Any]:
        state = vars(self) | get_seed_parameters(self)
        return {name: value for name, value in state.items() if name[0] != "_"}

    def get_merge_obstacle(self) -> str:
        return f"the limit of {self.traits.name} needs the scores of all sites"

    def require_fitted(self) -> None:
        require(hasattr(self, "limit_"), f"this {self.traits.name} model is not fitted")

    async def _collect_scores(self, sequences: Sites) -> Floats:
        scored = await self.score_sequences(sequences, True)
        return Scored.join_sorted(*await scored.collect()).scores


async def sample_sequences(sequences: Sites, size: int, seed: int) -> Sites:
    """A sample of `size` sequences. It is drawn by id, and so is independent of the split."""
    if size >= sequences.n_rows:
        return sequences
    (cutoff,) = await select_scores_at_ranks(sequences.view(_compute_priorities, seed), [size])
    sample = sequences.map(_select_sample, seed, cutoff)
    counts = zip(sample.partitions, await sample.collect(Sequences.__len__), strict=True)
    return Sites(sample.session, tuple(replace(p, ids=p.ids[:count]) for p, count in counts))


def _list_lengths(sequences: Sequences) -> Ints:
    return np.column_stack([sequences.ids, sequences.lengths])


def _compute_priorities(sequences: Sequences, seed: int) -> Scored:
    priorities = pd.util.hash_array(sequences.ids + ((seed + 1) << 30))
    return Scored(sequences.ids, priorities / 2.0**64)


def _select_sample(sequences: Sequences, seed: int, cutoff: float) -> Sequences:
    return sequences[_compute_priorities(sequences, seed).scores >= cutoff]


def _to_column(scored: Scored) -> Floats:
    return scored.scores[:, None]
