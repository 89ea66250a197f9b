import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from sklearn.metrics import average_precision_score, roc_auc_score

import distad
from distad.backends.ledger import Ledger
from distad.io.rows import Rows
from distad.serialization.codec import EncodedMessage, decode
from distad.sites import run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.driver import Session
from distad.summaries import quantiles, scores
from distad.summaries.extremes import MinMax
from distad.summaries.histograms import OUTER_BINS, Bins, compute_histogram
from distad.summaries.moments import Moments
from distad.summaries.quantiles import Ordered
from tests.helpers import as_frame, draw_cuts, list_flagged, make_correlated, split


def compute_quantiles(sites, levels):
    session = Session(ledger=Ledger())
    rows = run(Dataset.open(sites, ColumnRoles(), session)).rows
    return run(run(Ordered.of(rows)).quantiles(levels)), session.ledger


@settings(max_examples=40)
@given(st.data(), st.sampled_from([1, 5, 50]), st.sampled_from([0.0, 1.7e9]))
def test_merged_summaries_match_numpy(data, width, shift):
    centred = np.round(make_correlated(120, width) * 2**20) / 2**20
    parts = [
        Rows.from_values(part) for part in np.split(centred + shift, data.draw(draw_cuts(120)))
    ]
    bins = Bins(np.full(width, shift - 8.25), np.full(width, 2.0), 8)

    def summary(rows):
        return (
            Moments.from_rows(rows, full=True),
            MinMax.from_rows(rows),
            compute_histogram(rows, bins),
        )

    total = summary(parts[0])
    for part in parts[1:]:
        swap = data.draw(st.sampled_from([1, -1]))
        total = [a.merge(b) for a, b in zip(*(total, summary(part))[::swap], strict=True)]
    moments, ends, counts = total
    np.testing.assert_allclose(moments.origin - shift + moments.offset, centred.mean(0), atol=1e-13)
    np.testing.assert_allclose(moments.scatter / 120, np.cov(centred.T, ddof=0), atol=1e-12)
    np.testing.assert_array_equal(ends.greatest, centred.max(0) + shift)
    expected = [np.histogram(column, 8, (-8.25, 7.75))[0] for column in centred.T]
    np.testing.assert_array_equal(counts.value[:, OUTER_BINS:-OUTER_BINS], expected)


@settings(max_examples=60)
@given(st.data(), arrays.arrays(float, (40, 2), elements=st.floats(-1e100, 1e100)))
def test_quantiles_match_numpy_for_any_values(data, rows):
    levels = [0, 0.25, data.draw(st.floats(0, 1)), 1]
    found, _ = compute_quantiles(split(rows, data.draw(draw_cuts(40))), levels)
    scale = np.quantile(np.abs(rows), 1, axis=0)
    assert np.all(np.abs(found - np.quantile(rows, levels, axis=0)) <= 1e-14 * scale)
    exact, _ = compute_quantiles(split(rows[:33], [7]), [0.25, 0.5])
    np.testing.assert_array_equal(exact, np.sort(rows[:33], axis=0)[[8, 16]])


@pytest.mark.parametrize("parts", [1, 4, 20])
@pytest.mark.parametrize("n", [2000, 400_000])
def test_quantiles_take_few_rounds_and_bounded_bytes(parts, n):
    values = np.round(np.random.default_rng(0).lognormal(size=n), 3)
    found, ledger = compute_quantiles(dict(enumerate(np.array_split(values, parts))), [0.99])
    assert found[0, 0] == pytest.approx(np.quantile(values, 0.99), rel=1e-15)
    assert ledger.rounds <= 6
    assert ledger.totals()["bytes"] < 25_000 * parts


def test_a_large_top_is_cut_by_counting_rounds(monkeypatch):
    sites = split(make_correlated(3000, 2), [1000, 2000])
    expected = distad.detect(sites, contamination=0.2, max_listed=50)
    for module in (quantiles, scores):
        monkeypatch.setattr(module, "MAX_VALUES_SENT", 100)
    found = distad.detect(sites, contamination=0.2, max_listed=50)
    assert list_flagged(found) == list_flagged(expected)
    assert found.anomalies.equals(expected.anomalies)
    assert (found.summary["flagged"], found.summary["listed"]) == (600, 50)
    assert sum(found.summary["verdicts"].values()) == 600


def test_the_codec_restores_what_it_is_given():
    value = {
        "a": (1, None, [2.5, "é"]),
        3: Moments.from_rows(Rows.from_values(make_correlated(9, 2)), full=True),
    }
    packed = EncodedMessage(value)
    restored = decode(packed.to_bytes())
    assert packed.size.bytes == len(packed.to_bytes())
    assert restored["a"] == value["a"]
    np.testing.assert_array_equal(restored[3].scatter, value[3].scatter)


def test_a_closure_cannot_carry_data_past_the_ledger():
    rows, hidden = run(Dataset.open({"a": np.eye(3)}, ColumnRoles(), Session())).rows, np.eye(3)
    with pytest.raises(TypeError, match="ledger cannot see"):
        rows.map(lambda rows: hidden)


def test_metrics_match_scikit_learn_with_ties_and_missing_labels():
    rng = np.random.default_rng(0)
    frame = as_frame(np.round(make_correlated(900, 1)))
    frame["truth"] = np.where(
        rng.random(900) < 0.2, np.nan, frame["c0"].abs() > rng.random(900) * 4
    )
    result = distad.detect({"a": frame[:300], "b": frame[300:]}, "zscore", label="truth", top=50)
    known = result.scores().assign(truth=frame["truth"]).dropna(subset="truth")
    assert result.summary["metrics"] == pytest.approx(
        {
            "auroc": roc_auc_score(known["truth"], known["score"]),
            "average_precision": average_precision_score(known["truth"], known["score"]),
            "precision": known["truth"][known["flagged"]].mean(),
            "recall": known["flagged"][known["truth"] == 1].mean(),
        }
    )
