"""Secrets in Dask's configuration, with an SSH server on loopback and a mock `sbatch`."""

import asyncio
import base64
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import asyncssh
import dask
import psutil
import pytest
from distributed.utils import LoopRunner

import distad
from tests.deployments import ENVIRONMENT, PROJECT, make_certificates, write_config

WORKER_TOKEN, OTHER_TOKEN = "token-for-workers", "token-for-the-coordinator"


@pytest.fixture
def keys(tmp_path):
    make_certificates(tmp_path, "client", "scheduler", "worker")
    return {path.name: path.read_text() for path in (tmp_path / "tls").iterdir()}


def write_cluster_file(keys, path, launcher, group):
    tls = {
        role: {"cert": keys[f"{role}.pem"], "key": keys[f"{role}.key"]}
        for role in ("client", "scheduler", "worker")
    }
    content = {
        "distad": {"launcher": launcher, "workers": [{"site": "eu", **group}]},
        "distributed": {
            "comm": {"tls": {"ca-file": keys["ca.pem"], **tls}},
            "nanny": {"environ": {"STORAGE_TOKEN": WORKER_TOKEN}},
        },
        "gateway": {"token": OTHER_TOKEN},
    }
    return write_config(content, path)


def find_secrets(text, keys):
    """The secrets in `text`, plain or inside a serialised Dask configuration."""
    for encoded in re.findall(r"eyJ[\w-]+=*", text):
        with suppress(ValueError):
            text += base64.urlsafe_b64decode(encoded).decode()
    secrets = {name: key.splitlines()[1] for name, key in keys.items() if name.endswith(".key")}
    secrets |= {WORKER_TOKEN: WORKER_TOKEN, OTHER_TOKEN: OTHER_TOKEN}
    return {name for name, secret in secrets.items() if secret in text}


def assert_worker_has_only_its_secrets(client, keys):
    def describe_worker():
        processes = [psutil.Process(), psutil.Process().parent()]
        command_lines = json.dumps([process.cmdline() for process in processes])
        return command_lines, json.dumps([dask.config.config, dict(os.environ)], default=str)

    assert all(client.run(lambda: "distad.tls" in sys.modules).values())
    ((command_lines, state),) = client.run(describe_worker).values()
    assert find_secrets(command_lines, keys) == set()
    assert find_secrets(state, keys) == {"worker.key", WORKER_TOKEN}


@contextmanager
def serve_ssh(commands):
    """Yields its port and a user's key. The server appends each command to `commands`."""
    host_key, user_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    children = []

    async def run_command(process):
        commands.append(process.command)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        child = subprocess.Popen(f"exec {process.command}", shell=True, env=ENVIRONMENT, **pipes)
        children.append(child)
        await process.redirect(child.stdin, child.stdout, child.stderr)
        process.exit(await asyncio.to_thread(child.wait))

    async def listen():
        authorized = asyncssh.import_authorized_keys(user_key.export_public_key().decode())
        return await asyncssh.listen(
            "127.0.0.1",
            server_host_keys=[host_key],
            authorized_client_keys=authorized,
            process_factory=run_command,
            encoding=None,
        )

    runner = LoopRunner()
    runner.start()
    listener = runner.run_sync(listen)
    try:
        yield listener.get_port(), user_key
    finally:
        for child in children:
            child.terminate()
            child.wait()
        runner.loop.add_callback(listener.close)
        runner.run_sync(listener.wait_closed)
        runner.stop()


def test_ssh_sends_only_the_worker_s_secrets_and_not_on_a_command_line(keys, tmp_path):
    commands = []
    with serve_ssh(commands) as (port, user_key):
        user_key.write_private_key(tmp_path / "user")
        connection = {"host": "127.0.0.1", "port": port, "client_keys": [str(tmp_path / "user")]}
        connection |= dict.fromkeys(("known_hosts", "config", "agent_path"))
        path = write_cluster_file(keys, tmp_path / "ssh.yaml", "ssh", {"ssh": connection})
        with distad.open_cluster(path) as client:
            assert commands and find_secrets(" ".join(commands), keys) == set()
            assert_worker_has_only_its_secrets(client, keys)


def test_slurm_sends_only_the_worker_s_secrets_and_not_in_the_script(keys, tmp_path, monkeypatch):
    mocks = {
        "sbatch": 'cp "$1" job.sh; bash job.sh > job.log 2>&1 & echo $! | tee job.pid',
        "scancel": "",
    }
    for name, script in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY", keys["scheduler.key"])
    group = {"python": sys.executable, "options": {"cores": 1, "memory": "2GB"}}
    path = write_cluster_file(keys, tmp_path / "slurm.yaml", "slurm", group)
    with distad.open_cluster(path) as client:
        job = psutil.Process(int((tmp_path / "job.pid").read_text()))
        processes = [job, *job.children(recursive=True)]
        try:
            assert find_secrets((tmp_path / "job.sh").read_text(), keys) == set()
            assert_worker_has_only_its_secrets(client, keys)
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
