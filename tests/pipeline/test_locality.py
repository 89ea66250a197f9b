"""Rows stay home: checked against what Dask itself moves, on workers pinned to sites."""

import pickle

import numpy as np
import pandas as pd
import pytest

import distad
from distad.serialization import codec
from distad.sites import run
from tests.deployments import list_workers, start_site_cluster
from tests.helpers import (
    POINT_DETECTORS,
    adapt_rows_to_detector,
    as_frame,
    assert_same_answer,
    detect,
    make_correlated,
    parametrize_detectors,
    split,
    with_outliers,
    write_sites,
)

keep_rows_home = parametrize_detectors(50_000, lambda traits: traits.strategy == "model-exchange")
ROWS = with_outliers(40_000, 8)
# Pickled handles and frames, for each reply or transfer.
ENVELOPE = 1500


@pytest.fixture(scope="module")
def pinned():
    with start_site_cluster("s0", "s1", "s1") as client:
        yield client


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), split(ROWS, [15_000]))


def collect_transfers(client):
    """What each site's workers have sent outside the site since the last call."""

    def drain(dask_worker):
        log = list(dask_worker.transfer_outgoing_log)
        dask_worker.transfer_outgoing_log.clear()
        return next(iter(dask_worker.state.total_resources)), log

    logs = client.run(drain)
    return [
        entry["compressed"]
        for site, log in logs.values()
        for entry in log
        if logs.get(entry["who"], [None])[0] != site
    ]


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("mahalanobis", "model-exchange"), ("mahalanobis", "centralised"), ("lof", "distributed-knn")],
)
def test_the_ledger_agrees_with_the_transfer_log(pinned, paths, name, strategy):
    collect_transfers(pinned)
    result = distad.detect(paths, name, strategy=strategy, top=20, client=pinned)
    moved, ledger = collect_transfers(pinned), result.traffic
    counted = ledger["bytes"][ledger["sender"] != "coordinator"].sum()
    assert 0.95 * counted <= sum(moved) <= counted + ENVELOPE * len(moved)
    if strategy == "model-exchange":
        assert sum(moved) < 0.01 * ROWS.nbytes
        assert "rows" not in set(ledger["kind"])
    else:
        assert ledger["bytes"][ledger["kind"] == "rows"].sum() > 0.9 * ROWS.nbytes


def find_leaked_cells(message, rows):
    words = [np.frombuffer(message, "u8", (len(message) - 7) // 8, i) for i in range(8)]
    return np.isin(np.ascontiguousarray(rows).view("u8"), np.concatenate(words))


@keep_rows_home
def test_no_message_holds_an_ordinary_row(name, monkeypatch):
    messages, measure = [], codec.EncodedMessage.size.fget
    spy = property(lambda packed: messages.append(packed.to_bytes()) or measure(packed))
    monkeypatch.setattr(codec.EncodedMessage, "size", spy)
    rows = adapt_rows_to_detector(name, with_outliers(3000, 4))
    distad.detect(split(rows, [1000]), name)
    sent = b"".join(messages)
    seen = find_leaked_cells(sent, rows)
    assert len(sent) > 1000
    if not POINT_DETECTORS[name].traits.reveals_values:
        assert not seen.any()
    is_ordinary = np.all(
        (rows > np.quantile(rows, 0.01, 0)) & (rows < np.quantile(rows, 0.99, 0)), 1
    )
    assert not seen[is_ordinary].all(axis=1).any()


@keep_rows_home
def test_ten_times_the_rows_costs_at_most_twice_the_bytes(name):
    def cost(n):
        sites = {f"s{i}": adapt_rows_to_detector(name, make_correlated(n, 4, i)) for i in range(3)}
        return distad.detect(sites, name, top=50).traffic["bytes"].sum()

    assert cost(50_000) <= 2 * cost(5_000)


def test_truncated_bases_send_little_and_flag_the_same_rows():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 10)) @ rng.normal(size=(10, 1000))
    rows += rng.normal(size=rows.shape) * np.where(np.arange(3000) % 60, 0.3, 0.6)[:, None]
    sites = split(rows, [1000, 2000])
    exact, rough = (distad.detect(sites, "pca", top=50, local=False, rank=r) for r in (None, 10))
    assert rough.traffic["bytes"].sum() < 0.05 * 3 * 8 * 1000**2 * 2
    assert len(set(list_flagged_rows(exact)) & set(list_flagged_rows(rough))) >= 48
    assert (exact.summary["exact"], rough.summary["exact"]) == (True, False)


