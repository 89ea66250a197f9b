"""Sites that share only a store get the centralised answer."""

import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import distad
from distad.detectors.base import Detector
from distad.detectors.model import with_parameters
from distad.detectors.traits import Traits
from distad.summaries.counts import ArraySum
from tests.deployments import mark_opt_in
from tests.federation.consortium import Consortium, assert_centralised, join_scores
from tests.helpers import as_frame, assert_same_scores, split, with_outliers
from tests.io.test_remote import s3 as s3

ROWS = with_outliers(600, 3)
SITES = split(ROWS, [150, 260])


def split_frame(frame, cuts=(150, 260)):
    return {site: frame.iloc[rows] for site, rows in split(np.arange(len(frame)), cuts).items()}


@pytest.mark.parametrize(
    "store", ["directory", pytest.param("s3", marks=mark_opt_in("federation"))]
)
def test_four_commands_give_the_centralised_result_on_nsl_kdd(
    store, tmp_path, public_data, request
):
    table = pd.read_parquet(public_data / "mixed" / "nsl-kdd.parquet")
    names = ["http", "domain_u", "smtp", "rest"]
    owners = table["service"].where(table["service"].isin(names), "rest")
    exchange = "exchange"
    if store == "s3":
        request.getfixturevalue("s3")
        exchange = "s3://bucket/exchange"
    consortium, processes = Consortium(tmp_path, names, exchange), []
    pooled = pd.concat([table[owners == name] for name in names])
    reference = distad.detect(pooled).scores()
    try:
        for name in names:
            table[owners == name].to_parquet(tmp_path / f"{name}.parquet", index=False)
            flags = [f"--{k}={v}" for k, v in consortium.get_options(name, "first").items()]
            flags += [f"--out={tmp_path / name}", "--scores", "--site-timeout=300"]
            flags += ["--allow-rows"]  # Otherwise its few exposed rows are left out of the fit.
            flags += ["--no-report", "--no-local"] * (name != "smtp")
            # One site's BLAS has no fused multiply-add, and so rounds differently.
            environment = os.environ | ({"OPENBLAS_CORETYPE": "Nehalem"} if name == "http" else {})
            command = [sys.executable, "-m", "distad", "detect", f"{tmp_path / name}.parquet"]
            processes.append(
                subprocess.Popen(
                    [*command, *flags], stdout=subprocess.PIPE, text=True, env=environment
                )
            )
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * 4
    found = pd.concat([pd.read_parquet(tmp_path / name / "scores" / name) for name in names])
    assert_same_scores(found["score"], reference["score"])
    np.testing.assert_array_equal(found["flagged"], reference["flagged"])
    summary = json.loads((tmp_path / "smtp" / "summary.json").read_text())
    assert summary["exact"]
    assert summary["federation"]["flagged"] == reference["flagged"].sum()
    assert "smtp (one of 4 sites)" in outputs[2]
    assert "smtp (one of 4 sites)" in (tmp_path / "smtp" / "report.html").read_text()


def test_the_exchange_may_be_a_bucket(tmp_path, s3):
    consortium = Consortium(tmp_path, SITES, "s3://bucket/messages")
    assert_centralised(consortium.complete(SITES, "pca"), distad.detect(ROWS, "pca"))
    assert len(s3.ls("bucket/messages")) > len(SITES)
    assert "already taken part" in str(consortium.attempt(SITES, run=consortium.run)["s0"])


@pytest.mark.parametrize("threshold", [{}, {"top": 12}, {"contamination": 0.05}])
def test_verdicts_and_local_only_rows_equal_those_of_one_process(consortium, threshold):
    sites = SITES | {"s1": 0.2 * SITES["s1"] + 7}
    results = consortium.complete(sites, "mahalanobis", **threshold)
    reference = distad.detect(sites, "mahalanobis", **threshold)
    assert_centralised(results, reference)
    assert len(reference.local_only)
    for name in ("anomalies", "local_only"):
        found = pd.concat([getattr(result, name) for result in results.values()])
        tables = [
            table[["site", "row", "verdict"]].sort_values(["site", "row"], ignore_index=True)
            for table in (found, getattr(reference, name))
        ]
        pd.testing.assert_frame_equal(*tables)
    assert {"x0", "x1", "x2"} <= set(results["s0"].anomalies)


