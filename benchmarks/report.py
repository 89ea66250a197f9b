"""The size of report.html, and the time that it adds to a job."""

from collections.abc import Iterator

import distad
from benchmarks.harness import Line, as_sites, format_target, make_gaussian, measure_seconds


def measure_report(rows: int, width: int, count: int) -> Line:
    sites = as_sites(make_gaussian(rows, width), count)
    sizes = []

    def with_report() -> None:
        result = distad.detect(sites, "zscore", contamination=0.01, report=True)
        sizes.append(len(result.report.html().encode()))

    plain = measure_seconds(lambda: distad.detect(sites, "zscore", contamination=0.01))
    cells = (
        f"{measure_seconds(with_report):.2f} s",
        f"no report: {plain:.2f} s",
        f"{sizes[0] / 1e6:.2f} MB",
    )
    case = f"report of {rows:,} x {width:,} at {count:,} sites"
    return case, *cells, format_target("under 6 MB", sizes[0] < 6e6)


def run() -> Iterator[Line]:
    for shape in [(16_000_000, 4, 4), (200_000, 16, 1000), (6000, 1500, 4)]:
        yield measure_report(*shape)
