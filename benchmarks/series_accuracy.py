"""Series detectors with default settings, on generated anomalies of known kinds."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import signal

import distad
from benchmarks.harness import SERIES_DETECTORS, Line, format_target

KINDS = ("global", "contextual", "shape", "seasonal", "trend")
LENGTH, PERIOD, COUNT = 1500, 50, 30


def generate_series(kind, rng):
    """A noisy wave with one anomaly in the taxonomy of Lai et al. (2021), and where that lies."""
    steps = np.arange(LENGTH)
    phase = 2 * np.pi * steps / PERIOD + rng.uniform(0, 2 * np.pi)
    values, start = np.sin(phase), int(rng.integers(LENGTH // 3, LENGTH - 3 * PERIOD))
    if kind == "contextual":  # A value that is usual elsewhere in the cycle.
        start += int(np.abs(values[start : start + PERIOD]).argmax())
    span = slice(start, start + (1 if kind in ("global", "contextual") else PERIOD))
    if kind == "global":
        values[span] = rng.choice([-3.5, 3.5])
    elif kind == "contextual":
        values[span] = 0.0
    elif kind == "shape":
        values[span] = np.sign(values[span])
    elif kind == "seasonal":
        values[span] = np.sin(phase[start] + 3 * (phase[span] - phase[start]))
    elif kind == "trend":
        values += rng.choice([-2, 2]) * ((steps - start) / PERIOD).clip(0, 1)
    return values + rng.normal(0, 0.1, LENGTH), span


def as_table(lines):
    keys, steps = np.indices(np.shape(lines)).reshape(2, -1)
    return pd.DataFrame({"t": steps, "k": keys, "y": np.ravel(lines)})


def measure_taxonomy() -> Iterator[Line]:
    rng = np.random.default_rng(0)
    made = {kind: [generate_series(kind, rng) for _ in range(COUNT)] for kind in (*KINDS, "clean")}
    clean = [values for values, _ in made.pop("clean")]
    for name in SERIES_DETECTORS:
        found, strays = [], 0
        for cases in made.values():
            lines, spans = zip(*cases, strict=True)
            # Each odd series needs many ordinary peers.
            peers = [generate_series("clean", rng)[0] for _ in range(10 * COUNT)]
            table = as_table([*lines, *(peers if name == "odd-series" else clean)])
            flags = distad.detect(table, name, time="t", key="k").anomalies
            is_clean = flags["key"] >= COUNT
            strays += flags["key"][is_clean].nunique() / (table["k"].max() + 1 - COUNT)
            flags = flags[~is_clean]
            first, stop = np.array([(s.start, s.stop) for s in spans])[flags["key"].to_numpy(int)].T
            is_hit = (flags["time"] < stop) & (flags["end"].fillna(flags["time"]) >= first)
            found.append(f"{flags['key'][is_hit].nunique() / COUNT:.0%}")
        alarms = f"{strays / len(KINDS):.0%} of clean series flagged"
        yield f"`{name}`: {' / '.join(KINDS)} found", " / ".join(found), "", alarms, ""


def measure_interventions() -> Iterator[Line]:
    rng, count, length = np.random.default_rng(0), 100, 500
    decays = {"additive": 0.0, "temporary-change": 0.7, "level-shift": 1.0}
    for noise, memory in {
        "white noise": 0,
        "AR 0.5": 0.5,
        "AR 0.8": 0.8,
        "a random walk": 1,
    }.items():
        shares = []
        for kind, decay in decays.items():
            lines = signal.lfilter([1], [1, -memory], rng.normal(size=(count, length)))
            anomaly_indices = rng.integers(length // 10, 9 * length // 10, count)
            for line, index in zip(lines, anomaly_indices, strict=True):
                line[index:] += rng.choice([-6, 6]) * decay ** np.arange(length - index)
            flags = distad.detect(as_table(lines), "interventions", time="t", key="k").anomalies
            is_right = (flags["kind"] == kind) & (flags["time"] == anomaly_indices[flags["key"]])
            shares.append(is_right.sum() / count)
        case = f"`interventions` in {noise}: {' / '.join(decays)} at 6 sigma"
        each, mean = " / ".join(f"{share:.0%}" for share in shares), np.mean(shares)
        yield case, each, "", f"{mean:.0%}", format_target("90%", mean >= 0.9)


def run() -> Iterator[Line]:
    yield from measure_taxonomy()
    yield from measure_interventions()
