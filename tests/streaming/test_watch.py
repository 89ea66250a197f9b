"""`watch` on files, directories, pipes and clusters."""

import gzip
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distad
from distad.serialization.codec import EncodedMessage
from distad.streaming import file_reader, line_parser, watcher
from distad.streaming.checkpoint import read_checkpoint
from tests.cli.test_commands import run as run
from tests.helpers import as_frame, make_correlated, start_pinned_cluster

PROJECT = Path(__file__).parents[2]
OPTIONS = {"detector": "mahalanobis", "every": 100, "warm_up": 50}
ARGUMENTS = ["--detector", "mahalanobis", "--every", "100", "--warm-up", "50"]
FLAG_ALL_OPTIONS = {**OPTIONS, "limit": -1}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_table(n=400, seed=0):
    rows = make_correlated(n, 2, seed).round(4)
    rows[77::100, 1] += 20
    return as_frame(rows).assign(t=pd.date_range("2024-01-01", periods=n, freq="min").astype(str))


def to_csv_lines(frame):
    return frame.to_csv(index=False).encode().splitlines(keepends=True)


def to_json_lines(frame):
    return frame.to_json(orient="records", lines=True).encode().splitlines(keepends=True)


def append_bytes(path, data):
    with Path(path).open("ab") as file:
        file.write(data if isinstance(data, bytes) else b"".join(data))


def assert_stream_scores(frame, alerts):
    """Under `FLAG_ALL_OPTIONS`, each row after the warm-up is an alert."""
    expected = distad.Stream(**OPTIONS).update(frame)[50:]
    np.testing.assert_allclose(pd.DataFrame(alerts)["score"], expected, rtol=1e-12)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def run_watch_thread(source, **options):
    alerts, stop = [], threading.Event()
    options = {**FLAG_ALL_OPTIONS, "on_alert": alerts.append, "stop": stop, **options}
    thread = threading.Thread(target=distad.watch, args=(source,), kwargs=options)
    thread.start()
    try:
        yield alerts
    finally:
        stop.set()
        thread.join()


