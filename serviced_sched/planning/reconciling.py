"""One service's next steps towards what its definition asks."""

from itertools import groupby
from typing import NamedTuple

from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.planning import replacing
from serviced_sched.planning.dispatch import Dispatch
from serviced_sched.planning.filling import Reasons, could_fill, fill
from serviced_sched.planning.gates import Gates
from serviced_sched.planning.slots import Demand, Slot, Vacancy, demand, is_current, slots_of
from serviced_sched.planning.working import WorkingState


class Reconciled(NamedTuple):
    waiting: tuple[Waiting, ...]
    was_due: bool  # whether any vacancy had its turn


def reconcile(
    state: WorkingState, gates: Gates, dispatch: Dispatch, service: Service, hold: str = ""
) -> Reconciled:
    """Take every step that is possible now, and say why the other slots wait.

    `hold` is a reason to fill none of its vacancies.
    """
    reasons, was_due = Reasons(), False
    _tidy(state, service)
    if service.state == "running":
        was_due = _run(state, gates, dispatch, service, reasons, hold)
    else:
        _wind_down(state, gates, service, reasons)
    return Reconciled(reasons.waiting(), was_due)


def prepare(state: WorkingState, gates: Gates, service: Service) -> list[Vacancy]:
    """Take the steps that come before placing, and give the vacancies whose turn has come."""
    unheard = Reasons()
    _tidy(state, service)
    if service.state != "running":
        _wind_down(state, gates, service, unheard)
        return []
    slots = slots_of(state, service)
    if service.change_options and any(slot.occupant for slot in slots.values()):
        return []  # filling one may restart them all, which `reconcile` decides
    wanted, gate = demand(state, service, slots), gates.before_start(service)
    _stop_surplus(state, service, slots, wanted)
    _resume(state, gates, service, slots, gate, unheard)
    return _open_vacancies(state, gates, service, wanted, gate, unheard)


def is_at_rest(state: WorkingState, service: Service) -> bool:
    """Whether no report from a worker could call for another step."""
    copies = state.ledger.copies_of(service.key)
    if service.state == "running":
        return all(copy.goal == "run" and is_current(copy, service) for copy in copies)
    return all(copy.goal == "pause" for copy in copies) if service.state == "paused" else not copies


def _tidy(state: WorkingState, service: Service) -> None:
    """Leave each slot at most one active copy, and one successor that can still succeed it."""
    freed = False
    for _, group in groupby(state.ledger.copies_of(service.key), lambda copy: copy.index):
        copies = list(group)
        if len(copies) == 1 and copies[0].is_active:
            continue
        # Two are active if a leader fell between the two writes of a move.
        active = sorted((c for c in copies if c.is_active), key=lambda c: _worth(state, c))
        for duplicate in active[:-1]:
            state.stop(duplicate, "its slot has another copy")
        may_succeed = service.state == "running" and (not active or state.in_contact(active[-1]))
        for copy in copies:
            if (
                copy.is_held
                and may_succeed
                and is_current(copy, service)
                and state.in_contact(copy)
            ):
                may_succeed = False
            elif copy.is_held:
                state.forget(copy, "it is no longer needed")
            elif copy.goal == "stop" and copy.host in state.lost:
                state.forget(copy, f"{copy.host} is lost")
            elif copy.goal == "stop" and state.snapshot.report(copy).phase == "stopped":
                state.forget(copy, "it has stopped")
                freed = True
    for slot in slots_of(state, service).values() if freed else ():
        new = slot.successor
        old = (copy.host for copy in (slot.active, *slot.stopping) if copy)
        if new and new.goal == "follow" and new.host not in old:
            state.set_goal(new, "hold", "inherit", "its predecessor has stopped")


def _worth(state: WorkingState, copy: Copy) -> tuple[bool, bool, bool]:
    return copy.host not in state.lost, state.in_contact(copy), state.snapshot.report(copy).ready


