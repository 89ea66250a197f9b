"""One model from several that were fitted apart: the same as a fit on all their rows."""

from typing import Any

import numpy as np

from distad.arrays import Ints
from distad.detectors.base import Detector
from distad.detectors.density.marginal import Counts
from distad.detectors.leverage import MIN_FRACTION
from distad.detectors.thresholds import default_limit
from distad.errors import require
from distad.io.categories import hash_other_spellings
from distad.io.columns import abridge, match_key
from distad.sites import Sites, run
from distad.sites.driver import Session, merge
from distad.summaries.categories import Categories
from distad.summaries.counts import ArraySum
from distad.summaries.extremes import MinMax
from distad.summaries.moments import Moments


def merge_models(named: list[tuple[str, Detector]]) -> Detector:
    """Each model comes with what to call it in messages."""
    require(named, "there are no models to merge")
    first_name, first = named[0]
    is_respelled = any(model.get_feature_types().is_respelled for _, model in named)
    owners: dict[str, tuple[str, int]] = {}
    moments, summaries = [], []
    for index, (name, model) in enumerate(named):
        require(
            not model.get_merge_obstacle(), f"{name} cannot be merged: {model.get_merge_obstacle()}"
        )
        require(
            _get_merge_key(model) == _get_merge_key(first),
            f"{name} and {first_name} differ in their detector or its parameters",
        )
        require(
            model.get_offsets() == first.get_offsets(),
            f"{name} and {first_name} measure their columns of large integers from other offsets",
        )
        for part in model._parts:
            owner, earlier = owners.setdefault(part, (name, index))
            require(earlier == index, f"{name} holds rows that {owner} holds too")
        order = _find_column_order(model, first, f"{name} and {first_name}")
        require(
            not (is_respelled and _has_format_1_spellings(getattr(model, "_summaries", ()))),
            f"{name} has a category such as True or 1.0, which is now spelled true or 1; "
            "fit that model again",
        )
        moments.append(_reorder_summary(model._moments, order, model))
        summaries.append(_reorder_summary(getattr(model, "_summaries", ()), order, model))
    merged, no_rows = first.clone_unfitted(), Sites(Session(), ())
    merged.missing_sites_ = tuple(site for _, model in named for site in model.missing_sites_)
    merged.n_incomplete_ = sum(model.n_incomplete_ for _, model in named)
    merged.n_infinite_ = sum(model.n_infinite_ for _, model in named)
    merged.categorical_, merged._parts, merged._summaries = (
        first.categorical_,
        tuple(owners),
        merge(summaries),
    )
    merged.dates_ = first.dates_
    run(merged._fit_from(no_rows, merge(moments), None))
    merged.finalize_fit(
        first.features_, run(default_limit(merged, no_rows)), None, first.get_offsets()
    )
    if not is_respelled:
        merged.respells_categories_ = False
    merged._exposed_columns = _merge_exposed_columns([model for _, model in named], moments, merged)
    withheld = {match_key(name) for _, model in named for name in model.withheld_columns_}
    if withheld:
        merged.withheld_columns_ = tuple(n for n in merged.features_ if match_key(n) in withheld)
        merged.__dict__["_is_approximate"] = True
    return merged


def _merge_exposed_columns(
    models: list[Detector], moments: list[Moments], merged: Detector
) -> Ints | None:
    """The columns that the audits of `models` found; None if one of them was not audited.

    Mode counts merge exactly, so a model's near-constant column counts only if that model has
    nearly all of the column's merged variance.
    """
    exposed, total = [], merged._moments
    for model, part in zip(models, moments, strict=True):
        model.complete_audit()
        if model._exposed_columns is None:
            return None
        order = _find_column_order(model, merged, "the models")
        columns = np.flatnonzero(np.isin(order, model._exposed_columns))
        is_diluted = part.count * part.variance < MIN_FRACTION * total.count * total.variance
        near_constant = part.find_near_constant()
        exposed.append(np.setdiff1d(columns, near_constant[is_diluted[near_constant]]))
    return np.unique(np.concatenate(exposed))


def _get_merge_key(model: Detector) -> tuple[str, dict[str, Any]]:
    return model.traits.name, {
        name: np.asarray(value).tolist() for name, value in model.get_params().items()
    }


def _has_format_1_spellings(summary: Any) -> bool:
    match summary:
        case Counts(_, categories):
            return _has_format_1_spellings(categories)
        case Categories():
            return not summary.dropped and bool(summary.get_counts(hash_other_spellings()).any())
    return isinstance(summary, tuple) and any(map(_has_format_1_spellings, summary))


def _find_column_order(model: Detector, first: Detector, both: str) -> Ints:
    """Where each of the first model's columns is in this one."""
    keys, requested = ([match_key(name) for name in m.features_] for m in (model, first))
    odd = sorted(set(keys) ^ set(requested))
    require(not odd, f"{both} have other columns: only one has {abridge(odd)}")
    order = np.array([keys.index(key) for key in requested])
    is_alike = sorted(order[list(first.categorical_)]) == list(model.categorical_)
    require(is_alike, f"{both} differ in which columns are categorical")
    are_dates_alike = sorted(order[list(first.dates_)]) == list(model.dates_)
    require(are_dates_alike, f"{both} differ in which columns are dates")
    is_positional = np.ndim(getattr(model, "ranges", None)) == 2  # type: ignore[arg-type]
    require(
        keys == requested or not is_positional,
        f"{both} list their columns, and so their ranges, in other orders",
    )
    return order


def _reorder_summary(summary: Any, order: Ints, model: Detector) -> Any:
    match summary:
        case Moments(_, origin, offset, scatter):
            scatter = scatter[np.ix_(*[order] * scatter.ndim)]
            modes = summary.get_modes().reorder_columns(order) if scatter.ndim == 2 else None
            return Moments(summary.count, origin[order], offset[order], scatter, modes)
        case MinMax(least, greatest):
            return MinMax(least[order], greatest[order])
        case Counts(bins, categories):
            return Counts(ArraySum(bins.value[order]), _reorder_summary(categories, order, model))
        case [Categories(), *_]:
            by_column = dict(zip(model.categorical_, summary, strict=True))
            return tuple(by_column[column] for column in order if column in by_column)
    return tuple(_reorder_summary(part, order, model) for part in summary)
