"""`--context`: each segment against a lone detector on that segment's rows, and against pandas."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import distad
from distad.detectors.calibrated import CalibratedDetector
from tests.helpers import (
    POINT_DETECTORS,
    adapt_rows_to_detector,
    assert_same_answer,
    assert_same_scores,
    detect,
    list_flagged,
    make_correlated,
    start_pinned_cluster,
)

FEATURES = ["a", "b", "c"]


def make_segments(n=900, count=3, name="zscore", far=9):
    rng = np.random.default_rng(1)
    group = rng.integers(count, size=n)
    rows = make_correlated(n, 3) * (1 + group % 3)[:, None] + 9 * group[:, None]
    rows[:: n // 6] += far * np.array([1, -1, 0])
    frame = pd.DataFrame(rows + adapt_rows_to_detector(name, np.zeros(1)), columns=FEATURES)
    return frame.assign(group=[f"g{g}" for g in group])


def as_sites(frame, *cuts):
    edges = [0, *cuts, len(frame)]
    return {f"s{i}": frame.iloc[a:b] for i, (a, b) in enumerate(pairwise(edges))}


def make_year(n=4000):
    """Row 0 is a summer's day in winter."""
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2023-01-10") + pd.to_timedelta(np.arange(n) * 6, "h")
    day = times.day_of_year.to_numpy()
    heat = 10 - 14 * np.cos((day - 15) * 2 * np.pi / 365) + rng.normal(0, 1.5, n)
    heat[0] = 23
    season = np.array(["winter", "spring", "summer", "autumn"])[times.month % 12 // 3]
    return pd.DataFrame({"t": times, "day": day, "season": season, "heat": heat})


@pytest.mark.parametrize("name", POINT_DETECTORS)
def test_each_segment_is_judged_as_if_it_were_all_of_the_data(name):
    # The bins of histograms differ a little where some rows are far from the bulk.
    frame = make_segments(75 if name == "dixon" else 900, name=name, far=9 * (name != "histogram"))
    frame = frame.groupby("group").head(POINT_DETECTORS[name].traits.most_rows or len(frame))
    result = detect(as_sites(frame, 20, 55), name, context="group")
    if result.summary["exact"]:
        assert_same_answer(
            result, detect(as_sites(frame, 20, 55), name, context="group", strategy="centralised")
        )
    assert (result.summary["segments"], result.summary["features"]) == (3, FEATURES)
    scores = result.scores()
    for places in frame.groupby("group").indices.values():
        alone = distad.detect(frame[FEATURES].iloc[places], name)
        margins = scores["score"].iloc[places] - result.summary["threshold"]["limit"]
        expected = alone.scores()["score"] - alone.summary["threshold"]["limit"]
        if issubclass(POINT_DETECTORS[name], CalibratedDetector):
            # The scores of all segments together may raise the limit.
            rise = result.summary["threshold"]["limit"] - result.detector.pooled_limit_
            assert rise >= 0
            margins += rise
        if name == "histogram":  # A segment's limit is the Gaussian one.
            assert np.ptp(margins.to_numpy() - expected) < 1e-8
        elif result.summary["exact"]:
            is_fixed = name in ("zscore", "hampel", "iqr", "mahalanobis", "pca")
            slope = 1 if is_fixed else margins.std() / expected.std()
            np.testing.assert_allclose(margins, slope * expected, rtol=1e-6, atol=1e-6)


def test_z_scores_are_those_of_pandas_in_many_segments():
    frame = make_segments(20_000, 200)
    groups = frame.groupby("group")[FEATURES]
    z = (frame[FEATURES] - groups.transform("mean")) / groups.transform("std", ddof=0)
    result = distad.detect(
        as_sites(frame, 1, 1, 7000), "zscore", context="group", partition_bytes=50_000
    )
    assert_same_scores(result.scores()["score"], z.abs().max(axis=1))


@pytest.mark.parametrize("name", ["mahalanobis", "hampel"])
def test_segments_share_their_rounds(name):
    few, many = (
        distad.detect(
            as_sites(make_segments(4000, count), 2000), name, context="group", local=False
        )
        for count in (2, 40)
    )
    assert many.summary["traffic"]["rounds"] <= few.summary["traffic"]["rounds"] + 4
    assert many.summary["traffic"]["rows"] == 0


@pytest.mark.parametrize("name", ["auto", "zscore", "histogram", "conditional"])
@pytest.mark.parametrize(
    "options", [{"context": "season"}, {"context": "day:12"}, {"context": "month", "time": "t"}]
)
def test_a_summer_temperature_in_winter_is_found(name, options):
    sites = as_sites(make_year(), 1500)
    assert 0 not in list_flagged(distad.detect(sites, "auto", columns="heat"))
    result = distad.detect(sites, name, columns="heat", **options)
    first = result.anomalies.iloc[0]
    assert (first["site"], first["row"]) == ("s0", 0)
    assert first["reason"] == f"heat high for its {options['context'].split(':')[0]}"
    assert result.summary["flagged"] <= 20


def test_a_row_that_only_other_sites_have_the_context_for_is_global_only():
    frame = make_year()
    is_home = (frame["season"] == "summer") | (frame.index == 0)
    sites = {"south": frame[is_home], "north": frame[~is_home]}
    result = distad.detect(sites, "zscore", context="season", columns="heat", top=1)
    assert result.anomalies[["site", "row", "verdict"]].to_numpy().tolist() == [
        ["south", 0, "global-only"]
    ]


@pytest.mark.parametrize("name", ["mahalanobis", "hampel", "knn"])
def test_small_and_new_segments_fall_back_to_the_pooled_model(name):
    frame = make_segments()
    frame.loc[[3, 4, 5], "group"] = "rare"
    frame.loc[4, "a"] = 500
    model = distad.make_detector(name, context="group").fit(frame)
    pooled = distad.make_detector(name).fit(frame[FEATURES])
    new = frame.iloc[3:7].assign(group=["rare", "rare", "rare", "unseen"])
    assert_same_scores(model.anomaly_score(new), pooled.anomaly_score(new[FEATURES]))
    result = detect(frame, name, context="group", top=1)
    assert result.anomalies[["row", "reason"]].to_numpy().tolist() == [[4, "a high"]]
    assert result.summary["small_segments"] == 1


@pytest.mark.parametrize("name", ["zscore", "mahalanobis", "pca", "histogram", "iqr"])
@pytest.mark.parametrize("n_empty", [5, 200])
def test_empty_infinite_huge_and_constant_cells(name, n_empty):
    frame = make_segments()
    frame["b"] += 1.7e9
    frame.loc[frame["group"] == frame["group"][8], "c"] = 0.1
    frame.loc[100 : 99 + n_empty, "a"] = np.nan
    frame.loc[400:440, "group"] = None
    frame.loc[7, "a"], frame.loc[8, "b"] = np.inf, 1e13
    result = distad.detect(as_sites(frame, 300), name, context="group")
    assert_same_answer(result, distad.detect(frame, name, context="group"))
    assert result.anomalies["row"].tolist()[:2] == [7, 8]
    assert np.isfinite(result.scores()["score"]).all()
    assert [result.summary[k] for k in ("incomplete_rows", "infinite_rows", "segments")] == [
        n_empty,
        1,
        4,
    ]


def test_one_wild_value_does_not_squeeze_a_segments_histogram():
    frame = make_segments(3000)[["a", "group"]].assign(a=np.random.default_rng(0).normal(size=3000))
    frame.loc[:2, "group"], frame.loc[:2, "a"] = "g0", [1e9, 1e4, 5.5]
    scores = distad.detect(frame, "histogram", context="group").scores()["score"]
    assert scores[0] > scores[1] > scores[2] > scores[3:][frame["group"] == "g0"].max() - 0.5
    assert scores[2] > scores[frame["group"] == "g0"].median() + 4


def test_each_site_as_a_context_is_each_site_alone():
    frame = make_segments().sort_values("group", ignore_index=True)
    sites = {name: part[FEATURES] for name, part in frame.groupby("group")}
    alone = distad.detect(sites, "mahalanobis", strategy="local").scores()["score"]
    for data, options in ((sites, {}), (frame, {"site_column": "group"})):
        result = distad.detect(data, "mahalanobis", context="site", **options)
        assert_same_scores(result.scores()["score"], alone)
        assert set(result.anomalies["verdict"]) == {"both"}


@pytest.mark.parametrize("part", ["hour", "weekday", "month"])
def test_calendar_contexts_follow_the_local_clock(part, tmp_path):
    times = pd.date_range("2024-02-01", periods=3000, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"t": times, "y": np.random.default_rng(0).normal(size=3000)})
    frame.to_csv(tmp_path / "clock.csv", index=False)
    expected = distad.detect(
        frame.assign(k=getattr(times, part.replace("weekday", "day_of_week"))),
        "zscore",
        context="k",
    )
    for data in (frame, tmp_path / "clock.csv"):
        found = distad.detect(data, "zscore", context=f"t:{part}").scores()
        assert_same_scores(found["score"], expected.scores()["score"])


