"""Record what every detector and `correlate` method gives, or compare with an earlier record.

    python -m benchmarks.regression record before.json
    python -m benchmarks.regression compare before.json [PART OF A CASE'S NAME]

A restructuring must leave scores, flags, verdicts, reasons, rounds and rows sent unchanged. Bytes
may move by `BYTES_TOLERANCE`, since messages hold the names of types and fields.
"""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import distad
from benchmarks import collective_scenes, scenes
from distad.detectors.registry import describe_detectors

BYTES_TOLERANCE = 0.1
THRESHOLDS = {"default": {}, "top": {"top": 12}, "rate": {"contamination": 0.02}}

type Case = tuple[str, Callable[[], Any]]


def create_rows(row_count: int) -> dict[str, pd.DataFrame]:
    """Three sites of skewed rows with a few outliers. The last is small and shifted."""
    rng = np.random.default_rng(0)
    values = 50 + rng.standard_t(6, (row_count, 3)) @ [[1, 0.5, 0], [0, 1, 0.3], [0, 0, 2]]
    values[:: row_count // 6] += 9
    values[-row_count // 25 :, 0] += 7
    frame = pd.DataFrame(values, columns=["a", "b", "c"])
    frame["shift"] = rng.choice(["day", "night"], row_count)
    first, second = row_count // 3, row_count - row_count // 25
    return {"east": frame[:first], "west": frame[first:second], "outpost": frame[second:]}


def create_series() -> dict[str, pd.DataFrame]:
    """Three sites of six hourly series each, with spikes, a level shift and an odd series."""
    rng = np.random.default_rng(0)
    times = pd.date_range("2024-01-01", periods=480, freq="h")
    sites = {}
    for site in ("east", "west", "south"):
        frames = []
        for pump in range(6):
            values = 5 * np.sin(np.arange(480) * np.pi / 12)[:, None] + rng.normal(size=(480, 2))
            values[rng.integers(100, 470) :][:2] += 12
            values[300:] += 8 * (pump == 1)
            values *= 4 if (site, pump) == ("west", 2) else 1
            columns = {"time": times, "pump": pump, "flow": values[:, 0], "heat": values[:, 1]}
            frames.append(pd.DataFrame(columns))
        sites[site] = pd.concat(frames, ignore_index=True)
    return sites


def create_collective_sites(name: str) -> dict[str, Any]:
    if name == "spatial-scan":
        return collective_scenes.split_by_sector(collective_scenes.make_case_map(900, risk=3.0), 3)
    if name == "graph":
        edges = np.random.default_rng(0).integers(400, size=(1600, 2))
        clique = np.transpose(np.triu_indices(10, 1))
        return collective_scenes.split_round_robin(
            collective_scenes.as_edge_list(np.vstack([edges, clique])), 3
        )
    sequences = collective_scenes.make_markov_sequences(
        300
    ) + collective_scenes.make_markov_sequences(12, seed=1)
    return {"east": sequences[:120], "west": sequences[120:294], "outpost": sequences[294:]}


def list_detector_cases(entry: dict[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each case's name, data and options."""
    name, own_strategy = entry["name"], entry["strategies"][0]
    if entry["family"] == "series":
        data, options = create_series(), {"time": "time", "key": "pump"}
        variants = {"incidents": {"cool_down": "6h", "min_duration": 2, "budget": 2}}
        if name in ("stl", "ewma"):
            variants["joint"] = {"joint": "mahalanobis", "top": 12}
    elif entry["family"] == "collective":
        data, options, variants = create_collective_sites(name), {}, {}
    else:
        data, options = create_rows(30 if entry["most_rows"] else 900), {}
        variants = {"context": {"context": "shift", "top": 12}}
        if name in ("conditional", "neighbourhood"):
            options, variants = {"context": "a,b"}, {}
    for label, variant in (THRESHOLDS | variants).items():
        yield label, data, {"strategy": own_strategy, **options, **variant}
    for strategy in entry["strategies"][1:]:
        yield strategy, data, {"strategy": strategy, "top": 12, **options}


def list_cases() -> Iterator[Case]:
    for entry in describe_detectors():
        if entry["family"] == "cross-site":
            continue
        for label, data, options in list_detector_cases(entry):
            size = None if label in ("default", "local") else 9000
            job = partial(distad.detect, data, entry["name"], partition_bytes=size, **options)
            yield f"{entry['name']} {label}", job
    yield "series default", partial(distad.detect, create_series(), time="time", key="pump")
    rng = np.random.default_rng(0)
    loads = scenes.make_noise(rng, 400, 12)
    loads[200:205] += 2
    tables = {f"s{i}": pd.DataFrame({"t": range(400), "load": x}) for i, x in enumerate(loads.T)}
    logins = {
        f"s{i}": pd.DataFrame({"user": np.append(rng.zipf(1.5, 2000) % 500, [777] * 12)})
        for i in range(12)
    }
    inputs = {
        "simultaneous": (tables, {"time": "t"}),
        "network-pca": (tables, {"time": "t"}),
        "spread": (logins, {"key": "user"}),
        "odd-site": (tables | {"odd": 3 * tables["s0"]}, {"ignore": "t"}),
    }
    for method, (data, options) in inputs.items():
        yield f"{method} default", partial(distad.correlate, data, method, **options)
        yield f"{method} top", partial(distad.correlate, data, method, top=3, **options)


def summarize_result(result: Any) -> dict[str, Any]:
    def encode_table(table: pd.DataFrame) -> dict[str, list[Any]]:
        return {
            name: column.tolist() if column.dtype.kind == "f" else list(map(str, column))
            for name, column in table.items()
        }

    summary = {name: value for name, value in result.summary.items() if name != "seconds"}
    record = {"traffic": summary.pop("traffic"), "summary": summary}
    has_events = result.events is not None
    for name in ["events"] if has_events else ["anomalies", "local_only", "incidents"]:
        if (table := getattr(result, name)) is not None:
            record[name] = encode_table(table)
    if not has_events:
        record["scores"] = encode_table(result.scores()[["score", "flagged"]])
    return json.loads(json.dumps(record, default=lambda value: value.tolist()))


def run_case(job: Callable[[], Any]) -> dict[str, Any]:
    try:
        return summarize_result(job())
    except distad.InputError as error:
        return {"error": str(error)}


def find_differences(before: Any, after: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if key not in before or key not in after:
                yield f"{path}.{key}: {'added' if key in after else 'removed'}"
            else:
                yield from find_differences(before[key], after[key], f"{path}.{key}")
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        pairs = zip(before, after, strict=True)
        found = [line for pair in pairs for line in find_differences(*pair, path)]
        yield from (f"{line} ({len(found)} of {len(before)})" for line in found[:1])
    elif isinstance(before, float) and isinstance(after, float):
        if not np.isclose(before, after, 1e-8, 1e-8, equal_nan=True):
            yield f"{path}: {before} -> {after}"
    elif before != after and not (
        path == ".traffic.bytes" and abs(after - before) <= BYTES_TOLERANCE * before
    ):
        yield f"{path}: {str(before)[:70]} -> {str(after)[:70]}"


def main(command: str, path: str, name_part: str = "") -> int:
    records = {name: run_case(job) for name, job in list_cases() if name_part in name}
    if command == "record":
        Path(path).write_text(json.dumps(records))
        refused = [name for name, record in records.items() if "error" in record]
        print(f"{len(records)} cases recorded; refused: {', '.join(refused) or 'none'}")
        return 0
    earlier, changed_count = json.loads(Path(path).read_text()), 0
    for name, record in records.items():
        lines = list(find_differences(earlier.get(name), record))
        changed_count += bool(lines)
        for line in lines:
            print(f"{name} {line}")
    print(f"{changed_count} of {len(records)} cases differ")
    return int(changed_count > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
