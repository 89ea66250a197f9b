"""Generated sites with planted anomalies, some of which no site can see alone."""

from pathlib import Path

import numpy as np
import pandas as pd

COLUMNS = ("temperature", "pressure", "flow", "vibration", "current", "humidity")
_TYPICAL = np.array([70.0, 4.0, 120.0, 2.0, 15.0, 45.0])
_SPREAD = np.array([3.0, 0.3, 8.0, 0.2, 1.0, 5.0])
_PLANTS = tuple(f"plant-{number:02}" for number in range(1, 21))
_START, _PERIOD = pd.Timestamp("2025-03-03"), pd.Timedelta(days=14)
_PLANT_ROWS, _FAULTS_A_PLANT = _PERIOD // pd.Timedelta(minutes=6), 2
_OUTPOST_ROWS, _MISCALIBRATED = 200, 120
PLANTED = len(_PLANTS) * _FAULTS_A_PLANT + _MISCALIBRATED

TREMOR_COLUMN = "vibration"
TREMOR = pd.Interval(pd.Timestamp("2025-03-12 06:00"), pd.Timestamp("2025-03-12 12:00"), "left")
_TREMOR_SIGMAS = 0.28

STORY = (
    f"{len(_PLANTS)} plants have {_FAULTS_A_PLANT} faulty readings each. At a small outpost, "
    f"{_MISCALIBRATED} of {_OUTPOST_ROWS} readings come from a miscalibrated line, "
    f"so there they look normal. For six hours from {TREMOR.left:%Y-%m-%d %H:%M}, {TREMOR_COLUMN} "
    "rises at every site, by too little for any one of them to notice."
)


def write_sites(directory: Path, seed: int = 0) -> dict[str, str]:
    """One Parquet file a site, with `label` 1 for the planted rows. Gives the paths by site."""
    rng = np.random.default_rng(seed)
    load = rng.uniform(0.5, 0.8, len(COLUMNS))

    def draw_normal_rows(count: int) -> np.ndarray:
        shared = rng.normal(size=(count, 1)) * load
        return shared + rng.normal(size=(count, len(COLUMNS))) * np.sqrt(1 - load**2)

    paths = {}
    for site, count in {**dict.fromkeys(_PLANTS, _PLANT_ROWS), "outpost": _OUTPOST_ROWS}.items():
        values, label = draw_normal_rows(count), np.zeros(count, np.int8)
        if site in _PLANTS:
            planted = rng.choice(count, _FAULTS_A_PLANT, replace=False)
            values[planted, rng.integers(len(COLUMNS), size=len(planted))] += 9
        else:
            planted = rng.choice(count, _MISCALIBRATED, replace=False)
            values[planted] = 0.3 * values[planted] + [5, -5, 0, 0, 0, 0]
        label[planted] = 1
        times = pd.date_range(_START, periods=count, freq=_PERIOD / count)
        is_shaken = (times >= TREMOR.left) & (times < TREMOR.right)
        values[is_shaken, COLUMNS.index(TREMOR_COLUMN)] += _TREMOR_SIGMAS
        table = pd.DataFrame(_TYPICAL + _SPREAD * values, columns=COLUMNS)
        paths[site] = str(directory / f"{site}.parquet")
        table.assign(time=times, label=label).to_parquet(paths[site])
    return paths
