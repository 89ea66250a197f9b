"""Progress and results on the terminal. Users' text is never read as markup."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
lazy import pandas as pd

from distad.errors import make_printable
lazy from distad.io.columns import abridge
lazy from distad.pipeline.diagnosis_text import (
    GROUP_COLUMN,
    format_roles,
    format_site_finding,
    has_explanations,
    list_group_findings,
)
lazy from distad.pipeline.result import Result
lazy from distad.pipeline.text_summary import (
    describe_federation,
    describe_series,
    format_flag_count,
    format_sites,
    list_unit_columns,
)

_ROWS_SHOWN = 10
_SITES_SHOWN = 4
_SERIES_COLUMNS = ("key", "time", "end", "kind")
_PIPE_WIDTH = 200


@contextmanager
def show_progress() -> Iterator[Callable[[float], None]]:
    """A bar for the current round, on a terminal only."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task, rounds = bar.add_task("Starting", total=None), 0

        def show(share: float) -> None:
            nonlocal rounds
            rounds += share == 0
            # A bar that reached its total would stop the clock.
            bar.update(task, description=f"Round {rounds}", total=1.001, completed=share)

        yield show


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show the log from the level INFO up. Standard output is left to results."""
    log, handler = logging.getLogger("distad"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def show_result(found: Result, out: str | None) -> None:
    if found.events is not None:
        _show_events(found.events, found.summary, out)
        return
    summary, traffic = found.summary, found.summary["traffic"]
    asked = "" if summary["asked"] is None else f" ({summary['asked']:,} asked for)"
    flagged = format_flag_count(summary)
    if sites := summary.get("differing_sites"):
        _print_line(". ".join(format_site_finding(sites)))
    _print_line(
        f"{summary['detector']} under {summary['strategy']} flagged {flagged}{asked} "
        f"at {format_sites(summary)} in {summary['seconds']:.2f} s."
    )
    for warning in summary.get("warnings", ()):
        _print_line(f"Warning: {warning}")
    for finding in list_group_findings(summary):
        _print_line(finding)
    if summary["flagged"]:
        shown = found.highlights.head(_ROWS_SHOWN)
        names = ["site", "source", "row", "score", "verdict", "reason"]
        if has_explanations(summary):
            names[-1:] = [GROUP_COLUMN] * bool(summary["groups"]) + ["explanation"]
        if found.incidents is not None:
            names += [
                name for name in _SERIES_COLUMNS if name in shown and shown[name].notna().any()
            ]
        if shown.groupby("site")["source"].nunique().max() <= 1:
            names.remove("source")
        if "unit" in summary:
            location_columns = names[:-3] if summary["unit"] == "sequence" else ["sites"]
            names = [*location_columns, *list_unit_columns(summary, shown), *names[-3:]]
        show_table(names, shown[names].itertuples(index=False))
    counts = {**summary["verdicts"], "local-only": summary["local_only"]}
    metrics = summary.get("metrics", {})
    notes = {
        **describe_series(summary),
        **describe_federation(summary),
        "Missing sites": ", ".join(summary["missing_sites"]),
        "Verdicts": ", ".join(f"{count:,} {name}" for name, count in counts.items() if count),
        "Listed": summary["listed"] < summary["flagged"] and f"the worst {summary['listed']:,}",
        "Features": abridge(summary["features"]),
        "Roles": format_roles(summary),
        "Left out": summary["left_out"] and abridge(summary["left_out"]),
        "Not exact, for want of the covariances of": ", ".join(summary.get("withheld_columns", ())),
        "Constant": summary["constant_columns"] and abridge(summary["constant_columns"]),
        "Rows with empty cells": summary["incomplete_rows"],
        "Rows with infinite values": summary["infinite_rows"],
        "Too small for a local model": summary["too_small_sites"]
        and abridge(summary["too_small_sites"]),
        "Accuracy": ", ".join(f"{k} {v:.3f}" for k, v in metrics.items() if v is not None),
        "Traffic": f"{filesize.decimal(traffic['bytes'])} in {traffic['rounds']} rounds, "
        f"{traffic['rows']:,} rows",
        "Written to": out,
    }
    _show_notes(summary, notes)


def _show_events(events: pd.DataFrame, summary: dict[str, Any], out: str | None) -> None:
    traffic = summary["traffic"]
    _print_line(
        f"{summary['method']} found {summary['events']:,} event(s) in {summary['rows']:,} rows "
        f"at {format_sites(summary)} in {summary['seconds']:.2f} s."
    )
    if summary["events"]:
        shown = events.head(_ROWS_SHOWN)
        shown = shown.astype({edge: str for edge in ("start", "end") if edge in shown})
        shown["sites"] = [abridge(names.split(", "), _SITES_SHOWN) for names in shown["sites"]]
        show_table(list(shown.columns), shown.itertuples(index=False))
    notes = {
        "Missing sites": ", ".join(summary["missing_sites"]),
        **describe_federation(summary),
        "Buckets": "every" in summary and f"{summary['buckets']:,} of {summary['every']}",
        "Values": summary["features"] and abridge(summary["features"]),
        "Empty or infinite cells": summary["unused_cells"],
        "Sites with too little to compare": summary.get("unused_sites")
        and abridge(summary["unused_sites"]),
        "Traffic": f"{filesize.decimal(traffic['bytes'])} in {traffic['rounds']} rounds",
        "Written to": out,
    }
    _show_notes(summary, notes)


def _show_notes(summary: dict[str, Any], notes: dict[str, Any]) -> None:
    show_reading_notes(summary["notes"])
    for name, note in notes.items():
        if note:
            _print_line(f"{name}: {note}")


def show_reading_notes(notes: Sequence[str]) -> None:
    for note in notes[:_ROWS_SHOWN]:
        _print_line(f"Note: {note}")
    if len(notes) > _ROWS_SHOWN:
        _print_line(f"Note: and {len(notes) - _ROWS_SHOWN:,} more")


def show_comparison(lines: pd.DataFrame) -> None:
    short = {
        "rows_sent": "rows sent",
        "max_score_difference": "score diff",
        "average_precision": "AP",
    }
    lines = lines.assign(bytes=lines["bytes"].map(filesize.decimal)).rename(columns=short)
    show_table(list(lines.columns), lines.itertuples(index=False))


def show_detectors(entries: list[dict[str, Any]]) -> None:
    names = ["name", "family", "strategies", "exact", "finds"]
    show_table(names, ([entry[name] for name in names] for entry in entries))


def show_table(names: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    lines = list(lines)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, first in zip(names, lines[0], strict=True):
        is_number = isinstance(first, int | float) and not isinstance(first, bool)
        grid.add_column(name, justify="right" if is_number else "left", overflow="fold")
    for line in lines:
        grid.add_row(*map(_format_cell, line))
    _create_console().print(grid)


def _format_cell(value: Any) -> str:
    if value is pd.NaT or value is pd.NA:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return "" if pd.isna(value) else f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.3g}"
    return make_printable(", ".join(value) if isinstance(value, list) else str(value))


def _print_line(text: str) -> None:
    _create_console().print(make_printable(text), soft_wrap=True)


def _create_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console
