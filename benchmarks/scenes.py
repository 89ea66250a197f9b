"""Sites with and without joint events, for the `correlate` suite and its tests."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

PLANTED = "intruder"


def make_noise(rng, buckets, sites, memory=0.0, shared=0.0):
    """Unit-variance AR(1) series, any two of which are correlated at `shared`."""
    shape = (buckets + 200, sites)
    shocks = np.sqrt(1 - shared) * rng.normal(size=shape)
    shocks += np.sqrt(shared) * rng.normal(size=(shape[0], 1))
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks, axis=0)[200:]


def make_cycle(rng, buckets, sites, period):
    return np.sin(2 * np.pi * np.arange(buckets) / period)[:, None] * rng.uniform(1, 4, sites)


def make_twins(rng, buckets, sites, start):
    """The first two sites are correlated at 0.95, and read +1.5 and -1.5 for five buckets."""
    values = make_noise(rng, buckets, sites)
    values[:, :2] = make_noise(rng, buckets, 2, shared=0.95)
    values[start : start + 5, :2] = [1.5, -1.5]
    return values


def make_long_tables(values):
    times = np.arange(len(values))
    return {f"s{i}": pd.DataFrame({"t": times, "x": one}) for i, one in enumerate(values.T)}


def select_overlapping(events, start, stop):
    return events[(events["start"] < stop) & (events["end"] > start)]


def make_logins(rng, sites, rows, keys, planted=(), exponent=1.1):
    """Zipf-distributed accounts over 24 hours; each site sees `PLANTED` at the `planted` hours."""
    popularity = np.cumsum(np.arange(1.0, keys + 1) ** -exponent)
    tables = {}
    for site in range(sites):
        accounts = np.searchsorted(popularity, rng.uniform(0, popularity[-1], rows))
        tables[f"s{site}"] = pd.DataFrame(
            {
                "account": [*(f"u{account}" for account in accounts), *[PLANTED] * len(planted)],
                "hour": [*rng.integers(24, size=rows), *planted],
            }
        )
    return tables


def make_plants(rng, sites, rows=400):
    """Four columns whose level and spread differ from site to site by about a tenth."""
    levels, spreads = np.array([70.0, 20, 5, 0]), np.array([12.0, 3, 2, 1])
    return {
        f"s{site}": pd.DataFrame(
            levels * rng.lognormal(0, 0.1, 4)
            + spreads
            * (rng.normal(0, 0.2, 4) + rng.lognormal(0, 0.1, 4) * make_noise(rng, rows, 4)),
            columns=["weight", "heat", "flow", "drift"],
        )
        for site in range(sites)
    }
