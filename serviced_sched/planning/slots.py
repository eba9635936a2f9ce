"""Groups a service's assignments by slot, and finds the slots that are surplus or vacant."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, filterfalse, islice
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import UNPROVEN_REVISION, Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.planning.host_loss import may_still_run
from serviced_sched.planning.state import PlanState


class Slot(Struct):
    """The assignments of one slot, by role."""

    index: int
    active: Assignment | None = None
    successor: Assignment | None = None
    stopping: list[Assignment] = field(default_factory=list)
    standby: Assignment | None = None

    @property
    def occupant(self) -> Assignment | None:
        return self.active or self.successor


class Vacancy(Struct, frozen=True, gc=False):
    """A slot that needs a new assignment."""

    slot: int  # This is the slot's index.
    host: str | None = None  # If set, no other host may be used.
    # This assignment on a lost host is kept until it is replaced, in case the host returns first.
    lost: Assignment | None = None
    # This assignment must be known to have stopped before the slot is filled.
    blocked_by: Assignment | None = None
    not_before: float = 0.0  # A task that has failed is not retried before this time.


class Demand(NamedTuple):
    """The slots that a service has too many of, and those that it lacks."""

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
    """Returns the slots in index order. If two assignments have the same role, the later wins."""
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
    """Whether the assignment has done the current version's work, which must not be repeated."""
    is_done = state.snapshot.is_completed(assignment)
    # While an update is blocked, `service` may be the earlier version. That version must not run
    # after the current one has completed.
    versions = service, state.ledger.service(service.key)
    return (
        is_done and assignment.is_active and any(is_current(assignment, each) for each in versions)
    )


def is_finished(state: PlanState, assignment: Assignment) -> bool:
    """Whether the instance has finished its work, and so is not to be moved.

    It stays on its host with its log, because a move would repeat its work.
    """
    report, task = state.snapshot.report(assignment), state.ledger.service(assignment.service).task
    has_ended = task.one_shot and (report.ready or report.has_ended)
    return assignment.is_active and (
        has_ended or assignment.completed or report.phase == "completed"
    )


def compute_demand(state: PlanState, service: Service, slots: dict[int, Slot]) -> Demand:
    if service.run:
        return _run_demand(state, service, slots)
    if isinstance(service.instances, int):
        return _counted_demand(state, service, slots, service.instances)
    return _per_host_demand(state, service, slots)


def _run_demand(state: PlanState, service: Service, slots: dict[int, Slot]) -> Demand:
    """Returns the lowest unfinished tasks that the run's parallelism leaves room for.

    No slot is surplus, because a lower parallelism stops no task that has begun.
    """
    assert service.run
    assert service.batch
    status, hosts = state.snapshot.run_status(service), service.run.hosts
    if not status.is_open:
        return Demand([], [])
    busy = {i for i, slot in slots.items() if slot.occupant and not status.is_finished(i)}
    unplaced = filterfalse(busy.__contains__, status.unfinished())
    vacancies = []
    for index in islice(unplaced, max(service.batch.parallelism - len(busy), 0)):
        host = hosts[index] if hosts else state.tied_host(service, index)
        blocker = next(iter(slots[index].stopping), None) if index in slots else None
        retry = status.retrying.get(index)
        if not hosts or host in state.snapshot.hosts:
            vacancies.append(Vacancy(index, host, None, blocker, retry.not_before if retry else 0))
    return Demand([], vacancies)


