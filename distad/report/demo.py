"""The files of `demo`: those of its three jobs, with one report for them all."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from distad.pipeline.demo import STORY
from distad.pipeline.result import Result
from distad.pipeline.text_summary import describe_events
from distad.report.comparison import build_strategy_section
from distad.report.correlation import build_event_section
from distad.report.directory import REPORT, SUMMARY, OutputDirectory
from distad.report.files import as_records, write_csv, write_json, write_rows
from distad.report.heat import plot_heat_map
from distad.report.page import Page, Section

_MARK = "demo"


def is_demo_directory(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((path / SUMMARY).read_bytes()).get(_MARK) is True
    return False


def write_demo(
    rows: Result, joint: Result, table: pd.DataFrame, directory: OutputDirectory
) -> None:
    others = {_MARK: True, "correlate": joint.summary, "comparison": as_records(table)}
    with directory.staging() as stage:
        write_rows(rows, stage)
        write_rows(joint, stage)
        write_csv(table, stage / "comparison.csv")
        _build_page(rows.report, joint, table).save(stage / REPORT)
        write_json(rows.summary | others, stage / SUMMARY)


def _build_page(page: Page, joint: Result, table: pd.DataFrame) -> Page:
    event = describe_events(joint.summary, joint.anomalies)
    sentences = (*page.finding.sentences[:1], f"{event.headline}.", *event.sentences[:1])
    sites, scores, *rows, sent, method = page.sections
    sections = [
        sites,
        scores,
        build_event_section(joint.anomalies),
        plot_heat_map(joint.heat, joint.anomalies),
        *rows,
        build_strategy_section(table),
        sent,
        Section("What was planted", STORY),
        method,
    ]
    finding = replace(page.finding, sentences=sentences)
    tiles = page.tiles | {"events": f"{len(joint.anomalies):,}"}
    return replace(page, job="demo", finding=finding, tiles=tiles, sections=sections)
