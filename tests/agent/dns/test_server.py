"""DNS over real sockets on loopback."""

import socket
import threading

import dns.flags
import dns.message
import dns.query
import dns.rcode
import dns.rrset
import pytest

from serviced_sched.agent.dns.resolver import FRESH_FOR, RecordCache
from serviced_sched.agent.dns.server import NameServer
from serviced_sched.agent.dns.transport import bind
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.network import Group
from serviced_sched.runtime.interface import DnsClient
from serviced_sched.store import layout
from serviced_sched.store.interface import Delete, Put
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.dns_records import FixedRecords
from tests.support.programs import free_port
from tests.support.simulation import CuttableStore

LOOPBACK = "127.0.0.1"
IN_SHOP = DnsClient(Group("Shop", ("Shop.default",)))
KNOWN = {
    "shop.db": [
        Backend(0, "a", "10.0.0.1", 5432, 5432),
        Backend(0, "a", "10.0.0.1", 32001, 9187),
        Backend(1, "b", "fd00::2", 5432, 5432),
    ],
    "shop.local": [Backend(0, "a", LOOPBACK, 80, 80)],
    "shop.many": [Backend(n, f"h{n}", f"10.0.1.{n}", 80, 80) for n in range(200)],
    "shop.unreadable": None,
}


@pytest.fixture(scope="module")
def upstream():
    """An upstream DNS server that resolves every name to one address."""

    def serve():
        while (received := sock.recvfrom(4096))[0]:
            query = dns.message.from_wire(received[0])
            response = dns.message.make_response(query)
            response.answer = [
                dns.rrset.from_text(query.question[0].name, 9, "IN", "A", "192.0.2.1")
            ]
            sock.sendto(response.to_wire(), received[1])

    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind((LOOPBACK, 0))
        (thread := threading.Thread(target=serve)).start()
        yield sock.getsockname()
        sock.sendto(b"", sock.getsockname())
        thread.join()


@pytest.fixture(scope="module")
def ports(upstream):
    server, ports = NameServer(FixedRecords(KNOWN), [upstream]), {}
    for app in ("Shop", None):
        ports[app] = free_port()
        server.listen(bind(LOOPBACK, ports[app]), app, "", app and (lambda _: IN_SHOP))
    with pytest.MonkeyPatch.context() as patch:  # a stall must not look like a dead upstream
        patch.setattr("serviced_sched.agent.dns.transport._UPSTREAM_TIMEOUT", 30)
        yield ports
    for app in ports:
        server.withdraw(app)


def ask(port, name, kind="A", how=dns.query.udp):
    return how(dns.message.make_query(name, kind), LOOPBACK, 30, port)


def records_in(response):
    found = sorted(str(each) for rrset in response.answer for each in rrset)
    return found or dns.rcode.to_text(response.rcode())


@pytest.mark.parametrize("how", [dns.query.udp, dns.query.tcp])
@pytest.mark.parametrize(
    ("name", "kind", "to_container", "to_outsider"),
    [
        ("db", "A", ["10.0.0.1"], "REFUSED"),
        ("DB", "AAAA", ["fd00::2"], "REFUSED"),
        ("db", "MX", "NOERROR", "REFUSED"),
        ("db.Shop.serviced.internal", "A", ["10.0.0.1"], ["10.0.0.1"]),
        ("1.db.shop.serviced.internal", "A", "NOERROR", "NOERROR"),
        ("2.db.shop.serviced.internal", "A", "NXDOMAIN", "NXDOMAIN"),
        ("no.shop.serviced.internal", "A", "NXDOMAIN", "NXDOMAIN"),
        ("a\\047b.shop.serviced.internal", "A", "NXDOMAIN", "NXDOMAIN"),
        ("shop.serviced.internal", "A", "NOERROR", "NOERROR"),
        ("unreadable.shop.serviced.internal", "A", "SERVFAIL", "SERVFAIL"),
        ("local.shop.serviced.internal", "A", "NXDOMAIN", [LOOPBACK]),
        ("printer", "A", ["192.0.2.1"], "REFUSED"),
        ("db.example", "A", ["192.0.2.1"], "REFUSED"),
    ],
)
def test_containers_and_outside_clients_get_their_own_answers(
    ports, how, name, kind, to_container, to_outsider
):
    assert [records_in(ask(port, name, kind, how)) for port in ports.values()] == [
        to_container,
        to_outsider,
    ]


