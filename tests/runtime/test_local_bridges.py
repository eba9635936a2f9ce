"""Networks without the cluster network, on a daemon that has a network namespace of its own."""

import re
from contextlib import ExitStack, suppress
from ipaddress import ip_address

import pytest
from docker import APIClient
from docker.errors import APIError

from serviced_sched.agent.dns.server import NameServer
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.network import NetworkUse
from serviced_sched.model.network_records import NetworkRecord
from serviced_sched.model.task import Port
from serviced_sched.runtime.docker.local_bridges import SPARE_RANGE, LocalBridges, spare_subnets
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure
from tests.runtime.benches import page_at
from tests.support.containers import INDEX_PAGE
from tests.support.dns_records import FixedRecords
from tests.support.waiting import until

FRONT, BACK = NetworkUse("front"), NetworkUse("back", internal=True)
PROXY, WEB, DB = (CopyRef(f"shop.{name}", 0, n) for n, name in enumerate(("proxy", "web", "db"), 1))


def serve(bench, ref, *networks, **fields):
    bench.start(bench.task(command=(), networks=networks, **fields), ref)


def addresses(bench, ref, name):
    _, output = bench.runtime.execute(ref, ["nslookup", "-type=a", f"{name}."], 30)
    return re.findall(r"Name:.*\nAddress: (\S+)", output)


def reaches(bench, ref, host):
    command = ["timeout", "2", "wget", "-qO-", f"http://{host}:8080"]
    return bench.runtime.execute(ref, command, 30) == (0, INDEX_PAGE)


def own_addresses(bench, ref):
    joined = bench.api.inspect_container(bench.seen(ref).id)["NetworkSettings"]["Networks"]
    return [each["IPAddress"] for each in joined.values()]


def networks(bench):
    found = bench.api.networks(filters={"label": f"serviced-sched.cluster={bench.cluster}"})
    return sorted(network["Name"].partition(f".{bench.host}.")[0] for network in found)


def test_networks_and_internal_are_enforced(on_own_host):
    bench = on_own_host
    serve(bench, PROXY, FRONT)
    serve(bench, WEB, BACK, FRONT, ports=(Port(8080),))
    serve(bench, DB, NetworkUse("back", ("sql",), internal=True), aliases=("pg.internal",))
    until(lambda: reaches(bench, PROXY, "web") and reaches(bench, WEB, "db"))
    [db] = own_addresses(bench, DB)
    for name in ("tasks.db", "0.db", "shop_db", "tasks.shop_db", "pg.internal", "sql"):
        assert addresses(bench, WEB, name) == [db]
    assert not reaches(bench, PROXY, db)
    assert [bench.seen(ref).link.is_local for ref in (WEB, DB)] == [True, True]
    assert "default" in bench.shell("ip route", WEB)
    assert not reaches(bench, DB, own_addresses(bench, PROXY)[0])
    assert [port.target for port in bench.seen(WEB).endpoints] == [8080]

    for ref in (PROXY, WEB, DB):
        bench.runtime.remove(ref)
    assert networks(bench) == []


@pytest.mark.full
def test_an_internal_container_is_checked_by_its_host_but_reaches_no_other(on_own_host, own_host):
    serve(on_own_host, DB, BACK)
    serve(on_own_host, WEB, FRONT)
    with own_host.node.entered():
        assert page_at(*on_own_host.runtime.address(DB, 8080)) == INDEX_PAGE
    ping = ["ping", "-c1", "-W2", own_host.run("ip", "route", "show", "default").split()[2]]
    assert [on_own_host.runtime.execute(ref, ping, 30)[0] for ref in (WEB, DB)] == [0, 1]


def test_a_port_that_docker_would_not_publish_is_refused(on_own_host):
    with pytest.raises(RuntimeFailure, match="add a network that is not internal"):
        serve(on_own_host, DB, BACK, ports=(Port(8080),))
    assert (on_own_host.runtime.observe(), networks(on_own_host)) == ([], [])


