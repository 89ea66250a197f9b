"""Bar charts of categorical columns."""

import numpy as np

from distad.errors import shorten_text
from distad.pipeline.plot_categories import CategoryFractions
from distad.pipeline.plot_data import PlotData
from distad.report.charts import BLUE, GREY, SITE_COLOURS, Figure, Trace, build_name_axis, label
from distad.report.page import Section


def draw_categories(plot_data: PlotData) -> Section | None:
    columns = plot_data.categories
    if not columns:
        return None
    text = (
        "The share of rows in the commonest categories, "
        "starting with the columns that the reasons name most."
    )
    if any(column.names is None for column in columns):
        text += " Categories are numbered by frequency; --keep shows a column's names."
    return Section("Categories", text, [_draw_column(column) for column in columns])


def _draw_column(column: CategoryFractions) -> Figure:
    names = column.names or [f"category {rank}" for rank in range(1, len(column.pooled))]
    names = [name or "(empty)" for name in names]
    if column.pooled[-1] or (column.flagged is not None and column.flagged[-1]):
        names.append("(all others)")

    def build_trace(name: str, fractions: np.ndarray, colour: str) -> Trace:
        return {
            "name": label(name),
            "x": fractions[: len(names)].round(4),
            "y": list(range(len(names))),
            "marker": {"color": colour, "line": {"color": "white", "width": 1}},
            "hovertemplate": "%{fullData.name}: %{x:.1%}<extra></extra>",
        }

    bars = [("all rows", column.pooled, GREY), ("flagged rows", column.flagged, BLUE)]
    traces = [
        build_trace(name, fractions, colour) | {"type": "bar", "orientation": "h"}
        for name, fractions, colour in bars
        if fractions is not None
    ]
    traces += [
        build_trace(name, fractions, colour) | {"type": "scatter", "mode": "markers"}
        for (name, fractions), colour in zip(column.sites.items(), SITE_COLOURS, strict=False)
    ]
    layout = {
        "xaxis": {"tickformat": ".0%", "rangemode": "tozero"},
        "yaxis": build_name_axis(names),
        "showlegend": True,
    }
    height = 90 + 26 * len(names) + 12 * len(column.sites)
    return Figure(traces, layout, shorten_text(column.column), height, half=True)
