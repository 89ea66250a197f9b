"""`watch` reads each row once, whatever rotation and compression do to its files."""

import os
import random
import shutil
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import distad
from distad.config.parsing import PLAIN
from distad.streaming import file_reader, watcher
from distad.streaming.checkpoint import read_checkpoint
from tests.io.test_files import PACKERS
from tests.streaming.test_checkpoints import FIXTURE_DIRECTORY, WATCH_OPTIONS, write_source
from tests.streaming.test_watch import append_bytes, run_watch_thread, wait_until

HEADER = b"number,load\n"
WARM_UP = 20
# With a negative limit, every row after the warm-up is an alert that carries its row number.
OPTIONS = {"detector": "zscore", "warm_up": WARM_UP, "every": 100, "limit": -1}
SOURCES = ["logs/log.csv", "logs", "logs/log*", "logs/*.csv"]
COMPRESSORS = {f".{name}": compress for name, compress in PACKERS.items()}


def compress_file(path, suffix=".gz", keep=False):
    Path(f"{path}{suffix}").write_bytes(COMPRESSORS[suffix](Path(path).read_bytes()))
    shutil.copystat(path, f"{path}{suffix}")
    if not keep:
        Path(path).unlink()


class RotatingLog:
    """A writer of consecutively numbered rows, with logrotate's options."""

    def __init__(self):
        self.path, self.row_count, self._days = Path("logs/log.csv"), 0, count(20270108)
        self.path.parent.mkdir()
        self.path.write_bytes(HEADER)

    def write_rows(self, row_count, path=None):
        time.sleep(0.005)  # File systems update mtimes at the resolution of a kernel tick.
        numbers = range(self.row_count, self.row_count + row_count)
        append_bytes(path or self.path, [b"%d,%d\n" % (x, x * x % 101) for x in numbers])
        self.row_count += row_count

    def rotate(self, style):
        template = "logs/log{}.csv" if "extension" in style else "logs/log.csv{}"
        if "dateext" in style:
            target = template.format(f"-{next(self._days)}")
        else:
            target = template.format(".1")
            for index in range(20, 0, -1):
                old, new = template.format(f".{index}"), template.format(f".{index + 1}")
                for suffix in filter(lambda suffix: Path(old + suffix).exists(), ("", ".gz")):
                    Path(old + suffix).rename(new + suffix)
        if "delayed" in style and Path(template.format(".2")).exists():
            compress_file(template.format(".2"))
        (shutil.copyfile if "copytruncate" in style else os.rename)(self.path, target)
        self.path.write_bytes(HEADER)
        if "gzip" in style:
            compress_file(target)


STYLES = [
    "rename",
    "dateext",
    "gzip",
    "delayed",
    "dateext gzip",
    "copytruncate",
    "copytruncate gzip",
    "extension gzip",
    "extension dateext",
]


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return RotatingLog()


def resume_watch(source, **options):
    result = distad.watch({"site": source}, once=True, checkpoint="state", **OPTIONS, **options)
    return result.alerts.to_dict("records")


def get_numbers(alerts):
    return [int(alert["values"]["number"]) for alert in alerts]


def assert_read_once(alerts, log):
    assert get_numbers(alerts) == list(range(WARM_UP, log.row_count))
    assert len({alert["id"] for alert in alerts}) == len(alerts)


