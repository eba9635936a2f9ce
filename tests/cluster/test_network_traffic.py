"""Where connections go: by health, over UDP and VXLAN, and when a host's program has the port."""

import socket
import struct
from ipaddress import ip_address

import pytest

from serviced_sched.client import BadInput
from serviced_sched.runtime.network.vxlan import mac_of
from tests.support.cluster_network import (
    Inside,
    ask_host,
    capture,
    listening,
    send_datagram,
    udp_socket,
    who,
)
from tests.support.waiting import until

pytestmark = pytest.mark.full

QUICK = {"test": "test -f /tmp/ready", "interval": "0.5s", "retries": 1, "start_period": "1h"}


@pytest.fixture(scope="module")
def pair(module_cluster):
    module_cluster.add_hosts("a", "b")
    module_cluster.start("a")
    module_cluster.start("b", role="worker")
    return module_cluster


def ingress(published, **keys):
    return {"target": 8000, "published": published, "mode": "ingress"} | keys


def test_running_instances_serve_only_while_none_is_healthy(pair):
    app = pair.apply(who("client", host="a"), who("web", host="b", instances=2, healthcheck=QUICK))
    until(lambda: len(pair.docker.running(app)) == 3)
    client = Inside(pair, app, "client")

    def answering():
        return {tuple(client.ask("web")[1:2]) for _ in range(4)}

    until(lambda: answering() == {("0",), ("1",)})
    Inside(pair, app, "web", 1).run("touch /tmp/ready")
    until(lambda: answering() == {("1",)})
    assert client.ask("0.web")[1] == "0"


def test_a_stopped_service_keeps_its_address_and_refuses_at_once(pair):
    app = pair.deploy(who("client", host="a"), who("web", host="b"))
    client = Inside(pair, app, "client")
    [address] = client.resolve("web")
    pair.run("stop", "--app", app, "web", "--wait")
    script = "timeout 2 wget -qO- http://web:8000/ 2>&1 || true"
    until(lambda: "refused" in client.run(script))
    assert client.resolve("web") == [address]
    pair.run("start", "--app", app, "web", "--wait")
    assert until(lambda: client.ask(address))[0] == "web"


def test_dnsrr_gives_the_instances_and_host_names_resolve(pair):
    web = who("web", host="b", instances=2, endpoint_mode="dnsrr", hostname="node.example")
    app = pair.deploy(who("client", host="a"), web)
    client, instances = Inside(pair, app, "client"), [Inside(pair, app, "web", n) for n in (0, 1)]
    until(lambda: set(client.resolve("web")) == {each.address for each in instances})
    assert client.resolve("node.example") == client.resolve("web")
    assert client.resolve(instances[0].container.id[:12]) == [instances[0].address]


def test_a_udp_client_that_keeps_its_socket_follows_a_replaced_instance(pair):
    web = who("web", host="b", ports=[ingress(8125, target=7000, protocol="udp")])
    app = pair.deploy(who("client", host="a"), web)
    client = Inside(pair, app, "client")
    senders = {
        b"stable": (udp_socket(client), (client.resolve("web")[0], 7000)),
        b"ingress": (udp_socket(pair.hub), (pair.hosts["a"].address, 8125)),
    }

    def all_arrive(received):
        for name, (sender, destination) in senders.items():
            sender.sendto(name, destination)
        return set(received()) == senders.keys()

    for _ in range(2):
        with listening(Inside(pair, app, "web"), 7000) as received:
            until(lambda received=received: all_arrive(received), 20)
        pair.run("restart", "--app", app, "web", "--wait")
    for sender, _ in senders.values():
        sender.close()


def test_a_program_on_a_host_keeps_its_port(pair):
    a, b = pair.hosts["a"], pair.hosts["b"]
    with a.node.entered(), socket.create_server(("", 8022)) as program:
        pair.deploy(who("git", host="b", ports=[ingress(8022)]))
        assert until(lambda: ask_host(b, 8022))[0] == "git"
        until(lambda: "8022/tcp" in str(pair.client.hosts()))
        with b.node.entered(), socket.create_connection((a.address, 8022), timeout=10):
            program.settimeout(10)
            program.accept()[0].close()
    pair.deploy(who("other", host="a"))  # the host has changed its rules since the program stopped
    assert ask_host(a, 8022) == []
    assert until(lambda: ask_host(a, 8022), 90)[0] == "git"


