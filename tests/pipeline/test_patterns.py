"""`spatial-scan` and `graph`."""

from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.special import xlogy

import distad
from benchmarks.collective_scenes import (
    as_edge_list,
    make_case_map,
    make_network,
    split_by_sector,
    split_round_robin,
    with_clique_and_star,
)
from distad.cli.program import cli
from distad.detectors.collective.edges import Edges, Network
from distad.detectors.collective.egonets import measure_egonets
from distad.detectors.collective.scan_windows import ScanWindows
from tests.helpers import assert_same_scores

EXCHANGE = {"strategy": "data-exchange"}
FEW_REPLICATES = {"replicates": 99}


def scan_naively(points, cases, baselines):
    """The best log likelihood ratio, and a mask of the points in its circle."""
    total, best = cases.sum(), (0.0, None)
    for distances in np.linalg.norm(points[:, None] - points, axis=2):
        for radius in np.unique(distances):
            inside = distances <= radius + 1e-9
            c, e = cases[inside].sum(), total * baselines[inside].sum() / baselines.sum()
            if c > e and e <= total / 2:
                ratio = xlogy(c, c / e) + xlogy(total - c, (total - c) / (total - e))
                best = max(best, (ratio, inside), key=lambda pair: pair[0])
    return best


def create_lattice(side, seed=0):
    table = pd.DataFrame(product(range(side), repeat=2), columns=["x", "y"])
    rng = np.random.default_rng(seed)
    table["baseline"] = rng.uniform(5, 30, len(table))
    is_elevated = np.hypot(table["x"] - 2, table["y"] - 3) < 2
    return table.assign(count=rng.poisson(table["baseline"] * (1 + is_elevated)))


def create_planted_graph(kind="uniform"):
    return with_clique_and_star(make_network(kind, 2000), 15, 40)


@pytest.mark.parametrize("has_baseline", [True, False])
def test_the_best_region_is_that_of_a_full_scan(has_baseline):
    table = create_lattice(8) if has_baseline else create_lattice(8).assign(baseline=1.0)
    ratio, inside = scan_naively(table[["x", "y"]].to_numpy(), table["count"], table["baseline"])
    sites = {"a": table[:30], "b": table[30:]}
    ignore = None if has_baseline else "baseline"
    result = distad.detect(sites, "spatial-scan", top=1, ignore=ignore, **FEW_REPLICATES)
    assert result.anomalies["score"].tolist() == [pytest.approx(ratio)]
    assert result.anomalies["observed"][0] == table["count"][inside].sum()
    np.testing.assert_array_equal(result.scores()["flagged"], inside)


def test_simulated_maxima_equal_a_naive_scan():
    steps, fractions = create_lattice(4)[["x", "y"]].to_numpy(), np.full(16, 1 / 16)
    found = ScanWindows.from_points(1.0 * steps, steps, fractions, 0.5).simulate_max_ratios(
        fractions, 40, 12, seed=3
    )
    draws = np.random.default_rng([3, 0]).multinomial(40, fractions, 12)
    assert_same_scores(found, [scan_naively(steps, cases, fractions)[0] for cases in draws])


def test_a_region_that_straddles_sites_is_first_and_global_only(client):
    sites = split_by_sector(make_case_map(400, risk=1.5), 8)
    result = distad.detect(sites, "spatial-scan", client=client)
    first = result.anomalies.iloc[0]
    assert np.hypot(first["x"] - 50, first["y"] - 50) < 12
    assert first["verdict"] == "global-only" and first["sites"].count(",") >= 3
    assert result.summary["traffic"]["rows"] == 0
    assert distad.detect(sites, "spatial-scan", strategy="local").anomalies.empty
    for central in (
        distad.detect(pd.concat(sites.values()), "spatial-scan"),
        distad.detect(sites, "spatial-scan", strategy="centralised", local=False),
    ):
        assert_same_scores(result.scores()["score"], central.scores()["score"])
        assert central.anomalies["p_value"].equals(result.anomalies["p_value"])


def test_local_flags_are_both_or_local_only():
    elevated, high = (
        create_lattice(8),
        create_lattice(8).assign(x=lambda t: t["x"] + 20, count=60, baseline=10.0),
    )
    result = distad.detect(
        {"a": elevated, "b": high.assign(count=10)}, "spatial-scan", **FEW_REPLICATES
    )
    assert result.anomalies["verdict"][0] == "both"
    result = distad.detect({"a": elevated, "b": high}, "spatial-scan", **FEW_REPLICATES)
    assert result.anomalies["sites"][0] == "b" and result.local_only["sites"].tolist() == ["a"]


