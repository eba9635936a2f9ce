"""Builds the host's nftables table, as a pure function of its view.

The fixed chains hold the policy. Whatever depends on containers and services is in sets, or in a
small chain for each service, ingress port and group, so a change rewrites little.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from ipaddress import IPv4Network

from serviced_sched.model.network import OWN_DEVICES, SUBNET_PREFIX, Group, subnet_of
from serviced_sched.model.network_paths import PROBE_MAGIC
from serviced_sched.model.network_view import HostView, NetworkSettings
from serviced_sched.runtime.network.kernel_state import TUNNEL_DEVICES
from serviced_sched.runtime.network.nftables import Chain, Elements, Table
from serviced_sched.runtime.network.routing import Targets, cluster_addresses

# These packet marks tell our rules in iptables what this table has allowed. They are set just
# before iptables filters a packet, and cleared before it leaves the host.
INSIDE_MARK = 0x20  # between containers
EDGE_MARK = 0x40  # from or to the outside; the operator's DOCKER-USER rules see it first
MARKS = INSIDE_MARK | EDGE_MARK

_OWN, _TUNNEL = f'"{OWN_DEVICES}*"', f'"{TUNNEL_DEVICES}*"'
_SUBNET_MASK = IPv4Network(f"0.0.0.0/{SUBNET_PREFIX}").netmask
_PORTS = "meta l4proto { tcp, udp } th dport"
# A connection to an ingress port, or to a port that Docker publishes.
_PUBLISHED = "ct status dnat ct original ip daddr != @virtual"
_NO_PROBE = f"@th,64,32 != {PROBE_MAGIC}"  # any host may test the path; the tunnel ignores probes
_ADDRESS = "ipv4_addr"


def build_ruleset(
    view: HostView,
    settings: NetworkSettings,
    targets: Targets,
    host_routes: Sequence[IPv4Network] = (),
    docker_bridges: Sequence[str] = (),
    has_tunnel_worked: bool = True,
) -> Table:
    table = Table(chains=_filter_chains(settings) | _nat_chains(view, settings))
    pages = dict.fromkeys(map(str, cluster_addresses(view, host_routes)), "")
    table.sets["cluster"] = Elements(_ADDRESS, pages, has_ranges=True)
    table.sets["docker-bridges"] = _set("ifname", (f'"{name}"' for name in docker_bridges))
    peers = (view.address_of(p) for p in view.peers.values() if p.network.kind == "vxlan")
    senders = (address for address in peers if address and ":" not in address)
    table.sets["vxlan-peers"] = _set(_ADDRESS, senders)
    _add_containers(table, view, has_tunnel_worked)
    _add_groups(table, view)
    _add_services(table, view, targets)
    _add_ingress(table, view, targets)
    return table


def _filter_chains(settings: NetworkSettings) -> dict[str, Chain]:
    is_vxlan = settings.kind == "vxlan"
    # VXLAN has no authentication, so only the peers' own kernels may send to its port.
    vxlan = f"udp dport {settings.vxlan_port}"
    only_peers = [
        f"{vxlan} ip saddr @vxlan-peers iifname != @docker-bridges accept",
        f"{vxlan} {_NO_PROBE} drop",
    ]
    dns = f"{_PORTS} {settings.dns_port}"
    clear = f"meta mark & {MARKS} != 0 meta mark set meta mark & {~MARKS & 0xFFFFFFFF}"
    return {
        "check-source": _chain(
            "filter hook prerouting priority -301",
            # `route_localnet` is on for these devices, so that ingress ports answer on localhost.
            f"ip daddr 127.0.0.0/8 iifname {_OWN} drop",
            # WireGuard checks its peers' sources, and VXLAN's peers are trusted to check their own.
            f"iifname {_TUNNEL} accept",
            f"iifname {_OWN} fib saddr . iif oif exists accept",
            f"iifname {_OWN} drop",
            'ip saddr @cluster iifname != "lo" drop',
            "ip saddr @containers fib saddr . iif oif missing drop",
        ),
        "to-host": _chain(
            "filter hook input priority -1",
            *(only_peers if is_vxlan else []),
            f"{dns} ip saddr @containers {_accept(INSIDE_MARK)}",
            "ct state established,related accept",
            f"{dns} drop",
            f"iifname {_TUNNEL} icmp type echo-request accept",
            f"iifname {_TUNNEL} drop",
            "ip saddr @internal drop",
        ),
        "through-host": _chain(
            "filter hook forward priority -1",
            # Nearly every packet ends here.
            f"ct state established iifname {_OWN} oifname {_OWN} {_accept(INSIDE_MARK)}",
            *([f"{vxlan} drop"] if is_vxlan else []),
            f"iifname != {_OWN} oifname != {_OWN} ip saddr != @containers "
            "ip daddr != @containers accept",
            f"oifname {_TUNNEL} tcp flags syn tcp option maxseg size set rt mtu",
            "ct state established,related goto allowed",
            "ct state invalid drop",
            f"iifname {_TUNNEL} ip saddr @containers drop",
            "ip daddr @stopped meta l4proto tcp reject with tcp reset",
            "ip daddr @stopped reject",
            f"{_PUBLISHED} ip saddr != @internal goto allowed",
            f"iifname {_TUNNEL} ip daddr . meta l4proto . th dport @ingress-targets goto allowed",
            "ip saddr vmap @senders",
            f"iifname {_TUNNEL} ip daddr vmap @receivers",
            "drop",
        ),
        "allowed": _chain(
            "",
            f"iifname != {_OWN} iifname != @docker-bridges {_accept(EDGE_MARK)}",
            f"oifname != {_OWN} oifname != @docker-bridges {_accept(EDGE_MARK)}",
            _accept(INSIDE_MARK),
        ),
        "to-outside": _chain(
            "",
            f"oifname {_OWN} drop",
            "ip daddr @containers drop",
            _accept(EDGE_MARK),
        ),
        "leaving": _chain(
            "filter hook postrouting priority 0",
            clear,
            # Routes vanish with their tunnel, and packets would then take the default route.
            f'oifname != {_OWN} oifname != "lo" ip daddr @cluster drop',
        ),
    }


def _nat_chains(view: HostView, settings: NetworkSettings) -> dict[str, Chain]:
    """Each of these chains runs just before Docker's on the same hook, and so overrides it."""
    is_bound = settings.publish_address not in ("", "0.0.0.0", "::")
    own = f"ip daddr {settings.publish_address}" if is_bound else "fib daddr type local"
    ingress = [f"{own} meta l4proto . th dport vmap @ingress"]
    if is_bound and ":" in settings.publish_address:
        ingress = []
    forwarded = f"{_PUBLISHED} oifname {_TUNNEL} snat to {view.tunnel_address} fully-random"
    return {
        "destination": _chain(
            "nat hook prerouting priority -101",
            f"ip saddr . ip daddr @name-servers {_PORTS} 53 redirect to :{settings.dns_port}",
            "ip saddr @containers ip daddr vmap @services",
            "dnat to ip daddr map @own-addresses",
            *ingress,
        ),
        "destination-from-host": _chain("nat hook output priority -101", *ingress),
        "source": _chain(
            "nat hook postrouting priority 99",
            "ip saddr . ip daddr @itself masquerade",
            *([forwarded] if view.tunnel_address else []),
            f"{_PUBLISHED} ip saddr @containers ip daddr @containers masquerade",
            f"oifname {_OWN} ip saddr 127.0.0.0/8 masquerade",
            "ct original ip daddr @cluster snat to ip saddr map @cluster-addresses",
            # This keeps the real address, which Docker would masquerade.
            "ct original ip daddr @cluster ip saddr @containers snat to ip saddr",
            # Docker has this rule too, but does not restore it after a flush.
            f"ip saddr @cluster ip saddr @containers oifname != {_OWN} masquerade",
        ),
    }


