"""Means over ADBench sets and three seeds: up to 10,000 rows, fitted and scored unlabelled."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from pyod.models.iforest import IForest
from sklearn.metrics import roc_auc_score

import distad
from benchmarks.harness import PUBLIC_DATA, Line, format_target, load_public_table

OTHERS = ("mcd", "kmeans", "histogram", "likelihood", "mahalanobis", "ecod", "gmm", "knn", "lof")
PEER = "PyOD's Isolation Forest"


def run() -> Iterator[Line]:
    aurocs = defaultdict(list)
    for path in sorted((PUBLIC_DATA / "tabular").glob("*.parquet")):
        for seed in range(3):
            rows, labels = load_public_table(path.stem, 10_000, seed)
            peer = IForest(random_state=seed).fit(rows)
            aurocs[PEER].append(roc_auc_score(labels, peer.decision_scores_))
            for name in ("iforest", *OTHERS):
                scores = distad.make_detector(name, seed=seed).fit(rows).anomaly_score(rows)
                aurocs[name].append(roc_auc_score(labels, scores))
    means = {name: 100 * np.mean(values) for name, values in aurocs.items()}
    for name in [name for name in means if name != PEER]:
        gain = means[name] - means[PEER]
        target = format_target("within 1", abs(gain) <= 1) if name == "iforest" else ""
        cells = f"{means[name]:.1f}", f"{PEER} {means[PEER]:.1f}", f"{gain:+.1f}"
        yield f"`{name}`, AUROC", *cells, target
