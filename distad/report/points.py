"""Listed rows as marks, which look the same in every figure."""

import pandas as pd

from distad.report.charts import COLOURS, Trace, label, round_significant

DIGITS = 6


def plot_by_verdict(points: pd.DataFrame, x: str, y: str, name: str = "") -> list[Trace]:
    """Global-only rows are larger, of another shape, and on top. `name` replaces the verdict."""
    traces = []
    for verdict, colour in COLOURS.items():
        rows = points[points["verdict"] == verdict]
        is_hidden = verdict == "global-only"
        marker = {
            "color": colour,
            "symbol": "diamond" if is_hidden else "circle",
            "size": 10 if is_hidden else 7,
            "opacity": 0.9 if is_hidden else 0.7,
            "line": {"color": "white", "width": 0.7},
        }
        texts = [
            f"{label(site)}, row {row}<br>{label(reason, 48)}"
            for site, row, reason in rows[["site", "row", "reason"]].itertuples(index=False)
        ]
        coordinates = {
            "x": round_significant(rows[x], DIGITS),
            "y": round_significant(rows[y], DIGITS),
        }
        if texts:
            traces.append(
                {"type": "scatter", "mode": "markers", "name": name or verdict, "marker": marker}
                | {**coordinates, "text": texts, "hoverinfo": "text"}
            )
    return traces
