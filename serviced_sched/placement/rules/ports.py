"""A fixed host port has one holder on each host, whatever address it is bound to."""

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.placement.rules.interface import ClaimingRule
from serviced_sched.placement.table import HostTable, Vector

_PREFIX = "port:"


class PortRule(ClaimingRule):
    def __init__(self, table: HostTable) -> None:
        super().__init__(table)
        # Several holders only while a successor waits, or where a snapshot says so.
        self._holders: dict[str, dict[int, list[Copy]]] = {}

    def room(self, service: Service) -> Vector | None:
        wanted = _fixed_ports(service)
        if not wanted:
            return None
        room = self.table.zeros() + 1
        for claim in wanted:
            room[list(self._holders.get(claim, ()))] = 0
        return room

    def refusal(self, service: Service, row: int) -> str:
        claim = next(c for c in _fixed_ports(service) if row in self._holders.get(c, ()))
        holder = min(f"{copy.service}/{copy.index}" for copy in self._holders[claim][row])
        return f"{self.table.names[row]} has port {claim.removeprefix(_PREFIX)} taken by {holder}"

    def claim(self, service: Service, row: int) -> tuple[str, ...]:
        return _fixed_ports(service)

    def placed(self, copy: Copy, row: int) -> None:
        for claim in _held_ports(copy):
            self._holders.setdefault(claim, {}).setdefault(row, []).append(copy)

    def removed(self, copy: Copy, row: int) -> None:
        for claim in _held_ports(copy):
            holders = self._holders[claim]
            holders[row].remove(copy)
            if not holders[row]:
                del holders[row]


def _fixed_ports(service: Service) -> tuple[str, ...]:
    ports = service.task.ports
    return tuple(f"{_PREFIX}{port.published}/{port.protocol}" for port in ports if port.published)


def _held_ports(copy: Copy) -> list[str]:
    return [claim for claim in copy.claims or () if claim.startswith(_PREFIX)]
