"""Grouping of flags into incidents, with rules that limit the number of alerts.

Flags arrive one at a time in order of time, and no decision depends on a later flag, so the same
rules apply to tables and streams.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from distad.config.incidents import IncidentRules, Length, parse_duration
from distad.detectors.series.series import DAY
from distad.serialization.schemas import with_schema


@with_schema("Moment", "place=index time offset")
@dataclass(frozen=True)
class Moment:
    """A point's `index` in its series, and its `time` and UTC `offset` in microseconds."""

    index: int
    time: float
    offset: float = 0.0


@with_schema("Incident", "number first last status")
@dataclass
class Incident:
    """`status` is "too-short", then "raised" or "over-budget"."""

    number: int
    first: Moment
    last: Moment
    status: str = "too-short"


class IncidentTracker:
    """
    >>> incidents = IncidentTracker(IncidentRules(min_duration=2))
    >>> [incidents.add_flag("pump", Moment(index, index)).status for index in (3, 4, 9)]
    ['too-short', 'raised', 'too-short']
    """

    def __init__(self, rules: IncidentRules) -> None:
        self._budget = rules.budget
        self._min_duration = _split_length(rules.min_duration)
        self._cool_down = _split_length(rules.cool_down)
        self._latest: dict[Hashable, Incident] = {}
        self._raised: Counter[float] = Counter()
        self._count = 0

    def add_flag(self, series: Hashable, flag: Moment, end: Moment | None = None) -> Incident:
        """The incident that `flag` starts or joins.

        `end` is given if the flag covers an interval.
        """
        end, incident = end or flag, self._latest.get(series)
        if incident is None or not self._is_continuation(incident.last, flag):
            incident = self._latest[series] = Incident(self._count, flag, end)
            self._count += 1
        elif end.index > incident.last.index:
            incident.last = end
        first, last, (points, time) = incident.first, incident.last, self._min_duration
        is_long_enough = (
            last.index - first.index + 1 >= points and not last.time - first.time < time
        )
        if incident.status == "too-short" and is_long_enough:
            incident.status = "raised" if self._consume_budget(flag) else "over-budget"
        return incident

    def add_and_check_raised(self, series: Hashable, flag: Moment) -> bool:
        """Call `add_flag`, and return whether `flag` is the one that raises its incident."""
        earlier = self._latest.get(series)
        was_raised = earlier is not None and earlier.status == "raised"
        incident = self.add_flag(series, flag)
        return incident.status == "raised" and not (was_raised and incident is earlier)

    def _consume_budget(self, flag: Moment) -> bool:
        """Count an incident, and return whether its day is within budget.

        Untimed flags share a day.
        """
        if self._budget is None:
            return True
        day = math.inf if math.isnan(flag.time) else (flag.time + flag.offset) // DAY
        self._raised[day] += 1
        return self._raised[day] <= self._budget

    def dump_state(self) -> dict[str, Any]:
        return {"latest": self._latest, "raised": dict(self._raised), "count": self._count}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._latest, self._count = state["latest"], state["count"]
        self._raised = Counter(state["raised"])

    def _is_continuation(self, last: Moment, flag: Moment) -> bool:
        points, time = self._cool_down
        return flag.index - last.index <= points + 1 or flag.time - last.time <= time


def _split_length(length: Length) -> tuple[int, float]:
    return (0, parse_duration(length)) if isinstance(length, str) else (length, 0.0)