def test_an_outlying_row_does_not_coarsen_the_grid():
    table = make_case_map(400, risk=2.5)
    table.loc[0, ["x", "y"]] = 20_000.0
    table.loc[1, "x"] = np.nan
    result = distad.detect(table, "spatial-scan", **FEW_REPLICATES)
    first = result.anomalies.iloc[0]
    assert np.hypot(first["x"] - 50, first["y"] - 50) < 8 and first["radius"] < 20
    assert result.summary["incomplete_rows"] == result.scores()["score"].isna().sum() == 1


def test_a_region_may_lie_across_the_date_line():
    table = make_case_map(400, risk=2.5)
    table = table.assign(lat=table.pop("y") - 50, lon=(table.pop("x") + 310) % 360 - 180)
    result = distad.detect(table, "spatial-scan", top=1, cells=256, **FEW_REPLICATES)
    assert set(np.sign(table["lon"][result.scores()["flagged"]])) == {-1, 1}
    assert 900 < result.anomalies["radius_km"][0] < 1700


def test_null_maps_stay_within_twice_alpha():
    options = {"alpha": 0.1, "replicates": 49}
    runs = [distad.detect(make_case_map(40, seed), "spatial-scan", **options) for seed in range(60)]
    assert 1 <= sum(result.summary["flagged"] > 0 for result in runs) <= 12
    assert all((result.anomalies["p_value"] <= 0.1).all() for result in runs)