def _counted_demand(
    state: PlanState, service: Service, slots: dict[int, Slot], wanted: int
) -> Demand:
    occupied_slots = [slot for slot in slots.values() if slot.occupant]
    lost = {s.index: s.active for s in occupied_slots if s.active and s.active.host in state.lost}
    if len(occupied_slots) > wanted:
        occupied_slots = _sort_for_keeping(state, service, occupied_slots)
        occupied_slots.sort(key=_is_unproven)  # A host's word alone must displace no instance.
    if len(occupied_slots) > wanted and not state.ledger.volumes.stays_with_data(service):
        # Dropping an instance on a lost host costs nothing, unlike stopping a live one.
        occupied_slots.sort(key=lambda slot: slot.index in lost)
    needs_zero = "restartAllOnInstanceZeroDown" in service.change_options
    if needs_zero:
        occupied_slots.sort(key=lambda slot: slot.index != 0)
    room_for_zero = (
        needs_zero and wanted > 0 and not (occupied_slots and occupied_slots[0].index == 0)
    )
    kept, surplus = (
        occupied_slots[: wanted - room_for_zero],
        occupied_slots[wanted - room_for_zero :],
    )

    taken = {slot.index for slot in kept}
    indexes = sorted([*(taken & lost.keys()), *islice(_free_indexes(taken), wanted - len(kept))])
    # An exclusive service must not have a second container, even one of another index.
    others = slots.keys() - indexes - taken if service.is_exclusive else ()
    leaving = (assignment for index in sorted(others) for assignment in slots[index].stopping)
    vacancies, has_volumes = [], state.ledger.volumes.may_have_data(service)
    for index in indexes:
        if index in lost and may_still_run(state, lost[index]):
            blocker: Assignment | None = lost[index]
        else:
            blocker = next(iter(slots[index].stopping) if index in slots else leaving, None)
        home = state.tied_host(service, index) if has_volumes else None
        vacancies.append(Vacancy(index, home, lost.get(index), blocker))
    return Demand(surplus[::-1], vacancies)


def _is_unproven(slot: Slot) -> bool:
    return slot.occupant is not None and slot.occupant.revision == UNPROVEN_REVISION


def _sort_for_keeping(state: PlanState, service: Service, occupied_slots: list[Slot]) -> list[Slot]:
    """Sorts the slots so that those to keep come first. Among equals, ready slots are kept."""
    occupied = {slot.occupant: slot for slot in occupied_slots if slot.occupant}
    live = [assignment for assignment in occupied if assignment.host not in state.lost]
    lost = [slot for assignment, slot in occupied.items() if assignment.host in state.lost]

    def keep_rank(assignment: Assignment) -> tuple[bool, int]:
        return state.snapshot.report(assignment).ready, -assignment.index

    for rule in state.ledger.rules_with(Rule.removal_order):
        if (order := rule.removal_order(service, live, keep_rank)) is not None:
            return [*reversed([occupied[assignment] for assignment in order]), *lost]
    return occupied_slots


def _per_host_demand(state: PlanState, service: Service, slots: dict[int, Slot]) -> Demand:
    table = state.ledger.table
    rows = np.flatnonzero(state.ledger.scope(service)).tolist()
    in_scope = {table.names[row] for row in rows}
    strict = (r for r in state.ledger.rules if r.stops_per_host_instances and r.is_scope(service))
    matching = state.ledger.room(PlacementRequest(service), strict)
    served, surplus = set(), []
    for slot in slots.values():
        if assignment := slot.occupant:
            # As for any service, a new pool or pin takes effect when an instance is replaced.
            is_out_of_scope = (
                in_scope and assignment.host not in in_scope and not is_current(assignment, service)
            )
            mismatched = not matching[table.row[assignment.host]]
            if assignment.host in served or is_out_of_scope or mismatched:
                surplus.append(slot)
            served.add(assignment.host)

    free = (index for index in _free_indexes(set(slots)) if not state.last_host(service, index))
    if not in_scope:  # This is most likely a mistake, so it is shown as a pending instance.
        return Demand(surplus, [Vacancy(next(free))])
    stopping = {
        assignment.host: assignment for slot in slots.values() for assignment in slot.stopping
    }
    vacancies = []
    for host in sorted(in_scope - served):
        if table.reachable[table.row[host]] and not table.cordoned[table.row[host]]:
            index = state.first_index_with_data_on(service, host)
            if index is None or (index in slots and host not in stopping):
                index = next(free)
            vacancies.append(Vacancy(index, host, blocked_by=stopping.get(host)))
    return Demand(surplus, vacancies)


def _free_indexes(taken: set[int]) -> Iterator[int]:
    return filterfalse(taken.__contains__, count())
