"""Identifiers and bands, which are recognised by their values, and the roles in the summary."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distad
from distad.errors import InputError
from distad.io.counters import PowerSums
from distad.io.profiles import DistinctCount
from distad.io.text import hash_categories
from distad.sites import driver
from tests.helpers import open_dataset, start_pinned_cluster

ROW_COUNT = 600
RNG = np.random.default_rng(0)
LOADS = RNG.normal(size=ROW_COUNT)
IDENTIFIERS = {
    "counter": np.arange(ROW_COUNT),
    "shuffled": RNG.permutation(ROW_COUNT) + 2**60,
    "negative": -np.arange(ROW_COUNT),
    "restarting": np.concatenate([np.arange(length) for length in (320, 200, 80)]),
    "filtered": np.sort(RNG.choice(3 * ROW_COUNT, ROW_COUNT, replace=False)),
    "blocks": np.concatenate([np.arange(300), np.arange(300) + 10**6]),
    "padded": [f"{number:03}" for number in range(ROW_COUNT)],
    "PolicyNumber": RNG.choice(900_000, ROW_COUNT, replace=False) + 100_000,
    "level_0": np.tile(np.arange(50), 12),
    "token": [str(uuid.UUID(bytes=RNG.bytes(16))) for _ in range(ROW_COUNT)],
    "remark": [f"call back {index % 560}" for index in range(ROW_COUNT)],
}
MEASUREMENTS = {
    "fnlwgt": RNG.gamma(3, 60_000, ROW_COUNT).astype(int),
    "sorted": np.sort(RNG.integers(0, ROW_COUNT, ROW_COUNT)),
    "uniform": RNG.integers(0, 10**6, ROW_COUNT),
    "Number of children": RNG.poisson(2, ROW_COUNT),
    "copy number": RNG.lognormal(8, 1.5, ROW_COUNT).astype(int),
    "NO": RNG.integers(0, 2000, ROW_COUNT),
    "hour": np.arange(ROW_COUNT) % 24,
    "rounded": RNG.integers(0, 200, ROW_COUNT) * 10,
    "product": [f"p{code}" for code in RNG.integers(0, 400, ROW_COUNT)],
}
TABLE = pd.DataFrame({"load": LOADS, **IDENTIFIERS, **MEASUREMENTS})
SPLITS = {
    "whole": lambda: TABLE,
    "blocks": lambda: {"a": TABLE[:320], "b": TABLE[320:599], "c": TABLE[599:], "d": TABLE[:0]},
    "interleaved": lambda: {f"s{start}": TABLE[start::7] for start in range(7)},
}


def assert_identifiers_left_out(checked):
    assert checked.features == ["load", *MEASUREMENTS]
    assert [note.partition(":")[0] for note in checked.notes] == list(IDENTIFIERS)
    assert all("--columns" in note for note in checked.notes)


@pytest.mark.parametrize("split", SPLITS)
def test_identifiers_are_left_out_under_any_split(split):
    assert_identifiers_left_out(distad.check(SPLITS[split](), "entropy"))


@pytest.mark.parametrize("writer", ["csv", "parquet"])
def test_identifiers_are_left_out_of_files(tmp_path, writer):
    path = tmp_path / f"table.{writer}"
    getattr(TABLE, f"to_{writer}")(path, index=False)
    assert_identifiers_left_out(distad.check(path, "entropy", partition_bytes=20_000))


def test_a_tiny_pinned_site_sends_no_profile(tmp_path, monkeypatch):
    paths = {"a": tmp_path / "a.csv", "b": tmp_path / "b.csv"}
    TABLE[:-1].to_csv(paths["a"], index=False)
    TABLE[-1:].to_csv(paths["b"], index=False)
    row_counts, decode = set(), driver.decode

    def record_reply(*arguments):
        reply = decode(*arguments)
        row_counts.update([reply.row_count] if hasattr(reply, "texts") else [])
        return reply

    monkeypatch.setattr(driver, "decode", record_reply)
    with start_pinned_cluster(paths) as client:
        with pytest.raises(InputError, match="fewer than 5 rows"):
            distad.detect(paths, "zscore", client=client)
        assert row_counts == {0, ROW_COUNT - 1}
        assert_identifiers_left_out(distad.check(paths, "entropy", client=client, allow_rows=True))


def test_identifiers_stay_if_named_or_alone_or_given_to_an_estimator():
    frame = TABLE[["counter", "load"]]
    assert distad.fit(frame, "zscore").features_ == ("load",)
    assert distad.fit(frame, "zscore", columns="counter,load").n_features_in_ == 2
    assert distad.fit(frame, "histogram", categorical="counter").n_features_in_ == 2
    assert distad.fit(frame[["counter"]], "histogram").features_ == ("counter",)
    assert distad.ZScore().fit(frame).n_features_in_ == 2
    assert distad.fit(TABLE[["shuffled", "fnlwgt"]].to_numpy(), "zscore").n_features_in_ == 2


def test_a_counter_is_not_a_series():
    frame = TABLE[["counter", "load"]].assign(time=pd.date_range("2024", periods=600, freq="h"))
    assert distad.check(frame, time="time").features == ["load"]


def test_a_plain_counter_and_skewed_amounts_take_no_further_round():
    def count_rounds(names):
        with open_dataset(TABLE[names], finds_identifiers=True) as dataset:
            return dataset.rows.session.ledger.rounds

    rounds = count_rounds(["load"])
    assert count_rounds(["load", "counter", "copy number", "Number of children"]) == rounds
    assert count_rounds(["load", "filtered", "restarting"]) == rounds + 1


def test_power_sums_omit_most_cells():
    sums = PowerSums.from_integers(np.array([0, 1, 1, 30, 32, 35, 40]))
    assert (sums.cell_count, sums.sums) == (7, tuple(10**power + 11**power for power in range(5)))


@pytest.mark.parametrize("count", [1, 20, 1000, 50_000])
def test_the_distinct_count_is_close(count):
    hashes = hash_categories(pa.array([*map(str, range(count)), "", "0"]))
    distinct = DistinctCount.from_hashes(hashes)
    assert distinct.cell_count == count + 1
    assert distinct.estimate_count() == pytest.approx(count, rel=0.12)


BANDS = {
    "age": ["2 years", "3 years", "4 years", "more than 7"] * 25,
    "balance": ["< 100 DM", "< 100 DM", "100 DM", ">= 1000 DM"] * 25,
    "cars": ["1", "2"] * 49 + ["2", "more than 3"],
    "doors": ["2", "4"] * 30 + ["many"] * 40,
}


@pytest.mark.parametrize("name", BANDS)
@pytest.mark.parametrize("partition_bytes", [300, None])
def test_bands_are_categories(tmp_path, name, partition_bytes):
    frame = pd.DataFrame({"load": LOADS[:100], name: BANDS[name]})
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    result = distad.detect(path, "entropy", partition_bytes=partition_bytes)
    expected = distad.detect(frame.astype({name: "category"}), "entropy")
    assert result.summary["roles"][name] == "category"
    np.testing.assert_allclose(result.scores()["score"], expected.scores()["score"])
    summary = distad.detect(path, "zscore", partition_bytes=partition_bytes).summary
    assert (summary["features"], summary["notes"][0].partition(":")[0]) == (["load"], name)


@pytest.mark.parametrize(
    "cells",
    [
        [*map(str, range(0, 990, 10)), "more than 1000"],
        [*map(str, range(0, 500, 10)), *["offline"] * 50],
        ["1", "2", "3"] * 33 + ["2O"],
    ],
)
@pytest.mark.parametrize("detector", ["zscore", "entropy"])
def test_numbers_with_bad_cells_stop_the_run(tmp_path, cells, detector):
    pd.DataFrame({"load": LOADS[:100], "size": cells}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match="column 'size'"):
        distad.detect(tmp_path / "t.csv", detector, partition_bytes=300)


def test_the_summary_has_the_role_of_every_column():
    frame = TABLE[["load", "counter", "product", "hour", "fnlwgt"]].assign(
        paid=LOADS > 0,
        user_id=1,
        truth=LOADS > 2,
        changepoint=0.0,
        at=pd.date_range("2024", periods=ROW_COUNT, freq="h"),
        plant=["a", "b"] * 300,
        pump=["x", "y", "z"] * 200,
        tags=[["x"]] * ROW_COUNT,
    )
    options = {"label": "truth", "time": "at", "key": "pump", "site_column": "plant"}
    summary = distad.detect(
        frame, "entropy", context="paid:each", ignore="fnlwgt", **options
    ).summary
    assert summary["roles"] == {
        **{"load": "number", "counter": "identifier", "product": "category", "hour": "number"},
        **{"fnlwgt": "ignored", "paid": "context", "user_id": "identifier", "truth": "label"},
        **{"changepoint": "label", "at": "time", "plant": "site", "pump": "key", "tags": "unused"},
    }
    assert list(summary["roles"]) == list(frame)
    assert distad.detect(frame[["paid"]], "entropy").summary["roles"] == {"paid": "flag"}
