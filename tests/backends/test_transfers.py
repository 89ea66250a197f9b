"""Retirement, rebalancing and replication never copy a pinned site's values to another site."""

import pickle
import threading
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Future

import distad
from tests.deployments import list_workers, start_site_cluster, wait_until
from tests.helpers import as_frame, with_outliers, write_sites

ROWS = with_outliers(3000, 3)
FRAMES = {"eu": as_frame(ROWS[:1500]), "us": as_frame(ROWS[1500:])}


@pytest.fixture(scope="module")
def pinned():
    """Site eu has two workers, and us has one, which records every value that it stores.

    The workers of eu have served data before distad first connects.
    """

    def record_values(dask_worker):
        dask_worker.received = []
        handle_stimulus = dask_worker.handle_stimulus

        def record(*events):
            for event in events:
                if data := getattr(event, "data", None):
                    dask_worker.received.append(pickle.dumps(data))
            handle_stimulus(*events)

        dask_worker.handle_stimulus = record

    with start_site_cluster("eu", "eu", "us") as client:
        client.run(record_values, workers=list_workers(client, "us"))
        for address in list_workers(client, "eu"):  # Dask caches a handler at its first request.
            client.submit(str, address, workers=[address]).result()
        yield client


def count_leaked_cells(client):
    """The cells of eu that the worker of us has received since the last call."""

    def drain_values(dask_worker):
        received, dask_worker.received = dask_worker.received, []
        return b"".join(received) + bytes(16)

    (payload,) = client.run(drain_values, workers=list_workers(client, "us")).values()
    words = [np.frombuffer(payload, "u8", (len(payload) - 7) // 8, offset) for offset in range(8)]
    return np.isin(np.ascontiguousarray(ROWS[:1500]).view("u8"), np.concatenate(words)).sum()


def get_keys(client, addresses):
    return [key for keys in client.has_what(addresses).values() for key in keys]


def replicate_values(client):
    async def replicate(dask_scheduler):
        await dask_scheduler.replicate([k for k, t in dask_scheduler.tasks.items() if t.who_has])

    client.run_on_scheduler(replicate)


def rebalance_values(client):
    """Apply the plan that moves everything from eu to us; Dask's own plan depends on memory use."""

    async def move(dask_scheduler, senders, recipient):
        workers = dask_scheduler.workers
        plan = [(workers[s], workers[recipient], t) for s in senders for t in workers[s].has_what]
        await dask_scheduler._rebalance_move_data(plan, "test")

    client.run_on_scheduler(
        move, senders=list_workers(client, "eu"), recipient=list_workers(client, "us")[0]
    )


def retire_worker(client, address=None):
    """Retire the fuller worker of eu, with us as the preferred recipient, and then revive it."""
    address = address or max(list_workers(client, "eu"), key=lambda a: len(get_keys(client, [a])))

    async def retire(dask_scheduler, address, peers):
        workers = dask_scheduler.workers
        for peer in peers:  # Dask copies to the worker that reports the least memory.
            workers[peer]._memory_unmanaged_old += 1 << 40
        assert await dask_scheduler.retire_workers([address], remove=False)
        keys = [task.key for task in workers[address].has_what]
        await dask_scheduler.delete_worker_data(address, keys, "test")
        message = {"op": "worker-status-change", "status": "running", "stimulus_id": "test"}
        dask_scheduler.worker_send(address, message)

    client.run_on_scheduler(retire, address=address, peers=list_workers(client, "eu"))


def spill_and_replicate_values(client):
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()
        return len(dask_worker.data.slow)

    assert sum(client.run(spill, workers=list_workers(client, "eu")).values())
    replicate_values(client)


def create_data(kind, directory):
    if kind == "files":
        return write_sites(directory, {"eu": ROWS[:1500], "us": ROWS[1500:]})
    if kind == "dask":
        return {site: dd.from_pandas(frame, npartitions=2) for site, frame in FRAMES.items()}
    if kind == "series":
        times = pd.date_range("2024-01-01", periods=1500, freq="min")
        return {site: frame.assign(time=times) for site, frame in FRAMES.items()}
    return FRAMES


@pytest.mark.parametrize(
    ("kind", "options", "move_values"),
    [
        ("memory", {"detector": "zscore", "keep": "all"}, retire_worker),
        ("memory", {"detector": "zscore"}, rebalance_values),
        ("memory", {"detector": "zscore"}, spill_and_replicate_values),
        ("dask", {"detector": "zscore"}, retire_worker),
        ("series", {"time": "time"}, replicate_values),
    ],
)
def test_moving_values_leaks_nothing_and_changes_nothing(
    pinned, kind, options, move_values, tmp_path
):
    data = create_data(kind, tmp_path)
    options = {"top": 5, "client": pinned, "partition_bytes": 20_000, **options}
    fractions = []
    expected = distad.detect(data, progress=fractions.append, **options)
    expected_tables = expected.anomalies, dask.compute(expected.scores(), scheduler=pinned)[0]
    del expected
    remaining_rounds = iter(range(fractions.count(0) - 1, -1, -1))

    def move_in_last_round(fraction):
        if fraction == 0 and next(remaining_rounds) == 0:
            move_values(pinned)

    count_leaked_cells(pinned)
    result = distad.detect(data, progress=move_in_last_round, **options)
    move_values(pinned)
    scores = result.scores()
    if kind == "dask":
        move_values(pinned)
    tables = result.anomalies, dask.compute(scores, scheduler=pinned)[0]
    assert count_leaked_cells(pinned) == 0
    for table, expected_table in zip(tables, expected_tables, strict=True):
        pd.testing.assert_frame_equal(table, expected_table, check_exact=True)


def test_a_reply_with_kept_cells_reaches_the_client_only(pinned, tmp_path, monkeypatch):
    """Each round's task results are replicated after they finish and before they are gathered."""
    paths = create_data("files", tmp_path)
    options = {"top": 20, "keep": "all", "client": pinned, "local": False}
    expected = distad.detect(paths, "zscore", **options).anomalies
    gather, is_first_attempt = pinned.gather, [True]

    def mark_round(fraction):
        is_first_attempt[0] |= fraction == 0

    async def replicate_and_gather(futures: list[Future]):
        if is_first_attempt[0]:
            is_first_attempt[0] = False
            await gather(futures)
            await pinned.replicate(futures)
        return await gather(futures)

    monkeypatch.setattr(pinned, "gather", replicate_and_gather)
    count_leaked_cells(pinned)
    result = distad.detect(paths, "zscore", progress=mark_round, **options)
    assert "eu" in set(result.anomalies["site"])
    assert count_leaked_cells(pinned) == 0
    pd.testing.assert_frame_equal(result.anomalies, expected, check_exact=True)


def test_intermediate_results_of_a_dask_frame_stay_at_their_site(pinned, tmp_path):
    def wait_for_file(path):
        while not Path(path).exists():
            time.sleep(0.02)

    source = dask.delayed(pd.DataFrame.copy)(FRAMES["eu"], dask_key_name="source")
    barrier = dask.delayed(wait_for_file)(str(tmp_path / "continue"))
    partitions = [dask.delayed(lambda frame, _: frame)(source, barrier)]
    data = {"eu": dd.from_delayed(partitions, meta=FRAMES["eu"][:0]), "us": FRAMES["us"]}

    def find_source_holders(dask_scheduler):
        task = dask_scheduler.tasks.get("source")
        return [worker.address for worker in task.who_has or ()] if task else []

    def retire_holder():
        try:
            holders = wait_until(lambda: pinned.run_on_scheduler(find_source_holders), 20)
            retire_worker(pinned, holders[0])
            retired.append(holders[0])
        finally:
            (tmp_path / "continue").touch()

    retired = []
    count_leaked_cells(pinned)
    thread = threading.Thread(target=retire_holder)
    thread.start()
    result = distad.detect(data, "zscore", top=5, client=pinned)
    thread.join()
    assert retired
    assert count_leaked_cells(pinned) == 0
    expected = distad.detect(FRAMES, "zscore", top=5)
    np.testing.assert_allclose(result.anomalies["score"], expected.anomalies["score"])
