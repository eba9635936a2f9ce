"""Tries moves on a private state of the cluster, so that a search can score and undo them.

Each move must pass the same test that the leader makes before it moves an instance.
"""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.analysis.rebalance import work_units
from serviced_sched.analysis.rebalance.carried_data import (
    DataStep,
    Group,
    find_groups,
    plan_data_step,
)
from serviced_sched.analysis.rebalance.evenness import Numbers, size_of
from serviced_sched.analysis.rebalance.score import Scorecard, SlotId, slot_of
from serviced_sched.analysis.rebalance.violations import Violations
from serviced_sched.model.assignment import Assignment, primary_claim
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement import resources
from serviced_sched.placement.ledger import Trial
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import LoadRule
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.placement.usage.volumes import VolumeChange
from serviced_sched.planning import standbys
from serviced_sched.planning.data_moves.groups import find_group
from serviced_sched.planning.data_moves.targets import choose_target
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.replace.budget import Budget, is_serving
from serviced_sched.planning.replace.successors import successor_for_move, why_tied
from serviced_sched.planning.slots import has_completed, is_current, slots_of
from serviced_sched.planning.state import PlanState


class Step(NamedTuple):
    """One move in a trial plan, with what is needed to undo it or to make it again.

    A group's move is one step for each member. Undo or repeat those only together.
    """

    removed: tuple[Assignment, ...]  # The instance, and then its standby if it has one.
    added: tuple[Assignment, ...]
    volumes: list[VolumeChange]  # The move's changes to the volume records.
    violations_before: dict[SlotId, Violations]  # Only for the slots that the move changed.
    violations_after: dict[SlotId, Violations]
    warning: str
    data: DataStep | None = None  # Set if it moves with a group, in place of `volumes`.