@contextmanager
def start_command(*arguments, **pipes):
    environment = {**os.environ, "PYTHONPATH": str(PROJECT)}
    command_line = [sys.executable, "-m", "distad", "watch", *ARGUMENTS, *arguments]
    with subprocess.Popen(command_line, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_command_writes_the_alerts_of_a_stream(run):
    frames = {"a": make_table(), "b": make_table(300, 1)}
    append_bytes("a.csv", to_csv_lines(frames["a"]))
    append_bytes("b.jsonl", to_json_lines(frames["b"]))
    printed = run("watch a.csv b.jsonl --once --time t", *ARGUMENTS)
    alerts = pd.DataFrame(map(json.loads, printed.splitlines()))
    stream = distad.Stream(time="t", **OPTIONS)
    stream.update(frames)
    common_columns = stream.alerts.columns.drop("id")
    pd.testing.assert_frame_equal(alerts[common_columns], stream.alerts[common_columns])
    spike = alerts.set_index(["site", "row"]).loc["a"].loc[77]
    assert (spike["line"], spike["time"]) == (79, "2024-01-01T01:17:00")
    assert spike["reason"].startswith("c1 high")
    assert "values" not in alerts and alerts["id"].is_unique


@pytest.mark.parametrize("block_bytes", [97, 1 << 20])
def test_a_directory_of_any_formats_is_one_stream(block_bytes, monkeypatch):
    monkeypatch.setattr(file_reader, "BLOCK_BYTES", block_bytes)
    frame = make_table(200)
    Path("in").mkdir()
    append_bytes(
        "in/1.csv", b"\xef\xbb\xbf" + b"".join(to_csv_lines(frame[:60])).replace(b"\n", b"\r\n")
    )
    append_bytes("in/2.jsonl", b"".join(to_json_lines(frame[60:90])).rstrip())
    frame[90:140].to_parquet("in/3.parquet", row_group_size=20)
    append_bytes("in/4.csv.gz", gzip.compress(b"".join(to_csv_lines(frame[140:170].iloc[:, ::-1]))))
    frame[170:].assign(note='a "b"\nc').to_csv("in/5.csv", index=False, sep=";")
    append_bytes("in/.6.csv", to_csv_lines(frame))
    alerts = distad.watch("in", once=True, **FLAG_ALL_OPTIONS).alerts
    assert_stream_scores(frame, alerts)
    assert alerts.iloc[-1][["source", "row", "line"]].tolist() == ["in/5.csv", 29, 60]


BAD_LINES = {
    "s.csv": [
        b"1.0\n",
        b"this,is,not,a,row\n",
        b"oops,1,2024-01-01 00:00:00\n",
        b"1,2,yesterday\n",
        b"1,2,17\n",
        b'1,"2,2024-01-01 00:00:00\n',
        b"1,2,\xff\xfe\n",
        b"c0,c1,t\n",
        b"9" * 6000 + b"\n",
    ],
    "s.jsonl": [
        b'{"c0": 1, "c1"\n',
        b"[1, 2]\n",
        b'{"c0": "oops", "c1": 1}\n',
        b'{"c0": [1], "c1": 1}\n',
        b'{"c0": 1, "c1": 1, "t": "yesterday"}\n',
        b'{"c0": "\xff"}\n',
    ],
}


@pytest.mark.parametrize("block_bytes", [500, 1 << 20])
@pytest.mark.parametrize("path", BAD_LINES)
def test_a_malformed_line_is_reported_and_skipped(path, block_bytes, caplog, monkeypatch):
    monkeypatch.setattr(file_reader, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(line_parser, "MAX_LINE_LENGTH", 2000)
    frame, bad_lines = make_table(150), BAD_LINES[path]
    text = (to_csv_lines if path == "s.csv" else to_json_lines)(frame)
    indices = [3 + 13 * i for i in range(len(bad_lines))]
    for index, line in zip(indices, bad_lines, strict=True):
        text.insert(index, line)
    append_bytes(path, [*text, b"\n  \n"])
    result = distad.watch(path, once=True, time="t", **FLAG_ALL_OPTIONS)
    assert_stream_scores(frame, result.alerts)
    locations = [record.getMessage().partition(":")[0] for record in caplog.records]
    assert locations == [f"Skipped {path}, line {index + 1}" for index in indices]
    assert result.summary["skipped"] == len(bad_lines)
    assert "oops" not in caplog.text


@pytest.mark.parametrize("block_bytes", [97, 1 << 20])
@pytest.mark.parametrize("path", ["s.csv", "s.jsonl"])
def test_the_first_values_of_a_column_decide_its_role(path, block_bytes, caplog, monkeypatch):
    monkeypatch.setattr(file_reader, "BLOCK_BYTES", block_bytes)
    frame = make_table(90).assign(note=None, skipped=1.0)
    frame.loc[:9, ["c1", "skipped"]] = np.nan
    frame["boot"] = ["starting"] * 6 + list(range(84))
    append_bytes(path, (to_csv_lines if path == "s.csv" else to_json_lines)(frame))
    summary = distad.watch(path, once=True, ignore="skipped").summary
    assert (summary["features"], summary["detector"]) == (["c0", "c1"], "surprise")
    assert [caplog.text.count(name) for name in ("c1", "boot", "note", "skipped")] == [0, 1, 0, 0]
    assert distad.watch(path, once=True, columns="c0,c1").summary["features"] == ["c0", "c1"]


def test_wrong_options_stop_the_watch_and_lose_no_rows(run):
    make_table().to_csv("commas.csv", index=False, sep=";", decimal=",")
    make_table().assign(t="01/02/2024 10:00").to_csv("dates.csv", index=False)
    Path("in").mkdir()
    Path("ambiguous.csv").write_text("a;b\n" + "1;1,023\n2;987\n" * 20)
    assert "--decimal ," in run("watch ambiguous.csv --once", status=2)
    Path("gzip.csv").write_bytes(gzip.compress(b"a,b\n1,2\n"))
    assert "is a compressed file" in run("watch gzip.csv --once", status=2)
    assert "--date-order" in run("watch dates.csv --once --time t", status=2)
    assert "no such file" in run("watch absent.csv", status=2)
    assert "read back" in run("watch in --out in/alerts.jsonl", status=2)
    assert "only one site" in run("watch a=- b=-", status=2)
    run("watch commas.csv --once --decimal , --checkpoint c --detector zscore")
    again = "watch commas.csv --once --decimal , --checkpoint c --detector"
    assert "started with detector='zscore'" in run(again, "pca", status=2)


def test_a_stream_infers_its_decimal_mark_and_date_order():
    frame = make_table()
    dated = frame.assign(t=pd.date_range("2024-01-31 23:00", periods=len(frame), freq="min"))
    content = dated.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    Path("in").mkdir()
    header, *rows = content.encode().splitlines(keepends=True)
    append_bytes("in/1.csv", [b"Pump 7\n", header, *rows[:200]])
    append_bytes("in/2.csv", [header, *rows[200:]])
    alerts = distad.watch("in", once=True, time="t", **FLAG_ALL_OPTIONS).alerts
    assert_stream_scores(frame, alerts)
    assert pd.to_datetime(alerts["time"]).tolist() == dated["t"][50:].tolist()


def test_a_file_that_cannot_be_read_does_not_end_a_directory(caplog):
    frame = make_table(200)
    Path("in").mkdir()
    append_bytes("in/1.csv", to_csv_lines(frame[:100]))
    append_bytes("in/2.parquet", b"PAR1")
    append_bytes("in/3.csv", to_csv_lines(frame[["c0"]]))
    append_bytes("in/4.csv", to_csv_lines(frame[100:]))
    assert_stream_scores(frame, distad.watch("in", once=True, **FLAG_ALL_OPTIONS).alerts)
    assert "in/2.parquet is not a Parquet file" in caplog.text
    assert "in/3.csv has no column 'c1'" in caplog.text and "(200 rows)" in caplog.text


def test_a_growing_file_is_followed_through_partial_lines_rotation_and_truncation():
    frame = make_table(260)
    header, *text = to_csv_lines(frame)
    append_bytes("s.csv", b"")
    with run_watch_thread("s.csv") as alerts:
        append_bytes("s.csv", [header, *text[:100], text[100][:4]])
        wait_until(lambda: len(alerts) == 50)
        append_bytes("s.csv", [text[100][4:], *text[101:150]])
        wait_until(lambda: len(alerts) == 100)
        Path("s.csv").rename("old")
        append_bytes("old", text[150:160])
        append_bytes("s.csv", [header, *text[160:200]])
        wait_until(lambda: len(alerts) == 150)
        Path("s.csv").write_bytes(b"".join([header, *text[200:]]))
        wait_until(lambda: len(alerts) == 210)
    assert_stream_scores(frame, alerts)
    assert len({alert["id"] for alert in alerts}) == 210


def test_arriving_files_are_read_once_each():
    frame = make_table(200)
    Path("in").mkdir()
    content = frame[100:150].to_parquet()
    with run_watch_thread("in") as alerts:
        append_bytes("in/b.csv", to_csv_lines(frame[:100]))
        append_bytes("in/c.parquet", content[:200])
        wait_until(lambda: len(alerts) == 50)
        Path("in/b.csv").rename("in/done.csv")
        append_bytes("in/c.parquet", content[200:])
        wait_until(lambda: len(alerts) == 100)
        append_bytes("in/a.jsonl", to_json_lines(frame[150:]))
        wait_until(lambda: len(alerts) == 150)
    assert_stream_scores(frame, alerts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_repeated_runs_read_each_row_once_even_if_a_line_is_incomplete(encoding):
    frame = make_table(300)[["c0", "c1"]]
    text, actual = b"".join(to_csv_lines(frame)).decode(), {}
    for cut in (text.index("\n", 1500) - 2, text.index("\n", 3000) + 1, None):
        Path("s.csv").write_text(text[:cut], encoding)
        result = distad.watch(
            "s.csv", once=True, checkpoint="c", encoding=encoding, **FLAG_ALL_OPTIONS
        )
        actual |= {alert["id"]: alert for alert in result.alerts.to_dict("records")}
    assert_stream_scores(frame, actual.values())


@pytest.mark.parametrize("detector", ["half-space-trees", "ewma"])
def test_a_crash_in_any_round_changes_nothing(detector, monkeypatch):
    monkeypatch.setattr(watcher, "_SAVE_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(watcher, "_MAX_OVERHEAD", -1)
    monkeypatch.setattr("distad.streaming.scorers.SeriesScorer.capacity", 100)
    Path("b").mkdir()
    text = to_csv_lines(make_table(500))
    append_bytes("a.csv", [*text[:120], b"oops\n", *text[120:]])
    make_table(250, 1).to_parquet("b/1.parquet")
    append_bytes("b/2.csv.gz", gzip.compress(b"".join(to_csv_lines(make_table(250, 2)))))
    options = {**FLAG_ALL_OPTIONS, "detector": detector, "once": True}
    expected, actual = distad.watch(["a.csv", "b"], **options).alerts.to_dict("records"), []

    def record_alert(alert):
        actual.append(alert)
        if len(actual) % 330 == 0:
            raise MemoryError

    for _ in range(len(expected) // 130):
        try:
            distad.watch(["a.csv", "b"], checkpoint="c", on_alert=record_alert, **options)
        except MemoryError:
            continue
    assert len(actual) > len(expected)
    unique_alerts = pd.DataFrame(actual).drop_duplicates(ignore_index=True)
    pd.testing.assert_frame_equal(unique_alerts, pd.DataFrame(expected))


def test_after_kill_9_no_row_is_lost_or_learned_twice():
    text = to_csv_lines(make_table(3000))
    append_bytes("s.csv", text[:1234])
    with start_command("s.csv", "--checkpoint", "c", "--out", "alerts") as process:
        wait_until(Path("c").exists)
        append_bytes("s.csv", text[1234:2000])
        wait_until(lambda: '"row": 1977' in Path("alerts").read_text())
        process.send_signal(signal.SIGKILL)
    append_bytes("alerts", b'{"id": "half an al')
    append_bytes("s.csv", text[2000:])
    distad.watch("s.csv", once=True, checkpoint="c", out="alerts", **OPTIONS)
    distad.watch("s.csv", once=True, checkpoint="whole", out="expected", **OPTIONS)
    actual, expected = (Path(name).read_text().splitlines() for name in ("alerts", "expected"))
    assert list(dict.fromkeys(actual)) == expected
    resumed, whole = (read_checkpoint(name) for name in ("c", "whole"))
    for part in (lambda saved: saved["hub"], lambda saved: saved["sites"]["s"]["post"]):
        assert EncodedMessage(part(resumed)).to_bytes() == EncodedMessage(part(whole)).to_bytes()


def test_standard_input_is_scored_at_once_and_a_signal_saves():
    values = make_table(100)["c1"].astype(str) + "\n"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with start_command("-", "--checkpoint", "c", text=True, **pipes) as process:
        process.stdin.write("".join(values[:78]))
        process.stdin.flush()
        alert = json.loads(process.stdout.readline())
        assert (alert["site"], alert["row"], alert["reason"]) == ("stdin", 77, "value high")
        process.terminate()
        assert process.wait(60) == 0
        assert "rows 78" in process.stderr.read()
    assert read_checkpoint("c")["sites"]["stdin"]["post"]["rows"] == 78


def test_standard_input_ends_the_watch_and_row_numbers_continue_after_a_restart():
    frame, alerts, before = make_table(200), [], os.dup(0)
    try:
        for text in (to_csv_lines(frame[:120]), to_json_lines(frame[120:]), []):
            Path("text").write_bytes(b"".join(text).rstrip())
            with Path("text").open("rb") as file:
                os.dup2(file.fileno(), 0)
            distad.watch("-", checkpoint="c", on_alert=alerts.append, **FLAG_ALL_OPTIONS)
    finally:
        os.dup2(before, 0)
        os.close(before)
    assert_stream_scores(frame, alerts)
    assert [alert["row"] for alert in alerts] == list(range(50, 200))


def test_a_missing_site_is_named_and_empty_sources_are_no_error():
    append_bytes("a.csv", to_csv_lines(make_table()))
    append_bytes("b.csv", b"c0,c1\n")
    result = distad.watch(["a.csv", "b.csv", "c.csv"], once=True, allow_missing="c", **OPTIONS)
    assert result.summary["sites"] == {"a": 400, "b": 0}
    assert result.alerts["missing_sites"][0] == result.summary["missing_sites"] == ["c"]
    assert distad.watch("b.csv", once=True).alerts["row"].empty


def test_dask_gives_the_alerts_of_threads(client):
    for seed, site in enumerate("ab"):
        append_bytes(f"{site}.csv", to_csv_lines(make_table(300, seed)))
    options = {**FLAG_ALL_OPTIONS, "detector": "histogram", "once": True}
    expected = distad.watch(["a.csv", "b.csv"], **options)
    actual = distad.watch(["a.csv", "b.csv"], client=client, shared_pool=True, **options)
    pd.testing.assert_frame_equal(actual.alerts, expected.alerts)
    pd.testing.assert_frame_equal(actual.traffic, expected.traffic)
    wait_until(
        lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.actors)).values())
    )


def test_standard_input_stays_local_while_files_are_read_on_dask(client):
    append_bytes("a.csv", to_csv_lines(make_table(300)))
    append_bytes("b.csv", to_csv_lines(make_table(300, 1)))
    options, original = {**FLAG_ALL_OPTIONS, "detector": "ewma", "once": True}, os.dup(0)
    try:
        with Path("b.csv").open("rb") as file:
            os.dup2(file.fileno(), 0)
        actual = distad.watch({"a": "a.csv", "b": "-"}, client=client, checkpoint="c", **options)
    finally:
        os.dup2(original, 0)
        os.close(original)
    expected = distad.watch(["a.csv", "b.csv"], **options)
    assert actual.summary["sites"] == {"a": 300, "b": 300}
    for site in "ab":
        np.testing.assert_array_equal(
            *(x.alerts["score"][x.alerts["site"] == site] for x in (actual, expected))
        )
    assert ["slot" in state for state in read_checkpoint("c")["sites"].values()] == [True, False]


def test_pinned_sites_read_and_save_locally(tmp_path):
    frames = {"a": make_table(), "b": make_table(seed=1)}
    for site, frame in frames.items():
        Path(site).mkdir()
        append_bytes(f"{site}/s.csv", to_csv_lines(frame[:200]))
    with start_pinned_cluster("ab") as client:
        for address, worker in client.scheduler_info()["workers"].items():
            client.run(os.chdir, tmp_path / "ab"[worker["name"]], workers=[address])
        sources = dict.fromkeys(frames, "s.csv")
        options = {**OPTIONS, "client": client, "checkpoint": "c"}
        first = distad.watch(sources, once=True, **options)
        for site, frame in frames.items():
            append_bytes(f"{site}/s.csv", to_csv_lines(frame)[201:])
        second = distad.watch(sources, once=True, **options)
        append_bytes("a/s.csv", to_csv_lines(frames["a"])[78])

        def kill_worker_b(alert):
            workers = client.scheduler_info()["workers"]
            (address,) = (address for address, worker in workers.items() if worker["name"] == 1)
            os.kill(client.run(os.getpid, workers=[address])[address], signal.SIGKILL)

        with pytest.raises(distad.SiteError, match="lost the worker of b"):
            distad.watch(sources, on_alert=kill_worker_b, **options)
    stream = distad.Stream(**OPTIONS)
    stream.update(frames)
    actual = pd.concat([first.alerts, second.alerts], ignore_index=True)
    common_columns = stream.alerts.columns.drop("id")
    pd.testing.assert_frame_equal(actual[common_columns], stream.alerts[common_columns])
    assert "rows" not in set(first.traffic["kind"])
    cells = frames["a"]["c0"].to_numpy()[300:]
    assert not any(cell.tobytes() in Path("c").read_bytes() for cell in cells)
    assert any(cells[0].tobytes() in path.read_bytes() for path in Path("a").glob("c.*"))
