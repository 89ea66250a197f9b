"""The stored name and fields of each type that a file may hold, and the registry of those types."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from distad.errors import InputError, make_printable, require
from distad.serialization.discovery import find_dataclasses, is_distad_module


class SchemaError(InputError):
    """A stored type or field is not one that this process declares."""


@dataclass(frozen=True)
class Schema:
    """`attributes` maps stored field names to attribute names. `optional` fields may be absent.

    With `is_open`, every other attribute whose name ends in `_` is stored under that name.
    A built-in detector also keeps the plain attributes that a user sets on it, such as `owner`.
    """

    cls: type
    name: str
    attributes: dict[str, str]
    optional: frozenset[str] = field(default_factory=frozenset)
    is_open: bool = False

    def dump_fields(self, value: Any) -> dict[str, Any]:
        """The stored fields of `value`. Attributes outside the schema are omitted."""
        state = value.__getstate__() or {}
        attributes = self._extend_attributes(state)
        fields = {name: state[attribute] for name, attribute in attributes if attribute in state}
        self._require_complete(fields)
        return fields

    def build_object(self, fields: dict[str, Any]) -> Any:
        """An instance with these stored fields. No constructor runs."""
        attributes = dict(self._extend_attributes(fields))
        if unknown := fields.keys() - attributes.keys():
            raise SchemaError(f"{self.name} has no field {_quote_name(min(unknown))}")
        self._require_complete(fields)
        value: Any = object.__new__(self.cls)
        # Keys are inserted in the order of the constructor, on which `vars(value)` callers rely.
        vars(value).update(dict.fromkeys(self._constructor_attributes))
        vars(value).update({attributes[name]: fields[name] for name in fields})
        return value

    @cached_property
    def _constructor_attributes(self) -> list[str]:
        stored = self.attributes.values()
        return [name for name in _list_field_names(self.cls) if name in stored]

    def _extend_attributes(self, names: Iterable[str]) -> list[tuple[str, str]]:
        declared = {*self.attributes, *self.attributes.values()}
        extra = [name for name in names if name not in declared and self._is_extension(name)]
        return [*self.attributes.items(), *((name, name) for name in extra)]

    def _is_extension(self, name: str) -> bool:
        if name.startswith("_"):
            return False
        if self.is_open:
            return name.endswith("_")
        return hasattr(self.cls, "traits") and not (name.endswith("_") or hasattr(self.cls, name))

    def _require_complete(self, fields: dict[str, Any]) -> None:
        """An unfitted detector has only its constructor's fields, and a fitted one has them all."""
        missing = self.attributes.keys() - self.optional - fields.keys()
        parameters = self._constructor_attributes
        if missing and all(self.attributes.get(name) in parameters for name in fields):
            missing = {name for name in missing if self.attributes[name] in parameters}
        if missing:
            raise SchemaError(f"{self.name} lacks the field {min(missing)!r}")


_SCHEMAS_BY_TYPE: dict[type, Schema] = {}
_SCHEMAS_BY_NAME: dict[str, Schema] = {}


def with_schema[Class: type](name: str = "", fields: str = "") -> Callable[[Class], Class]:
    """Declare how a dataclass is stored. `name` and the stored field names are the file format.

    `fields` extends those of the base classes, and is separated by spaces. An entry is `field`,
    `field=attribute` if the attribute has another name, either with `?` if it may be absent, or
    `-field` to drop an inherited one. A class with no `name` only declares fields to inherit.
    """

    def register_class(cls: Class) -> Class:
        _register_schema(cls, name, fields.split(), is_open=False)
        return cls

    return register_class


def register_inferred_schema(cls: type, name: str) -> None:
    """Give a user's detector a schema, unless it has one: its parameters and learned attributes."""
    if cls not in _SCHEMAS_BY_TYPE:
        _register_schema(cls, name, _list_field_names(cls), is_open=True)


