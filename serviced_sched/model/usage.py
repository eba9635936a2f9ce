"""An index of the fixed ports and network names in use, so commands need not scan services."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from serviced_sched.model.network import NetworkUse
from serviced_sched.model.ports import fixed_ports
from serviced_sched.model.service import Service

_Kind = TypeVar("_Kind")


class NetworkUser(NamedTuple):
    """One way in which services use a network's name."""

    owner: str  # the app whose own network it is; empty for a shared one
    external: bool
    internal: bool

    @classmethod
    def of(cls, use: NetworkUse, app: str) -> "NetworkUser":
        return cls("" if use.shared else use.owner or app, use.external, use.internal)


class Usage:
    """Counts the services that are not removed. Stopped ones count, so that they can start."""

    def __init__(self, services: Iterable[Service] = ()) -> None:
        # The inner tables are replaced and never edited, so `copy` can share them.
        self._ports: dict[str, Mapping[bool, int]] = {}
        self._networks: dict[str, Mapping[NetworkUser, int]] = {}
        for service in services:
            self.revise(None, service)

    def copy(self) -> "Usage":
        other = Usage()
        other._ports, other._networks = self._ports.copy(), self._networks.copy()
        return other

    def revise(self, old: Service | None, new: Service | None) -> None:
        for service, step in ((old, -1), (new, 1)):
            if service and service.state != "removed":
                for port, is_ingress in fixed_ports(service.task.ports).items():
                    _count(self._ports, port, is_ingress, step)
                for use in service.task.network_uses:
                    user = NetworkUser.of(use, service.app)
                    _count(self._networks, use.docker_name(service.app), user, step)

    def is_contested(self, port: str) -> bool:
        """Returns whether several services have a port like `80/tcp`, one of them for ingress."""
        holders = self._ports.get(port, {})
        return True in holders and sum(holders.values()) > 1

    def users(self, docker_name: str) -> Collection[NetworkUser]:
        return self._networks.get(docker_name, {}).keys()


def _count(table: dict[str, Mapping[_Kind, int]], name: str, kind: _Kind, step: int) -> None:
    counts = dict(table.pop(name, {}))
    if number := counts.pop(kind, 0) + step:
        counts[kind] = number
    if counts:
        table[name] = counts
