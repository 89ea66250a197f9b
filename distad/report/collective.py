"""The report of `detect` for sequences, regions and graphs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from distad.errors import format_count
from distad.pipeline.result import Result
from distad.pipeline.text_summary import describe_result, list_unit_columns
from distad.report.charts import COLOURS, GREY, Figure, Trace, axis, label, round_significant
from distad.report.detection import build_method_section, build_rows_section
from distad.report.page import MAX_ROWS, Page, Section
from distad.report.traffic import plot_traffic

_MAX_MARKERS, _MAX_CIRCLES = 2000, 30
_KM_PER_DEGREE = 111.195
# A pattern's representative row does not locate it, and its reason already has the counts.
_CSV_ONLY_COLUMNS = (
    "site",
    "source",
    "row",
    "observed",
    "expected",
    "kind",
    "neighbours",
    "links",
    "expected_links",
    "core",
)
_VERDICT_DESCRIPTIONS = {
    "global-only": "Flagged, and no site would flag it from its own rows.",
    "both": "Flagged, and a site would flag it from its own rows too.",
    "borderline": "Near the limit: no site flags it alone, but it is not clearly hidden either.",
}


def build_collective_page(result: Result) -> Page:
    summary, table = result.summary, result.anomalies
    unit, is_split = summary["unit"], len(summary["sites"]) > 1
    counts = {
        "sites": len(summary["sites"]) if is_split else None,
        "rows": summary["rows"],
        f"{unit}s": summary.get(f"{unit}s"),
        "flagged": summary["flagged"],
        "global-only": summary["verdicts"]["global-only"] if is_split else None,
    }
    method = build_method_section(summary)
    threshold = method.facts["Threshold"].replace(" row", f" {unit}")
    sections = [
        {"sequence": _plot_lengths, "region": _plot_regions, "node": _plot_egonets}[unit](table)
        if len(table)
        else None,
        _build_table_section(summary, table, list_unit_columns(summary, table))
        if len(table)
        else None,
        plot_traffic(result.traffic, summary) if is_split else None,
        replace(method, facts=method.facts | {"Threshold": threshold}),
    ]
    tiles = {caption: f"{count:,}" for caption, count in counts.items() if count is not None}
    job = f"{summary['detector']} under {summary['strategy']}"
    return Page(job, describe_result(summary, table), tiles, sections)


def _build_table_section(
    summary: dict[str, Any], anomalies: pd.DataFrame, leading_columns: list[str]
) -> Section:
    section, unit = build_rows_section(summary, anomalies), summary["unit"]
    assert section.table is not None
    text = "Worst first."
    if len(anomalies) > MAX_ROWS:
        total = format_count(len(anomalies), unit)
        text += f" These are the first {MAX_ROWS} of {total} in anomalies.csv."
    hidden = [] if unit == "sequence" else list(_CSV_ONLY_COLUMNS)
    hidden += ["sites"] * (unit != "sequence" and len(summary["sites"]) == 1)
    facts = {
        verdict: _VERDICT_DESCRIPTIONS.get(verdict, description)
        for verdict, description in section.facts.items()
    }
    table = section.table.drop(columns=hidden, errors="ignore")
    if unit != "sequence":
        table = table[list(dict.fromkeys([*leading_columns, *table]))]
    return Section(f"Flagged {unit}s", text, table=table, facts=facts)


def _build_markers(
    table: pd.DataFrame, x: pd.Series, y: pd.Series, names: pd.Series
) -> list[Trace]:
    return [
        {
            "type": "scatter",
            "mode": "markers",
            "name": verdict,
            "x": round_significant(x[group.index], 8),
            "y": round_significant(y[group.index], 8),
            "text": [
                f"{label(name)}<br>{label(reason, 120)}"
                for name, reason in zip(names[group.index], group["reason"], strict=True)
            ],
            "hoverinfo": "text",
            "marker": {"color": COLOURS[verdict], "size": 9, "opacity": 0.8},
        }
        for verdict, group in table.head(_MAX_MARKERS).groupby("verdict")
    ]


def _plot_lengths(table: pd.DataFrame) -> Section:
    names = table["key"] if table.columns[6] == "key" else "row " + table["row"].astype(str)
    is_wide = table["score"].max() > 200 * table["score"].min()
    layout = {
        "xaxis": axis("symbols in the sequence", rangemode="tozero"),
        "yaxis": axis("score", type="log" if is_wide else "linear"),
        "showlegend": True,
    }
    figure = Figure(
        _build_markers(table, table["length"], table["score"], names), layout, height=320
    )
    return Section("Score against length", "Each mark is a flagged sequence.", [figure])


def _plot_regions(table: pd.DataFrame) -> Section:
    table = table.head(_MAX_CIRCLES)
    x, y, radii = (table.iloc[:, index] for index in (6, 7, 8))
    aspect = pd.Series(1.0, table.index)
    if x.name == "lon":
        radii, aspect = radii / _KM_PER_DEGREE, 1 / np.cos(np.radians(y)).clip(0.05)
    circles = [
        {"type": "circle", "x0": a - r * s, "x1": a + r * s, "y0": b - r, "y1": b + r}
        | {"fillcolor": COLOURS[verdict], "opacity": 0.25, "line": {"width": 0}, "layer": "below"}
        for a, b, r, s, verdict in zip(x, y, radii, aspect, table["verdict"], strict=True)
    ]
    layout = {
        "xaxis": axis(x.name),
        "yaxis": axis(y.name, scaleanchor="x", scaleratio=aspect[0]),
        "shapes": circles,
        "showlegend": True,
    }
    names = pd.Series([f"region {rank}" for rank in table.index + 1])
    text = f"The worst {format_count(len(table), 'region')}, drawn to scale."
    return Section(
        "Where the regions lie", text, [Figure(_build_markers(table, x, y, names), layout)]
    )


def _plot_egonets(table: pd.DataFrame) -> Section:
    sizes = np.geomspace(1, 2 * table["neighbours"].max(), 40)
    bounds = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": name,
            "x": round_significant(sizes),
            "y": round_significant(edges),
        }
        | {"line": {"color": GREY, "width": 1, "dash": dash}, "hoverinfo": "skip"}
        for name, edges, dash in (
            ("star", sizes, "dot"),
            ("clique", sizes * (sizes + 1) / 2, "dash"),
        )
    ]
    markers = _build_markers(
        table, table["neighbours"], table["neighbours"] + table["links"], table["node"]
    )
    layout = {
        "xaxis": axis("neighbours", type="log"),
        "yaxis": axis("edges in the egonet", type="log"),
        "showlegend": True,
    }
    text = "Each mark is a flagged node. Its egonet is itself, its neighbours and their links."
    return Section("Between star and clique", text, [Figure(bounds + markers, layout)])
