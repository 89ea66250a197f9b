"""A command's flags, derived from its function's keywords and their fields in `distad.config`."""

import json
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from inspect import getargs
from typing import Any, get_args

import click

from distad.config.base import Names
from distad.config.columns import ColumnOptions
from distad.config.detection import DetectionConfig, OutputOptions, Parameters
from distad.config.federation import FederationOptions
from distad.config.incidents import IncidentRules
from distad.config.parsing import ParseOptions
from distad.config.placement import PlacementOptions, SiteNames
lazy from distad.backends.processes import prepare_workers

type Decorator = Callable[[Any], Any]

_GROUPS = (
    DetectionConfig,
    OutputOptions,
    ColumnOptions,
    IncidentRules,
    ParseOptions,
    PlacementOptions,
    FederationOptions,
)
_JSON_SPELLINGS = {"true": "true", "false": "false", "none": "null", "inf": "Infinity"}

data = click.argument("data", nargs=-1, required=True)


def derive_options(
    function: Callable[..., Any],
    *own_groups: type,
    required: Collection[str] = (),
    repeatable: Collection[str] = (),
    excluded: Collection[str] = (),
) -> Decorator:
    """A flag for each keyword of `function` that is an option. `own_groups` come first."""
    groups = reversed((*own_groups, *_GROUPS))
    declared = {each.name: each for group in groups for each in fields(group) if each.metadata}
    # `inspect.signature` evaluates the annotations, and so triggers their lazy imports.
    keywords = getargs(function.__code__).args

    def add_options(command: Any) -> Any:
        for name in reversed(keywords):
            if name in declared and name not in excluded:
                command = _create_option(declared[name], name in required, name in repeatable)(
                    command
                )
        return command

    return add_options


def _create_option(field: Field[Any], is_required: bool, is_repeatable: bool) -> Decorator:
    flag, types = field.name.replace("_", "-"), set(get_args(field.type) or [field.type])
    settings: dict[str, Any] = {**field.metadata, "required": is_required}
    if types == {bool}:
        flag = f"no-{flag}" if field.default else flag
        settings |= {"is_flag": True, "flag_value": not field.default, "default": field.default}
    elif bool in types:
        flag, settings["default"] = f"{flag}/--no-{flag}", None
    elif Parameters in types:
        settings |= {"multiple": True, "callback": _parse_parameters}
    elif is_repeatable or types & {Names, SiteNames}:
        settings |= {"multiple": True, "callback": _collect_names}
    else:
        settings["type"] = next(
            (each for each in (int, float) if types - {type(None)} == {each}), str
        )
    if field.name == "workers":
        settings["callback"] = _prepare_workers
    return click.option(f"--{flag}", field.name, **settings)


def _collect_names(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    """The flag may be repeated, and each use may hold several names with commas between them."""
    return None if not given else given[0] if len(given) == 1 else list(given)


def _parse_parameters(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> Any:
    parameters = {}
    for setting in given:
        name, equals, text = setting.partition("=")
        if not equals:
            raise click.BadParameter(f"{setting!r} is not KEY=VALUE")
        try:
            parameters[name.strip()] = json.loads(_JSON_SPELLINGS.get(text.strip().lower(), text))
        except ValueError:
            parameters[name.strip()] = text
    return parameters


def _prepare_workers(context: click.Context, option: click.Parameter, count: int | None) -> Any:
    """The workers' libraries load while this process loads its own."""
    if count:
        prepare_workers()
    return count


def drop_unset(settings: dict[str, Any]) -> dict[str, Any]:
    """The options that were used; the library holds the defaults of the others."""
    return {name: value for name, value in settings.items() if value is not None}
