from contextlib import ExitStack, closing

import pytest

from serviced_sched.store.zookeeper.store import ZooKeeperStore
from tests.simulation.memory_store import MemoryDatabase
from tests.store.helpers import LONG_SESSION, eventually
from tests.support.gateways import JoinedCluster


@pytest.fixture
def database():
    return MemoryDatabase()


@pytest.fixture
def start_cluster(tmp_path, database):
    with ExitStack() as stack:
        yield lambda connect=database.connect, **options: stack.enter_context(
            JoinedCluster(tmp_path, connect, **options)
        )


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()


@pytest.fixture
def connect_zookeeper(zookeeper, zookeeper_root):
    with ExitStack() as stack:

        def connect(address=zookeeper.address, timeout=LONG_SESSION):
            store = stack.enter_context(closing(ZooKeeperStore(address, zookeeper_root, timeout)))
            eventually(store.read, [])
            return store

        yield connect
