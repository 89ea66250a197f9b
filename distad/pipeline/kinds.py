"""Choosing the kind of job for a detector."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distad.detectors.base import Detector
from distad.detectors.collective.patterns import PatternDetector
from distad.detectors.collective.sequence_model import SequenceDetector
from distad.detectors.cross_site.base import CrossSiteScanner
from distad.detectors.registry import DEFAULT_DETECTOR, DETECTORS, get_detector_class
from distad.detectors.series.base import SeriesDetector
from distad.errors import require
from distad.pipeline.collective.patterns import PatternJob
from distad.pipeline.collective.sequences import SequenceJob
from distad.pipeline.correlate import CrossSiteJob
from distad.pipeline.job import Job, JobConfig
from distad.pipeline.rows import RowJob
from distad.pipeline.series.job import SeriesJob
from distad.sites.dataset import ColumnRoles

_JOBS: dict[type, Any] = {
    Detector: RowJob,
    SeriesDetector: SeriesJob,
    SequenceDetector: SequenceJob,
    PatternDetector: PatternJob,
    CrossSiteScanner: CrossSiteJob,
}


def create_job(
    detector: Any,
    arguments: Mapping[str, Any],
    keywords: Mapping[str, Any],
    is_fitted: bool = False,
) -> Job:
    """The job for a detector or its name, from the `arguments` of a public function.

    `keywords` are the detector's parameters. With no detector, the options choose the default.
    """
    roles = replace(ColumnRoles.from_arguments(arguments), finds_identifiers=not is_fitted)
    config = replace(JobConfig.from_arguments(arguments), is_fitted=is_fitted)
    parameters = config.collect_parameters(keywords)
    if detector is None and roles.time is not None and roles.context is None:
        job_class = SeriesJob
    else:
        detector = DEFAULT_DETECTOR if detector is None else detector
        detector_class = get_detector_class(detector)
        job_class = next(job for base, job in _JOBS.items() if issubclass(detector_class, base))
    job = job_class.from_options(detector, roles, config, parameters)
    suitable = [name for name, cls in DETECTORS.items() if cls.traits.categories != "never"]
    require(
        not roles.categorical or job.roles.categories != "never",
        f"{job.traits.name} takes no categories, so --categorical does not apply; "
        f"these detectors do: {', '.join(suitable)}",
    )
    return job
