"""Reuses the placements found for one loss, since most losses in a large pool are alike."""

from collections import Counter
from collections.abc import Hashable, Iterable

from serviced_sched.model.assignment import Assignment
from serviced_sched.placement.table import Mask
from serviced_sched.planning.redundancy.bounds import assured_total, swap_keys
from serviced_sched.planning.redundancy.greedy import Arrangement
from serviced_sched.planning.redundancy.losses import lost_assignment
from serviced_sched.planning.state import PlanState

_MAX_KEPT = 32


class SolvedLosses:
    """Remembers the most recent solutions. They are valid for one state of the ledger."""

    def __init__(self, state: PlanState) -> None:
        self._state, self._row = state, state.ledger.table.row
        self._known: list[tuple[Counter[Hashable], list[int]]] = []

    def covers(self, gone: Mask, assignments: Iterable[Assignment]) -> bool:
        """Returns whether an earlier solution also solves this loss.

        It does if it placed at least as many instances of each kind, on hosts that survive this
        loss.
        """
        counts = self._count(assignments)
        if assured_total(self._state, counts.total()) < counts.total():
            return False  # Services that are otherwise alike may need separate subnets.
        wanted = counts.items()
        return any(
            all(placed[kind] >= number for kind, number in wanted) and not gone[rows].any()
            for placed, rows in reversed(self._known)
        )

    def add(self, found: Arrangement) -> None:
        placed = self._count(lost_assignment(each.request) for each in found.placements)
        del placed[None]
        rows = [self._row[each.host] for each in found.placements]
        self._known = [*self._known[1 - _MAX_KEPT :], (placed, rows)]

    def _count(self, assignments: Iterable[Assignment]) -> Counter[Hashable]:
        keys = swap_keys(self._state)
        return Counter(keys.get(assignment.service) for assignment in assignments)