def _add_containers(table: Table, view: HostView, has_tunnel_worked: bool) -> None:
    containers, pair = view.containers, f"{_ADDRESS} . {_ADDRESS}"
    translated = {each.address: each.own_address for each in containers if each.own_address}
    # A container on a local bridge keeps using the agent's DNS, and so published ports, until the
    # cluster network can take over. So an upgrade behind a closed firewall breaks nothing.
    usable = {
        name
        for name, network in view.networks.items()
        if has_tunnel_worked or network.subnets.keys() <= {view.host}
    }
    dns_clients = (c for c in containers if not c.own_address or set(c.group.networks) <= usable)
    table.sets |= {
        "containers": _set(_ADDRESS, (each.real_address for each in containers)),
        "internal": _set(_ADDRESS, (c.real_address for c in containers if c.group.internal)),
        "itself": _set(pair, (f"{c.real_address} . {c.real_address}" for c in containers)),
        "name-servers": _set(pair, (f"{c.real_address} . {c.name_server}" for c in dns_clients)),
        "own-addresses": Elements(f"{_ADDRESS} : {_ADDRESS}", translated),
        "cluster-addresses": Elements(
            f"{_ADDRESS} : {_ADDRESS}", {own: address for address, own in translated.items()}
        ),
    }


def _add_groups(table: Table, view: HostView) -> None:
    """Adds the isolation rules. Both hosts check a connection, so one stale view opens nothing."""
    subnets: dict[str, set[str]] = {}
    for each in view.containers:
        for network in each.group.networks:
            own = {subnet_of(each.address), subnet_of(each.real_address)}
            subnets.setdefault(network, set()).update(own)
    for network, members in subnets.items():
        if record := view.networks.get(network):
            for host, remote in record.subnets.items():
                if host != view.host:
                    members.update(remote)
    # A subnet that has just passed to another group here may still be listed for another host.
    allowed: dict[str, set[str]] = {}  # by own subnet: the networks that all its containers are on
    for each in view.containers:
        subnet, networks = subnet_of(each.address), set(each.group.networks)
        allowed[subnet] = allowed.get(subnet, networks) & networks
    for network, members in subnets.items():
        kept = (subnet for subnet in members if subnet not in allowed or network in allowed[subnet])
        bases = sorted(subnet.partition("/")[0] for subnet in kept)
        table.sets[_network_set(network)] = _set(_ADDRESS, bases)

    senders, receivers = {}, {}
    for each in view.containers:
        name = _group_name(each.group)
        senders[each.real_address] = f"goto from-{name}"
        receivers[each.real_address] = f"goto to-{name}"
        if f"from-{name}" not in table.chains:
            otherwise = "drop" if each.group.internal else "goto to-outside"
            table.chains[f"from-{name}"] = _chain(
                "", *_allow_shared_networks(each.group, "daddr"), otherwise
            )
            table.chains[f"to-{name}"] = _chain(
                "", *_allow_shared_networks(each.group, "saddr"), "drop"
            )
    table.sets["senders"] = Elements(f"{_ADDRESS} : verdict", senders)
    table.sets["receivers"] = Elements(f"{_ADDRESS} : verdict", receivers)


