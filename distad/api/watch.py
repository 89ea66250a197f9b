"""`watch`."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

lazy import pandas as pd

from distad.config.base import ColumnName, FilePath, Names
from distad.config.detection import Parameters
from distad.config.incidents import Length
from distad.config.placement import SiteNames
from distad.errors import require
lazy from distad.sites.placement import Placement
lazy from distad.sites.sources import is_path, name_sites
lazy from distad.streaming.coordinator import LOCATION_FIELDS, SCORE_FIELDS, Alert
lazy from distad.streaming.output import AlertSink, WatchResult, check_output_path, open_alert_file
lazy from distad.streaming.settings import Settings
lazy from distad.streaming.site_worker import STDIO_PATH
lazy from distad.streaming.watcher import open_watcher


def watch(
    sources: Any,
    detector: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    on_alert: Callable[[Alert], object] | None = None,
    once: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    stop: threading.Event | None = None,
    set: Parameters | None = None,
    seed: int | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    policy: str | None = None,
    every: int | None = None,
    warm_up: int | None = None,
    memory: int | None = None,
    columns: Names | None = None,
    ignore: Names | None = None,
    categorical: Names | None = None,
    time: ColumnName | None = None,
    key: ColumnName | None = None,
    min_duration: Length | None = None,
    cool_down: Length | None = None,
    budget: int | None = None,
    keep: Names | None = None,
    local: bool = True,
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
    **parameters: Any,
) -> WatchResult:
    """Score rows as they arrive in files, directories or standard input ("-"), one source a site.

    Parameters
    ----------
    sources : path, list of paths, or dict of paths by site name
    out, on_alert
        Alerts are appended to `out` as JSON Lines ("-" is standard output), and given to
        `on_alert`.
    once, stop
        It returns when `stop` is set or every source has ended, which files do only with `once`.
    checkpoint : path, optional
        Progress is saved there, and resumed from there.
    limit, policy, every, warm_up, memory
        As for `Stream`.

    The other parameters are those of `detect`.

    Returns
    -------
    WatchResult
        With `alerts`, `summary` and `traffic`.
    """
    arguments, paths = locals(), _name_sources(sources)
    placement = Placement.from_arguments(arguments)
    settings = Settings.from_arguments(detector, arguments, parameters)
    checkpoint = os.fspath(checkpoint) if checkpoint else None
    if out not in (None, STDIO_PATH):
        check_output_path(Path(str(out)).expanduser().resolve(), paths, checkpoint)
    with (
        open_watcher(paths, settings, placement, once, checkpoint) as watcher,
        open_alert_file(out) as file,
    ):
        sink = AlertSink(file, on_alert)
        watcher.follow_sources(sink, stop or threading.Event())
        fields = None if sink.retained else [*LOCATION_FIELDS, *SCORE_FIELDS]
        alerts = pd.DataFrame(sink.retained, columns=fields)
        return WatchResult(alerts, watcher.get_summary(), watcher.ledger.to_frame())


def _name_sources(sources: Any) -> dict[str, str]:
    def name_stdin(source: Any) -> Any:
        return f"stdin={STDIO_PATH}" if isinstance(source, str) and source == STDIO_PATH else source

    named = name_sites(
        list(map(name_stdin, sources)) if isinstance(sources, list) else name_stdin(sources)
    )
    require(all(map(is_path, named.values())), "watch reads paths; for tables, use distad.Stream")
    return {site: os.fspath(source) for site, source in named.items()}
