"""A model file has no direction whose variance, and no centre whose mean, is that of a few rows."""

import pickle

import numpy as np
import pandas as pd
import pytest

import distad
from distad.detectors import leverage
from tests.deployments import start_site_cluster
from tests.detectors.test_redaction import COVARIANCE_DETECTORS, extract_covariances, walk_state
from tests.helpers import assert_same_scores, split

RELATION = np.array([-1.0, -1.0, 1.0, 0.0, 0.0])


def make_frame(errors=None, row_count=500, seed=0):
    """c = a + b, plus `errors` by row index."""
    values = np.random.default_rng(seed).normal(50, 10, (row_count, 5))
    values[:, 2] = values[:, 0] + values[:, 1]
    for index, error in ({7: 30} if errors is None else errors).items():
        values[index, 2] += error
    return pd.DataFrame(values, columns=list("abcde"))


def is_revealed(path, frame, direction=RELATION):
    """Whether a matrix in the file maps `direction` to the deviating rows' weighted mean offset."""
    centred, scales = (frame - frame.mean()).to_numpy(), frame.std(ddof=0).to_numpy()
    expected = centred.T @ (centred @ direction) / scales
    is_compared = direction == 0
    expected = expected[is_compared] / np.linalg.norm(expected[is_compared])
    for covariance in extract_covariances(path, len(scales)):
        for product in (covariance @ direction / scales, covariance @ (direction * scales)):
            norm = np.linalg.norm(candidate := product[is_compared])
            if (
                norm > 1e-9 * np.linalg.norm(product)
                and abs(candidate @ expected) > norm * 0.999999
            ):
                return True
    return False


def get_withheld_columns(path):
    return "".join(distad.load(path).withheld_columns_)


def test_a_row_that_breaks_a_relation_needs_allow_rows(tmp_path):
    def reconstruct_row(path):
        moments = distad.load(path)._moments
        mean = moments.origin + moments.offset
        return mean + moments.scatter @ RELATION / (RELATION @ mean * moments.count)

    frame = make_frame()
    detector = distad.Mahalanobis().fit(frame.to_numpy())
    detector.save(tmp_path / "default")
    detector.save(tmp_path / "allowed", allow_rows=True)
    distad.load(tmp_path / "allowed").save(tmp_path / "again")
    np.testing.assert_allclose(reconstruct_row(tmp_path / "allowed"), frame.loc[7])
    for name in ("default", "again"):
        assert np.abs(reconstruct_row(tmp_path / name) - frame.loc[7]).min() > 1


@pytest.mark.parametrize(("name", "parameters"), COVARIANCE_DETECTORS)
@pytest.mark.parametrize("errors", [{7: 30}, {7: 30, 8: 30, 200: -9, 499: 12}])
def test_no_array_reveals_rows_that_break_a_relation(name, parameters, errors, tmp_path):
    frame = make_frame(errors)
    distad.fit(frame, name, model=tmp_path / "model", **parameters)
    assert not is_revealed(tmp_path / "model", frame)
    if name != "mcd":  # Its reweighting step excludes those rows.
        distad.fit(frame, name, model=tmp_path / "allowed", allow_rows=True, **parameters)
        assert is_revealed(tmp_path / "allowed", frame)


@pytest.mark.parametrize("cuts", [[], [100, 300], [8, 9, 250]])
@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({7: 30}, "abc"),
        ({8: 1e-2}, "abc"),
        ({7: 30, 200: 30}, "abc"),
        (dict.fromkeys([20, 21, 200, 400], 30), "abc"),
        (dict.fromkeys([20, 21, 200, 400, 401], 30), ""),
        ({}, ""),
    ],
)
def test_under_five_rows_are_found_at_any_sites(errors, expected, cuts, tmp_path):
    frame, bounds = make_frame(errors), [0, *cuts, 500]
    sites = {f"s{i}": frame[bounds[i] : bounds[i + 1]] for i in range(len(cuts) + 1)}
    distad.fit(sites, "mahalanobis", model=tmp_path / "model", partition_bytes=2000)
    assert get_withheld_columns(tmp_path / "model") == expected


def test_sites_that_refuse_to_send_rows_are_audited(tmp_path):
    frame = make_frame({7: 30, 400: 20})
    with start_site_cluster("eu", "us") as client:
        client.run(lambda dask_worker: dask_worker.state.total_resources.update({"no-rows": 1}))
        sites, options = {"eu": frame[:250], "us": frame[250:]}, {"partition_bytes": 4000}
        distad.fit(sites, "pca", model=tmp_path / "model", client=client, **options)
    assert get_withheld_columns(tmp_path / "model") == "abc"


@pytest.mark.parametrize(("value", "expected"), [(1e9, "d"), (1e4, "d"), (500, "")])
def test_an_enormous_value_withholds_its_column_only(value, expected, tmp_path):
    frame = make_frame({})
    frame.loc[7, "d"] = value
    distad.fit(frame, "mahalanobis", model=tmp_path / "model")
    assert get_withheld_columns(tmp_path / "model") == expected