@pytest.mark.parametrize("rotation_count", [1, 3])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("source", SOURCES)
def test_rows_rotated_while_stopped_are_read_once(source, style, rotation_count, log, caplog):
    log.write_rows(100)
    alerts = resume_watch(source)
    for _ in range(2):
        for _ in range(rotation_count):
            log.write_rows(500)
            log.rotate(style)
        log.write_rows(30)
        alerts += resume_watch(source)
    if "extension" in style and source != SOURCES[0] and rotation_count > 1:
        # These names match the source, whose files are read in order of name.
        alerts.sort(key=lambda alert: alert["values"]["number"])
    assert_read_once(alerts + resume_watch(source), log)
    assert not caplog.messages


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("source", SOURCES[:3])
def test_rotation_between_any_two_blocks_loses_no_row(source, style, log, monkeypatch):
    """The reader is a generator, so a live rotation can be placed inside a scan."""
    monkeypatch.setattr(file_reader, "BLOCK_BYTES", 256)
    rng, numbers = random.Random(f"{source} {style}"), []
    log.write_rows(20)
    reader = file_reader.FileReader(source, None, PLAIN, False, {})

    def change_files():
        log.write_rows(rng.choice([0, 1, 3, 60]))
        if rng.random() < 0.5:
            log.rotate(style)

    for scan_index in range(14):
        for block in reader.read_blocks(partial_lines=False):
            assert not (block.failure or block.errors)
            if block.chunk:
                numbers += block.chunk.read_matrix(["number"])[:, 0].tolist()
                if scan_index < 10 and rng.random() < 0.2:
                    change_files()
        if scan_index < 10:
            change_files()
    reader.close()
    assert sorted(numbers) == list(range(log.row_count))


def test_an_empty_file_that_is_rotated_during_a_scan_loses_no_row(log):
    append_bytes("logs/first.csv", HEADER)
    log.write_rows(5, "logs/first.csv")
    reader = file_reader.FileReader("logs", None, PLAIN, False, {})
    list(reader.read_blocks(partial_lines=False))
    log.write_rows(5, "logs/first.csv")
    scan = reader.read_blocks(partial_lines=False)
    blocks = [next(scan)]
    log.write_rows(3)
    log.rotate("copytruncate")
    log.write_rows(3)
    blocks += [*scan, *reader.read_blocks(partial_lines=False)]
    reader.close()
    numbers = np.vstack([block.chunk.read_matrix(["number"]) for block in blocks if block.chunk])
    assert numbers[:, 0].tolist() == list(range(5, 16))


@pytest.mark.parametrize("style", ["rename", "gzip", "copytruncate gzip"])
def test_a_running_watch_follows_rotations(style, log):
    log.write_rows(100)
    with run_watch_thread("logs/log.csv", **OPTIONS) as alerts:
        for _ in range(3):
            wait_until(lambda: len(alerts) >= log.row_count - WARM_UP)
            log.write_rows(200)
            log.rotate(style)
        wait_until(lambda: len(alerts) >= log.row_count - WARM_UP)
    assert_read_once(alerts, log)


def test_a_writer_may_continue_to_append_to_the_rotated_file(log):
    log.write_rows(100)
    with run_watch_thread("logs/log.csv", **OPTIONS) as alerts:
        wait_until(lambda: len(alerts) == 80)
        log.rotate("rename")
        log.write_rows(10)
        wait_until(lambda: len(alerts) == 90)
        log.write_rows(10, "logs/log.csv.1")
        wait_until(lambda: len(alerts) == 100)
    assert_read_once(alerts, log)


@pytest.mark.parametrize("name", ["log.csv.1", "log.csv.old", "archived"])
def test_a_renamed_file_needs_no_successor_and_keeps_its_alert_ids(name, log):
    log.write_rows(100)
    alerts = resume_watch("logs/log.csv")
    log.write_rows(500)
    expected = distad.watch({"site": "logs/log.csv"}, once=True, **OPTIONS).alerts
    log.path.rename(f"logs/{name}")
    alerts += resume_watch("logs/log.csv")
    assert [alert["id"] for alert in alerts] == expected["id"].tolist()
    assert (alerts[-1]["source"], alerts[-1]["line"]) == (f"logs/{name}", 601)


@pytest.mark.parametrize("style", ["rename", "gzip", "copytruncate"])
def test_a_checkpoint_at_an_empty_file_finds_the_rotated_rows(style, log):
    log.write_rows(100)
    resume_watch("logs/log.csv")
    log.rotate(style)
    log.path.write_bytes(b"")
    resume_watch("logs/log.csv")
    append_bytes(log.path, HEADER)
    log.write_rows(50)
    log.rotate(style)
    assert get_numbers(resume_watch("logs/log.csv")) == list(range(100, 150))


