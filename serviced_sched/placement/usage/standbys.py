"""The room that hosts hold for standbys."""

from collections import defaultdict

import numpy as np

from serviced_sched.model.assignment import Assignment, primary_of
from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable


class StandbyUsage:
    """Computes how much CPU and memory each host holds for standbys.

    Only one host is expected to fail at a time, so standbys whose primaries are on different hosts
    share room. A host adds up its standbys for each primary host, and holds the largest of those
    sums.
    """

    def __init__(self, table: HostTable) -> None:
        self._table = table
        # Holds the sums of CPU and memory, by row and then by primary host.
        self._sums: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)
        # For each primary host, these are the rows that have ever had one of its standbys.
        self._rows: dict[str, set[int]] = defaultdict(set)
        self._largest = np.zeros((len(table), 2), np.int64)
        self.lost_primary: str | None = None

    def count(self, assignment: Assignment, service: Service, row: int, sign: int) -> None:
        sums, primary = self._sums[row], primary_of(assignment)
        cpu, memory = sums.get(primary, (0, 0))
        sums[primary] = cpu + sign * service.cpu, memory + sign * service.memory
        if sums[primary] == (0, 0):
            del sums[primary]
        self._rows[primary].add(row)
        self._largest[row] = [max(amounts) for amounts in zip((0, 0), *sums.values(), strict=True)]
        held = (
            self._largest[row] if self.lost_primary is None else sums.get(self.lost_primary, (0, 0))
        )
        self._table.held_cpu[row], self._table.held_memory[row] = held

    def hold_only_for(self, primary: str | None) -> None:
        """Makes hosts hold only what this host's standbys need. None holds room for all again."""
        self.lost_primary, held = primary, self._largest
        if primary is not None:
            held = np.zeros_like(held)
            for row in self._rows.get(primary, ()):
                held[row] = self._sums[row].get(primary, (0, 0))
        self._table.held_cpu[:], self._table.held_memory[:] = held.T
