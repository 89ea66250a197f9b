"""`correlate`."""

from collections.abc import Callable
from typing import Any

from distad.config.base import ColumnName, FilePath, Names
from distad.config.correlate import CorrelateConfig
from distad.config.placement import SiteNames
lazy from distad.api.detection import run_and_write
lazy from distad.pipeline.correlate import create_scanner
lazy from distad.pipeline.kinds import create_job
lazy from distad.pipeline.result import Result


def correlate(
    data: Any,
    method: str = "simultaneous",
    *,
    out: FilePath | None = None,
    overwrite: bool = False,
    time: str | None = None,
    every: Any = None,
    key: str | None = None,
    limit: float | None = None,
    alpha: float | None = None,
    top: int | None = None,
    columns: Names | None = None,
    ignore: Names | None = None,
    categorical: Names | None = None,
    site_column: ColumnName | None = None,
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
) -> Result:
    """Find the events, keys or sites that are anomalous only across the sites of `data`.

    Parameters
    ----------
    method : {"simultaneous", "network-pca", "spread", "odd-site"}
    time, every
        The column that aligns the sites, and the width of a time bucket.
    key, limit
        For spread: the column of entities, and the total that one must reach.
    alpha : float, default 0.05
        The probability of any false event.
    top : int, optional
        List this many of the best, significant or not.

    The other parameters are those of `detect`.

    Returns
    -------
    Result
        With `events`, `heat`, `summary` and `traffic`.

    Examples
    --------
    >>> import numpy as np
    >>> loads = np.random.default_rng(0).normal(size=(500, 25))  # A column for each site.
    >>> loads[300:305] += 1.5
    >>> correlate(loads, "simultaneous").events[["start", "end"]]
       start  end
    0    300  305
    """
    arguments = locals()
    scanner = create_scanner(CorrelateConfig.from_arguments(arguments))
    # `alpha` is already set on the scanner. Unlike in `detect`, it may be combined with `top`.
    return run_and_write(create_job(scanner, arguments | {"alpha": None}, {}), data, arguments)
