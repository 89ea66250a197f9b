import numpy as np
import pandas as pd
import pytest
from scipy import stats

import distad

ROW_COUNT = 4000


def fit_preprocessor(table):
    return distad.Auto().fit(table).get_preprocessor()


def transform_column(column):
    return fit_preprocessor(column[:, None]).encode_numbers(column[:, None])[:, 0]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_gaussian_column_is_nearly_its_z_score(rng):
    column = rng.normal(50, 7, ROW_COUNT)
    np.testing.assert_allclose(transform_column(column), stats.zscore(column), rtol=0.08, atol=0.03)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_lognormal_column_is_nearly_its_logarithm(rng, sign):
    logarithms = rng.normal(0, 1.5, ROW_COUNT)
    transformed = transform_column(sign * np.exp(logarithms))
    assert sign * np.corrcoef(transformed, logarithms)[0, 1] > 0.99


@pytest.mark.parametrize(("shift", "factor"), [(1.7e9, 1), (0, 1e-5), (-40, 1e6)])
def test_the_transform_does_not_depend_on_units(rng, shift, factor):
    for column in (rng.lognormal(0, 1.5, ROW_COUNT), rng.poisson(0.5, ROW_COUNT) * 1.0):
        expected = transform_column(column)
        np.testing.assert_allclose(transform_column(column * factor + shift), expected, atol=1e-3)


def test_empty_cells_do_not_shrink_the_spread(rng):
    column = rng.normal(size=ROW_COUNT)
    column[rng.random(ROW_COUNT) < 0.4] = np.nan
    assert np.nanstd(transform_column(column)) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("code", "count", "maximum", "is_code"),
    [
        (-999, 40, 100, True),
        (-9999.9, 5, 100, True),
        (99999, 40, 100, True),
        (-999, 2, 100, False),
        (99999, 6, 100, False),
        (999, 40, 2000, False),
        (-888, 40, 100, False),
    ],
)
def test_a_missing_value_code_is_frequent_and_isolated(rng, code, count, maximum, is_code):
    column = rng.uniform(0, maximum, ROW_COUNT)
    column[:count] = code
    assert np.isnan(transform_column(column)).sum() == count * is_code


def test_the_summary_names_each_role(rng):
    starts = pd.date_range("2024-01-01", periods=500, freq="h")
    table = pd.DataFrame(
        {
            "No": np.arange(500),
            "price": rng.lognormal(size=500),
            "items": np.where(np.arange(500) % 50, rng.poisson(3, 500), -999),
            "is_gift": rng.integers(2, size=500),
            "country": rng.choice(["fr", "de"], 500),
            "ordered": starts,
            "shipped": starts + pd.to_timedelta(rng.lognormal(3, 1, 500), "h"),
        }
    )
    summary = distad.detect(table).summary
    roles = ["identifier", "amount", "count", "flag", "category", "date", "date"]
    assert summary["roles"] == dict(zip(table, roles, strict=True))
    assert summary["notes"].count("items: took -999 for a missing value") == 1
    assert "shipped: measured as the time since ordered" in summary["notes"]


def test_a_category_of_under_five_rows_is_not_kept():
    table = pd.DataFrame({"kind": ["a"] * 90 + ["b"] * 5 + ["c"] * 4 + ["d"]})
    (levels,) = fit_preprocessor(table).levels
    assert levels.counts.tolist() == [90, 5]


def test_later_dates_are_normal_and_absurd_ones_are_not(rng):
    def create_table(dates):
        return pd.DataFrame({"paid": pd.DatetimeIndex(dates), "amount": 0.0})

    fitted = create_table(pd.date_range("2024-01-01", periods=2000, freq="20min"))
    model = distad.Auto().fit(fitted.assign(amount=rng.normal(size=2000)))
    new = create_table(["2024-06-01", "2027-01-01", "1900-01-01", "1970-01-01", "2099-01-01"])
    assert model.predict(new).tolist() == [1, 1, -1, -1, -1]


@pytest.mark.parametrize("fraction", [0.03, 0.1, 0.2])
def test_a_separate_group_does_not_pass_for_skew(rng, fraction):
    column = rng.normal(size=ROW_COUNT)
    column[: int(fraction * ROW_COUNT)] += 15
    origin = fit_preprocessor(column[:, None]).numbers.origins[0]
    assert origin == pytest.approx(np.median(column), abs=0.05)
