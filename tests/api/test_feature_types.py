"""Dates and categories as features."""

import datetime
from dataclasses import replace
from decimal import Decimal
from typing import ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distad
from distad.detectors.model import with_parameters
from distad.errors import InputError
from distad.io.columns import FeatureTypes
from distad.io.rows import Rows
from distad.serialization import schemas
from distad.sites import run
from tests.helpers import assert_same_scores, open_dataset

MIXED = {"categories": "always", "takes_dates": True}
TIMES = pd.date_range("2024-01-10", periods=60, freq="11h")
SECONDS = np.array([time.replace(tzinfo=datetime.UTC).timestamp() for time in TIMES])
AMOUNTS = np.random.default_rng(0).normal(size=60)


@with_parameters
class DatedHistogram(distad.Histogram):
    traits: ClassVar = replace(distad.Histogram.traits, name="dated-histogram", **MIXED)


@pytest.fixture
def register_schema(monkeypatch):
    for table in ("_SCHEMAS_BY_NAME", "_SCHEMAS_BY_TYPE"):
        monkeypatch.setattr(schemas, table, dict(getattr(schemas, table)))
    schemas.with_schema("dated-histogram")(DatedHistogram)


def load_rows(data, **options):
    with open_dataset(data, **{**MIXED, **options}) as dataset:
        return dataset, Rows.join(run(dataset.rows.collect()))


def write_table(path, **columns):
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path, row_group_size=25)
    elif path.suffix == ".csv":
        pd.DataFrame(columns).to_csv(path, index=False)
    else:
        pd.DataFrame(columns).to_json(path, orient="records", lines=True)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
@pytest.mark.parametrize(
    "pattern", ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M", "%b %d, %Y %I:%M %p", "%Y-%m-%dT%H:%M:%SZ"]
)
def test_text_dates_are_seconds_since_the_epoch(tmp_path, suffix, pattern):
    cells = [*TIMES.strftime(pattern)[:-1], None]
    path = write_table(tmp_path / f"t{suffix}", amount=AMOUNTS, shipped=cells, date=cells)
    dataset, rows = load_rows(path, partition_bytes=500)
    assert (dataset.features, rows.dates, rows.categorical) == (("amount", "shipped"), (1,), ())
    np.testing.assert_array_equal(rows.values[:, 1], [*SECONDS[:-1], np.nan])


def test_typed_dates_survive_a_site_column_and_a_context():
    frame = pd.DataFrame({"plant": ["a", "b"] * 30, "kind": "x", "day": TIMES.date})
    frame["zoned"] = TIMES.tz_localize("UTC").tz_convert("Asia/Tokyo")
    _, rows = load_rows(frame, site_column="plant", context_columns=("kind",))
    expected = np.column_stack([SECONDS // 86_400 * 86_400, SECONDS])
    np.testing.assert_array_equal(rows.values, np.vstack([expected[::2], expected[1::2]]))
    assert rows.dates == rows.take(slice(3)).dates == (0, 1)


def test_dates_are_features_only_for_detectors_that_take_them():
    frame = pd.DataFrame({"amount": AMOUNTS, "shipped": TIMES, "billed": TIMES})
    assert distad.check(frame, "histogram").features == ["amount"]
    assert distad.check(frame, DatedHistogram(), time="billed").features == ["amount", "shipped"]
    assert distad.detect(frame, DatedHistogram()).summary["roles"]["shipped"] == "date"


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/02/2024", "03/04/2024"] * 30, "--date-order"),
        ([*TIMES.strftime("%Y-%m-%d")[:-2], "pending", "soon"], "not valid dates"),
        (["2024-02-28"] * 59 + ["2024-02-30"], "not valid dates"),
        (["2024-02-28 10:00:00"] * 30 + ["2024-02-28 10:00:00Z"] * 30, "time zone"),
    ],
)
def test_unreadable_dates_are_left_out_unless_named(cells, cause):
    frame = pd.DataFrame({"amount": AMOUNTS, "shipped": cells})
    result = distad.detect({"a": frame[:30], "b": frame[30:]}, DatedHistogram())
    (note,) = result.summary["notes"]
    assert result.summary["features"] == ["amount"]
    assert note.startswith("shipped: left out")
    assert cause in note
    with pytest.raises(InputError, match="column 'shipped'"):
        distad.detect(frame, DatedHistogram(), columns="amount,shipped")


@pytest.mark.parametrize("words", [["10-20", "20-30"], ["top 10", "may 5"], ["4711-2", "4711-3"]])
def test_codes_are_not_dates(words):
    assert load_rows(pd.DataFrame({"code": words * 30}))[1].categorical == (0,)


@pytest.mark.parametrize("names", [("shipped", "kind", "size"), ("x0", "x1", "x2")])
@pytest.mark.parametrize("context", [None, "site"])
@pytest.mark.usefixtures("register_schema")
def test_a_saved_model_reads_new_data_as_it_read_its_own(tmp_path, names, context):
    frame = pd.DataFrame(dict(zip(names, [TIMES, ["a", "b"] * 30, [1, 2, 9] * 20], strict=True)))
    options, path = {"categorical": names[2], "context": context}, tmp_path / "model"
    distad.fit({"a": frame}, DatedHistogram(), model=path, **options)
    model = distad.load(path)
    assert (model.dates_, model.categorical_) == ((0,), (1, 2))
    frame.astype({names[2]: float}).iloc[:, ::-1].to_csv(tmp_path / "a.csv", index=False)
    expected = distad.detect({"a": frame}, DatedHistogram(), **options).scores()["score"]
    assert_same_scores(distad.score(path, tmp_path / "a.csv").scores()["score"], expected)


