"""A neighbour model that travels with its rows, as data-exchange needs."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from distad.arrays import Floats
from distad.detectors.interface import ScoreQuery
from distad.detectors.reasons import Reasons
from distad.io.rows import Rows
from distad.neighbours.metric import Metric
from distad.neighbours.reference import Reference
from distad.sites import Sites, run
from distad.summaries.scores import Scored
from distad.summaries.standardiser import Standardiser


@dataclass(frozen=True)
class Portable:
    """A model together with its rows, which each site scores against alone.

    `detector` is a `NeighbourDetector`, whose module imports this one.
    """

    payload_kind: ClassVar[str] = "model"

    detector: Any
    points: Rows
    notes: Floats | None
    metric: Metric
    units: Standardiser

    async def scores(self, rows: Sites, need: ScoreQuery | None = None) -> Sites:
        return rows.map(_score_alone, self)

    async def reasons(self, rows: Sites) -> Reasons:
        return Reasons.join(await rows.collect(_explain_alone, self))

    def unpack(self) -> Any:
        detector, points = copy.copy(self.detector), Sites.holding(self.points)
        notes = None if self.notes is None else points.view(_select_notes, self.notes)
        detector._fitted_rows = None
        detector._attach(Reference(points, self.metric, self.units), notes)
        return detector


def _select_notes(points: Rows, notes: Floats) -> Rows:
    return replace(points, values=notes[points.ids])


def _score_alone(rows: Rows, model: Portable) -> Scored:
    detector = model.unpack()
    scores = run(detector._compute_all_scores(Sites.holding(rows, detector._get_scoring_session())))
    return Scored(rows.ids, scores)


def _explain_alone(rows: Rows, model: Portable) -> Reasons:
    detector = model.unpack()
    reasons = run(detector.reasons(Sites.holding(rows, detector._get_scoring_session())))
    return replace(reasons, ids=rows.ids)
