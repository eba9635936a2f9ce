"""The rule for named resources, such as licences.

Unlike the rules for CPU and memory, it also limits a service that oversubscribes: a host that is
short of CPU runs slowly, but a licence that is missing cannot be shared.
"""

from collections.abc import Hashable, Mapping

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.service import Service
from serviced_sched.placement import resources
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import HostLocalRule, Locality
from serviced_sched.placement.table import Vector


class NamedResourceRule(HostLocalRule):
    name, stage = "resources", "room"
    is_only_amounts = True

    def room(self, request: PlacementRequest) -> Vector | None:
        if not (wanted := request.service.resources):
            return None
        free = self.ledger.named_resources.free
        room: Vector = np.minimum.reduce(
            [resources.room(free(name), amount) for name, amount in wanted.items()]
        )
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        shortages = (
            self._describe_shortage(name, request.service.resources[name], row)
            for name in self._short_of(request.service, row)
        )
        return f"{self.table.names[row]} {' and '.join(shortages)}"

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        wanted, free = request.service.resources, self.ledger.named_resources.free
        left = {name: int(free(name)[row]) for name in self._short_of(request.service, row)}
        if min(left.values()) <= 0:
            return None
        fixes = (f"{amount} {name} instead of {wanted[name]}" for name, amount in left.items())
        return f"with {' and '.join(fixes)}"

    def distance(self, request: PlacementRequest) -> NDArray[np.float64]:
        """Adds up the missing fraction of each resource, plus 1 if the host has too little ever."""
        usage, distance = self.ledger.named_resources, np.zeros(len(self.table))
        for name, amount in request.service.resources.items():
            distance += (1 - usage.free(name) / amount).clip(0, 1) + (usage.total(name) < amount)
        return distance

    def locality(self, service: Service) -> Locality:
        return "host" if service.resources else "fixed"

    def amounts(self, service: Service) -> Mapping[str, int]:
        return service.resources

    def free_amount(self, name: str) -> Vector:
        return self.ledger.named_resources.free(name)

    def requirement(self, service: Service) -> Hashable:
        return frozenset(service.resources.items())

    def _short_of(self, service: Service, row: int) -> list[str]:
        free = self.ledger.named_resources.free
        return [name for name, amount in service.resources.items() if free(name)[row] < amount]

    def _describe_shortage(self, name: str, amount: int, row: int) -> str:
        usage = self.ledger.named_resources
        if (total := usage.total(name)[row]) < amount:
            return f"has {total} {name}, not {amount}" if total else f"has no {name}"
        free, held = max(usage.free(name)[row], 0), usage.held(name)[row]
        text = f"has {free} of its {total} {name} free, not {amount}"
        return f"{text}, as it holds {held} for standbys" if held else text
