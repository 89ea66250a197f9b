"""`random_state` accepts what scikit-learn's does."""

import json

import numpy as np
import pytest
from numpy.random import RandomState
from sklearn.base import clone

import distad
from distad.detectors.registry import Contextual
from tests.helpers import (
    POINT_DETECTORS,
    as_frame,
    assert_same_answer,
    assert_same_scores,
    split,
    with_outliers,
)

SEEDED = [cls for cls in POINT_DETECTORS.values() if "random_state" in cls().get_params()]
FRAME = as_frame(with_outliers(200, 3))
FIRST_SEED = int(RandomState(3).randint(2**32, dtype=np.int64))


def make_seeded(cls, random_state):
    """With a sample that is smaller than the table, so that the seed affects the scores."""
    parameters = {"max_samples": 64} if "max_samples" in cls().get_params() else {}
    return cls(random_state=random_state, **parameters)


@pytest.mark.parametrize("cls", SEEDED)
def test_an_estimator_draws_one_seed_for_each_fit(cls, tmp_path, client):
    random_state = RandomState(3)
    detector = make_seeded(cls, random_state)
    expected = make_seeded(cls, FIRST_SEED).fit(FRAME).anomaly_score(FRAME)
    sites = {"a": FRAME[:70], "b": FRAME[70:]}
    assert_same_scores(clone(detector).fit(sites, client=client).anomaly_score(FRAME), expected)
    detector.fit(FRAME).save(tmp_path / "model", allow_rows=True)
    assert detector.get_params()["random_state"] is random_state
    loaded = distad.load(tmp_path / "model")
    assert loaded.random_state == FIRST_SEED
    assert_same_scores(loaded.anomaly_score(FRAME), expected)
    assert distad.score(detector, FRAME).summary["parameters"]["random_state"] == FIRST_SEED
    assert not np.allclose(detector.fit(FRAME).anomaly_score(FRAME), expected)


@pytest.mark.parametrize("cls", SEEDED)
@pytest.mark.parametrize("strategy", ["model-exchange", "local"])
def test_detect_uses_one_seed_at_all_sites(cls, strategy, tmp_path, client):
    sites, options = split(FRAME.to_numpy(), [100]), {"strategy": strategy, "local": False}
    detector = make_seeded(cls, RandomState(3))
    result = distad.detect(sites, detector, out=tmp_path, report=False, client=client, **options)
    assert_same_answer(result, distad.detect(sites, make_seeded(cls, FIRST_SEED), **options))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["parameters"]["random_state"] == FIRST_SEED


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: Contextual(detector=make_seeded(distad.IsolationForest, seed), context="g"),
        lambda seed: distad.Conditional(context="g", random_state=seed, max_samples=64),
    ],
)
def test_a_context_model_takes_a_random_state(build, tmp_path):
    frame = FRAME.assign(g=["a", "b"] * 100)
    expected = build(FIRST_SEED).fit(frame).anomaly_score(frame)
    detector = clone(build(RandomState(3))).fit(frame)
    detector.save(tmp_path / "model")
    assert_same_scores(distad.load(tmp_path / "model").anomaly_score(frame), expected)
    assert_same_scores(distad.score(detector, frame).scores()["score"], expected)


@pytest.mark.parametrize(("random_state", "seed"), [(None, None), (RandomState(3), FIRST_SEED)])
def test_collective_detectors_take_a_random_state(random_state, seed, tmp_path):
    detector = clone(distad.SequenceMedoids(random_state=random_state))
    detector.fit([list("abcd")] * 20).save(tmp_path / "model")
    assert distad.load(tmp_path / "model").random_state == seed
    cases = as_frame(np.random.default_rng(0).integers(1, 9, (50, 3))).add_prefix("v")
    scan = clone(distad.SpatialScan(random_state=random_state, replicates=19))
    summary = distad.detect(cases, scan, columns=list(cases)).summary
    assert summary["parameters"]["random_state"] == seed


def test_a_stream_takes_a_random_state(tmp_path):
    stream = distad.Stream("half-space-trees", random_state=RandomState(3))
    expected = distad.Stream("half-space-trees", random_state=FIRST_SEED)
    rows = with_outliers(600, 3)
    np.testing.assert_array_equal(stream.update(rows), expected.update(rows))
    stream.save(tmp_path / "checkpoint")


@pytest.mark.parametrize("random_state", [-1, 2**32, 0.5, "seed", True])
def test_an_invalid_random_state_is_refused(random_state):
    with pytest.raises(distad.InputError, match="random_state must be None, an integer"):
        distad.IsolationForest(random_state=random_state).fit(FRAME)
