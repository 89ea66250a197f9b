"""Model files of `neighbourhood`, and of neighbour detectors with a context."""

import numpy as np
import pandas as pd
import pytest

import distad
from tests.helpers import assert_same_scores

RING = pd.DataFrame({"source": range(12), "target": np.roll(range(12), 1)})
CASES = {
    "knn": ("knn", {"context": "kind"}),
    "lof": ("lof", {"context": "x"}),
    "dbscan": ("dbscan", {"context": ["kind", "node"]}),
    "coordinates": ("neighbourhood", {"context": ["x", "y"]}),
    "graph": ("neighbourhood", {"context": "node", "graph": RING}),
    "by-time": ("neighbourhood", {"context": ["x", "y"], "time": "day"}),
}
for_each_case = pytest.mark.parametrize("case", CASES)


def make_frame(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    x, y, noise, other = rng.normal(size=(4, row_count))
    kind = rng.choice(["a", "b"], row_count)
    kind[:2] = "rare"
    day = rng.choice(["2024-01-01", "2024-01-02"], row_count)
    context = {"x": x, "y": y, "kind": kind, "node": rng.integers(12, size=row_count), "day": day}
    return pd.DataFrame({"p": x + 5 * (kind == "a") + noise, "q": other, **context})


def fit_model(case, data, **options):
    name, parameters = CASES[case]
    return distad.fit(data, name, columns=["p", "q"], **parameters, **options)


def write_sources(directory, frame):
    paths = {"a": directory / "a.parquet", "b": directory / "b.parquet"}
    frame[:120].to_parquet(paths["a"], index=False)
    frame[120:].to_parquet(paths["b"], index=False)
    return paths


@for_each_case
def test_a_model_of_one_table_scores_as_before(case, tmp_path):
    frame, probes = make_frame(), make_frame(60, seed=1)
    frame.loc[5, "q"] = np.nan
    fitted = fit_model(case, frame, model=tmp_path / "first")
    expected = fitted.anomaly_score(probes)
    distad.load(tmp_path / "first").save(tmp_path / "second")
    loaded = distad.load(tmp_path / "second")
    assert loaded.limit_ == fitted.limit_
    assert_same_scores(loaded.anomaly_score(probes), expected)
    for model in (tmp_path / "second", loaded, fitted):
        assert_same_scores(distad.score(model, probes).scores()["score"], expected)


@for_each_case
def test_rows_of_several_sites_stay_out_of_the_file(case, tmp_path):
    frame, probes, path = make_frame(), make_frame(60, seed=1), tmp_path / "model"
    options = {"strategy": "distributed-knn"}
    with pytest.raises(distad.InputError, match="fit it on files"):
        fit_model(case, {"a": frame[:120], "b": frame[120:]}, model=path, **options)
    assert not path.exists()
    fitted = fit_model(case, write_sources(tmp_path, frame), model=path, **options)
    content = path.read_bytes()
    assert not any(value.tobytes() in content for value in frame[["p", "q"]].to_numpy().ravel())
    loaded = distad.load(path)
    assert_same_scores(loaded.anomaly_score(probes), fitted.anomaly_score(probes))
    for model in (path, loaded):
        with pytest.raises(distad.InputError, match="name a `strategy`"):
            distad.score(model, probes)


@for_each_case
def test_a_changed_context_is_detected(case, tmp_path):
    frame, path = make_frame(), tmp_path / "model"
    fit_model(case, write_sources(tmp_path, frame), model=path, strategy="distributed-knn")
    write_sources(tmp_path, make_frame(seed=1).assign(p=frame["p"], q=frame["q"]))
    with pytest.raises(distad.InputError, match="have changed since"):
        distad.load(path)


@pytest.mark.parametrize("case", ["knn", "coordinates"])
def test_a_model_is_restored_on_worker_processes(case, tmp_path, client):
    frame, path, options = make_frame(), tmp_path / "model", {"strategy": "distributed-knn"}
    sources = write_sources(tmp_path, frame)
    fitted = fit_model(case, sources, model=path, **options)
    result = distad.score(path, sources, client=client, shared_pool=True, local=False, **options)
    assert_same_scores(np.asarray(result.scores()["score"]), fitted.anomaly_score(frame))


def test_a_graph_file_is_not_needed_after_saving(tmp_path):
    frame, graph = make_frame(), tmp_path / "edges.csv"
    RING.to_csv(graph, index=False)
    options = {"columns": ["p"], "context": "node", "graph": graph, "time": "day"}
    fitted = distad.fit(frame, "neighbourhood", model=tmp_path / "model", **options)
    graph.unlink()
    loaded = distad.load(tmp_path / "model")
    assert_same_scores(loaded.anomaly_score(frame), fitted.anomaly_score(frame))
