"""Without `allow_rows`, no row can be computed from the arrays in a model file."""

import json
import subprocess
import sys
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import distad
from distad.io.rows import Rows
from distad.sites.driver import merge
from distad.summaries.moments import Moments
from tests.api.test_model_files import MERGEABLE, STORED
from tests.cli.test_commands import run as run
from tests.helpers import (
    POINT_DETECTORS,
    as_frame,
    assert_same_scores,
    draw_cuts,
    make_correlated,
    parametrize_detectors,
    split,
    write_sites,
)

TARGET_INDEX = 17
COVARIANCE_DETECTORS = [
    ("mahalanobis", {}),
    ("mahalanobis", {"contamination": 0.1}),
    ("pca", {}),
    ("pca", {"rank": 5}),
    ("chi-square", {}),
    ("histogram", {"ranges": [0, 60]}),
    ("histogram", {}),
    ("likelihood", {"min_gain": 1e5}),
    ("mcd", {"support_fraction": 1.0}),
    ("gmm", {"n_components": 1}),
    ("autoencoder", {"max_iter": 5}),
]


def make_frame(row_count=200, deviating_count=1, constant=0.0, seed=0):
    """Four varying columns, and `rare`, which is `constant` except from row TARGET_INDEX."""
    frame = as_frame(50 + make_correlated(row_count, 4, seed)).assign(rare=constant)
    frame.loc[TARGET_INDEX : TARGET_INDEX + deviating_count - 1, "rare"] = abs(constant - 1)
    return frame


def walk_state(value):
    yield value
    children = vars(value) if is_dataclass(value) else value
    if isinstance(children, dict | list | tuple):
        for child in children.values() if isinstance(children, dict) else children:
            yield from walk_state(child)


def extract_covariances(path, column_count):
    """Each matrix in the file, read as a covariance, a factor of one, and whitening axes."""
    for array in walk_state(distad.load(path)):
        if isinstance(array, np.ndarray) and array.ndim > 1 and array.shape[-1] == column_count:
            for matrix in array.reshape(-1, *array.shape[-2:]) if array.size else ():
                if len(matrix) == column_count:
                    yield matrix
                yield matrix.T @ matrix
                yield np.linalg.pinv(matrix.T @ matrix, rcond=1e-13)


def is_reconstructed(path, frame, column):
    """Whether a matrix has a row proportional to the mean offset of the rows that deviate.

    The auditor is given the means and scales, and may use any factor.
    """
    values, index = frame.to_numpy(float), frame.columns.get_loc(column)
    is_deviating = frame[column] != frame[column].mode()[0]
    offsets = values[is_deviating].mean(axis=0) - values.mean(axis=0)
    is_compared = (np.arange(len(offsets)) != index) & (values.std(axis=0) > 0)
    scales = values.std(axis=0)[is_compared]
    expected = offsets[is_compared] / scales
    for covariance in extract_covariances(path, len(offsets)):
        for candidate in (covariance[index, is_compared] / scale for scale in (1, scales)):
            norm = np.linalg.norm(candidate)
            is_rounding_error = norm < 1e-9 * abs(covariance[index, index])
            if not is_rounding_error and norm:
                cosine = candidate @ expected / norm / np.linalg.norm(expected)
                if abs(cosine) > 1 - 1e-6:
                    return True
    return False


def compute_leverages(values):
    """The diagonal of the hat matrix, with an intercept."""
    values = values[:, values.std(axis=0) > 0]
    standard = (values - values.mean(axis=0)) / values.std(axis=0)
    return np.sum(scipy.linalg.orth(standard, rcond=1e-6) ** 2, axis=1) + 1 / len(values)


