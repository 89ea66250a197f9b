"""The default detector on tables like real ones."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

import distad
from distad.detectors.context.residual_stack import ResidualStack
from distad.errors import InputError
from tests import references
from tests.helpers import assert_same_answer, assert_same_scores, list_flagged, make_correlated

PLANTED = list(range(5))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_codes(rng, level_count, row_count):
    weights = 1 / np.arange(1, level_count + 1)
    return rng.choice(level_count, row_count, p=weights / weights.sum())


def create_orders(row_count, seed=0):
    """Each country has one currency, and each product its own price."""
    rng = np.random.default_rng(seed)
    countries, products = draw_codes(rng, 6, row_count), draw_codes(rng, 40, row_count)
    prices = np.random.default_rng(0).lognormal(3, 1.2, 40)
    ordered = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(10**7, size=row_count), "s")
    table = pd.DataFrame(
        {
            "country": np.array(["us", "de", "gb", "fr", "jp", "es"])[countries],
            "currency": np.array(["USD", "EUR", "GBP", "EUR", "JPY", "EUR"])[countries],
            "product": np.char.add("p", products.astype(str)),
            "amount": prices[products] * rng.lognormal(0, 0.1, row_count),
            "weight": rng.normal(10, 2, row_count),
            "items": rng.poisson(2, row_count),
            "is_gift": rng.random(row_count) < 0.1,
            "ordered": ordered,
            "shipped": ordered + pd.to_timedelta(rng.lognormal(11, 0.4, row_count).round(), "s"),
        }
    )
    table.loc[rng.random(row_count) < 0.1, "weight"] = np.nan
    return table


def list_top_rows(result, count):
    return sorted(result.anomalies["row"][:count])


@pytest.mark.parametrize("column_count", [1, 6])
@pytest.mark.parametrize("name", ["lognormal", "poisson", "t3", "zeros", "flags", "one-hot"])
def test_clean_tables_give_a_short_list(rng, name, column_count):
    shape = 20_000, column_count
    rows = {
        "lognormal": lambda: rng.lognormal(size=shape),
        "poisson": lambda: rng.poisson(0.5, shape),
        "t3": lambda: rng.standard_t(3, shape),
        "zeros": lambda: rng.lognormal(size=shape) * (rng.random(shape) < 0.15),
        "flags": lambda: rng.random(shape) < np.geomspace(0.02, 0.4, column_count),
        "one-hot": lambda: np.eye(5 * column_count)[draw_codes(rng, 5 * column_count, 20_000)],
    }[name]()
    assert np.mean(distad.Auto().fit_predict(rows * 1.0) == -1) <= 0.005


def test_one_odd_value_leads_among_one_hot_columns(rng):
    rows = np.column_stack([np.eye(30)[rng.integers(30, size=3000)], rng.normal(size=(3000, 3))])
    rows[7, -1] = 12
    result = distad.detect(rows)
    assert result.anomalies["row"][0] == 7 and len(result.anomalies) <= 15


def test_one_odd_value_leads_in_a_wide_table_in_linear_memory(rng):
    rows = rng.normal(size=(300, 3000))
    rows[7, 1234] = 12
    distad.detect(rows[:, :600])  # Compiling takes memory too.
    tracemalloc.start()
    result = distad.detect(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.anomalies[["row", "reason"]].iloc[0].tolist() == [7, "x1234 high"]
    assert peak < 16 * rows.nbytes


def test_a_missing_value_code_hides_no_anomaly(rng):
    rows = rng.normal(size=(20_000, 4))
    rows[100:300, 0], rows[:10, 0] = -999, 10
    result = distad.detect(rows)
    assert list_top_rows(result, 10) == list(range(10))
    assert result.scores()["flagged"][100:300].sum() <= 3
    assert result.summary["notes"] == ["x0: took -999 for a missing value"]


def test_a_change_in_a_constant_column_scores_like_a_gross_error(rng):
    model = distad.Auto().fit(np.column_stack([rng.normal(size=(5000, 3)), np.zeros(5000)]))
    scores = model.anomaly_score([[0, 0, 0, 1], [50, 0, 0, 0]])
    assert scores.min() > model.limit_ and scores.max() < 3 * scores.min()


@pytest.mark.parametrize(
    ("changes", "columns"),
    [
        ({"country": "de", "currency": "JPY"}, {"country", "currency"}),
        ({"country": list("vwxyz")}, {"country"}),
        ({"product": "p0", "amount": 70.0}, {"amount"}),
        ({"weight": 40.0}, {"weight"}),
        ({"shipped": pd.Timestamp("2023-12-31")}, {"shipped"}),
    ],
)
def test_each_kind_of_anomaly_leads_a_mixed_table(changes, columns):
    table = create_orders(8000)
    for name, value in changes.items():
        table.loc[PLANTED, name] = value
    result = distad.detect(table)
    assert set(PLANTED) <= set(list_top_rows(result, 10))
    reasons = result.anomalies.set_index("row")["reason"][PLANTED]
    assert set(reasons.str.split().str[0]) <= columns


@pytest.mark.parametrize("with_categories", [False, True])
def test_a_broken_correlation_is_flagged(rng, with_categories):
    rows = rng.normal(size=(8000, 1)) + 0.1 * rng.normal(size=(8000, 4))
    rows[PLANTED, 0] += 1.5
    table = pd.DataFrame(rows).add_prefix("x")
    if with_categories:
        table["zone"] = np.char.add("z", draw_codes(rng, 100, 8000).astype(str))
    assert set(PLANTED) <= set(list_flagged(distad.detect(table)))


def test_a_table_of_text_is_scored():
    table = create_orders(2000)[["country", "currency", "product"]]
    table.loc[3, ["country", "currency"]] = "us", "GBP"
    assert distad.detect(table).anomalies["row"][0] == 3


@pytest.mark.parametrize("table", [["a", "b", "c"], ["a"] * 30, [1.0], [np.nan, 2.0, np.inf]])
def test_a_degenerate_table_has_finite_scores(table):
    assert np.isfinite(distad.detect(pd.DataFrame({"v": table})).scores()["score"]).all()


@pytest.mark.parametrize(("size", "is_flagged"), [(300, True), (1500, False)])
def test_a_separate_group_is_reported_once_and_hides_nothing(rng, size, is_flagged):
    rows = rng.normal(size=(10_000, 6))
    rows[-size:, :2] += 10
    rows[PLANTED, 3] = 8
    result = distad.detect(rows)
    assert set(PLANTED) <= set(list_flagged(result))
    groups, notes = result.summary["groups"], result.summary["notes"]
    assert (len(groups), len(notes)) == (is_flagged, not is_flagged)
    assert "x0 high, x1 high" in (groups[0]["finding"] if is_flagged else notes[0])


@pytest.mark.parametrize("alpha", [0.001, 0.01, 0.05])
@pytest.mark.parametrize("novelty", [False, True])
def test_alpha_is_the_fraction_of_new_rows_flagged(rng, alpha, novelty):
    rows = rng.lognormal(size=(30_000, 3)) @ rng.random((3, 3))
    model = distad.Auto(alpha=alpha, novelty=novelty).fit(rows[:8000])
    assert alpha / 3 <= np.mean(model.predict(rows[8000:]) == -1) <= 2 * alpha


def test_the_ellipsoid_matches_its_definition():
    rows = make_correlated(3000, 5)
    rows[:150] += 6
    model = distad.Auto().fit(rows).model_
    points = model.preprocessor.encode(rows).points
    expected = references.weighted_mahalanobis(points)
    np.testing.assert_allclose(
        np.sqrt(model.shape.compute_distances(points)), np.sqrt(expected), rtol=0.03
    )


@settings(max_examples=6, derandomize=True, deadline=None)
@given(cuts=st.lists(st.integers(0, 900), min_size=1, max_size=4), seed=st.integers(0, 99))
def test_a_mixed_table_gives_the_same_answer_for_any_split(cuts, seed):
    table = create_orders(900, seed).sort_values("country", ignore_index=True)
    table.loc[::40, "items"] = -999
    edges = [0, *sorted(cuts), len(table)]
    sites = {f"s{i}": table[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)}
    assert_same_answer(distad.detect(sites, local=False), distad.detect(table))


@pytest.mark.parametrize("context", [None, "product"])
def test_a_mixed_table_gives_the_same_answer_on_workers(client, context):
    table = create_orders(20_000)
    result = distad.detect({"a": table[:7000], "b": table[7000:]}, client=client, context=context)
    assert_same_answer(result, distad.detect(table, context=context))
    assert result.summary["traffic"]["rows"] == 0


@pytest.mark.parametrize("options", [{}, {"context": "product"}, {"novelty": True}])
def test_a_file_gives_the_fitted_scores_on_new_rows(tmp_path, options):
    path, new = tmp_path / "orders.distad", create_orders(300, seed=1)
    new.loc[0, "country"], new.loc[1, "product"], new.loc[2, "weight"] = "xx", "new", np.inf
    fitted = distad.fit(create_orders(6000), model=path, **options)
    loaded = distad.load(path)
    assert_same_scores(loaded.anomaly_score(new[new.columns[::-1]]), fitted.anomaly_score(new))
    assert loaded.predict(new)[[0, 2]].tolist() == [-1, -1]


def test_many_segments_each_have_their_own_mean_and_spread(rng):
    segments = rng.integers(200, size=20_000)
    means, spreads = rng.normal(0, 10, 200)[segments], rng.uniform(0.5, 3, 200)[segments]
    residuals = rng.normal(size=(20_000, 2))
    residuals[PLANTED, 0] = 9
    table = pd.DataFrame(means[:, None] + spreads[:, None] * residuals, columns=["x", "y"])
    result = distad.detect(table.assign(segment=segments), context="segment")
    assert isinstance(result.detector.segments_, ResidualStack)
    assert list_top_rows(result, 5) == PLANTED and len(result.anomalies) <= 100
    expected = np.linalg.norm(residuals, axis=1)
    assert stats.spearmanr(result.scores()["score"], expected).statistic > 0.95


def create_ring(row_count, seed):
    rng = np.random.default_rng(seed)
    angles, radii = rng.uniform(0, 2 * np.pi, row_count), rng.normal(1, 0.02, row_count)
    return pd.DataFrame({"x": radii * np.cos(angles), "y": radii * np.sin(angles)})


@pytest.mark.parametrize("detector", ["auto", "knn"])
def test_fit_learns_from_the_rows_labelled_normal(tmp_path, detector):
    table = create_ring(3000, 0).assign(truth=0.0)
    table.loc[::4, ["x", "y"]] *= 0.8
    table.loc[::4, "truth"] = np.resize([1, np.nan], 750)
    table.to_parquet(tmp_path / "history.parquet")
    distad.fit(tmp_path / "history.parquet", detector, label="truth", model=tmp_path / "m.distad")
    model, new = distad.load(tmp_path / "m.distad"), create_ring(2000, 1)
    assert model.n_samples_seen_ == 2250
    assert (
        np.mean(model.predict(new) == -1) < 0.02 and np.mean(model.predict(0.8 * new) == -1) > 0.95
    )


def test_fit_with_labels_is_the_same_for_any_split():
    table = create_orders(1500).assign(truth=np.where(np.arange(1500) % 7, "ok", "fraud"))
    whole = distad.fit(table, label="truth")
    parts = distad.fit({"a": table[:400], "b": table[400:]}, label="truth")
    assert_same_scores(parts.anomaly_score(table), whole.anomaly_score(table))
    assert_same_scores(parts.limit_, whole.limit_)


def test_fit_refuses_labels_with_no_normal_row():
    with pytest.raises(InputError, match="marks no row as normal"):
        distad.fit(create_ring(50, 0).assign(truth=1), label="truth")


def test_taxi_trips_of_no_duration_lead_and_a_standard_toll_is_normal(public_data):
    path = public_data / "business" / "taxis.csv"
    trips, rows = pd.read_csv(path), distad.detect(path).anomalies["row"]
    assert set(np.flatnonzero(trips["pickup"] == trips["dropoff"])) <= set(rows[:30])
    assert len(rows) < 0.012 * len(trips)
    assert np.sum(trips["tolls"][rows] == 5.76) < 0.1 * np.sum(trips["tolls"] == 5.76)


def test_most_of_the_top_connections_are_attacks(public_data):
    result = distad.detect(public_data / "mixed" / "nsl-kdd.parquet", top=100)
    assert result.anomalies["label"].sum() >= 80


@pytest.mark.parametrize(("context", "min_auroc"), [(None, 0.75), ("product", 0.85)])
def test_sales_are_judged_within_their_product(public_data, context, min_auroc):
    sales = pd.read_parquet(public_data / "business" / "sales.parquet")
    scores, is_inspected = distad.detect(sales, context=context).scores(), sales["label"].notna()
    assert roc_auc_score(sales["label"][is_inspected], scores["score"][is_inspected]) >= min_auroc
    assert scores["flagged"].mean() < 0.01


@pytest.mark.parametrize("column", ["currency", "amount"])
def test_wrong_combinations_in_over_one_percent_of_rows_lead(rng, column):
    table = create_orders(8000)
    if column == "currency":
        currencies = table["currency"].unique()
        wrong = [rng.choice(currencies[currencies != own]) for own in table["currency"][:90]]
        table.loc[:89, "currency"] = wrong
    else:
        table.loc[:89, ["product", "amount"]] = "p0", 70.0
    assert np.mean(np.array(list_top_rows(distad.detect(table, top=90), 90)) < 90) > 0.75


@pytest.mark.parametrize("size", [400, 600, 1000])
def test_a_small_group_that_is_separate_in_one_column_is_flagged(rng, size):
    rows = rng.normal(size=(20_000, 6))
    rows[:size, 0] += 12
    result = distad.detect({"a": rows[:300], "b": rows[300:]})
    is_flagged = result.scores()["score"].to_numpy() > result.detector.limit_
    assert is_flagged[:size].mean() > 0.95 and is_flagged[size:].mean() < 0.005
    assert not result.summary["notes"]


@pytest.mark.parametrize("values", [[*range(8), 500], [5] * 8 + [500], [5] * 8 + [5.001, 500]])
def test_a_gross_error_in_a_tiny_table_is_flagged(values):
    result = distad.detect(pd.DataFrame({"v": values}, dtype=float))
    scores = result.scores()["score"].to_numpy()
    assert list_flagged(result) == [len(values) - 1]
    assert np.median(scores) < 2 and scores[-2] >= scores[4]


def test_typical_rows_score_low_beside_gross_errors(rng):
    values = np.append(np.full(980, 5.0), rng.uniform(400, 500, 20))
    assert distad.detect(values[:, None]).scores()["score"].median() < 2


def test_one_wrong_pair_is_flagged_though_it_repeats():
    table = create_orders(8000)
    table.loc[:15, ["country", "currency"]] = "de", "JPY"
    assert set(range(16)) <= set(list_flagged(distad.detect(table)))
