import pytest

from tests.federation.consortium import Consortium


@pytest.fixture
def consortium(tmp_path):
    return Consortium(tmp_path, ["s0", "s1", "s2"])
