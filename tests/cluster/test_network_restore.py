"""Containers that are newer than a restored backup stay reachable."""

import pytest

from tests.support.cluster_network import Inside, apply_compose, ask_host, compose_who, on_host
from tests.support.waiting import until

pytestmark = pytest.mark.full

BLOG = {
    "name": "blog",
    "services": {
        "proxy": compose_who(ports=["9090:8000"], deploy={"replicas": 1}, **on_host("a")),
        "db": compose_who(**on_host("b")),
    },
}


def test_an_app_that_the_backup_lacks_keeps_its_names_and_its_port(cluster, tmp_path):
    cluster.add_hosts(*"ab")
    roles = {"a": ["scheduler", "worker"], "b": "worker"}
    cluster.join(*(cluster.launch(name, publish=[], role=role) for name, role in roles.items()))
    (file := tmp_path / "backup").write_bytes(cluster.client.backup())
    apply_compose(cluster, tmp_path, BLOG)
    proxy = Inside(cluster, "blog", "proxy")
    until(lambda: proxy.ask("db"))
    address = proxy.resolve("db")
    assert "*:9090->8000" in cluster.run("ps").stdout

    place = ("--zookeeper", cluster.zookeeper.address, "--root", cluster.root)
    cluster.run("restore", file, *place, "--replace")
    until(lambda: cluster.run("ps").stdout.count("no definition") == 2, 60)
    cluster.client.release_brake()
    # Once a later app answers on both hosts, they have the records written after the release.
    later = {
        "name": "later",
        "services": {"web": compose_who(ports=["9091:8000"], deploy={"replicas": 1})},
    }
    apply_compose(cluster, tmp_path, later)
    hosts = [cluster.hosts[name] for name in roles]
    until(lambda: all(ask_host(host, 9091) for host in hosts))

    assert [ask_host(host, 9090)[:1] for host in hosts] == [["proxy"]] * 2
    assert (proxy.resolve("db"), proxy.ask("db")[:1]) == (address, ["db"])