def list_flagged_rows(result):
    return zip(result.anomalies["site"], result.anomalies["row"], strict=True)


def test_values_reach_the_output_only_through_keep():
    frame = as_frame(with_outliers(200, 2)).assign(note="private", score=1)
    sites = {"a": frame[:100], "b": frame[100:]}
    own = ["site", "source", "row", "score", "verdict", "reason", "explanation"]
    assert list(distad.detect(sites, top=3).anomalies) == own
    kept = distad.detect(sites, top=3, keep="NOTE", local=False)
    assert kept.anomalies["note"].tolist() == ["private"] * 3
    assert kept.summary["traffic"]["rows"] == 3
    alone = distad.detect(frame, top=3).anomalies
    assert list(alone) == [*own, "c0", "c1", "note", "input_score"]
    np.testing.assert_array_equal(alone["c1"], frame["c1"][alone["row"]])


def test_placement_fails_closed(pinned, client, paths):
    with pytest.raises(distad.InputError, match=r"no worker declares .* for elsewhere"):
        distad.detect({**paths, "elsewhere": paths["s0"]}, client=pinned, site_timeout=0.5)
    with pytest.raises(distad.InputError, match="shared_pool=True"):
        distad.detect(paths, client=client)
    tiny = split(ROWS[:50], [47])
    with pytest.raises(distad.InputError, match=r"fewer than 5 rows at s1.*allow_rows=True"):
        distad.detect(tiny, client=pinned)
    assert distad.detect(tiny, client=pinned, allow_rows=True).summary["rows"] == 50


def test_compare_moves_no_rows_between_pinned_sites_unless_asked(pinned, paths):
    table = distad.compare(paths, "zscore", client=pinned)
    assert table["strategy"].tolist() == ["model-exchange", "local"]
    assert table["rows_sent"].sum() == 0


def test_an_error_at_a_site_quotes_no_cell(pinned, tmp_path):
    for site in ("s0", "s1"):
        (tmp_path / f"{site}.csv").write_text("a,b\n" + "1,2\n" * 9 + "3,SECRET\n")
    with pytest.raises(distad.InputError, match="line 11: column 'b'") as caught:
        distad.detect([tmp_path / "s0.csv", tmp_path / "s1.csv"], client=pinned)
    assert b"SECRET" not in pickle.dumps((caught.value, repr(caught.value.__context__)))


def test_pinned_sites_write_their_own_scores(pinned, paths, tmp_path):
    result = distad.detect(paths, "zscore", client=pinned, out=tmp_path / "out", scores=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out" / "scores"), result.scores())


# This retires workers, so it comes last.
def test_retiring_a_worker_moves_no_rows(pinned, paths):
    options = {
        "top": 20,
        "client": pinned,
        "partition_bytes": 400_000,
        "local": False,
    }
    moments, neighbours = (detect(paths, name, **options) for name in ("zscore", "knn"))
    pinned.retire_workers(list_workers(pinned, "s1")[:1], close_workers=True)
    assert_same_answer(moments, detect(as_frame(ROWS), "zscore", top=20))

    runner = moments._dataset.rows.session.runner
    collect_transfers(pinned)
    pinned.replicate([future for step, future in runner._kept.items() if step.host == "s0"])
    assert 0 < sum(collect_transfers(pinned)) < 0.25 * ROWS[:15_000].nbytes

    points = run(neighbours.detector._reference.points.group_by_site()["s0"].collect())
    cells = np.vstack([ROWS[:15_000], *(part.values for part in points)])
    pinned.retire_workers(list_workers(pinned, "s0"), close_workers=True)
    (held,) = pinned.run(lambda dask_worker: pickle.dumps(dict(dask_worker.data))).values()
    assert len(held) > 8 * 25_000 and not find_leaked_cells(held, cells).any()
    neighbours._dataset.rows.session.runner.monitor.timeout = 1
    with pytest.raises(distad.SiteError, match="lost s0: no worker"):
        neighbours.scores()


@pytest.mark.parametrize("name", ["auto", "iforest", "mahalanobis"])
def test_many_partitions_give_the_same_answer_in_few_tasks_each(name, client):
    rows = with_outliers(20_000, 48 if name == "mahalanobis" else 4)
    before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    result = distad.detect(rows, name, top=9, client=client, partition_bytes=rows.nbytes // 40)
    tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) - before
    assert_same_answer(result, distad.detect(rows, name, top=9))
    assert tasks < 12 * 40
