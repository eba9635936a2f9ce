"""The cluster network on three hosts, as seen by one Compose app and by another app."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster_network import (
    Inside,
    apply_compose,
    ask_host,
    capture,
    compose_who,
    constant_requests,
    listening,
    on_host,
    send_datagram,
    who,
)
from tests.support.waiting import until

ROLES = {"a": ["scheduler", "worker"], "b": "worker", "c": "worker"}
SPREAD = {"x-serviced-sched": {"max_per_host": 1, "requires": "name != c"}}
APP = {
    "name": "shop",
    "services": {
        "proxy": compose_who(networks=["front", "edge"], **on_host("c")),
        "web": compose_who(
            networks={"front": {"aliases": ["web.internal"]}, "back": {}},
            ports=["8080:8000"],
            deploy={"replicas": 2},
            **SPREAD,
        ),
        "db": compose_who(networks=["back"], **on_host("a")),
    },
    "networks": {"front": {}, "back": {"internal": True}, "edge": {"external": True}},
}
NEIGHBOUR = [
    who("db", ports=["8000:9"], host="a"),
    who("blog", networks=["default", "edge"], host="b"),
]


@pytest.fixture(scope="module")
def cluster(module_cluster, tmp_path_factory):
    cluster, folder = module_cluster, tmp_path_factory.mktemp("apps")
    cluster.add_hosts(*"abc")
    cluster.join(*(cluster.launch(name, publish=[], role=ROLES[name]) for name in "abc"))
    assert cluster.host_states() == dict.fromkeys("abc", "ready")
    cluster.apply(*NEIGHBOUR, app="Shop", networks={"edge": {"external": True}})
    apply_compose(cluster, folder, APP)
    cluster.settle("Shop")
    until(lambda: len(Inside(cluster, "shop", "proxy").resolve("tasks.web")) == 2)
    return cluster


def web_on(cluster, host):
    [container] = cluster.docker.running("shop", "web", host)
    return Inside(cluster, "shop", "web", container.index)


def test_a_service_on_another_host_is_reached_by_name_and_sees_the_real_address(cluster):
    web = web_on(cluster, "b")
    assert until(lambda: web.ask("db")) == ["db", "0", "a", "1", web.address]


def test_the_stable_address_is_balanced_and_includes_the_caller_itself(cluster):
    proxy, web = Inside(cluster, "shop", "proxy"), web_on(cluster, "a")
    [address] = proxy.resolve("web")
    assert address not in proxy.resolve("tasks.web")
    for client in proxy, web:
        until(lambda client=client: {client.ask("web")[2] for _ in range(4)} == {"a", "b"})


def test_a_service_has_all_its_names(cluster):
    proxy = Inside(cluster, "shop", "proxy")
    instances = [Inside(cluster, "shop", "web", index).address for index in (0, 1)]
    assert set(proxy.resolve("tasks.web")) == set(instances)
    assert [proxy.resolve(f"{index}.web") for index in (0, 1)] == [[each] for each in instances]
    assert proxy.resolve("shop_web") == proxy.resolve("web.internal") == proxy.resolve("web") != []
    assert proxy.ask("1.web")[:2] == ["web", "1"]
    assert web_on(cluster, "b").ask("db.shop.serviced.internal")[0] == "db"


def test_networks_and_apps_are_isolated(cluster):
    proxy, db = Inside(cluster, "shop", "proxy"), Inside(cluster, "shop", "db")
    other_db, web = Inside(cluster, "Shop", "db"), web_on(cluster, "a")
    assert web.ask(db.address)
    [stable_address] = web.resolve("db")
    attempts = [(proxy, db.address), (proxy, stable_address), (proxy, "db")]
    attempts += [(other_db, db.address), (web, other_db.address)]
    with ThreadPoolExecutor(len(attempts)) as threads:  # each waits for its timeout
        assert not any(threads.map(lambda each: each[0].ask(each[1]), attempts))


def test_a_forged_source_address_opens_nothing(cluster):
    db, local_web, remote_web = Inside(cluster, "shop", "db"), *(web_on(cluster, h) for h in "ab")
    intruders = [Inside(cluster, "Shop", name) for name in ("db", "blog")]
    intruders.append(Inside(cluster, "shop", "proxy"))
    with listening(db, 7000) as received:
        for intruder in intruders:
            for allowed in local_web, remote_web:
                send_datagram(intruder, b"forged", (db.address, 7000), source=allowed.address)
        route = "ip", "route", "add", db.address, "via", cluster.hosts["a"].address
        with cluster.hub.entered():  # a machine on the hosts' own network
            subprocess.run(route, check=True)
        send_datagram(cluster.hub, b"forged", (db.address, 7000), source=remote_web.address)
        send_datagram(cluster.hub, b"from outside", (db.address, 7000))
        # These follow the same routes, so once they have arrived no earlier datagram is in transit.
        for allowed in local_web, remote_web:
            send_datagram(allowed, b"honest", (db.address, 7000), source=allowed.address)
        until(lambda: received().count(b"honest") == 2)
        assert received() == [b"honest"] * 2


def test_apps_whose_names_differ_in_case_each_find_their_own_service(cluster):
    blog, web = Inside(cluster, "Shop", "blog"), web_on(cluster, "b")
    assert blog.resolve("tasks.db") == [Inside(cluster, "Shop", "db").address]
    assert web.resolve("tasks.db") == [Inside(cluster, "shop", "db").address]
    # Its port is published under another number, which changes nothing about its name.
    assert until(lambda: blog.ask("db"))[0] == "db"


def test_a_shared_network_joins_two_apps(cluster):
    proxy, blog = Inside(cluster, "shop", "proxy"), Inside(cluster, "Shop", "blog")
    assert until(lambda: proxy.ask("blog")) == ["blog", "0", "b", "1", proxy.address]
    assert blog.ask("shop_proxy")[0] == "proxy"
    assert blog.ask(web_on(cluster, "b").address) == []


def test_an_internal_network_has_no_way_out(cluster):
    hub = cluster.zookeeper.address.split(":")
    script = "(timeout 2 nc {} {} </dev/null && echo open || echo closed) 2>/dev/null"
    own_host = cluster.hosts["a"].address, 4980
    for target in hub, own_host:
        assert web_on(cluster, "a").run(script.format(*target)).strip() == "open"
        assert Inside(cluster, "shop", "db").run(script.format(*target)).strip() == "closed"


def test_an_ingress_port_answers_on_every_host_and_prefers_a_local_instance(cluster):
    operator = ask_host(cluster.hosts["a"], 8080)[4]
    assert operator.startswith("198.51.100.")
    for name in "ab":
        answers = [ask_host(cluster.hosts[name], 8080) for _ in range(3)]
        assert {(words[2], words[4]) for words in answers} == {(name, operator)}
    until(lambda: {ask_host(cluster.hosts["c"], 8080)[2] for _ in range(4)} == {"a", "b"})
    for name in "ac":
        assert "web" in cluster.hosts[name].run("busybox", "wget", "-qO-", "http://127.0.0.1:8080")
    for caller in Inside(cluster, "Shop", "db"), Inside(cluster, "shop", "proxy"):
        for host in cluster.hosts.values():
            assert caller.ask(host.address, 8080)[0] == "web"


def test_nothing_crosses_the_wire_in_clear_text(cluster):
    web = web_on(cluster, "b")
    with capture(cluster.hosts["b"]) as frames:
        web.run("wget -qO- 'http://db:8000/?a-very-private-question'")
        web.run(f"echo a-public-remark | nc {cluster.hosts['a'].address} 4980 || true")
    assert any(b"a-public-remark" in frame for frame in frames)
    assert not any(b"a-very-private-question" in frame for frame in frames)


def test_no_request_to_an_ingress_port_fails_during_a_rolling_update(cluster):
    port = {"target": 8000, "published": 8081, "mode": "ingress"}
    site = who("site", instances=2, ports=[port], requires="name != c", init=True)
    site["healthcheck"] = {"http": 8000}
    app, hosts = cluster.deploy(site), cluster.hosts.values()
    old = set(cluster.docker.running(app))
    until(lambda: all(ask_host(host, 8081) for host in hosts))

    with constant_requests([f"http://{host.address}:8081/" for host in hosts]) as outcomes:
        cluster.deploy(site | {"image": "box:2"}, app=app)
        until(lambda: old.isdisjoint(cluster.docker.running(app)))
        assert {ask_host(host, 8081)[3] for host in hosts} == {"2"}

    assert outcomes.keys() == {200}, outcomes
