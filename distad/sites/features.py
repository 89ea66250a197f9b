"""Choosing the features, and the type of each, from the columns' names and values."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from distad.errors import InputError, require
from distad.io.columns import Column, FeatureTypes, infer_role, match_key
from distad.io.profiles import TableProfile
from distad.sites.profiling import find_bands, find_counters, find_unique_texts
from distad.sites.roles import ColumnRoles
from distad.sites.sites import Sites
from distad.sites.surveys import ColumnFacts

_ADVICE = "to keep it, name it in --columns"
_COUNTER = f"it holds row numbers or serial numbers; {_ADVICE}"
_UNIQUE_TEXT = f"nearly all of its values differ; {_ADVICE}"


@dataclass(frozen=True)
class Features:
    """`roles` has the role of every column. `notes` say what was decided from values."""

    names: tuple[str, ...]
    types: FeatureTypes
    roles: dict[str, str]
    notes: list[str]

    @classmethod
    async def from_facts(
        cls, column_roles: ColumnRoles, tables: Sites, facts: ColumnFacts, profile: TableProfile
    ) -> Self:
        columns = facts.columns
        choice, named = _Choice(column_roles, columns), set(column_roles.list_categorical(columns))
        found = facts.dates
        dates = {c.name for c in columns if not c.numeric and match_key(c.name) in found}
        choice.update_columns(dates, numeric=True)
        mixed = set() if column_roles.fitted_types else set(facts.mixed) - named
        bands = await find_bands(tables, [n for n in choice.list_features() if n in mixed])
        choice.update_columns(bands, numeric=False)
        choice.exclude_features(
            {name: reason for name in dates if (reason := found[match_key(name)])}
            | {c.name: "it holds lists or binary data" for c in columns if c.is_opaque}
            | dict.fromkeys(facts.partial, "some files lack it")
        )
        texts = {column.name for column in choice.columns if not column.numeric}
        numbers = [
            name for name in choice.list_features() if name not in texts and name not in named
        ]
        if len(choice.list_features()) == 1 and column_roles.categories == "never":
            numbers = []  # The only feature stays, so no round is spent on it.
        counters = await find_counters(tables, profile, numbers)
        unique_texts = find_unique_texts(profile, texts)
        # This is how a file with an unknown separator reads.
        require(
            len(columns) > 1 or not unique_texts or column_roles.columns or named,
            f"the only column, {columns[0].name!r}, holds text that nearly always differs; name "
            "the character between the columns with --separator, or the column with --columns",
        )
        identifiers = [
            *choice.exclude_features(dict.fromkeys(counters, _COUNTER)),
            *choice.exclude_features(dict.fromkeys(unique_texts, _UNIQUE_TEXT)),
        ]
        names = choice.list_features()
        categories = named if column_roles.categories == "never" else named | texts
        types = column_roles.fitted_types or FeatureTypes(
            _find_indices(names, categories), _find_indices(names, dates - categories)
        )
        flags = {c.name for c in columns if c.is_boolean} & texts - named
        roles = {
            **{column.name: infer_role(column.name) or "unused" for column in columns},
            **dict.fromkeys(identifiers, "identifier"),
            **column_roles.map_named_roles(columns),
            **{name: "category" if name in texts else "number" for name in names},
            **{names[index]: "category" for index in types.categorical},
            **{names[index]: "date" for index in types.dates},
            **dict.fromkeys(flags.intersection(names), "flag"),
        }
        notes = [_describe_bands(name, name in names, column_roles) for name in bands]
        return cls(names, types, roles, notes + choice.notes)

    def list_numbers(self) -> list[str]:
        others = {*self.types.categorical, *self.types.dates}
        return [name for index, name in enumerate(self.names) if index not in others]


class _Choice:
    """The columns from which `selection` chooses, as their values correct them."""

    def __init__(self, roles: ColumnRoles, columns: Sequence[Column]) -> None:
        self._roles = roles
        self._features: tuple[str, ...] | None = None
        self.columns = columns
        self.notes: list[str] = []

    def list_features(self) -> tuple[str, ...]:
        if self._features is None:
            self._features = self._roles.choose_features(self.columns)
        return self._features

    def update_columns(self, names: Collection[str], **changes: Any) -> None:
        if names:
            self.columns = [replace(c, **changes) if c.name in names else c for c in self.columns]
            self._features = None

    def exclude_features(self, reasons: dict[str, str]) -> list[str]:
        """Leave out the default features in `reasons`, unless no other feature would remain."""
        if not reasons:
            return []
        columns, features = self.columns, self.list_features()
        self.update_columns(reasons, is_metadata=True)
        try:
            remaining = set(self.list_features())
        except InputError:
            self.columns, self._features = columns, features
            return []
        left_out = [name for name in features if name in reasons and name not in remaining]
        self.notes += [f"{name}: left out, because {reasons[name]}" for name in left_out]
        return left_out


def _describe_bands(name: str, is_feature: bool, roles: ColumnRoles) -> str:
    note = f"{name}: taken as categories, because it has few values and not all are numbers"
    if is_feature:
        return note
    takes_categories = roles.categories != "never"
    needed = "" if takes_categories else ", with a detector that takes categories"
    return f"{note}; {_ADVICE}{needed}"


def _find_indices(names: Sequence[str], members: set[str]) -> tuple[int, ...]:
    return tuple(index for index, name in enumerate(names) if name in members)
