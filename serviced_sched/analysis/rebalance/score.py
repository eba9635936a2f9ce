"""Computes the cluster score, and updates it after each move. A lower score is better.

The score is a weighted sum of the broken rules, the unmet preferences, and the unevenness of the
load in each pool.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from serviced_sched.analysis.rebalance import work_units
from serviced_sched.analysis.rebalance.evenness import RESOURCES, Evenness, size_of
from serviced_sched.analysis.rebalance.violations import ViolationChecker, Violations
from serviced_sched.model.api import ScoreKind
from serviced_sched.model.assignment import Assignment
from serviced_sched.placement.ledger import Ledger

# The weights are so far apart that rules come before preferences, and preferences before evenness.
WEIGHTS = {"evenness": 1, "preference": 10, "rule": 1000}

# A service's key and an index.
SlotId = tuple[str, int]
_WHOLE_SERVICE = -1  # This index holds the violations of a service as a whole.
_NO_VIOLATIONS = Violations()
# Up to this many instances of a service, it is faster to check each than to group equal ones.
_MAX_CHECKED_SINGLY = 4


class Term(NamedTuple):
    """One part of the score of one pool."""

    pool: str
    kind: ScoreKind
    name: str
    amount: float

    @property
    def score(self) -> float:
        return WEIGHTS[self.kind] * self.amount


def total_score(terms: Iterable[Term]) -> float:
    return sum(term.score for term in terms)


def slot_of(assignment: Assignment) -> SlotId:
    return assignment.service, assignment.index


class Scorecard:
    """The score of a ledger. Unreachable hosts and the hosts in `left_out` do not count."""

    def __init__(self, ledger: Ledger, left_out: Collection[str] = ()) -> None:
        self._ledger, table = ledger, ledger.table
        # Violations count on `present` hosts. Instances may move to `usable` hosts, and evenness is
        # measured over `counted` hosts.
        self.present = table.reachable & (table.column(lambda host: host.name in left_out) == 0)
        self.usable = self.present & table.is_open
        self.counted = self.usable & ~table.burst
        self.evenness = Evenness(table, self.counted)
        self.checker = ViolationChecker(ledger, self.usable)
        self.violations: dict[SlotId, Violations] = {}  # Slots with no violation are left out.
        self.broken = self.unmet = 0
        self.work = 0  # The work that the search has done so far. See `work_units.py`.
        assignments = [
            assignment for host in table.names for assignment in ledger.assignments_on(host)
        ]
        self._replaced = {
            slot_of(assignment) for assignment in assignments if assignment.is_successor
        }
        self._recheck(
            assignments,
            {assignment.service for assignment in assignments},
            lambda assignment: assignment.host,
        )

    @property
    def penalty(self) -> int:
        return WEIGHTS["rule"] * self.broken + WEIGHTS["preference"] * self.unmet

    @property
    def value(self) -> float:
        return self.penalty + self.evenness.total()

    def is_broken(self, slot: SlotId) -> bool:
        return bool(self.violations.get(slot, _NO_VIOLATIONS).broken)

    def penalty_of(self, slot: SlotId) -> int:
        """Returns the part of the penalty that this slot's own violations cause."""
        broken, unmet = self.violations.get(slot, _NO_VIOLATIONS)
        return WEIGHTS["rule"] * len(broken) + WEIGHTS["preference"] * sum(n for _, n in unmet)

    def terms(self) -> list[Term]:
        deviations = self.evenness.deviations().T.tolist()
        amounts: dict[tuple[str, ScoreKind, str], float] = defaultdict(int)
        for pool, pool_deviations in zip(self.evenness.pools, deviations, strict=True):
            for name, amount in zip(RESOURCES, pool_deviations, strict=True):
                amounts[pool, "evenness", name] = round(amount, 12)
        for (key, _), violations in self.violations.items():
            pool = self._ledger.service(key).pool
            for name in violations.broken:
                amounts[pool, "rule", name] += 1
            for name, amount in violations.unmet:
                amounts[pool, "preference", name] += amount
        return sorted(Term(*key, amount) for key, amount in amounts.items())

    def record_move(
        self, old: Assignment, new: Assignment, hosts: Collection[str]
    ) -> dict[SlotId, Violations]:
        """Updates the score after a move that the ledger already has.

        `hosts` are all the hosts whose room changed. Returns the earlier violations of the slots
        that changed, with which `apply_known_move` can undo the move.

        An unrelated instance on those hosts is checked again only if it already has a violation,
        because a move that the rules allow cannot give it one.
        """
        ledger, checker = self._ledger, self.checker
        self._move_load(old, new)
        service = ledger.service(new.service)
        related = checker.related(service)
        assignments = [
            new,
            *(assignment for key in related for assignment in ledger.assignments_of(key)),
        ]
        counts = Counter(assignment.service for assignment in assignments)
        signatures = {
            k: checker.host_signatures(ledger.service(k))
            for k, n in counts.items()
            if n > _MAX_CHECKED_SINGLY
        }
        self.work += sum(checker.query_cost(ledger.service(key)) for key in signatures)
        if self.violations:
            for host in hosts:
                for assignment in ledger.assignments_on(host):
                    known = self.violations.get(slot_of(assignment))
                    if known and (
                        assignment.service == new.service or checker.depends_on_neighbours(known)
                    ):
                        assignments.append(assignment)

        def host_key(assignment: Assignment) -> object:
            if assignment.host in hosts or not (by_host := signatures.get(assignment.service)):
                return assignment.host
            broken = self.violations.get(slot_of(assignment), _NO_VIOLATIONS).broken
            return by_host[ledger.table.row[assignment.host]], broken

        return self._recheck(assignments, [new.service], host_key)

    def apply_known_move(
        self, old: Assignment, new: Assignment, violations: dict[SlotId, Violations]
    ) -> dict[SlotId, Violations]:
        """Updates the score like `record_move`, for a move whose violations are already known."""
        self._move_load(old, new)
        return {slot: self._set_violations(slot, known) for slot, known in violations.items()}

    def _move_load(self, old: Assignment, new: Assignment) -> None:
        ledger = self._ledger
        size, row = size_of(ledger, ledger.service(new.service)), ledger.table.row
        if not old.is_freed:  # An instance that has finished its work may move with its data.
            self.evenness.add(row[old.host], -size)
        if not new.is_freed:
            self.evenness.add(row[new.host], size)

    def _recheck(
        self,
        assignments: Collection[Assignment],
        services: Iterable[str],
        host_key: Callable[[Assignment], object],
    ) -> dict[SlotId, Violations]:
        """Checks these assignments and services, and returns the old violations that changed.

        Among assignments of one kind that have the same `host_key`, the rules are asked about only
        one.
        """
        ledger, known = self._ledger, self._ledger.snapshot.services
        answers: dict[tuple[object, object], Violations] = {}
        found = {
            (key, _WHOLE_SERVICE): self.checker.find_service_violations(ledger.service(key))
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
                if (group := (self.checker.kind(assignment), host_key(assignment))) not in answers:
                    answers[group] = self.checker.find_violations(assignment)
                    self.work += self.checker.query_cost(known[assignment.service])
                found[slot_of(assignment)] = answers[group]
        self.work += len(assignments) // work_units.LOOKUPS_PER_UNIT
        changed = {
            s: violations
            for s, violations in found.items()
            if violations != self.violations.get(s, _NO_VIOLATIONS)
        }
        return {
            slot: self._set_violations(slot, violations) for slot, violations in changed.items()
        }

    def _set_violations(self, slot: SlotId, violations: Violations) -> Violations:
        """Stores the violations of a slot, and returns the ones that it had before."""
        before = self.violations.pop(slot, _NO_VIOLATIONS)
        if violations != _NO_VIOLATIONS:
            self.violations[slot] = violations
        self.broken += len(violations.broken) - len(before.broken)
        self.unmet += sum(n for _, n in violations.unmet) - sum(n for _, n in before.unmet)
        return before
