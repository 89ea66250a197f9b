"""Cluster files, `check`, missing sites, and sites that refuse to send rows."""

import json
import os
import shlex
import socket
import ssl
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import Client, Security, versions

import distad
from distad.backends.cluster_file import ClusterFile
from distad.backends.launchers import launch_of
from distad.backends.tasks import get_given_value
from distad.cli.program import cli
from distad.sites import run
from tests.deployments import (
    CONFIGS,
    ENVIRONMENT,
    assert_on_loopback,
    assert_same_listing,
    load_example,
    make_certificates,
    write_config,
)
from tests.helpers import as_frame, assert_same_answer, open_dataset, with_outliers, write_sites

ROWS = with_outliers(3000, 3)
SITES = {"eu": ROWS[:1200], "us": ROWS[1200:]}
REFUSAL = "site 'eu' refuses to send rows"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    make_certificates(directory, "coordinator", "scheduler", "worker")
    return directory


@pytest.fixture(scope="module")
def paths(directory):
    return write_sites(directory, SITES)


@pytest.fixture(scope="module")
def secured(directory):
    """The example's pinned sites over TLS, of which eu refuses to send rows."""
    content = load_example("local-sites.yaml") | {
        "distributed": load_example("slurm.yaml")["distributed"]
    }
    with distad.open_cluster(write_config(content, directory / "start.yaml")) as client:
        yield client


