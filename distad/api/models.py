"""Fitting, merging and scoring as separate steps, with a model file between them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distad.api.detection import run_and_write
from distad.config.base import ColumnName, FilePath, Names
from distad.config.detection import Parameters
from distad.config.incidents import Length
from distad.config.placement import SiteNames
from distad.errors import InputError, require
lazy from distad.detectors.base import Detector
lazy from distad.detectors.collective.sequence_model import SequenceDetector
lazy from distad.detectors.merging import merge_models
lazy from distad.detectors.redaction import warn_withheld_columns
lazy from distad.detectors.registry import DEFAULT_DETECTOR
lazy from distad.detectors.storage import read_model
lazy from distad.pipeline.kinds import create_job
lazy from distad.pipeline.opening import Connection
lazy from distad.pipeline.result import Result
lazy from distad.sites import run
lazy from distad.sites.dataset import Dataset
lazy from distad.sites.placement import Placement
lazy from distad.sites.sources import is_path

type Model = Detector | SequenceDetector


def fit(
    data: Any,
    detector: Any = None,
    *,
    model: FilePath | None = None,
    overwrite: bool = False,
    strategy: str | None = None,
    sample: int | None = None,
    set: Parameters | None = None,
    seed: int | None = None,
    contamination: float | None = None,
    alpha: float | None = None,
    columns: Names | None = None,
    ignore: Names | None = None,
    categorical: Names | None = None,
    label: ColumnName | None = None,
    site_column: ColumnName | None = None,
    time: ColumnName | None = None,
    key: ColumnName | None = None,
    context: Names | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    skip_rows: int | str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    date_order: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: FilePath | None = None,
    client: Any = None,
    allow_missing: SiteNames | None = None,
    site_timeout: float | None = None,
    shared_pool: bool = False,
    allow_rows: bool = False,
    partition_bytes: int | None = None,
    federation: FilePath | None = None,
    identity: FilePath | None = None,
    run: str | None = None,
    federation_log: FilePath | None = None,
    progress: Callable[[float], None] | None = None,
    **parameters: Any,
) -> Model:
    """Fit a point or sequence detector, and save it if `model` is given.

    Parameters
    ----------
    model : path, optional
        The file to write. `overwrite` replaces one that exists.
    allow_rows : bool
        Also write a file that reveals rows, as in `Detector.save`.

    The other parameters are those of `detect`.

    Returns
    -------
    detector
        A new, fitted detector.

    Examples
    --------
    >>> fit([0.0, 2.0] * 10, "zscore").anomaly_score([[4.0]])
    array([3.])
    """
    arguments = locals()
    require("top" not in parameters, "a model keeps a rate, not a count: use --contamination")
    job, data = create_job(detector or DEFAULT_DETECTOR, arguments, parameters).bind_data(data)
    _check_target(model, overwrite)

    def fit_and_save(dataset: Dataset) -> Model:
        job.fit_model(dataset)
        if model is not None:
            job.detector.save(model, allow_rows=allow_rows)
        return job.detector

    return Connection.from_job(job, arguments, "fit").run_job(data, job.roles, fit_and_save)


def merge(
    models: Sequence[FilePath | Detector],
    *,
    model: FilePath | None = None,
    overwrite: bool = False,
    allow_rows: bool = False,
) -> Detector:
    """The centralised model, from the models or model files of sites that each fitted alone.

    Parameters
    ----------
    models : list of paths or detectors
    model, overwrite, allow_rows
        As for `fit`.

    Examples
    --------
    >>> import distad
    >>> parts = [distad.ZScore().fit([[0.0], [2.0]]), distad.ZScore().fit([[4.0], [6.0]])]
    >>> merge(parts).centre_.round(6)
    array([3.])
    """
    require(not is_path(models), "merge takes a list of models")
    _check_target(model, overwrite)
    merged = merge_models(
        [
            (str(part) if is_path(part) else f"model {number}", _open_mergeable(part))
            for number, part in enumerate(models, 1)
        ]
    )
    if model is None:
        warn_withheld_columns(merged)
    else:
        merged.save(model, allow_rows=allow_rows)
    return merged


def load(
    path: FilePath,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: FilePath | None = None,
    client: Any = None,
    allow_missing: SiteNames | None = None,
    site_timeout: float | None = None,
    shared_pool: bool = False,
    allow_rows: bool = False,
    partition_bytes: int | None = None,
) -> Model:
    """Open a saved detector. This runs no code from the file.

    Parameters
    ----------
    path : path
        A model file.

    The other parameters say where a neighbour model indexes its rows again, as for `detect`.
    """
    placement, detector = Placement.from_arguments(locals()), read_model(path)
    _warn_if_approximate(detector)
    if isinstance(detector, Detector) and (sources := detector.get_required_sources()):
        with placement.session(sources) as session:
            run(detector.restore(session))
    return detector


def score(
    model: FilePath | Model,
    data: Any,
    *,
    out: FilePath | None = None,
    overwrite: bool = False,
    report: bool | None = None,
    scores: bool = False,
    strategy: str | None = None,
    top: int | None = None,
    contamination: float | None = None,
    columns: Names | None = None,
    ignore: Names | None = None,
    categorical: Names | None = None,
    label: ColumnName | None = None,
    site_column: ColumnName | None = None,
    time: ColumnName | None = None,
    key: ColumnName | None = None,
    min_duration: Length | None = None,
    cool_down: Length | None = None,
    budget: int | None = None,
    keep: Names | None = None,
    local: bool = True,
    max_listed: int = 100_000,
    separator: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    skip_rows: int | str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    date_order: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: FilePath | None = None,
    client: Any = None,
    allow_missing: SiteNames | None = None,
    site_timeout: float | None = None,
    shared_pool: bool = False,
    allow_rows: bool = False,
    partition_bytes: int | None = None,
    progress: Callable[[float], None] | None = None,
    **parameters: Any,
) -> Result:
    """As `detect`, with a model that is already fitted and, by default, its own limit.

    Parameters
    ----------
    model : path or detector
        A model file, or a fitted detector.
    columns, ignore
        For a sequence model, which column has the symbols. A point model fixes its features.

    The other parameters are those of `detect`.

    Examples
    --------
    >>> score(fit([0.0, 2.0] * 10, "zscore"), [1.0, 9.0]).anomalies["row"].tolist()
    [1]
    """
    arguments, detector = locals(), _open_model(model)
    require(not parameters, f"the model fixes its parameters, so drop {', '.join(parameters)}")
    _warn_if_approximate(detector)
    if detector is model and isinstance(detector, Detector):
        detector = detector.copy_for_scoring()
    return run_and_write(create_job(detector, arguments, {}, is_fitted=True), data, arguments)


def _warn_if_approximate(model: Model) -> None:
    if isinstance(model, Detector) and model.is_approximate:
        warn_withheld_columns(model)


def _open_model(model: FilePath | Model) -> Model:
    if isinstance(model, Detector):
        return _require_fitted(model)
    if isinstance(model, SequenceDetector):
        model.require_fitted()
        return model
    return read_model(model)


def _open_mergeable(model: FilePath | Model) -> Detector:
    detector = _open_model(model)
    if isinstance(detector, SequenceDetector):
        raise InputError(f"these models cannot be merged: {detector.get_merge_obstacle()}")
    return detector


def _require_fitted(detector: Detector) -> Detector:
    require(detector.__sklearn_is_fitted__(), f"this {detector.traits.name} model is not fitted")
    return detector


def _check_target(model: FilePath | None, overwrite: bool) -> None:
    if model is not None:
        target = Path(model).expanduser()
        require(target.parent.is_dir(), f"--model {model}: there is no directory {target.parent}")
        require(not target.is_dir(), f"--model {model} is a directory")
        require(overwrite or not target.exists(), f"{model} exists; replace it with --overwrite")
