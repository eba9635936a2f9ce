"""Compose files that are known to break without a cluster network, each split over two hosts.

An override file replaces the images that cannot be pulled, and says where each service runs.
"""

from pathlib import Path

import pytest
import yaml

from serviced_sched.security.keyring import new_key
from tests.support.cluster_network import Inside, compose_who, constant_requests, on_host
from tests.support.docker_view import page_at
from tests.support.shop_base import import_shop_base
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

FAULTS = Path(__file__).parents[1] / "data" / "faults"


@pytest.fixture(scope="module")
def cluster(module_cluster):
    module_cluster.start("a", "b", environment={"SERVICED_SCHED_SECRET_KEY": new_key()})
    return module_cluster


@pytest.fixture
def apply(cluster, tmp_path):
    def apply(file, services, **environment):
        (override := tmp_path / "override.yaml").write_text(yaml.safe_dump({"services": services}))
        cluster.run("apply", FAULTS / file, override, "--wait", environment=environment)

    return apply


def server_on(host, port):
    """Defines a web server that answers with its service's name."""
    script = f"echo $$SERVICED_SCHED_SERVICE >/tmp/index.html; exec httpd -f -p {port} -h /tmp"
    return compose_who(command=["sh", "-c", script], **on_host(host))


def test_a_database_that_publishes_no_port_is_reached(cluster, apply):
    apply("split-app-silent.yaml", {"blog": server_on("a", 80), "store": server_on("b", 5432)})

    blog = Inside(cluster, "split", "blog")
    assert until(lambda: blog.ask("store", 5432)) == ["store"]
    assert Inside(cluster, "split", "store").container.ports == ()


def test_a_port_other_than_the_published_one_is_reached(cluster, apply):
    services = {"reader": compose_who(**on_host("a")), "queue": server_on("b", 24092)}
    apply("split-wrong-port-silent.yaml", services)

    reader = Inside(cluster, "port", "reader")
    assert until(lambda: reader.ask("queue", 24092)) == ["queue"]


def test_names_with_dots_resolve(cluster, apply):
    services = {"search.node": server_on("b", 9200), "chat": server_on("b", 80)}
    apply("dotted-names.yaml", services | {"client": compose_who(**on_host("a"))})

    client = Inside(cluster, "dots", "client")
    assert until(lambda: client.ask("search.node", 9200)) == ["search-node"]
    for name in "chat.internal", "tasks.chat", "dots_chat":
        assert until(lambda name=name: client.ask(name, 80)) == ["chat"]


@pytest.mark.parametrize("host", ["a", "b"], ids=["same-host", "other-host"])
def test_networks_and_internal_are_enforced(cluster, apply, tmp_path, host):
    # The test's hosts have no gVisor, and the seccomp file is not part of the example.
    document = yaml.safe_load((FAULTS / "compose-hardening.yaml").read_text())
    del document["services"]["db"]["runtime"], document["services"]["db"]["security_opt"]
    (file := tmp_path / "compose.yaml").write_text(yaml.safe_dump(document))
    between = compose_who(networks=["front", "back"], **on_host(host))
    apply(file, {"db": on_host("a"), "front": on_host(host), "between": between}, PASSWORD="pw")

    front, between, db = (Inside(cluster, "hard", name) for name in ("front", "between", "db"))
    fetch = "timeout 2 wget -qO- http://{} 2>/dev/null || true".format
    for target in "db", *until(lambda: between.resolve("db")), db.address:
        assert until(lambda target=target: between.run(fetch(f"{target}/version"))) == "1\n"
        assert front.run(fetch(f"{target}/version")) == ""
    assert front.resolve("db") == []
    outside = fetch(cluster.agents[1].url.removeprefix("http://") + "/readyz")
    assert front.run(outside)
    assert db.run(outside) == ""


def test_nginx_follows_an_update_though_it_resolves_the_name_once(cluster, apply):
    import_shop_base(cluster.hosts["a"])
    services = {"proxy": on_host("a"), "web": on_host("b")}
    apply("nginx-stale-address.yaml", services)
    proxy, old = Inside(cluster, "vip", "proxy"), Inside(cluster, "vip", "web")
    old_address = old.address

    with cluster.hosts["a"].node.entered():  # the port is published on its loopback address
        until(lambda: page_at("127.0.0.1", 21081) == "v1\n")
        with constant_requests(["http://127.0.0.1:21081/"]) as outcomes:
            apply("nginx-stale-address.yaml", services, V="2")
            until(lambda: old.container not in cluster.docker.running("vip"))
            so_far = outcomes.total()
            until(lambda: outcomes.total() >= so_far + 20)
        assert page_at("127.0.0.1", 21081) == "v2\n"

    assert outcomes.keys() == {200}, outcomes
    assert Inside(cluster, "vip", "web").address != old_address
    assert cluster.docker.running("vip", "proxy") == [proxy.container]