@parametrize_detectors(1)
def test_a_file_of_under_five_rows_is_refused(name, tmp_path):
    rows, parameters = 50 + make_correlated(4, 2), {"min_samples": 2} if name == "dbscan" else {}
    detector = distad.fit(rows, name, **parameters)
    with pytest.raises(distad.InputError, match=r"fewer than 5 rows.*allow_rows=True"):
        detector.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    detector.save(tmp_path / "model", allow_rows=True)
    assert distad.load(tmp_path / "model").n_samples_seen_ == 4


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("zscore", make_correlated(4, 2)),
        ("zscore", np.vstack([make_correlated(1, 2), np.full((20, 2), np.nan)])),
        ("sequence-window", [list("abcdefgh")] * 4),
    ],
)
def test_fit_refuses_a_file_of_under_five_rows(name, data, tmp_path, client):
    for placement in ({}, {"client": client}):
        with pytest.raises(distad.InputError, match="fewer than 5"):
            distad.fit(data, name, model=tmp_path / "model", **placement)
        assert not list(tmp_path.iterdir())
    distad.fit(data, name, model=tmp_path / "model", allow_rows=True)
    assert (tmp_path / "model").exists()


def test_the_commands_refuse_a_file_of_under_five_rows(run):
    write_sites(Path(), split(make_correlated(5, 2), [1, 3]))
    assert "--allow-rows" in run("fit s0.parquet --detector zscore --model a", status=2)
    for index in range(3):
        run(f"fit s{index}.parquet --detector zscore --model m{index} --allow-rows")
    assert "--allow-rows" in run("merge m0 m1 --model a", status=2)
    assert not Path("a").exists()
    run("merge m0 m1 --model a --allow-rows")
    assert "5 rows" in run("merge m0 m1 m2 --model b")


@pytest.mark.parametrize("name", ["zscore", "mahalanobis", "iqr"])
def test_small_segments_of_under_five_rows_in_total_are_refused(name, tmp_path):
    frame = as_frame(make_correlated(100, 2)).assign(group="large")
    frame.loc[:3, "group"] = list("abbc")
    with pytest.raises(distad.InputError, match="segments that are too small"):
        distad.fit(frame, name, context="group", model=tmp_path / "model")
    assert not list(tmp_path.iterdir())
    distad.fit(frame, name, context="group", model=tmp_path / "allowed", allow_rows=True)
    frame.loc[4, "group"] = "d"
    distad.fit(frame, name, context="group", model=tmp_path / "model")


@pytest.mark.parametrize(("name", "parameters"), COVARIANCE_DETECTORS)
@pytest.mark.parametrize(("deviating_count", "constant"), [(1, 0.0), (1, 1.0), (4, 7.5)])
def test_no_array_reveals_the_deviating_rows(name, parameters, deviating_count, constant, tmp_path):
    frame = make_frame(200, deviating_count, constant)
    detector = distad.make_detector(name, **parameters).fit(frame)
    expected = detector.anomaly_score(frame)
    detector.save(tmp_path / "default")
    assert not is_reconstructed(tmp_path / "default", frame, "rare")
    if ellipsoid := getattr(distad.load(tmp_path / "default"), "ellipsoid_", None):
        np.testing.assert_allclose((ellipsoid.axes.T @ ellipsoid.axes)[4, :4], 0, atol=1e-9)
    np.testing.assert_array_equal(detector.anomaly_score(frame), expected)

    detector.save(tmp_path / "allowed", allow_rows=True)
    assert is_reconstructed(tmp_path / "allowed", frame, "rare")
    distad.load(tmp_path / "allowed").save(tmp_path / "again")
    assert not is_reconstructed(tmp_path / "again", frame, "rare")

    result = distad.score(tmp_path / "default", frame)
    is_same = np.allclose(result.scores()["score"], expected, rtol=1e-8, atol=1e-8)
    assert result.summary["exact"] == is_same
    assert result.summary.get("withheld_columns") == (None if is_same else ["rare"])