@pytest.mark.parametrize("style", ["rename", "gzip", "copytruncate"])
def test_a_checkpoint_at_a_bare_header_finds_the_rotated_rows(style, log):
    log.write_rows(100)
    alerts = resume_watch("logs/log.csv")
    for row_count in (0, 50):
        log.write_rows(row_count)
        log.rotate(style)
        append_bytes(f"logs/log-{row_count}.csv", HEADER + b"-1,1\n")
        alerts += resume_watch("logs/log.csv")
    assert_read_once(alerts, log)


def test_a_file_that_arrives_just_after_a_listing_is_read(log, monkeypatch):
    log.write_rows(100)
    resume_watch("logs")
    list_files = file_reader.FileReader._list_files
    append_bytes("logs/log-2.csv", HEADER)
    log.write_rows(10, "logs/log-2.csv")
    reader = file_reader.FileReader(
        "logs", None, PLAIN, False, read_checkpoint("state")["sites"]["site"]["marks"]
    )
    with monkeypatch.context() as patch:
        patch.setattr(file_reader.FileReader, "_list_files", lambda self: list_files(self)[1:])
        assert not any(block.chunk for block in reader.read_blocks(partial_lines=False))
    assert sum(len(block.lines) for block in reader.read_blocks(partial_lines=False)) == 10
    reader.close()


def test_a_copy_that_is_still_empty_is_not_a_new_file(log):
    log.write_rows(100)
    alerts = resume_watch("logs/log*")
    Path("logs/log.csv.1").touch()
    alerts += resume_watch("logs/log*")
    shutil.copyfile(log.path, "logs/log.csv.1")
    assert_read_once(alerts + resume_watch("logs/log*"), log)


def test_older_archives_and_other_siblings_are_not_read(log):
    append_bytes("logs/log.csv.1", HEADER + b"-1,1\n")
    log.write_rows(100)
    alerts = resume_watch("logs/log.csv")
    log.write_rows(50)
    log.rotate("delayed")
    log.write_rows(50)
    for name in ("log-2.csv", "log.csv.bak", "other.csv.1"):
        append_bytes(f"logs/{name}", HEADER + b"-2,1\n")
    assert_read_once(alerts + resume_watch("logs/log.csv"), log)


@pytest.mark.parametrize("event", ["deleted", "truncated", "moved"])
@pytest.mark.parametrize("source", SOURCES[:3])
def test_a_lost_file_is_reported_once(source, event, log, caplog):
    log.write_rows(100)
    resume_watch(source)
    log.write_rows(500)
    if event == "truncated":
        log.path.write_bytes(HEADER)
    else:
        log.path.rename("elsewhere.csv") if event == "moved" else log.path.unlink()
    result = distad.watch({"site": source}, once=True, checkpoint="state", **OPTIONS)
    assert result.summary["skipped"] == 1
    log.path.write_bytes(HEADER)
    log.write_rows(5)
    assert get_numbers(resume_watch(source)) == list(range(600, 605))
    (message,) = caplog.messages
    assert "logs/log.csv after line 101" in message and "lost" in message


