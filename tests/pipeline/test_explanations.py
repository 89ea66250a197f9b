import re

import numpy as np
import pandas as pd
import pytest

import distad
from distad.cli import display
from distad.detectors.reasons import Reasons, encode_contributions
from distad.io.rows import Rows
from tests.helpers import as_frame, detect, split, with_outliers


def generate_trips(row_count=2000):
    rng = np.random.default_rng(0)
    trips = pd.DataFrame(
        {
            "fare": rng.uniform(3, 50, row_count).round(1),
            "tip": rng.integers(0, 10, row_count),
            "payment": rng.choice(["card", "cash"], row_count),
        }
    )
    trips.loc[5, ["fare", "tip"]] = 150.5, 22
    trips.loc[[8, 9, 10, 11], "payment"] = "dispute"
    return trips


def get_explanation(result, row):
    return result.anomalies.set_index("row")["explanation"][row]


def test_shares_values_and_ranges_match_a_direct_computation():
    trips = generate_trips()
    result = distad.detect(trips, "zscore")
    numbers = trips[["fare", "tip"]]
    squares = ((numbers - numbers.mean()) / numbers.std()).loc[5] ** 2
    fare_share, tip_share = (10 * round(10 * square / squares.sum()) for square in squares)
    fares = np.sort(trips["fare"].drop(5))
    assert result.anomalies["reason"].tolist() == ["fare high, tip high"]
    assert get_explanation(result, 5) == (
        f"fare 150.5 ({fare_share}%; usually {fares[49]:g} to {fares[-50]:g}), "
        f"tip 22 ({tip_share}%; usually 0 to 9)"
    )


def test_a_category_has_its_name_and_frequency():
    result = distad.detect(generate_trips(), "histogram", columns="fare,payment", top=5)
    assert re.match(r"payment 'dispute' \(\d+%; in 0.2% of rows\)", get_explanation(result, 8))


def test_values_of_several_sites_show_only_for_kept_columns(placement):
    trips = generate_trips()
    sites = {"a": trips[:700], "b": trips[700:]}
    options = {"columns": "fare,tip,payment", "top": 5, "local": False, **placement}
    hidden = distad.detect(sites, "histogram", **options)
    assert re.fullmatch(
        r"(\w+ (high|low|rare) \((under )?\d+0%\)(, )?)+", get_explanation(hidden, 5)
    )
    assert get_explanation(hidden, 8).startswith("payment rare (")
    partial = distad.detect(sites, "histogram", keep="tip", **options)
    assert "fare high (" in get_explanation(partial, 5) and "tip 22 (" in get_explanation(
        partial, 5
    )
    kept = distad.detect(sites, "histogram", keep="all", partition_bytes=8000, **options)
    whole = distad.detect(trips, "histogram", **options)
    assert kept.anomalies["explanation"].equals(whole.anomalies["explanation"])
    assert kept.summary["traffic"]["rows"] == 5


def test_shares_do_not_determine_a_cell():
    rows = Rows.from_values(np.zeros((2, 2)))
    reasons = Reasons.from_contributions(rows, np.array([[100.0, 56.0], [100.0, 80.0]]))
    assert reasons.tenths.tolist() == [[6, 4], [6, 4]]


def test_encoded_contributions_give_the_same_reasons():
    contributions = np.random.default_rng(0).standard_t(2, (500, 7))
    rows = Rows.from_values(np.zeros((500, 7)))
    direct = Reasons.from_contributions(rows, contributions)
    decoded = Reasons.from_codes(rows, encode_contributions(contributions))
    np.testing.assert_array_equal(decoded.kinds, direct.kinds)
    np.testing.assert_array_equal(decoded.tenths, direct.tenths)
    np.testing.assert_array_equal(
        decoded.columns[direct.kinds > 0], direct.columns[direct.kinds > 0]
    )
    assert direct.tenths.sum(axis=1).max() == 10 and (np.diff(direct.tenths) <= 0).all()


def test_a_neighbour_detector_has_true_shares():
    rows = np.random.default_rng(0).uniform(size=(600, 3))
    rows[3, :2] = 40, -30
    result = detect(split(rows, [300]), "knn", top=1, standardise=False)
    assert get_explanation(result, 3) == "x0 high (60%), x1 low (40%)"


