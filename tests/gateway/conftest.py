from contextlib import ExitStack

import pytest

from tests.simulation.memory_store import MemoryDatabase
from tests.support.gateways import JoinedCluster


@pytest.fixture
def database():
    return MemoryDatabase()


@pytest.fixture
def start_cluster(tmp_path, database):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            JoinedCluster(tmp_path, options.pop("connect", database.connect), **options)
        )


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()
