"""Causal detectors with default settings: on NAB's standard profile, and on other streams."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import signal, special

import distad
from benchmarks.harness import PUBLIC_DATA, SERIES_DETECTORS, Line, compare_speed, format_target
from benchmarks.series_accuracy import as_table

CAUSAL = [name for name, detector in SERIES_DETECTORS.items() if detector.traits.causal]
COOL_DOWN = 100


def read_nab_files(directory):
    """Each series in file order, with what a detection on each row is worth, and its window."""
    weights = json.loads((directory / "profiles.json").read_text())["standard"]["CostMatrix"]
    for name, windows in json.loads((directory / "combined_windows.json").read_text()).items():
        frame = pd.read_csv(directory / "data" / name, parse_dates=["timestamp"])
        rows, window = np.arange(len(frame)), np.full(len(frame), -1)
        worth = np.full(len(frame), -weights["fpWeight"])
        for number, ends in enumerate(windows):
            first, last = np.flatnonzero(frame["timestamp"].between(*ends))[[0, -1]]
            inside, after, width = slice(first, last + 1), slice(last + 1, None), last - first + 1
            window[inside] = number
            worth[inside] = weights["tpWeight"] * compute_sigmoid((rows[inside] - last - 1) / width)
            worth[inside] /= compute_sigmoid(-1)
            worth[after] = weights["fpWeight"] * compute_sigmoid((rows[after] - last) / (width - 1))
        # A row that steps back in time must not be sorted before the rows that it followed.
        frame["timestamp"] = frame["timestamp"].cummax()
        is_counted = rows >= min(int(0.15 * len(frame)), 750)
        yield frame.assign(file=name, worth=worth, window=window, counted=is_counted), len(windows)


def compute_sigmoid(position):
    return np.where(position > 3, -1.0, 2 / (1 + np.exp(5 * np.minimum(position, 3))) - 1)


def load_nab_corpus(data=PUBLIC_DATA):
    """All rows of all files, and the number of windows."""
    frames, windows = zip(*read_nab_files(data / "nab"), strict=True)
    return pd.concat(frames, ignore_index=True), sum(windows)


def compute_nab_score(corpus, n_windows, flagged):
    """0 for no detections and 100 for perfect ones. A miss costs what the best hit gains."""
    hits = corpus[flagged & corpus["counted"]]
    inside = hits["window"] >= 0
    caught = hits[inside].groupby(["file", "window"])["worth"].max()
    return 100 * (caught.sum() + len(caught) + hits["worth"][~inside].sum()) / (2 * n_windows)


def find_best_nab_score(corpus, n_windows, scores):
    """At the best of all thresholds, as the scoreboard has it."""
    rows = corpus.assign(score=scores).query("counted and score == score")
    rows = rows.sort_values("score", ascending=False)
    inside = rows[rows["window"] >= 0]
    windows = [inside["file"], inside["window"]]
    so_far = (1 + inside["worth"]).groupby(windows).cummax()
    gains = (so_far - so_far.groupby(windows).shift(fill_value=0)).reindex(rows.index)
    totals = gains.fillna(rows["worth"]).cumsum()[~rows["score"].duplicated(keep="last")]
    return 100 * max(0, totals.max()) / (2 * n_windows)


def find_incident_starts(flagged, keys):
    """The flags with none in the `COOL_DOWN` rows before them in their series."""
    indices, keys = np.flatnonzero(flagged), np.asarray(keys)
    follows = (np.diff(indices) <= COOL_DOWN + 1) & (keys[indices[1:]] == keys[indices[:-1]])
    starts = np.array(flagged)
    starts[indices[1:][follows]] = False
    return starts


def score_windowed_gaussian(values, window=6400, step=100):
    """NAB's baseline, to the 12 digits that give its published score. A full window jumps."""
    indices, windows = np.arange(len(values)), values.rolling(window, 1)
    last = np.where(indices <= window, indices, indices - (indices - window) % step) - 1
    means, deviations = (x.to_numpy()[last] for x in (windows.mean(), windows.std(ddof=0)))
    distances = np.abs(values - means) / np.where(deviations > 0, deviations, 1e-6)
    return (1 - special.erfc(distances / np.sqrt(2)) / 2).round(12).where(indices > 0)


def score_stream(values, detector):
    return detector.advance(detector.start(), values).scores


