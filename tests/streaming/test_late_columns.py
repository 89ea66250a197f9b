"""A column that is empty in a stream's first rows is watched once it has values."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distad
from distad.streaming import file_reader
from tests.streaming.test_checkpoints import FIXTURE_DIRECTORY
from tests.streaming.test_stream import POINT_DETECTORS, SERIES_DETECTORS, update_in_batches

DETECTORS = POINT_DETECTORS + SERIES_DETECTORS
ROW_COUNT, LATE_SPIKE = 2400, 2200


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_frame(start, seed=0):
    """`late` has values from row `start`. Column `p` has a spike in the warm-up of `late`."""
    values = 50 + np.random.default_rng(seed).normal(size=(ROW_COUNT, 3)).round(4)
    frame = pd.DataFrame(values, columns=["p", "q", "late"])
    frame.loc[: start - 1, "late"] = np.nan
    frame.loc[max(start + 20, 800), "p"] += 25
    frame.loc[LATE_SPIKE, "late"] += 25
    return frame


def assert_spikes_found(alerts, start):
    reasons = alerts.set_index("row")["reason"]
    assert reasons[LATE_SPIKE].startswith("late high")
    assert reasons[max(start + 20, 800)].startswith("p high")
    assert len(alerts) <= 0.02 * ROW_COUNT


def write_json_lines(frame, path):
    """Empty cells become absent keys."""
    records = ({k: x for k, x in row.items() if pd.notna(x)} for row in frame.to_dict("records"))
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("start", [15, 200, 1200])
@pytest.mark.parametrize("detector", DETECTORS)
def test_watch_and_stream_find_a_spike_in_a_late_column(detector, start):
    frame = make_frame(start)
    frame.to_csv("s.csv", index=False)
    result = distad.watch("s.csv", detector, once=True)
    assert result.summary["features"] == ["p", "q", "late"]
    assert_spikes_found(result.alerts, start)
    assert result.alerts.set_index("row")["values"][LATE_SPIKE] == frame.loc[LATE_SPIKE].to_dict()
    stream = distad.Stream(detector)
    stream.update(frame[:12].assign(late=None))
    stream.update(frame[12:])
    columns = ["row", "score", "limit", "reason"]
    pd.testing.assert_frame_equal(stream.alerts[columns], result.alerts.query("row >= 12")[columns])


@pytest.mark.parametrize("detector", POINT_DETECTORS)
def test_a_column_that_starts_early_joins_the_shared_model(detector):
    """The reference is a stream that has had the column from its first row."""
    frame, stream = make_frame(15), distad.Stream(detector)
    stream.update(frame[:15][["p", "q"]])
    expected = distad.Stream(detector).update(frame.to_numpy())
    np.testing.assert_array_equal(stream.update(frame[15:]), expected[15:])


@pytest.mark.parametrize("detector", POINT_DETECTORS)
def test_a_later_column_leaves_the_model_of_the_others_unchanged(detector):
    """The reference is two independent streams. With `limit`, no score is rescaled."""
    frame = make_frame(1200)
    expected = distad.Stream(detector).update(frame[["p", "q"]])
    late_scores = distad.Stream(detector).update(frame[["late"]][1200:])
    expected[1200:] = np.fmax(expected[1200:], late_scores)
    for rows in (frame, frame.to_numpy()):
        np.testing.assert_array_equal(distad.Stream(detector, limit=9).update(rows), expected)


@pytest.mark.parametrize("start", [15, 200, 1200])
@pytest.mark.parametrize("detector", DETECTORS)
def test_late_columns_survive_checkpoints_at_several_sites(detector, start):
    frames = {"a": make_frame(start), "b": make_frame(start + 10, 1), "c": make_frame(0, 2)}
    frames["c"]["late"] = np.nan
    streams, results = [distad.Stream(detector), distad.Stream(detector)], []
    for stream in streams:
        stream.update({site: frame[:12][["p", "q"]] for site, frame in frames.items()})
    expected = update_in_batches(
        streams[0], {site: frame[12:] for site, frame in frames.items()}, []
    )
    stream, edges = streams[1], sorted([12, start + 5, 250, start + 300, ROW_COUNT])
    for span in map(slice, edges, edges[1:], strict=False):
        stream.save("state")
        stream = distad.Stream.load("state")
        results.append(
            update_in_batches(stream, {site: x[span] for site, x in frames.items()}, [3])
        )
    np.testing.assert_array_equal(np.vstack([scores for scores, _ in results]), expected[0])
    assert [alert for _, alerts in results for alert in alerts] == expected[1]
    alerts = pd.DataFrame(expected[1])
    assert_spikes_found(alerts.query("site == 'a'"), start)
    assert_spikes_found(alerts.query("site == 'b'"), start + 10)


@pytest.mark.parametrize("detector", ["half-space-trees", "mahalanobis", "ewma"])
@pytest.mark.parametrize("start", [15, 1200])
def test_dask_workers_watch_a_late_column_across_a_checkpoint(detector, start, client):
    frames, alerts = {"a": make_frame(start), "b": make_frame(start, 1)}, []
    options = {"detector": detector, "once": True}
    for stop in (12, start + 100, ROW_COUNT):
        frames["a"][:stop].to_csv("a.csv", index=False)
        write_json_lines(frames["b"][:stop], "b.jsonl")
        remote = {"client": client, "shared_pool": True, "checkpoint": "state"}
        distad.watch(["a.csv", "b.jsonl"], on_alert=alerts.append, **options, **remote)
    expected = distad.watch(["a.csv", "b.jsonl"], **options).alerts
    pd.testing.assert_frame_equal(pd.DataFrame(alerts), expected)
    for site in frames:
        assert_spikes_found(expected[expected["site"] == site], start)


@pytest.mark.parametrize("detector", POINT_DETECTORS)
def test_a_column_may_start_late_at_one_site_only(detector):
    stream = distad.Stream(detector)
    stream.update({"a": make_frame(0), "b": make_frame(1200, 1)})
    assert_spikes_found(stream.alerts.query("site == 'a'"), 0)
    assert_spikes_found(stream.alerts.query("site == 'b'"), 1200)


@pytest.mark.parametrize("detector", [None, "zscore", "half-space-trees"])
@pytest.mark.parametrize("start", [15, 300])
def test_the_only_numeric_column_may_start_late(detector, start):
    frame = make_frame(start)[["late"]].assign(host="web")
    frame.to_csv("s.csv", index=False)
    stream = distad.Stream(detector)
    stream.update(frame[:12].assign(late=None))
    stream.update(frame[12:])
    for alerts in (stream.alerts, distad.watch("s.csv", detector, once=True).alerts):
        assert alerts.set_index("row")["reason"][LATE_SPIKE] == "late high"


def test_late_columns_that_start_together_share_a_model():
    frame = make_frame(1200)
    frame["twin"] = frame["late"] + 0.01 * frame["q"].to_numpy()[::-1]
    frame["sparse"] = frame["q"].where(frame.index % 3 == 0)[1300:]
    frame.loc[1800, "twin"] += 0.5
    frame.loc[2301, "sparse"] = np.inf
    frame.loc[2304, "sparse"] = 20
    write_json_lines(frame.replace(np.inf, 1e300), "s.jsonl")
    alerts = distad.watch("s.jsonl", "mahalanobis", once=True).alerts.set_index("row")
    assert "twin high" in alerts["reason"][1800]
    assert alerts["reason"][[2301, 2304]].tolist() == ["sparse infinite", "sparse low"]
    assert len(alerts) <= 0.01 * ROW_COUNT


@pytest.mark.parametrize("block_bytes", [997, 1 << 20])
def test_text_in_a_late_column_skips_no_row(block_bytes, caplog, monkeypatch):
    monkeypatch.setattr(file_reader, "BLOCK_BYTES", block_bytes)
    frame = make_frame(1200).astype({"late": object}).assign(note=None, job_id=None)
    frame.loc[[1220, 1900], "late"] = "offline"
    frame.loc[100:, ["note", "job_id"]] = ["restarted", 7]
    frame.to_csv("s.csv", index=False)
    result = distad.watch("s.csv", "zscore", once=True)
    assert (result.summary["rows"], result.summary["features"]) == (ROW_COUNT, ["p", "q", "late"])
    assert_spikes_found(result.alerts, 1200)
    assert caplog.messages == ["Cells of late that are not numbers count as empty"]
    for option in ({"columns": "p,q"}, {"ignore": "late"}):
        assert distad.watch("s.csv", once=True, **option).summary["features"] == ["p", "q"]


def test_a_format_1_checkpoint_gains_a_late_column():
    stream = distad.Stream.load(FIXTURE_DIRECTORY / "v1" / "zscore")
    frame = make_frame(0).rename(columns={"p": "x0", "q": "x1"})
    stream.update({"a": frame})
    assert stream.alerts.set_index("row")["reason"][130 + LATE_SPIKE] == "late high"
