"""The cluster score, kept up to date one move at a time. Lower is better."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.analysis.rebalance import costs
from serviced_sched.analysis.rebalance.violations import ViolationChecker, Violations
from serviced_sched.model.api import ScoreKind
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.placement import resources
from serviced_sched.placement.host_view import reservations
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.table import HostTable, Mask, Vector

Numbers: TypeAlias = NDArray[np.float64]

RESOURCES = ("memory", "cpu")  # the first axis of every array here


# So far apart that rules come before preferences, and preferences before evenness.
WEIGHTS = {"evenness": 1, "preference": 10, "rule": 1000}

SlotId = tuple[str, int]
_WHOLE_SERVICE = -1  # in place of an index
_NONE = Violations()
_FEW = 4  # copies of a service, which are sooner asked about than sorted into likes


def size_of(service: Service) -> Numbers:
    return resources.size(service).astype(float)


class Evenness:
    """How unevenly each pool's hosts are reserved, and what a move would do to that.

    It keeps each pool's sum and sum of squares, so that a change costs the same at any size.
    """

    def __init__(self, table: HostTable, counted: Mask) -> None:
        self.pools = sorted(table.pools)
        number = {name: position for position, name in enumerate(self.pools)}
        self.pool = table.column(lambda host: number[host.pool])
        self.used, totals = reservations(table)
        totals *= counted
        self.weight: Numbers = (totals > 0) / np.maximum(totals, 1)  # of one byte or millicore
        self.hosts = np.maximum(self._by_pool(totals > 0), 1)
        self.mean_total = self._by_pool(totals) / self.hosts
        self.recount()

    def recount(self) -> None:
        shares = self.used * self.weight
        self._sum, self._squares = self._by_pool(shares), self._by_pool(shares**2)

    def add(self, row: int, size: Numbers) -> None:
        before = self.used[:, row] * self.weight[:, row]
        self.used[:, row] += size
        after = self.used[:, row] * self.weight[:, row]
        self._sum[:, self.pool[row]] += after - before
        self._squares[:, self.pool[row]] += after**2 - before**2

    def total(self) -> float:
        return float(_deviation(self._sum, self._squares, self.hosts).sum())

    def offsets(self) -> Numbers:
        """How far each host is above its pool's mean."""
        shares = self.used * self.weight
        means = self._by_pool(shares) / self.hosts
        offsets: Numbers = (shares - means[:, self.pool]) * (self.weight > 0)
        return offsets

    def deviations(self) -> Numbers:
        """By pool, and free of the rounding that the running sums gather."""
        return np.sqrt(self._by_pool(self.offsets() ** 2) / self.hosts)

    def after_moves(self, sizes: Numbers, sources: Vector) -> Numbers:
        """The change in the target's pool, for each of these instances and each other host."""
        sizes = sizes[:, :, None]
        shares = self.used * self.weight
        arriving = sizes * self.weight[:, None]
        leaving = sizes * self.weight[:, sources, None] * (self.pool[sources, None] == self.pool)
        squares = arriving * (2 * shares[:, None] + arriving)
        squares += leaving * (leaving - 2 * shares[:, sources, None])
        return self._change(self.pool[None], arriving - leaving, squares)

    def after_pairs(self, rows: Vector, amounts: Numbers, net: Numbers) -> Numbers:
        """The change from two moves at once, each within a pool, for many such pairs.

        `rows` has the source and target of one move and then of the other, `amounts` what each of
        those four gains by its move, and `net` what it gains by both.
        """
        weight = self.weight.take(rows, 1)
        sums = amounts * weight
        squares = sums * weight * (2 * self.used.take(rows, 1) + net)
        if len(self.pools) == 1:
            return self._change(self.pool[:1], sums.sum(1), squares.sum(1))
        first, second = self.pool[rows[0]], self.pool[rows[2]]
        apart = np.array([[False], [False], [True], [True]]) & (first != second)
        one, other = (
            self._change(pool, (sums * part).sum(1), (squares * part).sum(1))
            for pool, part in ((first, ~apart), (second, apart))
        )
        return one + other

    def _change(self, pools: Vector, sums: Numbers, squares: Numbers) -> Numbers:
        total, square, hosts = (a.take(pools, 1) for a in (self._sum, self._squares, self.hosts))
        after = _deviation(total + sums, square + squares, hosts)
        change: Numbers = (after - _deviation(total, square, hosts)).sum(0)
        return change

    def _by_pool(self, values: NDArray[Any]) -> Numbers:
        return np.array([np.bincount(self.pool, row, len(self.pools)) for row in values], float)


class Term(NamedTuple):
    pool: str
    kind: ScoreKind
    name: str
    amount: float

    @property
    def score(self) -> float:
        return WEIGHTS[self.kind] * self.amount


def total(terms: Iterable[Term]) -> float:
    return sum(term.score for term in terms)


def slot_of(assignment: Assignment) -> SlotId:
    return assignment.service, assignment.index


