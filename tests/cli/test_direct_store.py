"""Commands that go to ZooKeeper with no agent."""

from contextlib import closing

import pytest

from serviced_sched.cli import direct_store
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.zookeeper.config import StoreDenied
from serviced_sched.store.zookeeper.store import ZooKeeperStore
from tests.security.credentials import SCHEDULER
from tests.store.helpers import create, eventually


def test_a_denial_is_printed_once(machine, zookeeper, zookeeper_root):
    with closing(ZooKeeperStore(zookeeper.address, zookeeper_root, 30, SCHEDULER)) as store:
        eventually(store.read, [])
        create(store, "hosts/a")
    where = ("--zookeeper", zookeeper.address, "--root", zookeeper_root)
    # It runs as a separate process, because pytest's log handler would hide a second line.
    [line] = machine.run_apart("backup", "b", *where, status=3).err.splitlines()
    assert line.startswith("error: ZooKeeper asks for a password")


def test_a_wrong_password_is_not_tried_again():
    denial = SCHEDULER.locked_out("/a")
    errors = [StoreUnavailable("not connected"), denial, denial]

    def attempt():
        raise errors.pop(0)

    with pytest.raises(type(denial)):
        direct_store.retry_until_available(attempt)
    assert errors == [denial]


def test_a_failed_handshake_is_tried_again():
    errors = [StoreDenied("hung up during the TLS handshake", "check the port")]

    def attempt():
        if errors:
            raise errors.pop()
        return "connected"

    assert direct_store.retry_until_available(attempt) == "connected"