@pytest.mark.parametrize("port", [ingress(4980), ingress(4981, protocol="udp")])
def test_the_clusters_own_ports_are_refused(pair, port):
    with pytest.raises(BadInput, match="the cluster itself uses it"):
        pair.apply(who("thief", ports=[port]))


def test_the_operators_own_docker_rules_apply_to_ingress_ports(pair):
    pair.deploy(who("web", host="b", ports=[ingress(8090)]))
    for host in pair.hosts.values():
        until(lambda host=host: ask_host(host, 8090))
        rule = "DOCKER-USER", "-i", "eth0", "-p", "tcp", "--dport", "8000", "-j", "REJECT"
        host.run("iptables", "-w", "-I", *rule)
        assert ask_host(host, 8090) == []
        host.run("iptables", "-w", "-D", *rule)


def test_a_large_transfer_fits_the_tunnel(pair):
    app = pair.deploy(who("client", host="a"), who("web", host="b"))
    web, client = Inside(pair, app, "web"), Inside(pair, app, "client")
    digest = web.run("head -c 5000000 /dev/urandom | tee /tmp/large | md5sum")
    until(lambda: client.ask("web"))
    assert client.run("wget -qO- http://web:8000/large | md5sum") == digest


def test_the_hosts_ndots_option_does_no_harm(testbed):
    [host] = testbed.add_hosts("a")
    host.run("sh", "-c", "printf 'search svc.example\\noptions ndots:5\\n' >> /etc/resolv.conf")
    testbed.start("a")
    app = testbed.deploy(who("client"), who("web"))
    assert until(lambda: Inside(testbed, app, "client").ask("web"))[0] == "web"


def test_vxlan_joins_the_hosts_that_choose_it_and_wireguard_the_rest(testbed):
    testbed.add_hosts(*"abc")
    testbed.join(
        testbed.launch("a", network="vxlan"),
        testbed.launch("b", role="worker", network="vxlan"),
        testbed.launch("c", role="worker"),
    )
    app = testbed.deploy(*(who(f"on-{name}", host=name) for name in "abc"))
    intruder = Inside(testbed, testbed.deploy(who("intruder", host="a")), "intruder")
    on_a, on_b = Inside(testbed, app, "on-a"), Inside(testbed, app, "on-b")
    for name in "bc":
        assert until(lambda name=name: on_a.ask(f"on-{name}"))[2:] == [name, "1", on_a.address]
    with capture(testbed.hosts["a"]) as frames:
        on_a.run("wget -qO- http://on-b:8000/?trusted; wget -qO- http://on-c:8000/?untrusted")
    assert any(b"?trusted" in frame for frame in frames)
    assert not any(b"?untrusted" in frame for frame in frames)

    # Only a peer's own kernel may send VXLAN frames, though a container sends from its host's
    # address.
    host = testbed.hosts["b"]
    tunnel = host.run("ip", "-4", "-br", "address", "show", "sched-tun-vxlan").split()[2][:-3]
    senders = {b"container": intruder, b"stranger": testbed.hub, b"peer": testbed.hosts["a"].node}
    with listening(on_b, 7000) as received:
        for name, sender in senders.items():
            frame = vxlan_frame(mac_of(tunnel), on_a.address, on_b.address, name)
            send_datagram(sender, frame, (host.address, 4982))
        assert until(received) == [b"peer"]


def vxlan_frame(mac, source, destination, data):
    udp = struct.pack("!HHHH", 7000, 7000, 8 + len(data), 0) + data
    addresses = ip_address(source).packed + ip_address(destination).packed
    header = struct.pack("!BBHHHBBH", 0x45, 0, 20 + len(udp), 0, 0, 64, 17, 0) + addresses
    checksum = 0xFFFF - sum(struct.unpack("!10H", header)) % 0xFFFF
    ip = header[:10] + struct.pack("!H", checksum) + header[12:]
    ethernet = bytes.fromhex(mac.replace(":", "") + "020000000001" + "0800")
    return struct.pack("!II", 0x08000000, 4980 << 8) + ethernet + ip + udp
