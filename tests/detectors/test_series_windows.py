"""The parts of `seasonal-knn` and VUS-PR, against slow and obvious versions."""

import runpy

import numpy as np
import pandas as pd
import pytest
from scipy import spatial, stats

import distad
from distad.detectors.series.cycles import Cycle, estimate_seasons
from distad.detectors.series.tails import estimate_tail_limit
from distad.detectors.series.window_distances import WindowLayout, describe_windows
from distad.neighbours.index import Index
from distad.neighbours.metric import Metric
from distad.summaries.range_precision import compute_vus_pr, estimate_buffer_length


@pytest.mark.parametrize("identify", [True, False])
def test_a_search_ignores_the_excluded_ids(identify):
    rng = np.random.default_rng(0)
    points, ids = rng.integers(4, size=(600, 3)).astype(float), 2 * np.arange(600)
    excluded = ids[:, None] + np.array([-500, 500])
    distances, neighbours = Index(points, ids, Metric(2)).find_nearest(
        points, 5, excluded=excluded, identify=identify
    )
    expected = spatial.distance.cdist(points, points)
    expected[(ids >= excluded[:, :1]) & (ids < excluded[:, 1:])] = np.inf
    np.testing.assert_allclose(distances, np.sort(expected)[:, :5])
    if identify:
        np.testing.assert_array_equal(neighbours, ids[expected.argsort(kind="stable")[:, :5]])


def test_window_distances_are_those_of_every_pair():
    values, layout = np.random.default_rng(0).normal(size=900).cumsum() / 30, WindowLayout(900, 4)
    rows = 4 * layout.windows[:, None] + np.arange(64)
    windows = values[rows]
    steps = np.abs(np.diff(values))[(rows - 1).clip(0)]
    bends = np.abs(np.diff(values, 2))[(rows - 1).clip(0, 897)]
    spreads = np.array([windows.std(1), steps.mean(1), steps.max(1), bends.mean(1), bends.max(1)])
    logs = np.log(spreads + 0.3 * spreads.mean(1, keepdims=True) + 1e-6)
    statistics = np.array([windows.mean(1), windows.min(1), windows.max(1), *logs])
    covariance = np.cov(statistics, bias=True)
    precision = np.linalg.inv(covariance + 0.02 * np.diag(covariance.diagonal() + 1e-4)) / 8
    floor = np.sort(spreads[0])[len(rows) // 2] / 2
    shapes = (windows - windows.mean(1, keepdims=True)) / np.hypot(spreads[0], floor)[:, None]
    views = [shapes.reshape(-1, 16, 4).mean(2), np.sqrt(steps.reshape(-1, 16, 4).mean(2))]
    pairs = [spatial.distance.cdist(statistics.T, statistics.T, "mahalanobis", VI=precision)]
    pairs += [spatial.distance.cdist(v, v) / np.sqrt(v.var(0).sum() + 1e-4) for v in views]
    count = len(layout.queries)
    is_overlapping = np.abs(layout.queries[:, None] - layout.references) < 16
    expected = np.sort(np.where(is_overlapping, np.inf, np.array(pairs)[:, :count, count:]))
    actual = layout.search_views(describe_windows(values, layout)).distances
    np.testing.assert_allclose(actual, expected[..., :3].mean(2), rtol=1e-6)


def test_a_season_is_the_median_of_the_other_cycles():
    values, phases = np.random.default_rng(0).normal(size=45), np.arange(45) % 10
    is_other = (phases[:, None] == phases) & ~np.eye(45, dtype=bool)
    expected = [np.median(values[mask]) for mask in is_other]
    np.testing.assert_allclose(estimate_seasons(values, [Cycle(phases, 10, 10)]), expected)


@pytest.mark.parametrize("distribution", [stats.norm(), stats.t(3), stats.t(8), stats.laplace()])
def test_a_tail_limit_holds_its_rate_despite_a_long_event(distribution):
    values = distribution.rvs(50_000, random_state=0)
    values[20_000:22_000] += 1000
    assert 1e-6 < distribution.sf(estimate_tail_limit(values, 1e-4)) < 3e-4


@pytest.mark.parametrize("seed", range(4))
def test_vus_pr_equals_the_benchmark(seed, public_data):
    reference = runpy.run_path(str(public_data / "series" / "vus_pr.py"))
    rng, labels = np.random.default_rng(seed), np.zeros(1500, int)
    for start in [0, 1490, *rng.integers(1500, size=8)]:
        labels[start : start + rng.integers(1, 30)] = 1
    values = np.sin(np.arange(1500) / (1 + 20 * seed)) + rng.normal(0, 0.1, 1500) + labels
    window = reference["estimate_window"](values)
    assert estimate_buffer_length(values) == window
    scores = (labels + rng.normal(size=1500)).round(seed)
    expected = reference["compute_vus_pr"](labels, scores, window)
    assert compute_vus_pr(labels == 1, scores, window) == pytest.approx(expected, abs=1e-12)
    frame = pd.DataFrame({"t": range(1500), "v": values, "label": labels})
    result = distad.detect(frame[::-1], time="t", label="label")
    expected = reference["compute_vus_pr"](
        labels, result.scores()["score"].to_numpy()[::-1], window
    )
    assert result.summary["metrics"]["vus_pr"] == pytest.approx(expected, abs=1e-12)