class Scorecard:
    """Hosts that are `left_out` count for nothing, like those that do not answer."""

    def __init__(self, ledger: Ledger, left_out: Collection[str] = ()) -> None:
        self._ledger, table = ledger, ledger.table
        self.present = table.reachable & (table.column(lambda host: host.name in left_out) == 0)
        self.usable = self.present & table.is_open
        self.counted = self.usable & ~table.burst
        self.evenness = Evenness(table, self.counted)
        self.judge = ViolationChecker(ledger, self.usable)
        self.faults: dict[SlotId, Violations] = {}  # only those that have any
        self.broken = self.unmet = 0
        self.work = 0  # in the units of `work`
        every = [assignment for host in table.names for assignment in ledger.assignments_on(host)]
        self._replaced = {slot_of(assignment) for assignment in every if assignment.is_successor}
        self._judge(
            every, {assignment.service for assignment in every}, lambda assignment: assignment.host
        )

    @property
    def penalty(self) -> int:
        return WEIGHTS["rule"] * self.broken + WEIGHTS["preference"] * self.unmet

    @property
    def value(self) -> float:
        return self.penalty + self.evenness.total()

    def is_broken(self, slot: SlotId) -> bool:
        return bool(self.faults.get(slot, _NONE).broken)

    def blame(self, slot: SlotId) -> int:
        """Its own part of the penalty."""
        broken, unmet = self.faults.get(slot, _NONE)
        return WEIGHTS["rule"] * len(broken) + WEIGHTS["preference"] * sum(n for _, n in unmet)

    def terms(self) -> list[Term]:
        deviations = self.evenness.deviations().T.tolist()
        amounts: dict[tuple[str, ScoreKind, str], float] = defaultdict(int)
        for pool, own in zip(self.evenness.pools, deviations, strict=True):
            for name, amount in zip(RESOURCES, own, strict=True):
                amounts[pool, "evenness", name] = round(amount, 12)
        for (key, _), faults in self.faults.items():
            pool = self._ledger.service(key).pool
            for name in faults.broken:
                amounts[pool, "rule", name] += 1
            for name, amount in faults.unmet:
                amounts[pool, "preference", name] += amount
        return sorted(Term(*key, amount) for key, amount in amounts.items())

    def moved(
        self, old: Assignment, new: Assignment, hosts: Collection[str]
    ) -> dict[SlotId, Violations]:
        """Once the ledger has it. `hosts` are all whose room changed. Returns what undoes it.

        A move that the rules allow gives no fault to an unrelated neighbour that had none.
        """
        ledger, judge = self._ledger, self.judge
        self._shift(old, new)
        service = ledger.service(new.service)
        related = judge.related(service)
        assignments = [
            new,
            *(assignment for key in related for assignment in ledger.assignments_of(key)),
        ]
        counts = Counter(assignment.service for assignment in assignments)
        likeness = {k: judge.likeness(ledger.service(k)) for k, n in counts.items() if n > _FEW}
        self.work += sum(judge.price(ledger.service(key)) for key in likeness)
        for host in hosts if self.faults else ():
            for assignment in ledger.assignments_on(host):
                own = self.faults.get(slot_of(assignment))
                if own and (assignment.service == new.service or judge.turns_on_neighbours(own)):
                    assignments.append(assignment)

        def place(assignment: Assignment) -> object:
            if assignment.host in hosts or not (marks := likeness.get(assignment.service)):
                return assignment.host
            return marks[ledger.table.row[assignment.host]], self.faults.get(
                slot_of(assignment), _NONE
            ).broken

        return self._judge(assignments, [new.service], place)

    def recall(
        self, old: Assignment, new: Assignment, faults: dict[SlotId, Violations]
    ) -> dict[SlotId, Violations]:
        """Like `moved`, where the outcome is known."""
        self._shift(old, new)
        return {slot: self._set(slot, own) for slot, own in faults.items()}

    def _shift(self, old: Assignment, new: Assignment) -> None:
        size, row = size_of(self._ledger.service(new.service)), self._ledger.table.row
        self.evenness.add(row[old.host], -size)
        self.evenness.add(row[new.host], size)

    def _judge(
        self,
        assignments: Collection[Assignment],
        services: Iterable[str],
        place: Callable[[Assignment], object],
    ) -> dict[SlotId, Violations]:
        """Of the copies of one kind whose `place` is equal, only one is asked about."""
        ledger, known = self._ledger, self._ledger.snapshot.services
        verdicts: dict[tuple[object, object], Violations] = {}
        found = {
            (key, _WHOLE_SERVICE): self.judge.crowding(ledger.service(key))
            for key in services
            if key in known
        }
        for assignment in assignments:
            stays = (
                assignment.is_active
                and assignment.service in known
                and slot_of(assignment) not in self._replaced
            )
            if stays and self.present[ledger.table.row[assignment.host]]:
                if (alike := (self.judge.kind(assignment), place(assignment))) not in verdicts:
                    verdicts[alike] = self.judge.faults(assignment)
                    self.work += self.judge.price(known[assignment.service])
                found[slot_of(assignment)] = verdicts[alike]
        self.work += len(assignments) // costs.COPIES_PER_UNIT
        changed = {s: faults for s, faults in found.items() if faults != self.faults.get(s, _NONE)}
        return {slot: self._set(slot, faults) for slot, faults in changed.items()}

    def _set(self, slot: SlotId, faults: Violations) -> Violations:
        before = self.faults.pop(slot, _NONE)
        if faults != _NONE:
            self.faults[slot] = faults
        self.broken += len(faults.broken) - len(before.broken)
        self.unmet += sum(n for _, n in faults.unmet) - sum(n for _, n in before.unmet)
        return before


def _deviation(total: Numbers, squares: Numbers, hosts: Numbers) -> Numbers:
    deviation: Numbers = np.sqrt(np.maximum(squares / hosts - (total / hosts) ** 2, 0))
    return deviation
