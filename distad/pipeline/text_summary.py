"""What a job found, in plain words: the opening of a report, and of a result in a notebook."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from distad.detectors.traits import LOCAL
from distad.errors import format_count, make_printable, shorten_text
from distad.pipeline.diagnosis_text import format_site_finding, list_group_findings

_NOTEBOOK_ROWS, _NOTEBOOK_COLUMNS = 10, 20


@dataclass(frozen=True)
class TextSummary:
    """Each of `notices` has a line of its own, after the `sentences`."""

    headline: str
    sentences: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()

    def without(self, missing_sites: Sequence[str]) -> TextSummary:
        warning = f"This ran without the missing sites: {make_printable(', '.join(missing_sites))}."
        return replace(self, sentences=(warning, *self.sentences)) if missing_sites else self

    def above(self, table: pd.DataFrame, row_count: int = 0) -> str:
        """HTML for a notebook: the finding, and then the first rows of `table`.

        `row_count` is the length of the table that `table` is a selection from, if any.
        """
        rows = table.head(_NOTEBOOK_ROWS).to_html(max_cols=_NOTEBOOK_COLUMNS, border=0, na_rep="")
        rest = f"<p>{_NOTEBOOK_ROWS} of {max(row_count, len(table)):,} rows.</p>"
        notices = "".join(f"<p>{escape(notice)}</p>" for notice in self.notices)
        return (
            f"<div><p><strong>{escape(self.headline)}</strong></p>"
            f"<p>{escape(' '.join(self.sentences))}</p>{notices}"
            f"{rows * (len(table) > 0)}{rest * (len(table) > _NOTEBOOK_ROWS)}</div>"
        )


def describe_result(summary: dict[str, Any], top: pd.DataFrame) -> TextSummary:
    """`top` are the anomalies or, if there is none, any rows that came closest."""
    if "method" in summary:
        return describe_events(summary, top).without(summary["missing_sites"])
    describe = _describe_units if "unit" in summary else _describe_diagnosed_rows
    return describe(summary, top).without(summary["missing_sites"])


def _describe_units(summary: dict[str, Any], top: pd.DataFrame) -> TextSummary:
    unit = summary["unit"]
    flagged, hidden = summary["flagged"], summary["verdicts"]["global-only"]
    is_split = len(summary["sites"]) > 1
    rows = format_count(summary["rows"], "row") + f" at {len(summary['sites']):,} sites" * is_split
    if not flagged:
        return TextSummary(f"No {unit} stands out in {rows}")
    headline = (
        f"{format_count(flagged, unit)} {'stands' if flagged == 1 else 'stand'} out in {rows}"
    )
    if summary["asked"] is not None:
        which = unit if flagged == 1 else f"{unit}s"
        headline = f"The {f'{flagged:,} ' * (flagged > 1)}most unusual {which} in {rows}"
    if hidden:
        which = f"{hidden:,} of them" if hidden < flagged else "it" if hidden == 1 else "them"
        headline += f", and no site could see {which} alone"
    first = top.iloc[0]
    finding = TextSummary(
        headline, (f"The worst is {_format_unit(first, summary)}: {first['reason']}.",)
    )
    if summary["strategy"] == LOCAL and is_split:
        return replace(finding, sentences=(*finding.sentences, "Each site was judged alone."))
    return finding


def format_flag_count(summary: dict[str, Any]) -> str:
    """How many were flagged, and of how many where there is such a number."""
    if "method" in summary:
        return f"{format_count(summary['flagged'], 'event')} in {summary['rows']:,} rows"
    if "unit" not in summary:
        return f"{summary['flagged']:,} of {summary['rows']:,} rows"
    total = summary.get(f"{summary['unit']}s")
    if total is None:
        return f"{format_count(summary['flagged'], summary['unit'])} in {summary['rows']:,} rows"
    return f"{summary['flagged']:,} of {format_count(total, summary['unit'])}"


def format_sites(summary: dict[str, Any]) -> str:
    """Where the summary's rows are. In a federation, it counts those of one site."""
    sites = format_count(len(summary["sites"]), "site")
    member = summary.get("federation")
    return f"{shorten_text(member['site'])} (one of {sites})" if member else sites


def describe_federation(summary: dict[str, Any]) -> dict[str, Any]:
    """Notes on a federation's run, by caption."""
    if (member := summary.get("federation")) is None:
        return {}
    flagged = f", {member['flagged']:,} flagged" if "flagged" in member else ""
    return {"All sites": f"{member['rows']:,} rows{flagged}", "Log of what crossed": member["log"]}


def list_unit_columns(summary: dict[str, Any], top: pd.DataFrame) -> list[str]:
    """The columns that say which one a line is about."""
    by_unit = {
        "sequence": ["key"] * bool(summary.get("key")) + ["length"],
        "region": list(top.columns[6:9]),
        "node": ["node"],
    }
    return by_unit[summary["unit"]]


def _format_unit(line: pd.Series, summary: dict[str, Any]) -> str:
    if summary["unit"] == "region":
        x, y = (
            np.format_float_positional(v, 6, fractional=False, trim="-") for v in line.iloc[6:8]
        )
        return f"centred on ({x}, {y})"
    if summary["unit"] == "node":
        return f"“{shorten_text(line['node'])}”"
    name = f"“{shorten_text(line['key'])}”" if summary["key"] else f"row {line['row']}"
    return name + f" at {shorten_text(line['site'])}" * (len(summary["sites"]) > 1)


