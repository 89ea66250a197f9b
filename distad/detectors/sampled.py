"""Detectors that learn in many passes over a sample."""

from typing import Annotated

from distad.detectors.base import Detector
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count, Seed
from distad.detectors.seeding import draw_seed
from distad.serialization.schemas import with_schema
from distad.sites import Sites
from distad.summaries.moments import Moments

_RUN = 8


@with_schema(fields="max_samples random_state")
@with_parameters
class SampledDetector(Detector):
    """The passes run over `max_samples` rows, drawn by identity; None means all of them."""

    max_samples: Annotated[int | None, Count(8 * _RUN)] = 32_768
    random_state: Seed = 0

    def _sample(self, rows: Sites, moments: Moments) -> Sites:
        return self.draw_sample(rows, moments.count)

    def draw_sample(self, rows: Sites, usable_count: int) -> Sites:
        # The draw is among all rows, of which some may be unusable.
        size = (self.max_samples or rows.n_rows) * rows.n_rows // usable_count
        return rows.sample(size, draw_seed(self.random_state), _RUN)
