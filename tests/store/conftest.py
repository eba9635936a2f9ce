from contextlib import ExitStack, closing

import pytest

from serviced_sched.store.sqlite import SqliteDatabase
from serviced_sched.store.zookeeper.store import ZooKeeperStore
from tests.simulation.memory_store import MemoryDatabase
from tests.store.helpers import LONG_SESSION, eventually
from tests.support.relay import Relay


@pytest.fixture
def connect_zookeeper(request, zookeeper_root):
    """Opens sessions under one root, on the shared server unless `hosts` names another."""
    with ExitStack() as stack:

        def connect(hosts=None, session_timeout=LONG_SESSION, root=zookeeper_root, wait=True):
            hosts = hosts or request.getfixturevalue("zookeeper").address
            store = stack.enter_context(closing(ZooKeeperStore(hosts, root, session_timeout)))
            if wait:
                eventually(store.read, [])
            return store

        yield connect


@pytest.fixture(params=["memory", "sqlite", "zookeeper"])
def connect(request, tmp_path):
    """Opens sessions on one empty store, of each kind in turn."""
    if request.param == "zookeeper":
        request.getfixturevalue("zookeeper")  # set up first, so that it outlasts the sessions
        yield request.getfixturevalue("connect_zookeeper")
    elif request.param == "memory":
        yield MemoryDatabase().connect
    else:
        with closing(SqliteDatabase(tmp_path / "store.db")) as database:
            yield database.connect


@pytest.fixture
def store(connect):
    return connect()


@pytest.fixture
def relay(zookeeper):
    with Relay(zookeeper.address) as relay:
        yield relay
