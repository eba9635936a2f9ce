"""Makes the solver's variables from the instances to place.

Interchangeable slots form a batch. There is one column for each batch and each host that has room
for it, and its value is the number of the batch's instances on that host. A variable named `row` is
a host's position in the host table, not a row of the program.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from serviced_sched.analysis.solver.integer_program import IntegerProgram, sum_of
from serviced_sched.model.service import Service
from serviced_sched.placement.feasibility import most_room
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.table import Vector


@dataclass
class Batch:
    """Vacant slots of one service that are interchangeable."""

    request: PlacementRequest  # The first slot's request, which stands for all of them.
    keep_ordinary: bool  # Whether the slots must stay where the ordinary plan puts them.
    slots: list[int] = field(default_factory=list)
    # For each slot, the row of its host in the ordinary plan.
    ordinary: dict[int, int] = field(default_factory=dict)

    @property
    def service(self) -> Service:
        return self.request.service


class Problem:
    def __init__(self, ledger: Ledger, batches: Sequence[Batch], program: IntegerProgram) -> None:
        self.ledger, self.table, self.program = ledger, ledger.table, program
        self.batches = batches
        self.columns: list[dict[int, int]] = []  # For each batch, its columns by host row.
        self.ordinary: dict[int, int] = {}  # Each column's value in the ordinary plan.
        self.services = {b.service.key: ledger.service(b.service.key) for b in batches}
        self.wanted: Counter[str] = Counter()
        self.on_host: dict[int, list[tuple[Batch, int]]] = defaultdict(list)
        self._of_service: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for batch in batches:
            self._add_batch(batch)

    def columns_of(self, key: str) -> list[tuple[int, int]]:
        """Returns a (host row, column) pair for each column of the service."""
        return self._of_service.get(key, [])

    def group_columns(self, keys: Iterable[str], codes: Vector) -> dict[int, list[int]]:
        """Returns the columns of these services, grouped by the code that their host has."""
        groups: dict[int, list[int]] = defaultdict(list)
        for key in keys:
            for row, column in self.columns_of(key):
                groups[int(codes[row])].append(column)
        return dict(groups)

    def _add_batch(self, batch: Batch) -> None:
        # A quota may have room only for the slots that it already counts, so those come first.
        batch.slots.sort(
            key=lambda index: not self.ledger.quotas.has_slot(batch.service.key, index)
        )
        ordinary_counts, columns = Counter(batch.ordinary.values()), {}
        if batch.keep_ordinary:
            columns = {
                row: self.program.add_column(n, n) for row, n in sorted(ordinary_counts.items())
            }
        else:
            with self.ledger.trial() as trial:
                trial.ignore_quotas()  # Quotas get constraints of their own.
                room = most_room(self.ledger, batch.request)
            room = np.minimum(room, len(batch.slots))
            if batch.request.only_host is not None:
                room *= self.table.only(batch.request.only_host)
            columns = {
                r: self.program.add_column(int(room[r])) for r in np.flatnonzero(room).tolist()
            }
        self.program.add_row(sum_of(columns.values()), len(batch.slots))
        self.columns.append(columns)
        self.wanted[batch.service.key] += len(batch.slots)
        for row, column in columns.items():
            self.ordinary[column] = ordinary_counts[row]
            self.on_host[row].append((batch, column))
            self._of_service[batch.service.key].append((row, column))
