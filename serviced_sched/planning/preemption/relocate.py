"""Finds the fewest moves that let an instance fit.

Sums of memory and CPU pick the sets of instances that are worth trying, but the rules decide. Moves
are tried in the order in which they would be made, with the new instance already holding its room.
Each move is checked as the job will check it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Move
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.units import format_list
from serviced_sched.placement import resources
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.placement.rules.interface import holder_name
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.planning.preemption.candidates import (
    CHOOSE,
    Candidates,
    EvictionPlan,
)
from serviced_sched.planning.replace.budget import Budget
from serviced_sched.planning.replace.successors import Successor, successor_for_move, why_tied
from serviced_sched.planning.slots import slots_of
from serviced_sched.planning.standbys import find_standby_host

_MAX_MOVES = 16  # for one instance
_MAX_CHAINED = 4  # in all, where a destination must itself be cleared
_MAX_TARGETS = 6  # for one evacuee, in its strategy's order
_MAX_WORK = 100_000  # for one instance without chains, and again with them
_MAX_WORK_PER_HOST = _MAX_WORK // 3
_MAX_TOLD = 8  # hosts whose occupants are looked at for a reason


class _Sized(NamedTuple):
    assignment: Assignment
    memory: int  # that its leaving frees on the host in question
    cpu: int

    @classmethod
    def of(cls, service: Service, assignment: Assignment, host: str) -> "_Sized":
        return (
            cls(assignment, service.memory, service.cpu)
            if assignment.host == host
            else cls(assignment, 0, 0)
        )

    @property
    def likeness(self) -> object:
        return self.assignment.service, self.assignment.host, self.assignment.claims


class _Step(NamedTuple):
    assignment: Assignment
    target: str = ""  # empty: yet to be chosen


class _Found(NamedTuple):
    placement: Placement
    moves: tuple[tuple[Assignment, Assignment], ...]  # each as it is, and as it will be


class Evacuation:
    def __init__(self, scene: Candidates) -> None:
        self._scene, self._state = scene, scene.state
        self._ledger, self._table = scene.ledger, scene.table
        self._budgets: dict[str, Budget] = {}
        self._fixed: dict[Assignment, Reason | None] = {}
        # Other jobs count on the room of the hosts that they have yet to move things to and from.
        self._open = self._table.is_open
        for move in (move for job in self._state.jobs.open() for move in job.moves):
            if self._ledger.find_assignment(move.source, move.serial):
                named = filter(self._table.row.__contains__, (move.source, move.target))
                self._open[[self._table.row[host] for host in named]] = False
        self._targets, self._until = self._open, 0

    def find(self, requests: Sequence[PlacementRequest]) -> EvictionPlan | None:
        """For all of them or none. A gang's members are placed in turn."""
        placements, moves, hosts = list[Placement](), list[Move](), self._open.copy()
        with self._ledger.trial() as trial:
            for request in requests:
                with self._ledger.trial() as limited:
                    limited.restrict(hosts)
                    placement = (
                        self._scene.find_placement(request, request.only_host)
                        if requests[1:]
                        else None
                    )
                if not (
                    found := _Found(placement, ()) if placement else self._fewest(request, hosts)
                ):
                    return None
                for old, new in found.moves:
                    trial.remove([old])
                    trial.add([new])
                    moves.append(Move.of(old, new.host))
                    hosts[self._table.row[new.host]] = (
                        False  # a placement there would bar this move
                    )
                trial.place_all([found.placement])
                placements.append(found.placement)
        return EvictionPlan(tuple(placements), tuple(moves)) if moves else None

    def why_none(self, request: PlacementRequest) -> str:
        """Empty where no host would take it even if it were empty."""
        scene, service = self._scene, request.service
        everyone = scene.freed_by(np.ones(len(scene.crowd.services), bool))
        hosts = scene.nearest(service, scene.scope(request), everyone)
        fixed, hopeful = list[Assignment](), False
        for host in hosts[:_MAX_TOLD]:
            assignments, rules = scene.in_the_way(service, host), scene.refusing(request, host)
            with self._ledger.trial() as trial:
                trial.remove(assignments)
                if not rules or scene.refusing(request, host):
                    continue
            with self._ledger.trial() as trial:
                trial.remove(
                    [assignment for assignment in assignments if not self._why_fixed(assignment)]
                )
                if scene.refusing(request, host):
                    fixed += filter(self._why_fixed, assignments)
                else:
                    hopeful = True
        told = format_list(
            [f"{holder_name(c)} cannot move, as {self._why_fixed(c)}" for c in fixed]
        )
        nowhere = "no other host was found for what is in its way" * hopeful
        return "; ".join(filter(None, (nowhere, told)))

    def _why_fixed(self, assignment: Assignment) -> Reason | None:
        if assignment not in self._fixed:
            state = self._state
            if not (service := self._ledger.service(assignment.service)).movable:
                why = "it has movable: false"
            elif service.task.one_shot:
                why = "it is one-shot, and would run again"
            elif state.snapshot.report(assignment).phase == "completed":
                why = "it has completed, and would run again"
            elif not assignment.is_active or state.jobs.wants_moved(assignment):
                why = "it is on its way in or out"
            elif state.jobs.update_of(assignment.service):
                why = "its service is being updated"
            else:
                why = ""
            self._fixed[assignment] = why_tied(state, assignment) or (
                Reason("tied", why) if why else None
            )
        return self._fixed[assignment]

    @cached_property
    def _loose(self) -> Mask:
        """Of the crowd's services, those that might move."""
        services = self._scene.crowd.services
        return np.array([s.is_movable and s.instances != PER_HOST and not s.host for s in services])

    @cached_property
    def _could_free(self) -> tuple[Vector, Vector] | None:
        """Bounds by number of leavers: without chains, and with. None if no move is possible."""
        scene, services = self._scene, self._scene.crowd.services
        sized = {(s.pool, s.memory, s.cpu, s.oversubscribe): s for s in services}
        fitting = {size for size, s in sized.items() if self._has_space(s, self._open)}
        direct = np.array([(s.pool, s.memory, s.cpu, s.oversubscribe) in fitting for s in services])
        if not services or not (direct & self._loose).any():
            return None
        plain = scene.freed_by_largest(direct & self._loose, _MAX_MOVES)
        return plain, scene.freed_by_largest(self._loose, _MAX_CHAINED)

    def _has_space(self, service: Service, hosts: Mask) -> bool:
        self._scene.work += 5
        hosts = hosts & self._table.in_pool(service.pool)
        return bool((hosts & ~self._scene.lack(service).any(axis=0)).any())

    def _totals_hold(self, service: Service) -> bool:
        """Moves free nothing in sum, unless what moves may overfill its new host."""
        table, hosts = self._table, self._open & self._table.in_pool(service.pool)
        enough = resources.totals_fit(table, hosts, resources.size(service))
        return enough or any(s.oversubscribe for s in (service, *self._scene.crowd.services))

    def _fewest(self, request: PlacementRequest, hosts: Mask) -> _Found | None:
        """Chains come second, as they would use up the work before a long plain way was seen."""
        scene, service = self._scene, request.service
        if not self._totals_hold(service) or not self._could_free:
            return None
        scope = scene.scope(request) & hosts
        best = self._first(request, scope, [(size, 0) for size in range(1, _MAX_MOVES + 1)])
        most = min(_MAX_CHAINED, len(best.moves) - 1) if best else _MAX_CHAINED
        shapes = [(total - n, n) for total in range(2, most + 1) for n in range(1, total)]
        return self._first(request, scope, shapes) or best

    def _first(
        self, request: PlacementRequest, scope: Mask, shapes: list[tuple[int, int]]
    ) -> _Found | None:
        """A shape is how many leave the host, and how many more may move to let them."""
        scene, limit = self._scene, self._scene.work + _MAX_WORK
        for size, spare in shapes:
            for host in self._hosts(request.service, scope, size, chained=spare > 0):
                if scene.work >= limit:
                    return None
                self._until = min(limit, scene.work + _MAX_WORK_PER_HOST)
                self._targets = self._open & ~self._table.only(host)
                for leavers in self._sets(request, host, size, (), chained=spare > 0):
                    with self._ledger.trial() as trial:
                        trial.remove(leavers)
                        placement = Placement(request, host, self._ledger.claims(request, host))
                    with self._ledger.trial() as trial:
                        (holder,) = trial.place_all([placement])
                        moves = self._extend(placement, holder, tuple(map(_Step, leavers)), spare)
                    if moves:
                        return _Found(placement, tuple(moves))
        return None

    def _hosts(self, service: Service, scope: Mask, size: int, *, chained: bool) -> list[str]:
        assert self._could_free
        return self._scene.nearest(service, scope, self._could_free[chained][size - 1])

    def _extend(
        self, placement: Placement, holder: Assignment, steps: tuple[_Step, ...], spare: int
    ) -> list[tuple[Assignment, Assignment]] | None:
        if not steps:
            with self._ledger.trial() as trial:
                trial.remove([holder])
                return [] if self._scene.find_placement(placement.request, placement.host) else None
        old, rest = steps[0].assignment, steps[1:]
        for new in self._successors(*steps[0]):
            with self._ledger.trial() as trial:
                trial.remove([old])
                trial.add([new])
                if (later := self._extend(placement, holder, rest, spare)) is not None:
                    return [(old, new), *later]
        if steps[0].target or not spare:
            return None
        service = self._ledger.service(old.service)
        request = self._ledger.request(service, old.index)
        others = self._scene.scope(request) & self._targets & ~self._table.only(old.host)
        taken = [step.assignment for step in steps]
        for size in range(1, spare + 1):
            for host in self._hosts(service, others, size, chained=size < spare):
                if self._scene.work >= self._until:
                    return None
                for leavers in self._sets(request, host, size, taken, chained=size < spare):
                    longer = (*map(_Step, leavers), _Step(old, host), *rest)
                    if found := self._extend(placement, holder, longer, spare - size):
                        return found
        return None

    def _successors(self, old: Assignment, target: str) -> Iterator[Assignment]:
        service, allowed = self._ledger.service(old.service), self._targets.copy()
        if service.key not in self._budgets:
            slots = slots_of(self._state, service).values()
            self._budgets[service.key] = Budget(self._state, service, slots)
            self._scene.work += 2 * len(slots)
        for _ in range(1 if target else _MAX_TARGETS):
            others = allowed & ~self._table.only(old.host)
            # A standby's own share of a host would be given back, so space tells nothing there.
            hopeless = not service.standby and not self._has_space(service, others)
            if hopeless or self._scene.work >= self._until:
                return
            self._scene.work += CHOOSE
            with self._ledger.trial() as trial:
                trial.restrict(allowed)
                found = successor_for_move(
                    self._state, service, old, self._budgets[service.key], target
                )
            if not isinstance(found, Successor) or self._would_hang(found.assignment):
                return
            allowed[self._table.row[found.assignment.host]] = False
            if not service.standby or self._stays_paired(service, old, found.assignment.host):
                yield replace(found.assignment, goal="run", serial=self._ledger.temporary_serial())

    def _would_hang(self, new: Assignment) -> bool:
        """Whether it would follow a sibling that waits for room, has failed or is cut off."""
        budget, assignments = self._budgets[new.service], self._ledger.assignments_of(new.service)
        if new.goal != "overlap" and any(
            c.index < 0 or "displacing" in c.marks for c in assignments
        ):
            return True
        ahead = budget.find_blocking_slot(overlapping=new.goal == "overlap")
        if ahead is None or ahead == new.index:
            return False
        own = (assignment for assignment in assignments if assignment.index == ahead)
        return any(
            assignment in budget.failed or not self._state.in_contact(assignment)
            for assignment in own
        )

    def _stays_paired(self, service: Service, old: Assignment, host: str) -> bool:
        self._scene.work += CHOOSE
        own = [
            assignment
            for assignment in self._ledger.assignments_of(service.key)
            if assignment.index == old.index
        ]
        with self._ledger.trial() as trial:
            trial.remove(own)
            return bool(find_standby_host(self._ledger, PlacementRequest(service), host).hosts)

    def _sets(
        self,
        request: PlacementRequest,
        host: str,
        size: int,
        taken: Sequence[Assignment],
        *,
        chained: bool,
    ) -> Iterator[tuple[Assignment, ...]]:
        """The ways for so many copies to leave such that the service fits there."""
        scene, ledger, service = self._scene, self._ledger, request.service
        assignments = [c for c in scene.in_the_way(service, host) if not self._why_fixed(c)]
        sized = [
            _Sized.of(ledger.service(c.service), c, host) for c in assignments if c not in taken
        ]
        memory, cpu = scene.lack(service)[:, self._table.row[host]].tolist()
        if not _could_cover(sized, size, memory, cpu) or not (
            rules := scene.refusing(request, host)
        ):
            return
        with ledger.trial() as trial:
            trial.remove([each.assignment for each in sized])
            if scene.refusing(request, host, rules):
                return
        if not chained:
            others = self._targets & ~self._table.only(host)
            space = {
                key: self._has_space(ledger.service(key), others)
                for key in {each.assignment.service for each in sized}
            }
            sized = [e for e in sized if space[e.assignment.service] or e.assignment.host != host]
        sized.sort(key=lambda each: (each.memory, each.cpu, each.assignment.service))
        for leavers in _covering_sets(sized, size, memory, cpu, self._spend):
            with ledger.trial() as trial:
                trial.remove(leavers)
                fits = not scene.refusing(request, host, rules)
            if fits:
                yield leavers

    def _spend(self, work: int) -> bool:
        self._scene.work += work
        return self._scene.work < self._until


