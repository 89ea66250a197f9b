"""Workers that die, hang, come and go; files that change; signals and full disks."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Nanny

import distad
from distad.backends.launchers import NO_DASHBOARD
from distad.sites import run
from tests.deployments import (
    ENVIRONMENT,
    have_ended,
    list_workers,
    mark_opt_in,
    start_site_cluster,
    wait_until,
)
from tests.helpers import as_frame, open_dataset, split, with_outliers, write_sites

SITES = split(with_outliers(12_000, 4), [5000])
JOBS = {
    "histogram": {"contamination": 0.01},
    "lof": {"top": 30, "strategy": "distributed-knn"},
}
TIMEOUT = 3


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), SITES)


def get_worker_process(client, site):
    address = list_workers(client, site)[0]
    return psutil.Process(client.run(os.getpid, workers=[address])[address])


def make_round_callback(number, action):
    """A progress callback that acts as that round begins."""
    begun = []

    def progress(share):
        if share == 0:
            begun.append(share)
            if len(begun) == number:
                action()

    return progress


def run_detection(data, name, client, **options):
    result = distad.detect(
        data, name, client=client, partition_bytes=80_000, **JOBS[name], **options
    )
    return result.anomalies, result.local_only, result.scores(), result.traffic


def assert_identical(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


def test_killing_adding_and_retiring_workers_changes_nothing(paths):
    data = {"s0": paths["s0"], "s1": as_frame(SITES["s1"])}
    with start_site_cluster("s0", "s1") as client:
        expected = run_detection(data, "histogram", client)

        async def add():
            options = {"host": "127.0.0.1", "nthreads": 1, "silence_logs": "CRITICAL"}
            address = client.scheduler.address
            return await Nanny(address, resources={"site:s0": 1}, **options, **NO_DASHBOARD)

        first, added = list_workers(client, "s0"), []
        events = [
            make_round_callback(3, lambda: added.append(client.sync(add))),
            make_round_callback(5, lambda: client.retire_workers(first)),
            make_round_callback(7, lambda: get_worker_process(client, "s1").kill()),
        ]
        doomed = get_worker_process(client, "s1")
        try:
            found = run_detection(
                data, "histogram", client, progress=lambda x: [e(x) for e in events]
            )
            assert list_workers(client, "s0") != first and have_ended([doomed])
        finally:
            client.sync(added[0].close)
        assert_identical(found, expected)


@mark_opt_in("kills")
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("fault", ["kill", "kill in memory", "retire"])
def test_faults_at_random_points(paths, name, fault):
    data = {s: as_frame(rows) for s, rows in SITES.items()} if "memory" in fault else paths
    rng = np.random.default_rng(0)
    with start_site_cluster("s0", "s0", "s1") as client:
        expected = run_detection(data, name, client)
        started, shares = time.monotonic(), []
        run_detection(data, name, client, progress=shares.append)
        a_round = (time.monotonic() - started) / shares.count(0)
        for _ in range(20 if fault == "kill" else 5):
            client.wait_for_workers(3)
            victim = get_worker_process(
                client, "s0" if fault == "retire" else rng.choice(["s0", "s1"])
            )
            retiring = list_workers(client, "s0")[:1] if fault == "retire" else []

            def strike(victim=victim, retiring=retiring):
                if retiring:  # The nanny then brings a new worker, so one is added too.
                    client.retire_workers(retiring, close_workers=False, remove=False)
                victim.kill()

            timer = threading.Timer(rng.uniform(0, a_round), strike)
            progress = make_round_callback(rng.integers(1, shares.count(0)), timer.start)
            assert_identical(run_detection(data, name, client, progress=progress), expected)
            timer.join()
            wait_until(lambda victim=victim: have_ended([victim]))


def _block_at(rows, first_id, pipe):
    if rows.ids[0] == first_id:
        Path(pipe).read_bytes()


@contextmanager
def expect_site_loss(site, cause):
    started = time.monotonic()
    with pytest.raises(distad.SiteError, match=f"lost {site}: .*{cause}"):
        yield
    assert time.monotonic() - started < TIMEOUT + 8  # Other tests may be filling the cores.


def test_a_site_that_hangs_freezes_or_dies_is_named(paths, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with start_site_cluster("s0", "s1") as client:
        options = {"client": client, "site_timeout": TIMEOUT}
        alone = distad.detect({"s0": paths["s0"]}, top=5, client=client)
        worker = get_worker_process(client, "s1")
        with open_dataset(paths, **dict(options)) as dataset:
            with expect_site_loss("s1", "a task hangs"):
                run(dataset.rows.collect(_block_at, 5000, str(pipe)))
            pipe.write_bytes(b"")
        try:
            with expect_site_loss("s1", "does not answer"):
                distad.detect(paths, progress=make_round_callback(3, worker.suspend), **options)
        finally:
            worker.resume()

        def close():
            client.retire_workers(list_workers(client, "s1"))

        rest = distad.detect(
            paths, top=5, allow_missing="s1", progress=make_round_callback(4, close), **options
        )
        assert rest.summary["missing_sites"] == ["s1"]
        np.testing.assert_array_equal(rest.anomalies["score"], alone.anomalies["score"])
        with pytest.raises(distad.InputError, match=r"no worker declares .* for s1"):
            distad.detect(paths, **options)


def _busy_wait(rows, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        np.sort(rows.values, axis=0)
        time.sleep(0.001)


def test_a_long_task_is_no_hang_but_losing_its_site_is_noticed(paths):
    with start_site_cluster("s0") as client:
        with open_dataset({"s0": paths["s0"]}, client=client, site_timeout=TIMEOUT) as dataset:
            assert run(dataset.rows.collect(_busy_wait, TIMEOUT)) == [None]
        (nanny,) = (n for n in Nanny._instances if n.worker_address in list_workers(client, "s0"))
        threading.Timer(0.3, client.sync, [nanny.close], {"timeout": 0.1}).start()
        with expect_site_loss("s0", "no worker"):
            run(dataset.rows.collect(_busy_wait, 60))


def test_a_file_that_changes_between_rounds_is_an_error(tmp_path):
    paths = write_sites(tmp_path, SITES)
    for number in (2, 5):  # Before its rows are read, and once they are in memory.
        progress = make_round_callback(
            number, lambda: as_frame(SITES["s0"][:99]).to_parquet(paths["s1"])
        )
        with pytest.raises(distad.InputError, match=r"s1.parquet changed"):
            distad.detect(paths, progress=progress, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_full_disk_leaves_no_output(paths, tmp_path, monkeypatch):
    def fill_up(path, *_, **__):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_text", fill_up)
    with pytest.raises(OSError, match="No space left"):
        distad.detect(paths, out=tmp_path / "out", scores=True)
    assert list(tmp_path.iterdir()) == []


# Writing takes too short a time to be caught reliably, so here it never ends.
STALLED = (
    "import pathlib, time; pathlib.Path.write_text = lambda *_, **__: time.sleep(600);"
    "from distad.cli import main; main()"
)


def interrupt(paths, directory, number, is_time, *job_options):
    """Signal a job as a terminal or a service manager does, once `is_time` for its processes."""
    temporary = TemporaryDirectory()  # pytest's own paths can be too long for a socket.
    scratch = Path(temporary.name)
    command = [sys.executable, "-c", STALLED, "detect", *paths.values(), "--workers", "2"]
    command += ["--out", directory / "out", "--scores", *job_options]
    options = {"env": ENVIRONMENT | {"TMPDIR": str(scratch)}, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as job:
        wait_until(lambda: job.poll() is not None or is_time(psutil.Process(job.pid)), 120)
        assert job.poll() is None, job.communicate()[1]
        family = psutil.Process(job.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)
        message = job.communicate(timeout=60)[1]
    assert (job.returncode, message.strip()) == (1, "distad: error: interrupted")
    wait_until(lambda: have_ended(family), 2)
    assert list(directory.iterdir()) == []
    assert [path for path in scratch.rglob("*") if path.is_file()] == []
    temporary.cleanup()


def has_workers(job):
    with suppress(psutil.NoSuchProcess):
        return sum(len(child.children()) for child in job.children()) >= 2


def test_sigterm_while_scores_are_written_leaves_nothing(paths, tmp_path):
    interrupt(
        paths,
        tmp_path,
        signal.SIGTERM,
        lambda _: list(tmp_path.glob(".distad-*")),
        "--detector",
        "zscore",
    )


@mark_opt_in("kills")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["importing", "starting", "running", "writing"])
def test_a_signal_at_any_stage_leaves_nothing(paths, tmp_path, number, moment):
    moments = {
        "importing": lambda job: len(job.children()) >= 2,
        "starting": has_workers,
        "running": lambda job: has_workers(job) and not time.sleep(0.4),
        "writing": lambda _: list(tmp_path.glob(".distad-*")),
    }
    interrupt(
        paths,
        tmp_path,
        number,
        moments[moment],
        "--detector",
        "lof",
        "--strategy",
        "distributed-knn",
    )
