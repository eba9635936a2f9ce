"""The local bridges: ordinary Docker networks, on which containers find each other by name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types import IPAMConfig, IPAMPool

from serviced_sched.model.network import DEFAULT_NETWORK, Group, NetworkUse
from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.askers import Askers
from serviced_sched.runtime.docker.cluster_bridges import MTU_OPTION
from serviced_sched.runtime.docker.container import CLUSTER_BRIDGE_PREFIX, PREFIX, Document, Link
from serviced_sched.runtime.docker.engine import explanation, failure
from serviced_sched.runtime.docker.local_bridges import LocalBridge, local_bridges
from serviced_sched.runtime.docker.network_guard import NetworkGuard, guard_of, subnets_of
from serviced_sched.runtime.docker.spare_subnets import host_routes, spare_subnets
from serviced_sched.runtime.interface import Asker, CopyRef, NameService

_SPARE_ATTEMPTS = 3  # another thread may take a spare subnet first


class _Served(NamedTuple):
    network: str  # its id
    servers: tuple[str, ...]


class Networks:
    def __init__(self, cluster: str, machine: str, names: NameService | None) -> None:
        self._labels = {f"{PREFIX}.cluster": cluster, f"{PREFIX}.host": machine}
        self._suffix = f".{machine}.{cluster[:12]}"
        self._names = names
        self._served: dict[str, _Served] = {}  # by name
        self.askers = Askers()

    def is_local_bridge(self, name: str) -> bool:
        is_ours = name.startswith(PREFIX) and name.endswith(self._suffix)
        return is_ours and not name.startswith(CLUSTER_BRIDGE_PREFIX)

    @contextmanager
    def joining(self, api: APIClient, ref: CopyRef, task: Task) -> Iterator[list[Link]]:
        """The container's networks, which stay until the block ends. It is created on the first."""
        with ExitStack() as joined:
            links = []
            for bridge in local_bridges(ref, task):
                guard = guard_of(bridge.stem + self._suffix)
                ensure = partial(self._ensure, api, guard, bridge)
                prune = partial(self.prune, api, guard.name)
                network = joined.enter_context(guard.joining(ensure, prune))
                servers = self._served[guard.name].servers
                links.append(Link(guard.name, network["Id"], bridge.aliases, servers))
            yield links

    def prune(self, api: APIClient, name: str) -> None:
        """Remove the network if it is one of these, and has no container."""
        if self.is_local_bridge(name):
            guard = guard_of(name)
            with guard.lock:
                if guard.is_unused(api):
                    if self._served.pop(name, None) and self._names:
                        self._names.withdraw(name)
                    guard.remove(api)

    def recover(self, api: APIClient) -> None:
        """Answer again on the last agent's networks, and remove those that it left empty."""
        for network in api.networks(filters={"label": [*map("=".join, self._labels.items())]}):
            if self.is_local_bridge(network["Name"]):
                guard = guard_of(network["Name"])
                with guard.lock:
                    self.prune(api, guard.name)
                    if kept := guard.find(api):
                        self._serve(kept)

    def _ensure(self, api: APIClient, guard: NetworkGuard, bridge: LocalBridge) -> Document:
        network = guard.find(api) or self._create(api, guard.name, bridge)
        self._serve(network)
        return network

    def _create(self, api: APIClient, name: str, bridge: LocalBridge) -> Document:
        options: dict[str, str] = {}
        with suppress(NotFound):  # the daemon's --mtu holds for its default bridge alone
            inherited = api.inspect_network("bridge")["Options"]
            options = {key: value for key, value in inherited.items() if key == MTU_OPTION}
        labels = self._labels | {f"{PREFIX}.app": bridge.app, f"{PREFIX}.network": bridge.network}
        errors = []
        for ipam in _address_choices(api, name):
            try:
                api.create_network(name, "bridge", options, ipam, True, bridge.internal, labels)
            except APIError as error:  # Docker has no status that says "no addresses left"
                errors.append(error)
            else:
                network: Document = api.inspect_network(name)
                return network
        raise failure(
            "create its network",
            explanation(errors[0]),
            "if Docker has no addresses left, remove unused networks, or add to "
            "default-address-pools in daemon.json",
        )

    def _serve(self, network: Document) -> None:
        name = network["Name"]
        served = self._served.get(name)
        if served and served.network == network["Id"] and served.servers:
            return
        own = next((r for r in network["IPAM"]["Config"] or () if r.get("Gateway")), None)
        servers: tuple[str, ...] = ()
        if self._names and own:
            stranger = _stranger_on(network)
            servers = self._names.serve(
                name, own["Gateway"], own["Subnet"], lambda at: self.askers.at(name, at) or stranger
            )
        # An internal network leads to no other server than the one on its gateway.
        self._served[name] = _Served(network["Id"], servers[:1] if network["Internal"] else servers)


def _address_choices(api: APIClient, name: str) -> Iterator[IPAMConfig | None]:
    """First whatever Docker chooses. An operator who has set Docker's pools wants no others."""
    yield None
    if not api.info().get("DefaultAddressPools"):
        taken = [subnet for network in api.networks() for subnet in subnets_of(network)]
        for subnet in islice(spare_subnets(name, taken + host_routes()), _SPARE_ATTEMPTS):
            yield IPAMConfig(pool_configs=[IPAMPool(str(subnet), gateway=str(subnet[1]))])


def _stranger_on(network: Document) -> Asker:
    """Stands for a container that somebody else has connected to it."""
    app = network["Labels"].get(f"{PREFIX}.app", "")
    own = network["Labels"].get(f"{PREFIX}.network") or NetworkUse(DEFAULT_NETWORK).id(app)
    return Asker(Group(app, (own,), network["Internal"]))
