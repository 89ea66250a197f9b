"""Empty cells must not shrink the fitted spread. Every point detector inherits these cases."""

import numpy as np
import pandas as pd
import pytest

import distad
from distad.detectors.base import Detector
from distad.detectors.model import with_parameters
from distad.detectors.traits import Traits
from distad.io.rows import Rows
from distad.sites import Sites, run
from distad.summaries.quantiles import Ordered
from tests.helpers import (
    as_frame,
    assert_same_answer,
    assert_same_scores,
    detect,
    parametrize_detectors,
    split,
)

ROW_COUNT, OUTLIER_INDEX = 3000, 7
# Name: the number of columns, their pairwise correlation, and which cells are empty.
CASES = {
    "one column": (4, 0.0, "column"),
    "correlated": (4, 0.95, "column"),
    "every column": (6, 0.5, "all"),
    "absent at a site": (4, 0.75, "site"),
    "context": (4, 0.5, "column"),
}


def make_tables(case, row_count=ROW_COUNT):
    """Gaussian rows with one outlier in column 0, complete and with empty cells."""
    column_count, correlation, pattern = CASES[case]
    rng = np.random.default_rng(1)
    complete = np.sqrt(1 - correlation) * rng.normal(size=(row_count, column_count))
    complete += np.sqrt(correlation) * rng.normal(size=(row_count, 1))
    # The other columns are extreme too, since a sum over columns cannot detect one cell.
    complete[OUTLIER_INDEX] = [14, *np.resize([2.5, -2.5], column_count - 1)]
    is_empty = rng.random(complete.shape) < 0.4
    if pattern != "all":
        is_empty[:, 1:] = False
    if pattern == "site":
        is_empty[:, 0] = np.arange(row_count) >= row_count // 2
    is_empty[OUTLIER_INDEX] = False
    frame = as_frame(complete + 50)
    incomplete = frame.mask(is_empty)
    if case == "context":
        group = np.arange(row_count) % 2 == 0
        return [table.add(30 * group, axis=0).assign(group=group) for table in (frame, incomplete)]
    return frame, incomplete


