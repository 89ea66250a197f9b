"""Constraints on a detector's parameters, declared as `name: Annotated[type, constraint]`.

None is valid if the type includes it. A subclass that declares a parameter again inherits its
constraints, unless it gives others.
"""

from abc import ABC, abstractmethod
from annotationlib import Format, call_evaluate_function
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache
from types import NoneType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin, get_type_hints

from distad.detectors.seeding import RandomStateLike, check_random_state
from distad.errors import require, require_between, require_choice, require_count


class Constraint(ABC):
    @abstractmethod
    def check_value(self, name: str, value: Any) -> None:
        """Raise `InputError` if `value` is invalid for the parameter `name`."""


@dataclass(frozen=True)
class Count(Constraint):
    """An integer from `minimum` to `maximum`, inclusive."""

    minimum: int
    maximum: int | None = None

    def check_value(self, name: str, value: Any) -> None:
        require_count(name, value, self.minimum, self.maximum)


@dataclass(frozen=True)
class Between(Constraint):
    """A number with `low < value <= high`."""

    low: float
    high: float

    def check_value(self, name: str, value: Any) -> None:
        require_between(name, value, self.low, self.high)


@dataclass(frozen=True, eq=False)
class Choice(Constraint):
    """One of the strings in `options`."""

    options: Collection[str]

    def check_value(self, name: str, value: Any) -> None:
        require_choice(name, value, tuple(self.options))


@dataclass(frozen=True)
class Check(Constraint):
    """A value for which `function(name, value)` raises no `InputError`."""

    function: Callable[[str, Any], None]

    def check_value(self, name: str, value: Any) -> None:
        self.function(name, value)


def _check_boolean(name: str, value: Any) -> None:
    require(value in (True, False), f"{name} must be true or false")


type Boolean = Annotated[bool, Check(_check_boolean)]
type Rate = Annotated[float, Between(0, 0.5)]
type Seed = Annotated[RandomStateLike, Check(lambda _, value: check_random_state(value))]


def check_constraints(detector: Any) -> None:
    """Raise `InputError` for the first parameter that violates a declared constraint."""
    detector_class: type = type(detector)
    for name, (constraints, is_optional) in _collect_constraints(detector_class).items():
        value = getattr(detector, name)
        if not (is_optional and value is None):
            for constraint in constraints:
                constraint.check_value(name, value)


@cache
def _collect_constraints(detector_class: type) -> dict[str, tuple[list[Constraint], bool]]:
    """For each constrained parameter, its constraints and whether None is valid."""
    declared: dict[str, tuple[list[Constraint], bool]] = {}
    for base in reversed(detector_class.__bases__):
        declared |= _collect_constraints(base)
    # FORWARDREF tolerates names that are imported only for type checking.
    hints = get_type_hints(detector_class, include_extras=True, format=Format.FORWARDREF)
    for name, hint in hints.items():
        parts = list(_flatten_hint(hint))
        if constraints := [part for part in parts if isinstance(part, Constraint)]:
            declared[name] = constraints, any(part is NoneType for part in parts)
    return declared


def _flatten_hint(hint: Any) -> Iterator[Any]:
    """The union members and the metadata of `hint`, with type aliases expanded."""
    if isinstance(hint, TypeAliasType):
        yield from _flatten_hint(call_evaluate_function(hint.evaluate_value, Format.FORWARDREF))
    elif get_origin(hint) in (Annotated, Union):
        for argument in get_args(hint):
            yield from _flatten_hint(argument)
    else:
        yield hint
