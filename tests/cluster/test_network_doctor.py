"""`doctor` on a cluster that has no app yet, so that no host is another's peer."""

import json
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.cli.doctor.conftest import Report
from tests.support.cluster import COMMAND, environment_in
from tests.support.cluster_network import Inside, who
from tests.support.waiting import until

full = pytest.mark.full


def doctor(cluster, *flags, status, **options):
    return Report(
        json.loads(cluster.run("doctor", "-o", "json", *flags, status=status, **options).stdout)
    )


def doctor_on(cluster, host, folder, *hidden, **settings):
    """Runs `doctor` with a worker's settings and no token. `hidden` programs seem to be missing."""
    own = {"zookeeper": cluster.zookeeper.address, "root": cluster.root, "role": "worker"}
    own |= {"name": host.name, "listen": f"{host.address}:4980", "data-dir": str(folder)}
    (config := folder / "agent.yaml").write_text(json.dumps(own | settings))
    hide = "".join(f"mount --bind /dev/null $(command -v {name}); " for name in hidden)
    command = [*COMMAND, "doctor", "--config", config, "-o", "json"]
    process = host.spawn(
        ["unshare", "--mount", "sh", "-ec", hide + 'exec "$@"', "sh", *command],
        env=environment_in(folder) | {"DOCKER_HOST": host.docker_url},
        stdout=subprocess.PIPE,
    )
    return Report(json.loads(process.communicate()[0]))


@contextmanager
def filter_before(host, rule):
    """Applies a rule before the host's IP stack sees a packet, as a firewall on the way would."""
    chain = f"chain filter {{ type filter hook ingress device eth0 priority 0; {rule}; }}"
    host.run("nft", f"table netdev test {{ {chain}; }}")
    try:
        yield
    finally:
        host.run("nft", "delete table netdev test")


def start(cluster, **flags):
    cluster.add_hosts("a", "b")
    cluster.join(cluster.launch("a", **flags), cluster.launch("b", role="worker", **flags))
    until(lambda: {host["network"] for host in cluster.client.hosts()} != {"local"})
    return cluster.hosts["a"], cluster.hosts["b"]


@pytest.mark.full
def test_it_names_a_port_that_a_firewall_blocks_and_an_mtu_that_works(cluster):
    a, b = start(cluster)
    b.run("iptables", "-A", "INPUT", "-p", "udp", "--dport", "4981", "-j", "DROP")
    with filter_before(a, "ip length > 1400 ip protocol udp drop"):
        report = doctor(cluster, status=1)
    blocked = report.says("network-path", "failed")
    assert f"UDP port 4981 (WireGuard) of b at {b.address} is blocked from a: b's own" in blocked
    assert "from b" not in blocked
    narrow = report.says("network-mtu", "failed")
    assert "packets of 1420 bytes are lost from b to a" in narrow
    assert "`--network-mtu 1340`" in narrow
    assert a.run("wg", "show", "all", "peers") == ""


@full
@pytest.mark.parametrize(
    ("kind", "port", "mtu"), [("wireguard", 5000, 1240), ("vxlan", 5001, 1250)]
)
def test_each_obstacle_has_its_own_message_and_the_advised_mtu_works(
    cluster, tmp_path, kind, port, mtu
):
    a, b = start(cluster, network=kind, network_port=5000)
    viewer = cluster.report("token", "create", "looker", "--role", "viewer")["token"]
    report = doctor(cluster, status=0, environment={"SERVICED_SCHED_TOKEN": viewer})
    assert "2 paths between 2 of 2 hosts are open" in report.says("network-path", "ok")
    assert "1420" in report.says("network-mtu", "ok")

    with filter_before(a, f"udp dport {port} drop"):
        blocked = doctor_on(cluster, b, tmp_path).says("network-path", "failed")
    assert f"UDP port {port} " in blocked
    assert "is blocked from b: it does not reach a" in blocked

    for chain, message in ("INPUT", "a's own firewall"), ("OUTPUT", "a cannot send to UDP port"):
        drop = chain, "-p", "udp", "--dport", str(port), "-j", "DROP"
        a.run("iptables", "-A", *drop)
        assert message in doctor(cluster, status=1).says("network-path", "failed")
        a.run("iptables", "-D", *drop)

    with filter_before(b, f"ip saddr {a.address} tcp dport 4980 drop"):
        silent = doctor(cluster, "--timeout=4", status=0).says("network-path", "warning")
    assert f"agent b does not answer at http://{b.address}:4980" in silent

    with filter_before(b, "ip length > 1300 ip protocol udp drop"):
        assert f"`--network-mtu {mtu}`" in doctor(cluster, status=1).says("network-mtu", "failed")
        for agent in cluster.agents:
            agent.stop()
            agent.flags["network_mtu"] = mtu
        cluster.join(*(agent.start() for agent in cluster.agents))
        assert str(mtu) in doctor(cluster, status=0).says("network-mtu", "ok")
        app = cluster.deploy(who("one", host="a"), who("two", host="b"))
        one = Inside(cluster, app, "one")
        until(lambda: one.ask("two"))
        assert "1 packets received" in one.run(f"ping -c1 -W5 -s {mtu - 28} tasks.two")


