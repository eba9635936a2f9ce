"""Traefik in a container, on a network that it shares with an app that publishes nothing."""

from pathlib import Path

import pytest

from tests.support.cluster_network import Inside, ask_host, constant_requests, who
from tests.support.programs import program
from tests.support.waiting import until

pytestmark = pytest.mark.full

EDGE = {"edge": {"external": True}}
# The image has no dynamic loader, which Traefik's program needs.
LOADER = [f"{folder}:{folder}:ro" for folder in ("/lib", "/lib64") if Path(folder).exists()]


def test_traefik_reaches_instances_on_other_hosts_and_fails_no_request_in_an_update(testbed):
    testbed.add_hosts(*"abc")
    a, _, c = testbed.join(testbed.launch("a"), *(testbed.launch(n, role="worker") for n in "bc"))
    token = testbed.client.create_token("traefik", "viewer", apps=["shop"])["token"]
    traefik = {
        "name": "traefik",
        "image": "box:1",
        "host": "c",
        "networks": EDGE,
        "ports": ["80:80"],
        "volumes": [f"{Path(program('traefik')).resolve()}:/traefik:ro", *LOADER],
        "command": [
            "/traefik",
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            "--entryPoints.plain.address=:80",
            f"--providers.http.endpoint={a.url}/v1/endpoints/traefik?network=edge",
            f"--providers.http.headers.Authorization=Bearer {token}",
            "--providers.http.pollInterval=500ms",
            "--providers.providersThrottleDuration=200ms",
        ],
    }
    web = who(
        "web",
        instances=2,
        requires="name != c",
        strategy="prefer-separate",
        networks=EDGE,
        labels={
            "traefik.http.routers.web.rule": f"Host(`{c.host.address}`)",
            "traefik.http.services.web.loadbalancer.server.port": "8000",
        },
        healthcheck={"tcp": 8000},
        update_config={"order": "start-first", "monitor": 0},
        stop_delay=4,
    )
    testbed.apply(traefik, app="proxy")
    testbed.deploy(web, app="shop")
    testbed.settle("proxy")
    proxy = Inside(testbed, "proxy", "traefik").address

    def answers():
        """Returns each answer's host, its version, and the client address that it saw."""
        return {tuple(ask_host(c.host, 80)[2:]) for _ in range(4)}

    until(lambda: answers() == {("a", "1", proxy), ("b", "1", proxy)})
    assert testbed.client.endpoints(app="shop") == []
    with constant_requests([f"http://{c.host.address}/"]) as outcomes:
        testbed.deploy(web | {"image": "box:2"}, app="shop")
        until(lambda: {answer[1:] for answer in answers()} == {("2", proxy)})
    assert outcomes.keys() == {200}
    listed = testbed.client.endpoints(network="edge", app="shop")
    assert [row["address"] for row in listed] == [
        Inside(testbed, "shop", "web", index).address for index in (0, 1)
    ]
