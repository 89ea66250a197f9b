"""Conditional anomaly detection (Song, Wu, Jermaine and Ranka, 2007)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from distad.arrays import Bools, Floats, Ints
from distad.detectors.cluster.gmm import (
    GMM,
    Mixture,
    compute_initial_sums,
    count_component_modes,
    find_near_constant,
    has_enough_rows,
    list_component_rows,
    log_sum,
    sum_weighted_products,
)
from distad.detectors.context.base import ContextDetector, get_context
from distad.detectors.context.encoding import Encoding
from distad.detectors.context.imputation import impute_by_segment
from distad.detectors.ellipsoid import Ellipsoid, compute_principal_axes, count_free_axes
from distad.detectors.imputation import Imputer, get_first_id, impute_rows
from distad.detectors.interface import ScoreQuery
from distad.detectors.leverage import Covariance, WeightedRows, find_exposed_columns, list_all_rows
from distad.detectors.model import with_parameters
from distad.detectors.reasons import Reasons
from distad.detectors.traits import Traits
from distad.io.rows import Rows
from distad.kernels.tiles import map_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape, require_valid
from distad.sites import Sites, gather
from distad.sites.placement import MIN_PINNED_ROWS
from distad.summaries.cells import round_to_grid
from distad.summaries.counts import ArraySum
from distad.summaries.modes import ModeCounts
from distad.summaries.moments import Moments
from distad.summaries.standardiser import Standardiser

_MIN_IN_COMPONENT = 10
# Behaviour that is rarer than this in its context is the anomalies' own, and is not learned.
_MIN_SHARE, _MIN_IN_PAIR, _UNMAPPED = 0.03, 6, 1e-9
# However unfamiliar a context is, the behaviour of the nearest one keeps this share.
_NEAREST_SHARE = 0.25
# Rows that are this much more remote than any familiar context have no say in the mixtures.
_LEFT_OUT = 6.0
# Behaviours whose peak density is this much lower, in logs, are not those of the context.
_UNSUITED = 7.0


@with_schema("Mapped", "contexts behaviours weights mapping reaches")
@dataclass(frozen=True)
class Mapped:
    """`mapping[i, j]` is the chance of behaviour j in context i, and `weights[i]` that of i.

    One fitted row of context i is expected beyond the squared distance `reaches[i]`.
    """

    contexts: Mixture
    behaviours: Mixture
    weights: Floats
    mapping: Floats
    reaches: Floats

    @classmethod
    def from_points(
        cls, x: tuple[Floats, Floats], y: tuple[Floats, Floats], pairs: Floats, freedom: int
    ) -> Self:
        """From the sums and centres of each mixture, and the rows in each pair of components."""
        sides = ((x[0], freedom), (y[0], y[1].shape[1]))
        i, j = (has_enough_rows(s[:, 0, 0], width, _MIN_IN_COMPONENT) for s, width in sides)
        counts = x[0][i, 0, 0]
        contexts, weights = Mixture.from_all_sums(x[0][i], x[1][i])
        behaviours, shares = Mixture.from_all_sums(y[0][j], y[1][j])
        mapping = pairs[np.ix_(i, j)] + 1e-6 * shares
        mapping /= mapping.sum(axis=1, keepdims=True)
        floor = np.maximum(_MIN_SHARE, _MIN_IN_PAIR / counts)
        floor = np.minimum(floor, mapping.max(axis=1) / 3)[:, None]
        mapping = np.where(mapping < floor, _UNMAPPED, mapping)
        mapping /= mapping.sum(axis=1, keepdims=True)
        behaviours = replace(behaviours, peaks=behaviours.peaks - np.log(shares))
        varying = count_free_axes(0.1 / np.sum(contexts.axes**2, axis=2))
        reaches = special.chdtri(varying, 1 / np.maximum(counts, 2))
        return cls(contexts, behaviours, weights, mapping, reaches)

    def compute_excess(self, contexts: Floats) -> Floats:
        """From log P(i) f(x | i): by how much each row is outside the range of every context."""
        return np.min(2 * (self.contexts.peaks[:, None] - contexts) - self.reaches[:, None], axis=0)

    def compute_log_terms(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """(components, rows): log P(i) f(x | i), and log f(y | j), for standardised rows."""
        return _compute_log_densities(self.contexts, x), _compute_log_densities(self.behaviours, y)


@with_schema("conditional", "encoding_ slopes_ joint_mean_ trend_ mapped_ -mixture_ -weights_")
@with_parameters
class Conditional(ContextDetector, GMM):
    """-log f(features | context), from a mixture over each and a mapping between the two.

    In a context unlike all that were fitted, a row passes if it is usual overall or follows the
    linear trend. So a rare context alone is no anomaly.

    Parameters
    ----------
    max_samples : int, default=16384
        The number of rows sampled for the fit.
    n_components : int, default=12
        The maximum number of Gaussians in each mixture.
    max_iter : int, default=30
        The maximum number of iterations.
    tol : float, default=0.001
        EM stops when the mean log-likelihood gains less than this.
    alpha : float, default=0.002
        The fraction of normal rows that the default limit is expected to flag.
    context : str or list of str, optional
        The context columns, which are not features.
    contamination : float, optional
        Flag this fraction of the fitted data, in place of the default limit.
    random_state : int, RandomState or None, default=0
        The seed, which every site shares.

    Attributes
    ----------
    n_iter_ : int
        The number of iterations run.
    limit_ : float
        Scores above this are flagged.

    References
    ----------
    Song, Wu, Jermaine and Ranka, "Conditional anomaly detection", 2007.

    Examples
    --------
    >>> import pandas as pd
    >>> day = np.arange(730) % 365
    >>> heat = 10 - 12 * np.cos(day / 58) + np.random.default_rng(0).normal(size=730)
    >>> model = Conditional(context="day").fit(pd.DataFrame({"day": day, "heat": heat}))
    >>> model.predict(pd.DataFrame({"day": [15, 190], "heat": [21.0, 21.0]}))
    array([-1,  1])
    """

    traits = Traits(
        name="conditional",
        family="contextual",
        finds="behaviour that is unlikely given its context",
        assumes="a few context columns",
        rounds="30 to 70",
        sends="each component's weighted means and covariances, counts of hashed categories",
    )

    max_samples: int | None = 16_384
    n_components: int = 12
    max_iter: int = 30

    def min_rows(self, width: int) -> int:
        return 2 * super().min_rows(width + len(self.context_columns))

    async def _impute_rows(self, rows: Sites) -> tuple[Sites, Floats | None]:
        """Draws that ignored the context would make every behaviour normal in every context."""
        (self.imputer_, bounds), imputed = await gather(Imputer.fit(rows), impute_by_segment(rows))
        return imputed.map(impute_rows, self.imputer_, bounds, get_first_id(rows)), None

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        self.standardise_ = moments.build_standardiser().round_digits()
        self.encoding_ = await Encoding.from_rows(rows)
        sample = self._sample(rows, moments).map(_stack_columns, self.encoding_, self.standardise_)
        width, max_count = self.encoding_.width, self.encoding_.n_combinations
        sides = (slice(width), slice(width, None))
        # Each component needs some dozens of rows, or it would be fitted to the anomalies.
        x_count, y_count = (
            min(self.n_components, max(2, moments.count // max(40, 2 * (varying + 1))))
            for varying in (self.encoding_.freedom, len(self.centre_))
        )
        y_count = min(y_count, max(1, moments.count // MIN_PINNED_ROWS))
        x, y, joint = await gather(
            _initialise_sums(sample, sides[0], width, max(x_count, max_count)),
            _initialise_sums(sample, sides[1], len(self.centre_), y_count),
            sample.reduce(Moments.from_rows, True),
        )
        self._fit_trend(joint, width)
        freedom, before = self.encoding_.freedom, -np.inf
        self.mapped_ = Mapped.from_points(x, y, np.ones((len(x[0]), len(y[0]))), freedom)
        for self.n_iter_ in range(1, self.max_iter + 1):  # noqa: B020
            old = self.mapped_
            x, y, pairs, likelihood = (
                s.value for s in await sample.reduce(_run_e_step, old, width)
            )
            self.mapped_ = Mapped.from_points(
                (x, old.contexts.means), (y, old.behaviours.means), pairs, freedom
            )
            mean = likelihood[0] / pairs.sum()
            if abs(mean - before) < self.tol:
                break
            before = mean
        # Indexes past the features refer to context columns.
        indexes = np.append(
            self.encoding_.get_source_columns() + len(self.centre_), range(len(self.centre_))
        )
        self._near_constant_columns = np.union1d(
            indexes[joint.find_near_constant()],
            find_near_constant(await sample.reduce(_count_modes, old, width)),
        )
        if self._begin_audit(rows):
            (joint_columns,), behaviour_columns = await gather(
                find_exposed_columns(sample.view(list_all_rows), [Covariance.from_moments(joint)]),
                find_exposed_columns(
                    sample.view(_list_behaviours, old, width), old.behaviours.list_covariances(y)
                ),
            )
            self._add_exposed_columns(indexes[joint_columns], *behaviour_columns)

    def _fit_trend(self, joint: Moments, width: int) -> None:
        """Two Gaussians for unfamiliar contexts: about the mean, and about a linear regression."""
        covariance = joint.scatter / joint.count
        xx, xy, yy = covariance[:width, :width], covariance[:width, width:], covariance[width:]
        self.slopes_ = np.linalg.solve(xx + 1e-3 * np.eye(width), xy)
        self.joint_mean_ = joint.origin
        variances, axes = compute_principal_axes(
            yy[:, width:] - np.array([0 * xy, xy]).mT @ self.slopes_
        )
        peaks = np.log(0.5) - np.log(2 * np.pi * variances).sum(axis=1) / 2
        self.trend_ = Mixture(
            np.zeros(variances.shape), axes / np.sqrt(variances)[..., None], peaks
        )

    def _evaluate_parts(self, values: Floats) -> tuple[Floats, list[Floats], list[Ellipsoid]]:
        """log P(part | x) f(y | part), and each part's ellipsoid with the rows as it sees them."""
        mapped, (x, y) = self.mapped_, np.hsplit(values, [self.encoding_.width])
        contexts, behaviours = mapped.compute_log_terms(x, y)
        chances = np.exp(np.maximum(contexts - log_sum(contexts), -100))
        unfamiliar = (1 - _NEAREST_SHARE) * special.expit(
            2 * mapped.compute_excess(contexts)
        ) + 1e-30
        centred = values - self.joint_mean_
        about_mean = centred[:, x.shape[1] :]
        seen = [about_mean, about_mean - centred[:, : x.shape[1]] @ self.slopes_]
        trends = [_compute_log_densities(self.trend_, rest)[part] for part, rest in enumerate(seen)]
        shares = (1 - unfamiliar) * (mapped.mapping.T @ chances)
        logs = np.vstack([behaviours + np.log(shares), trends + np.log(unfamiliar)])
        ellipsoids = _build_ellipsoids(mapped.behaviours) + _build_ellipsoids(self.trend_)
        return logs, [y] * len(behaviours) + seen, ellipsoids

    def _score(self, values: Floats) -> Floats:
        return self._log_units - map_blocks(
            lambda part: log_sum(self._evaluate_parts(part)[0]), values
        )

    def _select_parts(self, values: Floats) -> tuple[np.ndarray, list[Floats], list[Ellipsoid]]:
        """As `_evaluate_parts`, with each row's most probable part among those of its context."""
        logs, seen, ellipsoids = self._evaluate_parts(values)
        pairs = zip(ellipsoids, seen, strict=True)
        heights = logs + np.array([np.fmin(e.compute_distances(y), 1e12) for e, y in pairs]) / 2
        suits = heights >= heights.max(axis=0) - _UNSUITED
        return np.where(suits, logs, -np.inf).argmax(axis=0), seen, ellipsoids

    def _contributions(self, values: Floats) -> Floats:
        parts, seen, ellipsoids = self._select_parts(values)
        options = np.array(
            [e.compute_contributions(y) for e, y in zip(ellipsoids, seen, strict=True)]
        )
        return options[parts, np.arange(len(values))]

    def _fill_missing(self, values: Floats) -> Floats:
        """Each behaviour's own guess at the empty cells; the likeliest in the context wins."""
        x, y = np.hsplit(values, [self.encoding_.width])
        guesses = np.array(
            [np.hstack([x, e.fill(y)]) for e in _build_ellipsoids(self.mapped_.behaviours)]
        )
        return guesses[np.argmin(list(map(self._score, guesses)), axis=0), np.arange(len(values))]

    async def scores(self, rows: Sites, need: ScoreQuery | None = None) -> Sites:
        return await super().scores(rows.view(_stack_columns, self.encoding_, self.standardise_))

    async def reasons(self, rows: Sites) -> Reasons:
        return Reasons.join(
            await rows.collect(_explain_rows, self.strip_fit_state())
        ).mark_contextual()

    def validate_state(self, n_features: int) -> None:
        self._validate_common_state(n_features)
        mapped, width = self.mapped_, self.encoding_.width
        mapped.contexts.validate_state(width)
        require_shape(mapped.contexts.peaks.shape, mapped.reaches)
        require_shape((len(mapped.reaches), len(mapped.behaviours.peaks)), mapped.mapping)
        require_shape((width, n_features), self.slopes_)
        require_shape((width + n_features,), self.joint_mean_)
        for column in self.encoding_.columns:
            require_valid((column.origin if isinstance(column, Standardiser) else column).ndim == 1)
        for part in (self.standardise_, self.mapped_.behaviours, self.trend_, self.imputer_):
            if part is not None:
                part.validate_state(n_features)

    def _redact_parameters(self, is_withheld: Bools, columns: Ints) -> None:
        behaviours = self.mapped_.behaviours.decorrelate_columns(is_withheld)
        self.mapped_ = replace(self.mapped_, behaviours=behaviours)
        self.trend_ = self.trend_.decorrelate_columns(is_withheld)
        contexts = self.encoding_.get_source_columns() + len(is_withheld)
        self.slopes_ = self.slopes_ * ~is_withheld * ~np.isin(contexts, columns)[:, None]


