"""One series of a stream under a `Sequential` detector, which learns at every point."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.config.stream import INCREMENTAL, PERIODIC, Schedule
from distad.detectors.online.periods import REFIT_FLAG_RATE
from distad.detectors.online.sequential import Sequential
from distad.serialization.schemas import build_object, dump_fields


@dataclass
class SeriesTracker:
    """`next_state` learns only the current period, and may replace `state` when that ends.

    The periodic policy always replaces it, and the others if the period's `flag_count` is high.
    The incremental policy creates a `next_state` only after such a period.
    """

    state: Any
    next_state: Any = None
    point_count: int = 0
    flag_count: int = 0

    def score_points(
        self, detector: Sequential, schedule: Schedule, values: Floats, times: Ints | None
    ) -> tuple[Floats, Ints]:
        """The signed scores and the kinds of `values`, which must be finite."""
        offset = self.point_count
        scores, kinds = np.empty(len(values)), np.zeros(len(values), np.int64)
        while (start := self.point_count - offset) < len(values):
            span = slice(start, start + schedule.every - self.point_count % schedule.every)
            points = values[span], None if times is None else times[span]
            fit = detector.advance(self.state, *points)
            if self.next_state is not None:
                detector.advance(self.next_state, *points)
            scores[span] = fit.compute_signed_scores(values[span])
            if fit.kinds is not None:
                kinds[span] = fit.kinds
            self.point_count += len(values[span])
            self.flag_count += int(np.count_nonzero(np.abs(scores[span]) > detector.limit))
            if self.point_count % schedule.every == 0:
                self._close_period(detector, schedule)
        if schedule.warm_up:
            scores[: max(0, schedule.warm_up - offset)] = np.nan
        return scores, kinds

    def _close_period(self, detector: Sequential, schedule: Schedule) -> None:
        is_stale = schedule.policy == PERIODIC or self.flag_count > REFIT_FLAG_RATE * schedule.every
        if is_stale and self.next_state is not None:
            self.state = self.next_state
        needs_next_state = schedule.policy != INCREMENTAL or (is_stale and self.next_state is None)
        self.next_state, self.flag_count = detector.start() if needs_next_state else None, 0

    def get_state(self) -> list[Any]:
        next_state = self.next_state and dump_fields(self.next_state)
        return [dump_fields(self.state), next_state, self.point_count, self.flag_count]

    @classmethod
    def from_state(cls, fields: list[Any], detector: Sequential) -> Self:
        state, next_state, *counts = fields
        build_state = partial(build_object, type(detector.start()))
        return cls(build_state(state), next_state and build_state(next_state), *counts)
