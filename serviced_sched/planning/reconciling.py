"""One service's next steps towards what its definition asks."""

from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.action import Waiting
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.rules.requires import RequiresRule
from serviced_sched.planning import absence, avoiding, permits, standbys
from serviced_sched.planning.dispatch import Dispatch
from serviced_sched.planning.filling import Reasons, could_fill, fill
from serviced_sched.planning.gates import Gates
from serviced_sched.planning.moving import replacing, rollouts
from serviced_sched.planning.moving.successors import Successor, stopping_first
from serviced_sched.planning.rolled_out import version_to_start
from serviced_sched.planning.slots import Demand, Slot, Vacancy, demand, has_completed, slots_of
from serviced_sched.planning.tidying import tidy
from serviced_sched.planning.volumes import (
    awaits_former_self,
    why_being_removed,
    why_data_is_not_free,
)
from serviced_sched.planning.working import WorkingState

_STUCK = "stuck"
_RESTING_GOALS = {"running": "run", "paused": "pause"}


class Reconciled(NamedTuple):
    waiting: tuple[Waiting, ...]
    was_due: bool  # whether any vacancy had its turn


def reconcile(
    state: WorkingState, gates: Gates, dispatch: Dispatch, service: Service, hold: str = ""
) -> Reconciled:
    """Take every step that is possible now, and say why the other slots wait.

    `hold` is a reason to fill none of its vacancies.
    """
    verdict: Reconciled | None = state.findings.get((_STUCK, service.key))
    if verdict and not hold and _awaits_only_room(state, gates, service):
        return verdict
    reasons, was_due, changes = Reasons(), False, state.changes
    if state.ledger.unordered(service.key):
        tidy(state, service)
        absence.renew_leases(state, service)
        absence.record_completions(state, service)
        permits.pass_on_settings(state, service)
        permits.grant_permits(state, gates, service)
    if service.state == "running":
        was_due = _run(state, gates, dispatch, service, reasons, hold)
        for slot in slots_of(state, service).values() if service.standby else ():
            if why := standbys.tend(state, service, slot):
                reasons.add(why, [slot.index])
    else:
        why_data_is_not_free(state, service)  # a renamed service takes its data in any state
        _wind_down(state, gates, service, reasons)
        if job := state.jobs.update_of(service.key):  # of a paused service
            state.jobs.revise(job, idle=True)
    verdict = Reconciled(reasons.waiting(), was_due)
    is_idle = was_due and changes == state.changes and len(verdict.waiting) == 1
    if is_idle and _awaits_only_room(state, gates, service) and _has_no_room(state, service):
        state.findings[_STUCK, service.key] = verdict
    return verdict


def is_stuck(state: WorkingState, key: str) -> bool:
    """Whether it was found to have no room, and nothing has been edited since."""
    return (_STUCK, key) in state.findings


def _awaits_only_room(state: WorkingState, gates: Gates, service: Service) -> bool:
    return not gates.before_start(service) and is_at_rest(state, service)


def _has_no_room(state: WorkingState, service: Service) -> bool:
    """Whether it is certain to find none until the next edit, whatever workers report."""
    ledger, pool = state.ledger, state.snapshot.pool(service.pool)
    return not (
        pool.considered_per_cycle
        or pool.placed_per_cycle
        or service.standby
        or ledger.volumes.may_have_data(service)
        or not ledger.rule(RequiresRule).is_steady(service)
        or ledger.room(service).any()
    )


def prepare(state: WorkingState, gates: Gates, service: Service) -> list[Vacancy]:
    """Take the steps that come before placing, and give the vacancies whose turn has come."""
    unheard = Reasons()
    tidy(state, service)
    if service.state != "running":
        _wind_down(state, gates, service, unheard)
        return []
    slots = slots_of(state, service)
    if service.change_options and any(slot.occupant for slot in slots.values()):
        return []  # filling one may restart them all, which `reconcile` decides
    gate = why_data_is_not_free(state, service) or gates.before_start(service)
    wanted = demand(state, version_to_start(state, service), slots)
    _stop_surplus(state, service, slots, wanted)
    _resume(state, gates, service, slots, gate, unheard)
    return _open_vacancies(state, gates, service, wanted, gate, unheard)


def is_at_rest(state: WorkingState, service: Service) -> bool:
    """Whether no report from a worker could call for another step."""
    if state.jobs.update_of(service.key) or awaits_former_self(state, service):
        return False
    goal = _RESTING_GOALS.get(service.state)
    is_leased, revision, restarts = (
        service.on_disconnect == "stop",
        service.revision,
        service.restarts,
    )
    supervision = service.supervision
    for copy in state.ledger.unordered(service.key):
        if copy.goal != goal:
            if copy.goal == "standby":
                continue
            return False
        if (is_leased or copy.lease) and not absence.has_right_lease(state, service, copy):
            return False
        if goal == "run" and (
            copy.revision != revision
            or copy.restarts != restarts
            or copy.tried
            or copy.permit
            or (copy.supervision is not supervision and copy.supervision != supervision)
            or (
                copy.host in state.stumbling
                and permits.awaits_leader(service, state.snapshot.report(copy))
            )
        ):
            return False
    return True


