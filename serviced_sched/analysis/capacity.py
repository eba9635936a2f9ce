"""Counts how many more instances of a service fit, for the `capacity` command.

The search adds instances where the leader would place them, until no host has room. That gives the
first count. It then takes the newest instances away again, using a binary search, until the leader
could repair the loss of any one host or label value. That gives the second count.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.analysis.pending_changes import apply_pending_changes
from serviced_sched.analysis.redundancy_check import count_unreserved
from serviced_sched.analysis.repair_blockers import Blockers
from serviced_sched.model.access import Grant
from serviced_sched.model.assignment import Assignment, primary_claim
from serviced_sched.model.control_plane import UNKNOWN_CONTROL_PLANE, ControlPlane
from serviced_sched.model.errors import BadInput, NotFound, did_you_mean
from serviced_sched.model.service import MAX_INSTANCES, PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.select import choose
from serviced_sched.placement.table import Mask
from serviced_sched.planning import standbys
from serviced_sched.planning.place import find_hosts
from serviced_sched.planning.redundancy.bounds import at_risk
from serviced_sched.planning.redundancy.losses import (
    check_label,
    loss_name,
    simulate_loss,
    total_memory,
)
from serviced_sched.planning.redundancy.solved_losses import SolvedLosses
from serviced_sched.planning.repair import bounded_search
from serviced_sched.planning.state import PlanState

# In a larger pool, it is too expensive to try the other hosts that the redundancy guard could pick.
_MAX_GUARDED_HOSTS = 64

_Loss = tuple[str, int]  # A label, and the code of one of its values.


class Capacity(NamedTuple):
    service: Service  # The service as the ledger places it.
    # How many more instances fit, and how many of them fit with the pool still redundant.
    fit: int
    redundant: int
    # Each rule, with the number of hosts on which it is the first rule to refuse.
    limits: list[tuple[str, int]]
    # The loss that could not be repaired with one instance more than `redundant`, if any.
    limiting_loss: str
    warnings: list[str]
    blocker: str  # Why the leader would not repair that loss, if the reason is not a lack of room.
    unreserved: dict[str, int]


def capacity(
    snapshot: Snapshot,
    now: float,
    service: Service,
    label: str,
    control_plane: ControlPlane = UNKNOWN_CONTROL_PLANE,
) -> Capacity:
    """Counts the instances of the service that can be added, with and without redundancy.

    One loss is all the hosts that share a value of `label`.
    """
    if service.key not in snapshot.services and snapshot.grant(service.app):
        # A request that gives only a size belongs to no app, so no grant limits it.
        snapshot, service = snapshot.fork(), replace(service, app="")
        snapshot.grants[""] = Grant("")
    state = PlanState(snapshot)
    ledger, table, pool = state.ledger, state.ledger.table, snapshot.pool(service.pool)
    check_label(table, label)
    if service.pool not in table.pools:
        hint = did_you_mean(service.pool, table.pools) or "; `hosts` lists the pools"
        raise NotFound(f"pool {service.pool} has no hosts{hint}")
    if service.instances == PER_HOST:
        raise BadInput(f"{service.key} is per-host, so it has no count to raise; give a size")
    warnings, unreserved = list(apply_pending_changes(state, now)), count_unreserved(ledger)
    state.set_service(service.key, replace(service, state="running", instances=MAX_INSTANCES))
    service = ledger.service(service.key)
    request = PlacementRequest(service, quota_slot="new")
    added = _NewInstances(ledger, request)
    added.fill(None)
    fit = len(added)
    limits = _count_limits(ledger, request) if fit < MAX_INSTANCES else []
    labels = list(dict.fromkeys(filter(None, (label, pool.redundancy))))
    redundant, loss = _count_redundant(state, added, labels)
    if redundant < fit and pool.redundancy and table.in_pool(pool.name).sum() <= _MAX_GUARDED_HOSTS:
        # The redundancy guard may choose other hosts than the strategy does, and so fit more.
        added.resize(0)
        most = len(find_hosts(state, request, fit, guarded=True).hosts)
        guarded = _NewInstances(ledger, request)
        guarded.fill(find_hosts(state, request, most, guarded=True).hosts)
        if redundant < most == len(guarded) and not _find_stuck_loss(state, service, labels):
            redundant, added = most, guarded
        else:
            guarded.resize(0)
    blocker = ""
    if blocked := _find_first_blocked(state, added, labels, control_plane):
        most, blocked_loss, reason = blocked
        if most < redundant or not most:
            redundant, loss, blocker = most, blocked_loss, reason
    limiting_loss = loss_name(loss[0], table.domains(loss[0]).values[loss[1]]) if loss else ""
    return Capacity(
        service,
        fit,
        redundant,
        limits,
        limiting_loss if redundant < fit or not fit else "",
        warnings,
        blocker,
        unreserved,
    )


class _NewInstances:
    """The new instances, in the order in which they were placed.

    `resize(n)` leaves only the first n of them in the ledger.
    """

    def __init__(self, ledger: Ledger, request: PlacementRequest) -> None:
        self._ledger, self._request, self.service = ledger, request, request.service
        self._positions: dict[int, int] = {}  # The key is an assignment's serial.
        self._instances: list[list[Assignment]] = []  # Each instance, with its standby.
        self._count_in_ledger = 0

    def __len__(self) -> int:
        return len(self._instances)

    def position(self, assignment: Assignment) -> int:
        """Returns how many new instances were placed before this one, or 0 if it is not new."""
        return self._positions.get(assignment.serial, 0)

    def fill(self, hosts: list[str] | None) -> None:
        """Adds an instance on each host given. With None, adds as many as the strategy places."""
        ledger, request = self._ledger, self._request
        if hosts is None and self.service.standby:
            while len(self) < MAX_INSTANCES and (chosen := choose(ledger, request, 1).hosts):
                if not self._add(chosen[0]):
                    return
            return
        for host in choose(ledger, request, MAX_INSTANCES).hosts if hosts is None else hosts:
            self._add(host)

    def resize(self, count: int) -> None:
        for assignments in self._instances[self._count_in_ledger : count]:
            for assignment in assignments:
                self._ledger.add(assignment)
        for assignments in self._instances[count : self._count_in_ledger]:
            for assignment in assignments:
                self._ledger.remove(assignment)
        self._count_in_ledger = count

    def _add(self, host: str) -> bool:
        """Adds one instance on the host. Returns False if its standby fits nowhere."""
        ledger, request, service = self._ledger, self._request, self.service
        serial = ledger.temporary_serial()
        self._positions[serial] = len(self)
        new = Assignment(service.key, serial, host, serial, service.revision)
        assignments = [replace(new, claims=ledger.claims(request, host))]
        if service.standby:
            if not (standby_hosts := standbys.find_standby_host(ledger, request, host).hosts):
                return False
            claims = (*ledger.claims(request, standby_hosts[0]), primary_claim(host))
            assignments.append(replace(new, host=standby_hosts[0], goal="standby", claims=claims))
        self._instances.append(assignments)
        self.resize(len(self))
        return True


def _count_limits(ledger: Ledger, request: PlacementRequest) -> list[tuple[str, int]]:
    """Counts the hosts of the pool by the first rule that refuses one more instance there."""
    left = ledger.table.in_pool(request.service.pool)
    counts: Counter[str] = Counter()
    for rule in ledger.rules:
        if (room := rule.room(request)) is not None:
            counts[rule.name] += int((left & (room == 0)).sum())
            left &= room > 0
    counts["standby" if request.service.standby else "strategy"] = int(left.sum())
    return (+counts).most_common()


def _count_redundant(
    state: PlanState, added: _NewInstances, labels: list[str]
) -> tuple[int, _Loss | None]:
    """Returns how many new instances keep the pool redundant, and the loss that limits them.

    Trying every loss is the expensive part. So this finds one loss that fails, and runs a binary
    search on that loss alone before it tries all the losses again.
    """
    count, loss, service = len(added), None, added.service

    def fails(loss: _Loss) -> Callable[[int], bool]:
        def fails_with(count: int) -> bool:
            added.resize(count)
            gone = state.ledger.table.domains(loss[0]).codes == loss[1]
            assignments = at_risk(state, gone.astype(np.int64), service.pool).get(1, [])
            return _is_stuck(state, gone, assignments, SolvedLosses(state))

        return fails_with

    while found := _find_stuck_loss(state, service, labels):
        loss = found
        if not count:
            break
        count = max(bisect_left(range(count), True, key=fails(loss)) - 1, 0)
        added.resize(count)
    return count, loss


def _find_first_blocked(
    state: PlanState, added: _NewInstances, labels: list[str], control_plane: ControlPlane
) -> tuple[int, _Loss, str] | None:
    """Finds the first instance whose repair would wait for an operator, if there is one.

    Returns the number of new instances placed before it, the loss, and the reason.
    """
    added.resize(len(added))
    ledger, blockers, found = state.ledger, Blockers(state, control_plane), []
    for label in labels:
        codes = ledger.table.domains(label).codes
        in_pool = ledger.table.in_pool(added.service.pool)
        for code in set(codes[in_pool].tolist()) - {0}:
            for assignment, blocker in blockers.find_for_loss(codes == code).items():
                if in_pool[ledger.table.row[assignment.host]]:
                    found.append((added.position(assignment), (label, code), blocker.reason))
    return min(found, default=None)


def _find_stuck_loss(state: PlanState, service: Service, labels: list[str]) -> _Loss | None:
    """Returns a loss whose instances would not all fit elsewhere, trying the largest first."""
    for label in labels:
        codes = state.ledger.table.domains(label).codes
        at_risk_by_loss, solved_losses = at_risk(state, codes, service.pool), SolvedLosses(state)
        for code in sorted(
            at_risk_by_loss, key=lambda code: -total_memory(state.ledger, at_risk_by_loss[code])
        ):
            if _is_stuck(state, codes == code, at_risk_by_loss[code], solved_losses):
                return label, code
    return None


def _is_stuck(
    state: PlanState, gone: Mask, assignments: list[Assignment], solved_losses: SolvedLosses
) -> bool:
    if solved_losses.covers(gone, assignments):
        return False
    with simulate_loss(state, gone, assignments) as (requests, tied):
        if tied:
            return True
        solved_losses.add(found := bounded_search(state.ledger, requests))
    return bool(found.unplaced)