@pytest.mark.parametrize("name", ["gmm", "mcd"])
def test_a_column_that_is_near_constant_in_the_fitted_subset_is_withheld(name, tmp_path):
    frame = make_frame(400)
    frame.loc[TARGET_INDEX] = [50, 50, 50, 50.1, 1e-5]
    frame.loc[350:] += np.random.default_rng(0).uniform(40, 41, (50, 5))
    parameters = {"mcd": {"support_fraction": 0.875}, "gmm": {"n_components": 2}}.get(name, {})
    if name == "mcd":  # Reweighting rejects a lone deviating row, but keeps four among few.
        frame = frame.iloc[[*range(TARGET_INDEX, 37), *range(350, 355)]].copy()
        frame.iloc[:4, 4], parameters = 1e-5, {"support_fraction": 0.8}
    distad.fit(frame, name, model=tmp_path / "model", **parameters)
    model = distad.load(tmp_path / "model")
    assert model.withheld_columns_ == ("rare",)
    axes = model.mixture_.axes if name == "gmm" else model.ellipsoid_.axes
    precision = axes.mT @ axes
    assert np.abs(precision[..., 4, :4]).max() < 1e-9 * precision[..., 4, 4].min()


def test_the_autoencoder_has_no_weights_for_a_withheld_column(tmp_path):
    distad.fit(make_frame(), "autoencoder", max_iter=5, model=tmp_path / "model")
    first, *_, last = distad.load(tmp_path / "model").network_._split_layers()
    assert not first[4].any() and not last[:, 4].any()


def test_a_robust_fit_does_not_reveal_the_row_that_it_excluded(tmp_path):
    rows = np.random.default_rng(0).uniform(size=(100, 3))
    rows[5] = [30, 20, 10]
    distad.fit(rows, "likelihood", model=tmp_path / "model")
    model = distad.load(tmp_path / "model")
    assert model._fitted_moments.count == 99
    for mean in (model.centre_, model._moments.origin):
        assert np.abs(100 * mean - 99 * model.location_ - rows[5]).min() > 1


@pytest.mark.parametrize("name", ["mahalanobis", "pca", "gmm", "conditional"])
@pytest.mark.parametrize("segment_size", [200, 19])
def test_no_segment_reveals_a_row(name, segment_size, tmp_path, client):
    segment = make_frame(segment_size)
    other = as_frame(80 + make_correlated(200, 5, 1)).set_axis(segment.columns, axis=1)
    frame = pd.concat([segment.assign(group="a"), other.assign(group="b")], ignore_index=True)
    parameters = {"gmm": {"n_components": 1}, "conditional": {"n_components": 2}}.get(name, {})
    sites, path = {"s0": frame[:18], "s1": frame[18:]}, tmp_path / "model"
    distad.fit(sites, name, context="group", model=path, client=client, **parameters)
    assert not is_reconstructed(path, segment, "rare")
    if (name, segment_size) != ("gmm", 19):  # Its pooled model has no near-constant column.
        assert distad.score(path, frame).summary["withheld_columns"] == ["rare"]
    if name == "mahalanobis":  # Or subtracting segment b would give the covariances of a.
        assert not distad.load(path).pooled_.covariance_[4, :4].any()


def test_conditional_withholds_the_trend_of_a_category_with_one_row(tmp_path):
    frame = as_frame(make_correlated(200, 2)).assign(group=["a", "b"] * 99 + ["a", "unique"])
    distad.fit(frame, "conditional", context="group", model=tmp_path / "model")
    model = distad.load(tmp_path / "model")
    assert model.withheld_columns_ == ("group",)
    assert not model.slopes_.any()


@pytest.mark.parametrize(("name", "parameters"), MERGEABLE[1:])
def test_a_merged_model_names_the_withheld_column(name, parameters, tmp_path, caplog, client):
    frames = [make_frame(), make_frame(deviating_count=50, seed=1).iloc[:, ::-1]]
    paths = [tmp_path / "a", tmp_path / "b"]
    for frame, path in zip(frames, paths, strict=True):
        sites = {"s0": frame[:2], "s1": frame[2:]}
        distad.fit(sites, name, model=path, client=client, **parameters)
    distad.merge(paths[::-1], model=tmp_path / "merged")
    summary = distad.score(tmp_path / "merged", frames[0]).summary
    assert (summary["exact"], summary["withheld_columns"]) == (False, ["rare"])
    assert sum("covariances of rare are withheld" in line for line in caplog.messages) == 3
    assert not is_reconstructed(paths[0], frames[0], "rare")


