"""Converting the headers of format 1 files to the current format."""

from typing import Any

_TAGS = {"array": "a", "objects": "o", "tuple": "t", "dict": "d"}
# The learned attributes of `auto`, which are now the fields of one object.
_AUTO_STATE = ("ellipsoid", "prototypes", "medians", "spreads")
_DEFAULT_ALPHA = {"alpha": 0.002}

# Format 1 names a type by its class. Each entry has the stored name, and the header nodes of the
# fields that were added later. A class that is not listed has its class name as its stored name.
_FORMAT_1_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    **{
        class_name: (class_name.lower(), {})
        for class_name in (
            *("Dixon", "ESD", "GMM", "Grubbs", "Hampel", "IQR", "Likelihood", "Mahalanobis"),
            *("MCD", "PCA", "ZScore"),
        )
    },
    **{
        class_name: (class_name.lower(), _DEFAULT_ALPHA)
        for class_name in (
            *("Autoencoder", "DBSCAN", "ECOD", "Entropy", "Histogram", "KMeans", "KNN", "LOF"),
        )
    },
    "Auto": ("auto", {"novelty": False}),
    "ChiSquare": ("chi-square", {}),
    "HalfSpaceTrees": ("half-space-trees", _DEFAULT_ALPHA),
    "IsolationForest": ("iforest", _DEFAULT_ALPHA),
    "Column": ("Column", {"is_boolean": False, "is_metadata": False, "is_opaque": False}),
    # `migrate_cursors` derives these fields, for each cursor whose `content` is None.
    "Mark": ("Mark", {"content": None, "rotated_from": "", "live_mtime_ns": 0, "is_closed": False}),
    "Shape": ("Shape", {"text_columns": {"t": []}, "shows_features": False}),
    "Prototypes": ("Prototypes", {"bisection_count": 14}),
    "Moments": ("Moments", {"modes": None}),
}
# The root of a model file has the stored name of its detector, and not the class name.
_FORMAT_1_TYPES |= {entry[0]: entry for entry in _FORMAT_1_TYPES.values()}


def migrate_header(node: Any) -> Any:
    """A format 1 header node in the current format. The arrays keep their order."""
    match node:
        case list():
            return [migrate_header(item) for item in node]
        case {"object": [_, class_name, fields]}:
            type_name, defaults = _FORMAT_1_TYPES.get(class_name, (class_name, {}))
            fields = {name: migrate_header(field) for name, field in fields.items()}
            if type_name == "auto" and "ellipsoid_" in fields:
                state = {name: fields.pop(f"{name}_") for name in _AUTO_STATE}
                fields["model_"] = {"@DistanceSum": state}
            return {
                f"@{type_name}": fields | {k: v for k, v in defaults.items() if k not in fields}
            }
        case dict():
            return {_TAGS[tag]: migrate_header(content) for tag, content in node.items()}
    return node


def migrate_model_header(header: Any) -> Any:
    """The root of a format 1 model is a dict, with the name of the innermost detector."""
    root = dict(header["dict"])
    fields = dict(root["state"]["dict"])
    type_name = "contextual" if "segmenter_" in fields else root["detector"]
    return migrate_header({"object": [None, type_name, fields]})