def _run(
    state: WorkingState,
    gates: Gates,
    dispatch: Dispatch,
    service: Service,
    reasons: Reasons,
    hold: str,
) -> bool:
    slots = slots_of(state, service)
    wanted = demand(state, service, slots)
    gate = gates.before_start(service)
    option = _restarts_all(state, service, slots, wanted, may_start=not (gate or hold))
    _stop_surplus(state, service, slots, wanted)
    if option:
        _replace_all(state, service, slots, option)
    else:
        _resume(state, gates, service, slots, gate, reasons)
        replacing.advance(state, service, slots_of(state, service).values(), reasons)
    vacancies = _open_vacancies(state, gates, service, wanted, gate or hold, reasons)
    fill(state, dispatch, service, vacancies, reasons, together=bool(option))

    if option or not (outdated := replacing.outdated(state, service, slots.values())):
        return bool(vacancies)
    if gate:
        reasons.add(f"to be replaced; {gate}", (copy.index for copy in outdated))
    else:
        replacing.begin(state, service, slots_of(state, service).values(), reasons)
    return bool(vacancies)


def _resume(
    state: WorkingState,
    gates: Gates,
    service: Service,
    slots: dict[int, Slot],
    gate: str,
    reasons: Reasons,
) -> None:
    active = (slot.active for slot in slots.values() if slot.active)
    paused = [copy for copy in active if copy.goal == "pause" and copy.host not in state.lost]
    if paused and gate:
        reasons.add(gate, (copy.index for copy in paused))
        gates.expect_start(service)
        return
    for copy in paused:
        state.set_goal(copy, "run", "resume", "started")


def _replace_all(state: WorkingState, service: Service, slots: dict[int, Slot], why: str) -> None:
    for slot in slots.values():
        if slot.successor and "together" in slot.successor.marks:
            continue
        if slot.active and state.in_contact(slot.active):
            if slot.successor:
                state.forget(slot.successor, why)
            replacing.assign_successor(state, service, slot.active, why, ("together",))


def _open_vacancies(
    state: WorkingState, gates: Gates, service: Service, wanted: Demand, gate: str, reasons: Reasons
) -> list[Vacancy]:
    """Those whose turn has come."""
    open_now = []
    for vacancy in wanted.vacancies:
        if behind := vacancy.behind:
            reasons.add(f"waiting for its last copy, on {behind.host}, to stop", [vacancy.slot])
            if state.in_contact(behind):
                gates.expect_start(service)
        elif gate:
            reasons.add(gate, [vacancy.slot])
            gates.expect_start(service)
        else:
            open_now.append(vacancy)
    if service.gang and len(open_now) < len(wanted.vacancies):
        reasons.add("waiting for the rest of its gang", (vacancy.slot for vacancy in open_now))
        return []
    return open_now


def _restarts_all(
    state: WorkingState, service: Service, slots: dict[int, Slot], wanted: Demand, may_start: bool
) -> str | None:
    """The change option that calls for a fresh start, if any.

    A vacancy counts only if it can be filled now. Otherwise a service that does not quite fit
    would restart for ever.
    """
    if not service.change_options or not may_start:
        return None
    if not any(slot.occupant and slot.occupant.host not in state.lost for slot in slots.values()):
        return None
    if "restartAllOnInstanceZeroDown" in service.change_options:
        zero = [vacancy for vacancy in wanted.vacancies if vacancy.slot == 0]
        return "restartAllOnInstanceZeroDown" if could_fill(state, service, zero) else None
    changed = wanted.surplus or could_fill(state, service, wanted.vacancies)
    return "restartAllOnInstanceChanged" if changed else None


def _stop_surplus(
    state: WorkingState, service: Service, slots: dict[int, Slot], wanted: Demand
) -> None:
    per_host = service.instances == PER_HOST
    reason = "not needed on this host" if per_host else f"scaled to {service.instances}"
    for slot in wanted.surplus:
        for copy in filter(None, (slot.successor, slot.active)):
            state.stop(copy, reason)
        del slots[slot.index]


def _wind_down(state: WorkingState, gates: Gates, service: Service, reasons: Reasons) -> None:
    slots = slots_of(state, service)
    pausing = service.state == "paused"
    if pausing:
        _stop_surplus(state, service, slots, demand(state, service, slots))
    active = (slot.active for slot in slots.values() if slot.active)
    copies = [copy for copy in active if not (pausing and copy.goal == "pause")]
    if copies and (gate := gates.before_stop(service)):
        reasons.add(gate, (copy.index for copy in copies))
        return
    for copy in reversed(copies):
        if pausing:
            state.set_goal(copy, "pause", "pause", "paused")
        else:
            state.stop(copy, service.state)
