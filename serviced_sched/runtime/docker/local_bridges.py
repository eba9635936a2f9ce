"""Manages the local bridges, which containers use on a host without the cluster network.

They are ordinary Docker networks, on which containers find each other by name.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from ipaddress import IPv4Network, ip_network
from itertools import islice
from pathlib import Path
from sys import byteorder
from typing import NamedTuple
from zlib import crc32

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types import IPAMConfig, IPAMPool

from serviced_sched.model.names import split_key
from serviced_sched.model.network import DEFAULT_NETWORK, Group, NetworkUse
from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.cluster_bridges import MTU_OPTION
from serviced_sched.runtime.docker.container import (
    CLUSTER_BRIDGE_PREFIX,
    PREFIX,
    BridgeLink,
    Document,
)
from serviced_sched.runtime.docker.dns_clients import DnsClients
from serviced_sched.runtime.docker.engine import error_text, failure
from serviced_sched.runtime.docker.network_guard import NetworkGuard, guard_of, subnets_of
from serviced_sched.runtime.interface import CopyRef, DnsClient, NameService, RuntimeFailure

_SPARE_ATTEMPTS = 3  # another thread may take a spare subnet first
# Docker's default pools hold only about 30 networks. Further ones get a small subnet from here.
SPARE_RANGE = IPv4Network("10.188.0.0/14")  # just below the default range of the cluster network
_SPARE_PREFIX = 24
_ROUTES = Path("/proc/net/route")
_WIDEST_ROUTE = 8  # a wider route is a default route, or one of the two halves that a VPN adds


class _Bridge(NamedTuple):
    stem: str  # its Docker network's name, before the host and the cluster
    network: str  # the id of the network that it stands for
    app: str  # empty if it is shared
    internal: bool
    aliases: tuple[str, ...]  # of the container


class _DnsSetup(NamedTuple):
    network: str  # its id
    servers: tuple[str, ...]


class LocalBridges:
    def __init__(self, cluster: str, host: str, names: NameService | None) -> None:
        self._labels = {f"{PREFIX}.cluster": cluster, f"{PREFIX}.host": host}
        self._suffix = f".{host}.{cluster[:12]}"
        self._names = names
        self._dns: dict[str, _DnsSetup] = {}  # by name
        self.dns_clients = DnsClients()

    def is_local_bridge(self, name: str) -> bool:
        is_ours = name.startswith(PREFIX) and name.endswith(self._suffix)
        return is_ours and not name.startswith(CLUSTER_BRIDGE_PREFIX)

    @contextmanager
    def joining(self, api: APIClient, ref: CopyRef, task: Task) -> Iterator[list[BridgeLink]]:
        """Yields the container's networks, which are not removed before the block ends.

        The container is created on the first of them.
        """
        with ExitStack() as joined:
            links = []
            for bridge in _bridges_of(ref, task):
                guard = guard_of(bridge.stem + self._suffix)
                ensure = partial(self._ensure, api, guard, bridge)
                prune = partial(self.prune, api, guard.name)
                network = joined.enter_context(guard.joining(ensure, prune))
                servers = self._dns[guard.name].servers
                links.append(BridgeLink(guard.name, network["Id"], bridge.aliases, servers))
            yield links

    def prune(self, api: APIClient, name: str) -> None:
        """Removes the network if it is a local bridge and has no container."""
        if self.is_local_bridge(name):
            guard = guard_of(name)
            with guard.lock:
                if guard.is_unused(api):
                    if self._dns.pop(name, None) and self._names:
                        self._names.withdraw(name)
                    guard.remove(api)

    def recover(self, api: APIClient) -> None:
        """Serves DNS on the previous agent's networks, and removes those that it left empty."""
        for network in api.networks(filters={"label": [*map("=".join, self._labels.items())]}):
            if self.is_local_bridge(network["Name"]):
                guard = guard_of(network["Name"])
                with guard.lock:
                    self.prune(api, guard.name)
                    if kept := guard.find(api):
                        self._serve_dns(kept)

    def _ensure(self, api: APIClient, guard: NetworkGuard, bridge: _Bridge) -> Document:
        network = guard.find(api) or self._create(api, guard.name, bridge)
        self._serve_dns(network)
        return network

    def _create(self, api: APIClient, name: str, bridge: _Bridge) -> Document:
        options: dict[str, str] = {}
        with suppress(NotFound):  # the daemon's --mtu applies only to its default bridge
            inherited = api.inspect_network("bridge")["Options"]
            options = {key: value for key, value in inherited.items() if key == MTU_OPTION}
        labels = self._labels | {f"{PREFIX}.app": bridge.app, f"{PREFIX}.network": bridge.network}
        errors = []
        for ipam in _subnet_choices(api, name):
            try:
                api.create_network(name, "bridge", options, ipam, True, bridge.internal, labels)
            except APIError as error:  # Docker has no status that says "no addresses left"
                errors.append(error)
            else:
                network: Document = api.inspect_network(name)
                return network
        raise failure(
            "create its network",
            error_text(errors[0]),
            "if Docker has no addresses left, remove unused networks, or add to "
            "default-address-pools in daemon.json",
        )

    def _serve_dns(self, network: Document) -> None:
        name = network["Name"]
        setup = self._dns.get(name)
        if setup and setup.network == network["Id"] and setup.servers:
            return
        ipam = next((r for r in network["IPAM"]["Config"] or () if r.get("Gateway")), None)
        servers: tuple[str, ...] = ()
        if self._names and ipam:
            unknown = _unknown_client(network)
            servers = self._names.serve(
                name,
                ipam["Gateway"],
                ipam["Subnet"],
                lambda address: self.dns_clients.find(name, address) or unknown,
            )
        # From an internal network, only the DNS server on its gateway can be reached.
        self._dns[name] = _DnsSetup(network["Id"], servers[:1] if network["Internal"] else servers)


