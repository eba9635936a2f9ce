"""Tests that endpoints on a network are the cluster addresses of its healthy instances."""

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.report import AssignmentReport, HostReport
from serviced_sched.operations import endpoints
from serviced_sched.operations.edits import edits_for_apply, snapshot_after
from serviced_sched.operations.listings.query import EVERYTHING, Selection
from serviced_sched.operations.listings.views import Views
from tests.support.builders import cluster, definitions, networked_host

EDGE = {"edge": {"external": True}}
LABELS = {
    "traefik.http.routers.r.rule": "Host(`shop.example`)",
    "traefik.http.services.s.loadbalancer.server.port": "8080",
}
SERVING = AssignmentReport(phase="running", ready=True, ready_at=0, on_network=True)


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
    placed = preview(snapshot_after(empty, edits_for_apply(empty, services, False, 0)), 0).outcome
    for host, document in placed.host_assignments.items():
        placed.reports[host] = HostReport(
            {assignment.serial: SERVING for assignment in document.assignments}
        )
    return placed


def addresses(snapshot, key):
    assignments = sorted(
        (each for each in snapshot.assignments() if each.service == key),
        key=lambda each: each.index,
    )
    return [
        address
        for assignment in assignments
        for subnet in snapshot.host_assignments[assignment.host].subnets
        for serial, address in subnet.addresses()
        if serial == assignment.serial
    ]


def find_endpoints(snapshot, network="edge", port=None, wanted=EVERYTHING):
    return list(endpoints.find_on_network(Views(snapshot), wanted, network, port))


def rows(*arguments, **options):
    listed = endpoints.endpoint_rows(find_endpoints(*arguments, **options))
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
            each["targets"]
            for each in endpoints.prometheus_targets(find_endpoints(snapshot, port=port))
        ]

    cache, web = addresses(snapshot, "blog.cache"), addresses(snapshot, "shop.web")
    assert targets(9090) == [[f"{address}:9090"] for address in cache + web]
    assert targets(None) == [[f"{address}:8080"] for address in web]


@pytest.mark.parametrize("change", [{"ready": False}, {"on_network": False}, "network fault"])
def test_traefik_is_given_the_unpublished_port_of_each_instance_that_can_serve(snapshot, change):
    def servers():
        configuration = endpoints.traefik_configuration(snapshot, find_endpoints(snapshot))
        return configuration["http"]["services"]["shop.web.r"]["loadBalancer"]["servers"]

    both = [{"url": f"http://{address}:8080"} for address in addresses(snapshot, "shop.web")]
    assert servers() == both
    assignment = next(
        each for each in snapshot.assignments() if (each.service, each.index) == ("shop.web", 1)
    )
    if isinstance(change, dict):
        snapshot.reports[assignment.host].assignments[assignment.serial] = replace(
            SERVING, **change
        )
    else:
        snapshot.hosts[assignment.host] = networked_host(
            assignment.host, faults={"network": "no tunnel"}
        )
    assert servers() == both[:1]
    published = endpoints.find_published(Views(snapshot), EVERYTHING)
    assert endpoints.traefik_configuration(snapshot, published) == {}
