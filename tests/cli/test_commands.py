import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import distad
from distad.cli import main
from distad.pipeline.demo import TREMOR
from distad.report import files
from distad.report.demo import is_demo_directory
from tests.helpers import (
    COLLECTIVE_DETECTORS,
    CROSS_SITE_DETECTORS,
    POINT_DETECTORS,
    SERIES_DETECTORS,
    as_frame,
    split,
    with_outliers,
    write_sites,
)

PROJECT = Path(__file__).parents[2]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run a command in a directory that holds s0.parquet and s1.parquet."""
    write_sites(tmp_path, split(with_outliers(400, 3), [150]))
    monkeypatch.chdir(tmp_path)

    def run(command, *more, status=0):
        monkeypatch.setattr(sys, "argv", ["distad", *command.split(), *map(str, more)])
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code
        output = capsys.readouterr()
        assert code == status, output.err
        return output.err if status else output.out

    return run


def test_detect_writes_what_python_returns(run):
    printed = run(
        "detect s0.parquet b=s1.* --top 4 --out out --detector pca --set n_components=1 --scores"
    )
    expected = distad.detect({"s0": "s0.parquet", "b": "s1.*"}, "pca", top=4, n_components=1)
    pd.testing.assert_frame_equal(pd.read_csv("out/anomalies.csv"), expected.anomalies)
    written = pd.read_parquet("out/scores").sort_values(["source", "row"], ignore_index=True)
    pd.testing.assert_frame_equal(written, expected.scores())
    assert json.loads(Path("out/summary.json").read_text())["flagged"] == 4
    assert "flagged 4 of 400 rows" in printed


def test_earlier_results_are_replaced_only_with_overwrite(run):
    run("detect s0.parquet s1.parquet --top 4 --out out --scores")
    Path("out/mine.txt").write_text("keep me")
    assert "--overwrite" in run("detect s0.parquet --top 2 --out out", status=2)
    assert len(pd.read_csv("out/anomalies.csv")) == 4
    run("detect s0.parquet --top 2 --out out --overwrite")
    assert len(pd.read_csv("out/anomalies.csv")) == 2
    assert {path.name for path in Path("out").iterdir()} == {
        "anomalies.csv",
        "mine.txt",
        "report.html",
        "summary.json",
    }


def test_a_directory_called_scores_that_is_not_ours_is_left_alone(run):
    Path("out/scores").mkdir(parents=True)
    assert "left alone" in run("detect s0.parquet --out out --scores --overwrite", status=2)


@pytest.mark.parametrize("existing", [False, True])
def test_a_failure_while_writing_leaves_the_directory_as_it_was(run, monkeypatch, existing):
    if existing:
        run("detect s0.parquet --top 4 --out out --scores")

    def state():
        return {path: path.is_dir() or path.read_bytes() for path in Path().rglob("*")}

    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    before = state()
    monkeypatch.setattr(files, "write_json", fill_disk)
    assert "No space left" in run("detect s1.parquet --out out --scores --overwrite", status=1)
    assert state() == before


def test_users_text_stays_text(run):
    frame = as_frame(with_outliers(60, 2)).rename(columns={"c0": "=cmd()"})
    frame.assign(site=["../../up", "[red]+x"] * 30, note="@SUM(A1)", n="-5").to_parquet("t.parquet")
    printed = run("detect t.parquet --site-column site --keep all --top 20 --out a/out --scores")
    written = pd.read_csv("a/out/anomalies.csv", dtype=str)
    assert (set(written["note"]), set(written["n"])) == ({"'@SUM(A1)"}, {"-5"})
    assert "'=cmd()" in written
    assert not written["reason"].str.startswith("=").any()
    assert "[red]+x" in printed
    assert {path.parts[:3] for path in Path().rglob("part-*")} == {("a", "out", "scores")}


@pytest.mark.parametrize(
    "command",
    ["detect absent.csv --out o", "detect s0.parquet", "detect s0.parquet --out o --set k", "frob"],
)
def test_bad_usage_is_one_line_and_status_two(run, command):
    assert len(run(command, status=2).splitlines()) == 1
    assert not Path("o").exists()


def test_list(run):
    entries = json.loads(run("list --json"))
    assert [entry["name"] for entry in entries] == [
        *POINT_DETECTORS,
        *("conditional", "neighbourhood"),
        *SERIES_DETECTORS,
        *COLLECTIVE_DETECTORS,
        *CROSS_SITE_DETECTORS,
    ]
    assert {"family", "strategies", "exact"} <= set(entries[0])
    assert "distributed-knn" in run("list")


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "distad", "detect", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--contamination" in done.stdout
    assert "click" in done.stderr and "numpy" not in done.stderr


def test_compare_on_real_servers(run, public_data):
    paths = sorted((public_data / "sites" / "servers").glob("omi-*.parquet"))
    run("compare --detector mahalanobis --label label --workers 2 --out out", *paths)
    table = pd.read_csv("out/comparison.csv").set_index("strategy")
    assert table["auroc"]["model-exchange"] == pytest.approx(0.72, abs=0.005)
    assert table["max_score_difference"].drop("local").max() < 1e-8
    assert table["overlap"].drop("local").min() == 1 > table["overlap"]["local"]
    assert table["rows_sent"].tolist() == [0, 154_171, 154_171, 0]


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    bare = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "wheel", *bare, "-w", tmp_path, PROJECT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *bare, "--target", tmp_path, wheel], check=True)
    assert (tmp_path / "distad" / "py.typed").exists()
    demo = [sys.executable, "-m", "distad", "demo"]
    done = subprocess.run(demo, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert "centralised" in done.stdout
    out = tmp_path / "distad-demo"
    found = pd.read_csv(out / "anomalies.csv")
    assert set(found["site"][found["verdict"] == "global-only"]) == {"outpost"}
    event = pd.read_csv(out / "events.csv", parse_dates=["start", "end"]).iloc[0]
    assert event["verdict"] == "global-only"
    assert TREMOR.overlaps(pd.Interval(event["start"], event["end"]))
    report = (out / "report.html").read_text(encoding="utf-8")
    for title in ("Local against global score", "Sites over time", "agreement by strategy"):
        assert f"{title}</h2>" in report
    assert is_demo_directory(out)


def test_the_demo_replaces_only_an_earlier_demo(run, monkeypatch):
    def stop(*_):
        raise OSError("past the directory's check")

    monkeypatch.setattr("distad.backends.clusters.start_local_cluster", stop)
    run("detect s0.parquet --out distad-demo --no-report")
    assert not Path("distad-demo/report.html").exists()
    assert "--overwrite" in run("demo", status=2)
    Path("distad-demo/summary.json").write_text('{"demo": true}')
    assert "past the directory's check" in run("demo", status=1)
    assert "--overwrite" in run("demo --out distad-demo", status=2)


def test_the_command_does_without_scikit_learn_and_gives_the_same_result(tmp_path):
    paths = write_sites(tmp_path, split(with_outliers(600, 3), [300]))
    command = [sys.executable, "-X", "importtime", "-m", "distad", "detect", *paths.values()]
    done = subprocess.run([*command, "--out", tmp_path / "out"], capture_output=True, check=True)
    assert b"sklearn" not in done.stderr
    written, expected = (
        json.loads((tmp_path / "out" / "summary.json").read_text()),
        distad.detect(paths),
    )
    for name in ("parameters", "flagged", "verdicts"):
        assert written[name] == expected.summary[name]
