"""Sequences, maps and graphs with nothing odd in them, and patterns to plant there."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy.spatial import KDTree


def split_round_robin(table: pd.DataFrame, count: int) -> dict[str, pd.DataFrame]:
    return {f"s{i}": table.iloc[i::count].reset_index(drop=True) for i in range(count)}


def make_markov_sequences(
    count: int, length: int = 30, symbols: int = 12, seed: int = 0
) -> list[list[str]]:
    """Every seed walks the same chain, in which some steps are far rarer than others."""
    steps = np.random.default_rng(symbols).dirichlet(np.full(symbols, 0.15), symbols).cumsum(1)
    random, walks = np.random.default_rng(seed), np.zeros((length, count), int)
    for index in range(1, length):
        walks[index] = (steps[walks[index - 1], :-1] < random.random((count, 1))).sum(axis=1)
    names = np.array([f"e{i}" for i in range(symbols)], object)
    stops = random.integers(length // 2, length + 1, count)
    return [walk[:stop] for walk, stop in zip(names[walks.T].tolist(), stops, strict=True)]


def make_case_map(count: int, seed: int = 0, risk: float = 1.0) -> pd.DataFrame:
    """Places in a square of 100, with `risk` times the cases within 12 of its middle."""
    random = np.random.default_rng(seed)
    x, y = random.uniform(0, 100, (2, count))
    population = random.integers(200, 1000, count)
    rates = 0.01 * np.where(np.hypot(x - 50, y - 50) < 12, risk, 1)
    cases = random.poisson(rates * population)
    return pd.DataFrame({"x": x, "y": y, "cases": cases, "population": population})


def split_by_sector(places: pd.DataFrame, count: int) -> dict[str, pd.DataFrame]:
    """Sites that meet in the middle of the map."""
    turns = np.arctan2(places["y"] - 50, places["x"] - 50) / (2 * np.pi) % 1
    return {f"s{i}": part for i, part in places.groupby((turns * count).astype(int))}


def make_network(kind: str, nodes: int, seed: int = 0) -> np.ndarray:
    """(edges, 2), with about eight neighbours a node."""
    random = np.random.default_rng(seed)
    if kind == "uniform":
        return random.integers(nodes, size=(4 * nodes, 2))
    if kind == "geometric":
        tree = KDTree(random.random((nodes, 2)))
        return tree.query_pairs(np.sqrt(8 / np.pi / nodes), output_type="ndarray")
    sources = np.repeat(np.arange(nodes), 4)
    if kind == "small-world":
        near = (sources + np.tile(np.arange(1, 5), nodes)) % nodes
        far = random.integers(nodes, size=len(near))
        return np.column_stack([sources, np.where(random.random(len(near)) < 0.1, far, near)])
    assert kind == "preferential"
    ends = [0, 1]
    for source, draw in zip(sources[8:].tolist(), random.random(len(sources)), strict=False):
        ends += [source, ends[int(draw * len(ends))]]
    return np.reshape(ends, (-1, 2))


def with_clique_and_star(
    edges: np.ndarray, clique: int, leaves: int, seed: int = 0
) -> tuple[pd.DataFrame, list[int], int]:
    """The edges in random order, the clique's nodes, and the star's centre."""
    random = np.random.default_rng(seed)
    centre, *others = random.choice(edges.max() + 1, 1 + clique + leaves, replace=False).tolist()
    planted = [*combinations(others[:clique], 2), *((centre, leaf) for leaf in others[clique:])]
    return as_edge_list(random.permutation(np.vstack([edges, planted]))), others[:clique], centre


def as_edge_list(edges: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(edges, columns=["source", "target"])
