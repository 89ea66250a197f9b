"""Sites of a federation, each a process with one Parquet file, against the same files in threads.

The job is `detect` with the default detector and verdicts. CPU time is summed over the sites, and
leaves out a first, small job in each process. Elapsed time is that of the slowest site. With
latency, each read and write of the store first waits 100 ms. The 30 sites share three processes.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import yaml
from fsspec.implementations.local import LocalFileSystem

import distad
from benchmarks.harness import Line, format_target, make_clusters

_LATENCY = 0.1


class SlowFileSystem(LocalFileSystem):
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slow://"))

    def cat_file(self, *arguments, **options):
        time.sleep(_LATENCY)
        return super().cat_file(*arguments, **options)

    def pipe_file(self, *arguments, **options):
        time.sleep(_LATENCY)
        return super().pipe_file(*arguments, **options)


def write_federation(directory: Path, site_count: int, row_count: int) -> list[str]:
    directory.mkdir()
    names = [f"site{index}" for index in range(site_count)]
    for seed, name in enumerate(names):
        frame = pd.DataFrame(make_clusters(row_count, 16, seed)).add_prefix("c")
        frame.to_parquet(directory / f"{name}.parquet")
    keys = {name: distad.keygen(directory / f"{name}.key") for name in names}
    for file, prefix in (("fast", ""), ("slow", "slow://")):
        content = {"exchange": f"{prefix}{directory}/exchange", "sites": keys}
        (directory / f"{file}.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return names


def run_sites(directory: Path, names: list[str], file: str, run: str) -> tuple[float, float, dict]:
    """In one process: the CPU seconds, the elapsed seconds, and one site's summary."""
    fsspec.register_implementation("slow", SlowFileSystem, clobber=True)

    def run_site(name: str) -> dict:
        options = {"federation": directory / f"{file}.yaml", "identity": directory / f"{name}.key"}
        data = directory / f"{name}.parquet"
        return distad.detect(data, run=run, site_timeout=600, **options).summary

    cpu_start, start = time.process_time(), time.perf_counter()
    with ThreadPoolExecutor(len(names)) as pool:
        summary, *_ = pool.map(run_site, names)
    return time.process_time() - cpu_start, time.perf_counter() - start, summary


def measure_federation(
    pools: list[ProcessPoolExecutor], directory: Path, names: list[str], file: str, run: str
) -> tuple[float, float, dict]:
    groups = np.array_split(names, len(pools))
    futures = [
        pool.submit(run_sites, directory, group.tolist(), file, run)
        for pool, group in zip(pools, groups, strict=True)
    ]
    cpu_times, elapsed_times, summaries = zip(*(each.result() for each in futures), strict=True)
    return sum(cpu_times), max(elapsed_times), summaries[0]


def measure_threads(directory: Path, names: list[str]) -> tuple[float, dict]:
    start = time.process_time()
    summary = distad.detect([directory / f"{name}.parquet" for name in names]).summary
    return time.process_time() - start, summary


def run() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(4)]
        small, large, many = (Path(root, name) for name in ("small", "large", "many"))
        names = write_federation(small, 4, 20_000)
        measure_threads(small, names)
        measure_federation(pools, small, names, "fast", "warm-up")

        write_federation(large, 4, 1_000_000)
        base, expected = min((measure_threads(large, names) for _ in range(2)), key=lambda m: m[0])
        runs = [measure_federation(pools, large, names, "fast", run) for run in ("first", "second")]
        cpu_time, _, summary = min(runs, key=lambda measured: measured[0])
        assert summary["federation"]["flagged"] == expected["flagged"]
        ratio, traffic = cpu_time / base, summary["traffic"]
        cells = f"{cpu_time:.1f} s", f"threads {base:.1f} s", f"{ratio:.2f}x"
        yield "4 sites of 1M x 16, CPU time", *cells, format_target("at most 1.5x", ratio <= 1.5)
        rounds, size = traffic["rounds"], traffic["bytes"] / 1e6
        against = f"threads {expected['traffic']['rounds']}"
        yield (
            "rounds, with the handshake",
            f"{rounds}",
            against,
            "",
            format_target("25", rounds <= 25),
        )
        yield "written by a site", f"{size:.1f} MB", "", "", format_target("5 MB", size <= 5)
        cpu_time, elapsed, _ = measure_federation(pools, large, names, "slow", "slow")
        against = f"no latency {min(run[1] for run in runs):.1f} s"
        yield "100 ms of latency, elapsed", f"{elapsed:.1f} s", against, f"CPU {cpu_time:.1f} s", ""

        names = write_federation(many, 30, 133_333)
        base, _ = measure_threads(many, names)
        cpu_time, elapsed, summary = measure_federation(pools[:3], many, names, "fast", "many")
        cells = f"{cpu_time:.1f} s", f"threads {base:.1f} s", f"{cpu_time / base:.1f}x"
        yield "30 sites of 133,333 x 16, CPU time", *cells, ""
        rounds, size = summary["traffic"]["rounds"], summary["traffic"]["bytes"] / 1e6
        yield "the same, elapsed", f"{elapsed:.1f} s", "", f"{rounds} rounds, {size:.1f} MB", ""
