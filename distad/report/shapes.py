"""Histograms, box plots and the PCA view, all from coarse counts."""

from typing import Any

import numpy as np

from distad.arrays import Floats
from distad.errors import format_count, shorten_text
from distad.pipeline.plot_data import PlotData
from distad.pipeline.plot_shapes import MIN_ROWS, Ellipse, Shape, Shapes
from distad.report.charts import (
    GREY,
    INK,
    SITE_COLOURS,
    Figure,
    Trace,
    axis,
    build_name_axis,
    label,
    round_significant,
)
from distad.report.page import Section
from distad.report.points import plot_by_verdict

_BOX = {"lowerfence": 0.05, "q1": 0.25, "median": 0.5, "q3": 0.75, "upperfence": 0.95}
# 95% of a Gaussian in two dimensions lies within this many standard deviations.
_RADIUS = np.sqrt(-2 * np.log(0.05))
_SHADES = [[0, "#f0f3f8"], [1, "#8496ab"]]


def plot_distributions(plot_data: PlotData, is_split: bool) -> Section | None:
    shapes = plot_data.shapes
    if shapes is None:
        return None
    text = (
        f"Counts from {shapes.sampled:,} of the rows on shared bins, starting with the columns "
        "that the reasons name most. Boxes span the middle half and whiskers the middle 90%, "
        "read off the bins; the outermost bins take in everything beyond them."
    )
    if is_split:
        text += f" Bins of fewer than {MIN_ROWS} rows are not drawn."
    if len(shapes.sites) == len(SITE_COLOURS):
        text += " The sites shown are those that differ, or have the most flagged rows."
    figures = [_plot_column(shapes, index) for index in range(len(shapes.pooled.shares))]
    return Section("Columns by site" if shapes.sites else "Columns", text, figures)


def _list_groups(shapes: Shapes) -> list[tuple[str, Shape, str]]:
    sites = zip(shapes.sites, shapes.sites.values(), SITE_COLOURS, strict=False)
    return [("all sites" if shapes.sites else "all rows", shapes.pooled, GREY), *sites]


def _plot_column(shapes: Shapes, index: int) -> Figure:
    start, step = shapes.scales.start[index], shapes.scales.step[index]
    edges = start + step * np.arange(shapes.scales.bins + 1)
    groups = _list_groups(shapes)
    traces: list[Trace] = []
    reached = []
    for row, (name, shape, colour) in enumerate(groups):
        shares, shown = shape.shares[index], shape.shown[index]
        if not shares.any():
            continue
        common = {"name": label(name), "marker": {"color": colour}}
        histogram = {"x0": start + step / 2, "dx": step, "y": round_significant(shown, 3), **common}
        histogram["hovertemplate"] = "%{fullData.name}: %{y:.1%}<extra></extra>"
        line = {"type": "scatter", "mode": "lines", "line": {"shape": "hvh", "width": 1.4}}
        traces.append(histogram | (line if row else {"type": "bar", "opacity": 0.45}))
        marks = _estimate_quantiles(edges, shares, np.array(list(_BOX.values())))
        box = {"type": "box", "orientation": "h", "yaxis": "y2", "y": [row], "width": 0.6}
        box |= {"line": {"width": 1.3}, "hoverinfo": "skip"}
        traces.append(box | common | {key: [mark] for key, mark in zip(_BOX, marks, strict=True)})
        reached += [marks[0], marks[-1], *edges[:-1][shown > 0], *edges[1:][shown > 0]]
    box_height = 19 * len(groups)
    split = box_height / (box_height + 150)
    span = [min(reached, default=start) - step, max(reached, default=edges[-1]) + step]
    layout = {
        "xaxis": {"anchor": "y2", "range": span, "showline": True},
        "yaxis": {"domain": [split + 0.04, 1], "tickformat": ".0%", "rangemode": "tozero"},
        "yaxis2": {"domain": [0, split], **build_name_axis([name for name, _, _ in groups], 20)},
        "bargap": 0.06,
        "showlegend": False,
    }
    return Figure(traces, layout, shorten_text(shapes.columns[index]), 195 + box_height, half=True)


