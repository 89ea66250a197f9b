"""Many short series against one long one, with the same number of points."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.harness import Line, format_target, measure_seconds
from benchmarks.series import make_seasonal, prepare_detection

# The slower detectors get fewer series, which keeps the suite short.
COUNTS = {
    **dict.fromkeys(("moving-average", "ewma", "rolling-hampel", "window-density", "spot"), 10_000),
    **dict.fromkeys(
        ("seasonal-knn", "deviants", "stl", "seasonal-esd", "prophet", "interventions"), 1000
    ),
    "arima": 50,
}


def run() -> Iterator[Line]:
    for name, count in COUNTS.items():
        values, indices = make_seasonal(1000 * count, 24), np.arange(1000 * count)
        one = pd.DataFrame({"ds": indices, "y": values})
        many = pd.DataFrame({"ds": indices % 1000, "k": indices // 1000, "y": values})
        long = measure_seconds(prepare_detection(one, name, period=24))
        short = measure_seconds(prepare_detection(many, name, key="k", period=24))
        cells = f"{short:.3g} s", f"one series {long:.3g} s", f"{short / long:.2f}x"
        case = f"`{name}`, {count:,} series of 1,000"
        yield case, *cells, format_target("at most 2x", short <= 2 * long)
