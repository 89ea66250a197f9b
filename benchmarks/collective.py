"""Sequences, regions and graphs over sites: accuracy, false alarms and speed, in threads."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from rapidfuzz.distance import LCSseq
from rapidfuzz.process import cdist
from sklearn.metrics import roc_auc_score

import distad
from benchmarks.collective_scenes import (
    as_edge_list,
    make_case_map,
    make_markov_sequences,
    make_network,
    split_by_sector,
    split_round_robin,
    with_clique_and_star,
)
from benchmarks.harness import PUBLIC_DATA, Line, compare_speed, format_target, measure_seconds

ALPHA, NULL_RUNS = 0.05, 200
SEQUENCE_DETECTORS = {"sequence-window": 0.98, "sequence-knn": 0.97, "sequence-medoids": None}


def measure_accuracy() -> Iterator[Line]:
    table = pd.read_parquet(PUBLIC_DATA / "sequences" / "hdfs.parquet")
    normal, held_out = (
        table.query("split == 'train' and label == 0"),
        table.query("split != 'train'"),
    )
    sites = split_round_robin(normal, 4)
    for name, minimum in SEQUENCE_DETECTORS.items():
        ours, central = (
            distad.make_detector(name).fit(data).anomaly_score(held_out)
            for data in (sites, pd.concat(sites.values()))
        )
        auroc, gap = roc_auc_score(held_out["label"], ours), np.abs(ours - central).max()
        target = (
            format_target(f"{minimum}, equal", auroc >= minimum and gap < 1e-8) if minimum else ""
        )
        against = f"centralised scores differ by {gap:.0e}"
        yield f"`{name}` on HDFS, 4 sites", f"AUROC {auroc:.4f}", against, "", target


def score_with_counter(sequences: list[list[str]], counts: Counter) -> list[float]:
    return [
        sum(1 / (1 + counts[tuple(s[i : i + 4])]) for i in range(len(s) - 3)) / (len(s) - 3)
        for s in sequences
    ]


def measure_window_speed() -> Iterator[Line]:
    training, lists = make_markov_sequences(20_000), make_markov_sequences(445_000, seed=1)
    model = distad.make_detector("sequence-window").fit(training)
    counts = Counter(tuple(s[i : i + 4]) for s in training for i in range(len(s) - 3))
    np.testing.assert_allclose(
        model.anomaly_score(lists[:99]), score_with_counter(lists[:99], counts)
    )
    lines = list(map(" ".join, lists))
    # The counter always starts from lists, so it pays for no splitting.
    peers = {"Python counter": partial(score_with_counter, lists, counts)}
    forms = {
        "text": pd.DataFrame({"sequence": lines}),
        "Arrow lists": pa.table({"sequence": lists}),
        "Python lists": lists,
    }
    for form, data in forms.items():
        yield compare_speed(
            f"score 10M events, as {form}", partial(model.anomaly_score, data), peers, 10
        )


def measure_knn_speed() -> Iterator[Line]:
    table = pd.read_parquet(PUBLIC_DATA / "sequences" / "hdfs.parquet")
    texts = ["".join(chr(int(word)) for word in line.split()) for line in table["sequence"]]
    lengths = np.array(list(map(len, texts)), np.float32)

    def all_pairs() -> None:
        for start in range(0, len(texts), 1000):
            rows = slice(start, start + 1000)
            shared = cdist(texts[rows], texts, scorer=LCSseq.similarity, workers=-1)
            np.partition(shared / np.sqrt(lengths[rows, None] * lengths), -2)

    ours = partial(distad.detect, table, "sequence-knn", top=100)
    yield compare_speed(
        "`sequence-knn` on 14,000 HDFS sequences", ours, {"RapidFuzz": all_pairs}, 2
    )


def measure_recall() -> Iterator[Line]:
    sites = split_by_sector(make_case_map(400, risk=1.5), 8)
    first = distad.detect(sites, "spatial-scan").anomalies.iloc[0]
    alone = distad.detect(sites, "spatial-scan", strategy="local").summary["flagged"]
    is_met = np.hypot(first["x"] - 50, first["y"] - 50) < 12 and not alone
    found = f"first is at ({first['x']:.0f}, {first['y']:.0f}), {first['verdict']}"
    target = format_target("first, unseen alone", is_met)
    yield "hot region at (50, 50), 8 sites", found, f"sites alone flag {alone}", "", target
    for kind in ("uniform", "small-world", "geometric", "preferential"):
        edges, clique, centre = with_clique_and_star(make_network(kind, 3000), 15, 40)
        options = {"data": split_round_robin(edges, 16), "detector": "graph"}
        ranked = distad.detect(**options, strategy="data-exchange", top=16).anomalies["node"][:16]
        alone = distad.detect(**options, strategy="local").anomalies["node"]
        first, seen = (nodes.isin([*clique, centre]).sum() for nodes in (ranked, alone))
        # Among the hubs of a preferential graph, a star of 40 is nothing special.
        requested = 16 - (kind == "preferential")
        target = format_target(f"{requested} first, unseen alone", first >= requested and not seen)
        case = f"clique of 15 and star of 40, {kind} graph, 16 sites"
        yield case, f"{first} of the first 16", f"sites alone flag {seen} of them", "", target


def measure_false_alarms() -> Iterator[Line]:
    def line(case: str, rate: float) -> Line:
        target = format_target("at most 2x", rate <= 2 * ALPHA)
        return f"null: {case}", f"{rate:.1%}", f"alpha {ALPHA:.0%}", f"{rate / ALPHA:.1f}x", target

    def runs_with_flags(name: str, scene, **options) -> float:
        runs = (distad.detect(scene(s), name, alpha=ALPHA, **options) for s in range(NULL_RUNS))
        return float(np.mean([result.summary["flagged"] > 0 for result in runs]))

    for name in SEQUENCE_DETECTORS:
        model = distad.make_detector(name, alpha=ALPHA).fit(make_markov_sequences(4000))
        yield line(
            f"new sequences that `{name}` flags",
            np.mean(model.predict(make_markov_sequences(4000, seed=1)) < 0),
        )
    rate = runs_with_flags(
        "spatial-scan", lambda s: split_by_sector(make_case_map(300, s), 4), local=False
    )
    yield line("maps with any region", rate)
    for kind in ("uniform", "small-world", "geometric", "preferential"):

        def weighted(seed: int, kind: str = kind) -> dict[str, pd.DataFrame]:
            edges = as_edge_list(make_network(kind, 1000, seed))
            return split_round_robin(
                edges.assign(weight=np.random.default_rng(seed).lognormal(size=len(edges))), 4
            )

        rate = runs_with_flags("graph", weighted, strategy="data-exchange", local=False)
        yield line(f"weighted {kind} graphs with any node", rate)


def make_event_table(count: int) -> pd.DataFrame:
    """Interleaved in time, with about 22 events a key."""
    lists = make_markov_sequences(count)
    keys = np.repeat(np.arange(count), list(map(len, lists)))
    times = np.arange(len(keys)) + 1000 * np.concatenate([np.arange(len(s)) for s in lists])
    symbols = pa.array(lists).flatten().to_pandas()
    return pd.DataFrame({"key": keys, "time": times, "event": symbols}).sort_values("time")


def measure_growth() -> Iterator[Line]:
    cases = {
        "`sequence-window`, event table": (
            lambda n: make_event_table(n // 22),
            {"detector": "sequence-window", "key": "key", "time": "time"},
        ),
        "`spatial-scan`, 4 sites": (
            lambda n: split_by_sector(make_case_map(n), 4),
            {"detector": "spatial-scan"},
        ),
        "`graph`": (lambda n: as_edge_list(make_network("uniform", n // 4)), {"detector": "graph"}),
    }
    for case, (scene, options) in cases.items():
        small, large = (
            measure_seconds(partial(distad.detect, scene(n), **options)) for n in (10**6, 10**7)
        )
        cells = f"{large:.3g} s", f"1M rows: {small:.3g} s", f"{large / small:.1f}x"
        yield f"{case}, 10M rows", *cells, ""


def run() -> Iterator[Line]:
    for part in (
        measure_accuracy,
        measure_window_speed,
        measure_knn_speed,
        measure_recall,
        measure_false_alarms,
        measure_growth,
    ):
        yield from part()
