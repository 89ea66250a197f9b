"""The shared fit and threshold of a point detector, and this site's part of the result."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from distad.detectors.base import Detector
from distad.detectors.context.segmented import Contextual
from distad.detectors.model import score_rows
from distad.detectors.thresholds import Threshold
from distad.errors import SiteError, format_count, require
from distad.federation.member import Member
from distad.io.rows import Rows
from distad.pipeline.federated.exposure import Exposure
from distad.pipeline.federated.summary import list_notes
from distad.sites import Sites, gather
from distad.sites.dataset import Dataset
from distad.sites.federated import federate_rows, get_first_own_id, require_enough_rows
from distad.sites.labels import load_labels, select_normal_rows
from distad.summaries.scores import Scored, count_above

_PROBE_ROW_COUNT = 8
# Far above rounding errors, and below any difference between two models.
_MAX_RELATIVE_DIFFERENCE = 1e-6


@dataclass(frozen=True)
class SharedFit:
    """`scored` are this site's partitions. `flagged_count` is over all sites, if it was counted."""

    limit: float
    scored: Sites
    flagged_count: int


async def fit_and_flag(model: Detector, dataset: Dataset, threshold: Threshold) -> SharedFit:
    """For `detect`. The model cannot be saved if it needs an audit, since the run will be over."""
    member = dataset.federation
    assert member is not None
    rows = federate_rows(dataset.rows, member, member.row_counts)
    limit, scored = await _fit_without_exposure(model, rows, threshold, len(dataset.features))
    flagged_count, _ = await gather(
        count_above(scored, limit), _compare_models(member, model, limit)
    )
    member.totals["flagged"] = flagged_count
    own = scored.select_own_partitions().view(_shift_identities, -get_first_own_id(rows))
    return SharedFit(limit, own.numbered([len(p.ids) for p in own.partitions]), flagged_count)


async def fit_shared_model(model: Detector, dataset: Dataset) -> float:
    """For `fit`: the limit, after a fit that also finds what a model file must withhold."""
    member, own = dataset.federation, dataset.rows
    assert member is not None
    row_counts = member.row_counts
    if dataset.label is not None:
        own = await select_normal_rows(dataset, dataset.label)
        require_enough_rows(member, own.n_rows, " labelled 0")
        counts, words = await gather(
            member.aggregator.disclose("count of normal rows", own.n_rows),
            member.aggregator.disclose(
                "label of anomalies", (await load_labels(dataset, dataset.label))[1]
            ),
        )
        require(
            len(set(words) - {None}) <= 1,
            f"the sites take different values of --label {dataset.label!r} for anomalies; "
            "use 1 (anomaly) and 0 (normal)",
        )
        row_counts = dict(zip(member.names, counts, strict=True))
    rows = federate_rows(own, member, row_counts)
    rows.session.audits_covariances = True
    threshold = Threshold(contamination=model.contamination)
    limit, _ = await _fit_without_exposure(model, rows, threshold, len(dataset.features))
    await _compare_models(member, model, limit)
    for note in list_notes(member):
        logging.getLogger("distad").warning("%s", note)
    return limit


async def _fit_without_exposure(
    model: Detector, rows: Sites, threshold: Threshold, column_count: int
) -> tuple[float, Sites]:
    """Exposed rows are scored, but left out of the fit."""
    member = rows.session.federation
    assert member is not None
    aggregator = member.aggregator
    if aggregator.allows_rows:
        return await _fit_and_score(model, rows, rows, threshold)
    exposure = await Exposure.from_rows(rows, model, column_count)
    if not exposure.is_found:
        return await _fit_and_score(model, rows, rows, threshold)
    description = format_count(len(exposure.ids), "row")
    positions = (exposure.ids - get_first_own_id(rows)).tolist()
    member.write_log(f"Leaving {description} of this site out of the fit, at positions {positions}")
    member.totals["own_rows_left_out"] = len(exposure.ids)
    aggregator.omissions.add("rows that totals would reveal were left out of the fit")
    return await _fit_and_score(model, rows, exposure.drop_rows(rows), threshold)


async def _fit_and_score(
    model: Detector, rows: Sites, fitted: Sites, threshold: Threshold
) -> tuple[float, Sites]:
    await model.fit_partitions(fitted)
    limit, scored = await threshold.apply(model, rows, fitted)
    # These refer to the federation's partitions, which are unusable after the run.
    for each in (model, getattr(model, "pooled_", model)):
        for name in ("_unaudited_rows", "_fitted"):
            vars(each).pop(name, None)
    return limit, scored


async def _compare_models(member: Member, model: Any, limit: float) -> None:
    """Each site derived the model from the same totals, in its own floating-point arithmetic."""
    model = model.pooled_ if isinstance(model, Contextual) else model
    figures = [limit]
    if not model.context_columns:
        angles = np.arange(_PROBE_ROW_COUNT * len(model.centre_)).reshape(_PROBE_ROW_COUNT, -1)
        steps = (angles * 0.618034 % 1 - 0.5) * model._moments.scale * ~model._moments.constant
        probes = Rows.from_values(model.centre_ + steps, 0, model.categorical_, model.dates_)
        figures += score_rows(probes, model).scores.tolist()
    replies = await member.aggregator.disclose("limit, and scores of synthetic rows", figures)
    for site, other in zip(member.names, replies, strict=True):
        if not np.allclose(other, replies[0], _MAX_RELATIVE_DIFFERENCE, _MAX_RELATIVE_DIFFERENCE):
            raise SiteError(
                f"sites {member.names[0]!r} and {site!r} derived different models from the same "
                "totals; check that their libraries' versions match"
            )


def _shift_identities(scored: Scored, offset: int) -> Scored:
    return Scored(scored.ids + offset, scored.scores)
