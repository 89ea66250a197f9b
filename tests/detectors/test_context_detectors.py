"""`conditional` and `neighbourhood`, against naive versions."""

import numpy as np
import pandas as pd
import pytest
from scipy import spatial, stats

import distad
from tests.detectors.test_context import as_sites, make_year
from tests.helpers import assert_same_answer, assert_same_scores, list_flagged

ACROSS = {"strategy": "distributed-knn"}


def make_trend(seed, n=4000):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "y": 2 * x + rng.normal(0, 0.3, n)})


def test_conditional_scores_follow_from_the_mixtures_and_their_mapping():
    frame = make_year()[["day", "heat"]]
    model = distad.Conditional(context="day").fit(frame)
    x, y = ((frame - frame.mean()) / frame.std(ddof=0)).to_numpy().T
    u, v, mapping = model.mapped_.contexts, model.mapped_.behaviours, model.mapped_.mapping
    contexts = model.mapped_.weights * stats.norm.pdf(
        x[:, None], u.means.T, 1 / np.abs(u.axes[:, 0].T)
    )
    behaviours = stats.norm.pdf(y[:, None], v.means.T, 1 / np.abs(v.axes[:, 0].T))
    density = np.sum(contexts / contexts.sum(axis=1, keepdims=True) @ mapping * behaviours, axis=1)
    scores = model.anomaly_score(frame)
    gaps = np.abs(scores + np.log(density / frame["heat"].std(ddof=0)))
    assert np.median(gaps) < 1e-4 and np.quantile(gaps, 0.99) < 0.05
    # The true density is Gaussian with a deviation of 1.5; the marginal one is far wider.
    assert scores[1:].mean() < stats.norm(0, 1.5).entropy() + 0.35


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "rare",
    [[(9, 18)], [(4.2, 8.4)], [(9, 0.5)], [(7, 14), (8, 16.2), (-7, -14)], [(8, -30)] * 25],
    ids=str,
)
def test_a_rare_but_consistent_context_is_no_anomaly(rare, seed):
    rare = np.array(rare) + np.random.default_rng(seed).normal(0, 0.1, (len(rare), 2))
    odd = [(1.2, -2.4), (-1.2, 2.4), (0, 4)] * 4
    frame = pd.concat([pd.DataFrame([*odd, *rare], columns=["x", "y"]), make_trend(seed)])
    found = set(list_flagged(distad.detect(frame, "conditional", context="x")))
    assert found >= set(range(len(odd)))
    assert not found & set(range(len(odd), len(odd) + len(rare)))
    assert len(found) <= len(odd) + 20


def test_conditional_does_not_depend_on_the_split_or_the_units():
    frame = make_year().assign(wind=lambda f: np.cos(np.arange(len(f))) + f["heat"] / 9)
    frame.loc[5, "day"], frame.loc[6, "heat"], frame.loc[7, "wind"] = np.nan, np.nan, np.inf
    options = {"context": "day,season", "columns": "heat,wind"}
    result = distad.detect(as_sites(frame, 1, 700, 700), "conditional", **options)
    assert_same_answer(result, distad.detect(frame, "conditional", **options))
    assert result.anomalies["row"].tolist()[:2] == [6, 0] and not {5, 6} & set(list_flagged(result))
    moved = frame.assign(day=frame["day"] * 1e-5, heat=frame["heat"] + 1.7e9)
    assert list_flagged(distad.detect(moved, "conditional", **options)) == list_flagged(result)


def make_stations(n=400, readings=1):
    """The first station, in the cold west, is as warm as the east."""
    rng = np.random.default_rng(0)
    places = pd.DataFrame(rng.uniform(0, 100, (n, 2)), columns=["x", "y"])
    places.loc[0] = 20, 50
    frame = pd.concat([places.assign(station=np.arange(n))] * readings, ignore_index=True)
    heat = np.where(frame["station"] == 0, 24, 0.3 * frame["x"])
    return frame.assign(heat=heat + rng.normal(size=len(frame)))