def test_a_live_truncation_is_reported_but_a_drained_deletion_is_not(log, caplog):
    log.write_rows(100)
    with run_watch_thread("logs", **OPTIONS) as alerts:
        wait_until(lambda: len(alerts) == 80)
        log.path.write_bytes(HEADER)
        log.write_rows(20)
        wait_until(lambda: len(alerts) == 100)
        log.write_rows(20)
        log.path.unlink()
        wait_until(lambda: len(alerts) == 120)
    assert_read_once(alerts + resume_watch("logs"), log)
    assert ["after line 101" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("unread_count", [0, 40])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_is_not_read_again(suffix, unread_count, log, caplog):
    log.write_rows(20_000 if suffix == ".gz" else 100)
    alerts = resume_watch("logs")
    log.write_rows(unread_count)
    content = log.path.read_bytes()
    compressed = COMPRESSORS[suffix](content)
    for size in (0, len(compressed) * 3 // 4, None):  # Both files exist during compression.
        Path(f"{log.path}{suffix}").write_bytes(compressed[:size])
        alerts += resume_watch("logs")
    log.write_rows(unread_count)
    compress_file(log.path, suffix)
    alerts += resume_watch("logs")
    log.path.write_bytes(content)
    alerts += resume_watch("logs")
    assert_read_once(alerts, log)
    assert not caplog.messages


@pytest.mark.parametrize("name", ["log.csv", "log.csv.xz", "archive/january.csv.bz2"])
def test_a_compressed_file_may_be_decompressed_or_recompressed(name, log):
    log.write_rows(100)
    content = log.path.read_bytes()
    compress_file(log.path)
    alerts = resume_watch("logs")
    Path("logs/log.csv.gz").unlink()
    log.path.write_bytes(content)
    log.write_rows(10)
    content, target = log.path.read_bytes(), Path("logs", name)
    log.path.unlink()
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(COMPRESSORS.get(target.suffix, bytes)(content))
    assert_read_once(alerts + resume_watch("logs"), log)


def test_copies_and_links_that_are_there_from_the_start_are_read_once(log):
    log.write_rows(100)
    compress_file(log.path, keep=True)
    Path("logs/newest.csv").symlink_to("log.csv")
    assert_read_once(resume_watch("logs") + resume_watch("logs"), log)


def test_a_running_watch_does_not_read_a_compressed_file_again(log):
    log.write_rows(100)
    with run_watch_thread("logs", **OPTIONS) as alerts:
        wait_until(lambda: len(alerts) == 80)
        compress_file(log.path)
        append_bytes("logs/next.csv", HEADER)
        log.write_rows(10, "logs/next.csv")
        wait_until(lambda: log.row_count - 1 in get_numbers(alerts))
    assert_read_once(alerts, log)


def test_a_crash_inside_a_file_resumes_in_its_compressed_rotation(log, monkeypatch):
    monkeypatch.setattr(watcher, "_SAVE_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(watcher, "_MAX_OVERHEAD", -1)
    log.write_rows(500)
    alerts = {}

    def record_alert(alert):
        alerts[alert["id"]] = alert
        if len(alerts) in (300, 600, 900) and not Path(f"crashed{len(alerts)}").exists():
            Path(f"crashed{len(alerts)}").touch()
            raise MemoryError

    for _ in range(3):
        with pytest.raises(MemoryError):
            resume_watch("logs/log.csv", on_alert=record_alert)
        log.rotate("gzip")
        log.write_rows(300)
    resume_watch("logs/log.csv", on_alert=record_alert)
    assert_read_once(list(alerts.values()), log)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_format_1_checkpoint_finds_its_rotated_file(is_compressed, log):
    write_source(300)
    alerts = distad.watch("s.csv", once=True, **WATCH_OPTIONS).alerts
    shutil.copy(FIXTURE_DIRECTORY / "v1" / "watch", "state")
    Path("s.csv").rename("s.csv.1")
    if is_compressed:
        compress_file("s.csv.1")
    resumed = distad.watch("s.csv", once=True, checkpoint="state", **WATCH_OPTIONS)
    assert resumed.summary["rows"] == 170
    np.testing.assert_array_equal(resumed.alerts["id"], alerts["id"][alerts["row"] >= 130])


@pytest.mark.parametrize("source", SOURCES[:2])
def test_dask_workers_follow_rotation_and_report_loss(source, log, client, caplog):
    log.write_rows(100)
    alerts = resume_watch(source, client=client)
    for style in ("gzip", "copytruncate"):
        log.write_rows(500)
        log.rotate(style)
    log.write_rows(30)
    alerts += resume_watch(source, client=client)
    if source == "logs":
        compress_file(log.path, keep=True)
        alerts += resume_watch(source, client=client)
        Path("logs/log.csv.gz").unlink()
    assert_read_once(alerts, log)
    log.path.unlink()
    assert not resume_watch(source, client=client)
    assert ["log.csv after line 31" in message for message in caplog.messages] == [True]
