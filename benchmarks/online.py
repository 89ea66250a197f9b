"""Streams. Each row is scored and then learned. River has its default 10 trees, and distad 25."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from river import anomaly
from sklearn.metrics import roc_auc_score

import distad
from benchmarks.harness import (
    PUBLIC_DATA,
    Line,
    format_target,
    load_public_table,
    make_clusters,
    make_gaussian,
    measure_seconds,
)
from distad.config.stream import POLICIES

TREES, WIDTH, RIVER_ROWS, FILE_ROWS = "half-space-trees", 16, 20_000, 100_000


def make_river_records(rows: np.ndarray) -> list[dict[str, float]]:
    """River's trees need columns between 0 and 1. It is given them, and that is not timed."""
    scaled = (rows - rows.min(axis=0)) / np.ptp(rows, axis=0).clip(1e-300)
    return pd.DataFrame(scaled).add_prefix("x").to_dict("records")


def score_with_river(records: list[dict[str, float]]) -> list[float]:
    model, scores = anomaly.HalfSpaceTrees(seed=0), []
    for record in records:
        scores.append(model.score_one(record))
        model.learn_one(record)
    return scores


def measure_rate(count: int, batches: list, name: str = TREES) -> float:
    def follow() -> None:
        stream = distad.Stream(name)
        for batch in batches:
            stream.update(batch)

    return count / measure_seconds(follow)


def compare_with_river() -> Iterator[Line]:
    rows = make_clusters(1_000_000, WIDTH)
    few = rows[:RIVER_ROWS]
    records, frame = make_river_records(few), pd.DataFrame(few).add_prefix("x")
    theirs = RIVER_ROWS / measure_seconds(lambda: score_with_river(records))
    for case, count, batches, target in [
        ("1M rows in batches of 1,000", len(rows), np.split(rows, 1000), 50),
        ("1M rows in batches of 100,000", len(rows), np.split(rows, 10), 50),
        ("100k rows in batches of 1,000", 100_000, np.split(rows[:100_000], 100), 50),
        ("a row at a time, as arrays", RIVER_ROWS, np.split(few, RIVER_ROWS), 1),
        ("a row at a time, as dicts", RIVER_ROWS, records, 1),
        ("a row at a time, as frames", 5000, [frame[i : i + 1] for i in range(5000)], 1),
    ]:
        ours = measure_rate(count, batches)
        figures = f"{ours:,.0f} rows/s", f"River {theirs:,.0f} rows/s", f"{ours / theirs:.1f}x"
        yield f"`{TREES}`, {case}", *figures, format_target(f"{target}x", ours >= target * theirs)
    for name in ("zscore", "mahalanobis", "histogram", "ewma", "spot", "surprise"):
        values = rows if name in ("zscore", "mahalanobis", "histogram") else rows[:, 0].copy()
        ours = measure_rate(len(rows), np.split(values, 1000), name)
        yield f"`{name}`, batches of 1,000", f"{ours:,.0f} rows/s", "", "", ""


def measure_accuracy() -> Iterator[Line]:
    areas = []
    for path in sorted((PUBLIC_DATA / "tabular").glob("*.parquet")):
        rows, labels = load_public_table(path.stem, 6000)
        order = np.random.default_rng(0).permutation(len(rows))
        rows, labels = rows[order], labels[order][250:]
        if len(rows) >= 2000 and labels.sum() >= 3:
            both = distad.Stream(TREES).update(rows), score_with_river(make_river_records(rows))
            areas.append([roc_auc_score(labels, scores[250:]) for scores in both])
    if areas:
        ours, theirs = np.mean(areas, axis=0)
        case = f"`{TREES}`, mean AUROC on {len(areas)} shuffled ADBench sets"
        yield (
            case,
            f"{ours:.3f}",
            f"River {theirs:.3f}",
            "",
            format_target("as good", ours >= theirs),
        )


def measure_recovery() -> Iterator[Line]:
    rows = make_gaussian(40_000, 4)
    rows[20_300:] += 5
    for name in ("mahalanobis", "histogram", TREES):
        for policy in POLICIES:
            stream = distad.Stream(name, policy=policy)
            stream.update(rows)
            before, _, after = np.histogram(stream.alerts["row"], [0, 20_300, 22_000, 40_000])[0]
            before, after = before / 20_050, after / 18_000
            case = f"`{name}`, {policy}: alarms from 1,700 rows after a lasting shift"
            verdict = format_target("at most 2x", after <= 2 * before)
            yield case, f"{after:.2%}", f"before it {before:.2%}", f"{after / before:.1f}x", verdict


def measure_watch(*arguments: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of the command."""
    words, peak = [sys.executable, "-m", "distad", "watch", "--once", *arguments], 0
    start = time.perf_counter()
    with psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"distad watch {' '.join(arguments)} failed")
    return time.perf_counter() - start, peak / 1e6


def measure_command_line() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as directory:
        table = pd.DataFrame(make_gaussian(FILE_ROWS, 4)).add_prefix("x").round(5)
        table.to_csv(Path(directory, "rows.csv"), index=False)
        table.to_json(Path(directory, "rows.jsonl"), orient="records", lines=True)

        def sites(ending: str, files: int, *names: str) -> list[str]:
            paths = [Path(directory, f"{name}-{ending}-{files}") for name in names]
            for path in paths:
                path.mkdir()
                for number in range(files):
                    (path / f"{number}.{ending}").write_bytes(
                        Path(directory, f"rows.{ending}").read_bytes()
                    )
            return list(map(str, paths))

        measure_watch(*sites("csv", 1, "a", "b"))
        (_, small), (elapsed, large) = (
            measure_watch(*sites("csv", files, "a", "b"), "--checkpoint", f"{directory}/c{files}")
            for files in (5, 50)
        )
        case = "`watch`, 10M rows of CSV at two sites, with verdicts and checkpoints"
        figures = (
            f"{large:.0f} MB, {elapsed:.0f} s",
            f"1M rows {small:.0f} MB",
            f"{large / small:.2f}x",
        )
        yield case, *figures, format_target("flat", large <= 1.1 * small)
        for case, arguments in [
            ("1M rows of CSV", sites("csv", 10, "c")),
            ("1M rows of JSON Lines", sites("jsonl", 10, "c")),
            ("200k rows at two sites on Dask", [*sites("csv", 1, "d", "e"), "--workers", "2"]),
        ]:
            yield (
                f"`watch`, {case}, with start-up",
                f"{measure_watch(*arguments)[0]:.1f} s",
                "",
                "",
                "",
            )


def run() -> Iterator[Line]:
    for part in (compare_with_river, measure_accuracy, measure_recovery, measure_command_line):
        yield from part()
