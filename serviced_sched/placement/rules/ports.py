"""The rule for published ports: only one instance may hold a port on each address of a host.

An instance need not hold an ingress port on a host that has the cluster network.
"""

from collections.abc import Hashable, Iterator

import numpy as np

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.ports import addresses_clash, claimed_ports, host_ports, port_claims
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import (
    ClaimingRule,
    HostLocalRule,
    LedgerView,
    Locality,
    holder_name,
)
from serviced_sched.placement.table import UNLIMITED, Vector


class PortRule(ClaimingRule, HostLocalRule):
    name, stage = "port", "room"

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        # Lists the holders by port, address and row. A list has several only while a successor
        # waits, or if a snapshot file says so.
        self._holders: dict[str, dict[str, dict[int, list[Assignment]]]] = {}

    def room(self, request: PlacementRequest) -> Vector | None:
        task = request.service.task
        if not (task.ports and (claims := port_claims(task.ports))):
            return None
        networked_claims = port_claims(host_ports(task, is_networked=self.ledger.subnets.is_in_use))
        if networked_claims == claims:
            return self._room(claims)
        if not networked_claims and self.ledger.subnets.networked.all():
            return None
        return np.where(
            self.ledger.subnets.networked, self._room(networked_claims), self._room(claims)
        )

    def refusal(self, request: PlacementRequest, row: int) -> str:
        taken = dict.fromkeys(
            f"port {port} taken by {min(map(holder_name, holders[row]))}"
            for port, holders in self._clashes(self.claim(request, row))
            if row in holders
        )
        return f"{self.table.names[row]} has {format_list(list(taken))}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return "with another published port"

    def locality(self, service: Service) -> Locality:
        needs_port = service.task.ports and self.room(PlacementRequest(service)) is not None
        return "host" if needs_port else "fixed"

    def requirement(self, service: Service) -> Hashable:
        task = service.task
        return port_claims(task.ports), port_claims(host_ports(task, is_networked=True))

    def may_claim(self, service: Service) -> bool:
        return bool(service.task.ports)

    def claim(self, request: PlacementRequest, row: int) -> tuple[str, ...]:
        is_networked = self.ledger.subnets.is_networked(self.table.names[row])
        return port_claims(host_ports(request.service.task, is_networked=is_networked))

    def count_claims(self, assignment: Assignment, row: int, sign: int) -> None:
        for port, address in claimed_ports(assignment.claims):
            holders = self._holders.setdefault(port, {}).setdefault(address, {})
            if sign > 0:
                holders.setdefault(row, []).append(assignment)
                continue
            holders[row].remove(assignment)
            if not holders[row]:
                del holders[row]

    def _room(self, claims: tuple[str, ...]) -> Vector:
        room = self.table.zeros() + (1 if claims else UNLIMITED)
        for _, holders in self._clashes(claims):
            room[list(holders)] = 0
        return room

    def _clashes(
        self, claims: tuple[str, ...]
    ) -> Iterator[tuple[str, dict[int, list[Assignment]]]]:
        """Yields each port that these claims need, with the assignments that hold it, by row."""
        for port, wanted in claimed_ports(claims):
            for address, holders in self._holders.get(port, {}).items():
                if addresses_clash(wanted, address):
                    yield port, holders
