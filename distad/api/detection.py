"""`detect`."""

from collections.abc import Callable, Mapping
from typing import Any

from distad.config.base import ColumnName, FilePath, Names
from distad.config.detection import OutputOptions, Parameters
from distad.config.incidents import Length
from distad.config.placement import SiteNames
lazy from distad.pipeline.detection import add_accuracy, detect_anomalies
lazy from distad.pipeline.job import Job
lazy from distad.pipeline.kinds import create_job
lazy from distad.pipeline.opening import Connection
lazy from distad.pipeline.result import Result
lazy from distad.report.directory import OutputDirectory
lazy from distad.report.files import write_result
lazy from distad.report.pages import build_page
lazy from distad.sites.dataset import Dataset


def detect(
    data: Any,
    detector: Any = None,
    *,
    out: FilePath | None = None,
    overwrite: bool = False,
    report: bool | None = None,
    scores: bool = False,
    strategy: str | None = None,
    sample: int | None = None,
    set: Parameters | None = None,
    seed: int | None = None,
    top: int | None = None,
    contamination: float | None = None,
    alpha: float | None = None,
    columns: Names | None = None,
    ignore: Names | None = None,
    categorical: Names | None = None,
    label: ColumnName | None = None,
    site_column: ColumnName | None = None,
    time: ColumnName | Names | None = None,
    key: ColumnName | None = None,
    context: Names | None = None,
    period: Length | None = None,
    joint: Any = None,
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
    federation: FilePath | None = None,
    identity: FilePath | None = None,
    run: str | None = None,
    federation_log: FilePath | None = None,
    progress: Callable[[float], None] | None = None,
    **parameters: Any,
) -> Result:
    """Find the anomalies in `data`, and say which of them no site could see alone.

    Parameters
    ----------
    data : table, path, list of paths, or dict of those by site name
        An array of shape (n_rows, n_features), a pandas or Dask frame, an Arrow stream, or a
        file, directory or pattern.
    detector : str or detector, optional
        By default `auto` or, with `time` and no `context`, a series detector that suits the data.
    out, overwrite, scores
        A directory to write the result to, whether to replace an earlier one, and whether each
        site also writes every row's score.
    report : bool, optional
        Whether to draw `result.report`. By default that is done only with `out`.
    strategy, sample, seed
        What crosses between sites, the rows to send under data-exchange, and the random seed.
    top, contamination, alpha
        Flag this many rows, this fraction of them, or about `alpha` of the normal ones.
    columns, ignore, categorical, label, site_column, time, key, context
        The features, and the columns with other roles.
    period, joint
        For series: the season's length, and a point detector for all columns' residuals.
    min_duration, cool_down, budget
        With `time`, the rules that group flags into incidents.
    keep, local, max_listed
        Columns to copy to the output, whether to give verdicts, and how many rows to list.
    separator, decimal, thousands, encoding, skip_rows, header, sheet, date_order
        How to read files, where they have two readings.
    workers, scheduler, cluster, client
        Where to run. By default, in threads.
    allow_missing, site_timeout, shared_pool, allow_rows, partition_bytes
        How to treat the sites of a cluster, and the size of a partition.
    federation, identity, run, federation_log
        To run as one site of a federation: its file, this site's private key, the name of the
        run, and the file that logs what crosses. `data` is then this site's rows alone.
    progress : callable, optional
        Called with the fraction of the current round that is done.
    set, **parameters
        Parameters of the detector.

    Returns
    -------
    Result

    Examples
    --------
    >>> import numpy as np
    >>> sites = {"a": np.arange(50.0), "b": np.append(np.arange(50.0), 900.0)}
    >>> detect(sites, "zscore").anomalies[["site", "row", "verdict", "reason"]]
      site  row verdict   reason
    0    b   50    both  x0 high
    """
    arguments = locals()
    return run_and_write(create_job(detector, arguments, parameters), data, arguments)


def run_and_write(job: Job, data: Any, arguments: Mapping[str, Any]) -> Result:
    """Run a job where the `arguments` of a public function say, and write what they ask for."""
    output = OutputOptions.from_arguments(arguments)
    directory = (
        None if output.out is None else OutputDirectory(output.out, output.overwrite, output.scores)
    )
    with_plots = output.out is not None if output.report is None else output.report
    job, data = job.bind_data(data)

    def run_job(dataset: Dataset) -> Result:
        result = detect_anomalies(job, dataset, with_plots)
        add_accuracy(result, dataset)
        result.report = build_page(result) if with_plots else None
        if directory is not None:
            write_result(result, directory, output.scores)
        return result

    return Connection.from_job(job, arguments, "detect").run_job(data, job.roles, run_job)