@pytest.mark.parametrize("kind", ["geometric", "preferential"])
def test_egonets_equal_a_naive_count(kind):
    ends = make_network(kind, 80) + 1
    ends = np.vstack([ends, ends[:20, ::-1], [[1, 1]]])
    weights = np.random.default_rng(0).random(len(ends))
    graph = Network.from_edges(
        Edges(np.arange(len(ends)), ends.astype(np.uint64), weights[:, None])
    )
    matrix = np.zeros((81, 81))
    np.add.at(matrix, tuple(ends.T), weights)
    matrix = ((matrix + matrix.T) * (1 - np.eye(81)))[np.ix_(graph.nodes, graph.nodes)]
    links, weight_sums, cores = measure_egonets(graph, graph.sum_by_node())
    inner = [matrix[np.ix_(row > 0, row > 0)] for row in matrix]
    assert links.tolist() == [np.count_nonzero(part) // 2 for part in inner]
    assert_same_scores(weight_sums, [part.sum() / 2 for part in inner])
    for k in range(1, cores.max() + 2):
        remaining = np.ones(len(matrix), bool)
        for _ in matrix:
            remaining &= (matrix[:, remaining] > 0).sum(axis=1) >= k
        np.testing.assert_array_equal(cores >= k, remaining)


@pytest.mark.parametrize("kind", ["uniform", "small-world"])
def test_a_scattered_clique_and_star_are_first_and_global_only(kind):
    edges, clique, centre = create_planted_graph(kind)
    sites = split_round_robin(edges, 16)
    found = distad.detect(sites, "graph", **EXCHANGE).anomalies
    kinds = dict(zip(found["node"], found["kind"], strict=True))
    assert kinds == {**dict.fromkeys(clique, "clique"), centre: "star"}
    assert set(found["verdict"]) == {"global-only"}
    local = distad.detect(sites, "graph", strategy="local")
    assert local.anomalies.empty and local.traffic["rows"].sum() == 0


def test_edges_on_worker_processes_give_the_centralised_answer(client):
    edges, clique, centre = create_planted_graph()
    sites = {"a": edges[:6000], "b": edges[6000:].astype(str), "none": edges[:0]}
    result = distad.detect(sites, "graph", client=client, partition_bytes=50_000, **EXCHANGE)
    central = distad.detect(edges, "graph", partition_bytes=50_000)
    assert_same_scores(result.scores()["score"], central.scores()["score"])
    is_planted = edges.isin(clique).all(axis=1) | (edges == centre).any(axis=1)
    assert result.scores()["flagged"][is_planted].all()
    assert result.scores()["flagged"].sum() == is_planted.sum()
    assert (result.summary["traffic"]["rows"], central.summary["traffic"]["rows"]) == (
        len(edges),
        0,
    )
    assert result.summary["too_small_sites"] == ["none"] and result.summary["verdicts"]["both"]


def test_a_dense_block_with_no_triangle_and_a_heavy_vicinity_are_found():
    block = list(product(range(100, 120), range(200, 220)))
    edges = as_edge_list(np.vstack([make_network("uniform", 2000), block]))
    edges["weight"] = np.random.default_rng(0).exponential(size=len(edges))
    edges.loc[(edges[["source", "target"]] == 7).any(axis=1), "weight"] *= 100
    found = distad.detect(edges, "graph").anomalies.groupby("kind")["node"].agg(list)
    assert set(found["dense"]) == set(np.ravel(block)) and found["heavy"][0] == 7


@pytest.mark.parametrize("kind", ["uniform", "small-world", "geometric", "preferential"])
def test_null_graphs_stay_within_twice_alpha(kind):
    sizes = [300] * 19 + [20_000]
    graphs = (as_edge_list(make_network(kind, size, seed)) for seed, size in enumerate(sizes))
    flags = [distad.detect(edges, "graph", alpha=0.05).summary["flagged"] for edges in graphs]
    assert np.count_nonzero(flags) <= 2 and not flags[-1]


@pytest.mark.parametrize(
    "edges",
    [
        [(f"n{i}", f"n{i + 1}") for i in range(30)],
        list(combinations(range(12), 2)),
        np.arange(40).reshape(-1, 2),
    ],
)
def test_regular_graphs_have_no_anomalies(edges):
    result = distad.detect(edges, "graph")
    assert result.anomalies.empty and result.scores()["score"].notna().all()


def test_the_command_writes_regions_and_nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edges, _, centre = create_planted_graph()
    edges = edges.astype(str).replace(str(centre), "<i>hub</i>").set_axis(["Src", "Dst"], axis=1)
    edges.assign(plant=np.arange(len(edges)) % 3).to_csv("edges.csv", index=False)
    create_lattice(8).assign(plant=[0, 1] * 32).to_csv("map.csv", sep=";", index=False)
    for name, options in {
        "edges": "graph --strategy centralised --top 16",
        "map": "spatial-scan --contamination 0.05 --scores",
    }.items():
        command = f"detect {name}.csv --site-column plant --out {name} --detector {options}"
        done = CliRunner().invoke(cli, command.split())
        assert done.exit_code == 0, done.output
    assert "<i>hub</i>" in pd.read_csv("edges/anomalies.csv")["node"].tolist()
    assert "<i>hub" not in Path("edges/report.html").read_text()
    assert pd.read_csv("map/anomalies.csv")[["x", "y"]].round().to_numpy().tolist() == [[2, 3]]
    assert "Where the regions lie" in Path("map/report.html").read_text()


@pytest.mark.parametrize(
    ("data", "name", "options", "message"),
    [
        (
            create_lattice(4).drop(columns="count"),
            "spatial-scan",
            {},
            "needs coordinates and counts",
        ),
        (
            create_lattice(4).rename(columns={"baseline": "people"}),
            "spatial-scan",
            {},
            "among people",
        ),
        (create_lattice(4).assign(count=0.5), "spatial-scan", {}, "whole counts"),
        (create_lattice(4).assign(count=-1), "spatial-scan", {}, "negative"),
        (create_lattice(4).assign(baseline=range(16)), "spatial-scan", {}, "baseline is zero"),
        (create_lattice(4).assign(x=1, y=1), "spatial-scan", {}, "the same coordinates"),
        (create_lattice(4).assign(y=99), "spatial-scan", {"geographic": True}, "not in degrees"),
        (create_lattice(4), "spatial-scan", {"time": "x"}, "`time` does not apply"),
        (create_lattice(4), "graph", {}, "name them in that order"),
        (pd.DataFrame({"Title": ["from"], "Unnamed: 1": ["to"]}), "graph", {}, "name them in"),
        (
            split_round_robin(create_lattice(4)[["x", "y"]], 2),
            "graph",
            {},
            "`strategy`: data-exchange, centralised, l",
        ),
        (create_lattice(4)[["x", "y"]], "graph", {}, "at least 10 linked nodes"),
        (create_lattice(4)[["x", "y"]].assign(weight=-1), "graph", {}, "not negative"),
        (create_lattice(4)[["x", "y"]], "graph", {"sample": 5, **EXCHANGE}, "drop `sample`"),
    ],
)
def test_bad_input_names_its_cause(data, name, options, message):
    with pytest.raises(distad.InputError, match=message):
        distad.detect(data, name, **options)


@pytest.mark.parametrize("size", [15, 20, 30])
@pytest.mark.parametrize("seed", range(3))
def test_a_large_clique_in_a_small_graph_is_not_masked(size, seed):
    background = np.random.default_rng(seed).integers(200, size=(600, 2))
    edges = pd.DataFrame([*background, *combinations(range(size), 2)], columns=["src", "dst"])
    assert sorted(distad.detect(edges, "graph").anomalies["node"]) == list(range(size))


def test_a_sentinel_coordinate_does_not_coarsen_the_grid():
    table = make_case_map(2000, risk=3.0)
    clean = distad.detect(table, "spatial-scan").anomalies.iloc[0]
    table.loc[0, ["x", "y"]] = -999_999
    found = distad.detect(table, "spatial-scan").anomalies.iloc[0]
    assert found["score"] > 0.7 * clean["score"] and abs(found["x"] - 50) < 5
