"""A fixed host port has one holder on each host, whatever address it is bound to."""

from typing import TYPE_CHECKING

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.model.task import PORT_CLAIM
from serviced_sched.placement.rules.interface import ClaimingRule, holder_name, listed
from serviced_sched.placement.table import Vector

if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger


class PortRule(ClaimingRule):
    name, stage = "port", "room"

    def __init__(self, ledger: "Ledger") -> None:
        super().__init__(ledger)
        # Several holders only while a successor waits, or where a snapshot says so.
        self._holders: dict[str, dict[int, list[Copy]]] = {}

    def room(self, service: Service) -> Vector | None:
        wanted = service.task.ports and service.task.port_claims
        if not wanted:
            return None
        room = self.table.zeros() + 1
        for claim in wanted:
            room[list(self._holders.get(claim, ()))] = 0
        return room

    def refusal(self, service: Service, row: int) -> str:
        taken = [
            f"port {claim.removeprefix(PORT_CLAIM)} taken by {min(map(holder_name, holders))}"
            for claim in service.task.port_claims
            if (holders := self._holders.get(claim, {}).get(row))
        ]
        return f"{self.table.names[row]} has {listed(taken)}"

    def fix(self, service: Service, row: int) -> str:
        return "with another published port"

    def applies(self, service: Service) -> bool:
        return bool(service.task.ports)

    def claim(self, service: Service, row: int) -> tuple[str, ...]:
        return service.task.port_claims

    def counted(self, copy: Copy, row: int, sign: int) -> None:
        for claim in _held_ports(copy):
            holders = self._holders.setdefault(claim, {})
            if sign > 0:
                holders.setdefault(row, []).append(copy)
                continue
            holders[row].remove(copy)
            if not holders[row]:
                del holders[row]


def _held_ports(copy: Copy) -> list[str]:
    return [claim for claim in copy.claims or () if claim.startswith(PORT_CLAIM)]
