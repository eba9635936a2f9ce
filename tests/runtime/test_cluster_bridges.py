"""Containers with a cluster address, on a Docker daemon that has a network namespace of its own."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from docker.types import IPAMConfig, IPAMPool
from msgspec.structs import replace

from serviced_sched.model.container_options import ContainerOptions
from serviced_sched.model.network import Attachment
from serviced_sched.model.report import Endpoint
from serviced_sched.model.task import Port
from serviced_sched.runtime.interface import RuntimeFailure
from tests.runtime.benches import OTHER, WEB
from tests.support.fake_runtime import FakeRuntime
from tests.support.testbed import source_tree

SUBNET, GATEWAY, DEVICE = "10.192.32.8/29", "10.192.32.9", "sched-0ac02008"
FIRST, SECOND = Attachment("10.192.32.10", 1380), Attachment("10.192.32.13", 1380)


@pytest.fixture(params=["on_own_host", "in_memory"])
def bench(request, own_host):
    return request.getfixturevalue(request.param)


def networks(bench):
    return bench.api.networks(filters={"label": "serviced-sched.subnet"})


def kill(bench, ref=WEB):
    if isinstance(bench.runtime, FakeRuntime):
        bench.runtime.crash(ref)
    else:
        bench.api.kill(bench.seen(ref).id)
    return bench.exited(ref)


class TestContract:
    def test_a_container_has_its_address_in_every_run(self, bench):
        bench.run(attachment=SECOND)
        first = bench.seen().link
        assert (first.address, first.gateway, first.is_local) == (SECOND.address, GATEWAY, False)
        assert kill(bench).link is None
        bench.run(attachment=SECOND)
        second = bench.seen().link
        assert (second._replace(pid=first.pid), second.pid != first.pid) == (first, True)

    def test_a_container_on_a_local_bridge_stays_there(self, bench):
        bench.run()
        first = kill(bench)
        bench.run(attachment=FIRST)
        again = bench.seen()
        assert (again.id, again.link.is_local) == (first.id, True)
        assert again.link.address != FIRST.address

    def test_an_ingress_port_is_an_endpoint(self, bench):
        bench.run(attachment=FIRST, ports=(Port(80, 8000, ingress=True),))
        assert bench.new_runtime().observe()[0].endpoints == (Endpoint(80, 8000, ingress=True),)

    @pytest.mark.parametrize("mode", ["host", "none"])
    def test_a_container_without_a_bridge_has_no_link(self, bench, mode):
        bench.run(network_mode=mode)
        assert (bench.seen().state, bench.seen().link) == ("running", None)


def test_a_subnet_is_one_network_that_is_removed_with_its_last_container(on_own_host, own_host):
    bench, ports = on_own_host, (Port(80, 8000, ingress=True), Port(81, 8001))
    with ThreadPoolExecutor() as pool:
        other = pool.submit(bench.run, ref=OTHER, attachment=SECOND)
        bench.run(attachment=FIRST, ports=ports, container=ContainerOptions(dns=("192.0.2.9",)))
        other.result()
    [network] = networks(bench)
    assert (network["Internal"], network["EnableIPv6"]) == (False, False)
    assert f"inet {GATEWAY}/29" in own_host.run("ip", "address", "show", DEVICE)
    assert bench.shell("cat /sys/class/net/eth0/mtu; ls /sys/class/net") == "1380\neth0\nlo\n"
    assert FIRST.address in own_host.run("nsenter", f"-t{bench.seen().link.pid}", "-n", "ip", "a")
    assert f"-s {SUBNET} ! -o {DEVICE} -j MASQUERADE" in own_host.run("iptables-save")
    assert f"-i {DEVICE} -o {DEVICE} -j DROP" in own_host.run("iptables-save")

    container = bench.api.inspect_container(bench.seen().id)
    assert list(container["HostConfig"]["PortBindings"]) == ["81/tcp"]
    assert container["HostConfig"]["Dns"] == [GATEWAY, "192.0.2.9"]
    assert "web" not in (container["NetworkSettings"]["Networks"][network["Name"]]["Aliases"] or ())
    assert [port.published for port in bench.seen().endpoints] == [8000, 8001]

    kill(bench, OTHER)
    bench.runtime.remove(WEB)
    assert len(networks(bench)) == 1
    bench.runtime.remove(OTHER)
    assert networks(bench) == []


@pytest.mark.full
def test_a_container_of_the_previous_release_has_a_local_link_and_keeps_it(on_own_host, tmp_path):
    bench = on_own_host
    script = f"""
