"""The options of a stream, and the detector and columns that its first rows determine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.config.detection import DetectionConfig
from distad.config.incidents import IncidentRules
from distad.config.stream import Schedule
from distad.detectors.base import Detector
from distad.detectors.calibrated import DEFAULT_ALPHA, CalibratedDetector
from distad.detectors.online.sequential import Sequential
from distad.detectors.online.window_summary import is_streamable
from distad.detectors.registry import make_detector, select_detectors
from distad.detectors.series.base import SeriesDetector, adjust_alpha_for_columns
from distad.errors import InputError, require, require_between
from distad.io.columns import Column
from distad.pipeline.series.timeline import require_timestamps
from distad.serialization.schemas import with_schema
from distad.sites.dataset import ColumnRoles, resolve_columns
from distad.summaries.scores import HIGHEST_SCORE

# These options affect no model, so they may differ from those in a checkpoint.
_MUTABLE_OPTIONS = ("limit", "keep", "min_duration", "cool_down", "budget")


@with_schema(
    "Shape",
    "detector parameters columns features time key is_clock=has_timestamps kept=kept_columns "
    "text_columns shows_features",
)
@dataclass(frozen=True)
class Layout:
    """A stream's detector, and its columns as the data spells them. Alerts show `kept_columns`.

    `features` are those of the first rows. `text_columns` had text there, and any other column may
    become a feature later. With `shows_features`, alerts also show such late features.
    """

    detector: str
    parameters: dict[str, Any]
    columns: tuple[Column, ...]
    features: tuple[str, ...]
    time: str | None
    key: str | None
    has_timestamps: bool
    kept_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    shows_features: bool = False

    @property
    def first_column(self) -> str:
        """The first feature, or the first column of a stream that began with no feature."""
        return self.features[0] if self.features else self.columns[0].name

    def make_detector(self) -> Any:
        detector = make_detector(self.detector, **self.parameters)
        if isinstance(detector, Detector):
            return detector
        return adjust_alpha_for_columns(detector, max(1, len(self.features)))


@dataclass(frozen=True)
class Settings:
    """`options` are the keywords that a checkpoint stores. Without `rules`, every flag alerts."""

    options: dict[str, Any]
    roles: ColumnRoles
    rules: IncidentRules | None
    schedule: Schedule
    local: bool = True
    limit: float | None = None
    keep: str | Sequence[Any] | None = None

    @classmethod
    def from_arguments(
        cls, detector: Any, arguments: Mapping[str, Any], keywords: Mapping[str, Any]
    ) -> Self:
        """From the `arguments` of `watch` or `Stream`. `keywords` are the detector's parameters."""
        arguments = {name: _to_builtin(value) for name, value in arguments.items()}
        for name in ("label", "site_column", "context", "period", "joint", "top", "strategy"):
            require(keywords.get(name) is None, f"a stream takes no {name}")
        roles = ColumnRoles.from_arguments(arguments)
        has_categories = roles.categorical or keywords.get("categorical")
        require(not has_categories, "a stream takes no categories, so --categorical does not apply")
        schedule = Schedule.from_arguments(arguments)
        config = DetectionConfig.from_arguments(arguments)
        rules = IncidentRules.from_arguments(arguments)
        fields = {x: arguments[x] for x in ("local", "limit", "keep") if arguments[x] is not None}
        parameters = config.collect_parameters({**keywords, "seed": config.seed})
        parameters = {name: _to_builtin(value) for name, value in parameters.items()}
        require_between("--limit", fields.get("limit", 1), -np.inf, HIGHEST_SCORE / 2)
        if detector is not None:
            detector, parameters = resolve_detector(detector, parameters)
        elif unknown := parameters.keys() - {"alpha", "seed"}:
            raise InputError(f"name the --detector that has the parameter {min(unknown)!r}")
        options = {"detector": detector, "set": parameters, "time": roles.time, "key": roles.key}
        options |= {"columns": roles.columns, "ignore": roles.ignore, "local": True, **fields}
        options |= vars(schedule) | vars(rules) | vars(roles.reading)
        return cls(options, roles, None if rules == IncidentRules() else rules, schedule, **fields)

    def require_compatible(self, saved_options: dict[str, Any], path: str) -> None:
        """Raise if an option that affects the model differs from the checkpoint at `path`."""
        saved, current = ({**x, **x["set"], "set": None} for x in (saved_options, self.options))
        for name, value in saved.items():
            require(
                name in (*_MUTABLE_OPTIONS, *vars(self.roles.reading))
                or value == current.get(name),
                f"{path} was started with {name}={value!r}, not {current.get(name)!r}; "
                "give the same options, or another checkpoint",
            )

    def apply_alert_options(self, layout: Layout, shows_values: bool) -> Layout:
        """Check `rules` against `layout`, and apply `keep`. A restart may change both.

        With `shows_values`, alerts show the features unless `keep` is given.
        """
        rules = self.rules or IncidentRules()
        require(layout.time or not rules.needs_timestamps, "--budget and durations need --time")
        require_timestamps(layout.has_timestamps, rules)
        if self.keep is None:
            kept = layout.features if shows_values else ()
        elif self.keep == "all":
            kept = tuple(column.name for column in layout.columns)
        else:
            kept = resolve_columns(self.keep, layout.columns, "--keep")
        return replace(layout, kept_columns=kept, shows_features=shows_values and self.keep is None)


def resolve_detector(detector: Any, parameters: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and all the parameters of `detector`. Raises unless it supports streams."""
    model = make_detector(detector, **parameters)
    model.check_parameters()
    name = model.traits.name
    registered: dict[str, Any] = select_detectors(Detector, SeriesDetector)
    if not (_can_stream(model) and registered.get(name) is type(model)):
        supported = [other for other, cls in registered.items() if _can_stream(cls())]
        condition = " with these parameters" if name in supported else ""
        raise InputError(f"{name} cannot follow a stream{condition}; use {', '.join(supported)}")
    parameters = {key: _to_builtin(value) for key, value in model.get_params().items()}
    require(
        parameters.get("contamination") is None,
        "--contamination needs every score; for a stream, use --alpha or --limit",
    )
    require(
        not isinstance(model, CalibratedDetector) or model.alpha == DEFAULT_ALPHA,
        f"{model.traits.name} takes no --alpha in a stream; use --limit, or mahalanobis",
    )
    if parameters.get("robust", False) is None:
        parameters["robust"] = True
    return name, parameters


def _can_stream(model: Any) -> bool:
    return is_streamable(model) if isinstance(model, Detector) else isinstance(model, Sequential)


def _to_builtin(value: Any) -> Any:
    """Convert arrays and tuples to lists, so that `value` equals its copy in a checkpoint."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(_to_builtin, value)) if isinstance(value, list | tuple) else value
