"""Every registered detector passes the public checks, and faulty detectors fail them."""

import numpy as np
import pytest

from distad.detectors.base import Detector
from distad.detectors.model import with_parameters
from distad.detectors.registry import DETECTORS
from distad.detectors.traits import Traits
from distad.io.rows import Rows
from distad.testing import check_detector


@pytest.mark.parametrize("name", list(DETECTORS))
def test_every_registered_detector_conforms(name):
    assert "check_same_answer" in check_detector(name)


@pytest.mark.parametrize("name", ["mahalanobis", "stl", "sequence-knn", "graph", "spread"])
def test_each_kind_conforms_on_workers(name, client):
    assert "check_same_answer" in check_detector(name, client=client)


@with_parameters
class MeanDistance(Detector):
    traits = Traits(name="mean-distance", family="statistical", finds="", rounds="1", sends="")

    async def _fit(self, rows, moments):
        self.mean_ = self.centre_

    def _contributions(self, values):
        return values - self.mean_

    def _score(self, values):
        return np.abs(self._contributions(values)).sum(axis=1)

    async def default_limit(self, rows):
        return 12.0


def compute_mean(rows):
    return rows.values.sum(axis=0) / max(1, len(rows))


class DependsOnSplit(MeanDistance):
    async def _fit(self, rows, moments):
        self.mean_ = np.mean(await rows.collect(compute_mean), axis=0)


class SendsRows(MeanDistance):
    async def _fit(self, rows, moments):
        self.mean_ = compute_mean(Rows.join(await rows.collect()))


def test_an_unregistered_detector_is_checked_without_saving():
    assert "check_saved_model" not in check_detector(MeanDistance)


@pytest.mark.parametrize(
    ("detector", "message"), [(DependsOnSplit, "the split alters"), (SendsRows, "rows cross")]
)
def test_a_faulty_detector_fails(detector, message):
    with pytest.raises(AssertionError, match=f"(?s)fails check_same_answer.*{message}"):
        check_detector(detector)
