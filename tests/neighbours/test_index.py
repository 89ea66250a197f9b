import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from distad.neighbours.index import Index
from distad.neighbours.metric import Metric

EUCLIDEAN = Metric(2.0)
POWERS = [0.0, 1.0, 1.5, 2.0, 3.0, np.inf]
SHAPES = ["gaussian", "integers", "binary", "copies", "far_row", "far_clusters", "huge", "sorted"]
examples = settings(derandomize=True, deadline=None, max_examples=120, database=None)


def make_points(shape, rng, n, d):
    points = rng.normal(size=(n, d))
    if shape == "integers":
        return np.round(2 * points)
    if shape == "binary":
        return (points > 0.5).astype(float)
    if shape == "copies":
        return points[rng.integers(0, n // 20 + 1, n)]
    if shape == "far_row":
        points[:1] = 1e100
    if shape == "far_clusters":
        return 1e-4 * points + 1e9 * rng.integers(-1, 2, (n, 1))
    if shape == "huge":
        return 1e150 * np.tanh(points)
    if shape == "sorted":
        return np.sort(np.exp(8 * points), axis=0)
    return points


@st.composite
def draw_cases(draw):
    """An index, its points, and some other rows of the same kind."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    n = draw(st.sampled_from([0, 1, 5, 32, 33, 150, 500]))
    d = draw(st.sampled_from([1, 2, 4, 11]))
    rows = make_points(draw(st.sampled_from(SHAPES)), rng, n + 45, d)
    rows = rng.permutation(rows) if draw(st.booleans()) else rows
    ids = np.cumsum(rng.integers(1, 4, n))
    return Index(rows[:n], ids, Metric(draw(st.sampled_from(POWERS)))), rows[:n], rows[n:]


def compute_naive_distances(queries, points, p):
    gaps = np.abs(queries[:, None] - points[None])
    if p == 0:
        return np.mean(gaps > 0, axis=2)
    unit = np.maximum(gaps.max(axis=2), 1e-300)
    return unit * np.linalg.norm(gaps / unit[..., None], ord=p, axis=2)


def compute_all_distances(index, points, queries):
    """The index's own bits for every pair, from a search that can prune nothing."""
    distances, ids = index.find_nearest(queries, max(len(points), 1))
    table = np.take_along_axis(distances, ids.argsort(axis=1), axis=1)[:, : len(points)]
    np.testing.assert_allclose(
        table, compute_naive_distances(queries, points, index.metric.p), rtol=1e-13
    )
    return table


def find_naive_nearest(table, ids, k):
    table = np.pad(table, [(0, 0), (0, k)], constant_values=np.inf)
    order = np.argsort(table, axis=1, kind="stable")[:, :k]
    distances = np.take_along_axis(table, order, axis=1)
    return distances, np.where(np.isinf(distances), -1, np.pad(ids, (0, k))[order])


def assert_same(found, expected):
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_array_equal(found[1], expected[1])


@examples
@given(draw_cases(), st.sampled_from([1, 3, 10, 40]), st.booleans(), st.booleans(), st.booleans())
def test_nearest_matches_sorting_every_distance(case, k, own, distinct, bounded):
    index, points, others = case
    table = compute_all_distances(index, points, points if own else others)
    radius = None
    if bounded and not own:  # Radii that fall exactly on a point, or are infinite.
        choices = np.pad(table, [(0, 0), (0, 1)], constant_values=np.inf)
        radius = choices[np.arange(len(table)), np.arange(len(table)) * 7 % choices.shape[1]]
        table[table > radius[:, None]] = np.inf
    if distinct:
        table[table == 0] = np.inf
    found = index.find_nearest(None if own else others, k, radius=radius, distinct=distinct)
    assert_same(found, find_naive_nearest(table, index.ids, k))
    bare, _ = index.find_nearest(
        None if own else others, k, radius=radius, distinct=distinct, identify=False
    )
    np.testing.assert_array_equal(bare, found[0])
    np.testing.assert_array_equal(index.points(slice(None)), points)


@examples
@given(draw_cases(), st.integers(1, 12))
def test_answers_of_parts_merge_into_the_answer_of_the_whole(case, k):
    index, points, others = case
    parts = [Index(points[i::3], index.ids[i::3], index.metric) for i in range(3)]
    distances, ids = map(
        np.hstack, zip(*(part.find_nearest(others, k) for part in parts), strict=True)
    )
    order = np.lexsort((ids, distances))[:, :k]
    merged = [np.take_along_axis(array, order, axis=1) for array in (distances, ids)]
    assert_same(merged, index.find_nearest(others, k))


@examples
@given(draw_cases(), st.sampled_from([1, 4, 11, 40]), st.floats(0, 1))
def test_bounds_are_valid_and_exact_from_the_floor_up(case, k, share):
    index, points, _ = case
    exact = index.find_nearest(None, k)[0][:, -1]
    bounds = index.compute_upper_bounds(k)
    assert np.all(bounds >= exact)
    assert np.all(np.isfinite(bounds) == (len(points) >= k))

    floor = np.quantile(exact, share, method="lower") if len(points) else 1.0
    rows = np.arange(len(points))[::-2]
    tight, exact = index.tighten_bounds(rows, k, floor), exact[rows]
    assert np.all(np.where(exact >= floor, tight == exact, (exact <= tight) & (tight < floor)))


@examples
@given(draw_cases(), st.sampled_from([1, 2, 7, 100]))
def test_boxes_cover_the_points_and_bound_their_distances(case, count):
    index, points, others = case
    lower, upper = index.boxes(count)
    inside = np.all((lower[:, None] <= points) & (points <= upper[:, None]), axis=2)
    assert len(lower) <= min(count, len(points))
    assert inside.any(axis=0).all()
    assert np.all(inside.sum(axis=1) >= min(32, len(points)))
    nearest = index.find_nearest(others, 1)[0][:, 0]
    assert np.all(index.metric.to_boxes(others, lower, upper) <= nearest)


@pytest.mark.parametrize("p", [0.0, 1.0, 2.0, np.inf])
def test_the_bound_to_boxes_of_one_point_is_the_distance(p):
    points, queries = np.round(np.random.default_rng(0).normal(size=(2, 70, 5)), 1)
    expected = compute_naive_distances(queries, points, p).min(axis=1)
    np.testing.assert_allclose(Metric(p).to_boxes(queries, points, points), expected)
    assert np.all(Metric(p).to_boxes(queries, points[:0], points[:0]) == np.inf)


@pytest.mark.parametrize(("n", "d", "k"), [(4000, 3, 10), (3000, 20, 300), (200, 2000, 5)])
def test_large_searches_match_scipy(n, d, k):
    points = np.random.default_rng(1).integers(0, 30, (n, d)).astype(float)
    index = Index(points, np.arange(n), EUCLIDEAN)
    expected = find_naive_nearest(cdist(points, points), index.ids, k)
    assert_same(index.find_nearest(None, k), expected)
    assert_same(index.find_nearest(points, k), expected)


def test_identical_rows_are_stored_once():
    n = 200_000
    index = Index(np.ones((n, 8)), np.arange(n), EUCLIDEAN)
    assert_same(index.find_nearest(None, 3), (np.zeros((n, 3)), np.tile([0, 1, 2], (n, 1))))
    assert np.all(index.find_nearest(None, 3, distinct=True)[1] == -1)
    assert index.nbytes < 17 * n


def test_layouts_pickling_and_threads_change_nothing():
    points = np.random.default_rng(2).normal(size=(3000, 6))
    index = Index(points, np.arange(3000), EUCLIDEAN)
    expected = index.find_nearest(None, 5)
    frozen = np.asfortranarray(points)
    frozen.flags.writeable = False
    assert_same(Index(frozen, index.ids, EUCLIDEAN).find_nearest(frozen, 5), expected)

    buffers = []
    pickled = pickle.dumps(index, protocol=5, buffer_callback=buffers.append)
    restored = pickle.loads(pickled, buffers=[bytes(buffer.raw()) for buffer in buffers])
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: restored.find_nearest(None, 5), range(8)):
            assert_same(found, expected)


def test_metrics_by_name():
    names = ["euclidean", "manhattan", "minkowski", "hamming"]
    assert [Metric.named(name, 3).p for name in names] == [2, 1, 3, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Metric.named("cosine"), "not 'cosine'"),
        (lambda _: Metric.named("minkowski", 0), "at least 1"),
        (lambda _: Metric(0.5), "at least 1"),
        (lambda _: Index(np.ones((3, 2)), np.arange(2), EUCLIDEAN), "n ids"),
        (lambda _: Index(np.full((3, 2), np.nan), np.arange(3), EUCLIDEAN), "finite"),
        (lambda index: index.find_nearest(np.ones((1, 3)), 1), "2 columns"),
        (lambda index: index.find_nearest(None, 0), "k must be"),
        (lambda index: index.boxes(0), "at least one box"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(Index(np.eye(2), np.arange(2), EUCLIDEAN))