@pytest.fixture(scope="module")
def joining(directory, secured):
    content = load_example("sites-tls.yaml") | {"scheduler-address": secured.scheduler.address}
    return write_config(content, directory / "join.yaml")


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_is_on_loopback_or_needs_its_tls(path, tmp_path):
    content = load_example(path.name)
    assert ClusterFile.read(path).has_tls == (not path.name.startswith("local"))
    if content.pop("distributed", None):
        with pytest.raises(distad.InputError, match="requires TLS"):
            ClusterFile.read(write_config(content, tmp_path / "plain.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("distad: {scheduler: {host: 0.0.0.0}, workers: [{}]}", "requires TLS"),
        ("distad: {scheduler: {host: ''}, workers: [{}]}", "requires TLS"),
        ("distad: {scheduler: {host: null}, workers: [{}]}", "requires TLS"),
        ("distad: {workers: [{options: {interface: eth0}}]}", "requires TLS"),
        ("distad: {workers: [{options: {dashboard_address: ':8787'}}]}", "dashboard"),
        ("distad: {workers: [{no_rows: true}]}", "no key 'no_rows'"),
        ("distad: {workers: [{no-rows: 'no'}]}", "true or false"),
        ('distad: {workers: [{site: "a\'; b"}]}', "site name"),
        ("distad: {workers: [{count: 0}]}", "count must be"),
        ("distad: {workers: [{ssh: {host: a}}]}", "ssh launcher"),
        ("distad: {workers: [{}], launcher: pbs}", "local, ssh, slurm"),
        ("distad: {workers: [{}], site-timeout: soon}", "such as 90s"),
        ("distad: {workers: [{}], site-timeout: 0}", "above 0"),
        ("distad: {workers: 2}", "must be a list"),
        ("", "either scheduler-address"),
        ("- a", "keys and values"),
        ("a: b\n c: [", "YAML at line 2"),
    ],
)
def test_a_bad_cluster_file_is_refused(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(distad.InputError, match=f"bad.yaml: .*{message}"):
        ClusterFile.read(tmp_path / "bad.yaml")


def test_a_file_starts_a_cluster_whose_result_outlives_it(paths):
    result = distad.detect(paths, top=5, cluster=CONFIGS / "local.yaml")
    assert_same_answer(result, distad.detect(paths, top=5))


def test_everything_listens_on_loopback(secured, client):
    assert_on_loopback([os.getpid(), *secured.run(os.getpid).values()])
    assert_on_loopback(client.run(os.getpid).values())


def test_joining_needs_the_certificate(secured, joining, paths):
    result = distad.detect(paths, top=5, cluster=joining, report=True)
    assert_same_answer(result, distad.detect(paths, top=5))
    plain = Security(require_encryption=False)
    with pytest.raises(OSError):
        Client(secured.scheduler.address.replace("tls", "tcp"), timeout=0.3, security=plain)


def test_a_broken_tls_connection_does_not_break_another(secured):
    context = secured.security.get_connection_args("client")["ssl_context"]
    address = ("127.0.0.1", secured.cluster.scheduler.port)
    with (
        context.wrap_socket(socket.create_connection(address)) as broken,
        context.wrap_socket(socket.create_connection(address)) as healthy,
    ):
        socket.socket.shutdown(broken, socket.SHUT_WR)
        with pytest.raises(BrokenPipeError):
            broken.send(b"x")
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            while healthy.recv(4096):  # The scheduler's handshake message may have arrived.
                pass


def test_the_slurm_job_script(secured):
    cluster = ClusterFile.read(CONFIGS / "slurm.yaml")
    group = cluster.groups[1]
    group.options.update(cores=4)
    launch = launch_of(cluster, group, secured.security, "")
    script = launch("tls://127.0.0.1:1", name="us-0").job_script()
    assert "#SBATCH --mem=15G" in script
    words = shlex.split(script.splitlines()[-1])
    arguments = dict(pairwise(words))
    assert arguments["--resources"] == "site:us=1"
    assert arguments["--dashboard-address"] == "127.0.0.1:0"
    assert arguments["--tls-key"].endswith("worker.key")


@pytest.mark.parametrize(
    "job",
    [
        {"keep": "c0"},
        {"keep": "all", "allow_rows": True},
        {"strategy": "centralised"},
        {"strategy": "data-exchange", "sample": 50},
        {"strategy": "distributed-knn", "detector": "knn"},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_known", [True, False])
def test_a_site_refuses_to_send_rows(secured, paths, job, is_known, monkeypatch):
    """The site's worker refuses by itself, even if the coordinator takes no notice."""
    if not is_known:
        monkeypatch.setattr("distad.backends.dask_runner.DaskRunner.refuses_rows", lambda *_: False)
    with pytest.raises(distad.InputError, match=REFUSAL):
        distad.detect(paths, top=20, client=secured, **job)


def test_the_refusal_holds_off_the_ledger_and_for_lazy_values(secured, paths):
    with open_dataset(paths, **{"client": secured}) as dataset:
        sites = dataset.rows.group_by_site()
        with dataset.rows.session.suspend_ledger(unless=False):
            assert len(run(sites["us"].collect())[0]) == 1800
            with pytest.raises(distad.InputError, match=REFUSAL):
                run(sites["eu"].collect())
        with pytest.raises(distad.InputError, match=REFUSAL):
            secured.compute(sites["eu"].delay()[0]).result()


def test_a_refusing_site_s_rows_never_pickle(secured, paths):
    """A retiring worker would hand them to another site."""
    with open_dataset(paths, **{"client": secured}) as dataset:
        stored = dataset.rows.store(get_given_value)
        run(stored.collect(_count_rows))
        kept = dataset.rows.session.runner._kept
        eu, us = (kept[part.task].result()._value for part in stored.partitions)
    assert eu is None and len(us) == 1800


def _count_rows(rows):
    return len(rows)


def test_a_refusing_site_still_works_alone(secured, paths):
    options = {"top": 5, "partition_bytes": 10_000}
    alone = distad.detect({"eu": paths["eu"]}, "knn", client=secured, report=True, **options)
    assert "c0" not in alone.anomalies
    assert_same_listing(alone.anomalies, distad.detect({"eu": paths["eu"]}, "knn", **options))
    with pytest.raises(distad.InputError, match=r"fewer than 5 rows at eu.*refuse"):
        distad.detect({"eu": ROWS[:3], "us": ROWS}, client=secured, allow_rows=True)


def test_every_output_names_a_missing_site(joining, paths, tmp_path, caplog):
    caplog.set_level("WARNING")
    data = [f"us={paths['us']}", f"asia={paths['eu']}", "--cluster", str(joining)]
    options = ["--allow-missing", "asia", "--top", "3", "--out", str(tmp_path), "--overwrite"]
    done = CliRunner().invoke(cli, ["detect", *data, *options, "--scores"], catch_exceptions=False)
    assert "Missing sites: asia" in done.output
    assert "without missing sites: asia" in caplog.text
    assert json.loads((tmp_path / "summary.json").read_text())["missing_sites"] == ["asia"]
    listed = pd.read_csv(tmp_path / "anomalies.csv")
    assert listed["missing_sites"].tolist() == ["asia"] * 3
    assert "c0" not in listed  # One site is left, but it was not given alone.
    assert "missing sites: asia." in (tmp_path / "report.html").read_text()
    (part,) = (tmp_path / "scores").glob("*/*.parquet")
    assert pd.read_parquet(part).attrs["missing_sites"] == ["asia"]
    CliRunner().invoke(cli, ["compare", *data, *options], catch_exceptions=False)
    assert set(pd.read_csv(tmp_path / "comparison.csv")["missing_sites"]) == {"asia"}
    assert "missing sites: asia." in (tmp_path / "report.html").read_text()
    sites = {f"s{i}": paths["eu"] for i in range(4)} | {"asia": str(tmp_path / "none.csv")}
    found = distad.correlate(sites, "odd-site", top=1, allow_missing="asia", out=tmp_path / "odd")
    assert found.summary["missing_sites"] == found.events["missing_sites"].tolist() == ["asia"]
    assert "missing sites: asia." in (tmp_path / "odd" / "report.html").read_text()


def test_only_absence_is_allowed(paths, tmp_path):
    data = {**paths, "asia": str(tmp_path / "*.csv")}
    result = distad.detect(data, top=5, allow_missing=["eu", "asia"])
    assert result.summary["missing_sites"] == ["asia"]
    assert_same_answer(result, distad.detect(paths, top=5))
    with pytest.raises(distad.InputError, match="every site is missing"):
        distad.detect({"asia": data["asia"]}, allow_missing="asia")
    with pytest.raises(distad.InputError, match="no site aisa"):
        distad.detect(data, allow_missing="aisa")
    (tmp_path / "broken.csv").write_text("c0,c1,c2\n1,2\n")
    with pytest.raises(distad.InputError, match=r"broken\.csv"):
        distad.detect(data, allow_missing="asia")


def test_check_describes_a_sound_job(secured, paths):
    checkup = distad.check(paths, client=secured)
    assert checkup.ok and not checkup.warnings
    assert checkup.sites.to_numpy().tolist() == [
        ["eu", "ready", 1, 1200, 3, True],
        ["us", "ready", 1, 1800, 3, False],
    ]
    assert sorted(checkup.workers["sites"]) == ["eu", "us"]
    assert set(checkup.workers["numpy"]) == {np.__version__}
    assert checkup.features == ["c0", "c1", "c2"]
    assert not any("ROWS" in line for line in checkup.crosses)
    pooling = distad.check(paths, client=secured, strategy="centralised")
    assert any(line.startswith("ROWS: 3,000") for line in pooling.crosses)
    assert [problem[: len(REFUSAL)] for problem in pooling.problems] == [REFUSAL]


def test_check_lists_each_problem(secured, paths, tmp_path):
    data = {"eu": paths["eu"], "us": str(tmp_path / "none.csv"), "asia": paths["us"]}
    checkup = distad.check(data, client=secured, site_timeout=1)
    assert checkup.sites["status"].tolist() == ["ready", "unreadable", "missing"]
    assert "asia" in checkup.problems[0] and "none.csv" in checkup.problems[1]
    as_frame(ROWS[:, :2]).to_csv(tmp_path / "narrow.csv", index=False)
    done = CliRunner().invoke(cli, ["check", paths["eu"], str(tmp_path / "narrow.csv")])
    assert isinstance(done.exception, distad.InputError)
    assert "narrow.csv" in done.output.split("Problem:")[1] and "c2" in str(done.exception)


def test_check_notices_another_version(secured, paths, tmp_path):
    (tmp_path / "distad-0.0.1.dist-info").mkdir()
    (tmp_path / "distad-0.0.1.dist-info" / "METADATA").write_text("Name: distad\nVersion: 0.0.1\n")

    def search(directories):
        sys.path[:] = directories
        versions._version_cached.cache_clear()

    secured.run(search, [str(tmp_path), *sys.path])
    try:
        problems = distad.check(paths, client=secured).problems
    finally:
        secured.run(search, sys.path)
    assert len(problems) == 2 and "has distad 0.0.1" in problems[0]


def test_a_script_without_a_main_guard_gets_one_clear_error(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import distad\ndistad.detect([[1.0], [2.0], [4.0]], workers=2)\n")
    done = subprocess.run(
        [sys.executable, script], env=ENVIRONMENT, capture_output=True, text=True, timeout=120
    )
    assert done.stderr.count("Traceback") == 1
    assert 'if __name__ == "__main__":' in done.stderr.splitlines()[-1]
