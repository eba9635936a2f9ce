"""How many more instances fit, placed as the leader would place them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.analysis.redundancy_check import settle, unreserved
from serviced_sched.analysis.repair_blockers import Blockers
from serviced_sched.model.access import Grant
from serviced_sched.model.assignment import Assignment, primary_claim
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

_MAX_GUARDED_HOSTS = 64  # in a larger pool, the guard's other choices are too dear to follow

Loss = tuple[str, int]  # a label, and the code of its value


class Capacity(NamedTuple):
    service: Service  # as it is placed
    fit: int
    redundant: int
    limits: list[tuple[str, int]]  # each rule, and on how many hosts it is the one that refuses
    stuck: str  # the loss that one more than `redundant` would not survive, if there is one
    warnings: list[str]
    blocker: str  # why the leader would not repair that loss, if it is not for lack of room
    unreserved: dict[str, int]


def capacity(
    snapshot: Snapshot, now: float, service: Service, label: str, schedulers: Collection[str] = ()
) -> Capacity:
    if service.key not in snapshot.services and snapshot.grant(service.app):
        # A bare size belongs to no app, so no grant limits it.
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
    warnings, unsized = list(settle(state, now)), unreserved(ledger)
    state.set_service(service.key, replace(service, state="running", instances=MAX_INSTANCES))
    service = ledger.service(service.key)
    request = PlacementRequest(service, quota_slot="new")
    growth = _Growth(ledger, request)
    growth.fill(None)
    fit, limits = len(growth), _limits(ledger, request) if len(growth) < MAX_INSTANCES else []
    labels = list(dict.fromkeys(filter(None, (label, pool.redundancy))))
    redundant, loss = _longest_redundant(state, growth, labels)
    if redundant < fit and pool.redundancy and table.in_pool(pool.name).sum() <= _MAX_GUARDED_HOSTS:
        growth.resize(0)
        most = len(find_hosts(state, request, fit, guarded=True).hosts)
        guarded = _Growth(ledger, request)
        guarded.fill(find_hosts(state, request, most, guarded=True).hosts)
        if redundant < most == len(guarded) and not _first_stuck(state, service, labels):
            redundant, growth = most, guarded
        else:
            guarded.resize(0)
    blocker = ""
    if blocked := _first_blocked(state, growth, labels, schedulers):
        most, blocked_loss, reason = blocked
        if most < redundant or not most:
            redundant, loss, blocker = most, blocked_loss, reason
    stuck = loss_name(loss[0], table.domains(loss[0]).values[loss[1]]) if loss else ""
    return Capacity(
        service,
        fit,
        redundant,
        limits,
        stuck if redundant < fit or not fit else "",
        warnings,
        blocker,
        unsized,
    )


class _Growth:
    """New instances in the order of their placing, of which the ledger holds the first so many."""

    def __init__(self, ledger: Ledger, request: PlacementRequest) -> None:
        self._ledger, self._request, self.service = ledger, request, request.service
        self._positions: dict[int, int] = {}  # by serial
        self._instances: list[list[Assignment]] = []  # each with its standby
        self._entered = 0

    def __len__(self) -> int:
        return len(self._instances)

    def position(self, assignment: Assignment) -> int:
        """How many new instances are placed before this one; 0 for one that is not new."""
        return self._positions.get(assignment.serial, 0)

    def fill(self, hosts: list[str] | None) -> None:
        """On these hosts, or else on all that its strategy chooses."""
        ledger, request = self._ledger, self._request
        if hosts is None and self.service.standby:
            while len(self) < MAX_INSTANCES and (one := choose(ledger, request, 1).hosts):
                if not self._add(one[0]):
                    return
            return
        for host in choose(ledger, request, MAX_INSTANCES).hosts if hosts is None else hosts:
            self._add(host)

    def resize(self, count: int) -> None:
        for assignments in self._instances[self._entered : count]:
            for assignment in assignments:
                self._ledger.add(assignment)
        for assignments in self._instances[count : self._entered]:
            for assignment in assignments:
                self._ledger.remove(assignment)
        self._entered = count

    def _add(self, host: str) -> bool:
        ledger, request, service = self._ledger, self._request, self.service
        number = ledger.temporary_serial()
        self._positions[number] = len(self)
        new = Assignment(service.key, number, host, number, service.revision)
        assignments = [replace(new, claims=ledger.claims(request, host))]
        if service.standby:
            if not (others := standbys.find_standby_host(ledger, request, host).hosts):
                return False
            claims = (*ledger.claims(request, others[0]), primary_claim(host))
            assignments.append(replace(new, host=others[0], goal="standby", claims=claims))
        self._instances.append(assignments)
        self.resize(len(self))
        return True


def _limits(ledger: Ledger, request: PlacementRequest) -> list[tuple[str, int]]:
    """Each host of the pool counts once, under the first rule that refuses it."""
    left = ledger.table.in_pool(request.service.pool)
    counts: Counter[str] = Counter()
    for rule in ledger.rules:
        if (room := rule.room(request)) is not None:
            counts[rule.name] += int((left & (room == 0)).sum())
            left &= room > 0
    counts["standby" if request.service.standby else "strategy"] = int(left.sum())
    return (+counts).most_common()


def _longest_redundant(
    state: PlanState, growth: _Growth, labels: list[str]
) -> tuple[int, Loss | None]:
    """It bisects on one loss that is known to fail, as trying them all is the dear part."""
    count, loss, service = len(growth), None, growth.service

    def fails(loss: Loss) -> Callable[[int], bool]:
        def after(count: int) -> bool:
            growth.resize(count)
            gone = state.ledger.table.domains(loss[0]).codes == loss[1]
            assignments = at_risk(state, gone.astype(np.int64), service.pool).get(1, [])
            return _is_stuck(state, gone, assignments, SolvedLosses(state))

        return after

    while found := _first_stuck(state, service, labels):
        loss = found
        if not count:
            break
        count = max(bisect_left(range(count), True, key=fails(loss)) - 1, 0)
        growth.resize(count)
    return count, loss


def _first_blocked(
    state: PlanState, growth: _Growth, labels: list[str], schedulers: Collection[str]
) -> tuple[int, Loss, str] | None:
    """How many new instances come before the first whose repair is blocked, its loss, and why."""
    growth.resize(len(growth))
    ledger, blockers, found = state.ledger, Blockers(state, schedulers), []
    for label in labels:
        codes = ledger.table.domains(label).codes
        in_pool = ledger.table.in_pool(growth.service.pool)
        for code in set(codes[in_pool].tolist()) - {0}:
            for assignment, blocker in blockers.of_loss(codes == code).items():
                if in_pool[ledger.table.row[assignment.host]]:
                    found.append((growth.position(assignment), (label, code), blocker.reason))
    return min(found, default=None)


def _first_stuck(state: PlanState, service: Service, labels: list[str]) -> Loss | None:
    for label in labels:
        codes = state.ledger.table.domains(label).codes
        unsure, precedents = at_risk(state, codes, service.pool), SolvedLosses(state)
        for code in sorted(unsure, key=lambda code: -total_memory(state.ledger, unsure[code])):
            if _is_stuck(state, codes == code, unsure[code], precedents):
                return label, code
    return None


def _is_stuck(
    state: PlanState, gone: Mask, assignments: list[Assignment], precedents: SolvedLosses
) -> bool:
    if precedents.covers(gone, assignments):
        return False
    with simulate_loss(state, gone, assignments) as (requests, tied):
        if tied:
            return True
        precedents.add(found := bounded_search(state.ledger, requests))
    return bool(found.unplaced)
