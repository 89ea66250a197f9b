"""`spread` and `odd-site`."""

import numpy as np
import pandas as pd
import pytest

import distad
from benchmarks.scenes import PLANTED, make_logins, make_plants


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run_spread(sites, **options):
    return distad.correlate(sites, "spread", key="account", **options)


@pytest.mark.parametrize("options", [{"time": "hour"}, {}])
def test_a_new_key_is_found_with_its_exact_count_for_few_bytes(rng, options):
    sites = make_logins(rng, 40, 12_000, 1_000_000, [15, 18, 22])
    result = run_spread(sites, **options)
    assert result.events[["key", "verdict", "count"]].values.tolist() == [
        [PLANTED, "global-only", 120]
    ]
    assert set(result.events["sites"][0].split(", ")) == set(sites)
    every_count = 12 * sum(table["account"].nunique() for table in sites.values())
    assert result.summary["traffic"]["bytes"] < 0.2 * every_count


def test_a_key_that_was_always_that_popular_is_no_event(rng):
    assert run_spread(
        make_logins(rng, 20, 2000, 10_000, np.repeat(range(24), 3)), time="hour"
    ).events.empty


def test_a_popular_key_that_surges_is_an_event(rng):
    sites = make_logins(rng, 20, 2000, 10_000, [*range(24), *[17] * 12])
    assert run_spread(sites, time="hour").events[["key", "count"]].values.tolist() == [
        [PLANTED, 260]
    ]


def test_sessions_and_a_burst_at_one_site_are_no_events(rng):
    sites = make_logins(rng, 20, 500, 10_000)
    sites = {name: t.loc[t.index.repeat(rng.geometric(0.2, len(t)))] for name, t in sites.items()}
    sites["s0"] = pd.concat([sites["s0"], pd.DataFrame({"account": "u40", "hour": [20] * 500})])
    assert run_spread(sites, time="hour").events.empty


def test_more_events_than_initial_cells_are_all_found(rng):
    bots = pd.DataFrame(
        {"account": [f"bot{i}" for i in range(100)] * 2, "hour": np.repeat([21, 22], 100)}
    )
    sites = {name: pd.concat([t, bots]) for name, t in make_logins(rng, 20, 4000, 100_000).items()}
    assert set(run_spread(sites, time="hour").events["key"]) == set(bots["account"])


@pytest.mark.parametrize("column", [None, "paid"])
def test_a_limit_gives_exactly_the_keys_of_a_pooled_table(rng, column):
    sites = make_logins(rng, 8, 2000, 50_000)
    sites = {name: t.assign(paid=rng.exponential(size=len(t))) for name, t in sites.items()}
    groups = pd.concat(sites).groupby("account")
    totals = groups[column].sum() if column else groups.size()
    events = run_spread(sites, limit=60, columns=column).events.set_index("key")
    assert events["sum" if column else "count"].to_dict() == pytest.approx(
        totals[totals >= 60].to_dict()
    )
    assert set(events["verdict"]) == {"both", "global-only"}


def test_sums_against_the_past(rng):
    sites = make_logins(rng, 20, 2000, 10_000, range(24))
    for table in sites.values():
        table["paid"] = rng.uniform(5, 15, len(table))
        table.loc[(table["account"] == PLANTED) & (table["hour"] == 20), "paid"] = 300
    assert run_spread(sites, time="hour").events.empty
    events = run_spread(sites, time="hour", columns="paid").events
    assert events[["key", "sum"]].values.tolist() == [[PLANTED, 6000]]


def test_a_key_at_many_sites_is_flagged_among_single_site_keys(rng):
    sites = {
        f"s{i}": pd.DataFrame({"account": 1000 * i + rng.integers(300, size=600)})
        for i in range(60)
    }
    for i in range(40):
        sites[f"s{i}"].loc[:2, "account"] = -1
    assert run_spread(sites).events[["key", "count"]].values.tolist() == [["-1", 120]]


def test_empty_keys_and_sites_are_counted(rng):
    sites = make_logins(rng, 10, 500, 1000, [20] * 4)
    sites["s0"].loc[:4, "account"] = None
    result = run_spread(sites | {"none": sites["s1"][:0]}, time="hour")
    assert result.events["key"].tolist() == [PLANTED]
    assert result.summary["unused_cells"] == 5


@pytest.mark.parametrize(
    ("column", "factor", "offset"),
    [("weight", 2.2, 0), ("flow", 1e-3, 0), ("heat", 1.8, 32), ("drift", 100, 0), ("heat", 0, 20)],
)
def test_other_units_make_a_site_odd(rng, column, factor, offset):
    sites = make_plants(rng, 12)
    sites["s5"][column] = sites["s5"][column] * factor + offset
    (event,) = distad.correlate(sites, "odd-site").events.itertuples()
    assert event.site == "s5"
    assert event.reason.startswith(f"{column}: mean {sites['s5'][column].mean():.4g}")


def test_two_odd_sites_do_not_mask_each_other(rng):
    sites = make_plants(rng, 12)
    for name in ("s2", "s9"):
        sites[name]["weight"] *= 1000
    events = distad.correlate(sites, "odd-site").events
    assert set(events["site"]) == {"s2", "s9"}
    assert events["reason"].str.contains("other units").all()


def test_outlying_rows_small_sites_and_constants_are_not_flagged(rng):
    sites = {name: table.assign(flag=1.0) for name, table in make_plants(rng, 12).items()}
    sites["s0"].loc[:2, "weight"] = [1e9, np.nan, np.inf]
    sites["s1"], sites["s2"] = sites["s1"][:6], sites["s2"][:2]
    result = distad.correlate(sites, "odd-site")
    assert result.events.empty
    assert result.summary["unused_sites"] == ["s2"]
