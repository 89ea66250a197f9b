"""Before a job: are the workers, files and columns in order, and what would cross?"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from distad.backends.guard import create_refusal
from distad.backends.threads import ThreadRunner
from distad.detectors.traits import CENTRALISED, DATA_EXCHANGE, LOCAL, ROWS_STAY_HOME
from distad.errors import InputError, SiteError
from distad.io.columns import abridge, union_columns
from distad.io.table import Table
from distad.pipeline.job import Job
from distad.pipeline.listing import AnomalyTableBuilder
from distad.pipeline.opening import Connection
from distad.sites import run
from distad.sites.dataset import Dataset
from distad.sites.driver import Session
from distad.sites.federated import require_enough_rows
from distad.sites.sources import open_tables, read_streams
lazy from distad.pipeline.federated.summary import list_crossings

_SITE_COLUMNS = ["site", "status", "files", "rows", "columns", "no_rows"]
# Workers unpickle one another's values, and must compute the same ones.
_MUST_MATCH = ("distad", "dask", "distributed")
_PACKAGES = (*_MUST_MATCH, "numba", "numpy", "pandas", "pyarrow")


@dataclass
class CheckResult:
    """`problems` would stop the job, and `warnings` would not. With threads, `workers` is empty."""

    sites: pd.DataFrame = field(default_factory=partial(pd.DataFrame, columns=_SITE_COLUMNS))
    workers: pd.DataFrame = field(default_factory=pd.DataFrame)
    features: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing_sites: list[str] = field(default_factory=list)
    strategy: str | None = None
    crosses: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    @contextmanager
    def record_problems(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except (InputError, SiteError) as error:
            self.problems.append(f"{prefix}{error.args[0]}")


def check_job(job: Job, data: Any, connection: Connection) -> CheckResult:
    """In a federation, this checks one site's part. It writes nothing to the exchange."""
    result, sources = CheckResult(), connection.name_sources(read_streams(data))
    placement, member = connection.placement, connection.federation
    with result.record_problems(), placement.connect(sources) as (session, absent):
        if not isinstance(session.runner, ThreadRunner):
            _check_workers(result, session.runner.monitor)  # type: ignore[attr-defined]
        may_read = result.ok
        with result.record_problems():
            placement.admit(sources, session, absent)
        # Where workers are not pinned, a refusal means that they may not read the files.
        may_read &= result.ok or bool(session.runner.pinned_sites)
        result.missing_sites = list(session.missing_sites)
        lines = []
        for name, source in sources.items():
            line = {"site": name, "no_rows": session.runner.refuses_rows(name)}
            if name in absent or name in session.missing_sites:
                line["status"] = "missing"
            else:
                line["status"] = "unreadable" if may_read else "not read"
                with result.record_problems(f"{name}: "):
                    line |= _survey_source({name: source}, job, session) if may_read else {}
            lines.append(line)
        counts = dict.fromkeys(["files", "rows", "columns"], "Int64")
        result.sites = pd.DataFrame(lines, columns=_SITE_COLUMNS).astype(counts)
        if result.ok:
            dataset = run(Dataset.open(sources, job.roles, session))
            result.features, result.left_out = list(dataset.features), dataset.left_out
            result.notes = dataset.notes
            with result.record_problems():
                placement.check_sizes(dataset.rows)
            with result.record_problems():
                run(run(job.load(dataset)).collect(_load_rows))
            _check_crossing(result, dataset, job)
            if member is not None:
                result.crosses = list_crossings(member, job)
                result.notes.append(f"a run logs what crosses in {member.log_path}")
                require_enough_rows(member, dataset.rows.n_rows)
                connection.try_detector(sources, job.roles, session)
    return result


def _check_workers(result: CheckResult, monitor: Any) -> None:
    from distad.backends.cluster_file import is_loopback
    from distad.backends.monitor import list_sites

    versions = monitor.wait(partial(monitor.client.get_versions, packages=_PACKAGES))
    own = versions["client"]["packages"]
    others = {"the scheduler": versions["scheduler"]["packages"]}
    lines = []
    for address, worker in monitor.workers().items():
        packages = versions["workers"].get(address, {}).get("packages", {})
        others[f"the worker at {address}"] = packages
        line = {"worker": address, "sites": ", ".join(list_sites(worker["resources"]))}
        line |= {"threads": worker["nthreads"], "memory": worker["memory_limit"] or 0}
        lines.append(line | {name: packages.get(name) for name in ("python", *_PACKAGES)})
        if not (address.startswith(("tls://", "inproc://")) or is_loopback(address)):
            result.warnings.append(f"the worker at {address} listens on a network without TLS")
    result.workers = pd.DataFrame(lines)
    for who, packages in others.items():
        for name in ("python", *_PACKAGES):
            if packages.get(name) != own[name]:
                is_fatal = name in _MUST_MATCH or not packages.get(name)
                has = f"{name} {packages[name]}" if packages.get(name) else f"no {name}"
                notes = result.problems if is_fatal else result.warnings
                notes.append(f"{who} has {has}, and the coordinator {own[name]}")


def _survey_source(source: dict[str, Any], job: Job, session: Session) -> dict[str, Any]:
    """Alone, a site may have no rows or no feature, and still be a sound part of the whole."""
    tables, *_ = run(open_tables(source, session, job.roles.reading))
    surveys = run(tables.collect(Table.survey))
    return {
        "status": "ready",
        "files": len({chunk.source for survey in surveys for chunk in survey.chunks} - {None}),
        "rows": sum(survey.row_count for survey in surveys),
        "columns": len(union_columns(survey.columns for survey in surveys)),
    }


def _load_rows(rows: Any) -> None:
    """Loading the rows is the test: it fails on a cell or a column that the job could not use."""


def _check_crossing(result: CheckResult, dataset: Dataset, job: Job) -> None:
    rows, traits, config = dataset.rows, job.traits, job.config
    result.strategy = strategy = job.choose_strategy(len(rows.names))
    hosts = dict.fromkeys(partition.task.host for partition in rows.partitions)
    pooled = min(config.sample or rows.n_rows, rows.n_rows)
    is_pooled = strategy in (CENTRALISED, DATA_EXCHANGE)
    sends_rows = is_pooled or (strategy not in ROWS_STAY_HOME and len(hosts) > 1)
    crosses = ["file names, column names and row counts"]
    if is_pooled:
        crosses.append(f"ROWS: {pooled:,} rows of {len(dataset.features):,} features, to one place")
    elif strategy != LOCAL:
        crosses.append(f"{'ROWS: ' if sends_rows else ''}{traits.sends}")
        if traits.reveals_values:
            crosses.append("some cells' own values, such as a maximum or a median")
    crosses.append("the highest scores, and the row numbers and reasons of flagged rows")
    kept = AnomalyTableBuilder.from_option(dataset, config.keep).kept
    if kept:
        crosses.append(f"ROWS: the flagged rows' cells in {abridge(kept)}")
    result.crosses = crosses
    if sends_rows or kept:
        refusing = filter(rows.session.runner.refuses_rows, hosts)
        result.problems += [str(create_refusal(host)) for host in refusing]
