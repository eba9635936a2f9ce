"""Checks that a network range can work, and that it has an address for each new service."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from ipaddress import IPv4Network

from serviced_sched.model.address_range import AddressPool, capacity, parse_range
from serviced_sched.model.errors import Blocked
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.planning.network.endpoints import needs_stable_address


def host_routes(snapshot: Snapshot) -> Iterator[tuple[str, IPv4Network]]:
    """Yields each host's name with each of its routes.

    Default routes are left out, because they overlap every range.
    """
    for name, host in sorted(snapshot.hosts.items()):
        report = snapshot.reports.get(name)
        if not (report and report.network) or host.is_dead:
            continue
        for text in report.network.routes:
            with suppress(ValueError):  # An IPv6 route cannot overlap the range.
                if (route := IPv4Network(text, strict=False)).prefixlen:
                    yield name, route


def check_range(snapshot: Snapshot, network_range: str) -> None:
    """Raises Blocked unless the cluster could move to this range."""
    network = parse_range(network_range)
    for host, route in host_routes(snapshot):
        if route.overlaps(network):
            raise Blocked(
                f"{network_range} overlaps the route {route} of host {host}, so nothing was "
                "changed; choose a range that no host uses"
            )
    if not (hosts := sum(1 for host in snapshot.hosts.values() if host.network)):
        return
    services = sum(map(needs_stable_address, snapshot.services.values()))
    subnets = sum(len(document.subnets or ()) for document in snapshot.host_assignments.values())
    if hosts + services > (addresses := capacity(network_range, "singles")):
        raise Blocked(
            f"{network_range} has {addresses:,} addresses for hosts and services, and the cluster "
            f"has {counted(hosts, 'host')} and {counted(services, 'service')}, so nothing was "
            "changed; choose a larger range"
        )
    if subnets > (limit := capacity(network_range, "subnets")):
        raise Blocked(
            f"{network_range} has {limit:,} subnets, and the cluster's containers use {subnets:,}, "
            "so nothing was changed; choose a larger range"
        )


def check_stable_addresses(before: Snapshot, after: Snapshot, edited: Collection[Service]) -> None:
    """Raises Blocked if one of the edited services would be left with no stable address."""
    network_range = after.settings.network_range
    if 2 * (len(after.services) + len(after.hosts)) <= capacity(network_range, "singles"):
        return  # The other half is a margin for the subnets of an earlier range.
    new = [
        service
        for service in filter(needs_stable_address, edited)
        if not ((old := before.services.get(service.key)) and needs_stable_address(old))
    ]
    hosts = [host for host in after.hosts.values() if host.network and not host.is_dead]
    if not (new and hosts):
        return
    pool = AddressPool(network_range, "singles")
    pool.mark_taken(after.single_addresses())
    pool.mark_taken(s.cidr for each in after.host_assignments.values() for s in each.subnets or ())
    addressed = {key for key, record in after.endpoints.items() if record.address}
    wanted = sum(host.name not in after.peers for host in hosts)
    wanted += sum(needs_stable_address(s) for k, s in after.services.items() if k not in addressed)
    if wanted > pool.free:
        left = max(pool.free - (wanted - len(new)), 0)
        raise Blocked(
            f"the network range {network_range} has stable addresses for only {left:,} of "
            f"{counted(len(new), 'new service')}, so nothing was changed; remove services, or "
            "choose a larger range with `config set network-range`"
        )
