"""The top rows by `knn` under distributed-knn, over four sites of clustered data, in threads."""

from collections.abc import Iterator
from functools import partial

from pyod.models.knn import KNN

import distad
from benchmarks.harness import (
    Line,
    as_sites,
    compare_speed,
    format_target,
    make_clusters,
    measure_seconds,
)


def detect_top_rows(rows, top=100):
    return distad.detect(as_sites(rows, 4), "knn", strategy="distributed-knn", top=top)


def run() -> Iterator[Line]:
    rows = make_clusters(100_000, 16)
    peers = {"PyOD": lambda: KNN(n_neighbors=10, n_jobs=-1).fit(rows)}
    yield compare_speed("top 100 of 100k x 16", partial(detect_top_rows, rows), peers, 50)
    rows = make_clusters(1_000_000, 16)
    for top, max_fraction in [(100, 0.005), (2000, 0.05)]:
        traffic = detect_top_rows(rows, top).summary["traffic"]
        sent = f"{traffic['bytes'] / 1e6:.2f} MB, {traffic['rows']:,} rows"
        share = traffic["bytes"] / rows.nbytes
        target = format_target(f"under {max_fraction:.1%}", share < max_fraction)
        yield f"traffic, top {top:,} of 1M x 16", sent, "the data: 128 MB", f"{share:.2%}", target
    small, large = (
        measure_seconds(partial(detect_top_rows, x)) for x in (rows, make_clusters(10_000_000, 16))
    )
    cells = f"{large:.3g} s", f"1M rows: {small:.3g} s", f"{large / small:.1f}x"
    yield "top 100 of 10M x 16", *cells, format_target("at most 15x", large <= 15 * small)
