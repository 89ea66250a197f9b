"""Detectors and strategies side by side, against the centralised result."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from distad.backends.ledger import Ledger
from distad.detectors.base import Detector
from distad.detectors.context.segmented import Contextual
from distad.detectors.registry import get_detector_class
from distad.detectors.traits import CENTRALISED, DATA_EXCHANGE, ROWS_STAY_HOME, STRATEGIES
from distad.errors import InputError, require, require_choice
from distad.io.rows import Rows
from distad.pipeline.detection import add_accuracy, detect_anomalies
from distad.pipeline.job import Job, JobConfig
from distad.pipeline.kinds import create_job
from distad.pipeline.opening import Connection
from distad.pipeline.result import Result
from distad.sites import run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.sources import read_streams
from distad.summaries.scores import Scored

_WARM_UP_ROWS = 256
_CATEGORY_RULES = ("never", "if named", "always")


def create_jobs(
    detectors: Sequence[Any], arguments: Mapping[str, Any], keywords: Mapping[str, Any]
) -> list[Job]:
    """Each detector takes those of the parameters that it has, and any that none has."""
    require(detectors, "name at least one detector")
    parameters = JobConfig.from_arguments(arguments).collect_parameters(keywords)
    accepted = [
        set(parameters)
        if detector is None
        else {f.name for f in fields(get_detector_class(detector))}
        for detector in detectors
    ]
    unknown = set(parameters).difference(*accepted)
    jobs = []
    for detector, names in zip(detectors, accepted, strict=True):
        own = {name: value for name, value in parameters.items() if name in names | unknown}
        jobs.append(create_job(detector, {**arguments, "alpha": None, "set": own}, {}))
    return jobs


def compare_jobs(
    jobs: Sequence[Job],
    data: Any,
    connection: Connection,
    strategies: Sequence[str],
    sample: int | None,
) -> pd.DataFrame:
    """Jobs that read the same columns share one opening of the data."""
    for strategy in strategies:
        require_choice("--strategy", strategy, STRATEGIES)
    # Text and dates are features only as far as every one of the detectors can use them.
    rule = min((job.roles.categories for job in jobs), key=_CATEGORY_RULES.index)
    takes_dates = all(job.roles.takes_dates for job in jobs)
    groups: list[tuple[ColumnRoles, list[Job]]] = []
    for job in jobs:
        roles = replace(job.roles, categories=rule, takes_dates=takes_dates)
        if not (groups and groups[-1][0] == roles):
            groups.append((roles, []))
        groups[-1][1].append(job)
    data, records = read_streams(data), []
    for roles, group in groups:
        compare = partial(_compare_strategies, group, strategies, sample)
        records += connection.run_job(group[0].bind_data(data)[1], roles, compare)
    return pd.DataFrame(records)


def _compare_strategies(
    jobs: Sequence[Job], named: Sequence[str], sample: int | None, dataset: Dataset
) -> list[dict[str, Any]]:
    # Pinned workers mark real boundaries, so there rows move only under a named strategy.
    is_pinned = bool(dataset.rows.session.runner.pinned_sites)
    strategies = named or (ROWS_STAY_HOME if is_pinned else STRATEGIES)
    may_pool = CENTRALISED in strategies or not is_pinned
    require(
        sample is None or DATA_EXCHANGE in strategies,
        f"--sample applies only to --strategy {DATA_EXCHANGE}",
    )
    for job in jobs:
        usable = ", ".join(job.strategies)
        require(set(strategies) & set(job.strategies), f"{job.traits.name} can use only {usable}")
    records = []
    for job in jobs:
        # Read the data and load the kernels, so that the first strategy is not charged for that.
        run(run(job.load(dataset)).collect(_warm_up_model, job.detector))
        has_reference = may_pool and CENTRALISED in job.strategies
        reference = _run_strategy(job, dataset, CENTRALISED, None) if has_reference else None
        for strategy in (each for each in job.strategies if each in strategies):
            result = reference if strategy == CENTRALISED else None
            result = result or _run_strategy(job, dataset, strategy, sample)
            records.append(_build_record(result, reference, dataset))
    return records


def _warm_up_model(rows: Rows, model: Any) -> None:
    if not isinstance(model, Detector):
        return
    few = rows.drop_incomplete().take(slice(_WARM_UP_ROWS))
    model = model.detector if isinstance(model, Contextual) else model
    if not model.context_columns and len(few) >= model.min_rows(rows.values.shape[1]):
        order: Any = "F" if rows.values.flags.f_contiguous else "C"
        with np.errstate(all="ignore"), suppress(InputError):
            model.clone_unfitted().fit_predict(np.array(few.values, order=order))


def _run_strategy(job: Job, dataset: Dataset, strategy: str, sample: int | None) -> Result:
    dataset.rows.session.ledger = Ledger()
    sample = sample if strategy == DATA_EXCHANGE else None
    config = replace(
        job.config, strategy=strategy, sample=sample, local=False, keep=(), with_diagnosis=False
    )
    return detect_anomalies(replace(job, config=config), dataset)


def _build_record(result: Result, reference: Result | None, dataset: Dataset) -> dict[str, Any]:
    summary = result.summary
    record = {
        "detector": summary["detector"],
        "strategy": summary["strategy"],
        "seconds": summary["seconds"],
        "rounds": summary["traffic"]["rounds"],
        "bytes": summary["traffic"]["bytes"],
        "rows_sent": summary["traffic"]["rows"],
        "flagged": summary["flagged"],
        "max_score_difference": np.nan,
        "overlap": np.nan,
    }
    if dataset.missing_sites:
        record["missing_sites"] = ", ".join(dataset.missing_sites)
    if reference is not None:
        pairs = result.compute_all_scores().zip(reference.compute_all_scores())
        limits = list(zip(result.limits, reference.limits, strict=True))
        agreement = run(pairs.address(_Agreement.from_scores, limits).reduce())
        record["max_score_difference"] = agreement.difference
        record["overlap"] = agreement.both / agreement.either if agreement.either else 1.0
    add_accuracy(result, dataset)
    if "metrics" in summary:
        for name in ("auroc", "average_precision"):
            value = summary["metrics"][name]
            record[name] = np.nan if value is None else value
    return record


@dataclass(frozen=True)
class _Agreement:
    """The largest difference, over 1 + |reference score|, and the rows both or either flag."""

    difference: float
    both: int
    either: int

    @classmethod
    def from_scores(cls, scored: Scored, reference: Scored, limits: tuple[float, float]) -> Self:
        differences = np.abs(scored.scores - reference.scores) / (1 + np.abs(reference.scores))
        flagged, expected = scored.scores > limits[0], reference.scores > limits[1]
        largest = float(np.fmax.reduce(differences, initial=0))
        return cls(largest, int(np.sum(flagged & expected)), int(np.sum(flagged | expected)))

    def merge(self, other: Self) -> _Agreement:
        difference = max(self.difference, other.difference)
        return _Agreement(difference, self.both + other.both, self.either + other.either)
