"""The report of `detect` for time series."""

from typing import Any

import numpy as np
import pandas as pd

from distad.errors import shorten_text
from distad.pipeline.result import Result
from distad.pipeline.series.plots import Plot
from distad.pipeline.text_summary import describe_result
from distad.report.charts import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    Figure,
    Trace,
    axis,
    label,
    round_significant,
)
from distad.report.detection import (
    HIGHEST_DRAWN,
    build_method_section,
    build_rows_section,
    drop_empty_columns,
    list_incidents,
)
from distad.report.page import Page, Section
from distad.report.traffic import plot_traffic

_DIGITS = 12
_BAND_COLOUR = "rgba(47,111,179,0.16)"


def build_series_page(result: Result) -> Page:
    summary = result.summary
    is_split = len(summary["sites"]) > 1
    counts = {
        "series": summary["series"],
        "rows": summary["rows"],
        "flagged": summary["flagged"],
        "incidents raised": summary["incidents"].get("raised", 0),
    }
    sections = [
        _build_plot_section(result, is_split),
        list_incidents(result.incidents, is_split),
        build_rows_section(summary, drop_empty_columns(result.anomalies))
        if summary["flagged"]
        else None,
        plot_traffic(result.traffic, summary) if is_split else None,
        build_method_section(summary),
    ]
    tiles = {caption: f"{count:,}" for caption, count in counts.items()}
    job = f"{summary['detector']} on time series"
    return Page(job, describe_result(summary, result.anomalies), tiles, sections)


def _build_plot_section(result: Result, is_split: bool) -> Section | None:
    if not result.plot_data:
        return None
    text = "Worst first. A long series is thinned, and keeps its extremes."
    if any("value" not in plot.points for plot in result.plot_data):
        text += " Values stay at their sites, so scores are drawn; --keep shows a column's values."
    limit = result.summary["threshold"]["limit"]
    return Section(
        "Flagged series", text, [_build_figure(p, limit, is_split) for p in result.plot_data]
    )


def _build_figure(plot: Plot, limit: float, is_split: bool) -> Figure:
    points, measure = plot.points, "value" if "value" in plot.points else "score"
    markers = {"mode": "markers", "name": "flagged", "marker": {"color": ORANGE, "size": 8}}
    traces = [
        _build_line(points, measure, INK),
        _build_line(points[points["flagged"]], measure, INK) | markers,
    ]
    shapes = _shade_intervals(plot.intervals)
    if measure == "value":
        traces = _build_band(points.dropna(subset="expected")) + traces
    elif limit < HIGHEST_DRAWN:
        position = {"xref": "paper", "x0": 0, "x1": 1, "y0": limit, "y1": limit}
        shapes.append({"type": "line", **position, "line": {"color": GREY, "dash": "dash"}})
    title = shorten_text(plot.column)
    title += "" if pd.isna(plot.key) else f" of {shorten_text(plot.key)}"
    title += f" at {shorten_text(plot.site)}" * is_split
    y_axis = axis(label(plot.column) if measure == "value" else "score")
    return Figure(traces, {"yaxis": y_axis, "shapes": shapes, "showlegend": True}, title, 260)


def _build_line(points: pd.DataFrame, column: str, colour: str, width: float = 1) -> Trace:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": column,
        "x": _format_axis_times(points["time"]),
        "y": round_significant(points[column].where(points[column].abs() < HIGHEST_DRAWN), _DIGITS),
        "line": {"color": colour, "width": width},
    }


def _build_band(points: pd.DataFrame) -> list[Trace]:
    """A one-sided band ends at the expected value."""
    if points.empty:
        return []
    edges = points[["lower", "upper"]]
    points = points.assign(**edges.mask(np.isinf(edges), points["expected"], axis=0))
    fill = {"fill": "tonexty", "fillcolor": _BAND_COLOUR, "name": "band"}
    return [
        _build_line(points, "lower", BLUE, 0) | {"showlegend": False},
        _build_line(points, "upper", BLUE, 0) | fill,
        _build_line(points, "expected", BLUE),
    ]


def _shade_intervals(intervals: pd.DataFrame) -> list[dict[str, Any]]:
    style = {"type": "rect", "fillcolor": ORANGE, "opacity": 0.15, "line": {"width": 0}}
    ends = zip(
        _format_axis_times(intervals["time"]), _format_axis_times(intervals["end"]), strict=True
    )
    return [style | {"yref": "paper", "y0": 0, "y1": 1, "x0": a, "x1": b} for a, b in ends]


def _format_axis_times(times: pd.Series) -> np.ndarray:
    """Plotly does not support time zones, so timestamps are given in local time."""
    if times.dtype.kind in "if":
        return times.to_numpy()
    return np.array([str(time.tz_localize(None)) for time in times], object)
