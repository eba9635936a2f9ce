"""Where a copy's successor goes, and whether it starts before the old one stops."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, Goal
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.diagnostics import tied_by_data, tied_by_pin
from serviced_sched.placement.feasibility import most_room, strategy_of
from serviced_sched.placement.rules.capacity import CpuRule
from serviced_sched.placement.rules.eligibility import CordonRule
from serviced_sched.placement.rules.spread import SpreadRule
from serviced_sched.placement.select import Choice
from serviced_sched.placement.table import Mask
from serviced_sched.planning.place import find_hosts, leaves_data, why_no_host
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.replace.budget import (
    Budget,
    policy_of,
    serves_nobody,
    stops_first_for_data,
)
from serviced_sched.planning.start_version import version_to_start
from serviced_sched.planning.state import PlanState


class Successor(NamedTuple):
    assignment: Assignment  # not assigned yet
    warning: str = ""
    waivers: tuple[str, ...] = ()


def may_overlap(state: PlanState, service: Service) -> bool:
    order = policy_of(state, service).order
    if service.is_exclusive or service.task.one_shot or stops_first_for_data(state, service):
        return False
    return order != "stop-first"


def for_update(
    state: PlanState, service: Service, old: Assignment, budget: Budget
) -> Successor | Reason:
    """On the same host if that still suits. Returns why not, if no host does."""
    may_stop = budget.may_stop(old)
    needless = serves_nobody(state, old) or (policy_of(state, service).order == "auto" and may_stop)
    if needless or not may_overlap(state, service):
        return stopping_first(state, service, old) if may_stop else _short(service, budget)
    first = _nearby(state, service, old, overlap=True, keep_spread=True)
    if isinstance(first, Successor):
        return first
    if may_stop and isinstance(found := stopping_first(state, service, old), Successor):
        return _warning(found, f"stops first, as no host can start it first: {first}")
    found = _nearby(state, service, old, overlap=True)
    if isinstance(found, Reason) and not may_stop:
        return found.with_prefix(f"{_short(service, budget)}, and no host can start it first: ")
    return found


def stopping_first(state: PlanState, service: Service, old: Assignment) -> Successor | Reason:
    return _nearby(state, service, old, overlap=False)


def why_tied(state: PlanState, old: Assignment, asking: Service | None = None) -> Reason | None:
    """Why it cannot leave its host, whatever room there is elsewhere."""
    service = asking or state.snapshot.services.get(old.service)
    if not service:
        return Reason("tied", "its service's record cannot be read")
    if service.held and service.state == "running":
        return Reason("tied", f"its service is held (`release {service.key}` would let it move)")
    if service.instances == PER_HOST:
        return Reason("tied", "its service is per-host")
    if service.host == old.host:
        return Reason("tied", tied_by_pin(old.host))
    if state.home(service, old.index) == old.host:
        return Reason("tied", tied_by_data(old.host))
    if service.state != "running":
        return Reason("tied", f"its service is {service.state}")
    return why_unreachable(state, old)


def why_unreachable(state: PlanState, assignment: Assignment) -> Reason | None:
    if state.in_contact(assignment):
        return None
    return Reason("unreachable", f"{assignment.host} does not answer")


def for_move(
    state: PlanState,
    service: Service,
    old: Assignment,
    budget: Budget,
    target: str = "",
    *,
    ignore_soft: bool = False,
) -> Successor | Reason:
    """On `target`, or on any other host. Returns why not, if there is none."""
    if old.revision != service.revision:
        service = version_to_start(state, service)
    if why := why_tied(state, old, service):
        return why
    table = state.ledger.table
    if target and target not in table.row:
        return Reason("no_room", f"{target} is not in the cluster")
    allowed = ~table.only(old.host) & (table.only(target) if target else True)
    ways = [True] * (may_overlap(state, service) and not serves_nobody(state, old))
    ways += [False] * budget.may_stop(old)
    waivable = product((False, True), repeat=2) if ignore_soft else [(False, False)]
    why = _short(service, budget)
    for (unguarded, any_cpu), overlap in product(waivable, ways):
        found = _elsewhere(state, service, old, allowed, overlap, not unguarded, any_cpu)
        if isinstance(found, Reason):
            why = found
        elif overlap or serves_nobody(state, old) or budget.ready > 1:
            return found
        else:
            return _warning(found, "stops first, so none is available while it moves")
    return why


def _warning(found: Successor, text: str) -> Successor:
    return found._replace(warning="; ".join(filter(None, (found.warning, text))))


def _short(service: Service, budget: Budget) -> Reason:
    text = f"{service.name} must keep {budget.minimum} available and has {budget.ready} ready"
    return Reason("min_available", text)


def _nearby(
    state: PlanState, service: Service, old: Assignment, *, overlap: bool, keep_spread: bool = False
) -> Successor | Reason:
    ledger = state.ledger
    only = old.host if service.instances == PER_HOST else state.home(service, old.index)
    asking = ledger.for_slot(service, old.index)
    with _succeeding(state, service, old, overlap), ExitStack() as limits:
        if keep_spread:
            no_worse = _no_worse(state, service, old)
            limits.enter_context(ledger.within(no_worse, "would make its spread worse"))

        def ask(host: str | None) -> Choice:
            return find_hosts(state, asking, 1, host, guarded=host != old.host, leaving=old)

        choice = ask(only or old.host)
        if not choice.hosts and not only:
            choice = ask(None)
        if not choice.hosts and only in (None, old.host):
            with ledger.staying_on(old.host):
                choice = stay if (stay := ask(old.host)).hosts else choice
        if not choice.hosts and not only and asking.disks and service.disposable_data:
            asking = service  # only now is its data given up
            choice = ask(None)
        if not choice.hosts:
            return why_no_host(state, asking, choice, only)
    left = leaves_data(state, service, old.index, choice.hosts[0])
    return Successor(_copy(state, asking, old, choice, overlap), left)


def _elsewhere(
    state: PlanState,
    service: Service,
    old: Assignment,
    allowed: Mask,
    overlap: bool,
    guarded: bool,
    any_cpu: bool,
) -> Successor | Reason:
    ledger = state.ledger
    with_data = ledger.for_slot(service, old.index)
    for asking in [with_data, *[service] * bool(with_data.disks and service.disposable_data)]:
        lenient = replace(asking, cpu=0) if any_cpu else asking
        with ledger.within(allowed), _succeeding(state, replace(lenient, disks={}), old, overlap):
            choice = find_hosts(state, lenient, 1, None, guarded=guarded, leaving=old)
            if not choice.hosts:
                why = why_no_host(state, lenient, choice, None)
                continue
            waivers = _waivers(state, asking, old, choice.hosts[0], guarded)
        left = leaves_data(state, service, old.index, choice.hosts[0])
        return Successor(_copy(state, asking, old, choice, overlap), left, waivers)
    return why


def _waivers(
    state: PlanState, service: Service, old: Assignment, host: str, guarded: bool
) -> tuple[str, ...]:
    cpu, row = state.ledger.rule(CpuRule), state.ledger.table.row[host]
    room = cpu.room(service)
    broken = [
        cpu.refusal(service, row) if room is not None and not room[row] else "",
        "" if guarded else guard.objection_to(state, [guard.Arrival(service, host)], old),
    ]
    return tuple(filter(None, broken))


@contextmanager
def _succeeding(
    state: PlanState, service: Service, old: Assignment, overlap: bool
) -> Iterator[None]:
    """The rules judge the outcome. One that overlaps must also fit while the old one is there."""
    ledger = state.ledger
    with ExitStack() as stack:
        stack.enter_context(ledger.without(ledger.standbys_of(service, old.index)))
        if overlap:
            asking = ledger.for_slot(service, old.index)
            beside = most_room(ledger, asking, ignoring=(CordonRule,)) > 0
        stack.enter_context(ledger.without([old]))
        if overlap:  # hosts that would refuse it anyway are left to the rules to explain
            beside |= most_room(ledger, asking, ignoring=(CordonRule,)) == 0
            stack.enter_context(ledger.within(beside, "cannot take it while the old one runs"))
        yield


def _no_worse(state: PlanState, service: Service, old: Assignment) -> Mask:
    ledger = state.ledger
    costs = [cost for _, cost in ledger.rule(SpreadRule).preferences(service)]
    if strategy_of(ledger, service) == "prefer-separate":
        costs.append(ledger.siblings(service))
    row, mask = ledger.table.row[old.host], np.ones(len(ledger.table), bool)
    for cost in costs:
        mask &= cost <= cost[row]
    return mask


def _copy(
    state: PlanState, asking: Service, old: Assignment, choice: Choice, overlap: bool
) -> Assignment:
    host = choice.hosts[0]
    goal: Goal = "overlap" if overlap else "follow" if host == old.host else "hold"
    why = old.why if host == old.host else choice.reasons[0]
    with state.ledger.without(
        [*state.ledger.standbys_of(asking, old.index), *[old] * (not overlap)]
    ):
        return state.new_assignment(asking, old.index, host, goal, why)
