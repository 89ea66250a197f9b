"""What crossed between the sites and the coordinator."""

from typing import Any

import pandas as pd
from rich.filesize import decimal

from distad.errors import format_count
from distad.report.charts import BLUE, GREY, ORANGE, plot_bars
from distad.report.page import Section

_KINDS = {
    "summary": "summaries",
    "model": "models and requests",
    "scores": "scores and reasons",
    "rows": "rows",
}


def plot_traffic(ledger: pd.DataFrame, summary: dict[str, Any]) -> Section:
    totals = summary["traffic"]
    # Later rounds, such as those that measure accuracy, are not part of the job's totals.
    sent = ledger[ledger["round"] <= totals["rounds"]].groupby("kind")["bytes"].sum()
    sizes = [int(sent.get(kind, 0)) for kind in _KINDS]
    sizes.append(8 * summary["rows"] * max(1, len(summary["features"])))
    names = [*_KINDS.values(), "all rows, at 8 bytes a value"]
    figure = plot_bars("", names, sizes, [*map(decimal, sizes)], [BLUE, BLUE, BLUE, ORANGE, GREY])
    rows = format_count(totals["rows"], "row") if totals["rows"] else "No row"
    text = (
        f"{decimal(totals['bytes'])} crossed in {format_count(totals['rounds'], 'round')}, "
        f"counting all that this report draws. {rows} crossed."
    )
    return Section("What left the sites", text, [figure])
