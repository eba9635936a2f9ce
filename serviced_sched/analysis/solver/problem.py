"""The instances to place, as one column for each batch of them and host."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from serviced_sched.analysis.solver.milp import Program, ones
from serviced_sched.model.service import Service
from serviced_sched.placement.feasibility import most_room
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.table import Vector


@dataclass
class Batch:
    """Vacant slots of one service that are interchangeable."""

    request: PlacementRequest  # of the first, which stands for all of them
    kept: bool  # as the ordinary plan has them
    slots: list[int] = field(default_factory=list)
    ordinary: dict[int, int] = field(default_factory=dict)  # slot: its row in the ordinary plan

    @property
    def service(self) -> Service:
        return self.request.service


class Problem:
    def __init__(self, ledger: Ledger, batches: Sequence[Batch], program: Program) -> None:
        self.ledger, self.table, self.program = ledger, ledger.table, program
        self.batches = batches
        self.columns: list[dict[int, int]] = []  # of each batch, by row
        self.ordinary: dict[int, int] = {}  # each column's value in the ordinary plan
        self.services = {b.service.key: ledger.service(b.service.key) for b in batches}
        self.wanted: Counter[str] = Counter()
        self.on_host: dict[int, list[tuple[Batch, int]]] = defaultdict(list)
        self._of_service: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for batch in batches:
            self._add(batch)

    def of(self, key: str) -> list[tuple[int, int]]:
        """A service's rows and columns."""
        return self._of_service.get(key, [])

    def grouped(self, keys: Iterable[str], codes: Vector) -> dict[int, list[int]]:
        """These services' columns, by the code of their host."""
        groups: dict[int, list[int]] = defaultdict(list)
        for key in keys:
            for row, column in self.of(key):
                groups[int(codes[row])].append(column)
        return dict(groups)

    def _add(self, batch: Batch) -> None:
        # A quota may leave room only for the slots that it counts already, so they come first.
        batch.slots.sort(
            key=lambda index: not self.ledger.quotas.has_slot(batch.service.key, index)
        )
        usual, columns = Counter(batch.ordinary.values()), {}
        if batch.kept:
            columns = {row: self.program.column(n, n) for row, n in sorted(usual.items())}
        else:
            with self.ledger.trial() as trial:
                trial.ignore_quotas()  # they have constraints of their own
                room = most_room(self.ledger, batch.request)
            room = np.minimum(room, len(batch.slots))
            if batch.request.only_host is not None:
                room *= self.table.only(batch.request.only_host)
            columns = {r: self.program.column(int(room[r])) for r in np.flatnonzero(room).tolist()}
        self.program.row(ones(columns.values()), len(batch.slots))
        self.columns.append(columns)
        self.wanted[batch.service.key] += len(batch.slots)
        for row, column in columns.items():
            self.ordinary[column] = usual[row]
            self.on_host[row].append((batch, column))
            self._of_service[batch.service.key].append((row, column))
