"""A serviced tree whose services talk through imported endpoints, on separate hosts."""

import json
import socket
from contextlib import suppress

import pytest

from tests.support.cluster_network import Inside
from tests.support.network import in_namespace
from tests.support.waiting import until

APP = "shop"
GREETING = "db/0 zk/0 zk/1 zk/1 db/0"
# The client makes these connections as soon as it starts, and does not retry.
FIRST_CONNECTIONS = (
    "echo $(nc localhost 13306; nc 127.0.0.1 2181; nc localhost 2182; nc zk2 2181; nc sql 3306)"
)


def server(port):
    return f"exec nc -ll -p {port} -e echo {{{{.Name}}}}/{{{{.InstanceID}}}}"


def endpoint(purpose, application, port=0, **fields):
    named = {"Name": application, "Purpose": purpose, "Application": application}
    return named | {"Protocol": "tcp", "PortNumber": port} | fields


ZK_PORT = "{{plus .InstanceID 2181}}"
EVERY_ZK = endpoint("import_all", "zk", 2181, VirtualAddress="zk{{plus 1 .InstanceID}}:2181")
TREE = {
    "db": {
        "Command": server(3306),
        "Instances": {"Min": 1},
        "StartLevel": 1,
        "HealthChecks": {"up": {"Script": "nc localhost 3306"}},
        "Endpoints": [endpoint("export", "{{(parent .).Name}}_sql", 3306)],
    },
    "zk": {
        "Command": server(ZK_PORT),
        "Instances": {"Min": 2},
        "StartLevel": 1,
        # Neither instance is healthy until it can reach the other.
        "HealthChecks": {"met": {"Script": "nc localhost 2181 && nc localhost 2182"}},
        "Endpoints": [
            endpoint("export", "zk", 2181, PortTemplate=ZK_PORT),
            endpoint("export", "log", 514, Protocol="udp"),
            EVERY_ZK,
        ],
    },
    "web": {
        "Command": f"{FIRST_CONNECTIONS}; exec sleep 600",
        "Instances": {"Min": 3},
        "StartLevel": 2,
        "Endpoints": [
            endpoint("import", "shop_.*", 13306, VirtualAddress="sql:3306"),
            endpoint("import_all", "log", 1514),
            EVERY_ZK,
        ],
    },
}


@pytest.fixture(scope="module")
def cluster(module_cluster, tmp_path_factory):
    cluster, root = module_cluster, tmp_path_factory.mktemp("tree") / APP
    common = {"ImageID": "box:1", "HostPolicy": "REQUIRE_SEPARATE"}
    for folder, fields in {"": {}, **{name: common | own for name, own in TREE.items()}}.items():
        (root / folder).mkdir()
        (root / folder / "service.json").write_text(json.dumps(fields))
    cluster.add_hosts(*"abc")
    cluster.join(cluster.launch("a"), *(cluster.launch(name, role="worker") for name in "bc"))
    assert "warning" not in cluster.run("apply", root, "--wait").stderr
    return cluster


def web_on(cluster, host):
    [container] = until(lambda: cluster.docker.running(APP, "web", host))
    return Inside(cluster, APP, "web", container.index)


def greetings(cluster, web, count):
    def printed():
        lines = cluster.docker.output(web.container).splitlines()
        return len(lines) >= count and lines

    return until(printed)


def answer(inside, host, port):
    return inside.run(f"timeout 2 nc {host} {port} 2>&1 || true").strip()


def udp_socket_in(cluster, container):
    host = cluster.hosts[container.host]
    pid = host.docker.api.inspect_container(container.id)["State"]["Pid"]
    with in_namespace("net", host.path(f"/proc/{pid}/ns/net")):
        return socket.socket(type=socket.SOCK_DGRAM)


def test_the_first_connections_reach_their_exporters_from_every_host(cluster):
    for name, host in cluster.hosts.items():
        assert "-P FORWARD DROP" in host.run("iptables", "-S", "FORWARD")
        assert greetings(cluster, web_on(cluster, name), 1) == [GREETING]
    assert not any(container.ports for container in cluster.docker.running(APP))


@pytest.mark.full
def test_a_virtual_name_is_known_only_to_its_importer(cluster):
    assert web_on(cluster, "a").resolve("sql")
    assert not Inside(cluster, APP, "zk").resolve("sql")


@pytest.mark.full
def test_ports_and_names_follow_scaling(cluster):
    web = web_on(cluster, "b")
    addresses = web.resolve("zk2")
    cluster.run("scale", "zk", 3, "--wait")
    until(lambda: [answer(web, "localhost", 2183), answer(web, "zk3", 2181)] == ["zk/2"] * 2)
    assert web.resolve("zk2") == addresses
    cluster.run("scale", "zk", 2, "--wait")
    until(lambda: "refused" in answer(web, "localhost", 2183) and not web.resolve("zk3"))


@pytest.mark.full
def test_a_udp_flow_and_new_connections_follow_an_exporter_to_another_host(cluster):
    before = Inside(cluster, APP, "zk", 1).container
    web = web_on(cluster, Inside(cluster, APP, "zk", 0).container.host)

    def check_echo():
        with udp_socket_in(cluster, Inside(cluster, APP, "zk", 1).container) as listener:
            listener.bind(("0.0.0.0", 514))
            listener.settimeout(0.2)

            def arrives():
                client.sendto(b"ping", ("127.0.0.1", 1515))
                with suppress(TimeoutError):
                    return listener.recvfrom(100)

            _, sender = until(arrives, 20)
            listener.sendto(b"pong", sender)
            assert (sender[0], client.recvfrom(100)) == (
                web.address,
                (b"pong", ("127.0.0.1", 1515)),
            )

    with udp_socket_in(cluster, web.container) as client:
        client.settimeout(20)
        check_echo()
        cluster.run("cordon", before.host)
        cluster.run("restart", "zk", "--wait")
        cluster.run("uncordon", before.host)
        assert Inside(cluster, APP, "zk", 1).container.host != before.host
        check_echo()
    assert answer(web, "zk2", 2181) == "zk/1"


@pytest.mark.full
def test_a_crashed_importer_connects_at_once_though_zookeeper_is_down(cluster):
    web = web_on(cluster, "b")
    count = len(greetings(cluster, web, 1)) + 1
    cluster.zookeeper.stop()
    try:
        cluster.docker.kill(web.container)
        assert greetings(cluster, web, count) == [GREETING] * count
    finally:
        cluster.zookeeper.start()
        cluster.join(*cluster.agents)


@pytest.mark.full
def test_imports_and_their_names_work_while_the_agent_is_down(cluster):
    web, agent = web_on(cluster, "c"), cluster.agents[2]
    agent.kill()
    try:
        assert web.run(FIRST_CONNECTIONS).strip() == GREETING
    finally:
        agent.start().wait_until_ready()
    assert web.run(FIRST_CONNECTIONS).strip() == GREETING
    assert web_on(cluster, "c").container == web.container


@pytest.mark.full
def test_an_importer_connects_at_once_after_a_reboot(cluster):
    cluster.settle(APP)
    [agent] = [each for each in cluster.agents if not cluster.docker.running(APP, "zk", each.name)]
    web = web_on(cluster, agent.name)
    count = len(greetings(cluster, web, 1)) + 1
    agent.host.reboot()
    agent.start().wait_until_ready()
    assert "zk/0 zk/1 zk/1" in greetings(cluster, web, count)[-1]
