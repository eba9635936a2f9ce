"""The rule that keeps new work off a host that is short of memory or disk."""

from collections.abc import Hashable

import numpy as np

from serviced_sched.model.pressure import describe_pressure
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import UNLIMITED, FixedRule, Preference
from serviced_sched.placement.table import Vector


class PressureRule(FixedRule):
    """An instance that is updated in place, or that returns to its own data, is not new work."""

    name, stage = "pressure", "allowed"
    applies_to_running = False

    def room(self, request: PlacementRequest) -> Vector | None:
        short, ledger = self.table.short, self.ledger
        if not np.count_nonzero(short) or _is_exempt(request.service):
            return None
        allowed = ~short if ledger.vacated is None else ~short | ledger.vacated
        host = request.only_host
        if host and ledger.volumes.last_host(request.service, request.index) == host:
            allowed[self.table.row[host]] = True
        return UNLIMITED * allowed

    def refusal(self, request: PlacementRequest, row: int) -> str:
        host = self.table.hosts[row]
        return f"{host.name} is {describe_pressure(host.pressure)}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return f"once it has more free {' and '.join(self.table.hosts[row].pressure)}"

    def preferences(self, service: Service) -> list[Preference]:
        if not (service.is_one_off and self.table.short.any()):
            return []
        return [Preference("hosts that are not short of memory or disk", self.table.short * 1)]

    def requirement(self, service: Service) -> Hashable:
        return _is_exempt(service)


def _is_exempt(service: Service) -> bool:
    """Per-host work and one-off commands are how operators watch a host and clean it up."""
    is_per_host_run = bool(service.run and service.run.hosts)
    return service.instances == PER_HOST or is_per_host_run or service.is_one_off
