"""What `client=` accepts, and clusters that scale up from zero workers."""

import asyncio
import gc

import dask
import dask.dataframe as dd
import pytest
from distributed import Client, LocalCluster, default_client

import distad
from distad.backends import processes
from distad.backends.launchers import NO_DASHBOARD
from tests.deployments import assert_same_listing, wait_until
from tests.helpers import as_frame, with_outliers

FRAME = as_frame(with_outliers(500, 3))
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": NO_DASHBOARD["dashboard_address"]}


def assert_detects(data=FRAME, **options):
    result = distad.detect(data, "zscore", top=3, **options)
    assert_same_listing(result.anomalies, distad.detect(FRAME, "zscore", top=3))


def test_an_adaptive_cluster_scales_up_from_zero():
    processes.prepare_workers()
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": processes.START_METHOD}),
        LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        assert_detects(client=client)
        gc.collect()  # The result's futures keep the last worker from retiring.
        wait_until(lambda: not cluster.scheduler.workers, 20)
        assert_detects(client=client)


def test_a_cluster_that_never_scales_up_times_out_and_a_closed_one_is_rejected():
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        with pytest.raises(distad.InputError, match=r"no worker for data in 0\.3 s"):
            distad.detect(FRAME, client=cluster, site_timeout=0.3)
        wait_until(lambda: not cluster.scheduler.tasks, 5)
    with pytest.raises(distad.InputError, match="LocalCluster passed as client= is closed"):
        distad.detect(FRAME, client=cluster)


def test_a_cluster_object_or_an_address_works_as_client(client):
    assert_detects(client=client.cluster)
    client_count = len(client.cluster.scheduler.clients)
    assert_detects(client=client.cluster)
    assert len(client.cluster.scheduler.clients) == client_count
    assert_detects(client=client.scheduler.address)
    with pytest.raises(ValueError, match="No clients found"):
        default_client()


def test_a_closed_client_or_another_type_is_rejected(client):
    closed_client = Client(client.scheduler.address, set_as_default=False)
    closed_client.close()
    with pytest.raises(distad.InputError, match="the Dask client is closed"):
        distad.detect(FRAME, client=closed_client)
    for value in (4, False, ""):
        with pytest.raises(distad.InputError, match="client= takes a Dask Client"):
            distad.detect(FRAME, client=value)


def test_an_asynchronous_client_works_from_a_thread_and_is_rejected_on_its_loop(client):
    lazy_frame = dd.from_pandas(FRAME, npartitions=2)

    async def run_jobs():
        async with Client(client.scheduler.address, asynchronous=True) as default:
            for data, options in ((FRAME, {"client": default}), (lazy_frame, {})):
                with pytest.raises(distad.InputError, match=r"asynchronous.*asyncio\.to_thread"):
                    distad.detect(data, site_timeout=1, **options)
                await asyncio.to_thread(assert_detects, data, **options)
        options = {"n_workers": 1, "processes": False, "asynchronous": True, **LOOPBACK}
        async with LocalCluster(protocol="tcp", **options) as cluster:
            with pytest.raises(distad.InputError, match="LocalCluster is asynchronous"):
                distad.detect(FRAME, client=cluster)
            await asyncio.to_thread(assert_detects, client=cluster)

    asyncio.run(run_jobs())
