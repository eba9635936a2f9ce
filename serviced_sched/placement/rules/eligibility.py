"""Rules that admit or refuse a host whatever it already runs."""

from abc import abstractmethod

from serviced_sched.model.host import Host
from serviced_sched.model.service import Service
from serviced_sched.placement.rules.interface import UNLIMITED, Rule
from serviced_sched.placement.table import HostTable, Vector


class _HostFactRule(Rule):
    """Services that ask the same of a host share one vector."""

    def __init__(self, table: HostTable) -> None:
        super().__init__(table)
        self._room: dict[str, Vector] = {}

    @abstractmethod
    def wanted(self, service: Service) -> str | None:
        """What the service asks of a host; None for nothing."""

    @abstractmethod
    def admits(self, host: Host, wanted: str) -> bool: ...

    def room(self, service: Service) -> Vector | None:
        wanted = self.wanted(service)
        if wanted is None:
            return None
        if wanted not in self._room:
            self._room[wanted] = UNLIMITED * self.table.column(lambda h: self.admits(h, wanted))
        return self._room[wanted]


class PinRule(Rule):
    is_scope = True

    def room(self, service: Service) -> Vector | None:
        if not service.host:
            return None
        room = self.table.zeros()
        if service.host in self.table.row:
            room[self.table.row[service.host]] = UNLIMITED
        return room

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} is not {service.host}, to which it is pinned"


class PoolRule(_HostFactRule):
    is_scope = True

    def wanted(self, service: Service) -> str:
        return service.pool

    def admits(self, host: Host, wanted: str) -> bool:
        return host.pool == wanted

    def refusal(self, service: Service, row: int) -> str:
        host = self.table.hosts[row]
        return f"{host.name} is in pool {host.pool}, not {service.pool}"


class RuntimeOfferedRule(_HostFactRule):
    is_scope = True

    def wanted(self, service: Service) -> str | None:
        return service.task.runtime

    def admits(self, host: Host, wanted: str) -> bool:
        return wanted in host.runtimes

    def refusal(self, service: Service, row: int) -> str:
        runtime = service.task.runtime
        return f"{self.table.names[row]} does not offer the {runtime} runtime"


class ReachableRule(_HostFactRule):
    def wanted(self, service: Service) -> str:
        return "reachable"

    def admits(self, host: Host, wanted: str) -> bool:
        return host.reachable

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} is unreachable"


class RuntimeUpRule(_HostFactRule):
    def wanted(self, service: Service) -> str | None:
        return service.task.runtime

    def admits(self, host: Host, wanted: str) -> bool:
        return wanted not in host.faults

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} has its {service.task.runtime} runtime down"