def _stack_columns(rows: Rows, encoding: Encoding, standardise: Standardiser) -> Rows:
    """The context and then the features, standardised. Infinite rows stay so."""
    with np.errstate(over="ignore"):
        features = standardise(rows.values)
    features = np.where(rows.mask_infinite()[:, None], np.inf, features.clip(-1e100, 1e100))
    return Rows(np.hstack([encoding(get_context(rows)), features]), rows.ids, rows.clean)


def _explain_rows(rows: Rows, model: Conditional) -> Reasons:
    values = model.make_scorable(_stack_columns(rows, model.encoding_, model.standardise_)).values
    with np.errstate(over="ignore", invalid="ignore"):
        return Reasons.from_contributions(
            rows, model._contributions(values) if len(values) else rows.values[:0]
        )


async def _initialise_sums(
    sample: Sites, side: slice, width: int, count: int
) -> tuple[Floats, Floats]:
    columns = sample.view(_slice_columns, side.start, side.stop)
    return await compute_initial_sums(columns, Standardiser.identity(width), count)


def _slice_columns(rows: Rows, start: int | None, stop: int | None) -> Rows:
    return replace(rows, values=rows.values[:, start:stop])


def _build_ellipsoids(mixture: Mixture) -> list[Ellipsoid]:
    return mixture.build_ellipsoids(Standardiser.identity(mixture.means.shape[1]))


