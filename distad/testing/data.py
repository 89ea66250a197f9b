"""A small, seeded table for each kind of detector."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from distad.detectors.collective.patterns import PatternDetector
from distad.detectors.collective.sequence_model import SequenceDetector
from distad.detectors.context.base import ContextDetector
from distad.detectors.cross_site.base import CrossSiteScanner
from distad.detectors.estimator import BaseDetector
from distad.detectors.series.base import SeriesDetector


@dataclass(frozen=True)
class Example:
    """A table, the `options` that describe it, and the rows at which a site may end."""

    table: pd.DataFrame
    options: dict[str, Any] = field(default_factory=dict)
    cuts: tuple[int, ...] = ()

    def split_table(self) -> dict[str, pd.DataFrame]:
        """Uneven sites, of which one is empty."""
        first, *others = self.cuts or (len(self.table) // 4, len(self.table) * 5 // 8)
        bounds = pairwise([0, first, first, *others, len(self.table)])
        return {f"site{i}": self.table[start:stop] for i, (start, stop) in enumerate(bounds)}


def create_example(detector: BaseDetector) -> Example:
    rng = np.random.default_rng(0)
    if isinstance(detector, SeriesDetector):
        return _create_series(rng)
    if isinstance(detector, SequenceDetector):
        return _create_sequences(rng)
    if isinstance(detector, CrossSiteScanner):
        return _create_site_readings(rng, detector.traits.uses_key)
    if isinstance(detector, PatternDetector):
        return _create_edges(rng) if detector.traits.unit == "node" else _create_cases(rng)
    values = 50 + rng.normal(size=(detector.traits.most_rows or 240, 3)) @ np.triu(np.ones((3, 3)))
    values[7::80, 0] += 12
    table = pd.DataFrame(values, columns=["a", "b", "c"])
    needs_context = isinstance(detector, ContextDetector) and not detector.context_columns
    return Example(table, {"context": "b,c"} if needs_context else {})


def _create_series(rng: np.random.Generator) -> Example:
    length, count = 240, 12
    values = 5 * np.sin(np.arange(length) * np.pi / 12) + rng.normal(size=(count, length))
    values[::5, 200] += 15
    times = np.tile(pd.date_range("2024-01-01", periods=length, freq="h"), count)
    keys = np.repeat(np.arange(count), length)
    table = pd.DataFrame({"time": times, "pump": keys, "flow": values.ravel()})
    return Example(table, {"time": "time", "key": "pump"}, (3 * length, 8 * length))


def _create_sequences(rng: np.random.Generator) -> Example:
    steps = rng.choice([1, 2, 5], (160, 12), p=[0.7, 0.28, 0.02])
    lines = [" ".join(map(str, symbols)) for symbols in steps.cumsum(axis=1) % 9]
    return Example(pd.DataFrame({"sequence": lines}))


def _create_site_readings(rng: np.random.Generator, with_key: bool) -> Example:
    length, site_count = 240, 6
    times = np.tile(np.arange(length), site_count)
    is_event = (times >= 200) & (times < 205)
    table = pd.DataFrame({"time": times, "load": rng.normal(size=len(times)) + 3 * is_event})
    options = {"time": "time"}
    if with_key:
        table["user"] = np.where(is_event, -1, rng.integers(40, size=len(times)))
        options["key"] = "user"
    return Example(table, options, tuple(range(length, len(times), length)))


def _create_cases(rng: np.random.Generator) -> Example:
    x, y = rng.permutation(np.indices((12, 12)).reshape(2, -1), axis=1)
    cases = rng.poisson(20 + 20 * (np.hypot(x - 6, y - 6) < 1.5))
    return Example(pd.DataFrame({"x": x, "y": y, "cases": cases}))


def _create_edges(rng: np.random.Generator) -> Example:
    edges = np.vstack([rng.integers(200, size=(800, 2)), np.transpose(np.triu_indices(10, 1))])
    return Example(pd.DataFrame(rng.permutation(edges), columns=["source", "target"]))