@pytest.mark.parametrize("shape", [(5, 2), (6, 8), (10, 8), (12, 10), (25, 20), (40, 20)])
def test_leverage_that_is_high_by_chance_withholds_nothing(shape, tmp_path):
    for seed in range(10):
        rows = np.random.default_rng(seed).normal(size=shape)
        distad.Mahalanobis().fit(rows).save(tmp_path / "model")
        assert not get_withheld_columns(tmp_path / "model")


def test_a_broken_relation_is_found_in_a_small_table(tmp_path):
    distad.fit(make_frame(row_count=9), "mahalanobis", model=tmp_path / "model")
    assert get_withheld_columns(tmp_path / "model") == "abc"


@pytest.mark.parametrize("name", ["WDBC", "cardio", "glass", "shuttle", "smtp", "wine"])
def test_heavy_tailed_data_stays_exact(name, public_data, tmp_path):
    frame = pd.read_parquet(public_data / "tabular" / f"{name}.parquet").drop(columns="label")
    distad.Mahalanobis().fit(frame).save(tmp_path / "model")
    assert not get_withheld_columns(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "parameters"), [("gmm", {"n_components": 2}), ("mcd", {}), ("likelihood", {})]
)
def test_a_component_or_subset_is_audited(name, parameters, tmp_path):
    """The relation is absent from the total covariance, and the error is too small to exclude."""
    is_mixture = name == "gmm"
    others = np.random.default_rng(1).normal(900, 50, (100 if is_mixture else 8, 5))
    frame = make_frame({7: 30 if is_mixture else 0.005})
    frame = pd.concat([frame, pd.DataFrame(others, columns=frame.columns)], ignore_index=True)
    distad.fit(frame, name, model=tmp_path / "model", **parameters)
    assert get_withheld_columns(tmp_path / "model") == "abc"


@pytest.mark.parametrize(
    ("name", "parameters", "row_count"),
    [
        ("mahalanobis", {}, 200),
        ("mahalanobis", {}, 15),
        ("pca", {}, 200),
        ("gmm", {"n_components": 1}, 200),
        ("conditional", {"n_components": 2}, 200),
    ],
)
@pytest.mark.parametrize("function", [distad.fit, distad.detect])
def test_a_segment_is_audited(name, parameters, row_count, function, tmp_path):
    segment = make_frame({7: 3}, row_count)
    other = pd.DataFrame(np.random.default_rng(1).normal(150, 10, (200, 5)), columns=list("abcde"))
    frame = pd.concat([segment.assign(group="x"), other.assign(group="y")], ignore_index=True)
    model = function(frame, name, context="group", **parameters)
    (model if function is distad.fit else model.detector).save(tmp_path / "model")
    assert get_withheld_columns(tmp_path / "model") == "abc"
    assert not is_revealed(tmp_path / "model", segment)


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_merged_model_names_the_columns(is_saved, tmp_path):
    frames = [make_frame({}, seed=1), make_frame().iloc[:, ::-1]]
    paths = [tmp_path / "first", tmp_path / "second"]
    models = [distad.fit(f, "pca", model=p) for f, p in zip(frames, paths, strict=True)]
    distad.merge(paths if is_saved else models, model=tmp_path / "merged")
    summary = distad.score(tmp_path / "merged", frames[0]).summary
    assert (summary["exact"], summary["withheld_columns"]) == (False, ["a", "b", "c"])
    assert not is_revealed(tmp_path / "merged", pd.concat(frames))


def test_a_near_constant_column_that_dominates_the_merged_variance_is_withheld(tmp_path):
    first = make_frame({}).assign(d=50.0)
    first.loc[7, "d"] = 1e9
    models = [distad.fit(frame, "mahalanobis") for frame in (first, make_frame({}, seed=1))]
    distad.merge(models, model=tmp_path / "merged")
    assert get_withheld_columns(tmp_path / "merged") == "d"


def test_detect_defers_the_audit_until_its_detector_is_saved(tmp_path):
    frame = make_frame()
    results = [distad.detect(frame, name, local=False) for name in ("mahalanobis", "zscore")]
    assert results[0].traffic["round"].max() == results[1].traffic["round"].max()
    with pytest.raises(distad.InputError, match="not checked against its rows"):
        pickle.loads(pickle.dumps(results[0].detector)).save(tmp_path / "model")
    results[0].detector.save(tmp_path / "model")
    assert get_withheld_columns(tmp_path / "model") == "abc"


def make_clusters(outlier_count):
    generator = np.random.default_rng(0)
    outliers = generator.normal(100, 1, (outlier_count, 2))
    return np.vstack([outliers, generator.normal(size=(60, 2)), generator.normal(20, 1, (60, 2))])


