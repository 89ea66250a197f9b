import logging
import os
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from distributed import Client, Nanny, Scheduler, SpecCluster
from hypothesis import strategies as st

import distad
from distad.detectors.base import Detector
from distad.detectors.collective.base import CollectiveDetector
from distad.detectors.cross_site.base import CrossSiteScanner
from distad.detectors.registry import DETECTORS, select_detectors
from distad.detectors.series.base import SeriesDetector
from distad.pipeline.opening import Connection
from distad.sites.dataset import ColumnRoles

POINT_DETECTORS = select_detectors(Detector)
SERIES_DETECTORS = select_detectors(SeriesDetector)
COLLECTIVE_DETECTORS = select_detectors(CollectiveDetector)
CROSS_SITE_DETECTORS = select_detectors(CrossSiteScanner)

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


def make_correlated(n, width, seed=0):
    """Gaussian rows; every seed draws from the same distribution."""
    mixing = np.eye(width) + np.random.default_rng(width).normal(
        0, 0.7 / width**0.5, (width, width)
    )
    return np.random.default_rng(seed).normal(size=(n, width)) @ mixing


def with_outliers(n, width, seed=0):
    rows = make_correlated(n, width, seed)
    rows[:: max(2, n // 5)] *= 5
    return rows


def split(rows, cuts):
    return {f"s{i}": part for i, part in enumerate(np.split(rows, sorted(cuts)))}


@st.composite
def draw_cuts(draw, n):
    """Cuts that make empty, one-row and very uneven sites."""
    cuts = draw(st.lists(st.integers(0, n), min_size=1, max_size=3))
    return sorted(min(n, cut + step) for cut in cuts for step in draw(_STEPS))


_STEPS = st.sampled_from([(0,), (0, 0), (0, 1)])


def adapt_rows_to_detector(name, rows):
    """The rows, made to fit the limits that the detector declares."""
    traits = DETECTORS[name].traits
    return rows[: traits.most_rows] + 50 * traits.counts_only


def parametrize_detectors(n_rows, where=lambda traits: True):
    """A mark that runs a test with each detector that is defined for so many rows."""
    defined = [
        cls.traits for cls in POINT_DETECTORS.values() if (cls.traits.most_rows or n_rows) >= n_rows
    ]
    return pytest.mark.parametrize("name", [traits.name for traits in defined if where(traits)])


def detect(data, name, **options):
    """Under the detector's own strategy, unless another is named."""
    return distad.detect(data, name, **{"strategy": DETECTORS[name].traits.strategy, **options})


def open_dataset(data, **options):
    roles = ColumnRoles.from_arguments(options)
    return Connection.from_arguments(options).open_dataset(data, roles)


def list_flagged(result):
    return np.flatnonzero(result.scores()["flagged"]).tolist()


def assert_same_scores(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)


def assert_same_answer(result, reference):
    ours, theirs = result.scores(), reference.scores()
    assert_same_scores(ours["score"], theirs["score"])
    np.testing.assert_array_equal(ours["flagged"], theirs["flagged"])
    listed = result.anomalies.merge(ours[ours["flagged"]].reset_index(), on=["site", "row"])
    assert len(listed) == len(result.anomalies) == ours["flagged"].sum()
    assert_same_scores(listed["score_x"], listed["score_y"])
    assert sorted(result.anomalies["reason"]) == sorted(reference.anomalies["reason"])
    if "explanation" in result.anomalies:
        assert list_shares(result) == list_shares(reference)


def list_shares(result):
    """Each explanation's shares, without the values that only some splits may show."""
    return sorted(result.anomalies["explanation"].str.findall(r"\((?:under )?\d+%"))


def as_frame(rows):
    return pd.DataFrame(rows, columns=[f"c{i}" for i in range(rows.shape[1])])


def write_sites(directory, sites):
    paths = {name: str(directory / f"{name}.parquet") for name in sites}
    for name, rows in sites.items():
        as_frame(rows).to_parquet(paths[name])
    return paths


@contextmanager
def start_pinned_cluster(sites, **options):
    """A worker process for each entry of `sites`, named by its position."""
    common = {**LOOPBACK, "nthreads": 1, "silence_logs": logging.CRITICAL, **options}
    common["env"] = dict(os.environ)  # A forked worker would have an earlier environment.
    workers = {
        index: {"cls": Nanny, "options": {**common, "resources": {f"site:{site}": 1}}}
        for index, site in enumerate(sites)
    }
    scheduler = {"cls": Scheduler, "options": {**LOOPBACK, "port": 0}}
    with (
        SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.wait_for_workers(len(sites))
        yield client
