"""The report of `correlate`."""

import pandas as pd
from rich.filesize import decimal

from distad.pipeline.result import Result
from distad.pipeline.text_summary import describe_result, shorten_text
from distad.report.charts import COLOURS, GREY, plot_bars
from distad.report.heat import plot_heat_map
from distad.report.page import MAX_ROWS, Page, Section, as_text, format_names
from distad.report.traffic import plot_traffic

_MAX_BARS = 15


def build_correlation_page(result: Result) -> Page:
    summary, events = result.summary, result.anomalies
    tiles = {
        "sites": f"{len(summary['sites']) if result.heat is None else result.heat.shape[1]:,}",
        "rows": f"{summary['rows']:,}",
        "listed" if summary.get("top") else "events": f"{len(events):,}",
        "global-only": f"{(events['verdict'] == 'global-only').sum():,}",
        "traffic": decimal(summary["traffic"]["bytes"]),
    }
    facts = {
        "Method": summary["method"],
        "Chance of any false event": not summary.get("limit") and f"{summary['alpha']:g}",
        "Limit": summary.get("limit"),
        "Buckets": "every" in summary
        and f"{summary['buckets']:,} of {shorten_text(summary['every'])}",
        "Values": format_names(summary.get("features", ())),
        "Sites with too little to compare": format_names(summary.get("unused_sites", ())),
        "Empty or infinite cells": summary.get("unused_cells"),
        "Time": f"{summary['seconds']:.2f} s",
    }
    sections = [
        build_event_section(events),
        plot_heat_map(result.heat, events),
        plot_traffic(result.traffic, summary),
        Section("How this was found", facts=facts),
    ]
    return Page(
        f"correlate by {summary['method']}", describe_result(summary, events), tiles, sections
    )


def build_event_section(events: pd.DataFrame) -> Section | None:
    if events.empty:
        return None
    text = "Strongest first. A global-only event is one that no site would have raised alone."
    if len(events) > MAX_ROWS:
        text += f" These are the first {MAX_ROWS} of the {len(events):,} in events.csv."
    figures = []
    if len(events) > 1 and "start" not in events:
        top_events = events.head(_MAX_BARS)
        texts = [as_text(score) for score in top_events["score"]]
        colours = [COLOURS.get(verdict, GREY) for verdict in top_events["verdict"]]
        figures.append(
            plot_bars("Score", top_events.iloc[:, 0], top_events["score"].clip(0), texts, colours)
        )
    shown = events.head(MAX_ROWS)
    shown = shown.assign(sites=[format_names(names.split(", "), 4) for names in shown["sites"]])
    return Section("Events", text, figures, shown.drop(columns=["sites"] * ("site" in shown)))
