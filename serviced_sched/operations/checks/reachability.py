"""Warns about services that could not reach another service that they refer to."""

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

# A word on its own is often a user name or a database name. So a word counts only where it must be
# a host name: in a URL, before a port, or as the value of a variable like DB_HOST.
_WORD = re.compile(r"(?P<url>//|@)?(?P<name>[\w.-]+)(?::(?P<port>[0-9]{1,5})\b(?![.:@]))?")
_HOST_VARIABLE = re.compile(r"(HOST|HOSTNAME|SERVER|ADDR|ADDRESS)S?$", re.IGNORECASE)
_MAX_WORDS = 1000  # to read from one value; a longer value is a script or a document

_Aliases = Mapping[tuple[str, str], Service]  # by app and alias


def unreachable_peer_warnings(snapshot: Snapshot, services: Sequence[Service]) -> Iterator[str]:
    aliases = {(s.app, alias): s for s in services for alias in _aliases(s.task)}
    isolated_from: dict[str, list[str]] = defaultdict(list)
    maybe_remote_from: dict[str, list[Service]] = defaultdict(list)
    for service in services:
        for key, ports in _find_peers(snapshot, service, aliases).items():
            other = snapshot.services[key]
            if _are_isolated(service, other):
                # A dependency whose name is never used may only be there for the start order.
                if ports:
                    isolated_from[key].append(service.name)
            elif not (_publishes_ports(other, ports) or _always_share_a_host(service, other)):
                maybe_remote_from[key].append(service)
    for key, names in isolated_from.items():
        yield (
            f"{key} is named by {', '.join(names)}, but shares no network with "
            f"{'them' if names[1:] else 'it'}; add a common one to their `networks`"
        )
    local_pools = _pools_without_cluster_network(snapshot) if maybe_remote_from else set()
    for key, callers in maybe_remote_from.items():
        if names := [
            s.name for s in callers if local_pools & {s.pool, snapshot.services[key].pool}
        ]:
            yield (
                f"{key} cannot be reached from another host, where {', '.join(names)} may land, "
                "as some hosts lack the cluster network; run their agents with "
                "`--network wireguard`, or add an `affinity` to it"
            )


def _find_peers(snapshot: Snapshot, service: Service, aliases: _Aliases) -> dict[str, set[int]]:
    """Maps the key of each service that this one refers to, to the ports that it uses there.

    Port 0 stands for a name without a port. The set is empty if the peer is only in `depends_on`.
    """
    peers: dict[str, set[int]] = {key: set() for key in service.dependencies}
    for name, port in _find_host_names(service.task):
        key = service_key(service.app, name)
        if key not in snapshot.services and (service.app, name) in aliases:
            key = aliases[service.app, name].key
        peers.setdefault(key, set()).add(port)
    return {
        key: ports
        for key, ports in peers.items()
        if key != service.key and _is_long_running_container(snapshot.services.get(key))
    }


def _find_host_names(task: Task) -> Iterator[tuple[str, int]]:
    """Yields each host name in the task's environment and command, with its port or 0."""
    texts = list(task.environment.items())
    for command in (task.entrypoint or (), task.command):
        texts += (("", word) for word in ([command] if isinstance(command, str) else command))
    for variable, text in texts:
        for word in islice(_WORD.finditer(text), _MAX_WORDS):
            is_login = text.startswith((":", "@"), word.end())  # as in //user:password@host
            is_host = word["port"] or (word["url"] and not is_login)
            if is_host or (word[0] == text and _HOST_VARIABLE.search(variable)):
                yield word["name"], int(word["port"] or 0)


def _aliases(task: Task) -> Iterator[str]:
    yield from task.aliases
    for use in task.networks:
        yield from use.aliases


def _is_long_running_container(service: Service | None) -> bool:
    if service is None or service.state == "removed":
        return False
    return bool(service.task.image) and not (service.task.one_shot or service.batch)


def _are_isolated(service: Service, other: Service) -> bool:
    if not (service.task.needs_address and other.task.needs_address):
        return False
    networks = {use.id(service.app) for use in service.task.network_uses}
    return networks.isdisjoint(use.id(other.app) for use in other.task.network_uses)


def _pools_without_cluster_network(snapshot: Snapshot) -> set[str]:
    """Returns the pools with a host whose containers reach other hosts only by published ports."""
    hosts = [host for host in snapshot.hosts.values() if "docker" in host.runtimes]
    # Hosts on loopback are one machine, as under `up`.
    if len(snapshot.hosts) < 2 or all(is_loopback(host.address) for host in hosts):
        return set()
    return {host.pool for host in hosts if not (host.network or NETWORK_FAULT in host.faults)}


def _publishes_ports(service: Service, wanted: set[int]) -> bool:
    task = service.task
    ports = {p.target for p in task.ports if p.published == p.target and not is_loopback(p.host_ip)}
    return task.network_mode == "host" or (bool(ports) and wanted - {0} <= ports)


def _share_a_volume(service: Service, other: Service) -> bool:
    """Ignores bind mounts, because services on different hosts may each have their own path."""
    mounts = {
        volume_id: volume
        for volume, volume_id in common_mounts(service)
        if volume_id.kind != "bind"
    }
    return any(
        volume_id in mounts and not (volume.read_only and mounts[volume_id].read_only)
        for volume, volume_id in common_mounts(other)
    )


def _always_share_a_host(service: Service, other: Service) -> bool:
    if other.instances == PER_HOST or (service.host and service.host == other.host):
        return True
    if _share_a_volume(service, other):
        return True
    names = {other.key, *(f"#{tag}" for tag in other.tags)}
    return any(
        term.per == BY_HOST and not term.soft and target_of(service, term) in names
        for term in service.affinity
    )
