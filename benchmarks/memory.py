"""Parquet data larger than the memory of two Dask workers of 700 MB each, with verdicts."""

import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import distad
from benchmarks.harness import Line, format_target, make_clusters
from distad.backends.clusters import start_local_cluster

LIMIT, FILE_ROWS, WIDTH = 700e6, 500_000, 16
FILE_BYTES = FILE_ROWS * WIDTH * 8


def measure(case, directory, files, **options) -> Line:
    sites = {site: f"{directory}/{site}-*.parquet" for site in "ab"}
    with start_local_cluster(2, memory_limit=LIMIT) as client:
        workers = set(client.nthreads())
        tracemalloc.start()
        start = time.perf_counter()
        distad.detect(sites, top=100, client=client, shared_pool=True, **options)
        elapsed, (_, peak) = time.perf_counter() - start, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        survived = workers == set(client.nthreads())
    size, held = f"{files * FILE_BYTES / 1e9:.1f} GB", f"coordinator peak {peak / 1e6:.0f} MB"
    return case, f"{elapsed:.0f} s", size, held, format_target("no worker restarts", survived)


def run() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{'a' if i else 'b'}-{i}.parquet") for i in range(13)]
        for seed, path in enumerate(paths):
            table = pd.DataFrame(make_clusters(FILE_ROWS, WIDTH, seed)).add_prefix("x")
            table.to_parquet(path, row_group_size=100_000)
        options = {"detector": "knn", "strategy": "distributed-knn"}
        yield measure("`knn`, one site over a worker's limit", directory, len(paths), **options)
        for copy in range(6):
            for path in paths:
                Path(directory, f"b-{copy}-{path.name}").hardlink_to(path)
        case = "`mahalanobis`, four times the total limit"
        yield measure(case, directory, 7 * len(paths), detector="mahalanobis")