from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import CopyRef
task = Task(image={bench.task().image!r})
DockerRuntime({bench.cluster!r}, {bench.host!r}, "127.0.0.1").start({WEB!r}, task)
"""
    subprocess.run([sys.executable, "-c", script], cwd=source_tree("5c49b3b", tmp_path), check=True)
    first = bench.seen()
    assert "serviced-sched.group" not in bench.api.inspect_container(first.id)["Config"]["Labels"]
    assert first.link.is_local
    assert f"default via {first.link.gateway} " in bench.shell("ip route")
    kill(bench)
    bench.run(attachment=FIRST)
    assert (bench.seen().id, bench.seen().link.is_local) == (first.id, True)
    bench.runtime.remove(WEB)
    assert bench.api.networks(filters={"label": f"serviced-sched.cluster={bench.cluster}"}) == []


def test_a_pruned_network_is_joined_again_at_the_same_address(on_own_host):
    on_own_host.run(attachment=SECOND)
    first = kill(on_own_host)
    on_own_host.api.prune_networks()
    assert networks(on_own_host) == []
    on_own_host.run(attachment=SECOND)
    assert (on_own_host.seen().id, on_own_host.seen().link.address) == (first.id, SECOND.address)


@pytest.mark.full
@pytest.mark.parametrize("cluster", [None, "earlier"])
def test_a_leftover_network_is_replaced(on_own_host, own_host, cluster):
    bench = on_own_host
    bench.new_runtime(cluster).start(WEB, bench.task(attachment=FIRST))
    bench.api.remove_container(bench.api.containers()[0]["Id"], force=True)
    bench.run(attachment=Attachment(FIRST.address, 1300, internal=True))
    assert bench.shell("cat /sys/class/net/eth0/mtu") == "1300\n"
    assert [network["Internal"] for network in networks(bench)] == [False]
    assert f"-s {SUBNET} ! -o {DEVICE} -j MASQUERADE" not in own_host.run("iptables-save")


@pytest.mark.full
def test_a_network_in_use_keeps_its_mtu_but_is_refused_for_an_internal_container(on_own_host):
    on_own_host.run(attachment=FIRST)
    with pytest.raises(RuntimeFailure, match="another Docker network uses the addresses"):
        on_own_host.run(ref=OTHER, attachment=replace(SECOND, internal=True))
    on_own_host.run(ref=OTHER, attachment=replace(SECOND, mtu=1400))
    assert on_own_host.shell("cat /sys/class/net/eth0/mtu", OTHER) == "1380\n"


@pytest.mark.full
def test_somebody_elses_network_is_named_and_left_alone(on_own_host):
    api = on_own_host.api
    api.create_network("theirs", ipam=IPAMConfig(pool_configs=[IPAMPool("10.192.32.0/24")]))
    with pytest.raises(RuntimeFailure, match=f"uses the addresses {SUBNET}.*: theirs"):
        on_own_host.run(attachment=FIRST)
    api.remove_network("theirs")


@pytest.mark.full
def test_the_next_agent_removes_a_network_that_was_left_empty(on_own_host):
    on_own_host.run(attachment=FIRST)
    on_own_host.api.remove_container(on_own_host.seen().id, force=True)
    on_own_host.new_runtime().observe()
    assert networks(on_own_host) == []


@pytest.mark.full
@pytest.mark.parametrize(("own", "options"), [((), "edns0"), (("attempts:3",), "attempts:3")])
def test_the_hosts_ndots_is_not_inherited(on_own_host, with_ndots, own, options):
    on_own_host.run(attachment=FIRST, container=ContainerOptions(dns_opt=own))
    settings = on_own_host.shell("cat /etc/resolv.conf")
    found = re.findall(r"^(?:search|options) (.*)", settings, re.MULTILINE)
    assert found == ["pod.test", f"{options} ndots:0"]
