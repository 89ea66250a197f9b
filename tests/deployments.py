"""What the tests of clusters and faults share. The slow ones run only if DISTAD_SLOW names them."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml

from distad.backends.cluster_file import ClusterFile, WorkerGroup, is_loopback
from distad.backends.clusters import start_cluster
from tests.helpers import assert_same_scores

PROJECT = Path(__file__).parents[1]
CONFIGS = PROJECT / "cluster_configs"
DISTAD = [sys.executable, "-m", "distad"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(PROJECT)}


def mark_opt_in(name):
    is_requested = name in os.environ.get("DISTAD_SLOW", "").split(",")
    return pytest.mark.skipif(not is_requested, reason=f"set DISTAD_SLOW={name}")


def start_site_cluster(*sites):
    """A worker process for each entry of `sites`."""
    return start_cluster(ClusterFile(groups=tuple(map(WorkerGroup, sites))))


def list_workers(client, site):
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [address for address in workers if f"site:{site}" in workers[address]["resources"]]


def load_example(name):
    return yaml.safe_load((CONFIGS / name).read_text())


def write_config(content, path):
    path.write_text(yaml.safe_dump(content))
    return path


def make_certificates(directory, *names):
    command = [CONFIGS / "make-certificates.sh", directory / "tls", *names]
    subprocess.run(command, check=True, capture_output=True)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return outcome


def list_listening_addresses(pids):
    """The TCP addresses on which these processes listen."""
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            found += [
                c.laddr for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"
            ]
    return found


def assert_on_loopback(pids):
    addresses = list_listening_addresses(pids)
    assert addresses
    assert [address for address in addresses if not is_loopback(address.ip)] == []


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


@contextmanager
def run_server(command, log, **options):
    with log.open("w") as output:
        options = {"env": ENVIRONMENT, "stdout": output, "stderr": output, **options}
        process = subprocess.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        family = []
        with suppress(psutil.NoSuchProcess):
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
        process.terminate()
        for member in psutil.wait_procs(family, timeout=5)[1]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def assert_same_listing(found, reference):
    names = ["site", "row", "verdict", "reason"]
    pd.testing.assert_frame_equal(found[names], reference.anomalies[names], check_dtype=False)
    assert_same_scores(found["score"], reference.anomalies["score"])
