"""Works out from a host's view where its traffic goes. Rules, routes and flows all use this."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import IPv4Network, collapse_addresses
from typing import NamedTuple

from serviced_sched.model.network import PAGE_PREFIX, subnet_of
from serviced_sched.model.network_records import NetworkMember
from serviced_sched.model.network_view import HostView
from serviced_sched.model.task import Protocol

PortKey = tuple[int, Protocol]


class Targets(NamedTuple):
    """The instances behind each address and port. Local containers have their real addresses."""

    services: dict[str, list[str]]  # by stable address
    ingress: dict[PortKey, list[tuple[str, int]]]  # by published port


def targets_of(view: HostView, taken_ports: Collection[PortKey] = ()) -> Targets:
    """Returns the targets, leaving out the ingress ports that a program on this host has taken."""
    real = {each.address: each.real_address for each in view.containers}

    def serving(service: str) -> list[NetworkMember]:
        members = view.endpoints[service].members if service in view.endpoints else ()
        known = (m for m in members if m.address in real or _is_remote(m, view))
        return [member for member in known if member.state == "serving"]

    on_own_networks = {key for network in view.networks.values() for key in network.services}
    services = {
        endpoints.address: [real.get(member.address, member.address) for member in serving(key)]
        for key, endpoints in view.endpoints.items()
        if endpoints.address and key in on_own_networks
    }
    ingress = {}
    for port in view.ingress:
        instances = [
            (member.address, target)
            for member in serving(port.service)
            for published, protocol, target in member.ingress
            if (published, protocol) == (port.published, port.protocol)
        ]
        local = [(real[address], target) for address, target in instances if address in real]
        # Without a tunnel address, an instance on another host would have no address to reply to.
        chosen = local or (instances if view.tunnel_address else [])
        if chosen and (port.published, port.protocol) not in taken_ports:
            ingress[port.published, port.protocol] = chosen
    return Targets(services, ingress)


def routes_by_peer(view: HostView) -> dict[str, list[str]]:
    """Returns the subnets and the tunnel address that this host reaches through each peer."""
    owners: dict[str, str] = {}
    for port in view.ingress:
        if port.service in view.endpoints:
            for member in view.endpoints[port.service].members:
                owners[subnet_of(member.address)] = member.host
    for network in view.networks.values():
        for host, subnets in network.subnets.items():
            owners |= dict.fromkeys(subnets, host)
    owners |= {f"{peer.tunnel_address}/32": host for host, peer in view.peers.items()}
    # The host's own assignments are newer than any of the network's records.
    owners |= {subnet_of(each.address): view.host for each in view.containers}
    routes = defaultdict(list)
    for subnet, host in sorted(owners.items()):
        if host != view.host and host in view.peers:
            routes[host].append(subnet)
    return dict(routes)


def cluster_addresses(view: HostView, host_routes: Sequence[IPv4Network]) -> list[IPv4Network]:
    """Returns the addresses that must never leave this host outside a tunnel.

    They are whole pages of the range, so they also cover instances that have gone, and those of
    other apps. For an address of an earlier range, or in a page that overlaps one of the host's
    routes, only its subnet is included.
    """
    whole, found = IPv4Network(view.range), set[IPv4Network]()
    is_free: dict[IPv4Network, bool] = {}
    for subnet in map(IPv4Network, set(_known_subnets(view))):
        page = subnet.supernet(new_prefix=max(PAGE_PREFIX, whole.prefixlen))
        if page not in is_free:
            is_free[page] = page.subnet_of(whole) and not overlapping_route(page, host_routes)
        found.add(page if is_free[page] else subnet)
    return list(collapse_addresses(found))


def overlapping_route(addresses: IPv4Network, routes: Iterable[IPv4Network]) -> IPv4Network | None:
    return next((route for route in routes if route.overlaps(addresses)), None)


def _known_subnets(view: HostView) -> Iterator[str]:
    yield from (subnet_of(each.address) for each in view.containers)
    yield from (f"{peer.tunnel_address}/32" for peer in view.peers.values())
    for endpoints in view.endpoints.values():
        if endpoints.address:
            yield f"{endpoints.address}/32"
    for subnets in routes_by_peer(view).values():
        yield from subnets


def _is_remote(member: NetworkMember, view: HostView) -> bool:
    return member.host != view.host and member.host in view.peers