class TrialPlan:
    """The moves that a search has made so far, and the cluster after them.

    An instance may move many times here. Only the host where it ends up counts. With `move_data`,
    an instance that has local data may move too, and takes the rest of its group along.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        now: float,
        pool: str | None,
        left_out: Collection[str],
        *,
        move_data: bool = False,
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
        self._moves_data = move_data
        self.original = {slot_of(assignment): assignment for assignment in self._find_movable(pool)}
        self.groups: dict[SlotId, Group] = {}  # Each member of a group has an entry.
        if move_data:
            self.original, self.groups = find_groups(state, self.original, self.scorecard.evenness)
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

    def members(self, slot: SlotId) -> tuple[SlotId, ...]:
        """Returns the instances that move when this one does. The first stands for them all."""
        return group.slots if (group := self.groups.get(slot)) else (slot,)

    def running(self, slot: SlotId) -> tuple[SlotId, ...]:
        """Returns the `members` that have not completed."""
        return group.running if (group := self.groups.get(slot)) else (slot,)

    def load(self, slot: SlotId) -> Numbers:
        """Returns the memory and CPU that move when this instance does, estimates included."""
        group = self.groups.get(slot)
        return group.load if group else size_of(self.ledger, self.service(slot))

    def reserved(self, slot: SlotId) -> Vector:
        """Returns the part of `load` that is reserved."""
        return resources.total_size(map(self.service, self.running(slot)))

    def expected_free(self) -> Numbers:
        """Returns what moves may still add to each host, with estimates counted."""
        return resources.expected_free(self.table) + self.scorecard.evenness.excess

    def too_busy_for(self, slot: SlotId) -> list[int]:
        """Returns the rows of the hosts whose measured load leaves no room for the instance."""
        return max((self.ledger.too_busy_for(self.service(s)) for s in self.running(slot)), key=len)

    def fits_by_estimates(self, slot: SlotId) -> Mask:
        """Returns the hosts that have room for the instance when estimates count."""
        if not self.ledger.estimated_services:
            return np.ones(len(self.table), bool)
        (memory, cpu), (free_memory, free_cpu) = self.load(slot), self.expected_free().clip(0)
        fits: Mask = (memory <= free_memory) & (cpu <= free_cpu)
        fits[self.too_busy_for(slot)] = False
        return fits

    def keeps_data(self, slot: SlotId) -> bool:
        """Whether the instance may move with its data, be that local or on shared storage."""
        if not self._moves_data:
            return False
        return slot in self.groups or self.ledger.volumes.stays_with_data(self.service(slot))

    def copy_price(self, slot: SlotId) -> float:
        """Returns the gain in the score that is worth copying the instance's data."""
        return group.price if (group := self.groups.get(slot)) else 0.0

    def keep_data_on(self, hosts: Collection[str]) -> None:
        """Makes the groups on these hosts immovable. Call it before the first move."""
        for slot in [slot for slot, group in self.groups.items() if group.data.host in hosts]:
            del self.groups[slot], self.original[slot], self.assignments[slot]

    def moved_groups(self) -> list[Group]:
        moved = (slot for slot in self.moved if slot in self.groups)
        return [self.groups[slot] for slot in moved if self.groups[slot].slots[0] == slot]

    def price_of_copies(self) -> float:
        return sum(group.price for group in self.moved_groups())

    def is_cheap_to_move(self, slot: SlotId) -> bool:
        """Whether a move loses nothing, so that it is allowed even if no rule is broken."""
        if group := self.groups.get(slot):
            return all(
                not self.service(each).gang and is_serving(self.state, self.original[each])
                for each in group.running
            )
        service = self.service(slot)
        is_tied = self.ledger.volumes.has_data(service) and not self.keeps_data(slot)
        return not (service.gang or is_tied) and is_serving(self.state, self.original[slot])

    def wants_even_load(self, slot: SlotId) -> bool:
        traits = self.scorecard.checker.traits
        if group := self.groups.get(slot):
            return all(traits(self.service(each)).objective == "spread" for each in group.running)
        return traits(self.service(slot)).objective == "spread"

    def is_broken(self, slot: SlotId) -> bool:
        """Whether the instance breaks a rule, or one that moves with it does."""
        return any(map(self.scorecard.is_broken, self.members(slot)))

    def take_out(self, trial: Trial, slot: SlotId) -> None:
        """Removes all that moves with the instance, so that the rules say where it could go."""
        if not (group := self.groups.get(slot)):
            trial.remove([self.assignments[slot]])
            return
        trial.remove([self.assignments[each] for each in group.slots])
        for volume in group.data.volumes:
            trial.put_volume(self.assignments[slot].host, volume, None)
        trial.ignore_where_data_is()

    def request(self, slot: SlotId) -> PlacementRequest:
        """Returns what an instance that was taken out needs of a host."""
        if self.keeps_data(slot):  # It keeps its disks on shared datastores.
            return self.ledger.request(self.service(slot), slot[1])
        return PlacementRequest(self.service(slot))

    def find_hosts_for_group(self, group: Group) -> Mask:
        """Returns the hosts that suit every member and have room for the data. Take it out first.

        A group that breaks a rule may go to a host that suits its preferences less.
        """
        checker, row = self.scorecard.checker, self.row(group.slots[0])
        allowed: Mask = self.scorecard.usable.copy()
        is_broken = self.is_broken(group.slots[0])
        for slot in group.running:
            service = self.service(slot)
            self.scorecard.work += checker.query_cost(service) + len(self.table) // 4
            # The load changes during a search, and a member may get room from the others.
            rules = (
                rule
                for rule in self.ledger.rules
                if not (isinstance(rule, LoadRule) or rule.can_gain_room(service))
            )
            request = replace(self.request(slot), brings=group.volume_bytes)
            allowed &= self.ledger.room(request, rules) > 0
            if not is_broken:
                allowed &= checker.find_no_worse_hosts(service, row)
        return allowed

    def find_targets(self, slot: SlotId) -> Mask:
        """Returns the hosts worth trying. Take the instance out before the call."""
        if group := self.groups.get(slot):
            is_short = resources.shortfall(self.table, self.reserved(slot)).any(0)
            hosts: Mask = self.open_targets & ~is_short & self.find_hosts_for_group(group)
            hosts[self.row(slot)] = False
            return self._narrow_by_estimates(slot, hosts)
        service, row = self.service(slot), self.row(slot)
        self.scorecard.work += self.scorecard.checker.query_cost(service)
        # Even a service that may oversubscribe is not moved to a host that lacks room for it.
        allowed: Mask = self.open_targets & resources.fits(self.table, service)
        if not self.scorecard.is_broken(slot):
            allowed &= self.scorecard.checker.find_no_worse_hosts(service, row)
        allowed[row] = False
        return self._narrow_by_estimates(slot, allowed)

    def move(self, slot: SlotId, target: str = "") -> bool:
        """Moves the instance if that is allowed, and returns whether it moved.

        Without a target, the service's strategy chooses the host.
        """
        if group := self.groups.get(slot):
            return self._move_group(group, target)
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
        self.steps.append(
            Step(removed, tuple(added), volumes, *self._score(removed, added), found.warning)
        )
        return True

    def move_without_penalty(self, slot: SlotId, target: str = "") -> bool:
        """Moves the instance only if that does not raise the total penalty of all instances."""
        penalty, before = self.scorecard.penalty, len(self.steps)
        if not self.move(slot, target):
            return False
        if self.scorecard.penalty > penalty:
            self.undo(before)
            return False
        return True

    def undo(self, keep: int = 0) -> None:
        """Undoes all but the first `keep` steps."""
        while len(self.steps) > keep:
            step = self.steps.pop()
            self._exchange(step.added, step.removed)
            self.ledger.volumes.undo(step.volumes)
            if step.data:
                step.data.undo(self.state)
            self.scorecard.apply_known_move(step.added[0], step.removed[0], step.violations_before)

    def restore(self, steps: Sequence[Step]) -> None:
        """Returns to an earlier value of `self.steps`, without asking the rules again."""
        self.undo(sum(map(operator.is_, self.steps, steps)))
        for step in steps[len(self.steps) :]:
            if step.data:
                self._exchange(step.removed, step.added)
                step.data.apply(self.state)
            else:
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

    def _narrow_by_estimates(self, slot: SlotId, hosts: Mask) -> Mask:
        """As in placement, rules, preferences and a host with no sibling outrank estimates."""
        scorecard = self.scorecard
        if not self.ledger.estimated_services or any(map(scorecard.penalty_of, self.members(slot))):
            return hosts
        siblings = scorecard.checker.count_siblings(self.service(slot))
        separates = (siblings == 0) & (siblings[self.row(slot)] > 0)
        narrowed: Mask = hosts & (self.fits_by_estimates(slot) | separates)
        return narrowed

    def _replay_move(self, slot: SlotId, target: str) -> bool:
        if slot in self.moved:  # It has moved with its group.
            return True
        may_move = self.is_cheap_to_move(slot) or self.is_broken(slot)
        return may_move and self.move_without_penalty(slot, target)

    def _move_group(self, group: Group, target: str) -> bool:
        state, first = self.state, group.slots[0]
        with self.ledger.trial() as trial:
            self.take_out(trial, first)
            allowed = self.find_targets(first)
        if target and not allowed[self.table.row[target]]:
            return False
        now_at = find_group(state, self.assignments[first].host, [first])
        searches = guard.count_searches(state)
        with self.ledger.trial() as trial:
            trial.restrict(allowed)
            found = choose_target(state, now_at, target)
        # The leader first picks a host for one member, and then asks about each one.
        self._count_work(self.service(first), guard.count_searches(state) - searches)
        for slot in group.running:
            self._count_work(self.service(slot), 0)
        if isinstance(found, Reason):
            return False
        data, pairs = plan_data_step(group, now_at, found.host, found.disks), []
        claims = {slot_of(place.old): place.claims for place in found.members}
        for slot in group.slots:
            old, is_done = self.assignments[slot], slot not in group.running
            serial = self.ledger.temporary_serial()
            new = replace(old, host=found.host, serial=serial, claims=claims[slot])
            pairs.append(((old,), (replace(new, completed=is_done, is_freed=is_done),)))
            self._exchange(*pairs[-1])
        data.apply(state)
        # The members are scored only now, since each breaks a rule while its data is elsewhere.
        for removed, added in pairs:
            self.steps.append(Step(removed, added, [], *self._score(removed, added), "", data))
            data = DataStep([], [])
        return True

    def _score(
        self, removed: Sequence[Assignment], added: Sequence[Assignment]
    ) -> tuple[dict[SlotId, Violations], dict[SlotId, Violations]]:
        """Scores a move that the ledger has. Returns the violations that changed, old and new."""
        hosts = {assignment.host for assignment in (*removed, *added)}
        before = self.scorecard.record_move(removed[0], added[0], hosts)
        return before, {each: self.scorecard.violations.get(each, Violations()) for each in before}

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
                    state, assignment, with_data=self._moves_data
                ):
                    yield assignment
