"""Tables in memory: their index, their libraries, their types and their labels."""

import pickle

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import distad
from tests.helpers import adapt_rows_to_detector, assert_same_scores, parametrize_detectors
from tests.io.test_layouts import FRAME, NUMBERS, OUTLIER_ROW, compute_zscores

ZSCORES = compute_zscores(NUMBERS)


@pytest.mark.parametrize("options", [{}, {"site_column": "plant"}, {"time": "time"}])
def test_scores_have_the_index_of_a_filtered_frame(options, placement):
    frame = FRAME.assign(time=FRAME.index)[FRAME["count"] > 900].sample(frac=1, random_state=0)
    scores = distad.detect(frame, partition_bytes=1500, **options, **placement).scores()
    assert scores.index.equals(frame.index)
    assert frame.assign(score=scores["score"])["score"].idxmax() == OUTLIER_ROW


def test_scores_keep_an_index_that_is_the_time():
    frame = NUMBERS.set_axis(pd.date_range("2024", periods=len(NUMBERS), name="day"))
    assert distad.detect(frame, time="day").scores().index.equals(frame.index)


def test_scores_of_several_frames_have_their_indexes():
    scores = distad.detect(dict(list(FRAME.groupby("plant"))), "zscore").scores()
    assert_same_scores(FRAME.assign(score=scores["score"])["score"], ZSCORES)


def read_eight_files(directory):
    wide = FRAME.assign(**{f"note{i}": "x" * 40 for i in range(8)}).set_axis(FRAME.index + 0.0)
    for index in range(8):
        wide[15 * index : 15 * index + 15].to_parquet(directory / f"{index}.parquet")
    return dd.read_parquet(directory)


DASK_FRAMES = {
    "shuffled": lambda _: dd.from_pandas(FRAME, 4).shuffle("count"),
    "sorted": lambda _: dd.from_pandas(FRAME, 4).sort_values("heat"),
    "files": read_eight_files,
    "projected files": lambda directory: read_eight_files(directory)[list(NUMBERS)],
}


@pytest.mark.parametrize("name", DASK_FRAMES)
def test_scores_of_a_dask_frame_have_the_index_of_the_scored_rows(name, tmp_path, placement):
    frame, scheduler = DASK_FRAMES[name](tmp_path), placement.get("client", "threads")
    scores = distad.detect(frame, "zscore", **placement).scores()
    assert scores.npartitions == frame.npartitions
    assert_same_scores(scores["score"].compute(scheduler=scheduler).sort_index(), ZSCORES)
    model = distad.make_detector("knn").fit(FRAME.iloc[::2])
    scores = model.anomaly_score(frame).compute(scheduler="threads")
    assert_same_scores(scores.sort_index(), model.anomaly_score(FRAME))


REVERSED = pa.table(FRAME.iloc[:, ::-1])
ARROW_STREAMS = {
    "polars": lambda: pl.from_arrow(REVERSED),
    "polars categorical": lambda: pl.from_arrow(REVERSED).cast({"plant": pl.Categorical}),
    "polars lazy": lambda: pl.from_arrow(REVERSED).lazy(),
    "duckdb": lambda: duckdb.from_arrow(REVERSED),
    "dataset": lambda: pyarrow.dataset.dataset(REVERSED),
    "reader": lambda: REVERSED.to_reader(max_chunksize=7),
    "batch": lambda: REVERSED.to_batches()[0],
}


@pytest.mark.parametrize("name", ARROW_STREAMS)
def test_arrow_streams_match_columns_by_name(name, placement):
    create_stream = ARROW_STREAMS[name]
    result = distad.detect(create_stream(), "zscore", partition_bytes=1500, **placement)
    assert_same_scores(result.scores()["score"], ZSCORES)
    assert result.anomalies["plant"][0] == FRAME["plant"][OUTLIER_ROW]
    assert_same_scores(distad.ZScore().fit(NUMBERS).anomaly_score(create_stream()), ZSCORES)
    fitted = distad.ZScore().fit(create_stream(), **placement)
    assert_same_scores(fitted.anomaly_score(NUMBERS), ZSCORES)


def test_polars_series_and_nested_columns():
    result = distad.detect(pl.Series("flow", FRAME["flow"]), "zscore")
    assert result.anomalies["reason"].tolist() == ["flow high"]
    nested = pl.from_arrow(REVERSED).with_columns(tags=pl.lit(["a"]), raw=pl.lit(b"b"))
    assert distad.detect(nested, "zscore").anomalies["tags"][0].tolist() == ["a"]


@parametrize_detectors(len(FRAME), lambda traits: traits.categories == "never")
def test_an_estimator_takes_every_column_as_a_feature(name):
    frame = (
        (NUMBERS + 50)
        .set_axis(["time", "class", "user_id"], axis=1)
        .assign(on=FRAME["count"] > 999)
    )
    matrix = frame.to_numpy(float)
    fitted = distad.make_detector(name).fit(frame)
    assert fitted.feature_names_in_.tolist() == list(frame)
    by_position = distad.make_detector(name).fit(matrix)
    assert_same_scores(fitted.anomaly_score(frame), by_position.anomaly_score(matrix))
    assert_same_scores(fitted.anomaly_score(frame[:9]), by_position.anomaly_score(frame[:9]))


def test_an_estimator_names_the_text_that_it_leaves_out(caplog):
    distad.ZScore().fit(FRAME)
    assert "leaves out columns that are not numbers: plant" in caplog.text


