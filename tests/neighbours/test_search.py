import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import DBSCAN
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors

import distad
from tests.helpers import (
    assert_same_scores,
    detect,
    list_flagged,
    make_correlated,
    split,
    with_outliers,
)

METRICS = [("euclidean", 2), ("manhattan", 1), ("minkowski", 3), ("hamming", 2)]
NAMES = ["knn", "lof", "dbscan"]


@pytest.mark.parametrize(("metric", "p"), METRICS)
@pytest.mark.parametrize("method", ["kth", "mean"])
def test_knn_matches_scikit_learn_under_each_metric(metric, p, method):
    rows = np.round(with_outliers(400, 8), 0 if metric == "hamming" else 9)
    distances, _ = NearestNeighbors(n_neighbors=6, metric=metric, p=p).fit(rows).kneighbors()
    expected = distances[:, -1] if method == "kth" else distances.mean(axis=1)
    options = {"n_neighbors": 6, "metric": metric, "p": p, "method": method, "standardise": False}
    result = detect(split(rows, [90, 300]), "knn", top=9, partition_bytes=8000, **options)
    assert_same_scores(result.scores()["score"], expected)
    assert_same_scores(result.anomalies["score"][:5], np.sort(expected)[::-1][:5])


@settings(max_examples=15)
@given(st.floats(0.2, 1.5), st.integers(2, 12), st.sampled_from(METRICS[:3]), st.booleans())
def test_dbscan_noise_matches_scikit_learn(eps, min_samples, metric, by_region):
    rows = with_outliers(500, 3)
    rows = rows[np.argsort(rows[:, 0])] if by_region else rows
    options = {"eps": eps, "min_samples": min_samples, "metric": metric[0], "p": metric[1]}
    noise = np.flatnonzero(DBSCAN(**options).fit_predict(rows) == -1).tolist()
    result = detect(split(rows, [100, 350]), "dbscan", standardise=False, local=False, **options)
    assert len(result.anomalies) == len(noise)
    assert list_flagged(result) == noise


def test_dbscan_counts_a_row_exactly_at_the_radius():
    detector = distad.DBSCAN(eps=1.0, min_samples=3, standardise=False)
    assert detector.fit_predict([[0.0], [1.0], [2.0], [3.5]]).tolist() == [1, 1, 1, -1]


def test_dbscan_with_a_radius_that_covers_everything_searches_for_no_row():
    result = detect(split(make_correlated(50_000, 2), [20_000]), "dbscan", eps=1e6, local=False)
    assert result.anomalies.empty
    assert result.summary["traffic"]["rows"] == 0


@pytest.mark.parametrize("on_dask", [False, True])
def test_new_rows_are_scored_against_rows_that_stay_at_their_sites(on_dask, request):
    rows, new = make_correlated(600, 3), with_outliers(50, 3, seed=1)
    sites = split(rows[np.argsort(rows[:, 0])], [200, 400])
    where = {"client": request.getfixturevalue("client")} if on_dask else {}
    knn = distad.KNN(standardise=False).fit(sites, strategy="distributed-knn", **where)
    expected = NearestNeighbors(n_neighbors=10).fit(rows).kneighbors(new)[0][:, -1]
    assert_same_scores(knn.anomaly_score(new), expected)
    lof = distad.LOF(standardise=False).fit(sites, strategy="distributed-knn", **where)
    expected = -LocalOutlierFactor(novelty=True).fit(rows).score_samples(new)
    assert_same_scores(lof.anomaly_score(new), expected)


def test_sites_that_are_far_apart_send_no_rows():
    sites = {f"s{i}": make_correlated(500, 3, i) + 100 * i for i in range(3)}
    result = detect(sites, "lof", top=5)
    assert result.summary["traffic"]["rows"] == 0


def test_the_top_rows_are_found_while_sending_few():
    rows = with_outliers(40_000, 6)
    result = detect(split(rows, [10_000, 20_000, 30_000]), "knn", top=20)
    sent = result.traffic[result.traffic["rows"] > 0]
    assert set(sent["kind"]) == {"rows"}
    assert 0 < sent["rows"].sum() < 600
    assert "coordinator" not in {*sent["sender"], *sent["receiver"]}
    scores = result.scores()["score"]
    assert_same_scores(result.anomalies["score"], scores.nlargest(20))
    assert result.traffic["rows"].sum() > len(rows)


@pytest.mark.parametrize("name", NAMES)
def test_several_sites_need_a_named_strategy(name, client):
    sites = split(make_correlated(60, 2), [30])
    with pytest.raises(distad.InputError, match="distributed-knn, data-exchange, centralised"):
        distad.detect(sites, name)
    with pytest.raises(distad.InputError, match="cannot run under model-exchange"):
        distad.detect(sites, name, strategy="model-exchange")
    with pytest.raises(distad.InputError, match="sends rows between sites"):
        distad.make_detector(name).fit(sites, client=client)
    assert distad.detect(sites["s0"], name).summary["traffic"]["rows"] == 0


def test_too_many_neighbours_is_a_clear_error():
    with pytest.raises(distad.InputError, match="needs 31 usable rows"):
        distad.detect(make_correlated(30, 2), "knn", n_neighbors=30)


@pytest.mark.parametrize("table", ["http", "donors"])
@pytest.mark.parametrize("name", NAMES)
def test_heavy_duplicates_do_not_explode(name, table, public_data):
    result = distad.detect(public_data / "tabular" / f"{table}.parquet", name, top=50)
    assert 0 < result.anomalies["score"].max() < 1e4
