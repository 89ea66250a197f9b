"""sites-tls.yaml as its header says to run it, with a network namespace a machine. Needs root."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pandas as pd
import pytest

import distad
from tests.deployments import (
    DISTAD,
    ENVIRONMENT,
    assert_same_listing,
    load_example,
    make_certificates,
    mark_opt_in,
    run_server,
    wait_until,
    write_config,
)
from tests.helpers import as_frame, with_outliers

pytestmark = mark_opt_in("namespaces")

SITES = ("eu", "us")
MACHINES = {name: f"192.0.2.{i + 1}" for i, name in enumerate(["scheduler", "coordinator", *SITES])}
ROWS = with_outliers(60_000, 8)
FRAMES = {"eu": as_frame(ROWS[:25_000]), "us": as_frame(ROWS[25_000:])}
TEXT, NUMBER = "MARKER", "7654321"
# What a site's interface may send beyond the ledger: headers, Dask's messages and its heartbeats.
SHARE, BYTES_A_ROUND, BYTES_A_SECOND = 0.02, 8_000, 2_000
QUIET = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
JOB = """
import sys, json, distad
data, options = json.loads(sys.argv[1])
result = distad.detect(data, cluster="sites-tls.yaml", **options)
result.traffic.to_csv(options["out"] + "/traffic.csv")
"""


def run_ip(*arguments):
    return subprocess.check_output(["ip", *arguments])


class Network:
    """Machines on one bridge. Each has a directory, and sees no site's but its own."""

    def __init__(self, root):
        self.root = root

    def namespace(self, machine):
        return f"distad-{os.getpid()}-{machine}"

    def build(self, stack):
        switch = self.namespace("switch")
        for name in map(self.namespace, ["switch", *MACHINES]):
            run_ip("netns", "add", name)
            stack.callback(run_ip, "netns", "delete", name)
            run_ip("-n", name, "link", "set", "lo", "up")
        run_ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for machine, address in MACHINES.items():
            name = self.namespace(machine)
            run_ip(
                "-n", switch, "link", "add", machine, "type", "veth", "peer", "eth0", "netns", name
            )
            run_ip("-n", switch, "link", "set", machine, "master", "bridge0", "up")
            run_ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            run_ip("-n", name, "link", "set", "eth0", "up")

    def on(self, machine, *command):
        """`ip netns exec` gives the command mounts of its own, so these end with it."""
        hide = "".join(f"mount -t tmpfs none ../{s} && " for s in SITES if s != machine)
        shell = ["sh", "-c", f'cd "$0" && {hide}exec "$@"', str(self.root / machine)]
        return ["ip", "netns", "exec", self.namespace(machine), *shell, *command]

    def coordinate(self, *command):
        return subprocess.run(
            self.on("coordinator", *command), env=ENVIRONMENT, capture_output=True, text=True
        )

    def sent(self, machine):
        (link,) = json.loads(
            run_ip("-n", self.namespace(machine), "-s", "-j", "link", "show", "eth0")
        )
        return link["stats64"]["tx"]["bytes"]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    root = tmp_path_factory.mktemp("machines")
    make_certificates(root, *MACHINES)
    content = load_example("sites-tls.yaml")
    content["scheduler-address"] = f"tls://{MACHINES['scheduler']}:8786"
    for machine in MACHINES:
        (root / machine / "tls").mkdir(parents=True)
        write_config(content, root / machine / "sites-tls.yaml")
        for name in ("ca.pem", f"{machine}.pem", f"{machine}.key"):
            (root / machine / "tls" / name).hardlink_to(root / "tls" / name)
    for site, frame in FRAMES.items():
        frame.assign(note=TEXT, id=int(NUMBER)).to_parquet(root / site / "rows.parquet")
    network = Network(root)
    with ExitStack() as stack:
        network.build(stack)

        def start(machine, *arguments):
            command = network.on(machine, sys.executable, "-m", "dask", *arguments, *QUIET)
            log = root / f"{machine}.log"
            stack.enter_context(
                run_server(command, log, env=ENVIRONMENT | {"DASK_CONFIG": "sites-tls.yaml"})
            )
            wait_until(lambda: "Scheduler at" in log.read_text() or "Registered" in log.read_text())

        start("scheduler", "scheduler", "--protocol", "tls")
        for site in SITES:
            tls = ["--tls-cert", f"tls/{site}.pem", "--tls-key", f"tls/{site}.key"]
            tls += ["--tls-ca-file", "tls/ca.pem"]
            start(site, "worker", "--resources", f"site:{site}=1", *tls)
        yield network


