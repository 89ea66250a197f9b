import numpy as np
import pytest

import distad
from tests.helpers import detect, make_correlated

compact_models = pytest.mark.parametrize("name", ["mahalanobis", "pca", "histogram"])


def get_global_only_fraction(result):
    return np.mean(result.anomalies["verdict"] == "global-only")


@compact_models
@pytest.mark.parametrize(("width", "distance", "spread"), [(2, 8, 0.3), (8, 6, 1.0), (16, 10, 0.5)])
def test_a_foreign_cluster_at_a_small_site_is_global_only(name, width, distance, spread):
    rng = np.random.default_rng(width)
    sites = {f"s{i}": rng.normal(size=(10_000, width)) for i in range(4)}
    foreign = distance + spread * rng.normal(size=(120, width))
    sites["small"] = np.vstack([foreign, rng.normal(size=(80, width))])
    found = distad.detect(sites, name, contamination=0.005).anomalies
    is_planted = (found["site"] == "small") & (found["row"] < 120)
    assert np.sum(found["verdict"][is_planted] == "global-only") >= 108


@compact_models
@pytest.mark.parametrize(
    ("sites", "size", "threshold"),
    [(4, 10_000, {"contamination": 0.005}), (1000, 200, {"top": 100})],
)
def test_sites_of_one_distribution_have_few_global_only_rows(name, sites, size, threshold):
    data = {f"s{i}": make_correlated(size, 6, seed=i) for i in range(sites)}
    assert get_global_only_fraction(distad.detect(data, name, **threshold)) <= 0.05


@compact_models
@pytest.mark.parametrize("threshold", [{"top": 100}, {"contamination": 0.005}])
def test_scattered_far_rows_at_one_site_are_not_global_only(name, threshold):
    rng = np.random.default_rng(0)
    sites = {f"s{i}": rng.normal(size=(2000, 8)) for i in range(20)}
    directions = rng.normal(size=(100, 8))
    sites["s0"][:100] = 50 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    assert get_global_only_fraction(distad.detect(sites, name, **threshold)) <= 0.05


@pytest.mark.parametrize("name", ["zscore", "knn", "dbscan"])
@pytest.mark.parametrize("partition_bytes", [None, 4000])
def test_verdicts_follow_the_rule_applied_by_hand(name, partition_bytes):
    sites = {
        "a": make_correlated(2000, 2),
        "b": 3 * make_correlated(300, 2, 1),
        "tiny": np.full((3, 2), 30.0),
    }
    result = detect(sites, name, top=40, partition_bytes=partition_bytes)
    rate = 40 / 2303
    for site, found in result.anomalies.groupby("site"):
        if site == "tiny":
            assert set(found["verdict"]) == {"unknown"}
            continue
        alone = detect(sites[site], name).scores()
        ranks = alone["score"].rank(ascending=False, method="max")
        at_rate = alone["score"].rank(ascending=False, method="min") <= np.ceil(rate * len(alone))
        cases = [alone["flagged"] | at_rate, ranks > max(5, 5 * rate * len(alone))]
        expected = np.select(cases, ["both", "global-only"], "borderline")
        assert found["verdict"].tolist() == expected[found["row"]].tolist()
    assert result.summary["too_small_sites"] == ["tiny"]
    counts = result.anomalies["verdict"].value_counts().to_dict()
    assert {key: n for key, n in result.summary["verdicts"].items() if n} == counts


def test_local_only_rows_are_those_that_only_the_local_strategy_flags():
    sites = {"narrow": 0.1 * make_correlated(500, 2), "wide": make_correlated(500, 2, 1)}
    result, local = (distad.detect(sites, top=10, strategy=s) for s in ("model-exchange", "local"))

    def rows(table):
        return set(zip(table["site"], table["row"], strict=True))

    assert rows(result.local_only) == rows(local.anomalies) - rows(result.anomalies) != set()


def test_no_local_skips_the_verdicts():
    result = distad.detect(
        {"a": make_correlated(99, 2), "b": make_correlated(99, 2, 1)}, top=3, local=False
    )
    assert set(result.anomalies["verdict"]) == {"unknown"}
    assert result.local_only.empty
