"""Rules that admit or refuse a host whatever it already runs.

A service's `requires`, over the facts of each host as they are before the instance is added.
"""

from abc import abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from serviced_sched.model.expressions import parse_requirement
from serviced_sched.model.host import Host
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list
from serviced_sched.placement.facts import HostFacts, is_usage
from serviced_sched.placement.rules.interface import UNLIMITED, Preference, Rule
from serviced_sched.placement.table import Vector

if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger


class HostFactRule(Rule):
    """Services that ask the same of a host share one vector."""

    def __init__(self, ledger: "Ledger") -> None:
        super().__init__(ledger)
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
            self._room[wanted] = self.table.room_if(lambda host: self.admits(host, wanted))
        return self._room[wanted]

    def condition_changed(self) -> None:
        if not self.defines_scope:
            self._room.clear()


class PinRule(Rule):
    name, stage, defines_scope = "pin", "pool", True

    def room(self, service: Service) -> Vector | None:
        if not (service.host or service.hosts):
            return None
        room = self.table.zeros()
        for host in service.hosts or (service.host,):
            if host in self.table.row and service.host in ("", host):
                room[self.table.row[host]] = UNLIMITED
        return room

    def refusal(self, service: Service, row: int) -> str:
        name = self.table.names[row]
        if service.host in ("", name):
            return f"{name} is not one of its hosts, {format_list(service.hosts)}"
        return f"{name} is not {service.host}, to which it is pinned"


class PoolRule(HostFactRule):
    name, stage, defines_scope = "pool", "pool", True

    def wanted(self, service: Service) -> str:
        return service.pool

    def admits(self, host: Host, wanted: str) -> bool:
        return host.pool == wanted

    def refusal(self, service: Service, row: int) -> str:
        host = self.table.hosts[row]
        return f"{host.name} is in pool {host.pool}, not {service.pool}"


class RuntimeOfferedRule(HostFactRule):
    name, stage, defines_scope = "runtime", "allowed", True

    def wanted(self, service: Service) -> str | None:
        return service.task.runtime

    def admits(self, host: Host, wanted: str) -> bool:
        return wanted in host.runtimes

    def refusal(self, service: Service, row: int) -> str:
        runtime = service.task.runtime
        return f"{self.table.names[row]} does not offer the {runtime} runtime"


class ReachableRule(HostFactRule):
    name, stage = "reachable", "allowed"

    def wanted(self, service: Service) -> str:
        return "reachable"

    def admits(self, host: Host, wanted: str) -> bool:
        return host.reachable

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} is unreachable"


class CordonRule(Rule):
    """An instance may still be updated where it is."""

    name, stage = "cordon", "allowed"

    def room(self, service: Service) -> Vector | None:
        if not np.count_nonzero(self.table.cordoned):
            return None
        vacated = self.ledger.vacated
        return UNLIMITED * (~self.table.cordoned | (False if vacated is None else vacated))

    def refusal(self, service: Service, row: int) -> str:
        host = self.table.hosts[row]
        why = "cordoned" if host.cordon else "avoided for now, as instances fail to start there"
        return f"{host.name} is {why}"

    def fix(self, service: Service, row: int) -> str:
        host = self.table.hosts[row]
        return f"after `uncordon {host.name}`" if host.cordon else "when it is tried again"


class BurstRule(HostFactRule):
    name, stage, defines_scope = "burst", "allowed", True

    def __init__(self, ledger: "Ledger") -> None:
        super().__init__(ledger)
        self._any = bool(self.table.burst.any())

    def wanted(self, service: Service) -> str | None:
        return "ordinary" if self._any and not service.burst else None

    def admits(self, host: Host, wanted: str) -> bool:
        return not host.burst

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} is a burst host, which takes `burst: true`"

    def preferences(self, service: Service) -> list[Preference]:
        if not (self._any and service.burst):
            return []
        # Capacity refuses an oversubscribing service nothing, so here a full host comes last.
        table = self.table
        full = (table.used_cpu + service.cpu > table.total_cpu) * bool(service.cpu)
        full |= (table.used_memory + service.memory > table.total_memory) * bool(service.memory)
        return [Preference("ordinary hosts before burst hosts", table.burst + 2 * full)]

    def is_steady(self, service: Service) -> bool:
        return not (self._any and service.burst and service.oversubscribe)


class RuntimeUpRule(HostFactRule):
    name, stage = "runtime_up", "allowed"

    def wanted(self, service: Service) -> str | None:
        return service.task.runtime

    def admits(self, host: Host, wanted: str) -> bool:
        return wanted not in host.faults

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} has its {service.task.runtime} runtime down"


if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger

_MAX_CACHED = 1024


class RequiresRule(Rule):
    name, stage = "requires", "matching"

    def __init__(self, ledger: "Ledger") -> None:
        super().__init__(ledger)
        self._fixed: dict[str, Vector] = {}

    def room(self, service: Service) -> Vector | None:
        if not service.requires:
            return None
        if (room := self._fixed.get(service.requires)) is None:
            room = UNLIMITED * parse_requirement(service.requires).holds(self._facts(service))
            if self.is_steady(service) and len(self._fixed) < _MAX_CACHED:
                self._fixed[service.requires] = room
        return room

    def refusal(self, service: Service, row: int) -> str:
        unmet = parse_requirement(service.requires).why_not(self._facts(service), row)
        return f"{self.table.names[row]} does not meet {unmet}"

    def fix(self, service: Service, row: int) -> str:
        return f"if it met {parse_requirement(service.requires).why_not(self._facts(service), row)}"

    def is_scope(self, service: Service) -> bool:
        return self.is_steady(service)

    def is_steady(self, service: Service) -> bool:
        names = parse_requirement(service.requires).names if service.requires else ()
        return not any(map(is_usage, names))

    def _facts(self, service: Service) -> HostFacts:
        return HostFacts(self.ledger, service)