def test_roles_of_columns_come_from_all_sites(consortium):
    rng, count = np.random.default_rng(0), len(ROWS)
    frame = as_frame(ROWS).assign(
        ticket=np.arange(count),
        nanoseconds=2**60 + rng.integers(10**12, size=count),
        note=[f"text {number}" for number in range(count)],
        colour=rng.choice(["red", "green", "blue"], count),
        years=np.where(np.arange(count) < 260, rng.choice(["1", "2"], count), "more than 2"),
        shipped=(pd.Timestamp("2026") + pd.to_timedelta(rng.integers(300, size=count), "D")),
    )
    frame["shipped"] = frame["shipped"].dt.strftime("%Y-%m-%d")
    frame.loc[rng.random(count) < 0.1, "c1"] = np.nan
    sites = split_frame(frame)
    reference = distad.detect(sites, top=10)
    sites["s2"] = sites["s2"].iloc[:, ::-1].rename(columns=str.upper)
    results = consortium.complete(sites, top=10)
    assert_centralised(results, reference)
    assert results["s0"].summary["roles"] == reference.summary["roles"]
    assert results["s0"].summary["left_out"] == ["ticket", "note"]


@pytest.mark.parametrize(
    ("name", "context"), [("auto", "shift"), ("pca", "line"), ("histogram", "heat")]
)
def test_a_context_gives_the_centralised_result(consortium, name, context):
    rng = np.random.default_rng(0)
    frame = as_frame(with_outliers(1500, 3)).assign(
        shift=["rare"] * 7 + ["day", "night"] * 246 + ["weekend"] * 1001,
        line=rng.integers(8, size=1500),
        heat=rng.normal(size=1500),
    )
    options = {"context": context, "columns": "c0,c1,c2"}
    results = consortium.complete(split_frame(frame, [500, 1000]), name, **options)
    assert_centralised(results, distad.detect(frame, name, **options))


def test_a_site_may_use_its_own_cluster_and_many_partitions(consortium, client):
    by_site = {"s0": {"client": client}, "s2": {"partition_bytes": 2000}}
    results = consortium.complete(SITES, "histogram", top=5, by_site=by_site)
    assert_centralised(results, distad.detect(ROWS, "histogram", top=5))


@pytest.mark.parametrize(
    ("name", "options"),
    [("auto", {}), ("pca", {"label": "bad"}), ("mahalanobis", {"context": "shift"})],
)
def test_every_site_saves_the_centralised_model(consortium, tmp_path, name, options):
    frame = as_frame(ROWS).assign(shift=["day", "night"] * 300)
    frame = frame.assign(bad=(np.arange(600) % 120 == 0) * 1) if "label" in options else frame
    by_site = {site: {"model": tmp_path / f"{site}.distad"} for site in SITES}
    consortium.complete(split_frame(frame), name, function=distad.fit, by_site=by_site, **options)
    expected = distad.fit(frame, name, **options)
    for paths in by_site.values():
        model = distad.load(paths["model"])
        assert_same_scores(model.anomaly_score(frame), expected.anomaly_score(frame))
        assert_same_scores(model.limit_, expected.limit_)


def test_the_model_file_withholds_a_sparse_column(consortium, tmp_path):
    frame = as_frame(ROWS).assign(sparse=1.0 * (np.arange(600) == 200))
    options = {"function": distad.fit, "allow_rows": True}  # Otherwise that row is not fitted.
    models = consortium.complete(split_frame(frame), "mahalanobis", **options)
    models["s0"].save(tmp_path / "model.distad")
    assert distad.load(tmp_path / "model.distad").withheld_columns_ == ("sparse",)


