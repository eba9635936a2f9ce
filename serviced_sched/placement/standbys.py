"""The room that hosts hold for standbys. Only one host is expected to fail, so it is shared."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from serviced_sched.model.assignment import Copy, primary_of
from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable


class StandbyBook:
    """A host holds the largest sum over the standbys that have one primary host."""

    def __init__(self, table: HostTable) -> None:
        self._table = table
        # CPU and memory: by row, then by primary host.
        self._sums: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)
        self._rows: dict[str, set[int]] = defaultdict(set)  # that have had a primary's standbys
        self._largest = np.zeros((len(table), 2), np.int64)
        self._losing: str | None = None

    def count(self, copy: Copy, service: Service, row: int, sign: int) -> None:
        sums, primary = self._sums[row], primary_of(copy)
        cpu, memory = sums.get(primary, (0, 0))
        sums[primary] = cpu + sign * service.cpu, memory + sign * service.memory
        if sums[primary] == (0, 0):
            del sums[primary]
        self._rows[primary].add(row)
        self._largest[row] = [max(amounts) for amounts in zip((0, 0), *sums.values(), strict=True)]
        held = self._largest[row] if self._losing is None else sums.get(self._losing, (0, 0))
        self._table.held_cpu[row], self._table.held_memory[row] = held

    @contextmanager
    def after_losing(self, primary: str) -> Iterator[None]:
        """Hosts hold only what this one's standbys need, as the rest is theirs to share."""
        before = self._losing
        try:
            self._lose(primary)
            yield
        finally:
            self._lose(before)

    def _lose(self, primary: str | None) -> None:
        self._losing, held = primary, self._largest
        if primary is not None:
            held = np.zeros_like(held)
            for row in self._rows.get(primary, ()):
                held[row] = self._sums[row].get(primary, (0, 0))
        self._table.held_cpu[:], self._table.held_memory[:] = held.T