def test_the_coordinator_cannot_read_the_sites_directories(network):
    assert (network.root / "eu" / "rows.parquet").exists()
    assert network.coordinate("cat", str(network.root / "eu" / "rows.parquet")).returncode == 1


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("mahalanobis", "model-exchange"), ("mahalanobis", "centralised"), ("lof", "distributed-knn")],
)
def test_the_answer_is_centralised_and_the_counters_agree(network, name, strategy):
    data = {site: str(network.root / site / "rows.parquet") for site in SITES}
    options = {"detector": name, "strategy": strategy, "top": 20, "out": strategy}
    started, before = time.monotonic(), {site: network.sent(site) for site in SITES}
    done = network.coordinate(sys.executable, "-c", JOB, json.dumps([data, options]))
    sent = {site: network.sent(site) - before[site] for site in SITES}
    seconds = time.monotonic() - started
    assert done.returncode == 0, done.stderr
    out = network.root / "coordinator" / strategy
    reference = distad.detect(data, name, strategy="centralised", top=20)
    assert_same_listing(pd.read_csv(out / "anomalies.csv"), reference)
    ledger = pd.read_csv(out / "traffic.csv")
    for site in SITES:
        counted, rounds = ledger["bytes"][ledger["sender"] == site].sum(), ledger["round"].max()
        print(f"{strategy}, {site}: {counted} counted, {sent[site]} sent, {rounds} rounds")
        overhead = SHARE * counted + BYTES_A_ROUND * rounds + BYTES_A_SECOND * seconds
        assert counted <= sent[site] <= counted + overhead
        assert (sent[site] < FRAMES[site].size * 8 / 4) == (strategy == "model-exchange")


def test_no_marker_leaves_its_site(network):
    root, sound = network.root, f"a,b,note\n{NUMBER},2,{TEXT}\n".encode() + b"1,3,x\n2,5,y\n" * 9
    endings = {
        "sound": "",
        "text": f"3,{TEXT},z\n",
        "comma": f'3,"{NUMBER},5",z\n',
        "ragged": f"3,{NUMBER},{TEXT},{TEXT}\n",
        "quote": f'3,{NUMBER},"{TEXT}\n',
        "encoding": f"3,{NUMBER},{TEXT}\xe9\n",
    }
    files = {f"{name}.csv": sound + end.encode("latin-1") for name, end in endings.items()}
    files["corrupt.parquet"] = b"PAR1" + sound + (len(sound)).to_bytes(4, "little") + b"PAR1"
    (root / "us" / "sound.csv").write_bytes(sound.replace(TEXT.encode(), b"x").replace(b"765", b""))
    seen, statuses = [], {}

    def detect(name, *options):
        data = [f"eu={name}", "us=sound.csv", "--cluster", "sites-tls.yaml", "--top", "2"]
        return network.coordinate(*DISTAD, "detect", *data, *options)

    for name, content in files.items():
        (root / "eu" / name).write_bytes(content)
        done = detect(name, "--out", name)
        statuses[name] = done.returncode
        seen += [done.stdout, done.stderr]
    assert statuses.pop("sound.csv") == 0 and set(statuses.values()) <= {0, 2}
    assert statuses["text.csv"] == statuses["ragged.csv"] == statuses["corrupt.parquet"] == 2
    seen += [(root / f"{machine}.log").read_text() for machine in ("scheduler", "us")]
    seen += [p.read_text() for p in (root / "coordinator").glob("*.csv/*")]
    assert [text for text in seen if TEXT in text or NUMBER in text] == []
    detect("sound.csv", "--out", "kept", "--keep", "all", "--top", "20")
    kept = (root / "coordinator" / "kept" / "anomalies.csv").read_text()
    assert TEXT in kept and NUMBER in kept
