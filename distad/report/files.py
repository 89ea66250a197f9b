"""The files of each job: tables as CSV, a summary as JSON, and a report as HTML."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from distad.pipeline.result import Result
from distad.report.comparison import build_comparison_page
from distad.report.directory import REPORT, SCORES, SUMMARY, OutputDirectory
from distad.report.site_scores import stage_site_scores

# A spreadsheet runs text that starts like this, unless it is a plain number.
_FORMULA_START = r"^(?![-+]?[\d.]+(?:[eE][-+]?\d+)?$)(?=\s*[=+\-@]|[\t\r])"


def write_result(result: Result, directory: OutputDirectory, scores: bool) -> None:
    with stage_site_scores(result, directory) if scores else directory.staging() as stage:
        write_rows(result, stage)
        if result.report is not None:
            result.report.save(stage / REPORT)
        write_json(result.summary | ({SCORES: SCORES} if scores else {}), stage / SUMMARY)


def write_rows(result: Result, stage: Path) -> None:
    if result.events is not None:
        write_csv(result.events, stage / "events.csv")
        return
    write_csv(result.anomalies, stage / "anomalies.csv")
    if result.incidents is not None:
        write_csv(result.incidents, stage / "incidents.csv")
    if len(result.summary["sites"]) > 1:
        write_csv(result.local_only, stage / "local_only.csv")


def write_comparison(table: pd.DataFrame, directory: OutputDirectory) -> None:
    with directory.staging() as stage:
        write_csv(table, stage / "comparison.csv")
        build_comparison_page(table).save(stage / REPORT)
        write_json({"comparison": as_records(table)}, stage / SUMMARY)


def as_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(table.to_json(orient="records", double_precision=15))


def write_csv(table: pd.DataFrame, path: Path) -> None:
    columns = {name: _as_text(column) for name, column in table.items()}
    header = _as_text(pd.Series(table.columns, dtype=object))
    pd.DataFrame(columns).to_csv(path, index=False, header=list(header), lineterminator="\r\n")


def write_json(content: dict[str, Any], path: Path) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False, default=lambda value: value.tolist())
    path.write_text(text + "\n", encoding="utf-8")


def _as_text(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biufmM":
        return column
    return column.astype(object).replace(_FORMULA_START, "'", regex=True)