def test_numbers_are_categories_where_they_repeat_and_otherwise_binned():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"shop": rng.integers(50, size=5000) * 1001, "pay": rng.integers(10**6, size=5000)}
    )
    frame = frame.assign(size=rng.random(5000), y=rng.normal(size=5000))
    counts = {"shop": 50, "pay": 20, "size": 20, "shop:5": 5, "pay,size": 121}
    for context, count in counts.items():
        result = distad.detect(as_sites(frame, 999), "zscore", context=context, columns="y")
        assert result.summary["segments"] == count
        assert_same_answer(result, distad.detect(frame, "zscore", context=context, columns="y"))


@pytest.mark.parametrize("name", ["pca", "knn"])
def test_data_exchange_and_local_strategies(name):
    sites = as_sites(make_segments(), 400)
    expected = detect(sites, name, context="group", top=6)
    assert_same_answer(
        detect(sites, name, context="group", top=6, strategy="data-exchange"), expected
    )
    local = detect(sites, name, context="group", strategy="local").scores()["score"]
    assert_same_scores(local[:400], detect(sites["s0"], name, context="group").scores()["score"])


@pytest.mark.parametrize("name", ["mahalanobis", "histogram", "iqr", "knn", "conditional"])
def test_on_dask_workers(name, client, tmp_path):
    sites = as_sites(make_segments(), 400)
    options = {"context": "group", "strategy": distad.make_detector(name).traits.strategy}
    result = distad.detect(sites, name, client=client, out=tmp_path / "out", **options)
    assert_same_answer(result, distad.detect(sites, name, **options))
    assert "for its group" in (tmp_path / "out" / "report.html").read_text()


