"""Every detector through every interface, with default settings, on data that is new to it."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

import distad
from benchmarks.estimators import fit_and_score
from benchmarks.harness import POINT_DETECTORS, measure_seconds
from benchmarks.peers import PEERS
from distad.backends.clusters import start_local_cluster
from distad.detectors.registry import describe_detectors

HEADER = (
    *("Detector", "Rows x columns", "Peer", "Estimator", "`detect`", "Dask"),
    *("CLI, Parquet", "CLI, CSV", "Peak memory", "Rounds", "Bytes"),
)
SHAPES = [(1000, 8), (1000, 100), (100_000, 8), (100_000, 100), (1_000_000, 8), (10_000_000, 8)]
SITES = 4
MAX_CSV_CELLS = 10_000_000
# A case is left out where the one before it shows that it would take longer than this.
MAX_SECONDS = 10
SEARCHES = {"knn": 1.4, "lof": 1.4, "dbscan": 1.4, "discord": 2, "sequence-knn": 2}
WITHOUT_COMMAND = {(1000, 100), (1_000_000, 2), (1_000_000, 3), (1_000_000, 8)}
# A child's peak memory starts at that of its parent, so a small process must be the parent.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def make_mixed_table(n: int, width: int) -> np.ndarray:
    """Amounts, counts, heavy tails and shares, all driven by three hidden factors."""
    rng = np.random.default_rng(n + width)
    rows = rng.normal(size=(n, 3)) @ np.random.default_rng(width).normal(0, 0.5, (3, width))
    rows += rng.normal(0, 0.5, rows.shape)
    rows[:, 0::4] = np.exp(0.6 * rows[:, 0::4])
    rows[:, 1::4] = rng.poisson(np.exp(2 + 0.4 * rows[:, 1::4]))
    rows[:, 2::4] = np.abs(50 + rows[:, 2::4] + rng.standard_t(4, rows[:, 2::4].shape))
    rows[:, 3::4] = 1 / (1 + np.exp(rows[:, 3::4]))
    return rows


def run_command(*arguments: object) -> tuple[float, float]:
    """A Python process's seconds, and its peak memory in MB."""
    launch = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    elapsed, kilobytes = subprocess.run(launch, stdout=subprocess.PIPE, check=True).stdout.split()
    return float(elapsed), float(kilobytes) / 1000