def test_sparse_matrices_are_read_with_their_zeros(placement):
    categories = FRAME[["plant"]].assign(band=FRAME["count"] // 500)
    pipeline = make_pipeline(OneHotEncoder(), distad.Auto()).fit(categories)
    sparse = pipeline[0].transform(categories)
    expected = distad.Auto().fit(sparse.toarray()).score_samples(sparse.toarray())
    assert_same_scores(pipeline.score_samples(categories), expected)
    assert_same_scores(-distad.detect(sparse.todok(), **placement).scores()["score"], expected)
    with pytest.raises(distad.InputError, match="sparse matrix of 10,000,000,000 cells"):
        distad.Auto().fit(scipy.sparse.eye_array(100_000))


@pytest.mark.parametrize("dtype", [float, int])
def test_masked_cells_are_missing_values(dtype, placement):
    values, mask = NUMBERS.to_numpy(dtype, copy=True), np.zeros(NUMBERS.shape, bool)
    values[3, 1], mask[3, 1] = -9999, True
    masked, with_nan = np.ma.array(values, mask=mask), np.where(mask, np.nan, values)
    expected = distad.ZScore().fit(with_nan).anomaly_score(with_nan)
    assert_same_scores(distad.detect(masked, "zscore", **placement).scores()["score"], expected)
    assert_same_scores(distad.ZScore().fit(masked).anomaly_score(masked), expected)


SMALL_INTEGERS = pd.DataFrame({"n": np.random.default_rng(1).normal(0, 5, 600).astype(np.int64)})
SMALL_INTEGERS.loc[400, "n"] = 100
LARGE_INTEGERS = SMALL_INTEGERS + 2**60


@pytest.mark.parametrize("form", ["frame", "array", "unsigned", "text", "csv", "parquet", "jsonl"])
def test_a_spike_among_large_integers_is_found(form, tmp_path, placement):
    LARGE_INTEGERS.to_csv(tmp_path / "t.csv", index=False)
    LARGE_INTEGERS.to_parquet(tmp_path / "t.parquet")
    LARGE_INTEGERS.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    in_memory = {"frame": LARGE_INTEGERS, "array": LARGE_INTEGERS.to_numpy()}
    in_memory["unsigned"] = LARGE_INTEGERS.astype(np.uint64) + np.uint64(2**63)
    in_memory["text"] = LARGE_INTEGERS.astype(str)
    data = in_memory.get(form, tmp_path / f"t.{form}")
    result = distad.detect(data, "zscore", partition_bytes=2500, **placement)
    assert_same_scores(result.scores()["score"], compute_zscores(SMALL_INTEGERS))
    assert "subtracted" in result.summary["notes"][0]


@parametrize_detectors(len(SMALL_INTEGERS), lambda traits: not traits.counts_only)
def test_a_model_of_large_integers_scores_new_rows_on_the_same_scale(name, tmp_path):
    normal = LARGE_INTEGERS[:400].assign(other=adapt_rows_to_detector(name, np.arange(400.0) % 7))
    distad.make_detector(name).fit(normal).save(tmp_path / "model")
    new_rows = pd.DataFrame({"n": [2**60 + 1, 2**60 + 100], "other": [3, 3]})
    model = distad.load(tmp_path / "model")
    scores = model.anomaly_score(new_rows)
    assert scores[1] > scores[0]
    assert_same_scores(model.anomaly_score(new_rows.to_numpy()), scores)
    assert_same_scores(distad.score(model, new_rows[1:]).scores()["score"], scores[1:])


@pytest.mark.parametrize(
    "options", [{}, {"time": "time"}, {"detector": "knn", "strategy": "distributed-knn"}]
)
def test_a_result_can_be_pickled(options, placement):
    sites = dict(list(FRAME.assign(time=FRAME.index).groupby("plant")))
    result = distad.detect(sites, top=3, report=True, **options, **placement)
    restored = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(result))))
    assert type(restored) is type(result)
    assert (repr(restored), restored.summary) == (repr(result), result.summary)
    pd.testing.assert_frame_equal(restored.anomalies, result.anomalies)
    pd.testing.assert_frame_equal(restored.traffic, result.traffic)
    pd.testing.assert_frame_equal(restored.scores(), result.scores())


def test_a_result_whose_files_are_gone_is_pickled_without_scores(tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    result = distad.detect(tmp_path, "knn", top=2)
    result._dataset.rows.session.runner._kept.clear()
    (tmp_path / "t.parquet").unlink()
    restored = pickle.loads(pickle.dumps(result))
    assert len(restored.anomalies) == 2
    with pytest.raises(distad.InputError, match=r"pickled without its scores: .*t\.parquet"):
        restored.scores()


IS_ANOMALY = (ZSCORES > 2) | (FRAME.index % 17 == 0)


@pytest.mark.parametrize(
    ("anomaly", "normal", "truth"),
    [
        ("Yes", "No", IS_ANOMALY),
        ("spam", "ham", IS_ANOMALY),
        ("attack", "normal", ~IS_ANOMALY),
        (True, False, ~IS_ANOMALY),
    ],
)
def test_a_label_may_be_any_two_values(anomaly, normal, truth, placement):
    frame = FRAME.assign(outcome=np.where(truth, anomaly, normal))
    options = {"label": "outcome", "site_column": "plant", "partition_bytes": 1500}
    summary = distad.detect(frame, "zscore", **options, **placement).summary
    assert summary["metrics"]["auroc"] == pytest.approx(roc_auc_score(truth, ZSCORES))
    assert summary["notes"] == [f"outcome: took {str(anomaly).lower()!r} for anomalies"]


@pytest.mark.parametrize(
    ("values", "message"),
    [("abc", "more than two values"), ("ab", "one is rarer or means anomaly")],
)
def test_an_unusable_label_says_what_it_needs(values, message):
    with pytest.raises(distad.InputError, match=message):
        distad.detect(FRAME.assign(outcome=np.resize(list(values), len(FRAME))), label="outcome")
