"""The sites that a model with `--context site` was fitted on, by which it checks new data."""

from typing import Any

from distad.backends.ledger import COORDINATOR
from distad.errors import require, shorten_text
from distad.io.columns import abridge
from distad.io.context import SITE
from distad.sites.dataset import Dataset
from distad.sites.sources import UNNAMED_SITE


def record_fitted_sites(model: Any, dataset: Dataset) -> None:
    """Set `model.fitted_sites_` if the site is a context. Small and missing sites count too."""
    if _has_site_context(dataset):
        model.fitted_sites_ = (*dataset.rows.names, *dataset.missing_sites)


def require_fitted_sites(model: Any, dataset: Dataset) -> None:
    """Raise if `dataset` has a site that `model` does not know. Format 1 files record no sites."""
    if not (hasattr(model, "fitted_sites_") and _has_site_context(dataset)):
        return
    known = set(model.fitted_sites_)
    # An estimator scores a single table at the coordinator.
    names = (UNNAMED_SITE if name == COORDINATOR else name for name in dataset.rows.names)
    unknown = [shorten_text(name) for name in names if name not in known]
    require(
        not unknown,
        f"this model has the site as a context, and was not fitted on {abridge(unknown)}; "
        f"its sites are {abridge([shorten_text(name) for name in model.fitted_sites_])}. "
        "Name each site as it was at the fit, with NAME=PATH (in Python, a dict by site name) "
        "or --site-column; for a new site, fit again",
    )


def _has_site_context(dataset: Dataset) -> bool:
    return any(column.rule == SITE for column in dataset.context)
