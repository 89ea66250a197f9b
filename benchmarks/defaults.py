"""The default detector on public tables, beside scikit-learn's Isolation Forest."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import f1_score, roc_auc_score

import distad
from benchmarks.harness import PUBLIC_DATA, Line, format_target, make_gaussian, measure_seconds

MAX_ROWS = 30_000
SEEDS = range(3)
# A small table has few anomalies at 1%, so it is thinned several times, up to this many rows.
THINNED_ROWS = 20_000
MIN_AUROC = {"tabular": 81, "mixed": 82}


def run() -> Iterator[Line]:
    for collection in MIN_AUROC:
        yield from measure_collection(collection)
    if PUBLIC_DATA.is_dir():
        yield from measure_named_tables()
    yield from measure_speed()


def score_with_forest(table: pd.DataFrame, seed: int) -> np.ndarray:
    matrix = pd.get_dummies(table).fillna(table.median(numeric_only=True)).fillna(0).to_numpy(float)
    return -IsolationForest(random_state=seed).fit(matrix).score_samples(matrix)


def measure_table(table: pd.DataFrame, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    rows = table.drop(columns="label")
    labels = table["label"].to_numpy(int)
    normal, anomalous = (rng.permutation(np.flatnonzero(labels == value)) for value in (0, 1))
    # Sampling keeps the rate of anomalies, and at least 30 of them.
    fraction = min(1, max(MAX_ROWS / len(rows), 30 / len(anomalous)))
    counts = (round(fraction * len(part)) for part in (normal, anomalous))
    sample = np.sort(np.concatenate([normal[: next(counts)], anomalous[: next(counts)]]))
    sampled, normal = rows.iloc[sample], normal[:MAX_ROWS]
    scores = distad.Auto(random_state=seed).fit(sampled).anomaly_score(sampled)
    figures = {
        "auroc": roc_auc_score(labels[sample], scores),
        "forest auroc": roc_auc_score(labels[sample], score_with_forest(sampled, seed)),
        "clean": np.mean(distad.Auto().fit_predict(rows.iloc[np.sort(normal)]) == -1),
    }
    f1_scores = []
    for _ in range(int(np.clip(THINNED_ROWS // len(normal), 1, 5))):
        kept = rng.permutation(anomalous)[: max(1, round(len(normal) / 99))]
        thinned = np.sort(np.concatenate([normal, kept]))
        top = np.argsort(-score_with_forest(rows.iloc[thinned], seed))[: len(kept)]
        flags = distad.Auto(random_state=seed).fit_predict(rows.iloc[thinned]) == -1
        f1_scores.append((f1_score(labels[thinned], flags), labels[thinned][top].mean()))
    figures["f1"], figures["forest f1"] = np.mean(f1_scores, axis=0)
    history, later = np.array_split(normal, 2)
    model = distad.fit(table.iloc[history], label="label", columns=list(rows), seed=seed)
    new = np.concatenate([later, anomalous[:MAX_ROWS]])
    scores = model.anomaly_score(rows.iloc[new])
    figures["labelled auroc"] = roc_auc_score(labels[new], scores)
    figures["labelled clean"] = np.mean(scores[: len(later)] > model.limit_)
    return figures


def measure_collection(collection: str) -> Iterator[Line]:
    by_table = defaultdict(list)
    for path in sorted((PUBLIC_DATA / collection).glob("*.parquet")):
        table = pd.read_parquet(path)
        means = pd.DataFrame([measure_table(table, seed) for seed in SEEDS]).mean()
        for name, value in means.items():
            by_table[name].append(100 * value)
    if not by_table:
        return
    figures = pd.DataFrame(by_table)
    means, worst = figures.mean(), figures["clean"].max()

    def compare(case: str, name: str, target: str, minimum: float) -> Line:
        ours, theirs = means[name], means[f"forest {name}"]
        cells = f"{ours:.1f}", f"Isolation Forest {theirs:.1f}", f"{ours - theirs:+.1f}"
        return f"{collection}: {case}", *cells, format_target(target, ours >= minimum)

    yield compare("AUROC", "auroc", str(MIN_AUROC[collection]), MIN_AUROC[collection])
    yield compare("F1 with 1% anomalies", "f1", "no lower", means["forest f1"])
    yield (
        f"{collection}: normal rows flagged",
        f"{means['clean']:.2f}%",
        "",
        f"at worst {worst:.1f}%",
        format_target("1%; 3%", means["clean"] <= 1 and worst <= 3),
    )
    yield (
        f"{collection}: AUROC after `fit --label`",
        f"{means['labelled auroc']:.1f}",
        "",
        f"{means['labelled clean']:.2f}% of new normal rows flagged",
        format_target("88", means["labelled auroc"] >= 88) if collection == "tabular" else "",
    )


def measure_named_tables() -> Iterator[Line]:
    top = distad.detect(PUBLIC_DATA / "mixed" / "nsl-kdd.parquet", top=100).anomalies
    attacks = top["label"].sum()
    yield (
        "NSL-KDD: attacks in the top 100",
        str(attacks),
        "",
        "",
        format_target("80", attacks >= 80),
    )
    for context, target in ((None, 75), ("product", 85)):
        sales = PUBLIC_DATA / "business" / "sales.parquet"
        auroc = (
            100 * distad.detect(sales, label="label", context=context).summary["metrics"]["auroc"]
        )
        case = "Sales: AUROC" + (f" with `--context {context}`" if context else "")
        yield case, f"{auroc:.1f}", "", "", format_target(str(target), auroc >= target)
    paths = sorted((PUBLIC_DATA / "sites" / "machines" / "test").glob("*.parquet"))
    scores = distad.detect(paths, ignore="timestamp", local=False).scores()
    labels = np.concatenate([pd.read_parquet(path, columns=["label"])["label"] for path in paths])
    worst = 100 * scores[labels == 0].groupby("site")["flagged"].mean().max()
    case = "Seven servers: normal rows flagged at the worst one"
    yield case, f"{worst:.1f}%", "", "", format_target("under 5%", worst < 5)


def measure_speed() -> Iterator[Line]:
    def compare(case: str, ours: float, peer: str, theirs: float, limit: int) -> Line:
        cells = f"{ours:.3g} s", f"{peer} {theirs:.3g} s", f"{ours / theirs:.1f}x the time"
        return case, *cells, format_target(f"at most {limit}x", ours <= limit * theirs)

    wide = make_gaussian(2000, 2000)
    yield compare(
        "2,000 x 2,000",
        measure_seconds(lambda: distad.Auto().fit(wide).anomaly_score(wide)),
        "Isolation Forest",
        measure_seconds(lambda: IsolationForest(n_jobs=-1).fit(wide).score_samples(wide)),
        4,
    )
    table = pd.DataFrame(make_gaussian(400_000, 4)).add_prefix("x")
    many = table.assign(segment=np.random.default_rng(1).integers(1000, size=len(table)))
    yield compare(
        "400,000 x 4 in 1,000 segments",
        measure_seconds(lambda: distad.detect(many, context="segment")),
        "no context",
        measure_seconds(lambda: distad.detect(table)),
        3,
    )
