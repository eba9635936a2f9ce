"""Chooses a host for a successor, and whether it starts before the old instance stops.

A successor is the assignment that replaces another one in the same slot, in an update or a move.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import NO_REVISIONS, Assignment, Goal
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.feasibility import room_under
from serviced_sched.placement.ledger import Trial
from serviced_sched.placement.pending_reasons import describe_data_host, describe_pin
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.placement.rules.interface import LoadRule, Rule
from serviced_sched.placement.select import Choice
from serviced_sched.placement.table import Mask
from serviced_sched.planning.fallback_version import version_to_start
from serviced_sched.planning.place import find_hosts, left_data_warning, why_no_host
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.replace.budget import (
    Budget,
    is_out_of_service,
    policy_of,
    stops_first_for_data,
)
from serviced_sched.planning.runs.order import why_storage_is_in_use
from serviced_sched.planning.state import PlanState


class Successor(NamedTuple):
    assignment: Assignment  # It is not in the ledger yet.
    warning: str = ""
    waivers: tuple[str, ...] = ()


def may_overlap(state: PlanState, service: Service) -> bool:
    """Returns whether a successor may run while the instance that it replaces still runs."""
    order = policy_of(state, service).order
    if service.is_exclusive or service.task.one_shot or stops_first_for_data(state, service):
        return False
    return order != "stop-first"


def successor_for_update(
    state: PlanState, service: Service, old: Assignment, budget: Budget
) -> Successor | Reason:
    """Returns a successor, on the same host if possible, or the reason why no host fits."""
    if why := why_data_is_in_doubt(state, old):
        return why
    may_stop = budget.may_stop(old)
    skips_overlap = is_out_of_service(state, old) or (
        policy_of(state, service).order == "auto" and may_stop
    )
    if skips_overlap or not may_overlap(state, service):
        if not may_stop:
            return _too_few_ready(service, budget)
        return stop_first_successor(state, service, old)
    first = _prefer_same_host(state, service, old, overlap=True, keep_spread=True)
    if isinstance(first, Successor):
        return first
    if may_stop and isinstance(found := stop_first_successor(state, service, old), Successor):
        return _with_warning(found, f"stops first, as no host can start it first: {first}")
    found = _prefer_same_host(state, service, old, overlap=True)
    if isinstance(found, Reason) and not may_stop:
        return found.with_prefix(
            f"{_too_few_ready(service, budget)}, and no host can start it first: "
        )
    return found


def why_data_is_in_doubt(state: PlanState, found: Assignment) -> Reason | None:
    """Returns a reason if a restore has found this container away from its recorded data.

    The data has most likely moved since the backup, so a successor would get an old copy.
    """
    if found.revision not in NO_REVISIONS or not found.is_active:
        return None
    service = state.ledger.service(found.service)
    left = state.ledger.volumes.left_behind(service, found.index, found.host)
    if service.disposable_data or not left or is_out_of_service(state, found):
        return None
    host, volume = left[0].host, left[0].record.id
    index = f" --index {volume.slot}" if volume.per_instance else ""
    return Reason(
        "tied",
        f"it runs on {found.host}, but the restored store has {volume} on {host}; if that has "
        f"moved since, run `volume adopt {volume.name}{index} --host {found.host}`",
    )


def stop_first_successor(state: PlanState, service: Service, old: Assignment) -> Successor | Reason:
    """Returns a successor that starts after `old` stops, on the same host if possible."""
    return _prefer_same_host(state, service, old, overlap=False)


def why_tied(
    state: PlanState, old: Assignment, version: Service | None = None, *, with_data: bool = False
) -> Reason | None:
    """Returns why an instance cannot leave its host, even if other hosts have room.

    `with_data` says that its data would go with it.
    """
    service = version or state.snapshot.services.get(old.service)
    if not service:
        return Reason("tied", "its service's record cannot be read")
    if service.run:
        return why_unreachable(state, old) or Reason(
            "tied", "it is a task, which a move would repeat"
        )
    if service.held and service.state == "running":
        return Reason("tied", f"its service is held (`release {service.key}` would let it move)")
    if service.instances == PER_HOST:
        return Reason("tied", "its service is per-host")
    if service.host == old.host:
        return Reason("tied", describe_pin(old.host))
    if not with_data and state.tied_host(service, old.index) == old.host:
        return Reason("tied", describe_data_host(old.host))
    if service.state != "running":
        return Reason("tied", f"its service is {service.state}")
    return why_unreachable(state, old) or why_storage_is_in_use(state, service)


def why_unreachable(state: PlanState, assignment: Assignment) -> Reason | None:
    if state.in_contact(assignment):
        return None
    return Reason("unreachable", f"{assignment.host} does not answer")


def successor_for_move(
    state: PlanState,
    service: Service,
    old: Assignment,
    budget: Budget,
    target: str = "",
    *,
    ignore_soft: bool = False,
) -> Successor | Reason:
    """Returns a successor on `target` or on any other host, or the reason why there is none."""
    if old.revision != service.revision:
        service = version_to_start(state, service)
    if why := why_tied(state, old, service):
        return why
    table = state.ledger.table
    if target and target not in table.row:
        return Reason("no_room", f"{target} is not in the cluster")
    allowed = ~table.only(old.host) & (table.only(target) if target else True)
    overlaps = [True] if may_overlap(state, service) and not is_out_of_service(state, old) else []
    if budget.may_stop(old):
        overlaps.append(False)
    waivable = product((False, True), repeat=2) if ignore_soft else [(False, False)]
    why = _too_few_ready(service, budget)
    for (unguarded, any_cpu), overlap in product(waivable, overlaps):
        found = _on_other_host(state, service, old, allowed, overlap, not unguarded, any_cpu)
        if isinstance(found, Reason):
            why = found
        elif overlap or is_out_of_service(state, old) or budget.ready > 1:
            return found
        else:
            return _with_warning(found, "stops first, so none is available while it moves")
    return why


def _with_warning(found: Successor, text: str) -> Successor:
    return found._replace(warning="; ".join(filter(None, (found.warning, text))))


def _too_few_ready(service: Service, budget: Budget) -> Reason:
    text = f"{service.name} must keep {budget.minimum} available and has {budget.ready} ready"
    return Reason("min_available", text)


def _prefer_same_host(
    state: PlanState, service: Service, old: Assignment, *, overlap: bool, keep_spread: bool = False
) -> Successor | Reason:
    """Returns a successor on the old host if that fits, and otherwise on another host."""
    ledger = state.ledger
    only = old.host if service.instances == PER_HOST else state.tied_host(service, old.index)
    request = ledger.request(service, old.index)
    with ledger.trial() as trial:
        _remove_old(state, trial, service, old, overlap)
        if keep_spread:
            trial.restrict(
                _hosts_keeping_spread(state, service, old), "would make its spread worse"
            )

        def ask(host: str | None) -> Choice:
            return find_hosts(
                state, request.on_host(host), 1, guarded=host != old.host, leaving=old
            )

        choice = ask(only or old.host)
        if not choice.hosts and not only:
            choice = ask(None)
        if not choice.hosts and only in (None, old.host):
            with ledger.trial() as staying:
                staying.stay_on(old.host)
                choice = stay if (stay := ask(old.host)).hosts else choice
        if not choice.hosts and not only and request.disks and service.disposable_data:
            # Leaving the data behind is the last resort.
            request = PlacementRequest(service, index=old.index)
            choice = ask(None)
        if not choice.hosts:
            return why_no_host(state, request.on_host(only), choice)
    warning = left_data_warning(state, service, old.index, choice.hosts[0])
    return Successor(_new_assignment(state, request, old, choice, overlap), warning)


def _on_other_host(
    state: PlanState,
    service: Service,
    old: Assignment,
    allowed: Mask,
    overlap: bool,
    guarded: bool,
    any_cpu: bool,
) -> Successor | Reason:
    """Returns a successor on one of the `allowed` hosts. With `any_cpu`, CPU is ignored."""
    ledger = state.ledger
    requests = [ledger.request(service, old.index)]
    if requests[0].disks and service.disposable_data:
        requests.append(PlacementRequest(service, index=old.index))
    for request in requests:
        lenient = replace(request, service=replace(service, cpu=0)) if any_cpu else request
        with ledger.trial() as trial:
            trial.restrict(allowed)
            _remove_old(state, trial, lenient.service, old, overlap)
            choice = find_hosts(state, lenient, 1, guarded=guarded, leaving=old)
            if not choice.hosts:
                why = why_no_host(state, lenient, choice)
                continue
            waivers = find_waivers(state, request, old, choice.hosts[0], guarded)
        warning = left_data_warning(state, service, old.index, choice.hosts[0])
        return Successor(_new_assignment(state, request, old, choice, overlap), warning, waivers)
    return why


def find_waivers(
    state: PlanState, request: PlacementRequest, old: Assignment, host: str, guarded: bool
) -> tuple[str, ...]:
    """Returns the soft limits that a move breaks. CPU is the only load that it may ignore."""
    row = state.ledger.table.row[host]
    broken = [
        rule.refusal(request, row)
        for rule in state.ledger.rules
        if isinstance(rule, LoadRule) and (room := rule.room(request)) is not None and not room[row]
    ]
    if not guarded and (why := guard.objection_to(state, [Placement(request, host)], old)):
        broken.append(why.text)
    return tuple(broken)


def _remove_old(
    state: PlanState, trial: Trial, service: Service, old: Assignment, overlap: bool
) -> None:
    """Removes the old assignment in a trial, since the rules check the final state.

    A successor that overlaps with the old instance must also fit while that still runs.
    """
    ledger = state.ledger
    trial.remove(ledger.standbys_of(service, old.index))
    if not overlap:
        trial.remove([old])
        return
    request = ledger.request(service, old.index)
    rules = [r for r in ledger.rules if r.applies_to_running and r.applies_during_overlap]
    fits_beside_old = room_under(ledger, request, rules) > 0
    trial.remove([old])
    # Do not restrict hosts that refuse it anyway, so that the rules give their own reasons.
    fits_beside_old |= room_under(ledger, request, rules) == 0
    trial.restrict(fits_beside_old, "cannot take it while the old one runs")


def _hosts_keeping_spread(state: PlanState, service: Service, old: Assignment) -> Mask:
    """Returns the hosts where the service's spread would be no worse than on the old host."""
    ledger = state.ledger
    rules = ledger.rules_with(Rule.spread_costs)
    costs = [cost for rule in rules for cost in rule.spread_costs(service)]
    if ledger.traits(service).separation == "prefer":
        costs.append(ledger.siblings(service))
    row, mask = ledger.table.row[old.host], np.ones(len(ledger.table), bool)
    for cost in costs:
        mask &= cost <= cost[row]
    return mask


def _new_assignment(
    state: PlanState, request: PlacementRequest, old: Assignment, choice: Choice, overlap: bool
) -> Assignment:
    host = choice.hosts[0]
    inherits_room = host == old.host and not old.is_freed
    goal: Goal = "overlap" if overlap else "follow" if inherits_room else "hold"
    why = old.why if host == old.host else choice.reasons[0]
    with state.ledger.trial() as trial:
        standbys = state.ledger.standbys_of(request.service, old.index)
        trial.remove(standbys if overlap else [*standbys, old])
        return state.new_assignment(request, host, goal, why)
