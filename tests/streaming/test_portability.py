"""`watch` needs no call that only Unix has."""

import os
import select
from contextlib import contextmanager

import pytest

import distad
from distad.streaming import file_reader
from tests.streaming.test_watch import (
    FLAG_ALL_OPTIONS,
    append_bytes,
    assert_stream_scores,
    make_table,
    run_watch_thread,
    to_csv_lines,
    wait_until,
)


@pytest.fixture(autouse=True)
def remove_unix_calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "pread", raising=False)
    monkeypatch.delattr(select, "select")


@contextmanager
def pipe_standard_input():
    original, (read_end, write_end) = os.dup(0), os.pipe()
    os.dup2(read_end, 0)
    try:
        with os.fdopen(write_end, "wb", buffering=0) as writer:
            yield writer
    finally:
        os.dup2(original, 0)
        os.close(original)
        os.close(read_end)


def test_a_file_is_followed_without_an_open_handle(monkeypatch):
    monkeypatch.setattr(file_reader, "_KEEPS_FILE_OPEN", False, raising=False)
    frame = make_table(200)
    content = b"".join(to_csv_lines(frame))
    cut = len(b"".join(to_csv_lines(frame[:100]))) + 3
    append_bytes("s.csv", content[:cut])
    assert len(distad.watch("s.csv", once=True, **FLAG_ALL_OPTIONS).alerts) == 50
    with run_watch_thread("s.csv") as alerts:
        wait_until(lambda: len(alerts) == 50)
        append_bytes("s.csv", content[cut:])
        wait_until(lambda: len(alerts) == 150)
    assert_stream_scores(frame, alerts)


def test_a_watch_that_stops_on_an_idle_pipe_consumes_no_later_input():
    frame = make_table(200)
    with pipe_standard_input() as writer:
        writer.write(b"".join(to_csv_lines(frame[:100])))
        with run_watch_thread("-", checkpoint="state") as alerts:
            wait_until(lambda: len(alerts) == 50)
        writer.write(b"".join(to_csv_lines(frame[100:])))
        writer.close()
        distad.watch("-", checkpoint="state", on_alert=alerts.append, **FLAG_ALL_OPTIONS)
    assert_stream_scores(frame, alerts)
