"""The room that hosts hold for standbys. Only one host is expected to fail, so it is shared."""

from collections.abc import Iterator
from contextlib import contextmanager

from serviced_sched.model.assignment import Copy, primary_of
from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable


class StandbyBook:
    """A host holds the largest sum over the standbys that have one primary host."""

    def __init__(self, table: HostTable) -> None:
        self._table = table
        self._sums: dict[int, dict[str, tuple[int, int]]] = {}  # by row, then by primary host
        self._losing: str | None = None

    def count(self, copy: Copy, service: Service, row: int, sign: int) -> None:
        sums, primary = self._sums.setdefault(row, {}), primary_of(copy)
        cpu, memory = sums.get(primary, (0, 0))
        sums[primary] = cpu + sign * service.cpu, memory + sign * service.memory
        if sums[primary] == (0, 0):
            del sums[primary]
        self._hold(row)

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
        self._losing = primary
        for row in self._sums:
            self._hold(row)

    def _hold(self, row: int) -> None:
        sums = self._sums[row]
        held = list(sums.values()) if self._losing is None else [sums.get(self._losing, (0, 0))]
        self._table.held_cpu[row] = max((cpu for cpu, _ in held), default=0)
        self._table.held_memory[row] = max((memory for _, memory in held), default=0)
