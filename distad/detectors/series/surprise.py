"""`surprise`: the default detector for a single streamed metric."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from distad.arrays import Floats, Ints
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Count
from distad.detectors.series.base import MAX_WINDOW_LENGTH, Fit, SeriesDetector, SeriesTraits
from distad.detectors.series.block_extremes import BLOCK_SIZE, EXTREME_RANK
from distad.detectors.series.lags import SAMPLING_STATE_SIZE
from distad.detectors.series.series import Series
from distad.detectors.series.surprise_features import (
    COUNTER_COUNT,
    FEATURE_COUNT,
    RUNNING_COUNT,
    SMOOTHER_COUNT,
    WARM_UP,
    score_and_update,
)
from distad.errors import require
from distad.io.rows import MAX_VALUE
from distad.kernels.compiler import kernel
from distad.serialization.schemas import with_schema

MEMORY = 4096
# While alarms are suppressed, a new one needs this multiple of the highest score so far.
_ESCALATION = 2.0


@with_schema(
    "SurpriseState",
    "n_opening=initial_count opening=initial_values alarm marks=counters running pace=sampling "
    "memory followers=smoothers views=features peaks records=extremes",
)
@dataclass
class SurpriseState:
    """The state of one stream. The first block of values is buffered in `initial_values`.

    `alarm` has the number of points left to suppress, and the highest score since suppression
    began.
    """

    initial_count: int
    initial_values: Floats
    alarm: Floats
    counters: Ints
    running: Floats
    sampling: Floats
    memory: Floats
    smoothers: Floats
    features: Floats
    peaks: Floats
    extremes: Floats


@with_parameters
class Surprise(SeriesDetector):
    """A value, forecast error, level or spread well beyond its extremes in the last 4,096 points.

    An incident is flagged where it starts. For the next `quiet` points, scores are held below the
    limit unless they double. The band is that of the forecast error.

    Parameters
    ----------
    alpha : float, default=1e-05
        Moves the limit; it is not the false-positive rate.
    quiet : int, default=100
        The number of points after an alarm in which repeats are suppressed.

    Examples
    --------
    >>> import distad, numpy as np, pandas as pd
    >>> table = pd.DataFrame({"t": range(600), "load": np.random.default_rng(0).normal(size=600)})
    >>> table.loc[400, "load"] = 12
    >>> distad.detect(table, Surprise(), time="t", top=1).anomalies["row"].tolist()
    [400]
    """

    traits = SeriesTraits(
        name="surprise", finds="whatever a metric has not done before", causal=True
    )
    kinds = ("new-value", "spike", "level", "spread")
    min_points = WARM_UP + 1

    quiet: Annotated[int, Count(0, MAX_WINDOW_LENGTH)] = 100

    def fit(self, series: Series) -> Fit:
        return self.advance(self.start(), series.values, series.times)

    def start(self) -> SurpriseState:
        """The state before any value."""
        return SurpriseState(
            initial_count=0,
            initial_values=np.zeros(BLOCK_SIZE),
            alarm=np.zeros(2),
            counters=np.zeros(COUNTER_COUNT, np.int64),
            running=np.zeros(RUNNING_COUNT),
            sampling=np.zeros(SAMPLING_STATE_SIZE),
            memory=np.zeros((4, MEMORY)),
            smoothers=np.zeros((SMOOTHER_COUNT, 2)),
            features=np.zeros(FEATURE_COUNT),
            peaks=np.zeros((FEATURE_COUNT, 2, MEMORY // BLOCK_SIZE)),
            extremes=np.zeros((FEATURE_COUNT, 2)),
        )

    def advance(
        self, state: SurpriseState, values: Floats, times: Ints | Floats | None = None
    ) -> Fit:
        """Score each finite value, then update `state`. The result is independent of batching.

        `times` are local times in microseconds. They keep a season's phase across gaps.
        """
        values = np.array(values, np.float64)
        clock = np.array(() if times is None else times, np.float64)
        require(values.ndim == 1, "surprise takes one value at a time, from a single metric")
        require(times is None or clock.shape == values.shape, "each value needs one time")
        require(_clip_values(values), "surprise takes only finite values")
        output, kinds = _allocate_output(len(values))
        first = _fill_initial_block(state, values) if state.initial_count < BLOCK_SIZE else 0
        _score_values(state, values, clock, first, output, kinds)
        _suppress_repeated_alarms(output[2], state.alarm, self.limit, self.quiet)
        return Fit(output[0], output[1], scores=output[2], kinds=kinds)


def _fill_initial_block(state: SurpriseState, values: Floats) -> int:
    """Buffer `values` until the first block is full, and return the number consumed.

    No extremes are known yet, so the block is clipped by its own order statistics.
    """
    taken = values[: BLOCK_SIZE - state.initial_count]
    state.initial_values[state.initial_count : state.initial_count + len(taken)] = taken
    state.initial_count += len(taken)
    if state.initial_count == BLOCK_SIZE:
        low, high = np.sort(state.initial_values)[[EXTREME_RANK - 1, -EXTREME_RANK]]
        clipped = state.initial_values.clip(2 * low - high, 2 * high - low)
        _score_values(state, clipped, np.zeros(0), 0, *_allocate_output(BLOCK_SIZE))
    return len(taken)


def _allocate_output(count: int) -> tuple[Floats, Ints]:
    return np.full((3, count), np.nan), np.zeros(count, np.int64)


def _score_values(
    state: SurpriseState, values: Floats, times: Floats, first: int, *out: np.ndarray
) -> None:
    arrays = (
        state.counters,
        state.running,
        state.sampling,
        state.memory,
        state.smoothers,
        state.features,
        state.peaks,
        state.extremes,
    )
    score_and_update(values, times, first, *arrays, *out)


@kernel()
def _clip_values(values: Floats) -> bool:
    """Clip `values` to `MAX_VALUE` in place, and return whether all were finite."""
    for i, value in enumerate(values):
        if not np.isfinite(value):
            return False
        values[i] = min(max(value, -MAX_VALUE), MAX_VALUE)
    return True


@kernel()
def _suppress_repeated_alarms(scores: Floats, alarm: Floats, limit: float, quiet: int) -> None:
    """Suppressed scores are mapped monotonically to just below `limit`."""
    remaining, max_score = alarm[0], alarm[1]
    for i, score in enumerate(scores):
        max_score, remaining = max_score if remaining else 0.0, max(remaining - 1, 0)
        if score > limit:
            if score > _ESCALATION * max_score:
                remaining = quiet
            else:
                scores[i] = limit * (score / (score + 1))
            max_score = max(max_score, score)
    alarm[0], alarm[1] = remaining, max_score
