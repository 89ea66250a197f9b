"""Neither the messages of a default run nor its model file give back a row."""

from collections import defaultdict

import numpy as np
import pytest
from scipy.spatial import KDTree

import distad
from distad.sites import driver
from distad.summaries.counts import ArraySum
from distad.summaries.moments import Moments
from tests.helpers import make_correlated

WIDTH = 8
# In deviations, in every column. The fit's rounding alone is within this.
TOLERANCE = 0.1


@pytest.fixture
def replies(monkeypatch):
    """Every summary that a site sends."""
    recorded, encode = [], driver.EncodedMessage

    def record_reply(value):
        recorded.append(value)
        return encode(value)

    monkeypatch.setattr(driver, "EncodedMessage", record_reply)
    return recorded


def list_sums(reply, ranges):
    """Each (weight, column sums) in a reply, and whether those are of transformed rows."""
    match reply:
        case Moments(count=count, origin=origin, offset=offset):
            yield False, np.append(count, count * (origin + offset))
        case (ArraySum(value=weights), ArraySum(value=sums), ArraySum()):
            yield True, np.append(weights[0], sums)
        case ArraySum(value=cells) if cells.shape[1:] == (1 + 2 * WIDTH,):
            yield from ((True, cell[: 1 + WIDTH] * np.append(1, ranges)) for cell in cells)
        case tuple() | list():
            for part in reply:
                yield from list_sums(part, ranges)


def find_recovered_rows(replies, rows, preprocessor):
    """The rows that equal the mean of one set of sums, or of the difference between two."""
    spaces = defaultdict(lambda: [np.zeros(1 + WIDTH)])
    for is_transformed, sums in list_sums(replies, preprocessor.ranges):
        spaces[is_transformed].append(sums)
    recovered = set()
    for is_transformed, sums in spaces.items():
        first, second = np.triu_indices(len(sums), 1)
        differences = np.array(sums)[first] - np.array(sums)[second]
        differences = differences[np.abs(differences[:, 0]) > 1e-9]
        means = differences[:, 1:] / differences[:, :1]
        targets = preprocessor.encode_numbers(rows) if is_transformed else rows
        units = targets.std(axis=0)
        distances, indices = KDTree(targets / units).query(means / units, 1, p=np.inf)
        recovered.update(indices[distances < TOLERANCE].tolist())
    return recovered, sum(map(len, spaces.values()))


def create_sites(row_count, seed):
    rows = make_correlated(3 * row_count, WIDTH, seed)
    return rows, dict(zip("abc", np.split(rows, 3), strict=True))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("row_count", [30, 100, 1000])
def test_no_difference_of_messages_is_an_unflagged_row(replies, row_count, seed):
    rows, sites = create_sites(row_count, seed)
    result = distad.detect(sites)
    recovered, sum_count = find_recovered_rows(replies, rows, result.detector.get_preprocessor())
    assert sum_count > 50
    assert recovered <= set(np.flatnonzero(result.scores()["flagged"]))


def test_the_audit_finds_the_rows_that_hard_subsets_reveal(replies):
    rows, sites = create_sites(100, 0)
    rows[7] += 50
    preprocessor = distad.Auto().fit(rows).get_preprocessor()
    distad.detect(sites, "mcd")
    assert find_recovered_rows(replies, rows, preprocessor)[0]


@pytest.mark.parametrize("deviation", [0.1, 0.3, 30.0])
def test_the_file_does_not_reveal_the_row_that_breaks_a_relation(tmp_path, deviation):
    rows = make_correlated(500, WIDTH)
    rows[:, -1] = rows[:, 0]
    rows[7, -1] += deviation * rows[:, 0].std()
    distad.Auto().fit(rows).save(tmp_path / "m.distad")
    model = distad.load(tmp_path / "m.distad").model_
    covariance = np.linalg.inv(model.shape.axes.T @ model.shape.axes)
    estimate = (covariance[-1] - covariance[0])[1:-1]
    row = (model.preprocessor.encode_numbers(rows)[7] - model.shape.standardise.origin)[1:-1]
    cosine = estimate @ row / max(np.linalg.norm(estimate) * np.linalg.norm(row), 1e-12)
    assert abs(cosine) < 0.95
