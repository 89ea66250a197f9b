"""The models of all segments as one set of arrays, whose first axis is the segment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.context.segments import Grouped
from distad.detectors.reasons import Reasons
from distad.io.rows import Rows
from distad.kernels.compiler import kernel
from distad.kernels.parallel import get_thread_count, map_parallel, split_range
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.modes import ModeCounts
from distad.summaries.moments import Moments, sum_products
from distad.summaries.scores import HIGHEST_SCORE

_CELLS_PER_THREAD = 1 << 18


@dataclass(frozen=True)
class Stack(ABC):
    """Segment `keys[i]` has the default limit `limits[i]`. Runs are those of `Grouped.runs`."""

    payload_kind: ClassVar[str] = "model"

    keys: Ints
    limits: Floats

    @abstractmethod
    def score(self, values: Floats, runs: Ints) -> Floats: ...

    @abstractmethod
    def compute_contributions(self, values: Floats, runs: Ints) -> Floats: ...

    @abstractmethod
    def fill(self, values: Floats, segment: int) -> Floats: ...

    @abstractmethod
    def validate_state(self, n_features: int) -> None: ...

    def slopes(self, limit: float, margin: float) -> Floats:
        return np.ones(len(self.keys))

    async def scores(self, grouped: Sites, pieces: object = None) -> Sites:
        return grouped.view(compute_scores, self)

    async def reasons(self, grouped: Sites) -> list[Reasons]:
        return await grouped.collect(_compute_reasons, self)

    async def make_portable(self) -> Self:
        return self

    def make_scorable(self, rows: Rows, runs: Ints) -> Floats:
        """The values, with missing cells and all cells of infinite rows imputed."""
        if rows.clean:
            return rows.values
        values = np.where(rows.mask_infinite()[:, None], np.nan, rows.values)
        incomplete = np.flatnonzero(np.isnan(values).any(axis=1))
        for segment, (first, stop) in zip(
            runs[:, 0], incomplete.searchsorted(runs[:, 1:]), strict=True
        ):
            if first < stop:
                values[incomplete[first:stop]] = self.fill(values[incomplete[first:stop]], segment)
        return replace(rows, values=values).values


def compute_scores(grouped: Grouped, stack: Stack) -> Floats:
    rows, runs = grouped.rows, grouped.runs(stack.keys)
    with np.errstate(over="ignore", invalid="ignore"):
        scores = np.fmin(stack.score(stack.make_scorable(rows, runs), runs), HIGHEST_SCORE)
    scores[rows.mask_infinite()] = HIGHEST_SCORE
    return scores


def _compute_reasons(grouped: Grouped, stack: Stack) -> Reasons:
    rows, runs = grouped.rows, grouped.runs(stack.keys)
    with np.errstate(over="ignore", invalid="ignore"):
        contributions = stack.compute_contributions(stack.make_scorable(rows, runs), runs)
    has_model = grouped.segments(stack.keys) >= 0
    return Reasons.from_contributions(
        rows.take(has_model), contributions[has_model & ~rows.mask_infinite()]
    )


def select_segments[Summary](summary: Summary, index: Ints | int) -> Summary:
    """A copy of the dataclass `summary`, with `index` applied to the first axis of its arrays."""
    fields = vars(summary).values()
    return type(summary)(*(x[index] if isinstance(x, np.ndarray) else x for x in fields))


def apply_to_runs(
    function: Callable[..., Any], values: Floats, runs: Ints, *arguments: Any
) -> None:
    """Call the kernel `function(values, batch, *arguments)` on batches of `runs`, in parallel."""
    batch_count = min(get_thread_count(), 1 + values.size // _CELLS_PER_THREAD)
    batches = split_range(len(runs), len(runs) // batch_count + (len(runs) % batch_count > 0))
    map_parallel(lambda span: function(values, runs[span], *arguments), batches)


@with_schema("SegmentMoments")
@dataclass(frozen=True)
class SegmentMoments(Moments):
    """`Moments` with a leading segment axis, under the name that model files have for them."""

    @classmethod
    def from_segments(cls, grouped: Grouped, keys: Ints, full: bool) -> Self:
        """The rows must have no missing values."""
        values, runs = grouped.rows.values, grouped.runs(keys)
        column_count = values.shape[1]
        count = np.zeros((len(keys), 1))
        origin, sums = np.zeros((2, len(keys), column_count))
        count[runs[:, 0], 0] = runs[:, 2] - runs[:, 1]
        scatter = np.zeros((len(keys), column_count if full else 1, column_count))
        apply_to_runs(_sum_runs, values, runs, full, origin, sums, scatter)
        moments = cls.from_sums(count, origin, sums, scatter if full else scatter[:, 0])
        modes = ModeCounts.from_runs(values, runs, len(keys)) if full else None
        return replace(moments, modes=modes)


@kernel()
def _sum_runs(
    values: Floats, runs: Ints, full: bool, origins: Floats, sums: Floats, scatters: Floats
) -> None:
    for segment, start, stop in runs:
        # Close enough to the mean to avoid cancellation, and exact for a constant column.
        sample_rows = range(start, stop, 1 + (stop - start) // 16)
        for column in range(values.shape[1]):
            first, total = values[start, column], 0.0
            for row in sample_rows:
                total += values[row, column] - first
            origins[segment, column] = first + total / len(sample_rows)
        sum_products(values, start, stop, origins[segment], full, sums[segment], scatters[segment])
