"""Services find each other across hosts, and Traefik and Prometheus find them."""

import json
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import dns.message
import dns.query
import httpx
import pytest

from tests.support.containers import INDEX_PAGE
from tests.support.programs import free_port, program
from tests.support.waiting import until


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, env={}, **options) as process:
        try:
            yield
        finally:
            process.kill()


def get(url, **options):
    try:
        return httpx.get(url, trust_env=False, timeout=30, **options)
    except httpx.TransportError as error:
        raise AssertionError(error) from error


def test_a_name_and_port_work_wherever_the_service_is_placed(cluster, service):
    port, outside = free_port(), free_port()
    address = cluster.add_hosts(*"abc")[0].address
    a, _, _ = cluster.join(
        cluster.launch("a", dns_listen=f"{address}:{outside}"),
        *(cluster.launch(name, role="worker") for name in "bc"),
    )
    db = service(
        "db", f"httpd -f -p {port} -h /www", ports=[f"{port}:{port}"], requires="name != a"
    )
    app = cluster.deploy(db, service("web", host="a", depends_on=["db"]))
    [web] = cluster.docker.running(app, "web")

    def finds_it(name="db"):
        return cluster.docker.execute(web, f"wget -qO- http://{name}:{port}") == INDEX_PAGE

    until(finds_it)
    assert finds_it(f"db.{app}.serviced.internal")
    query = dns.message.make_query(f"db.{app}.serviced.internal", "SRV")
    [[record]] = dns.query.udp(query, address, 30, outside).answer
    assert record.port == port

    a.stop()
    a.start().wait_until_ready()
    until(finds_it)
    [before] = cluster.docker.running(app, "db")
    cluster.run("stop", "db", "--wait")
    until(lambda: dns.query.udp(query, address, 30, outside).answer == [])
    cluster.run("cordon", before.host)
    cluster.run("start", "db", "--wait")
    until(finds_it)
    assert cluster.docker.running(app, "db")[0].host != before.host
    assert cluster.docker.running(app, "web") == [web]


@contextmanager
def client_of(url):
    """Sends requests in a loop, and yields a counter of the answers."""
    answers, done = Counter(), threading.Event()

    def ask():
        with httpx.Client(trust_env=False, timeout=30) as client:
            while not done.wait(0.01):
                try:
                    response = client.get(url)
                    answers[response.text.strip() if response.is_success else response] += 1
                except httpx.TransportError as error:
                    answers[repr(error)] += 1

    (thread := threading.Thread(target=ask)).start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


def test_traefik_fails_no_request_through_an_update_and_a_drain(cluster, service):
    a, _ = cluster.start("a", "b")
    labels = {
        "traefik.http.routers.web.rule": "PathPrefix(`/`)",
        "traefik.http.routers.web.entrypoints": "plain",
        "traefik.http.routers.web.priority": "5",
        "traefik.http.routers.safe.rule": "Host(`safe.example`)",
        "traefik.http.routers.safe.tls": "true",
        "traefik.http.services.web.loadbalancer.server.port": "8080",
        "traefik.http.made.up": "and so left out",
    }

    def web(version):
        script = f"echo {version} > /www/index.html; exec httpd -f -p 8080 -h /www"
        return service(
            "web",
            script,
            instances=2,
            strategy="prefer-separate",
            ports=[8080],
            labels=labels,
            healthcheck={"http": 8080},
            update_config={"order": "start-first", "monitor": 0},
            stop_delay=4,
        )

    idle = {"traefik.http.routers.idle.rule": "Path(`/idle`)"}
    app = cluster.deploy(web("one"), service("idle", instances=0, ports=[8080], labels=idle))
    token = cluster.report("token", "create", "traefik", "--role", "viewer")["token"]
    front = f"127.0.0.1:{free_port()}"
    with running(
        program("traefik"),
        "--global.checkNewVersion=false",
        "--global.sendAnonymousUsage=false",
        f"--entryPoints.plain.address={front}",
        f"--providers.http.endpoint={a.url}/v1/endpoints/traefik",
        f"--providers.http.headers.Authorization=Bearer {token}",
        "--providers.http.pollInterval=500ms",
        "--providers.providersThrottleDuration=200ms",
    ):
        until(lambda: get(f"http://{front}/").text == "one\n")
        assert get(f"http://{front}/idle").status_code == 503
        with client_of(f"http://{front}/") as answers:
            cluster.deploy(web("two"), app=app)
            cluster.run("drain", "b", "--wait")
            assert [each.host for each in cluster.docker.running(app)] == ["a", "a"]
            before = answers.total()
            until(lambda: answers.total() > before + 20)
    assert answers.keys() == {"one", "two"}


@pytest.mark.full
def test_prometheus_finds_each_healthy_instance(cluster, service, tmp_path):
    [a] = cluster.start("a")
    sick = service("sick", ports=[8080], healthcheck={"test": "false"})
    app = cluster.apply(service("web", instances=2, ports=[8080], labels={"a.b": "c"}), sick)
    rows = until(lambda: len(found := cluster.client.endpoints(app=app)) == 2 and found)
    assert cluster.client.endpoints("web", port=1) == cluster.client.endpoints(app="gone") == []
    assert cluster.client.endpoints("gone", "web") == rows
    source = {"url": f"{a.url}/v1/endpoints/prometheus", "refresh_interval": "1s"}
    source["authorization"] = {"type": "Bearer", "credentials": cluster.token}
    configuration = {"scrape_configs": [{"job_name": "all", "http_sd_configs": [source]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(configuration))
    address = f"127.0.0.1:{free_port()}"

    def targets():
        with suppress(json.JSONDecodeError):
            active = get(f"http://{address}/api/v1/targets").json()["data"]["activeTargets"]
            return [each["discoveredLabels"] for each in active]

    flags = "--config.file=prometheus.yml", f"--web.listen-address={address}"
    with running(program("prometheus"), *flags, "--storage.tsdb.path=data", cwd=tmp_path):
        found = until(targets)
    assert {each["__address__"] for each in found} == {
        f"{a.host.address}:{row['port']}" for row in rows
    }
    assert {each["__meta_serviced_sched_label_a_b"] for each in found} == {"c"}
