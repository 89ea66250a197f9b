"""`--context`: the cost of many segments, and what it does for servers that differ."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import distad
from benchmarks.harness import PUBLIC_DATA, Line, format_target, make_clusters, measure_seconds


def measure_segments() -> Iterator[Line]:
    for width in (4, 16):
        table = pd.DataFrame(make_clusters(1_000_000, width)).add_prefix("x")
        many = table.assign(group=np.random.default_rng(0).integers(1000, size=len(table)))
        for name in ("zscore", "mahalanobis", "pca", "histogram"):
            job = partial(distad.detect, detector=name, top=100)
            ours, one = (
                measure_seconds(partial(job, data, context="group"))
                for data in (many, many.assign(group=0))
            )
            against = (
                f"one segment {one:.3g} s; no context {measure_seconds(partial(job, table)):.3g} s"
            )
            case = f"`{name}`, 1M x {width}, 1,000 segments"
            verdict = format_target("at most 3x", ours <= 3 * one)
            yield case, f"{ours:.3g} s", against, f"{ours / one:.1f}x", verdict


def measure_servers() -> Iterator[Line]:
    paths = sorted((PUBLIC_DATA / "sites" / "servers").glob("*.parquet"))
    sites = {path.stem: pd.read_parquet(path) for path in paths}
    labels = pd.concat(sites.values())["label"].to_numpy(float, na_value=np.nan)
    known = ~np.isnan(labels)

    def auroc(name: str, **options: str) -> str:
        scores = distad.detect(sites, name, local=False, **options).scores()["score"]
        return f"{100 * roc_auc_score(labels[known], scores[known]):.1f}"

    for name in ("auto", "zscore", "mahalanobis", "pca", "histogram", "iforest"):
        against = f"pooled {auroc(name)}; local {auroc(name, strategy='local')}"
        case = f"`{name}`, AUROC on {len(sites)} servers with `--context site`"
        yield case, auroc(name, context="site"), against, "", ""


def run() -> Iterator[Line]:
    yield from measure_segments()
    if PUBLIC_DATA.is_dir():
        yield from measure_servers()
