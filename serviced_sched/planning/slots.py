"""A service's copies by slot, and how they differ from the number that it wants."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.planning.working import WorkingState


@dataclass(slots=True)
class Slot:
    index: int
    active: Copy | None = None
    successor: Copy | None = None
    stopping: list[Copy] = field(default_factory=list)

    @property
    def occupant(self) -> Copy | None:
        return self.active or self.successor


class Vacancy(NamedTuple):
    slot: int  # its index
    host: str | None = None  # the only host that will do
    lost: Copy | None = None  # kept until it is replaced, in case its host returns first
    behind: Copy | None = None  # a copy that must finish stopping first


class Demand(NamedTuple):
    surplus: list[Slot]
    vacancies: list[Vacancy]


def slots_of(state: WorkingState, service: Service) -> dict[int, Slot]:
    """In index order. Of two copies with one role in a slot, the later is taken."""
    slots: dict[int, Slot] = {}
    for copy in state.ledger.copies_of(service.key):
        slot = slots.get(copy.index) or slots.setdefault(copy.index, Slot(copy.index))
        if copy.is_active:
            slot.active = copy
        elif copy.is_held:
            slot.successor = copy
        else:
            slot.stopping.append(copy)
    return slots


def is_current(copy: Copy, service: Service) -> bool:
    return copy.revision == service.revision and copy.restarts == service.restarts


def demand(state: WorkingState, service: Service, slots: dict[int, Slot]) -> Demand:
    if isinstance(service.instances, int):
        return _counted_demand(state, service, slots, service.instances)
    return _per_host_demand(state, service, slots)


def _counted_demand(
    state: WorkingState, service: Service, slots: dict[int, Slot], wanted: int
) -> Demand:
    standing = [slot for slot in slots.values() if slot.occupant]
    lost = {s.index: s.active for s in standing if s.active and s.active.host in state.lost}
    if len(standing) > wanted and not service.stays_with_data:
        # Giving up a lost copy costs nothing; stopping a live one in its place would.
        standing.sort(key=lambda slot: slot.index in lost)
    kept, surplus = standing[:wanted], standing[wanted:]

    taken = {slot.index for slot in kept}
    indexes = sorted([*(taken & lost.keys()), *islice(_free_indexes(taken), wanted - len(kept))])
    vacancies = []
    for index in indexes:
        behind = slots[index].stopping[0] if index in slots and slots[index].stopping else None
        vacancies.append(Vacancy(index, state.home(service, index), lost.get(index), behind))
    return Demand(surplus[::-1], vacancies)


def _per_host_demand(state: WorkingState, service: Service, slots: dict[int, Slot]) -> Demand:
    table = state.ledger.table
    in_scope = np.flatnonzero(state.ledger.room(service, scope_only=True)).tolist()
    unserved = {table.names[row] for row in in_scope} - state.lost
    surplus = []
    for slot in slots.values():
        if slot.occupant and slot.occupant.host in unserved:
            unserved.remove(slot.occupant.host)
        elif slot.occupant:
            surplus.append(slot)

    stopping = {copy.host: copy for slot in slots.values() for copy in slot.stopping}
    hosts = sorted(host for host in unserved if state.snapshot.hosts[host].reachable)
    places = zip(_free_indexes(set(slots)), hosts, strict=False)
    return Demand(surplus, [Vacancy(i, host, behind=stopping.get(host)) for i, host in places])


def _free_indexes(taken: set[int]) -> Iterator[int]:
    return (index for index in count() if index not in taken)