def is_complete(state: WorkingState, service: Service) -> bool:
    """A quick way to tell that `reconcile` would do nothing, which holds for most services."""
    copies = state.ledger.unordered(service.key)
    return (
        service.state == "running"
        and len(copies) == service.instances
        and not (service.standby or service.change_options)
        and len({copy.index for copy in copies if copy.goal == "run"}) == len(copies)
        and not (state.lost and any(copy.host in state.lost for copy in copies))
        and is_at_rest(state, service)
    )


def _run(
    state: WorkingState,
    gates: Gates,
    dispatch: Dispatch,
    service: Service,
    reasons: Reasons,
    hold: str,
) -> bool:
    if service.held:
        _call_off_successors(state, service)
    gate = why_data_is_not_free(state, service) or gates.before_start(service)
    slots, changes = slots_of(state, service), state.changes
    starting = version_to_start(state, service)
    wanted = demand(state, starting, slots)
    option = _restarts_all(state, starting, slots, wanted, may_start=not (gate or hold))
    _stop_surplus(state, service, slots, wanted)
    if option:
        _replace_all(state, starting, slots, option)
    elif slots:
        _resume(state, gates, service, slots, gate, reasons)
        replacing.advance(state, service, slots_of(state, service).values(), reasons)
        if not gate:
            avoiding.try_elsewhere(state, service, slots_of(state, service).values())
    vacancies = _open_vacancies(state, gates, service, wanted, gate or hold, reasons)
    before_filling = state.changes
    fill(state, dispatch, starting, vacancies, reasons, together=bool(option))
    if starting is not service:  # instances of the old version are no progress of the update
        changes += state.changes - before_filling

    job, queued = state.jobs.update_of(service.key), rollouts.why_not_begun(state, service)
    if job and job.kind != "rollback" and not gate:
        gate = gates.before_update(service)
    if queued or (job and gate):
        outdated = replacing.outdated(state, service, slots_of(state, service).values())
        reasons.add(f"to be replaced; {queued or gate}", (copy.index for copy in outdated))
    elif job and not option:
        replacing.begin(state, service, slots_of(state, service).values(), reasons)
    if job and not queued:
        rollouts.follow(state, service, job, acted=state.changes > changes, gated=bool(gate))
    return bool(vacancies)


def _call_off_successors(state: WorkingState, service: Service) -> None:
    """One whose predecessor has been told to stop carries on, or the instance would stay down."""
    for slot in slots_of(state, service).values():
        new = slot.successor
        if new and "together" not in new.marks and (slot.active or "displacing" in new.marks):
            state.stop(new, "its service is held")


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
                state.stop(slot.successor, why)
            if isinstance(found := stopping_first(state, service, slot.active), Successor):
                new = replace(found.copy, marks=("together",))
                state.assign(new, "replace", why, slot.active.host)


def _open_vacancies(
    state: WorkingState, gates: Gates, service: Service, wanted: Demand, gate: str, reasons: Reasons
) -> list[Vacancy]:
    """Those whose turn has come."""
    open_now = []
    for vacancy in wanted.vacancies:
        if behind := vacancy.behind:
            reasons.add(absence.why_behind(state, behind), [vacancy.slot])
            if state.in_contact(behind):
                gates.expect_start(service)
        elif gate and not (vacancy.lost and has_completed(state, service, vacancy.lost)):
            reasons.add(gate, [vacancy.slot])
            gates.expect_start(service)
        elif why := why_being_removed(state, service, vacancy.slot):
            reasons.add(why, [vacancy.slot])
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
    if per_host and service.held:  # its surplus comes of an update, not of scaling down
        return
    reason = "not needed on this host" if per_host else f"scaled to {service.instances}"
    for slot in wanted.surplus:
        for copy in filter(None, (slot.standby, slot.successor, slot.active)):
            state.stop(copy, reason)
        del slots[slot.index]


def _wind_down(state: WorkingState, gates: Gates, service: Service, reasons: Reasons) -> None:
    slots = slots_of(state, service)
    pausing = service.state == "paused"
    if pausing:
        _stop_surplus(state, service, slots, demand(state, service, slots))
    active = (slot.active for slot in slots.values() if slot.active)
    for copy in (c for slot in slots.values() for c in slot.stopping if c.host in state.lost):
        reasons.add(absence.why_behind(state, copy), [copy.index])
    copies = [copy for copy in active if not (pausing and copy.goal == "pause")]
    if copies and (gate := gates.before_stop(service)):
        reasons.add(gate, (copy.index for copy in copies))
        return
    for copy in reversed(copies):
        if pausing:
            state.set_goal(copy, "pause", "pause", "paused")
        else:
            state.stop(copy, service.state)
