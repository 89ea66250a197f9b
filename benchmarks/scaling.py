"""More workers, more sites, and from the measured costs an estimate for a large cluster."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import distad
from benchmarks.harness import Line, as_sites, format_target, measure_seconds
from benchmarks.interfaces import make_mixed_table
from distad.backends.clusters import start_local_cluster
from distad.backends.threads import PARTITION_BYTES
from distad.io.rows import Rows
from distad.sites import Sites, driver
from distad.sites.placement import Placement

FILES, ROWS_A_FILE, WIDTH = 16, 1_000_000, 16
WORKERS, ROWS = 100, 10_000_000_000
SMALL_PARTITIONS = 256


def count_tasks(client) -> int:
    return client.cluster.scheduler.n_tasks


def _count_rows(rows: Rows) -> int:
    return len(rows)


def _make_bytes(rows: Rows, size: int) -> np.ndarray:
    return np.ones(size, np.uint8)


def measure_unit_costs(client) -> tuple[float, float]:
    """The seconds for a round with no work in it, and for each byte of a reply."""
    with Placement(client=client).session({"any": None}) as session:
        rows = Sites.holding(Rows.from_values(np.zeros((1, 1))), session)
        empty = measure_seconds(lambda: driver.run(rows.collect(_count_rows)))
        return empty, (
            measure_seconds(lambda: driver.run(rows.collect(_make_bytes, 10**8))) - empty
        ) / 10**8


def estimate(name, client, one_worker: float) -> Iterator[Line]:
    """The scheduler's and the workers' times are added, though they overlap."""
    with tempfile.TemporaryDirectory() as directory:
        for index, part in enumerate(
            np.split(make_mixed_table(500 * SMALL_PARTITIONS, WIDTH), SMALL_PARTITIONS)
        ):
            pd.DataFrame(part).add_prefix("x").to_parquet(Path(directory, f"{index}.parquet"))
        before, start = count_tasks(client), time.process_time()
        result = distad.detect(directory, name, top=100, client=client, partition_bytes=70_000)
        tasks, coordinator = count_tasks(client) - before, time.process_time() - start
    a_round, a_byte = measure_unit_costs(client)
    traffic, partitions = result.summary["traffic"], ROWS * WIDTH * 8 / PARTITION_BYTES
    costs = f"{1000 * coordinator / tasks:.2f} ms a task, {1000 * a_round:.0f} ms a round"
    counts = f"{tasks / SMALL_PARTITIONS:.1f} tasks a partition, {traffic['rounds']} rounds"
    yield (
        f"`{name}`, the coordinator's costs",
        f"{costs}, {1e9 * a_byte:.1f} s a GB",
        counts,
        "",
        "",
    )
    scheduling = partitions * coordinator / SMALL_PARTITIONS
    waiting = traffic["rounds"] * a_round + WORKERS * traffic["bytes"] * a_byte
    working = one_worker * ROWS / (FILES * ROWS_A_FILE) / WORKERS
    parts = (
        f"scheduler {scheduling:.0f} s, workers {working:.0f} s, rounds and bytes {waiting:.1f} s"
    )
    case = f"`{name}`, an estimate for {WORKERS} workers and 10 billion rows"
    yield case, f"about {scheduling + waiting + working:.0f} s", parts, "", ""


def measure_workers() -> Iterator[Line]:
    names, times = ("auto", "mahalanobis"), {}
    with tempfile.TemporaryDirectory() as directory:
        table = pd.DataFrame(make_mixed_table(ROWS_A_FILE, WIDTH)).add_prefix("x")
        for index in range(FILES):
            (table + index / 1000).to_parquet(Path(directory, f"{index}.parquet"))
        for count in (1, 2):
            with start_local_cluster(count, nthreads=1) as client:
                for name in names:
                    job = partial(distad.detect, directory, name, top=100, client=client)
                    times[name, count] = measure_seconds(job, 6)
    with start_local_cluster(2) as client:
        for name in names:
            one, two = times[name, 1], times[name, 2]
            cells = f"{two:.3g} s", f"one worker {one:.3g} s", f"{one / two:.2f}x"
            yield (
                f"`{name}`, 16M x 16 on two workers",
                *cells,
                format_target("1.8x", one >= 1.8 * two),
            )
            distad.detect(make_mixed_table(1000, WIDTH), name, client=client)
            yield from estimate(name, client, one)


def measure_sites() -> Iterator[Line]:
    rows = make_mixed_table(1_000_000, WIDTH)
    for name in ("auto", "mahalanobis"):
        for count in (4, 32, 250, 1000):
            job = partial(distad.detect, as_sites(rows, count), name, top=100)
            traffic = job(local=False).summary["traffic"]
            times = (
                f"{measure_seconds(partial(job, local=False)):.3g} s",
                f"with verdicts {measure_seconds(job):.3g} s",
            )
            sent = f"{traffic['rounds']} rounds, {traffic['bytes'] / count / 1000:.0f} kB a site"
            yield f"`{name}`, 1M x 16 at {count:,} sites, in threads", *times, sent, ""


def run() -> Iterator[Line]:
    yield from measure_workers()
    yield from measure_sites()
