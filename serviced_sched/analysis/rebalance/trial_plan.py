"""Tries moves on a private state of the cluster, so that a search can score and undo them.

Each move must pass the same test that the leader makes before it moves an instance.
"""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.rebalance import work_units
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
    """One move in a trial plan, with what is needed to undo it or to make it again."""

    removed: tuple[Assignment, ...]  # The instance, and then its standby if it has one.
    added: tuple[Assignment, ...]
    volumes: list[VolumeChange]  # The move's changes to the volume records.
    violations_before: dict[SlotId, Violations]  # Only for the slots that the move changed.
    violations_after: dict[SlotId, Violations]
    warning: str


class TrialPlan:
    """The moves that a search has made so far, and the cluster after them.

    An instance may move many times here. Only the host where it ends up counts.
    """

    def __init__(
        self, snapshot: Snapshot, now: float, pool: str | None, left_out: Collection[str]
    ) -> None:
        self.state = state = PlanState(snapshot)
        self.ledger, self.table = state.ledger, state.ledger.table
        state.now = now
        for host in self.table.names:  # Moves write to the reports, so the plan needs its own.
            report = snapshot.reports.get(host, HostReport())
            self.ledger.set_report(host, replace(report, assignments=dict(report.assignments)))
        self.scorecard = Scorecard(self.ledger, left_out)
        self.open_targets = self.scorecard.usable  # The hosts that instances may move to.
        self.is_cut_short = False
        self.steps: list[Step] = []
        # The new host of each instance that has moved, in the order in which they left.
        self.moved: dict[SlotId, str] = {}
        self._budgets: dict[str, Budget] = {}
        self.original = {slot_of(assignment): assignment for assignment in self._find_movable(pool)}
        self.assignments = dict(self.original)

    def may_work(self, limit: int) -> bool:
        """Whether the work done is below the limit. If not, the plan is marked as cut short.

        So call this only when there is something left to try.
        """
        self.is_cut_short |= self.scorecard.work >= limit
        return self.scorecard.work < limit

    def service(self, slot: SlotId) -> Service:
        return self.ledger.service(slot[0])

    def row(self, slot: SlotId) -> int:
        return self.table.row[self.assignments[slot].host]

    def is_cheap_to_move(self, slot: SlotId) -> bool:
        """Whether a move loses nothing, so that it is allowed even if no rule is broken."""
        service = self.service(slot)
        is_expensive = service.gang or self.ledger.volumes.has_data(service)
        return not is_expensive and is_serving(self.state, self.original[slot])

    def wants_even_load(self, slot: SlotId) -> bool:
        return self.scorecard.checker.traits(self.service(slot)).objective == "spread"

    def find_targets(self, slot: SlotId) -> Mask:
        """Returns the hosts worth trying. Remove the instance from the ledger before the call."""
        service, row = self.service(slot), self.row(slot)
        self.scorecard.work += self.scorecard.checker.query_cost(service)
        # Even a service that may oversubscribe is not moved to a host that lacks room for it.
        allowed: Mask = self.open_targets & resources.fits(self.table, service)
        if not self.scorecard.is_broken(slot):
            allowed &= self.scorecard.checker.find_no_worse_hosts(service, row)
        allowed[row] = False
        return allowed

    def move(self, slot: SlotId, target: str = "") -> bool:
        """Moves the instance if that is allowed, and returns whether it moved.

        Without a target, the service's strategy chooses the host.
        """
        state = self.state
        ledger = self.ledger
        old = self.assignments[slot]
        service = self.service(slot)
        removed = (old, *ledger.standbys_of(service, old.index))
        with ledger.trial() as trial:
            trial.remove(removed)
            allowed = self.find_targets(slot)
        if target and not allowed[self.table.row[target]]:
            return False
        if service.key not in self._budgets:
            self._budgets[service.key] = Budget(state, service, slots_of(state, service).values())
        searches = guard.count_searches(state)
        with ledger.trial() as trial:
            trial.restrict(allowed)
            found = successor_for_move(state, service, old, self._budgets[service.key], target)
        self._count_work(service, guard.count_searches(state) - searches)
        if isinstance(found, Reason):
            return False
        added = [replace(found.assignment, goal="run", serial=self.ledger.temporary_serial())]
        for standby in removed[1:]:
            with ledger.trial() as trial:
                trial.remove(removed)
                if not (new_standby := self._place_standby(service, standby, added[0].host)):
                    return False
            added.append(new_standby)
        volumes = self._apply(removed, added)
        before = self.scorecard.record_move(
            old, added[0], {assignment.host for assignment in (*removed, *added)}
        )
        after = {each: self.scorecard.violations.get(each, Violations()) for each in before}
        self.steps.append(Step(removed, tuple(added), volumes, before, after, found.warning))
        return True

    def move_without_penalty(self, slot: SlotId, target: str = "") -> bool:
        """Moves the instance only if that does not raise the total penalty of all instances."""
        penalty = self.scorecard.penalty
        if not self.move(slot, target):
            return False
        if self.scorecard.penalty > penalty:
            self.undo(len(self.steps) - 1)
            return False
        return True

    def undo(self, keep: int = 0) -> None:
        """Undoes all but the first `keep` steps."""
        while len(self.steps) > keep:
            step = self.steps.pop()
            self._exchange(step.added, step.removed)
            self.ledger.volumes.undo(step.volumes)
            self.scorecard.apply_known_move(step.added[0], step.removed[0], step.violations_before)

    def restore(self, steps: Sequence[Step]) -> None:
        """Returns to an earlier value of `self.steps`, without asking the rules again."""
        self.undo(sum(map(operator.is_, self.steps, steps)))
        for step in steps[len(self.steps) :]:
            self._apply(step.removed, step.added)
            self.scorecard.apply_known_move(step.removed[0], step.added[0], step.violations_after)
            self.steps.append(step)

    def replay(self, wanted: Mapping[SlotId, str], work_limit: int) -> bool:
        """Undoes all steps, and then makes each wanted move once, as soon as it is allowed.

        Returns whether every move was made.
        """
        waiting = dict(wanted)
        self.undo()
        while waiting:
            made = [
                slot
                for slot, target in waiting.items()
                if self.may_work(work_limit) and self._replay_move(slot, target)
            ]
            if not made:
                return False
            for slot in made:
                del waiting[slot]
        return True

    def _replay_move(self, slot: SlotId, target: str) -> bool:
        may_move = self.is_cheap_to_move(slot) or self.scorecard.is_broken(slot)
        return may_move and self.move_without_penalty(slot, target)

    def _count_work(self, service: Service, loss_searches: int) -> None:
        choices = 3 if service.standby else 1
        self.scorecard.work += choices * (
            work_units.MOVE + 4 * self.scorecard.checker.query_cost(service)
        )
        if self.state.snapshot.pool(service.pool).redundancy:
            self.scorecard.work += work_units.REDUNDANCY_GUARD
        search_cost = work_units.LOSS_SEARCH_PER_INSTANCE * len(self.assignments)
        self.scorecard.work += loss_searches * search_cost

    def _apply(
        self, removed: Sequence[Assignment], added: Sequence[Assignment]
    ) -> list[VolumeChange]:
        """Applies a move to the ledger, and returns its changes to the volume records."""
        self._exchange(removed, added)
        volumes, service = self.ledger.volumes, self.ledger.service(added[0].service)
        if volumes.may_have_data(service):
            volumes.use(service, added[0])
        return volumes.take_changes()

    def _exchange(self, removed: Collection[Assignment], added: Collection[Assignment]) -> None:
        self.state.changes += 1
        for assignment in removed:
            self.ledger.remove(assignment)
        for assignment in added:
            self.ledger.add(assignment)
            if assignment.serial < 0:
                self.state.snapshot.reports[assignment.host].assignments[assignment.serial] = (
                    SETTLED[assignment.goal]
                )
        new = next(iter(added))
        self.assignments[slot := slot_of(new)] = new
        if new.host == self.original[slot].host:
            del self.moved[slot]
        else:
            self.moved[slot] = new.host

    def _place_standby(
        self, service: Service, standby: Assignment, primary: str
    ) -> Assignment | None:
        """Returns the standby that the leader would give the moved instance, if one fits."""
        request = self.ledger.request(service, standby.index)
        hosts = standbys.find_standby_host(self.ledger, request, primary, standby.host).hosts
        if not hosts:
            return None
        claims = (*self.ledger.claims(request, hosts[0]), primary_claim(primary))
        return replace(standby, host=hosts[0], serial=self.ledger.temporary_serial(), claims=claims)

    def _find_movable(self, pool: str | None) -> Iterator[Assignment]:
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
                if self.scorecard.present[self.table.row[assignment.host]] and not why_tied(
                    state, assignment
                ):
                    yield assignment
