"""Which jobs may run in a federation, decided before anything is sent, and their shared options."""

import json
from collections.abc import Mapping
from typing import Any

from distad.config.federation import FederationOptions
from distad.detectors.base import Detector
from distad.detectors.cluster.gmm import GMM
from distad.detectors.cluster.kmeans import KMeans
from distad.detectors.context.conditional import Conditional
from distad.detectors.context.neighbourhood import Neighbourhood
from distad.detectors.context.segmented import Contextual
from distad.detectors.cross_site.simultaneous import Simultaneous
from distad.detectors.density.entropy import Entropy
from distad.detectors.ensemble.auto import Auto
from distad.detectors.statistical.likelihood import Likelihood
from distad.detectors.statistical.mcd import MCD
from distad.detectors.statistical.tail_test import TailTest
from distad.detectors.subspace.pca import PCA
from distad.detectors.traits import MODEL_EXCHANGE
from distad.errors import require
from distad.federation.member import Member
from distad.io.columns import match_key
from distad.io.context import SITE
from distad.pipeline.job import Job
from distad.serialization.discovery import is_distad_module
from distad.sites.placement import Placement

_MAX_TOP_EVENTS = 100


def create_member(job: Job, arguments: Mapping[str, Any], command: str) -> Member:
    """This site's `Member`, from the `arguments` of the public function `command`."""
    placement, name = Placement.from_arguments(arguments), job.traits.name
    reason = _explain_unsummable(job)
    require(reason is None, f"{name} cannot run under --federation: {reason}")
    if command == "fit" and job.roles.label is not None:
        job.detector.assume_normal_rows()
    reason = _explain_differencing(get_inner_detector(job.detector))
    require(
        reason is None or placement.allow_rows,
        f"under --federation, {name} would let other sites compute single rows: {reason}. "
        "Every site can accept that with --allow-rows",
    )
    require(
        SITE not in map(match_key, job.roles.context_columns),
        "under --federation, the totals of a `site` context would each be one site's summary; "
        "to judge each site by its own rows, run without a federation",
    )
    require(job.roles.site_column is None, "--site-column does not apply to a federation")
    require(not placement.dispensable, "--allow-missing does not apply to a federation")
    require(job.config.sample is None, "--sample sends rows, so it does not apply to a federation")
    require(
        isinstance(job.detector, Detector) or (job.config.top or 0) <= _MAX_TOP_EVENTS,
        f"under --federation, --top is at most {_MAX_TOP_EVENTS} events, since each adds a total",
    )
    settings = _list_shared_settings(job, command) | {"allow_rows": placement.allow_rows}
    return Member(FederationOptions.from_arguments(arguments), settings, placement.site_timeout)


def get_inner_detector(detector: Any) -> Any:
    return get_inner_detector(detector.detector) if isinstance(detector, Contextual) else detector


def is_user_defined(detector: Any) -> bool:
    return not is_distad_module(type(get_inner_detector(detector)).__module__)


def _explain_unsummable(job: Job) -> str | None:
    detector = get_inner_detector(job.detector)
    if isinstance(detector, Simultaneous):
        return None
    if not isinstance(detector, Detector):
        return "it needs each site's own results; point detectors and `simultaneous` use totals"
    if job.config.strategy not in (None, MODEL_EXCHANGE):
        return f"only totals cross, so the strategy is {MODEL_EXCHANGE}"
    if detector.traits.strategy != MODEL_EXCHANGE or isinstance(detector, Neighbourhood):
        return "it compares rows with rows of other sites, which is not a sum"
    if isinstance(detector, TailTest):
        return "its summary is a list of each column's most extreme cells, which is not a sum"
    if isinstance(detector, PCA) and detector.rank is not None:
        return "with `rank`, its summary is each site's own axes, which is not a sum"
    return None


def _explain_differencing(detector: Any) -> str | None:
    """These fits sum over subsets that change between rounds, often by one row."""
    if isinstance(detector, KMeans | GMM | Conditional):
        return "a row that changes cluster is the difference between two rounds' totals"
    if isinstance(detector, Auto) and detector.novelty:
        return "with known-normal rows it fits many small clusters, some of them of one row"
    if isinstance(detector, MCD | Likelihood) or (
        isinstance(detector, Entropy) and detector.n_outliers
    ):
        return "a row that enters or leaves its subset is the difference between two rounds' totals"
    return None


def _list_shared_settings(job: Job, command: str) -> dict[str, Any]:
    """The options that affect the totals. Those for reading files and listing rows may differ."""
    roles, config = job.roles, job.config
    settings = {
        "command": command,
        "detector": job.traits.name,
        **{name: getattr(config, name) for name in ("top", "contamination")},
        **{
            name: value
            for name, value in job.detector.describe_settings().items()
            if value is not None
        },
        **{
            name: _normalise_names(getattr(roles, name))
            for name in ("columns", "ignore", "categorical", "label", "time", "key")
        },
        "context": _normalise_names(roles.context_columns),
    }
    return json.loads(json.dumps(settings, default=_convert_to_json))


def _normalise_names(names: Any) -> list[str] | None:
    items = [] if names is None else [names] if isinstance(names, str | int) else names
    return [match_key(part) for item in items for part in str(item).split(",")] or None


def _convert_to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