@pytest.mark.full
def test_apps_meet_on_a_shared_network_and_find_their_own_services_first(on_own_host):
    bench, blogs_db = on_own_host, CopyRef("blog.db", 0, 4)
    serve(bench, blogs_db, NetworkUse("edge", internal=True, shared=True))
    serve(bench, WEB, BACK, NetworkUse("edge", shared=True))
    serve(bench, DB, BACK)
    until(lambda: reaches(bench, WEB, "blog_db") and reaches(bench, blogs_db, "web"))
    assert addresses(bench, WEB, "db") == own_addresses(bench, DB)
    assert not reaches(bench, blogs_db, own_addresses(bench, DB)[0])


@pytest.mark.full
def test_an_app_joins_the_default_network_of_another(on_own_host):
    visitor = CopyRef("blog.web", 0, 4)
    serve(on_own_host, PROXY)
    serve(on_own_host, visitor, NetworkUse("default", owner="shop"))
    until(lambda: reaches(on_own_host, PROXY, "blog_web"))
    assert networks(on_own_host) == ["serviced-sched.shop"]


@pytest.mark.full
def test_every_pruned_network_is_joined_again(on_own_host):
    serve(on_own_host, WEB, BACK, FRONT)
    first = on_own_host.seen(WEB).id
    on_own_host.api.stop(first, timeout=0)
    on_own_host.api.prune_networks()
    for ref, uses in ((WEB, (BACK, FRONT)), (DB, (BACK,)), (PROXY, (FRONT,))):
        serve(on_own_host, ref, *uses)
    until(lambda: reaches(on_own_host, DB, "web") and reaches(on_own_host, PROXY, "web"))
    assert on_own_host.seen(WEB).id == first


@pytest.mark.full
def test_the_agents_dns_identifies_its_clients_on_a_host_with_ndots(
    on_own_host, own_host, with_ndots
):
    bench, elsewhere = on_own_host, "192.0.2.7"
    records = FixedRecords(
        {"shop.queue": [Backend(0, "b", elsewhere, 80, 80, service="shop.queue")]},
        {"shop.back": NetworkRecord(services={"shop.queue": ()})},
    )
    names = NameServer(records, [])
    bench.runtime = DockerRuntime(
        bench.cluster, bench.host, "127.0.0.1", LocalBridges(bench.cluster, bench.host, names)
    )
    with own_host.node.entered():
        for ref, uses in ((PROXY, (FRONT,)), (WEB, (BACK, FRONT)), (DB, (BACK,))):
            serve(bench, ref, *uses)
    found = [addresses(bench, ref, "queue") for ref in (PROXY, WEB, DB)]
    assert found == [[], [elsewhere], [elsewhere]]
    until(lambda: reaches(bench, WEB, "db"))
    for ref in (PROXY, WEB, DB):
        bench.runtime.remove(ref)


@pytest.mark.full
def test_apps_get_small_subnets_when_dockers_pools_are_used_up(on_own_host, monkeypatch):
    bench, other = on_own_host, CopyRef("blog.db", 0, 4)
    with ExitStack() as fillers:
        with suppress(APIError):
            for n in range(40):
                fillers.callback(bench.api.remove_network, bench.api.create_network(f"f{n}")["Id"])
        for ref in (WEB, DB, other):
            serve(bench, ref)
        until(lambda: reaches(bench, WEB, "db"))
        assert ip_address(bench.seen(other).link.address) in SPARE_RANGE
        assert not reaches(bench, WEB, bench.seen(other).link.address)

        pools = {"DefaultAddressPools": [{"Base": "172.17.0.0/12", "Size": 16}]}
        monkeypatch.setattr(APIClient, "info", lambda _: pools)
        with pytest.raises(RuntimeFailure, match="add to default-address-pools"):
            serve(bench, CopyRef("third.web", 0, 5))
        assert len(bench.runtime.observe()) == 3


def test_a_spare_subnet_avoids_those_in_use_and_is_the_same_for_the_same_network():
    first = next(spare_subnets("shop", []))
    assert next(spare_subnets("shop", ["172.17.0.0/16", "fd00::/64"])) == first
    assert first not in spare_subnets("shop", [f"{first[8]}/29"])
    assert list(spare_subnets("shop", ["10.0.0.0/8"])) == []
