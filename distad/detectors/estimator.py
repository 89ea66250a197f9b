"""What every kind of detector shares: traits, parameters and scikit-learn's estimator protocol.

The protocol is implemented here and not inherited, since importing scikit-learn would take a third
of a small job's time.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self, dataclass_transform

from distad.detectors.parameters import check_constraints
from distad.detectors.seeding import get_seed_parameters
from distad.detectors.traits import Traits
from distad.errors import require


@dataclass_transform(kw_only_default=True, eq_default=False)
def with_parameters[Model](cls: type[Model]) -> type[Model]:
    """Make a class's annotated fields its parameters, in the constructor scikit-learn expects."""
    return dataclasses.dataclass(kw_only=True, eq=False, repr=False)(cls)


@with_parameters
class BaseDetector:
    """The fields of a subclass are its parameters. Learned attributes end in `_`."""

    traits: ClassVar[Traits]
    payload_kind: ClassVar[str] = "model"

    def check_parameters(self) -> None:
        """Raise `InputError` for a parameter that violates the constraint in its annotation.

        An override adds conditions that span parameters, and calls `super().check_parameters()`.
        """
        check_constraints(self)

    @property
    def is_exact(self) -> bool:
        """Whether, with these parameters, every split gives the centralised result."""
        return self.traits.exact

    @property
    def context_columns(self) -> tuple[str, ...]:
        """The columns to read as each row's context, as `context=` names them."""
        return ()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name. With `deep`, also those of a wrapped detector, as `a__b`."""
        parameters: dict[str, Any] = {}
        for name in sorted(field.name for field in dataclasses.fields(self)):
            value = getattr(self, name)
            if deep and isinstance(value, BaseDetector):
                parameters |= {f"{name}__{k}": v for k, v in value.get_params().items()}
            parameters[name] = value
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters by the names that `get_params` gives."""
        self.require_parameters([key.partition("__")[0] for key in parameters])
        for key, value in sorted(parameters.items(), key=lambda item: "__" in item[0]):
            name, is_nested, inner_key = key.partition("__")
            if is_nested:
                getattr(self, name).set_params(**{inner_key: value})
            else:
                setattr(self, name, value)
        return self

    def require_parameters(self, names: Sequence[str]) -> None:
        accepted = [field.name for field in dataclasses.fields(self)]
        for name in names:
            require(
                name in accepted,
                f"{self.traits.name} has no parameter {name!r}; it has {', '.join(accepted)}",
            )

    def describe_settings(self) -> dict[str, Any]:
        """The parameters, for a summary."""
        return self.get_params() | get_seed_parameters(self)

    def clone_unfitted(self) -> Self:
        return dataclasses.replace(self, **get_seed_parameters(self))

    def __repr__(self) -> str:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params(deep=False).items()
            if repr(value) != repr(defaults[name])
        )
        return f"{type(self).__name__}({', '.join(changed)})"