def describe_series(summary: dict[str, Any]) -> dict[str, Any]:
    """Notes on series and incidents, by caption. Those with nothing to say are empty."""
    incidents = ", ".join(f"{n:,} {name}" for name, n in summary.get("incidents", {}).items())
    if "series" not in summary:
        return {"Incidents": incidents}
    periods = [
        f"{period} steps in {count:,} series" for period, count in summary["periods"].items()
    ]
    return {
        "Joint model": summary["joint"],
        "Series": f"{summary['series']:,}",
        "Period": ", ".join(periods),
        "Incidents": incidents,
        "Rows with no score": summary["unscored_rows"],
        "Rows with no time": summary["untimed_rows"],
        "Rows that repeat a time": summary["repeated_times"],
    }


def _describe_diagnosed_rows(summary: dict[str, Any], top: pd.DataFrame) -> TextSummary:
    """Differing sites take the headline. Warnings and groups are notices."""
    notices = (*summary.get("warnings", ()), *list_group_findings(summary))
    if not (sites := summary.get("differing_sites")):
        return replace(_describe_rows(summary, top), notices=notices)
    headline, details = format_site_finding(sites)
    sentences = [details, f"In all, {format_flag_count(summary)} are flagged."]
    others = top[~top["site"].isin([site["site"] for site in sites])]
    if summary["flagged"] and len(others):
        first, hidden = others.iloc[0], others[others["verdict"] == "global-only"]
        sentences.append(
            f"The worst elsewhere is row {first['row']} at {shorten_text(first['site'])}: "
            f"{shorten_text(first['reason'], 120)}."
        )
        if len(hidden):
            count = format_count(len(hidden), "listed row")
            sentences += [
                f"No site could see {count} there alone.",
                _describe_sites(hidden, len(hidden)),
            ]
    return TextSummary(headline, tuple(sentences), notices)


def _describe_rows(summary: dict[str, Any], top: pd.DataFrame) -> TextSummary:
    flagged, verdicts, n_sites = summary["flagged"], summary["verdicts"], len(summary["sites"])
    rows = format_count(summary["rows"], "row") + (f" at {format_sites(summary)}" * (n_sites > 1))
    # A count that was asked for is reached on any data, so it is no claim that the rows are odd.
    is_ranking = summary["asked"] is not None
    if not flagged:
        headline = f"Nothing stands out in {rows}"
    elif is_ranking:
        headline = f"The {flagged:,} most unusual of {rows}".replace("The 1 most", "The most")
    else:
        headline = f"{flagged:,} of {rows} {'stands' if flagged == 1 else 'stand'} out"
    sentences = []
    if hidden := verdicts["global-only"]:
        headline += f"{' include' if is_ranking and flagged > 1 else ', with'} {hidden:,} "
        headline += "that no site could see alone"
        sentences.append(_describe_sites(top[top["verdict"] == "global-only"], hidden))
    if n_sites > 1 and verdicts["both"]:
        sentences.append(
            f"Sites working alone would catch {verdicts['both']:,} of the flagged rows."
        )
    if len(top):
        first = top.iloc[0]
        location = f" at {shorten_text(first['site'])}" if n_sites > 1 else ""
        sentences.append(
            f"The {'worst' if flagged else 'highest-scoring'} is row {first['row']}{location}: "
            f"{shorten_text(first['reason'], 120)}."
        )
    if summary["local_only"]:
        sentences.append(
            f"The global model clears {format_count(summary['local_only'], 'row')} "
            "that a site alone would flag."
        )
    if summary["strategy"] == LOCAL and n_sites > 1:
        sentences.append("Each site was judged by its own model alone.")
    return TextSummary(headline, tuple(filter(None, sentences)))


def _describe_sites(listed: pd.DataFrame, count: int) -> str:
    sites = listed["site"].value_counts()
    if sites.empty:
        return ""
    site, reason = shorten_text(sites.index[0]), shorten_text(listed["reason"].mode()[0], 120)
    if sites.iloc[0] == count:
        who = "That row is" if count == 1 else f"Those {count:,} are all"
        where = f"{who} at {site}, where such rows look normal."
    else:
        where = f"Those {count:,} look normal where they are; {site} has {sites.iloc[0]:,} of them"
        where += "." if len(listed) == count else " among the listed rows."
    return f"{where} Against all sites they most often read “{reason}”."


def describe_events(summary: dict[str, Any], events: pd.DataFrame) -> TextSummary:
    noun = {"key": "key", "site": "site"}.get(events.columns[0], "event")
    # With --top, the best are listed even where chance explains them.
    is_ranking = summary.get("top") and not summary.get("limit")
    real = events[events["score"] > -np.log10(summary["alpha"])] if is_ranking else events
    hidden = int((real["verdict"] == "global-only").sum())
    if real.empty:
        headline = f"No {noun} stands out across the sites"
    else:
        headline = f"{format_count(len(real), noun)} {'stands' if len(real) == 1 else 'stand'} out"
        headline += " from the others" if noun == "site" else " across the sites"
    if hidden and noun != "site":
        which = f"{hidden:,} of them" if hidden < len(real) else "it" if hidden == 1 else "them"
        headline += f", and no site could see {which} alone"
    sentences = []
    if len(events):
        first = events.iloc[0]
        subject = f"“{shorten_text(first.iloc[0])}”"
        if noun == "event":
            subject = f"from {_format_time(first['start'])} to {_format_time(first['end'])}"
        opening = (
            "The closest is" if real.empty else "The strongest is" if len(real) > 1 else "It is"
        )
        sentences.append(f"{opening} {subject}: {shorten_text(first['reason'], 200)}.")
    if len(real) < len(events):
        sentences.append(f"Chance could explain {len(events) - len(real):,} of those listed.")
    return TextSummary(headline, tuple(sentences))


def _format_time(time: object) -> str:
    """Without its seconds, where they are zero."""
    return re.sub(r"( \d\d:\d\d):00(?!\.)", r"\1", str(time))
