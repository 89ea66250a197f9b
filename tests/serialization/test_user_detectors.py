"""A user's detector and its dataclasses, on the wire and in model files."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import distad
from distad.detectors import registry
from distad.io.rows import Rows
from distad.serialization import schemas
from tests.helpers import make_correlated
from tests.serialization import user_program


def run_program(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(distad.__file__).parents[1])}
    command = [sys.executable, user_program.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


@pytest.fixture(autouse=True)
def restore_registries():
    tables = (registry.DETECTORS, schemas._SCHEMAS_BY_NAME, schemas._SCHEMAS_BY_TYPE)
    original_keys = [set(table) for table in tables]
    yield
    for table, keys in zip(tables, original_keys, strict=True):
        for key in table.keys() - keys:
            if table is registry.DETECTORS or "tests." in table[key].cls.__module__:
                del table[key]


def test_unregistered_types_in_main_work_in_threads_and_on_dask():
    process = run_program("detect")
    assert process.stdout.split() == ["[50]", "[50]"], process.stderr


def test_a_registered_detector_loads_in_another_process(tmp_path):
    saved, loaded = (run_program(command, tmp_path / "model") for command in ("save", "load"))
    assert "cutoff=3.0" in saved.stdout, saved.stderr
    assert loaded.stdout == saved.stdout, loaded.stderr
    error = run_program("load-unregistered", tmp_path / "model").stderr
    assert "the detector 'mean-deviation' is not registered" in error


def test_an_unregistered_subclass_is_not_saved_as_its_base(tmp_path):
    class Doubled(distad.ZScore):
        def _score(self, values):
            return 2 * super()._score(values)

    rows = make_correlated(30, 2)
    with pytest.raises(distad.InputError, match=r"pass Doubled to distad\.register_detector"):
        Doubled().fit(rows).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    Doubled.traits = replace(Doubled.traits, name="doubled")
    model = distad.register_detector(Doubled)().fit(rows)
    model.save(tmp_path / "model")
    scores = distad.load(tmp_path / "model").anomaly_score(rows)
    np.testing.assert_array_equal(scores, 2 * distad.ZScore().fit(rows).anomaly_score(rows))


def test_a_value_that_could_not_be_loaded_is_not_saved(tmp_path):
    @dataclass
    class Local:
        count: int

    model = distad.register_detector(user_program.MeanDeviation)().fit(make_correlated(30, 2))
    for value, message in [
        (Local(1), "Local is not a stored type"),
        (Rows.from_values(np.eye(2)), "Rows is not a stored type"),
        (run_program, "a function cannot be written to a file"),
    ]:
        model.extra_ = value
        with pytest.raises(distad.InputError, match=message):
            model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_registered_detector_keeps_the_row_count_rule(tmp_path):
    model = distad.register_detector(user_program.MeanDeviation)().fit(make_correlated(4, 2))
    with pytest.raises(distad.InputError, match="fewer than 5 rows"):
        model.save(tmp_path / "model")