def test_srv_gives_published_ports_and_each_instances_address(ports):
    response = ask(ports[None], "_9187._tcp.db.shop.serviced.internal", "SRV")
    assert records_in(response) == ["0 1 32001 0.db.shop.serviced.internal."]
    assert [str(each) for each in response.additional] == [
        "0.db.shop.serviced.internal. 2 IN A 10.0.0.1"
    ]
    assert len(records_in(ask(ports["Shop"], "db", "SRV"))) == 3


def test_a_large_service_is_sampled_and_what_does_not_fit_is_left_to_tcp(ports):
    port = ports["Shop"]
    first, second = ask(port, "many"), ask(port, "many")
    assert (len(records_in(first)), bool(first.flags & dns.flags.TC)) == (16, False)
    assert records_in(first) != records_in(second)
    assert ask(port, "many", "SRV").flags & dns.flags.TC
    assert len(records_in(ask(port, "many", "SRV", dns.query.tcp))) == 16


def test_malformed_queries_are_dropped(ports):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for data in (b"", b"\0" * 12, b"\xff" * 600):
            sender.sendto(data, (LOOPBACK, ports["Shop"]))
    with socket.create_connection((LOOPBACK, ports["Shop"])) as stream:
        stream.sendall(b"\0\3abc")
        assert stream.recv(1) == b""
    assert records_in(ask(ports["Shop"], "db")) == ["10.0.0.1"]


def test_the_store_is_read_once_a_second_and_the_cache_survives_its_outage(tmp_path):
    database, key, now, trusted = SqliteDatabase(tmp_path / "s"), "backends/shop.db", [0], [True]
    store = database.connect()
    connection = CuttableStore(database.connect())
    cache = RecordCache(connection, lambda: trusted[0], lambda: now[0])

    def addresses(later=FRESH_FOR, name="shop.db"):
        now[0] += later
        cache.backends(name)
        cache._entries[f"backends/{name}"].reading.result()
        found = cache.backends(name)
        return found and [each.address for each in found]

    assert addresses() == []
    store.commit([Put(key, layout.encode((Backend(0, "a", "localhost", 1, 1),)), None)])
    assert (addresses(later=0), addresses()) == ([], [LOOPBACK])
    store.commit([Delete(key, 0)])
    connection.is_cut = True
    assert (addresses(), addresses(name="shop.other")) == ([LOOPBACK], None)
    connection.is_cut, trusted[0] = False, False
    assert addresses() == [LOOPBACK]
    trusted[0] = True
    assert addresses() == []
    database.close()


def test_a_bridges_server_disconnects_clients_from_outside_its_subnet():
    server, sockets = NameServer(FixedRecords(KNOWN), []), bind(LOOPBACK, free_port())
    server.listen(sockets, "shop", "192.0.2.0/24", lambda _: IN_SHOP)
    with pytest.raises((EOFError, ConnectionError)):
        ask(sockets.streams.getsockname()[1], "db", how=dns.query.tcp)
    server.withdraw("shop")


def test_no_name_is_forwarded_for_a_container_that_is_only_on_internal_networks(upstream):
    server, sockets = NameServer(FixedRecords(KNOWN), [upstream]), bind(LOOPBACK, free_port())
    server.listen(sockets, "back", "", lambda _: DnsClient(Group("shop", ("shop.back",), True)))
    port = sockets.streams.getsockname()[1]
    assert [records_in(ask(port, name)) for name in ("printer", "db.example")] == ["NXDOMAIN"] * 2
    server.withdraw("back")
