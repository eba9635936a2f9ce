"""Each service's assignments by host, and the room that hosts hold for standbys."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import count, filterfalse
from operator import attrgetter

import numpy as np

from serviced_sched.model.assignment import Assignment, primary_of
from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable, Vector

_MAX_CACHED = 256
_MAX_HOSTS = 1_000_003  # a prime, so that keys that are multiples of it hash well
_NOT_STANDING = ("stop", "standby")
_ORDER = attrgetter("index", "since", "host", "serial")


class AssignmentIndex:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        # By service, and then by a number that is made of the serial and the host's number.
        self._assignments: dict[str, dict[int, Assignment]] = {}
        self._host_numbers = dict(table.row)  # unlike its row, a host's number never changes
        self._ordered: dict[str, list[Assignment]] = {}
        self._counts: dict[str, tuple[Vector, Vector]] = {}
        self._held: Counter[str] = Counter()
        self._leaving: dict[str, Vector] = {}

    def set_table(self, table: HostTable) -> None:
        """Follows a change of hosts. A host that has left must have no assignment."""
        numbers = {name: n for name, n in self._host_numbers.items() if name in table.row}
        unused = filterfalse(set(numbers.values()).__contains__, count())
        numbers.update(zip(table.row.keys() - numbers.keys(), unused, strict=False))
        self._table, self._host_numbers = table, numbers
        self._counts.clear()
        self._leaving.clear()

    def count(self, assignments: Iterable[Assignment], sign: int) -> None:
        numbers, by_service, tallied = self._host_numbers, self._assignments, self._counts
        has_caches = bool(self._ordered or tallied or self._leaving)
        for assignment in assignments:
            key, runs = assignment.service, assignment.goal == "run"
            if (own := by_service.get(key)) is None:
                own = by_service[key] = {}
            if sign > 0:
                own[assignment.serial * _MAX_HOSTS + numbers[assignment.host]] = assignment
            else:
                del own[assignment.serial * _MAX_HOSTS + numbers[assignment.host]]
                if not own:
                    del by_service[key]
            if not runs and assignment.is_successor:
                self._held[key] += sign
            if not has_caches:
                continue
            if key in self._ordered:
                del self._ordered[key]
            if key in tallied:
                present, standing = tallied[key]
                row = self._table.row[assignment.host]
                present.data[row] += sign * (runs or assignment.takes_room)
                standing.data[row] += sign * (assignment.goal not in _NOT_STANDING)
            if self._leaving and assignment.index >= 0:  # a trial's copies succeed none
                self._leaving.pop(key, None)

    def assignments(self, service: str) -> Collection[Assignment]:
        return own.values() if (own := self._assignments.get(service)) else ()

    def in_order(self, service: str) -> list[Assignment]:
        if service not in self._assignments:
            return []
        if service not in self._ordered:
            self._ordered[service] = sorted(self._assignments[service].values(), key=_ORDER)
        return self._ordered[service].copy()

    def present_counts(self, service: str) -> Vector:
        return self._tally(service)[0]

    def staying_counts(self, service: str) -> Vector:
        """A slot that is being replaced counts once, where its successor is."""
        standing = self._tally(service)[1]
        if self._held.get(service):
            standing = standing - self._predecessors(service)
        gone = self._table.lost | self._table.emptying
        return standing * ~gone if np.count_nonzero(gone) else standing.copy()

    def _tally(self, service: str) -> tuple[Vector, Vector]:
        if service not in self._counts:
            if len(self._counts) >= _MAX_CACHED:
                self._counts.clear()
                self._leaving.clear()
            self._counts[service] = self._table.zeros(), self._table.zeros()
            present, standing = (counts.data for counts in self._counts[service])
            for assignment in self.assignments(service):
                row = self._table.row[assignment.host]
                present[row] += assignment.takes_room
                standing[row] += assignment.goal not in _NOT_STANDING
        return self._counts[service]

    def _predecessors(self, service: str) -> Vector:
        if service not in self._leaving:
            succeeded = {
                assignment.index
                for assignment in self.assignments(service)
                if assignment.is_successor
            }
            leaving = self._leaving[service] = self._table.zeros()
            for assignment in self.assignments(service):
                leaving[self._table.row[assignment.host]] += (
                    assignment.is_active and assignment.index in succeeded
                )
        return self._leaving[service]


class StandbyUsage:
    """The room that hosts hold for standbys.

    Only one host is expected to fail, so the standbys of different primary hosts share room: a host
    holds the largest sum over the standbys that have one primary host.
    """

    def __init__(self, table: HostTable) -> None:
        self._table = table
        # CPU and memory: by row, then by primary host.
        self._sums: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)
        self._rows: dict[str, set[int]] = defaultdict(set)  # that have had a primary's standbys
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
