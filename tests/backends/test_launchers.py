"""The SSH and SLURM examples against real servers on loopback."""

import getpass
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import distad
from tests.deployments import (
    PROJECT,
    assert_on_loopback,
    assert_same_listing,
    find_free_port,
    have_ended,
    list_listening_addresses,
    load_example,
    make_certificates,
    mark_opt_in,
    run_server,
    wait_until,
    write_config,
)
from tests.helpers import with_outliers, write_sites

ROWS = with_outliers(3000, 3)


@pytest.fixture
def paths(tmp_path):
    make_certificates(tmp_path, "coordinator", "scheduler", "worker", "eu", "us")
    return write_sites(tmp_path, {"eu": ROWS[:1200], "us": ROWS[1200:]})


def assert_runs_and_ends(file, paths):
    reference = distad.detect(paths, top=5, strategy="centralised")
    with distad.open_cluster(file) as client:
        result = distad.detect(paths, top=5, client=client, site_timeout=120)
        assert_same_listing(result.anomalies, reference)
        pids = client.run(lambda: (os.getpid(), os.getppid()))
        assert all(address.startswith("tls://") for address in pids)
        processes = [psutil.Process(pid) for pair in pids.values() for pid in pair]
        assert_on_loopback([os.getpid(), *(process.pid for process in processes)])
    wait_until(lambda: have_ended(processes), 30)
    result = distad.detect(paths, top=5, cluster=file)
    assert_same_listing(result.anomalies, reference)
    with pytest.raises(distad.SiteError, match="the cluster has closed"):
        result.scores()


@mark_opt_in("ssh")
def test_ssh(paths, tmp_path):
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", tmp_path / key], check=True)
    port = find_free_port()
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {tmp_path}/host
        AuthorizedKeysFile {tmp_path}/user.pub
        AuthenticationMethods publickey
        PidFile none
        StrictModes no
        SetEnv PYTHONPATH={PROJECT}
    """)
    content = load_example("ssh.yaml")
    content["distad"]["scheduler"] = {"host": "127.0.0.1"}
    for group in content["distad"]["workers"]:
        group["python"] = sys.executable
        group["ssh"] = {
            "host": "127.0.0.1",
            "port": port,
            "username": getpass.getuser(),
            "client_keys": [str(tmp_path / "user")],
            "known_hosts": str(tmp_path / "known"),
            "config": None,
            "agent_path": None,
        }
        security = group["options"]["security"]
        security.update({k: v.replace("/etc/distad", str(tmp_path)) for k, v in security.items()})
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    command = [shutil.which("sshd"), "-De", "-f", tmp_path / "sshd_config"]
    with run_server(command, tmp_path / "sshd.log") as sshd:
        wait_until(lambda: list_listening_addresses([sshd.pid]))
        assert_runs_and_ends(write_config(content, tmp_path / "ssh.yaml"), paths)
        content["distad"]["workers"][1]["ssh"]["known_hosts"] = os.devnull
        distrusting = write_config(content, tmp_path / "ssh.yaml")
        with pytest.raises(distad.InputError, match="at us: HostKeyNotVerifiable"):
            distad.detect(paths, cluster=distrusting)
        result = distad.detect(paths, cluster=distrusting, allow_missing="us")
        assert result.summary["missing_sites"] == ["us"]


@mark_opt_in("slurm")
def test_slurm(paths, tmp_path, monkeypatch):
    """As root. The daemons bind the address of their host's name, so that is made `localhost`."""
    (tmp_path / "munge.key").touch(0o600)
    (tmp_path / "munge.key").write_bytes(os.urandom(128))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (tmp_path / "slurm.conf").write_text(f"""
        ClusterName=distad
        SlurmctldHost=localhost(127.0.0.1)
        SlurmctldPort={find_free_port()}
        SlurmdPort={find_free_port()}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthInfo=socket={tmp_path}/munge.socket
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU_Memory
        SlurmdParameters=config_overrides
        NodeName=localhost NodeAddr=127.0.0.1 CPUs=12 RealMemory=64000
        PartitionName=all Nodes=localhost Default=YES State=UP
    """)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    monkeypatch.chdir(tmp_path)
    content = load_example("slurm.yaml")
    content["distad"] |= {"scheduler": {"host": "127.0.0.1"}, "site-timeout": "2m"}
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "-Ff", *(f"--{o}={tmp_path}/munge.{end}" for o, end in files.items())]
    with ExitStack() as stack:
        stack.enter_context(run_server(munged, tmp_path / "munged.log"))
        wait_until((tmp_path / "munge.socket").exists)
        for name in ("slurmctld", "slurmd"):
            command = ["unshare", "--uts", "sh", "-c", f"hostname localhost && exec {name} -D"]
            daemon = stack.enter_context(
                run_server(command, tmp_path / f"{name}.log", env=os.environ)
            )
            wait_until(lambda pid=daemon.pid: list_listening_addresses([pid]), 20)
            assert_on_loopback([daemon.pid])
        assert_runs_and_ends(write_config(content, tmp_path / "slurm.yaml"), paths)
        wait_until(lambda: not subprocess.check_output(["squeue", "--noheader"]))
