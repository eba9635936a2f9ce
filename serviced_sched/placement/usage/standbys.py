"""The room that hosts hold for standbys."""

from collections import Counter, defaultdict

import numpy as np

from serviced_sched.model.assignment import Assignment, primary_of
from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable, Vector


class HeldRoom:
    """How much of one resource each host holds. It keeps `amounts` up to date, in place.

    Only one host is expected to fail at a time, so standbys whose primaries are on different hosts
    share room. A host adds up its standbys for each primary host, and holds the largest of those
    sums.
    """

    def __init__(self, amounts: Vector) -> None:
        self.amounts = amounts
        # Holds the sums by row, and then by primary host.
        self._sums: dict[int, Counter[str]] = defaultdict(Counter)
        # For each primary host, these are the rows that have ever had one of its standbys.
        self._rows: dict[str, set[int]] = defaultdict(set)
        self._largest = np.zeros_like(amounts)

    def add(self, amount: int, row: int, primary: str, lost_primary: str | None) -> None:
        sums = self._sums[row]
        sums[primary] += amount
        if not sums[primary]:
            del sums[primary]
        self._rows[primary].add(row)
        self._largest[row] = max((0, *sums.values()))
        self.amounts[row] = self._largest[row] if lost_primary is None else sums[lost_primary]

    def hold_only_for(self, primary: str | None) -> None:
        if primary is None:
            self.amounts[:] = self._largest
            return
        self.amounts[:] = 0
        for row in self._rows.get(primary, ()):
            self.amounts[row] = self._sums[row][primary]


class StandbyUsage:
    """Computes how much CPU, memory and named resources each host holds for standbys."""

    def __init__(self, table: HostTable) -> None:
        self._cpu, self._memory = HeldRoom(table.held_cpu), HeldRoom(table.held_memory)
        self.named: dict[str, HeldRoom] = defaultdict(lambda: HeldRoom(table.zeros()))
        self.lost_primary: str | None = None

    def count(self, assignment: Assignment, service: Service, row: int, sign: int) -> None:
        primary = primary_of(assignment)
        wanted = [(self._cpu, service.cpu), (self._memory, service.memory)]
        wanted += ((self.named[name], amount) for name, amount in service.resources.items())
        for held, amount in wanted:
            held.add(sign * amount, row, primary, self.lost_primary)

    def hold_only_for(self, primary: str | None) -> None:
        """Makes hosts hold only what this host's standbys need. None holds room for all again."""
        self.lost_primary = primary
        for held in (self._cpu, self._memory, *self.named.values()):
            held.hold_only_for(primary)
