"""A stream stays sensitive despite gross errors, frequent anomalies and permanent changes."""

import numpy as np
import pytest

import distad
from tests.streaming.test_stream import find_flagged_rows, update_in_batches


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("index", "size"), [(0, 1e4), (10, 7), (10, 10), (35, 10)])
def test_an_early_outlier_does_not_desensitise_spot(index, size, seed):
    values, spikes = np.random.default_rng(seed).normal(size=8000), np.arange(1000, 8000, 1000)
    values[index] += size
    values[spikes] += 10
    assert set(spikes) <= set(find_flagged_rows("spot", values))


@pytest.mark.parametrize("name", ["spot", "ewma"])
@pytest.mark.parametrize("factor", [3, 5, 7, 10])
def test_a_series_adapts_to_a_permanent_rise_in_variance(name, factor):
    values = np.random.default_rng(0).normal(size=14_000)
    values[13_500] = 15
    values[8000:] *= factor
    flagged = find_flagged_rows(name, values)
    assert 13_500 in flagged and np.sum(flagged > 10_000) <= 5


def test_a_series_with_a_persistently_high_flag_rate_is_refitted():
    values = np.random.default_rng(0).normal(size=6000)
    values[2000::4] += 50
    flagged = find_flagged_rows("ewma", values)
    assert np.sum(flagged < 4000) >= 500 and np.sum(flagged >= 4000) <= 5


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("name", "width", "start"),
    [("ewma", 1, 2000), ("spot", 1, 0), ("histogram", 3, 0), ("half-space-trees", 3, 0)],
)
def test_frequent_anomalies_stay_anomalous(name, width, start, seed):
    rng = np.random.default_rng(seed)
    rows, anomalies = rng.normal(size=(8000, width)), np.flatnonzero(rng.random(8000) < 0.05)
    rows[anomalies[anomalies >= start]] += 10
    assert np.isin(anomalies[anomalies > 6000], find_flagged_rows(name, rows)).mean() > 0.95


@pytest.mark.parametrize("name", ["mahalanobis", "histogram", "half-space-trees"])
@pytest.mark.parametrize(("count", "shift"), [(2, 8), (4, 8), (12, 8), (12, 2.5)])
def test_a_shift_at_one_site_ends_its_alarms_and_desensitises_no_other(name, count, shift, caplog):
    rng = np.random.default_rng(0)
    sites = {f"s{i}": rng.normal(size=(8000, 3)) for i in range(count)}
    sites["s0"][2300:] += shift
    sites["s0"][7000, 0] -= 9
    sites["s1"][7000, 0] = 8
    stream = distad.Stream(name, local=False)
    stream.update(sites)
    late = stream.alerts.query("row >= 5000")
    assert {"s0", "s1"} <= set(late["site"][late["row"] == 7000])
    assert np.sum(late["site"] == "s0") <= 30
    assert caplog.messages == ["Site s0 has changed, and now has a model of its own"]


def test_a_site_with_frequent_anomalies_is_not_isolated(caplog):
    rng = np.random.default_rng(0)
    sites = {site: rng.normal(size=(6000, 3)) for site in "abcd"}
    sites["a"][2000::10] += 10
    stream = distad.Stream("mahalanobis")
    stream.update(sites)
    assert set(range(2000, 6000, 10)) <= set(stream.alerts.query("site == 'a'")["row"])
    assert not caplog.messages


def test_an_isolated_site_survives_a_restart_and_rejoins(tmp_path):
    rng = np.random.default_rng(0)
    sites = {site: rng.normal(size=(1500, 2)) for site in "abc"}
    sites["a"][400:900] += 9
    expected, _ = update_in_batches(distad.Stream("zscore", every=100), sites, [])
    stream = distad.Stream("zscore", every=100)
    stream.update({site: rows[:750] for site, rows in sites.items()})
    stream.save(tmp_path / "c")
    stream = distad.Stream.load(tmp_path / "c")
    scores, _ = update_in_batches(
        stream, {site: rows[750:] for site, rows in sites.items()}, [1, 333]
    )
    np.testing.assert_array_equal(scores, expected[750:])
    assert scores[:150, 0].max() < 5
    final_scores = stream.update({site: [[1.0, 2.0]] for site in sites})
    assert final_scores["a"] == final_scores["b"]


@pytest.mark.parametrize("name", ["zscore", "mahalanobis"])
def test_empty_cells_do_not_shrink_the_variance_of_a_stream(name):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20_000, 4))
    rows[rng.random(len(rows)) < 0.6, 0] = np.nan
    stream = distad.Stream(name)
    stream.update(rows)
    high_first, high_second = stream.update(np.array([[4.0, 0, 0, 0], [0, 4.0, 0, 0]]))
    assert high_first == pytest.approx(high_second, rel=0.1)
