"""Checks the records of the cluster network. Workers put their values into system commands.

Each check raises ValueError if the value is invalid.
"""

import re
from collections.abc import Iterable

from serviced_sched.model.address_range import SUBNET_SIZE
from serviced_sched.model.names import (
    check_host_name,
    check_name,
    check_stored_name,
    is_dns_name,
    is_host_address,
    split_key,
)
from serviced_sched.model.network import SUBNET_PREFIX, SUBNET_SLOTS, HostNetwork, Subnet
from serviced_sched.model.network_records import Ingress, NetworkRecord, Peer, ServiceEndpoints
from serviced_sched.model.report import HostReport

_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
# The cluster's range never holds loopback, link-local, multicast or reserved addresses.
_FIRST_THREE_OCTETS = rf"(?!0\.|127\.|169\.254\.|22[4-9]\.|2[3-5][0-9]\.)(?:{_OCTET}\.){{3}}"
_ADDRESS = re.compile(_FIRST_THREE_OCTETS + _OCTET)
_SUBNET_STARTS = "|".join(map(str, range(0, 256, SUBNET_SIZE)))
_SUBNET = re.compile(f"{_FIRST_THREE_OCTETS}(?:{_SUBNET_STARTS})/{SUBNET_PREFIX}")
_NETWORK_ID = re.compile(r"(?:@|[A-Za-z0-9][A-Za-z0-9_-]{0,62}\.)[A-Za-z0-9_.-]{1,255}")
_PUBLIC_KEY = re.compile(r"[A-Za-z0-9+/]{43}=")  # 32 bytes
_MAX_PORT = 65535
_PORTS_PER_HOST = 3  # for WireGuard, VXLAN and the host's own DNS


def check_host_network(network: HostNetwork) -> None:
    """The public key is empty if the host could not make one."""
    if network.public_key and not _PUBLIC_KEY.fullmatch(network.public_key):
        raise ValueError("its public key is not a WireGuard key")
    _check_ports([network.port, network.port + _PORTS_PER_HOST - 1])


def check_subnets(subnets: tuple[Subnet, ...]) -> None:
    _check_cidrs([subnet.cidr for subnet in subnets])
    serials = [serial for subnet in subnets for serial in subnet.serials if serial]
    if len(set(serials)) < len(serials):
        raise ValueError("it gives an instance two addresses")
    if any(len(subnet.serials) > SUBNET_SLOTS for subnet in subnets):
        raise ValueError("a subnet in it holds too many instances")
    for group in {subnet.group for subnet in subnets}:
        check_name(group.app)
        if group.service:
            check_stored_name(group.service)
    _check_all(_NETWORK_ID, {name for each in subnets for name in each.networks}, "a network's id")


def check_report(_host: str, report: HostReport) -> None:
    if report.network:
        _check_cidrs(list(report.network.foreign_subnets))


def check_endpoints(service: str, record: ServiceEndpoints) -> None:
    check_service_key(service)
    members = record.members
    _check_all(_ADDRESS, [record.address] if record.address else (), "a cluster address")
    _check_all(_ADDRESS, (member.address for member in members), "a cluster address")
    for host in {member.host for member in members}:
        check_host_name(host)
    for ingress in {member.ingress for member in members}:
        _check_ports(port for published, _, target in ingress for port in (published, target))
    _check_dns_names(name for member in members for name in member.names)
    _check_ports(port for port, _ in record.ports)
    for address in record.hosts:
        _check_host_address(address)


def check_network(network: str, record: NetworkRecord) -> None:
    _check_all(_NETWORK_ID, [network], "a network's id")
    for host in record.subnets:
        check_host_name(host)
    _check_cidrs([cidr for cidrs in record.subnets.values() for cidr in cidrs])
    for service, aliases in record.services.items():
        check_service_key(service)
        _check_dns_names(aliases)


def check_peer(host: str, peer: Peer) -> None:
    check_host_name(host)
    _check_host_address(peer.address)
    _check_all(_ADDRESS, [peer.tunnel_address], "a cluster address")
    _check_all(_PUBLIC_KEY, [peer.network.public_key], "a WireGuard key")
    check_host_network(peer.network)


def check_ingress(_name: str, record: Ingress) -> None:
    _check_ports(port.published for port in record.ports)
    if len({(port.published, port.protocol) for port in record.ports}) < len(record.ports):
        raise ValueError("it holds a port twice")
    for service in {port.service for port in record.ports}:
        check_service_key(service)
    for host in record.hosts:
        check_host_name(host)


def _check_all(pattern: re.Pattern[str], texts: Iterable[str], what: str) -> None:
    for text in texts:
        if not pattern.fullmatch(text):
            raise ValueError(f"{text!r} is not {what}")


def _check_cidrs(cidrs: list[str]) -> None:
    _check_all(_SUBNET, cidrs, "a subnet of the cluster network")
    if len(set(cidrs)) < len(cidrs):
        raise ValueError("it holds a subnet twice")


def _check_ports(ports: Iterable[int]) -> None:
    if not all(0 < port <= _MAX_PORT for port in ports):
        raise ValueError("a port in it is out of range")


def check_service_key(key: str) -> None:
    app, name = split_key(key)
    check_name(app)
    check_stored_name(name)


def _check_dns_names(names: Iterable[str]) -> None:
    for name in names:
        if not is_dns_name(name):
            raise ValueError(f"{name!r} is not a DNS name")


def _check_host_address(address: str) -> None:
    if not is_host_address(address):
        raise ValueError(f"{address!r} is neither an IP address nor a host's name")
