"""Each service's copies, and how many of them each host has."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from serviced_sched.model.assignment import Copy
from serviced_sched.placement.table import HostTable, Vector

_MAX_CACHED = 256
_NOT_STANDING = ("stop", "standby")


class Census:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        self._copies: dict[str, set[Copy]] = {}
        self._counts: dict[str, Vector] = {}
        self._held: Counter[str] = Counter()
        self._leaving: dict[str, Vector] = {}

    def count(self, copy: Copy, row: int, sign: int) -> None:
        key = copy.service
        if sign > 0:
            self._copies.setdefault(key, set()).add(copy)
        else:
            self._copies[key].remove(copy)
            if not self._copies[key]:
                del self._copies[key]
        if (counts := self._counts.get(key)) is not None:
            counts[0, row] += sign * copy.takes_room
            counts[1, row] += sign * (copy.goal not in _NOT_STANDING)
        if copy.is_successor:
            self._held[key] += sign
        if self._leaving and copy.index >= 0:  # a trial's copies succeed none
            self._leaving.pop(key, None)

    def copies(self, service: str) -> Collection[Copy]:
        return self._copies.get(service, ())

    def present(self, service: str) -> Vector:
        present: Vector = self._tally(service)[0]
        return present

    def standing(self, service: str) -> Vector:
        """A slot that is being replaced counts once, where its successor is."""
        standing: Vector = self._tally(service)[1]
        if self._held.get(service):
            standing = standing - self._predecessors(service)
        return standing * ~(self._table.lost | self._table.emptying)

    def _tally(self, service: str) -> Vector:
        if service not in self._counts:
            if len(self._counts) >= _MAX_CACHED:
                self._counts.clear()
                self._leaving.clear()
            counts = self._counts[service] = np.zeros((2, len(self._table)), np.int64)
            kinds = Counter(
                (copy.host, copy.takes_room, copy.goal not in _NOT_STANDING)
                for copy in self.copies(service)
            )
            for (host, present, standing), number in kinds.items():
                counts[:, self._table.row[host]] += number * present, number * standing
        return self._counts[service]

    def _predecessors(self, service: str) -> Vector:
        if service not in self._leaving:
            succeeded = {copy.index for copy in self.copies(service) if copy.is_successor}
            leaving = self._leaving[service] = self._table.zeros()
            for copy in self.copies(service):
                leaving[self._table.row[copy.host]] += copy.is_active and copy.index in succeeded
        return self._leaving[service]
