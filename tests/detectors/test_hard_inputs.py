"""Inputs that break other tools. Every registered detector inherits these cases."""

import numpy as np
import pytest

import distad
from tests.helpers import (
    POINT_DETECTORS,
    adapt_rows_to_detector,
    as_frame,
    assert_same_scores,
    detect,
    list_flagged,
    make_correlated,
    parametrize_detectors,
    split,
    with_outliers,
)

every_detector = parametrize_detectors(1)


def make_column(*values):
    return np.hstack(values).astype(float)[:, None]


@every_detector
def test_a_score_does_not_depend_on_its_batch(name):
    detector = distad.make_detector(name).fit(adapt_rows_to_detector(name, make_correlated(200, 2)))
    alone = detector.anomaly_score([[6.0, 6.0]])
    assert_same_scores(detector.anomaly_score(np.full((200, 2), 6.0)), np.repeat(alone, 200))


@every_detector
def test_scoring_the_training_rows_again_gives_the_labels_of_the_fit(name):
    rows = adapt_rows_to_detector(name, with_outliers(300, 3))
    detector = distad.make_detector(name, contamination=0.05)
    labels = detector.fit_predict(rows)
    np.testing.assert_array_equal(detector.predict(rows[::-1]), labels[::-1])


@every_detector
def test_a_model_ignores_later_changes_to_the_training_table(name):
    rows, probes = (
        adapt_rows_to_detector(name, with_outliers(100, 2)),
        make_correlated(5, 2, seed=1),
    )
    expected = distad.make_detector(name).fit(rows.copy()).anomaly_score(probes)
    detector = distad.make_detector(name).fit(rows)
    rows *= 3
    assert_same_scores(detector.anomaly_score(probes), expected)


def test_copies_spread_over_sites_do_not_explode_lof():
    values = make_column(np.ones(8), np.linspace(1.05, 2, 20), 50)
    sites = {site: values[start::3] for start, site in enumerate("abc")}
    result = detect(sites, "lof", n_neighbors=5, top=1)
    assert result.anomalies[["site", "row"]].values.tolist() == [["b", 9]]
    assert np.sort(result.scores()["score"])[-2] < 3


@parametrize_detectors(50)
def test_ties_at_the_cut_are_flagged_together(name):
    options = {"min_samples": 11} if name == "dbscan" else {}  # Else the 9s are a cluster.
    result = detect(
        split(make_column(np.zeros(40), np.full(10, 9)), [45]), name, contamination=0.1, **options
    )
    assert list_flagged(result) == list(range(40, 50))
    assert (result.summary["asked"], result.summary["flagged"]) == (5, 10)


@parametrize_detectors(1000)
def test_ties_over_half_the_rows_are_not_flagged(name):
    assert list_flagged(detect(make_column(np.zeros(999), 9), name, top=10)) == [999]


@parametrize_detectors(100)
def test_even_rows_are_normal_and_a_far_value_is_not(name):
    rows = make_column(np.arange(100))
    detector = distad.make_detector(name).fit(rows)
    assert detector.predict([[50], [1e9]]).tolist() == [1, -1]
    assert np.sum(detector.predict(rows) == -1) <= 2


@parametrize_detectors(50)
def test_constant_columns(name):
    result = detect(np.ones((50, 2)), name)
    assert result.summary["constant_columns"] == ["x0", "x1"]
    assert result.anomalies.empty
    assert result.detector.predict([[1, 1], [1e6, 1]]).tolist() == [1, -1]


@every_detector
def test_scores_are_finite_and_ordered_when_most_values_are_equal(name):
    scores = detect(make_column(np.full(8, 5), 5.001, 500), name).scores()["score"].to_numpy()
    assert np.isfinite(scores).all()
    assert scores[9] > scores[:9].max()


@parametrize_detectors(1, lambda traits: traits.unit_free)
@pytest.mark.parametrize(("scale", "shift"), [(1, 1.7e9), (1e-5, 0), (1e6, 0)])
def test_a_change_of_units_flags_the_same_rows(name, scale, shift):
    rows = adapt_rows_to_detector(name, with_outliers(300, 3))
    changed = rows * [scale, 1, 1] + [shift, 0, 0]
    assert list_flagged(detect(changed, name, top=8)) == list_flagged(detect(rows, name, top=8))


@every_detector
def test_columns_match_by_name(name):
    frame = as_frame(adapt_rows_to_detector(name, with_outliers(100, 3)))
    detector = distad.make_detector(name).fit(frame)
    swapped = frame.iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()}")
    assert_same_scores(detector.anomaly_score(swapped), detector.anomaly_score(frame))


def test_a_symmetric_top_one_is_the_same_under_every_split():
    rng, rows = np.random.default_rng(0), make_column(np.arange(100) / 10)
    for _ in range(20):
        assert list_flagged(detect(split(rows, rng.integers(0, 101, 3)), "zscore", top=1)) == [
            0,
            99,
        ]


@every_detector
def test_an_empty_cell_is_scored_and_an_infinite_one_flagged(name):
    rows = adapt_rows_to_detector(name, make_correlated(200, 3))
    rows[5, 1] = np.nan
    without = detect(rows[:-1], name).scores()["score"]
    rows[-1, 2] = np.inf
    result = detect(rows, name)
    assert (result.summary["incomplete_rows"], result.summary["infinite_rows"]) == (1, 1)
    assert result.anomalies.loc[0, ["row", "reason"]].tolist() == [len(rows) - 1, "x2 infinite"]
    assert np.isfinite(without).all()
    if name != "iforest":  # Its draws depend on the number of rows.
        assert_same_scores(result.scores()["score"][:-1], without)


@parametrize_detectors(20_000)
@pytest.mark.parametrize("width", [2, 5, 16])
def test_the_default_threshold_is_quiet_on_clean_rows_and_finds_far_ones(name, width):
    rng = np.random.default_rng(width)
    clean, directions = rng.normal(size=(20_000, width)), rng.normal(size=(20, width))
    far = 10 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    quiet = 0.009 if name == "iqr" else 0.005  # Tukey's fences flag 0.7% of a Gaussian.
    assert (
        np.mean(distad.make_detector(name).fit_predict(adapt_rows_to_detector(name, clean)) == -1)
        <= quiet
    )
    labels = distad.make_detector(name).fit_predict(
        adapt_rows_to_detector(name, np.vstack([clean, far]))
    )
    # A rule for single columns cannot see a distance that is spread over many.
    if not POINT_DETECTORS[name].traits.textbook_limit or width == 2:
        assert np.sum(labels[-20:] == -1) >= 18


@parametrize_detectors(500)
def test_the_reason_names_the_column_that_was_moved(name):
    rows = np.random.default_rng(0).normal(size=(500, 4))
    rows[7] = [0, 0, -12, 0]
    frame = as_frame(adapt_rows_to_detector(name, rows))
    found = detect({"a": frame[:250], "b": frame[250:]}, name, top=150).anomalies
    assert found.set_index(["site", "row"])["reason"]["a", 7] == "c2 low"
