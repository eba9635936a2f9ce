"""Searches for the fewest moves that let a pending instance fit.

The search tries to clear a host with one move, then with two, and so on. It then tries chains, in
which the target of a move must itself be cleared first, if they could take fewer moves.

Sums of resources pick the sets of instances that are worth trying, but the rules decide. Moves
are tried in the order in which they would be made, with the new instance already holding its room.
Each move is checked as the job will check it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from operator import sub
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
    CHOOSE_COST,
    Candidates,
    EvictionPlan,
)
from serviced_sched.planning.replace.budget import Budget
from serviced_sched.planning.replace.successors import Successor, successor_for_move, why_tied
from serviced_sched.planning.slots import slots_of
from serviced_sched.planning.standbys import find_standby_host

_MAX_MOVES = 16  # This is the limit for one pending instance.
_MAX_CHAINED = 4  # This limits all the moves together, if a target must itself be cleared.
_MAX_TARGETS = 6  # This many hosts are tried for each move, in the strategy's order.
_MAX_WORK = 100_000  # This applies to one instance without chains, and again with chains.
_MAX_WORK_PER_HOST = _MAX_WORK // 3
_MAX_HOSTS_EXPLAINED = 8  # This many hosts are examined to explain a failed search.


class _Sized(NamedTuple):
    assignment: Assignment
    # What the move frees on the host that is being cleared: memory, CPU, then named resources.
    freed: tuple[int, ...]

    @classmethod
    def of(
        cls, service: Service, assignment: Assignment, host: str, names: Iterable[str]
    ) -> "_Sized":
        size = service.memory, service.cpu, *(service.resources.get(name, 0) for name in names)
        return cls(assignment, size if assignment.host == host else (0,) * len(size))

    @property
    def swap_key(self) -> object:
        return self.assignment.service, self.assignment.host, self.assignment.claims


class _Step(NamedTuple):
    assignment: Assignment
    target: str = ""  # This is empty until a target is chosen.


class _Found(NamedTuple):
    placement: Placement
    # Each move is the old assignment and the new one.
    moves: tuple[tuple[Assignment, Assignment], ...]


class MoveSearch:
    def __init__(self, candidates: Candidates) -> None:
        self._candidates, self._state = candidates, candidates.state
        self._ledger, self._table = candidates.ledger, candidates.table
        self._budgets: dict[str, Budget] = {}
        self._unmovable: dict[Assignment, Reason | None] = {}
        # Avoid the sources and targets of other jobs' remaining moves, as those jobs need the room.
        self._open = self._table.is_open
        for move in (move for job in self._state.jobs.open() for move in job.moves):
            if self._ledger.find_assignment(move.source, move.serial):
                named = filter(self._table.row.__contains__, (move.source, move.target))
                self._open[[self._table.row[host] for host in named]] = False
        self._targets, self._work_limit = self._open, 0

    def find(self, requests: Sequence[PlacementRequest]) -> EvictionPlan | None:
        """Returns moves that make room for all of the requests, or None.

        A gang's members are placed one after another.
        """
        placements, moves, hosts = list[Placement](), list[Move](), self._open.copy()
        with self._ledger.trial() as trial:
            for request in requests:
                with self._ledger.trial() as limited:
                    limited.restrict(hosts)
                    placement = (
                        self._candidates.find_placement(request, request.only_host)
                        if requests[1:]
                        else None
                    )
                found = (
                    _Found(placement, ()) if placement else self._find_fewest_moves(request, hosts)
                )
                if not found:
                    return None
                for old, new in found.moves:
                    trial.remove([old])
                    trial.add([new])
                    moves.append(Move.of(old, new.host))
                    # A later placement on the target would block this move.
                    hosts[self._table.row[new.host]] = False
                trial.place_all([found.placement])
                placements.append(found.placement)
        return EvictionPlan(tuple(placements), tuple(moves)) if moves else None

    def why_no_moves(self, request: PlacementRequest) -> Reason | None:
        """Returns why no moves make room, or None if even an empty host would not take it."""
        candidates, service = self._candidates, request.service
        everything = np.ones(len(candidates.occupancy.services), bool)
        scope = candidates.scope(request) & candidates.could_free_named(service, everything)
        hosts = candidates.closest_to_fitting(service, scope, candidates.freed_by(everything))
        unmovable, lacks_target = list[Assignment](), False
        for host in hosts[:_MAX_HOSTS_EXPLAINED]:
            assignments = candidates.in_the_way(service, host)
            rules = candidates.refusing_rules(request, host)
            with self._ledger.trial() as trial:
                trial.remove(assignments)
                if not rules or candidates.refusing_rules(request, host):
                    continue
            with self._ledger.trial() as trial:
                trial.remove([each for each in assignments if not self._why_unmovable(each)])
                if candidates.refusing_rules(request, host):
                    unmovable += filter(self._why_unmovable, assignments)
                else:
                    lacks_target = True
        parts = ["no other host was found for the instances in its way"] if lacks_target else []
        if unmovable:
            why = self._why_unmovable
            texts = [f"{holder_name(each)} cannot move, as {why(each)}" for each in unmovable]
            parts.append(format_list(texts))
        return Reason("no_room" if lacks_target else "tied", "; ".join(parts)) if parts else None

    def _why_unmovable(self, assignment: Assignment) -> Reason | None:
        if assignment not in self._unmovable:
            state = self._state
            if not (service := self._ledger.service(assignment.service)).movable:
                why = "it has movable: false"
            elif service.task.one_shot:
                why = "it is one-shot, and would run again"
            elif state.snapshot.report(assignment).phase == "completed":
                why = "it has completed, and would run again"
            elif not assignment.is_active or state.jobs.wants_moved(assignment):
                why = "it is already being started, stopped or moved"
            elif state.jobs.update_of(assignment.service):
                why = "its service is being updated"
            else:
                why = None
            self._unmovable[assignment] = why_tied(state, assignment) or (
                Reason("tied", why) if why else None
            )
        return self._unmovable[assignment]

    @cached_property
    def _movable(self) -> Mask:
        """Returns a mask over `occupancy.services` of the services that might move."""
        services = self._candidates.occupancy.services
        return np.array([s.is_movable and s.instances != PER_HOST and not s.host for s in services])

    @cached_property
    def _max_freed(self) -> tuple[Vector, Vector] | None:
        """Returns the most that each number of moves could free, without chains and with them.

        Returns None if no move is possible.
        """
        candidates, services = self._candidates, self._candidates.occupancy.services
        sized = {(s.pool, s.memory, s.cpu, s.oversubscribe): s for s in services}
        fitting = {size for size, s in sized.items() if self._has_space(s, self._open)}
        direct = np.array([(s.pool, s.memory, s.cpu, s.oversubscribe) in fitting for s in services])
        if not services or not (direct & self._movable).any():
            return None
        without_chains = candidates.freed_by_largest(direct & self._movable, _MAX_MOVES)
        return without_chains, candidates.freed_by_largest(self._movable, _MAX_CHAINED)

    def _has_space(self, service: Service, hosts: Mask) -> bool:
        self._candidates.work += 5
        hosts = hosts & self._table.in_pool(service.pool)
        return bool((hosts & ~self._candidates.shortfall(service).any(axis=0)).any())

    def _totals_fit(self, service: Service) -> bool:
        """Returns whether the pool has enough room in total.

        Moves do not add to the total, unless what moves may oversubscribe its new host.
        """
        table, hosts = self._table, self._open & self._table.in_pool(service.pool)
        if not self._ledger.named_resources.totals_fit(service, hosts):
            return False
        enough = resources.totals_fit(table, hosts, resources.size(service))
        return enough or any(
            s.oversubscribe for s in (service, *self._candidates.occupancy.services)
        )

    def _find_fewest_moves(self, request: PlacementRequest, hosts: Mask) -> _Found | None:
        """Returns the fewest moves for one request.

        Chains are tried second, since they could use up the work limit before a long list of direct
        moves is found.
        """
        candidates, service = self._candidates, request.service
        if not self._totals_fit(service) or not self._max_freed:
            return None
        scope = candidates.scope(request) & hosts
        scope &= candidates.could_free_named(service, self._movable)
        best = self._try_shapes(request, scope, [(size, 0) for size in range(1, _MAX_MOVES + 1)])
        most = min(_MAX_CHAINED, len(best.moves) - 1) if best else _MAX_CHAINED
        shapes = [(total - n, n) for total in range(2, most + 1) for n in range(1, total)]
        return self._try_shapes(request, scope, shapes) or best

    def _try_shapes(
        self, request: PlacementRequest, scope: Mask, shapes: list[tuple[int, int]]
    ) -> _Found | None:
        """Returns the first solution, trying the shapes in order.

        A shape is the number of instances that leave the host, and the number of further moves that
        may make room for them.
        """
        candidates, limit = self._candidates, self._candidates.work + _MAX_WORK
        for size, spare in shapes:
            for host in self._hosts_to_clear(request.service, scope, size, chained=spare > 0):
                if candidates.work >= limit:
                    return None
                self._work_limit = min(limit, candidates.work + _MAX_WORK_PER_HOST)
                self._targets = self._open & ~self._table.only(host)
                for to_move in self._sets_to_move(request, host, size, (), chained=spare > 0):
                    with self._ledger.trial() as trial:
                        trial.remove(to_move)
                        placement = Placement(request, host, self._ledger.claims(request, host))
                    with self._ledger.trial() as trial:
                        (reservation,) = trial.place_all([placement])
                        moves = self._extend(
                            placement, reservation, tuple(map(_Step, to_move)), spare
                        )
                    if moves:
                        return _Found(placement, tuple(moves))
        return None

    def _hosts_to_clear(
        self, service: Service, scope: Mask, size: int, *, chained: bool
    ) -> list[str]:
        assert self._max_freed
        return self._candidates.closest_to_fitting(
            service, scope, self._max_freed[chained][size - 1]
        )

    def _extend(
        self, placement: Placement, reservation: Assignment, steps: tuple[_Step, ...], spare: int
    ) -> list[tuple[Assignment, Assignment]] | None:
        """Finds a target for each step, with up to `spare` further moves to clear targets."""
        if not steps:
            with self._ledger.trial() as trial:
                trial.remove([reservation])
                fits = self._candidates.find_placement(placement.request, placement.host)
                return [] if fits else None
        old, rest = steps[0].assignment, steps[1:]
        for new in self._successors(*steps[0]):
            with self._ledger.trial() as trial:
                trial.remove([old])
                trial.add([new])
                if (later := self._extend(placement, reservation, rest, spare)) is not None:
                    return [(old, new), *later]
        if steps[0].target or not spare:
            return None
        service = self._ledger.service(old.service)
        request = self._ledger.request(service, old.index)
        others = self._candidates.scope(request) & self._targets & ~self._table.only(old.host)
        others &= self._candidates.could_free_named(service, self._movable)
        taken = [step.assignment for step in steps]
        for size in range(1, spare + 1):
            for host in self._hosts_to_clear(service, others, size, chained=size < spare):
                if self._candidates.work >= self._work_limit:
                    return None
                for to_move in self._sets_to_move(request, host, size, taken, chained=size < spare):
                    longer = (*map(_Step, to_move), _Step(old, host), *rest)
                    if found := self._extend(placement, reservation, longer, spare - size):
                        return found
        return None

    def _successors(self, old: Assignment, target: str) -> Iterator[Assignment]:
        """Yields an assignment on each host that an instance could move to."""
        service, allowed = self._ledger.service(old.service), self._targets.copy()
        if service.key not in self._budgets:
            slots = slots_of(self._state, service).values()
            self._budgets[service.key] = Budget(self._state, service, slots)
            self._candidates.work += 2 * len(slots)
        for _ in range(1 if target else _MAX_TARGETS):
            others = allowed & ~self._table.only(old.host)
            # The move gives back the room of the instance's standby, so free space proves nothing.
            has_no_space = not service.standby and not self._has_space(service, others)
            if has_no_space or self._candidates.work >= self._work_limit:
                return
            self._candidates.work += CHOOSE_COST
            with self._ledger.trial() as trial:
                trial.restrict(allowed)
                found = successor_for_move(
                    self._state, service, old, self._budgets[service.key], target
                )
            if not isinstance(found, Successor) or self._would_be_blocked(found.assignment):
                return
            allowed[self._table.row[found.assignment.host]] = False
            if not service.standby or self._can_keep_standby(service, old, found.assignment.host):
                yield replace(found.assignment, goal="run", serial=self._ledger.temporary_serial())

    def _would_be_blocked(self, new: Assignment) -> bool:
        """Returns whether a move would wait behind another instance of its service.

        That instance may be waiting for room, have failed, or be unreachable.
        """
        budget, assignments = self._budgets[new.service], self._ledger.assignments_of(new.service)
        if new.goal != "overlap" and any(
            each.index < 0 or "displacing" in each.marks for each in assignments
        ):
            return True
        ahead = budget.find_blocking_slot(overlapping=new.goal == "overlap")
        if ahead is None or ahead == new.index:
            return False
        in_slot = (assignment for assignment in assignments if assignment.index == ahead)
        return any(
            assignment in budget.failed or not self._state.in_contact(assignment)
            for assignment in in_slot
        )

    def _can_keep_standby(self, service: Service, old: Assignment, host: str) -> bool:
        """Returns whether the instance could still have a standby after it moves to a host."""
        self._candidates.work += CHOOSE_COST
        in_slot = [
            assignment
            for assignment in self._ledger.assignments_of(service.key)
            if assignment.index == old.index
        ]
        with self._ledger.trial() as trial:
            trial.remove(in_slot)
            return bool(find_standby_host(self._ledger, PlacementRequest(service), host).hosts)

    def _sets_to_move(
        self,
        request: PlacementRequest,
        host: str,
        size: int,
        taken: Sequence[Assignment],
        *,
        chained: bool,
    ) -> Iterator[tuple[Assignment, ...]]:
        """Yields each set of `size` instances whose leaving lets the request fit on a host."""
        candidates, ledger, service = self._candidates, self._ledger, request.service
        assignments = [
            each for each in candidates.in_the_way(service, host) if not self._why_unmovable(each)
        ]
        sized = [
            _Sized.of(ledger.service(each.service), each, host, service.resources)
            for each in assignments
            if each not in taken
        ]
        row = self._table.row[host]
        lacking = candidates.shortfall(service)[:, row].tolist()
        if service.resources:
            lacking += ledger.named_resources.shortfall(service)[:, row].tolist()
        if not _could_cover(sized, size, lacking) or not (
            rules := candidates.refusing_rules(request, host)
        ):
            return
        with ledger.trial() as trial:
            trial.remove([each.assignment for each in sized])
            if candidates.refusing_rules(request, host, rules):
                return
        if not chained:
            others = self._targets & ~self._table.only(host)
            space = {
                key: self._has_space(ledger.service(key), others)
                for key in {each.assignment.service for each in sized}
            }
            sized = [e for e in sized if space[e.assignment.service] or e.assignment.host != host]
        sized.sort(key=lambda each: (each.freed, each.assignment.service))
        for to_move in _covering_sets(sized, size, lacking, self._spend):
            with ledger.trial() as trial:
                trial.remove(to_move)
                fits = not candidates.refusing_rules(request, host, rules)
            if fits:
                yield to_move

    def _spend(self, work: int) -> bool:
        """Counts some work, and returns whether the search may continue."""
        self._candidates.work += work
        return self._candidates.work < self._work_limit


def _could_cover(sized: list[_Sized], size: int, lacking: Sequence[int]) -> bool:
    return size <= len(sized) and all(
        sum(sorted(each.freed[n] for each in sized)[-size:]) >= amount
        for n, amount in enumerate(lacking)
    )


def _covering_sets(
    sized: list[_Sized], size: int, lacking: Sequence[int], spend: Callable[[int], bool]
) -> Iterator[tuple[Assignment, ...]]:
    """Yields sets of `size` instances that free what is lacking.

    `sized` must be sorted by rising memory. Small sets come first, and each set starts with its
    largest instance. The sets end when `spend` says that the work limit is reached.
    """
    if not size:
        if max(lacking) <= 0:
            yield ()
        return
    sums = [0, *accumulate(each.freed[0] for each in sized)]
    # A set needs an instance from this position on, as those before it all free too little.
    first = max(
        next((n for n, each in enumerate(sized) if size * each.freed[r] >= amount), len(sized))
        for r, amount in enumerate(lacking)
    )
    for n, each in enumerate(sized):
        if not spend(1):
            return
        is_same_as_next = n + 1 < len(sized) and sized[n + 1].swap_key == each.swap_key
        if is_same_as_next or n + 1 < size or n < first:
            continue
        if sums[n + 1] - sums[n + 1 - size] >= lacking[0]:
            still_lacking = list(map(sub, lacking, each.freed))
            for rest in _covering_sets(sized[:n], size - 1, still_lacking, spend):
                yield each.assignment, *rest
