"""The checks. Each raises `AssertionError` with the promise that the detector breaks."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from distad.api.detection import detect
from distad.api.models import fit, score
from distad.detectors.base import Detector
from distad.detectors.cross_site.base import CrossSiteScanner
from distad.detectors.interface import ModelDetector
from distad.detectors.registry import DETECTORS, make_detector
from distad.detectors.traits import LOCAL, MODEL_EXCHANGE
from distad.pipeline.result import Result
from distad.testing.data import Example, create_example

_TOLERANCE = 1e-8
_TOP = 5
_SMALL_PARTITION_BYTES = 2000


def check_detector(detector: Any, *, client: Any = None) -> list[str]:
    """Check that a detector keeps the promises that distad makes for all of them.

    Any split of the rows must give the centralised scores and flags under every global strategy,
    unless the detector declares itself approximate, and no row may cross under model-exchange.
    Where they apply, the local strategy, the estimator interface, a context, incidents and a model
    file are checked too.

    Parameters
    ----------
    detector : str, detector or detector class
        Of any kind. Saving is checked only if it is registered.
    client : distributed.Client, optional
        Run the distributed jobs there, and not in threads.

    Returns
    -------
    list of str
        The names of the checks that ran.

    Raises
    ------
    AssertionError
        For the first check that fails.

    Examples
    --------
    >>> check_detector("zscore")[:2]
    ['check_parameters', 'check_same_answer']
    """
    model = make_detector(detector() if isinstance(detector, type) else detector)
    case, names = _Case(model, create_example(model), client), []
    for check in _select_checks(model):
        try:
            check(case)
        except Exception as error:
            raise AssertionError(f"{model.traits.name} fails {check.__name__}: {error}") from error
        names.append(check.__name__)
    return names


@dataclass(frozen=True)
class _Case:
    detector: Any
    example: Example
    client: Any

    def detect(self, data: Any, **options: Any) -> Result:
        defaults = {"strategy": self.detector.traits.strategy, **self.example.options}
        return detect(data, self.detector, **defaults | options)

    def detect_at_sites(self, **options: Any) -> Result:
        return self.detect(self.example.split_table(), client=self.client, **options)


def _select_checks(detector: Any) -> Iterator[Callable[[_Case], None]]:
    yield from (check_parameters, check_same_answer, check_report)
    if isinstance(detector, ModelDetector):
        yield check_local_strategy
        if DETECTORS.get(detector.traits.name) is type(detector):
            yield check_saved_model
    if isinstance(detector, Detector):
        yield from (check_estimator_interface, check_context_and_incidents)


def _assert_condition(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _require_same_scores(found: Any, expected: Any, subject: str) -> None:
    np.testing.assert_allclose(found, expected, _TOLERANCE, _TOLERANCE, err_msg=subject)


def check_parameters(case: _Case) -> None:
    parameters = case.detector.get_params(deep=False)
    copy = type(case.detector)(**parameters)
    _assert_condition(repr(copy) == repr(case.detector), "get_params does not rebuild the detector")


def _check_same_events(case: _Case) -> None:
    """The sites are part of a cross-site scanner's input, so only the partitions may vary."""
    for top in (None, _TOP):
        expected = case.detect(case.example.split_table(), top=top)
        found = case.detect_at_sites(top=top, partition_bytes=_SMALL_PARTITION_BYTES)
        _assert_condition(not found.summary["traffic"]["rows"], "rows cross between sites")
        pd.testing.assert_frame_equal(
            found.events, expected.events, rtol=_TOLERANCE, atol=_TOLERANCE, obj="events"
        )


def check_same_answer(case: _Case) -> None:
    if isinstance(case.detector, CrossSiteScanner):
        _check_same_events(case)
        return
    traits = case.detector.traits
    by_rank = (
        {"strategy": s, "top": _TOP, "local": False} for s in traits.strategies if s != LOCAL
    )
    references = {top: case.detect(case.example.table, top=top).scores() for top in (None, _TOP)}
    for options in ({}, *by_rank):
        size = _SMALL_PARTITION_BYTES if options.get("strategy") == traits.strategy else None
        result = case.detect_at_sites(**options, partition_bytes=size)
        strategy, expected = result.summary["strategy"], references[options.get("top")]
        _assert_condition(
            strategy != MODEL_EXCHANGE or not result.summary["traffic"]["rows"],
            f"rows cross between sites under {strategy}",
        )
        found = result.scores()
        _assert_condition(len(found) == len(expected), f"some rows have no score under {strategy}")
        if result.summary["exact"]:
            _require_same_scores(found["score"], expected["score"], f"the split alters {strategy}")
            _assert_condition(
                found["flagged"].equals(expected["flagged"]), f"the split alters {strategy}"
            )


def check_report(case: _Case) -> None:
    result = case.detect_at_sites(top=_TOP, report=True)
    anomalies = result.anomalies
    _assert_condition(len(anomalies), "nothing is flagged, even by rank")
    _assert_condition(
        anomalies["score"].round(8).is_monotonic_decreasing, "the list is not worst first"
    )
    _assert_condition(anomalies["reason"].str.len().all(), "a flag has no reason")
    _assert_condition(
        case.detector.traits.name in result.report.job, "the report omits the detector"
    )


def check_local_strategy(case: _Case) -> None:
    result = case.detect_at_sites(strategy=LOCAL)
    scores = result.scores()
    for site, table in case.example.split_table().items():
        if site not in result.summary["too_small_sites"] and case.detector.is_exact:
            expected = case.detect(table).scores()["score"]
            _require_same_scores(scores["score"][scores["site"] == site], expected, f"at {site}")


def check_saved_model(case: _Case) -> None:
    table = case.example.table
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.distad")
        fitted = fit(table[::2], case.detector, model=path, **case.example.options)
        found, expected = (score(model, table[1::2]).scores() for model in (path, fitted))
    _require_same_scores(found["score"], expected["score"], "the file gives other scores")
    _assert_condition(found["flagged"].equals(expected["flagged"]), "the file gives other flags")


def check_estimator_interface(case: _Case) -> None:
    table, expected = case.example.table, case.detect(case.example.table).scores()
    estimator = make_detector(case.detector, **case.example.options)
    labels = estimator.fit_predict(table)
    _require_same_scores(estimator.anomaly_score(table), expected["score"], "detect disagrees")
    _assert_condition(np.array_equal(labels == -1, expected["flagged"]), "detect flags other rows")


def check_context_and_incidents(case: _Case) -> None:
    rows = np.arange(len(case.example.table))
    table = case.example.table.assign(shift=np.where(rows % 2, "day", "night"), step=rows)
    options = {"context": case.example.options.get("context", "shift"), "time": "step"}
    if case.detector.traits.compares_at_times:
        table["step"] //= len(table) // 3
    result = case.detect(table, top=_TOP, cool_down=len(table), **options)
    incidents = result.incidents
    _assert_condition(
        incidents is not None and incidents["flags"].tolist() == [len(result.anomalies)],
        "flags within one cool-down are not one incident",
    )
