"""Ctrl-C at fixed points of the command's start-up, sent to its process group as by a terminal."""

import subprocess
import sys

import pytest

from tests.deployments import ENVIRONMENT

SCRIPT = """
import os, signal, sys, time

def interrupt():
    os.killpg(0, signal.SIGINT)
    time.sleep(20)

class Finalizer:
    def __del__(self):
        interrupt()

def interrupt_in_finalizer():
    Finalizer()
    for _ in range(500):
        time.sleep(0.01)

def interrupt_in_extension():
    try:
        interrupt()
    except KeyboardInterrupt:
        raise ImportError("initialization failed")

def interrupt_at_import(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        {action}()

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt_at_import)
from distad.cli import main
main()
"""
SPAWN_SCRIPT = """
import os, signal, threading, time, psutil
from distad.backends import processes
from distad.cli import main

def interrupt_importing_worker():
    while not any("numpy" in m.path for c in psutil.Process().children() for m in c.memory_maps()):
        time.sleep(0.01)
    os.killpg(0, signal.SIGINT)

def start_watching():
    threading.Thread(target=interrupt_importing_worker, daemon=True).start()

signal.signal(signal.SIGINT, signal.default_int_handler)
processes.START_METHOD = "spawn"
processes.require_main_guard = start_watching
main()
"""


def assert_interrupted(script, directory, *options):
    (directory / "data.csv").write_text("a\n1\n2\n4\n")
    command = [sys.executable, "-c", script, "detect", "data.csv", "--out", "out", *options]
    process = subprocess.run(
        command,
        cwd=directory,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=120,
    )
    assert (process.returncode, process.stderr.strip()) == (1, "distad: error: interrupted")
    assert not (directory / "out").exists()


@pytest.mark.parametrize(
    ("module", "action", "options"),
    [
        ("click", "interrupt", []),
        ("numpy", "interrupt_in_finalizer", []),
        ("distributed", "interrupt_in_finalizer", ["--workers", "2"]),
        ("distributed", "interrupt_in_extension", ["--workers", "2"]),
    ],
)
def test_an_interrupt_during_an_import_prints_one_line(module, action, options, tmp_path):
    assert_interrupted(SCRIPT.format(module=module, action=action), tmp_path, *options)


@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists memory maps on Linux only")
def test_spawned_workers_ignore_an_interrupt(tmp_path):
    """`spawn` is the start method on macOS."""
    assert_interrupted(SPAWN_SCRIPT, tmp_path, "--workers", "1")
