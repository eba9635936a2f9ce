"""Each service's copies, and how many of them each host has."""

from collections import Counter
from collections.abc import Collection, Iterable
from operator import attrgetter

import numpy as np

from serviced_sched.model.assignment import Copy
from serviced_sched.placement.table import HostTable, Vector

_MAX_CACHED = 256
_NOT_STANDING = ("stop", "standby")
_ORDER = attrgetter("index", "since", "host", "serial")


class Census:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        self._copies: dict[str, dict[int, Copy]] = {}  # by a number made of serial and row
        self._ordered: dict[str, list[Copy]] = {}
        self._counts: dict[str, tuple[Vector, Vector]] = {}
        self._held: Counter[str] = Counter()
        self._leaving: dict[str, Vector] = {}

    def count(self, copies: Iterable[Copy], sign: int) -> None:
        rows, by_service, tallied = self._table.row, self._copies, self._counts
        size, has_caches = len(rows), bool(self._ordered or tallied or self._leaving)
        for copy in copies:
            key, row, runs = copy.service, rows[copy.host], copy.goal == "run"
            if (own := by_service.get(key)) is None:
                own = by_service[key] = {}
            if sign > 0:
                own[copy.serial * size + row] = copy
            else:
                del own[copy.serial * size + row]
                if not own:
                    del by_service[key]
            if not runs and copy.is_successor:
                self._held[key] += sign
            if not has_caches:
                continue
            if key in self._ordered:
                del self._ordered[key]
            if key in tallied:
                present, standing = tallied[key]
                present.data[row] += sign * (runs or copy.takes_room)
                standing.data[row] += sign * (copy.goal not in _NOT_STANDING)
            if self._leaving and copy.index >= 0:  # a trial's copies succeed none
                self._leaving.pop(key, None)

    def copies(self, service: str) -> Collection[Copy]:
        return own.values() if (own := self._copies.get(service)) else ()

    def in_order(self, service: str) -> list[Copy]:
        if service not in self._copies:
            return []
        if service not in self._ordered:
            self._ordered[service] = sorted(self._copies[service].values(), key=_ORDER)
        return self._ordered[service].copy()

    def present(self, service: str) -> Vector:
        return self._tally(service)[0]

    def standing(self, service: str) -> Vector:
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
            for copy in self.copies(service):
                row = self._table.row[copy.host]
                present[row] += copy.takes_room
                standing[row] += copy.goal not in _NOT_STANDING
        return self._counts[service]

    def _predecessors(self, service: str) -> Vector:
        if service not in self._leaving:
            succeeded = {copy.index for copy in self.copies(service) if copy.is_successor}
            leaving = self._leaving[service] = self._table.zeros()
            for copy in self.copies(service):
                leaving[self._table.row[copy.host]] += copy.is_active and copy.index in succeeded
        return self._leaving[service]
