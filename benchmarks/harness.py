"""Data, timing and table lines for the suites."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from distad.detectors.base import Detector
from distad.detectors.registry import select_detectors
from distad.detectors.series.base import SeriesDetector
from distad.kernels.parallel import get_thread_count

POINT_DETECTORS = select_detectors(Detector)
SERIES_DETECTORS = select_detectors(SeriesDetector)

Line = tuple[str, str, str, str, str]
PUBLIC_DATA = Path(os.environ.get("DISTAD_DATA", Path(__file__).parents[2] / "shared" / "data"))
_MAX_RUNS = 9


def describe_machine() -> str:
    return f"{get_thread_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def make_clusters(n: int, width: int, seed: int = 0) -> np.ndarray:
    """Eight correlated Gaussian clusters and 0.1% uniform noise, in random order."""
    layout = np.random.default_rng(width)
    centres = layout.uniform(-10, 10, (8, width))
    shapes = layout.normal(size=(8, width, width)) / np.sqrt(width)
    rng = np.random.default_rng(seed)
    rows, members = rng.normal(size=(n, width)), rng.integers(8, size=n)
    for cluster in range(8):
        here = members == cluster
        rows[here] = rows[here] @ shapes[cluster] + centres[cluster]
    rows[rng.choice(n, n // 1000, replace=False)] = rng.uniform(-14, 14, (n // 1000, width))
    return rows


def make_gaussian(n: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(n, width))


def load_public_table(name: str, max_rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The features and labels of at most `max_rows` rows of an ADBench set."""
    table = pd.read_parquet(PUBLIC_DATA / "tabular" / f"{name}.parquet")
    if len(table) > max_rows:
        table = table.sample(max_rows, random_state=seed)
    return np.ascontiguousarray(table.drop(columns="label"), float), table["label"].to_numpy()


def as_sites(rows: np.ndarray, count: int) -> dict[str, np.ndarray]:
    return {f"site{i}": part for i, part in enumerate(np.array_split(rows, count))}


def measure_seconds(work: Callable[[], object], budget: float = 1.0) -> float:
    """The best of the runs that fit in the budget. A first run may compile, so seldom counts."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < budget and len(times) < _MAX_RUNS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def compare_speed(
    case: str, ours: Callable[[], object], peers: dict[str, Callable[[], object]], target: float
) -> Line:
    """Against the fastest of the peers."""
    mine = measure_seconds(ours)
    theirs, name = min((measure_seconds(peer), name) for name, peer in peers.items())
    ratio = theirs / mine
    verdict = format_target(f"{target:g}x", ratio >= target)
    return case, f"{mine:.3g} s", f"{name} {theirs:.3g} s", f"{ratio:.1f}x", verdict


def format_target(target: str, is_met: bool) -> str:
    return target if is_met else f"{target}, missed"
