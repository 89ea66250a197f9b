"""Reduces the tests of many overlapping windows to disjoint events."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.cross_site import robust
from distad.detectors.cross_site.base import compute_score

_CANDIDATES_PER_EVENT = 100

# The goodness of fit of a shift in each window, given column, length, sign and group.
FitFunction = Callable[[int, int, int, int], Floats]


class Shape(Enum):
    SHIFT = auto()  # The window's mean is above or below the baseline.
    STEP = auto()  # The means of its two halves differ.
    VARIANCE = auto()  # Its variance is increased.


@dataclass(frozen=True)
class WindowTest:
    """P-values of the windows of one `length` by first bucket, for one `sign` or `group`."""

    length: int
    p_values: Floats
    sign: int = 0
    group: int = 0
    shape: Shape = Shape.SHIFT


@dataclass(frozen=True)
class WindowEvent:
    column: int
    sign: int
    group: int
    start: int
    stop: int
    score: float
    shape: Shape

    @property
    def onset(self) -> int:
        return (self.start + self.stop) // 2 if self.shape is Shape.STEP else self.start

    def is_compatible(self, other: WindowEvent) -> bool:
        """Whether the two events can be merged."""
        own_key, other_key = ((e.column, e.sign, e.group, e.shape) for e in (self, other))
        return own_key == other_key and self.shape is (Shape.SHIFT if self.sign else Shape.VARIANCE)


def select_events(
    tests: list[tuple[int, WindowTest]],
    fit: FitFunction,
    bucket_count: int,
    limit: float,
    top: int | None,
) -> list[WindowEvent]:
    """Greedily select disjoint events: those above `limit`, and further ones up to `top`.

    A window that touches a better event extends it if compatible, and is suppressed otherwise.
    """
    events: list[WindowEvent] = []
    owners = np.full(bucket_count, -1)
    for window in _rank_candidates(tests, fit, limit, top):
        if window.score <= limit and len(events) >= (top or 0):
            break
        owner = owners[max(0, window.start - 1) : window.stop + 1].max()
        if owner < 0:
            events.append(
                _refine_bounds(window, fit, owners) if window.shape is Shape.SHIFT else window
            )
            owners[events[-1].start : events[-1].stop] = len(events) - 1
        elif window.score > limit:
            if window.is_compatible(events[owner]) and owners[window.start : window.stop].max() < 0:
                owners[window.start : window.stop] = len(events)
                events.append(window)
            else:
                events[owner] = replace(events[owner], score=max(window.score, events[owner].score))
    return _merge_adjacent(events, limit)


def _merge_adjacent(events: list[WindowEvent], limit: float) -> list[WindowEvent]:
    """Merge compatible significant events whose gap is shorter than both."""
    merged: list[WindowEvent] = []
    for event in sorted(events, key=lambda event: event.start):
        if (
            merged
            and event.is_compatible(last := merged[-1])
            and min(event.score, last.score) > limit
        ):
            shorter = min(event.stop - event.start, last.stop - last.start)
            if event.start - last.stop < shorter:
                merged[-1] = replace(last, stop=event.stop, score=max(event.score, last.score))
                continue
        merged.append(event)
    return merged


def _rank_candidates(
    tests: list[tuple[int, WindowTest]], fit: FitFunction, limit: float, top: int | None
) -> list[WindowEvent]:
    """Significant shifts by `fit`, then other shapes and the extras for `top` by score."""
    test_count = max(1, sum(int(robust.count_observed(test.p_values)) for _, test in tests))
    ranked = []
    for column, test in tests:
        scores = compute_score(test.p_values, test_count)
        significant_count = np.sum(scores > limit)
        extra_count = _CANDIDATES_PER_EVENT * (top or 0) if test.shape is Shape.SHIFT else 0
        best = np.argsort(-scores, kind="stable")[
            : min(robust.count_observed(scores), significant_count + extra_count)
        ]
        for index, start in enumerate(best):
            span = start, start + test.length
            window = WindowEvent(column, test.sign, test.group, *span, scores[start], test.shape)
            if index < significant_count and test.shape is Shape.SHIFT:
                ranked.append((1, fit(column, test.length, test.sign, test.group)[start], window))
            else:
                ranked.append((0, window.score, window))
    return [window for *_, window in sorted(ranked, key=lambda entry: entry[:2], reverse=True)]


def _refine_bounds(event: WindowEvent, fit: FitFunction, owners: Ints) -> WindowEvent:
    """Few lengths are tested, so optimise the bounds over the unassigned buckets nearby."""
    margin = (event.stop - event.start + 1) // 3
    choices = [
        (fit(event.column, stop - start, event.sign, event.group)[start], start, stop)
        for start in range(max(0, event.start - margin), event.start + margin + 1)
        for stop in range(max(start + 1, event.stop - margin), event.stop + margin + 1)
        if stop <= len(owners) and owners[start:stop].max() < 0
    ]
    _, start, stop = max(choices)
    return replace(event, start=start, stop=stop)
