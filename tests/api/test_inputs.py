"""Files as people save them, and every kind of table."""

import gzip

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distad
from tests.helpers import as_frame, assert_same_scores, with_outliers

FRAME = as_frame(np.round(with_outliers(120, 3), 4)).assign(note="plain")
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
EXPECTED = distad.ZScore().fit(FRAME).anomaly_score(FRAME)


def compute_scores(data, **options):
    return distad.detect(data, "zscore", **options).scores()["score"]


SAVES = {
    "semicolons.csv": CLEAN.replace(",", ";").encode(),
    "tabs.tsv": CLEAN.replace(",", "\t").encode(),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode(),
    "old-mac.csv": CLEAN.replace("\n", "\r").encode(),
    "blanks.csv": ("\n" + CLEAN.replace("plain\n", "plain\n\n  \n", 9) + ",,,\n").encode(),
    "quoted.csv": CLEAN.replace("plain", '"two\nlines, ""quoted"""').encode(),
    "spaces.csv": CLEAN.replace(",", " , ").encode(),
    "UPPER.CSV": CLEAN.upper().encode(),
    "reordered.csv": FRAME.iloc[:, ::-1].to_csv(index=False).encode(),
    "indexed.csv": FRAME.to_csv().encode(),
    "trailing.csv": CLEAN.replace("\n", ",\n").encode(),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", SAVES)
@pytest.mark.parametrize("partition_bytes", [None, 1500])
def test_ordinary_saves_give_the_clean_result(name, partition_bytes, tmp_path):
    (tmp_path / name).write_bytes(SAVES[name])
    result = distad.detect(tmp_path / name, "zscore", partition_bytes=partition_bytes)
    assert_same_scores(result.scores()["score"], EXPECTED)
    assert result.scores()["row"].tolist() == list(range(120))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,x\n5,6\n", r"bad.csv, line 3: column 'b' has text"),
        ("a,b\n1,2\n3\n", "line 3: 1 fields"),
        ('a,b\n1,"2\n3,4\n', "quote that never closes"),
        ("10,50,90\n1.5,2.5,0.5\n1.25,2,1\n", "header=True or header=False"),
        ("a,A\n1,2\n", "two columns named"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        ("id\nx\n", "no numeric feature"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(content, message, tmp_path):
    (tmp_path / "bad.csv").write_text(content)
    with pytest.raises(distad.InputError, match=message):
        distad.detect(tmp_path / "bad.csv")


def test_files_of_one_site_share_columns_by_name(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,n/a\n2,5\n")
    pd.DataFrame({" Y": [6.0], "X": [1.5]}).to_parquet(tmp_path / "b.parquet")
    result = distad.detect(tmp_path, "zscore")
    assert_same_scores(result.scores()["score"], compute_scores([[1, np.nan], [2, 5], [1.5, 6]]))
    assert result.scores()["row"].tolist() == [0, 1, 0]
    (tmp_path / "c.csv").write_text("x\n1\n")
    with pytest.raises(distad.InputError, match=r"c\.csv has no column 'y'"):
        distad.detect(tmp_path)


def test_two_sites_with_one_name_are_an_error(tmp_path):
    with pytest.raises(distad.InputError, match="two sites are named 'a'"):
        distad.detect([tmp_path / "a.csv", tmp_path / "other" / "a.parquet"])


def test_bookkeeping_columns_are_left_out():
    frame = FRAME.assign(id=range(120), timestamp=range(120), label=0, userId=1, valid=1.0)
    summary = distad.detect(frame, ignore="c2").summary
    assert summary["features"] == ["c0", "c1", "note", "valid"]
    assert summary["left_out"] == ["c2", "id", "timestamp", "label", "userId"]


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_parquet_is_read_in_bounded_partitions(row_group_size, tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet", row_group_size=row_group_size)
    assert_same_scores(compute_scores(tmp_path / "t.parquet", partition_bytes=640), EXPECTED)


def test_tables_in_memory():
    matrix = FRAME.drop(columns="note").to_numpy()
    for table in (matrix, matrix.tolist(), pa.table(FRAME), FRAME.convert_dtypes()):
        assert_same_scores(compute_scores(table), EXPECTED)


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("name", ["zscore", "knn"])
def test_dask_tables_get_lazy_scores_aligned_with_their_partitions(name, on_cluster, request):
    where = {"client": request.getfixturevalue("client")} if on_cluster else {}
    scheduler = {"scheduler": where.get("client", "threads")}
    table = dd.from_pandas(FRAME.set_axis(range(1000, 1120)), npartitions=3)
    expected = distad.make_detector(name).fit(FRAME).anomaly_score(FRAME)
    scores = distad.detect(table, name, top=3, **where).scores()
    estimated = distad.make_detector(name).fit(table, **where).anomaly_score(table)
    assert scores.divisions == estimated.divisions == table.divisions
    joined = table.assign(a=scores["score"], b=estimated).compute(**scheduler)
    assert_same_scores(joined["a"], expected)
    assert_same_scores(joined["b"], expected)


def test_a_dask_array_is_a_table():
    matrix = da.from_array(FRAME.drop(columns="note").to_numpy(), chunks=(50, 2))
    assert_same_scores(compute_scores(matrix).compute(), EXPECTED)


@pytest.mark.parametrize("name", ["mahalanobis", "knn"])
def test_a_site_column_splits_one_table(name):
    frame = FRAME.assign(plant=np.tile(["x", "y", "z"], 40))
    options = {"top": 6, "keep": "c0", "strategy": "data-exchange"}
    result = distad.detect(frame, name, site_column="plant", partition_bytes=2000, **options)
    apart = distad.detect(dict(list(FRAME.groupby(frame["plant"]))), name, **options)
    same = ["site", "verdict", "reason", "c0"]
    assert result.anomalies[same].equals(apart.anomalies[same])
    assert result.anomalies["c0"].tolist() == frame["c0"][result.anomalies["row"]].tolist()
    assert result.scores()["site"].tolist() == frame["plant"].tolist()
    assert_same_scores(result.scores()["score"], distad.detect(FRAME, name).scores()["score"])


def test_a_sample_is_the_same_under_any_split():
    options = {"strategy": "data-exchange", "sample": 40, "seed": 3, "local": False}
    whole = distad.detect({"a": FRAME}, "zscore", **options, keep=[])
    parts = distad.detect({"a": FRAME[:11], "b": FRAME[11:]}, "zscore", **options)
    assert_same_scores(parts.scores()["score"], whole.scores()["score"])
    assert (parts.summary["traffic"]["rows"], parts.summary["exact"]) == (40, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "`top` must be"),
        ({"top": 3, "contamination": 0.1}, "not both"),
        ({"top": 3, "alpha": 0.1}, "`alpha` is a threshold too"),
        ({"contamination": 0.9}, "at most 0.5"),
        ({"strategy": "gossip"}, "`strategy` must be one of"),
        ({"sample": 5}, "only to strategy='data-exchange'"),
        ({"columns": "nope"}, "no column 'nope'"),
        ({"columns": "c0,note", "detector": "zscore"}, "'note' holds text, not numbers"),
        ({"label": "c0"}, "must hold only 1"),
        ({"tops": 3}, "no parameter 'tops'"),
        ({"detector": "magic"}, "no detector 'magic'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(distad.InputError, match=message):
        distad.detect(FRAME, **options)
