"""Tests host names that several apps want, through real agents and the real Traefik."""

import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from serviced_sched.client import BadInput
from tests.support.programs import free_port, program
from tests.support.waiting import until

SERVER = """
import http.server, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(sys.argv[1].encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""


@pytest.fixture
def routed_app(client):
    """Provides a function that defines an app, whose one process answers with the app's name."""
    apps = set()

    def make(app, rule, priority=0):
        apps.add(app)
        port, router = free_port(), {"rule": rule, "priority": str(priority)}
        web = {
            "name": "web",
            "command": [sys.executable, "-c", SERVER, app, str(port)],
            "ports": [f"127.0.0.1:{port}:{port}"],
            "labels": {f"traefik.http.routers.r.{key}": text for key, text in router.items()},
            "stop_delay": 0,
        }
        return {"app": app, "services": [web]}

    yield make
    stored = {row["app"] for row in client.services() if row["state"] != "removed"}
    client.command("remove", *(f"{app}.web" for app in apps & stored))
    for app in apps & {row["grant"] for row in client.grants()}:
        client.remove_grant(app)


def test_a_tenant_is_refused_a_taken_host_name_without_learning_its_owner(
    client, client_with_token, routed_app
):
    client.apply(routed_app("first-owner", "Host(`taken.example`)"))
    client.set_grant("latecomer", privileges=["process"])
    tenant, wanted = (
        client_with_token("operator", "latecomer"),
        routed_app("latecomer", "Host(`Taken.example`)"),
    )
    for command in (tenant.plan, tenant.apply):
        with pytest.raises(BadInput, match="already routed to another app's service") as refusal:
            command(wanted)
        assert "first-owner" not in str(refusal.value)
    assert tenant.endpoints(network="first-owner.default") == []


def test_traefik_sends_a_host_name_only_to_the_apps_that_may_have_it(cluster, client, routed_app):
    client.apply(routed_app("owner", "Host(`www.example`) && Path(`/`)"))
    client.set_grant("guest", shared_domains=["www.example"])
    client.apply(routed_app("guest", "Host(`www.example`) && Path(`/guest`)"))
    client.apply(routed_app("hostless", "PathPrefix(`/`) || Path(`/x`)", 1000))
    client.apply(routed_app("pattern", "HostRegexp(`^w+\\.example`)", 2000))
    front = f"127.0.0.1:{free_port()}"

    def answer(host, path="/"):
        with suppress(httpx.TransportError):
            page = httpx.get(f"http://{front}{path}", headers={"Host": host}, trust_env=False)
            return page.text if page.is_success else page.status_code

    command = [
        program("traefik"),
        "--global.checkNewVersion=false",
        "--global.sendAnonymousUsage=false",
        f"--entryPoints.plain.address={front}",
        f"--providers.http.endpoint={cluster.server}/v1/endpoints/traefik",
        f"--providers.http.headers.Authorization=Bearer {cluster.token}",
        "--providers.http.pollInterval=200ms",
        "--providers.providersThrottleDuration=100ms",
    ]
    with subprocess.Popen(command, env={}) as traefik:
        try:
            until(lambda: (answer("other"), answer("w.example")) == ("hostless", "pattern"))
            until(lambda: answer("www.example", "/guest") == "guest")
            until(lambda: answer("www.example") == "owner")
            assert {answer("WWW.Example:80"), answer("www.example.")} == {"owner"}
            assert answer("www.example", "/x") == 404
        finally:
            traefik.kill()
