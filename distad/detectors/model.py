"""What every point detector does across sites, and the few methods that its author writes."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self, cast

import numpy as np

from distad.aggregation.aggregator import Aggregator
from distad.arrays import Floats
from distad.detectors.estimator import with_parameters as with_parameters
from distad.detectors.imputation import Imputer, get_first_id, impute_rows
from distad.detectors.interface import ModelDetector, ScoreQuery
from distad.detectors.reasons import Reasons
from distad.errors import TooFewRows, require
from distad.io.rows import Rows
from distad.preprocessing.preprocessor import Preprocessor
from distad.sites import Sites
from distad.summaries.counts import ArraySum
from distad.summaries.moments import Moments
from distad.summaries.scores import HIGHEST_SCORE, Scored

# Rows with empty cells are left out of the fit while they are this rare, and imputed otherwise.
MAX_INCOMPLETE_LEFT_OUT = 0.05
MAX_COVARIANCE_COLUMNS = 5_000
# Up to this width, a covariance is cheap enough to gather just for a better default limit.
MAX_CORRELATED_COLUMNS = 128


class Scorer(Protocol):
    async def scores(self, rows: Sites, need: ScoreQuery | None = None) -> Sites: ...

    async def reasons(self, rows: Sites) -> Reasons: ...


@with_parameters
class RowModel(ModelDetector):
    """Write `_fit`, `_score`, `_contributions` and `default_limit`.

    A model that cannot score a row by itself overrides `scores` and `reasons` instead.

    Learned attributes end in `_`. They travel to the sites, so they must be arrays, numbers or
    dataclasses of those. Other attributes stay with the coordinator.
    """

    explanations_type: ClassVar[type[Reasons]] = Reasons
    # If true, `_fit` gets the incomplete rows too, with `moments` that take empty cells for zeros.
    _takes_empty_cells: ClassVar[bool] = False

    # Learned attributes with defaults. They are unannotated, so that they are not parameters.
    imputer_ = cast(Imputer | None, None)
    # The columns whose covariances were omitted from the file that this model comes from.
    withheld_columns_ = cast(tuple[str, ...], ())
    dates_ = cast(tuple[int, ...], ())

    @abstractmethod
    async def _fit(self, rows: Sites, moments: Moments) -> None:
        """Learn from partitions of complete, finite `Rows`, whose `moments` are already known."""

    def _score(self, values: Floats) -> Floats:
        """A score for each complete, finite row; higher is more anomalous."""
        raise NotImplementedError

    def _contributions(self, values: Floats) -> Floats:
        """(rows, columns): each cell's weight in the score, negative where the value is low."""
        raise NotImplementedError

    def min_rows(self, width: int) -> int:
        """A site with fewer usable rows is too small for a model of its own."""
        return max(10, 2 * (width + 1)) if self._covariance_up_to == np.inf else 10

    @property
    def is_approximate(self) -> bool:
        """Whether the scores or the limit differ from a direct fit because of redaction."""
        return getattr(self, "_is_approximate", False)

    @property
    def _covariance_up_to(self) -> float:
        """Up to this many columns, the moments given to `_fit` are to hold the covariance."""
        return 0

    @staticmethod
    def _check_rows(rows: Rows) -> None:
        """Refuse, at their site, rows that the method is not defined for."""
        return

    @property
    def _max_left_out(self) -> float:
        return MAX_INCOMPLETE_LEFT_OUT

    def _fill_missing(self, values: Floats) -> Floats:
        """Stand-ins for the empty cells of rows that are about to be scored."""
        if self.imputer_ is not None:
            return self.imputer_.fill_medians(values, self.centre_)
        return np.where(np.isnan(values), self.centre_, values)

    async def _impute_rows(self, rows: Sites) -> tuple[Sites, Floats | None]:
        """Complete rows for `_fit`, and the value of `centre_` if it is not their mean."""
        self.imputer_, bounds = await Imputer.fit(rows)
        return rows.map(impute_rows, self.imputer_, bounds, get_first_id(rows)), None

    async def fit_partitions(self, rows: Sites, *, alone: bool = False) -> Self:
        """`alone` is for a site's own model, which needs `min_rows`."""
        self.check_parameters()
        rows.session.masks_sums = True
        look = (self._covariance_up_to, self._check_rows, self._takes_empty_cells)
        moments, gaps = await rows.reduce(_summarise_input, *look)
        self.n_incomplete_, self.n_infinite_ = gaps.incomplete, gaps.infinite
        usable, centre = rows, None
        vars(self).pop("imputer_", None)
        is_imputed = self.n_incomplete_ > self._max_left_out * rows.n_rows
        if self._takes_empty_cells:
            usable, is_imputed = rows.map(Rows.drop_infinite) if self.n_infinite_ else rows, False
        elif is_imputed:
            usable, centre = await self._impute_rows(rows)
            moments, _ = await usable.reduce(_summarise_input, *look)
        elif self.n_incomplete_ or self.n_infinite_:
            usable = rows.map(Rows.drop_incomplete)
        if moments.count < (self.min_rows(len(moments.origin)) if alone else 1):
            raise TooFewRows("no row is usable: each one has an infinite value")
        self.categorical_, self.missing_sites_ = gaps.categorical, rows.session.missing_sites
        self.dates_ = gaps.dates
        self._parts: tuple[str, ...] = (moments.fingerprint(),)
        await self._fit_from(usable, moments, centre)
        self._filled_for_fit = is_imputed
        if self.imputer_ is not None:
            self.imputer_ = replace(self.imputer_, centre=self.centre_)
        return self

    async def _fit_from(self, rows: Sites, moments: Moments, centre: Floats | None) -> None:
        self._moments = moments
        self.centre_ = _compute_centre(moments) if centre is None else centre
        self.constant_columns_ = np.flatnonzero(moments.constant)
        self.n_varying_ = max(1, len(self.centre_) - len(self.constant_columns_))
        await self._fit(rows, moments)

    async def _compute_summaries(self, rows: Sites) -> Any:
        """What a mergeable model needs of the rows beside their moments."""
        return ()

    async def _get_summaries(self, rows: Sites) -> Any:
        """`_compute_summaries`, kept for merging; a merged model has them already, and no rows."""
        if rows.partitions:
            self._summaries = await self._compute_summaries(rows)
        return self._summaries

    async def scores(self, rows: Sites, need: ScoreQuery | None = None) -> Sites:
        """Partitions of `Scored`, with every row or at least those in `need`."""
        return rows.map(score_rows, self.strip_fit_state())

    async def reasons(self, rows: Sites) -> Reasons:
        return Reasons.join(await rows.collect(_explain_rows, self.strip_fit_state()))

    async def explain_scores(self, scorer: Scorer, data: Sites, listed: Scored) -> Reasons:
        return await scorer.reasons(data.pick(Rows.select, np.sort(listed.ids)))

    @staticmethod
    async def sample_units(data: Sites, size: int, seed: int) -> Sites:
        return data.sample_in_place(size, seed)

    @staticmethod
    def pool_units(parts: Sequence[Rows]) -> Sites:
        return Sites.holding(Rows.join(parts))

    def get_merge_obstacle(self) -> str | None:
        """Why models with these parameters, fitted apart, would not merge into the central one."""
        if not (self.traits.mergeable and self.is_exact):
            return (
                f"{self.traits.name} needs several rounds over all sites with these parameters; "
                "to merge, fit with --detector mahalanobis, pca, zscore or chi-square"
            )
        if self.contamination is not None:
            return "a share of flagged rows needs the scores of all sites"
        if getattr(self, "_filled_for_fit", False):
            return "over 5% of its rows have empty cells, whose imputation needs all sites"
        return None

    def strip_fit_state(self) -> Self:
        """A copy with the parameters and learned attributes, less what only the fit needs."""
        bare = self.clone_unfitted()
        bare.__dict__.update({name: value for name, value in vars(self).items() if name[-1] == "_"})
        return bare

    def get_preprocessor(self) -> Preprocessor | None:
        """The fitted preprocessing stage, if this model has one."""
        return None

    def get_details(self, scores: Floats) -> dict[str, Floats]:
        """Further columns for the flagged rows that have these scores."""
        return {}

    def summarise_findings(self, features: Sequence[str]) -> dict[str, Any]:
        """Further entries for the summary."""
        findings: dict[str, Any] = {}
        if preprocessor := self.get_preprocessor():
            findings["roles"] = preprocessor.describe_roles(features)
            findings["notes"] = preprocessor.list_notes(features)
        if self.is_approximate:
            findings |= {"exact": False, "withheld_columns": list(self.withheld_columns_)}
        return findings

    def make_scorable(self, rows: Rows) -> Rows:
        """The finite rows, filled in."""
        return rows.fill_with(self._fill_missing)