def spare_subnets(name: str, taken: Iterable[str]) -> Iterator[IPv4Network]:
    """Yields the free subnets, in an order that follows from the network's name.

    So a network that is created again usually gets the same subnet.
    """
    used = [ip_network(each, strict=False) for each in taken]
    used = [each for each in used if each.overlaps(SPARE_RANGE)]
    subnets = list(SPARE_RANGE.subnets(new_prefix=_SPARE_PREFIX))
    start = crc32(name.encode()) % len(subnets)
    return (s for s in subnets[start:] + subnets[:start] if not any(map(s.overlaps, used)))


def _subnet_choices(api: APIClient, name: str) -> Iterator[IPAMConfig | None]:
    """Yields None, to let Docker choose, and then spare subnets unless Docker has custom pools."""
    yield None
    if not api.info().get("DefaultAddressPools"):
        taken = [subnet for network in api.networks() for subnet in subnets_of(network)]
        for subnet in islice(spare_subnets(name, taken + _host_routes()), _SPARE_ATTEMPTS):
            yield IPAMConfig(pool_configs=[IPAMPool(str(subnet), gateway=str(subnet[1]))])


def _unknown_client(network: Document) -> DnsClient:
    """Describes a container that somebody else has connected to the network."""
    app = network["Labels"].get(f"{PREFIX}.app", "")
    network_id = network["Labels"].get(f"{PREFIX}.network") or NetworkUse(DEFAULT_NETWORK).id(app)
    return DnsClient(Group(app, (network_id,), network["Internal"]))


def _bridges_of(ref: CopyRef, task: Task) -> list[_Bridge]:
    """Returns the container's bridges.

    It is created on the first, which leads outside if any does.
    """
    bridges = [bridge for use in task.network_uses for bridge in _bridges_for(ref, task, use)]
    bridges.sort(key=lambda bridge: (bridge.internal, not bridge.app))
    if task.ports and bridges[0].internal:
        raise RuntimeFailure(
            "without the cluster network, Docker publishes no port of a container whose networks "
            "are all internal; add a network that is not internal, or remove its ports"
        )
    return bridges


def _bridges_for(ref: CopyRef, task: Task, use: NetworkUse) -> Iterator[_Bridge]:
    """Yields the bridges for one of the task's networks.

    Docker cannot change `internal` on a network, so that setting is part of the name.

    A shared network is two bridges. The app's own leads outside, so that apps may differ in
    `internal`. The common one is internal and sorts last, so that Docker looks for a name among the
    app's own services first.
    """
    app, service = split_key(ref.service)
    names = dict.fromkeys((service, f"{app}_{service}", *task.aliases, *use.aliases))
    aliases = tuple(prefix + name for prefix in ("", "tasks.", f"{ref.slot}.") for name in names)
    owner, kind = use.owner or app, "internal" if use.internal else "app"
    if use.shared:
        yield _Bridge(f"{PREFIX}-shared.{use.name}", use.id(app), "", True, aliases)
        stem = f"{PREFIX}-{kind}-shared.{app}.{use.name}"
    elif use.name == DEFAULT_NETWORK and not use.internal:
        stem = f"{PREFIX}.{owner}"
    else:
        stem = f"{PREFIX}-{kind}.{owner}.{use.name}"
    yield _Bridge(stem, use.id(app), owner, use.internal, aliases)


def _host_routes() -> list[str]:
    """Returns the host's routes. Docker avoids them only when it chooses a subnet itself."""
    try:
        rows = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    except OSError:  # this is not Linux, and Docker runs in a virtual machine
        return []
    routes = ((int(row[1], 16).to_bytes(4, byteorder), int(row[7], 16).bit_count()) for row in rows)
    return [str(IPv4Network(route, strict=False)) for route in routes if route[1] >= _WIDEST_ROUTE]
