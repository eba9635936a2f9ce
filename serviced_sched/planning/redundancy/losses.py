"""Simulates the loss of some hosts, and lists the instances that then need a new host."""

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

    requests: list[PlacementRequest]  # Each names the assignment that it `replaces`.
    tied: dict[Assignment, str]  # These cannot move to another host. The value says why.


def lost_assignment(request: PlacementRequest) -> Assignment:
    assert request.replaces
    return request.replaces


def check_label(table: HostTable, label: str) -> None:
    """Raises `BadInput` unless the hosts can be grouped into losses by this label."""
    if label != BY_HOST and label not in table.label_names:
        known = [BY_HOST, *sorted(table.label_names)]
        hint = did_you_mean(label, known) or f"; choose from {', '.join(known[:10])}"
        if label in table.row:
            hint = f"; to lose that one host, use `plan --without {label}`"
        raise BadInput(f"no host has a label {label!r}{hint}")


def loss_name(label: str, value: object) -> str:
    return str(value) if label == BY_HOST else f"{label} {value}"


def total_memory(ledger: Ledger, assignments: Collection[Assignment]) -> int:
    """Returns the memory of some assignments. The largest losses are the likeliest to fail."""
    return sum(ledger.service(assignment.service).memory for assignment in assignments)


def is_replaced_when_lost(service: Service) -> bool:
    """Returns whether the planner replaces a lost instance of a service.

    A service whose record is missing has no revision, and is not replaced. Nor is a run's
    task: it is retried like a new one, and may wait for room.
    """
    is_counted = service.instances != PER_HOST and not service.run
    return service.state == "running" and is_counted and bool(service.revision)


@contextmanager
def simulate_loss(
    state: PlanState,
    gone: Mask,
    only: Collection[Assignment] | None = None,
    *,
    takeovers: bool = True,
) -> Iterator[Displaced]:
    """Shows the ledger as it is once these hosts are lost and standbys have taken over.

    `only` limits which assignments are reported, unless placing the others could help them.
    """
    ledger, table = state.ledger, state.ledger.table
    rows = np.flatnonzero(gone).tolist()
    hosts = {table.names[row] for row in rows}
    assignments = [
        assignment for row in rows for assignment in ledger.assignments_on(table.names[row])
    ]
    with ledger.trial() as trial:
        trial.lose_hosts(gone)
        paired = [
            each for each in assignments if takeovers and ledger.service(each.service).standby
        ]
        taken_over = _take_over(ledger, _emptied_slots(ledger, paired, hosts), trial)
        is_whole = only is None or any(
            _may_rely_on_others(ledger, assignment) for assignment in only
        )
        wanted = assignments if is_whole else only or ()
        displaced = Displaced([], {})
        for assignment in _emptied_slots(
            ledger, [each for each in wanted if each not in taken_over], hosts
        ):
            if request := _repair_request(state, assignment):
                displaced.requests.append(request)
            elif ledger.service(assignment.service).host == assignment.host:
                displaced.tied[assignment] = describe_pin(assignment.host)
            else:
                displaced.tied[assignment] = describe_data_host(assignment.host)
        gangs = {each.service for each in displaced.tied if ledger.service(each.service).gang}
        for request in [each for each in displaced.requests if each.service.key in gangs]:
            displaced.requests.remove(request)
            displaced.tied[lost_assignment(request)] = "another member of its gang cannot move"
        yield displaced


def _may_rely_on_others(ledger: Ledger, assignment: Assignment) -> bool:
    """Returns whether placing other instances could open a host for this one.

    For example, it may want a busy host, or may use a burst host only once the others are full.
    """
    service = ledger.service(assignment.service)
    return bool(why_unpredictable(ledger, service) or (service.burst and ledger.table.burst.any()))


def _emptied_slots(
    ledger: Ledger, assignments: list[Assignment], hosts: set[str]
) -> list[Assignment]:
    """Returns one assignment for each slot that the loss leaves empty.

    A slot that is moving stays filled if one of its two hosts survives.
    """
    found: dict[tuple[str, int], Assignment] = {}
    moving: dict[str, set[int]] = {}
    for assignment in assignments:
        if (assignment.is_active or assignment.is_successor) and is_replaced_when_lost(
            ledger.service(assignment.service)
        ):
            if assignment.service not in moving:
                moving[assignment.service] = _surviving_indexes(ledger, assignment.service, hosts)
            if assignment.index not in moving[assignment.service]:
                found.setdefault((assignment.service, assignment.index), assignment)
    return list(found.values())


def _surviving_indexes(ledger: Ledger, key: str, hosts: set[str]) -> set[int]:
    """Returns the indexes of a service that have an assignment on a surviving host."""
    table = ledger.table
    others = (
        assignment for assignment in ledger.assignments_of(key) if assignment.host not in hosts
    )
    live = (assignment for assignment in others if assignment.is_active or assignment.is_successor)
    return {assignment.index for assignment in live if not table.lost[table.row[assignment.host]]}


def _take_over(ledger: Ledger, primaries: list[Assignment], trial: Trial) -> set[Assignment]:
    """Lets standbys take over until the trial ends, and returns the replaced assignments."""

    def sort_key(assignment: Assignment) -> tuple[int, int, str, int]:
        service = ledger.service(assignment.service)
        return -service.priority, service.order, assignment.service, assignment.index

    pairs = [
        (old, standby_assignment)
        for old in sorted(primaries, key=sort_key)
        for standby_assignment in ledger.assignments_of(old.service)
        if standby_assignment.goal == "standby" and standby_assignment.index == old.index
    ]
    taken_over = set()
    for old, standby_assignment in pairs:
        service = ledger.service(old.service)
        with ledger.trial() as check:
            check.remove([old, standby_assignment])
            if old in taken_over or not can_take_over(ledger, service, standby_assignment):
                continue
        trial.remove([standby_assignment])
        trial.place(
            ledger.request(service, old.index), standby_assignment.host, standby_assignment.claims
        )
        taken_over.add(old)
    return taken_over


def _repair_request(state: PlanState, assignment: Assignment) -> PlacementRequest | None:
    """Returns None if a pin or its data ties the instance to its host."""
    ledger, service = state.ledger, state.ledger.service(assignment.service)
    if service.host == assignment.host:
        return None
    request = PlacementRequest(service, index=assignment.index, replaces=assignment)
    if not ledger.volumes.may_have_data(service):
        return request
    # Read the claims too, because the disks of a trial assignment are not recorded.
    disks = {
        volume: DiskPlace(claim.datastore, assignment.host)
        for volume, claim in claimed_disks(assignment.claims).items()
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
