"""What is particular to ZooKeeper while it is healthy."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kazoo.client import KazooClient
from kazoo.security import READ_ACL_UNSAFE

from serviced_sched.model.errors import BadInput
from serviced_sched.store.interface import (
    MAX_COMMIT_BYTES,
    Delete,
    Put,
    Record,
    StoreUnavailable,
    TooLarge,
    size_of,
)
from serviced_sched.store.zookeeper import ZooKeeperStore
from serviced_sched.store.zookeeper_address import MAX_ROOT_LENGTH, Address
from serviced_sched.store.zookeeper_client import Connection
from tests.store.helpers import Follower, create
from tests.support.waiting import until


@pytest.fixture
def kazoo(zookeeper):
    client = KazooClient(zookeeper.address, timeout=60)
    client.start(timeout=60)
    yield client
    client.stop()
    client.close()


@pytest.mark.parametrize(
    ("hosts", "root", "expected"),
    [
        ("zk1:2181, zk-2.example.", "/r/", Address(("zk1:2181", "zk-2.example."), "/r")),
        ("[::1]:2181/outer/inner", "/r", Address(("[::1]:2181",), "/outer/inner/r")),
        ("127.0.0.1/", "/", Address(("127.0.0.1",), "")),
    ],
)
def test_addresses_are_understood(hosts, root, expected):
    assert Address.parse(hosts, root) == expected


@pytest.mark.parametrize(
    "hosts", ["", "a,", "a:", "a:x", "a:0", "a:65536", "a b", "a..b", "[:]", "tcp://a", "a/../b"]
)
def test_malformed_hosts_are_bad_input(hosts):
    with pytest.raises(BadInput, match="is not a ZooKeeper"):
        Address.parse(hosts, "/r")


@pytest.mark.parametrize("root", ["", "r", "/a//b", "/a/..", "/a b", "/zookeeper", "/r" * 65])
def test_a_malformed_root_is_bad_input(zookeeper, root):
    with pytest.raises(BadInput):
        ZooKeeperStore(zookeeper.address, root, 10)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_an_impossible_session_timeout_is_bad_input(zookeeper, seconds):
    with pytest.raises(BadInput, match="session timeout"):
        ZooKeeperStore(zookeeper.address, "/r", seconds)


def test_a_name_that_does_not_resolve_yet_is_retried(connect_zookeeper, zookeeper, monkeypatch):
    resolve, asked, registered = socket.getaddrinfo, threading.Event(), threading.Event()

    def resolve_once_registered(host, *arguments):
        asked.set()
        if not registered.is_set():
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return resolve("127.0.0.1", *arguments)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_once_registered)
    store = connect_zookeeper(zookeeper.address.replace("127.0.0.1", "zk.test"), wait=False)
    follower = Follower(store, folders=["a"])
    until(asked.is_set)
    with pytest.raises(StoreUnavailable, match="not connected"):
        follower.poll()
    assert not follower.woken.is_set()
    registered.set()
    until(follower.woken.is_set)
    assert follower.poll() == {}


def test_a_chroot_and_a_nested_root_are_created_on_demand(
    connect_zookeeper, zookeeper, zookeeper_root, kazoo
):
    store = connect_zookeeper(f"{zookeeper.address}{zookeeper_root}/chroot", root="/x/y")
    follower = Follower(store, folders=["a"], keys=["b/k"])
    follower.await_data({})
    assert kazoo.exists(zookeeper_root) is None
    create(store, "a/k", "b/k", data=b"1")
    follower.await_data({"a/k": b"1", "b/k": b"1"})
    assert kazoo.get(f"{zookeeper_root}/chroot/x/y/a/k")[0] == b"1"


def test_a_root_that_was_deleted_comes_back(connect_zookeeper, zookeeper_root, kazoo):
    store = connect_zookeeper()
    follower = Follower(store, folders=["a"])
    create(store, "a/x")
    follower.await_data({"a/x": b""})
    kazoo.delete(zookeeper_root, recursive=True)
    follower.await_data({})
    create(store, "a/y")
    follower.await_data({"a/y": b""})


def test_a_write_that_an_acl_forbids_is_no_conflict(connect_zookeeper, zookeeper_root, kazoo):
    kazoo.create(zookeeper_root, acl=READ_ACL_UNSAFE)
    with pytest.raises(StoreUnavailable, match="does not let agents create"):
        create(connect_zookeeper(), "a/x")


def test_the_most_operations_fit_under_the_longest_root(connect_zookeeper, zookeeper_root):
    store = connect_zookeeper(root=zookeeper_root.ljust(MAX_ROOT_LENGTH, "x"))
    keys = [f"a/{n:04}" for n in range(MAX_COMMIT_BYTES // size_of(Put("a/0000", b"", None)))]
    create(store, *keys)
    assert sorted(Follower(store, atomic=["a"]).poll()) == keys


def test_an_oversize_commit_is_not_sent(connect_zookeeper, relay):
    store = connect_zookeeper(relay.address)
    with pytest.raises(TooLarge):
        create(store, "a/big", data=bytes(2 * MAX_COMMIT_BYTES))
    assert store.read([]) == {}
    assert b"a/big" not in relay.sent


def test_a_poll_asks_only_for_what_changed(connect_zookeeper, relay, zookeeper_root):
    writer = connect_zookeeper()
    create(writer, "a/same", "a/changed", "a/gone")
    follower = Follower(connect_zookeeper(relay.address), atomic=["a"], keys=["b/absent"])
    follower.poll()
    relay.cut()
    assert follower.poll() == {}  # any request would fail
    relay.heal()
    relay.sent.clear()
    writer.commit([Put("a/changed", b"1", 0), Delete("a/gone", 0)])
    assert follower.poll(fresh=True) == {"a/changed": Record(b"1", 1), "a/gone": None}
    assert relay.sent.count(zookeeper_root.encode()) == 2  # one listing and one record


@pytest.mark.parametrize("fresh", [False, True], ids=["atomic", "fresh"])
def test_a_poll_waits_for_watch_callbacks_that_lag(connect_zookeeper, fresh):
    store = connect_zookeeper()
    create(store, "a/x", "a/y")
    armed, stalled, released = threading.Event(), threading.Event(), threading.Event()

    def stall():
        if armed.is_set():
            stalled.set()
            released.wait()

    feed = store.feed(stall, folders=["a"], atomic=[] if fresh else ["a"])
    feed.poll()
    armed.set()
    store.commit([Put("a/x", b"1", 0), Put("a/y", b"1", 0)])
    until(stalled.is_set)  # a/x is marked dirty, and a/y's event is stuck behind it
    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(feed.poll, fresh=fresh)
        try:
            with pytest.raises(TimeoutError):
                polling.result(timeout=0.3)
        finally:
            released.set()
        assert polling.result() == dict.fromkeys(["a/x", "a/y"], Record(b"1", 1))


def test_folders_that_never_rest_are_held_back_rather_than_torn(connect_zookeeper, monkeypatch):
    store = connect_zookeeper()
    create(store, "a/x", "a/y", "other/x")
    follower, newcomer = (Follower(store, atomic=["a"], folders=["other"]) for _ in range(2))
    follower.poll()
    await_watches = Connection.await_watches

    def write():
        version = store.read(["a/x"])["a/x"].version
        store.commit([Put("a/x", b"", version), Put("a/y", b"", version)])

    def write_in_every_round(connection):
        write()
        await_watches(connection)

    store.commit([Put("other/x", b"1", 0)])
    write()
    Follower(store).poll(fresh=True)  # lets the events so far be handled
    follower.woken.clear()
    newcomer.woken.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "await_watches", write_in_every_round)
        assert follower.poll() == {"other/x": Record(b"1", 1)}
        for complete_poll in (newcomer.poll, lambda: follower.poll(fresh=True)):
            with pytest.raises(StoreUnavailable, match="too fast"):
                complete_poll()
    for each in (follower, newcomer):
        assert each.woken.is_set()
        each.poll()
        assert each.records == store.read(["a/x", "a/y", "other/x"])