def test_an_estimator_uses_dates_whatever_their_name():
    model = DatedHistogram().fit(pd.DataFrame({"id": range(60), "date": TIMES, "paid": True}))
    assert (model.features_, model.dates_, model.categorical_) == (
        ("id", "date", "paid"),
        (1,),
        (2,),
    )


@pytest.mark.parametrize(
    "spellings",
    [
        [[True, False], ["True", "False"], ["TRUE", " false "], pd.Categorical([True, False])],
        [[1, 20], [1.0, 20.0], ["1", "20.0"], ["+1", "2.0e1"], [Decimal("1.00"), Decimal("20.00")]],
        [[2.5, 1e15], ["2.50", "1000000000000000"], np.array([2.5, 1e15], object)],
        [["a", None], [" a", "N/A"], pd.Categorical(["a", None], ["z", "a"])],
    ],
)
def test_a_category_has_one_hash_in_every_type_of_file(tmp_path, spellings):
    hashes = []
    for cells in spellings:
        columns = {"kind": cells, "amount": [0.5, 1.5]}
        paths = [write_table(tmp_path / name, **columns) for name in ("t.csv", "t.parquet")]
        for data in [pd.DataFrame(columns), *paths]:
            hashes.append(tuple(load_rows(data, categorical="kind")[1].values[:, 0]))
    assert len(set(hashes)) == 1
    assert len(set(hashes[0])) == 2


def test_booleans_among_words_hash_alike_in_every_partition(tmp_path):
    path = write_table(tmp_path / "t.csv", answer=["True", "False"] * 100 + ["maybe"])
    assert len(np.unique(load_rows(path, partition_bytes=200)[1].values)) == 3


def test_a_model_without_respelling_keeps_its_hashes():
    words = np.array(["True", "1.0", "other"], object)
    types = replace(
        distad.Entropy().fit(pd.DataFrame({"a": words})).get_feature_types(), is_respelled=False
    )
    _, rows = load_rows(pd.DataFrame({"a": words}), fitted_types=types)
    np.testing.assert_array_equal(rows.values[:, 0], pd.util.hash_array(words) >> np.uint64(12))


def test_models_with_two_spellings_of_a_category_do_not_merge():
    frame = pd.DataFrame({"answer": ["True", "no"] * 5})
    earlier = distad.ChiSquare()
    raw = FeatureTypes(categorical=(0,), is_respelled=False)
    with open_dataset(frame, categories="always", fitted_types=raw) as dataset:
        earlier.fit_dataset(dataset)
    del earlier.respells_categories_
    assert not distad.merge([earlier]).get_feature_types().is_respelled
    with pytest.raises(InputError, match="model 1 has a category such as True"):
        distad.merge([earlier, distad.ChiSquare().fit(frame[1:])])


def test_lists_and_binary_data_are_left_out(tmp_path):
    columns = {"kind": ["a", "b"] * 30, "tags": [["x"]] * 60, "blob": [b"\xff"] * 60}
    for data in (pa.table(columns), write_table(tmp_path / "t.parquet", **columns)):
        summary = distad.detect(data, "entropy").summary
        assert summary["features"] == ["kind"]
        assert [note.partition(":")[0] for note in summary["notes"]] == ["tags", "blob"]
        with pytest.raises(InputError, match="column 'blob' holds binary"):
            distad.detect(data, "entropy", columns="blob")


def test_categorical_makes_a_category_of_any_column():
    frame = pd.DataFrame({"store_id": [1, 3] * 29 + [2, 3], "amount": 1.0, "note": "x"})
    result = distad.detect(frame, "histogram", categorical="STORE_ID", top=1)
    assert result.summary["features"] == ["store_id", "amount"]
    assert result.anomalies[["row", "reason"]].to_numpy().tolist() == [[58, "store_id rare"]]


def test_a_matrix_is_scored_with_the_categories_of_the_fit():
    matrix = np.array([[1.0], [3.0]] * 29 + [[2.0], [3.0]])
    assert distad.fit(matrix, "histogram", categorical="x0").anomaly_score(matrix).argmax() == 58


@pytest.mark.parametrize(
    "call",
    [
        lambda frame, **options: distad.detect(frame, "zscore", **options),
        lambda frame, **options: distad.detect(frame, time="time", **options),
        lambda frame, **options: distad.compare(frame, ["histogram", "pca"], **options),
        lambda frame, **options: distad.correlate({"a": frame, "b": frame}, time="time", **options),
        lambda frame, **options: distad.Stream(**options),
    ],
)
def test_categorical_is_refused_where_there_are_no_categories(call):
    with pytest.raises(InputError, match="takes no categories"):
        call(pd.DataFrame({"time": TIMES, "amount": AMOUNTS}), categorical="amount")
