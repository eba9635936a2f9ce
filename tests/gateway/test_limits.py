"""What one host, or a crowd of connections, can make a scheduler hold."""

import socket
import ssl
import threading

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from serviced_sched.agent.gateway import connection
from serviced_sched.api import connections
from serviced_sched.api.routes import gateway
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.security.tls import named_context
from serviced_sched.store.remote import protocol
from tests.store.helpers import Follower
from tests.support.waiting import until

pytestmark = pytest.mark.full

FILES = 40  # so 10 connections may be idle, and 20 may be hosts'


@pytest.fixture
def small(start_cluster, monkeypatch):
    for module in (connections, gateway):
        monkeypatch.setattr(module, "open_file_limit", lambda: FILES)
    return start_cluster()


def open_socket(cluster, name, *, greet=True):
    folder = cluster.folders.get(name) or cluster.enrol(name)
    return open_with(cluster, folder.scheduler_context(), greet=greet)


def open_with(cluster, context, *, greet):
    url = f"wss://{cluster.schedulers['s1'].address}{protocol.ROUTE}"
    # This threaded client can block for ever on the session tickets that follow a 1.3 handshake.
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    link = cluster.enter_context(connect(url, ssl=context, proxy=None))
    cluster.callback(link.close_socket)  # as a host does
    if greet:
        link.send(protocol.encode(protocol.Hello("client", 0, 100.0)))
        assert receive(link) == protocol.Answer(0, protocol.Done())
    return link


def receive(link):
    return protocol.decode_from_gateway(link.recv(30))


def anonymous(cluster):
    return named_context(SCHEDULER_NAME, cluster.issuer.authority.bundle)


def is_ready(cluster):
    url = f"https://{cluster.schedulers['s1'].address}/readyz"
    with httpx.Client(verify=anonymous(cluster), trust_env=False) as http:
        return http.get(url, extensions={"sni_hostname": SCHEDULER_NAME}).is_success


def test_a_caller_without_a_certificate_is_refused(cluster):
    with pytest.raises(InvalidStatus, match="403"):
        open_with(cluster, anonymous(cluster), greet=False)


@pytest.mark.parametrize(
    "message", [b"", b"\xc1", "text", b"\x91" * 100_000, b"x" * 2_000_001], ids=len
)
def test_a_bad_message_ends_only_its_own_connection(cluster, message):
    other, link = cluster.open_store("a"), open_socket(cluster, "a")
    with pytest.raises(ConnectionClosed):  # noqa: PT012
        link.send(message)
        while True:
            receive(link)
    assert other.read(["identities/a"])


def test_hosts_add_no_feed_and_no_thread(cluster, database):
    def counts():
        own = [t for t in threading.enumerate() if not t.name.startswith(("gateway_", "Thread-"))]
        return len(database.feeds), len(own)

    until(lambda: cluster.schedulers["s1"].agent.is_leading)
    feeds, threads = counts()
    for number in range(40):
        link = open_socket(cluster, f"h{number}")
        link.send(protocol.encode(protocol.Call(1, protocol.Read((f"status/h{number}",), True))))
        assert receive(link) == protocol.Answer(1, protocol.Done())
    assert counts()[0] <= feeds
    assert counts()[1] < threads + 10


def test_a_host_keeps_only_its_latest_connections(cluster):
    oldest, *others = (open_socket(cluster, "a") for _ in range(5))
    assert isinstance(receive(oldest), protocol.Closing)
    for link in others:
        link.send(protocol.encode(protocol.Ping()))
        assert receive(link) == protocol.Ping()


def test_connections_that_say_nothing_count_too(cluster):
    for _ in range(16):
        open_socket(cluster, "a", greet=False)
    with pytest.raises(InvalidStatus, match="503"):
        open_socket(cluster, "a")
    open_socket(cluster, "b")


def test_a_host_with_too_many_watches_starts_afresh(cluster, monkeypatch):
    monkeypatch.setattr(connection, "_MAX_WATCHES", 2)
    link, keys = open_socket(cluster, "a"), ("status/a", "hosts/a", "agents/a")
    link.send(protocol.encode(protocol.Call(1, protocol.Read(keys, True))))
    assert isinstance(receive(link), protocol.Answer)
    assert isinstance(receive(link), protocol.Closing)


def test_keys_that_it_makes_up_are_not_watched(cluster):
    keys = [f"endpoints/made.up{number}" for number in range(2000)]
    assert not Follower(cluster.open_store("a"), keys=keys).poll()
    assert not cluster.schedulers["s1"].agent.gateway._watches._by_key


def test_one_hosts_slow_requests_leave_threads_for_the_others(cluster, monkeypatch):
    begun, release, handle = [], threading.Event(), connection.HostConnection.handle

    def slowly(self, request):
        if self.holder.name == "a":
            begun.append(request)
            release.wait(60)
        return handle(self, request)

    monkeypatch.setattr(connection.HostConnection, "handle", slowly)
    cluster.callback(release.set)
    for _ in range(4):
        link = open_socket(cluster, "a")
        for number in range(100):
            link.send(protocol.encode(protocol.Call(number, protocol.Read(()))))
    until(lambda: len(begun) >= 16)
    assert cluster.open_store("b").read(["identities/b"])
    assert len(begun) == 16
    release.set()


def test_idle_connections_lock_out_neither_hosts_nor_operators(small):
    before = open_socket(small, "a")
    host, _, port = small.schedulers["s1"].address.partition(":")
    idle = [small.enter_context(socket.create_connection((host, port), 30)) for _ in range(FILES)]
    assert [each.recv(1) for each in idle[:-10]] == [b""] * (FILES - 10)
    before.send(protocol.encode(protocol.Ping()))
    assert receive(before) == protocol.Ping()
    open_socket(small, "b")
    assert is_ready(small)


def test_hosts_do_not_lock_out_operators(small):
    links = [open_socket(small, f"h{number}") for number in range(FILES // 2)]
    store = small.open_store("late", wait=False)
    until(lambda: "higher `ulimit -n`" in str(store._channel._problem))
    assert is_ready(small)
    links[0].close_socket()
    until(lambda: not store._channel._problem)
