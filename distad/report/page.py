"""A report: a finding and some sections, as one HTML file that needs no network.

To add to a report, write a function that returns a `Section` and list it in the job's page.
Give text as it is: the template escapes it. Only text inside a figure needs `charts.label`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from distad.errors import shorten_text
from distad.io.columns import abridge
from distad.pipeline.text_summary import TextSummary
from distad.report.charts import COLOURS, TEMPLATE, Figure

MAX_ROWS = 100
_MAX_COLUMNS = 14
_MAX_CELL_LENGTH, _MAX_PROSE_LENGTH = 40, 300
_PROSE = ("reason", "explanation", "sites", "columns")
_NUMBER = re.compile(r"[-+.,%e\d]*|-?inf")
ROWS_OPEN = 10


@dataclass(frozen=True)
class Section:
    """Shown in this order. A `table` is cut to size, and empty `facts` are left out."""

    title: str
    text: str = ""
    figures: Sequence[Figure] = ()
    table: pd.DataFrame | None = None
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Page:
    """`tiles` are the headline numbers, by caption. A section that is None is left out."""

    job: str
    finding: TextSummary
    tiles: dict[str, str]
    sections: Sequence[Section | None]

    def __repr__(self) -> str:
        return f"<Report: {self.finding.headline}>"

    def _repr_html_(self) -> str:
        style = "width:100%;height:80vh;min-height:600px;border:0"
        return f'<iframe title="Report" style="{style}" srcdoc="{escape(self.html())}"></iframe>'

    def html(self) -> str:
        from jinja2 import Environment, StrictUndefined
        from plotly.offline import get_plotlyjs

        engine = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        engine.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
        engine.filters["grid"] = _build_grid
        source = files("distad.report").joinpath("page.html").read_text(encoding="utf-8")
        return engine.from_string(source).render(
            page=self,
            sections=[section for section in self.sections if section],
            plotly=get_plotlyjs(),
            template=TEMPLATE,
            colours=COLOURS,
            rows_open=ROWS_OPEN,
            version=version("distad"),
        )

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.html(), encoding="utf-8")


def as_text(value: Any, max_length: int = _MAX_CELL_LENGTH) -> str:
    """One cell, with numbers at a length that is easy to read."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float | np.floating):
        value = float(value)
        return f"{value:.0f}" if 999.5 <= abs(value) < 1e15 or not value else f"{value:#.4g}"
    return shorten_text(value, max_length)


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    return abridge([shorten_text(name) for name in names], max_count) if names else ""


def _build_grid(table: pd.DataFrame) -> dict[str, Any]:
    shown = table.iloc[:MAX_ROWS, :_MAX_COLUMNS]
    columns = [
        [
            as_text(cell, _MAX_PROSE_LENGTH if name in _PROSE else _MAX_CELL_LENGTH)
            for cell in column
        ]
        for name, column in shown.items()
    ]
    return {
        "columns": [
            (shorten_text(name), _choose_css_class(name, cells))
            for name, cells in zip(shown, columns, strict=True)
        ],
        "rows": list(zip(*columns, strict=True)),
        "more_columns": table.shape[1] - shown.shape[1],
    }


def _choose_css_class(name: str, cells: list[str]) -> str:
    """The class that styles a column."""
    if name in ("verdict", "explanation"):
        return name
    if name in _PROSE:
        return "prose"
    return "number" if all(map(_NUMBER.fullmatch, cells)) else "text"
