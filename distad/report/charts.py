"""Plotly figures as plain dicts, which the browser draws, and the look that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from distad.errors import shorten_text

Trace = dict[str, Any]

INK, GREY, BLUE, ORANGE = "#1c2733", "#97a3b1", "#2f6fb3", "#e2571e"
COLOURS = {
    "both": BLUE,
    "borderline": "#e0a526",
    "unknown": GREY,
    "local-only": "#3c9d8b",
    "global-only": ORANGE,
}
SITE_COLOURS = ("#c2267d", "#1f77b4", "#2a9d6f", "#c99700", "#7b5cd6", "#12a4c0")

_AXIS = {
    "automargin": True,
    "gridcolor": "#edf0f4",
    "linecolor": "#c5ced9",
    "zeroline": False,
    "exponentformat": "e",
    "minexponent": 6,
    "title": {"font": {"size": 12}, "standoff": 10},
}
TEMPLATE = {
    "layout": {
        "font": {
            "family": "system-ui, 'Segoe UI', Roboto, Helvetica, Arial, sans-serif",
            "size": 12,
            "color": "#435160",
        },
        "margin": {"l": 10, "r": 16, "t": 12, "b": 10},
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom"},
        "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "align": "left"},
        "hovermode": "closest",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


@dataclass(frozen=True)
class Figure:
    """Traces and layout as Plotly names them; arrays may be NumPy's. Two `half` share a line."""

    data: Sequence[Trace]
    layout: dict[str, Any]
    title: str = ""
    height: int = 420
    half: bool = False

    def spec(self) -> dict[str, Any]:
        return _to_json_value({"data": self.data, "layout": self.layout})


def label(text: object, most: int = 28) -> str:
    """Users' text for a figure. Plotly would read tags in it, links among them."""
    return escape(shorten_text(text, most), quote=False)


def round_significant(values: Any, digits: int = 4) -> list[float]:
    """Significant digits only, which keeps the file small."""
    return [float(f"{value:.{digits}g}") for value in values]


def axis(title: str, **settings: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **settings}


def build_name_axis(names: Sequence[object], max_length: int = 28) -> dict[str, Any]:
    """An axis with `names` at 0, 1, ... from the top, even if they look like numbers or dates."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": [label(name, max_length) + " " for name in names],
        "range": [len(names) - 0.5, -0.5],
        "showgrid": False,
        "fixedrange": True,
    }


def plot_bars(
    title: str, names: Sequence[object], values: Any, texts: Sequence[str], colours: Any = BLUE
) -> Figure:
    """One labelled bar a name."""
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": values,
        "text": texts,
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "width": 0.62,
        "marker": {"color": colours},
    }
    layout = {
        "xaxis": {"visible": False, "rangemode": "nonnegative", "fixedrange": True},
        "yaxis": build_name_axis(names, 48),
        "margin": {"r": 70},
    }
    return Figure([trace], layout, title, 30 + 30 * len(names), half=True)


def _to_json_value(value: Any) -> Any:
    """For JSON, which has no NaN or infinity: Plotly reads null as a gap."""
    if isinstance(value, np.ndarray | np.generic | pd.Series | pd.Index):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
