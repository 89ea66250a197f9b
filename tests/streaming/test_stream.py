"""`distad.Stream`, against batch fits and naive versions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distad
from distad.config.stream import POLICIES
from distad.detectors.series.series import Series
from distad.serialization.codec import EncodedMessage
from tests.helpers import assert_same_scores, make_correlated
from tests.references import half_space_trees

POINT_DETECTORS = ["zscore", "mahalanobis", "pca", "chi-square", "histogram", "half-space-trees"]
SERIES_DETECTORS = ["ewma", "spot", "surprise"]
SHORT_PERIODS = {"every": 100, "warm_up": 50}


def update_in_batches(stream, rows, boundaries):
    """The scores, and all the alerts. `rows` may be a dict by site."""
    scores, alerts, edges = [], [], [0, *sorted(boundaries), None]
    for span in map(slice, edges, edges[1:], strict=False):
        if isinstance(rows, dict):
            scores += [pd.DataFrame(stream.update({s: x[span] for s, x in rows.items()}))]
        else:
            scores += [pd.DataFrame(stream.update(rows[span]))]
        alerts += stream.alerts.to_dict("records")
    return pd.concat(scores).to_numpy(float), alerts


def find_flagged_rows(name, rows, **options):
    stream = distad.Stream(name, **options)
    stream.update(rows)
    return stream.alerts["row"].to_numpy()


def make_anomalous_rows(n, seed=0):
    rows = 50 + make_correlated(n, 2, seed)
    rows[20::70] += 15
    rows[n // 2 :] += 30
    rows[90, 0], rows[130, 1] = np.nan, np.inf
    return rows


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", POINT_DETECTORS + SERIES_DETECTORS)
@settings(max_examples=2)
@given(boundaries=st.lists(st.integers(0, 700), max_size=6), single_row_start=st.integers(0, 690))
def test_results_do_not_depend_on_the_batches(name, policy, boundaries, single_row_start):
    for rows in (
        make_anomalous_rows(700),
        {"a": make_anomalous_rows(700), "b": make_anomalous_rows(700, 1)},
    ):
        whole, parts = (
            update_in_batches(distad.Stream(name, policy=policy, **SHORT_PERIODS), rows, edges)
            for edges in ([], [*boundaries, *range(single_row_start, single_row_start + 3)])
        )
        np.testing.assert_array_equal(parts[0], whole[0])
        assert parts[1] == whole[1]
        assert 130 in [alert["row"] for alert in whole[1]]


@pytest.mark.parametrize("name", ["zscore", "mahalanobis", "pca"])
def test_without_decay_the_model_is_the_batch_fit_of_every_site(name):
    rows = np.random.default_rng(0).uniform(size=(2, 400, 3)) + np.array([1.7e9, 0, 0])
    stream = distad.Stream(name, memory=10**12, **SHORT_PERIODS)
    first_scores = stream.update({"a": rows[0], "b": rows[1]})
    assert np.isnan(first_scores["a"][:50]).all() and np.isfinite(first_scores["a"][50:]).all()
    test_rows = rows[0, :9] + 0.3
    expected = distad.make_detector(name).fit(np.vstack(rows)).anomaly_score(test_rows)
    assert_same_scores(stream.update({"new": test_rows})["new"], expected)
    assert set(stream.traffic["kind"]) == {"summary", "model"}


def test_each_policy_matches_a_naive_version():
    values = np.random.default_rng(0).uniform(size=1050)
    weights = np.exp(-100 / 500) ** np.repeat(np.arange(9, -1, -1), 100)

    def get_last_scores(policy):
        stream = distad.Stream("zscore", policy=policy, every=100, warm_up=100, memory=500)
        return stream.update(values)[1000:]

    def compute_z_scores(past, weights=None):
        mean = np.average(past, weights=weights)
        return abs(values[1000:] - mean) / np.average((past - mean) ** 2, weights=weights) ** 0.5

    np.testing.assert_allclose(
        get_last_scores("incremental"), compute_z_scores(values[:1000], weights), atol=1e-3
    )
    assert_same_scores(get_last_scores("periodic"), compute_z_scores(values[900:1000]))
    np.testing.assert_allclose(
        get_last_scores("reactive"), compute_z_scores(values[:200], weights[:200]), atol=1e-3
    )


def test_the_reactive_policy_follows_a_drift_that_raises_no_alarm():
    rows = np.random.default_rng(0).uniform(size=(6000, 2))
    rows[3000:, 0] = 0.5 + rows[3000:, 0] / 2
    stream = distad.Stream("zscore", policy="reactive")
    stream.update(rows)
    assert stream.alerts.empty
    assert stream.update([[0.2, 0.5]])[0] == pytest.approx(0.55 / (0.5 / 12**0.5), rel=0.1)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", POINT_DETECTORS + SERIES_DETECTORS)
@pytest.mark.parametrize(("scale", "shift"), [(1, 2), (1, 25), (2, 0)])
def test_false_alarms_return_to_normal_after_a_permanent_shift(name, policy, scale, shift):
    rows = np.random.default_rng(0).normal(size=(12_000, 3))
    rows[4300:] = scale * rows[4300:] + shift
    rows[11_500, 0] += 15 * scale
    actual = find_flagged_rows(name, 50 + rows, policy=policy)
    assert 11_500 in actual
    assert np.sum(actual < 4300) <= 0.01 * 4300
    assert np.sum(actual >= 8000) <= 0.01 * 4000


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", [*POINT_DETECTORS, "ewma", "spot"])
def test_flagged_rows_do_not_bias_the_model(name, policy):
    rows = 50 + np.random.default_rng(0).normal(size=(6000, 2))
    rows[[15, 2500], 0] = 1e9
    if name in POINT_DETECTORS:
        rows[7::20] += 40
        rows[3900:4300] += 40
    test_rows = [2900, 4900, 5900]
    rows[test_rows, 0] += 14
    if name == "ewma":  # It learns its first points unconditionally.
        rows[15, 0] = 50
    actual = find_flagged_rows(name, rows, policy=policy)
    assert set(test_rows) | set(np.flatnonzero(rows[250:, 0] > 80) + 250) <= set(actual)


@pytest.mark.parametrize(("name", "options"), [("zscore", {"alpha": 0.05}), ("mahalanobis", {})])
def test_excluding_flagged_rows_does_not_inflate_the_flag_rate(name, options):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20_000, 2)) if options else rng.lognormal(size=(20_000, 8))
    batch_flag_rate = np.mean(distad.make_detector(name, **options).fit_predict(rows) == -1)
    actual = find_flagged_rows(name, rows, **options)
    assert np.sum(actual >= 10_000) / 10_000 <= batch_flag_rate * (1.2 if options else 2.2)


@pytest.mark.parametrize("name", POINT_DETECTORS)
def test_empty_rows_are_not_learned(name):
    rows = 50 + make_correlated(6000, 2)
    rows[np.arange(6000) % 4 > 0] = rows[3000:4000] = np.nan
    assert len(find_flagged_rows(name, rows, warm_up=1000)) <= 15


def test_one_site_learns_from_the_others_and_gets_verdicts():
    rng = np.random.default_rng(0)
    sites = {f"s{i}": rng.normal(size=(1500, 2)) for i in range(30)}
    sites["wide"] = rng.normal(size=(1500, 2)) * [5, 1]
    sites["wide"][1200], sites["s0"][1200] = [6, 0], [0, 12]
    stream = distad.Stream("mahalanobis")
    stream.update(sites)
    verdicts = stream.alerts.set_index(["site", "row"])["verdict"]
    assert (verdicts["wide", 1200], verdicts["s0", 1200]) == ("global-only", "both")
    stream.update({"new": [[0.0, 0.0], [0.0, -9.0]]})
    assert stream.alerts[["row", "verdict", "reason"]].values.tolist() == [[1, "unknown", "x1 low"]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ewma", {"robust": True}),
        ("ewma", {"robust": False}),
        ("spot", {"robust": True}),
        ("spot", {"window": 0, "robust": False}),
    ],
)
def test_a_series_scores_as_in_a_table(name, options):
    values = np.random.default_rng(0).standard_t(3, 1500) + 60 * (np.arange(1500) >= 800)
    table = pd.DataFrame({"t": np.arange(3000) // 2, "k": ["p", "q"] * 1500})
    table["v"] = np.column_stack([values, values[::-1]]).ravel()
    expected = distad.detect(table, name, time="t", key="k", **options).scores()["score"]
    stream = distad.Stream(name, time="t", key="k", **options)
    scores, _ = update_in_batches(stream, table, [1, 59, 60, 61, 1610, 1641, 1642])
    np.testing.assert_array_equal(scores[:, 0], expected)


def test_a_periodic_series_model_learns_only_the_last_period():
    values = np.random.default_rng(0).normal(size=400)
    fit = distad.EWMA(robust=True).fit(Series(np.arange(200.0), values[200:]))
    scores = distad.Stream("ewma", policy="periodic", every=100).update(values)
    assert_same_scores(scores[300:], (abs(values[200:] - fit.expected) / fit.scale)[100:])


def score_naive_half_space_trees(model, train, rows):
    """Bisect explicit boxes, and count their rows. Only the random cuts come from `model`."""
    train, rows = ((x - train.mean(0)) / train.std(0) for x in (train, rows))
    scores = np.log1p(np.sum(np.maximum(abs(rows) - 3, 0) ** 2, axis=1))
    train, rows = (np.clip(x, -5.999999, 5.999999) for x in (train, rows))
    for columns, gains, shifts in zip(*model.cuts_, strict=True):
        for index, row in enumerate(rows):
            boxes, inside, depth = {}, train, 0
            while depth < len(columns) and len(inside) >= min(20, len(train) / 10):
                column, gain, shift = columns[depth], gains[depth], shifts[depth]
                low, high = boxes.get(column, (-shift / gain, (2 - shift) / gain))
                middle = (low + high) / 2
                inside = inside[(inside[:, column] < middle) == (row[column] < middle)]
                boxes[column] = (low, middle) if row[column] < middle else (middle, high)
                depth += 1
            density = (len(inside) + 0.5) / (len(train) + 0.5) / 2 ** (len(columns) - depth)
            scores[index] -= np.log(density) / model.n_estimators
    return scores


@pytest.mark.parametrize("width", [1, 4])
def test_half_space_trees_match_a_naive_version(width):
    train, rows = make_correlated(400, width), 2 * make_correlated(30, width, 1)
    model = distad.HalfSpaceTrees(n_estimators=18).fit({"a": train[:70], "b": train[70:]})
    assert_same_scores(model.anomaly_score(rows), score_naive_half_space_trees(model, train, rows))


@pytest.mark.parametrize("width", [1, 4, 45])
def test_sharing_a_column_along_each_level_scores_as_the_paper_does(width):
    rows = make_correlated(300, width)
    actual = distad.HalfSpaceTrees(n_estimators=500).fit(rows).anomaly_score(rows)
    expected = half_space_trees(rows)
    assert np.corrcoef(actual, expected)[0, 1] > 0.9
    assert actual.mean() == pytest.approx(expected.mean(), rel=0.05)


def test_streamed_masses_add_up_over_periods_and_sites():
    rows = np.random.default_rng(0).uniform(size=(2, 1000, 3))
    stream = distad.Stream("half-space-trees", memory=10**12)
    stream.update({"a": rows[0], "b": rows[1]})
    model = distad.HalfSpaceTrees().fit(np.vstack(rows[:, :250]))
    model.set_masses(model.compute_masses(np.vstack(rows)))
    assert_same_scores(stream.update({"a": rows[1, :9]})["a"], model.anomaly_score(rows[1, :9]))


def test_every_kind_of_batch_gives_the_same_scores():
    frame = pd.DataFrame(make_correlated(70, 2), columns=["p", "q"])
    expected = distad.Stream("zscore", **SHORT_PERIODS).update(frame.to_numpy())
    stream = distad.Stream("zscore", **SHORT_PERIODS)
    batches = [
        frame[:0],
        frame.iloc[0].to_dict(),
        frame[1:60],
        frame[60:65][["q", "p"]].rename(columns=str.upper).assign(note="x"),
        frame[65:68].to_numpy().tolist(),
        frame.iloc[68].to_dict(),
        frame.iloc[69, ::-1].to_dict(),
    ]
    np.testing.assert_array_equal(np.concatenate(list(map(stream.update, batches))), expected)


@pytest.mark.parametrize("name", ["half-space-trees", "mahalanobis", "pca"])
def test_every_type_of_single_row_gives_the_same_scores(name):
    rows = make_correlated(60, 3)
    rows[55, 1] = np.nan
    frame = pd.DataFrame(rows, columns=["p", "q", "r"])
    lists = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    records = [dict(zip("pqr", row, strict=True)) for row in lists]
    expected = distad.Stream(name, **SHORT_PERIODS).update(rows)
    for batches in (
        rows,
        lists,
        [row for _, row in frame.iterrows()],
        [row for _, row in pd.DataFrame(rows).iterrows()],
        [records[:7], records[7:]],
    ):
        scores = list(map(distad.Stream(name, **SHORT_PERIODS).update, batches))
        np.testing.assert_array_equal(np.concatenate(scores), expected)
    with pytest.raises(distad.InputError, match="one row or one column"):
        distad.Stream(name).update(np.arange(100.0))
    assert len(distad.Stream(name).update(np.arange(200.0))) == 200


def test_the_stream_width_decides_whether_a_flat_batch_is_a_row():
    stream = distad.Stream("zscore")
    stream.update(make_correlated(300, 3))
    assert stream.update([0.0, 0.0, 99.0]).shape == (1,)
    assert stream.alerts["reason"].tolist() == ["x2 high"]
    dated = pd.Series([1.0, 2.0], ["2024-01-01", "2024-01-02"], name="v")
    assert [len(distad.Stream().update(x)) for x in ([1.0, None], dated)] == [2, 2]


def test_the_rules_raise_one_alert_an_incident():
    times = pd.date_range("2024-03-01", periods=96, freq="h", tz="Asia/Tokyo", name="t")
    values = np.resize([0.0, 1.0], 96)
    values[[50, 51, 52, 55, 56, 62, 63, 66, 80]] = 9

    def find_alert_rows(**rules):
        stream = distad.Stream("zscore", time="t", warm_up=40, **rules)
        _, alerts = update_in_batches(stream, pd.Series(values, times, name="v"), [51, 56])
        assert all(alert["time"] == times[alert["row"]].isoformat() for alert in alerts)
        return [alert["row"] for alert in alerts]

    assert find_alert_rows() == [50, 51, 52, 55, 56, 62, 63, 66, 80]
    assert find_alert_rows(min_duration=2) == [51, 56, 63]
    assert find_alert_rows(min_duration="2h") == [52]
    assert find_alert_rows(cool_down="3h") == [50, 62, 80]
    assert find_alert_rows(budget=2) == [50, 55, 80]


def test_the_default_detector_depends_on_the_column_count():
    for rows, name in [
        (make_correlated(600, 1), "surprise"),
        (make_correlated(600, 2), "half-space-trees"),
    ]:
        np.testing.assert_array_equal(
            distad.Stream().update(rows), distad.Stream(name).update(rows)
        )


@pytest.mark.parametrize("name", ["mahalanobis", "half-space-trees", "spot"])
def test_the_state_stops_growing(name):
    stream, sizes = distad.Stream(name), []
    for n in (10_000, 50_000):
        stream.update({site: make_correlated(n, 2, n + i) for i, site in enumerate("ab")})
        parts = [
            stream._coordinator.get_state(),
            *(site_scorer.get_state() for site_scorer in stream._scorers.values()),
        ]
        sizes.append(EncodedMessage(parts).size.bytes + 100 * len(stream.traffic))
    assert sizes[1] <= 1.02 * sizes[0]


@pytest.mark.parametrize(
    ("detector", "options", "message"),
    [
        ("knn", {}, "knn cannot follow a stream; use zscore"),
        ("pca", {"rank": 2}, "with these parameters"),
        ("zscore", {"contamination": 0.1}, "use `alpha` or `limit`"),
        ("zscore", {"policy": "never"}, "`policy` must be one of"),
        ("zscore", {"every": 3}, "`every` must be"),
        ("zscore", {"every": 10_000_000}, "over the limit"),
        ("zscore", {"budget": 3}, "need `time`"),
        ("zscore", {"time": "t"}, "there is no column 't'"),
        (None, {"window": 3}, "name the `detector`"),
    ],
)
def test_bad_options_are_named(detector, options, message):
    with pytest.raises(distad.InputError, match=message):
        distad.Stream(detector, **options).update(np.zeros((5, 8)))


def test_an_invalid_batch_leaves_the_stream_unchanged():
    rows, stream = make_correlated(200, 2), distad.Stream("zscore", **SHORT_PERIODS)
    stream.update({"a": rows[:90]})
    for batch, message in [
        ({"a": rows, "b": rows[:, :1]}, "has 1 columns"),
        (rows, "dict by site"),
        ({1: rows, "1": rows}, "the same name"),
    ]:
        with pytest.raises(distad.InputError, match=message):
            stream.update(batch)
    expected = distad.Stream("zscore", **SHORT_PERIODS).update(rows)[90:]
    np.testing.assert_array_equal(stream.update({"a": rows[90:]})["a"], expected)
