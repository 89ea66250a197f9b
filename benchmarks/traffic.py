"""Bytes on the ledger under model-exchange, over four sites, with verdicts."""

from collections.abc import Iterator

import numpy as np

import distad
from benchmarks.harness import POINT_DETECTORS, Line, as_sites, format_target, make_clusters


def measure_traffic(rows, name, **options):
    result = distad.detect(as_sites(rows, 4), name, top=100, **options)
    return result.summary["traffic"]["bytes"], set(map(tuple, result.anomalies.values[:, [0, 2]]))


def run() -> Iterator[Line]:
    small, large = make_clusters(100_000, 16), make_clusters(1_000_000, 16)
    for name, detector in POINT_DETECTORS.items():
        if name != "dixon" and "model-exchange" in detector.traits.strategies:
            few, many = (
                measure_traffic(np.abs(small), name)[0],
                measure_traffic(np.abs(large), name)[0],
            )
            cells = f"{many / 1e3:.0f} kB", f"100k rows: {few / 1e3:.0f} kB", f"{many / few:.2f}x"
            yield (
                f"`{name}`, top 100 of 1M x 16",
                *cells,
                format_target("at most 2x", many <= 2 * few),
            )

    rng = np.random.default_rng(0)
    wide = rng.normal(size=(8000, 10)) @ rng.normal(size=(10, 1000))
    wide += rng.normal(size=wide.shape) * np.where(np.arange(8000) % 80, 0.3, 0.6)[:, None]
    (whole, exact), (cut, rough) = (
        measure_traffic(wide, "pca", local=False, rank=r) for r in (None, 10)
    )
    cells = f"{cut / 1e6:.2f} MB", f"covariances: {whole / 1e6:.0f} MB", f"{cut / whole:.1%}"
    yield "`pca`, rank 10 of 1,000 columns", *cells, format_target("under 5%", cut < 0.05 * whole)
    same = len(exact & rough) / len(exact)
    yield "the same rows flagged", "", "", f"{same:.0%}", format_target("95%", same >= 0.95)
