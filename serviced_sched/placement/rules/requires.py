"""A service's `requires`, over the facts of each host as they are before the instance is added."""

from typing import TYPE_CHECKING

from serviced_sched.model.expressions import parse_requirement
from serviced_sched.model.service import Service
from serviced_sched.placement.facts import HostFacts, is_usage
from serviced_sched.placement.rules.interface import UNLIMITED, Rule
from serviced_sched.placement.table import Vector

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
