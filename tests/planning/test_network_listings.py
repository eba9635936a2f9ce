"""With a network, the listings give the cluster addresses of the healthy instances on it."""

import pytest
from msgspec.structs import replace

from serviced_sched.api import discovery
from serviced_sched.api.listings.selection import EVERYTHING, Selection
from serviced_sched.api.views import Views
from serviced_sched.model.report import CopyReport, HostReport
from serviced_sched.planning import intents
from serviced_sched.planning.preview import preview
from tests.support.builders import cluster, definitions, networked_host

EDGE = {"edge": {"external": True}}
LABELS = {
    "traefik.http.routers.r.rule": "Host(`shop.example`)",
    "traefik.http.services.s.loadbalancer.server.port": "8080",
}
SERVING = CopyReport(phase="running", ready=True, ready_at=0, on_network=True)


@pytest.fixture
def snapshot():
    empty = cluster("")
    empty.hosts |= {name: networked_host(name) for name in "ab"}
    web = {"name": "web", "instances": 2, "strategy": "require-separate", "labels": LABELS}
    services = definitions(
        web | {"app": "shop", "networks": EDGE},
        {"app": "shop", "name": "db", "ports": ["1053:53/udp"]},
        {"app": "blog", "name": "cache", "networks": EDGE},
    )
    placed = preview(intents.edited(empty, intents.apply(empty, services, False, 0)), 0).outcome
    for host, document in placed.assignments.items():
        placed.reports[host] = HostReport({copy.serial: SERVING for copy in document.copies})
    return placed


def addresses(snapshot, key):
    own = sorted((c for c in snapshot.copies() if c.service == key), key=lambda c: c.index)
    return [
        address
        for copy in own
        for subnet in snapshot.assignments[copy.host].subnets
        for serial, address in subnet.addresses()
        if serial == copy.serial
    ]


def found(snapshot, network="edge", port=None, wanted=EVERYTHING):
    return list(discovery.reachable_on(Views(snapshot), wanted, network, port))


def rows(*arguments, **options):
    listed = discovery.endpoint_rows(found(*arguments, **options))
    return [(row["address"], row["port"], row["protocol"]) for row in listed]


def test_each_instance_on_the_network_is_listed_with_the_ports_that_are_known(snapshot):
    [cache], [db] = addresses(snapshot, "blog.cache"), addresses(snapshot, "shop.db")
    first, second = addresses(snapshot, "shop.web")
    assert rows(snapshot) == [(cache, None, None), (first, 8080, "tcp"), (second, 8080, "tcp")]
    assert rows(snapshot, wanted=Selection(within=("blog",))) == [(cache, None, None)]
    assert rows(snapshot, "shop.default") == [(db, 53, "udp")]
    assert rows(snapshot, "default") == rows(snapshot, "gone") == []


def test_prometheus_is_given_the_port_that_it_asks_for(snapshot):
    def targets(port):
        return [
            each["targets"] for each in discovery.prometheus_targets(found(snapshot, port=port))
        ]

    cache, web = addresses(snapshot, "blog.cache"), addresses(snapshot, "shop.web")
    assert targets(9090) == [[f"{address}:9090"] for address in cache + web]
    assert targets(None) == [[f"{address}:8080"] for address in web]


@pytest.mark.parametrize("change", [{"ready": False}, {"on_network": False}, "network fault"])
def test_traefik_is_given_the_unpublished_port_of_each_instance_that_can_serve(snapshot, change):
    def servers():
        configuration = discovery.traefik_configuration(snapshot, found(snapshot))
        return configuration["http"]["services"]["shop.web.r"]["loadBalancer"]["servers"]

    both = [{"url": f"http://{address}:8080"} for address in addresses(snapshot, "shop.web")]
    assert servers() == both
    copy = next(c for c in snapshot.copies() if (c.service, c.index) == ("shop.web", 1))
    if isinstance(change, dict):
        snapshot.reports[copy.host].copies[copy.serial] = replace(SERVING, **change)
    else:
        snapshot.hosts[copy.host] = networked_host(copy.host, faults={"network": "no tunnel"})
    assert servers() == both[:1]
    published = discovery.reachable(Views(snapshot), EVERYTHING)
    assert discovery.traefik_configuration(snapshot, published) == {}
