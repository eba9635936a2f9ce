"""Searches for the instances of lower priority to stop, so that a pending instance fits.

The best set of victims has the lowest priorities, then the least memory, and then the least CPU. On
each host, the search removes all possible victims, and puts back each one that still leaves room.
It then backtracks to look for a cheaper set, until its work limit is reached.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.planning.preemption.candidates import Candidates, EvictionPlan
from serviced_sched.planning.replace.budget import Budget, is_serving
from serviced_sched.planning.slots import slots_of

_MAX_WORK = 100_000  # This is the limit for one pending instance.
_MAX_WORK_PER_HOST = 10_000  # This limits the work to improve on a host's first answer.

Unit = tuple[Assignment, ...]  # A unit is stopped together: it is one instance, or a whole gang.


class _Cost(NamedTuple):
    """What stopping some victims costs.

    The fields are compared in order, so any number of victims of a low priority cost less than one
    of a higher priority.
    """

    priorities: tuple[int, ...]  # The highest comes first.
    memory: int
    cpu: int


class _Stoppable(NamedTuple):
    """Which of a service's instances may be stopped, and how many."""

    settled: set[Assignment]  # These neither replace another assignment nor are being replaced.
    spare: int  # This many serving instances may be stopped.


def find_victims(
    candidates: Candidates, requests: Sequence[PlacementRequest]
) -> EvictionPlan | None:
    """Returns victims that make room for all of the requests, or None.

    The assignments that are already leaving must not be in the ledger.
    """
    placements, victims = list[Placement](), list[Assignment]()
    with candidates.ledger.trial() as trial:
        for request in requests:
            search = _Search(candidates, request)
            placement = (
                candidates.find_placement(request, request.only_host) if requests[1:] else None
            )
            if not (placement := placement or search.run()):
                return None
            trial.remove(search.victims)
            trial.place_all([placement])
            placements.append(placement)
            victims += search.victims
    return EvictionPlan(tuple(placements), victims=tuple(victims)) if victims else None


class _Search:
    def __init__(self, candidates: Candidates, request: PlacementRequest) -> None:
        self._candidates, self._ledger, self._request = candidates, candidates.ledger, request
        self._stoppable_by_service: dict[str, _Stoppable] = {}
        self._work_limit = 0
        self._best_cost: _Cost | None = None
        self._placement: Placement | None = None
        self.victims: Unit = ()

    def run(self) -> Placement | None:
        """Tries the hosts, first those where the lowest priorities could free enough room."""
        candidates, service = self._candidates, self._request.service
        priorities = np.array([each.priority for each in candidates.occupancy.services], np.int64)
        lower, limit = priorities < service.priority, candidates.work + _MAX_WORK
        if not lower.any():
            return None
        untried = candidates.scope(self._request)
        untried &= (candidates.shortfall(service) <= candidates.freed_by(lower)).all(axis=0)
        untried &= candidates.could_free_named(service, lower)
        for level in np.unique(priorities[lower]).tolist():
            if not untried.any() or (self._best_cost and self._best_cost.priorities[0] < level):
                break
            for host in candidates.closest_to_fitting(
                service, untried, candidates.freed_by(priorities <= level)
            ):
                if candidates.work >= limit:
                    return self._placement
                untried[candidates.table.row[host]] = False
                self._try_host(host)
        return self._placement

    def _try_host(self, host: str) -> None:
        candidates = self._candidates
        units, rules = self._find_units(host), candidates.refusing_rules(self._request, host)
        with self._ledger.trial() as trial:
            trial.remove([assignment for unit in units for assignment in unit])
            if rules and not candidates.refusing_rules(self._request, host):
                self._work_limit = candidates.work + _MAX_WORK_PER_HOST
                self._minimize_victims(host, rules, units, ())

    def _minimize_victims(
        self, host: str, rules: list[Rule], units: list[Unit], victims: Unit
    ) -> None:
        """Puts back each unit that leaves room, then checks if stopping it would cost less."""
        candidates, spared = self._candidates, []
        for position, unit in enumerate(units):
            for assignment in unit:
                self._ledger.add(assignment)
            if not candidates.refusing_rules(self._request, host, rules):
                spared.append((position, victims))
                continue
            for assignment in unit:
                self._ledger.remove(assignment)
            if not self._is_cheaper(victims := victims + unit):
                break
        else:
            if victims and (placement := candidates.find_placement(self._request, host)):
                self._best_cost = self._cost(victims)
                self._placement, self.victims = placement, victims
        for position, before in reversed(spared):
            for assignment in units[position]:
                self._ledger.remove(assignment)
            if candidates.work < self._work_limit and self._is_cheaper(
                instead := before + units[position]
            ):
                self._minimize_victims(host, rules, units[position + 1 :], instead)

    def _is_cheaper(self, victims: Unit) -> bool:
        return self._best_cost is None or self._cost(victims) < self._best_cost

    def _cost(self, victims: Unit) -> _Cost:
        services = [self._ledger.service(assignment.service) for assignment in victims]
        self._candidates.work += len(services)
        return _Cost(
            tuple(sorted((each.priority for each in services), reverse=True)),
            sum(each.memory for each in services),
            sum(each.cpu for each in services),
        )

    def _find_units(self, host: str) -> list[Unit]:
        """Returns units that may all be stopped together. Those best kept running come first."""
        state, units, serving = self._candidates.state, list[Unit](), Counter[str]()
        assignments = self._candidates.in_the_way(self._request.service, host)
        gangs = set()
        for assignment in sorted(assignments, key=lambda assignment: -assignment.index):
            service = self._ledger.service(assignment.service)
            is_known = assignment.service in state.snapshot.services
            if not is_known or service.held or service.priority >= self._request.service.priority:
                continue
            stoppable = self._stoppable(service)
            if assignment not in stoppable.settled or assignment.service in gangs:
                continue
            unit: Unit = (assignment,)
            if service.gang:
                gangs.add(assignment.service)
                members = self._ledger.assignments_of(assignment.service)
                unit = tuple(each for each in members if each.is_active or each.is_successor)
            serving_count = sum(is_serving(state, each) for each in unit)
            serving[assignment.service] += serving_count
            if not serving_count or serving[assignment.service] <= stoppable.spare:
                units.append(unit)

        def order(unit: Unit) -> tuple[int, ...]:
            service = self._ledger.service(unit[0].service)
            size = service.memory, service.cpu
            return -service.priority, -len(unit), *size, -is_serving(state, unit[0]), unit[0].index

        return sorted(units, key=order)

    def _stoppable(self, service: Service) -> _Stoppable:
        if service.key not in self._stoppable_by_service:
            state = self._candidates.state
            slots = slots_of(state, service).values()
            self._candidates.work += 2 * len(slots)
            budget = Budget(state, service, slots)
            alone = (slot.occupant for slot in slots if not (slot.active and slot.successor))
            settled = {
                assignment for assignment in alone if assignment and state.in_contact(assignment)
            }
            self._stoppable_by_service[service.key] = _Stoppable(
                settled, budget.ready - budget.minimum
            )
        return self._stoppable_by_service[service.key]