def perturb_one_site(monkeypatch, factor):
    """The eigenvalues and Cholesky factors of site s1 are multiplied by `factor`."""
    state = threading.local()

    def wrap(function):
        def perturb(*arguments, **options):
            result = function(*arguments, **options)
            if not getattr(state, "is_perturbed", False):
                return result
            return (result[0] * factor, result[1]) if isinstance(result, tuple) else result * factor

        return perturb

    for name in ("eigh", "cholesky"):
        monkeypatch.setattr(np.linalg, name, wrap(getattr(np.linalg, name)))

    def detect(data, *arguments, **options):
        state.is_perturbed = data is SITES["s1"]
        return distad.detect(data, *arguments, **options)

    return detect


@pytest.mark.parametrize("name", ["auto", "mcd", "gmm"])
def test_sites_whose_last_bits_differ_finish_and_agree(consortium, monkeypatch, name):
    reference = distad.detect(ROWS, name)
    plain = consortium.complete(SITES, name, allow_rows=True, local=False)
    detect = perturb_one_site(monkeypatch, 1 + 2.0**-50)
    results = consortium.complete(SITES, name, function=detect, allow_rows=True, local=False)
    assert not join_scores(results)["score"].equals(join_scores(plain)["score"])
    assert_centralised(results, reference)


def test_sites_whose_arithmetic_truly_differs_all_stop(consortium, monkeypatch):
    errors = consortium.attempt(SITES, "mahalanobis", function=perturb_one_site(monkeypatch, 1.01))
    for error in errors.values():
        assert "'s0' and 's1' derived different models" in str(error)


def create_loads(shifts):
    noise = np.random.default_rng(0).normal(size=(len(shifts), 600))
    times = pd.date_range("2027-01-01", periods=600, freq="5min", tz="UTC")
    noise[:, 300:308] += np.array(shifts)[:, None]
    return {
        f"s{index}": pd.DataFrame({"time": times, "load": 10**index * (load + 50)})[index:]
        for index, load in enumerate(noise)
    }


def test_correlate_finds_a_shift_that_no_site_sees_alone(tmp_path):
    sites = create_loads([1.0] * 6)
    consortium = Consortium(tmp_path, sites)
    by_site = {"s0": {"out": tmp_path / "out"}}
    results = consortium.complete(sites, function=distad.correlate, time="time", by_site=by_site)
    expected = distad.correlate(sites, time="time").events
    for site, result in results.items():
        (event,) = result.events.itertuples()
        assert abs(event.start - expected["start"][0]) <= pd.Timedelta("10min")
        assert event.verdict == expected["verdict"][0] == "global-only"
        assert event.sites in ("", site)
        assert result.heat.dropna(axis=1, how="all").columns.tolist() == [site]
    assert (tmp_path / "out" / "report.html").exists()


@pytest.mark.parametrize("shifts", [[0, 0, 0], [30, 0, 0]])
def test_correlate_ignores_noise_and_a_shift_at_one_site(consortium, shifts):
    results = consortium.complete(create_loads(shifts), function=distad.correlate, time="time")
    assert [len(result.events) for result in results.values()] == [0] * 3


@dataclass(frozen=True)
class Largest:
    value: float

    def merge(self, other):
        return Largest(max(self.value, other.value))


def sum_cells(rows):
    return ArraySum(rows.values.sum(axis=0))


def find_largest(rows):
    return Largest(rows.values.max())


@with_parameters
class Centred(Detector):
    traits = Traits(name="centred", family="user", finds="far rows", rounds="2", sends="sums")
    sends_largest: bool = False

    async def _fit(self, rows, moments):
        self.mean_ = (await rows.reduce(sum_cells)).value / moments.count
        if self.sends_largest:
            await rows.reduce(find_largest)

    def _score(self, values):
        return np.abs(values - self.mean_).sum(axis=1)

    def _contributions(self, values):
        return values - self.mean_

    async def default_limit(self, rows):
        return 8.0


def test_a_users_detector_runs_only_if_its_summaries_are_sums(consortium):
    for error in consortium.attempt(SITES, Centred(sends_largest=True)).values():
        assert "Largest cannot be expressed as sums" in str(error)
    assert not consortium.exchange.exists()
    assert_centralised(consortium.complete(SITES, Centred()), distad.detect(ROWS, Centred()))