def score_rows(rows: Rows, model: RowModel) -> Scored:
    usable = model.make_scorable(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        scores = model._score(usable.values) if len(usable) else np.zeros(0)
    return with_infinite_rows(rows, Scored(usable.ids, scores))


def with_infinite_rows(rows: Rows, scored: Scored) -> Scored:
    """Give the highest score to rows with an infinite value, and to scores that overflowed."""
    if not scored.scores.max(initial=0) <= HIGHEST_SCORE:
        scored = Scored(scored.ids, np.fmin(scored.scores, HIGHEST_SCORE))
    if rows.clean:
        return scored
    ids = rows.ids[rows.mask_infinite()]
    joined = Scored.join([scored, Scored(ids, np.full(len(ids), HIGHEST_SCORE))])
    return joined.take(np.argsort(joined.ids, kind="stable"))


def _explain_rows(rows: Rows, model: RowModel) -> Reasons:
    values = model.make_scorable(rows).values
    with np.errstate(over="ignore", invalid="ignore"):
        return Reasons.from_contributions(
            rows, model._contributions(values) if len(values) else values
        )


@dataclass(frozen=True)
class _Gaps:
    """What sets rows apart from a plain matrix of numbers."""

    incomplete: int
    infinite: int
    categorical: tuple[int, ...]
    dates: tuple[int, ...] = ()

    def merge(self, other: Self) -> _Gaps:
        counts = self.incomplete + other.incomplete, self.infinite + other.infinite
        return _Gaps(*counts, self.categorical, self.dates)

    async def aggregate(self, aggregator: Aggregator) -> _Gaps:
        counts = [self.incomplete, self.infinite]
        incomplete, infinite = (await aggregator.add("incomplete, infinite rows", counts)).tolist()
        return replace(self, incomplete=incomplete, infinite=infinite)


def _summarise_input(
    rows: Rows, up_to: float, check: Callable[[Rows], None], takes_empty_cells: bool
) -> tuple[Moments, _Gaps]:
    check(rows)
    full = rows.values.shape[1] <= up_to
    if full:
        require_narrow(rows)
    incomplete, infinite = count_gaps(rows).value.tolist()
    gaps = _Gaps(incomplete, infinite, rows.categorical, rows.dates)
    usable = rows.filled(np.zeros(1)) if takes_empty_cells else rows.drop_incomplete()
    return Moments.from_rows(usable, full), gaps


def require_narrow(rows: Rows) -> None:
    width = rows.values.shape[1]
    require(
        width <= MAX_COVARIANCE_COLUMNS,
        f"{width:,} columns is over the limit of {MAX_COVARIANCE_COLUMNS:,} for a covariance; "
        "use pca with --set rank=N, ecod or histogram",
    )


def count_gaps(rows: Rows) -> ArraySum:
    """The finite rows with empty cells, and the rows with infinite ones."""
    if rows.clean:
        return ArraySum.from_values(0, 0)
    return ArraySum.from_values(
        rows.drop_infinite().mask_incomplete().sum(), rows.mask_infinite().sum()
    )


async def compute_observed_means(rows: Sites) -> Floats:
    return np.array(
        [_compute_centre(column)[0] for column in await rows.reduce(_compute_column_moments)]
    )


def _compute_column_moments(rows: Rows) -> tuple[Moments, ...]:
    """Each column's own moments, over the cells that it has."""
    lines = rows.drop_infinite().values.T
    return tuple(Moments.from_rows(Rows.from_values(line[~np.isnan(line), None])) for line in lines)


def _compute_centre(moments: Moments) -> Floats:
    return moments.build_standardiser().round_digits().origin if moments.count else moments.origin
