"""The index of each service's assignments, with their counts by host."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import count, filterfalse
from operator import attrgetter

import numpy as np

from serviced_sched.model.assignment import Assignment
from serviced_sched.placement.table import HostTable, Vector

_MAX_CACHED = 256
_MAX_HOSTS = 1_000_003  # It is prime, so that keys that are multiples of it hash well.
_NOT_STAYING = ("stop", "standby")
_ORDER = attrgetter("index", "since", "host", "serial")


class AssignmentIndex:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        # The first key is the service. The second combines the serial and the host's number.
        self._assignments: dict[str, dict[int, Assignment]] = {}
        self._host_numbers = dict(table.row)  # Unlike its row, a host's number never changes.
        self._ordered: dict[str, list[Assignment]] = {}
        self._counts: dict[str, tuple[Vector, Vector]] = {}
        self._successor_counts: Counter[str] = Counter()
        self._predecessor_counts: dict[str, Vector] = {}

    def set_table(self, table: HostTable) -> None:
        """Switches to a new host table. A host that has left must have no assignment."""
        numbers = {name: n for name, n in self._host_numbers.items() if name in table.row}
        unused = filterfalse(set(numbers.values()).__contains__, count())
        numbers.update(zip(table.row.keys() - numbers.keys(), unused, strict=False))
        self._table, self._host_numbers = table, numbers
        self._counts.clear()
        self._predecessor_counts.clear()

    def count(self, assignments: Iterable[Assignment], sign: int) -> None:
        numbers, by_service, cached_counts = self._host_numbers, self._assignments, self._counts
        has_caches = bool(self._ordered or cached_counts or self._predecessor_counts)
        for assignment in assignments:
            key, runs = assignment.service, assignment.goal == "run"
            if (of_service := by_service.get(key)) is None:
                of_service = by_service[key] = {}
            if sign > 0:
                of_service[assignment.serial * _MAX_HOSTS + numbers[assignment.host]] = assignment
            else:
                del of_service[assignment.serial * _MAX_HOSTS + numbers[assignment.host]]
                if not of_service:
                    del by_service[key]
            if not runs and assignment.is_successor:
                self._successor_counts[key] += sign
            if not has_caches:
                continue
            if key in self._ordered:
                del self._ordered[key]
            if key in cached_counts:
                present, staying = cached_counts[key]
                row = self._table.row[assignment.host]
                present.data[row] += sign * (runs or assignment.is_present)
                staying.data[row] += sign * (assignment.goal not in _NOT_STAYING)
            # An instance that a trial places has a negative index, and replaces nothing.
            if self._predecessor_counts and assignment.index >= 0:
                self._predecessor_counts.pop(key, None)

    def assignments(self, service: str) -> Collection[Assignment]:
        return of_service.values() if (of_service := self._assignments.get(service)) else ()

    def services(self) -> Collection[str]:
        return self._assignments.keys()

    def in_order(self, service: str) -> list[Assignment]:
        if service not in self._assignments:
            return []
        if service not in self._ordered:
            self._ordered[service] = sorted(self._assignments[service].values(), key=_ORDER)
        return self._ordered[service].copy()

    def present_counts(self, service: str) -> Vector:
        return self._counts_by_host(service)[0]

    def staying_counts(self, service: str) -> Vector:
        """Counts a slot that is being replaced only once, on its successor's host."""
        staying = self._counts_by_host(service)[1]
        if self._successor_counts.get(service):
            staying = staying - self._count_predecessors(service)
        gone = self._table.lost | self._table.emptying
        return staying * ~gone if np.count_nonzero(gone) else staying.copy()

    def _counts_by_host(self, service: str) -> tuple[Vector, Vector]:
        """Returns two counts for each host: the assignments that take room, and those that stay."""
        if service not in self._counts:
            if len(self._counts) >= _MAX_CACHED:
                self._counts.clear()
                self._predecessor_counts.clear()
            self._counts[service] = self._table.zeros(), self._table.zeros()
            present, staying = (counts.data for counts in self._counts[service])
            for assignment in self.assignments(service):
                row = self._table.row[assignment.host]
                present[row] += assignment.is_present
                staying[row] += assignment.goal not in _NOT_STAYING
        return self._counts[service]

    def _count_predecessors(self, service: str) -> Vector:
        if service not in self._predecessor_counts:
            replaced_indexes = {
                assignment.index
                for assignment in self.assignments(service)
                if assignment.is_successor
            }
            counts = self._predecessor_counts[service] = self._table.zeros()
            for assignment in self.assignments(service):
                counts[self._table.row[assignment.host]] += (
                    assignment.is_active and assignment.index in replaced_indexes
                )
        return self._predecessor_counts[service]
