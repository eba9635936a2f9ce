"""Cut links, expired sessions, and servers that restart or lose their data."""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from serviced_sched.store.interface import Delete, Put, Record, StoreUnavailable
from serviced_sched.store.zookeeper.connection import Client
from tests.store.helpers import LONG_SESSION, SHORT_SESSION, Follower, create, eventually, hold
from tests.support.relay import Relay
from tests.support.waiting import until
from tests.support.zookeeper import ZooKeeperServer

ROOMY_SESSION = 8.0  # for a session that must survive a fault, even on a busy machine


@pytest.fixture
def server(tmp_path):
    """A server for this test alone, not yet started."""
    server = ZooKeeperServer(tmp_path)
    yield server
    server.stop()


def is_disconnected(store):
    try:
        store.commit([])  # sends nothing
    except StoreUnavailable:
        return True
    return False


def test_a_store_waits_for_its_server_and_keeps_its_session_over_a_restart(
    connect_zookeeper, server, caplog
):
    caplog.set_level(logging.INFO)
    store = connect_zookeeper(server.address, ROOMY_SESSION, wait=False)
    follower = Follower(store, folders=["a"])
    with pytest.raises(StoreUnavailable, match="not connected"):
        create(store, "a/refused")
    server.start()
    until(follower.woken.is_set)
    create(store, "a/live", ephemeral=True)
    follower.await_data({"a/live": b""})

    follower.woken.clear()
    server.stop()
    until(lambda: follower.woken.is_set() and is_disconnected(store))
    for _ in range(500):  # more than kazoo can queue
        with pytest.raises(StoreUnavailable):
            create(store, "a/refused")
    server.start()
    assert eventually(follower.poll) == {}
    store.commit([Put("a/live", b"1", 0)])
    follower.await_data({"a/live": b"1"})
    # A server that is slow to start also causes a warning.
    assert [message for message in caplog.messages if "still trying" not in message] == [
        f"connected to ZooKeeper at {server.address}",
        f"lost the connection to ZooKeeper at {server.address}",
        f"reconnected to ZooKeeper at {server.address}, with the same session",
    ]


def test_a_session_survives_an_outage_that_outlasts_its_client(
    connect_zookeeper, server, monkeypatch
):
    abandon, abandoned = Client.abandon, threading.Event()
    monkeypatch.setattr(Client, "abandon", lambda client: (abandon(client), abandoned.set()))
    # The client is replaced after the time that it asked for, but the session lasts longer.
    server.settings["minSessionTimeout"] = int(LONG_SESSION * 1000)
    server.start()
    store = connect_zookeeper(server.address, ROOMY_SESSION / 2)
    hold(store, "a/live")
    server.stop()
    until(abandoned.is_set)
    server.start()
    assert "a/live" in eventually(store.read, ["a/live"])
    observer = connect_zookeeper(server.address)
    store.close()  # removes the record only if it is this session's
    until(lambda: not observer.read(["a/live"]), LONG_SESSION / 4)


def test_a_store_recovers_when_the_server_has_lost_its_data(connect_zookeeper, server):
    server.start()
    store, writer = (
        connect_zookeeper(server.address, SHORT_SESSION),
        connect_zookeeper(server.address),
    )
    create(writer, "a/x", "a/gone", data=b"old")
    for version in range(100):  # far ahead of anything that the new server will have seen
        writer.commit([Put("a/gone", b"old", version)])
    writer.close()
    follower = Follower(store, folders=["a"])
    follower.await_data({"a/x": b"old", "a/gone": b"old"})
    server.stop()
    server.wipe()
    server.start()
    create(connect_zookeeper(server.address), "a/x", data=b"new")
    follower.await_data({"a/x": b"new"})


