"""Series detectors with default settings, on public collections of labelled series."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd

import distad
from benchmarks.harness import PUBLIC_DATA, Line, format_target
from distad.detectors.registry import DEFAULT_SERIES_DETECTOR

HEADER = ("Collection", "VUS-PR", "Event precision", "Event recall", "Target")
ARCHIVES = ("gutentag", "ucr", "spacecraft")
OTHER_DETECTORS = ("window-knn", "stl", "interventions", "surprise", "rolling-hampel", "spot")


def load_archive(name):
    frame = pd.read_parquet(PUBLIC_DATA / "series" / f"{name}.parquet")
    return frame, {"time": "step", "key": "series"}


def load_nab():
    """A row is an anomaly if it lies in one of NAB's windows."""
    directory, frames = PUBLIC_DATA / "nab", []
    for name, windows in json.loads((directory / "combined_windows.json").read_text()).items():
        frame = pd.read_csv(directory / "data" / name, parse_dates=["timestamp"])
        labels = sum(frame["timestamp"].between(*ends).astype(int) for ends in windows)
        frames.append(frame.assign(file=name, label=labels))
    return pd.concat(frames, ignore_index=True), {"time": "timestamp", "key": "file"}


def load_machines():
    paths = sorted((PUBLIC_DATA / "sites" / "machines" / "test").glob("*.parquet"))
    return {path.stem: pd.read_parquet(path) for path in paths}, {"time": "timestamp"}


def load_servers():
    paths = sorted((PUBLIC_DATA / "sites" / "servers").glob("*.parquet"))
    frames = {path.stem: pd.read_parquet(path).query("split == 'test'") for path in paths}
    return {name: x.reset_index(names="step") for name, x in frames.items()}, {"time": "step"}


def load_sensors():
    paths = sorted((PUBLIC_DATA / "sites" / "sensors").glob("*.parquet"))
    options = {"time": "reading", "key": "mote_id", "columns": "humidity,temperature"}
    return {path.stem: pd.read_parquet(path) for path in paths}, options


def detect_collection(collection, name=DEFAULT_SERIES_DETECTOR):
    data, options = collection
    return distad.detect(data, name, label="label", **options)


def format_metrics(case, result) -> Line:
    metrics = result.summary["metrics"]
    cells = (f"{metrics[name] or 0:.3f}" for name in ("vus_pr", "event_precision", "event_recall"))
    return case, *cells, ""


def measure_archives(name) -> Iterator[Line]:
    results = [detect_collection(load_archive(archive), name) for archive in ARCHIVES]
    if name == DEFAULT_SERIES_DETECTOR:
        yield from map(format_metrics, ARCHIVES, results, strict=True)
    counts = [result.summary["series"] for result in results]
    metrics = pd.DataFrame([result.summary["metrics"] for result in results], dtype=float).fillna(0)
    means = np.average(metrics[["vus_pr", "event_precision", "event_recall"]], 0, counts)
    verdict = format_target("0.80", means[0] >= 0.8) if name == DEFAULT_SERIES_DETECTOR else ""
    yield f"`{name}`, those {sum(counts)} series", *(f"{mean:.3f}" for mean in means), verdict


def measure_machines() -> Iterator[Line]:
    machines, options = load_machines()
    result = detect_collection((machines, options))
    false_count = covered_count = 0
    for incident in result.incidents.itertuples():
        frame = machines[incident.site]
        labels = frame["label"][frame["timestamp"].between(incident.start, incident.end)]
        false_count += not labels.any()
        covered_count += (labels == 0).sum()
    rate = false_count / (result.summary["rows"] / 1440)
    covered = covered_count / sum((frame["label"] == 0).sum() for frame in machines.values())
    is_met = rate <= 1 and covered < 0.03 and result.summary["metrics"]["event_recall"] >= 0.7
    case = f"machines, 38 columns: {rate:.2f} false incidents a day, {covered:.1%} of normal time"
    yield *format_metrics(case, result)[:-1], format_target("1, 3% and recall 0.7", is_met)


def measure_default() -> Iterator[Line]:
    yield from measure_archives(DEFAULT_SERIES_DETECTOR)
    yield format_metrics("NAB", detect_collection(load_nab()))
    yield from measure_machines()
    yield format_metrics("servers, 19 columns", detect_collection(load_servers()))
    yield format_metrics("sensors, 2 columns", detect_collection(load_sensors()))


def measure_others() -> Iterator[Line]:
    nab = load_nab()
    for name in OTHER_DETECTORS:
        yield from measure_archives(name)
        yield format_metrics(f"`{name}`, NAB", detect_collection(nab, name))


def run() -> Iterator[Line]:
    if PUBLIC_DATA.is_dir():
        yield from measure_default()
        yield from measure_others()
