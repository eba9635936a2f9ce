"""Works out where a container's imports lead, from its host's view. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from ipaddress import IPv4Network
from typing import NamedTuple

from serviced_sched.model.import_texts import address_at, port_at
from serviced_sched.model.imports import Import, Importer, IndexedPort
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.network_records import NetworkMember, ServiceEndpoints
from serviced_sched.model.task import Protocol, Task
from serviced_sched.runtime.network.import_rules import LOCALHOST, Redirect

# Far from 127.0.0.1, from Docker's DNS on 127.0.0.11, and from the broadcast address.
_VIRTUAL_ADDRESSES = IPv4Network("127.128.0.0/10")
_UNKNOWN = ServiceEndpoints()

_Destination = tuple[str, int]
_Socket = tuple[str, Protocol, int]  # a virtual name, or "" for localhost; the protocol; the port


class Routes(NamedTuple):
    redirects: tuple[Redirect, ...]
    names: dict[str, str]  # each virtual name's loopback address


def importer_of(service: str, index: int, task: Task) -> Importer | None:
    if not task.imports:
        return None
    imports = tuple(each for each in task.imports if each.for_instance in (None, index))
    own_ports = tuple(filter(None, (port_at(port, index) for port in task.own_ports)))
    keeps_ipv6 = any(name.endswith(".disable_ipv6") for name in task.sysctls)
    return Importer(split_key(service)[0], imports, own_ports, keeps_ipv6)


def routes_of(importer: Importer, services: Mapping[str, ServiceEndpoints]) -> Routes:
    balanced: dict[tuple[IndexedPort, Protocol, bool], list[Import]] = defaultdict(list)
    for wanted in importer.imports:
        balanced[wanted.port, wanted.protocol, wanted.each].append(wanted)

    sockets: dict[_Socket, list[_Destination]] = {}
    for imports in balanced.values():
        found: dict[_Socket, list[_Destination]] = defaultdict(list)
        is_only_exporter = len({wanted.service for wanted in imports}) == 1
        for wanted in imports:
            exporter = services.get(service_key(importer.app, wanted.service), _UNKNOWN)
            for index, destinations in _destinations_by_index(wanted, exporter, is_only_exporter):
                for socket in _sockets_for(wanted, index, importer):
                    found[socket] += destinations
        sockets = found | sockets  # the first import keeps a port

    names = _virtual_addresses({name for name, _, _ in sockets if name})
    redirects = (
        Redirect(
            names[name] if name else LOCALHOST, protocol, port, tuple(sorted(set(destinations)))
        )
        for (name, protocol, port), destinations in sockets.items()
    )
    return Routes(tuple(sorted(redirects)), names)


def _sockets_for(wanted: Import, index: int, importer: Importer) -> Iterator[_Socket]:
    if (port := port_at(wanted.port, index)) and port not in importer.own_ports:
        yield "", wanted.protocol, port
    if address := address_at(wanted.address, index):
        yield address[0], wanted.protocol, address[1]


def _destinations_by_index(
    wanted: Import, exporter: ServiceEndpoints, is_only_exporter: bool
) -> Iterator[tuple[int, list[_Destination]]]:
    """Yields each index that has its own port, with its destinations. A plain import has only 0."""
    members = [member for member in exporter.members if wanted.instance in (None, member.index)]
    if wanted.each:
        for member in _one_for_each_index(members):
            yield member.index, _destinations(wanted, [member])
    elif wanted.instance is not None:
        yield 0, _destinations(wanted, _one_for_each_index(members))
    elif isinstance(wanted.target, int) and exporter.hosts and not members:
        yield 0, [(host, wanted.target) for host in exporter.hosts if _is_reachable_ipv4(host)]
    elif isinstance(wanted.target, int) and exporter.address and is_only_exporter:
        yield 0, [(exporter.address, wanted.target)]  # so scaling changes no container's rules
    else:
        yield 0, _destinations(wanted, [each for each in members if each.state == "serving"])


def _is_reachable_ipv4(host: str) -> bool:
    return ":" not in host and not host.startswith("127.")


def _one_for_each_index(members: list[NetworkMember]) -> Iterable[NetworkMember]:
    """Picks the newest that serves, or else the newest, as peers must meet to become healthy."""
    preferred_last = sorted(members, key=lambda member: member.state == "serving")
    return {member.index: member for member in preferred_last}.values()


def _destinations(wanted: Import, members: Iterable[NetworkMember]) -> list[_Destination]:
    return [
        (each.address, port) for each in members if (port := port_at(wanted.target, each.index))
    ]


def _virtual_addresses(names: set[str]) -> dict[str, str]:
    """Gives each name an address by its hash, so that it stays as other names come and go."""
    holders: dict[int, str] = {}
    size = _VIRTUAL_ADDRESSES.num_addresses
    for name in sorted(names):
        position = int.from_bytes(sha256(name.encode()).digest()[:4]) % size
        while holders.setdefault(position, name) != name:
            position = (position + 1) % size
    return {name: str(_VIRTUAL_ADDRESSES[position]) for position, name in holders.items()}
