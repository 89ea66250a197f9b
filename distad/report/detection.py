"""The report of `detect`."""

from typing import Any

import numpy as np
import pandas as pd

from distad.detectors.traits import DISTRIBUTED_KNN
from distad.errors import format_count, shorten_text
from distad.pipeline.diagnosis_text import format_roles, has_explanations
from distad.pipeline.highlights import NOT_LISTED
from distad.pipeline.result import Result
from distad.pipeline.text_summary import describe_federation, describe_result, describe_series
from distad.report.categories import draw_categories
from distad.report.charts import COLOURS, GREY, Figure, axis, build_name_axis, round_significant
from distad.report.page import MAX_ROWS, ROWS_OPEN, Page, Section, as_text, format_names
from distad.report.points import DIGITS, plot_by_verdict
from distad.report.shapes import plot_distributions, plot_principal_plane
from distad.report.traffic import plot_traffic

_MAX_SITES = 8
_GLOBAL_ONLY_ROWS = 5
# Higher scores come from infinite cells, and would overflow an axis.
HIGHEST_DRAWN = 1e100
_MEANINGS = {
    "global-only": "Flagged, yet ordinary at its own site: only the sites together reveal it.",
    "both": "Flagged, and its own site would flag it too.",
    "borderline": "Flagged, and near the top at its own site without being flagged there.",
    "unknown": "Flagged, with no local model to compare with.",
    NOT_LISTED: "Flagged, but past --max-listed, so it has no verdict and is not in anomalies.csv.",
}


def detection_page(result: Result) -> Page:
    summary, plot_data = result.summary, result.plot_data
    assert plot_data is not None
    is_split = len(summary["sites"]) > 1
    tiles = {"rows": f"{summary['rows']:,}", "flagged": f"{summary['flagged']:,}"}
    if is_split:
        tiles = {"sites": f"{len(summary['sites']):,}", **tiles}
        if not summary["verdicts"]["unknown"] == summary["flagged"] > 0:
            tiles["global-only"] = f"{summary['verdicts']['global-only']:,}"
        tiles["rows sent"] = f"{summary['traffic']['rows']:,}"
    else:
        tiles["features"] = f"{len(summary['features']):,}"
    shown = result.highlights if summary["flagged"] else plot_data.top
    sections = [
        _list_differing_sites(summary),
        _plot_local_vs_global(result, plot_data.points),
        _build_global_only_section(summary, plot_data.top, shown),
        list_incidents(result.incidents, is_split),
        build_rows_section(summary, shown),
        plot_principal_plane(plot_data, is_split),
        plot_distributions(plot_data, is_split),
        draw_categories(plot_data),
        plot_traffic(result.traffic, summary) if is_split else None,
        build_method_section(summary),
    ]
    job = f"{summary['detector']} under {summary['strategy']}"
    finding = describe_result(summary, plot_data.top)
    return Page(job, finding, tiles, sections)


def _list_differing_sites(summary: dict[str, Any]) -> Section | None:
    """The headline describes only the first, so several have a table."""
    sites = summary["differing_sites"]
    if len(sites) < 2:
        return None
    table = pd.DataFrame(sites, columns=["site", "rows", "flagged", "reason"])
    text = "Each of these is unlike most other sites in these columns, or is flagged nearly whole."
    return Section("Sites that differ", text, table=table.rename(columns={"reason": "columns"}))


def _plot_local_vs_global(result: Result, points: pd.DataFrame) -> Section | None:
    summary = result.summary
    if len(summary["sites"]) == 1:
        return None
    scores = points[["score", "local"]].abs()
    drawn = points[(scores < HIGHEST_DRAWN).all(axis=1)]
    by_site = [_plot_by_site(result.anomalies)] if summary["flagged"] else []
    if drawn.empty:
        return Section("Where the flagged rows are", figures=by_site) if by_site else None
    text = "Each mark is a row, scored by the model of all sites and by its own site's model."
    if summary["verdicts"]["global-only"]:
        text += (
            " Global-only rows lie low and to the right of the limit: far from the whole, "
            "yet ordinary at home."
        )
    if len(drawn) < (total := summary["flagged"] + summary["local_only"]):
        text += f" The plot shows {len(drawn):,} of {total:,} flagged and local-only rows."
    (limit,) = round_significant([summary["threshold"]["limit"]], DIGITS)
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": limit, "x1": limit}
    line |= {"line": {"color": GREY, "dash": "dash", "width": 1.5}, "layer": "below"}
    line |= {"name": "global limit", "showlegend": True}
    layout = {
        "xaxis": _score_axis("global score", drawn["score"]),
        "yaxis": _score_axis("local score", drawn["local"]),
        "shapes": [line] if abs(limit) < HIGHEST_DRAWN else [],
        "showlegend": True,
    }
    figure = Figure(plot_by_verdict(drawn, "score", "local"), layout, height=400)
    return Section("Local against global score", text, [figure, *by_site])


def _score_axis(title: str, scores: pd.Series) -> dict[str, Any]:
    if 0 < scores.min() < scores.max() / 200:
        return axis(
            f"{title} (log scale)", type="log", tickformat=",.6~g", minorloglabels="complete"
        )
    return axis(title)