def _could_cover(sized: list[_Sized], size: int, memory: int, cpu: int) -> bool:
    return (
        size <= len(sized)
        and sum(sorted(each.memory for each in sized)[-size:]) >= memory
        and sum(sorted(each.cpu for each in sized)[-size:]) >= cpu
    )


def _covering_sets(
    sized: list[_Sized], size: int, memory: int, cpu: int, spend: Callable[[int], bool]
) -> Iterator[tuple[Assignment, ...]]:
    """Sets of so many, from a list that rises by memory. Each starts with its largest.

    The small sets come first. They end when `spend` says that no work is left.
    """
    if not size:
        yield from [()] * (memory <= 0 and cpu <= 0)
        return
    most_cpu = list(accumulate((each.cpu for each in sized), max))
    sums = [0, *accumulate(each.memory for each in sized)]
    for n, each in enumerate(sized):
        if not spend(1):
            return
        is_twin = n + 1 < len(sized) and sized[n + 1].likeness == each.likeness
        if is_twin or n + 1 < size or size * most_cpu[n] < cpu:
            continue
        if sums[n + 1] - sums[n + 1 - size] >= memory:
            for rest in _covering_sets(
                sized[:n], size - 1, memory - each.memory, cpu - each.cpu, spend
            ):
                yield each.assignment, *rest
