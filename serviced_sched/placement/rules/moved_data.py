"""The rule for an instance that brings data with it. Its host must be able to take that data."""

from collections.abc import Hashable

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.model.transfer import room_needed
from serviced_sched.model.units import format_size
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import UNLIMITED, FixedRule
from serviced_sched.placement.table import Vector


class MovedDataRule(FixedRule):
    """A host that has not reported its free space is allowed, and checks before it receives."""

    name, stage = "moved_data", "room"
    applies_to_running = False
    limits_data = True

    def room(self, request: PlacementRequest) -> Vector | None:
        if request.brings is None:
            return None
        arriving = self._arriving()
        problems = (self._problem(host, request.brings, arriving) for host in self.table.names)
        room: Vector = UNLIMITED * np.array([not problem for problem in problems])
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        host = self.table.names[row]
        return f"{host} {self._problem(host, request.brings or 0, self._arriving())}"

    def requirement(self, service: Service) -> Hashable:
        return None

    def _problem(self, host: str, size: int, arriving: dict[str, int]) -> str:
        report = self.ledger.snapshot.reports.get(host)
        if not (report and report.storage):
            return ""
        if problem := report.storage.copy_problem:
            return f"cannot receive data: {problem}"
        if report.storage.free is None or not size:
            return ""
        free, needed = max(report.storage.free - arriving.get(host, 0), 0), room_needed(size)
        if free >= needed:
            return ""
        return (
            f"has {format_size(free)} of free disk space, and the data needs {format_size(needed)}"
        )

    def _arriving(self) -> dict[str, int]:
        """Returns the bytes that are on their way to each host."""
        volumes, arriving = self.ledger.volumes, dict[str, int]()
        for transfer in volumes.transfers():
            stored = volumes.in_move(transfer.number)
            coming = {r.id.live for _, r in stored if r.is_incomplete and r.id.kind != "disk"}
            size = volumes.size_of(transfer.source, coming).size
            arriving[transfer.target] = arriving.get(transfer.target, 0) + size
        return arriving
