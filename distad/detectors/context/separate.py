"""A model of its own for each segment. The fits share their rounds."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.base import Detector
from distad.detectors.calibrated import CalibratedDetector
from distad.detectors.calibration import ScoreTail
from distad.detectors.context.census import (
    Census,
    collect_own_census,
    count_by_partition,
    disclose_census,
)
from distad.detectors.context.segments import Grouped
from distad.detectors.reasons import Reasons
from distad.detectors.thresholds import CALIBRATION_ROWS
from distad.errors import TooFewRows
from distad.io.rows import Rows
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.sites import Sites, gather
from distad.summaries.scores import Scored

_ORDINARY_TAIL_FRACTION = 0.3


@with_schema("Separate", "keys limits margins models")
@dataclass(frozen=True)
class Separate:
    """`models[i]`, whose default limit is `limits[i]`, is for the segment `keys[i]`.

    Its ordinary scores lie `margins[i]` below that limit.
    """

    keys: Ints
    limits: Floats
    margins: Floats
    models: tuple[Any, ...]

    @classmethod
    async def fit(
        cls, detector: Detector, grouped: Sites, census: Census, keys: Ints
    ) -> tuple[Self, list[Sites]]:
        """Also gives each model's rows, by which a neighbour model knows its own."""
        pieces = await cut_renumbered(grouped, census, keys)
        fits = await gather(*(_fit_segment(detector, piece) for piece in pieces))
        kept = np.flatnonzero([fit is not None for fit in fits])
        models, limits, margins = (tuple(fits[index][part] for index in kept) for part in range(3))
        separate = cls(keys[kept], np.array(limits), np.array(margins), models)
        return separate, [pieces[index] for index in kept]

    def compute_fingerprint(self) -> str:
        """A hash of the segments' keys and of their rows, which does not depend on the split."""
        parts = "".join(part for model in self.models for part in model._parts)
        return hashlib.sha256(self.keys.tobytes() + parts.encode()).hexdigest()[:32]

    def slopes(self, limit: float, margin: float) -> Floats:
        """Factors that give each model this margin, unless it has this limit already."""
        min_margin = 1e-6 * (1 + abs(limit))
        is_kept = (np.abs(self.limits - limit) < min_margin) | (
            np.minimum(self.margins, margin) < min_margin
        )
        return np.where(is_kept, 1, margin / np.maximum(self.margins, min_margin))

    async def scores(self, grouped: Sites, pieces: list[Sites] | None = None) -> Sites:
        """Partitions of arrays in the order of the grouped rows, for those that have a model."""
        pairs = await self._pair_with_rows(grouped, pieces)
        scored = await gather(*(model.scores(piece) for model, piece in pairs))
        return grouped.join(_order_by_group, scored, self.keys)

    async def reasons(self, grouped: Sites) -> list[Reasons]:
        return await gather(*(m.reasons(piece) for m, piece in await self._pair_with_rows(grouped)))

    async def make_portable(self) -> Separate:
        return replace(self, models=tuple(await gather(*(m.make_portable() for m in self.models))))

    async def _pair_with_rows(
        self, grouped: Sites, pieces: list[Sites] | None = None
    ) -> list[tuple[Any, Sites]]:
        pieces = pieces or split_segments(grouped, await collect_own_census(grouped), self.keys)
        return [pair for pair in zip(self.models, pieces, strict=True) if pair[1].partitions]

    def validate_state(self, n_features: int) -> None:
        require_shape((len(self.models),), self.keys, self.limits, self.margins)
        for model in self.models:
            model.check_parameters()
            model.validate_state(n_features)


async def cut_renumbered(grouped: Sites, census: Census, keys: Ints) -> list[Sites]:
    """Each segment's rows, as if the segment were all of the data."""
    return split_segments(
        grouped, await disclose_census(grouped, census, keys), keys, renumbered=True
    )


def split_segments(
    grouped: Sites, census: Census, keys: Ints, renumbered: bool = False
) -> list[Sites]:
    """Each segment's rows. In a federation, every site keeps a partition, even an empty one."""
    pieces, is_required = [], np.zeros(len(grouped.partitions), bool)
    if grouped.session.federation is not None:
        sites = [partition.site for partition in grouped.partitions]
        is_required[list(map(sites.index, grouped.names))] = True
    for key, counts in zip(keys.tolist(), count_by_partition(census, keys), strict=True):
        is_kept = (counts > 0) | is_required
        lengths = counts[is_kept]
        firsts = (np.cumsum(lengths) - lengths).tolist() if renumbered else [None] * len(lengths)
        piece = grouped.filter_partitions(is_kept).address(
            _extract_segment, [(key, first) for first in firsts]
        )
        pieces.append(piece.numbered(lengths.tolist()) if renumbered else piece)
    return pieces


def _extract_segment(grouped: Grouped, message: tuple[int, int | None]) -> Rows:
    key, first = message
    bounds = [grouped.keys.searchsorted(key), grouped.keys.searchsorted(key, "right")]
    rows = grouped.rows.take(slice(*grouped.starts[bounds]))
    # A copy, since kernels are compiled for whole matrices and not for parts of one.
    rows = replace(rows, values=np.ascontiguousarray(rows.values))
    return rows if first is None else replace(rows, ids=np.arange(first, first + len(rows)))


async def calibrate_model(model: Detector, rows: Sites) -> tuple[Detector, float, float]:
    """With its default limit, and the margin from its ordinary scores up to that."""
    # A small sample suffices, since `Contextual` calibrates again on the scores of all segments.
    find_limit = (
        model.compute_limit(rows, CALIBRATION_ROWS)
        if isinstance(model, CalibratedDetector)
        else model.default_limit(rows)
    )
    limit, ordinary_score = await gather(find_limit, _find_ordinary_score(model, rows))
    return model, float(limit), float(limit - ordinary_score)


async def _find_ordinary_score(model: Detector, rows: Sites) -> float:
    tail = await ScoreTail.from_unlocated_scores(await model.scores(rows.sample(CALIBRATION_ROWS)))
    return float(tail.find_cuts(_ORDINARY_TAIL_FRACTION * tail.count))


async def _fit_segment(detector: Detector, rows: Sites) -> tuple[Detector, float, float] | None:
    try:
        return await calibrate_model(
            await detector.clone_unfitted().fit_partitions(rows, alone=True), rows
        )
    except TooFewRows:
        return None


def _order_by_group(grouped: Grouped, *rest: Any) -> Floats:
    *parts, keys = rest
    scores = np.zeros(len(grouped.rows))
    scores[grouped.segments(keys) >= 0] = Scored.join(parts).scores
    return scores