def test_with_a_context_the_pooled_range_is_left_out():
    year = pd.DataFrame({"season": ["winter", "summer"] * 200, "heat": [0, 25, 2, 27] * 100})
    year.loc[10, "heat"] = 24
    result = distad.detect(year, "zscore", context="season")
    assert get_explanation(result, 10) == "heat 24 (100%; high) for its season"


@pytest.mark.parametrize(
    ("cells", "outlier", "expected"),
    [
        (
            1.7e9 + np.arange(200) / 8,
            1.7e9 + 500.25,
            "1700000500.25 (100%; usually 1700000001 to",
        ),
        (2**60 + np.arange(200), 2**60 + 901, f"{2**60 + 901} (100%; usually {2**60 + 5} to"),
        (np.arange(200) * 1e-9, -3e-5, "-3e-05 (100%; usually 5e-09 to 1.94e-07)"),
        (np.zeros(200), np.inf, "inf (100%; usually 0)"),
        (np.zeros(200, bool), True, "True (100%; usually False)"),
    ],
)
def test_values_keep_the_digits_that_tell_them_apart(cells, outlier, expected):
    frame = pd.DataFrame({"v": np.append(cells, outlier)})
    result = distad.detect(frame, "zscore", columns="v")
    assert get_explanation(result, 200).startswith(f"v {expected}")


@pytest.mark.parametrize("as_text", [False, True])
def test_dates_show_as_dates(as_text):
    dates = pd.Series([*pd.date_range("2024-03-01", periods=200), pd.Timestamp("1970-01-02")])
    frame = pd.DataFrame({"paid": dates.astype(str) if as_text else dates})
    result = distad.detect(frame, report=True)
    assert (
        get_explanation(result, 200) == "paid 1970-01-02 (100%; usually 2024-03-06 to 2024-09-11)"
    )
    assert result.plot_data.shapes is None


def test_a_later_date_shows_as_the_time_since_the_earlier_one():
    starts = pd.date_range("2024-03-01", periods=400, freq="h")
    minutes = np.append(-90, np.arange(399) % 40 + 10)
    frame = pd.DataFrame({"opened": starts, "closed": starts + pd.to_timedelta(minutes, "min")})
    explanation = get_explanation(distad.detect(frame), 0)
    assert explanation == "closed 90 min before opened (100%; usually 11 min to 48 min)"
    hidden = distad.detect({"a": frame[:200], "b": frame[200:]}, keep="closed")
    assert get_explanation(hidden, 0) == "closed 2024-02-29 22:30:00 (100%; low)"


def test_a_missing_value_code_is_no_part_of_the_usual_range():
    values = np.append(500.0, np.where(np.arange(999) % 10, np.arange(999) % 7 + 20, -999))
    explanation = get_explanation(distad.detect(pd.DataFrame({"v": values})), 0)
    assert explanation == "v 500 (100%; usually 20 to 26)"


def test_users_text_stays_text(tmp_path, capsys):
    frame = pd.DataFrame({"=1+1": ["a", "b"] * 200 + ["<i>\x1b[2J\n"], "explanation": "mine"})
    result = distad.detect(frame, "histogram", columns=["=1+1"], top=1, out=tmp_path)
    written = pd.read_csv(tmp_path / "anomalies.csv").iloc[0]
    assert written["explanation"].startswith("'=1+1 '<i> [2J ' (")
    assert written["input_explanation"] == "mine"
    display.show_result(result, None)
    assert "\x1b" not in capsys.readouterr().out
    for page in (result.report.html().split("</footer>")[0], result._repr_html_()):
        assert "&lt;i&gt;" in page and "<i>" not in page


def test_a_value_within_its_range_is_said_to_be_odd_for_its_row():
    frame = as_frame(with_outliers(1000, 1))
    frame["c1"] = frame["c0"] + np.random.default_rng(1).normal(0, 0.01, 1000)
    frame.loc[3] = 0.5, -0.5
    explanation = get_explanation(distad.detect(frame, "mahalanobis"), 3)
    assert "c1 -0.5 (50%; low for this row; usually" in explanation
