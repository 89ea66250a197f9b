"""Fit, then score every row, on clustered data in memory. Peers get all cores where they can."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn.covariance import MinCovDet

import distad
from benchmarks.harness import Line, compare_speed, format_target, make_clusters
from benchmarks.peers import PEERS, with_kmeans, with_mixture


def fit_and_score(name, rows, **parameters):
    return distad.make_detector(name, **parameters).fit(rows).anomaly_score(rows)


def with_mcd(rows):
    model = MinCovDet(random_state=0).fit(rows)
    return np.linalg.slogdet(np.cov(rows[model.raw_support_].T, ddof=0))[1]


CASES = [
    ("mahalanobis", {}, 3),
    ("histogram", {}, 10),
    ("pca", {}, 10),
    ("iforest", {}, 5),
    ("ecod", {}, 10),
    ("kmeans", {"standardise": False}, 2),
    ("gmm", {"n_components": 8}, 5),
    ("auto", {}, 1),
]


def format_quality_line(case, ours, theirs, gap, max_gap) -> Line:
    verdict = format_target(f"at most {max_gap:+.0%}", gap <= max_gap)
    return case, f"{ours:.5g}", f"scikit-learn {theirs:.5g}", f"{gap:+.2%}", verdict


def run() -> Iterator[Line]:
    rows = make_clusters(1_000_000, 16)
    for name, parameters, target in CASES:
        peer_name, peer = ("scikit-learn", with_mixture) if name == "gmm" else PEERS[name]
        ours = partial(fit_and_score, name, rows, **parameters)
        yield compare_speed(f"`{name}`, 1M x 16", ours, {peer_name: partial(peer, rows)}, target)
    # These two learn from a sample, so their fit to all the rows is checked too.
    inertia = (
        np.mean(fit_and_score("kmeans", rows, standardise=False) ** 2),
        np.mean(with_kmeans(rows) ** 2),
    )
    yield format_quality_line(
        "`kmeans`, mean squared distance", *inertia, inertia[0] / inertia[1] - 1, 0.01
    )
    loss = fit_and_score("gmm", rows, n_components=8).mean(), with_mixture(rows).mean()
    yield format_quality_line(
        "`gmm`, mean negative log-likelihood", *loss, loss[0] / loss[1] - 1, 0.01
    )

    rows = make_clusters(50_000, 16)
    peers = {"scikit-learn": partial(with_mcd, rows)}
    yield compare_speed("`mcd`, 50k x 16", partial(fit_and_score, "mcd", rows), peers, 100)
    logs = distad.MCD().fit(rows).raw_log_determinant_, with_mcd(rows)
    yield format_quality_line(
        "`mcd`, log determinant; gap a column", *logs, np.expm1((logs[0] - logs[1]) / 16), 0.01
    )
