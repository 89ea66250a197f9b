"""Each site's deviations over time, as a heat map with the events marked."""

from datetime import timezone
from typing import Any

import numpy as np
import pandas as pd

from distad.errors import format_count
from distad.report.charts import INK, ORANGE, Figure, Trace, axis, build_name_axis, label
from distad.report.page import Section

_MAX_SITES, _MAX_STRIPES, _MAX_MARKS = 40, 400, 30
_BUCKETS_AROUND = 30
_COLD_TO_HOT = [[0, "#1d5a9e"], [0.35, "#dbe7f3"], [0.5, "#fff"], [0.65, "#fbe0d2"], [1, "#c73d0a"]]


def plot_heat_map(heat: pd.DataFrame | None, events: pd.DataFrame) -> Section | None:
    if heat is None or len(heat) < 2:
        return None
    marked = events.head(_MAX_MARKS)
    spans = np.column_stack([heat.index.get_indexer(marked[edge]) for edge in ("start", "end")])
    sites = _select_sites(heat, marked)
    figures = [_build_figure("The whole period", heat, sites, spans)]
    if len(spans) and len(heat) > 4 * _BUCKETS_AROUND:
        first, last = spans[0].tolist()
        margin = max(_BUCKETS_AROUND, last - first)
        start = max(0, first - margin)
        near = heat.iloc[start : last + margin + 1]
        figures.insert(0, _build_figure("Around the strongest event", near, sites, spans - start))
    text = (
        "How far each site is from its own normal, in standard deviations: orange is high and "
        "blue is low. The line is the mean of all sites, and events are boxed."
    )
    if len(sites) < heat.shape[1]:
        text += f" Of {heat.shape[1]:,} sites, {len(sites)} are shown, those in events first."
    return Section("Sites over time", text, figures)


def _select_sites(heat: pd.DataFrame, events: pd.DataFrame) -> list[str]:
    """In their given order, unless there are too many to show."""
    if heat.shape[1] <= _MAX_SITES:
        return list(heat.columns)
    # A site's name may itself hold a comma, so the list is searched and not split.
    drivers = f", {', '.join(events['sites'])}, "
    sort_keys = [drivers.find(f", {site}, ") % len(drivers) for site in heat.columns]
    return list(heat.columns[np.argsort(sort_keys, kind="stable")[:_MAX_SITES]])


def _build_figure(title: str, heat: pd.DataFrame, sites: list[str], spans: np.ndarray) -> Figure:
    width = -(-len(heat) // _MAX_STRIPES)
    stripes = heat.groupby(np.arange(len(heat)) // width).mean().clip(-1e6, 1e6)
    edges, unit = _compute_edges(heat.index)
    x = [*edges[:-1:width], edges[-1]]
    usual = stripes[sites].abs().stack().quantile(0.9)
    reach = round(2 * usual, 1) if usual > 0.05 else 1.0
    cells = {
        "type": "heatmap",
        "x": x,
        "z": stripes[sites].to_numpy(float).T.round(2),
        "zmin": -reach,
        "zmax": reach,
        "colorscale": _COLD_TO_HOT,
        "colorbar": {"thickness": 10, "len": 0.7, "y": 0, "yanchor": "bottom", "outlinewidth": 0},
        "hovertemplate": "%{x}: %{z:+.2f}<extra></extra>",
    }
    mean = stripes.mean(axis=1).round(2).tolist()
    line: Trace = {
        "type": "scatter",
        "mode": "lines",
        "x": x,
        "y": [*mean, mean[-1]],
        "yaxis": "y2",
    }
    line |= {"line": {"color": INK, "width": 1.2, "shape": "hv"}, "hoverinfo": "x+y"}
    boxes = [
        {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": ORANGE, "width": 1.5}}
        | {"x0": edges[max(first, 0)], "x1": edges[min(last + 1, len(heat))]}
        for first, last in spans.tolist()
        if last >= 0 and first < len(heat)
    ]
    rows_height = max(90, 16 * len(sites))
    split = rows_height / (rows_height + 80)
    layout = {
        "xaxis": axis(label(unit), showgrid=False, range=[x[0], x[-1]]),
        "yaxis": {"domain": [0, split], **build_name_axis(sites), "ticks": ""},
        "yaxis2": {"domain": [split + 0.04, 1], "anchor": "x", "nticks": 4},
        "shapes": boxes,
        "showlegend": False,
    }
    if width > 1:
        title += f", in means of {format_count(width, 'bucket')}"
    return Figure([cells, line], layout, title, rows_height + 150)


def _compute_edges(starts: pd.Index) -> tuple[list[Any], str]:
    """Each bucket's start and the last one's end, and the title of their axis."""
    edges = starts.append(starts[-1:] + (starts[-1] - starts[-2]))
    if not isinstance(edges, pd.DatetimeIndex):
        return edges.tolist(), "time"
    if edges.tz is None:
        return edges.astype(str).tolist(), ""
    # Plotly knows no zones, and a clock that went back would fold the axis.
    zone = timezone(edges[0].utcoffset())
    return edges.tz_convert(zone).tz_localize(None).astype(str).tolist(), f"time ({zone})"
