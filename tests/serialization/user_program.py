"""A user's program, with its own detector and dataclasses in `__main__`.

Usage: user_program.py detect | save PATH | load PATH | load-unregistered PATH
"""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd

import distad
from distad.backends.clusters import start_local_cluster
from distad.detectors.base import Detector
from distad.detectors.model import with_parameters
from distad.detectors.traits import Traits


@dataclass(frozen=True)
class Maxima:
    values: np.ndarray


@dataclass(frozen=True)
class AbsoluteSums:
    sums: np.ndarray
    maxima: Maxima

    def merge(self, other):
        maxima = Maxima(np.maximum(self.maxima.values, other.maxima.values))
        return AbsoluteSums(self.sums + other.sums, maxima)


def sum_deviations(rows, centre):
    deviations = np.abs(rows.values - centre)
    return AbsoluteSums(deviations.sum(axis=0), Maxima(deviations.max(axis=0)))


@with_parameters
class MeanDeviation(Detector):
    traits = Traits(name="mean-deviation", family="statistical", finds="", rounds="2", sends="sums")
    cutoff: float = 8.0

    async def _fit(self, rows, moments):
        self.summary_ = await rows.reduce(sum_deviations, self.centre_)
        self.scale_ = self.summary_.sums / moments.count
        self._scratch = {"not stored"}

    def _contributions(self, values):
        return (values - self.centre_) / self.scale_

    def _score(self, values):
        return np.abs(self._contributions(values)).sum(axis=1)

    async def default_limit(self, rows):
        return self.cutoff


def run_command(command, path=None):
    sites = {"a": np.arange(50.0), "b": np.append(np.arange(50.0), 900.0)}
    if command == "detect":
        print(distad.detect(sites, MeanDeviation()).anomalies["row"].tolist())
        with start_local_cluster(2) as client:
            result = distad.detect(sites, MeanDeviation(), client=client, shared_pool=True)
            print(result.anomalies["row"].tolist())
        return
    if command != "load-unregistered":
        distad.register_detector(MeanDeviation)
    frame = pd.DataFrame({"value": np.arange(100.0) ** 2, "kind": ["a", "b"] * 50})
    if command == "save":
        model = distad.fit(frame, "mean-deviation", cutoff=3.0, context="kind", model=path)
    else:
        model = distad.load(path)
    print(model, model.pooled_.summary_, model.anomaly_score(frame).tolist())


if __name__ == "__main__":
    run_command(*sys.argv[1:])
