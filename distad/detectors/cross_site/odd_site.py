"""`odd-site`: a whole site unlike the rest."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from distad.arrays import Floats
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.base import (
    CrossSiteEvents,
    CrossSiteScanner,
    CrossSiteTraits,
    build_event_table,
    compute_score,
)
from distad.detectors.cross_site.profiles import Profiles, compute_profiles
from distad.detectors.estimator import with_parameters
from distad.errors import require
from distad.sites import Sites
from distad.sites.dataset import Dataset

_MIN_SITES = 4
_MIN_ROWS = 5
_MAX_OUTLIERS = 20
# Inflates the between-site variance, since differences between sites are seldom Gaussian.
_VARIANCE_INFLATION = 1.3
# The standard deviation assigned to a constant column, relative to the median site's.
_MIN_RELATIVE_STD = 1e-6


@with_parameters
class OddSite(CrossSiteScanner):
    """Sites whose trimmed mean or standard deviation of a column differs from the other sites'.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level for flagging any event.

    Examples
    --------
    >>> import distad, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> sites = {name: rng.normal(70, 5, 200) for name in "abcdefgh"}
    >>> sites["c"] *= 2.2
    >>> distad.correlate(sites, "odd-site").events["site"].tolist()
    ['c']
    """

    traits = CrossSiteTraits(
        name="odd-site",
        finds="a whole site unlike the rest",
        rounds="4",
        sends="the count, mean and variance of each column",
        unit_free=False,
    )

    def load_partitions(self, dataset: Dataset) -> Sites:
        return dataset.rows

    async def find_events(self, data: Dataset, top: int | None = None) -> CrossSiteEvents:
        names, limit = data.rows.names, self.significant_score
        require(len(names) >= _MIN_SITES, f"odd-site needs at least {_MIN_SITES} sites")
        require(data.features, "odd-site needs a numeric column; name one with --columns")
        profiles = await compute_profiles(self.load_partitions(data))
        is_usable = profiles.counts >= _MIN_ROWS
        scores, is_used = _score_profiles(profiles, is_usable), is_usable.any(axis=1)
        records = []
        for site in np.flatnonzero((scores.max(axis=1) > self.get_min_score(top)) & is_used):
            first, *others = np.argsort(-scores[site], kind="stable")[:3]
            reason = "; ".join(
                f"{data.features[c]}: {_describe_difference(profiles, is_usable[:, c], site, c)}"
                for c in (first, *(c for c in others if scores[site, c] > limit))
            )
            records.append((names[site], scores[site].max(), False, names[site], reason))
        summary = {
            "unused_cells": data.rows.n_rows * len(data.features) - int(profiles.counts.sum()),
            "unused_sites": [names[site] for site in np.flatnonzero(~is_used)],
        }
        return CrossSiteEvents.from_table(build_event_table(records, "site"), limit, summary)


def _score_profiles(profiles: Profiles, is_usable: np.ndarray) -> Floats:
    """Scores of shape (sites, columns). The p-value is 1 where `is_usable` is false."""
    columns = np.flatnonzero(is_usable.sum(axis=0) >= _MIN_SITES)
    require(len(columns), f"no column has {_MIN_ROWS} values at each of {_MIN_SITES} sites")
    p_values, test_count = np.ones(is_usable.shape), 0
    for column in columns:
        sites = is_usable[:, column]
        by_test = np.array(list(_run_tests(*(part[sites, column] for part in profiles))))
        p_values[sites, column] = by_test.min(axis=0)
        test_count += by_test.size
    return compute_score(p_values, test_count)


def _run_tests(counts: Floats, means: Floats, stds: Floats) -> Iterator[Floats]:
    """Each site's p-values for its standard deviation, a scale factor, and its mean."""
    typical_std = np.median(stds) or stds.mean() or _MIN_RELATIVE_STD * np.abs(means).max() or 1.0
    stds = np.maximum(stds, _MIN_RELATIVE_STD * typical_std)
    errors = np.maximum(stds, typical_std) / np.sqrt(counts)
    log_errors = 1 / np.sqrt(counts)
    yield _test_outliers(np.log(stds), log_errors)
    mean_p_values = _test_outliers(means, errors)
    if np.all(means > 0):
        # Site effects may be additive or multiplicative, so both tests must reject.
        mean_p_values = np.maximum(mean_p_values, _test_outliers(np.log(means), errors / means))
        if np.median(means / errors) > 10:
            yield _test_outliers(np.log(means) + np.log(stds), log_errors)
    yield mean_p_values


def _test_outliers(values: Floats, errors: Floats) -> Floats:
    """Student's test of each value against the others, most extreme first to prevent masking.

    `errors` are the standard errors of `values`, which matter for a small site among large ones.
    """
    p_values, order = np.ones(len(values)), np.argsort(np.abs(values - np.median(values)))
    steps = min(_MAX_OUTLIERS, max(1, len(values) // 5))
    for step in range(steps):
        others, site = order[: -1 - step], order[-1 - step]
        between_variance = _VARIANCE_INFLATION * values[others].var(ddof=1) * (1 + 1 / len(others))
        sampling_variance = np.mean(errors[others] ** 2)
        tested = order if step == 0 else order[:-step]
        variance = np.maximum(
            between_variance + (errors[tested] ** 2 - sampling_variance).clip(0), 1e-300
        )
        distances = np.abs(values[tested] - values[others].mean()) / np.sqrt(variance)
        # Removing extreme sites shrinks the variance, so each further step is penalised.
        p_values[tested] = np.minimum(1, 2 * special.stdtr(len(others) - 1, -distances) * 8**step)
        removed = order[-1 - step :]
        p_values[removed] = np.minimum(p_values[removed], p_values[site])
    return p_values


def _describe_difference(profiles: Profiles, usable: np.ndarray, site: np.intp, column: int) -> str:
    others = usable & (np.arange(len(usable)) != site)
    own = np.array([part[site, column] for part in profiles[1:]])
    reference = np.array([np.median(part[others, column]) for part in profiles[1:]])
    reason = (
        f"mean {own[0]:.4g} and spread {own[1]:.3g}, "
        f"against {reference[0]:.4g} and {reference[1]:.3g} elsewhere"
    )
    mean_ratio, std_ratio = robust.divide_or_nan(own * np.sign(reference), np.abs(reference))
    is_scaled = not 2 / 3 < std_ratio < 1.5 and 2 / 3 * std_ratio < mean_ratio < 1.5 * std_ratio
    return f"{reason} (about {mean_ratio:.3g} times: other units?)" if is_scaled else reason
