"""What every registered detector must do: the same answer however the rows are split."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils.estimator_checks import check_estimator

import distad
from tests import references
from tests.federation.consortium import Consortium, assert_centralised
from tests.helpers import (
    POINT_DETECTORS,
    adapt_rows_to_detector,
    assert_same_answer,
    assert_same_scores,
    detect,
    draw_cuts,
    make_correlated,
    split,
    with_outliers,
)

pytestmark = pytest.mark.parametrize("name", POINT_DETECTORS)
THRESHOLDS = st.sampled_from([{}, {"top": 1}, {"top": 7}, {"contamination": 0.1}])


def draw_case(data, name):
    shape = data.draw(st.sampled_from([25, 60, 400])), data.draw(st.sampled_from([1, 3, 6]))
    rows = adapt_rows_to_detector(name, with_outliers(*shape, seed=data.draw(st.integers(0, 99))))
    flavour = data.draw(st.sampled_from(["plain", "whole numbers", "far from zero", "gaps"]))
    if flavour == "whole numbers":
        rows = np.round(rows)
    if flavour == "far from zero":
        rows[:, 0] += 1.7e9
    if flavour == "gaps":
        rows[3::17, 0], rows[4, -1] = np.nan, np.inf
    return rows, split(rows, data.draw(draw_cuts(len(rows)))), data.draw(THRESHOLDS)


def check_strategies(name, case, strategies, **placement):
    rows, sites, threshold = case
    reference = detect(rows, name, **threshold)
    for strategy in strategies:
        result = detect(sites, name, strategy=strategy, local=False, **threshold, **placement)
        assert_same_answer(result, reference)
        if strategy == "model-exchange":
            assert "rows" not in set(result.traffic["kind"])


@settings(max_examples=8)
@given(data=st.data())
def test_every_global_strategy_equals_one_table_in_threads(name, data):
    strategies = [s for s in POINT_DETECTORS[name].traits.strategies if s != "local"]
    size = data.draw(st.sampled_from([None, 3000]))
    check_strategies(name, draw_case(data, name), strategies, partition_bytes=size)


@settings(max_examples=2)
@given(data=st.data())
def test_every_global_strategy_equals_one_table_on_dask(name, client, data):
    strategies = [s for s in POINT_DETECTORS[name].traits.strategies if s != "local"]
    check_strategies(name, draw_case(data, name), strategies, client=client)


NOT_SUMS = {"grubbs", "esd", "dixon", "knn", "lof", "dbscan"}


@settings(max_examples=2)
@given(data=st.data())
def test_a_federation_equals_one_table_or_refuses(name, tmp_path_factory, data):
    rows, sites, threshold = draw_case(data, name)
    sites = {site: part for site, part in sites.items() if len(part)}
    if len(sites) == 1:
        sites = split(rows, [len(rows) // 2])
    consortium = Consortium(tmp_path_factory.mktemp("federation"), sites, **{"min-sites": 2})
    options = {"allow_rows": True, "local": False, **threshold}
    if name in NOT_SUMS:
        with pytest.raises(distad.InputError, match="is not a sum"):
            consortium.complete(sites, name, **options)
        assert not consortium.exchange.exists()
    else:
        results = consortium.complete(sites, name, **options)
        assert_centralised(results, detect(rows, name, **threshold))


def create_clusters(width):
    """Three well-separated clusters with different covariances. The last is small."""
    clusters = [(300, 1.0, 0), (220, 0.6, 14), (80, 1.5, -22)]
    return np.vstack(
        [scale * make_correlated(size, width, size) + mean for size, scale, mean in clusters]
    )


@pytest.mark.parametrize("width", [1, 4, 45])
def test_centralised_equals_an_independent_reference(name, width):
    tolerance = references.CLUSTERED_TOLERANCE.get(name)
    parameters = references.PARAMETERS.get(name, {})
    rows = (
        create_clusters(width)
        if tolerance
        else adapt_rows_to_detector(name, make_correlated(300, width))
    )
    result = detect(split(rows, [10]), name, strategy="centralised", local=False, **parameters)
    found, expected = result.scores()["score"], getattr(references, name.replace("-", "_"))(rows)
    if tolerance:
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
    elif name in references.MIN_CORRELATION:
        assert np.corrcoef(found, expected)[0, 1] >= references.MIN_CORRELATION[name]
    else:
        assert_same_scores(found, expected)


def test_local_is_each_site_alone(name):
    rows = adapt_rows_to_detector(name, with_outliers(203, 3))
    sites = split(rows, [len(rows) // 2, len(rows) // 2 + 2])
    result = detect(sites, name, strategy="local", contamination=0.05, partition_bytes=2000)
    scores = result.scores()
    for site in ("s0", "s2"):
        alone, here = detect(sites[site], name, contamination=0.05), scores[scores["site"] == site]
        assert_same_scores(here["score"], alone.scores()["score"])
        np.testing.assert_array_equal(here["flagged"], alone.scores()["flagged"])
    assert result.summary["too_small_sites"] == ["s1"]
    assert len(result.anomalies) == scores["flagged"].sum()


def test_the_estimator_agrees_with_detect(name):
    rows = adapt_rows_to_detector(name, with_outliers(200, 3))
    expected = detect(rows, name, contamination=0.05).scores()
    detector = distad.make_detector(name, contamination=0.05)
    labels = detector.fit_predict(split(rows, [20]))
    np.testing.assert_array_equal(labels == -1, expected["flagged"])
    assert_same_scores(detector.anomaly_score(rows), expected["score"])
    assert getattr(distad, type(detector).__name__) is type(detector)


def test_scikit_learn_estimator_checks(name):
    detector, traits = distad.make_detector(name, contamination=0.1), POINT_DETECTORS[name].traits
    failures = [
        o for o in check_estimator(detector, on_skip=None, on_fail=None) if o["status"] == "failed"
    ]
    # Some checks ignore a detector's declared limits, and then it must refuse their data.
    refusal = (
        "at most 30 rows" if traits.most_rows else "Negative values" if traits.counts_only else None
    )
    causes = [(o["check_name"], repr((o["exception"], o["exception"].__cause__))) for o in failures]
    assert [cause for cause in causes if not refusal or refusal not in cause[1]] == []


@pytest.mark.parametrize("shape", [(20, 3), (40, 300)])
def test_tiny_and_wide_tables(name, shape):
    rows = adapt_rows_to_detector(name, make_correlated(*shape))
    detector = distad.make_detector(name).fit(rows)
    scores = detector.anomaly_score(np.vstack([rows, rows[:1] + 100]))
    assert np.isfinite(scores).all()
    assert scores.argmax() == len(rows)
