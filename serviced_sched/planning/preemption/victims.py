"""The least work of lower priority whose stopping lets an instance fit."""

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

_MAX_WORK = 100_000  # for one instance
_MAX_WORK_PER_HOST = 10_000  # on bettering its first answer

Unit = tuple[Assignment, ...]  # what is stopped together: one copy, or a whole gang


class _Loss(NamedTuple):
    """Compared in order, so any number of a low priority are less than one of a higher."""

    priorities: tuple[int, ...]  # falling
    memory: int
    cpu: int


class _Standing(NamedTuple):
    settled: set[Assignment]  # those that are neither being replaced nor replacing another
    spare: int  # how many that serve may be stopped


def find_victims(scene: Candidates, requests: Sequence[PlacementRequest]) -> EvictionPlan | None:
    """For all of them or none. Ask with the copies that are leaving out of the ledger."""
    placements, victims = list[Placement](), list[Assignment]()
    with scene.ledger.trial() as trial:
        for request in requests:
            search = _Search(scene, request)
            placement = scene.find_placement(request, request.only_host) if requests[1:] else None
            if not (placement := placement or search.run()):
                return None
            trial.remove(search.victims)
            trial.place_all([placement])
            placements.append(placement)
            victims += search.victims
    return EvictionPlan(tuple(placements), victims=tuple(victims)) if victims else None


class _Search:
    def __init__(self, scene: Candidates, request: PlacementRequest) -> None:
        self._scene, self._ledger, self._request = scene, scene.ledger, request
        self._standings: dict[str, _Standing] = {}
        self._until = 0
        self._least: _Loss | None = None
        self._placement: Placement | None = None
        self.victims: Unit = ()

    def run(self) -> Placement | None:
        """Hosts are tried in the order of the lowest priority that could free enough there."""
        scene, service = self._scene, self._request.service
        priorities = np.array([each.priority for each in scene.crowd.services], np.int64)
        lower, limit = priorities < service.priority, scene.work + _MAX_WORK
        if not lower.any():
            return None
        untried = scene.scope(self._request)
        untried &= (scene.lack(service) <= scene.freed_by(lower)).all(axis=0)
        for level in np.unique(priorities[lower]).tolist():
            if not untried.any() or (self._least and self._least.priorities[0] < level):
                break
            for host in scene.nearest(service, untried, scene.freed_by(priorities <= level)):
                if scene.work >= limit:
                    return self._placement
                untried[scene.table.row[host]] = False
                self._try(host)
        return self._placement

    def _try(self, host: str) -> None:
        scene = self._scene
        units, rules = self._units(host), scene.refusing(self._request, host)
        with self._ledger.trial() as trial:
            trial.remove([assignment for unit in units for assignment in unit])
            if rules and not scene.refusing(self._request, host):
                self._until = scene.work + _MAX_WORK_PER_HOST
                self._spare(host, rules, units, ())

    def _spare(self, host: str, rules: list[Rule], units: list[Unit], victims: Unit) -> None:
        """Put back each unit that leaves room; then see if stopping it would have spared more."""
        scene, spared = self._scene, []
        for position, unit in enumerate(units):
            for assignment in unit:
                self._ledger.add(assignment)
            if not scene.refusing(self._request, host, rules):
                spared.append((position, victims))
                continue
            for assignment in unit:
                self._ledger.remove(assignment)
            if not self._is_less(victims := victims + unit):
                break
        else:
            if victims and (placement := scene.find_placement(self._request, host)):
                self._least, self._placement, self.victims = self._loss(victims), placement, victims
        for position, before in reversed(spared):
            for assignment in units[position]:
                self._ledger.remove(assignment)
            if scene.work < self._until and self._is_less(instead := before + units[position]):
                self._spare(host, rules, units[position + 1 :], instead)

    def _is_less(self, victims: Unit) -> bool:
        return self._least is None or self._loss(victims) < self._least

    def _loss(self, victims: Unit) -> _Loss:
        services = [self._ledger.service(assignment.service) for assignment in victims]
        self._scene.work += len(services)
        return _Loss(
            tuple(sorted((each.priority for each in services), reverse=True)),
            sum(each.memory for each in services),
            sum(each.cpu for each in services),
        )

    def _units(self, host: str) -> list[Unit]:
        """Any of them may be stopped together. Those that are best spared come first."""
        state, units, serving = self._scene.state, list[Unit](), Counter[str]()
        assignments = self._scene.in_the_way(self._request.service, host)
        gangs = set()
        for assignment in sorted(assignments, key=lambda assignment: -assignment.index):
            service = self._ledger.service(assignment.service)
            is_known = assignment.service in state.snapshot.services
            if not is_known or service.held or service.priority >= self._request.service.priority:
                continue
            standing = self._standing(service)
            if assignment not in standing.settled or assignment.service in gangs:
                continue
            unit: Unit = (assignment,)
            if service.gang:
                gangs.add(assignment.service)
                members = self._ledger.assignments_of(assignment.service)
                unit = tuple(each for each in members if each.is_active or each.is_successor)
            cost = sum(is_serving(state, each) for each in unit)
            serving[assignment.service] += cost
            if not cost or serving[assignment.service] <= standing.spare:
                units.append(unit)

        def order(unit: Unit) -> tuple[int, ...]:
            service = self._ledger.service(unit[0].service)
            size = service.memory, service.cpu
            return -service.priority, -len(unit), *size, -is_serving(state, unit[0]), unit[0].index

        return sorted(units, key=order)

    def _standing(self, service: Service) -> _Standing:
        if service.key not in self._standings:
            state = self._scene.state
            slots = slots_of(state, service).values()
            self._scene.work += 2 * len(slots)
            budget = Budget(state, service, slots)
            alone = (slot.occupant for slot in slots if not (slot.active and slot.successor))
            settled = {
                assignment for assignment in alone if assignment and state.in_contact(assignment)
            }
            self._standings[service.key] = _Standing(settled, budget.ready - budget.minimum)
        return self._standings[service.key]
