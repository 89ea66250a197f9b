"""On a cluster with pinned sites, the coordinator learns sums only as totals."""

import numpy as np
import pytest

import distad
from distad.backends.tasks import list_parts
from distad.sites import driver, masked_sums
from tests.helpers import assert_same_answer, make_correlated, split, start_pinned_cluster

# The last column is common at site s0, and has a value in only one row of site s1.
ROWS = np.column_stack([make_correlated(300, 3), np.isin(np.arange(300), [*range(50), 150])])
SITES = split(ROWS, [100, 200])


@pytest.fixture(scope="module")
def client():
    with start_pinned_cluster(list(SITES)) as client:
        yield client


@pytest.fixture
def received(monkeypatch):
    """Every value in the messages that the coordinator decodes."""
    values, decode = [], driver.decode

    def record_parts(value):
        values.append(value)
        for part in list_parts(value):
            record_parts(part)
        return value

    monkeypatch.setattr(driver, "decode", lambda *arguments: record_parts(decode(*arguments)))
    return values


def reveals_row(values):
    """Whether a matrix has the sparse row's deviations from its site's mean, up to scale."""
    deviations = (ROWS[150] - SITES["s1"].mean(axis=0))[:3]
    for matrix in values:
        if isinstance(matrix, np.ndarray) and matrix.shape in ((4, 4), (5, 5)):
            line = matrix[-1, -4:-1].astype(float)
            if len(matrix) == 5:  # The report's products, which follow a column of ones.
                line -= matrix[0, -1] * matrix[0, 1:-1] / matrix[0, 0]
                line *= ROWS[:, :3].std(axis=0)
            if line @ deviations > 0.999 * np.linalg.norm(line) * np.linalg.norm(deviations):
                return True
    return False


def test_a_sparse_column_shows_its_row_only_if_rows_are_allowed(client, received):
    result = distad.detect(SITES, "mahalanobis", client=client, report=True)
    assert not reveals_row(received)
    assert_same_answer(result, distad.detect(ROWS, "mahalanobis"))
    distad.detect(SITES, "mahalanobis", client=client, allow_rows=True)
    assert reveals_row(received)


def test_no_sum_of_one_site_reaches_the_coordinator(client, received):
    distad.fit(SITES, client=client)
    sums = [v.value for v in received if type(v).__name__ == "ArraySum"]
    counts = [v.counts for v in received if type(v).__name__ == "CompactCounts"]
    assert len(sums) > 30
    assert not any(array.any() for array in sums + counts)


def test_a_site_that_loses_its_key_between_rounds_changes_nothing(client, monkeypatch):
    expected = distad.detect(SITES, "zscore", client=client)
    play_round, keys = masked_sums._Reduction.play_round, []

    def lose_key_and_play(reduction, masked_size):
        session = reduction._session
        keys.append(session.public_keys["s1"].tobytes())
        del session.runner._kept[session.site_secrets["s1"]]
        return play_round(reduction, masked_size)

    monkeypatch.setattr(masked_sums._Reduction, "play_round", lose_key_and_play)
    result = distad.detect(SITES, "zscore", client=client)
    assert len(set(keys)) == len(keys) > 1
    assert result.traffic.equals(expected.traffic)
    assert result.scores().equals(expected.scores())