def has_centre(path, expected):
    """Whether the file has `expected` as a row of any array, raw or standardised."""
    model = distad.load(path)
    arrays = (x for x in walk_state(model) if isinstance(x, np.ndarray) and x.shape[1:] == (2,))
    centres = np.vstack([y for x in arrays for y in (x, model.standardise_.invert(x))])
    return np.abs(centres - expected).max(axis=1).min() < 0.5


@pytest.mark.parametrize("outlier_count", [1, 4, 5])
def test_kmeans_stores_no_centre_of_under_five_rows(outlier_count, tmp_path, caplog):
    rows, is_tiny = make_clusters(outlier_count), outlier_count < 5
    detector = distad.KMeans(n_clusters=3).fit(rows)
    expected, centre = detector.anomaly_score(rows), rows[:outlier_count].mean(axis=0)
    detector.save(tmp_path / "allowed", allow_rows=True)
    distad.load(tmp_path / "allowed").save(tmp_path / "again")
    detector.save(tmp_path / "default")
    assert has_centre(tmp_path / "allowed", centre)
    assert has_centre(tmp_path / "default", centre) == has_centre(tmp_path / "again", centre)
    assert has_centre(tmp_path / "default", centre) != is_tiny
    assert distad.score(tmp_path / "default", rows).summary["exact"] != is_tiny
    assert ("Clusters of fewer than 5 rows" in caplog.text) == is_tiny
    np.testing.assert_array_equal(detector.anomaly_score(rows), expected)
    if is_tiny:  # Nor does subtracting the stored clusters from the total give their mean.
        remainder = rows.sum(axis=0) - 60 * distad.load(tmp_path / "default").cluster_centers_.sum(
            0
        )
        assert np.abs((remainder / outlier_count - centre) / rows.std(axis=0)).max() > 0.3


def test_kmeans_stays_exact_if_small_clusters_have_five_rows_together(tmp_path):
    rows = np.vstack([make_clusters(3), make_clusters(3)[:3] * [-1, 1]])
    detector = distad.fit(rows, "kmeans", n_clusters=4, model=tmp_path / "model")
    assert not has_centre(tmp_path / "model", rows[:3].mean(axis=0))
    result = distad.score(tmp_path / "model", rows)
    assert result.summary["exact"]
    assert_same_scores(result.scores()["score"], detector.anomaly_score(rows))


@pytest.mark.parametrize("row_count", [5, 8, 9, 13, 30])
def test_kmeans_merges_tiny_clusters_of_a_small_table(row_count, tmp_path):
    rows = np.random.default_rng(0).lognormal(size=(row_count, 2))
    distad.fit(rows, "kmeans", model=tmp_path / "model")
    model = distad.load(tmp_path / "model")
    assert 1 <= len(model.cluster_centers_) <= row_count // 5
    assert np.isfinite(model.anomaly_score(rows)).all()


def test_gmm_has_no_component_of_under_five_rows(tmp_path):
    rows = make_clusters(4)
    distad.fit(rows, "gmm", n_components=3, model=tmp_path / "model")
    assert not has_centre(tmp_path / "model", rows[:4].mean(axis=0))


@pytest.fixture
def searched_row_counts(monkeypatch):
    """The number of rows in each partition that the audit searches."""
    row_counts, select_highest = [], leverage._select_highest

    def record_row_count(leverages, column_count):
        row_counts.append(len(leverages))
        return select_highest(leverages, column_count)

    monkeypatch.setattr(leverage, "_select_highest", record_row_count)
    return row_counts


@pytest.mark.parametrize("cuts", [[], [10_000]])
def test_screening_skips_the_search_of_a_large_ordinary_table(cuts, searched_row_counts, tmp_path):
    sites = split(make_frame({}, row_count=30_000).to_numpy(), cuts)
    sorted_sites = {name: rows[rows[:, 0].argsort()] for name, rows in sites.items()}
    distad.Mahalanobis().fit(sorted_sites).save(tmp_path / "model")
    assert get_withheld_columns(tmp_path / "model") == ""
    assert searched_row_counts == []


@pytest.mark.parametrize("cuts", [[], [10_000]])
@pytest.mark.parametrize("indexes", [[0], [29], [0, 1, 2, 3], [1, 2, 10_003, 10_004]])
def test_screening_does_not_clear_rows_that_break_a_relation(indexes, cuts, tmp_path):
    """The first rows of a site are in separate blocks, and row 29 is in none."""
    frame = make_frame(dict.fromkeys(indexes, 30), row_count=30_000)
    sites = dict(zip("pq", (frame.iloc[i] for i in np.split(frame.index, cuts)), strict=False))
    distad.fit(sites, "mahalanobis", model=tmp_path / "model")
    assert get_withheld_columns(tmp_path / "model") == "abc"