def test_calls_on_a_silent_link_all_fail_and_few_are_sent(connect_zookeeper, relay):
    observer, store = connect_zookeeper(), connect_zookeeper(relay.address, SHORT_SESSION)
    create(observer, "a/folder-exists")
    keys = [f"a/{n}" for n in range(400)]
    relay.cut()
    with ThreadPoolExecutor(len(keys)) as pool:
        calls = [pool.submit(create, store, key) for key in keys]
    assert {type(call.exception()) for call in calls} == {StoreUnavailable}
    relay.heal()
    assert len(eventually(store.read, keys)) <= 128


def test_a_busy_session_moves_from_a_silent_server_to_another(connect_zookeeper, zookeeper):
    with Relay(zookeeper.address) as first, Relay(zookeeper.address) as second:
        store = connect_zookeeper(f"{first.address},{second.address}", ROOMY_SESSION)
        hold(store, "a/live")
        used = first if b"a/live" in first.sent else second
        used.cut()
        with pytest.raises(StoreUnavailable, match="did not answer"):
            store.read(["a/live"])
        assert "a/live" in eventually(store.read, ["a/live"])


def test_a_session_outlasts_handshakes_that_get_no_answer(
    connect_zookeeper, zookeeper, monkeypatch
):
    create_connection, sockets = socket.create_connection, []
    with socket.create_server(("127.0.0.1", 0)) as silent:

        def divert_two_reconnections(address, timeout):
            target = silent.getsockname() if len(sockets) in (1, 2) else address
            sockets.append(create_connection(target, timeout))
            return sockets[-1]

        monkeypatch.setattr(socket, "create_connection", divert_two_reconnections)
        store = connect_zookeeper(zookeeper.address, ROOMY_SESSION)
        hold(store, "a/live")
        sockets[0].shutdown(socket.SHUT_RDWR)
        until(lambda: len(sockets) > 3)
        assert "a/live" in eventually(store.read, ["a/live"])


def test_after_expiry_a_new_session_starts_and_feeds_report_what_differs(connect_zookeeper, relay):
    other, store = connect_zookeeper(), connect_zookeeper(relay.address, SHORT_SESSION)
    create(other, "a/same", "a/changed", "a/recreated", "a/gone", "b/same")
    follower = Follower(store, atomic=["a"], keys=["b/same", "b/new"])

    def holds_and_sees():  # a stall between the two would end so short a session
        hold(store, "a/live")
        eventually(follower.poll, fresh=True)
        return "a/live" in follower.records

    until(holds_and_sees)
    relay.cut()
    other.commit([Put("a/changed", b"1", 0), Delete("a/recreated", 0), Delete("a/gone", 0)])
    create(other, "a/recreated", "b/new")
    with pytest.raises(StoreUnavailable):
        follower.poll(fresh=True)
    until(lambda: not other.read(["a/live"]))
    relay.heal()
    assert eventually(follower.poll) == {
        "a/changed": Record(b"1", 1),
        "a/recreated": Record(b"", 0),
        "a/gone": None,
        "a/live": None,
        "b/new": Record(b"", 0),
    }
    until(lambda: hold(store, "a/live") or other.read(["a/live"]))


def test_a_poll_that_fails_midway_loses_nothing(connect_zookeeper, relay):
    store = connect_zookeeper(relay.address, SHORT_SESSION)
    writer = connect_zookeeper()
    create(writer, "a/x")
    follower = Follower(store, folders=["a"])
    follower.await_data({"a/x": b""})
    follower.woken.clear()
    writer.commit([Put("a/x", b"1", 0)])
    eventually(Follower(store).poll, fresh=True)  # lets the event be handled
    relay.cut()
    with pytest.raises(StoreUnavailable):
        follower.poll()
    relay.heal()
    follower.await_data({"a/x": b"1"})


@pytest.mark.parametrize("wait", [True, False], ids=["connected", "connecting"])
def test_closing_on_a_silent_link_returns_and_leaves_no_thread(connect_zookeeper, relay, wait):
    before = set(threading.enumerate())
    if not wait:
        relay.cut()
    store = connect_zookeeper(relay.address, SHORT_SESSION, wait=wait)
    relay.cut()
    store.close()
    until(lambda: all("relay" in thread.name for thread in set(threading.enumerate()) - before))
