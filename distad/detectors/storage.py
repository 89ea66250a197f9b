"""Reading model files. Importing this module registers the schemas of all built-in detectors."""

import os
from pathlib import Path

import distad.detectors.registry  # noqa: F401
from distad.detectors.base import Detector
from distad.detectors.collective.sequence_model import SequenceDetector
from distad.detectors.model_file import MODEL_FORMAT
from distad.serialization.validation import require_valid


def read_model(path: str | os.PathLike[str]) -> Detector | SequenceDetector:
    """The model as it was saved. Call its `restore` before scoring."""
    with MODEL_FORMAT.open_value(Path(path).expanduser()) as model:
        require_valid(isinstance(model, Detector | SequenceDetector))
        require_valid(isinstance(model.limit_, float), isinstance(model.features_, tuple))
        require_valid(*(isinstance(name, str) for name in model.features_ + model.missing_sites_))
        require_valid(getattr(model, "n_features_in_", 1) == len(model.features_))
        model.check_parameters()
        model.validate_state(len(model.features_))
    return model
