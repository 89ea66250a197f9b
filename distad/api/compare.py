"""`compare`."""

from collections.abc import Callable, Iterable
from typing import Any

lazy import pandas as pd

from distad.config.base import ColumnName, FilePath, Names
from distad.config.detection import Parameters
from distad.config.incidents import Length
from distad.config.placement import SiteNames
lazy from distad.pipeline.compare import compare_jobs, create_jobs
lazy from distad.pipeline.opening import Connection
lazy from distad.report.directory import OutputDirectory
lazy from distad.report.files import write_comparison


def compare(
    data: Any,
    detectors: Any = None,
    strategies: Names | None = None,
    *,
    detector: Any = None,
    strategy: Names | None = None,
    out: FilePath | None = None,
    overwrite: bool = False,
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
) -> pd.DataFrame:
    """Run detectors and strategies side by side, against the centralised result.

    Parameters
    ----------
    detectors, detector : str, detector or list of those, optional
        Detectors of any kind. Each takes those of the `parameters` that it has.
    strategies, strategy : str or list of str, optional
        By default all, except on a cluster with pinned sites: there, those that move no rows.

    The other parameters are those of `detect`.

    Returns
    -------
    pandas.DataFrame
        A row for each detector and strategy.

    Examples
    --------
    >>> sites = {"a": list(range(50)), "b": [*range(50), 900]}
    >>> compare(sites, "zscore", "model-exchange,centralised")[["strategy", "rows_sent", "overlap"]]
             strategy  rows_sent  overlap
    0  model-exchange          0      1.0
    1     centralised        101      1.0
    """
    arguments = locals() | {"strategy": None, "sample": None}
    named = detectors if detector is None else detector
    jobs = create_jobs([None] if named is None else _list_items(named), arguments, parameters)
    directory = None if out is None else OutputDirectory(out, overwrite)
    requested = _list_items(strategy or strategies or [])
    table = compare_jobs(jobs, data, Connection.from_arguments(arguments), requested, sample)
    if directory is not None:
        write_comparison(table, directory)
    return table


def _list_items(items: Any) -> list[Any]:
    """One item, a list, or names with commas between them."""
    if isinstance(items, str):
        return [name.strip() for name in items.split(",")]
    return (
        [x for item in items for x in _list_items(item)] if isinstance(items, Iterable) else [items]
    )
