"""The traits, base class and column roles of the collective detectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from distad.detectors.estimator import BaseDetector, with_parameters
from distad.detectors.traits import Traits
from distad.io.columns import Column, match_key
from distad.sites.dataset import ColumnRoles, resolve_columns


@dataclass(frozen=True, kw_only=True)
class CollectiveTraits(Traits):
    """`unit` names what is scored: "sequence", "region" or "node"."""

    unit: str
    family: str = "collective"
    unit_free: bool = False

    @property
    def strategies(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(super().strategies))


@with_parameters
class CollectiveDetector(BaseDetector, ABC):
    traits: ClassVar[CollectiveTraits]

    @abstractmethod
    def choose_columns(self, candidates: Sequence[Column], is_named: bool) -> tuple[str, ...]:
        """The columns to read, in role order.

        `is_named` is whether the user listed `candidates`.
        """


@dataclass(frozen=True, kw_only=True)
class CollectiveRoles(ColumnRoles):
    """Delegates feature selection to `detector`. With `key`, each row is one event."""

    detector: CollectiveDetector

    def choose_features(self, available: Sequence[Column]) -> tuple[str, ...]:
        excluded, by_name = self.list_excluded(available), {c.name: c for c in available}
        names = resolve_columns(self.columns, available, "--columns") or by_name
        candidates = [by_name[name] for name in names if name not in excluded]
        return self.detector.choose_columns(candidates, self.columns is not None)


def find_column(candidates: Sequence[Column], aliases: str) -> str | None:
    """The column that matches the earliest of the space-separated `aliases`, or None."""
    names = {match_key(column.name): column.name for column in candidates}
    return next((names[alias] for alias in aliases.split() if alias in names), None)
