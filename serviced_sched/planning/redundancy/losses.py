"""What can be lost at once, and what the cluster then owes a new host."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.errors import BadInput, did_you_mean
from serviced_sched.model.service import BY_HOST, PER_HOST, Service
from serviced_sched.model.storage import DiskPlace, claimed_disks
from serviced_sched.placement.diagnostics import tied_by_data, tied_by_pin
from serviced_sched.placement.feasibility import why_kept
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.interface import Restriction
from serviced_sched.placement.table import HostTable, Mask
from serviced_sched.planning.standbys import can_take_over
from serviced_sched.planning.state import PlanState


class Need(NamedTuple):
    """An instance that must find another host."""

    assignment: Assignment
    asks: tuple[Service, ...]  # as it asks with its disks; then without, if they are disposable

    @property
    def service(self) -> Service:
        return self.asks[0]


class Displaced(NamedTuple):
    needs: list[Need]
    tied: dict[Assignment, str]  # why each can go nowhere else


def check_label(table: HostTable, label: str) -> None:
    if label != BY_HOST and label not in table.label_names:
        known = [BY_HOST, *sorted(table.label_names)]
        hint = did_you_mean(label, known) or f"; choose from {', '.join(known[:10])}"
        if label in table.row:
            hint = f"; to lose that one host, use `plan --without {label}`"
        raise BadInput(f"no host has a label {label!r}{hint}")


def loss_name(label: str, value: object) -> str:
    return str(value) if label == BY_HOST else f"{label} {value}"


def size_of(ledger: Ledger, assignments: Collection[Assignment]) -> int:
    """For trying first the losses that are likeliest to be stuck."""
    return sum(ledger.service(assignment.service).memory for assignment in assignments)


def is_owed(service: Service) -> bool:
    """Whether a lost instance of it is replaced. One with no record has no revision."""
    return service.state == "running" and service.instances != PER_HOST and bool(service.revision)


@contextmanager
def losing(
    state: PlanState,
    gone: Mask,
    only: Collection[Assignment] | None = None,
    *,
    takeovers: bool = True,
) -> Iterator[Displaced]:
    """The ledger as it is once the leader has given these hosts up, and standbys have taken over.

    `only` limits the copies that are reported, unless placing the others could help them.
    """
    ledger, table = state.ledger, state.ledger.table
    rows = np.flatnonzero(gone).tolist()
    hosts = {table.names[row] for row in rows}
    assignments = [
        assignment for row in rows for assignment in ledger.assignments_on(table.names[row])
    ]
    with ExitStack() as stack:
        stack.callback(setattr, table, "lost", table.lost)
        table.lost = table.lost | gone
        stack.enter_context(ledger.emptying(table.emptying | gone))
        stack.enter_context(ledger.within(~gone))
        stack.enter_context(ledger.quotas.lifted())
        paired = [c for c in assignments if takeovers and ledger.service(c.service).standby]
        saved = _take_over(ledger, _orphans(ledger, paired, hosts), stack)
        is_whole = only is None or any(
            _may_rely_on_others(ledger, assignment) for assignment in only
        )
        wanted = assignments if is_whole else only or ()
        aftermath = Displaced([], {})
        for assignment in _orphans(
            ledger, [assignment for assignment in wanted if assignment not in saved], hosts
        ):
            found = _need(state, assignment)
            if isinstance(found, str):
                aftermath.tied[assignment] = found
            else:
                aftermath.needs.append(found)
        gangs = {
            assignment.service
            for assignment in aftermath.tied
            if ledger.service(assignment.service).gang
        }
        for need in [need for need in aftermath.needs if need.assignment.service in gangs]:
            aftermath.needs.remove(need)
            aftermath.tied[need.assignment] = "another of its gang cannot move"
        yield aftermath


@contextmanager
def unrestricted(ledger: Ledger) -> Iterator[None]:
    """What limits the decision in hand will not limit a later repair."""
    rules, vacated = ledger.rules, ledger.vacated
    ledger.rules, ledger.vacated = [r for r in rules if not isinstance(r, Restriction)], None
    try:
        with ledger.quotas.lifted():
            yield
    finally:
        ledger.rules, ledger.vacated = rules, vacated


def _may_rely_on_others(ledger: Ledger, assignment: Assignment) -> bool:
    """As one does that wants a busy host, or that may burst only once the rest are full."""
    service = ledger.service(assignment.service)
    return bool(why_kept(ledger, service) or (service.burst and ledger.table.burst.any()))


def _orphans(ledger: Ledger, assignments: list[Assignment], hosts: set[str]) -> list[Assignment]:
    """One for each slot that is left empty. A slot that is moving needs only one of its hosts."""
    found: dict[tuple[str, int], Assignment] = {}
    moving: dict[str, set[int]] = {}
    for assignment in assignments:
        if (assignment.is_active or assignment.is_successor) and is_owed(
            ledger.service(assignment.service)
        ):
            if assignment.service not in moving:
                moving[assignment.service] = _kept_elsewhere(ledger, assignment.service, hosts)
            if assignment.index not in moving[assignment.service]:
                found.setdefault((assignment.service, assignment.index), assignment)
    return list(found.values())


def _kept_elsewhere(ledger: Ledger, key: str, hosts: set[str]) -> set[int]:
    table = ledger.table
    others = (
        assignment for assignment in ledger.assignments_of(key) if assignment.host not in hosts
    )
    live = (assignment for assignment in others if assignment.is_active or assignment.is_successor)
    return {assignment.index for assignment in live if not table.lost[table.row[assignment.host]]}


def _take_over(ledger: Ledger, primaries: list[Assignment], stack: ExitStack) -> set[Assignment]:
    """Returns the copies that are replaced so, until the stack is closed."""

    def turn(assignment: Assignment) -> tuple[int, int, str, int]:
        service = ledger.service(assignment.service)
        return -service.priority, service.order, assignment.service, assignment.index

    pairs = [
        (old, spare)
        for old in sorted(primaries, key=turn)
        for spare in ledger.assignments_of(old.service)
        if spare.goal == "standby" and spare.index == old.index
    ]
    saved = set()
    for old, spare in pairs:
        service = ledger.service(old.service)
        with ledger.without([old, spare]):
            if old in saved or not can_take_over(ledger, service, spare):
                continue
        stack.enter_context(ledger.without([spare]))
        place = stack.enter_context(ledger.trial())
        place(ledger.for_slot(service, old.index), spare.host, spare.claims)
        saved.add(old)
    return saved


def _need(state: PlanState, assignment: Assignment) -> Need | str:
    ledger, service = state.ledger, state.ledger.service(assignment.service)
    if service.host == assignment.host:
        return tied_by_pin(assignment.host)
    if not ledger.volumes.may_have_data(service):
        return Need(assignment, (service,))
    # By its claims as well, since the disks of a copy that is only being tried are not on record.
    disks = {
        v: DiskPlace(c.datastore, assignment.host)
        for v, c in claimed_disks(assignment.claims).items()
    }
    disks |= ledger.disks.of_slot(assignment.service, assignment.index)
    stores = state.snapshot.datastores
    used = (disks[v.source].datastore for v in service.sized_volumes if v.source in disks)
    is_local = (
        service.has_local_mount or state.last_host(service, assignment.index) == assignment.host
    )
    if is_local or any(s in stores and not stores[s].shared for s in used):
        if service.disposable_data:
            return Need(assignment, (service,))
        return tied_by_data(assignment.host)
    fresh = (service,) if disks and service.disposable_data else ()
    return Need(assignment, (replace(service, disks=disks), *fresh))