def _plot_by_site(anomalies: pd.DataFrame) -> Figure:
    counts = anomalies.groupby(["site", "verdict"]).size().unstack(fill_value=0)
    shown = counts.loc[counts.sum(axis=1).nlargest(_MAX_SITES).index]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": verdict,
            "x": shown[verdict],
            "marker": {"color": colour},
            "width": 0.62,
            "hovertemplate": f"%{{x:,}} {verdict}<extra></extra>",
        }
        for verdict, colour in COLOURS.items()
        if verdict in shown
    ]
    title = "Listed rows by site"
    if len(shown) < len(counts):
        title += f": the first {len(shown)} of {len(counts):,}"
    layout = {
        "barmode": "stack",
        "xaxis": {"tickformat": ",d", "dtick": 1 if shown.sum(axis=1).max() < 10 else None},
        "yaxis": build_name_axis(shown.index),
        "showlegend": True,
        "legend": {"traceorder": "normal"},
    }
    return Figure(traces, layout, title, 80 + 22 * len(shown))


def _list_unused_columns(summary: dict[str, Any], top: pd.DataFrame) -> list[str]:
    has_files = top.groupby("site")["source"].nunique().max() > 1
    names = ["site", "verdict"] * (len(summary["sites"]) == 1) + ["source"] * (not has_files)
    return names + ["reason"] * has_explanations(summary)


def _build_global_only_section(
    summary: dict[str, Any], top: pd.DataFrame, highlights: pd.DataFrame
) -> Section | None:
    """A table of their own, where none is among the first `highlights`; no differing site's."""
    is_differing = top["site"].isin([site["site"] for site in summary["differing_sites"]])
    hidden = top[(top["verdict"] == "global-only") & ~is_differing]
    if hidden.empty or hidden.index.isin(highlights.index[:ROWS_OPEN]).any():
        return None
    shown = hidden.head(_GLOBAL_ONLY_ROWS).drop(columns=_list_unused_columns(summary, top))
    text = f"The worst {len(shown)} of {summary['verdicts']['global-only']:,}."
    if is_differing.any():
        text = f"The worst {len(shown)} outside the sites that differ."
    return Section("Rows that no site could see alone", text, table=shown)


def build_rows_section(summary: dict[str, Any], top: pd.DataFrame) -> Section:
    unused = _list_unused_columns(summary, top)
    if not summary["flagged"]:
        text = "No row is flagged. These have the highest scores."
        shown = top.drop(columns=unused)
        if summary["strategy"] == DISTRIBUTED_KNN and len(summary["sites"]) > 1:
            text += " Each is scored within its own site, so that no row crosses for this list."
            shown = shown.rename(columns={"score": "local score"})
        return Section("The rows that came closest", text, table=shown)
    text = "Worst first. The reason names the columns that drive the score."
    if has_explanations(summary):
        text = "Worst first. The explanation ranks the columns by their share of the score."
    if summary.get("differing_sites") or summary.get("groups"):
        text += " Only the worst rows of differing sites and groups precede the other rows."
    if summary["listed"] > MAX_ROWS:
        text += f" These are {MAX_ROWS} of the {summary['listed']:,} in anomalies.csv."
    verdicts = set() if "verdict" in unused else set(top["verdict"])
    facts = {verdict: meaning for verdict, meaning in _MEANINGS.items() if verdict in verdicts}
    return Section("Flagged rows", text, table=top.drop(columns=unused), facts=facts)


def drop_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    empty = [name for name, column in table.items() if name != "source" and column.isna().all()]
    return table.drop(columns=empty)


def list_incidents(incidents: pd.DataFrame | None, is_split: bool) -> Section | None:
    if incidents is None or incidents.empty:
        return None
    table = drop_empty_columns(incidents).drop(columns=[] if is_split else ["site"])
    text = "Flags that follow one another in a series, worst first. All are in incidents.csv."
    return Section("Incidents", text, table=table.sort_values("score", ascending=False))


def build_method_section(summary: dict[str, Any]) -> Section:
    threshold, metrics = summary["threshold"], summary.get("metrics", {})
    rule = "the detector's own"
    if summary["asked"] is not None:
        rule = f"the top {format_count(summary['asked'], 'row')}, as asked"
    if threshold["limit"] is not None and np.isfinite(threshold["limit"]):
        rule += f"; scores above {as_text(threshold['limit'])} are flagged"
    parameters = [
        f"{k} = {shorten_text(v)}" for k, v in summary["parameters"].items() if v is not None
    ]
    facts = {
        "Detector": ", ".join([summary["detector"], *parameters]),
        "Strategy": summary["strategy"] + "; equals the centralised result" * summary["exact"],
        "Threshold": rule,
        "Features": format_names(summary["features"]),
        "Roles": format_roles(summary),
        "Left out": format_names(summary["left_out"]),
        "Skipped or assumed": "; ".join(shorten_text(note, 200) for note in summary["notes"][:20]),
        "Constant": format_names(summary["constant_columns"]),
        "Too small for a local model": format_names(summary["too_small_sites"]),
        "Rows with empty cells": summary["incomplete_rows"],
        "Rows with infinite values": summary["infinite_rows"],
        "Accuracy against the labels": ", ".join(
            f"{name.replace('_', ' ').replace('auroc', 'AUROC').replace('vus pr', 'VUS-PR')} "
            f"{value:.3f}"
            for name, value in metrics.items()
            if value is not None
        ),
        "Time": f"{summary['seconds']:.2f} s",
    }
    return Section(
        "How this was found", facts=facts | describe_series(summary) | describe_federation(summary)
    )
