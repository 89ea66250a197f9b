"""The role that the options and the detector give to each column."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distad.config.columns import ColumnOptions
from distad.config.parsing import ParseOptions
from distad.errors import require
from distad.io.columns import Column, FeatureTypes, abridge, list_default_features, resolve
from distad.io.context import SITE, ContextColumn


@dataclass(frozen=True, kw_only=True)
class ColumnRoles(ParseOptions, ColumnOptions):
    """How text is read, and the role of each column, with what a detector adds.

    `categories` says when columns that are not numeric are features: "never"; "if named", or if
    nothing else is; or "always". `takes_dates` makes dates features. `every_column` takes booleans
    as features too, and names that suggest an id, time or label. `finds_identifiers` leaves out
    default features by their values. `fitted_types` and `offsets` are a fitted model's, and hold
    whatever the data shows.
    """

    categories: str = "never"
    takes_dates: bool = False
    context_columns: tuple[str, ...] = ()
    every_column: bool = False
    finds_identifiers: bool = False
    fitted_types: FeatureTypes | None = None
    offsets: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_roles()

    @property
    def reading(self) -> ParseOptions:
        return ParseOptions.from_arguments(vars(self))

    def resolve_role(self, role: str, available: Sequence[Column]) -> str | None:
        """The data's own spelling of the column that has this role, if one has."""
        name, flag = getattr(self, role), f"--{role.replace('_', '-')}"
        if role == "time" and name is not None:
            return ",".join(self.list_time_columns(available))
        return None if name is None else resolve([name], available, flag)[0]

    def list_time_columns(self, available: Sequence[Column]) -> tuple[str, ...]:
        return resolve_columns(None if self.time is None else [self.time], available, "--time")

    def map_named_roles(self, available: Sequence[Column]) -> dict[str, str]:
        """The columns that the options ignore, or give another role than that of a feature."""
        times, key = self.list_time_columns(available), self.resolve_role("key", available)
        require(key not in times, "--time and --key must name different columns")
        label, site = (self.resolve_role(role, available) for role in ("label", "site_column"))
        ignored = resolve_columns(self.ignore, available, "--ignore")
        context = (ContextColumn.named(name, available) for name in self.context_columns)
        single = {label: "label", key: "key", site: "site"}
        return {
            **dict.fromkeys(ignored, "ignored"),
            **{column.name: "context" for column in context if column.rule != SITE},
            **dict.fromkeys(times, "time"),
            **{name: role for name, role in single.items() if name is not None},
        }

    def list_excluded(self, available: Sequence[Column]) -> set[str]:
        return set(self.map_named_roles(available))

    def list_categorical(self, available: Sequence[Column]) -> tuple[str, ...]:
        return resolve_columns(self.categorical, available, "--categorical")

    def choose_features(self, available: Sequence[Column]) -> tuple[str, ...]:
        excluded = self.list_excluded(available)
        if self.columns is None and self.every_column:
            takes_text = self.categories != "never"
            usable = (c for c in available if c.numeric or c.is_boolean or takes_text)
            candidates = tuple(column.name for column in usable if not column.is_metadata)
        elif self.columns is None:
            candidates = list_default_features(available, self.categories == "always")
            if self.categories == "if named" and excluded.issuperset(candidates):
                candidates = list_default_features(available, with_categories=True)
        else:
            candidates = resolve_columns(self.columns, available, "--columns")
        if added := [name for name in self.list_categorical(available) if name not in candidates]:
            candidates = (*candidates, *added)
            if self.columns is None:
                candidates = tuple(c.name for c in available if c.name in candidates)
        features = tuple(name for name in candidates if name not in excluded)
        require(
            features,
            f"no numeric feature among the columns {abridge([c.name for c in available])}; "
            "name the features with --columns"
            + (", or the character between them with --separator" if len(available) == 1 else ""),
        )
        return features


def resolve_columns(
    names: str | Iterable[Any] | None, available: Sequence[Column], option: str
) -> tuple[str, ...]:
    def split_names(name: Any) -> list[Any]:
        is_list = isinstance(name, str) and all(name != column.name for column in available)
        return name.split(",") if is_list else [name]

    items = [] if names is None else [names] if isinstance(names, str) else names
    return resolve([part for item in items for part in split_names(item)], available, option)
