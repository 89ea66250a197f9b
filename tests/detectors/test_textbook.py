"""Published answers, with the rows shuffled over three sites."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import distad
from distad.detectors.statistical.dixon import choose_ratio, find_critical_ratio
from tests.helpers import list_flagged, split


@pytest.fixture
def book(public_data):
    """Runs a detector on a table: gives its result, the flagged rows, and the published answer."""
    answers = json.loads((public_data / "textbook" / "expected.json").read_text())

    def run(table, name, **options):
        rows = pd.read_parquet(public_data / "textbook" / f"{table}.parquet").sample(
            frac=1, random_state=0
        )
        result = distad.detect({i: rows[i::3] for i in range(3)}, name, **options)
        order = np.concatenate([rows.index[i::3] for i in range(3)])
        return result, sorted(order[list_flagged(result)]), answers[table]

    return run


def test_rosner(book):
    result, found, answer = book("rosner", "esd", max_outliers=10)
    assert found == answer["rows"]
    steps = result.detector.steps_
    np.testing.assert_allclose(steps["statistic"], answer["R"], atol=answer["tolerance"])
    np.testing.assert_allclose(steps["critical_value"], answer["lambda"], atol=answer["tolerance"])
    assert book("rosner", "esd")[1] == answer["rows"]
    assert book("rosner", "grubbs")[1] == []


def test_grubbs(book):
    result, found, answer = book("grubbs", "grubbs", side="upper")
    step = result.detector.steps_.iloc[0]
    assert found == answer["rows"]
    assert step["statistic"] == pytest.approx(answer["G"], abs=1e-4)
    assert step["critical_value"] == pytest.approx(answer["critical_upper_one_sided"], abs=1e-3)


@pytest.mark.parametrize("level", ["0.90", "0.95"])
def test_dixon(book, level):
    result, found, answer = book("dixon", "dixon", alpha=1 - float(level), ratio="r10")
    step = result.detector.steps_.iloc[0]
    assert found == answer[f"rows_at_{level}"]
    assert step["statistic"] == pytest.approx(answer["Q"], abs=1e-3)
    assert step["critical_value"] == pytest.approx(answer["critical_two_sided"][level], abs=1e-3)


def test_dixons_critical_values(public_data):
    table = pd.read_csv(public_data / "textbook" / "dixon_critical_values.csv")
    table = table[
        [ratio == choose_ratio(n) for ratio, n in zip(table["ratio"], table["n"], strict=True)]
    ]
    assert len(table) == 28
    for tail in (0.01, 0.05):
        found = [find_critical_ratio(n, choose_ratio(n), tail) for n in table["n"]]
        np.testing.assert_allclose(found, table[f"upper_tail_{tail}"], atol=0.006)


def test_hampel_bounds(book):
    result, found, answer = book("mpg", "hampel", columns="hwy")
    assert found == answer["rows"]
    edges = np.add.outer(answer["hampel_bounds"], [-1e-3, 1e-3]).reshape(-1, 1)
    assert result.detector.predict(edges).tolist() == [-1, 1, 1, -1]


def test_hbk_and_stars(book):
    _, found, answer = book("hbk", "mcd", columns="X1,X2,X3")
    assert found == answer["robust_rows"]
    assert book("hbk", "mahalanobis", top=3, columns="X1,X2,X3")[1] == answer["classical_rows"]
    _, found, answer = book("starsCYG", "mcd", top=4)
    assert found == answer["giant_rows"]


def compute_naive_deviates(values, steps, alpha=0.05):
    left, taken, figures = list(range(len(values))), [], []
    for _ in range(steps):
        z, n = np.abs(stats.zscore(values[left], ddof=1)), len(left)
        t = stats.t.isf(alpha / (2 * n), n - 2)
        figures.append((z.max(), (n - 1) * t / np.sqrt(n * (n - 2 + t * t))))
        taken.append(left.pop(z.argmax()))
    return taken, *np.array(figures).T


@pytest.mark.parametrize("name", ["grubbs", "esd"])
@pytest.mark.parametrize("seed", range(4))
def test_deviates_match_a_naive_loop(name, seed):
    rng = np.random.default_rng(seed)
    values = np.append(rng.standard_t(2, 297), [1e9, -3e4, 50])
    taken, deviates, critical = compute_naive_deviates(values, 60)
    significant = deviates > critical
    count = np.argmin(significant) if name == "grubbs" else np.flatnonzero(significant).max() + 1
    result = distad.detect(split(values, [40, 41, 200]), name, max_outliers=60)
    steps = result.detector.steps_
    assert list_flagged(result) == sorted(taken[:count])
    np.testing.assert_allclose(steps["statistic"], deviates[: len(steps)], rtol=1e-9)
    assert ((steps["p_value"] < 0.05) == significant[: len(steps)]).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [("grubbs", {}), ("esd", {}), ("likelihood", {}), ("entropy", {"n_outliers": 1000})],
)
def test_a_thousand_outliers_take_at_most_thirty_rounds(name, options):
    rng = np.random.default_rng(0)
    values = rng.normal(size=100_000)
    values[::100] = rng.choice([-1, 1], 1000) * rng.uniform(10, 1000, 1000)
    result = distad.detect(split(values, [20_000, 70_000]), name, local=False, **options)
    assert set(range(0, 100_000, 100)) <= set(list_flagged(result))
    assert len(result.anomalies) < 1500
    assert result.summary["traffic"]["rounds"] <= 30


def test_dixon_refuses_more_than_thirty_rows():
    with pytest.raises(distad.InputError, match="at most 30 rows"):
        distad.detect(np.arange(31.0), "dixon")
