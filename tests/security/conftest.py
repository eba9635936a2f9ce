from contextlib import ExitStack, closing

import pytest
from kazoo.client import KazooClient

from serviced_sched.store.zookeeper.store import ZooKeeperStore
from tests.store.helpers import LONG_SESSION, eventually
from tests.support.certificates import CertificateAuthority
from tests.support.local import Machine
from tests.support.zookeeper import ZooKeeperServer


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    return CertificateAuthority(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="session")
def untrusted_ca(tmp_path_factory):
    """A CA that nobody here trusts."""
    return CertificateAuthority(tmp_path_factory.mktemp("stranger"), "stranger")


@pytest.fixture(scope="session")
def secure_zookeeper(tmp_path_factory, ca):
    """A server with no TLS at `address`, and TLS at `secure_address`.

    Its certificate has ten days left.
    """
    server = ZooKeeperServer(tmp_path_factory.mktemp("secure-zookeeper"))
    server.offer_tls(ca.issue("zookeeper", "localhost", days=10), ca.file)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def own_zookeeper(tmp_path):
    """A server for this test alone, which is not started yet."""
    server = ZooKeeperServer(tmp_path / "zookeeper")
    yield server
    server.stop()


@pytest.fixture
def connect(secure_zookeeper, zookeeper_root):
    with ExitStack() as stack:

        def connect(security, hosts=None, root=zookeeper_root, session=LONG_SESSION, wait=True):
            usual = (
                secure_zookeeper.secure_address if security.ca_file else secure_zookeeper.address
            )
            store = ZooKeeperStore(hosts or usual, root, session, security)
            stack.enter_context(closing(store))
            if wait:
                eventually(store.read, [])
            return store

        yield connect


@pytest.fixture
def znodes(secure_zookeeper):
    """Returns a function that connects a plain ZooKeeper client, like zkCli, with credentials."""
    with ExitStack() as stack:

        def connect(*credentials):
            auth = [("digest", each) for each in credentials]
            client = KazooClient(secure_zookeeper.address, timeout=60, auth_data=auth)
            stack.enter_context(closing(client)).start(60)
            stack.callback(client.stop)
            return client

        yield connect


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine
