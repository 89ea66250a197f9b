"""What is particular to each model, against peers and naive versions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.covariance import MinCovDet
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture

import distad
from distad.detectors.ensemble.forest import encode_keys
from distad.summaries.categories import Categories
from tests.helpers import (
    assert_same_answer,
    assert_same_scores,
    list_flagged,
    make_correlated,
    split,
)


def make_blobs(n, width=3, count=4, seed=0):
    rng = np.random.default_rng(seed)
    return (
        make_correlated(n, width, seed)
        + rng.uniform(-20, 20, (count, width))[rng.integers(count, size=n)]
    )


def make_categories(n, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({name: rng.geometric(0.5, n).astype(str) for name in "abc"}).map(
        "k{}".format
    )


def test_mcd_is_as_tight_as_scikit_learn_and_unmasks_a_large_group():
    rows = make_correlated(600, 4)
    rows[:200] = 0.3 * rows[:200] + 6
    ours, theirs = distad.MCD().fit(split(rows, [250])), MinCovDet(random_state=0).fit(rows)
    assert ours.raw_log_determinant_ <= np.linalg.slogdet(theirs.raw_covariance_)[1] + 0.04
    np.testing.assert_allclose(ours.location_, theirs.location_, atol=0.1)


def test_mcd_with_an_exact_fit():
    assert distad.detect([2.0] * 7 + [3, 4, 9], "mcd").anomalies["row"][0] == 9


def test_likelihood_matches_moving_one_row_at_a_time():
    rows = make_correlated(150, 2)
    rows[:6] *= [[4], [5], [8], [12], [20], [3]]
    log_box = np.log(np.ptp(rows, axis=0)).sum()

    def log_likelihood(kept):
        fit = stats.multivariate_normal(rows[kept].mean(axis=0), np.cov(rows[kept].T, ddof=0))
        return (np.log(0.99) + fit.logpdf(rows[kept])).sum() + (~kept).sum() * (
            np.log(0.01) - log_box
        )

    kept = np.ones(150, bool)
    while (
        best := max((kept & ~move for move in np.eye(150, dtype=bool)), key=log_likelihood)
    ).sum() < kept.sum():
        kept = best
    assert (
        list_flagged(distad.detect(split(rows, [70]), "likelihood"))
        == np.flatnonzero(~kept).tolist()
    )


def test_kmeans_finds_the_centres_and_ignores_a_small_cluster():
    rows = make_blobs(4000)
    ours = distad.KMeans(n_clusters=4, standardise=False).fit(split(rows, [1000]))
    theirs = KMeans(4, n_init=5, random_state=0).fit(rows)
    np.testing.assert_allclose(
        ours.anomaly_score(rows), theirs.transform(rows).min(axis=1), atol=0.01
    )
    crowded = np.vstack([rows, np.full((60, 3), 60.0)])
    assert list_flagged(distad.detect(crowded, "kmeans", top=60)) == list(range(4000, 4060))


def test_gmm_matches_scikit_learn():
    rows = make_blobs(3000)
    theirs = GaussianMixture(4, n_init=3, random_state=0, tol=1e-8).fit(rows).score_samples(rows)
    ours = distad.GMM(tol=1e-8).fit(split(rows, [700])).anomaly_score(rows)
    np.testing.assert_allclose(ours, -theirs, atol=0.05)


def test_the_forest_kernel_matches_following_each_path():
    rows = make_blobs(700)
    forest = distad.IsolationForest(n_estimators=5).fit(rows).forest_
    lengths = np.zeros((5, 50))
    for tree, row in np.ndindex(lengths.shape):
        point, label = encode_keys(forest.standardise(rows[row])), 0
        for node in range(*forest.starts[tree : tree + 2]):
            if (
                forest.labels[node] == label
                and point[forest.columns[node]] > forest.thresholds[node]
            ):
                label = forest.right_labels[node]
        lengths[tree, row] = forest.lengths[tree, label]
    assert lengths.min() >= 1
    assert_same_scores(forest.measure(rows[:50])[0], lengths.mean(axis=0))


@pytest.mark.parametrize("name", ["iforest", "auto", "kmeans", "gmm", "mcd", "ecod"])
def test_sampled_fits_are_the_same_for_any_split(name):
    rows = make_blobs(40_000)
    reference = distad.detect(rows, name, top=30, seed=5)
    assert_same_answer(
        distad.detect(split(rows, [3, 9001]), name, top=30, seed=5, local=False), reference
    )


def test_gmm_is_exact_where_columns_are_nearly_constant(public_data):
    rows = pd.read_parquet(public_data / "tabular" / "yeast.parquet")[:700]
    parts = {"a": rows[:90], "b": rows[90:411], "c": rows[411:]}
    assert_same_answer(distad.detect(parts, "gmm", top=9), distad.detect(rows, "gmm", top=9))


def test_seeds_matter():
    one, other = (
        distad.IsolationForest(random_state=s).fit(make_blobs(500)).anomaly_score(make_blobs(9))
        for s in (1, 2)
    )
    assert not np.allclose(one, other)


def test_accuracy_on_real_tables(public_data):
    lines = []
    for table in ("cardio", "Ionosphere", "breastw", "Stamps", "glass"):
        frame = pd.read_parquet(public_data / "tabular" / f"{table}.parquet").sort_values("x0")
        sites, rows = {"low": frame[:60], "high": frame[60:]}, frame.drop(columns="label")
        peer = -IsolationForest(random_state=0).fit(rows).score_samples(rows)
        runs = [(sites, "iforest"), (sites, "auto"), (sites, "autoencoder"), (frame, "autoencoder")]
        results = [distad.detect(*run, label="label", local=False) for run in runs]
        lines.append(
            [roc_auc_score(frame["label"], peer), *(r.summary["metrics"]["auroc"] for r in results)]
        )
    peer, forest, auto, network, central_network = np.array(lines).T
    assert forest.mean() == pytest.approx(peer.mean(), abs=0.02)
    assert auto.mean() > peer.mean()
    np.testing.assert_allclose(network, central_network, atol=0.02)


def test_the_autoencoder_learns_a_curve_that_pca_cannot():
    t = np.random.default_rng(0).uniform(-2, 2, 1000)
    rows = np.column_stack([t, t**2, np.sin(2 * t)])
    detector = distad.Autoencoder(alpha=0.01).fit(split(rows[np.argsort(t)], [300]))
    left_by_pca = np.linalg.eigvalsh(np.corrcoef(rows.T))[:2].sum()
    assert detector.anomaly_score(rows).mean() < left_by_pca / 4
    assert detector.predict([np.add(rows.mean(axis=0), [0, 1.5, 0])]).tolist() == [-1]


def test_auto_surfaces_a_foreign_cluster_as_global_only():
    sites = {f"s{i}": make_correlated(10_000, 6, i) for i in range(4)}
    sites["small"] = np.vstack([0.3 * make_correlated(120, 6, 8) + 7, make_correlated(80, 6, 9)])
    found = distad.detect(sites, contamination=0.005).anomalies
    assert np.sum((found["site"] == "small") & (found["verdict"] == "global-only")) >= 108


def compute_frequencies(frame):
    return frame.apply(lambda column: column.map(column.value_counts())).to_numpy(float) / len(
        frame
    )


@pytest.mark.parametrize("on_dask", [False, True])
def test_categorical_scores_match_their_definitions(on_dask, request):
    frame = make_categories(600)
    where = {"client": request.getfixturevalue("client")} if on_dask else {}
    sites = {"text": frame[:200], "coded": frame[200:].astype("category")}

    def scores(name):
        return distad.detect(sites, name, **where).scores()["score"]

    assert_same_scores(
        scores("histogram"), -np.log(compute_frequencies(frame) - 0.75 / 600).sum(axis=1)
    )
    dummies = pd.get_dummies(frame).to_numpy(float)
    expected = ((dummies - dummies.mean(axis=0)) ** 2 / dummies.mean(axis=0)).sum(axis=1)
    assert_same_scores(scores("chi-square"), expected)


def test_entropy_matches_greedy_removal():
    frame = make_categories(150, seed=1)

    def entropy(rest):
        return sum(stats.entropy(np.unique(rest[name], return_counts=True)[1]) for name in rest)

    rest = frame
    for _ in range(4):
        rest = min((rest.drop(row) for row in rest.index), key=entropy)
    result = distad.detect({"a": frame[:50], "b": frame[50:]}, "entropy", n_outliers=4, top=4)
    assert list_flagged(result) == frame.index.difference(rest.index).tolist()


@pytest.mark.parametrize("name", ["histogram", "entropy", "chi-square"])
def test_a_rare_or_unseen_category_is_flagged_and_named(name):
    frame = pd.DataFrame({"size": np.tile(np.arange(10.0), 500), "colour": ["red", "blue"] * 2500})
    frame.loc[7, "colour"] = "mauve"
    result = distad.detect({"a": frame[:999], "b": frame[999:]}, name, columns="size,colour")
    assert result.anomalies[["row", "reason"]].values.tolist() == [[7, "colour rare"]]
    new = pd.DataFrame({"colour": ["red", "teal"], "size": 5})
    assert distad.make_detector(name).fit(frame).predict(new).tolist() == [1, -1]


def test_very_many_categories_give_bounded_summaries():
    frame = pd.DataFrame(
        {"user": np.char.add("u", np.random.default_rng(0).zipf(1.1, 100_000).astype(str))}
    )
    assert frame["user"].nunique() > 8 * Categories.most
    result = distad.detect({"a": frame[:999], "b": frame[999:]}, "histogram", top=5, local=False)
    assert_same_answer(result, distad.detect(frame, "histogram", top=5))
    assert result.summary["traffic"]["bytes"] < 500_000


def test_chi_square_refuses_negative_values_and_survives_a_zero_mean():
    with pytest.raises(distad.InputError, match="feature 2 has some"):
        distad.detect([[1.0, -1.0], [2.0, 3.0]], "chi-square")
    counts = np.random.default_rng(0).poisson([20, 0, 50], (5000, 3))
    detector = distad.ChiSquare().fit(counts)
    assert detector.limit_ == pytest.approx(stats.chi2.isf(0.001, 2), rel=0.05)
    assert detector.predict([[20, 0, 50], [20, 1, 50]]).tolist() == [1, -1]


@pytest.mark.parametrize("name", ["mahalanobis", "mcd", "gmm", "autoencoder"])
def test_too_many_columns_for_a_covariance_are_refused(name):
    with pytest.raises(distad.InputError, match="5,001 columns is over the limit"):
        distad.make_detector(name).fit(np.zeros((3, 5001)))


@pytest.mark.parametrize("width", [1, 4])
def test_auto_is_quiet_on_small_clean_tables(width):
    tables = np.random.default_rng(0).normal(size=(10, 500, width))
    assert np.mean([distad.Auto().fit_predict(rows) < 0 for rows in tables]) < 0.003
