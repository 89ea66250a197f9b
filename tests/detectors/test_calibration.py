"""Limits from the tail of the scores: `calibrate_limit`, and each detector that inherits it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import distad
from distad.detectors.calibrated import DEFAULT_ALPHA, CalibratedDetector
from distad.detectors.calibration import calibrate_limit
from distad.io.rows import Rows
from distad.sites import Sites, run
from distad.summaries.quantiles import Ordered
from distad.summaries.scores import HIGHEST_SCORE, Scored
from tests.helpers import POINT_DETECTORS, as_frame, detect, list_flagged, open_dataset, split

CALIBRATED = [name for name, cls in POINT_DETECTORS.items() if issubclass(cls, CalibratedDetector)]
every_calibrated_detector = pytest.mark.parametrize("name", CALIBRATED)


def get_first_column(rows):
    return Scored(rows.ids, rows.values[:, 0])


def compute_limit(scores, alpha=DEFAULT_ALPHA, features=None):
    """By default the score is also the only feature."""
    values = np.asarray(scores, float)[:, None]
    rows = Sites.holding(Rows.from_values(values if features is None else features))
    return run(calibrate_limit(rows.view(attach_scores, values[:, 0]), rows, alpha))


def attach_scores(rows, scores):
    return Scored(rows.ids, scores)


@pytest.mark.parametrize("alpha", [0.002, 0.01, 0.1])
@pytest.mark.parametrize(
    "distribution",
    [stats.expon(), stats.chi2(5), stats.lognorm(1), stats.pareto(2), stats.gumbel_r(1e4, 0.01)],
    ids=["exponential", "chi-square", "lognormal", "pareto", "far from zero"],
)
def test_new_rows_exceed_the_limit_with_probability_alpha(distribution, alpha):
    limits = [compute_limit(distribution.rvs(10_000, seed), alpha) for seed in range(10)]
    assert 0.6 * alpha < distribution.sf(limits).mean() < 1.3 * alpha


@pytest.mark.parametrize("row_count", [20, 50, 200])
def test_a_small_table_seldom_flags_new_rows(row_count):
    limits = [compute_limit(stats.expon.rvs(size=row_count, random_state=i)) for i in range(100)]
    assert np.median(stats.expon.sf(limits)) < 3 * DEFAULT_ALPHA
    assert stats.expon.sf(limits).mean() < 0.02


@pytest.mark.parametrize("row_count", [1, 2, 3, 5])
def test_a_tiny_table_has_a_finite_limit(row_count):
    assert row_count - 1 <= compute_limit(np.arange(row_count)) < 100


@pytest.mark.parametrize("anomaly_count", [1, 8, 50, 1000])
def test_rows_beyond_a_gap_are_flagged_whatever_their_number(anomaly_count):
    rng = np.random.default_rng(0)
    normal, anomalous = rng.exponential(size=5000), rng.uniform(60, 600, anomaly_count)
    limit = compute_limit(np.append(normal, anomalous))
    assert limit < 60
    assert np.mean(normal > limit) < 2 * DEFAULT_ALPHA


def test_the_limit_stays_inside_a_bounded_tail():
    scores = np.random.default_rng(0).beta(1, 3, 10_000)
    assert 0 < np.mean(scores > compute_limit(scores)) <= DEFAULT_ALPHA


def test_remote_rows_above_a_light_tail_are_flagged_without_a_gap():
    scores = np.append(stats.expon.ppf(np.arange(4000) / 4000), np.linspace(9, 40, 15))
    assert compute_limit(scores) < 13


@pytest.mark.parametrize("shift", [0, 1.7e9])
@pytest.mark.parametrize("is_separate", [True, False])
def test_a_group_must_differ_in_a_continuous_column(is_separate, shift):
    rng = np.random.default_rng(0)
    is_member = np.arange(4000) < 400
    amounts = shift + rng.normal(size=4000) + 20 * is_member * is_separate
    scores = rng.exponential(size=4000) + 100 * is_member
    limit = compute_limit(scores, features=np.column_stack([is_member, amounts]))
    assert np.sum(scores > limit) in (range(400, 412) if is_separate else range(12))


def test_the_check_of_a_group_sends_no_value():
    values = np.random.default_rng(0).lognormal(size=(500, 2)) * [1, 1e-9]
    values[0] *= 1e6
    ordered = run(Ordered.from_magnitudes(Sites.holding(Rows.from_values(values))))
    bounds = run(ordered.near(np.array([0, 250, 499]), np.ones(3, int)))
    assert np.all(bounds[:, 0] >= np.sort(values[:, 0])[[0, 250, 499]])
    assert not np.isin([*bounds, ordered.ends.least, ordered.ends.greatest], values).any()


@pytest.mark.parametrize("score", [0.0, 1.0, -3e7])
def test_tied_scores_are_not_flagged_but_a_higher_one_is(score):
    higher = score + 1 + abs(score)
    assert score < compute_limit(np.full(1000, score)) < higher
    assert score < compute_limit(np.append(np.full(999, score), higher)) < higher


def test_ties_at_the_limit_do_not_exceed_alpha():
    counts = np.random.default_rng(0).poisson(0.5, 10_000)
    assert np.mean(counts > compute_limit(counts)) <= 1.2 * DEFAULT_ALPHA


def test_the_scores_of_infinite_rows_are_ignored():
    scores = np.random.default_rng(0).exponential(size=1000)
    assert compute_limit(np.append(scores, [HIGHEST_SCORE] * 300)) == compute_limit(scores)
    assert compute_limit([HIGHEST_SCORE] * 3) < HIGHEST_SCORE


def test_the_limit_is_the_same_for_any_split():
    values = np.random.default_rng(0).lognormal(size=(3000, 1))
    values[:200] += 500
    with open_dataset(split(values, [1, 1, 150, 2000])) as dataset:
        rows = dataset.rows
        limit = run(calibrate_limit(rows.view(get_first_column), rows, DEFAULT_ALPHA))
    assert limit == compute_limit(values[:, 0])


def generate_clean_tables(column_count, row_count=4000):
    rng, shape = np.random.default_rng(column_count), (row_count, column_count)
    weights = 1 / np.arange(1, column_count + 4)
    return {
        "lognormal": rng.lognormal(size=shape),
        "poisson": rng.poisson(0.5, shape),
        "student": rng.standard_t(3, shape),
        "mostly zeros": rng.lognormal(size=shape) * (rng.random(shape) > 0.85),
        "flags": 1.0 * (rng.random(shape) < np.linspace(0.05, 0.4, column_count)),
        "one-hot": rng.multinomial(1, weights / weights.sum(), row_count),
    }


@every_calibrated_detector
@pytest.mark.parametrize("column_count", [1, 5])
def test_clean_non_gaussian_rows_are_seldom_flagged(name, column_count):
    fractions = {
        kind: np.mean(distad.make_detector(name).fit_predict(rows) == -1)
        for kind, rows in generate_clean_tables(column_count).items()
    }
    assert max(fractions.values()) <= 0.005, fractions


@every_calibrated_detector
def test_alpha_is_the_fraction_of_new_rows_flagged(name):
    fitted, new = np.random.default_rng(0).standard_t(5, (2, 4000, 3))
    fraction = np.mean(distad.make_detector(name, alpha=0.05).fit(fitted).predict(new) == -1)
    # The limit of `dbscan` is a core distance, and border rows are not noise.
    assert (0.02 if name == "dbscan" else 0.035) < fraction < 0.07


@every_calibrated_detector
def test_a_calibrated_limit_holds_in_small_segments(name):
    frame = as_frame(np.random.default_rng(0).lognormal(size=(1600, 2)))
    frame["group"] = np.arange(len(frame)) % 8
    assert len(list_flagged(detect(frame, name, context="group", local=False))) <= 8


def test_a_calibrated_limit_holds_for_conditional():
    frame = as_frame(np.random.default_rng(0).lognormal(size=(4000, 3)))
    assert len(list_flagged(distad.detect(frame, "conditional", context="c0"))) <= 20


@pytest.mark.parametrize("name", [name for name in POINT_DETECTORS if name != "dixon"])
def test_one_gross_error_among_many_columns_is_flagged(name):
    rows = np.random.default_rng(0).normal(50, 1, size=(2000, 16))
    rows[7, 3] = 1e6
    assert distad.make_detector(name).fit_predict(rows)[7] == -1


@pytest.mark.parametrize("name", ["iforest", "ecod"])
@pytest.mark.parametrize("shape", [(100, 16), (2000, 64)])
def test_a_gross_error_ranks_first_under_a_rank_based_score(name, shape):
    rows = np.random.default_rng(0).normal(size=shape)
    rows[7, 3] = -1e6
    first = distad.detect(rows, name).anomalies.iloc[0]
    assert (first["row"], first["reason"]) == (7, "x3 low")


def test_mcd_flags_near_alpha_in_small_tables():
    tables = np.random.default_rng(0).normal(size=(60, 30, 5))
    labels = [distad.MCD().fit_predict(rows) for rows in tables]
    assert np.mean(np.equal(labels, -1)) < 3 * DEFAULT_ALPHA


def test_mcd_flags_the_giant_stars_by_default(public_data):
    stars = pd.read_parquet(public_data / "textbook" / "starsCYG.parquet")
    giants, found = {10, 19, 29, 33}, set(list_flagged(distad.detect(stars, "mcd")))
    assert giants <= found
    assert len(found - giants) <= 1


@pytest.mark.parametrize("name", ["histogram", "half-space-trees"])
def test_a_stream_refuses_an_alpha_that_it_would_ignore(name):
    with pytest.raises(distad.InputError, match="in a stream"):
        distad.Stream(name, alpha=0.01)
