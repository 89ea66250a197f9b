"""Coarse boxes around a site's rows, by which other sites tell whether to ask it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from distad.arrays import Floats
from distad.neighbours.index import Index
from distad.neighbours.metric import Metric
from distad.summaries.standardiser import Standardiser

_BOXES_A_PARTITION = 16


@dataclass(frozen=True)
class Regions:
    """Corners in `units`, rounded outward to three digits, so that none is a row's own value."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def from_index(cls, index: Index, units: Standardiser) -> Self:
        lower, upper = index.boxes(_BOXES_A_PARTITION)
        return cls(_round_towards(units(lower), -np.inf), _round_towards(units(upper), np.inf))

    def merge(self, other: Self) -> Regions:
        return Regions(np.vstack([self.lower, other.lower]), np.vstack([self.upper, other.upper]))


@dataclass(frozen=True)
class RegionMap:
    """Where each site's rows lie. A site's place is its position in `sites`."""

    sites: tuple[str, ...]
    regions: tuple[Regions, ...]
    units: Standardiser
    metric: Metric

    def has_rows(self, index: int) -> bool:
        return len(self.regions[index].lower) > 0

    def compute_distances(self, queries: Floats, index: int) -> Floats:
        """No row of the site is nearer to each query than this."""
        boxes = self.regions[index]
        lower = np.nextafter(self.units.invert(boxes.lower.astype(float)), -np.inf)
        upper = np.nextafter(self.units.invert(boxes.upper.astype(float)), np.inf)
        return self.metric.to_boxes(queries, lower, upper)


def _round_towards(values: Floats, direction: float) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.nextafter(values.astype(np.float16), np.float16(direction))
