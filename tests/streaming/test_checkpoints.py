"""The files in tests/checkpoints/vN are of format N, and never change.

Run this module to write those of a new format, when it is released.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distad
from distad.config.stream import POLICIES
from distad.streaming import checkpoint
from tests.helpers import assert_same_scores
from tests.streaming.test_stream import (
    POINT_DETECTORS,
    SERIES_DETECTORS,
    SHORT_PERIODS,
    make_anomalous_rows,
    update_in_batches,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "checkpoints"
FIXTURE_PARAMETERS = {name: {} for name in [*POINT_DETECTORS, "ewma", "spot", "surprise"]}
FIXTURE_PARAMETERS["half-space-trees"] = {"n_estimators": 3, "height": 4}
WATCH_OPTIONS = {"detector": "zscore", "time": "t", "cool_down": "2h", "budget": 9, **SHORT_PERIODS}


def make_fixed_rows(start, stop):
    """Rows that do not depend on any library's random number generator."""
    steps = np.arange(start, stop)[:, None]
    return 50 + (steps**2 * [37, 61] % 101) / 50 + 9 * (steps % 59 == 58)


def make_site_rows(start, stop):
    return {"a": make_fixed_rows(start, stop), "b": make_fixed_rows(start + 500, stop + 500)}


def write_source(rows):
    times = pd.date_range("2024-01-01", periods=rows, freq="h")
    pd.DataFrame(make_fixed_rows(0, rows), times, ["p", "q"]).to_csv("s.csv", index_label="t")


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", POINT_DETECTORS + SERIES_DETECTORS)
def test_a_loaded_stream_equals_an_uninterrupted_one(name, policy, tmp_path):
    rows, options = (
        {"a": make_anomalous_rows(700), "b": make_anomalous_rows(700, 1)},
        {"cool_down": 3, **SHORT_PERIODS},
    )
    expected = update_in_batches(distad.Stream(name, policy=policy, **options), rows, [])
    stream, scores, alerts = distad.Stream(name, policy=policy, **options), [], []
    for span in (slice(0, 30), slice(30, 420), slice(420, None)):
        stream.save(tmp_path / "c")
        stream = distad.Stream.load(tmp_path / "c")
        result = update_in_batches(stream, {site: x[span] for site, x in rows.items()}, [])
        scores, alerts = [*scores, result[0]], alerts + result[1]
    np.testing.assert_array_equal(np.vstack(scores), expected[0])
    assert alerts == expected[1]


@pytest.mark.parametrize(
    "directory", sorted(FIXTURE_DIRECTORY.glob("v*")), ids=lambda path: path.name
)
def test_files_of_every_format_version_still_open(directory, tmp_path, monkeypatch):
    expected = json.loads((directory / "expected.json").read_text())
    for name in FIXTURE_PARAMETERS:
        scores = distad.Stream.load(directory / name).update(make_site_rows(130, 220))["b"]
        assert_same_scores(scores[::10], expected[name])
    monkeypatch.chdir(tmp_path)
    shutil.copy(directory / "watch", "c")
    write_source(300)
    resumed = distad.watch("s.csv", once=True, checkpoint="c", **WATCH_OPTIONS)
    assert resumed.summary["rows"] == 170
    assert resumed.alerts["id"].tolist() == expected["watch"]


def test_the_released_format_has_stored_files():
    assert (FIXTURE_DIRECTORY / "v1" / "expected.json").is_file()


def test_files_that_are_not_valid_checkpoints_get_a_clear_error(tmp_path):
    valid, path = (FIXTURE_DIRECTORY / "v1" / "pca").read_bytes(), tmp_path / "c"
    for content, message in [
        (valid[:20], "cut short"),
        (valid[:-1] + bytes([valid[-1] ^ 1]), "has been changed"),
        (valid[:12] + b"\x63\0" + valid[14:], "format version 99, from a newer distad"),
        (b"x,y\n1,2\n", "not a distad checkpoint"),
    ]:
        path.write_bytes(content)
        with pytest.raises(distad.InputError, match=message):
            distad.Stream.load(path)
        with pytest.raises(distad.InputError, match=message):
            distad.watch(tmp_path, checkpoint=path, once=True)
        assert path.read_bytes() == content


def test_a_failed_save_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("the disk is full")

    stream = distad.Stream("zscore")
    stream.save(tmp_path / "c")
    before = (tmp_path / "c").read_bytes()
    stream.update(make_fixed_rows(0, 9))
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="full"):
        stream.save(tmp_path / "c")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


if __name__ == "__main__":
    (directory := FIXTURE_DIRECTORY / f"v{checkpoint.FORMAT_VERSION}").mkdir(parents=True)
    os.chdir(directory)
    expected = {}
    for name, parameters in FIXTURE_PARAMETERS.items():
        stream = distad.Stream(name, **parameters, **SHORT_PERIODS)
        stream.update(make_site_rows(0, 130))
        stream.save(name)
        expected[name] = stream.update(make_site_rows(130, 220))["b"][::10].tolist()
    write_source(130)
    distad.watch("s.csv", once=True, checkpoint="watch", **WATCH_OPTIONS)
    write_source(300)
    alerts = distad.watch("s.csv", once=True, **WATCH_OPTIONS).alerts
    expected["watch"] = alerts["id"][alerts["row"] >= 130].tolist()
    Path("s.csv").unlink()
    Path("expected.json").write_text(json.dumps(expected) + "\n")
