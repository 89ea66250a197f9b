"""The Mahalanobis top 100 of 16M x 16 in Parquet, as four sites, on two warm Dask workers."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

import distad
from benchmarks.harness import Line, compare_speed, make_clusters
from distad.backends.clusters import start_local_cluster

FILES, ROWS_A_FILE, TOP = 16, 1_000_000, 100


def with_dask_array(paths):
    rows = dd.read_parquet(paths).to_dask_array(lengths=[ROWS_A_FILE] * FILES).persist()
    mean, products = dask.compute(rows.mean(axis=0), rows.T @ rows)
    precision = np.linalg.inv(products / len(rows) - np.outer(mean, mean))
    centred = rows - mean
    return da.argtopk(((centred @ precision) * centred).sum(axis=1), TOP).compute()


def with_dask_dataframe(paths):
    table = dd.read_parquet(paths).persist()
    mean, covariance = dask.compute(table.mean(), table.cov())
    arguments = (mean.to_numpy(), np.linalg.inv(covariance))
    return (
        table.map_partitions(_compute_distances, *arguments, meta=("d", float))
        .nlargest(TOP)
        .compute()
    )


def _compute_distances(table, mean, precision):
    centred = table.to_numpy() - mean
    return pd.Series(np.einsum("ij,ij->i", centred @ precision, centred), table.index, name="d")


def run() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as directory, start_local_cluster(2) as client:
        paths = [str(Path(directory, f"site{i // 4}-{i % 4}.parquet")) for i in range(FILES)]
        for seed, path in enumerate(paths):
            pd.DataFrame(make_clusters(ROWS_A_FILE, 16, seed)).add_prefix("x").to_parquet(path)
        sites = {f"site{i}": f"{directory}/site{i}-*.parquet" for i in range(4)}
        ours = partial(
            distad.detect, sites, "mahalanobis", top=TOP, client=client, shared_pool=True
        )
        peers = {
            "dask.array": partial(with_dask_array, paths),
            "dask.dataframe": partial(with_dask_dataframe, paths),
        }
        with client.as_current(), dask.config.set(scheduler=client):
            found = ours(local=False).anomalies
            positions = found["source"].map(paths.index) * ROWS_A_FILE + found["row"]
            assert set(positions) == set(with_dask_array(paths)), "the pipelines disagree"
            yield compare_speed("`--no-local`", partial(ours, local=False), peers, 2)
            yield compare_speed("with verdicts", ours, peers, 1)
