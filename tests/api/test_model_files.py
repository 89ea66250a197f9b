"""Saving, loading and merging. The files in tests/models/vN are of format N, and never change."""

import json
import pickle
import random
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distad
from distad.detectors import storage
from tests.cli.test_commands import run as run
from tests.helpers import (
    POINT_DETECTORS,
    adapt_rows_to_detector,
    as_frame,
    assert_same_answer,
    assert_same_scores,
    make_correlated,
    parametrize_detectors,
    split,
    with_outliers,
    write_sites,
)
from tests.serialization.headers import list_mutations, read_header, replace_header

STORED = Path(__file__).parents[1] / "models"
FORMAT_1_PATHS = sorted((STORED / "v1").glob("*.distad"))
MERGEABLE = [
    ("zscore", {}),
    ("mahalanobis", {}),
    ("pca", {}),
    ("chi-square", {}),
    ("histogram", {"ranges": [45, 55]}),
]


@parametrize_detectors(1)
def test_a_saved_model_scores_as_before(name, tmp_path):
    frame, new = (
        as_frame(adapt_rows_to_detector(name, with_outliers(200, 3))),
        adapt_rows_to_detector(name, with_outliers(40, 3, 1)),
    )
    new[3, 1] = np.nan
    detector = distad.make_detector(name, contamination=0.05).fit(frame)
    detector.save(tmp_path / "m", allow_rows=name == "kmeans")  # An outlier is a cluster.
    loaded = distad.load(tmp_path / "m")
    assert loaded.get_params() == detector.get_params()
    np.testing.assert_array_equal(loaded.decision_function(new), detector.decision_function(new))
    result = distad.score(tmp_path / "m", as_frame(new).iloc[:, ::-1])
    np.testing.assert_array_equal(result.scores()["flagged"], detector.predict(new) == -1)


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("v*/*.distad")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_files_of_every_format_version_still_open(path):
    expected = json.loads((path.parent / "expected.json").read_text())
    probes, answer = pd.DataFrame(expected["probes"]), expected[path.stem]
    result = distad.score(path, probes)
    assert_same_scores(result.scores()["score"], answer["scores"])
    assert result.anomalies["reason"].tolist() == answer["reasons"]


def test_the_released_format_has_a_stored_file_for_every_detector():
    assert {path.stem for path in FORMAT_1_PATHS} == {
        *POINT_DETECTORS,
        "conditional",
        *(f"{name}-in-context" for name in ("zscore", "pca", "histogram", "iqr")),
    }


@pytest.mark.parametrize(("name", "parameters"), MERGEABLE)
def test_merged_files_equal_the_centralised_fit(name, parameters, tmp_path):
    frame = as_frame(50 + with_outliers(600, 3))
    frame.iloc[9, 0], frame.iloc[400, 1] = np.nan, np.inf
    if POINT_DETECTORS[name].traits.categories != "never":
        frame["kind"] = np.repeat(["a", "b", "c", "d"], [300, 290, 8, 2])
    parts = [frame[:100], frame[100:101], frame[101:].iloc[:, ::-1].rename(columns=str.upper)]
    for index, part in enumerate(parts):
        distad.make_detector(name, **parameters).fit(part).save(
            tmp_path / f"{index}", allow_rows=len(part) == 1
        )
    distad.merge([tmp_path / "0", tmp_path / "1"], model=tmp_path / "both")
    merged = distad.merge([tmp_path / "both", tmp_path / "2"])
    central = distad.make_detector(name, **parameters).fit(frame)
    assert_same_scores(merged.anomaly_score(frame), central.anomaly_score(frame))
    assert merged.limit_ == pytest.approx(central.limit_, rel=1e-9)


def test_merging_refuses_what_would_be_wrong():
    a, b = as_frame(make_correlated(50, 2)), as_frame(make_correlated(50, 2, 1))
    gappy = b.mask(b > 1)

    def fitted(table, name="zscore", **parameters):
        return distad.make_detector(name, **parameters).fit(table)

    for models, message in [
        ([fitted(a), fitted(a)], "model 2 holds rows that model 1 holds too"),
        ([distad.merge([fitted(a), fitted(b)]), fitted(b)], "holds rows"),
        ([fitted(a), fitted(b.add_prefix("x"))], "other columns"),
        ([fitted(a), fitted(b, cutoff=4)], "differ in their detector or its parameters"),
        ([fitted(a, "hampel"), fitted(b, "hampel")], "several rounds"),
        ([fitted(a, "histogram"), fitted(b, "histogram")], "agreed bins"),
        ([fitted(a, contamination=0.1)], "scores of all sites"),
        ([fitted(a), fitted(gappy)], "empty cells"),
        ([distad.ZScore()], "not fitted"),
    ]:
        with pytest.raises(distad.InputError, match=message):
            distad.merge(models)


