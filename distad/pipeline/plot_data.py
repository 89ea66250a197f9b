"""What a report of `detect` draws. Its size depends on neither the rows nor the columns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from distad.detectors.reasons import Reasons
from distad.io.rows import Rows
from distad.pipeline.job import JobConfig, LocalView
from distad.pipeline.local import fetch_scores
from distad.pipeline.plot_categories import (
    MAX_CATEGORY_COLUMNS,
    CategoryFractions,
    gather_categories,
)
from distad.pipeline.plot_shapes import MAX_COLUMNS, Plane, Scales, Shapes, gather_shapes
from distad.pipeline.site_samples import count_site_rows
from distad.pipeline.strategies import Findings
from distad.sites import gather
from distad.sites.dataset import Dataset
from distad.summaries.scores import Scored

UNFLAGGED_ROWS = 10
_MAX_POINTS_PER_VERDICT = 200
_MAX_SITES = 6


@dataclass(frozen=True)
class PlotData:
    """`top` are the flagged rows or, if there is none, the rows that came closest.

    `points` are some listed rows, with their `local` score and, where their cells were kept,
    their place `x`, `y` in the plane of the `shapes`. What is not known is NaN.
    """

    top: pd.DataFrame
    points: pd.DataFrame
    shapes: Shapes | None
    categories: list[CategoryFractions]


async def gather_plot_data(
    dataset: Dataset,
    findings: Findings,
    view: LocalView,
    top: pd.DataFrame,
    local_only: pd.DataFrame,
    reasons: Reasons,
    kept: tuple[str, ...],
    config: JobConfig,
    differing_sites: list[str],
) -> PlotData:
    """`reasons` are those of `top`, and `kept` the columns whose cells may be shown."""
    flagged = _downsample_rows(top.iloc[: len(findings.flagged.listed)])
    ids = findings.flagged.listed.ids[flagged.index]
    flagged = flagged.assign(local=_look_up_scores(view.local_scores, ids), x=np.nan, y=np.nan)
    numeric, categorical = _rank_columns(dataset, findings, reasons)
    sites, seed = _rank_sites(dataset, top, differing_sites), config.seed or 0
    shapes, categories, cleared = await gather(
        gather_shapes(dataset, numeric, sites, seed),
        gather_categories(dataset, categorical, sites, findings.flagged.listed.ids, kept, seed),
        _collect_local_only(findings, view, _downsample_rows(local_only)),
    )
    if shapes and shapes.plane and set(shapes.columns) <= set(kept) and len(ids):
        columns = [dataset.features.index(name) for name in shapes.columns]
        marked = dataset.rows.pick(Rows.select, np.sort(ids))
        replies = await marked.collect(_project_rows, columns, shapes.scales, shapes.plane)
        for name, parts in zip("xy", zip(*replies, strict=True), strict=True):
            flagged[name] = _look_up_scores(Scored.join(list(parts)), ids)
    return PlotData(top, pd.concat([flagged, cleared], ignore_index=True), shapes, categories)


def _downsample_rows(listed: pd.DataFrame) -> pd.DataFrame:
    """For each verdict, rows evenly spaced from its worst to its last."""
    indices = [
        group[np.linspace(0, len(group) - 1, min(len(group), _MAX_POINTS_PER_VERDICT), dtype=int)]
        for group in listed.groupby("verdict").indices.values()
    ]
    chosen = np.sort(np.concatenate([np.zeros(0, int), *indices]))
    return listed.iloc[chosen][["site", "row", "score", "verdict", "reason"]]


async def _collect_local_only(
    findings: Findings, view: LocalView, local_only: pd.DataFrame
) -> pd.DataFrame:
    """Local-only rows are listed with their local score. The global one may be at hand too."""
    ids = view.local_only.listed.ids[local_only.index]
    known = await fetch_scores(findings.scored, np.sort(ids)) if findings.scored else None
    return local_only.assign(local=local_only["score"], score=_look_up_scores(known, ids))


def _look_up_scores(known: Scored | None, ids: np.ndarray) -> np.ndarray:
    known = known or Scored.join([])
    return pd.Series(known.scores, known.ids).reindex(ids).to_numpy()


def _project_rows(rows: Rows, columns: list[int], scales: Scales, plane: Plane) -> list[Scored]:
    coordinates = plane.place(scales.standardise(rows.values[:, columns]))
    return [Scored(rows.ids, along) for along in coordinates.T]


def _rank_columns(
    dataset: Dataset, findings: Findings, reasons: Reasons
) -> tuple[list[int], list[int]]:
    """Numeric and categorical columns that vary, starting with those that the reasons name most."""
    named = reasons.columns[reasons.kinds > 0].astype(int)
    order = np.argsort(-np.bincount(named, minlength=len(dataset.features)), kind="stable")
    constant = getattr(findings.model, "constant_columns_", [])
    order = order[~np.isin(order, [*constant, *dataset.dates])]
    is_category = np.isin(order, dataset.categorical)
    numeric, categorical = order[~is_category].tolist(), order[is_category].tolist()
    return numeric[:MAX_COLUMNS], categorical[:MAX_CATEGORY_COLUMNS]


def _rank_sites(dataset: Dataset, top: pd.DataFrame, differing_sites: list[str]) -> list[str]:
    """Those that differ, then those with the most global-only rows, flagged rows, and rows."""
    sizes = count_site_rows(dataset.rows)
    listed = top["site"].value_counts().to_dict()
    hidden = top["site"][top["verdict"] == "global-only"].value_counts().to_dict()
    ranked = sorted(sizes, key=lambda n: (-hidden.get(n, 0), -listed.get(n, 0), -sizes[n]))
    return list(dict.fromkeys([*differing_sites, *ranked]))[:_MAX_SITES]