@pytest.mark.parametrize(("name", "parameters"), MERGEABLE)
def test_five_deviating_rows_merge_exactly(name, parameters, tmp_path, caplog):
    """One column is near-constant in two parts, and constant at another value in the third."""
    frames = [make_frame(50, 2), make_frame(50, 3, seed=1), make_frame(50, 0, 1.0, seed=2)]
    first, second, third = (distad.fit(frame, name, **parameters) for frame in frames)
    distad.merge([first, second], model=tmp_path / "both")
    distad.merge([first, third], model=tmp_path / "other")
    third.save(tmp_path / "third")
    merged, frame = distad.merge([tmp_path / "both", tmp_path / "third"]), pd.concat(frames)
    central = distad.fit(frame, name, **parameters)
    assert_same_scores(merged.anomaly_score(frame), central.anomaly_score(frame))
    assert distad.score(merged, frame).summary["exact"]
    assert not caplog.messages


def test_a_file_without_mode_counts_is_redacted_when_merged(tmp_path):
    frames = [make_frame(constant=1.0), make_frame(200, 0, 1.0, seed=1)]
    models = [distad.fit(frame, "mahalanobis") for frame in frames]
    for model in models:
        del vars(model._moments)["modes"]
    distad.merge(models, model=tmp_path / "merged")
    assert not is_reconstructed(tmp_path / "merged", pd.concat(frames), "rare")


@pytest.mark.parametrize("name", ["zscore", "mahalanobis", "pca", "chi-square"])
def test_format_1_files_merge_with_new_models(name, tmp_path):
    stored = distad.load(STORED / "v1" / f"{name}.distad")
    frame = pd.DataFrame(json.loads((STORED / "v1" / "expected.json").read_text())["probes"])
    frame = pd.concat([frame[list(stored.features_)].dropna()] * 5)
    new = POINT_DETECTORS[name](**stored.get_params()).fit(frame.map(_to_absolute))
    merged = distad.merge([STORED / "v1" / f"{name}.distad", new], model=tmp_path / "merged")
    assert merged.n_samples_seen_ == stored.n_samples_seen_ + new.n_samples_seen_
    assert not distad.load(tmp_path / "merged").withheld_columns_


def _to_absolute(cell):
    return cell if isinstance(cell, str) else abs(cell)


def test_the_command_names_the_withheld_column(tmp_path):
    make_frame().to_parquet(tmp_path / "rows.parquet")
    command = [sys.executable, "-m", "distad", "fit", str(tmp_path / "rows.parquet")]
    command += ["--detector", "pca", "--model", str(tmp_path / "model")]
    error_output = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "covariances of rare are withheld" in error_output


@given(arrays(float, (14, 4), elements=st.sampled_from([0.0, -0.0, 1, 2.5])), draw_cuts(14))
def test_near_constant_columns_equal_a_direct_count_for_any_split(values, cuts):
    moments = merge(
        [Moments.from_rows(Rows.from_values(part), full=True) for part in np.split(values, cuts)]
    )
    deviating = [14 - np.unique(column, return_counts=True)[1].max() for column in values.T]
    assert moments.find_near_constant().tolist() == [i for i in range(4) if 0 < deviating[i] < 5]


@pytest.mark.parametrize("name", ["mahalanobis", "pca", "chi-square"])
def test_no_site_of_nsl_kdd_reveals_a_row(name, public_data, tmp_path):
    table = pd.read_parquet(public_data / "mixed" / "nsl-kdd.parquet")
    features = table.drop(columns="label").select_dtypes("number")
    audited_count = 0
    for service in table["service"].value_counts().index[:8]:
        frame, path = features[table["service"] == service], tmp_path / service
        detector = distad.make_detector(name).fit(frame)
        detector.save(path)
        deviating = (frame != frame.mode().iloc[0]).sum()
        for column in frame.columns[deviating == 1]:
            assert not is_reconstructed(path, frame, column)
            audited_count += 1
        withheld = distad.load(path).withheld_columns_
        assert set(frame.columns[deviating.between(1, 4)]) <= set(withheld)
        assert compute_leverages(frame.drop(columns=list(withheld)).to_numpy(float)).max() < 0.99
    assert audited_count >= 3