def test_two_sites_exchange_files(run):
    assert "can be merged" in run("fit s0.parquet --detector mahalanobis --model a")
    run("fit s1.parquet --detector mahalanobis --model b")
    assert "--overwrite" in run("merge a b --model b", status=2)
    assert "400 rows of c0, c1, c2" in run("merge a b --model all")
    run("score all s0.parquet s1.parquet --out out --no-report")
    expected = distad.detect(["s0.parquet", "s1.parquet"], "mahalanobis").anomalies
    pd.testing.assert_frame_equal(pd.read_csv("out/anomalies.csv"), expected)
    assert "cannot be merged" in run("fit s0.parquet --model c")
    assert "several rounds" in run("merge c --model d", status=2)
    assert not Path("d").exists()


@pytest.mark.parametrize("name", ["knn", "lof"])
def test_a_neighbour_model_keeps_its_rows_at_their_sites(name, tmp_path, client):
    rows, model = with_outliers(2000, 4), tmp_path / "m"
    paths, where = (
        write_sites(tmp_path, split(rows, [700])),
        {"client": client, "shared_pool": True},
    )
    fitted = distad.fit(paths, name, strategy="distributed-knn", model=model)
    assert model.stat().st_size < 3000
    assert_same_scores(
        distad.load(model, **where).anomaly_score(rows[:9] + 1), fitted.anomaly_score(rows[:9] + 1)
    )
    with pytest.raises(distad.InputError, match="name a `strategy`"):
        distad.score(model, paths)
    options = {"strategy": "distributed-knn", "top": 5, "local": False}
    assert_same_answer(distad.score(model, paths, **options), distad.detect(paths, name, **options))
    as_frame(rows[:600]).to_parquet(paths["s0"])
    with pytest.raises(distad.InputError, match="have changed since"):
        distad.load(model)
    with pytest.raises(distad.InputError, match="fit it on files"):
        distad.make_detector(name).fit(split(rows, [700])).save(model)


def test_files_that_are_not_whole_models_get_a_clear_error(tmp_path, monkeypatch):
    good, path = (STORED / "v1" / "pca.distad").read_bytes(), tmp_path / "m"
    for content, message in [
        (good[:20], "cut short"),
        (good[:-1], "cut short"),
        (good[:-1] + bytes([good[-1] ^ 1]), "has been changed"),
        (good[:12] + b"\x63\0" + good[14:], "format version 99, from a newer distad"),
        (pickle.dumps(print), "not a distad model file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(distad.InputError, match=message):
            distad.load(path)
    monkeypatch.setattr(storage, "MODEL_FORMAT", replace(storage.MODEL_FORMAT, max_bytes=100))
    with pytest.raises(distad.InputError, match="over the limit"):
        distad.load(STORED / "v1" / "pca.distad")


def assert_refused_or_scored(path):
    """The file is refused, or scoring with it gives a result or an `InputError`."""
    try:
        storage.read_model(path)
    except distad.InputError as error:
        assert "is damaged" in str(error) or "cannot be loaded" in str(error)
        return
    probes = pd.DataFrame(json.loads((STORED / "v1" / "expected.json").read_text())["probes"])
    with suppress(distad.InputError), np.errstate(all="ignore"):
        assert len(distad.score(path, probes).scores()) == len(probes)


@settings(max_examples=400)
@given(st.sampled_from(FORMAT_1_PATHS), st.data())
def test_a_model_with_changed_header_bytes_is_refused_or_scores(tmp_path_factory, source, data):
    path, content = tmp_path_factory.getbasetemp() / "fuzzed", source.read_bytes()
    if data.draw(st.booleans(), label="is_current_format"):
        distad.load(source).save(path, allow_rows=True)
        content = path.read_bytes()
    header = bytearray(read_header(content))
    for _ in range(data.draw(st.integers(1, 3))):
        index = data.draw(st.integers(0, len(header) - 1))
        header[index] = data.draw(st.sampled_from(b'019-"[]{,O.'))
    path.write_bytes(replace_header(content, bytes(header)))
    assert_refused_or_scored(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("source", FORMAT_1_PATHS, ids=lambda path: path.stem)
def test_a_model_with_a_changed_value_is_refused_or_scores(source, tmp_path):
    content = source.read_bytes()
    mutations = list_mutations(json.loads(read_header(content)))
    for header in random.Random(0).sample(mutations, 40):
        (tmp_path / "fuzzed").write_bytes(replace_header(content, header))
        assert_refused_or_scored(tmp_path / "fuzzed")


def test_a_model_remembers_the_sites_that_it_lacks(run):
    said = run("fit s0.parquet gone=absent.csv --allow-missing gone --detector zscore --model m")
    assert "Fitted without missing sites: gone" in said
    assert distad.score("m", "s1.parquet").summary["fitted_without"] == ["gone"]


def test_fit_refuses_a_series_detector(run):
    assert "needs `detect` with --time" in run("fit s0.parquet --detector stl --model m", status=2)
