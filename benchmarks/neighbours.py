"""Every row's 10 neighbours, LOF and DBSCAN, through the estimators, on all cores."""

from collections.abc import Iterator
from functools import partial

import dbscan
import numpy as np
from scipy.spatial import cKDTree
from sklearn.cluster import DBSCAN
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import scale

import distad
from benchmarks.estimators import fit_and_score
from benchmarks.harness import (
    PUBLIC_DATA,
    Line,
    compare_speed,
    load_public_table,
    make_clusters,
    make_gaussian,
)
from benchmarks.peers import MAX_TREE_COLUMNS, with_faiss, with_tree
from benchmarks.peers import NEIGHBOURS as K


def measure_knn(case, rows, target):
    peers = {
        "scikit-learn": lambda: NearestNeighbors(n_neighbors=K, n_jobs=-1).fit(rows).kneighbors(),
        "faiss flat": partial(with_faiss, rows),
    }
    if rows.shape[1] <= MAX_TREE_COLUMNS:
        peers["SciPy"] = lambda: cKDTree(rows).query(rows, K + 1, workers=-1)
        peers["pykdtree"] = partial(with_tree, rows)
    ours = partial(fit_and_score, "knn", rows, n_neighbors=K, standardise=False)
    return compare_speed(f"`knn`, {case}, {len(rows):,} x {rows.shape[1]}", ours, peers, target)


def run() -> Iterator[Line]:
    for n, width, target in [(100_000, 4, 2), (60_000, 16, 8), (40_000, 64, 3)]:
        yield measure_knn("clustered", make_clusters(n, width), target)
    for n, width in [(50_000, 4), (20_000, 16), (20_000, 64), (10_000, 256)]:
        yield measure_knn("Gaussian", make_gaussian(n, width), 1)
    for name in ("http", "donors", "shuttle", "ALOI", "celeba", "mnist") * PUBLIC_DATA.exists():
        yield measure_knn(name, scale(load_public_table(name, 30_000)[0]), 1)

    rows = make_clusters(100_000, 16)
    peers = {"scikit-learn": lambda: LocalOutlierFactor(n_jobs=-1).fit(rows)}
    yield compare_speed(
        "`lof`, 100k x 16", partial(fit_and_score, "lof", rows, standardise=False), peers, 10
    )

    rows, settings = make_clusters(200_000, 4), {"eps": 0.3, "min_samples": 10}
    ours = partial(distad.DBSCAN(standardise=False, **settings).fit_predict, rows)
    assert np.array_equal(ours() == -1, DBSCAN(**settings).fit_predict(rows) == -1)
    peers = {"scikit-learn": lambda: DBSCAN(n_jobs=-1, **settings).fit(rows)}
    yield compare_speed("`dbscan`, 200k x 4", ours, peers, 8)
    yield compare_speed(
        "`dbscan`, 200k x 4", ours, {"dbscan": lambda: dbscan.DBSCAN(rows, **settings)}, 2
    )
