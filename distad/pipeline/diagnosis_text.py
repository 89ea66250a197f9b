"""A diagnosis as entries of the summary, and as the text that the terminal and the report show."""

from collections.abc import Sequence
from typing import Any

from distad.detectors.reasons import RARE, WORDS
from distad.errors import format_count, shorten_text
from distad.io.columns import abridge
from distad.io.context import SITE
from distad.pipeline.site_differences import ColumnKinds
from distad.sites.dataset import Dataset

GROUP_COLUMN = "anomaly_group"
_MAX_NAMED_COLUMNS, _MAX_NAMED_SITES, _MAX_NAMED_PER_ROLE = 5, 6, 6


def format_site_advice(context_columns: Sequence[str], is_fitted: bool) -> str:
    context = ",".join([SITE, *context_columns])
    return (
        f"To judge each site by its own rows, {'fit' if is_fitted else 'run'} again with "
        f'--context {context} (in Python, context="{context}").'
    )


def describe_site(
    name: str,
    row_count: int,
    flagged_count: int,
    columns: ColumnKinds,
    features: Sequence[str],
    advice: str,
) -> dict[str, Any]:
    """An entry of `summary["differing_sites"]`."""
    site = {
        "site": name,
        "rows": row_count,
        "flagged": flagged_count,
        "columns": _list_column_names(columns, features),
        "reason": _format_columns(columns, features, "in other categories"),
        "advice": advice,
    }
    return site | {"finding": ". ".join(format_site_finding([site]))}


def describe_group(
    number: int, sizes: dict[str, int], is_estimate: bool, columns: ColumnKinds, dataset: Dataset
) -> dict[str, Any]:
    """An entry of `summary["groups"]`. `sizes` are the group's row counts by site, descending."""
    size, reason = sum(sizes.values()), _format_columns(columns, dataset.features, WORDS[RARE])
    share = size / dataset.rows.n_rows
    location = f" at {_format_names(list(sizes))}" * (len(dataset.rows.names) > 1)
    finding = (
        f"Group {number}: {'about ' * is_estimate}{size:,} flagged rows "
        f"({100 * share:.2g}% of all rows){location} are alike: {reason}. "
        f"They have {GROUP_COLUMN} {number}."
    )
    return {
        "group": number,
        "size": size,
        "is_estimate": is_estimate,
        "share": share,
        "sites": list(sizes),
        "columns": _list_column_names(columns, dataset.features),
        "reason": reason,
        "finding": finding,
    }


def describe_excess(fraction: float, is_fitted: bool) -> str:
    """An entry of `summary["warnings"]`, for a run that flagged this `fraction` of its rows."""
    cause, remedy = (
        ("these rows may have drifted from the fitted ones", "fit again on recent rows")
        if is_fitted
        else (
            "the detector's assumptions may not hold for this data",
            "another --detector, --context COL if the rows are of several kinds, or "
            "--ignore COL for a column that most reasons name",
        )
    )
    return (
        f"The default threshold flagged {fraction:.1%} of the rows, which is implausibly many: "
        f"{cause}. Try --top 100 or --contamination 0.005 for a short list; or {remedy}."
    )


def format_site_finding(sites: Sequence[dict[str, Any]]) -> tuple[str, str]:
    """One finding for all of `summary["differing_sites"]`: a headline, and its details."""
    first, *others = sites
    headline = f"{shorten_text(first['site'])}: this site differs from the others"
    details = (
        f"Its columns: {first['reason']}; {first['flagged']:,} of its {first['rows']:,} rows "
        "are flagged."
    )
    if others:
        verb = "does" if len(others) == 1 else "do"
        headline += f", as {verb} {format_count(len(others), 'more site')}"
        details += f" Also differing: {_format_names([site['site'] for site in others])}."
    return headline, f"{details} {first['advice']}"


def has_explanations(summary: dict[str, Any]) -> bool:
    """Whether a point detector ran. In other results, a column `explanation` is the user's."""
    return "differing_sites" in summary


def list_group_findings(summary: dict[str, Any]) -> list[str]:
    return [group["finding"] for group in summary.get("groups", ())]


def format_roles(summary: dict[str, Any]) -> str:
    """Such as "amount: fare, tip; category: payment". Empty if the summary has no `roles`."""
    by_role: dict[str, list[str]] = {}
    for name, role in summary.get("roles", {}).items():
        by_role.setdefault(role, []).append(shorten_text(name))
    return "; ".join(
        f"{role}: {abridge(names, _MAX_NAMED_PER_ROLE)}" for role, names in by_role.items()
    )


def _list_column_names(columns: ColumnKinds, features: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(features[index] for index, _ in columns))


def _format_names(names: Sequence[str]) -> str:
    return abridge([shorten_text(name) for name in names], _MAX_NAMED_SITES)


def _format_columns(columns: ColumnKinds, features: Sequence[str], category_word: str) -> str:
    words = WORDS | {RARE: category_word}
    parts = [f"{shorten_text(features[index])} {words[kind]}" for index, kind in columns]
    return abridge(parts, _MAX_NAMED_COLUMNS)
