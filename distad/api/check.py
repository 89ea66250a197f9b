"""`check`."""

from typing import Any

from distad.config.base import ColumnName, FilePath, Names
from distad.config.detection import Parameters
from distad.config.incidents import Length
from distad.config.placement import SiteNames
lazy from distad.pipeline.check import CheckResult, check_job
lazy from distad.pipeline.kinds import create_job
lazy from distad.pipeline.opening import Connection


def check(
    data: Any,
    detector: Any = None,
    *,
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
    **parameters: Any,
) -> CheckResult:
    """Find what `detect` would meet with these options. Each site reads its rows, and sends none.

    The parameters are those of `detect`.

    Returns
    -------
    CheckResult
        With `ok`, `problems`, `warnings`, `sites`, `workers`, `features` and `crosses`.

    Examples
    --------
    >>> import numpy as np
    >>> result = check({"a": np.eye(9), "b": "absent.csv"})
    >>> result.ok, result.sites["status"].tolist()
    (False, ['ready', 'unreadable'])
    """
    arguments = locals()
    job, data = create_job(detector, arguments, parameters).bind_data(data)
    return check_job(job, data, Connection.from_job(job, arguments, "detect"))