def score_hampel(residuals, spreads=0):
    centre, scale = np.median(residuals), 1.4826 * stats.median_abs_deviation(residuals)
    return np.abs(residuals / np.maximum(spreads / scale, 1) - centre) / scale


@pytest.mark.parametrize("readings", [1, 12])
def test_a_station_unlike_its_neighbours_is_found(readings, client):
    frame = make_stations(readings=readings)
    places = frame.groupby("station").mean()
    nearest = spatial.KDTree(places[["x", "y"]]).query(places[["x", "y"]], 9)[1][:, 1:]
    expected = np.median(places["heat"].to_numpy()[nearest], axis=1)[frame["station"]]
    spreads = stats.iqr(places["heat"].to_numpy()[nearest], axis=1)[frame["station"]] / 2
    sites = as_sites(frame, 0, 150, len(frame) // 2)
    options = {"context": "x,y", "columns": "heat", **ACROSS}
    for placement in ({"partition_bytes": 8000}, {"client": client}):
        result = distad.detect(sites, "neighbourhood", **options, **placement)
        assert_same_scores(
            result.scores()["score"], score_hampel(frame["heat"] - expected, spreads)
        )
    assert set(list_flagged(result)) >= set(frame.index[frame["station"] == 0])
    assert result.summary["flagged"] <= readings + len(frame) // 200
    assert result.anomalies["reason"][0] == "heat high for its x and y"
    assert not list_flagged(distad.detect(frame, "hampel", columns="heat"))


def test_only_places_near_a_border_cross():
    frame = make_stations(20_000).drop(columns="station")
    sites = {"west": frame[frame["x"] < 50], "east": frame[frame["x"] >= 50]}
    with pytest.raises(distad.InputError, match="name a `strategy`"):
        distad.detect(sites, "neighbourhood", context="x,y")
    result = distad.detect(sites, "neighbourhood", context="x,y", **ACROSS)
    assert 0 < result.summary["traffic"]["rows"] < len(frame) / 5
    assert_same_answer(
        result, distad.detect(sites, "neighbourhood", context="x,y", strategy="centralised")
    )


def test_a_station_whose_neighbours_are_at_another_site_is_global_only():
    frame = make_stations().drop(columns="station")
    is_east = (frame["x"] > 75) | (frame.index == 0)
    sites = {"east": frame[is_east], "west": frame[~is_east]}
    result = distad.detect(sites, "neighbourhood", context="x,y", top=1, **ACROSS)
    assert result.anomalies[["site", "row", "verdict"]].to_numpy().tolist() == [
        ["east", 0, "global-only"]
    ]


def test_ties_on_a_grid_and_gaps_do_not_depend_on_the_split():
    x, y = np.indices((20, 20)).reshape(2, -1).astype(float)
    frame = pd.DataFrame({"x": x, "y": y, "v": np.random.default_rng(0).normal(size=400)})
    frame.loc[3, "x"], frame.loc[4, "v"], frame.loc[5, "v"] = np.nan, np.nan, np.inf
    options = {"context": "x,y", "n_neighbors": 6, **ACROSS}
    result = distad.detect(as_sites(frame, 33, 210), "neighbourhood", **options)
    assert_same_answer(result, distad.detect(frame, "neighbourhood", **options))
    assert list_flagged(result) == [5] and result.summary["rows_without_neighbours"] == 1


def test_latitude_and_longitude_wrap_around_the_globe():
    east = np.linspace(-179.9, 179.9, 200)
    heat = np.where(east > 0, 20.0, 0.0) + np.random.default_rng(0).normal(size=200)
    heat[-1] = 0  # Like its neighbours across the date line, and unlike those before it.
    scores = [
        distad.detect(
            pd.DataFrame({a: east, b: 60.0, "heat": heat}), "neighbourhood", context=[a, b]
        )
        .scores()["score"]
        .iloc[-1]
        for a, b in (("lon", "lat"), ("x", "y"))
    ]
    assert scores[0] < 0.6 * scores[1]


def test_with_a_time_places_are_compared_at_the_same_moment():
    frame = make_stations(60, 10).assign(t=np.repeat(np.arange(10), 60))
    frame["heat"] += 40 * np.sin(frame["t"])
    options = {"context": "x,y", "columns": "heat", "top": 10, **ACROSS}
    result = distad.detect(as_sites(frame, 250), "neighbourhood", time="t", **options)
    assert list_flagged(result) == list(range(0, 600, 60))


def test_neighbours_in_a_weighted_graph(tmp_path, client):
    rng, names = np.random.default_rng(0), np.array([f"n{i}" for i in range(300)])
    ends = np.repeat(np.arange(300), 3)
    others, weights = (ends + np.tile([1, 2, 5], 300)) % 300, rng.integers(1, 4, 900)
    pd.DataFrame({"Weight": weights, "from": names[ends], "to": names[others]}).to_csv(
        tmp_path / "edges.csv", index=False
    )
    load = 10 * np.sin(np.arange(300) * np.pi / 150) + rng.normal(size=300)
    load[75] = -8
    around = [
        np.repeat(
            [*others[ends == i], *ends[others == i]], [*weights[ends == i], *weights[others == i]]
        )
        for i in range(300)
    ]
    expected = score_hampel(load - [np.median(load[nodes]) for nodes in around])
    sites = as_sites(pd.DataFrame({"node": names, "load": load}), 100, 160)
    for graph in (
        tmp_path / "edges.csv",
        list(zip(names[ends], names[others], weights, strict=True)),
    ):
        result = distad.detect(
            sites, "neighbourhood", key="node", graph=graph, client=client, **ACROSS
        )
        assert_same_scores(result.scores()["score"], expected)
        assert result.scores()["score"].argmax() == 75 and result.summary["traffic"]["rows"] >= 300
    with pytest.raises(distad.InputError, match="no edge of the graph"):
        distad.detect(sites, "neighbourhood", context="node", graph=[("p", "q")], **ACROSS)


@pytest.mark.parametrize(("count", "size"), [(20, 10), (31, 12), (64, 60)])
def test_conditional_takes_many_small_categories(count, size):
    codes = np.repeat(np.arange(count), size)
    y = 10 * (codes % 4) + np.random.default_rng(0).normal(size=len(codes))
    y[0] = 30
    result = distad.detect(
        pd.DataFrame({"c": [f"c{i}" for i in codes], "y": y}), "conditional", context="c"
    )
    assert result.anomalies["row"][0] == 0 and result.summary["flagged"] <= 1 + len(y) // 100


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("days", [[10], [10, 20], [5, 12, 20, 340, 355]], ids=str)
def test_several_warm_days_in_one_winter_are_all_found(days, seed):
    heat = 10 - 12 * np.cos(np.arange(365) / 58.1) + np.random.default_rng(seed).normal(0, 1.5, 365)
    heat[days] = 22
    found = list_flagged(
        distad.detect(pd.DataFrame({"day": range(365), "heat": heat}), "conditional", context="day")
    )
    assert set(days) <= set(found) and len(found) <= len(days) + 2


def test_the_edge_of_a_steep_smooth_field_is_no_anomaly():
    x, y = np.indices((20, 20)).reshape(2, -1)
    heat = 2 * x + 0.5 * y + np.random.default_rng(0).normal(0, 0.1, 400)
    heat[210] += 12
    assert list_flagged(
        distad.detect(pd.DataFrame({"x": x, "y": y, "v": heat}), "neighbourhood", context="x,y")
    ) == [210]


def test_a_dozen_stations_are_compared_day_by_day():
    frame = make_stations(12, 60).assign(t=np.repeat(np.arange(60), 12))
    frame["heat"] = 10 - 12 * np.cos(frame["t"] / 10) + np.random.default_rng(1).normal(0, 0.5, 720)
    frame.loc[3, "heat"] = 20
    assert list_flagged(
        distad.detect(frame, "neighbourhood", context="x,y", time="t", columns="heat")
    ) == [3]