@full
def test_packets_that_arrive_only_in_fragments_are_a_warning(cluster):
    start(cluster, network_mtu=1500)
    message = doctor(cluster, status=0).says("network-mtu", "warning")
    assert "fragmented" in message
    assert "`--network-mtu 1440`" in message


@full
def test_a_path_over_ipv6_leaves_room_for_its_longer_header(cluster, tmp_path):
    hosts = cluster.add_hosts("a", "b")
    for host in hosts:
        address = f"2001:db8::{host.name}"
        host.run("ip", "address", "add", f"{address}/64", "dev", "eth0", "nodad")
        cluster.launch(host.name, listen=f"[{address}]:4980")

    def examined():
        return doctor_on(cluster, hosts[0], tmp_path, listen="[2001:db8::a]:4980")

    until(lambda: "network-path" in examined().having("ok"), 120, "both hosts to join")
    with filter_before(hosts[1], "ip6 nexthdr udp ip6 length > 1360 drop"):
        assert "`--network-mtu 1320`" in examined().says("network-mtu", "failed")


@full
def test_a_host_is_checked_before_its_agent_has_ever_run(cluster, tmp_path):
    [host] = cluster.add_hosts("a")
    assert "WireGuard" in doctor_on(cluster, host, tmp_path).says("network-host", "ok")
    missing = doctor_on(cluster, host, tmp_path, "wg", "conntrack").says("network-host", "failed")
    assert "--no-install-recommends wireguard-tools conntrack" in missing
    host.run("ip", "route", "add", "10.200.0.0/16", "dev", "eth0")
    collision = doctor_on(cluster, host, tmp_path).says("network-host", "failed")
    assert "10.192.0.0/11 overlaps this host's route to 10.200.0.0/16" in collision
    assert "network-host" not in doctor_on(cluster, host, tmp_path, network="local").having(
        "failed"
    )


@full
def test_it_shows_a_taken_port_a_local_host_and_a_fault(cluster, tmp_path):
    a, b = start(cluster)
    cluster.start("c", role="worker", network="local")
    with b.node.entered(), socket.create_server((b.address, 8080)):
        port = {"target": 8000, "published": 8080, "mode": "ingress"}
        cluster.deploy(who("web", host="a", ports=[port]))
        until(lambda: any(host["taken_ports"] for host in cluster.client.hosts()))
        for report in doctor(cluster, status=0), doctor_on(cluster, a, tmp_path):
            message = report.says("network", "warning")
            assert "ingress port 8080/tcp does not reach its service on b" in message
            assert "containers on c have only the local network" in message
    named = doctor(cluster, "--host=a", "--host=c", status=0).says("network-path", "warning")
    assert "the paths of c were not tested: it does not have the cluster network" in named

    b.run("ip", "route", "add", "10.222.0.0/16", "dev", "eth0")
    until(lambda: cluster.host_states()["b"] == "degraded")
    assert "down on b: the cluster's address" in doctor(cluster, status=1).says("network", "failed")