def _estimate_quantiles(edges: Floats, shares: Floats, levels: Floats) -> Floats:
    """As if each bin's rows were spread evenly over it."""
    below = np.cumsum(shares)
    bins = np.searchsorted(below, levels)
    return edges[bins + 1] - (below[bins] - levels) / shares[bins] * (edges[1] - edges[0])


def plot_principal_plane(plot_data: PlotData, is_split: bool) -> Section | None:
    shapes = plot_data.shapes
    if shapes is None or shapes.plane is None or shapes.density is None:
        return None
    plane, counts = shapes.plane, shapes.density.T
    powers = list(range(int(np.log10(counts.max(initial=1))) + 2))
    density = {
        "type": "heatmap",
        "z": np.log10(np.where(counts > 0, counts, np.nan)).round(2),
        **dict(zip(("x0", "y0"), plane.start + plane.step / 2, strict=True)),
        **dict(zip(("dx", "dy"), plane.step, strict=True)),
        "zmin": 0,
        "zmax": max(1.0, np.log10(counts.max(initial=1))),
        "colorscale": _SHADES,
        "colorbar": {"tickvals": powers, "ticktext": [f"{10**power:,}" for power in powers]}
        | {"title": {"text": "rows"}, "thickness": 10, "len": 0.6, "outlinewidth": 0},
        "hoverinfo": "skip",
    }
    ellipses = [
        _plot_ellipse(name, shape.ellipse, {"color": colour, "width": 1.6})
        if row
        else _plot_ellipse(name, shape.ellipse, {"color": INK, "width": 2.5, "dash": "dash"})
        for row, (name, shape, colour) in enumerate(_list_groups(shapes))
        if shape.ellipse
    ]
    text = (
        f"The first two principal components of {len(shapes.columns)} standardised columns"
        f"{', with equal weight for each site shown' * bool(shapes.sites)}. "
        "Shading counts rows, and each ellipse would hold 95% of them if they were Gaussian."
    )
    if shapes.sites:
        text += " A site whose ellipse departs from the dashed one has its own idea of normal."
    points = plot_data.points.dropna(subset=["x", "y"])
    size = plane.cells * plane.step
    is_near = (np.abs(points[["x", "y"]].to_numpy(float) - plane.start - size / 2) < 3 * size).all(
        1
    )
    marks = plot_by_verdict(points[is_near], "x", "y", "" if is_split else "flagged")
    if len(points):
        text += " Marks are flagged rows; one may be odd in a direction that this view lacks."
    elif is_split and len(plot_data.points):
        text += " Single rows are drawn only when --keep covers these columns."
    if not is_near.all():
        text += f" Too far out to draw: {format_count(int(np.sum(~is_near)), 'row')}."
    titles = [f"component {n} ({share:.0%} of variance)" for n, share in enumerate(plane.shares, 1)]
    layout = {"xaxis": axis(titles[0]), "yaxis": axis(titles[1]), "showlegend": True}
    figure = Figure([density, *ellipses[1:], *ellipses[:1], *marks], layout, height=460)
    return Section("The shape of the data", text, [figure])


def _plot_ellipse(name: str, ellipse: Ellipse, line: dict[str, Any]) -> Trace:
    variances, axes = np.linalg.eigh(ellipse.covariance)
    angles = np.linspace(0, 2 * np.pi, 73)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    x, y = (ellipse.centre + _RADIUS * circle * np.sqrt(variances.clip(0)) @ axes.T).T
    trace = {"type": "scatter", "mode": "lines", "name": label(name), "line": line}
    return trace | {
        "x": x.round(3),
        "y": y.round(3),
        "hovertemplate": "%{fullData.name}<extra></extra>",
    }
