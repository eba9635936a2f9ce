"""Moves tried on a copy of the cluster. Each passes the leader's own test, and can be undone."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.rebalance import costs
from serviced_sched.analysis.rebalance.score import Scorecard, SlotId, slot_of
from serviced_sched.analysis.rebalance.violations import Violations
from serviced_sched.model.assignment import Assignment, primary_claim
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement import resources
from serviced_sched.placement.table import Mask
from serviced_sched.placement.usage.volumes import VolumeChange
from serviced_sched.planning import standbys
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.replace.budget import Budget, is_serving
from serviced_sched.planning.replace.successors import successor_for_move, why_tied
from serviced_sched.planning.slots import has_completed, is_current, slots_of
from serviced_sched.planning.state import PlanState


class Step(NamedTuple):
    gone: tuple[Assignment, ...]  # the instance, then its standby if it has one
    come: tuple[Assignment, ...]
    volumes: list[VolumeChange]  # what it changed in the volume records
    faults: dict[SlotId, Violations]  # as they were before
    outcome: dict[SlotId, Violations]
    warning: str


class TrialPlan:
    """An instance may be moved again and again here. Only where it ends up counts."""

    def __init__(
        self, snapshot: Snapshot, now: float, pool: str | None, left_out: Collection[str]
    ) -> None:
        self.state = state = PlanState(snapshot)
        self.ledger, self.table = state.ledger, state.ledger.table
        state.now = now
        for host in self.table.names:  # they are written to
            report = snapshot.reports.get(host, HostReport())
            self.ledger.set_report(host, replace(report, assignments=dict(report.assignments)))
        self.card = Scorecard(self.ledger, left_out)
        self.takers = self.card.usable  # the hosts that may be moved to
        self.is_cut_short = False
        self.steps: list[Step] = []
        self.moved: dict[SlotId, str] = {}  # those that are away, in the order in which they left
        self._budgets: dict[str, Budget] = {}
        self.original = {slot_of(assignment): assignment for assignment in self._movable(pool)}
        self.assignments = dict(self.original)

    def may_work(self, limit: int) -> bool:
        """Ask only when there is something left to try."""
        self.is_cut_short |= self.card.work >= limit
        return self.card.work < limit

    def service(self, slot: SlotId) -> Service:
        return self.ledger.service(slot[0])

    def row(self, slot: SlotId) -> int:
        return self.table.row[self.assignments[slot].host]

    def is_light(self, slot: SlotId) -> bool:
        """Whether a move loses nothing, so that it takes no broken rule to justify one."""
        service = self.service(slot)
        is_heavy = service.gang or self.ledger.volumes.has_data(service)
        return not is_heavy and is_serving(self.state, self.original[slot])

    def seeks_evenness(self, slot: SlotId) -> bool:
        return self.card.judge.traits(self.service(slot)).objective == "spread"

    def targets(self, slot: SlotId) -> Mask:
        """The hosts worth trying. Ask without the instance."""
        service, row = self.service(slot), self.row(slot)
        self.card.work += self.card.judge.price(service)
        # Even a service that oversubscribes is not moved to where it would have to.
        allowed: Mask = self.takers & resources.fits(self.table, service)
        if not self.card.is_broken(slot):
            allowed &= self.card.judge.no_worse(service, row)
        allowed[row] = False
        return allowed

    def move(self, slot: SlotId, target: str = "") -> bool:
        """With no target its strategy chooses. Nothing changes if it may not go."""
        state, ledger, old, service = (
            self.state,
            self.ledger,
            self.assignments[slot],
            self.service(slot),
        )
        gone = (old, *ledger.standbys_of(service, old.index))
        with ledger.trial() as trial:
            trial.remove(gone)
            allowed = self.targets(slot)
        if target and not allowed[self.table.row[target]]:
            return False
        if service.key not in self._budgets:
            self._budgets[service.key] = Budget(state, service, slots_of(state, service).values())
        searches = guard.count_searches(state)
        with ledger.trial() as trial:
            trial.restrict(allowed)
            found = successor_for_move(state, service, old, self._budgets[service.key], target)
        self._charge(service, guard.count_searches(state) - searches)
        if isinstance(found, Reason):
            return False
        come = [replace(found.assignment, goal="run", serial=self.ledger.temporary_serial())]
        for standby in gone[1:]:
            with ledger.trial() as trial:
                trial.remove(gone)
                if not (paired := self._paired(service, standby, come[0].host)):
                    return False
            come.append(paired)
        volumes = self._enter(gone, come)
        faults = self.card.moved(old, come[0], {assignment.host for assignment in (*gone, *come)})
        outcome = {each: self.card.faults.get(each, Violations()) for each in faults}
        self.steps.append(Step(gone, tuple(come), volumes, faults, outcome, found.warning))
        return True

    def move_harmlessly(self, slot: SlotId, target: str = "") -> bool:
        """Only if no penalty comes of it, for this instance or for another."""
        penalty = self.card.penalty
        if not self.move(slot, target):
            return False
        if self.card.penalty > penalty:
            self.undo(len(self.steps) - 1)
            return False
        return True

    def undo(self, keep: int = 0) -> None:
        while len(self.steps) > keep:
            step = self.steps.pop()
            self._exchange(step.come, step.gone)
            self.ledger.volumes.undo(step.volumes)
            self.card.recall(step.come[0], step.gone[0], step.faults)

    def restore(self, steps: Sequence[Step]) -> None:
        """Goes back to what `self.steps` once were, without asking the rules again."""
        self.undo(sum(map(operator.is_, self.steps, steps)))
        for step in steps[len(self.steps) :]:
            self._enter(step.gone, step.come)
            self.card.recall(step.gone[0], step.come[0], step.outcome)
            self.steps.append(step)

    def replay(self, wanted: Mapping[SlotId, str], work_limit: int) -> bool:
        """Starts afresh and makes each move once, when it can be made. Returns whether all were."""
        waiting = dict(wanted)
        self.undo()
        while waiting:
            made = [
                slot
                for slot, target in waiting.items()
                if self.may_work(work_limit) and self._make(slot, target)
            ]
            if not made:
                return False
            for slot in made:
                del waiting[slot]
        return True

    def _make(self, slot: SlotId, target: str) -> bool:
        is_free = self.is_light(slot) or self.card.is_broken(slot)
        return is_free and self.move_harmlessly(slot, target)

    def _charge(self, service: Service, rehearsals: int) -> None:
        guarded = bool(self.state.snapshot.pool(service.pool).redundancy)
        choices = 1 + 2 * service.standby
        self.card.work += choices * (costs.MOVE + 4 * self.card.judge.price(service))
        self.card.work += guarded * costs.GUARD + rehearsals * costs.REHEARSED_COPY * len(
            self.assignments
        )

    def _enter(self, gone: Sequence[Assignment], come: Sequence[Assignment]) -> list[VolumeChange]:
        self._exchange(gone, come)
        volumes, service = self.ledger.volumes, self.ledger.service(come[0].service)
        if volumes.may_have_data(service):
            volumes.use(service, come[0])
        return volumes.take_changes()

    def _exchange(self, gone: Collection[Assignment], come: Collection[Assignment]) -> None:
        self.state.changes += 1
        for assignment in gone:
            self.ledger.remove(assignment)
        for assignment in come:
            self.ledger.add(assignment)
            if assignment.serial < 0:
                self.state.snapshot.reports[assignment.host].assignments[assignment.serial] = (
                    SETTLED[assignment.goal]
                )
        new = next(iter(come))
        self.assignments[slot := slot_of(new)] = new
        if new.host == self.original[slot].host:
            del self.moved[slot]
        else:
            self.moved[slot] = new.host

    def _paired(self, service: Service, standby: Assignment, primary: str) -> Assignment | None:
        """The standby that the leader would give it after the move."""
        request = self.ledger.request(service, standby.index)
        hosts = standbys.find_standby_host(self.ledger, request, primary, standby.host).hosts
        if not hosts:
            return None
        claims = (*self.ledger.claims(request, hosts[0]), primary_claim(primary))
        return replace(standby, host=hosts[0], serial=self.ledger.temporary_serial(), claims=claims)

    def _movable(self, pool: str | None) -> Iterator[Assignment]:
        state = self.state
        for key in sorted(state.snapshot.services):
            service = self.ledger.service(key)
            if (
                not service.is_movable
                or pool not in (None, service.pool)
                or state.jobs.update_of(key)
            ):
                continue
            for slot in slots_of(state, service).values():
                assignment = slot.active
                if (
                    not assignment
                    or slot.successor
                    or slot.stopping
                    or not is_current(assignment, service)
                ):
                    continue
                if has_completed(state, service, assignment):
                    continue
                if self.card.present[self.table.row[assignment.host]] and not why_tied(
                    state, assignment
                ):
                    yield assignment
