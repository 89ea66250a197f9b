"""Rows as detectors see them: a float matrix, and each row's identity."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from distad.arrays import Bools, Floats, Ints, locate
from distad.kernels.parallel import limit_blas_threads
from distad.serialization.schemas import with_schema

# Sums of squares of anything larger overflow, so such a value counts as infinite.
MAX_VALUE = 1e140


@with_schema("Context", "values is_hashed bins")
@dataclass(frozen=True)
class Context:
    """Each row's context: numbers, or hashes of categories. `bins` were asked for, or are 0."""

    values: Floats
    is_hashed: tuple[bool, ...]
    bins: tuple[int, ...]

    def __getitem__(self, rows: Ints | Bools | slice) -> Context:
        return Context(self.values[rows], self.is_hashed, self.bins)

    def columns(self, span: slice) -> Context:
        return Context(self.values[:, span], self.is_hashed[span], self.bins[span])


@dataclass(frozen=True)
class Rows:
    """`ids` ascend: each is a row's position in the concatenation of all sites.

    `clean` promises that no value is missing or infinite. The `categorical` columns hold a hash
    of each category in place of a number, and the `dates` columns hold seconds since 1970.
    """

    payload_kind: ClassVar[str] = "rows"

    values: Floats
    ids: Ints
    clean: bool
    categorical: tuple[int, ...] = ()
    context: Context | None = None
    dates: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        # A read-only view guards the user's array, and gives the kernels one type to compile.
        view = self.values.view()
        view.flags.writeable = False
        object.__setattr__(self, "values", view)

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def from_values(
        cls,
        values: Floats,
        first_id: int = 0,
        categorical: tuple[int, ...] = (),
        dates: tuple[int, ...] = (),
    ) -> Self:
        ids = np.arange(first_id, first_id + len(values))
        return cls(values, ids, _is_clean(values), categorical, dates=dates)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        values = np.concatenate([part.values for part in parts])
        ids = np.concatenate([part.ids for part in parts])
        contexts = [part.context.values for part in parts if part.context]
        context = parts[0].context and replace(parts[0].context, values=np.concatenate(contexts))
        clean = all(part.clean for part in parts)
        return cls(values, ids, clean, parts[0].categorical, context, parts[0].dates)

    def take(self, which: Ints | Bools | slice) -> Rows:
        context = self.context and self.context[which]
        values, ids = self.values[which], self.ids[which]
        return Rows(values, ids, self.clean, self.categorical, context, self.dates)

    def select(self, ids: Ints) -> Rows:
        """Those of the ascending `ids` that are here."""
        return self.take(locate(ids, self.ids)[1])

    def mask_infinite(self) -> Bools:
        if self.clean:
            return np.zeros(len(self), bool)
        return np.any(np.abs(self.values) > MAX_VALUE, axis=1)

    def mask_incomplete(self) -> Bools:
        if self.clean:
            return np.zeros(len(self), bool)
        return np.any(np.isnan(self.values), axis=1)

    def drop_infinite(self) -> Rows:
        return self if self.clean else self.take(~self.mask_infinite())

    def drop_incomplete(self) -> Rows:
        """The rows with no missing or infinite value."""
        if self.clean:
            return self
        usable = ~(self.mask_infinite() | self.mask_incomplete())
        return replace(self.take(usable), clean=True)

    def filled(self, centre: Floats) -> Rows:
        """The finite rows, with `centre` in their empty cells."""
        return self.fill_with(lambda values: np.where(np.isnan(values), centre, values))

    def fill_with(self, fill: Callable[[Floats], Floats]) -> Rows:
        """The finite rows, with the values of the incomplete ones replaced by `fill(values)`."""
        if self.clean:
            return self
        rows = self.drop_infinite()
        values, incomplete = rows.values.copy(), rows.mask_incomplete()
        values[incomplete] = fill(values[incomplete])
        return replace(rows, values=values, clean=True)


def _is_clean(values: Floats) -> bool:
    is_contiguous = values.flags.c_contiguous or values.flags.f_contiguous
    lines = [values.ravel("K")] if is_contiguous else values.T
    with np.errstate(over="ignore", invalid="ignore"), limit_blas_threads():
        return all(line @ line <= MAX_VALUE**2 for line in lines)
