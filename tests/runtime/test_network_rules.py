"""A host's rules, loaded into the kernel of a network namespace."""

import json
import random
import subprocess
from ipaddress import IPv4Network

import pytest
from msgspec.structs import replace

from serviced_sched.model.network import subnet_of
from serviced_sched.model.network_records import IngressPort, NetworkRecord, ServiceEndpoints
from serviced_sched.model.network_view import HostView, NetworkSettings
from serviced_sched.runtime.network import iptables
from serviced_sched.runtime.network.nftables import Nftables, changes
from serviced_sched.runtime.network.routing import cluster_addresses, targets_of
from serviced_sched.runtime.network.ruleset import build_ruleset
from tests.support.network import Network
from tests.support.network_views import container, member, peer


@pytest.fixture
def namespace():
    with Network() as network, network.add("host").entered():
        yield


def random_view(rng):
    containers, networks, endpoints, ingress = [], {}, {}, []
    for number in rng.sample(range(1, 7), rng.randint(0, 5)):
        app, page = f"app{number}", rng.choice(["10.192", "10.193", "10.64"])
        own = {"own_address": f"172.18.{number}.2"} if rng.random() < 0.3 else {}
        internal = rng.random() < 0.3
        containers.append(container(f"{page}.{number}.2", app, [f"{app}.net"], internal, **own))
        offer = ((8000 + number, rng.choice(["tcp", "udp"]), 80),)
        members = tuple(
            member(n, f"{page}.{100 + number}.{2 + n}", serving=rng.random() < 0.8, ingress=offer)
            for n in range(rng.randint(0, 4))
        )
        subnets = {"b": tuple({subnet_of(each.address) for each in members})}
        networks[f"{app}.net"] = NetworkRecord(subnets, {f"{app}.web": ()})
        endpoints[f"{app}.web"] = ServiceEndpoints(f"{page}.0.{100 + number}", members)
        if rng.random() < 0.5:
            ingress.append(IngressPort(*offer[0][:2], f"{app}.web"))
    peers = {"a": peer(1), "b": peer(2, "vxlan")}
    view = HostView("c", "a", containers=tuple(containers), networks=networks, peers=peers)
    return replace(view, endpoints=endpoints, ingress=tuple(ingress))


def table_of(view):
    return build_ruleset(view, NetworkSettings("vxlan"), targets_of(view))


def loaded():
    """Returns the kernel's ruleset, in a form that does not depend on the order of additions."""
    entries = json.loads(subprocess.check_output(["nft", "-j", "list", "ruleset"]))["nftables"]
    parts = [part for entry in entries for part in entry.values()]
    for part in parts:
        part.pop("handle", None)
        part.get("elem", []).sort(key=str)
    return sorted(parts, key=lambda part: (part.get("chain", ""), part.get("name", "")))


def test_changing_the_table_gives_the_same_as_loading_it_whole(namespace):
    rng, nftables = random.Random(1), Nftables()
    nftables.apply(table_of(HostView()))
    for _ in range(12):
        table = table_of(random_view(rng))
        assert not nftables.apply(table), "the change was refused, and the table loaded whole"
        assert nftables.check()
        changed = loaded()
        Nftables().apply(table)
        assert changed == loaded()


def test_a_change_of_health_rewrites_one_chain():
    def view(serving):
        members = member(0, "10.192.40.2"), member(1, "10.192.40.3", serving=serving)
        return HostView(
            host="a",
            containers=(container("10.192.32.2"),),
            networks={"shop.default": NetworkRecord({"b": ("10.192.40.0/29",)}, {"shop.web": ()})},
            endpoints={"shop.web": ServiceEndpoints("10.192.1.1", members)},
            peers={"b": peer(2)},
        )

    assert list(changes(table_of(view(True)), table_of(view(False)))) == [
        "flush chain ip serviced-sched service-10.192.1.1",
        "add rule ip serviced-sched service-10.192.1.1 dnat to 10.192.40.2",
    ]


def test_only_the_pages_in_use_are_kept_from_the_hosts_other_networks():
    view = HostView(containers=(container("10.192.32.2"), container("10.64.0.2")))
    assert list(map(str, cluster_addresses(view, []))) == ["10.64.0.0/29", "10.192.0.0/16"]
    routes = [IPv4Network("10.192.200.0/24")]
    assert list(map(str, cluster_addresses(view, routes))) == ["10.64.0.0/29", "10.192.32.0/29"]


def test_our_iptables_rules_come_after_the_operators_and_are_removed_completely(namespace):
    def listed():
        return subprocess.check_output(["iptables", "-S"], text=True).splitlines()

    for rule in "-N DOCKER-USER", "-A FORWARD -j DOCKER-USER", "-A FORWARD -j REJECT":
        subprocess.run(["iptables", *rule.split()], check=True)
    before = listed()
    for _ in range(2):
        iptables.ensure_rules()
    forward = [line.split("-j ")[1].split()[0] for line in listed() if "-A FORWARD" in line]
    assert (forward, len(listed())) == (["DOCKER-USER", "ACCEPT", "REJECT"], len(before) + 3)
    iptables.remove_rules()
    assert listed() == before
