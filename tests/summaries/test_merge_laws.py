"""The merge laws, for every class in the package that has a `merge` method.

To cover a new summary, add to `CASES` a function that builds it from `Rows`. The rows have four
columns: continuous values, integers from 0 to 3, a near-constant column, and values with ties.
"""

import dataclasses
import importlib
import pkgutil
from collections import Counter
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import distad
from distad.detectors import leverage, model
from distad.detectors.collective import cells, knn, sequences, window
from distad.detectors.context import locations, segments, stack
from distad.detectors.cross_site import grid, key_counts, site_queries
from distad.detectors.cross_site.readings import Readings
from distad.detectors.density import marginal
from distad.detectors.ensemble import forest
from distad.detectors.online import window_summary
from distad.detectors.verdicts import Verdicts
from distad.io import bands, counters, profiles
from distad.io.column_formats import Evidence
from distad.io.rows import Context, Rows
from distad.neighbours.regions import Regions
from distad.pipeline import compare, metrics, plot_categories, plot_shapes
from distad.pipeline.federated import exposure
from distad.pipeline.series import scoring
from distad.preprocessing import levels
from distad.serialization.codec import EncodedMessage, decode
from distad.sites import labels, masked_sums
from distad.sites.driver import merge
from distad.summaries.basis import Basis
from distad.summaries.categories import Categories
from distad.summaries.counts import ArraySum, CompactCounts, TopKScores
from distad.summaries.extremes import MinMax
from distad.summaries.histograms import Bins, compute_histogram
from distad.summaries.modes import ModeCounts
from distad.summaries.moments import Moments
from distad.summaries.scores import Scored, TopKRows
from distad.summaries.standardiser import Standardiser
from distad.summaries.tails import Tails

MAX_ROWS = 40
BINS = Bins(np.full(4, -1.0), np.full(4, 0.5), 6)
COVARIANCE = leverage.Covariance(MAX_ROWS, Standardiser.identity(4), np.eye(4))
SEGMENTER = segments.Segmenter(0, (False,), (None,))


def create_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 4))
    values[:, 1] = rng.integers(4, size=row_count)
    values[:, 2] = rng.random(row_count) < 0.1
    values[:, 3] = values[:, 3].round(1)
    context = Context(values[:, 1:2], (False,), (0,))
    return Rows(values, np.arange(row_count), True, (1,), context)


def get_codes(rows):
    return rows.values[:, 1].astype(np.int64)


def to_scored(rows, column=3):
    return Scored(rows.ids, rows.values[:, column])


def to_sequences(rows):
    cells = [" ".join("abca"[code:]) for code in get_codes(rows)]
    return sequences.Sequences.from_cells(pa.array(cells, pa.string()), "symbols")


def to_readings(rows):
    keys = pa.chunked_array([pa.array(map(str, get_codes(rows)), pa.string())])
    return Readings(rows.values[:, 3], frozenset({"number"}), rows.values[:, :1], keys)