def measure_nab() -> Iterator[Line]:
    corpus, n_windows = load_nab_corpus()
    series = corpus.groupby("file")["value"]
    check = find_best_nab_score(corpus, n_windows, series.transform(score_windowed_gaussian))
    verdict = format_target("equal", round(check, 4) == 39.6495)
    yield "The scorer, on Windowed Gaussian", f"{check:.4f}", "published 39.6495", "", verdict
    for name in CAUSAL:
        result = distad.detect(corpus, name, time="timestamp", key="file", columns="value")
        scores, limit = result.scores()["score"], result.summary["threshold"]["limit"]
        default = compute_nab_score(corpus, n_windows, scores > limit)
        cooled = max(
            compute_nab_score(corpus, n_windows, find_incident_starts(scores > bar, corpus["file"]))
            for bar in limit * np.geomspace(1, 30, 40)
        )
        best = find_best_nab_score(corpus, n_windows, scores)
        tuned = f"best threshold {best:.1f}; with a cool-down of {COOL_DOWN}, {cooled:.1f}"
        verdict = format_target("75", default >= 75) if name == "surprise" else ""
        yield f"`{name}` on NAB, default limit", f"{default:.1f}", "ARTime 74.9", tuned, verdict
    untimed = {}
    for alpha in (1e-3, 1e-4, 1e-5, 1e-6, 1e-7):
        detector = distad.Surprise(alpha=alpha)
        flagged = series.transform(score_stream, detector) > detector.limit
        untimed[alpha] = compute_nab_score(corpus, n_windows, flagged)
    default = untimed[distad.Surprise().alpha]
    others = "alpha " + ", ".join(f"{alpha:.0e}: {score:.1f}" for alpha, score in untimed.items())
    case = "`surprise` on NAB, as a stream without times"
    yield case, f"{default:.1f}", "ARTime 74.9", others, format_target("75", default >= 75)


def load_servers():
    """Each metric of each server. `incident` numbers those in which this metric has a part."""
    directory = PUBLIC_DATA / "sites" / "servers"
    for site, incidents in pd.read_csv(directory / "interpretation.csv").groupby("site"):
        frame = pd.read_parquet(directory / f"{site}.parquet")
        first = frame["split"].eq("test").argmax()
        for metric in range(19):
            incident = np.full(len(frame), -1)
            for number, start, end, metrics in incidents.drop(columns="site").itertuples():
                if str(metric + 1) in metrics.split():
                    incident[first + start : first + end + 1] = number
            columns = {"y": frame[f"x{metric}"], "incident": incident, "calm": frame["label"] == 0}
            yield pd.DataFrame(columns)


def load_sensors():
    for path in sorted((PUBLIC_DATA / "sites" / "sensors").glob("*.parquet")):
        for _, mote in pd.read_parquet(path).groupby("mote_id"):
            labels = {"incident": mote["label"] - 1, "calm": mote["label"] == 0}
            for metric in ("humidity", "temperature"):
                yield pd.DataFrame({"y": mote[metric], **labels})


def measure_other_streams() -> Iterator[Line]:
    for source in (load_servers, load_sensors):
        parts = [part.assign(k=k, t=range(len(part))) for k, part in enumerate(source())]
        table = pd.concat(parts, ignore_index=True)
        for name in CAUSAL:
            flagged = distad.detect(table, name, time="t", key="k", columns="y").scores()["flagged"]
            found = table.assign(flagged=flagged).query("incident >= 0")
            found = found.groupby(["k", "incident"])["flagged"].any()
            flags = 1000 * flagged[table["calm"]].mean()
            starts = 1000 * find_incident_starts(flagged, table["k"])[table["calm"]].mean()
            false = f"{flags:.2f} false flags in 1,000 points, {starts:.2f} after a cool-down"
            collection = source.__name__.removeprefix("load_")
            case = f"`{name}` on the {collection}: {len(found)} incidents of a metric found"
            yield case, f"{found.mean():.0%}", "", false, ""


def clean_streams(count=10, length=10_000) -> Iterator[Line]:
    rng, steps = np.random.default_rng(0), np.arange(length)
    noise = rng.normal(size=(count, length))
    periods = rng.integers(10, 300, (count, 1))
    kinds = {
        "Gaussian": noise,
        "seasonal": noise + 5 * np.sin(2 * np.pi * steps / periods),
        "trending": noise + 0.01 * steps,
        "AR 0.9": signal.lfilter([1], [1, -0.9], noise),
        "random walk": noise.cumsum(axis=1),
        "counts": rng.poisson(np.geomspace(0.1, 100, count)[:, None], noise.shape),
        "Student 3": rng.standard_t(3, noise.shape),
    }
    for name in CAUSAL:
        results = (distad.detect(as_table(x), name, time="t", key="k") for x in kinds.values())
        rates = " / ".join(f"{result.summary['flagged'] / count:.1f}" for result in results)
        yield f"`{name}`: flags in {length:,} clean points, {' / '.join(kinds)}", rates, "", "", ""


def measure_speed() -> Line:
    from river import anomaly

    values = np.random.default_rng(0).normal(size=50_000)

    def river():
        scorer = anomaly.GaussianScorer(window_size=4096)
        for value in values.tolist():
            scorer.score_one(None, value)
            scorer.learn_one(None, value)

    case = f"`surprise`, {len(values):,} points"
    return compare_speed(
        case, lambda: score_stream(values, distad.Surprise()), {"River's Gaussian": river}, 2
    )


def run() -> Iterator[Line]:
    if PUBLIC_DATA.is_dir():
        yield from measure_nab()
        yield from measure_other_streams()
    yield from clean_streams()
    yield measure_speed()