def get_flags(frame, name):
    context = "group" if "group" in frame else None
    sites = {"a": frame[: len(frame) // 2], "b": frame[len(frame) // 2 :]}
    return detect(sites, name, context=context, local=False).scores()["flagged"].to_numpy()


@parametrize_detectors(ROW_COUNT)
@pytest.mark.parametrize("case", CASES)
def test_empty_cells_preserve_the_flag_rate_and_the_outlier(name, case):
    expected, actual = (get_flags(frame, name) for frame in make_tables(case))
    assert actual.mean() <= 1.5 * expected.mean() + 0.005
    # Among correlated columns, these two miss the outlier in the complete data too.
    assert actual[OUTLIER_INDEX] or (name in ("ecod", "iforest") and not expected[OUTLIER_INDEX])


def test_dixon_is_as_quiet_with_empty_cells():
    tables = np.random.default_rng(0).normal(size=(60, 30, 1))
    tables[:, :18] = np.nan
    rejections = [np.any(distad.Dixon().fit_predict(rows) == -1) for rows in tables]
    assert np.mean(rejections) <= 0.1


@parametrize_detectors(400)
def test_imputed_results_do_not_depend_on_the_split(name, client):
    rows = make_tables("every column", 400)[1].to_numpy(copy=True)
    rows[300:, 1], rows[20, 2] = np.nan, np.inf
    reference, sites = detect(rows, name, top=9), split(rows, [1, 1, 300])
    for options in ({"partition_bytes": 4000}, {"strategy": "data-exchange"}, {"client": client}):
        result = detect(sites, name, top=9, local=False, **options)
        assert_same_answer(result, reference)
        if result.summary["strategy"] == "model-exchange":
            assert result.summary["traffic"]["rows"] == 0


def test_the_flag_rate_holds_on_dask(client):
    rows = make_tables("one column")[1].to_numpy()
    assert detect(split(rows, [900]), "mcd", client=client).summary["flagged"] < 0.005 * ROW_COUNT


@parametrize_detectors(400)
def test_an_imputed_model_is_saved_and_scores_its_rows_as_the_fit_did(name, tmp_path):
    frame = make_tables("every column", 400)[1]
    result = detect(frame, name)
    result.detector.save(tmp_path / "model", allow_rows=name == "kmeans")  # It has a tiny cluster.
    scores = distad.load(tmp_path / "model").anomaly_score(frame[::-1])[::-1]
    assert_same_scores(scores, result.scores()["score"])


@with_parameters
class Recorder(Detector):
    """A user-defined detector that keeps the rows given to `_fit`."""

    traits = Traits(name="recorder", family="test", finds="", rounds="1", sends="rows")

    async def _fit(self, rows, moments):
        self.values_ = Rows.join(await rows.collect()).values

    async def default_limit(self, rows):
        return 0.0


def test_a_user_defined_detector_receives_complete_rows_with_the_original_distribution():
    rng = np.random.default_rng(0)
    base = rng.normal(size=8000)
    related = 0.9 * base + np.sqrt(0.19) * rng.normal(size=8000)
    complete = np.column_stack([base, related, np.exp(base), rng.random(8000) < 0.2])
    rows = np.where(rng.random(complete.shape) < 0.4, np.nan, complete)
    rows[0, 0] = 1e38
    values = Recorder().fit(rows).values_
    np.testing.assert_array_equal(values[~np.isnan(rows)], rows[~np.isnan(rows)])
    levels = [0.01, 0.25, 0.5, 0.75, 0.99]
    expected = np.quantile(complete, levels, axis=0)
    np.testing.assert_allclose(np.quantile(values, levels, axis=0), expected, rtol=0.1, atol=0.06)
    assert np.corrcoef(values[1:, :2].T)[0, 1] == pytest.approx(0.9, abs=0.02)
    assert set(values[:, 3]) == {0, 1}
    assert np.sum(values[:, 0] > 6) == 1


@pytest.mark.parametrize("observed_count", [0, 1, 2])
@pytest.mark.parametrize("column_count", [2, 130])
def test_a_nearly_empty_column_is_imputed_with_finite_values(observed_count, column_count):
    rows = np.random.default_rng(0).normal(size=(50, column_count))
    rows[observed_count:, 0] = np.nan
    assert np.isfinite(Recorder().fit(rows).values_).all()


def test_conditional_imputes_within_the_context(client):
    rng, index = np.random.default_rng(0), np.arange(ROW_COUNT)
    frame = as_frame(rng.normal(size=(ROW_COUNT, 2))).assign(season=np.where(index % 2, "w", "s"))
    frame["c0"] = (frame["c0"] + 20 * (index % 2)).mask(rng.random(ROW_COUNT) < 0.4)
    frame.loc[[10, 12], "c0"] = 20, 10  # The other season's mean, and the overall mean.
    result = distad.detect(frame, "conditional", context="season")
    assert {10, 12} <= set(result.anomalies["row"])
    assert len(result.anomalies) < 0.005 * ROW_COUNT
    sites = {"a": frame[:700], "b": frame[700:]}
    options = {"context": "season", "client": client, "local": False}
    assert_same_answer(distad.detect(sites, "conditional", **options), result)


def test_order_statistics_ignore_empty_cells():
    frame = pd.DataFrame({"a": [3, np.nan, 1, 2], "b": [np.nan, np.nan, 9, 5], "c": np.nan})
    ordered = run(Ordered.from_incomplete(Sites.holding(Rows.from_values(frame.to_numpy()))))
    assert ordered.column_counts.tolist() == [3, 2, 0]
    assert ordered.ends.greatest.tolist() == [3, 9, 0]
    (values,) = run(ordered.near(np.array([[1, 0, 0]]), np.array([[1, 1, 1]])))
    assert 2 <= values[0] < 3 and 5 <= values[1] < 9
