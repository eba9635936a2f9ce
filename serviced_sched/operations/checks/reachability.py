"""Warnings of services that could not reach a peer that they name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from serviced_sched.model.endpoints import is_loopback
from serviced_sched.model.names import service_key
from serviced_sched.model.network import NETWORK_FAULT
from serviced_sched.model.service import BY_HOST, PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task
from serviced_sched.placement.rules.affinity import target_of
from serviced_sched.placement.usage.shared_mounts import common_mounts

# A bare word is too often a user or a database, so a name counts only where it must be a host: in a
# URL, before a port, or as the value of a variable like DB_HOST.
_WORD = re.compile(r"(?P<url>//|@)?(?P<name>[\w.-]+)(?::(?P<port>[0-9]{1,5})\b(?![.:@]))?")
_HOST_VARIABLE = re.compile(r"(HOST|HOSTNAME|SERVER|ADDR|ADDRESS)S?$", re.IGNORECASE)
_MOST_WORDS = 1000  # of one text; a longer one is a script or a document

_Aliases = Mapping[tuple[str, str], Service]  # by app and alias


def unreachable_peer_warnings(snapshot: Snapshot, services: Sequence[Service]) -> Iterator[str]:
    aliases = {(s.app, alias): s for s in services for alias in _aliases(s.task)}
    apart: dict[str, list[str]] = defaultdict(list)
    split: dict[str, list[Service]] = defaultdict(list)
    for service in services:
        for key, ports in _peers(snapshot, service, aliases).items():
            other = snapshot.services[key]
            if _are_isolated(service, other):
                if ports:  # a dependency that it never names may only give the order of starts
                    apart[key].append(service.name)
            elif not (_publishes(other, ports) or _together(service, other)):
                split[key].append(service)
    for key, names in apart.items():
        yield (
            f"{key} is named by {', '.join(names)}, but shares no network with "
            f"{'them' if names[1:] else 'it'}; add a common one to their `networks`"
        )
    local = _local_pools(snapshot) if split else set()
    for key, askers in split.items():
        if names := [s.name for s in askers if local & {s.pool, snapshot.services[key].pool}]:
            yield (
                f"{key} cannot be reached from another host, where {', '.join(names)} may land, "
                "as some hosts lack the cluster network; run their agents with "
                "`--network wireguard`, or add an `affinity` to it"
            )


def _peers(snapshot: Snapshot, service: Service, aliases: _Aliases) -> dict[str, set[int]]:
    """By key, with the ports at which it names each: 0 for a name alone, none for a dependency."""
    peers: dict[str, set[int]] = {key: set() for key in service.dependencies}
    for name, port in _hosts_named(service.task):
        key = service_key(service.app, name)
        if key not in snapshot.services and (service.app, name) in aliases:
            key = aliases[service.app, name].key
        peers.setdefault(key, set()).add(port)
    return {
        key: ports
        for key, ports in peers.items()
        if key != service.key and _serves(snapshot.services.get(key))
    }


def _hosts_named(task: Task) -> Iterator[tuple[str, int]]:
    texts = list(task.environment.items())
    for command in (task.entrypoint or (), task.command):
        texts += (("", word) for word in ([command] if isinstance(command, str) else command))
    for variable, text in texts:
        for word in islice(_WORD.finditer(text), _MOST_WORDS):
            is_login = text.startswith((":", "@"), word.end())  # as in //user:password@host
            is_host = word["port"] or (word["url"] and not is_login)
            if is_host or (word[0] == text and _HOST_VARIABLE.search(variable)):
                yield word["name"], int(word["port"] or 0)


def _aliases(task: Task) -> Iterator[str]:
    yield from task.aliases
    for use in task.networks:
        yield from use.aliases


def _serves(service: Service | None) -> bool:
    if service is None or service.state == "removed":
        return False
    return bool(service.task.image) and not service.task.one_shot


def _are_isolated(service: Service, other: Service) -> bool:
    if not (service.task.needs_address and other.task.needs_address):
        return False
    own = {use.id(service.app) for use in service.task.network_uses}
    return own.isdisjoint(use.id(other.app) for use in other.task.network_uses)


def _local_pools(snapshot: Snapshot) -> set[str]:
    """Those with a host whose containers reach other hosts only through published ports."""
    hosts = [host for host in snapshot.hosts.values() if "docker" in host.runtimes]
    # Hosts on loopback are one machine, as under `up`.
    if len(snapshot.hosts) < 2 or all(is_loopback(host.address) for host in hosts):
        return set()
    return {host.pool for host in hosts if not (host.network or NETWORK_FAULT in host.faults)}


def _publishes(service: Service, wanted: set[int]) -> bool:
    task = service.task
    ports = {p.target for p in task.ports if p.published == p.target and not is_loopback(p.host_ip)}
    return task.network_mode == "host" or (bool(ports) and wanted - {0} <= ports)


def _share_a_volume(service: Service, other: Service) -> bool:
    """Paths are left out, since services on different hosts may each have their own."""
    own = {wanted: volume for volume, wanted in common_mounts(service) if wanted.kind != "bind"}
    return any(
        wanted in own and not (volume.read_only and own[wanted].read_only)
        for volume, wanted in common_mounts(other)
    )


def _together(service: Service, other: Service) -> bool:
    if other.instances == PER_HOST or (service.host and service.host == other.host):
        return True
    if _share_a_volume(service, other):
        return True
    names = {other.key, *(f"#{tag}" for tag in other.tags)}
    return any(
        term.per == BY_HOST and not term.soft and target_of(service, term) in names
        for term in service.affinity
    )
