"""A service's copies by slot, and how they differ from the number that it wants."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, filterfalse, islice
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.planning.host_loss import may_still_run
from serviced_sched.planning.state import PlanState


class Slot(Struct):
    index: int
    active: Assignment | None = None
    successor: Assignment | None = None
    stopping: list[Assignment] = field(default_factory=list)
    standby: Assignment | None = None

    @property
    def occupant(self) -> Assignment | None:
        return self.active or self.successor


class Vacancy(Struct, frozen=True, gc=False):
    slot: int  # its index
    host: str | None = None  # the only host that will do
    lost: Assignment | None = None  # kept until it is replaced, in case its host returns first
    behind: Assignment | None = None  # a copy that must be known to have stopped first


class Demand(NamedTuple):
    surplus: list[Slot]
    vacancies: list[Vacancy]


class SlotReasons:
    """Collects the reason why each of a service's slots waits."""

    def __init__(self) -> None:
        self._indexes: dict[Reason, list[int]] = defaultdict(list)

    def add(self, reason: Reason, indexes: Iterable[int]) -> None:
        self._indexes[reason].extend(indexes)

    def distinct(self) -> list[Reason]:
        return [reason for reason, indexes in self._indexes.items() if indexes]

    def by_slot(self) -> dict[int, Reason]:
        return {index: reason for reason, indexes in self._indexes.items() for index in indexes}

    def waiting(self) -> tuple[Waiting, ...]:
        """Returns the stored form, which has only the text of each reason."""
        if not any(self._indexes.values()):
            return ()
        by_text: dict[str, list[int]] = {}
        for reason, indexes in self._indexes.items():
            by_text.setdefault(reason.text, []).extend(indexes)
        return tuple(Waiting.of(text, indexes) for text, indexes in by_text.items() if indexes)


def slots_of(state: PlanState, service: Service) -> dict[int, Slot]:
    """In index order. Of two copies with one role in a slot, the later is taken."""
    slots: dict[int, Slot] = {}
    for assignment in state.ledger.assignments_of(service.key):
        slot = slots.get(assignment.index) or slots.setdefault(
            assignment.index, Slot(assignment.index)
        )
        if assignment.goal == "run" or assignment.is_active:
            slot.active = assignment
        elif assignment.is_successor:
            slot.successor = assignment
        elif assignment.goal == "standby":
            slot.standby = assignment
        else:
            slot.stopping.append(assignment)
    return slots


def is_current(assignment: Assignment, service: Service) -> bool:
    return assignment.revision == service.revision and assignment.restarts == service.restarts


def has_completed(state: PlanState, service: Service, assignment: Assignment) -> bool:
    """Whether it has done the work of the present version, which is not to be done again."""
    is_done = state.snapshot.is_completed(assignment)
    # While an update is held, `service` may be the earlier version, which is not to run after it.
    versions = service, state.ledger.service(service.key)
    return (
        is_done and assignment.is_active and any(is_current(assignment, each) for each in versions)
    )


def demand(state: PlanState, service: Service, slots: dict[int, Slot]) -> Demand:
    if isinstance(service.instances, int):
        return _counted_demand(state, service, slots, service.instances)
    return _per_host_demand(state, service, slots)


def _counted_demand(
    state: PlanState, service: Service, slots: dict[int, Slot], wanted: int
) -> Demand:
    standing = [slot for slot in slots.values() if slot.occupant]
    lost = {s.index: s.active for s in standing if s.active and s.active.host in state.lost}
    if len(standing) > wanted:
        standing = _in_keeping_order(state, service, standing)
    if len(standing) > wanted and not state.ledger.volumes.stays_with_data(service):
        # Giving up a lost copy costs nothing; stopping a live one in its place would.
        standing.sort(key=lambda slot: slot.index in lost)
    needs_zero = "restartAllOnInstanceZeroDown" in service.change_options
    if needs_zero:
        standing.sort(key=lambda slot: slot.index != 0)
    room_for_zero = needs_zero and wanted > 0 and not (standing and standing[0].index == 0)
    kept, surplus = standing[: wanted - room_for_zero], standing[wanted - room_for_zero :]

    taken = {slot.index for slot in kept}
    indexes = sorted([*(taken & lost.keys()), *islice(_free_indexes(taken), wanted - len(kept))])
    # Where there may be no second copy, one of another index is as bad as one of its own.
    others = slots.keys() - indexes - taken if service.is_exclusive else ()
    leaving = (assignment for index in sorted(others) for assignment in slots[index].stopping)
    vacancies, has_volumes = [], state.ledger.volumes.may_have_data(service)
    for index in indexes:
        if index in lost and may_still_run(state, lost[index]):
            behind: Assignment | None = lost[index]
        else:
            behind = next(iter(slots[index].stopping) if index in slots else leaving, None)
        home = state.home(service, index) if has_volumes else None
        vacancies.append(Vacancy(index, home, lost.get(index), behind))
    return Demand(surplus[::-1], vacancies)


def _in_keeping_order(state: PlanState, service: Service, standing: list[Slot]) -> list[Slot]:
    """The slots to keep come first. Among equal choices, those that are not ready go."""
    occupied = {slot.occupant: slot for slot in standing if slot.occupant}
    live = [assignment for assignment in occupied if assignment.host not in state.lost]
    lost = [slot for assignment, slot in occupied.items() if assignment.host in state.lost]

    def first(assignment: Assignment) -> tuple[bool, int]:
        return state.snapshot.report(assignment).ready, -assignment.index

    for rule in state.ledger.rules_with(Rule.removal_order):
        if (order := rule.removal_order(service, live, first)) is not None:
            return [*reversed([occupied[assignment] for assignment in order]), *lost]
    return standing


def _per_host_demand(state: PlanState, service: Service, slots: dict[int, Slot]) -> Demand:
    table = state.ledger.table
    rows = np.flatnonzero(state.ledger.scope(service)).tolist()
    in_scope = {table.names[row] for row in rows}
    strict = (r for r in state.ledger.rules if r.stops_per_host_instances and r.is_scope(service))
    matching = state.ledger.room(PlacementRequest(service), strict)
    served, surplus = set(), []
    for slot in slots.values():
        if assignment := slot.occupant:
            # As for any service, a new pool or pin takes effect when a copy is replaced.
            outgrown = (
                in_scope and assignment.host not in in_scope and not is_current(assignment, service)
            )
            mismatched = not matching[table.row[assignment.host]]
            if assignment.host in served or outgrown or mismatched:
                surplus.append(slot)
            served.add(assignment.host)

    free = (index for index in _free_indexes(set(slots)) if not state.last_host(service, index))
    if not in_scope:  # most likely a mistake, so it is shown as a pending instance
        return Demand(surplus, [Vacancy(next(free))])
    stopping = {
        assignment.host: assignment for slot in slots.values() for assignment in slot.stopping
    }
    vacancies = []
    for host in sorted(in_scope - served):
        if table.reachable[table.row[host]] and not table.cordoned[table.row[host]]:
            index = state.homed_on(service, host)
            if index is None or (index in slots and host not in stopping):
                index = next(free)
            vacancies.append(Vacancy(index, host, behind=stopping.get(host)))
    return Demand(surplus, vacancies)


def _free_indexes(taken: set[int]) -> Iterator[int]:
    return filterfalse(taken.__contains__, count())