def _allow_shared_networks(group: Group, end: str) -> list[str]:
    return [f"ip {end} & {_SUBNET_MASK} @{_network_set(n)} goto allowed" for n in group.networks]


def _add_services(table: Table, view: HostView, targets: Targets) -> None:
    """Adds the load balancing for each service's address.

    If a service has instances but none that serves, its packets are dropped, so that clients retry.
    """
    verdicts = {}
    for address, instances in targets.services.items():
        if instances:
            verdicts[address] = f"goto service-{address}"
            table.chains[f"service-{address}"] = _chain("", f"dnat to {_round_robin(instances)}")
    stopped = (
        each.address
        for each in view.endpoints.values()
        if each.address in targets.services and not each.members
    )
    table.sets |= {
        "services": Elements(f"{_ADDRESS} : verdict", verdicts),
        "stopped": _set(_ADDRESS, stopped),
        "virtual": _set(_ADDRESS, [*targets.services, *table.sets["own-addresses"].values]),
    }


def _add_ingress(table: Table, view: HostView, targets: Targets) -> None:
    verdicts = {}
    for (port, protocol), instances in targets.ingress.items():
        name, choices = f"ingress-{protocol}-{port}", [f"{a} . {p}" for a, p in instances]
        verdicts[f"{protocol} . {port}"] = f"goto {name}"
        rule = (
            f"meta l4proto {protocol} dnat ip addr . port to {_round_robin(choices, as_map=True)}"
        )
        table.chains[name] = _chain("", rule)
    real = {each.address: each.real_address for each in view.containers}
    # This includes instances that do not serve, as another host may not know that one is stopping.
    offered = (
        f"{real[member.address]} . {protocol} . {target}"
        for service in {each.service for each in view.containers} & view.endpoints.keys()
        for member in view.endpoints[service].members
        if member.address in real
        for _, protocol, target in member.ingress
    )
    port_type = "inet_proto . inet_service"
    table.sets["ingress"] = Elements(f"{port_type} : verdict", verdicts)
    table.sets["ingress-targets"] = _set(f"{_ADDRESS} . {port_type}", offered)


def _round_robin(choices: Sequence[str], *, as_map: bool = False) -> str:
    if len(choices) == 1 and not as_map:
        return choices[0]
    numbered = ", ".join(f"{number} : {choice}" for number, choice in enumerate(choices))
    return f"numgen inc mod {len(choices)} map {{ {numbered} }}"


def _accept(mark: int) -> str:
    return f"meta mark set meta mark | {mark} accept"


def _chain(hook: str, *rules: str) -> Chain:
    return Chain(rules, hook and f"type {hook}")


def _set(kind: str, keys: Iterable[str]) -> Elements:
    return Elements(kind, dict.fromkeys(keys, ""))


def _network_set(network: str) -> str:
    return f"network-{_digest(network)}"


def _group_name(group: Group) -> str:
    return f"group-{_digest(repr((group.networks, group.internal)))}"


def _digest(text: str) -> str:
    """Hashes a name, so that names from users never appear in a rule."""
    return sha256(text.encode()).hexdigest()[:24]
