"""The page that suits a result."""

from distad.pipeline.result import Result
from distad.report.collective import build_collective_page
from distad.report.correlation import build_correlation_page
from distad.report.detection import detection_page
from distad.report.page import Page
from distad.report.series import build_series_page


def build_page(result: Result) -> Page:
    if result.events is not None:
        return build_correlation_page(result)
    if "unit" in result.summary:
        return build_collective_page(result)
    return build_series_page(result) if "series" in result.summary else detection_page(result)
