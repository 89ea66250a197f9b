"""Each summary's `aggregate` gives what its `merge` gives, and the encodings are exact."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from distad import InputError
from distad.aggregation.aggregator import Aggregator
from distad.aggregation.search import count_frequent_keys, find_maxima
from distad.aggregation.terms import Vector
from distad.io.rows import Rows
from distad.summaries.categories import Categories
from distad.summaries.moments import Moments
from distad.summaries.tails import Tails


def play_rounds(function, values, **options):
    """`function(aggregator, value)` at each site, without masks: the common result and rounds."""
    aggregator = Aggregator(len(values), None, **options)

    def start_site(value):
        return (yield from function(aggregator, value).__await__())

    coroutines = list(map(start_site, values))
    replies, round_count = [None] * len(values), 0
    while True:
        terms, results = [], []
        for coroutine, reply in zip(coroutines, replies, strict=True):
            try:
                terms.append(coroutine.send(reply))
            except StopIteration as stop:
                results.append(stop.value)
        if results:
            assert [repr(result) for result in results] == [repr(results[0])] * len(values)
            return results[0], round_count
        first, *others = map(Vector.from_terms, terms)
        replies = [list(map(first.combine(others).split(own).get, own)) for own in terms]
        round_count += 1


def add(aggregator, values):
    return aggregator.add("x", values)


@given(arrays(float, (3, 4), elements=st.floats(-1e300, 1e300)))
def test_a_sum_of_floats_is_correctly_rounded(values):
    total, _ = play_rounds(add, values)
    assert total.tolist() == [math.fsum(column) for column in values.T]


def test_a_large_array_keeps_its_precision_and_integers_their_sign():
    values = np.random.default_rng(0).normal(size=(5, 300)) * np.geomspace(1e-20, 1e30, 300)
    np.testing.assert_allclose(play_rounds(add, values)[0], values.sum(axis=0), rtol=1e-12)
    assert play_rounds(add, [[-5, 2**46], [2, 2**46]])[0].tolist() == [-3, 2**47]


@pytest.mark.parametrize(
    "values", [[np.inf], [np.nan], [1e308], np.full(200, 1e40), [2**60]], ids=lambda v: str(v[0])
)
def test_overflow_is_an_error(values):
    with pytest.raises(InputError, match="overflows"):
        play_rounds(add, [values, values])


@settings(max_examples=40)
@given(arrays(float, (3, 5), elements=st.floats(allow_nan=False)) | arrays(np.uint8, (4, 9)))
def test_maxima_are_exact(values):
    maxima, _ = play_rounds(lambda aggregator, own: find_maxima(aggregator, "x", own), values)
    np.testing.assert_array_equal(maxima, values.max(axis=0))


def test_a_search_ends_early_for_empty_tied_or_separated_values():
    def count_rounds(*values):
        return play_rounds(lambda a, own: find_maxima(a, "x", np.array([own])), values)[1]

    assert count_rounds(-np.inf, -np.inf) == count_rounds(0.0, 0.0) == 1
    assert count_rounds(np.pi, np.e / 10) == 2
    assert count_rounds(np.pi, np.pi) == 6


@settings(max_examples=25)
@given(st.lists(st.dictionaries(st.integers(0, 2**20 - 1), st.integers(1, 6)), min_size=2))
def test_frequent_keys_are_those_of_five_rows(sites):
    def search(aggregator, own):
        keys, counts = np.array([list(own), list(own.values())], np.int64)
        return count_frequent_keys(aggregator, "x", keys, counts, 20, 5)

    (keys, counts, _), _ = play_rounds(search, sites)
    totals = {key: sum(own.get(key, 0) for own in sites) for site in sites for key in site}
    assert dict(zip(keys, counts, strict=True)) == {k: n for k, n in totals.items() if n >= 5}


@pytest.mark.parametrize("is_full", [False, True])
def test_moments_keep_constants_and_columns_of_any_scale(is_full):
    noise = np.random.default_rng(0).normal(size=(90, 20))
    values = noise * np.geomspace(1e-100, 1e100, 20)
    values[:, 0], values[:, 1], values[:, 2] = 0.1, 0.0, 1.7e9 + noise[:, 2]
    parts = [Moments.from_rows(Rows.from_values(v), is_full) for v in np.split(values, [0, 1, 30])]
    total, round_count = play_rounds(Aggregator.combine, parts)
    assert (total.count, round_count) == (90, 2)
    assert np.flatnonzero(total.constant).tolist() == [0, 1]
    np.testing.assert_allclose(total.origin, values.mean(axis=0), rtol=1e-13)
    shifted = (values - values[0])[:, 2:]
    np.testing.assert_allclose(total.variance[2:], shifted.var(axis=0), rtol=1e-13)
    if is_full:
        np.testing.assert_allclose(total.correlation[2:, 2:], np.corrcoef(shifted.T), atol=1e-13)


def test_a_rare_category_has_no_key_unless_rows_are_allowed():
    frequent, rare = 5 << 40, 9 << 44
    parts = [Categories.from_counts(np.array([frequent, rare]), np.array([3, 2]))] * 2
    omissions = set()
    total, _ = play_rounds(Aggregator.combine, parts, omissions=omissions)
    assert rare not in total.keys
    assert total.get_counts(np.array([frequent, rare], float)).tolist() == [6, 0]
    assert omissions == {"categories of under 5 rows count as unseen"}
    total, _ = play_rounds(Aggregator.combine, parts, allows_rows=True)
    assert total.get_counts(np.array([frequent, rare], float)).tolist() == [6, 4]


@pytest.mark.parametrize("sizes", [(3000, 3000), (9000, 10)])
def test_too_many_categories_lose_the_same_bits_as_in_a_merge(sizes):
    rng = np.random.default_rng(0)
    parts = [Categories.from_counts(rng.integers(2**52, size=n), np.ones(n, int)) for n in sizes]
    total, _ = play_rounds(Aggregator.combine, parts, allows_rows=True)
    expected = parts[0].merge(parts[1])
    assert total.dropped == expected.dropped > 0
    np.testing.assert_array_equal(total.keys, expected.keys)
    np.testing.assert_array_equal(total.tally.counts, expected.tally.counts)


def test_a_summary_without_aggregate_is_refused():
    with pytest.raises(InputError, match="Tails cannot be expressed as sums"):
        play_rounds(Aggregator.combine, [Tails(1, np.zeros(1), np.zeros(1))] * 2)
