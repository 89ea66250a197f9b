"""Tests of a column's most extreme values, turned into a frozen score."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd

from distad.arrays import Bools, Floats
from distad.detectors.base import Detector
from distad.detectors.model import with_parameters
from distad.detectors.parameters import Choice, Rate
from distad.errors import TooFewRows
from distad.io.rows import Rows
from distad.kernels.tiles import map_blocks
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape
from distad.sites import Sites
from distad.summaries.extremes import MinMax
from distad.summaries.moments import Moments, compute_clipped_moments
from distad.summaries.scores import get_tie_tolerance

FIGURES = ("statistic", "critical_value", "p_value")
_MAX_STEPS_REPORTED = 2000


@with_schema("Steps", "values is_high statistic critical_value p_value outlier")
@dataclass(frozen=True)
class Steps:
    """One column's tested values in the order of testing, and what the test made of each."""

    values: Floats
    is_high: Bools
    statistic: Floats
    critical_value: Floats
    p_value: Floats
    outlier: Bools

    def validate_state(self, n_features: int) -> None:
        require_shape((len(self.values),), *vars(self).values())


@with_schema(fields="alpha side _steps standardise_ critical_ weights_")
@with_parameters
class TailTest(Detector):
    """Each column is tested at `alpha` divided by the number of columns.

    The score is a row's largest z-score once the outliers are pulled in to the nearest other
    value. Where a critical value alone would not part the test's outliers from the rest, that side
    of the column is stretched until it does. `side` is "both", "upper" or "lower".
    """

    alpha: Rate = 0.05
    side: Annotated[str, Choice(("both", "upper", "lower"))] = "both"

    @abstractmethod
    async def _test(self, rows: Sites, moments: Moments) -> list[Steps]: ...

    @abstractmethod
    def _compute_critical_z(self, count: int) -> float:
        """The z-score past which a new value is flagged."""

    @property
    def _tails_tested(self) -> int:
        return self.n_varying_ * (2 if self.side == "both" else 1)

    async def _fit(self, rows: Sites, moments: Moments) -> None:
        if moments.count < 3:
            raise TooFewRows(f"{self.traits.name} needs 3 rows, and has {moments.count} sample(s)")
        self._steps = await self._test(rows, moments)
        low = np.array([s.values[s.outlier & ~s.is_high].max(initial=-np.inf) for s in self._steps])
        high = np.array([s.values[s.outlier & s.is_high].min(initial=np.inf) for s in self._steps])
        kept = await rows.reduce(_find_extremes_between, low, high)
        clipped = await rows.reduce(compute_clipped_moments, kept)
        deviation = clipped.scale * np.sqrt(clipped.count / (clipped.count - 1))
        self.standardise_ = replace(clipped.build_standardiser(), scale=deviation)
        self.critical_ = self._compute_critical_z(moments.count)
        last_kept = np.abs(self.standardise_(np.array([kept.least, kept.greatest])))
        first_outlier = np.abs(self.standardise_(np.array([low, high])))
        reach = np.clip(self.critical_, last_kept, last_kept + 0.99 * (first_outlier - last_kept))
        is_tested = np.array([[self.side != "upper"], [self.side != "lower"]])
        self.weights_ = is_tested * self.critical_ / reach

    def _compute_signed_z(self, values: Floats) -> Floats:
        z = self.standardise_(values)
        return z * np.where(z < 0, *self.weights_)

    def _score(self, values: Floats) -> Floats:
        return map_blocks(lambda block: np.abs(self._compute_signed_z(block)).max(axis=1), values)

    def _contributions(self, values: Floats) -> Floats:
        z = self._compute_signed_z(values)
        return z * np.abs(z)

    async def default_limit(self, rows: Sites) -> float:
        return self.critical_

    @property
    def steps_(self) -> pd.DataFrame:
        """Every step of the test, with the score of the value that it tested."""
        columns = np.repeat(np.arange(len(self._steps)), [len(s.values) for s in self._steps])
        table = {
            "column": columns,
            "step": 1 + np.arange(len(columns)) - columns.searchsorted(columns),
        }
        for name in (*FIGURES, "outlier"):
            table[name] = np.concatenate([getattr(steps, name) for steps in self._steps])
        origin, offset, scale = (part[columns] for part in vars(self.standardise_).values())
        z = (np.concatenate([steps.values for steps in self._steps]) - origin - offset) / scale
        return pd.DataFrame(table | {"score": np.abs(z) * self.weights_[(z >= 0) * 1, columns]})

    def get_details(self, scores: Floats) -> dict[str, Floats]:
        """The figures of the step that tested the value behind each score, if one did."""
        steps = self.steps_.drop_duplicates("score").sort_values("score")
        margins = np.array([get_tie_tolerance(score) for score in scores])
        indices = steps["score"].searchsorted(scores - margins)
        is_tested = np.append(steps["score"], np.inf)[indices] <= scores + margins
        indices[~is_tested] = len(steps)
        return {name: np.append(steps[name], np.nan)[indices] for name in FIGURES}

    def summarise_findings(self, features: Sequence[str]) -> dict[str, Any]:
        steps = self.steps_.drop(columns="score")
        steps = steps.sort_values("step", kind="stable").head(_MAX_STEPS_REPORTED).sort_index()
        return {
            "tests": steps.assign(column=np.array(features)[steps["column"]]).to_dict("records")
        }

    def validate_state(self, n_features: int) -> None:
        super().validate_state(n_features)
        require_shape((2, n_features), self.weights_)


def _find_extremes_between(rows: Rows, low: Floats, high: Floats) -> MinMax:
    values = rows.values
    minimum = values.min(axis=0, where=values > low, initial=np.inf)
    return MinMax(minimum, values.max(axis=0, where=values < high, initial=-np.inf))
