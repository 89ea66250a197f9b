"""The methods of `correlate` in the shared pipeline."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import distad
from benchmarks.scenes import make_long_tables, make_noise
from distad.cli.program import cli


@pytest.fixture(scope="module")
def sites():
    values = make_noise(np.random.default_rng(0), 400, 8)
    values[200:205] += 2
    return make_long_tables(values)


def test_correlate_returns_a_result_that_can_be_pickled(sites):
    result = distad.correlate(sites, time="t")
    assert isinstance(result, distad.Result)
    assert result.summary["flagged"] == sum(result.summary["verdicts"].values()) == 1
    assert "flagged 1 event in 3,200 rows" in repr(result)
    restored = pickle.loads(pickle.dumps(result))
    for name in ("events", "heat", "traffic"):
        pd.testing.assert_frame_equal(getattr(restored, name), getattr(result, name))
    for each in (result, restored):
        with pytest.raises(distad.InputError, match="scores events, not rows"):
            each.scores()


def test_detect_compare_and_check_accept_a_method(sites):
    expected = distad.correlate(sites, time="t", every=2, top=3).events
    found = distad.detect(sites, "simultaneous", time="t", every=2, top=3).events
    pd.testing.assert_frame_equal(found, expected)
    table = distad.compare(sites, ["simultaneous", "network-pca"], time="t", top=2)
    assert table[["flagged", "rows_sent"]].values.tolist() == [[2, 0], [2, 0]]
    assert distad.check(sites, "simultaneous", time="t").ok
    negative = distad.check(sites, "spread", key="t", columns="x")
    assert "negative values" in negative.problems[0]


def test_the_detect_command_writes_only_events(sites, tmp_path):
    pd.concat(sites, names=["host"]).reset_index(0).to_csv(tmp_path / "all.csv", index=False)
    options = ["--detector", "simultaneous", "--time", "t", "--site-column", "host"]
    arguments = ["detect", str(tmp_path / "all.csv"), *options, "--out", str(tmp_path / "out")]
    assert "found 1 event" in CliRunner().invoke(cli, arguments).output
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"events.csv", "report.html", "summary.json"}


def test_a_timedelta_bucket_width_is_written_to_the_summary(sites, tmp_path):
    dated = {name: t.assign(t=pd.to_datetime(t["t"], unit="h")) for name, t in sites.items()}
    distad.correlate(dated, time="t", every=pd.Timedelta("2h"), out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["parameters"]["every"] == summary["every"] == "0 days 02:00:00"


@pytest.mark.parametrize("top", [None, 2])
def test_top_truncates_ties_and_the_limit_is_inclusive(top):
    sites = dict.fromkeys("ab", pd.DataFrame({"user": [*"uvwuvw", "rare"]}))
    events = distad.correlate(sites, "spread", key="user", limit=4, top=top).events
    assert events["score"].tolist() == [1.0] * (top or 3)


def test_alpha_and_top_can_be_combined(sites):
    result = distad.correlate(sites, time="t", alpha=0.001, top=3)
    assert (len(result.events), result.summary["alpha"]) == (3, 0.001)


@pytest.mark.parametrize(
    "options", [{"contamination": 0.1}, {"label": "x"}, {"cool_down": 3}, {"keep": "all"}]
)
def test_options_for_rows_are_rejected(sites, options):
    with pytest.raises(distad.InputError, match="does not apply to simultaneous"):
        distad.detect(sites, "simultaneous", time="t", **options)
