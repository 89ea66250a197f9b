"""Detectors whose default limit is calibrated on the tail of their own scores."""

import math
from typing import ClassVar

from distad.detectors.base import Detector
from distad.detectors.calibration import calibrate_limit
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Rate
from distad.serialization.schemas import with_schema
from distad.sites import Sites

DEFAULT_ALPHA = 0.002
# The expected number of sampled rows above the limit.
_TAIL_ROW_COUNT = 32


@with_schema(fields="alpha")
@with_parameters
class CalibratedDetector(Detector):
    """The default limit is the score that about `alpha` of the normal rows exceed."""

    # Set by a detector for which scoring a row is costly, or sends it to other sites.
    _max_calibration_rows: ClassVar[int | None] = None

    alpha: Rate = DEFAULT_ALPHA

    @property
    def is_calibrated(self) -> bool:
        """False if, with these parameters, the default limit does not depend on the scores."""
        return True

    @property
    def calibration_row_count(self) -> int:
        return self._max_calibration_rows or round(_TAIL_ROW_COUNT / min(self.alpha, DEFAULT_ALPHA))

    async def default_limit(self, rows: Sites) -> float:
        return await self.compute_limit(rows, self.calibration_row_count)

    async def compute_limit(self, rows: Sites, sample_size: int) -> float:
        """The default limit, from about `sample_size` of the fitted `rows`."""
        scored, sample = await self._score_sample(rows, sample_size)
        return await self.calibrate_scores(scored, sample)

    async def calibrate_scores(self, scored: Sites, sample: Sites) -> float:
        """The limit for the scores of `sample`. They may be those of several segments' models."""
        return await calibrate_limit(
            scored, sample, self.alpha, min_gap=self._min_gap, min_limit=self._min_limit
        )

    async def _score_sample(self, rows: Sites, sample_size: int) -> tuple[Sites, Sites]:
        """The scores of a sample of `rows`, and that sample."""
        sample = rows.sample(sample_size)
        return await self.scores(sample), sample

    @property
    def _min_gap(self) -> float:
        """The largest step among normal scores, as a fraction of the score below it."""
        return 0.0

    @property
    def _min_limit(self) -> float:
        return -math.inf
