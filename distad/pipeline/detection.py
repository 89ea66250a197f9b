"""The pipeline: run a job on open data, and describe what it found."""

import logging
import time
from typing import Any

import numpy as np

from distad.detectors.traits import LOCAL
from distad.detectors.verdicts import VERDICTS
from distad.pipeline.job import Job, Outcome
from distad.pipeline.metrics import measure_accuracy
from distad.pipeline.result import Result
from distad.pipeline.series.metrics import compute_series_metrics
from distad.sites import run
from distad.sites.dataset import Dataset
from distad.sites.labels import load_labels
from distad.version import VERSION
lazy from distad.pipeline.federated.summary import list_notes, summarise_run

_log = logging.getLogger("distad")


def detect_anomalies(job: Job, dataset: Dataset, with_plots: bool = False) -> Result:
    """`with_plots` also gathers what a report draws."""
    started, config = time.perf_counter(), job.config
    outcome = run(job.find_anomalies(dataset, with_plots))
    detector = outcome.detector or job.detector
    is_sampled = (config.sample or np.inf) < dataset.rows.n_rows
    summary = {
        "detector": detector.traits.name,
        "parameters": detector.describe_settings(),
        "strategy": outcome.strategy,
        "exact": detector.is_exact and outcome.strategy != LOCAL and not is_sampled,
        "constant_columns": [],
        "incomplete_rows": 0,
        "infinite_rows": 0,
        **_describe_flags(job, dataset, outcome),
        **({"fitted_without": list(job.detector.missing_sites_)} if config.is_fitted else {}),
        **outcome.summary,
    }
    return Result(dataset, outcome, describe_run(dataset, summary, started))


def describe_run(dataset: Dataset, findings: dict[str, Any], started: float) -> dict[str, Any]:
    """The summary of any job: its data, its `findings`, and its cost since `started`."""
    rows, ledger = dataset.rows, dataset.ledger
    seconds = time.perf_counter() - started
    _log.debug("Finished %s rows in %.3f s", f"{rows.n_rows:,}", seconds)
    summary = {
        "distad": VERSION,
        "rows": rows.n_rows,
        "sites": {name: site.n_rows for name, site in rows.group_by_site().items()},
        "missing_sites": dataset.missing_sites,
        "features": list(dataset.features),
        "left_out": dataset.left_out,
        **findings,
        "roles": dataset.roles | findings.get("roles", {}),
        "notes": [*dataset.notes, *findings.get("notes", ())],
        "seconds": seconds,
        "traffic": ledger.totals() if ledger else {},
    }
    if member := dataset.federation:
        summary["notes"] += list_notes(member)
        summary["exact"] = summary["exact"] and not member.aggregator.omissions
        summary |= {"sites": member.row_counts, "federation": summarise_run(member)}
    return summary


def _describe_flags(job: Job, dataset: Dataset, outcome: Outcome) -> dict[str, Any]:
    limits, view, threshold = outcome.limits, outcome.view, job.config.threshold
    return {
        "threshold": {
            "top": threshold.top,
            "contamination": threshold.contamination,
            "limit": None if outcome.strategy == LOCAL else limits[dataset.rows.names[0]],
        },
        "asked": threshold.count(dataset.total_row_count),
        "flagged": outcome.flagged.count,
        "listed": len(outcome.flagged.listed),
        "verdicts": dict(zip(VERDICTS, view.verdicts.counts.tolist(), strict=True)),
        "local_only": view.local_only.count,
        "too_small_sites": [
            *view.small_sites,
            *(site for site in limits if np.isnan(limits[site])),
        ],
    }


def add_accuracy(result: Result, dataset: Dataset) -> None:
    """Add the metrics against the data set's label column, if it has one, to the summary."""
    if dataset.label is not None:
        labels, anomaly_label = run(load_labels(dataset, dataset.label))
        metrics = measure_accuracy(
            result.compute_all_scores(), labels, result.limits, dataset.label
        )
        result.summary["metrics"] = run(metrics)
        if (ranks := result.incident_ranks) is not None:
            in_time = compute_series_metrics(dataset, result.compute_all_scores(), labels, ranks)
            result.summary["metrics"] |= run(in_time)
        if anomaly_label is not None:
            result.summary["notes"].append(f"{dataset.label}: took {anomaly_label!r} for anomalies")