def _compute_log_densities(mixture: Mixture, values: Floats) -> Floats:
    values = np.ascontiguousarray(values)
    values.flags.writeable = False  # The type that the kernel is already compiled for.
    return mixture.log_densities(values, _build_ellipsoids(mixture))


def _compute_densities(rows: Rows, mapped: Mapped, width: int) -> tuple[Floats, ...]:
    """For the rows in a familiar context: x, y, their scaled densities, and the log scales."""
    x, y = np.hsplit(rows.values, [width])
    logs = mapped.compute_log_terms(x, y)
    kept = mapped.compute_excess(logs[0]) < _LEFT_OUT
    x, y, logs = x[kept], y[kept], (logs[0][:, kept], logs[1][:, kept])
    u, v = (np.exp(np.maximum(side - side.max(axis=0), -100)) for side in logs)
    return x, y, u, v, logs[0].max(axis=0) + logs[1].max(axis=0)


def _compute_behaviour_weights(rows: Rows, mapped: Mapped, width: int) -> tuple[Floats, Floats]:
    _, y, u, v, _ = _compute_densities(rows, mapped, width)
    weights = v * (mapped.mapping.T @ u)
    return y, weights / weights.sum(axis=0)


def _count_modes(rows: Rows, mapped: Mapped, width: int) -> tuple[ModeCounts, ...]:
    y, weights = _compute_behaviour_weights(rows, mapped, width)
    return count_component_modes(Rows.from_values(y), weights)


def _list_behaviours(rows: Rows, mapped: Mapped, width: int) -> list[WeightedRows]:
    return list_component_rows(*_compute_behaviour_weights(rows, mapped, width))


def _run_e_step(rows: Rows, mapped: Mapped, width: int) -> tuple[ArraySum, ...]:
    x, y, u, v, log_scales = _compute_densities(rows, mapped, width)
    in_contexts = u * (mapped.mapping @ v)
    totals = in_contexts.sum(axis=0)
    in_behaviours = v * (mapped.mapping.T @ u) / totals
    in_contexts /= totals
    # On a grid, as the other sums are, so that they are exact for any split.
    pairs = [
        round_to_grid(line / totals * shares[:, None] * v, 1024).sum(axis=1)
        for line, shares in zip(u, mapped.mapping, strict=True)
    ]
    likelihood = np.sum(np.log(totals) + log_scales, keepdims=True)
    return (
        sum_weighted_products(x, in_contexts, mapped.contexts.means),
        sum_weighted_products(y, in_behaviours, mapped.behaviours.means),
        ArraySum(np.array(pairs)),
        ArraySum(likelihood),
    )
