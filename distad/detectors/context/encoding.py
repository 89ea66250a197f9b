"""A context as standardised numbers, with a column for each common category."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.context.base import get_context, require_alike
from distad.errors import require
from distad.io.rows import Context, Rows
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.categories import Categories
from distad.summaries.moments import Moments
from distad.summaries.standardiser import Standardiser

MAX_LEVELS = 64
_MIN_IN_LEVEL = 10
# An empty cell lies this many deviations from the mean, so it is a context of its own.
_EMPTY = -8.0
_FARTHEST = 1e6


@with_schema("Encoding", "columns")
@dataclass(frozen=True)
class Encoding:
    """For each column: the hashes of its common categories, or how to standardise it."""

    columns: tuple[Ints | Standardiser, ...]

    @classmethod
    async def from_rows(cls, rows: Sites) -> Self:
        columns: list[Ints | Standardiser] = []
        for summary in await rows.reduce(_summarise_columns):
            if isinstance(summary, Moments):
                is_known = summary.count and not summary.constant[0]
                identity = Standardiser(summary.origin, np.zeros(1), np.ones(1))
                columns.append(
                    summary.build_standardiser().round_digits() if is_known else identity
                )
                continue
            columns.append(levels := summary.keys[summary.tally.counts >= _MIN_IN_LEVEL])
            require(
                not summary.dropped and len(levels) <= MAX_LEVELS,
                f"conditional takes a text context of up to {MAX_LEVELS} categories; "
                "with more, use --context with gmm or another detector",
            )
        return cls(tuple(columns))

    def get_source_columns(self) -> Ints:
        """For each encoded column, the index of the context column that it encodes."""
        widths = [1 if isinstance(c, Standardiser) else len(c) + 1 for c in self.columns]
        return np.repeat(np.arange(len(widths)), widths)

    @property
    def width(self) -> int:
        return len(self.get_source_columns())

    @property
    def freedom(self) -> int:
        """The directions in which rows of the same categories can differ."""
        return max(1, sum(isinstance(c, Standardiser) for c in self.columns))

    @property
    def n_combinations(self) -> int:
        levels = (len(c) + 1 for c in self.columns if not isinstance(c, Standardiser))
        return min(MAX_LEVELS, math.prod(levels))

    def __call__(self, context: Context) -> Floats:
        require_alike(context, [not isinstance(c, Standardiser) for c in self.columns])
        blocks = []
        for line, column in zip(context.values.T[:, :, None], self.columns, strict=True):
            if isinstance(column, Standardiser):
                standard = column(line.clip(-1e150, 1e150)).clip(-_FARTHEST, _FARTHEST)
                blocks.append(np.nan_to_num(standard, nan=_EMPTY))
            else:
                is_level = line == column
                # Far enough apart that k-means separates the categories before anything else.
                blocks.append(4.0 * np.column_stack([is_level, ~is_level.any(axis=1)]))
        return np.hstack(blocks)


def _summarise_columns(rows: Rows) -> tuple[Categories | Moments, ...]:
    context = get_context(rows)
    lines = (Rows.from_values(line[:, None]) for line in context.values.T)
    return tuple(
        Categories.from_columns(replace(line, categorical=(0,)))[0]
        if is_hashed
        else Moments.from_rows(line.drop_incomplete())
        for line, is_hashed in zip(lines, context.is_hashed, strict=True)
    )