def make_table(name: str, family: str, n: int, width: int) -> tuple[pd.DataFrame, dict[str, str]]:
    """Rows of the kind that the detector takes, and the options that name their columns."""
    rng, steps = np.random.default_rng(n), np.arange(n)
    if family == "series":
        load = (
            9 * np.sin(steps * np.pi / 24) ** 3
            + rng.standard_t(5, n)
            + rng.normal(0, 0.02, n).cumsum()
        )
        length = 125 if name == "odd-series" else n
        return pd.DataFrame({"t": steps, "k": steps // length, "y": load}), {
            "time": "t",
            "key": "k",
        }
    if name.startswith("sequence"):
        actions = (steps % 20 + rng.geometric(0.97, n)) % 23
        return pd.DataFrame({"k": steps // 20, "event": actions}), {"key": "k"}
    if name == "spatial-scan":
        x, y = rng.normal(size=(2, n))
        return pd.DataFrame({"x": x, "y": y, "cases": rng.poisson(3, n)}), {}
    if name == "graph":
        return pd.DataFrame(n / 5 * rng.random((n, 2)) ** 2, columns=["src", "dst"]).astype(int), {}
    options = {"context": "x0,x2"} if family == "contextual" else {}
    return pd.DataFrame(make_mixed_table(n, width)).add_prefix("x"), options


def time_call(work, is_warm: bool) -> float:
    """Long work is run once, where a smaller case has compiled its kernels."""
    start = time.perf_counter()
    work()
    first = time.perf_counter() - start
    return first if first > 0.3 and is_warm else measure_seconds(work, 0.1)


def measure(name, table, files, options, client, with_peer) -> tuple[list[str], float, float]:
    time_of = partial(time_call, is_warm=len(table) > 1000 or table.shape[1] > 8)
    peer = alone = np.nan
    if name in POINT_DETECTORS:
        rows = np.ascontiguousarray(table)
        alone = time_of(partial(fit_and_score, name, rows))
    if with_peer:
        with warnings.catch_warnings(action="ignore"), suppress(ValueError, RuntimeError):
            peer = time_of(partial(PEERS[name][1], rows))
    job = partial(distad.detect, {path.stem: path for path in files["parquet"]}, name, **options)
    summaries = []
    threads = time_of(lambda: summaries.append(job().summary))
    times = [peer, alone, threads, time_of(partial(job, client=client, shared_pool=True))]
    runs = []
    if (len(table), table.shape[1]) not in WITHOUT_COMMAND:
        flags = {"detector": name, "out": files["parquet"][0].with_name("out"), **options}
        words = ["--overwrite", *(f"--{key}={value}" for key, value in flags.items())]
        runs = [run_command("-m", "distad", "detect", *paths, *words) for paths in files.values()]
    times += [elapsed for elapsed, _ in runs] + [np.nan] * (2 - len(runs))
    cells = ["" if np.isnan(value) else f"{float(f'{value:.2g}'):g}" for value in times]
    memory, traffic = f"{runs[0][1]:,.0f} MB" if runs else "", summaries[0]["traffic"]
    cells += [memory, str(traffic["rounds"]), f"{traffic['bytes'] / 1000:,.0f} kB"]
    return cells, peer, np.nanmax([alone, threads])


def write_sites(table: pd.DataFrame, directory: Path) -> dict[str, list[Path]]:
    kinds = ("parquet", "csv") if table.size <= MAX_CSV_CELLS else ("parquet",)
    files = {kind: [directory / f"site{i}.{kind}" for i in range(SITES)] for kind in kinds}
    for i, indices in enumerate(np.array_split(np.arange(len(table)), SITES)):
        part = pa.Table.from_pandas(table.iloc[indices], preserve_index=False)
        for kind, paths in files.items():
            (csv.write_csv if kind == "csv" else parquet.write_table)(part, paths[i])
    return files


def run() -> Iterator[tuple[str, ...]]:
    requested = os.environ.get("DETECTORS", "").split()
    entries = [
        entry for entry in describe_detectors() if entry["name"] in requested or not requested
    ]
    entries = [entry for entry in entries if entry["family"] != "cross-site"]  # See correlate.py.
    lines, last = {entry["name"]: [] for entry in entries}, {}
    with tempfile.TemporaryDirectory() as directory, start_local_cluster(2) as client:
        for (n, width), entry in product(SHAPES, entries):
            name, is_point = entry["name"], entry["name"] in POINT_DETECTORS
            n = (n == 1000 and entry["most_rows"]) or n
            size, peer, ours = last.get((name, width), (n, 0, 0))
            # Searches grow faster than the rows, and the smallest cases are mostly overhead.
            growth = (n / size) ** SEARCHES.get(name, 1) / (1 + 9 * (size <= 1000))
            is_defined = n <= (entry["most_rows"] or n) and (is_point or width == 8)
            if not is_defined or (size > 1000 and ours * growth > 2 * MAX_SECONDS):
                continue
            if not (is_point and last.get("written") == (n, width)):
                table, roles = make_table(name, entry["family"], n, width)
                files = write_sites(table, Path(directory))
                last["written"] = is_point and (n, width)
            options = {"strategy": entry["strategy"], "top": min(100, n // 100 + 1), **roles}
            with_peer = name in PEERS and peer * growth < MAX_SECONDS
            cells, *times = measure(name, table, files, options, client, with_peer)
            last[name, width] = n, *times
            lines[name].append((f"`{name}`", f"{n:,} x {table.shape[1]}", *cells))
    for group in lines.values():
        yield from group
