"""What can be lost at once, and what the cluster then owes a new host."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.errors import BadInput, did_you_mean
from serviced_sched.model.service import BY_HOST, PER_HOST, Service
from serviced_sched.model.storage import DiskPlace, claimed_disks
from serviced_sched.placement.feasibility import why_unpredictable
from serviced_sched.placement.ledger import Ledger, Trial
from serviced_sched.placement.pending_reasons import describe_data_host, describe_pin
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.table import HostTable, Mask
from serviced_sched.planning.standbys import can_take_over
from serviced_sched.planning.state import PlanState


class Displaced(NamedTuple):
    """The instances that a loss leaves without a host."""

    requests: list[PlacementRequest]  # each names the assignment that it `replaces`
    tied: dict[Assignment, str]  # why each can go nowhere else


def lost_assignment(request: PlacementRequest) -> Assignment:
    assert request.replaces
    return request.replaces


def check_label(table: HostTable, label: str) -> None:
    if label != BY_HOST and label not in table.label_names:
        known = [BY_HOST, *sorted(table.label_names)]
        hint = did_you_mean(label, known) or f"; choose from {', '.join(known[:10])}"
        if label in table.row:
            hint = f"; to lose that one host, use `plan --without {label}`"
        raise BadInput(f"no host has a label {label!r}{hint}")


def loss_name(label: str, value: object) -> str:
    return str(value) if label == BY_HOST else f"{label} {value}"


def total_memory(ledger: Ledger, assignments: Collection[Assignment]) -> int:
    """For trying first the losses that are likeliest to be stuck."""
    return sum(ledger.service(assignment.service).memory for assignment in assignments)


def is_replaced_when_lost(service: Service) -> bool:
    """Whether a lost instance of it is replaced. One with no record has no revision."""
    return service.state == "running" and service.instances != PER_HOST and bool(service.revision)


@contextmanager
def simulate_loss(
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
    with ledger.trial() as trial:
        trial.lose_hosts(gone)
        paired = [c for c in assignments if takeovers and ledger.service(c.service).standby]
        saved = _take_over(ledger, _orphans(ledger, paired, hosts), trial)
        is_whole = only is None or any(
            _may_rely_on_others(ledger, assignment) for assignment in only
        )
        wanted = assignments if is_whole else only or ()
        displaced = Displaced([], {})
        for assignment in _orphans(ledger, [each for each in wanted if each not in saved], hosts):
            if request := _repair_request(state, assignment):
                displaced.requests.append(request)
            elif ledger.service(assignment.service).host == assignment.host:
                displaced.tied[assignment] = describe_pin(assignment.host)
            else:
                displaced.tied[assignment] = describe_data_host(assignment.host)
        gangs = {each.service for each in displaced.tied if ledger.service(each.service).gang}
        for request in [each for each in displaced.requests if each.service.key in gangs]:
            displaced.requests.remove(request)
            displaced.tied[lost_assignment(request)] = "another of its gang cannot move"
        yield displaced


def _may_rely_on_others(ledger: Ledger, assignment: Assignment) -> bool:
    """As one does that wants a busy host, or that may burst only once the rest are full."""
    service = ledger.service(assignment.service)
    return bool(why_unpredictable(ledger, service) or (service.burst and ledger.table.burst.any()))


def _orphans(ledger: Ledger, assignments: list[Assignment], hosts: set[str]) -> list[Assignment]:
    """One for each slot that is left empty. A slot that is moving needs only one of its hosts."""
    found: dict[tuple[str, int], Assignment] = {}
    moving: dict[str, set[int]] = {}
    for assignment in assignments:
        if (assignment.is_active or assignment.is_successor) and is_replaced_when_lost(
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


def _take_over(ledger: Ledger, primaries: list[Assignment], trial: Trial) -> set[Assignment]:
    """Returns the copies that are replaced so, until the trial ends."""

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
        with ledger.trial() as check:
            check.remove([old, spare])
            if old in saved or not can_take_over(ledger, service, spare):
                continue
        trial.remove([spare])
        trial.place(ledger.request(service, old.index), spare.host, spare.claims)
        saved.add(old)
    return saved


def _repair_request(state: PlanState, assignment: Assignment) -> PlacementRequest | None:
    """Returns None if a pin or its data ties the instance to its host."""
    ledger, service = state.ledger, state.ledger.service(assignment.service)
    if service.host == assignment.host:
        return None
    request = PlacementRequest(service, index=assignment.index, replaces=assignment)
    if not ledger.volumes.may_have_data(service):
        return request
    # By its claims as well, since the disks of a copy that is only being tried are not on record.
    disks = {
        v: DiskPlace(c.datastore, assignment.host)
        for v, c in claimed_disks(assignment.claims).items()
    }
    disks |= ledger.volumes.disks_of_slot(assignment.service, assignment.index)
    stores = state.snapshot.datastores
    used = (disks[v.source].datastore for v in service.sized_volumes if v.source in disks)
    is_local = (
        service.has_local_mount or state.last_host(service, assignment.index) == assignment.host
    )
    if is_local or any(s in stores and not stores[s].shared for s in used):
        return request if service.disposable_data else None
    return replace(request, disks=disks)
