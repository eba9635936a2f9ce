"""Rules that allow or refuse a host by its own facts, such as its pool, state or labels."""

from abc import abstractmethod
from collections.abc import Collection, Hashable

import numpy as np

from serviced_sched.model.expressions import parse_requirement
from serviced_sched.model.host import Host
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list
from serviced_sched.placement import resources
from serviced_sched.placement.facts import HostFacts, is_usage
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import (
    UNLIMITED,
    FixedRule,
    LedgerView,
    Locality,
    Preference,
    Rule,
)
from serviced_sched.placement.table import Vector

_MAX_CACHED = 1024


class HostFactRule(FixedRule):
    """A rule that tests one fact of each host. Services that want the same share one array."""

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self._room: dict[str, Vector] = {}

    @abstractmethod
    def wanted(self, service: Service) -> str | None:
        """Returns what the service asks of a host, or None if it asks nothing."""

    @abstractmethod
    def admits(self, host: Host, wanted: str) -> bool:
        """Returns whether the host offers what `wanted` returned."""

    def room(self, request: PlacementRequest) -> Vector | None:
        wanted = self.wanted(request.service)
        if wanted is None:
            return None
        if wanted not in self._room:
            self._room[wanted] = self.table.room_if(lambda host: self.admits(host, wanted))
        return self._room[wanted]

    def requirement(self, service: Service) -> Hashable:
        return self.wanted(service)

    def condition_changed(self) -> None:
        if not self.defines_scope:
            self._room.clear()


class PinRule(FixedRule):
    name, stage, defines_scope = "pin", "pool", True

    def room(self, request: PlacementRequest) -> Vector | None:
        service = request.service
        if not (service.host or service.hosts):
            return None
        room = self.table.zeros()
        for host in service.hosts or (service.host,):
            if host in self.table.row and service.host in ("", host):
                room[self.table.row[host]] = UNLIMITED
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        service = request.service
        name = self.table.names[row]
        if service.host in ("", name):
            return f"{name} is not one of its hosts, {format_list(service.hosts)}"
        return f"{name} is not {service.host}, to which it is pinned"

    def requirement(self, service: Service) -> Hashable:
        return service.host, service.hosts


class PoolRule(HostFactRule):
    name, stage, defines_scope = "pool", "pool", True

    def wanted(self, service: Service) -> str:
        return service.pool

    def admits(self, host: Host, wanted: str) -> bool:
        return host.pool == wanted

    def refusal(self, request: PlacementRequest, row: int) -> str:
        host = self.table.hosts[row]
        return f"{host.name} is in pool {host.pool}, not {request.service.pool}"


class RuntimeOfferedRule(HostFactRule):
    name, stage, defines_scope = "runtime", "allowed", True

    def wanted(self, service: Service) -> str | None:
        return service.task.runtime

    def admits(self, host: Host, wanted: str) -> bool:
        return wanted in host.runtimes

    def refusal(self, request: PlacementRequest, row: int) -> str:
        runtime = request.service.task.runtime
        return f"{self.table.names[row]} does not offer the {runtime} runtime"


class ReachableRule(HostFactRule):
    name, stage = "reachable", "allowed"
    applies_to_running = False

    def wanted(self, service: Service) -> str:
        return "reachable"

    def admits(self, host: Host, wanted: str) -> bool:
        return host.reachable

    def refusal(self, request: PlacementRequest, row: int) -> str:
        return f"{self.table.names[row]} is unreachable"


class CordonRule(FixedRule):
    """Refuses new instances on a cordoned host. An instance there may still be updated in place."""

    name, stage = "cordon", "allowed"
    applies_to_running = False

    def room(self, request: PlacementRequest) -> Vector | None:
        if not np.count_nonzero(self.table.cordoned):
            return None
        vacated = self.ledger.vacated
        return UNLIMITED * (~self.table.cordoned | (False if vacated is None else vacated))

    def refusal(self, request: PlacementRequest, row: int) -> str:
        host = self.table.hosts[row]
        why = "cordoned" if host.cordon else "avoided for now, as instances fail to start there"
        return f"{host.name} is {why}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        host = self.table.hosts[row]
        return f"after `uncordon {host.name}`" if host.cordon else "when it is tried again"

    def requirement(self, service: Service) -> Hashable:
        return None


class BurstRule(HostFactRule):
    name, stage, defines_scope = "burst", "allowed", True

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self._has_burst_hosts = bool(self.table.burst.any())

    def wanted(self, service: Service) -> str | None:
        return "ordinary" if self._has_burst_hosts and not service.burst else None

    def admits(self, host: Host, wanted: str) -> bool:
        return not host.burst

    def refusal(self, request: PlacementRequest, row: int) -> str:
        return (
            f"{self.table.names[row]} is a burst host, and the service does not set `burst: true`"
        )

    def preferences(self, service: Service) -> list[Preference]:
        if not (self._has_burst_hosts and service.burst):
            return []
        cost = resources.burst_cost(self.table, service)
        return [Preference("ordinary hosts before burst hosts", cost)]

    def running_costs(self, service: Service) -> list[Vector]:
        """Leaves out how full a host is, which guides only a first placement."""
        return [self.table.burst * 1] if self._has_burst_hosts and service.burst else []

    def is_steady(self, service: Service) -> bool:
        return not (self._has_burst_hosts and service.burst and service.oversubscribe)


class RuntimeUpRule(HostFactRule):
    name, stage = "runtime_up", "allowed"
    applies_to_running = False

    def wanted(self, service: Service) -> str | None:
        return service.task.runtime

    def admits(self, host: Host, wanted: str) -> bool:
        return wanted not in host.faults

    def refusal(self, request: PlacementRequest, row: int) -> str:
        return f"{self.table.names[row]} has its {request.service.task.runtime} runtime down"


class RequiresRule(Rule):
    """Checks a service's `requires` against each host's facts before the instance is added."""

    name, stage = "requires", "matching"
    ignores_neighbours = stops_per_host_instances = True

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self._cached_room: dict[str, Vector] = {}

    def room(self, request: PlacementRequest) -> Vector | None:
        service = request.service
        if not service.requires:
            return None
        if (room := self._cached_room.get(service.requires)) is None:
            room = UNLIMITED * parse_requirement(service.requires).holds(self._facts(service))
            if self.is_steady(service) and len(self._cached_room) < _MAX_CACHED:
                self._cached_room[service.requires] = room
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        unmet = parse_requirement(request.service.requires).why_not(
            self._facts(request.service), row
        )
        return f"{self.table.names[row]} does not meet {unmet}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        service = request.service
        return f"if it met {parse_requirement(service.requires).why_not(self._facts(service), row)}"

    def is_scope(self, service: Service) -> bool:
        return self.is_steady(service)

    def is_steady(self, service: Service) -> bool:
        if not service.requires:
            return True
        return not any(map(is_usage, parse_requirement(service.requires).names))

    def locality(self, service: Service) -> Locality:
        return "fixed" if self.is_steady(service) else "unknown"

    def why_unknown(self, service: Service) -> str:
        return "its `requires` depends on usage"

    def related(self, service: Service) -> Collection[str]:
        """Returns no service, because each fact depends only on its own host."""
        return ()

    def can_be_broken(self, service: Service) -> bool:
        """Applies a condition on usage only at placement, as the instance itself changes usage."""
        return self.is_steady(service)

    def requirement(self, service: Service) -> Hashable:
        return service.requires

    def _facts(self, service: Service) -> HostFacts:
        return HostFacts(self.ledger, service)
