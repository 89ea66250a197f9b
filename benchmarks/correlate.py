"""`correlate` at alpha 0.05: shares of seeded trials with a find or a false event, and cost."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

import distad
from benchmarks import scenes
from benchmarks.harness import PUBLIC_DATA, Line, format_target, measure_seconds
from benchmarks.scenes import make_cycle, make_noise, select_overlapping

ALPHA = 0.05
# A key's 8-byte hash and a 4-byte count.
COUNT_BYTES = 12

QUIET = {
    "independent": lambda rng: make_noise(rng, 1000, 12),
    "AR(1) 0.8, correlated 0.4, daily cycle": lambda rng: (
        make_noise(rng, 1000, 12, 0.8, 0.4) + make_cycle(rng, 1000, 12, 96)
    ),
    "counts with a daily cycle": lambda rng: rng.poisson(10 + 2 * make_cycle(rng, 1000, 12, 24)),
    "Student's t, 3 degrees": lambda rng: rng.standard_t(3, (1000, 12)),
}


def average_trials(trial, count):
    return np.mean([trial(np.random.default_rng(seed)) for seed in range(count)], axis=0)


def format_rate_line(case, share, target, against=""):
    return case, f"{share:.0%}", against, "", format_target(f"{target:.0%}", share >= target)


def measure_false_events(case, trial, count):
    share = average_trials(lambda rng: not trial(rng).events.empty, count)
    target = format_target(f"at most {2 * ALPHA:.0%}", share <= 2 * ALPHA)
    return f"false events, {case} ({count} runs)", f"{share:.1%}", "", "", target


def shift(sites, rng):
    values, start = make_noise(rng, 1000, sites), rng.integers(995)
    values[start : start + 5, :25] += 1
    events = select_overlapping(distad.correlate(values, "simultaneous").events, start, start + 5)
    # The sites alone are told the event's length, and the true mean and variance.
    windows = np.lib.stride_tricks.sliding_window_view(values, 5, axis=0).sum(axis=2) / np.sqrt(5)
    limit = -special.ndtri(ALPHA / 2 / windows.size)
    return len(events) > 0, np.abs(windows[max(0, start - 4) : start + 5]).max() > limit


def are_twins_found(rng):
    start = rng.integers(995)
    events = distad.correlate(scenes.make_twins(rng, 1000, 20, start), "network-pca").events
    return any(
        s in ("x0, x1", "x1, x0") for s in select_overlapping(events, start, start + 5)["sites"]
    )


def is_flow_found(loads, routing, rng):
    route, bucket = routing.iloc[:, rng.integers(routing.shape[1])] > 0, rng.integers(len(loads))
    loads = loads.copy()
    loads.iloc[bucket] += 1e9 * route.to_numpy()
    events = select_overlapping(distad.correlate(loads, "network-pca").events, bucket, bucket + 1)
    return any(set(sites.split(", ")) & set(loads.columns[route]) for sites in events["sites"])


def measure_new_key(rng):
    sites = scenes.make_logins(rng, 40, 25_000, 1_000_000, [rng.integers(4, 24)] * 3)
    result = distad.correlate(sites, "spread", key="account", time="hour")
    counts = sum(table["account"].nunique() for table in sites.values())
    is_exact = result.events[["key", "count"]].values.tolist() == [[scenes.PLANTED, 120]]
    return is_exact, result.summary["traffic"]["bytes"], COUNT_BYTES * counts


def is_unit_error_found(rng):
    sites = scenes.make_plants(rng, 12)
    sites["s7"]["weight"] *= 2.2046
    return distad.correlate(sites, "odd-site").events["site"].tolist()[:1] == ["s7"]


def run_on_null_data(method, scene, rng):
    return distad.correlate(scene(rng), method)


def run_on_steady_keys(rng):
    sites = scenes.make_logins(rng, 8, 2000, 100_000)
    return distad.correlate(sites, "spread", key="account", time="hour")


def measure_cost(method, count):
    rng, options = np.random.default_rng(0), {"time": "t"}
    sites = scenes.make_long_tables(make_noise(rng, 1000, count))
    if method == "spread":
        sites, options = (
            scenes.make_logins(rng, count, 500, 10_000),
            {"time": "hour", "key": "account"},
        )
    job = partial(distad.correlate, sites, method, **options)
    return measure_seconds(job), job().summary["traffic"]["bytes"]


def run() -> Iterator[Line]:
    for sites, target in ((25, 0.95), (100, 0.9)):
        ours, alone = average_trials(partial(shift, sites), 60)
        case = f"`simultaneous`, +1 sigma for 5 of 1,000 buckets at 25 of {sites} sites"
        verdict = format_target(f"{target:.0%}; alone under 35%", ours >= target and alone < 0.35)
        yield case, f"{ours:.0%}", f"sites alone {alone:.0%}", "", verdict
    yield format_rate_line(
        "`network-pca`, twins among 20 sites named", average_trials(are_twins_found, 40), 0.95
    )
    directory = PUBLIC_DATA / "sites" / "network"
    if directory.is_dir():
        tables = [
            pd.read_parquet(directory / f"{name}.parquet") for name in ("link_loads", "routing")
        ]
        share = average_trials(partial(is_flow_found, *tables), 60)
        yield format_rate_line(
            "`network-pca`, 1e9 added to one flow, a link of it named", share, 0.8
        )
    found, sent, whole = average_trials(measure_new_key, 3)
    yield format_rate_line("`spread`, a new key 3 times at 40 sites, counted exactly", found, 1)
    cells = f"{sent / 1e3:.0f} kB", f"every count: {whole / 1e3:,.0f} kB", f"{sent / whole:.0%}"
    yield (
        "`spread`, 1M rows of 1M Zipf keys",
        *cells,
        format_target("under 20%", sent < 0.2 * whole),
    )
    yield format_rate_line(
        "`odd-site`, pounds for kilograms at 1 of 12 sites",
        average_trials(is_unit_error_found, 40),
        0.95,
    )

    for method in ("simultaneous", "network-pca"):
        for name, scene in QUIET.items():
            yield measure_false_events(
                f"`{method}`, {name}", partial(run_on_null_data, method, scene), 100
            )
    yield measure_false_events("`spread`", run_on_steady_keys, 40)
    yield measure_false_events(
        "`odd-site`",
        partial(run_on_null_data, "odd-site", partial(scenes.make_plants, sites=12)),
        100,
    )

    for method in ("simultaneous", "network-pca", "spread", "odd-site"):
        few, many = np.array(measure_cost(method, 250)), np.array(measure_cost(method, 1000))
        cells = [f"{taken:.2f} s, {sent / 1e6:.1f} MB" for taken, sent in (many, few)]
        growth = many / few
        ratios = f"{growth[0]:.1f}x, {growth[1]:.1f}x"
        verdict = format_target("about 4x: at most 6x, 4.4x", np.all(growth <= [6, 4.4]))
        yield f"`{method}`, 1,000 sites", cells[0], f"250 sites: {cells[1]}", ratios, verdict
