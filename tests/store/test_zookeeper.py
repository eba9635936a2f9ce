"""What is particular to ZooKeeper while it is healthy."""

import itertools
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
from serviced_sched.store.zookeeper.config import MAX_ROOT_LENGTH, EnsembleAddress
from serviced_sched.store.zookeeper.connection import Connection
from serviced_sched.store.zookeeper.store import ZooKeeperStore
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
        ("zk1:2181, zk-2.example.", "/r/", EnsembleAddress(("zk1:2181", "zk-2.example."), "/r")),
        ("[::1]:2181/outer/inner", "/r", EnsembleAddress(("[::1]:2181",), "/outer/inner/r")),
        ("127.0.0.1/", "/", EnsembleAddress(("127.0.0.1",), "")),
    ],
)
def test_addresses_are_understood(hosts, root, expected):
    assert EnsembleAddress.parse(hosts, root) == expected


@pytest.mark.parametrize(
    "hosts", ["", "a,", "a:", "a:x", "a:0", "a:65536", "a b", "a..b", "[:]", "tcp://a", "a/../b"]
)
def test_malformed_hosts_are_bad_input(hosts):
    with pytest.raises(BadInput, match="is not a ZooKeeper"):
        EnsembleAddress.parse(hosts, "/r")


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


def test_a_write_that_an_acl_forbids_is_not_a_conflict(connect_zookeeper, zookeeper_root, kazoo):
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
    assert relay.sent.count(zookeeper_root.encode()) == 2


def test_what_a_store_wrote_itself_is_not_read_back(connect_zookeeper, relay, zookeeper_root):
    store = connect_zookeeper(relay.address)
    create(store, "a/changed", "a/gone")
    follower = Follower(store, atomic=["a"])
    follower.poll()
    store.commit([Put("a/changed", b"1", 0), Delete("a/gone", 0), Put("a/new", b"2", None)])
    relay.sent.clear()
    changes = {"a/changed": Record(b"1", 1), "a/gone": None, "a/new": Record(b"2", 0)}
    assert follower.poll(fresh=True) == changes
    assert zookeeper_root.encode() not in relay.sent


def test_another_sessions_later_write_replaces_what_a_store_wrote_itself(connect_zookeeper):
    store, other = connect_zookeeper(), connect_zookeeper()
    follower = Follower(store, atomic=["a"])
    follower.poll()
    create(store, "a/x")
    other.commit([Put("a/x", b"theirs", 0)])
    assert follower.poll(fresh=True) == {"a/x": Record(b"theirs", 1)}


def test_znodes_that_are_not_records_are_not_reported(connect_zookeeper, zookeeper_root, kazoo):
    follower = Follower(connect_zookeeper(), folders=["a"])
    follower.poll()
    kazoo.create(f"{zookeeper_root}/a/x/below", makepath=True)
    kazoo.create(f"{zookeeper_root}/a/empty", value=None)
    assert follower.poll(fresh=True) == {"a/x": Record(b"", 0), "a/empty": Record(b"", 0)}


def test_commits_are_seen_whole_while_both_this_store_and_another_make_them(connect_zookeeper):
    store, other = connect_zookeeper(), connect_zookeeper()
    keys = [f"a/{n}" for n in range(300)]  # more than one request reads
    create(store, *keys)
    follower = Follower(store, atomic=["a"])
    follower.poll()

    def write():
        for version in range(40):
            (store, other)[version % 2].commit([Put(key, b"", version) for key in keys])

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            follower.poll()
            assert len({record.version for record in follower.records.values()}) == 1
        writing.result()
    follower.poll(fresh=True)
    assert follower.records == dict.fromkeys(keys, Record(b"", 40))


def test_a_poll_holds_back_atomic_folders_that_never_stop_changing(connect_zookeeper, monkeypatch):
    store, writer = connect_zookeeper(), connect_zookeeper()
    create(store, "a/x", "a/y", "other/x")
    follower, newcomer = (Follower(store, atomic=["a"], folders=["other"]) for _ in range(2))
    follower.poll()
    read, versions = Connection.read, itertools.count()

    def write():
        version = next(versions)
        writer.commit([Put("a/x", b"", version), Put("a/y", b"", version)])

    def write_in_every_round(connection, *arguments):
        records = read(connection, *arguments)
        write()
        connection.exchange([connection.sync])
        return records

    writer.commit([Put("other/x", b"1", 0)])
    write()
    Follower(store).poll(fresh=True)  # lets the events so far be handled
    follower.woken.clear()
    newcomer.woken.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "read", write_in_every_round)
        assert follower.poll() == {"other/x": Record(b"1", 1)}
        for complete_poll in (newcomer.poll, lambda: follower.poll(fresh=True)):
            with pytest.raises(StoreUnavailable, match="too fast"):
                complete_poll()
    for each in (follower, newcomer):
        assert each.woken.is_set()
        each.poll()
        assert each.records == store.read(["a/x", "a/y", "other/x"])
