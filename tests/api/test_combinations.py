"""Features that one pipeline lets go together, and the typed interface in front of it."""

import inspect
import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import distad
from distad.cli.program import cli
from distad.detectors.registry import make_detector
from distad.testing.data import create_example
from tests.helpers import assert_same_scores

TIMES = pd.date_range("2024-03-01", periods=24 * 40, freq="h", tz="Europe/Paris")
SPIKES = [100, 101, 104, 500]


def create_site(seed, spikes):
    load = 10 * np.sin(TIMES.hour * np.pi / 12) + np.random.default_rng(seed).normal(
        size=len(TIMES)
    )
    load = load + 8 * np.isin(np.arange(len(TIMES)), spikes)
    return pd.DataFrame({"when": TIMES, "load": load}).sample(frac=1, random_state=seed)


SITES = {"east": create_site(0, SPIKES), "west": create_site(1, [102])}


def test_a_point_detector_takes_a_context_a_time_and_incident_rules(placement):
    options = {"context": "hour", "time": "when", "top": 5, "partition_bytes": 9000, **placement}
    result = distad.detect(SITES, "zscore", cool_down="3h", min_duration=2, **options)
    found = result.incidents[["site", "start", "end", "flags", "status"]].to_numpy().tolist()
    assert found == [
        ["east", TIMES[100], TIMES[104], 3, "raised"],
        ["west", TIMES[102], TIMES[102], 1, "too-short"],
        ["east", TIMES[500], TIMES[500], 1, "too-short"],
    ]
    without_rules = distad.detect(SITES, "zscore", **options)
    assert without_rules.incidents is None
    assert_same_scores(result.scores()["score"], without_rules.scores()["score"])


def test_incidents_of_a_point_detector_follow_each_key(tmp_path):
    table = pd.concat([site.assign(pump=name) for name, site in SITES.items()])
    table.to_parquet(tmp_path / "t.parquet")
    arguments = f"detect {tmp_path}/t.parquet --detector zscore --context hour --time when --top 5"
    run = CliRunner().invoke(cli, f"{arguments} --key pump --cool-down 3 --out {tmp_path}/out")
    assert "Incidents: 3 raised" in run.output
    incidents = pd.read_csv(tmp_path / "out/incidents.csv")
    assert incidents[["key", "flags"]].to_numpy().tolist() == [
        ["east", 3],
        ["west", 1],
        ["east", 1],
    ]
    assert "Incidents" in (tmp_path / "out/report.html").read_text()


def test_a_saved_model_scores_with_incidents():
    model = distad.fit({"east": create_site(2, [])}, "zscore", context="hour", time="when")
    result = distad.score(model, SITES, time="when", top=5, cool_down=3)
    assert result.incidents["flags"].tolist() == [3, 1, 1]


def test_compare_takes_series_and_point_detectors(placement):
    labelled = {
        name: site.assign(label=site.index.isin(SPIKES) & (name == "east"))
        for name, site in SITES.items()
    }
    table = distad.compare(labelled, "stl,zscore", time="when", label="label", **placement)
    table = table.query("strategy == 'model-exchange'").set_index("detector")
    expected = distad.detect(labelled, "stl", time="when", label="label").summary
    assert table.loc["stl", "auroc"] == pytest.approx(expected["metrics"]["auroc"])
    assert table.loc["stl", "flagged"] == expected["flagged"]
    assert table.loc["stl", "auroc"] > table.loc["zscore", "auroc"]


@pytest.mark.parametrize("name", ["sequence-window", "sequence-knn", "spatial-scan", "graph"])
def test_compare_takes_collective_detectors(name, placement):
    sites = create_example(make_detector(name)).split_table()
    table = distad.compare(sites, name, top=5, **placement).set_index("strategy")
    assert table.index.tolist() == list(make_detector(name).traits.strategies)
    assert (table.drop("local")["overlap"] == 1).all()
    assert (table.drop("local")["max_score_difference"] < 1e-8).all()
    assert table.loc["local", "max_score_difference"] > 0.01


@pytest.mark.parametrize(
    ("name", "column"), [("stl", "time"), ("spatial-scan", "cases"), ("sequence-window", None)]
)
def test_check_reads_the_data_of_any_kind_of_detector(name, column, placement):
    example = create_example(make_detector(name))
    options = {**example.options, **placement}
    checkup = distad.check(example.split_table(), name, **options)
    assert checkup.ok
    assert checkup.features == distad.detect(example.table, name, **options).summary["features"]
    if column:
        broken = example.table.astype({column: str})
        broken.loc[5, column] = "unreadable"
        assert column in distad.check(broken, name, **options).problems[0]


@pytest.mark.parametrize(
    "name", ["detect", "compare", "check", "correlate", "fit", "score", "watch"]
)
def test_every_flag_is_a_keyword_only_parameter(name):
    parameters = inspect.signature(getattr(distad, name)).parameters
    flags = {option.name for option in cli.commands[name].params} - {"data", "sources"}
    positional = {n for n in flags if parameters[n].kind is not inspect.Parameter.KEYWORD_ONLY}
    assert positional <= {"detector", "method", "model"}
    assert {"header", "workers"} <= flags


def test_errors_name_the_keyword_in_python_and_the_flag_on_the_command_line(tmp_path, placement):
    (path := tmp_path / "t.csv").write_text("a;b\n1;1.023\n2;987\n")
    with pytest.raises(distad.InputError, match=r"with thousands='\.' or decimal='\.'$"):
        distad.detect(path, **placement)
    with pytest.raises(distad.InputError, match=r"^`max_listed` must be"):
        distad.detect(path, max_listed=0)
    command = [sys.executable, "-m", "distad", "detect", str(path), "--out", str(tmp_path / "out")]
    assert (
        "--thousands . or --decimal ."
        in subprocess.run(command, capture_output=True, text=True).stderr
    )


def test_rounds_and_timings_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "distad"):
        rounds = distad.detect(SITES, "zscore").summary["traffic"]["rounds"]
    assert f"Round {rounds}: " in caplog.text
    assert "Finished 1,920 rows in" in caplog.text


def test_help_and_detection_load_no_more_libraries_than_they_need():
    code = (
        "import sys, distad.cli.program; assert 'numpy' not in sys.modules; "
        "distad.detect([1.0, 2.0, 4.0] * 9); assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
