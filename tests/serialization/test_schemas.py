"""Schemas match their classes, and files that do not match a schema are refused."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import distad
import distad.streaming.watcher
from distad.backends.tasks import list_parts
from distad.detectors.base import Detector
from distad.detectors.collective.sequence_model import SequenceDetector
from distad.detectors.context.base import ContextDetector
from distad.detectors.estimator import BaseDetector
from distad.detectors.registry import select_detectors
from distad.serialization import schemas
from distad.serialization.schemas import StoredTypes, list_schemas, with_schema
from tests.helpers import POINT_DETECTORS, adapt_rows_to_detector, as_frame, with_outliers
from tests.serialization.headers import read_header, replace_header

TESTS = Path(__file__).parents[1]
# Attributes that refer to partitions, or that a loaded model recomputes or does not need.
TRANSIENT = {
    *("_origin", "_seed_parameters", "_fitted", "_fitted_rows", "_table", "_site_references"),
    *("_allows_imputer", "_imputed", "_known", "_reference", "_means", "_medians", "_rule"),
}


def assert_attributes_match_schema(value):
    if dataclasses.is_dataclass(value):
        schema = StoredTypes().get_schema(type(value))
        assert vars(value).keys() - TRANSIENT <= set(schema.attributes.values()), schema.name
        value = schema.dump_fields(value)  # This raises if a declared attribute is missing.
    for part in list_parts(value):
        assert_attributes_match_schema(part)


@pytest.mark.parametrize("schema", list_schemas(), ids=lambda schema: schema.name)
def test_a_schema_declares_every_dataclass_field(schema):
    fields = {field.name for field in dataclasses.fields(schema.cls)}
    required = {schema.attributes[name] for name in schema.attributes.keys() - schema.optional}
    assert fields <= required if issubclass(schema.cls, BaseDetector) else fields == required
    assert schema.name == getattr(getattr(schema.cls, "traits", None), "name", schema.name)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *((name, {}) for name, cls in POINT_DETECTORS.items() if issubclass(cls, Detector)),
        *((name, {"context": "kind"}) for name in ("zscore", "pca", "histogram", "iqr", "knn")),
        ("pca", {"rank": 2}),
        ("histogram", {"ranges": [0, 99]}),
    ],
)
@pytest.mark.parametrize("has_missing_values", [False, True])
def test_a_fitted_detector_has_the_attributes_of_its_schema(name, parameters, has_missing_values):
    frame = as_frame(adapt_rows_to_detector(name, with_outliers(120, 3)))
    frame["kind"] = frame.index % 2
    if has_missing_values:
        frame.iloc[::5, 1] = np.nan
    if issubclass(POINT_DETECTORS[name], ContextDetector):
        parameters = {"context": "c0"}
    assert_attributes_match_schema(distad.make_detector(name, **parameters).fit(frame))


@pytest.mark.parametrize("name", select_detectors(SequenceDetector))
def test_a_sequence_detector_has_the_attributes_of_its_schema(name):
    sequences = np.random.default_rng(0).integers(4, size=(30, 8)).tolist()
    assert_attributes_match_schema(distad.make_detector(name).fit(sequences))


def test_renaming_a_class_and_a_field_keeps_the_stored_form(monkeypatch):
    monkeypatch.setattr(schemas, "_SCHEMAS_BY_NAME", {})
    monkeypatch.setattr(schemas, "_SCHEMAS_BY_TYPE", {})

    @with_schema("Extremes", "least=minimum greatest=maximum")
    @dataclasses.dataclass
    class MinMax:
        minimum: int
        maximum: int

    types, fields = StoredTypes(), {"greatest": 2, "least": 1}
    assert types.describe_object(MinMax(1, 2)) == ("Extremes", fields)
    restored = types.get_builder("Extremes")(fields)
    assert list(vars(restored).items()) == [("minimum", 1), ("maximum", 2)]


@pytest.mark.parametrize(
    ("change_fields", "message"),
    [
        (lambda fields: fields.update(predict=1), "zscore has no field 'predict'"),
        (lambda fields: fields.pop("cutoff"), "zscore lacks the field 'cutoff'"),
        (lambda fields: fields.pop("n_varying_"), "zscore lacks the field 'n_varying_'"),
        (lambda fields: fields["_moments"]["@Moments"].pop("modes"), "lacks the field 'modes'"),
        (lambda fields: fields.pop("limit_"), "is damaged"),
    ],
)
def test_unknown_and_missing_fields_are_refused(change_fields, message, tmp_path):
    path = tmp_path / "model"
    distad.fit(with_outliers(50, 2), "zscore", model=path)
    header = json.loads(read_header(path.read_bytes()))
    change_fields(header["@zscore"])
    path.write_bytes(replace_header(path.read_bytes(), header))
    with pytest.raises(distad.InputError, match=message):
        distad.load(path)


def test_an_attribute_that_the_user_set_is_kept(tmp_path):
    content = (TESTS / "models" / "v1" / "zscore.distad").read_bytes()
    header = read_header(content).replace(b'["cutoff",', b'["owner","plant 7"],["cutoff",')
    (tmp_path / "old").write_bytes(replace_header(content, header))
    distad.load(tmp_path / "old").save(tmp_path / "new", allow_rows=True)
    assert distad.load(tmp_path / "new").owner == "plant 7"


def test_a_checkpoint_with_an_unknown_model_field_is_refused(tmp_path):
    content = (TESTS / "checkpoints" / "v1" / "zscore").read_bytes()
    header = read_header(content).replace(b'"n_varying_"', b'"other_"')
    (tmp_path / "state").write_bytes(replace_header(content, header))
    with pytest.raises(distad.InputError, match="zscore has no field 'other_'"):
        distad.Stream.load(tmp_path / "state")


def test_the_checkpoint_module_imports_every_stored_type():
    program = (
        "import distad.streaming.checkpoint, distad.serialization.schemas as schemas;"
        "print(*(schema.name for schema in schemas.list_schemas()))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=TESTS.parent)
    assert set(output.split()) == {schema.name for schema in list_schemas()}