def _register_schema(cls: type, name: str, entries: list[str], is_open: bool) -> None:
    attributes: dict[str, str] = {}
    optional: set[str] = set()
    # A direct base's schema already includes its own bases.
    for base in filter(None, map(_find_inherited_schema, reversed(cls.__bases__))):
        attributes |= base.attributes
        optional |= base.optional
    if is_open:  # A user's subclass need not set what the `_fit` of its base class sets.
        optional |= {key for key in attributes if attributes[key] not in entries}
        entries = [entry for entry in entries if entry not in attributes.values()]
    for entry in entries:
        stored_name, _, attribute = entry.removesuffix("?").partition("=")
        if entry.startswith("-"):
            del attributes[entry[1:]]
            continue
        attributes[stored_name] = attribute or stored_name
        if entry.endswith("?"):
            optional.add(stored_name)
    schema = Schema(cls, name, attributes, frozenset(optional), is_open)
    if name:
        owner = _SCHEMAS_BY_NAME.get(name, schema).cls
        require(
            (owner.__module__, owner.__name__) == (cls.__module__, cls.__name__),
            f"the name {name!r} is taken by {owner.__module__}.{owner.__name__}",
        )
        _SCHEMAS_BY_NAME[name] = schema
    _SCHEMAS_BY_TYPE[cls] = schema


def _find_inherited_schema(cls: type) -> Schema | None:
    return next((_SCHEMAS_BY_TYPE[base] for base in cls.__mro__ if base in _SCHEMAS_BY_TYPE), None)


def list_schemas() -> list[Schema]:
    return list(_SCHEMAS_BY_NAME.values())


class StoredTypes:
    """The types of one file: those with a schema, and the dataclasses of registered detectors.

    Such a dataclass is stored as `detector name/class name`, with all its fields.
    """

    is_persistent = True

    def __init__(self) -> None:
        self._inferred: dict[str, dict[str, Schema]] = {}

    def get_schema(self, cls: type) -> Schema:
        schema = _SCHEMAS_BY_TYPE.get(cls)
        if schema and schema.name:
            if schema.is_open:
                self._infer_schemas(schema.name)
            return schema
        # The detectors that this file already names take precedence.
        for owner in [*self._inferred, *(s.name for s in list_schemas() if s.is_open)]:
            for schema in self._infer_schemas(owner).values():
                if schema.cls is cls:
                    return schema
        if hasattr(cls, "traits"):
            raise SchemaError(f"pass {cls.__name__} to distad.register_detector first")
        raise SchemaError(
            f"{cls.__name__} is not a stored type of distad, nor a dataclass with a unique name "
            "that the module of a registered detector defines or imports"
        )

    def describe_object(self, value: Any) -> tuple[str, dict[str, Any]]:
        schema = self.get_schema(type(value))
        return schema.name, schema.dump_fields(value)

    def get_builder(self, type_name: str) -> Callable[[Any], Any]:
        if type_name in _SCHEMAS_BY_NAME:
            return _SCHEMAS_BY_NAME[type_name].build_object
        owner = type_name.rpartition("/")[0] or type_name
        if owner not in _SCHEMAS_BY_NAME:
            raise SchemaError(
                f"the detector {_quote_name(owner)} is not registered; import its class and pass "
                "it to distad.register_detector"
            )
        if type_name not in self._infer_schemas(owner):
            raise SchemaError(f"there is no dataclass {_quote_name(type_name)}")
        return self._inferred[owner][type_name].build_object

    def _infer_schemas(self, owner: str) -> dict[str, Schema]:
        if owner not in self._inferred:
            schema = _SCHEMAS_BY_NAME[owner]
            schemas = self._inferred[owner] = {}
            ambiguous = set()
            for cls in find_dataclasses([schema.cls] if schema.is_open else []):
                if not (is_distad_module(cls.__module__) or hasattr(cls, "traits")):
                    name, field_names = f"{owner}/{cls.__name__}", _list_field_names(cls)
                    if name in schemas:
                        ambiguous.add(name)
                    schemas[name] = Schema(cls, name, {key: key for key in field_names})
            for name in ambiguous:
                del schemas[name]
        return self._inferred[owner]


def dump_fields(value: Any) -> dict[str, Any]:
    """The stored fields of `value`, for a container that implies its type."""
    return StoredTypes().get_schema(type(value)).dump_fields(value)


def build_object[Value](cls: type[Value], fields: dict[str, Any]) -> Value:
    """The inverse of `dump_fields`."""
    return StoredTypes().get_schema(cls).build_object(fields)


def list_declared_values(value: Any) -> list[Any]:
    """The attributes of `value` that its schema declares."""
    state = vars(value)
    return [state[key] for key in _SCHEMAS_BY_TYPE[type(value)].attributes.values() if key in state]


def _list_field_names(cls: type) -> list[str]:
    return [entry.name for entry in dataclasses.fields(cls)]


def _quote_name(name: str) -> str:
    return repr(make_printable(name)[:80])
