"""The report of `compare`."""

import pandas as pd
from rich.filesize import decimal

from distad.detectors.traits import CENTRALISED, LOCAL
from distad.errors import format_count
from distad.pipeline.text_summary import TextSummary
from distad.report.charts import BLUE, ORANGE, plot_bars
from distad.report.page import Page, Section

_HEADINGS = {
    "rows_sent": "rows sent",
    "max_score_difference": "score difference",
    "auroc": "AUROC",
    "average_precision": "average precision",
}


def build_comparison_page(table: pd.DataFrame) -> Page:
    tiles = {
        "detectors": f"{table['detector'].nunique()}",
        "strategies": f"{table['strategy'].nunique()}",
        "least traffic": decimal(int(table["bytes"].min())),
        "most traffic": decimal(int(table["bytes"].max())),
    }
    finding = _summarise_comparison(table).without(list(table.get("missing_sites", ()))[:1])
    return Page("compare", finding, tiles, [build_strategy_section(table)])


def build_strategy_section(table: pd.DataFrame) -> Section:
    names = list(_format_labels(table))
    sizes = [decimal(int(size)) for size in table["bytes"]]
    colours = [ORANGE if sent else BLUE for sent in table["rows_sent"]]
    figures = [plot_bars("Traffic", names, table["bytes"], sizes, colours)]
    text = "Orange strategies move rows out of their site; blue ones do not."
    measures = {
        "overlap": ("Agreement with the centralised flags", "{:.1%}"),
        "auroc": ("AUROC", "{:.3f}"),
        "average_precision": ("Average precision", "{:.3f}"),
    }
    for column, (title, form) in measures.items():
        if column in table and table[column].notna().any():
            texts = ["" if pd.isna(value) else form.format(value) for value in table[column]]
            figures.append(plot_bars(title, names, table[column], texts, colours))
    if table["overlap"].notna().any():
        text += (
            " Agreement, or overlap, is the rows that both flag as a share of those either flags."
        )
    shown = table.dropna(axis=1, how="all").assign(seconds=table["seconds"].map("{:.2f}".format))
    counts = ["bytes", "rows_sent", "flagged"]
    shown[counts] = shown[counts].map("{:,}".format)
    return Section(
        "Traffic and agreement by strategy", text, figures, shown.rename(columns=_HEADINGS)
    )


def _format_labels(table: pd.DataFrame) -> pd.Series:
    is_one = table["detector"].nunique() == 1
    return table["strategy"] if is_one else table["detector"] + ", " + table["strategy"]


def _summarise_comparison(table: pd.DataFrame) -> TextSummary:
    headline, sentences = f"{format_count(len(table), 'run')} side by side", []
    same = table[(table["overlap"] == 1) & ~table["strategy"].isin([CENTRALISED, LOCAL])]
    if len(same):
        best = same.loc[same["bytes"].idxmin()]
        headline = f"Under {best['strategy']}, {best['detector']} flags the same rows as pooling"
        rows = format_count(best["rows_sent"], "row") if best["rows_sent"] else "no row"
        sentence = f"It sends {decimal(int(best['bytes']))} and moves {rows}"
        pooled = table["bytes"][
            (table["strategy"] == CENTRALISED) & (table["detector"] == best["detector"])
        ]
        against = f"; pooling sends {decimal(int(pooled.min()))}." if len(pooled) else "."
        sentences.append(sentence + against)
    elif table["overlap"].isna().all():
        sentences.append("The rows were not pooled, so there is no centralised result to match.")
    alone = table["overlap"][table["strategy"] == LOCAL].dropna()
    if len(alone):
        shares = " to ".join(dict.fromkeys(f"{share:.0%}" for share in alone.agg(["min", "max"])))
        sentences.append(f"Sites working alone agree with pooling on {shares} of the flags.")
    if "auroc" in table and table["auroc"].notna().any():
        # Strategies that give one answer differ by rounding, and then the first is named.
        best = table.loc[table["auroc"].round(6).idxmax()]
        sentences.append(
            f"Against the labels, the best AUROC is {best['auroc']:.3f}: "
            f"{best['detector']} under {best['strategy']}."
        )
    return TextSummary(headline, tuple(sentences))