def count_categories(cls, rows):
    """Thirty rows have more keys than the summary holds, so that it drops bits."""
    keys = 3 * (rows.ids[:, None] * (cls.most // 30) + np.arange(cls.most // 20)).ravel()
    return cls.from_counts(keys, np.ones(len(keys), np.int64))


def summarize_nodes(cls, rows):
    codes = (20 * np.abs(rows.values)).astype(np.uint8)
    members = forest._Members(rows.values, codes, np.arange(len(rows)), get_codes(rows))
    return cls.from_members(members, np.tile([0, 3], (4, 1)))


def summarize_spread(cls, rows):
    """Untrimmed, because each partition trims its own values before the merge."""
    values = rows.values if len(rows) else np.zeros((1, 4))
    return cls(np.full(4, float(len(rows))), values.mean(axis=0), values.var(axis=0))


def collect_evidence(cls, rows):
    cells = np.array(["1.5", "€2,5", "1,234", "9007199254740993"])[get_codes(rows)]
    return cls.from_number_text(pa.chunked_array([pa.array(cells, pa.string())]))


CASES = {
    Basis: lambda cls, rows: cls.from_rows(
        rows, Standardiser.identity(4), 4
    ),  # Exact at full rank.
    Categories: count_categories,
    Evidence: collect_evidence,
    MinMax: lambda cls, rows: cls.from_rows(rows),
    TopKScores: lambda cls, rows: cls.from_scores(rows.values[:, 3], 5),
    ModeCounts: lambda cls, rows: cls.from_rows(rows),
    Moments: lambda cls, rows: (cls.from_rows(rows), cls.from_rows(rows, full=True)),
    Regions: lambda cls, rows: cls(rows.values - 1, rows.values + 1),
    Tails: lambda cls, rows: cls.from_columns(rows, np.array([0, 3]), np.array([2, 5])),
    CompactCounts: lambda cls, rows: cls.from_counts(
        50 * np.bincount(get_codes(rows), minlength=4)
    ),
    ArraySum: lambda cls, rows: compute_histogram(rows, BINS),
    TopKRows: lambda cls, rows: cls.from_scores(to_scored(rows), -0.5, 5, 0.0),
    site_queries._SiteQuery: lambda cls, rows: cls(MinMax.from_rows(rows), len, ()),
    cells.CellCounts: lambda cls, rows: cls.from_rows(rows, cells.Grid(np.full(2, -9.0), 1.0, 20)),
    compare._Agreement: lambda cls, rows: cls.from_scores(
        to_scored(rows), to_scored(rows, 0), (0, 0)
    ),
    forest._Nodes: summarize_nodes,
    grid._TimeSample: lambda cls, rows: cls.from_readings(to_readings(rows)),
    scoring.SeriesCounts: lambda cls, rows: cls(
        {"points": len(rows)}, Counter(get_codes(rows).tolist())
    ),
    knn._Nearest: lambda cls, rows: cls(np.sort(np.c_[rows.values.T, [[np.inf] * 3] * 4])[:, :3]),
    labels._LabelCounts: lambda cls, rows: cls.from_counts(Counter(map(str, get_codes(rows)))),
    window_summary.RowStatistics: lambda cls, rows: cls(
        Moments.from_rows(rows), compute_histogram(rows, BINS).value, MinMax.from_rows(rows)
    ),
    Verdicts: lambda cls, rows: cls.from_codes(to_scored(rows), get_codes(rows) % 2, 0.0),
    marginal.Counts: lambda cls, rows: cls.from_rows(rows, BINS),
    metrics._Anomalies: lambda cls, rows: cls(rows.values[:, 0]),
    model._Gaps: lambda cls, rows: cls(len(rows), int(get_codes(rows).sum()), rows.categorical),
    plot_shapes._Spread: summarize_spread,
    locations.Sums: lambda cls, rows: cls.from_terms(get_codes(rows), rows.values),
    segments._Look: lambda cls, rows: cls.from_rows(rows, 0),
    exposure._Counts: lambda cls, rows: exposure._count_subsets(rows, exposure._Subsets(0, True)),
    masked_sums._Pending: lambda cls, rows: cls(MinMax.from_rows(rows), "", None),
    segments._Values: count_categories,
    levels._ManyCategories: count_categories,
    plot_categories._CategoryNames: lambda cls, rows: cls(
        {code: f"name {code}" for code in get_codes(rows).tolist()}
    ),
    leverage._Blocks: lambda cls, rows: cls(COVARIANCE, (Moments.from_rows(rows, full=True),)),
    leverage._Candidates: lambda cls, rows: leverage._select_candidates(
        [(rows.values, None)], [COVARIANCE], has_other_sites=True
    )[0],
    sequences.UniqueSequences: lambda cls, rows: cls.from_sequences(to_sequences(rows))[0],
    stack.SegmentMoments: lambda cls, rows: tuple(
        cls.from_segments(segments.Grouped.from_rows(rows, SEGMENTER), SEGMENT_KEYS, full)
        for full in (False, True)
    ),
    counters.PowerSums: lambda cls, rows: cls.from_integers(get_codes(rows) * 5 + rows.ids),
    counters.ResidueCounts: lambda cls, rows: cls.from_integers(get_codes(rows)),
    profiles.DistinctCount: lambda cls, rows: cls.from_hashes(rows.ids * 1234567.0),
    profiles.TableProfile: lambda cls, rows: cls(
        len(rows),
        {str(code): bands.WordCounts(n, 0) for code, n in Counter(get_codes(rows)).items()},
    ),
    bands.WordCounts: lambda cls, rows: cls.from_cells(
        pa.chunked_array([np.array(["1", "2", "x", "3+"])[get_codes(rows)]], pa.string())
    ),
    key_counts.KeyCounts: lambda cls, rows: cls.from_readings(to_readings(rows), None),
    window.WindowCounts: lambda cls, rows: cls.from_sequences(to_sequences(rows), 2),
}
SEGMENT_KEYS = np.sort(segments.hash_column(np.arange(4.0)))
# These are merged within one site, and hold values that the codec does not support.
NEVER_ENCODED = {site_queries._SiteQuery, grid._TimeSample}


def to_comparable(value):
    """The content of a summary, without differences of representation."""
    match value:
        case Basis():
            return {"rank": value.rank, "scatter": value.factor.T @ value.factor}
        case ModeCounts():
            order = np.argsort(value.keys)
            return dict(enumerate([value.row_counts, value.keys[order], value.counts[order]]))
        case tuple():
            return to_comparable(dict(enumerate(value)))
        case dict():
            return {key: to_comparable(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {"type": type(value), **to_comparable(vars(value))}
    return value


def assert_close(actual, expected, path=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_close(actual[key], expected[key], f"{path}.{key}")
        return
    assert np.shape(actual) == np.shape(expected), path
    if np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10, err_msg=path)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=path)


def test_every_mergeable_class_has_a_case():
    names = [module.name for module in pkgutil.walk_packages(distad.__path__, "distad.")]
    modules = [importlib.import_module(name) for name in names if name != "distad.__main__"]
    mergeable = {
        cls
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == module.__name__ and hasattr(cls, "merge")
    }
    assert mergeable == set(CASES)


@pytest.mark.parametrize("cls", CASES, ids=lambda cls: f"{cls.__module__}.{cls.__name__}")
@settings(max_examples=20)
@given(sizes=st.lists(st.integers(0, MAX_ROWS // 3), min_size=3, max_size=5), seed=st.integers(0))
@example(sizes=[0, 0, 0], seed=0)
@example(sizes=[0, 0, 1, MAX_ROWS, 0, 0], seed=0)
def test_any_grouping_of_any_split_equals_the_whole(cls, sizes, seed):
    """Both folds equal the summary of all rows, so `merge` is also associative."""
    rows = create_rows(sum(sizes), seed)
    expected = to_comparable(CASES[cls](cls, rows))
    parts = [CASES[cls](cls, rows.take(ids)) for ids in np.split(rows.ids, np.cumsum(sizes[:-1]))]
    variants = (
        [parts] if cls in NEVER_ENCODED else [parts, decode(EncodedMessage(parts).to_bytes())]
    )
    for summaries in variants:
        left_fold = reduce(lambda left, right: merge([left, right]), summaries)
        right_fold = reduce(lambda right, left: merge([left, right]), reversed(summaries))
        assert_close(to_comparable(left_fold), expected)
        assert_close(to_comparable(right_fold), expected)
