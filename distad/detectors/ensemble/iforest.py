"""Isolation Forest (Liu, Ting and Zhou, 2008)."""

from typing import Annotated, cast

import numpy as np

from distad.arrays import Floats
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.ensemble.forest import Draw, compute_mean_depth, grow, select_sampled_rows
from distad.detectors.model import with_parameters
from distad.detectors.outer_fences import OuterFences
from distad.detectors.parameters import Count, Seed
from distad.detectors.seeding import draw_seed
from distad.detectors.traits import Traits
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_numbers
from distad.sites import Sites
from distad.summaries.moments import Moments
from distad.summaries.quantile_table import QuantileTable
from distad.summaries.quantiles import Ordered
from distad.summaries.scores import HIGHEST_SCORE, Scored

_MAX_EXPLAINED_COLUMNS = 12


@with_schema("iforest", "n_estimators max_samples random_state forest_ typical_length_ fences_?")
@with_parameters
class IsolationForest(CalibratedDetector):
    """2 ** -(a row's mean path length over that of a typical row), between 0 and 1.

    Each tree's `max_samples` rows are drawn by identity, so the forest is the same for any split.
    A split is uniform between its node's bounds, rounded outward to a table of quantiles. A value
    past the range that a tree's rows usually span may be isolated at each split on its column,
    and one beyond the `OuterFences` shortens the path by the logarithm of its distance.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_samples : int, default=256
        The number of rows sampled for each tree.
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    Attributes
    ----------
    typical_length_ : float
        The path length that scores 0.5.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Liu, Ting and Zhou, "Isolation forest", 2008.

    Examples
    --------
    >>> IsolationForest().fit([[float(x)] for x in range(100)]).predict([[50.0], [1e9]])
    array([ 1, -1])
    """

    traits = Traits(
        name="iforest",
        family="ensemble",
        finds="a row that few random cuts set apart",
        assumes="anomalies are few and different",
        rounds="about 18",
        sends="extremes, counts, each tree node's count and rounded bounds",
        reveals_values=True,
    )

    n_estimators: Annotated[int, Count(1, 5000)] = 100
    max_samples: Annotated[int, Count(2, 8192)] = 256
    random_state: Seed = 0

    # A format 1 model has none.
    fences_ = cast(OuterFences | None, None)

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        # The draw is among all rows, of which some may be unusable.
        size = min(self.max_samples * rows.n_rows // moments.count, rows.n_rows)
        first_id, seed = rows.partitions[0].ids.start, draw_seed(self.random_state)
        draw = Draw(first_id, rows.n_rows, size, self.n_estimators, seed)
        pool = rows.gathered(select_sampled_rows, draw)
        table = await QuantileTable.from_ordered(await Ordered.of(pool))
        self.forest_ = await grow(pool, draw, table)
        self.fences_ = OuterFences.from_table(table)
        self.typical_length_ = max(
            1.0, float(compute_mean_depth(min(self.max_samples, moments.count)))
        )

    def _fill_missing(self, values: Floats) -> Floats:
        if self.imputer_ is not None:
            return super()._fill_missing(values)
        return np.where(np.isnan(values), self.forest_.standardise.origin, values)

    def _score(self, values: Floats) -> Floats:
        lengths, chances = self.forest_.measure(values)
        outside = np.flatnonzero(chances)
        chance = np.clip(chances[outside] / self.n_varying_, 1e-200, 1 - 1e-15)
        # The mean length of a path that each split may cut short.
        lengths[outside] = -np.expm1(lengths[outside] * np.log1p(-chance)) / chance
        if self.fences_ is not None:
            lengths /= 1 + self.fences_.sum_excess(values)
        return np.exp2(-lengths / self.typical_length_)

    def _contributions(self, values: Floats) -> Floats:
        """How far the score falls when one column is set to its median, for the likeliest few."""
        median, scores = self.forest_.standardise.origin, self._score(values)
        gaps = self.forest_.standardise(values)
        falls, rows = np.zeros(values.shape), np.arange(len(values))
        for columns in np.argsort(-np.abs(gaps), kind="stable").T[:_MAX_EXPLAINED_COLUMNS]:
            mended = np.array(values, order="C")
            mended[rows, columns] = median[columns]
            mended.flags.writeable = False
            falls[rows, columns] = np.maximum(scores - self._score(mended), 0)
        return np.copysign(falls, gaps)

    async def calibrate_scores(self, scored: Sites, sample: Sites) -> float:
        """On the scale of `_to_log_scale`, since an extrapolated score could exceed 1."""
        limit = await super().calibrate_scores(scored.view(_to_log_scale), sample)
        return float(np.exp2(-np.exp(-limit)))

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        require_numbers(self.typical_length_)


def _to_log_scale(scored: Scored) -> Scored:
    """-log(relative path length), for the rows with no infinite value."""
    finite = scored.take(scored.scores < HIGHEST_SCORE)
    # Under a context, the mapping onto the pooled scale can take a score outside (0, 1).
    return Scored(finite.ids, -np.log(-np.log2(finite.scores.clip(1e-3, 1 - 1e-3))))