def test_a_pinned_site_keeps_its_few_rows_of_a_segment_to_itself(tmp_path):
    frame = make_segments()
    lone = pd.concat([frame[frame["group"] == "g0"], frame[frame["group"] == "g1"].head(1)])
    paths = {"a": tmp_path / "a.parquet", "b": tmp_path / "b.parquet"}
    frame.to_parquet(paths["a"]), lone.to_parquet(paths["b"])
    with start_pinned_cluster("ab") as client:
        with pytest.raises(distad.InputError, match="5 rows of a `context` segment at b"):
            distad.detect(paths, "zscore", context="group", client=client)
        allowed = distad.detect(paths, "zscore", context="group", client=client, allow_rows=True)
        assert_same_answer(allowed, distad.detect(paths, "zscore", context="group"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": "nothing"}, "no column 'nothing'"),
        ({"context": "hour"}, "needs `time`"),
        ({"context": "heat:hour"}, "holds plain numbers"),
        ({"context": "season:4"}, "only numbers can be put in bins"),
        ({"context": "day:often"}, "after the colon"),
        ({"context": "season", "time": "absent"}, "no column 'absent'"),
        ({"context": "season", "key": "day"}, "need `time`"),
        ({"context": "hour", "time": "t", "detector": "stl"}, "takes no `context`"),
        ({"detector": "conditional"}, "needs `context`"),
        ({"detector": "neighbourhood", "context": "season"}, "needs coordinates"),
    ],
)
def test_bad_contexts_are_named(options, message):
    with pytest.raises(distad.InputError, match=message):
        distad.detect(make_year(400), **options)


@pytest.mark.parametrize("name", ["zscore", "pca", "histogram", "auto", "conditional"])
def test_a_model_with_a_context_is_saved_and_scores_as_before(name, tmp_path):
    frame, path = make_year(1000), tmp_path / "model"
    options = {"columns": "heat", "context": "month", "time": "t"}
    fitted = distad.fit(frame, name, model=path, **options)
    assert_same_answer(distad.score(path, frame), distad.detect(frame, name, **options))
    np.testing.assert_array_equal(distad.load(path).predict(frame), fitted.predict(frame))
    with pytest.raises(distad.InputError, match="cannot be merged"):
        distad.merge([path])


def test_compare_takes_a_context():
    table = distad.compare(as_sites(make_segments(), 400), "zscore,iqr", context="group")
    assert (table["max_score_difference"][table["strategy"] != "local"] < 1e-8).all()
    alone = distad.detect(make_segments(), "zscore", context="group")
    assert table["flagged"][0] == alone.summary["flagged"]


@pytest.mark.parametrize(
    "values",
    [
        pd.to_datetime(["2024-01-01", "2024-01-10"]),
        pd.to_datetime(["2024-01-01 00:00:00.0", "2024-01-01 10:00:10.5"]),
        pd.to_datetime(["2024-01-01 00:00", "2024-07-01 10:30"]).tz_localize("Europe/Berlin"),
        pd.to_datetime(["2024-01-01 00:00", "2024-07-01 10:30"], utc=True),
        pd.Index([True, False]),
        pd.Index([2**60, 2**60 + 1]),
    ],
    ids=["dates", "fractions", "zone", "utc", "flags", "huge"],
)
def test_a_category_is_the_same_in_every_kind_of_file(values, tmp_path):
    frame = pd.DataFrame({"c": values.repeat(30), "y": np.random.default_rng(0).normal(size=60)})
    frame.to_csv(tmp_path / "a.csv", index=False), frame.to_parquet(tmp_path / "b.parquet")
    sites = {"a": tmp_path / "a.csv", "b": tmp_path / "b.parquet", "c": frame.set_index("c")}
    assert distad.detect(sites, "zscore", context="c:each").summary["segments"] == 2


def test_intervals_are_categories_and_other_oddities_are_named():
    frame = make_year(400).assign(big=2**60, code=["101", "102", "103", "A7"] * 100)
    cut = frame.assign(c=pd.cut(frame["day"], 2))
    assert distad.detect(cut, "zscore", context="c", columns="heat").summary["segments"] == 2
    for name in ("big", "code"):
        with pytest.raises(distad.InputError, match=f"context='{name}:each'"):
            distad.detect(frame, "zscore", context=name, columns="heat")
