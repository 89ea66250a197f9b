import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from distad.backends.clusters import start_local_cluster

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def client():
    """Two worker processes that declare no site."""
    with start_local_cluster(2) as client:
        yield client


@pytest.fixture(params=["threads", "workers"])
def placement(request):
    """The options that run a job in threads, and then those that run it on worker processes."""
    return {"client": request.getfixturevalue("client")} if request.param == "workers" else {}


@pytest.fixture(scope="session")
def public_data():
    directory = Path(os.environ.get("DISTAD_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public data is absent; set DISTAD_DATA")
    return directory


@pytest.fixture
def caplog(caplog):
    """A running cluster silences every handler that it finds, pytest's among them."""
    caplog.set_level("WARNING", "distad")
    return caplog
